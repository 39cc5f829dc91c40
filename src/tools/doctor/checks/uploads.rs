//! Finds tiered partitions whose records do not reach the object store.

use std::collections::BTreeSet;

use crate::tools::doctor::report::{Finding, Severity};
use crate::tools::doctor::snapshot::ClusterSnapshot;
use crate::util::text::printable;
use crate::util::words::{count, format_duration, format_size, list_briefly};

pub fn check(snapshot: &ClusterSnapshot) -> Vec<Finding> {
    let stalled: Vec<_> = snapshot
        .partitions()
        .filter_map(|(name, _, partition)| Some((name, partition.leader?, partition.uploads.as_ref()?)))
        .filter(|(.., uploads)| uploads.are_stalled())
        .collect();
    if stalled.is_empty() {
        return Vec::new();
    }
    let uploads = || stalled.iter().map(|(.., uploads)| uploads);
    let backlog_bytes: f64 = uploads().map(|uploads| uploads.unuploaded_bytes).sum();
    let overdue_s = uploads().map(|uploads| uploads.overdue_s).fold(0.0, f64::max);
    let failure = uploads().find_map(|uploads| uploads.failure.as_deref());
    let nodes: BTreeSet<_> = stalled
        .iter()
        .map(|(_, leader, _)| snapshot.node_of(*leader))
        .collect();
    vec![Finding {
        id: "uploads-stalled",
        severity: Severity::Warning,
        subject: count(stalled.len(), "partition"),
        evidence: format!(
            "{} of {} have been waiting for an upload for up to {}{}",
            format_size(backlog_bytes),
            list_briefly(stalled.iter().map(|(name, ..)| name)),
            format_duration(overdue_s),
            failure
                .map(|failure| format!(": {}", printable(failure)))
                .unwrap_or_default()
        ),
        figures: [
            ("partitions", stalled.len() as i64),
            ("backlog_bytes", backlog_bytes as i64),
            ("overdue_seconds", overdue_s as i64),
        ]
        .into(),
        remedy: format!(
            "Check the object store and its credentials, and the log of node {}. The records stay on the disks until \
             they are uploaded.",
            list_briefly(&nodes)
        ),
    }]
}
