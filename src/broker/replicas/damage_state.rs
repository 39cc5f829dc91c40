//! Tracks whether a replica's log is damaged or has lost records, and reports both to the controller. `docs/damage.md`
//! describes how such a log is repaired or copied again.

use std::cell::Cell;

use crate::metadata::Partition;
use crate::metadata::controller::ReplicaReport;
use crate::protocol::ids::{NodeId, Offset};
use crate::runtime::env::Disk;
use crate::storage::log::{Log, ReplacedDir};

/// The part of a log's damage that its replica must remember while the log is closed.
#[derive(Default)]
pub struct DamageState {
    /// If the log has lost records and so is not open, the end offset that it is known to have reached.
    pub lost_end: Cell<Option<Offset>>,
    /// The size of the files that are left of a log that has lost records.
    pub remaining_bytes: Cell<u64>,
    /// Whether the log is closed for a repair of its files, which can take minutes.
    pub is_reopening: Cell<bool>,
    /// Whether a loss has been accepted, and `LogRepairer` has yet to salvage the log by keeping only its intact
    /// batches.
    pub awaits_salvage: Cell<bool>,
    /// Whether the log is to be copied from its leader again, and the empty log for that could not be created.
    pub awaits_empty_log: Cell<bool>,
    /// The damaged files that a new copy is replacing. They are kept until that copy joins the ISR, in case the leader
    /// is lost meanwhile.
    pub replaced_dir: Cell<Option<ReplacedDir>>,
}

impl DamageState {
    /// Deletes the damaged files that a new copy has replaced, if there are any.
    pub(in crate::broker) fn remove_replaced_dir<D: Disk>(&self) {
        if let Some(dir) = self.replaced_dir.take() {
            dir.remove::<D>();
        }
    }

    /// Adds to `report` any loss, damage or completed repair that the partition's `state` does not show yet.
    pub(in crate::broker) fn add_to_report<D: Disk>(
        &self,
        node: NodeId,
        state: &Partition,
        log: Option<&Log<D>>,
        report: &mut ReplicaReport,
    ) {
        let is_listed_as_damaged = state.damaged_replicas.contains(&node);
        let controller_relies_on_log =
            state.is_electable(node) || state.last_known_elr.contains(&node) || is_listed_as_damaged;
        // `ReplicaManager::replica_for` starts to copy a lost log again only when the partition's metadata changes.
        // Reporting the loss makes the controller raise the partition epoch, so the loss is reported even if the
        // controller does not rely on this log.
        let awaits_change = state.has_leader() && !state.has_lost_log_on(node);
        report.lost_end = self
            .lost_end
            .get()
            .filter(|_| controller_relies_on_log || awaits_change);
        let Some(log) = log else { return };
        report.is_log_open = state.leader == node && !state.lost_logs.is_empty();
        if log.is_damaged() {
            report.is_damaged = (!is_listed_as_damaged).then_some(true);
        } else if is_listed_as_damaged && log.is_scrubbed() {
            report.is_damaged = Some(false);
        } else if is_listed_as_damaged {
            // A log forgets its damage when it is closed, so only a complete scrub can prove that it has none.
            log.request_scrub();
        }
    }
}
