//! Truncates a follower's log where it diverges from the leader's, or restarts it empty.
//!
//! Either way the files are changed and the log is opened again, so that recovery rebuilds all state. A crash on the
//! way may leave a log that is too long, and the follower truncates it again.

use std::rc::Rc;

use super::checkpoint::PendingCheckpoint;
use super::replace::remove_if_present;
use super::scan::{LOOKUP_WINDOW_BYTES, Scan};
use super::segment::{ALL_EXTENSIONS, Segment, SegmentSummary, TimeEntry, segment_path};
use super::{InventoryEntry, Log, LogError, LogHistory, Position, State, directory};
use crate::protocol::ids::Offset;
use crate::runtime::env::{At, Disk, File, sync_dir};
use crate::storage::journal::LogId;
use crate::storage::transactions::AbortedTxn;

impl<D: Disk> Log<D> {
    /// Takes this log offline, and returns a new `Log` without the batches from `offset` on. `offset` must be below the
    /// log end offset. The new log is empty if `offset` is at or below the local start offset, or if the producer state
    /// cannot be rewound to `offset`.
    pub async fn truncate(&self, offset: Offset) -> Result<Rc<Self>, LogError> {
        if offset <= self.local_start_offset() {
            let history = self.tiered().map(|_| self.history_below(offset));
            return self.restart_with_history(offset, history.as_ref()).await;
        } else if !self.producers().transactions.remembers(offset) {
            // The log forgets a transaction once its marker is committed, and can no longer tell which were open at
            // `offset`. So the log is copied again from the start. Normally only an unclean election makes a follower
            // truncate that far.
            return self.restart_at(Offset(0)).await;
        }
        let id = self.leave_journal().await?;
        let checkpoint_lock = self.checkpoints.lock.acquire().await;
        let cut = self.truncate_files(offset).await;
        self.enter(State::Offline);
        drop(checkpoint_lock);
        self.abandon().await;
        cut?;
        Self::open(&self.storage, self.dir.clone(), id, self.settings()).await
    }

    /// Takes this log offline, and returns an empty `Log` whose first batch will have `offset`. It keeps the share state.
    pub async fn restart_at(&self, offset: Offset) -> Result<Rc<Self>, LogError> {
        let id = self.leave_journal().await?;
        self.abandon().await;
        self.store_spare_share_file().await?;
        // A crash may leave the old directory or the new one. Record the later of their first segments, so that
        // recovery does not report a missing first segment in either.
        let first_segment = offset.max(self.first_stored_offset());
        self.lower_inventory_entry(|entry| {
            entry.clear();
            entry.first_segment = first_segment;
            entry.share_version = self.share_version();
        })
        .await?;
        self.storage
            .files
            .with_descriptor(directory::replace_with_empty::<D>(&self.dir, id.topic_id, offset))
            .await?;
        Self::open(&self.storage, self.dir.clone(), id, self.settings()).await
    }

    /// Like [`Self::restart_at`], but the new log of a tiered partition starts with the `history` of the batches before it.
    pub async fn restart_with_history(
        &self,
        offset: Offset,
        history: Option<&LogHistory>,
    ) -> Result<Rc<Self>, LogError> {
        let log = self.restart_at(offset).await?;
        if let Some(history) = history
            && let Err(error) = log.adopt_history(history).await
        {
            log.abandon().await;
            return Err(error);
        }
        Ok(log)
    }

    /// Ends all appends, syncs the segments and the share state, and invalidates the log's entries in the journal.
    /// Otherwise the journal's replay after a crash would bring back the batches that are about to be removed. Returns
    /// the id for the log that replaces this one.
    async fn leave_journal(&self) -> Result<LogId, LogError> {
        self.check_online()?;
        self.enter(State::Closing);
        self.wait_for_tasks().await;
        let voided = async {
            self.sync().await?;
            self.store_share_file().await?;
            Ok(self.storage.journal.void_entries_of(self.id).await?)
        };
        voided.await.inspect_err(|_| self.enter(State::Offline))
    }

    /// Changes the log's inventory entry and stores it. This must happen before records are removed, or the next start
    /// would take their removal for a loss.
    async fn lower_inventory_entry(&self, change: impl FnOnce(&mut InventoryEntry)) -> Result<(), LogError> {
        self.storage.inventory.update(self.id.key(), change);
        Ok(self
            .storage
            .files
            .with_descriptor(self.storage.inventory.store::<D>())
            .await?)
    }

    /// Removes the batch that holds `offset`, and all later ones, from the files.
    async fn truncate_files(&self, offset: Offset) -> Result<(), LogError> {
        self.release_reservation().await?;
        let segment = self.segments.at(offset);
        let mut scan = Scan::new(&self.storage, &segment, segment.size_bytes(), LOOKUP_WINDOW_BYTES);
        let (byte, first_removed) = scan.locate(offset).await?;
        let cut = Position {
            offset: first_removed.base_offset,
            segment: segment.base,
            byte,
        };

        self.segments
            .from(offset)
            .iter()
            .for_each(|segment| segment.mark_truncated());

        // First take the batches out of the checkpoint, the sync mark and the inventory. Otherwise recovery after a
        // crash would take their absence for damage.
        self.store_checkpoint(self.checkpoint_at(&mut scan, cut).await?, |_| {})
            .await?;
        let files = &self.storage.files;
        self.durability.move_mark_back(&self.storage, cut).await?;
        let last_epoch = self.epochs().epoch_at(cut.offset + -1);
        self.lower_inventory_entry(|entry| {
            entry.end = cut.offset;
            entry.last_epoch = last_epoch;
        })
        .await?;

        for later in self.segments.from(offset)[1..].iter().rev() {
            for extension in ALL_EXTENSIONS {
                remove_if_present::<D>(&segment_path(&self.dir, later.base, extension)).await?;
            }
        }
        files.with_descriptor(sync_dir::<D>(&self.dir)).await?;
        let file = files.get(&segment.file).await?;
        let path = segment.file.path();
        file.truncate(cut.byte).await.at("truncate", path)?;
        Ok(file.sync().await.at("sync", path)?)
    }

    /// Returns the checkpoint of the log as it will be once it is truncated to `end`.
    async fn checkpoint_at(
        &self,
        scan: &mut Scan<'_, D>,
        end: Position,
    ) -> Result<PendingCheckpoint, LogError> {
        let cut = end.offset;
        let mut pending = PendingCheckpoint {
            end,
            last: self.summary_at(scan, end).await?,
            ..self.capture_checkpoint()
        };
        pending.producers.retain_mut(|producer| producer.rewind(cut));
        pending.transactions.rewind(cut);
        pending.epochs.forget_from(cut);
        let cleanup = &mut pending.cleanup;
        cleanup.high_watermark = cleanup.high_watermark.min(cut);
        cleanup.compacted_below = cleanup.compacted_below.min(cut);
        cleanup
            .cleanings
            .iter_mut()
            .for_each(|cleaning| cleaning.below = cleaning.below.min(cut));
        Ok(pending)
    }

    /// Returns the summary of the segment as it will be once it is truncated to `end`. The indexes give its state at
    /// the last indexed batch, and the headers after that give the rest.
    async fn summary_at(&self, scan: &mut Scan<'_, D>, end: Position) -> Result<SegmentSummary, LogError> {
        let segment: &Segment<D> = scan.segment;
        let storage = &*self.storage;
        let indexed_byte = scan
            .indexed_start(|last_offset, _| last_offset < end.offset)
            .await?;
        let indexed_below = if indexed_byte == 0 {
            segment.base
        } else {
            scan.header(indexed_byte).await?.next_offset()
        };
        let offsets = segment
            .offsets
            .bisect(storage, |entry| {
                segment.offset_entry(entry).last_offset < indexed_below
            })
            .await?;
        let times = segment
            .times
            .bisect(storage, |entry| segment.time_entry(entry).offset < indexed_below)
            .await?;
        let aborts = segment
            .aborts
            .bisect(storage, |entry| {
                AbortedTxn::decode(entry).marker_offset < end.offset
            })
            .await?;
        let mut abort_entries = aborts.count_before;
        let abort_checksum = Some(segment.aborts.checksum(storage, abort_entries).await?);
        // Verify the `.txnindex` last, so that the check covers what was just read. A failed check sets the summary's
        // `index_damaged`. Recovery then reads the whole log to rebuild the file, but only if `abort_entries` is above
        // 0. A count taken from the damaged file could wrongly be 0, so all entries are counted.
        if !self.verify_abort_index(segment).await? {
            abort_entries = segment.aborts.len();
        }
        let no_entry = TimeEntry {
            timestamp_ms: -1,
            offset: Offset(0),
        };
        let indexed = times
            .last_before
            .map_or(no_entry, |entry| segment.time_entry(entry));
        let mut largest = indexed;
        let mut byte = indexed_byte;
        while byte < end.byte {
            let header = scan.header(byte).await?;
            if header.max_timestamp_ms > largest.timestamp_ms {
                largest = TimeEntry {
                    timestamp_ms: header.max_timestamp_ms,
                    offset: header.last_offset(),
                };
            }
            byte += header.size_bytes as u64;
        }
        Ok(SegmentSummary {
            size_bytes: end.byte,
            max_timestamp_ms: largest.timestamp_ms,
            max_timestamp_offset: largest.offset,
            indexed_byte,
            indexed_timestamp_ms: indexed.timestamp_ms,
            offset_entries: offsets.count_before,
            time_entries: times.count_before,
            abort_entries,
            abort_checksum,
            ..segment.summary.get()
        })
    }
}
