//! Splits the bytes of a connection into frames, each of which starts with its 4-byte size.
//!
//! The buffer grows in proportion to the bytes that have arrived, so a peer cannot make the node allocate much memory
//! by sending a size alone. It takes a frame's whole declared size only when memory has been reserved for the frame and
//! [`MAX_READ_BYTES`] of it have arrived. An empty buffer goes back to the shard's pool while the connection waits.

use std::io;
use std::task::{Context, Poll, ready};

use crate::runtime::env::{BufferPool, Stream};

const SIZE_BYTES: usize = 4;
/// The fewest bytes that one read normally asks for.
const READ_BYTES: usize = 128 << 10;
/// The most bytes that one read takes. This bounds how long a read keeps the shard from other work.
const MAX_READ_BYTES: usize = 2 << 20;
/// [`Inbox::shrink`] replaces a buffer that is more than this many times the size of its contents, unless memory has
/// been reserved for the frame.
const MAX_CAPACITY_RATIO: usize = 32;
/// A client's connection may hold this much of a frame without reserving memory from its shard's budget.
const SMALL_FRAME_BYTES: usize = 32 << 10;

/// A frame declares a size that is negative or above the connection's limit.
#[derive(Debug, thiserror::Error)]
#[error(
    "it declared a request of {declared_bytes} bytes, and socket.request.max.bytes, or before a login sasl.server.max.receive.size, allows {max_bytes}; is it speaking TLS or HTTP?"
)]
pub struct FrameSizeError {
    declared_bytes: i32,
    max_bytes: usize,
}

/// The bytes that have been received on one connection and not consumed yet.
pub struct Inbox<'a> {
    buffers: &'a BufferPool,
    pub max_frame_bytes: usize,
    /// Whether the owner has reserved memory for all of the next frame.
    pub has_reserved_memory: bool,
    bytes: Vec<u8>,
    /// The position in `bytes` at which the next frame starts.
    start: usize,
    /// The size of the last complete frame. A peer that has sent that much is trusted with reads of that size.
    last_frame_bytes: usize,
}

impl<'a> Inbox<'a> {
    pub fn new(buffers: &'a BufferPool, max_frame_bytes: usize) -> Self {
        Self {
            buffers,
            max_frame_bytes,
            has_reserved_memory: false,
            bytes: Vec::new(),
            start: 0,
            last_frame_bytes: 0,
        }
    }

    /// Gives a new inbox the bytes that have already been read from its connection.
    pub fn start_with(&mut self, read_ahead: Vec<u8>) {
        self.bytes = read_ahead;
    }

    fn declared_size(&self) -> Option<i32> {
        self.bytes[self.start..]
            .first_chunk()
            .map(|size| i32::from_be_bytes(*size))
    }

    /// Returns the next frame without its size prefix, or `None` if some of it has yet to arrive.
    #[inline]
    pub fn frame(&self) -> Result<Option<&[u8]>, FrameSizeError> {
        let Some(size) = self.declared_size() else {
            return Ok(None);
        };
        let len = usize::try_from(size)
            .ok()
            .filter(|&len| len <= self.max_frame_bytes);
        let len = len.ok_or(FrameSizeError {
            declared_bytes: size,
            max_bytes: self.max_frame_bytes,
        })?;
        Ok(self.bytes[self.start + SIZE_BYTES..].get(..len))
    }

    /// Moves past the frame that [`Self::frame`] has returned, whose length is `frame_bytes`.
    #[inline]
    pub fn consume(&mut self, frame_bytes: usize) {
        self.start += SIZE_BYTES + frame_bytes;
        self.last_frame_bytes = frame_bytes;
        self.has_reserved_memory = false;
    }

    /// Returns the declared size of the next frame if so much of it has arrived that memory must now be reserved.
    #[inline]
    pub fn frame_bytes_to_reserve(&self) -> Option<usize> {
        let is_large = !self.has_reserved_memory && self.bytes.len() - self.start >= SMALL_FRAME_BYTES;
        is_large
            .then(|| self.declared_size())
            .flatten()
            .map(|size| size as usize)
    }

    /// Reads once, and returns the number of bytes, which is 0 when the peer has finished sending.
    ///
    /// With `is_memory_short`, it asks only for the rest of a frame whose memory is reserved, or else for enough to
    /// hold [`SMALL_FRAME_BYTES`]. It always asks for at least the 4 bytes of a size.
    pub fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        stream: &impl Stream,
        is_memory_short: bool,
    ) -> Poll<io::Result<usize>> {
        ready!(stream.poll_readable(cx));
        let held = self.bytes.len() - self.start;
        let missing = self
            .declared_size()
            .map_or(0, |size| (SIZE_BYTES + size as usize).saturating_sub(held));
        // Read little beyond the end of a large frame, because the excess must be copied when the buffer is replaced.
        let wanted = (missing + SIZE_BYTES).clamp(READ_BYTES, MAX_READ_BYTES);
        // The ratio is halved because the pool may round the buffer up to twice the size that is asked for.
        let trusted = (MAX_CAPACITY_RATIO / 2 * held)
            .max(self.last_frame_bytes.min(MAX_READ_BYTES))
            .max(READ_BYTES);
        let len = match (is_memory_short, self.has_reserved_memory) {
            (false, _) => wanted.min(trusted),
            (true, true) => missing.min(MAX_READ_BYTES),
            (true, false) => SMALL_FRAME_BYTES.saturating_sub(held),
        };
        let len = len.max(SIZE_BYTES);
        if self.bytes.capacity() - self.bytes.len() < len {
            // Allocate for the whole of a reserved frame at once. Untouched pages cost nothing, and growing in steps
            // would copy the frame several times.
            let ahead = if self.has_reserved_memory && held >= MAX_READ_BYTES {
                missing + MAX_READ_BYTES
            } else {
                missing.min(held)
            };
            self.buffers
                .reallocate(&mut self.bytes, self.start, held + len.max(ahead));
            self.start = 0;
        }
        stream.poll_recv(cx, len, &mut self.bytes)
    }

    /// Returns an empty buffer to the pool, or replaces one that is far too large for its contents.
    pub fn shrink(&mut self) {
        let held = self.bytes.len() - self.start;
        if held == 0 {
            self.buffers.give_back(std::mem::take(&mut self.bytes));
            self.start = 0;
        } else if !self.has_reserved_memory && self.bytes.capacity() > MAX_CAPACITY_RATIO * held.max(64) {
            self.buffers.reallocate(&mut self.bytes, self.start, held);
            self.start = 0;
        }
    }
}
