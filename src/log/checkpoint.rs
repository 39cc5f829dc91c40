//! Makes a log durable, and records how far: in the sync mark after every sync, and now and then in
//! a checkpoint that lets recovery skip everything before it.

use std::cell::{Cell, RefCell};
use std::time::Instant;

use super::directory::IDENTITY_FILE;
use super::segment::Summary;
use super::{Log, LogError, Position};
use crate::env::{At, Disk, File, Lock, Open, replace_file, sync_dir};
use crate::ids::Offset;
use crate::partition::{LeaderEpochs, StoredProducer, StoredTransactions};
use crate::stored::{Magic, seal};
use crate::wire::structs;

pub const CHECKPOINT_FILE: &str = "recovery.checkpoint";
pub const CHECKPOINT_MAGIC: Magic = *b"RAUDALCP";
pub const SYNC_MARK_FILE: &str = "synced.mark";
pub const SYNC_MARK_MAGIC: Magic = *b"RAUDALSM";
pub const EPOCHS_FILE: &str = "leader-epoch-checkpoint";

structs! {
    /// A log's state at `end`. The segments and index entries that it counts are all on the disk.
    Checkpoint { end: Position, segments: Vec<Summary>, producers: Vec<StoredProducer>, history: History } + {
        0 => transactions: StoredTransactions [0..],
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
    }
    Cleaning { below: Offset, at_ms: i64 }
}

impl Checkpoint {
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
    pub synced_at: Cell<Instant>,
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
    /// Syncs what has been written. Callers that arrive during a sync share the next one.
    pub(super) async fn sync(&self) -> Result<(), LogError> {
        self.sync_up_to(self.written.get()).await
    }

    /// Syncs at least up to `wanted`, which has been written, and no later segment.
    async fn sync_up_to(&self, wanted: Position) -> Result<(), LogError> {
        let _syncing = self.sync_lock.hold().await;
        self.check_online()?;
        let (from, written) = (self.synced.get(), self.written.get());
        if from >= wanted {
            return Ok(());
        }
        let to = if written.segment == wanted.segment { written } else { wanted };
        self.storage.syncs.update(|syncs| syncs + 1);
        let synced = self.sync_between(from, to).await;
        self.storage.syncs.update(|syncs| syncs - 1);
        // The lock is still held, so that no later sync can succeed and vouch for what this one lost.
        synced.inspect_err(|error| self.fail(error))
    }

    async fn sync_between(&self, from: Position, to: Position) -> Result<(), LogError> {
        let (files, began) = (&self.storage.files, D::now());
        for segment in
            self.segments_from(from.segment).iter().take_while(|segment| segment.base <= to.segment)
        {
            files.get(&segment.file).await?.sync().await.at("sync", segment.file.path())?;
        }
        if from.byte == 0 {
            // A partition is created without a sync, so that creating thousands is quick.
            let identity = self.dir.join(IDENTITY_FILE);
            files
                .with_one(async { D::open(&identity, Open::Existing).await?.sync().await })
                .await
                .at("sync", &identity)?;
            files.with_one(sync_dir::<D>(self.dir.parent().unwrap_or(&self.dir))).await?;
        }
        if from.byte == 0 || from.segment != to.segment {
            files.with_one(sync_dir::<D>(&self.dir)).await?;
        }
        // The mark itself needs no sync. It is written after the data is safe, so it is never ahead.
        match self.storage.write(&self.sync_mark, 0, &seal(SYNC_MARK_MAGIC, &to)).await {
            Err(error) if error.is_full() => {}
            other => other?,
        }
        self.check_online()?;
        self.synced.set(to);
        self.checkpoints.synced_at.set(D::now());
        self.storage.sync_times.note(self.checkpoints.synced_at.get() - began);
        self.publish();
        Ok(())
    }

    pub(super) fn draft(&self) -> Draft {
        let end = self.accepted.get();
        Draft {
            end,
            last: self.segment_at(end.segment).summary.get(),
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
        let index_damaged = self.segments.borrow().iter().any(|segment| !segment.index_is_trusted());
        if self.checkpoints.stale.take() || index_damaged || self.checkpoints.end.get() < self.accepted.get()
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
        self.reached(&self.written, end).await?;
        self.sync_up_to(end).await?;
        let mut segments = Vec::new();
        for place in 0..=self.segment_index(end.segment) {
            let segment = self.segments.borrow()[place].clone();
            segments.push(if segment.base == last.base { last } else { segment.summary.get() });
            segment.sync_indexes(&self.storage).await?;
        }
        edit(&mut segments);
        let checkpoint = Checkpoint { end, segments, producers, history, transactions };
        debug_assert!(checkpoint.is_consistent());
        let files = &self.storage.files;
        if epochs != *self.checkpoints.epochs.borrow() {
            files.with_one(replace_file::<D>(&self.dir.join(EPOCHS_FILE), epochs.to_string().into())).await?;
            self.checkpoints.epochs.replace(epochs);
        }
        let sealed = seal(CHECKPOINT_MAGIC, &checkpoint);
        files.with_one(replace_file::<D>(&self.dir.join(CHECKPOINT_FILE), sealed)).await?;
        self.checkpoints.end.set(end);
        self.checkpoints.taken_at.set(D::now());
        Ok(())
    }
}
