// Shows doctor's findings. The node withdraws those that a later change of the cluster has outdated.

import { element, tag } from "./dom.js";
import { panel } from "./panel.js";
import { seconds, whole } from "./units.js";

/** Turns the parts of `text` between backticks into code elements. */
const withCode = (text) => text.split("`").map((part, at) => (at % 2 === 1 ? element("code", "", part) : part));

const finding = ({ id, severity, subject, evidence, remedy }) =>
  element(
    "div",
    { class: "finding", "data-key": `${id} ${subject}` },
    element("p", "", tag(severity === "critical" ? "bad" : "warn", severity), element("b", "", `${id}: ${subject}`)),
    element("p", "", evidence),
    element("p", "quiet", withCode(remedy)),
  );

const gap = ({ what, count, reason }) =>
  element("p", "finding quiet", `Not checked: ${what} (${whole(count)}): ${reason}`);

/** Returns what is said above the findings. It is "no findings" only if the report still describes the cluster. */
function summary({ report, error, is_outdated, has_controller }) {
  if (!has_controller) return element("p", "warn", "Without a controller, doctor may see only what was true earlier.");
  if (is_outdated) return element("p", "quiet", "The cluster has changed. Examining it again…");
  if (error) return null;
  if (report === null) return element("p", "quiet", "Examining the cluster…");
  if (report.findings.length > 0) return null;
  return element("p", "", report.unchecked.length > 0 ? "No findings in what was checked." : "No findings.");
}

export function doctorPanel(view) {
  panel(view, {
    id: "doctor",
    title: "Doctor",
    wide: true,
    path: "dashboard/doctor",
    pauseMs: 2000,
    note: ({ age_seconds }) => age_seconds !== null && `${seconds(Math.round(age_seconds))} ago`,
    render: (answer) => [
      summary(answer),
      answer.error && element("p", "bad", `The examination failed: ${answer.error}`),
      answer.report?.findings.map(finding),
      answer.report?.unchecked.map(gap),
    ],
  });
}
