//! Counts and times a connection's requests for the shard's metrics, and logs the slow ones.
//!
//! A request is timed from the start of the event loop's iteration in which its handling begins. The event loop has
//! already read the clock then, which saves another reading. The timing restarts after a deliberate wait, such as a
//! Fetch's wait for records.

use std::cell::{Cell, OnceCell};
use std::time::{Duration, Instant};

use super::client_session::ClientSession;
use crate::broker::api::versions;
use crate::broker::state::{Meters, Shard};
use crate::protocol::wire::RequestHeader;
use crate::runtime::env::Env;

pub(super) const MAX_CLIENT_ID_BYTES: usize = 128;

pub struct RequestTiming {
    /// The time from which the latest request's latency is measured.
    pub request_start: Cell<Instant>,
    unanswered_count: Cell<usize>,
    /// The client id for the log of slow requests. It comes from the connection's first request other than Produce.
    client_id: OnceCell<Box<str>>,
}

impl RequestTiming {
    pub fn new(now: Instant) -> Self {
        Self {
            request_start: Cell::new(now),
            unanswered_count: Cell::new(0),
            client_id: OnceCell::new(),
        }
    }
}

/// Removes a connection, and the requests that it leaves unanswered, from the shard's gauges when it is dropped.
struct GaugeGuard<'a> {
    timing: &'a RequestTiming,
    meters: &'a Meters,
}

impl Drop for GaugeGuard<'_> {
    fn drop(&mut self) {
        self.meters.connections.update(|count| count - 1);
        self.meters
            .unanswered
            .update(|count| count - self.timing.unanswered_count.get());
    }
}

impl<E: Env> ClientSession<E> {
    /// Counts the connection in the shard's gauges, until the returned guard is dropped.
    pub fn register_in_gauges<'a>(&'a self, shard: &'a Shard<E>) -> impl Drop + 'a {
        shard.meters.connections.update(|count| count + 1);
        GaugeGuard {
            timing: &self.timing,
            meters: &shard.meters,
        }
    }

    /// Starts to time a request, and counts it as unanswered.
    #[inline]
    pub fn begin_request(&self, shard: &Shard<E>) {
        self.timing.request_start.set(E::iteration_start());
        self.timing.unanswered_count.update(|count| count + 1);
        shard.meters.unanswered.update(|count| count + 1);
    }

    /// Keeps the client id in `frame` for the log of slow requests, unless one is already known.
    #[inline]
    pub fn remember_client_id(&self, frame: &[u8]) {
        self.timing.client_id.get_or_init(|| {
            let id = RequestHeader::client_id(frame).unwrap_or_default();
            id[..id.floor_char_boundary(MAX_CLIENT_ID_BYTES)].into()
        });
    }

    /// Counts the latest request as answered. This is not for Produce requests, which overlap. The response queue keeps
    /// their start times, and records each one when its appends have completed.
    #[inline]
    pub fn finish_request(&self, shard: &Shard<E>, header: RequestHeader) {
        self.record_response(shard, header.api_key, E::now() - self.timing.request_start.get());
    }

    /// Counts a request as answered, and records its latency.
    #[inline]
    pub(super) fn record_response(&self, shard: &Shard<E>, api_key: i16, latency: Duration) {
        self.timing.unanswered_count.update(|count| count - 1);
        shard.meters.unanswered.update(|count| count - 1);
        shard.meters.latencies.record(api_key, latency);
        if latency >= Duration::from_millis(shard.config.settings.slow_request_ms) {
            self.report_slow_request(shard, api_key, latency);
        }
    }

    #[cold]
    fn report_slow_request(&self, shard: &Shard<E>, api_key: i16, latency: Duration) {
        shard.meters.slow_requests.add(1);
        if shard.clients.warnings.may_warn(E::now()) {
            tracing::warn!(
                shard = shard.id.0,
                connection = self.id,
                address = %self.address,
                client_id = self.timing.client_id.get().map(|id| &**id),
                api = versions().into_iter().find(|(_, api)| api.api_key == api_key).map(|(name, _)| name),
                took_ms = latency.as_millis() as u64,
                "slow request"
            );
        }
    }
}
