//! Records a log's state now and then, so that recovery can skip everything before that point.

use std::cell::{Cell, RefCell};
use std::time::Instant;

use super::segment::Summary;
use super::{Log, LogError, Position};
use crate::protocol::ids::Offset;
use crate::protocol::wire::structs;
use crate::runtime::env::{Disk, Lock, replace_file};
use crate::storage::epochs::LeaderEpochs;
use crate::storage::producers::StoredProducer;
use crate::storage::stored::{Magic, seal};
use crate::storage::transactions::StoredTransactions;

pub const CHECKPOINT_FILE: &str = "recovery.checkpoint";
pub const CHECKPOINT_MAGIC: Magic = *b"RAUDALCP";
/// Far more than the most segments and producers need.
pub const MAX_CHECKPOINT_BYTES: usize = 256 << 20;
pub const EPOCHS_FILE: &str = "leader-epoch-checkpoint";

structs! {
    /// A log's state at `end`. The segments and index entries that it counts are all on the disk.
    Checkpoint { end: Position, segments: Vec<Summary>, producers: Vec<StoredProducer>, history: History } + {
        0 => transactions: StoredTransactions [0..],
        // The text of the epochs file, which has no checksum of its own. Format 1 lacks it.
        1 => epochs: String [0..],
    }
    /// What has been deleted from a log, and how far it has been compacted.
    History {
        /// What DeleteRecords asked for. The first segment may start later.
        start: Offset,
        clean_below: Offset,
        /// The last pass ran out of memory for keys.
        is_unfinished: bool,
        /// The passes whose tombstones are still there, oldest first.
        cleanings: Vec<Cleaning>,
    } + {
        // The high watermark of a log that has other replicas.
        0 => committed: Offset [0..],
        // No replica still has a record that a tombstone below this offset deletes, so those tombstones may be gone.
        1 => all_compacted_below: Offset [0..],
    }
    Cleaning { below: Offset, at_ms: i64 }
}

impl Checkpoint {
    pub fn leader_epochs(&self) -> Option<LeaderEpochs> {
        LeaderEpochs::parse(&self.epochs)
    }

    /// A checksum shows that this is what was written. Recovery also relies on its making sense.
    pub fn is_consistent(&self) -> bool {
        let Self { end, segments, .. } = self;
        segments.is_sorted_by(|one, next| one.base < next.base)
            && segments.last().is_some_and(|last| (last.base, last.size_bytes) == (end.segment, end.byte))
            && end.offset.cmp(&end.segment) == end.byte.cmp(&0)
    }
}

pub(super) struct Checkpoints {
    /// Where the last one ended.
    pub end: Cell<Position>,
    pub taken_at: Cell<Instant>,
    /// The last one is out of date although it ends at the log's end, as after an index rebuild.
    pub stale: Cell<bool>,
    /// What the epochs file holds.
    pub epochs: RefCell<LeaderEpochs>,
    /// The state at the latest roll, until it is stored.
    pub at_roll: RefCell<Option<Draft>>,
    pub lock: Lock,
}

/// A checkpoint of batches that may not be written yet.
pub(super) struct Draft {
    pub end: Position,
    /// The segment that it ends in. Those before it are sealed, and change only under the lock.
    pub last: Summary,
    pub producers: Vec<StoredProducer>,
    pub transactions: StoredTransactions,
    pub history: History,
    pub epochs: LeaderEpochs,
}

impl<D: Disk> Log<D> {
    pub(super) fn draft(&self) -> Draft {
        let end = self.writes.accepted();
        Draft {
            end,
            last: self.segments.at(end.segment).summary.get(),
            producers: self.producers.borrow().stored(),
            transactions: self.producers.borrow().transactions.stored(),
            history: self.history.borrow().clone(),
            epochs: self.epochs().clone(),
        }
    }

    /// Syncs everything accepted so far, with its indexes, and then records that.
    pub(super) async fn checkpoint(&self) -> Result<(), LogError> {
        let _only_one = self.checkpoints.lock.hold().await;
        if self.has_other_replicas() && self.history.borrow().committed != self.high_watermark() {
            self.history.borrow_mut().committed = self.high_watermark();
            self.checkpoints.stale.set(true);
        }
        let index_damaged = self.segments.all().iter().any(|segment| !segment.index_is_trusted());
        if self.checkpoints.stale.take()
            || index_damaged
            || self.checkpoints.end.get() < self.writes.accepted()
        {
            self.store(self.draft(), |_| {}).await.inspect_err(|_| self.checkpoints.stale.set(true))?;
        }
        Ok(())
    }

    /// Does the same up to the latest roll. Syncing the active segment too would stall its appends,
    /// which wait for any page that the file system is giving a place on the disk.
    pub(super) async fn checkpoint_roll(&self) -> Result<(), LogError> {
        let _only_one = self.checkpoints.lock.hold().await;
        match self.checkpoints.at_roll.take() {
            // At the same end, the stored one has the segment as it was before it was sealed.
            Some(draft) if draft.end >= self.checkpoints.end.get() => self.store(draft, |_| {}).await,
            _ => Ok(()),
        }
    }

    /// The caller holds the lock. `edit` may change the list of segments that is recorded.
    pub(super) async fn store(
        &self,
        draft: Draft,
        edit: impl FnOnce(&mut Vec<Summary>),
    ) -> Result<(), LogError> {
        let Draft { end, last, producers, transactions, history, epochs } = draft;
        self.request_write(self.writes.accepted());
        self.reached(|| self.writes.written(), end).await?;
        self.sync_up_to(end).await?;
        let mut segments = Vec::new();
        for place in 0..=self.segments.index_of(end.segment) {
            let segment = self.segments.all()[place].clone();
            segments.push(if segment.base == last.base { last } else { segment.summary.get() });
            segment.sync_indexes(&self.storage).await?;
        }
        edit(&mut segments);
        let checkpoint =
            Checkpoint { end, segments, producers, history, transactions, epochs: epochs.to_string() };
        debug_assert!(checkpoint.is_consistent());
        let files = &self.storage.files;
        if epochs != *self.checkpoints.epochs.borrow() {
            files.with_one(replace_file::<D>(&self.dir.join(EPOCHS_FILE), epochs.to_string().into())).await?;
            self.checkpoints.epochs.replace(epochs);
        }
        let sealed = seal(CHECKPOINT_MAGIC, &checkpoint);
        files.with_one(replace_file::<D>(&self.dir.join(CHECKPOINT_FILE), sealed)).await?;
        self.storage.inventory.update(self.id.key(), |held| {
            (held.first_segment, held.start) = (checkpoint.segments[0].base, checkpoint.history.start);
        });
        self.checkpoints.end.set(end);
        self.checkpoints.taken_at.set(D::now());
        Ok(())
    }
}
