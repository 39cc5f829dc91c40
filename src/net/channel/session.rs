//! Drives rustls over buffers of our own, which exist only while they hold bytes.

use std::io::{self, ErrorKind};
use std::task::{Context, Poll, ready};

use rustls::CommonState;
use rustls::client::UnbufferedClientConnection;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, EncryptError, UnbufferedStatus};

use crate::runtime::env::Stream;

/// rustls joins the records of a handshake message in this buffer, and takes none above 64 KiB.
const MAX_UNUSED_BYTES: usize = 128 << 10;

pub enum Side {
    Client(Box<UnbufferedClientConnection>),
    Server(Box<UnbufferedServerConnection>),
}

/// What a failed handshake or a bad record comes as, in contrast to a failure of the network.
pub fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

pub struct Session {
    side: Side,
    /// As it came, up to the end of a record that is not whole yet.
    pub incoming: Vec<u8>,
    /// What came behind the handshake, before anyone was reading.
    pub early: Vec<u8>,
    pub has_ended: bool,
    outgoing: Vec<u8>,
    sent_bytes: usize,
    /// How many of the caller's bytes `outgoing` stands for.
    pub sealed_bytes: usize,
}

#[derive(Clone, Copy)]
enum Say<'a> {
    Nothing,
    Bytes(&'a [u8]),
    Goodbye,
}

enum Step {
    Again,
    Done,
    PeerEnded,
}

impl Session {
    pub fn new(side: Side) -> Self {
        let (incoming, early, has_ended, outgoing, sent_bytes, sealed_bytes) = Default::default();
        Self { side, incoming, early, has_ended, outgoing, sent_bytes, sealed_bytes }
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

    pub fn has_news(&self) -> bool {
        self.has_ended || !self.early.is_empty()
    }

    pub fn peer_certificate(&self) -> Option<Vec<u8>> {
        Some(self.state().peer_certificates()?.first()?.to_vec())
    }

    /// Opens every whole record into `plain`, and seals `bytes`.
    pub fn advance(&mut self, plain: Option<&mut Vec<u8>>, bytes: Option<&[u8]>) -> io::Result<()> {
        let is_handshaking = self.is_handshaking();
        let outcome = self.run(plain, bytes.map_or(Say::Nothing, Say::Bytes));
        if outcome.is_err() {
            self.has_ended = true;
            self.incoming.clear();
            if is_handshaking && self.state().wants_write() {
                // This only takes the alert that rustls has queued.
                let _ = self.step(0, None, Say::Nothing);
            }
        }
        outcome
    }

    pub fn close(&mut self) {
        let _ = self.run(None, Say::Goodbye);
    }

    fn run(&mut self, mut plain: Option<&mut Vec<u8>>, say: Say<'_>) -> io::Result<()> {
        let mut used_bytes = 0;
        loop {
            let (discarded, step) = self.step(used_bytes, plain.as_deref_mut(), say);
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
            MAX_UNUSED_BYTES.. => return Err(broken(rustls::Error::PeerSentOversizedRecord)),
            _ => {}
        }
        Ok(())
    }

    fn step(
        &mut self,
        used_bytes: usize,
        plain: Option<&mut Vec<u8>>,
        say: Say<'_>,
    ) -> (usize, io::Result<Step>) {
        let unused = &mut self.incoming[used_bytes..];
        let plain = plain.unwrap_or(&mut self.early);
        match &mut self.side {
            Side::Client(connection) => {
                follow(connection.process_tls_records(unused), plain, say, &mut self.outgoing)
            }
            Side::Server(connection) => {
                follow(connection.process_tls_records(unused), plain, say, &mut self.outgoing)
            }
        }
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>, stream: &impl Stream) -> Poll<io::Result<()>> {
        while self.sent_bytes < self.outgoing.len() {
            self.sent_bytes += ready!(stream.poll_send(cx, &self.outgoing[self.sent_bytes..]))?;
        }
        (self.outgoing, self.sent_bytes) = Default::default();
        Poll::Ready(Ok(()))
    }
}

fn broken(error: rustls::Error) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, error)
}

/// Does what rustls asks for next, and also gives how many incoming bytes it is done with.
fn follow<Data>(
    UnbufferedStatus { mut discard, state }: UnbufferedStatus<'_, '_, Data>,
    plain: &mut Vec<u8>,
    say: Say<'_>,
    outgoing: &mut Vec<u8>,
) -> (usize, io::Result<Step>) {
    let step = state.map_err(broken).and_then(|state| match (state, say) {
        (ConnectionState::ReadTraffic(mut traffic), _) => {
            while let Some(record) = traffic.next_record().transpose().map_err(broken)? {
                plain.extend_from_slice(record.payload);
                discard += record.discard;
            }
            Ok(Step::Again)
        }
        (ConnectionState::EncodeTlsData(mut data), _) => {
            let encode = |room: &mut [u8]| {
                data.encode(room).map_err(|error| match error {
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
        (ConnectionState::WriteTraffic(mut traffic), Say::Bytes(bytes)) => {
            let likely_bytes = bytes.len() + bytes.len() / 512 + 64;
            append(outgoing, likely_bytes, |room| traffic.encrypt(bytes, room).map_err(needed))
                .map(|()| Step::Done)
        }
        (ConnectionState::WriteTraffic(mut traffic), Say::Goodbye) => {
            append(outgoing, 64, |room| traffic.queue_close_notify(room).map_err(needed)).map(|()| Step::Done)
        }
        (_, Say::Bytes(_)) => Err(ErrorKind::BrokenPipe.into()),
        _ => Ok(Step::Done),
    });
    (discard, step)
}

fn needed(error: EncryptError) -> Option<usize> {
    match error {
        EncryptError::InsufficientSize(short) => Some(short.required_size),
        EncryptError::EncryptExhausted => None,
    }
}

/// Lets `write` fill the end of `out`. If there is too little room, it says how much it needs.
fn append(
    out: &mut Vec<u8>,
    mut room_bytes: usize,
    mut write: impl FnMut(&mut [u8]) -> Result<usize, Option<usize>>,
) -> io::Result<()> {
    let start = out.len();
    loop {
        out.resize(start + room_bytes, 0);
        let written = write(&mut out[start..]);
        out.truncate(start + written.unwrap_or(0));
        match written {
            Ok(_) => return Ok(()),
            Err(Some(needed_bytes)) if needed_bytes > room_bytes => room_bytes = needed_bytes,
            Err(_) => return Err(broken(rustls::Error::EncryptError)),
        }
    }
}
