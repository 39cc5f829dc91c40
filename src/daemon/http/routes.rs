//! Maps each HTTP path to its response.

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

use super::access::{Access, HttpError};
use super::collector::MetricsCollector;
use super::doctor_runner::DoctorRunner;
use super::rate_limited_cache::RateLimitedCache;
use super::{HttpClient, HttpConfig, live, metrics, overview};
use crate::broker::replicas::Lease;
use crate::runtime::env::TaskLimit;
use crate::runtime::limits::MAX_HTTP_CONNECTIONS;

/// The most requests for the metrics or the dashboard that may be in progress. This leaves 8 connections for the probes
/// `/health` and `/ready`.
const MAX_WAITING: usize = MAX_HTTP_CONNECTIONS - 8;
/// The content security policy. The page may run only its own scripts, and they cannot turn text, such as a group's
/// name, into markup.
const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const TEXT: &str = "text/plain";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
const JSON: &str = "application/json";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// A file of the dashboard, which is compiled into the binary.
struct StaticFile {
    path: &'static str,
    content_type: &'static str,
    text: &'static str,
}

const FILES: [StaticFile; 7] = [
    StaticFile {
        path: "/",
        content_type: "text/html; charset=utf-8",
        text: include_str!("page/index.html"),
    },
    StaticFile {
        path: "/style.css",
        content_type: "text/css; charset=utf-8",
        text: include_str!("page/style.css"),
    },
    StaticFile {
        path: "/icon.svg",
        content_type: "image/svg+xml",
        text: include_str!("page/icon.svg"),
    },
    StaticFile {
        path: "/live.js",
        content_type: SCRIPT,
        text: include_str!("page/live.js"),
    },
    StaticFile {
        path: "/cluster.js",
        content_type: SCRIPT,
        text: include_str!("page/cluster.js"),
    },
    StaticFile {
        path: "/chart.js",
        content_type: SCRIPT,
        text: include_str!("page/chart.js"),
    },
    StaticFile {
        path: "/shared.js",
        content_type: SCRIPT,
        text: include_str!("page/shared.js"),
    },
];

type Reply = Response<Full<Bytes>>;

/// The state that all HTTP connections share.
pub struct Routes {
    pub access: Access,
    is_ready: Arc<AtomicBool>,
    lease: Arc<Lease>,
    collector: MetricsCollector,
    doctor: Rc<DoctorRunner>,
    metrics: RateLimitedCache<Bytes>,
    live: RateLimitedCache<Bytes>,
    overview: RateLimitedCache<Bytes>,
    waiting: TaskLimit<MAX_WAITING>,
}

impl Routes {
    /// Creates the routes. `is_loopback` says whether the HTTP port is bound to a loopback address.
    pub fn new(http_config: HttpConfig, is_loopback: bool) -> Rc<Self> {
        let HttpConfig {
            config,
            is_ready,
            lease,
            shards,
            names,
            bootstraps,
        } = http_config;
        Rc::new(Self {
            access: Access::new(config.clone(), names, is_loopback),
            is_ready,
            lease,
            doctor: DoctorRunner::new(config.clone(), bootstraps),
            collector: MetricsCollector::new(config, shards),
            metrics: RateLimitedCache::default(),
            live: RateLimitedCache::default(),
            overview: RateLimitedCache::default(),
            waiting: TaskLimit::default(),
        })
    }

    /// Answers a request. The probes `/health` and `/ready` need no login, and never wait for a shard.
    pub(super) async fn respond(&self, request: &Parts, client: &HttpClient) -> Reply {
        match request.uri.path() {
            _ if ![Method::GET, Method::HEAD].contains(&request.method) => {
                reply(StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n")
            }
            "/health" => reply(StatusCode::OK, TEXT, "ok\n"),
            "/ready" if !self.is_ready.load(Ordering::Relaxed) => {
                reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, "starting or stopping\n")
            }
            "/ready" if self.lease.is_held(Instant::now()) => reply(StatusCode::OK, TEXT, "ready\n"),
            "/ready" => reply(
                StatusCode::SERVICE_UNAVAILABLE,
                TEXT,
                "cut off from the cluster\n",
            ),
            _ if self.waiting.is_full() => reply(
                StatusCode::SERVICE_UNAVAILABLE,
                TEXT,
                "too many requests at once\n",
            ),
            // This future is large. It is boxed so that a probe's connection does not need memory for it.
            _ => Box::pin(self.respond_if_authorized(request, client))
                .await
                .unwrap_or_else(error_reply),
        }
    }

    /// Answers a request for the metrics or the dashboard, if the client is authorized.
    async fn respond_if_authorized(&self, request: &Parts, client: &HttpClient) -> Result<Reply, HttpError> {
        let _slot = self.waiting.take_slot();
        let collector = &self.collector;
        let authorize = || self.access.authorize(request, client, collector);
        let json = |value: Value| Bytes::from(value.to_string());
        let (content_type, body) = match request.uri.path() {
            "/metrics" => {
                authorize().await?;
                (
                    METRICS,
                    self.metrics
                        .get(async || metrics::scrape(collector).await.into())
                        .await,
                )
            }
            "/dashboard/live" => {
                authorize().await?;
                (
                    JSON,
                    self.live.get(async || json(live::gather(collector).await)).await,
                )
            }
            "/dashboard/cluster" => {
                authorize().await?;
                (
                    JSON,
                    self.overview
                        .get(async || json(overview::gather(collector).await))
                        .await,
                )
            }
            "/dashboard/doctor" => {
                let viewer = authorize().await?;
                (JSON, json(self.doctor.report(viewer, collector.image().await)))
            }
            path => {
                let missing = HttpError::new(StatusCode::NOT_FOUND, "try /, /metrics, /health or /ready");
                let file = FILES.into_iter().find(|file| file.path == path).ok_or(missing)?;
                authorize().await?;
                (file.content_type, file.text.into())
            }
        };
        Ok(reply(StatusCode::OK, content_type, body))
    }
}

fn error_reply(
    HttpError {
        status,
        reason,
        header,
    }: HttpError,
) -> Reply {
    let mut reply = reply(status, TEXT, format!("{reason}\n"));
    reply.headers_mut().extend(header);
    reply
}

/// Builds a response, with the security headers that every response has.
fn reply(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()));
    *reply.status_mut() = status;
    let headers = [
        (CONTENT_TYPE, content_type),
        (CONTENT_SECURITY_POLICY, SECURITY_POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-store"),
        (
            HeaderName::from_static("cross-origin-resource-policy"),
            "same-origin",
        ),
    ];
    reply
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    reply
}
