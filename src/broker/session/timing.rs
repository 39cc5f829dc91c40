//! Times a connection's requests, and logs the slow ones.
//!
//! A request's time begins with the turn in which it is read, which costs no reading of the clock. It
//! begins anew after a wait that the client asked for.

use std::cell::{Cell, OnceCell};
use std::time::{Duration, Instant};

use super::client_session::Peer;
use crate::broker::api::versions;
use crate::broker::state::Shard;
use crate::protocol::wire::RequestHeader;
use crate::runtime::env::Env;

const MAX_CLIENT_ID_BYTES: usize = 128;

pub struct Timing {
    /// Of the latest request.
    pub began: Cell<Instant>,
    unanswered: Cell<usize>,
    /// As the first request other than a produce gave it.
    client_id: OnceCell<Box<str>>,
}

impl Timing {
    pub fn new(now: Instant) -> Self {
        Self { began: now.into(), unanswered: Cell::new(0), client_id: OnceCell::new() }
    }
}

impl<E: Env> Peer<E> {
    /// Counts the connection and its unanswered requests among the shard's, until the result is dropped.
    pub fn count_in<'a>(&'a self, shard: &'a Shard<E>) -> impl Drop + 'a {
        struct Counted<'a, E: Env>(&'a Timing, &'a Shard<E>);

        impl<E: Env> Drop for Counted<'_, E> {
            fn drop(&mut self) {
                self.1.meters.connections.update(|count| count - 1);
                self.1.meters.unanswered.update(|count| count - self.0.unanswered.get());
            }
        }

        shard.meters.connections.update(|count| count + 1);
        Counted(&self.timing, shard)
    }

    #[inline]
    pub fn begin_request(&self, shard: &Shard<E>) {
        self.timing.began.set(E::iteration_start());
        self.timing.unanswered.update(|count| count + 1);
        shard.meters.unanswered.update(|count| count + 1);
    }

    #[inline]
    pub fn note_client_id(&self, frame: &[u8]) {
        self.timing.client_id.get_or_init(|| {
            let id = RequestHeader::client_id(frame).unwrap_or_default();
            id[..id.floor_char_boundary(MAX_CLIENT_ID_BYTES)].into()
        });
    }

    /// For the latest request, which no other overlaps.
    #[inline]
    pub fn finish_request(&self, shard: &Shard<E>, header: RequestHeader) {
        self.note_answer(shard, header.api_key, E::now() - self.timing.began.get());
    }

    #[inline]
    pub(in crate::broker) fn note_answer(&self, shard: &Shard<E>, api_key: i16, took: Duration) {
        self.timing.unanswered.update(|count| count - 1);
        shard.meters.unanswered.update(|count| count - 1);
        shard.meters.latencies.record(api_key, took);
        if took >= Duration::from_millis(shard.config.settings.slow_request_ms) {
            self.note_slow(shard, api_key, took);
        }
    }

    #[cold]
    fn note_slow(&self, shard: &Shard<E>, api_key: i16, took: Duration) {
        shard.meters.slow_requests.add(1);
        if shard.clients.warnings.may_warn(E::now()) {
            tracing::warn!(
                shard = shard.id.0,
                connection = self.id,
                address = %self.address,
                client_id = self.timing.client_id.get().map(|id| &**id),
                api = versions().into_iter().find(|(_, api)| api.api_key == api_key).map(|(name, _)| name),
                took_ms = took.as_millis() as u64,
                "slow request"
            );
        }
    }
}
