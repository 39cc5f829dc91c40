//! A consumer's connection, which has at most one fetch in flight.

use std::os::fd::BorrowedFd;

use super::connection::NonblockingConnection;
use super::{Result, system};
use crate::protocol::wire::{Request, encode_request};

pub struct FetchConnection {
    pub socket: NonblockingConnection,
    client_id: String,
    /// The encoded request, which is kept in case its write has to be resumed.
    frame: Vec<u8>,
    /// The correlation id of the latest fetch.
    pub correlation_id: i32,
    /// When the fetch that is in flight was sent, if there is one.
    sent_ns: Option<u64>,
}

/// A fetch that has been answered.
pub struct Answered<'a> {
    /// The response's frame, in which its batches lie.
    pub frame: &'a [u8],
    pub sent_ns: u64,
    pub received_ns: u64,
}

impl FetchConnection {
    pub fn new(socket: NonblockingConnection, client_id: String) -> Self {
        Self {
            socket,
            client_id,
            frame: Vec::new(),
            correlation_id: 0,
            sent_ns: None,
        }
    }

    /// Returns the time from which the timeout of the fetch in flight counts: when it was sent, or when a throttle
    /// ended. Returns `None` if no fetch is in flight.
    pub fn waiting_since_ns(&self) -> Option<u64> {
        self.sent_ns
            .map(|sent_ns| sent_ns.max(self.socket.throttled_until_ns))
    }

    pub fn send(&mut self, poller: BorrowedFd<'_>, request: &impl Request) -> Result<()> {
        self.correlation_id = self.correlation_id.wrapping_add(1);
        self.frame.clear();
        encode_request(
            request,
            self.socket.version,
            self.correlation_id,
            &self.client_id,
            &mut self.frame,
            &mut Vec::new(),
        );
        self.sent_ns = Some(system::now_ns());
        self.write(poller)
    }

    /// Writes as much of the current request as the socket takes.
    pub fn write(&mut self, poller: BorrowedFd<'_>) -> Result<()> {
        self.socket.write(poller, &self.frame)
    }

    /// Reads from the socket, and decodes the response into `response` if all of it has arrived.
    pub fn receive<R: Request>(&mut self, response: &mut R::Response) -> Result<Option<Answered<'_>>> {
        self.socket.read()?;
        let was_sent = !self.socket.is_blocked();
        let Some(correlation_id) = self.socket.response::<R>(response)? else {
            return Ok(None);
        };
        let is_in_turn = was_sent && correlation_id == self.correlation_id;
        let Some(sent_ns) = self.sent_ns.take().filter(|_| is_in_turn) else {
            return Err(self.socket.check_failure("answered out of turn"));
        };
        Ok(Some(Answered {
            frame: self.socket.frame(),
            sent_ns,
            received_ns: system::now_ns(),
        }))
    }
}
