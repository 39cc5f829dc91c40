//! Non-blocking TCP sockets on the shard's epoll set.

use std::future::poll_fn;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::task::{Context, Poll, ready};

use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType};

use super::disk::{RingFile, fill_spare};
use super::reactor::Reactor;
use crate::env::{Listener, Stream};

struct Socket {
    fd: OwnedFd,
    key: usize,
    reactor: &'static Reactor,
}

impl Socket {
    fn new(fd: OwnedFd) -> io::Result<Self> {
        let reactor = Reactor::get();
        Ok(Self { key: reactor.watch(fd.as_fd())?, fd, reactor })
    }

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.reactor.poll_socket(self.key, cx, |socket| socket.readable)
    }

    /// A hangup brings no further event, so it leaves the socket readable for good.
    fn drained(&self) {
        self.reactor.socket(self.key, |socket| socket.readable = socket.hangup);
    }

    fn full(&self) {
        self.reactor.socket(self.key, |socket| socket.writable = false);
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.reactor.forget(self.key);
    }
}

pub struct TcpListener(Socket);

impl TcpListener {
    /// Takes over a listening socket. Its connections inherit its options.
    pub fn new(listener: std::net::TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        rustix::net::sockopt::set_tcp_nodelay(&listener, true)?;
        rustix::net::sockopt::set_socket_keepalive(&listener, true)?;
        Ok(Self(Socket::new(listener.into())?))
    }
}

impl Listener for TcpListener {
    type Stream = TcpStream;

    fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        loop {
            ready!(self.0.poll_readable(cx));
            match rustix::net::acceptfrom_with(&self.0.fd, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC) {
                Ok((fd, peer)) => {
                    let peer = peer.ok_or(Errno::NOTCONN)?.try_into()?;
                    return Poll::Ready(Ok((TcpStream(Socket::new(fd)?), peer)));
                }
                Err(Errno::AGAIN) => self.0.drained(),
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(error) => return Poll::Ready(Err(error.into())),
            }
        }
    }
}

pub struct TcpStream(Socket);

/// Blocks. For a name with both kinds of address, IPv4 is what more clients try first.
pub fn resolve(host: &str, port: u16) -> io::Result<SocketAddr> {
    (host, port).to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::NotFound.into())
}

impl TcpStream {
    pub(super) async fn connect(address: SocketAddr) -> io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let fd = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
        rustix::net::sockopt::set_tcp_nodelay(&fd, true)?;
        // A socket that takes a stopped node's port as its own must not keep that node from starting.
        rustix::net::sockopt::set_socket_reuseaddr(&fd, true)?;
        match rustix::net::connect(&fd, &address) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let stream = Self::attach(fd)?;
        poll_fn(|cx| stream.poll_writable(cx)).await;
        rustix::net::sockopt::socket_error(&stream.0.fd)??;
        Ok(stream)
    }

    pub(super) fn attach(fd: OwnedFd) -> io::Result<Self> {
        Socket::new(fd).map(Self)
    }

    pub(super) fn detach(self) -> io::Result<OwnedFd> {
        self.0.reactor.unwatch(self.0.fd.as_fd())?;
        self.0.fd.try_clone()
    }
}

impl Stream for TcpStream {
    type File = RingFile;

    #[inline]
    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.poll_readable(cx)
    }

    fn poll_recv(&self, cx: &mut Context<'_>, len: usize, out: &mut Vec<u8>) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.poll_readable(cx));
            let received = fill_spare(out, len, |spare| {
                rustix::net::recv(&self.0.fd, spare, RecvFlags::empty()).map(|((filled, _), _)| filled)
            });
            match received {
                Ok(received) => {
                    // A short read emptied the socket, which saves the call that would say so.
                    if received < len {
                        self.0.drained();
                    }
                    return Poll::Ready(Ok(received));
                }
                Err(Errno::AGAIN) => self.0.reactor.socket(self.0.key, |socket| socket.readable = false),
                Err(Errno::INTR) => {}
                Err(error) => return Poll::Ready(Err(error.into())),
            }
        }
    }

    #[inline]
    fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.reactor.poll_socket(self.0.key, cx, |socket| socket.writable)
    }

    fn cork(&self, on: bool) -> io::Result<()> {
        Ok(rustix::net::sockopt::set_tcp_cork(&self.0.fd, on)?)
    }

    fn poll_send(&self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.poll_writable(cx));
            match rustix::net::send(&self.0.fd, bytes, SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN) => self.0.full(),
                Err(Errno::INTR) => {}
                other => return Poll::Ready(Ok(other?)),
            }
        }
    }

    fn send_file(&self, file: &RingFile, position: u64, len: usize) -> io::Result<usize> {
        let send = || rustix::fs::sendfile(&self.0.fd, file.fd(), Some(&mut { position }), len);
        let sent = rustix::io::retry_on_intr(send);
        if sent == Err(Errno::AGAIN) {
            self.0.full();
        }
        Ok(sent?)
    }

    fn poll_hangup(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.reactor.poll_socket(self.0.key, cx, |socket| socket.hangup)
    }

    fn finish_sending(&self) {
        // This fails only if the peer is gone already.
        let _ = rustix::net::shutdown(&self.0.fd, Shutdown::Write);
    }
}
