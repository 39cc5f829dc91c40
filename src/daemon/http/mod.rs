//! The HTTP server for probes, metrics and the dashboard. It has a thread of its own, so that a busy shard cannot delay
//! a probe and a request cannot hold up a shard. This file accepts connections, and `routes.rs` answers their requests.

mod access;
mod audit;
mod browsing;
mod collector;
mod doctor_basis;
mod doctor_batches;
mod doctor_runner;
mod files;
mod group;
mod lag;
mod listing;
mod live;
mod logins;
mod metric_set;
mod metrics;
mod query;
mod queues;
mod rate_limited_cache;
mod records;
mod rights;
mod routes;
mod tables;

use std::cell::Cell;
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, TcpListener};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
pub use metrics::catalogue;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::{JoinHandle, LocalSet, spawn_local};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::broker::metrics::MetricsRequest;
use crate::broker::replicas::Lease;
use crate::config::NodeConfig;
use crate::runtime::limits::MAX_HTTP_CONNECTIONS;
use routes::Routes;

/// The time that a client has for each of three steps: its first byte, its TLS handshake, and its request's headers.
const STEP_TIMEOUT: Duration = Duration::from_secs(5);
/// The longest life of a connection. It leaves time for a scrape in which every round of requests to the shards waits
/// for its whole [`collector::REQUEST_TIMEOUT`], because a shard is stuck or another node does not answer.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(20);
/// The largest size of a request's line and headers.
const MAX_HEAD_BYTES: usize = 16 << 10;
/// The first byte of a TLS handshake. No HTTP request starts with this byte.
const TLS_HANDSHAKE: u8 = 22;

/// The HTTP thread's configuration, and its links to the rest of the node.
pub struct HttpConfig {
    pub config: Arc<NodeConfig>,
    /// Whether every shard has begun to serve, and the node has not begun to stop.
    pub is_ready: Arc<AtomicBool>,
    /// The node's lease. A node without it is cut off from the cluster, and so is not ready.
    pub lease: Arc<Lease>,
    /// The node's shards, indexed by shard id.
    pub shards: Vec<ShardHandle>,
    /// The host names by which a browser may address the node, besides `localhost` and any IP address.
    pub names: Vec<String>,
    /// For each listener, the bootstrap servers for a client on this host.
    pub bootstraps: Vec<String>,
}

/// The HTTP thread's link to one shard.
pub struct ShardHandle {
    /// The CPU that the shard is pinned to, or `None` if the kernel places the shard.
    pub core: Option<usize>,
    pub requests: flume::Sender<MetricsRequest>,
}

/// The client at the other end of a connection, before it is authenticated.
struct HttpClient {
    address: IpAddr,
    /// Whether both ends of the connection have a loopback address.
    is_on_loopback: bool,
    has_tls: bool,
    /// The client's certificate, if it sent one. The handshake has verified that a trusted authority signed it.
    certificate: Option<Vec<u8>>,
}

/// A connection that a task is serving.
struct OpenConnection {
    task: JoinHandle<()>,
    /// Whether the response to the connection's request is being computed. A busy connection is never closed to make
    /// room for a new one.
    is_busy: Rc<Cell<bool>>,
}

/// Starts the HTTP thread, which serves until the process ends.
pub fn spawn(listener: TcpListener, config: HttpConfig) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let is_loopback = listener.local_addr()?.ip().is_loopback();
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    let serve =
        move || LocalSet::new().block_on(&runtime, run_acceptor(listener, Routes::new(config, is_loopback)));
    std::thread::Builder::new()
        .name("http".to_owned())
        .spawn(serve)
        .map(drop)
}

/// Accepts connections, and spawns a task for each. At the limit it closes the oldest connection that is not busy, so
/// that idle clients cannot lock probes out. If all are busy, it closes the new one.
async fn run_acceptor(listener: tokio::net::TcpListener, routes: Rc<Routes>) {
    // The oldest connection comes first.
    let mut open = Vec::<OpenConnection>::new();
    loop {
        let Ok((stream, from)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        open.retain(|connection| !connection.task.is_finished());
        if open.len() >= MAX_HTTP_CONNECTIONS {
            let Some(index) = open.iter().position(|connection| !connection.is_busy.get()) else {
                continue;
            };
            let evicted = open.remove(index).task;
            evicted.abort();
            let _ = evicted.await;
        }
        let is_busy = Rc::new(Cell::new(false));
        let task = spawn_local({
            let routes = routes.clone();
            let is_busy = is_busy.clone();
            let address = from.ip().to_canonical();
            async move {
                let _ = timeout(
                    CONNECTION_LIFETIME,
                    serve_connection(&routes, stream, address, &is_busy),
                )
                .await;
            }
        });
        open.push(OpenConnection { task, is_busy });
    }
}

/// Serves a connection with or without TLS, as its first byte shows. One port speaks both, so that probes need no
/// certificate. Returns `None` if the connection failed.
async fn serve_connection(
    routes: &Routes,
    stream: TcpStream,
    address: IpAddr,
    is_busy: &Cell<bool>,
) -> Option<()> {
    let mut first = [0];
    timeout(STEP_TIMEOUT, stream.peek(&mut first)).await.ok()?.ok()?;
    stream.set_nodelay(true).ok()?;
    let is_on_loopback = address.is_loopback() && stream.local_addr().ok()?.ip().to_canonical().is_loopback();
    let Some(tls) = routes.access.tls().filter(|_| first == [TLS_HANDSHAKE]) else {
        let client = HttpClient {
            address,
            is_on_loopback,
            has_tls: false,
            certificate: None,
        };
        return serve_request(routes, stream, &client, is_busy).await;
    };
    let stream = timeout(STEP_TIMEOUT, TlsAcceptor::from(tls).accept(stream))
        .await
        .ok()?
        .ok()?;
    let (_, session) = stream.get_ref();
    let certificate = session
        .peer_certificates()
        .and_then(|chain| Some(chain.first()?.to_vec()));
    serve_request(
        routes,
        stream,
        &HttpClient {
            address,
            is_on_loopback,
            has_tls: true,
            certificate,
        },
        is_busy,
    )
    .await
}

/// Reads one request and answers it. Keep-alive is off, so the connection then ends.
async fn serve_request(
    routes: &Routes,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    client: &HttpClient,
    is_busy: &Cell<bool>,
) -> Option<()> {
    let service = service_fn(|request| async move {
        let (head, _) = request.into_parts();
        is_busy.set(true);
        let response = routes.respond(&head, client).await;
        is_busy.set(false);
        Ok::<_, Infallible>(response)
    });
    let mut http = http1::Builder::new();
    http.keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_HEAD_BYTES);
    http.timer(TokioTimer::new()).header_read_timeout(STEP_TIMEOUT);
    http.serve_connection(TokioIo::new(stream), service).await.ok()
}
