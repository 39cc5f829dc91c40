// The view of one group, with the columns of `raudal group describe`.

import { link } from "./address.js";
import { broker, placeOf } from "./brokers.js";
import { element, name, tag } from "./dom.js";
import { panel } from "./panel.js";
import { queuesPanel } from "./queues.js";
import { table } from "./table.js";
import { counted, seconds, whole } from "./units.js";

const orDash = (text) => name(text || "–");

/** Links a committed offset to the record that the group reads next, or to the oldest if that one is gone. */
function committed({ topic, partition, committed, start, lag_records }) {
  if (!(lag_records > 0)) return whole(committed);
  const next = Math.max(committed, start);
  const records = { "records.from": "offset", "records.at": next, "records.partitions": partition };
  const href = link({ view: "topic", name: topic, ...records });
  return element("a", { href, title: "Show the records from this offset on" }, whole(committed));
}

const PARTITION_COLUMNS = [
  { title: "Topic", sort: "topic", cell: (row) => name(row.topic, link({ view: "topic", name: row.topic })) },
  { title: "Partition", sort: "partition", isNumber: true, cell: (row) => row.partition },
  { title: "Committed", sort: "committed", isNumber: true, cell: committed },
  { title: "End", sort: "end", isNumber: true, cell: (row) => whole(row.end) },
  { title: "Lag", sort: "lag_records", isNumber: true, cell: (row) => whole(row.lag_records) },
  { title: "Behind by", sort: "lag_seconds", isNumber: true, cell: (row) => seconds(row.lag_seconds) },
  { title: "Owner", sort: "owner", cell: (row) => orDash(row.owner) },
];

const MEMBER_COLUMNS = [
  { title: "Member", sort: "id", cell: (row) => name(row.id) },
  { title: "Instance", sort: "instance_id", cell: (row) => orDash(row.instance_id) },
  { title: "Client", sort: "client_id", cell: (row) => orDash(row.client_id) },
  { title: "Host", sort: "host", cell: (row) => orDash(row.host) },
  { title: "Partitions", cell: (row) => orDash(row.partitions) },
];

function facts({ state, type, protocol_type, assignor, coordinator }) {
  const colour = { Stable: "good", Empty: "quiet" }[state] ?? "warn";
  const text = ["type ", type, ", protocol ", orDash(protocol_type), ", assignor ", orDash(assignor), ", coordinator "];
  return element("p", "facts", tag(colour, state), text, broker(coordinator), ` (${placeOf(coordinator)})`);
}

const withheld = (text) => element("p", "warn", text);

export function groupView(view) {
  const common = { wide: true, query: () => ({ group: view.name }) };
  panel(view, {
    ...common,
    id: "members",
    title: "Members",
    searchLabel: "Search members",
    path: "dashboard/group-members",
    note: ({ members }) => members && whole(members.total),
    render: (group) => [
      facts(group),
      group.members === null
        ? withheld("The members are not shown, since they read topics that you may not describe.")
        : table("members", MEMBER_COLUMNS, group.members, { key: (row) => row.id }),
    ],
  });
  panel(view, {
    ...common,
    id: "offsets",
    title: "Offsets",
    searchLabel: "Search offsets",
    path: "dashboard/group-offsets",
    isHidden: ({ type }) => type === "share",
    note: ({ offsets }) => counted(offsets.total, "partition"),
    render: ({ offsets, hidden_topics }) => [
      table("offsets", PARTITION_COLUMNS, offsets, { key: (row) => `${row.topic} ${row.partition}` }),
      hidden_topics > 0 && withheld(`Not shown: ${counted(hidden_topics, "topic")} that you may not describe.`),
    ],
  });
  queuesPanel(view, view.name);
}
