//! What a log knows of its remote segments, and where its local part begins.

use super::Log;
use crate::protocol::ids::Offset;
use crate::runtime::env::Disk;
use crate::storage::remote::TieredLog;

impl<D: Disk> Log<D> {
    /// Returns what the partition has in the object store, or `None` if it never had anything there.
    #[inline]
    pub fn tiered(&self) -> Option<TieredLog> {
        self.tiered.borrow().as_deref().copied()
    }

    /// Adopts the partition's metadata about its remote segments. Call this before the log's offsets are shown to
    /// anyone, since a follower that took the local start for the log start would give up the remote segments.
    pub fn set_tiered(&self, tiered: Option<&TieredLog>) {
        self.tiered.replace(tiered.copied().map(Box::new));
    }

    /// Returns the log start offset, which may lie in a remote segment.
    #[inline]
    pub fn start_offset(&self) -> Offset {
        let first_local = self.segments.first_base();
        let first = match self.tiered.borrow().as_deref() {
            Some(tiered) if !tiered.is_empty() => tiered.extent.base.min(first_local),
            _ => first_local,
        };
        first.max(self.cleanup.borrow().start)
    }

    /// Returns the first offset that is read from the local segments. The offsets from the log start offset up to it
    /// are read from the object store.
    #[inline]
    pub fn local_start_offset(&self) -> Offset {
        let start = self.segments.first_base().max(self.cleanup.borrow().start);
        match self.tiered.borrow().as_deref() {
            Some(tiered) => start.max(self.superseded_below(tiered)),
            None => start,
        }
    }

    /// Returns the offset below which this log's batches may differ from the uploaded ones. They do after a leader has
    /// lacked uploaded records, and the log then has another leader epoch than the last uploaded batch.
    pub(super) fn superseded_below(&self, tiered: &TieredLog) -> Offset {
        let end = tiered.extent.end;
        if end <= self.end_offset() && self.epochs().epoch_at(end + -1) != tiered.last_epoch {
            end
        } else {
            tiered.supersedes_below.min(self.end_offset())
        }
    }
}
