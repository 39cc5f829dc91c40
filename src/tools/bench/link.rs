//! A non-blocking connection: writes that may stop halfway, and whole frames out of what arrives.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::BorrowedFd;

use rustix::event::epoll::{self, EventData, EventFlags};

use super::tally::Tally;
use super::{BenchError, Result, cannot};
use crate::client::{ClientError, Connection, MAX_RESPONSE_BYTES, Stream};
use crate::protocol::wire::{Request, decode_response};

/// Holds a few acknowledgements. It is small because there may be thousands of connections.
const FIRST_BUFFER_BYTES: usize = 1024;

pub struct Link {
    stream: Stream,
    address: String,
    api: &'static str,
    pub version: i16,
    /// The broker reads nothing before this, so its silence is no fault.
    pub throttled_until_ns: u64,
    token: u64,
    /// How much of the current request is out, while the socket is too full for the rest.
    written_bytes: Option<usize>,
    inbox: Inbox,
}

impl Link {
    /// Takes over a connection that will carry only `R`.
    pub fn new<R: Request>(connection: Connection) -> Result<Self> {
        let address = connection.address().to_owned();
        let version = connection.version::<R>()?;
        let stream = connection.into_stream();
        stream.socket().set_nonblocking(true).map_err(cannot("set a socket up"))?;
        Ok(Self {
            stream,
            address,
            api: R::NAME,
            version,
            throttled_until_ns: 0,
            token: 0,
            written_bytes: None,
            inbox: Inbox::default(),
        })
    }

    pub fn register(&mut self, poller: BorrowedFd<'_>, token: u64) -> Result<()> {
        self.token = token;
        epoll::add(poller, self.stream.socket(), EventData::new_u64(token), EventFlags::IN)
            .map_err(cannot("poll a socket"))
    }

    pub fn is_blocked(&self) -> bool {
        self.written_bytes.is_some()
    }

    /// Writes one request with one system call. While the link [`Self::is_blocked`], the caller must
    /// offer the same frame again each time that the socket has room.
    pub fn write(&mut self, poller: BorrowedFd<'_>, frame: &[u8]) -> Result<()> {
        let was_blocked = self.is_blocked();
        let from = self.written_bytes.unwrap_or(0);
        let written = self.stream.write(&frame[from..]);
        let to = from + self.progress(written)?;
        let flushed = self.stream.flush().map(|()| 1);
        self.written_bytes = (self.progress(flushed)? == 0 || to < frame.len()).then_some(to);
        if was_blocked != self.is_blocked() {
            let interest = if was_blocked { EventFlags::IN } else { EventFlags::IN | EventFlags::OUT };
            epoll::modify(poller, self.stream.socket(), EventData::new_u64(self.token), interest)
                .map_err(cannot("poll a socket"))?;
        }
        Ok(())
    }

    /// Reads once, and all that TLS holds back. Polling is level-triggered, so what is left in the socket
    /// is reported again.
    pub fn read(&mut self) -> Result<()> {
        loop {
            let read = match self.stream.read(self.inbox.room()) {
                Ok(0) => Err(io::Error::other("the broker closed the connection")),
                read => read,
            };
            self.inbox.end += self.progress(read)?;
            if !self.stream.has_unread() {
                return Ok(());
            }
        }
    }

    /// Notes a response's `throttle_time_ms`.
    pub fn throttle(&mut self, time_ms: i32, now_ns: u64, tally: &mut Tally) {
        if time_ms > 0 {
            self.throttled_until_ns = now_ns + time_ms as u64 * 1_000_000;
            tally.traffic.throttled += 1;
        }
    }

    /// Decodes the next whole response over `response`, and returns its correlation id and its frame.
    pub fn response<R: Request>(&mut self, response: &mut R::Response) -> Result<Option<(i32, &[u8])>> {
        let address = || self.address.clone();
        let frame = self.inbox.frame().map_err(|size_bytes| ClientError::Protocol {
            address: address(),
            problem: format!("announced a response of {size_bytes} bytes"),
        })?;
        let Some(frame) = frame else { return Ok(None) };
        let correlation_id = decode_response::<R>(frame, self.version, response)
            .map_err(|cause| ClientError::Decode { address: address(), api: R::NAME, cause })?;
        Ok(Some((correlation_id, frame)))
    }

    pub fn fault(&self, problem: &str) -> BenchError {
        BenchError::Check(format!("{} {problem}", self.address))
    }

    fn progress(&self, outcome: io::Result<usize>) -> Result<usize> {
        match outcome {
            Ok(bytes) => Ok(bytes),
            Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
            Err(cause) => Err(ClientError::Io { address: self.address.clone(), api: self.api, cause }.into()),
        }
    }
}

/// Received bytes. The buffer doubles only when real bytes have filled it.
#[derive(Default)]
struct Inbox {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Inbox {
    fn room(&mut self) -> &mut [u8] {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end == self.buffer.len() {
            self.buffer.resize(FIRST_BUFFER_BYTES.max(2 * self.end), 0);
        }
        &mut self.buffer[self.end..]
    }

    /// Takes the next whole frame. The error is a size beyond the bound.
    fn frame(&mut self) -> std::result::Result<Option<&[u8]>, usize> {
        let Some((prefix, rest)) = self.buffer[self.start..self.end].split_first_chunk() else {
            return Ok(None);
        };
        let size_bytes = u32::from_be_bytes(*prefix) as usize;
        if size_bytes > MAX_RESPONSE_BYTES {
            return Err(size_bytes);
        }
        Ok(rest.get(..size_bytes).inspect(|_| self.start += prefix.len() + size_bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_any_split_into_reads() {
        let frames = [vec![1; 3], vec![], vec![2; 5000], vec![3; 10]];
        let stream: Vec<u8> = frames
            .iter()
            .flat_map(|frame| [&(frame.len() as u32).to_be_bytes()[..], frame].concat())
            .collect();
        for read_bytes in [1, 7, 1024, 9999] {
            let mut inbox = Inbox::default();
            let mut rest = &stream[..];
            let mut got = Vec::new();
            while !rest.is_empty() {
                inbox.end += (&mut rest).take(read_bytes).read(inbox.room()).unwrap();
                while let Some(frame) = inbox.frame().unwrap() {
                    got.push(frame.to_vec());
                }
            }
            assert_eq!(got, frames);
        }
    }

    #[test]
    fn a_huge_size_prefix_is_an_error() {
        assert_eq!(Inbox { buffer: vec![0xff; 4], start: 0, end: 4 }.frame(), Err(u32::MAX as usize));
    }
}
