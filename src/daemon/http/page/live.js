// Shows this node's throughput, latency and load per core, from the difference between two readings of its counters.

import { Chart } from "./chart.js";
import { amount, bytes, counted, element, find, micros, poll, seconds, sum, tag } from "./shared.js";

const perSecond = (format) => (value) => `${format(value)}/s`;
const charts = {
  bytes: new Chart(find("#bytes"), ["in", "out"], perSecond(bytes)),
  records: new Chart(find("#records"), ["in", "out"], perSecond(amount)),
  produce: new Chart(find("#produce"), ["p50", "p99"], micros),
  fetch: new Chart(find("#fetch"), ["p50", "p99"], micros),
};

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

/** Creates the panel of one shard. `rate` returns the rate per second of the counter with a given name. */
function core(shard, index, rate) {
  const percent = Math.min(100, Math.round(100 * rate("cpu_seconds")));
  const fill = element("div", percent < 70 ? "first" : percent < 90 ? "warn" : "bad");
  fill.style.width = `${percent}%`;
  const title = element(
    "span",
    "",
    element("b", "", shard.core === null ? "Any core" : `Core ${shard.core}`),
    element("span", "quiet", ` shard ${index}`),
  );
  const load = shard.responsive ? element("b", "", `${percent}%`) : tag("bad", "not answering");
  const facts = [
    `${amount(rate("requests"))} requests/s`,
    `${bytes(rate("bytes_in"))}/s in`,
    `${bytes(rate("bytes_out"))}/s out`,
    counted(shard.connections, "connection"),
    counted(shard.stalls, "stall"),
  ];
  const details = element("p", "quiet", facts.join(" · "));
  return element("div", "core", element("p", "", title, load), element("div", "bar", fill), details);
}

let before = null;

poll("dashboard/live", 1000, (now) => {
  const disk = now.disk ? [`${bytes(now.disk.free_bytes)} of ${bytes(now.disk.size_bytes)} free`] : [];
  document.title = `Raudal node ${now.node}`;
  find("#node").textContent = `Node ${now.node}`;
  find("#about").textContent = [`version ${now.version}`, `up ${seconds(now.uptime_seconds)}`, ...disk].join(" · ");

  // A restart resets the counters, so a reading from before it cannot be compared with this one.
  if (before?.started !== now.started) before = null;
  const earlier = before ?? now;
  const elapsed = now.uptime_seconds - earlier.uptime_seconds || 1;
  const rates = now.shards.map((shard, index) => (name) => (shard[name] - earlier.shards[index][name]) / elapsed);
  find("#cores").replaceChildren(...now.shards.map((shard, index) => core(shard, index, rates[index])));
  if (before) {
    for (const unit of ["bytes", "records"]) {
      const total = (way) => sum(rates.map((rate) => rate(`${unit}_${way}`)));
      charts[unit].add(now.uptime_seconds, ["in", "out"].map(total));
    }
    for (const api of ["produce", "fetch"]) {
      const counts = now.latency[api].map((count, bucket) => count - before.latency[api][bucket]);
      charts[api].add(
        now.uptime_seconds,
        [0.5, 0.99].map((share) => quantile(share, counts, now.latency.bounds_us)),
      );
    }
  }
  before = now;
});
