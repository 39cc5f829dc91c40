//! Sends a reply that holds records, and fills its holes by `sendfile` from the logs' files, or by copying.

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use super::Outbox;
use crate::net::channel::{Close, SEALED_BYTES};
use crate::runtime::env::{Env, Stream};
use crate::storage::log::Slice;

/// Records below this size are copied into their reply, which is cheaper than a call of their own.
const SENDFILE_FROM_BYTES: usize = 24 << 10;
/// How much is checked for residency, and sent, at a time.
const SENDFILE_WINDOW_BYTES: usize = 1 << 20;

impl<E: Env> Outbox<'_, E> {
    async fn send_all(&mut self) -> Result<(), Close> {
        poll_fn(|cx| self.poll_send(cx, self.end())).await
    }

    /// Sends the frame that `encode` makes, whose record sets are `slices`, in order. The outbox must be empty.
    pub async fn send_with_records(
        &mut self,
        encode: impl FnOnce(&mut Vec<u8>, &mut Vec<usize>),
        slices: impl Iterator<Item = Option<&Slice<E>>>,
    ) -> Result<(), Close> {
        let buffers = &self.shard.storage.buffers;
        self.push_frame(encode);
        let frame = std::mem::take(&mut self.bytes);
        let mut copied = 0;
        let mut is_corked = false;
        self.frame_bytes = frame.len();
        for (place, slice) in slices.enumerate().filter_map(|(place, slice)| Some((place, slice?))) {
            let before = &frame[std::mem::replace(&mut copied, self.marks[place])..copied];
            let is_copied = slice.len_in_file() < SENDFILE_FROM_BYTES || self.peer.stream.is_encrypted();
            let sendfile_bytes = if is_copied { 0 } else { slice.len_in_file() };
            buffers.reserve(
                &mut self.bytes,
                before.len() + if is_copied { slice.len.min(SEALED_BYTES) + 64 } else { 0 },
            );
            self.bytes.extend_from_slice(before);
            if !is_copied {
                // Header, records and trailer would otherwise each cost a packet and wake the reader.
                if !std::mem::replace(&mut is_corked, true) {
                    self.peer.stream.cork(true)?;
                }
                self.send_all().await?;
                self.send_file(slice, sendfile_bytes).await?;
            }
            self.copy_rest(slice, sendfile_bytes).await?;
        }
        buffers.reserve(&mut self.bytes, frame.len() - copied);
        self.bytes.extend_from_slice(&frame[copied..]);
        buffers.give(frame);
        self.send_all().await?;
        (self.frame_bytes, self.room) = (0, None);
        if is_corked {
            self.peer.stream.cork(false)?;
        }
        Ok(())
    }

    async fn copy_rest(&mut self, slice: &Slice<E>, sent_bytes: usize) -> Result<(), Close> {
        let mut position = slice.start + sent_bytes as u64;
        let end = slice.start + slice.len as u64;
        while position < end {
            if self.bytes.len() >= SEALED_BYTES {
                self.send_all().await?;
                E::yield_if_needed().await;
            }
            let len = (SEALED_BYTES - self.bytes.len()).min((end - position) as usize);
            self.shard.storage.buffers.reserve(&mut self.bytes, len);
            slice.copy_part_to(position, len, &mut self.bytes).await?;
            position += len as u64;
        }
        Ok(())
    }

    async fn send_file(&mut self, slice: &Slice<E>, len: usize) -> Result<(), Close> {
        let mut position = slice.start;
        let end = slice.start + len as u64;
        let stream = &self.peer.stream;
        while position < end {
            // Residency is checked after any wait for a slow reader, during which pages may have gone.
            poll_fn(|cx| match stream.poll_writable(cx) {
                Poll::Ready(()) => Poll::Ready(Ok(())),
                Poll::Pending => self.wait_for_reader(),
            })
            .await?;
            let len = SENDFILE_WINDOW_BYTES.min((end - position) as usize);
            let file = slice.warm(position, len).await?;
            match stream.send_file(&file, position, len) {
                Ok(0) => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
                Ok(sent) => {
                    position += sent as u64;
                    self.shard.counters.sendfile_bytes.add(sent);
                    self.peer.pace.moved(sent);
                    self.peer.touch();
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error.into()),
            }
            drop(file);
            E::yield_if_needed().await;
        }
        Ok(())
    }
}
