//! Writes a journal's groups, and notifies their logs. It waits for no timer: while one group is being written, the
//! next one collects entries.

use std::cell::Cell;
use std::time::Instant;

use super::format::{GroupHeader, block_bytes};
use super::groups::PendingGroup;
use super::{Journal, State};
use crate::runtime::env::{At, Disk, DiskError, File};
use crate::storage::log::Storage;
use crate::util::fault_point::fault_point;

/// How far the writes have come. Groups finish in the order of their sequence numbers.
pub(super) struct Progress {
    next_sequence: Cell<u64>,
    /// Every group with a lower sequence number has finished.
    finished_below: Cell<u64>,
    /// The sequence number after that of the last group that had entries.
    entries_below: Cell<u64>,
    /// The value of `next_sequence` at the last tick.
    sequence_at_tick: Cell<u64>,
    /// When the last group with entries was written.
    last_write_at: Cell<Instant>,
    /// Since when the next group has been held back, if it is.
    held_since: Cell<Option<Instant>>,
}

impl Progress {
    pub fn new(now: Instant) -> Self {
        Self {
            next_sequence: Cell::new(0),
            finished_below: Cell::new(0),
            entries_below: Cell::new(0),
            sequence_at_tick: Cell::new(0),
            last_write_at: now.into(),
            held_since: Cell::new(None),
        }
    }

    pub fn finished_below(&self) -> u64 {
        self.finished_below.get()
    }

    pub fn last_write_at(&self) -> Instant {
        self.last_write_at.get()
    }
}

impl<D: Disk> Journal<D> {
    /// Runs one writer task until the journal closes. There is one such task for each write that may be in flight.
    pub(super) async fn run_writer(&self, storage: &Storage<D>) {
        loop {
            self.writable
                .until(|| self.is_closed() || self.can_write_next(storage))
                .await;
            let Some(mut group) = self.queue.borrow_mut().pop().filter(|_| !self.is_closed()) else {
                return;
            };
            let sequence = self
                .progress
                .next_sequence
                .replace(self.progress.next_sequence.get() + 1);
            if self.queue.borrow().first_bytes().is_some() {
                self.writable.notify();
            }
            let written = self.write(storage, sequence, &mut group).await;
            // A replay stops at the first missing group, so a group may be acknowledged only after all those before it.
            self.writable
                .until(|| self.progress.finished_below() == sequence)
                .await;
            self.finish(storage, group, written);
            if self.queue.borrow().first_bytes().is_some() {
                D::yield_if_needed().await;
            }
        }
    }

    /// Returns whether a group is waiting and may be written now. If no file will become ready for the waiting groups,
    /// it hands their batches to the segments.
    fn can_write_next(&self, storage: &Storage<D>) -> bool {
        // While a group is held back, changes of share states stay with their logs, so that they cannot pile up here.
        let is_held = self.progress.held_since.get().is_some() && self.queue.borrow().first_bytes().is_some();
        if !is_held {
            self.collect_share_changes(true);
        }
        let Some(group_bytes) = self.queue.borrow().first_bytes() else {
            return false;
        };
        let has_place = self.files.borrow_mut().ensure_space(group_bytes, D::now);
        if self.files.borrow().needs_ready_file() {
            self.changed.notify();
        }
        // Journaled batches stay in their segments' tails, in memory, until the tails are written. Holding back groups
        // delays acknowledgements, which slows the producers and so bounds that memory. On a full disk no tail can be
        // written, so waiting would not help, and appends are refused instead.
        let has_memory = !storage.tails.is_over_budget() || storage.disk_budget.is_used_up();
        let files = self.files.borrow();
        let is_too_fast = self.is_synced
            && self
                .freeing
                .is_outpaced(files.used_bytes(), files.capacity_bytes());
        drop(files);
        if !has_place && !self.waits_for_files() {
            self.bypass_waiting_groups();
        } else if !has_place || !has_memory || is_too_fast {
            self.progress
                .held_since
                .update(|since| since.or_else(|| Some(D::now())));
            return false;
        }
        if let Some(since) = self.progress.held_since.take() {
            self.metrics.push_back.update(|total| total + (D::now() - since));
        }
        has_place
    }

    /// Writes `group` at the next place in the current file.
    async fn write(
        &self,
        storage: &Storage<D>,
        sequence: u64,
        group: &mut PendingGroup<D>,
    ) -> Result<(), DiskError> {
        let block_bytes = block_bytes(self.is_synced);
        let padded_bytes = group.size_bytes().next_multiple_of(block_bytes);
        let (open, byte) = self
            .files
            .borrow_mut()
            .place(sequence, padded_bytes, &group.entry_ends);
        let durable_below = if self.is_synced {
            self.progress.finished_below()
        } else {
            0
        };
        let bytes = group.finish(
            GroupHeader {
                generation: open.listed.generation,
                sequence,
                durable_below,
            },
            block_bytes,
        );
        if !group.entry_ends.is_empty() {
            self.progress.entries_below.set(sequence + 1);
            self.progress.last_write_at.set(D::iteration_start());
        }
        if fault_point!(AcknowledgesBeforeJournalWrite) {
            group.notify_journaled();
        }
        let written = if self.is_synced {
            let began = D::now();
            open.file
                .write_synced(byte, bytes)
                .await
                .inspect(|()| self.metrics.write_times.record(D::now() - began))
        } else {
            match storage.try_write_inline(&open.file, byte, &[], &bytes) {
                Some(written) => written,
                None => open.file.write(byte, bytes).await,
            }
        };
        self.metrics.groups.update(|count| count + 1);
        self.metrics
            .entries
            .update(|count| count + group.entry_ends.len() as u64);
        self.metrics
            .written_bytes
            .update(|bytes| bytes + padded_bytes as u64);
        written.or_else(|error| Err(error).at("write", &self.dir.file(self.shard, &open.listed)))
    }

    /// Notifies the group's logs of the outcome of its write. After a failed write, the groups behind it are not
    /// acknowledged even if their own writes succeed, because a replay would stop at the failed one.
    fn finish(&self, storage: &Storage<D>, group: PendingGroup<D>, written: Result<(), DiskError>) {
        if let Err(error) = written
            && self.state.get() == State::Running
        {
            self.fail(storage, &error);
        }
        match self.state.get() {
            State::Running => group.notify_journaled(),
            _ => group.bypass(),
        }
        self.progress.finished_below.update(|sequence| sequence + 1);
        self.queue.borrow_mut().recycle(group);
        if self.progress.finished_below() < self.progress.next_sequence.get() {
            self.writable.notify();
        }
        if self.should_free_oldest_file() {
            self.changed.notify();
        }
    }

    /// Stops using the current files after a failed write. What that write left on the disk is unknown, so it is never
    /// repeated and nothing is written after it.
    fn fail(&self, storage: &Storage<D>, error: &DiskError) {
        self.report_failure(storage, error);
        self.files.borrow_mut().close_open_files();
        self.bypass_waiting_groups();
        self.enter(State::Failed);
    }

    /// Empties the queue, and has the logs store those batches through their segments.
    fn bypass_waiting_groups(&self) {
        let next = || self.queue.borrow_mut().pop();
        while let Some(group) = next() {
            group.bypass();
            self.queue.borrow_mut().recycle(group);
        }
        self.collect_share_changes(false);
    }

    /// In a synced journal, queues an empty group if nothing has been written since the last tick and the last group
    /// had entries. The empty group's [`GroupHeader::durable_below`] records that the last group was on the disk.
    /// Without that record, a replay would take damage to the last group for a torn write. If nothing has been written
    /// and no empty group is queued, this frees the spare buffers instead.
    pub(super) fn confirm_last_group(&self) {
        let progress = &self.progress;
        let next_sequence = progress.next_sequence.get();
        let has_paused = progress.sequence_at_tick.replace(next_sequence) == next_sequence
            && progress.finished_below() == next_sequence
            && self.queue.borrow().first_bytes().is_none();
        if !has_paused {
            return;
        }
        let is_unconfirmed =
            self.is_synced && next_sequence > 0 && progress.entries_below.get() == next_sequence;
        if is_unconfirmed && self.files.borrow().has_open_file() {
            self.queue.borrow_mut().start_group();
            self.writable.notify();
        } else {
            self.queue.borrow_mut().free_spare_buffers();
        }
    }
}
