//! Accepts batches and writes them. The batches that arrive in one turn leave in one write.

use std::rc::Rc;

use super::segment::Segment;
use super::{Log, LogError, Position, State};
use crate::batch::Header;
use crate::env::{At, Disk, Open};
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
    pub fn append(self: &Rc<Self>, mut header: Header, body: &[u8]) -> Result<Offset, ApiError> {
        if self.state.get() != State::Open {
            return Err(LogError::Offline.into());
        }
        if header.size_bytes as u64 > self.settings.segment_bytes {
            let reason =
                format!("the batch is larger than the segment.bytes of {}", self.settings.segment_bytes);
            return Err(ErrorCode::RECORD_LIST_TOO_LARGE.because(reason));
        }
        if let Some(first_attempt) = self.producers.borrow().check(&header)? {
            return Ok(first_attempt);
        }
        let (start, now_ms) = (self.accepted.get(), D::wall_ms());
        header.base_offset = start.offset;
        header.leader_epoch = self.epochs().latest();
        let segment = self.segment_for(&header, now_ms);
        segment.note(&header, &self.settings, now_ms);
        self.producers.borrow_mut().remember(&header, now_ms);
        let end =
            Position { offset: header.next_offset(), segment: segment.base, byte: segment.size_bytes() };
        self.accepted.set(end);

        let head = header.encode();
        let is_next = self.written.get() == start && start.segment == end.segment;
        let may_go_direct = body.len() >= DIRECT_BYTES && is_next && !self.upkeep.is_reserving.get();
        let file = if may_go_direct { segment.file.if_open() } else { None };
        match file.and_then(|file| self.storage.try_write_inline(&file, start.byte, &head, body)) {
            Some(written) => {
                self.finish_write(written.at("write", segment.file.path()).map_err(Into::into), end)
            }
            None => self.enqueue(segment, &head, body, end),
        }
        Ok(header.base_offset)
    }

    /// The last segment, or a new one if the batch does not belong in it. The writer creates the file.
    fn segment_for(&self, header: &Header, now_ms: i64) -> Rc<Segment<D>> {
        let active = self.segment_at(header.base_offset);
        if !active.must_roll_for(header, &self.settings, now_ms) {
            return active;
        }
        active.seal();
        self.checkpoints.at_roll.replace(Some(self.draft()));
        let next = Rc::new(Segment::new(&self.storage, &self.dir, header.base_offset, Open::Create));
        self.segments.borrow_mut().push(next.clone());
        next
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
            if self.is_online() {
                let written = self.storage.write(&segment.file, end.byte - len as u64, bytes).await;
                self.finish_write(written.map_err(Into::into), end);
            }
            self.storage.queued_bytes.update(|queued| queued - len);
            if !self.queue.borrow().is_empty() {
                D::yield_if_needed().await;
            }
        }
    }

    fn finish_write(self: &Rc<Self>, written: Result<(), LogError>, end: Position) {
        match written {
            Ok(()) if self.is_online() => {
                let before = self.written.replace(end);
                self.progress.notify();
                self.start_upkeep(before, end);
            }
            Ok(()) => {}
            Err(error) => self.fail(&error),
        }
    }
}
