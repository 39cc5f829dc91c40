//! Moves the bytes of accepted batches to the disk: into the journal if it takes them, and in any case into the
//! segment, usually by way of its tail in memory.
//!
//! An *inline* write is a system call on the shard's own thread, as opposed to a write through io_uring. By default,
//! writes are inline only under `--fsync interval` and `never`. A *chunk* is a run of batches in the tail that is
//! written with one call.

use std::cell::Cell;
use std::rc::Rc;

use super::segment::Segment;
use super::{Log, LogError, Position, State};
use crate::runtime::env::{At, Disk, DiskError, File, Signal, sync_dir};

/// The size to which a chunk of batches that bypass the journal may grow, although one batch may be larger. Their
/// acknowledgements wait for the chunk's write, which at this size takes well under a millisecond.
const CHUNK_BYTES: usize = 1 << 20;
/// The size at which a chunk of journaled batches is written to the segment. Larger writes are no cheaper for each
/// byte.
const JOURNALED_CHUNK_BYTES: usize = 256 << 10;
/// A batch of this size or more is written straight from the caller's buffer if it bypasses the journal and writes are
/// inline, because copying it into the tail costs more than a write call of its own.
pub(super) const UNCOPIED_BYTES: usize = 128 << 10;

/// How far a log's batches have come on their way to the segment files.
pub(in crate::storage) struct WriteQueue {
    /// The end of the last accepted batch.
    accepted: Cell<Position>,
    /// The writer task writes up to this position, and lets later batches wait in the tail.
    requested: Cell<Position>,
    /// The segment files have every batch before this position.
    written: Cell<Position>,
    /// The memory that the tail has taken since the last write request.
    waiting_bytes: Cell<usize>,
    /// Whether the shard's `TailMemory` has this log in its queue, and will request a write in time.
    has_deadline: Cell<bool>,
    /// The signal that the writer task waits on.
    writer_wakeup: Signal,
    /// Whether the writer task has found the disk full, and is retrying.
    awaits_disk_space: Cell<bool>,
    /// Whether writes are paused for a preallocation. Preallocating locks the file, so an inline write would block the
    /// whole shard until the preallocation ends.
    is_paused: Cell<bool>,
    /// The size of the last written chunk, which is the guess for the next chunk's buffer.
    last_chunk_bytes: Cell<usize>,
}

impl WriteQueue {
    pub fn new(end: Position) -> Self {
        Self {
            accepted: end.into(),
            requested: end.into(),
            written: end.into(),
            waiting_bytes: Cell::new(0),
            has_deadline: Cell::new(false),
            writer_wakeup: Signal::default(),
            awaits_disk_space: Cell::new(false),
            is_paused: Cell::new(false),
            last_chunk_bytes: Cell::new(0),
        }
    }

    #[inline]
    pub fn accepted(&self) -> Position {
        self.accepted.get()
    }

    #[inline]
    pub fn set_accepted(&self, end: Position) {
        self.accepted.set(end);
    }

    #[inline]
    pub fn written(&self) -> Position {
        self.written.get()
    }

    pub fn awaits_disk_space(&self) -> bool {
        self.awaits_disk_space.get()
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.is_paused.set(is_paused);
        self.wake_writer();
    }

    pub fn wake_writer(&self) {
        self.writer_wakeup.notify();
    }
}

impl<D: Disk> Log<D> {
    /// Returns whether writes are inline, but unfinished writes or a preallocation would keep a large batch from being
    /// written without a copy in the tail. Once one such batch is in the tail, the next ones arrive before the writer
    /// task has caught up and are copied too. So the caller should call [`Self::wait_for_earlier_writes`] first.
    #[inline]
    pub fn should_wait_to_avoid_copy(&self, body_bytes: usize) -> bool {
        body_bytes >= UNCOPIED_BYTES
            && (self.writes.is_paused.get() || self.writes.written() != self.writes.accepted())
            && self.storage.writes_inline()
    }

    /// Waits until the batches accepted so far have been written. Returns early if the log is no longer open, the disk
    /// is full, or writes are not inline, as after a stall.
    pub async fn wait_for_earlier_writes(&self) {
        let writes = &self.writes;
        let accepted = self.writes.accepted();
        self.request_write(accepted);
        let may_take_long =
            || self.state.get() != State::Open || writes.awaits_disk_space() || !self.storage.writes_inline();
        let has_caught_up = || writes.written() >= accepted && !writes.is_paused.get();
        self.changed.until(|| has_caught_up() || may_take_long()).await;
    }

    /// Passes the bytes of the batches registered since `start` to the journal and to the tail of `segment`, in which
    /// they all belong. `head` is an encoded batch header that precedes `body`, or is empty if `body` has whole batches.
    ///
    /// With `avoids_copy`, batches that bypass the journal are written at once, without a copy in the tail, provided
    /// that writes are inline and the segment's file is open and has all earlier batches.
    #[inline]
    pub(super) fn submit(
        self: &Rc<Self>,
        segment: &Segment<D>,
        start: Position,
        head: &[u8],
        body: &[u8],
        avoids_copy: bool,
    ) {
        let end = self.writes.accepted();
        if self.try_journal(head, body) {
            self.add_to_tail(segment, start, head, body, JOURNALED_CHUNK_BYTES);
            if start.segment != end.segment {
                // The segment has just rolled. `Job::Checkpoint` starts only after the new segment's first write, so
                // that write is requested at once.
                self.request_write(end);
            } else if !self.writes.has_deadline.replace(true) {
                self.storage.tails.begin_wait(self);
            }
            self.storage.tails.write_oldest_if_short();
            // Followers may fetch the batches while the journal is writing them.
            self.notify_owner();
            return;
        }
        self.durability.note_bypassed(end);
        let is_next =
            self.writes.written() == start && start.segment == end.segment && !self.writes.is_paused.get();
        let file = if avoids_copy && is_next {
            segment.file.if_open()
        } else {
            None
        };
        match file.and_then(|file| self.storage.try_write_inline(&file, start.byte, head, body)) {
            Some(Ok(())) => {
                segment.file.note_write();
                self.finish_write(end);
            }
            // No inline write was made, or it failed. The writer task writes the batches, and handles any error.
            _ => {
                self.add_to_tail(segment, start, head, body, CHUNK_BYTES);
                self.request_write(end);
            }
        }
    }

    /// Copies batches into the segment's tail. If they would take the last chunk beyond `chunk_bytes`, that chunk is
    /// sent to the writer task and a new one is started.
    #[inline]
    fn add_to_tail(
        &self,
        segment: &Segment<D>,
        start: Position,
        head: &[u8],
        body: &[u8],
        chunk_bytes: usize,
    ) {
        let writes = &self.writes;
        let buffers = &self.storage.buffers;
        let len = head.len() + body.len();
        let end = writes.accepted();
        let mut taken_bytes = 0;
        let growing_bytes = segment.tail.growing_bytes();
        if growing_bytes.is_none_or(|growing_bytes| growing_bytes + len > chunk_bytes) {
            if growing_bytes.is_some() {
                self.request_write(start);
            }
            // A quiet partition must not hold a large buffer while it waits, and a busy one should not keep growing a
            // small one. So the buffer is sized like the previous chunk, but for at most 4 appends of this size in a
            // quiet partition, and 64 in a busy one.
            let is_busy = growing_bytes.is_some() || chunk_bytes == CHUNK_BYTES;
            let expected_bytes = growing_bytes.unwrap_or(writes.last_chunk_bytes.get());
            let buffer = buffers.take(expected_bytes.clamp(len, len * if is_busy { 64 } else { 4 }));
            taken_bytes += segment.tail.start_chunk(
                buffer,
                Position {
                    byte: end.byte - len as u64,
                    ..end
                },
            );
        }
        taken_bytes += segment.tail.extend(buffers, head, body, end);
        writes.waiting_bytes.update(|bytes| bytes + taken_bytes);
        self.storage.tails.hold(taken_bytes);
    }

    /// Asks the writer task to write up to `end`. The tail must have no batch beyond `end`, because `TailMemory` is
    /// told that none of this log's tail is waiting any more.
    pub(super) fn request_write(&self, end: Position) {
        self.storage.tails.end_wait(self.writes.waiting_bytes.take());
        if end > self.writes.requested.get() {
            self.writes.requested.set(end);
            self.writes.wake_writer();
        }
    }

    /// Requests a write of the whole tail, because it has waited long enough or memory is short.
    pub(super) fn end_tail_wait(&self) {
        self.writes.has_deadline.set(false);
        self.request_write(self.writes.accepted());
    }

    /// Writes all the batches accepted so far, and waits for that.
    pub(super) async fn write_accepted(&self) -> Result<(), LogError> {
        let accepted = self.writes.accepted();
        self.request_write(accepted);
        self.wait_until_reached(|| self.writes.written(), accepted).await
    }

    /// Runs the writer task until the log closes. It has one write in flight at a time, so that the segments have no
    /// gaps.
    pub(super) async fn run_writer(self: Rc<Self>) {
        let writes = &self.writes;
        loop {
            let has_work = || writes.written() < writes.requested.get() && !writes.is_paused.get();
            writes
                .writer_wakeup
                .until(|| has_work() || self.state.get() != State::Open)
                .await;
            if !self.is_online() || writes.written() == writes.accepted() {
                break;
            }
            match self.write_next_chunk().await {
                Ok(end) => {
                    writes.awaits_disk_space.set(false);
                    self.finish_write(end);
                }
                // On a full disk, reads go on, while the producers' responses wait until a retry succeeds.
                Err(error) if error.is_full() && self.state.get() == State::Open => {
                    writes.awaits_disk_space.set(true);
                    self.changed.notify();
                    self.wait_for_disk_space().await;
                }
                Err(error) => self.fail(&error.into()),
            }
            if has_work() {
                D::yield_if_needed().await;
            }
        }
        self.storage.tails.end_wait(writes.waiting_bytes.take());
        for segment in self.segments.from(writes.written().segment) {
            self.storage.release_tail_memory(segment.tail.discard());
        }
    }

    /// Writes the oldest chunk of the tail to its segment, and returns the chunk's end.
    async fn write_next_chunk(&self) -> Result<Position, DiskError> {
        let storage = &self.storage;
        let written = self.writes.written();
        let mut segment = self.segments.at(written.segment);
        if segment.tail.is_empty() {
            // The previous segment is complete, so the chunk belongs to the next one.
            segment = self.segments.at(written.offset);
            if self.durability.synced() == Position::default() {
                // Make the first segment's name durable before a second one exists. If a power cut took only the first
                // file, recovery would assume that retention had deleted it.
                let synced = Box::pin(storage.files.with_descriptor(sync_dir::<D>(&self.dir))).await;
                synced.unwrap_or_else(|error| self.fail_unless_full(&error.into()));
            }
        }
        // An acknowledgement waits for this write if some unwritten batch has bypassed the journal.
        let is_awaited = self.durability.bypassed() > written;
        let _permit = if storage.writes_inline() && is_awaited {
            None
        } else {
            Some(storage.ring_writes.take(1).await)
        };
        let file = storage.files.get(&segment.file).await?;
        let inline = segment.tail.with_first(|byte, bytes| {
            self.writes.last_chunk_bytes.set(bytes.len());
            let prefers_inline = is_awaited || storage.always_writes_inline();
            if prefers_inline {
                storage.try_write_inline(&file, byte, &[], bytes)
            } else {
                None
            }
        });
        let outcome = match inline {
            Some(outcome) => outcome,
            None => {
                let (byte, bytes) = segment.tail.share_first();
                file.write(byte, bytes).await
            }
        };
        segment.file.note_write();
        outcome.at("write", segment.file.path())?;
        let (end, freed_bytes) = segment.tail.pop_written(&storage.buffers);
        if end == self.writes.accepted() {
            storage.tails.end_wait(self.writes.waiting_bytes.take());
        }
        storage.release_tail_memory(freed_bytes);
        Ok(end)
    }

    /// Records that the segments are written up to `end`, and starts whatever that makes due.
    fn finish_write(self: &Rc<Self>, end: Position) {
        if self.is_online() {
            let before = self.writes.written.replace(end);
            self.advance_local_ack_position();
            self.start_tasks_after_write(before, end);
        }
    }
}
