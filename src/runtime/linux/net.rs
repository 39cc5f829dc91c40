//! Implements `Listener` and `Stream` with non-blocking TCP sockets in the shard's epoll set.

use std::cell::OnceCell;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType};

use super::Linux;
use super::disk::{LinuxFile, fill_spare};
use super::reactor::Reactor;
use crate::runtime::env::{Listener, Runtime, Stream, race};

/// The time within which a connection attempt is started to every address of a host name, even if the earlier addresses
/// do not answer.
const ALL_ATTEMPTS_STARTED_WITHIN: Duration = Duration::from_millis(300);

/// A socket that is registered with the shard's reactor.
struct Socket {
    fd: OwnedFd,
    key: usize,
    reactor: &'static Reactor,
    /// Whether the congestion control is BBR. It is looked up at the first `sendfile`, which most sockets never make.
    uses_bbr: OnceCell<bool>,
}

impl Socket {
    fn new(fd: OwnedFd) -> io::Result<Self> {
        let reactor = Reactor::get();
        Ok(Self {
            key: reactor.watch(fd.as_fd())?,
            fd,
            reactor,
            uses_bbr: OnceCell::new(),
        })
    }

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.reactor.poll_socket(self.key, cx, |socket| socket.readable)
    }

    /// Records that the socket has nothing more to read for now. After a hangup the socket stays readable, because no
    /// further event will come, and the reader must still see the end of the stream.
    fn set_drained(&self) {
        self.reactor
            .update_socket(self.key, |socket| socket.readable = socket.hangup);
    }

    /// Records that the socket's send buffer is full.
    fn set_full(&self) {
        self.reactor
            .update_socket(self.key, |socket| socket.writable = false);
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.reactor.free_socket_key(self.key);
    }
}

pub struct TcpListener(Socket);

impl TcpListener {
    /// Takes over a listening socket, and sets the options that its accepted connections inherit.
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
                Ok((fd, address)) => {
                    let address = address.ok_or(Errno::NOTCONN)?.try_into()?;
                    return Poll::Ready(Ok((TcpStream(Socket::new(fd)?), address)));
                }
                Err(Errno::AGAIN) => self.0.set_drained(),
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(error) => return Poll::Ready(Err(error.into())),
            }
        }
    }
}

pub struct TcpStream(Socket);

/// Ranks the failures of connecting to a host's addresses. The highest one is reported, because callers take
/// `ConnectionRefused` to mean that the peer listens on none of its addresses.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum FailureRank {
    /// This host cannot use IPv6, which says nothing about the peer.
    NoIpv6,
    Refused,
    Other,
}

impl FailureRank {
    fn of(address: SocketAddr, error: &io::Error) -> Self {
        match Errno::from_io_error(error) {
            Some(Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL | Errno::NETUNREACH) if address.is_ipv6() => {
                Self::NoIpv6
            }
            Some(Errno::CONNREFUSED) => Self::Refused,
            _ => Self::Other,
        }
    }
}

impl TcpStream {
    /// Tries the addresses in order, and returns the first connection that succeeds. If an address does not answer
    /// quickly, the next attempt starts while the earlier one goes on.
    pub(super) async fn connect_to_any(addresses: &[SocketAddr], port: u16) -> io::Result<Self> {
        let attempt = |mut address: SocketAddr| async move {
            address.set_port(port);
            (address, Self::connect(address).await)
        };
        let mut untried = addresses.iter();
        let mut attempts = FuturesUnordered::new();
        let mut failures = Vec::new();
        loop {
            attempts.extend(untried.next().copied().map(attempt));
            let ended = if untried.len() == 0 {
                attempts.next().await
            } else {
                let next_attempt_due = Linux::sleep(ALL_ATTEMPTS_STARTED_WITHIN / addresses.len() as u32);
                race(attempts.next(), next_attempt_due).await.flatten()
            };
            match ended {
                Some((_, Ok(stream))) => return Ok(stream),
                Some((address, Err(error))) => failures.push((address, error)),
                None if attempts.is_empty() => break,
                None => {}
            }
        }
        let highest = failures
            .into_iter()
            .max_by_key(|(address, error)| FailureRank::of(*address, error));
        Err(highest.map_or(io::ErrorKind::NotFound.into(), |(_, error)| error))
    }

    async fn connect(address: SocketAddr) -> io::Result<Self> {
        let family = if address.is_ipv4() {
            AddressFamily::INET
        } else {
            AddressFamily::INET6
        };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let fd = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
        rustix::net::sockopt::set_tcp_nodelay(&fd, true)?;
        // The kernel may pick a stopped node's port as this socket's local port. Without `SO_REUSEADDR`, that would
        // keep the node from starting again.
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
    type File = LinuxFile;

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
                    // A short read means that the socket is empty. Recording that saves a `recv` that would only fail
                    // with `EAGAIN`.
                    if received < len {
                        self.0.set_drained();
                    }
                    return Poll::Ready(Ok(received));
                }
                Err(Errno::AGAIN) => self
                    .0
                    .reactor
                    .update_socket(self.0.key, |socket| socket.readable = false),
                Err(Errno::INTR) => {}
                Err(error) => return Poll::Ready(Err(error.into())),
            }
        }
    }

    #[inline]
    fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.0
            .reactor
            .poll_socket(self.0.key, cx, |socket| socket.writable)
    }

    fn poll_send(&self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.poll_writable(cx));
            match rustix::net::send(&self.0.fd, bytes, SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN) => self.0.set_full(),
                Err(Errno::INTR) => {}
                other => return Poll::Ready(Ok(other?)),
            }
        }
    }

    fn send_file(&self, file: &LinuxFile, position: u64, len: usize) -> io::Result<usize> {
        let send = || rustix::fs::sendfile(&self.0.fd, file.fd(), Some(&mut { position }), len);
        let sent = rustix::io::retry_on_intr(send);
        if sent == Err(Errno::AGAIN) {
            self.0.set_full();
        }
        Ok(sent?)
    }

    fn is_paced(&self) -> bool {
        let uses_bbr =
            || rustix::net::sockopt::tcp_congestion(&self.0.fd).is_ok_and(|name| name.starts_with("bbr"));
        *self.0.uses_bbr.get_or_init(uses_bbr)
    }

    fn poll_hangup(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.reactor.poll_socket(self.0.key, cx, |socket| socket.hangup)
    }

    fn finish_sending(&self) {
        // The shutdown fails only if the other side has gone already.
        let _ = rustix::net::shutdown(&self.0.fd, Shutdown::Write);
    }
}
