//! Sends and receives the framed messages of a connection between nodes.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::task::{Context, Poll, ready};

use super::PeerError;
use crate::net::channel::{Channel, Inbox};
use crate::protocol::wire::{Reader, Wire, encode_message};
use crate::runtime::env::{BufferPool, Env, Stream};

/// The largest frame between nodes. The largest batch and the largest metadata snapshot each fit in 1 GiB, and the
/// other 16 MiB are for the rest of the message.
pub const MAX_FRAME_BYTES: usize = (1 << 30) + (16 << 20);

/// Sends and receives messages on a channel. It keeps sending while it waits to receive, so that two peers with full
/// socket buffers cannot deadlock.
pub struct Link<'a, E: Env> {
    stream: &'a Channel<E>,
    inbox: Inbox<'a>,
    /// The size of the frame that was returned last, which stays in the inbox while the caller reads from it.
    returned_frame_bytes: Option<usize>,
    pub unsent: Vec<u8>,
    sent_bytes: usize,
}

impl<'a, E: Env> Link<'a, E> {
    pub fn new(stream: &'a Channel<E>, buffers: &'a BufferPool, max_frame_bytes: usize) -> Self {
        Self {
            stream,
            inbox: Inbox::new(buffers, max_frame_bytes),
            returned_frame_bytes: None,
            unsent: Vec::new(),
            sent_bytes: 0,
        }
    }

    /// Gives a new link the bytes that have already been read from its channel.
    pub(super) fn start_with(&mut self, read_ahead: Vec<u8>) {
        self.inbox.start_with(read_ahead);
    }

    /// Encodes a message. The next poll starts to send it.
    pub fn queue(&mut self, message: &impl Wire) {
        encode_message(message, &mut self.unsent, &mut Vec::new());
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.sent_bytes < self.unsent.len() {
            self.sent_bytes += ready!(self.stream.poll_send(cx, &self.unsent[self.sent_bytes..]))?;
        }
        self.sent_bytes = 0;
        self.unsent.clear();
        self.unsent.shrink_to(64 << 10);
        Poll::Ready(Ok(()))
    }

    /// Sends as much as the socket takes, and is ready when more bytes have arrived.
    pub fn poll_input(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), PeerError>> {
        let _ = self.poll_flush(cx)?;
        self.consume_returned_frame();
        let filled = self.inbox.poll_fill(cx, self.stream, false)?;
        if filled.is_pending() {
            self.inbox.shrink();
        }
        filled.map(|received_bytes| {
            (received_bytes > 0)
                .then_some(())
                .ok_or_else(|| io::Error::from(ErrorKind::UnexpectedEof).into())
        })
    }

    /// Works like [`Self::poll_input`], and also sends the frames that other tasks have put in `queued`.
    pub fn poll_sending_from(
        &mut self,
        cx: &mut Context<'_>,
        queued: &RefCell<Vec<u8>>,
    ) -> Poll<Result<(), PeerError>> {
        while self.poll_flush(cx)?.is_ready() && !queued.borrow().is_empty() {
            std::mem::swap(&mut self.unsent, &mut queued.borrow_mut());
        }
        self.poll_input(cx)
    }

    fn consume_returned_frame(&mut self) {
        if let Some(frame_bytes) = self.returned_frame_bytes.take() {
            self.inbox.consume(frame_bytes);
        }
    }

    /// Returns the next complete message, together with its frame, in which any record batches lie.
    pub fn next_message<T: Wire>(&mut self) -> Result<Option<(T, &[u8])>, PeerError> {
        self.consume_returned_frame();
        let Some(frame) = self.inbox.frame()? else {
            return Ok(None);
        };
        self.returned_frame_bytes = Some(frame.len());
        Ok(Some((Reader::new(frame, 0, true).value()?, frame)))
    }

    /// Waits for a message of the greeting. Bytes that cannot be decoded mean that the peer is not a node.
    pub(super) async fn receive<T: Wire>(&mut self) -> Result<T, PeerError> {
        loop {
            if let Some((message, _)) = self.next_message().map_err(|_| PeerError::UnknownProtocol)? {
                return Ok(message);
            }
            poll_fn(|cx| self.poll_input(cx)).await?;
        }
    }
}
