//! Stores checkpoints of a log's state, so that recovery can skip everything before the last one.

use std::cell::{Cell, RefCell};
use std::time::Instant;

use super::segment::SegmentSummary;
use super::{Log, LogError, Position};
use crate::protocol::ids::Offset;
use crate::protocol::wire::structs;
use crate::runtime::env::{Disk, Lock, replace_file};
use crate::storage::epochs::LeaderEpochs;
use crate::storage::producers::StoredProducer;
use crate::storage::stored::{Magic, encode_checksummed};
use crate::storage::transactions::StoredTransactions;

pub const CHECKPOINT_FILE: &str = "recovery.checkpoint";
pub const CHECKPOINT_MAGIC: Magic = *b"RAUDALCP";
/// The largest checkpoint that is read. This is far more than a log with very many segments and producers needs.
pub const MAX_CHECKPOINT_BYTES: usize = 256 << 20;
/// The name of Kafka's file of leader epochs.
pub const EPOCHS_FILE: &str = "leader-epoch-checkpoint";

structs! {
    /// A log's state at the position `end`. The segments and the index entries that it counts are all on the disk.
    Checkpoint {
        end: Position,
        segments: Vec<SegmentSummary>,
        producers: Vec<StoredProducer>,
        cleanup: CleanupState,
    } + {
        0 => transactions: StoredTransactions [0..],
        /// The text of the leader epochs file, which has no checksum of its own. Data format 1 lacks this field.
        1 => epochs: String [0..],
    }
    /// How far a log's records have been deleted and compacted.
    CleanupState {
        /// The log start offset that DeleteRecords asked for, or that a follower took from its leader. The first
        /// segment may start later.
        start: Offset,
        /// The first offset that no compaction pass has covered, which Kafka calls the first dirty offset.
        compacted_below: Offset,
        /// Whether the last compaction pass stopped early because its key map was full.
        is_unfinished: bool,
        /// The compaction passes whose tombstones are still in the log, oldest first.
        cleanings: Vec<Cleaning>,
    } + {
        /// The high watermark. It is kept only for a log that has other replicas.
        0 => high_watermark: Offset [0..],
        /// Every replica has compacted its log below this offset. The tombstones below it may be removed, because no
        /// replica still has a record that they delete.
        1 => all_compacted_below: Offset [0..],
    }
    /// A compaction pass that ended at the time `at_ms`, and kept new tombstones below the offset `below`.
    Cleaning { below: Offset, at_ms: i64 }
}

impl Checkpoint {
    /// Returns the leader epochs, or `None` for a checkpoint of data format 1.
    pub fn leader_epochs(&self) -> Option<LeaderEpochs> {
        LeaderEpochs::parse(&self.epochs)
    }

    /// Returns whether the segments are in order and agree with `end`. A checksum shows only that the bytes are those
    /// that were written, while recovery also relies on these properties.
    pub fn is_consistent(&self) -> bool {
        let Self { end, segments, .. } = self;
        segments.is_sorted_by(|one, next| one.base < next.base)
            && segments
                .last()
                .is_some_and(|last| (last.base, last.size_bytes) == (end.segment, end.byte))
            && end.offset.cmp(&end.segment) == end.byte.cmp(&0)
    }
}

/// What a log knows about its own checkpoints.
pub(super) struct Checkpoints {
    /// The end of the last stored checkpoint.
    pub end: Cell<Position>,
    pub taken_at: Cell<Instant>,
    /// Whether a new checkpoint is needed even without new batches, as after an index rebuild.
    pub stale: Cell<bool>,
    /// The content of the leader epochs file.
    pub epochs: RefCell<LeaderEpochs>,
    /// The state captured at the latest roll, until it is stored.
    pub at_roll: RefCell<Option<PendingCheckpoint>>,
    /// Held while a checkpoint is stored, and while the list of segments changes with it.
    pub lock: Lock,
}

/// A log's state that was captured for a checkpoint. Its batches may not be written yet.
pub(super) struct PendingCheckpoint {
    pub end: Position,
    /// The summary of the segment that `end` is in. Earlier segments need no copy, because they get no more batches,
    /// and are replaced or removed only under [`Checkpoints::lock`].
    pub last: SegmentSummary,
    pub producers: Vec<StoredProducer>,
    pub transactions: StoredTransactions,
    pub cleanup: CleanupState,
    pub epochs: LeaderEpochs,
}

impl PendingCheckpoint {
    /// Completes the checkpoint with the summaries of the segments up to its end.
    pub fn into_checkpoint(self, segments: Vec<SegmentSummary>) -> Checkpoint {
        let checkpoint = Checkpoint {
            end: self.end,
            segments,
            producers: self.producers,
            cleanup: self.cleanup,
            transactions: self.transactions,
            epochs: self.epochs.to_string(),
        };
        debug_assert!(checkpoint.is_consistent());
        checkpoint
    }
}

impl<D: Disk> Log<D> {
    /// Captures the log's state as of the last accepted batch.
    pub(super) fn capture_checkpoint(&self) -> PendingCheckpoint {
        let end = self.writes.accepted();
        PendingCheckpoint {
            end,
            last: self.segments.at(end.segment).summary.get(),
            producers: self.producers.borrow().stored(),
            transactions: self.producers.borrow().transactions.stored(),
            cleanup: self.cleanup.borrow().clone(),
            epochs: self.epochs().clone(),
        }
    }

    /// Takes a replicated log's high watermark into the state that a checkpoint stores.
    pub(super) fn note_high_watermark_for_checkpoint(&self) {
        if self.has_other_replicas() && self.cleanup.borrow().high_watermark != self.high_watermark() {
            self.cleanup.borrow_mut().high_watermark = self.high_watermark();
            self.checkpoints.stale.set(true);
        }
    }

    /// Returns whether the last checkpoint is out of date.
    pub(super) fn needs_checkpoint(&self) -> bool {
        self.checkpoints.stale.get()
            || self.has_damaged_index()
            || self.checkpoints.end.get() < self.writes.accepted()
    }

    pub(super) fn has_damaged_index(&self) -> bool {
        self.segments
            .all()
            .iter()
            .any(|segment| !segment.index_is_trusted())
    }

    /// Syncs all accepted batches and their indexes, and stores a checkpoint, unless the last one is up to date.
    pub(super) async fn checkpoint(&self) -> Result<(), LogError> {
        let _only_one = self.checkpoints.lock.acquire().await;
        self.note_high_watermark_for_checkpoint();
        if self.needs_checkpoint() {
            self.checkpoints.stale.set(false);
            self.store_checkpoint(self.capture_checkpoint(), |_| {})
                .await
                .inspect_err(|_| self.checkpoints.stale.set(true))?;
        }
        Ok(())
    }

    /// Stores the checkpoint that was captured at the latest roll. It does not sync the active segment, because that
    /// would stall appends. During a sync the file system allocates disk blocks for new pages, and a write to such a
    /// page must wait.
    pub(super) async fn checkpoint_roll(&self) -> Result<(), LogError> {
        let _only_one = self.checkpoints.lock.acquire().await;
        match self.checkpoints.at_roll.take() {
            // A stored checkpoint with the same end is replaced too, because it lacks the time index entry that the
            // roll added.
            Some(pending) if pending.end >= self.checkpoints.end.get() => {
                self.store_checkpoint(pending, |_| {}).await
            }
            _ => Ok(()),
        }
    }

    /// Syncs the log up to the end of `pending`, and stores `pending` as the checkpoint. `edit` may change the list of
    /// segments that is recorded. The caller must hold the checkpoint lock.
    pub(super) async fn store_checkpoint(
        &self,
        pending: PendingCheckpoint,
        edit: impl FnOnce(&mut Vec<SegmentSummary>),
    ) -> Result<(), LogError> {
        let PendingCheckpoint { end, last, .. } = pending;
        self.request_write(self.writes.accepted());
        self.wait_until_reached(|| self.writes.written(), end).await?;
        self.sync_up_to(end).await?;
        let mut segments = Vec::new();
        for index in 0..=self.segments.index_of(end.segment) {
            let segment = self.segments.all()[index].clone();
            segments.push(if segment.base == last.base {
                last
            } else {
                segment.summary.get()
            });
            segment.sync_indexes(&self.storage).await?;
        }
        edit(&mut segments);
        let epochs = pending.epochs.clone();
        let checkpoint = pending.into_checkpoint(segments);
        let files = &self.storage.files;
        if epochs != *self.checkpoints.epochs.borrow() {
            files
                .with_descriptor(replace_file::<D>(
                    &self.dir.join(EPOCHS_FILE),
                    epochs.to_string().into(),
                ))
                .await?;
            self.checkpoints.epochs.replace(epochs);
        }
        let bytes = encode_checksummed(CHECKPOINT_MAGIC, &checkpoint);
        files
            .with_descriptor(replace_file::<D>(&self.dir.join(CHECKPOINT_FILE), bytes))
            .await?;
        self.note_checkpoint_stored(end, checkpoint.segments[0].base, checkpoint.cleanup.start);
        Ok(())
    }

    /// Records that a checkpoint with this end, first segment and start offset is on the disk.
    pub(super) fn note_checkpoint_stored(&self, end: Position, first_segment: Offset, start: Offset) {
        self.storage.inventory.update(self.id.key(), |entry| {
            entry.first_segment = first_segment;
            entry.start = start;
        });
        self.checkpoints.end.set(end);
        self.checkpoints.taken_at.set(D::now());
    }
}
