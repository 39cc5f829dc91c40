// Creates the cards of which a view consists. A card shows the node's latest answer, and says so if that is old.

import { address, changeAddress, onAddressChange } from "./address.js";
import { element, tag, update } from "./dom.js";
import { nodeFeed } from "./feed.js";
import { poll, Refusal } from "./poll.js";
import { timeOfDay } from "./units.js";

const OVERDUE_MS = 10000;
/** The keys of the address that belong to a card's table. Each is prefixed with the card's id. */
const LISTING_KEYS = ["search", "sort", "order", "skip"];

function searchBox(id, label, signal) {
  const key = `${id}.search`;
  const input = element("input", { type: "search", placeholder: "Search", "aria-label": label, maxlength: 255 });
  input.oninput = () => changeAddress({ [key]: input.value, [`${id}.skip`]: null });
  const showAddress = () => {
    const wanted = address().get(key) ?? "";
    if (input.value !== wanted) input.value = wanted;
  };
  onAddressChange(showAddress, signal);
  showAddress();
  return input;
}

/** Turns each claim that all is well, such as "live", into one about the past. */
function inThePast(content) {
  const all = element("div", "", content);
  for (const claim of all.querySelectorAll(".tag.good")) claim.replaceWith(tag("quiet", `was ${claim.textContent}`));
  return [...all.childNodes];
}

/**
 * Appends a card to a view, and returns its section and a function that shows `{answer, answeredAt, failure}` in it.
 * `render` and `note` turn an answer into the card's body and into a remark beside its title.
 */
export function card(view, { id, title, wide, searchLabel, render, note, isHidden }) {
  const remark = element("span", "note quiet");
  const body = element("div", "body");
  const heading = element("h3", { id: `${id}-title` }, title);
  const section = element(
    "section",
    { id, class: wide && "wide", tabindex: -1, "aria-labelledby": heading.id },
    element("div", "head", heading, remark, searchLabel && searchBox(id, searchLabel, view.signal)),
    body,
  );
  view.root.append(section);

  let latest = { answer: null, failure: null };
  let wasSilent = false;
  function show(state) {
    latest = state;
    wasSilent = nodeFeed.failure !== null;
    const { answer, answeredAt, failure } = state;
    if (failure instanceof Refusal || answer === null) {
      section.hidden = Boolean(isHidden) && failure === null;
      update(remark);
      update(body, element("p", failure ? "bad" : "quiet", failure ? `Not shown: ${failure.message}` : "Loading…"));
      return;
    }
    const isOld = failure !== null || wasSilent;
    section.hidden = isHidden?.(answer) ?? false;
    update(remark, isOld ? tag("warn", `as of ${timeOfDay(answeredAt)}`) : note?.(answer));
    update(body, isOld ? inThePast(render(answer)) : render(answer));
  }
  nodeFeed.onChange(() => wasSilent !== (nodeFeed.failure !== null) && show(latest), view.signal);
  show(latest);
  return { section, show };
}

/** Appends a card that polls `path`, with `query()` and with the card's keys of the address. Returns its section. */
export function panel(view, { path, query, pauseMs = 3000, ...options }) {
  const { section, show } = card(view, options);
  const listing = () => Object.fromEntries(LISTING_KEYS.map((key) => [key, address().get(`${options.id}.${key}`)]));
  let state = { answer: null };
  poll({
    path,
    query: () => ({ ...listing(), ...query?.() }),
    pauseMs,
    overdueMs: OVERDUE_MS,
    signal: view.signal,
    onAnswer: (answer) => show((state = { answer, answeredAt: new Date(), failure: null })),
    onFailure: (failure) => show((state = { ...state, failure })),
  });
  return section;
}
