//! The counters behind the dashboard's charts. The page asks each second, and works out the rates.

use serde_json::{Value, json};

use super::observer::{Observer, merged};
use crate::protocol::wire::{FetchRequest, ProduceRequest, Request};
use crate::util::histogram::BOUNDS_US;

pub async fn gather(observer: &Observer) -> Value {
    let uptime = observer.started.elapsed();
    let shards = observer.vitals().await;
    let latency = |key| merged(&shards, |it| it.meters.latencies.of(key)).counts().collect::<Vec<_>>();
    let each = shards.iter().map(|shard| {
        let load = &shard.vitals.load;
        let meters = &shard.vitals.meters;
        json!({
            "core": shard.core,
            "responsive": shard.is_responsive,
            "cpu_seconds": load.cpu.as_secs_f64(),
            "stalls": load.stalls,
            "connections": meters.connections.get(),
            "requests": shard.vitals.counters.requests.get(),
            "records_in": meters.traffic.produced.records.get(),
            "bytes_in": meters.traffic.produced.bytes.get(),
            "records_out": meters.traffic.fetched.records.get(),
            "bytes_out": meters.traffic.fetched.bytes.get(),
        })
    });
    let space = shards.iter().find_map(|shard| shard.vitals.meters.space.get());
    json!({
        "node": observer.config.node_id.0,
        "version": env!("CARGO_PKG_VERSION"),
        "uptime_seconds": uptime.as_secs_f64(),
        "started": observer.started_unix_seconds,
        "disk": space.map(|space| json!({ "free_bytes": space.free_bytes, "size_bytes": space.total_bytes })),
        "shards": each.collect::<Vec<_>>(),
        "latency": { "bounds_us": BOUNDS_US, "produce": latency(ProduceRequest::KEY), "fetch": latency(FetchRequest::KEY) },
    })
}
