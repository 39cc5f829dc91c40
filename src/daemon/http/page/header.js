// Shows, above every view, whether the cluster is healthy and whether the page is up to date.

import { find, tag, update } from "./dom.js";
import { clusterFeed, nodeFeed } from "./feed.js";
import { Refusal } from "./poll.js";
import { stateTag, troubleTags } from "./states.js";
import { counted, timeOfDay } from "./units.js";

function healthTags() {
  const cluster = clusterFeed.answer;
  if (nodeFeed.failure || clusterFeed.failure) return tag("warn", "state unknown");
  if (cluster === null) return null;
  if (cluster.id === null) return tag("warn", "joining its cluster");
  const nodes = ["down", "not answering"].flatMap((state) => {
    const ids = cluster.nodes.filter((node) => node.state === state).map((node) => node.id);
    const subject = ids.length === 1 ? `node ${ids[0]} is` : `${ids.length} nodes are`;
    return ids.length > 0 ? [stateTag(state, `${subject} ${state}`)] : [];
  });
  if (!cluster.has_controller) return [tag("bad", "no controller"), nodes];
  const partitions = troubleTags(cluster.partitions, (state, count) => `${counted(count, "partition")} ${state}`);
  return nodes.length + partitions.length > 0 ? [nodes, partitions] : tag("good", "healthy");
}

/** Returns the reason why the whole page may be wrong, or null if there is none. */
function warning() {
  const { answer, answeredAt, failure } = nodeFeed;
  if (failure instanceof Refusal) return `The node refuses the page's requests: ${failure.message}.`;
  if (failure && answer === null) return "The node does not answer.";
  if (failure) return `Node ${answer.node} has not answered since ${timeOfDay(answeredAt)}. The page is out of date.`;
  const cluster = clusterFeed.answer;
  if (!cluster?.id || cluster.has_controller) return null;
  return (
    "This node is not in touch with a controller, which needs a majority of the voters. " +
    "So it does not know the state of the partitions and the groups."
  );
}

function show() {
  update(find("#health"), healthTags());
  update(find("#trouble"), warning());
  update(find("#cluster-id"), clusterFeed.answer?.id && `cluster ${clusterFeed.answer.id}`);
}

export function startHeader() {
  nodeFeed.onChange(show);
  clusterFeed.onChange(show);
}
