//! What the kernels and the wires hold: connections, listeners, bytes in flight and broken links.
//!
//! As in TCP, a broken link loses nothing. What cannot pass waits, and is sent again once it can.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, ErrorKind};
use std::task::Waker;
use std::time::Duration;

use super::{Event, Host, World};

const MAX_RETRANSMIT_MS: u64 = 400;

/// The two ends of a connection differ only in the last bit.
pub type SocketId = usize;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Finished,
    Reset,
}

#[derive(Default)]
pub struct Socket {
    pub host: Host,
    /// Bounds `sent` and the peer's `received` together.
    capacity_bytes: usize,
    sent: Vec<u8>,
    /// What follows `sent`.
    sent_ending: Option<Ending>,
    is_arrival_due: bool,
    pub received: Vec<u8>,
    pub received_ending: Option<Ending>,
    has_finished: bool,
    is_closed: bool,
    pub waker: Option<Waker>,
}

impl Socket {
    fn wake(&mut self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

#[derive(Default)]
pub struct Backlog {
    pub sockets: VecDeque<SocketId>,
    pub waker: Option<Waker>,
}

#[derive(Default)]
pub struct Network {
    pub sockets: Vec<Socket>,
    pub listeners: BTreeMap<(Host, u16), Backlog>,
    /// From the first host to the second.
    pub broken_links: BTreeSet<(Host, Host)>,
    unpowered: BTreeSet<Host>,
}

impl Network {
    fn passes(&self, from: Host, to: Host) -> bool {
        !(self.broken_links.contains(&(from, to))
            || self.unpowered.contains(&from)
            || self.unpowered.contains(&to))
    }

    /// How much `id` may send now.
    pub fn room_bytes(&self, id: SocketId) -> usize {
        self.sockets[id].capacity_bytes - self.sockets[id].sent.len() - self.sockets[id ^ 1].received.len()
    }

    pub fn power_off(&mut self, host: Host) {
        self.unpowered.insert(host);
        for socket in self.sockets.iter_mut().filter(|socket| socket.host == host) {
            (socket.is_closed, socket.sent, socket.sent_ending) = (true, Vec::new(), None);
        }
    }

    pub fn power_on(&mut self, host: Host) {
        self.unpowered.remove(&host);
    }
}

impl World {
    /// Gives `None` if no answer comes.
    pub(super) fn handshake(&mut self, from: Host, to: Host, port: u16) -> Option<io::Result<SocketId>> {
        let network = &mut self.network;
        if !(network.passes(from, to) && network.passes(to, from)) {
            return None;
        }
        let Some(backlog) = network.listeners.get_mut(&(to, port)) else {
            return Some(Err(ErrorKind::ConnectionRefused.into()));
        };
        let id = network.sockets.len();
        let capacity_bytes = [1000, 8000, 64_000, 64_000][self.random.usize(..4)];
        network.sockets.extend([from, to].map(|host| Socket { host, capacity_bytes, ..Socket::default() }));
        backlog.sockets.push_back(id ^ 1);
        backlog.waker.take().into_iter().for_each(Waker::wake);
        Some(Ok(id))
    }

    pub(super) fn send(&mut self, id: SocketId, bytes: &[u8]) -> io::Result<usize> {
        let len = bytes.len().min(self.network.room_bytes(id));
        let socket = &mut self.network.sockets[id];
        if socket.has_finished || socket.received_ending == Some(Ending::Reset) {
            return Err(ErrorKind::BrokenPipe.into());
        }
        if len == 0 && !bytes.is_empty() {
            return Err(ErrorKind::WouldBlock.into());
        }
        socket.sent.extend_from_slice(&bytes[..len]);
        self.record(crc32c::crc32c(&bytes[..len]).into());
        self.transmit(id, Duration::ZERO);
        Ok(len)
    }

    /// Appends up to `len` of the bytes that have arrived to `out`.
    pub(super) fn receive(&mut self, id: SocketId, len: usize, out: &mut Vec<u8>) -> io::Result<usize> {
        let was_full = self.network.room_bytes(id ^ 1) == 0;
        let socket = &mut self.network.sockets[id];
        if socket.received_ending == Some(Ending::Reset) {
            return Err(ErrorKind::ConnectionReset.into());
        }
        let len = len.min(socket.received.len());
        out.extend_from_slice(&socket.received[..len]);
        socket.received.drain(..len);
        if was_full {
            self.network.sockets[id ^ 1].wake();
        }
        Ok(len)
    }

    pub(super) fn finish(&mut self, id: SocketId) {
        let socket = &mut self.network.sockets[id];
        if !std::mem::replace(&mut socket.has_finished, true) {
            socket.sent_ending = Some(Ending::Finished);
            self.transmit(id, Duration::ZERO);
        }
    }

    /// Closing on unread bytes resets the connection.
    pub(super) fn close(&mut self, id: SocketId) {
        let socket = &mut self.network.sockets[id];
        if !std::mem::replace(&mut socket.is_closed, true) {
            if socket.received.is_empty() { self.finish(id) } else { self.abort(id) }
        }
    }

    pub(super) fn abort(&mut self, id: SocketId) {
        let socket = &mut self.network.sockets[id];
        (socket.is_closed, socket.sent, socket.sent_ending) = (true, Vec::new(), Some(Ending::Reset));
        self.transmit(id, Duration::ZERO);
    }

    fn transmit(&mut self, id: SocketId, after: Duration) {
        if !std::mem::replace(&mut self.network.sockets[id].is_arrival_due, true) {
            let after = after + self.latency();
            self.clock.schedule(after, Event::Arrival(id));
        }
    }

    /// Sends again what a broken link or a host without power has held up.
    pub(super) fn retransmit(&mut self) {
        for id in 0..self.network.sockets.len() {
            let socket = &self.network.sockets[id];
            if !socket.sent.is_empty() || socket.sent_ending.is_some() {
                let after = Duration::from_millis(self.random.u64(..MAX_RETRANSMIT_MS));
                self.transmit(id, after);
            }
        }
    }

    pub(super) fn deliver(&mut self, id: SocketId) {
        let network = &mut self.network;
        network.sockets[id].is_arrival_due = false;
        if !network.passes(network.sockets[id].host, network.sockets[id ^ 1].host) {
            return;
        }
        let [sender, receiver] = network.sockets.get_disjoint_mut([id, id ^ 1]).unwrap();
        if receiver.is_closed {
            sender.sent_ending = None;
            if !std::mem::take(&mut sender.sent).is_empty() {
                self.abort(id ^ 1);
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
