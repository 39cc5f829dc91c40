//! Cuts a connection's bytes into frames. Its buffer grows with what has arrived, never with what a
//! frame declares, and goes back to the shard's pool whenever the connection waits.

use std::io;
use std::task::{Context, Poll, ready};

use crate::api::Close;
use crate::env::{BufferPool, Stream};

const SIZE_BYTES: usize = 4;
/// The least that one read asks for.
const READ_BYTES: usize = 128 << 10;
/// The most that one read takes. It bounds how long that holds the shard.
const MAX_READ_BYTES: usize = 2 << 20;
/// A waiting connection's buffer is at most this many times what it holds.
const SLACK: usize = 32;

pub struct Inbox<'a> {
    buffers: &'a BufferPool,
    max_frame_bytes: usize,
    bytes: Vec<u8>,
    /// Where the next frame starts.
    start: usize,
    /// The size of the last whole frame. A connection that has sent one may be expected to send another.
    proven_bytes: usize,
}

impl<'a> Inbox<'a> {
    pub fn new(buffers: &'a BufferPool, max_frame_bytes: usize) -> Self {
        Self { buffers, max_frame_bytes, bytes: Vec::new(), start: 0, proven_bytes: 0 }
    }

    fn declared_size(&self) -> Option<i32> {
        self.bytes[self.start..].first_chunk().map(|size| i32::from_be_bytes(*size))
    }

    /// The next frame, without its size, if all of it has arrived.
    #[inline]
    pub fn frame(&self) -> Result<Option<&[u8]>, Close> {
        let Some(size) = self.declared_size() else { return Ok(None) };
        let len =
            usize::try_from(size).ok().filter(|&len| len <= self.max_frame_bytes).ok_or(Close::Size(size))?;
        Ok(self.bytes[self.start + SIZE_BYTES..].get(..len))
    }

    #[inline]
    pub fn consume(&mut self, frame_bytes: usize) {
        self.start += SIZE_BYTES + frame_bytes;
        self.proven_bytes = frame_bytes;
    }

    /// Reads once. It gives `false` when the peer has finished sending.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>, stream: &impl Stream) -> Poll<io::Result<bool>> {
        ready!(stream.poll_readable(cx));
        let held = self.bytes.len() - self.start;
        let missing =
            self.declared_size().map_or(0, |size| (SIZE_BYTES + size as usize).saturating_sub(held));
        // Reading little beyond a large frame leaves little to move when the buffer is reused.
        let wanted = (missing + SIZE_BYTES).clamp(READ_BYTES, MAX_READ_BYTES);
        let earned = (SLACK / 2 * held).max(self.proven_bytes.min(MAX_READ_BYTES)).max(READ_BYTES);
        let len = wanted.min(earned);
        if self.bytes.capacity() - self.bytes.len() < len {
            self.buffers.rehouse(&mut self.bytes, self.start, held + len.max(missing.min(held)));
            self.start = 0;
        }
        stream.poll_recv(cx, len, &mut self.bytes).map_ok(|received| received > 0)
    }

    /// Gives up the buffer, or swaps it for one that fits the bytes still held.
    pub fn shrink(&mut self) {
        let held = self.bytes.len() - self.start;
        if held == 0 {
            self.buffers.give(std::mem::take(&mut self.bytes));
            self.start = 0;
        } else if self.bytes.capacity() > SLACK * held.max(64) {
            self.buffers.rehouse(&mut self.bytes, self.start, held);
            self.start = 0;
        }
    }
}
