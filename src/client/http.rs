//! Sends HTTP requests, and reads a page from a node's HTTP port with the TLS settings and the login of the Kafka client.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HOST};
use hyper::http::request::Builder;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::stream::server_name;
use super::{ClientError, Login, Options, Result};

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
    let page = block_on(TIMEOUT, get_and_log_in(address, path, options)).flatten();
    page.map_err(|cause| ClientError::Io {
        address: address.connect_to.clone(),
        api: "an HTTP request",
        cause,
    })
}

/// Runs `work` on this thread, for at most `timeout`.
pub(super) fn block_on<T>(timeout: Duration, work: impl Future<Output = T>) -> io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    Ok(runtime.block_on(async { tokio::time::timeout(timeout, work).await })?)
}

/// Asks without a login first, so that a node which needs none never sees the password.
async fn get_and_log_in(address: &HttpAddress, path: &str, options: &Options) -> io::Result<String> {
    let request = || Request::get(path).header(HOST, &address.certified_as);
    let mut response = send(address, options.tls.as_ref(), request(), Bytes::new()).await?;
    if response.status() == StatusCode::UNAUTHORIZED || response.status().is_redirection() {
        // Basic authentication shows the password itself, which SCRAM never does. So the server must have proved that
        // it is the broker's host.
        let is_server_verified = options.tls.is_some() && !options.ignores_host_name;
        let login = options
            .login
            .as_ref()
            .and_then(Login::password)
            .filter(|_| is_server_verified)
            .ok_or_else(|| {
                io::Error::other(
                    "it needs a login with a password, which is sent only over TLS with a verified host name",
                )
            })?;
        let credentials = STANDARD.encode(format!("{}:{}", login.user, login.password));
        response = send(
            address,
            options.tls.as_ref(),
            request().header(AUTHORIZATION, format!("Basic {credentials}")),
            Bytes::new(),
        )
        .await?;
    }
    if response.status() != StatusCode::OK {
        return Err(io::Error::other(format!("the answer was {}", response.status())));
    }
    String::from_utf8(read_body(response, MAX_PAGE_BYTES).await?.into()).map_err(io::Error::other)
}

pub(super) async fn read_body(response: Response<Incoming>, max_bytes: usize) -> io::Result<Bytes> {
    let body = Limited::new(response.into_body(), max_bytes).collect().await;
    Ok(body.map_err(io::Error::other)?.to_bytes())
}

/// Sends a request on a new connection.
pub(super) async fn send(
    address: &HttpAddress,
    tls: Option<&Arc<ClientConfig>>,
    request: Builder,
    body: Bytes,
) -> io::Result<Response<Incoming>> {
    let request = request.body(Full::new(body)).map_err(io::Error::other)?;
    let socket = TcpStream::connect(&address.connect_to).await?;
    let Some(tls) = tls else {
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
    request: Request<Full<Bytes>>,
) -> io::Result<Response<Incoming>> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream))
        .await
        .map_err(io::Error::other)?;
    tokio::spawn(connection);
    sender.send_request(request).await.map_err(io::Error::other)
}
