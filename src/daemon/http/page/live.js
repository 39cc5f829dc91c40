// Shows this node's throughput, latency and load per shard, from the difference between two readings of its counters.
// The sections are kept while another view is shown, so that the charts keep their history.

import { brokerId } from "./brokers.js";
import { Chart } from "./chart.js";
import { element, tag, update } from "./dom.js";
import { nodeFeed } from "./feed.js";
import { amount, bytes, counted, micros, seconds, sum } from "./units.js";

/** The rate between two readings that are further apart than this is not drawn, because it would hide any peak. */
const LONGEST_GAP_SECONDS = 10;

const perSecond = (format) => (value) => (value === null ? format(value) : `${format(value)}/s`);
const charts = {
  bytes: new Chart("bytes", "Throughput", ["in", "out"], perSecond(bytes), 1024),
  records: new Chart("records", "Records", ["in", "out"], perSecond(amount)),
  produce: new Chart("produce", "Produce latency", ["p50", "p99"], micros),
  fetch: new Chart("fetch", "Fetch latency", ["p50", "p99"], micros),
};
const heading = element("h2", { id: "node", class: "wide" }, "This node");
const shards = element("section", { id: "shards", class: "wide", "aria-label": "Load per shard", hidden: "" });
const chartSections = Object.values(charts).map((chart) => chart.section);

export const nodeSections = [heading, element("div", "charts wide", chartSections), shards];

/** Estimates a quantile of a histogram. Like Prometheus, it assumes that values are spread evenly in each bucket. */
function quantile(share, counts, bounds) {
  let rank = share * sum(counts);
  for (const [bucket, count] of counts.entries()) {
    if (count > 0 && rank <= count) {
      const low = bounds[bucket - 1] ?? 0;
      return low + (((bounds[bucket] ?? low) - low) * rank) / count;
    }
    rank -= count;
  }
  return null;
}

/** Creates the part for one shard. `rate` returns a counter's rate per second, and is null if rates are unknown. */
function shardLoad(node, shard, index, rate) {
  const percent = rate && Math.min(100, Math.round(100 * rate("cpu_seconds")));
  const place = ` broker ${brokerId(node, index)} · ${shard.core === null ? "any core" : `core ${shard.core}`}`;
  const title = element("span", "", element("b", "", `Shard ${index}`), element("span", "quiet", place));
  const load = shard.responsive ? element("b", "", rate ? `${percent}% CPU` : "–") : tag("bad", "not answering");
  const bar = element("progress", {
    class: percent < 70 ? "first" : percent < 90 ? "warn" : "bad",
    max: 100,
    value: percent ?? 0,
    "aria-hidden": true,
  });
  const facts = rate && [
    `${amount(rate("requests"))} requests/s`,
    `${bytes(rate("bytes_in"))}/s in`,
    `${bytes(rate("bytes_out"))}/s out`,
    counted(shard.connections, "connection"),
    counted(shard.stalls, "stall"),
  ];
  return element("div", "shard", element("p", "", title, load), bar, element("p", "quiet", facts?.join(" · ") ?? "–"));
}

/** Adds a sample to each chart. A sum is unknown if any shard's rates are. */
function addSamples(now, earlier, rates) {
  const isKnown = !rates.includes(null);
  for (const unit of ["bytes", "records"]) {
    const total = (way) => (isKnown ? sum(rates.map((rate) => rate(`${unit}_${way}`))) : null);
    charts[unit].add(now.uptime_seconds, ["in", "out"].map(total));
  }
  for (const api of ["produce", "fetch"]) {
    const counts = isKnown ? now.latency[api].map((count, bucket) => count - earlier.latency[api][bucket]) : [];
    const quantiles = [0.5, 0.99].map((share) => quantile(share, counts, now.latency.bounds_us));
    charts[api].add(now.uptime_seconds, quantiles);
  }
}

let before = null;

nodeFeed.onChange(() => {
  const { answer: now, failure } = nodeFeed;
  if (now === null) return;
  const disk = now.disk ? [`${bytes(now.disk.free_bytes)} of ${bytes(now.disk.size_bytes)} free`] : [];
  const uptime = failure ? "not answering" : `up ${seconds(Math.round(now.uptime_seconds))}`;
  const facts = [`version ${now.version}`, uptime, ...disk];
  update(heading, `Node ${now.node} `, element("span", "quiet", facts.join(" · ")));

  // A restart resets the counters, so a reading from before it cannot be compared with this one.
  const elapsed = before?.started === now.started ? now.uptime_seconds - before.uptime_seconds : Infinity;
  const earlier = !failure && elapsed <= LONGEST_GAP_SECONDS ? before : null;
  // A shard that does not answer repeats its last counters, which would look like no traffic.
  const rates = now.shards.map((shard, index) => {
    const old = earlier?.shards[index];
    return shard.responsive && old?.responsive ? (name) => (shard[name] - old[name]) / elapsed : null;
  });
  shards.hidden = false;
  update(
    shards,
    now.shards.map((shard, index) => shardLoad(now.node, shard, index, rates[index])),
  );
  if (failure) Object.values(charts).forEach((chart) => chart.interrupt());
  else if (before) addSamples(now, earlier, rates);
  before = now;
});
