//! Reads the first message of a TLS client, to learn which host it wants before any handshake is computed.

use std::future::poll_fn;
use std::io::{self, ErrorKind};

use rustls::server::Acceptor;

use crate::runtime::env::Stream;

/// The most bytes that may arrive before the ClientHello is complete. Real ones have one or two kilobytes.
const MAX_HELLO_BYTES: usize = 64 << 10;
const READ_BYTES: usize = 4 << 10;

/// The start of a TLS connection.
pub struct ClientHello {
    /// The host that the client names (SNI). It is also `None` if the bytes are not a valid ClientHello. The handshake
    /// then fails on the same bytes, and sends the alert that tells the client why.
    pub server_name: Option<String>,
    /// Everything that has been read from the socket. The handshake must begin with it.
    pub bytes: Vec<u8>,
}

impl ClientHello {
    /// Reads until the ClientHello is complete or invalid, with no timeout.
    pub async fn read(stream: &impl Stream) -> io::Result<Self> {
        let too_large = || io::Error::new(ErrorKind::InvalidData, rustls::Error::PeerSentOversizedRecord);
        let mut acceptor = Acceptor::default();
        let mut bytes = Vec::new();
        let mut parsed_bytes = 0;
        let server_name = loop {
            if bytes.len() > MAX_HELLO_BYTES {
                return Err(too_large());
            }
            if parsed_bytes == bytes.len() {
                poll_fn(|cx| stream.poll_recv(cx, READ_BYTES, &mut bytes)).await?;
            }
            match acceptor.read_tls(&mut &bytes[parsed_bytes..]) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(taken_bytes) => parsed_bytes += taken_bytes,
                // Reading from memory fails only if the acceptor's own buffer is full.
                Err(_) => return Err(too_large()),
            }
            match acceptor.accept() {
                Ok(Some(accepted)) => break accepted.client_hello().server_name().map(str::to_owned),
                Ok(None) => {}
                Err(_) => break None,
            }
        };
        Ok(Self { server_name, bytes })
    }
}
