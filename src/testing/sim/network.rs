//! The state of the simulated network: connections, listeners, bytes in flight and broken links.
//!
//! As in TCP, a broken link loses no bytes. They wait at the sender, and are sent again once the link is restored.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, ErrorKind};
use std::task::Waker;
use std::time::Duration;

use super::{Event, SimHost, World};

const MAX_RETRANSMIT_MS: u64 = 400;

/// An index into [`Network::sockets`]. The ids of a connection's two ends differ only in the last bit.
pub type SocketId = usize;

/// Returns the socket at the other end of a connection.
pub fn other_end(id: SocketId) -> SocketId {
    id ^ 1
}

/// The address of a listener.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub host: SimHost,
    pub port: u16,
}

/// How one direction of a connection ended: with TCP's FIN or with its RST.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Finished,
    Reset,
}

/// One end of a connection.
#[derive(Default)]
pub struct Socket {
    pub host: SimHost,
    /// The limit on the bytes in `sent` and in the other end's `received` together, like a TCP window.
    capacity_bytes: usize,
    /// The bytes that were sent and have not yet arrived.
    sent: Vec<u8>,
    /// The FIN or RST that will arrive after the bytes in `sent`.
    sent_ending: Option<Ending>,
    /// Whether an [`Event::Arrival`] is already scheduled for this socket.
    is_arrival_due: bool,
    /// The bytes that have arrived and have not yet been read.
    pub received: Vec<u8>,
    pub received_ending: Option<Ending>,
    /// Whether this end has shut down its sending side.
    has_finished: bool,
    is_closed: bool,
    pub waker: Option<Waker>,
}

impl Socket {
    fn wake(&mut self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

/// The connections that a listener has not yet accepted.
#[derive(Default)]
pub struct Backlog {
    pub sockets: VecDeque<SocketId>,
    pub waker: Option<Waker>,
}

#[derive(Default)]
pub struct Network {
    pub sockets: Vec<Socket>,
    pub listeners: BTreeMap<Endpoint, Backlog>,
    /// The pairs of hosts for which nothing gets from the first to the second. The other direction may still work.
    pub broken_links: BTreeSet<(SimHost, SimHost)>,
    unpowered: BTreeSet<SimHost>,
}

impl Network {
    /// Returns whether a packet can get from one host to another.
    fn can_reach(&self, from: SimHost, to: SimHost) -> bool {
        !(self.broken_links.contains(&(from, to))
            || self.unpowered.contains(&from)
            || self.unpowered.contains(&to))
    }

    /// Returns how many bytes the socket may send before it must wait for the other end to read.
    pub fn send_space_bytes(&self, id: SocketId) -> usize {
        self.sockets[id].capacity_bytes
            - self.sockets[id].sent.len()
            - self.sockets[other_end(id)].received.len()
    }

    /// Disconnects a host. Its sockets close and lose their bytes in flight, and no FIN or RST is sent.
    pub fn power_off(&mut self, host: SimHost) {
        self.unpowered.insert(host);
        for socket in self.sockets.iter_mut().filter(|socket| socket.host == host) {
            socket.is_closed = true;
            socket.sent = Vec::new();
            socket.sent_ending = None;
        }
    }

    pub fn power_on(&mut self, host: SimHost) {
        self.unpowered.remove(&host);
    }
}

impl World {
    /// Tries once to open a connection, and returns the client's socket. Returns `None` if no answer comes, because a
    /// link is broken or a host has no power.
    pub(super) fn handshake(
        &mut self,
        from: SimHost,
        to: SimHost,
        port: u16,
    ) -> Option<io::Result<SocketId>> {
        let network = &mut self.network;
        if !(network.can_reach(from, to) && network.can_reach(to, from)) {
            return None;
        }
        let Some(backlog) = network.listeners.get_mut(&Endpoint { host: to, port }) else {
            return Some(Err(ErrorKind::ConnectionRefused.into()));
        };
        let id = network.sockets.len();
        let capacity_bytes = [1000, 8000, 64_000, 64_000][self.random.usize(..4)];
        network.sockets.extend([from, to].map(|host| Socket {
            host,
            capacity_bytes,
            ..Socket::default()
        }));
        backlog.sockets.push_back(other_end(id));
        backlog.waker.take().into_iter().for_each(Waker::wake);
        Some(Ok(id))
    }

    /// Sends as many of the bytes as fit in the connection's window, and returns how many that was.
    pub(super) fn send(&mut self, id: SocketId, bytes: &[u8]) -> io::Result<usize> {
        let len = bytes.len().min(self.network.send_space_bytes(id));
        let socket = &mut self.network.sockets[id];
        if socket.has_finished || socket.received_ending == Some(Ending::Reset) {
            return Err(ErrorKind::BrokenPipe.into());
        }
        if len == 0 && !bytes.is_empty() {
            return Err(ErrorKind::WouldBlock.into());
        }
        socket.sent.extend_from_slice(&bytes[..len]);
        self.add_to_trace(crc32fast::hash(&bytes[..len]).into());
        self.transmit(id, Duration::ZERO);
        Ok(len)
    }

    /// Appends up to `len` of the bytes that have arrived to `out`.
    pub(super) fn receive(&mut self, id: SocketId, len: usize, out: &mut Vec<u8>) -> io::Result<usize> {
        let was_full = self.network.send_space_bytes(other_end(id)) == 0;
        let socket = &mut self.network.sockets[id];
        if socket.received_ending == Some(Ending::Reset) {
            return Err(ErrorKind::ConnectionReset.into());
        }
        let len = len.min(socket.received.len());
        out.extend_from_slice(&socket.received[..len]);
        socket.received.drain(..len);
        if was_full {
            self.network.sockets[other_end(id)].wake();
        }
        Ok(len)
    }

    /// Shuts down the sending side of a socket. The other end gets the FIN after it has received the bytes in flight.
    pub(super) fn finish(&mut self, id: SocketId) {
        let socket = &mut self.network.sockets[id];
        if !std::mem::replace(&mut socket.has_finished, true) {
            socket.sent_ending = Some(Ending::Finished);
            self.transmit(id, Duration::ZERO);
        }
    }

    /// Closes a socket. As in TCP, closing it with unread bytes resets the connection.
    pub(super) fn close(&mut self, id: SocketId) {
        let socket = &mut self.network.sockets[id];
        if !std::mem::replace(&mut socket.is_closed, true) {
            if socket.received.is_empty() {
                self.finish(id)
            } else {
                self.abort(id)
            }
        }
    }

    /// Resets a connection, and discards the bytes that this end has in flight.
    pub(super) fn abort(&mut self, id: SocketId) {
        let socket = &mut self.network.sockets[id];
        socket.is_closed = true;
        socket.sent = Vec::new();
        socket.sent_ending = Some(Ending::Reset);
        self.transmit(id, Duration::ZERO);
    }

    /// Schedules the arrival of the socket's bytes in flight, unless an arrival is already scheduled.
    fn transmit(&mut self, id: SocketId, after: Duration) {
        if !std::mem::replace(&mut self.network.sockets[id].is_arrival_due, true) {
            let after = after + self.latency();
            self.clock.schedule(after, Event::Arrival(id));
        }
    }

    /// Sends again the bytes that a broken link or a host without power has held up.
    pub(super) fn retransmit(&mut self) {
        for id in 0..self.network.sockets.len() {
            let socket = &self.network.sockets[id];
            if !socket.sent.is_empty() || socket.sent_ending.is_some() {
                let after = Duration::from_millis(self.random.u64(..MAX_RETRANSMIT_MS));
                self.transmit(id, after);
            }
        }
    }

    /// Moves a socket's bytes in flight to the other end, if the link works. Sometimes only a part arrives, so that the
    /// reader sees short reads. Bytes that reach a closed socket make it reset the connection.
    pub(super) fn deliver(&mut self, id: SocketId) {
        let network = &mut self.network;
        network.sockets[id].is_arrival_due = false;
        if !network.can_reach(network.sockets[id].host, network.sockets[other_end(id)].host) {
            return;
        }
        let [sender, receiver] = network.sockets.get_disjoint_mut([id, other_end(id)]).unwrap();
        if receiver.is_closed {
            sender.sent_ending = None;
            if !std::mem::take(&mut sender.sent).is_empty() {
                self.abort(other_end(id));
            }
            return;
        }
        let len = if self.random.u8(..10) == 0 {
            self.random.usize(..=sender.sent.len())
        } else {
            sender.sent.len()
        };
        receiver.received.extend_from_slice(&sender.sent[..len]);
        sender.sent.drain(..len);
        receiver.wake();
        if sender.sent.is_empty() {
            receiver.received_ending = sender.sent_ending.take().or(receiver.received_ending);
        } else {
            self.transmit(id, Duration::ZERO);
        }
    }
}
