// Shows a topic's partitions, with the columns of `raudal topic describe`.

import { broker, brokersExplained } from "./brokers.js";
import { panel } from "./panel.js";
import { stateTag } from "./states.js";
import { table } from "./table.js";
import { bytes, whole } from "./units.js";

const brokers = (ids) => (ids === null ? "–" : ids.map((id, at) => [at > 0 && ", ", broker(id)]));

const COLUMNS = [
  { title: "Partition", sort: "index", cell: (row) => row.index },
  { title: "State", sort: "state", cell: (row) => stateTag(row.state) },
  { title: "Leader", sort: "leader", cell: (row) => (row.leader === null ? "–" : broker(row.leader)) },
  { title: "Replicas", cell: (row) => brokers(row.replicas) },
  { title: "ISR", cell: (row) => brokers(row.isr) },
  { title: "Start", sort: "start", isNumber: true, cell: (row) => whole(row.start) },
  { title: "End", sort: "end", isNumber: true, cell: (row) => whole(row.end) },
  { title: "Size", sort: "size_bytes", isNumber: true, cell: (row) => bytes(row.size_bytes) },
];

export function partitionsPanel(view) {
  return panel(view, {
    id: "partitions",
    title: "Partitions",
    wide: true,
    path: "dashboard/partitions",
    query: () => ({ topic: view.name }),
    note: (listing) => whole(listing.total),
    render: (listing) => [
      table("partitions", COLUMNS, listing, { key: (row) => row.index }),
      brokersExplained(listing.rows.flatMap((row) => row.replicas)),
    ],
  });
}
