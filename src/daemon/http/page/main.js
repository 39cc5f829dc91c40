// Starts the page, and shows the view that its address names.

import { address, onAddressChange } from "./address.js";
import { element, find, name } from "./dom.js";
import { nodeFeed } from "./feed.js";
import { groupView } from "./group.js";
import { startHeader } from "./header.js";
import { overview } from "./overview.js";
import { topicView } from "./topic.js";

/** The views of one named item. Each appends its cards to `view.root`, and stops when `view.signal` aborts. */
const VIEWS = new Map([
  ["topic", { title: "Topic", start: topicView }],
  ["group", { title: "Group", start: groupView }],
]);

/** The title of the view that is shown, which is empty for the overview, and the means to stop that view. */
let shown = null;
/** The overview's latest address, so that the way back leads to the same search. */
let overviewHash = "#";

function showTitle() {
  const node = nodeFeed.answer ? `Raudal node ${nodeFeed.answer.node}` : "Raudal";
  const title = [shown.title, node].filter(Boolean).join(" · ");
  if (document.title !== title) document.title = title;
}

function showView() {
  // Selected text pauses its card, which would hide the effect of the reader's choice.
  if (!getSelection().isCollapsed) getSelection().removeAllRanges();
  const kind = VIEWS.get(address().get("view"));
  const item = address().get("name") ?? "";
  const title = kind ? `${kind.title} ${item}` : "";
  if (!kind) overviewHash = location.hash || "#";
  if (shown?.title === title) return;

  const isFirst = shown === null;
  shown?.controller.abort();
  shown = { title, controller: new AbortController() };
  const view = { root: find("main"), signal: shown.controller.signal, name: item };
  view.root.replaceChildren();
  if (kind) {
    const back = element("a", { href: overviewHash }, "Overview");
    view.root.append(element("div", "wide title", back, element("h2", "", `${kind.title} `, name(item))));
  }
  (kind?.start ?? overview)(view);
  showTitle();
  if (!isFirst) {
    // The link that had the focus is gone, so a keyboard or a screen reader goes on from the top of the new view.
    view.root.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
}

startHeader();
onAddressChange(showView);
showView();
nodeFeed.onChange(showTitle);
