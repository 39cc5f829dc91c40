//! A connection with or without TLS.
//!
//! A [`Channel`] is itself a [`Stream`], so the code above it treats both kinds alike. The main difference is that
//! `sendfile` cannot be used with TLS. The comments on `poll_recv` and `poll_send` give the others.

mod inbox;
mod tls_session;

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

pub use inbox::{FrameSizeError, Inbox};
use tls_session::TlsSession;
pub use tls_session::{Side, tls_error};

use crate::runtime::env::{Budget, Env, Stream, race};

/// The most bytes that one send encrypts, and so the most that a channel buffers for a slow reader.
pub const MAX_SEND_BYTES: usize = 64 << 10;
/// The fewest bytes of ciphertext that one read asks for.
const READ_BYTES: usize = 8 << 10;
/// The most bytes of ciphertext that one read asks for. A larger read would leave the CPU's cache before it is
/// decrypted.
const MAX_READ_BYTES: usize = 256 << 10;
const LINGER: Duration = Duration::from_millis(100);

/// Finishes sending, and then discards input for a moment. Closing a socket with unread input sends a TCP reset, which
/// can destroy responses that the peer has not read yet.
pub async fn linger<E: Env>(stream: &impl Stream) {
    stream.finish_sending();
    let discard = async {
        let mut discarded = Vec::new();
        while let Ok(1..) = poll_fn(|cx| stream.poll_recv(cx, READ_BYTES, &mut discarded)).await {
            discarded.clear();
            E::yield_if_needed().await;
        }
    };
    race(discard, E::sleep(LINGER)).await;
}

/// A TCP stream, and its TLS session if it has one.
pub struct Channel<E: Env> {
    stream: E::Stream,
    session: Option<Box<RefCell<TlsSession>>>,
}

/// A channel in a form that can be sent to another shard.
pub struct Detached<E: Env> {
    stream: E::Detached,
    session: Option<Box<RefCell<TlsSession>>>,
}

impl<E: Env> Channel<E> {
    pub fn plain(stream: E::Stream) -> Self {
        Self {
            stream,
            session: None,
        }
    }

    /// Runs the TLS handshake, with no timeout.
    ///
    /// A handshake's signatures take a millisecond or more. So each step that has input to process takes a share of
    /// `handshakes`, and holds it until the next loop iteration. A shard's client connections share one such budget
    /// with a capacity of 1, and those accepted on the cluster port share another. A burst of connections therefore
    /// computes one step in each iteration, and does not stall the shard.
    pub async fn secure(stream: E::Stream, side: Side, handshakes: &Budget) -> io::Result<Self> {
        Self::secure_after(Vec::new(), stream, side, handshakes).await
    }

    /// Works like [`Self::secure`], for a handshake whose first bytes have already been read.
    pub async fn secure_after(
        read_ahead: Vec<u8>,
        stream: E::Stream,
        side: Side,
        handshakes: &Budget,
    ) -> io::Result<Self> {
        let mut session = TlsSession::new(side);
        session.incoming = read_ahead;
        loop {
            let permit = if session.incoming.is_empty() {
                None
            } else {
                Some(handshakes.take(1).await)
            };
            let advanced = session.advance(None, None);
            if permit.is_some() {
                E::yield_now().await;
            }
            drop(permit);
            // After a failure, this sends the alert that tells the peer the reason.
            let sent = poll_fn(|cx| session.poll_flush(cx, &stream)).await;
            if advanced.is_err() {
                linger::<E>(&stream).await;
            }
            advanced.and(sent)?;
            if !session.is_handshaking() {
                return Ok(Self {
                    stream,
                    session: Some(Box::new(session.into())),
                });
            }
            if session.has_ended
                || poll_fn(|cx| stream.poll_recv(cx, READ_BYTES, &mut session.incoming)).await? == 0
            {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }

    /// Drops TLS and continues in plaintext. Both sides must do this at the same point, with no bytes in flight.
    pub fn without_tls(self) -> Self {
        Self::plain(self.stream)
    }

    #[inline]
    pub fn is_encrypted(&self) -> bool {
        self.session.is_some()
    }

    /// Returns the certificate with which the peer has authenticated, in DER form.
    pub fn peer_certificate(&self) -> Option<Vec<u8>> {
        self.session.as_ref()?.borrow().peer_certificate()
    }

    pub fn detach(self) -> io::Result<Detached<E>> {
        Ok(Detached {
            stream: E::detach(self.stream)?,
            session: self.session,
        })
    }

    pub fn attach(Detached { stream, session }: Detached<E>) -> io::Result<Self> {
        Ok(Self {
            stream: E::attach(stream)?,
            session,
        })
    }

    /// Reads until at least one TLS record is complete, and appends its plaintext to `out`.
    fn poll_decrypt(
        &self,
        session: &mut TlsSession,
        cx: &mut Context<'_>,
        len: usize,
        out: &mut Vec<u8>,
    ) -> Poll<io::Result<usize>> {
        let before = out.len();
        out.extend(std::mem::take(&mut session.unread_plaintext));
        while out.len() == before && !session.has_ended {
            let wanted = len
                .saturating_sub(session.incoming.len())
                .clamp(READ_BYTES, MAX_READ_BYTES);
            let received = self.stream.poll_recv(cx, wanted, &mut session.incoming);
            if received.is_pending() {
                session.incoming.shrink_to_fit();
            }
            session.has_ended = ready!(received)? == 0;
            session.advance(Some(out), None)?;
        }
        Poll::Ready(Ok(out.len() - before))
    }

    /// Encrypts and sends the start of `bytes`. It reports them as sent only when the socket has taken all their TLS
    /// records, so callers never need to flush.
    fn poll_encrypt(
        &self,
        session: &mut TlsSession,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if session.sealed_bytes == 0 {
            ready!(self.stream.poll_writable(cx));
            let taken = &bytes[..bytes.len().min(MAX_SEND_BYTES)];
            session.advance(None, Some(taken))?;
            session.sealed_bytes = taken.len();
        }
        ready!(session.poll_flush(cx, &self.stream))?;
        Poll::Ready(Ok(std::mem::take(&mut session.sealed_bytes)))
    }
}

impl<E: Env> Stream for Channel<E> {
    type File = E::File;

    #[inline]
    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(session) = &self.session else {
            return self.stream.poll_readable(cx);
        };
        let mut session = session.borrow_mut();
        if session.is_readable() || self.stream.poll_readable(cx).is_ready() {
            return Poll::Ready(());
        }
        session.incoming.shrink_to_fit();
        Poll::Pending
    }

    /// With TLS, this may append more than `len`, because it reads at least [`READ_BYTES`] and decrypts whole records.
    #[inline]
    fn poll_recv(&self, cx: &mut Context<'_>, len: usize, out: &mut Vec<u8>) -> Poll<io::Result<usize>> {
        match &self.session {
            None => self.stream.poll_recv(cx, len, out),
            Some(session) => self.poll_decrypt(&mut session.borrow_mut(), cx, len, out),
        }
    }

    /// After `Pending`, the next call must start with the same bytes, because TLS has already encrypted them.
    #[inline]
    fn poll_send(&self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        match &self.session {
            None => self.stream.poll_send(cx, bytes),
            Some(session) => self.poll_encrypt(&mut session.borrow_mut(), cx, bytes),
        }
    }

    #[inline]
    fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.stream.poll_writable(cx)
    }

    fn send_file(&self, file: &E::File, position: u64, len: usize) -> io::Result<usize> {
        assert!(!self.is_encrypted(), "a file would leave in the clear");
        self.stream.send_file(file, position, len)
    }

    fn is_paced(&self) -> bool {
        self.stream.is_paced()
    }

    fn poll_hangup(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.stream.poll_hangup(cx)
    }

    fn finish_sending(&self) {
        if let Some(session) = &self.session {
            let mut session = session.borrow_mut();
            session.close();
            // The `close_notify` alert is sent if the socket takes it at once. It is not worth waiting for.
            let _ = session.poll_flush(&mut Context::from_waker(Waker::noop()), &self.stream);
        }
        self.stream.finish_sending();
    }
}
