//! Builds the JSON behind the dashboard's charts. The page polls these counters every second, and computes the rates
//! itself.

use serde_json::{Value, json};

use super::collector::{MetricsCollector, merge_histograms};
use crate::protocol::wire::{FetchRequest, ProduceRequest, Request};
use crate::util::histogram::BOUNDS_US;

/// Returns the body of `/dashboard/live`.
pub async fn gather(collector: &MetricsCollector) -> Value {
    let uptime = collector.started.elapsed();
    let shards = collector.shard_metrics().await;
    let latency = |key| {
        merge_histograms(&shards, |metrics| metrics.meters.latencies.of(key))
            .counts()
            .collect::<Vec<_>>()
    };
    let per_shard = shards.iter().map(|shard| {
        let load = &shard.metrics.load;
        let meters = &shard.metrics.meters;
        json!({
            "core": shard.core,
            "responsive": shard.is_responsive,
            "cpu_seconds": load.cpu.as_secs_f64(),
            "stalls": load.stalls,
            "connections": meters.connections.get(),
            "requests": shard.metrics.counters.requests.get(),
            "records_in": meters.traffic.produced.records.get(),
            "bytes_in": meters.traffic.produced.bytes.get(),
            "records_out": meters.traffic.fetched.records.get(),
            "bytes_out": meters.traffic.fetched.bytes.get(),
        })
    });
    let space = shards.iter().find_map(|shard| shard.metrics.meters.space.get());
    json!({
        "node": collector.config.node_id.0,
        "version": env!("CARGO_PKG_VERSION"),
        "uptime_seconds": uptime.as_secs_f64(),
        "started": collector.started_unix_seconds,
        "disk": space.map(|space| json!({ "free_bytes": space.free_bytes, "size_bytes": space.total_bytes })),
        "shards": per_shard.collect::<Vec<_>>(),
        "latency": { "bounds_us": BOUNDS_US, "produce": latency(ProduceRequest::KEY), "fetch": latency(FetchRequest::KEY) },
    })
}
