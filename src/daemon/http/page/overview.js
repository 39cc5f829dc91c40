// The first view: this node's charts, and the cluster's nodes, groups and topics.

import { link } from "./address.js";
import { auditPanel } from "./audit.js";
import { brokerId, brokersExplained } from "./brokers.js";
import { doctorPanel } from "./doctor.js";
import { element, name, tag, update } from "./dom.js";
import { clusterFeed } from "./feed.js";
import { nodeSections } from "./live.js";
import { card, panel } from "./panel.js";
import { queuesPanel } from "./queues.js";
import { stateTag, troubleTags } from "./states.js";
import { table } from "./table.js";
import { bytes, counted, seconds, sum, whole } from "./units.js";

const brokersOf = (node) => Array.from({ length: node.shards }, (_, shard) => brokerId(node.id, shard));
const briefly = (ids) => (ids.length > 3 ? [ids[0], ids[1], "…", ids.at(-1)] : ids).join(", ");

const NODE_COLUMNS = [
  { title: "Node", cell: (node) => [node.id, node.is_controller && [" ", tag("first", "controller")]] },
  { title: "Address", cell: (node) => name(node.address ?? "–") },
  { title: "Rack", cell: (node) => name(node.rack) },
  { title: "State", cell: (node) => [stateTag(node.state), node.is_cordoned && tag("quiet", "cordoned")] },
  { title: "Brokers", cell: (node) => briefly(brokersOf(node)) || "–" },
  { title: "Shards", isNumber: true, cell: (node) => whole(node.shards) },
  { title: "Leaders", isNumber: true, cell: (node) => whole(node.leaders) },
  { title: "Replicas", isNumber: true, cell: (node) => whole(node.replicas) },
];

const topicLink = (topic) => name(topic, link({ view: "topic", name: topic }));
const groupState = ({ state }) => tag({ Stable: "good", Empty: "quiet" }[state] ?? "warn", state ?? "unknown");
const lagging = (row, text) => element("span", row.is_far_behind ? "warn" : "", text);

const GROUP_COLUMNS = [
  { title: "Group", sort: "name", cell: (row) => name(row.name, link({ view: "group", name: row.id })) },
  { title: "Topic", sort: "topic", cell: (row) => (row.topic === null ? "–" : topicLink(row.topic)) },
  { title: "State", sort: "state", cell: groupState },
  { title: "Members", sort: "members", isNumber: true, cell: (row) => whole(row.members) },
  { title: "Lag", sort: "lag_records", isNumber: true, cell: (row) => lagging(row, whole(row.lag_records)) },
  { title: "Behind by", sort: "lag_seconds", isNumber: true, cell: (row) => lagging(row, seconds(row.lag_seconds)) },
];

const topicState = ({ states }) => (states.length === 1 ? stateTag(states[0][0]) : troubleTags(states));

const TOPIC_COLUMNS = [
  { title: "Topic", sort: "name", cell: (topic) => topicLink(topic.name) },
  { title: "State", sort: "state", cell: topicState },
  { title: "Partitions", sort: "partitions", isNumber: true, cell: (topic) => whole(topic.partitions) },
  { title: "Replicas", sort: "replicas", isNumber: true, cell: (topic) => whole(topic.replicas) },
  { title: "Offsets", sort: "offsets", isNumber: true, cell: (topic) => whole(topic.offsets) },
  { title: "Size", sort: "size_bytes", isNumber: true, cell: (topic) => bytes(topic.size_bytes) },
];

function clusterHeading(view) {
  const totals = element("span", { id: "totals", class: "quiet" });
  view.root.append(element("h2", "wide", "Cluster ", totals));
  const show = () => {
    if (clusterFeed.answer === null) return;
    const { nodes, topic_count, partitions } = clusterFeed.answer;
    const counts = { node: nodes.length, topic: topic_count, partition: sum(partitions.map(([, count]) => count)) };
    const parts = Object.entries(counts).map(([noun, count]) => counted(count, noun));
    update(totals, parts.join(" · "));
  };
  clusterFeed.onChange(show, view.signal);
  show();
}

function nodesCard(view) {
  const render = ({ nodes }) => [
    table("nodes", NODE_COLUMNS, nodes, { key: (node) => node.id, empty: "This node has not joined its cluster yet." }),
    brokersExplained(nodes.flatMap(brokersOf)),
  ];
  const { show } = card(view, { id: "nodes", title: "Nodes", wide: true, render });
  clusterFeed.onChange(() => show(clusterFeed), view.signal);
  show(clusterFeed);
}

function renderGroups(listing) {
  const gaps = [
    listing.has_missing_coordinators && "Groups may be missing, because not every coordinator has answered.",
    listing.omitted > 0 && `${counted(listing.omitted, "group")} did not fit in the limits, and cannot be found here.`,
  ].filter(Boolean);
  const key = (row) => JSON.stringify([row.id, row.topic]);
  return [
    gaps.map((gap) => element("p", { class: "warn", "data-key": "gap" }, gap)),
    table("groups", GROUP_COLUMNS, listing, { key, empty: gaps.length > 0 ? "" : "No groups." }),
  ];
}

export function overview(view) {
  view.root.append(...nodeSections);
  clusterHeading(view);
  doctorPanel(view);
  nodesCard(view);
  panel(view, {
    id: "groups",
    title: "Groups",
    searchLabel: "Search groups",
    path: "dashboard/groups",
    note: (listing) => !listing.has_missing_coordinators && whole(listing.group_count),
    render: renderGroups,
  });
  panel(view, {
    id: "topics",
    title: "Topics",
    searchLabel: "Search topics",
    path: "dashboard/topics",
    note: (listing) => whole(listing.total),
    render: (listing) => table("topics", TOPIC_COLUMNS, listing, { key: (topic) => topic.name, empty: "No topics." }),
  });
  queuesPanel(view);
  auditPanel(view);
}
