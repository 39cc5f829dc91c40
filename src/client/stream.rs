//! The byte stream of a connection, in plaintext or over TLS. It works with blocking and with non-blocking
//! sockets.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection};

use super::Options;
use crate::security::validity::Validity;

/// The size of the read buffer under TLS. rustls reads 4 KiB at a time, so without a buffer a full TLS record of 16 KiB
/// would cost at least four system calls.
const TLS_READ_BYTES: usize = 64 << 10;

/// A TCP connection, with or without TLS.
pub struct Stream {
    /// The socket. Its buffer has a capacity of zero unless TLS is used.
    socket: BufReader<TcpStream>,
    tls: Option<Box<ClientConnection>>,
}

/// Returns the name that the certificate of the server at `HOST:PORT` must have.
pub(super) fn server_name(address: &str) -> io::Result<ServerName<'static>> {
    let host = address
        .rsplit_once(':')
        .map_or(address, |(host, _)| host)
        .trim_matches(['[', ']']);
    ServerName::try_from(host.to_owned()).map_err(io::Error::other)
}

impl Stream {
    /// Resolves `address`, and connects to the first of its IP addresses that accepts.
    pub(super) fn connect(address: &str, options: &Options) -> io::Result<Self> {
        let mut failure = io::Error::other("the name has no address");
        for candidate in address.to_socket_addrs()? {
            match TcpStream::connect_timeout(&candidate, options.connect_timeout) {
                Ok(socket) => {
                    socket.set_nodelay(true)?;
                    socket.set_read_timeout(Some(options.request_timeout))?;
                    socket.set_write_timeout(Some(options.request_timeout))?;
                    return Ok(Self {
                        socket: BufReader::with_capacity(0, socket),
                        tls: None,
                    });
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Runs the TLS handshake. The broker's certificate is checked against the host in `address`.
    pub(super) fn start_tls(self, address: &str, config: &Arc<ClientConfig>) -> io::Result<Self> {
        let mut tls =
            ClientConnection::new(config.clone(), server_name(address)?).map_err(io::Error::other)?;
        // The write buffer needs no limit, because callers flush each request before they write the next.
        tls.set_buffer_limit(None);
        let mut socket = self.socket.into_inner();
        while tls.is_handshaking() {
            tls.complete_io(&mut socket)?;
        }
        Ok(Self {
            socket: BufReader::with_capacity(TLS_READ_BYTES, socket),
            tls: Some(tls.into()),
        })
    }

    /// Returns the validity period of the broker's certificate chain, if the stream uses TLS.
    pub fn certificate_validity(&self) -> Option<Validity> {
        Validity::of_chain(self.tls.as_ref()?.peer_certificates()?)
    }

    pub fn socket(&self) -> &TcpStream {
        self.socket.get_ref()
    }

    /// Returns whether the other side has closed the connection. It does not wait.
    pub fn is_closed_by_peer(&self) -> bool {
        let mut socket = [PollFd::new(self.socket(), PollFlags::RDHUP)];
        poll(&mut socket, Some(&Timespec::default())) == Ok(1)
    }

    /// Returns whether received bytes are waiting in this stream's buffers, where polling the socket would
    /// not see them.
    pub fn has_unread(&mut self) -> bool {
        let is_decrypted =
            |tls: &mut Box<ClientConnection>| tls.reader().fill_buf().is_ok_and(|bytes| !bytes.is_empty());
        !self.socket.buffer().is_empty() || self.tls.as_mut().is_some_and(is_decrypted)
    }
}

impl Read for Stream {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else {
            return self.socket.get_mut().read(out);
        };
        loop {
            match tls.reader().read(out) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                // The broker closed without a TLS `close_notify`. That counts as a normal end, because Kafka
                // frames carry their length and so a truncated one is detected anyway.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(0),
                read => return read,
            }
            tls.read_tls(&mut self.socket)?;
            tls.process_new_packets()
                .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
        }
    }
}

/// Under TLS, written bytes are only buffered, and `flush` sends them.
impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => tls.writer().write(bytes),
            None => self.socket.get_mut().write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(self.socket.get_mut())?;
        }
        Ok(())
    }
}
