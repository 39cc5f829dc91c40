//! What a replica knows of harm to its log, and what it tells the controller about that.

use std::cell::Cell;

use crate::metadata::Partition;
use crate::metadata::controller::ReplicaReport;
use crate::protocol::ids::{NodeId, Offset};
use crate::runtime::env::Disk;
use crate::storage::log::{Log, ReplacedDir};

#[derive(Default)]
pub struct Health {
    /// The log has lost records, and is not open. It is known to have reached this offset.
    pub lost_end: Cell<Option<Offset>>,
    /// What is left of that log.
    pub remaining_bytes: Cell<u64>,
    /// The log is closed for work on its files, which can take minutes.
    pub is_reopening: Cell<bool>,
    /// A loss has been accepted, and the log stays closed until it has been salvaged.
    pub awaits_salvage: Cell<bool>,
    /// The harmed files, which stay until the new copy is in sync in case the leader is lost meanwhile.
    pub replaced_dir: Cell<Option<ReplacedDir>>,
}

impl Health {
    pub(in crate::broker) fn remove_replaced_dir<D: Disk>(&self) {
        if let Some(dir) = self.replaced_dir.take() {
            dir.remove::<D>();
        }
    }

    /// Adds to `report` whatever the partition's `state` does not show yet.
    pub(in crate::broker) fn review<D: Disk>(
        &self,
        node: NodeId,
        state: &Partition,
        log: Option<&Log<D>>,
        report: &mut ReplicaReport,
    ) {
        let is_listed_as_damaged = state.damaged_replicas.contains(&node);
        let is_counted_on =
            state.is_electable(node) || state.last_known_elr.contains(&node) || is_listed_as_damaged;
        // Under a leader the log is copied afresh with the next change to the partition, which the report brings about.
        let awaits_change = state.has_leader() && !state.has_lost_log_on(node);
        report.lost_end = self.lost_end.get().filter(|_| is_counted_on || awaits_change);
        let Some(log) = log else { return };
        report.is_log_open = state.leader == node && !state.lost_logs.is_empty();
        if log.is_damaged() {
            report.is_damaged = (!is_listed_as_damaged).then_some(true);
        } else if is_listed_as_damaged && log.is_scrubbed() {
            report.is_damaged = Some(false);
        } else if is_listed_as_damaged {
            // A log forgets its damage when it is closed, so it has to prove that it has none.
            log.request_scrub();
        }
    }
}
