// Requests JSON from the node, once or repeatedly.

import { onAddressChange } from "./address.js";

/** The node closes a connection after this time. */
const TIMEOUT_MS = 20000;
/** The pause before a request that is not otherwise repeated is tried again, if the node did not answer. */
const RETRY_MS = 3000;

/** The node's answer that it will not serve a request, as opposed to a failure to answer. */
export class Refusal extends Error {}

function urlOf(path, query) {
  // Build the URL without credentials, because `fetch` refuses a URL that has a password in it.
  const url = new URL(path, location.origin + location.pathname);
  for (const [key, value] of Object.entries(query)) {
    if (value !== null && value !== undefined) url.searchParams.set(key, value);
  }
  return url.href;
}

/** Returns the JSON at `path`. Keys of `query` that are null are left out. */
export async function get(path, query = {}, signal = new AbortController().signal) {
  const response = await fetch(urlOf(path, query), {
    signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]),
  });
  if (response.ok) return response.json();
  const reason = (await response.text()).trim();
  throw response.status < 500 ? new Refusal(reason) : new Error(reason);
}

/**
 * Requests `path` while the page is visible, until `signal` aborts, and passes each answer to `onAnswer`. It asks again
 * after `pauseMs` unless that is null, and at once when a change of the address changes `query()`. `onFailure` gets
 * each error. It is also called when a request has taken `overdueMs`, because a frozen node causes no error for long.
 */
export function poll({ path, query = () => ({}), pauseMs, overdueMs, signal, onAnswer, onFailure }) {
  let requestedUrl = null;
  let isRunning = false;
  let timer = null;

  async function request() {
    clearTimeout(timer);
    if (isRunning || document.hidden || signal?.aborted) return;
    isRunning = true;
    requestedUrl = urlOf(path, query());
    const overdue = setTimeout(() => signal?.aborted || onFailure(new Error("no answer")), overdueMs);
    const outcome = await get(path, query(), signal).then(
      (answer) => ({ answer }),
      (error) => ({ error }),
    );
    clearTimeout(overdue);
    isRunning = false;
    if (signal?.aborted) return;
    // Only one request runs at a time, so that typing in a search box does not use up the node's connections.
    if (requestedUrl !== urlOf(path, query())) return request();
    const nextMs = pauseMs ?? (outcome.error && !(outcome.error instanceof Refusal) ? RETRY_MS : null);
    if (nextMs !== null) timer = setTimeout(request, nextMs);
    if (outcome.error) onFailure(outcome.error);
    else onAnswer(outcome.answer);
  }

  const requestIfChanged = () => requestedUrl !== urlOf(path, query()) && request();
  onAddressChange(requestIfChanged, signal);
  document.addEventListener("visibilitychange", pauseMs === null ? requestIfChanged : request, { signal });
  request();
}
