// Shows a topic's records, one page at a time. Unlike the other cards, it asks the node only when its reader does.

import { onAddressChange } from "./address.js";
import { element, patch } from "./dom.js";
import { card } from "./panel.js";
import { get } from "./poll.js";
import { record } from "./record.js";
import { recordForm, recordQuery, recordsLink } from "./record_form.js";
import { counted, timeOfDay, whole } from "./units.js";

/** The most partitions that a note names. */
const MAX_NAMED = 5;
/** A page that lacks a partition is asked for again, since a slow or changing leader is often back in a moment. */
const RETRIES = 3;
const RETRY_PAUSE_MS = 2000;

const hasKey = (query) => Boolean(query.key ?? query.key_base64);
const isBackward = (query) => (query.from ?? "newest") === "newest";

function someOf(items, describe) {
  const more = items.length > MAX_NAMED ? [`And ${counted(items.length - MAX_NAMED, "partition")} more.`] : [];
  return [...items.slice(0, MAX_NAMED).map(describe), ...more];
}

/** Returns the sentences that say which records the page may lack. */
function gaps({ partitions, partition_count, unread, open_transactions, query }) {
  const notes = [
    ...someOf(unread, ({ partition, reason }) => `Partition ${partition} was not read: ${reason}.`),
    ...someOf(
      open_transactions,
      ({ partition, offset }) =>
        `Partition ${partition} has an open transaction at offset ${whole(offset)}. ` +
        "Its records from there on are shown once that ends.",
    ),
  ];
  const isPartial = partitions.length < partition_count;
  if (isPartial && hasKey(query) && !query.partitions && partitions.length <= 3) {
    notes.push(
      `Looked only where Java, librdkafka and Sarama put this key: ` +
        `partition ${partitions.join(", ")} of ${whole(partition_count)}. ` +
        "If partitions were added, or a producer chooses its own, enter all under Partitions.",
    );
  } else if (isPartial && (query.partitions ?? "all").trim().toLowerCase() === "all") {
    const share = `${whole(partitions.length)} of ${whole(partition_count)}`;
    notes.push(`Read only the first ${share} partitions. Name others under Partitions.`);
  }
  return notes.map((note) => element("p", "gap warn", note));
}

/** Returns the sentences that sum a page up. */
function outcome({ records, cursor, stopped_after, offsets_left, partitions, time, query }) {
  const count = records.filter((row) => !row.unreadable).length;
  const order = isBackward(query) ? "newest first" : "oldest first";
  const found = count === 0 ? `No records${cursor === null ? "" : " so far"}` : `${counted(count, "record")}, ${order}`;
  const sentences = [`${found}${time ? `, from ${time}` : ""}.`];
  if (stopped_after !== null) {
    const left = offsets_left === null ? "" : `, with ${counted(offsets_left, "offset")} left`;
    sentences.push(`The search stopped after ${stopped_after}${left}.`);
    if (count > 0 && partitions.length > 1) {
      sentences.push(`What is left of other partitions may be ${isBackward(query) ? "newer" : "older"} than these.`);
    }
  } else if (cursor === null && count > 0) {
    sentences.push("There are no more.");
  }
  return sentences.join(" ");
}

function render(page) {
  const alone = (row) => recordsLink({ from: "offset", at: row.offset, partitions: row.partition, limit: 1 });
  return [gaps(page), page.records.map((row) => record(row, page.query.limit === "1" ? null : alone(row)))];
}

export function recordsCard(view) {
  const { section, show } = card(view, {
    id: "records",
    title: "Records",
    wide: true,
    render,
    note: (page) => `committed only, read at ${timeOfDay(page.readAt)}`,
  });
  const { form, fillIn } = recordForm((href) => {
    searchesOn = false;
    if (href === location.hash) load();
    else location.assign(href);
  });
  const status = element("p", { role: "status" });
  const next = element("button", { type: "button", class: "action", "aria-disabled": true }, "Older");
  section.querySelector(".body").before(form, element("div", "progress", status, next));

  /** The query of the latest request, as text, and the means to give that request up. */
  let requested = null;
  /** The cursor of the next page, or null if there is none. */
  let cursor = null;
  /** Whether a search that stops without a record goes on by itself. */
  let searchesOn = false;

  function offer(label, isEnabled) {
    patch(next, label);
    next.ariaDisabled = !isEnabled;
  }

  async function load(retriesLeft = RETRIES) {
    requested?.controller.abort();
    const query = recordQuery();
    requested = { text: JSON.stringify(query), controller: new AbortController() };
    const signal = AbortSignal.any([view.signal, requested.controller.signal]);
    const onward = isBackward(query) ? "Older" : "Newer";
    const isRetry = retriesLeft < RETRIES;
    if (!isRetry) cursor = null;
    if (!searchesOn && !isRetry) {
      fillIn();
      patch(status);
      offer(onward, false);
      show({ answer: null, failure: null });
    }
    try {
      const answer = await get("dashboard/records", { topic: view.name, ...query }, signal);
      const page = { ...answer, query, readAt: new Date() };
      cursor = page.cursor;
      searchesOn &&= page.stopped_after !== null && page.records.length === 0;
      show({ answer: page, answeredAt: page.readAt, failure: null });
      patch(status, outcome(page));
      if (searchesOn) {
        offer("Stop", true);
        goOn((href) => location.replace(href));
      } else {
        offer(page.stopped_after === null ? onward : "Search on", cursor !== null);
        if (page.unread.length > 0 && retriesLeft > 0) {
          setTimeout(() => signal.aborted || load(retriesLeft - 1), RETRY_PAUSE_MS);
        }
      }
    } catch (failure) {
      if (signal.aborted) return;
      searchesOn = false;
      cursor = null;
      show({ answer: null, failure });
      patch(status, "No records were read.");
      offer(onward, false);
    }
  }

  /** Asks for the next page. Its cursor is the same as before if a partition could not be read, or was slow. */
  function goOn(navigate) {
    if (cursor === recordQuery().cursor) load();
    else navigate(recordsLink({ cursor }, true));
  }

  next.onclick = () => {
    if (searchesOn) {
      // The request that is under way ends by itself, and its page is the last.
      searchesOn = false;
      offer("Search on", false);
    } else if (cursor !== null) {
      searchesOn = next.textContent === "Search on";
      if (searchesOn) offer("Stop", true);
      goOn((href) => location.assign(href));
    }
  };
  onAddressChange(() => requested.text !== JSON.stringify(recordQuery()) && load(), view.signal);
  load();
}
