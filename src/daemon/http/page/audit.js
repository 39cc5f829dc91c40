// The card of administrative changes, as `raudal audit` prints them.

import { element, name, tag } from "./dom.js";
import { panel } from "./panel.js";
import { table } from "./table.js";
import { whole } from "./units.js";

const failure = (error) => [" ", tag("bad", "failed"), " ", name(error)];

const COLUMNS = [
  { title: "Change", cell: (row) => [name(row.change), row.failure && failure(row.failure)] },
  { title: "Time", sort: "time", cell: (row) => row.time },
  { title: "By", sort: "principal", cell: (row) => name(row.principal) },
  { title: "Address", cell: (row) => name(row.address || "–") },
  { title: "Values", cell: (row) => row.lines.map((line) => element("div", "", name(line))) },
];

export function auditPanel(view) {
  panel(view, {
    id: "changes",
    title: "Changes",
    wide: true,
    searchLabel: "Search changes",
    path: "dashboard/audit",
    note: ({ total, dropped }) => whole(total) + (dropped > 0 ? `, and ${whole(dropped)} that no longer fit` : ""),
    render: (listing) => table("changes", COLUMNS, listing, { key: (row) => row.id, empty: "No changes." }),
  });
}
