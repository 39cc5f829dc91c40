//! Implements the `Env`, `Listener` and `Stream` traits on the simulated network.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::disk::SimFile;
use super::network::{Backlog, Ending, Endpoint, Socket, SocketId, other_end};
use super::{Sim, SimHost, delay, world};
use crate::runtime::env::{Env, Listener, Runtime, Stream};

/// How long a connection attempt that got no answer waits before it tries again.
const HANDSHAKE_RETRY: Duration = Duration::from_secs(1);

impl Env for Sim {
    type Stream = SimStream;
    type Listener = SimListener;
    type Detached = SimStream;

    async fn connect(host: &str, port: u16) -> io::Result<SimStream> {
        let host = SimHost::named(host).ok_or(ErrorKind::NotFound)?;
        loop {
            delay().await;
            if let Some(answer) = world(|world| world.handshake(SimHost::current(), host, port)) {
                let stream = answer.map(SimStream);
                delay().await;
                return stream;
            }
            Self::sleep(HANDSHAKE_RETRY).await;
        }
    }

    fn detach(stream: SimStream) -> io::Result<SimStream> {
        Ok(stream)
    }

    fn attach(stream: SimStream) -> io::Result<SimStream> {
        Ok(stream)
    }
}

pub struct SimListener(Endpoint);

impl SimHost {
    pub fn listen(self, port: u16) -> SimListener {
        let endpoint = Endpoint { host: self, port };
        let taken = world(|world| world.network.listeners.insert(endpoint, Backlog::default()));
        assert!(taken.is_none(), "port {port} of {self:?} is taken");
        SimListener(endpoint)
    }
}

impl Listener for SimListener {
    type Stream = SimStream;

    fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(SimStream, SocketAddr)>> {
        world(|world| {
            let backlog = world.network.listeners.get_mut(&self.0).expect("it is listening");
            let Some(id) = backlog.sockets.pop_front() else {
                backlog.waker = Some(cx.waker().clone());
                return Poll::Pending;
            };
            let peer = Ipv4Addr::new(127, 0, 1, world.network.sockets[other_end(id)].host.0 as u8);
            Poll::Ready(Ok((SimStream(id), (peer, id as u16).into())))
        })
    }
}

impl Drop for SimListener {
    fn drop(&mut self) {
        world(|world| {
            let backlog = world.network.listeners.remove(&self.0).unwrap_or_default();
            backlog.sockets.into_iter().for_each(|id| world.abort(id));
        });
    }
}

pub struct SimStream(SocketId);

impl Drop for SimStream {
    fn drop(&mut self) {
        world(|world| world.close(self.0));
    }
}

impl SimStream {
    /// Returns `Ready` if `is_ready` accepts the socket and the number of bytes that it may send. Otherwise stores the
    /// waker. Like a real stream, the socket remembers only one waker.
    fn poll(&self, cx: &mut Context<'_>, is_ready: impl FnOnce(&Socket, usize) -> bool) -> Poll<()> {
        world(|world| {
            let send_space_bytes = world.network.send_space_bytes(self.0);
            let socket = &mut world.network.sockets[self.0];
            if is_ready(socket, send_space_bytes) {
                return Poll::Ready(());
            }
            socket.waker = Some(cx.waker().clone());
            Poll::Pending
        })
    }
}

impl Stream for SimStream {
    type File = SimFile;

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll(cx, |socket, _| {
            !socket.received.is_empty() || socket.received_ending.is_some()
        })
    }

    fn poll_recv(&self, cx: &mut Context<'_>, len: usize, out: &mut Vec<u8>) -> Poll<io::Result<usize>> {
        ready!(self.poll_readable(cx));
        Poll::Ready(world(|world| world.receive(self.0, len, out)))
    }

    fn poll_send(&self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_writable(cx));
        Poll::Ready(world(|world| world.send(self.0, bytes)))
    }

    fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll(cx, |socket, send_space_bytes| {
            send_space_bytes > 0 || socket.received_ending == Some(Ending::Reset)
        })
    }

    fn send_file(&self, file: &SimFile, position: u64, len: usize) -> io::Result<usize> {
        let mut bytes = Vec::new();
        file.copy(position, len, &mut bytes);
        world(|world| world.send(self.0, &bytes))
    }

    fn poll_hangup(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll(cx, |socket, _| socket.received_ending.is_some())
    }

    fn finish_sending(&self) {
        world(|world| world.finish(self.0));
    }
}
