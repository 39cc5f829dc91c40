// The table of share groups, which is shown only if there are any.

import { link } from "./address.js";
import { name, tag } from "./dom.js";
import { panel } from "./panel.js";
import { table } from "./table.js";
import { whole } from "./units.js";

const figure = (row, field) => whole(row.sums?.[field]);
const figureColumn = (title, field) => ({ title, sort: field, isNumber: true, cell: (row) => figure(row, field) });
const waiting = (row) =>
  row.sums?.waiting_dead_letters > 0 && [" ", tag("warn", `${figure(row, "waiting_dead_letters")} waiting`)];

const COLUMNS = [
  { title: "Group", sort: "name", cell: (row) => name(row.name, link({ view: "group", name: row.id })) },
  { title: "Topic", sort: "topic", cell: (row) => name(row.topic, link({ view: "topic", name: row.topic })) },
  figureColumn("Backlog", "backlog"),
  figureColumn("In flight", "in_flight"),
  figureColumn("Redeliveries", "redeliveries"),
  { ...figureColumn("Dead letters", "dead_letters"), cell: (row) => [figure(row, "dead_letters"), waiting(row)] },
];

/** Appends the table of all queues, or of those of one group. */
export function queuesPanel(view, group = null) {
  panel(view, {
    id: "queues",
    title: "Queues",
    wide: true,
    searchLabel: "Search queues",
    path: "dashboard/queues",
    query: () => ({ group }),
    isHidden: (listing) => listing.total === 0,
    note: (listing) => whole(listing.total),
    render: (listing) => table("queues", COLUMNS, listing, { key: (row) => JSON.stringify([row.id, row.topic]) }),
  });
}
