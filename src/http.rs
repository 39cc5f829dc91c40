//! `/health` and `/ready`, on a thread of their own so that a probe never waits for a shard.

use std::convert::Infallible;
use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;

/// Further connections are closed at once.
pub const MAX_CONNECTIONS: usize = 32;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(5);
const MAX_HEAD_BYTES: usize = 16 << 10;

/// Serves until the process ends. `ready` says whether every shard is serving.
pub fn spawn(listener: TcpListener, ready: Arc<AtomicBool>) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    std::thread::Builder::new()
        .name("http".to_owned())
        .spawn(move || runtime.block_on(accept(listener, ready)))?;
    Ok(())
}

async fn accept(listener: tokio::net::TcpListener, ready: Arc<AtomicBool>) {
    let tickets = Arc::new(());
    loop {
        match listener.accept().await {
            Ok((stream, _)) if Arc::strong_count(&tickets) <= MAX_CONNECTIONS => {
                let (ticket, ready) = (tickets.clone(), ready.clone());
                let service = service_fn(move |request| {
                    std::future::ready(Ok::<_, Infallible>(respond(&request, ready.load(Ordering::Relaxed))))
                });
                let mut http = http1::Builder::new();
                let connection = http
                    .keep_alive(false)
                    .max_buf_size(MAX_HEAD_BYTES)
                    .serve_connection(TokioIo::new(stream), service);
                tokio::spawn(async move {
                    drop((tokio::time::timeout(CONNECTION_LIFETIME, connection).await, ticket))
                });
            }
            Ok(_) => {}
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

fn respond(request: &Request<Incoming>, is_ready: bool) -> Response<Full<Bytes>> {
    let (status, text) = match request.uri().path() {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, "use GET\n")
        }
        "/health" => (StatusCode::OK, "ok\n"),
        "/ready" if is_ready => (StatusCode::OK, "ready\n"),
        "/ready" => (StatusCode::SERVICE_UNAVAILABLE, "starting or stopping\n"),
        _ => (StatusCode::NOT_FOUND, "try /health or /ready\n"),
    };
    let mut response = Response::new(Full::from(text));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}
