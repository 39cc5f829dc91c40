//! Drives rustls's unbuffered API. The buffers are freed whenever they are empty, so an idle connection is cheap.

use std::io::{self, ErrorKind};
use std::task::{Context, Poll, ready};

use rustls::CommonState;
use rustls::client::UnbufferedClientConnection;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, EncryptError, UnbufferedStatus};

use crate::runtime::env::Stream;

/// The limit on received bytes that rustls has not consumed. rustls leaves the records of a handshake message in
/// [`TlsSession::incoming`] until the message is complete, and accepts no message above 64 KiB.
const MAX_UNCONSUMED_BYTES: usize = 128 << 10;

/// The rustls connection for our end of the handshake.
pub enum Side {
    Client(Box<UnbufferedClientConnection>),
    Server(Box<UnbufferedServerConnection>),
}

/// Returns the TLS error inside `error` if a handshake failed or a record was bad, and `None` for a network error.
pub fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

pub struct TlsSession {
    side: Side,
    /// Received ciphertext that has not been consumed, which usually is an incomplete record.
    pub incoming: Vec<u8>,
    /// Plaintext that was decrypted while nobody was reading, such as a request right behind the handshake.
    pub unread_plaintext: Vec<u8>,
    /// Whether the peer has finished sending, or the session has failed.
    pub has_ended: bool,
    /// Ciphertext, of which the socket has taken the first `sent_bytes`.
    outgoing: Vec<u8>,
    sent_bytes: usize,
    /// The length of the plaintext that has been encrypted into `outgoing`, and that the channel has not yet reported
    /// as sent.
    pub sealed_bytes: usize,
}

/// The data to encrypt once rustls is ready to write.
#[derive(Clone, Copy)]
enum Output<'a> {
    Nothing,
    Bytes(&'a [u8]),
    CloseNotify,
}

enum Step {
    Again,
    Done,
    PeerEnded,
}

impl TlsSession {
    pub fn new(side: Side) -> Self {
        Self {
            side,
            incoming: Vec::new(),
            unread_plaintext: Vec::new(),
            has_ended: false,
            outgoing: Vec::new(),
            sent_bytes: 0,
            sealed_bytes: 0,
        }
    }

    fn state(&self) -> &CommonState {
        match &self.side {
            Side::Client(connection) => connection,
            Side::Server(connection) => connection,
        }
    }

    pub fn is_handshaking(&self) -> bool {
        self.state().is_handshaking()
    }

    /// Returns whether a read has something to report without any further bytes from the socket.
    pub fn is_readable(&self) -> bool {
        self.has_ended || !self.unread_plaintext.is_empty()
    }

    pub fn peer_certificate(&self) -> Option<Vec<u8>> {
        Some(self.state().peer_certificates()?.first()?.to_vec())
    }

    /// Decrypts every complete record into `plain`, or into `unread_plaintext` if `plain` is `None`. Also encrypts
    /// `bytes` for the next flush.
    pub fn advance(&mut self, plain: Option<&mut Vec<u8>>, bytes: Option<&[u8]>) -> io::Result<()> {
        let is_handshaking = self.is_handshaking();
        let result = self.run(plain, bytes.map_or(Output::Nothing, Output::Bytes));
        if result.is_err() {
            self.has_ended = true;
            self.incoming.clear();
            if is_handshaking && self.state().wants_write() {
                // This step only moves the alert that rustls has queued into `outgoing`.
                let _ = self.step(0, None, Output::Nothing);
            }
        }
        result
    }

    /// Queues the `close_notify` alert.
    pub fn close(&mut self) {
        let _ = self.run(None, Output::CloseNotify);
    }

    /// Takes steps until rustls needs more input, and then drops the input that it has consumed.
    fn run(&mut self, mut plain: Option<&mut Vec<u8>>, output: Output<'_>) -> io::Result<()> {
        let mut used_bytes = 0;
        loop {
            let (discarded, step) = self.step(used_bytes, plain.as_deref_mut(), output);
            used_bytes += discarded;
            match step? {
                Step::Again => {}
                Step::PeerEnded => self.has_ended = true,
                Step::Done => break,
            }
        }
        self.incoming.drain(..used_bytes);
        match self.incoming.len() {
            0 => self.incoming = Vec::new(),
            MAX_UNCONSUMED_BYTES.. => return Err(to_io_error(rustls::Error::PeerSentOversizedRecord)),
            _ => {}
        }
        Ok(())
    }

    fn step(
        &mut self,
        used_bytes: usize,
        plain: Option<&mut Vec<u8>>,
        output: Output<'_>,
    ) -> (usize, io::Result<Step>) {
        let unused = &mut self.incoming[used_bytes..];
        let plain = plain.unwrap_or(&mut self.unread_plaintext);
        match &mut self.side {
            Side::Client(connection) => handle_state(
                connection.process_tls_records(unused),
                plain,
                output,
                &mut self.outgoing,
            ),
            Side::Server(connection) => handle_state(
                connection.process_tls_records(unused),
                plain,
                output,
                &mut self.outgoing,
            ),
        }
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>, stream: &impl Stream) -> Poll<io::Result<()>> {
        while self.sent_bytes < self.outgoing.len() {
            self.sent_bytes += ready!(stream.poll_send(cx, &self.outgoing[self.sent_bytes..]))?;
        }
        self.outgoing = Vec::new();
        self.sent_bytes = 0;
        Poll::Ready(Ok(()))
    }
}

fn to_io_error(error: rustls::Error) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, error)
}

/// Does what rustls asks for next. Also returns the number of incoming bytes that rustls has consumed.
fn handle_state<Data>(
    UnbufferedStatus { mut discard, state }: UnbufferedStatus<'_, '_, Data>,
    plain: &mut Vec<u8>,
    output: Output<'_>,
    outgoing: &mut Vec<u8>,
) -> (usize, io::Result<Step>) {
    let step = state
        .map_err(to_io_error)
        .and_then(|state| match (state, output) {
            (ConnectionState::ReadTraffic(mut traffic), _) => {
                while let Some(record) = traffic.next_record().transpose().map_err(to_io_error)? {
                    plain.extend_from_slice(record.payload);
                    discard += record.discard;
                }
                Ok(Step::Again)
            }
            (ConnectionState::EncodeTlsData(mut data), _) => {
                let encode = |space: &mut [u8]| {
                    data.encode(space).map_err(|error| match error {
                        EncodeError::InsufficientSize(short) => Some(short.required_size),
                        EncodeError::AlreadyEncoded => None,
                    })
                };
                append(outgoing, 0, encode).map(|()| Step::Again)
            }
            (ConnectionState::TransmitTlsData(data), _) => {
                data.done();
                Ok(Step::Again)
            }
            (ConnectionState::PeerClosed, _) => Ok(Step::PeerEnded),
            (ConnectionState::WriteTraffic(mut traffic), Output::Bytes(bytes)) => {
                // A TLS record holds up to 16 KiB and adds under 32 bytes, which is one 512th. The 64 bytes allow for a
                // last, short record.
                let likely_bytes = bytes.len() + bytes.len() / 512 + 64;
                append(outgoing, likely_bytes, |space| {
                    traffic.encrypt(bytes, space).map_err(required_size)
                })
                .map(|()| Step::Done)
            }
            (ConnectionState::WriteTraffic(mut traffic), Output::CloseNotify) => {
                append(outgoing, 64, |space| {
                    traffic.queue_close_notify(space).map_err(required_size)
                })
                .map(|()| Step::Done)
            }
            (_, Output::Bytes(_)) => Err(ErrorKind::BrokenPipe.into()),
            _ => Ok(Step::Done),
        });
    (discard, step)
}

/// Returns the buffer size that rustls needs, if a small buffer is the reason for `error`.
fn required_size(error: EncryptError) -> Option<usize> {
    match error {
        EncryptError::InsufficientSize(short) => Some(short.required_size),
        EncryptError::EncryptExhausted => None,
    }
}

/// Lets `write` append to `out`, first with `space_bytes` of space. If `write` fails with the size that it needs, it is
/// called again with that much.
fn append(
    out: &mut Vec<u8>,
    mut space_bytes: usize,
    mut write: impl FnMut(&mut [u8]) -> Result<usize, Option<usize>>,
) -> io::Result<()> {
    let start = out.len();
    loop {
        out.resize(start + space_bytes, 0);
        let written = write(&mut out[start..]);
        out.truncate(start + written.unwrap_or(0));
        match written {
            Ok(_) => return Ok(()),
            Err(Some(needed_bytes)) if needed_bytes > space_bytes => space_bytes = needed_bytes,
            Err(_) => return Err(to_io_error(rustls::Error::EncryptError)),
        }
    }
}
