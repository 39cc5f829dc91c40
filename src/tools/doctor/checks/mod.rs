//! The doctor's checks. Each file looks for one kind of problem, as a pure function of the cluster snapshot.

mod certificates;
mod compaction;
mod damage;
mod disks;
mod hot_cores;
mod hot_partitions;
mod leaders;
mod members;
mod ports;
mod queues;
mod replication;
mod retention;
mod sizes;
mod tiny_batches;
mod uploads;
mod voters;

use super::report::Finding;
use super::snapshot::ClusterSnapshot;

const HOUR_S: f64 = 3600.0;
const DAY_S: f64 = 24.0 * HOUR_S;
const MIB: f64 = (1 << 20) as f64;

/// Runs every check, and returns their findings.
pub fn all(snapshot: &ClusterSnapshot) -> Vec<Finding> {
    let checks = [
        ports::check,
        certificates::check,
        voters::check,
        replication::check,
        damage::check,
        leaders::check,
        uploads::check,
        disks::check,
        retention::check,
        members::check,
        queues::check,
        hot_partitions::check,
        hot_cores::check,
        sizes::check,
        tiny_batches::check,
        compaction::check,
    ];
    checks.iter().flat_map(|check| check(snapshot)).collect()
}

#[cfg(test)]
mod tests;
