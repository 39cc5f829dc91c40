//! The *tail* of a segment: its last batches, which are in memory and not in its file yet. Readers are served from the
//! tail meanwhile.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use bytes::Bytes;

use super::{LogError, Position};
use crate::runtime::env::{BufferPool, prefetch};

enum Buffer {
    /// The chunk can still take more batches.
    Growing(Vec<u8>),
    /// The chunk has been handed to io_uring to be written, while readers may go on using it.
    Shared(Bytes),
}

/// Consecutive batches that are written together.
struct Chunk {
    buffer: Buffer,
    /// The memory that the shard's `TailMemory` counts for the chunk.
    capacity_bytes: usize,
    end: Position,
}

impl Chunk {
    fn bytes(&self) -> &[u8] {
        match &self.buffer {
            Buffer::Growing(bytes) => bytes,
            Buffer::Shared(bytes) => bytes,
        }
    }

    fn start_byte(&self) -> u64 {
        self.end.byte - self.bytes().len() as u64
    }
}

#[derive(Default)]
pub(super) struct Tail {
    /// The chunks, oldest first. `TailMemory` limits the total for all of the shard's segments.
    chunks: RefCell<VecDeque<Chunk>>,
    /// The byte at which the file ends and the tail begins, or `None` if the file has the whole segment.
    file_end: Cell<Option<u64>>,
}

impl Tail {
    pub fn is_empty(&self) -> bool {
        self.chunks.borrow().is_empty()
    }

    /// Returns how many of the `len` bytes from `position` on are in the file.
    #[inline]
    pub fn len_in_file(&self, position: u64, len: usize) -> usize {
        self.file_end
            .get()
            .map_or(len, |end| end.saturating_sub(position).min(len as u64) as usize)
    }

    /// Returns the size of the last chunk, if more batches may be added to it.
    #[inline]
    pub fn growing_bytes(&self) -> Option<usize> {
        match self.chunks.borrow().back()?.buffer {
            Buffer::Growing(ref bytes) => Some(bytes.len()),
            Buffer::Shared(_) => None,
        }
    }

    /// Prefetches the memory that the next `len` bytes will be copied to.
    #[inline]
    pub fn prefetch_end(&self, len: usize) {
        if let Some(Chunk {
            buffer: Buffer::Growing(bytes),
            ..
        }) = self.chunks.borrow_mut().back_mut()
        {
            let spare = bytes.spare_capacity_mut();
            prefetch(&spare[..len.min(spare.len())]);
        }
    }

    /// Adds an empty chunk at `start`, and returns the memory that it takes.
    pub fn start_chunk(&self, buffer: Vec<u8>, start: Position) -> usize {
        let capacity_bytes = buffer.capacity();
        self.file_end.update(|end| end.or(Some(start.byte)));
        self.chunks.borrow_mut().push_back(Chunk {
            buffer: Buffer::Growing(buffer),
            capacity_bytes,
            end: start,
        });
        capacity_bytes
    }

    /// Adds batches that end at `end` to the growing chunk, and returns the additional memory that this takes.
    #[inline]
    pub fn extend(&self, buffers: &BufferPool, head: &[u8], body: &[u8], end: Position) -> usize {
        let mut chunks = self.chunks.borrow_mut();
        let Some(Chunk {
            buffer: Buffer::Growing(bytes),
            capacity_bytes,
            end: chunk_end,
        }) = chunks.back_mut()
        else {
            unreachable!("the caller has started a chunk");
        };
        buffers.reserve(bytes, head.len() + body.len());
        bytes.extend_from_slice(head);
        bytes.extend_from_slice(body);
        *chunk_end = end;
        bytes.capacity() - std::mem::replace(capacity_bytes, bytes.capacity())
    }

    /// Appends `len` bytes from `position` on to `out`. None of them may be in the file.
    pub fn copy(&self, position: u64, len: usize, out: &mut Vec<u8>) -> Result<(), LogError> {
        let chunks = self.chunks.borrow();
        let end = position + len as u64;
        // The bytes can be missing only because the log has gone offline and dropped its tail.
        if chunks.back().is_none_or(|last| last.end.byte < end) {
            return Err(LogError::Offline);
        }
        let first = chunks.partition_point(|chunk| chunk.end.byte <= position);
        for chunk in chunks.range(first..).take_while(|chunk| chunk.start_byte() < end) {
            let start = position.max(chunk.start_byte());
            let stop = end.min(chunk.end.byte);
            out.extend_from_slice(
                &chunk.bytes()[(start - chunk.start_byte()) as usize..][..(stop - start) as usize],
            );
        }
        Ok(())
    }

    /// Calls `write` with the byte of the file at which the first chunk starts, and with that chunk's bytes.
    pub fn with_first<T>(&self, write: impl FnOnce(u64, &[u8]) -> T) -> T {
        let first = &self.chunks.borrow()[0];
        write(first.start_byte(), first.bytes())
    }

    /// Returns the first chunk's starting byte and its bytes, for an asynchronous write. Nothing more is added to that
    /// chunk.
    pub fn share_first(&self) -> (u64, Bytes) {
        let first = &mut self.chunks.borrow_mut()[0];
        let shared = match &mut first.buffer {
            Buffer::Growing(bytes) => Bytes::from(std::mem::take(bytes)),
            Buffer::Shared(bytes) => bytes.clone(),
        };
        first.buffer = Buffer::Shared(shared.clone());
        (first.start_byte(), shared)
    }

    /// Drops the first chunk, which the file now has. Returns the chunk's end, and the memory that is freed.
    pub fn pop_written(&self, buffers: &BufferPool) -> (Position, usize) {
        let mut chunks = self.chunks.borrow_mut();
        let first = chunks.pop_front().expect("a chunk was written");
        self.file_end.set((!chunks.is_empty()).then_some(first.end.byte));
        match first.buffer {
            Buffer::Growing(bytes) => buffers.give_back(bytes),
            Buffer::Shared(bytes) => {
                buffers.give_back(bytes.try_into_mut().map(Vec::from).unwrap_or_default())
            }
        }
        (first.end, first.capacity_bytes)
    }

    /// Drops the chunks of a log that will never write them, and returns the memory that is freed.
    pub fn discard(&self) -> usize {
        self.chunks.take().iter().map(|chunk| chunk.capacity_bytes).sum()
    }
}
