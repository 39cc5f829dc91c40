//! Sends a frame that contains record batches, to a consumer or to a follower.
//!
//! The frame is encoded with a hole in place of each record set. The sender fills the holes from the logs, with
//! `sendfile` where that is worthwhile and by copying otherwise.

use std::future::poll_fn;
use std::io;
use std::task::Poll;
use std::time::Duration;

use super::channel::{Channel, MAX_SEND_BYTES};
use crate::runtime::env::{BufferPool, Env, Stream};
use crate::storage::log::{FileRange, LogError, Slice};

/// A record set with fewer bytes than this in its segment's file is copied into the frame, which is cheaper than a
/// system call of its own.
const SENDFILE_FROM_BYTES: usize = 24 << 10;
/// How many bytes are brought into the page cache, and then sent, at a time.
const SENDFILE_WINDOW_BYTES: usize = 1 << 20;
/// How many bytes a paced connection sends before it lets the other tasks run. They fit in one packet as TCP builds it,
/// before segmentation. The pause that must follow that packet then passes while the shard does other work. If the next
/// packet were already waiting, the kernel would set a timer for it, and those timers double the cost of a large fetch.
const PACED_TURN_BYTES: usize = 60 << 10;
/// If the other tasks take longer than this between two turns, the rest of the frame is sent without turns. On a busy
/// shard, small turns would let a consumer or follower fall behind the producers.
const MAX_WAIT_FOR_TURN: Duration = Duration::from_micros(100);
/// The space reserved after copied records for the fields that follow them, so that those do not force a larger buffer.
const TRAILER_BYTES: usize = 64;
/// The unused bytes at the start of the send buffer. rustls copies the plaintext to 5 bytes past the start of a buffer
/// of its own. Large buffers begin at page boundaries, and on AMD CPUs `memcpy` is twenty times slower when its target
/// lies just after its source within their pages.
const PADDING_BYTES: usize = 64;

/// Lets the owner of a connection follow the progress of a send, and give up on a slow reader.
pub trait SendObserver {
    type Error: From<io::Error> + From<LogError>;

    /// Is called when the socket has taken `bytes` from memory.
    fn on_sent(&mut self, bytes: usize);

    /// Is called when the socket has taken `bytes` through `sendfile`.
    fn on_sent_from_file(&mut self, bytes: usize);

    /// Is called when the socket is full while the sender holds `held_bytes` of memory. An error ends the send.
    fn on_blocked(&mut self, held_bytes: usize) -> Result<(), Self::Error>;
}

/// Sends one frame. Nothing else may write to the channel meanwhile.
pub struct RecordSender<'a, E: Env, O> {
    channel: &'a Channel<E>,
    buffers: &'a BufferPool,
    observer: &'a mut O,
    /// The bytes that have been copied together for the next send, after [`PADDING_BYTES`]. It is empty if there are
    /// none.
    unsent: Vec<u8>,
    /// The size of the frame without its records.
    frame_bytes: usize,
    /// Whether a wait between two turns has taken longer than [`MAX_WAIT_FOR_TURN`].
    is_shard_busy: bool,
}

impl<'a, E: Env, O: SendObserver> RecordSender<'a, E, O> {
    pub fn new(channel: &'a Channel<E>, buffers: &'a BufferPool, observer: &'a mut O) -> Self {
        Self {
            channel,
            buffers,
            observer,
            unsent: Vec::new(),
            frame_bytes: 0,
            is_shard_busy: false,
        }
    }

    /// Sends `frame` with each of `slices` inserted at the matching position in `holes`, and then returns the
    /// frame's buffer to the pool.
    pub async fn send(
        &mut self,
        frame: Vec<u8>,
        holes: &[usize],
        slices: impl Iterator<Item = Option<&Slice<E>>>,
    ) -> Result<(), O::Error> {
        let mut frame_position = 0;
        self.frame_bytes = frame.len();
        for (index, slice) in slices.enumerate() {
            let Some(slice) = slice else { continue };
            let before_hole = &frame[frame_position..holes[index]];
            frame_position = holes[index];
            let is_copied = slice.len_in_file() < SENDFILE_FROM_BYTES || self.channel.is_encrypted();
            let sendfile_bytes = if is_copied { 0 } else { slice.len_in_file() };
            let copy_bytes = if is_copied {
                slice.len.min(MAX_SEND_BYTES) + TRAILER_BYTES
            } else {
                0
            };
            self.reserve(before_hole.len() + copy_bytes);
            self.unsent.extend_from_slice(before_hole);
            if !is_copied {
                // The fields before the records leave in a packet of their own. `TCP_CORK` would save that packet, but
                // BBR then paces a corked stream with a timer for each packet, which triples the cost of a large fetch.
                self.flush().await?;
                self.send_from_file(slice, sendfile_bytes).await?;
            }
            self.copy_rest(slice, sendfile_bytes).await?;
        }
        self.reserve(frame.len() - frame_position);
        self.unsent.extend_from_slice(&frame[frame_position..]);
        self.buffers.give_back(frame);
        self.flush().await
    }

    /// Makes sure that `unsent` has its padding, and the capacity for `more` bytes.
    #[inline]
    fn reserve(&mut self, more: usize) {
        if self.unsent.is_empty() {
            self.unsent = self.buffers.take(PADDING_BYTES + more);
            self.unsent.resize(PADDING_BYTES, 0);
        }
        self.buffers.reserve(&mut self.unsent, more);
    }

    /// Sends all of `unsent`, and returns its buffer to the pool.
    async fn flush(&mut self) -> Result<(), O::Error> {
        if self.unsent.is_empty() {
            return Ok(());
        }
        let mut position = PADDING_BYTES;
        poll_fn(|cx| {
            while position < self.unsent.len() {
                let Poll::Ready(sent_bytes) = self.channel.poll_send(cx, &self.unsent[position..])? else {
                    return self.wait_for_reader();
                };
                position += sent_bytes;
                self.observer.on_sent(sent_bytes);
            }
            Poll::Ready(Ok(()))
        })
        .await?;
        self.buffers.give_back(std::mem::take(&mut self.unsent));
        Ok(())
    }

    #[cold]
    fn wait_for_reader(&mut self) -> Poll<Result<(), O::Error>> {
        self.observer.on_blocked(self.unsent.len() + self.frame_bytes)?;
        Poll::Pending
    }

    /// Copies the part of `slice` that follows its first `sent_bytes`, and sends whenever `unsent` is full.
    async fn copy_rest(&mut self, slice: &Slice<E>, sent_bytes: usize) -> Result<(), O::Error> {
        let mut position = slice.start + sent_bytes as u64;
        let end = slice.start + slice.len as u64;
        while position < end {
            if self.unsent.len() >= MAX_SEND_BYTES {
                self.flush().await?;
                E::yield_if_needed().await;
            }
            let len = (MAX_SEND_BYTES - self.unsent.len()).min((end - position) as usize);
            self.reserve(len);
            slice.copy_part_to(position, len, &mut self.unsent).await?;
            position += len as u64;
        }
        Ok(())
    }

    /// Sends the first `len` bytes of `slice` with `sendfile`.
    async fn send_from_file(&mut self, slice: &Slice<E>, len: usize) -> Result<(), O::Error> {
        let mut position = slice.start;
        let end = slice.start + len as u64;
        let channel = self.channel;
        while position < end {
            // Wait for the reader before loading the pages. They could be evicted during a long wait, and `sendfile`
            // would then block the shard on the disk.
            poll_fn(|cx| match channel.poll_writable(cx) {
                Poll::Ready(()) => Poll::Ready(Ok(())),
                Poll::Pending => self.wait_for_reader(),
            })
            .await?;
            let len = SENDFILE_WINDOW_BYTES.min((end - position) as usize);
            let range = slice.load_into_page_cache(position, len).await?;
            position += self.send_cached(slice, range).await? as u64;
            E::yield_if_needed().await;
        }
        Ok(())
    }

    /// Sends a range of `slice` that is in the page cache. A paced connection
    /// sends it in *turns* of [`PACED_TURN_BYTES`]. Returns how many bytes the socket took before it was full.
    async fn send_cached(
        &mut self,
        slice: &Slice<E>,
        FileRange { file, position, len }: FileRange<E>,
    ) -> Result<usize, O::Error> {
        let mut all_sent_bytes = 0;
        loop {
            let takes_turns = !self.is_shard_busy && self.channel.is_paced();
            let turn_bytes = if takes_turns { PACED_TURN_BYTES } else { len };
            let wanted_bytes = turn_bytes.min(len - all_sent_bytes);
            let sent_bytes =
                match self
                    .channel
                    .send_file(&file, position + all_sent_bytes as u64, wanted_bytes)
                {
                    Ok(0) => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
                    Ok(sent_bytes) => sent_bytes,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(all_sent_bytes),
                    Err(error) => return Err(error.into()),
                };
            self.observer.on_sent_from_file(sent_bytes);
            all_sent_bytes += sent_bytes;
            if takes_turns {
                let yielded_at = E::now();
                E::yield_now().await;
                self.is_shard_busy = E::now() - yielded_at > MAX_WAIT_FOR_TURN;
            }
            if sent_bytes < wanted_bytes || all_sent_bytes == len {
                return Ok(all_sent_bytes);
            }
            slice.check_not_truncated()?;
        }
    }
}
