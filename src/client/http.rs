//! Reads a page from a node's HTTP port, with the TLS settings and the login of the Kafka client.

use std::io;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HOST};
use hyper::http::request::Builder;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::stream::server_name;
use super::{ClientError, Options, Result};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_PAGE_BYTES: usize = 64 << 20;

/// Where a node serves HTTP. Both fields are `HOST:PORT`.
pub struct HttpAddress {
    pub connect_to: String,
    /// The address whose host the node's certificate names.
    pub certified_as: String,
}

/// Returns the body of the page at `path`.
pub fn http_get(address: &HttpAddress, path: &str, options: &Options) -> Result<String> {
    let get = || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime
            .block_on(async { tokio::time::timeout(TIMEOUT, get_and_log_in(address, path, options)).await? })
    };
    get().map_err(|cause| ClientError::Io {
        address: address.connect_to.clone(),
        api: "an HTTP request",
        cause,
    })
}

/// Asks without a login first, so that a node which needs none never sees the password.
async fn get_and_log_in(address: &HttpAddress, path: &str, options: &Options) -> io::Result<String> {
    let request = || Request::get(path).header(HOST, &address.certified_as);
    let mut response = send(address, request(), options).await?;
    if response.status() == StatusCode::UNAUTHORIZED || response.status().is_redirection() {
        // Basic authentication shows the password itself, which SCRAM never does. So the server must have proved that
        // it is the broker's host.
        let is_server_verified = options.tls.is_some() && !options.ignores_host_name;
        let login = options
            .login
            .as_ref()
            .filter(|_| is_server_verified)
            .ok_or_else(|| {
                io::Error::other("it needs a login, which is sent only over TLS with a verified host name")
            })?;
        let credentials = STANDARD.encode(format!("{}:{}", login.user, login.password));
        response = send(
            address,
            request().header(AUTHORIZATION, format!("Basic {credentials}")),
            options,
        )
        .await?;
    }
    if response.status() != StatusCode::OK {
        return Err(io::Error::other(format!("the answer was {}", response.status())));
    }
    let body = Limited::new(response.into_body(), MAX_PAGE_BYTES).collect().await;
    String::from_utf8(body.map_err(io::Error::other)?.to_bytes().into()).map_err(io::Error::other)
}

/// Sends a request on a new connection.
async fn send(address: &HttpAddress, request: Builder, options: &Options) -> io::Result<Response<Incoming>> {
    let socket = TcpStream::connect(&address.connect_to).await?;
    let Some(tls) = &options.tls else {
        return exchange(socket, request).await;
    };
    let name = server_name(&address.certified_as)?;
    exchange(
        TlsConnector::from(tls.clone()).connect(name, socket).await?,
        request,
    )
    .await
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Builder,
) -> io::Result<Response<Incoming>> {
    let request = request.body(Empty::<Bytes>::new()).map_err(io::Error::other)?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream))
        .await
        .map_err(io::Error::other)?;
    tokio::spawn(connection);
    sender.send_request(request).await.map_err(io::Error::other)
}
