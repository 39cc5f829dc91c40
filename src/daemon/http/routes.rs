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

use super::access::{Access, HttpError, Viewer};
use super::audit;
use super::browsing::Browsing;
use super::collector::MetricsCollector;
use super::doctor_runner::DoctorRunner;
use super::query::Query;
use super::rate_limited_cache::RateLimitedCache;
use super::tables::Tables;
use super::{HttpClient, HttpConfig, files, live, metrics};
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

type Reply = Response<Full<Bytes>>;

/// The state that all HTTP connections share.
pub struct Routes {
    pub access: Access,
    is_ready: Arc<AtomicBool>,
    lease: Arc<Lease>,
    collector: Rc<MetricsCollector>,
    tables: Rc<Tables>,
    doctor: Rc<DoctorRunner>,
    browsing: Browsing,
    metrics: RateLimitedCache<Bytes>,
    live: RateLimitedCache<Value>,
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
        let collector = Rc::new(MetricsCollector::new(config.clone(), shards));
        let tables = Tables::new(collector.clone(), lease.clone());
        Rc::new(Self {
            access: Access::new(config, names, is_loopback),
            is_ready,
            lease,
            doctor: DoctorRunner::new(collector.clone(), bootstraps, tables.clone()),
            collector,
            tables,
            browsing: Browsing::default(),
            metrics: RateLimitedCache::default(),
            live: RateLimitedCache::default(),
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
        let path = request.uri.path();
        let file = files::find(path);
        let table = path.strip_prefix("/dashboard/");
        if file.is_none() && table.is_none() && path != "/metrics" {
            return Err(not_found());
        }
        let viewer = self.access.authorize(request, client, &self.collector).await?;
        let (content_type, body) = if let Some((content_type, text)) = file {
            (content_type, text.into())
        } else if let Some(table) = table {
            let json = self
                .dashboard_json(table, viewer, &Query::of(&request.uri))
                .await?;
            (JSON, json.to_string().into())
        } else {
            let scrape = async || metrics::scrape(&self.collector).await.into();
            (METRICS, self.metrics.get(scrape).await)
        };
        Ok(reply(StatusCode::OK, content_type, body))
    }

    /// Answers a request for `/dashboard/NAME`.
    async fn dashboard_json(&self, name: &str, viewer: Viewer, query: &Query) -> Result<Value, HttpError> {
        let Self {
            browsing, collector, ..
        } = self;
        match name {
            "live" => Ok(self.live.get(async || live::gather(&self.collector).await).await),
            "cluster" => Ok(self.tables.survey().await.to_json()),
            "topics" => self.tables.topics().await.topics_page(query),
            "partitions" => self.tables.topics().await.partitions_page(query),
            "groups" => self.tables.groups().await.page(query),
            "queues" => self.tables.queues().await.page(query),
            "audit" => audit::page(&*self.collector.image().await, &viewer, query),
            "records" => browsing.records(collector, &viewer.rights, query).await,
            "settings" => browsing.settings(collector, &viewer.rights, query).await,
            "group-members" => browsing.group_members(collector, &viewer.rights, query).await,
            "group-offsets" => browsing.group_offsets(collector, &viewer.rights, query).await,
            "doctor" => Ok(self.doctor.report(viewer).await),
            _ => Err(not_found()),
        }
    }
}

fn not_found() -> HttpError {
    HttpError::new(StatusCode::NOT_FOUND, "try /, /metrics, /health or /ready")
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
