// Shows the tables of the whole cluster, and doctor's findings.

import { bytes, counted, element, find, poll, seconds, sum, tag, whole } from "./shared.js";

/** A group whose lag is at least this long is highlighted and listed first. */
const LONG_LAG_SECONDS = 60;

let cluster = null;
let chosenTopic = null;

/** Creates the element for a name. Its tooltip has the whole text, in case the column cuts it short. */
function name(text) {
  const made = element("span", "name", text);
  made.title = text;
  return made;
}

/** Sets a section's note and body. An unchanged body is left alone, so that the user's text selection survives. */
function fill(id, note, ...children) {
  const body = find(`#${id} .body`);
  const fresh = element("div", "body", ...children);
  if (!body.isEqualNode(fresh)) body.replaceChildren(...fresh.childNodes);
  find(`#${id} h3 .quiet`)?.replaceChildren(note);
}

/** Creates a table. A heading that starts with `#` marks a column of numbers. */
function table(headings, rows) {
  if (rows.length === 0) return element("p", "quiet", "None.");
  const row = (kind, cells) =>
    element(
      "tr",
      "",
      ...cells.map((cell, at) => element(kind, headings[at][0] === "#" ? "number" : "", ...[cell].flat())),
    );
  const head = row(
    "th",
    headings.map((heading) => heading.replace("#", "")),
  );
  return element(
    "table",
    "",
    element("thead", "", head),
    element("tbody", "", ...rows.map((cells) => row("td", cells))),
  );
}

/** Returns the items whose name contains the text in the section's filter box. */
function matching(id, items) {
  const wanted = find(`#${id} input`).value.toLowerCase();
  return items.filter((item) => item.name.toLowerCase().includes(wanted));
}

const someOf = (shown, all) => (shown < all ? `${whole(shown)} of ${whole(all)}` : "");

function troubleTags({ offline, under_replicated }) {
  return [
    ...(offline > 0 ? [tag("bad", `${whole(offline)} offline`)] : []),
    ...(under_replicated > 0 ? [tag("warn", `${whole(under_replicated)} under-replicated`)] : []),
  ];
}

function showNodes() {
  const rows = cluster.nodes.map((node) => [
    node.id,
    name(node.address),
    name(node.rack),
    [tag(node.state === "live" ? "good" : "bad", node.state), node.is_controller ? tag("first", "controller") : ""],
    ...[node.shards, node.leaders, node.replicas].map(whole),
  ]);
  fill("nodes", "", table(["Node", "Address", "Rack", "State", "#Shards", "#Leaders", "#Replicas"], rows));
}

function showGroups() {
  const lags = matching("groups", cluster.groups).flatMap((group) =>
    (group.topics.length > 0 ? group.topics : [{ name: "–", lag_seconds: null }]).map((topic) => ({ group, topic })),
  );
  const isLong = ({ topic }) => topic.lag_seconds >= LONG_LAG_SECONDS;
  const rows = lags
    .sort((a, b) => isLong(b) - isLong(a))
    .map(({ group, topic }) => [
      name(group.name),
      name(topic.name),
      tag({ Stable: "good", Empty: "quiet" }[group.state] ?? "warn", group.state),
      whole(group.members),
      whole(topic.lag_records),
      element("span", isLong({ topic }) ? "warn" : "", seconds(topic.lag_seconds)),
    ]);
  const notes = [
    someOf(cluster.groups.length, cluster.groups.length + cluster.omitted_groups),
    cluster.silent_coordinators > 0 ? `no answer from ${counted(cluster.silent_coordinators, "coordinator")}` : "",
  ];
  const headings = ["Group", "Topic", "State", "#Members", "#Lag", "#Behind by"];
  fill("groups", notes.filter(Boolean).join(" · "), table(headings, rows));
}

/** Returns the sum of `read` over a topic's partitions, or null if any partition's offsets are unknown. */
function total(topic, read) {
  const known = topic.partitions.filter((partition) => partition.end !== null);
  return known.length === topic.partition_count ? sum(known.map(read)) : null;
}

function showTopics() {
  const topics = matching("topics", cluster.topics);
  const chosen = topics.find((topic) => topic.name === chosenTopic) ?? topics[0];
  const rows = topics.map((topic) => {
    const button = element("button", "", name(topic.name));
    button.ariaPressed = topic === chosen;
    button.value = topic.name;
    const troubles = troubleTags(topic);
    return [
      button,
      troubles.length > 0 ? troubles : tag("good", "in sync"),
      whole(topic.partition_count),
      whole(topic.copies),
      whole(total(topic, ({ start, end }) => end - start)),
      bytes(total(topic, (partition) => partition.size_bytes)),
    ];
  });
  const headings = ["Topic", "State", "#Partitions", "#Copies", "#Offsets", "#Size"];
  fill("topics", someOf(cluster.topics.length, cluster.topic_count), table(headings, rows));
  showPartitions(chosen);
}

function showPartitions(topic) {
  const rows = (topic?.partitions ?? []).map((partition) => [
    partition.index,
    partition.leader ?? tag("bad", "none"),
    partition.replicas.map((broker) => {
      const isInSync = partition.in_sync.includes(broker);
      return Object.assign(tag(isInSync ? "good" : "bad out", broker), { title: isInSync ? "in sync" : "out of sync" });
    }),
    `${partition.in_sync.length} of ${partition.replicas.length}`,
    whole(partition.start),
    whole(partition.end),
    bytes(partition.size_bytes),
  ]);
  const note = topic
    ? [`of ${topic.name}`, someOf(rows.length, topic.partition_count)].filter(Boolean).join(" · ")
    : "";
  fill("partitions", note, table(["Partition", "Leader", "Replicas", "#In sync", "#Start", "#End", "#Size"], rows));
}

function showCluster() {
  if (cluster === null) return;
  const down = cluster.nodes.filter((node) => node.state !== "live").length;
  const troubles = [
    ...(cluster.id === null ? [tag("warn", "joining its cluster")] : []),
    ...(cluster.id !== null && !cluster.has_controller ? [tag("bad", "no controller")] : []),
    ...(down > 0 ? [tag("bad", `${counted(down, "node")} down`)] : []),
    ...troubleTags(cluster),
  ];
  find("#health").replaceChildren(...(troubles.length > 0 ? troubles : [tag("good", "all replicas in sync")]));
  find("#cluster-id").textContent = cluster.id ? `cluster ${cluster.id}` : "";
  find("#totals").textContent = [
    counted(cluster.nodes.length, "node"),
    counted(cluster.topic_count, "topic"),
    counted(cluster.partition_count, "partition"),
    counted(cluster.groups.length + cluster.omitted_groups, "group"),
  ].join(" · ");
  showNodes();
  showGroups();
  showTopics();
}

/** Turns the parts of `text` between backticks into code elements. */
const withCode = (text) => text.split("`").map((part, at) => (at % 2 === 1 ? element("code", "", part) : part));

function showDoctor({ age_seconds, error, report }) {
  if (age_seconds === null) return fill("doctor", "", element("p", "quiet", "Examining the cluster…"));
  const note = `${seconds(Math.round(age_seconds))} ago`;
  if (error) return fill("doctor", note, element("p", "bad", `The examination failed: ${error}`));
  const findings = report.findings.map((finding) =>
    element(
      "div",
      "finding",
      element(
        "p",
        "",
        tag(finding.severity === "critical" ? "bad" : "warn", finding.severity),
        element("b", "", `${finding.id}: ${finding.subject}`),
      ),
      element("p", "", finding.evidence),
      element("p", "quiet", ...withCode(finding.remedy)),
    ),
  );
  const gaps = report.unchecked.map((gap) =>
    element("p", "finding quiet", `Not checked: ${gap.what} (${gap.count}): ${gap.reason}`),
  );
  const none = element("p", "good", gaps.length > 0 ? "No findings in what was checked." : "No findings.");
  return fill("doctor", note, ...(findings.length > 0 ? findings : [none]), ...gaps);
}

find("#groups input").oninput = find("#topics input").oninput = showCluster;
find("#topics .body").onclick = (event) => {
  chosenTopic = event.target.closest("tr")?.querySelector("button")?.value ?? chosenTopic;
  showCluster();
};
poll("dashboard/cluster", 3000, (answer) => {
  cluster = answer;
  showCluster();
});
poll("dashboard/doctor", 2000, showDoctor);
