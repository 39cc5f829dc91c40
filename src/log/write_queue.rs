//! Writes accepted batches to their segments. The batches that arrive in one turn leave in one write.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use super::segment::Segment;
use super::{Log, Position, State, Storage};
use crate::env::{Disk, Signal, sync_dir};

/// Batches are joined up to this size, which takes well under a millisecond to write.
const CHUNK_BYTES: usize = 1 << 20;
/// From this size on, copying a batch into a chunk costs more than a write call of its own.
pub(super) const DIRECT_BYTES: usize = 128 << 10;

/// Batches that follow each other in one segment.
struct Chunk<D: Disk> {
    segment: Rc<Segment<D>>,
    bytes: Vec<u8>,
    end: Position,
}

pub(super) struct WriteQueue<D: Disk> {
    accepted: Cell<Position>,
    written: Cell<Position>,
    /// What is accepted and not yet being written. Connections stop reading to keep it bounded.
    chunks: RefCell<VecDeque<Chunk<D>>>,
    /// The writer task waits on this.
    changed: Signal,
    /// The writer has found the disk full.
    awaits_room: Cell<bool>,
    /// Reserving space locks the file, so an inline write would block the whole shard until it is done.
    is_paused: Cell<bool>,
    /// Sizes the next chunk's buffer.
    last_chunk_bytes: Cell<usize>,
}

impl<D: Disk> WriteQueue<D> {
    pub fn new(end: Position) -> Self {
        Self {
            accepted: end.into(),
            written: end.into(),
            chunks: RefCell::default(),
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

    /// Queues the bytes that end where the accepted batches do.
    pub fn enqueue(&self, storage: &Storage<D>, segment: Rc<Segment<D>>, head: &[u8], body: &[u8]) {
        let (len, buffers, end) = (head.len() + body.len(), &storage.buffers, self.accepted());
        let mut chunks = self.chunks.borrow_mut();
        let joined = chunks
            .pop_back_if(|last| last.end.segment == end.segment && last.bytes.len() + len <= CHUNK_BYTES);
        let mut bytes = joined.map_or_else(
            || buffers.take(self.last_chunk_bytes.get().clamp(len, 64 * len)),
            |last| last.bytes,
        );
        buffers.reserve(&mut bytes, len);
        bytes.extend_from_slice(head);
        bytes.extend_from_slice(body);
        chunks.push_back(Chunk { segment, bytes, end });
        storage.queued_bytes.update(|queued| queued + len);
        self.wake_writer();
    }
}

impl<D: Disk> Log<D> {
    /// Whether a batch of this size would be copied only because it has to queue. Once large batches queue, more
    /// arrive before the writer has caught up, so it pays to call [`Self::catch_up`] first.
    #[inline]
    pub fn would_copy(&self, body_bytes: usize) -> bool {
        body_bytes >= DIRECT_BYTES
            && (self.writes.is_paused.get() || self.writes.written() != self.writes.accepted())
            && self.storage.writes_inline()
    }

    /// Waits until what is queued now has been written, unless that may take long.
    pub async fn catch_up(&self) {
        let (writes, queued) = (&self.writes, self.writes.accepted());
        let may_take_long =
            || self.state.get() != State::Open || writes.awaits_room() || !self.storage.writes_inline();
        self.progress
            .until(|| writes.written() >= queued && !writes.is_paused.get() || may_take_long())
            .await;
    }

    /// Writes or queues the bytes of all that has been counted since `start`.
    #[inline]
    pub(super) fn submit(
        self: &Rc<Self>,
        segment: Rc<Segment<D>>,
        start: Position,
        head: &[u8],
        body: &[u8],
        prefers_direct: bool,
    ) {
        let end = self.writes.accepted();
        let is_next = self.writes.written() == start && start.segment == end.segment;
        let may_go_direct = prefers_direct && is_next && !self.writes.is_paused.get();
        let file = if may_go_direct { segment.file.if_open() } else { None };
        match file.and_then(|file| self.storage.try_write_inline(&file, start.byte, head, body)) {
            Some(Ok(())) => self.finish_write(end),
            // After a failure too: the writer tries once more, and deals with what it finds.
            _ => self.writes.enqueue(&self.storage, segment, head, body),
        }
    }

    /// The writer task. It has one write in flight at a time, so offsets become visible in order.
    pub(super) async fn write_queued(self: Rc<Self>) {
        let writes = &self.writes;
        loop {
            let has_work = || !writes.chunks.borrow().is_empty() && !writes.is_paused.get();
            writes.changed.until(|| has_work() || self.state.get() != State::Open).await;
            let Some(Chunk { segment, bytes, end }) = writes.chunks.borrow_mut().pop_front() else { return };
            let len = bytes.len();
            writes.last_chunk_bytes.set(len);
            if end.segment != writes.written().segment && self.durability.synced() == Position::default() {
                // A power cut that took only the first segment's name would pass for retention.
                let named = Box::pin(self.storage.files.with_one(sync_dir::<D>(&self.dir))).await;
                named.unwrap_or_else(|error| self.fail_unless_full(&error.into()));
            }
            while self.is_online() {
                match self.storage.write(&segment.file, end.byte - len as u64, &bytes).await {
                    Ok(()) => {
                        self.finish_write(end);
                        break;
                    }
                    // Readers go on meanwhile, and the replies wait.
                    Err(error) if error.is_full() && self.state.get() == State::Open => {
                        writes.awaits_room.set(true);
                        self.progress.notify();
                        self.await_room().await;
                    }
                    Err(error) => self.fail(&error.into()),
                }
            }
            writes.awaits_room.set(false);
            self.storage.buffers.give(bytes);
            self.storage.queued_bytes.update(|queued| queued - len);
            if !writes.chunks.borrow().is_empty() {
                D::yield_if_needed().await;
            }
        }
    }

    fn finish_write(self: &Rc<Self>, end: Position) {
        if self.is_online() {
            let before = self.writes.written.replace(end);
            self.publish();
            self.start_upkeep(before, end);
        }
    }
}
