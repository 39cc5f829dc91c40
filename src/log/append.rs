//! Accepts batches and writes them. The batches that arrive in one turn leave in one write.

use std::rc::Rc;

use super::segment::Segment;
use super::{Log, LogError, Position, State};
use crate::batch::{Header, Marker};
use crate::env::{Disk, Open, sync_dir};
use crate::ids::Offset;
use crate::wire::{ApiError, ErrorCode};

/// Batches are joined up to this size, which takes well under a millisecond to write.
const CHUNK_BYTES: usize = 1 << 20;
/// From this size on, copying a batch into a chunk costs more than a write call of its own.
const DIRECT_BYTES: usize = 128 << 10;

/// Batches that follow each other in one segment.
pub(super) struct Chunk<D: Disk> {
    segment: Rc<Segment<D>>,
    bytes: Vec<u8>,
    end: Position,
}

impl<D: Disk> Log<D> {
    /// Gives a valid batch its offsets and returns the first. A retry gets its first attempt's.
    ///
    /// The batch may be acknowledged once the high watermark has passed it.
    pub fn append(self: &Rc<Self>, header: Header, body: &[u8]) -> Result<Offset, ApiError> {
        if self.state.get() != State::Open {
            return Err(LogError::Offline.into());
        }
        let settings = self.settings();
        if header.size_bytes as u64 > settings.segment_bytes {
            let reason = format!("the batch is larger than the segment.bytes of {}", settings.segment_bytes);
            return Err(ErrorCode::RECORD_LIST_TOO_LARGE.because(reason));
        }
        if let Some(first_attempt) = self.producers.borrow().check(&header)? {
            return Ok(first_attempt);
        }
        if self.storage.room.is_used_up() {
            return Err(ErrorCode::KAFKA_STORAGE_ERROR.because("the broker's disk is nearly full"));
        }
        Ok(self.accept_next(header, body))
    }

    /// Whether a batch of this size would be copied only because it has to queue. Once large batches queue, more
    /// arrive before the writer has caught up, so it pays to call [`Self::catch_up`] first.
    #[inline]
    pub fn would_copy(&self, body_bytes: usize) -> bool {
        body_bytes >= DIRECT_BYTES
            && (self.upkeep.is_reserving.get() || self.written.get() != self.accepted.get())
            && self.storage.writes_inline()
    }

    /// Waits until what is queued now has been written, unless that may take long.
    pub async fn catch_up(&self) {
        let queued = self.accepted.get();
        let is_written = || self.written.get() >= queued.min(self.accepted.get());
        let may_take_long =
            || self.state.get() != State::Open || self.awaits_room.get() || !self.storage.writes_inline();
        self.progress.until(|| is_written() && !self.upkeep.is_reserving.get() || may_take_long()).await;
    }

    /// Appends a batch that the broker made. It may be of any size, and may use the disk's reserve.
    pub fn append_own(self: &Rc<Self>, header: Header, body: &[u8]) -> Result<Offset, LogError> {
        if self.state.get() == State::Open {
            Ok(self.accept_next(header, body))
        } else {
            Err(LogError::Offline)
        }
    }

    fn accept_next(self: &Rc<Self>, header: Header, body: &[u8]) -> Offset {
        let header =
            Header { base_offset: self.end_offset(), leader_epoch: self.epochs().latest(), ..header };
        self.accept(&header, body);
        header.base_offset
    }

    pub(super) fn accept(self: &Rc<Self>, header: &Header, body: &[u8]) {
        let (start, now_ms) = (self.accepted.get(), D::wall_ms());
        let mut segment = self.segment_at(start.offset);
        if segment.must_roll_for(header, &self.settings(), now_ms) {
            segment = self.roll();
        }
        self.count(&segment, header, body, now_ms);
        self.submit(segment, start, &header.encode(), body, body.len() >= DIRECT_BYTES);
    }

    /// Makes a batch part of the log's state. Its bytes must be submitted before anything else runs.
    #[inline]
    pub(super) fn count(&self, segment: &Segment<D>, header: &Header, body: &[u8], now_ms: i64) {
        let settings = self.settings();
        self.storage.room.take(header.size_bytes as u64);
        segment.note(header, &settings, now_ms);
        let mut producers = self.producers.borrow_mut();
        if let Some(aborted) = producers.remember(header, Marker::parse(header, body), now_ms) {
            segment.note_abort(aborted);
        }
        producers.transactions.settle(self.high_watermark());
        let end =
            Position { offset: header.next_offset(), segment: segment.base, byte: segment.size_bytes() };
        self.accepted.set(end);
        if end.offset - self.synced.get().offset.max(self.must_sync.get()) >= settings.flush_records {
            self.must_sync.set(end.offset);
        }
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
        let end = self.accepted.get();
        let is_next = self.written.get() == start && start.segment == end.segment;
        let may_go_direct = prefers_direct && is_next && !self.upkeep.is_reserving.get();
        let file = if may_go_direct { segment.file.if_open() } else { None };
        match file.and_then(|file| self.storage.try_write_inline(&file, start.byte, head, body)) {
            Some(Ok(())) => self.finish_write(end),
            // After a failure too: the writer tries once more, and deals with what it finds.
            _ => self.enqueue(segment, head, body, end),
        }
    }

    /// When the batch that was just appended got its timestamp. For a retry, that was its first attempt.
    pub fn append_time_ms(&self, header: &Header) -> i64 {
        self.producers.borrow().max_timestamp_of(header).unwrap_or(header.max_timestamp_ms)
    }

    /// Seals the active segment and adds an empty one. The writer creates its file.
    fn roll(&self) -> Rc<Segment<D>> {
        self.segment_at(self.end_offset()).seal();
        self.checkpoints.at_roll.replace(Some(self.draft()));
        let next = Rc::new(Segment::new(&self.storage, &self.dir, self.end_offset(), Open::Create));
        self.segments.borrow_mut().push(next.clone());
        next
    }

    /// Rolls with no batch to start the new segment. The active one must not be empty.
    pub(super) fn roll_now(&self) {
        let segment = self.roll();
        let end = Position { offset: segment.base, segment: segment.base, byte: 0 };
        self.accepted.set(end);
        self.enqueue(segment, &[], &[], end);
    }

    fn enqueue(&self, segment: Rc<Segment<D>>, head: &[u8], body: &[u8], end: Position) {
        let (len, buffers) = (head.len() + body.len(), &self.storage.buffers);
        let mut queue = self.queue.borrow_mut();
        let joined = queue
            .pop_back_if(|last| last.end.segment == end.segment && last.bytes.len() + len <= CHUNK_BYTES);
        let mut bytes = joined.map_or_else(
            || buffers.take(self.last_chunk_bytes.get().clamp(len, 64 * len)),
            |last| last.bytes,
        );
        buffers.reserve(&mut bytes, len);
        bytes.extend_from_slice(head);
        bytes.extend_from_slice(body);
        queue.push_back(Chunk { segment, bytes, end });
        self.storage.queued_bytes.update(|queued| queued + len);
        self.queued.notify();
    }

    /// The writer task. It has one write in flight at a time, so offsets become visible in order.
    pub(super) async fn write_queued(self: Rc<Self>) {
        loop {
            let has_work = || !self.queue.borrow().is_empty() && !self.upkeep.is_reserving.get();
            self.queued.until(|| has_work() || self.state.get() != State::Open).await;
            let Some(Chunk { segment, bytes, end }) = self.queue.borrow_mut().pop_front() else { return };
            let len = bytes.len();
            self.last_chunk_bytes.set(len);
            if end.segment != self.written.get().segment && self.synced.get() == Position::default() {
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
                        self.awaits_room.set(true);
                        self.progress.notify();
                        self.await_room().await;
                    }
                    Err(error) => self.fail(&error.into()),
                }
            }
            self.awaits_room.set(false);
            self.storage.buffers.give(bytes);
            self.storage.queued_bytes.update(|queued| queued - len);
            if !self.queue.borrow().is_empty() {
                D::yield_if_needed().await;
            }
        }
    }

    fn finish_write(self: &Rc<Self>, end: Position) {
        if self.is_online() {
            let before = self.written.replace(end);
            self.publish();
            self.start_upkeep(before, end);
        }
    }
}
