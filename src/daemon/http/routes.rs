//! What each path answers.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::*;
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};
use serde_json::Value;

use super::access::{Access, Refusal};
use super::doctor_runner::Examiner;
use super::observer::Observer;
use super::rate_limited_cache::Paced;
use super::{Site, Visitor, live, metrics, overview};
use crate::broker::replicas::Lease;
use crate::runtime::env::TaskLimit;
use crate::runtime::limits::MAX_HTTP_CONNECTIONS;

/// The other connections stay free for probes.
const MAX_WAITING: usize = MAX_HTTP_CONNECTIONS - 8;
/// The page runs its own scripts and nothing else, and they cannot turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const TEXT: &str = "text/plain";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
const JSON: &str = "application/json";
const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: [(&str, &str, &str); 7] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ("/live.js", SCRIPT, include_str!("page/live.js")),
    ("/cluster.js", SCRIPT, include_str!("page/cluster.js")),
    ("/chart.js", SCRIPT, include_str!("page/chart.js")),
    ("/shared.js", SCRIPT, include_str!("page/shared.js")),
];

type Reply = Response<Full<Bytes>>;

pub struct Routes {
    pub access: Access,
    is_ready: Arc<AtomicBool>,
    lease: Arc<Lease>,
    observer: Observer,
    examiner: Rc<Examiner>,
    metrics: Paced<Bytes>,
    live: Paced<Bytes>,
    overview: Paced<Bytes>,
    waiting: TaskLimit<MAX_WAITING>,
}

impl Routes {
    /// `is_local` says whether the port is on loopback.
    pub fn new(
        Site { config, is_ready, lease, shards, names, bootstraps }: Site,
        is_local: bool,
    ) -> Rc<Self> {
        let (metrics, live, overview, waiting) = Default::default();
        let access = Access::new(config.clone(), names, is_local);
        let examiner = Examiner::new(config.clone(), bootstraps);
        let observer = Observer::new(config, shards);
        Rc::new(Self { access, is_ready, lease, observer, examiner, metrics, live, overview, waiting })
    }

    pub(super) async fn respond(&self, request: &Parts, visitor: &Visitor) -> Reply {
        match request.uri.path() {
            _ if ![Method::GET, Method::HEAD].contains(&request.method) => {
                reply(StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n")
            }
            "/health" => reply(StatusCode::OK, TEXT, "ok\n"),
            "/ready" if !self.is_ready.load(Ordering::Relaxed) => {
                reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, "starting or stopping\n")
            }
            "/ready" if self.lease.is_held(Instant::now()) => reply(StatusCode::OK, TEXT, "ready\n"),
            "/ready" => reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, "cut off from the cluster\n"),
            _ if self.waiting.is_full() => {
                reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, "too many requests at once\n")
            }
            // Boxed, so that a probe takes no memory for it.
            _ => Box::pin(self.show(request, visitor)).await.unwrap_or_else(refuse),
        }
    }

    async fn show(&self, request: &Parts, visitor: &Visitor) -> Result<Reply, Refusal> {
        let _slot = self.waiting.take_slot();
        let observer = &self.observer;
        let admit = || self.access.admit(request, visitor, observer);
        let json = |value: Value| Bytes::from(value.to_string());
        let (kind, body) = match request.uri.path() {
            "/metrics" => {
                admit().await?;
                (METRICS, self.metrics.get(async || metrics::scrape(observer).await.into()).await)
            }
            "/dashboard/live" => {
                admit().await?;
                (JSON, self.live.get(async || json(live::gather(observer).await)).await)
            }
            "/dashboard/cluster" => {
                admit().await?;
                (JSON, self.overview.get(async || json(overview::gather(observer).await)).await)
            }
            "/dashboard/doctor" => {
                let viewer = admit().await?;
                (JSON, json(self.examiner.report(viewer, observer.image().await)))
            }
            path => {
                let missing = Refusal::new(StatusCode::NOT_FOUND, "try /, /metrics, /health or /ready");
                let (_, kind, text) = FILES.into_iter().find(|file| file.0 == path).ok_or(missing)?;
                admit().await?;
                (kind, text.into())
            }
        };
        Ok(reply(StatusCode::OK, kind, body))
    }
}

fn refuse(Refusal { status, reason, header }: Refusal) -> Reply {
    let mut reply = reply(status, TEXT, format!("{reason}\n"));
    reply.headers_mut().extend(header);
    reply
}

fn reply(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()));
    *reply.status_mut() = status;
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-store"),
        (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    ];
    reply.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    reply
}
