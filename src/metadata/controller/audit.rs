//! Adds entries to the audit trail.

use std::collections::BTreeMap;

use super::{Operation, Proposal};
use crate::metadata::audit::{self, Change, MAX_TRAIL_BYTES, Origin};
use crate::protocol::wire::structs;

/// The most that the entries of one operation may take. Any more would mostly drop the operation's own first entries
/// from the trail.
const MAX_OPERATION_BYTES: usize = MAX_TRAIL_BYTES / 2;

structs! {
    /// Records changes that a broker is about to make outside the metadata. It needs protocol version 2.
    RecordChanges { origin: Origin, changes: Vec<Change> }
}

impl Operation for RecordChanges {
    type Reply = ();

    fn decide(self, proposal: &mut Proposal<'_>) {
        proposal.record_changes(&self.origin, self.changes);
    }
}

impl Proposal<'_> {
    /// Runs an operation that `origin` has asked for, and adds an audit entry for each resource that it changes.
    pub fn audited<T>(&mut self, origin: &Origin, operation: impl FnOnce(&mut Self) -> T) -> T {
        let before = self.draft.clone();
        let reply = operation(self);
        let changes = audit::changes_between(&before, &self.draft, &self.records);
        self.record_changes(origin, changes);
        reply
    }

    /// Adds an entry for each change, up to [`MAX_OPERATION_BYTES`]. The further changes are only counted.
    fn record_changes(&mut self, origin: &Origin, changes: Vec<Change>) {
        let mut size_bytes = 0;
        let mut further = BTreeMap::<_, usize>::new();
        for change in changes {
            size_bytes += change.size_bytes() + origin.principal.len() + origin.client_id.len();
            if size_bytes <= MAX_OPERATION_BYTES {
                self.record_change(origin, change);
            } else {
                *further.entry((change.kind, change.action)).or_default() += 1;
            }
        }
        for ((kind, action), count) in further {
            self.record_change(origin, Change::new(kind, format!("({count} more)"), action));
        }
    }

    fn record_change(&mut self, origin: &Origin, change: Change) {
        if self.draft.has_audit_trail() {
            let entry = self.draft.audit.next_entry(self.now_ms, origin.clone(), change);
            self.add(entry);
        } else {
            audit::log_change(origin, &change);
        }
    }
}
