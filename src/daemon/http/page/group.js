// The view of one group.

import { name } from "./dom.js";
import { panel } from "./panel.js";
import { table } from "./table.js";
import { whole } from "./units.js";

const COLUMNS = [
  { title: "Topic", cell: (row) => name(row.topic ?? "–") },
  { title: "Lag", isNumber: true, cell: (row) => whole(row.lag_records) },
];

export function groupView(view) {
  const rowsOf = (listing) => listing.rows.filter((row) => row.id === view.name);
  panel(view, {
    id: "lag",
    title: "Lag",
    path: "dashboard/groups",
    query: () => ({ search: view.name }),
    render: (listing) => table("lag", COLUMNS, rowsOf(listing)),
  });
}
