// The view of one topic: its partitions, its settings and its records.

import { element, name, tag } from "./dom.js";
import { panel } from "./panel.js";
import { partitionsPanel } from "./partitions.js";
import { recordsCard } from "./records.js";
import { table } from "./table.js";
import { counted } from "./units.js";

const SETTING_COLUMNS = [
  { title: "Setting", cell: (row) => element("span", { class: "name", title: row.help }, row.name) },
  { title: "Value", cell: (row) => name(row.value === "" ? "–" : row.value) },
  { title: "Source", cell: (row) => tag(row.source === "topic" ? "first" : "quiet", row.source) },
];

/** Shows the settings that were changed. Those at their defaults are many, and open on request. */
function settings(rows) {
  const changed = rows.filter((row) => row.source !== "default");
  const defaults = rows.filter((row) => row.source === "default");
  const list = (rows, empty) => table("settings", SETTING_COLUMNS, rows, { key: (row) => row.name, empty });
  return [
    list(changed, "Every setting has its default."),
    element("details", "", element("summary", "", counted(defaults.length, "default")), list(defaults)),
  ];
}

export function topicView(view) {
  partitionsPanel(view);
  panel(view, {
    id: "settings",
    title: "Settings",
    wide: true,
    path: "dashboard/settings",
    query: () => ({ topic: view.name }),
    render: settings,
  });
  recordsCard(view);
}
