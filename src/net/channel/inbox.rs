//! Cuts a connection's bytes into frames. Its buffer grows with what has arrived, never with what a
//! frame declares, and goes back to the shard's pool whenever the connection waits.

use std::io;
use std::task::{Context, Poll, ready};

use crate::runtime::env::{BufferPool, Stream};

const SIZE_BYTES: usize = 4;
/// The least that one read asks for.
const READ_BYTES: usize = 128 << 10;
/// The most that one read takes. It bounds how long that holds the shard.
const MAX_READ_BYTES: usize = 2 << 20;
/// A waiting connection's buffer is at most this many times what it holds.
const SLACK: usize = 32;
/// A client's connection may hold this much of a frame without room in its shard's budget.
pub const SMALL_FRAME_BYTES: usize = 32 << 10;

/// A frame declares a size that is negative or above the connection's limit.
#[derive(Debug, thiserror::Error)]
#[error(
    "it declared a request of {declared_bytes} bytes, and socket.request.max.bytes, or before a login sasl.server.max.receive.size, allows {max_bytes}; is it speaking TLS or HTTP?"
)]
pub struct FrameSizeError {
    declared_bytes: i32,
    max_bytes: usize,
}

pub struct Inbox<'a> {
    buffers: &'a BufferPool,
    pub max_frame_bytes: usize,
    /// Memory has been set aside for all of the next frame.
    pub has_room: bool,
    bytes: Vec<u8>,
    /// Where the next frame starts.
    start: usize,
    /// The size of the last whole frame. A connection that has sent one may be expected to send another.
    proven_bytes: usize,
}

impl<'a> Inbox<'a> {
    pub fn new(buffers: &'a BufferPool, max_frame_bytes: usize) -> Self {
        Self { buffers, max_frame_bytes, has_room: false, bytes: Vec::new(), start: 0, proven_bytes: 0 }
    }

    /// For a new inbox whose connection's first bytes have been read already.
    pub fn start_with(&mut self, read_ahead: Vec<u8>) {
        self.bytes = read_ahead;
    }

    fn declared_size(&self) -> Option<i32> {
        self.bytes[self.start..].first_chunk().map(|size| i32::from_be_bytes(*size))
    }

    /// The next frame, without its size, if all of it has arrived.
    #[inline]
    pub fn frame(&self) -> Result<Option<&[u8]>, FrameSizeError> {
        let Some(size) = self.declared_size() else { return Ok(None) };
        let len = usize::try_from(size).ok().filter(|&len| len <= self.max_frame_bytes);
        let len = len.ok_or(FrameSizeError { declared_bytes: size, max_bytes: self.max_frame_bytes })?;
        Ok(self.bytes[self.start + SIZE_BYTES..].get(..len))
    }

    #[inline]
    pub fn consume(&mut self, frame_bytes: usize) {
        self.start += SIZE_BYTES + frame_bytes;
        self.proven_bytes = frame_bytes;
        self.has_room = false;
    }

    /// The size of an unfinished frame, once it takes more memory than a connection may hold by itself.
    #[inline]
    pub fn needs_room(&self) -> Option<usize> {
        let is_large = !self.has_room && self.bytes.len() - self.start >= SMALL_FRAME_BYTES;
        is_large.then(|| self.declared_size()).flatten().map(|size| size as usize)
    }

    /// Reads once, and gives 0 when the peer has finished sending. A frugal read takes no more than there is room for.
    pub fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        stream: &impl Stream,
        is_frugal: bool,
    ) -> Poll<io::Result<usize>> {
        ready!(stream.poll_readable(cx));
        let held = self.bytes.len() - self.start;
        let missing =
            self.declared_size().map_or(0, |size| (SIZE_BYTES + size as usize).saturating_sub(held));
        // Reading little beyond a large frame leaves little to move when the buffer is reused.
        let wanted = (missing + SIZE_BYTES).clamp(READ_BYTES, MAX_READ_BYTES);
        let earned = (SLACK / 2 * held).max(self.proven_bytes.min(MAX_READ_BYTES)).max(READ_BYTES);
        let len = match (is_frugal, self.has_room) {
            (false, _) => wanted.min(earned),
            (true, true) => missing.min(MAX_READ_BYTES),
            (true, false) => SMALL_FRAME_BYTES.saturating_sub(held),
        };
        let len = len.max(SIZE_BYTES);
        if self.bytes.capacity() - self.bytes.len() < len {
            // Pages cost nothing until they are written, and one buffer saves the copies of doubling.
            let ahead = if self.has_room && held >= MAX_READ_BYTES {
                missing + MAX_READ_BYTES
            } else {
                missing.min(held)
            };
            self.buffers.rehouse(&mut self.bytes, self.start, held + len.max(ahead));
            self.start = 0;
        }
        stream.poll_recv(cx, len, &mut self.bytes)
    }

    /// Gives up the buffer, or swaps it for one that fits the bytes still held.
    pub fn shrink(&mut self) {
        let held = self.bytes.len() - self.start;
        if held == 0 {
            self.buffers.give(std::mem::take(&mut self.bytes));
            self.start = 0;
        } else if !self.has_room && self.bytes.capacity() > SLACK * held.max(64) {
            self.buffers.rehouse(&mut self.bytes, self.start, held);
            self.start = 0;
        }
    }
}
