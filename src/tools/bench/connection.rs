//! A non-blocking connection to a broker. It resumes partial writes, and splits the bytes that arrive into frames.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::BorrowedFd;

use rustix::event::epoll::{self, EventData, EventFlags};

use super::stats::ThreadStats;
use super::{BenchError, Result, cannot};
use crate::client::{ClientError, Connection, MAX_RESPONSE_BYTES, Stream};
use crate::protocol::wire::{Request, decode_response};

/// The first size of the receive buffer, which holds a few acknowledgements. It is small because there may be thousands
/// of connections.
const FIRST_BUFFER_BYTES: usize = 1024;

pub struct NonblockingConnection {
    stream: Stream,
    address: String,
    /// The name of the one API that the connection carries, for error messages.
    api: &'static str,
    pub version: i16,
    /// The broker throttles the connection until this time, so the wait does not count towards the timeout.
    pub throttled_until_ns: u64,
    /// The value that identifies this connection in epoll events.
    token: u64,
    /// How much of the current request has been written, while the socket is too full for the rest. `None` if no write
    /// is pending.
    written_bytes: Option<usize>,
    responses: ResponseBuffer,
    /// The size of the latest response.
    frame_bytes: usize,
}

impl NonblockingConnection {
    /// Takes over a blocking connection, which from now on carries only requests of type `R`.
    pub fn new<R: Request>(connection: Connection) -> Result<Self> {
        let address = connection.address().to_owned();
        let version = connection.version::<R>()?;
        let stream = connection.into_stream();
        stream
            .socket()
            .set_nonblocking(true)
            .map_err(cannot("set a socket up"))?;
        Ok(Self {
            stream,
            address,
            api: R::NAME,
            version,
            throttled_until_ns: 0,
            token: 0,
            written_bytes: None,
            responses: ResponseBuffer::default(),
            frame_bytes: 0,
        })
    }

    /// Adds the socket to the epoll set, whose events for it will carry `token`.
    pub fn register(&mut self, poller: BorrowedFd<'_>, token: u64) -> Result<()> {
        self.token = token;
        epoll::add(
            poller,
            self.stream.socket(),
            EventData::new_u64(token),
            EventFlags::IN,
        )
        .map_err(cannot("poll a socket"))
    }

    /// Returns whether part of a request is still waiting to be written.
    pub fn is_blocked(&self) -> bool {
        self.written_bytes.is_some()
    }

    /// Writes one request, normally with one system call. While the connection [`Self::is_blocked`], the caller must
    /// pass the same frame again each time that the socket becomes writable.
    pub fn write(&mut self, poller: BorrowedFd<'_>, frame: &[u8]) -> Result<()> {
        let was_blocked = self.is_blocked();
        let from = self.written_bytes.unwrap_or(0);
        let written = self.stream.write(&frame[from..]);
        let to = from + self.transferred_bytes(written)?;
        // TLS may hold bytes back. A flush that would block counts as 0, and one that completes as 1.
        let flushed = self.stream.flush().map(|()| 1);
        let is_flushed = self.transferred_bytes(flushed)? == 1;
        let is_complete = is_flushed && to >= frame.len();
        self.written_bytes = if is_complete { None } else { Some(to) };
        if was_blocked != self.is_blocked() {
            let interest = if was_blocked {
                EventFlags::IN
            } else {
                EventFlags::IN | EventFlags::OUT
            };
            epoll::modify(
                poller,
                self.stream.socket(),
                EventData::new_u64(self.token),
                interest,
            )
            .map_err(cannot("poll a socket"))?;
        }
        Ok(())
    }

    /// Reads from the socket once, and then takes whatever TLS has buffered. Polling is level-triggered, so bytes that
    /// are left in the socket are reported again.
    pub fn read(&mut self) -> Result<()> {
        loop {
            let read = match self.stream.read(self.responses.spare_space()) {
                Ok(0) => Err(io::Error::other("the broker closed the connection")),
                read => read,
            };
            self.responses.end += self.transferred_bytes(read)?;
            if !self.stream.has_unread() {
                return Ok(());
            }
        }
    }

    /// Records a response's `throttle_time_ms`.
    pub fn throttle(&mut self, time_ms: i32, now_ns: u64, stats: &mut ThreadStats) {
        if time_ms > 0 {
            self.throttled_until_ns = now_ns + time_ms as u64 * 1_000_000;
            stats.traffic.throttled += 1;
        }
    }

    /// Decodes the next response into `response`, and returns its correlation id. Returns `None` if no
    /// whole response has arrived.
    pub fn response<R: Request>(&mut self, response: &mut R::Response) -> Result<Option<i32>> {
        let address = || self.address.clone();
        let frame = self
            .responses
            .next_frame()
            .map_err(|size_bytes| ClientError::Protocol {
                address: address(),
                problem: format!("announced a response of {size_bytes} bytes"),
            })?;
        let Some(frame) = frame else { return Ok(None) };
        let correlation_id =
            decode_response::<R>(frame, self.version, response).map_err(|cause| ClientError::Decode {
                address: address(),
                api: R::NAME,
                cause,
            })?;
        self.frame_bytes = frame.len();
        Ok(Some(correlation_id))
    }

    /// Returns the frame that [`Self::response`] has just decoded.
    pub fn frame(&self) -> &[u8] {
        let end = self.responses.start;
        &self.responses.buffer[end - self.frame_bytes..end]
    }

    /// Returns the error for a response from this broker that breaks the protocol.
    pub fn check_failure(&self, problem: &str) -> BenchError {
        BenchError::Check(format!("{} {problem}", self.address))
    }

    /// Returns the number of bytes that a read or write moved, which is 0 if it would block or was interrupted.
    fn transferred_bytes(&self, result: io::Result<usize>) -> Result<usize> {
        match result {
            Ok(bytes) => Ok(bytes),
            Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
            Err(cause) => Err(ClientError::Io {
                address: self.address.clone(),
                api: self.api,
                cause,
            }
            .into()),
        }
    }
}

/// The bytes that have been received and not yet decoded, which are `buffer[start..end]`. The buffer doubles only when
/// received bytes have filled it, so a false size prefix cannot cause a large allocation.
#[derive(Default)]
struct ResponseBuffer {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl ResponseBuffer {
    /// Returns the space for the next read, which is never empty.
    fn spare_space(&mut self) -> &mut [u8] {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        if self.end == self.buffer.len() {
            self.buffer.resize(FIRST_BUFFER_BYTES.max(2 * self.end), 0);
        }
        &mut self.buffer[self.end..]
    }

    /// Removes and returns the next whole frame, without its size prefix. If the prefix exceeds [`MAX_RESPONSE_BYTES`],
    /// returns that size as the error.
    fn next_frame(&mut self) -> std::result::Result<Option<&[u8]>, usize> {
        let Some((prefix, rest)) = self.buffer[self.start..self.end].split_first_chunk() else {
            return Ok(None);
        };
        let size_bytes = u32::from_be_bytes(*prefix) as usize;
        if size_bytes > MAX_RESPONSE_BYTES {
            return Err(size_bytes);
        }
        let frame = rest.get(..size_bytes);
        if frame.is_some() {
            self.start += prefix.len() + size_bytes;
        }
        Ok(frame)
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
            let mut responses = ResponseBuffer::default();
            let mut rest = &stream[..];
            let mut got = Vec::new();
            while !rest.is_empty() {
                responses.end += (&mut rest)
                    .take(read_bytes)
                    .read(responses.spare_space())
                    .unwrap();
                while let Some(frame) = responses.next_frame().unwrap() {
                    got.push(frame.to_vec());
                }
            }
            assert_eq!(got, frames);
        }
    }

    #[test]
    fn a_huge_size_prefix_is_an_error() {
        assert_eq!(
            ResponseBuffer {
                buffer: vec![0xff; 4],
                start: 0,
                end: 4
            }
            .next_frame(),
            Err(u32::MAX as usize)
        );
    }
}
