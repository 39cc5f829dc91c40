// The view of one topic.

import { partitionsPanel } from "./partitions.js";

export function topicView(view) {
  partitionsPanel(view);
}
