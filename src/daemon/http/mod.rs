//! The probes, the metrics and the dashboard, on a thread of their own so that none of them waits for a
//! shard or holds one up. This file accepts connections, and `routes.rs` answers their requests.

mod access;
mod doctor_runner;
mod lag;
mod live;
mod logins;
mod metric_set;
mod metrics;
mod observer;
mod overview;
mod rate_limited_cache;
mod routes;

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, TcpListener};
use std::rc::{Rc, Weak};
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

/// For each of a connection's first byte, its handshake and its request.
const PATIENCE: Duration = Duration::from_secs(5);
/// Outlasts a scrape that meets a stuck shard and a silent node.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(20);
const MAX_HEAD_BYTES: usize = 16 << 10;
/// No HTTP request starts with this byte.
const TLS_HANDSHAKE: u8 = 22;

/// What the HTTP thread knows of its node.
pub struct Site {
    pub config: Arc<NodeConfig>,
    /// Whether every shard is serving.
    pub is_ready: Arc<AtomicBool>,
    pub lease: Arc<Lease>,
    /// Each shard's core, and where it takes questions.
    pub shards: Vec<(usize, flume::Sender<MetricsRequest>)>,
    /// What a browser may call the node, besides `localhost` and any IP address.
    pub names: Vec<String>,
    /// For each listener, where a client on this host may start.
    pub bootstraps: Vec<String>,
}

/// Who is at the other end of a connection.
struct Visitor {
    address: IpAddr,
    has_tls: bool,
    /// One that the node's authorities have signed.
    certificate: Option<Vec<u8>>,
}

/// Serves until the process ends.
pub fn spawn(listener: TcpListener, site: Site) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let is_local = listener.local_addr()?.ip().is_loopback();
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    let serve = move || LocalSet::new().block_on(&runtime, accept(listener, Routes::new(site, is_local)));
    std::thread::Builder::new().name("http".to_owned()).spawn(serve).map(drop)
}

async fn accept(listener: tokio::net::TcpListener, routes: Rc<Routes>) {
    // Oldest first, each with a token that is shared while it waits for its answer.
    let mut open = Vec::<(JoinHandle<_>, Rc<()>)>::new();
    loop {
        let Ok((stream, from)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        open.retain(|(task, _)| !task.is_finished());
        if open.len() >= MAX_HTTP_CONNECTIONS {
            let Some(place) = open.iter().position(|(_, busy)| Rc::strong_count(busy) == 1) else { continue };
            let (task, _) = open.remove(place);
            task.abort();
            let _ = task.await;
        }
        let routes = routes.clone();
        let busy = Rc::new(());
        let address = from.ip().to_canonical();
        let token = Rc::downgrade(&busy);
        let task = async move { timeout(CONNECTION_LIFETIME, greet(&routes, stream, address, &token)).await };
        open.push((spawn_local(task), busy));
    }
}

/// One port speaks both TLS and plain HTTP, so that probes need no certificate.
async fn greet(routes: &Routes, stream: TcpStream, address: IpAddr, busy: &Weak<()>) -> Option<()> {
    let mut first = [0];
    timeout(PATIENCE, stream.peek(&mut first)).await.ok()?.ok()?;
    stream.set_nodelay(true).ok()?;
    let Some(tls) = routes.access.tls().filter(|_| first == [TLS_HANDSHAKE]) else {
        return serve(routes, stream, &Visitor { address, has_tls: false, certificate: None }, busy).await;
    };
    let stream = timeout(PATIENCE, TlsAcceptor::from(tls).accept(stream)).await.ok()?.ok()?;
    let certificate = stream.get_ref().1.peer_certificates().and_then(|chain| Some(chain.first()?.to_vec()));
    serve(routes, stream, &Visitor { address, has_tls: true, certificate }, busy).await
}

async fn serve(
    routes: &Routes,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    visitor: &Visitor,
    busy: &Weak<()>,
) -> Option<()> {
    let service = service_fn(|request| async move {
        let _busy = busy.upgrade();
        Ok::<_, Infallible>(routes.respond(&request.into_parts().0, visitor).await)
    });
    let mut http = http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(MAX_HEAD_BYTES);
    http.timer(TokioTimer::new()).header_read_timeout(PATIENCE);
    http.serve_connection(TokioIo::new(stream), service).await.ok()
}
