// Shows the states of nodes and partitions, in the words of `raudal cluster status`.

import { tag } from "./dom.js";
import { whole } from "./units.js";

const COLOURS = {
  live: "good",
  "in sync": "good",
  down: "bad",
  "not answering": "bad",
  offline: "bad",
  damaged: "bad",
  moving: "first",
  answering: "quiet",
};

export const stateTag = (state, text = state) => tag(COLOURS[state] ?? "warn", text);

/** Creates a tag for each state that some partitions are in, other than "in sync". `counts` has the worst first. */
export const troubleTags = (counts, text = (state, count) => `${whole(count)} ${state}`) =>
  counts.filter(([state]) => state !== "in sync").map(([state, count]) => stateTag(state, text(state, count)));
