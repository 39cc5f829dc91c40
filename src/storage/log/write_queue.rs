//! Takes the bytes of accepted batches: into the journal if it will have them, and through the tail to the segment.

use std::cell::Cell;
use std::rc::Rc;

use super::segment::Segment;
use super::{Log, LogError, Position, State};
use crate::runtime::env::{At, Disk, DiskError, File, Signal, sync_dir};

/// Batches that an acknowledgement waits for are joined up to this size, which takes well under a millisecond to write.
const CHUNK_BYTES: usize = 1 << 20;
/// Batches that the journal has are written once they reach this size. Larger writes are no cheaper.
const JOURNALED_CHUNK_BYTES: usize = 256 << 10;
/// From this size on, copying a batch into the tail costs more than a write call of its own.
pub(super) const UNCOPIED_BYTES: usize = 128 << 10;

pub(in crate::storage) struct WriteQueue {
    accepted: Cell<Position>,
    /// The writer task writes up to here, and lets the rest wait.
    requested: Cell<Position>,
    written: Cell<Position>,
    /// The memory of the tail that was taken since the last request.
    waiting_bytes: Cell<usize>,
    /// The shard's `TailMemory` will end the tail's wait.
    has_deadline: Cell<bool>,
    /// The writer task waits on this.
    changed: Signal,
    /// The writer has found the disk full.
    awaits_room: Cell<bool>,
    /// Reserving space locks the file, so an inline write would block the whole shard until it is done.
    is_paused: Cell<bool>,
    /// Sizes the next chunk's buffer.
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
            changed: Signal::default(),
            awaits_room: Cell::new(false),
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

    pub fn awaits_room(&self) -> bool {
        self.awaits_room.get()
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.is_paused.set(is_paused);
        self.wake_writer();
    }

    pub fn wake_writer(&self) {
        self.changed.notify();
    }
}

impl<D: Disk> Log<D> {
    /// Whether a batch of this size would be copied only because it has to queue. Once large batches queue, more
    /// arrive before the writer has caught up, so it pays to call [`Self::catch_up`] first.
    #[inline]
    pub fn would_copy(&self, body_bytes: usize) -> bool {
        body_bytes >= UNCOPIED_BYTES
            && (self.writes.is_paused.get() || self.writes.written() != self.writes.accepted())
            && self.storage.writes_inline()
    }

    /// Waits until what is accepted now has been written, unless that may take long.
    pub async fn catch_up(&self) {
        let writes = &self.writes;
        let accepted = self.writes.accepted();
        self.request_write(accepted);
        let may_take_long =
            || self.state.get() != State::Open || writes.awaits_room() || !self.storage.writes_inline();
        self.progress
            .until(|| writes.written() >= accepted && !writes.is_paused.get() || may_take_long())
            .await;
    }

    /// Takes the bytes of all that has been counted since `start`, which lie in `segment`.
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
                // The sealed segment's checkpoint waits for the new segment's first write.
                self.request_write(end);
            } else if !self.writes.has_deadline.replace(true) {
                self.storage.tails.begin_wait(self);
            }
            self.storage.tails.write_oldest_if_short();
            // Followers may copy the batches while the journal writes them.
            self.tell_owner();
            return;
        }
        self.durability.note_bypassed(end);
        let is_next =
            self.writes.written() == start && start.segment == end.segment && !self.writes.is_paused.get();
        let file = if avoids_copy && is_next { segment.file.if_open() } else { None };
        match file.and_then(|file| self.storage.try_write_inline(&file, start.byte, head, body)) {
            Some(Ok(())) => {
                segment.file.note_write();
                self.finish_write(end);
            }
            // After a failure too: the writer tries once more, and deals with what it finds.
            _ => {
                self.add_to_tail(segment, start, head, body, CHUNK_BYTES);
                self.request_write(end);
            }
        }
    }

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
            // A quiet partition must not hold a large buffer while it waits, and a busy one should not grow a small one.
            let is_busy = growing_bytes.is_some() || chunk_bytes == CHUNK_BYTES;
            let expected_bytes = growing_bytes.unwrap_or(writes.last_chunk_bytes.get());
            let buffer = buffers.take(expected_bytes.clamp(len, len * if is_busy { 64 } else { 4 }));
            taken_bytes += segment.tail.start_chunk(buffer, Position { byte: end.byte - len as u64, ..end });
        }
        taken_bytes += segment.tail.extend(buffers, head, body, end);
        writes.waiting_bytes.update(|bytes| bytes + taken_bytes);
        self.storage.tails.hold(taken_bytes);
    }

    /// Has the writer task write up to `end`, before which lies all of the tail that is waiting.
    pub(super) fn request_write(&self, end: Position) {
        self.storage.tails.end_wait(self.writes.waiting_bytes.take());
        if end > self.writes.requested.get() {
            self.writes.requested.set(end);
            self.writes.wake_writer();
        }
    }

    pub(super) fn end_tail_wait(&self) {
        self.writes.has_deadline.set(false);
        self.request_write(self.writes.accepted());
    }

    /// Writes all that is accepted now.
    pub(super) async fn write_accepted(&self) -> Result<(), LogError> {
        let accepted = self.writes.accepted();
        self.request_write(accepted);
        self.reached(|| self.writes.written(), accepted).await
    }

    /// The writer task. It has one write in flight at a time, so the segments have no gaps.
    pub(super) async fn keep_writing(self: Rc<Self>) {
        let writes = &self.writes;
        loop {
            let has_work = || writes.written() < writes.requested.get() && !writes.is_paused.get();
            writes.changed.until(|| has_work() || self.state.get() != State::Open).await;
            if !self.is_online() || writes.written() == writes.accepted() {
                break;
            }
            match self.write_next_chunk().await {
                Ok(end) => {
                    writes.awaits_room.set(false);
                    self.finish_write(end);
                }
                // Readers go on meanwhile, and the replies wait.
                Err(error) if error.is_full() && self.state.get() == State::Open => {
                    writes.awaits_room.set(true);
                    self.progress.notify();
                    self.await_room().await;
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

    /// Gives the chunk's end.
    async fn write_next_chunk(&self) -> Result<Position, DiskError> {
        let storage = &self.storage;
        let written = self.writes.written();
        let mut segment = self.segments.at(written.segment);
        if segment.tail.is_empty() {
            segment = self.segments.at(written.offset);
            if self.durability.synced() == Position::default() {
                // A power cut that took only the first segment's name would pass for retention.
                let named = Box::pin(storage.files.with_one(sync_dir::<D>(&self.dir))).await;
                named.unwrap_or_else(|error| self.fail_unless_full(&error.into()));
            }
        }
        let is_awaited = self.durability.bypassed() > written;
        let _permit = if storage.writes_inline() && is_awaited {
            None
        } else {
            Some(storage.ring_writes.take(1).await)
        };
        let file = storage.files.get(&segment.file).await?;
        let inline = segment.tail.with_first(|byte, bytes| {
            self.writes.last_chunk_bytes.set(bytes.len());
            (is_awaited || storage.always_writes_inline())
                .then(|| storage.try_write_inline(&file, byte, &[], bytes))?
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

    fn finish_write(self: &Rc<Self>, end: Position) {
        if self.is_online() {
            let before = self.writes.written.replace(end);
            self.publish();
            self.start_upkeep(before, end);
        }
    }
}
