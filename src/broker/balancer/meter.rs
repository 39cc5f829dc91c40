//! Measures a shard's load, and estimates each replica's part of it.
//!
//! Timing each replica's work would cost clock readings on the data path, and would miss the work that replicas share,
//! such as reading a request or writing the journal. So the shard's CPU time is divided by the replicas' traffic.

use std::time::Instant;

use super::mover::may_move;
use super::{ReplicaLoad, ShardLoad};
use crate::broker::replicas::Work;
use crate::broker::state::Shard;
use crate::runtime::env::{Env, Load, core_share};

/// The most replicas that a shard reports in one round.
const MAX_REPORTED_REPLICAS: usize = 4096;
/// The typical CPU time for an append or a read, and for each of its bytes (`docs/performance.md`).
const SECONDS_PER_OPERATION: f64 = 5e-6;
const SECONDS_PER_BYTE: f64 = 1e-9;
/// A replica is charged at most this many times its typical cost. A shard may be busy with other work, such as offset
/// commits or compaction, and its nearly idle replicas must not be taken for the cause.
const MAX_TIMES_TYPICAL: f64 = 100.0;

/// Holds the shard's totals at the start of the current round.
pub struct LoadMeter {
    started_at: Instant,
    totals: Load,
}

impl LoadMeter {
    pub fn new<E: Env>() -> Self {
        Self {
            started_at: E::now(),
            totals: E::load(),
        }
    }

    /// Ends the current round, and returns its load.
    pub async fn measure<E: Env>(&mut self, shard: &Shard<E>) -> ShardLoad {
        let before = std::mem::replace(self, Self::new::<E>());
        let length = self.started_at - before.started_at;
        let mut active = shard.replicas.activity.end_period(length).await;
        if length.is_zero() {
            return ShardLoad::default();
        }
        let cpu = (self.totals.cpu - before.totals.cpu).div_duration_f64(length);
        shard.recent_cpu.set(Some(cpu));
        let busy = (self.totals.busy - before.totals.busy).div_duration_f64(length);
        let process_cpu = (self.totals.process_cpu - before.totals.process_cpu).div_duration_f64(length);
        let typical_cpu = |work: &Work| typical_seconds(work) / length.as_secs_f64();
        let times_typical = times_typical(cpu, active.iter().map(|(_, work)| typical_cpu(work)).sum());
        if active.len() > MAX_REPORTED_REPLICAS {
            active.select_nth_unstable_by(MAX_REPORTED_REPLICAS, |(_, a), (_, b)| {
                typical_seconds(b).total_cmp(&typical_seconds(a))
            });
        }
        let mut replicas = Vec::new();
        for (replica, work) in active.into_iter().take(MAX_REPORTED_REPLICAS) {
            replicas.push(ReplicaLoad {
                key: replica.key,
                cpu: typical_cpu(&work) * times_typical,
                may_move: may_move(shard, &replica),
            });
            E::yield_if_needed().await;
        }
        ShardLoad {
            cpu,
            busy,
            process_cpu,
            replicas,
        }
    }
}

/// Counts a shard as busy also while other threads work for it on its core. The shard's own thread sleeps while its
/// helper threads compress batches, and while the kernel's workers write them, although its core has no time to spare.
pub fn count_other_threads_as_busy(loads: &mut [ShardLoad]) {
    let cpu_of_all_shards = loads.iter().map(|load| load.cpu).sum();
    for load in loads {
        load.busy = load
            .busy
            .max(core_share(load.cpu, cpu_of_all_shards, load.process_cpu));
    }
}

fn typical_seconds(work: &Work) -> f64 {
    let bytes = work.written_bytes + work.fetched_bytes + work.replicated_bytes;
    work.operations as f64 * SECONDS_PER_OPERATION + bytes as f64 * SECONDS_PER_BYTE
}

/// Returns the factor that turns a replica's typical cost into its part of the shard's measured `cpu`.
fn times_typical(cpu: f64, typical_cpu_of_all: f64) -> f64 {
    (cpu / typical_cpu_of_all).min(MAX_TIMES_TYPICAL)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_replicas_share_all_of_the_cpu_time_and_a_trickle_gets_next_to_none() {
        let cpu_of = |operations, written_bytes| {
            let typical = typical_seconds(&Work {
                operations,
                written_bytes,
                ..Work::default()
            });
            typical * times_typical(0.9, typical)
        };
        assert!((cpu_of(10_000, 100_000_000) - 0.9).abs() < 1e-9);
        assert!(cpu_of(10, 10_000) < 0.01);
    }
}
