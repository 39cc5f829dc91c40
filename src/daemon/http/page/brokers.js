// Explains broker ids. Each shard of a node is a Kafka broker, with an id of its own.

import { element } from "./dom.js";

const IDS_PER_SHARD = 1000;

export const brokerId = (node, shard) => shard * IDS_PER_SHARD + node;

export const placeOf = (id) => `shard ${Math.floor(id / IDS_PER_SHARD)} of node ${id % IDS_PER_SHARD}`;

export const broker = (id) => element("span", { title: `Broker ${id} is ${placeOf(id)}` }, id);

/** Creates the sentence that explains broker ids, with the highest of `ids` as its example. */
export function brokersExplained(ids) {
  const example = Math.max(...ids);
  const text = `Each shard is a Kafka broker, whose id is ${IDS_PER_SHARD} × shard + node.`;
  return ids.length > 0 && element("p", "footnote quiet", `${text} So broker ${example} is ${placeOf(example)}.`);
}
