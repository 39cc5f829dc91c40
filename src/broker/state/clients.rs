//! What a shard's client connections share: memory, turns for handshakes, quotas and room in the log.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::config::Settings;
use crate::protocol::ids::ShardId;
use crate::runtime::env::{Budget, Share, Signal};
use crate::security::meters::Meters;

/// Clients can cause warnings at will, so a shard logs at most this many each second.
const WARNINGS_PER_SECOND: u32 = 10;
/// How long memory counts as short after a reply has found no room.
const SHORT_FOR: Duration = Duration::from_secs(3);

pub struct Clients {
    shard: ShardId,
    /// For requests that have not arrived whole.
    requests: Budget,
    /// For requests from their decoding to their reply.
    pub answers: Budget,
    /// Lets one request go on that finds no room in `answers`. Every request that waits is in its line.
    pub overdraft: Budget,
    /// For replies that wait for their reader.
    replies: Budget,
    replies_short_until: Cell<Option<Instant>>,
    /// Notified when memory becomes short.
    pub shortage: Signal,
    pub handshakes: Budget,
    pub meters: Meters,
    connections_so_far: Cell<u64>,
    pub warnings: Allowance,
    /// For denials and failed logins, which other warnings must not crowd out of the log.
    pub refusals: Allowance,
}

/// When the current second began, and the warnings in it.
#[derive(Default)]
pub struct Allowance(Cell<Option<(Instant, u32)>>);

impl Allowance {
    pub fn may_warn(&self, now: Instant) -> bool {
        let current = self.0.get().filter(|(since, _)| now - *since < Duration::from_secs(1));
        let (since, count) = current.unwrap_or((now, 0));
        self.0.set(Some((since, count.saturating_add(1))));
        count < WARNINGS_PER_SECOND
    }
}

impl Clients {
    pub fn new(shard: ShardId, settings: &Settings) -> Self {
        Self {
            shard,
            requests: Budget::new(settings.request_memory_bytes),
            answers: Budget::new(settings.answer_memory_bytes),
            overdraft: Budget::new(1),
            replies: Budget::new(settings.reply_memory_bytes),
            replies_short_until: Cell::new(None),
            shortage: Signal::default(),
            handshakes: Budget::new(1),
            meters: Meters::default(),
            connections_so_far: Cell::new(0),
            warnings: Allowance::default(),
            refusals: Allowance::default(),
        }
    }

    /// Unique in a run of the node. Its last four digits are the shard.
    pub fn next_connection_id(&self) -> u64 {
        self.connections_so_far.update(|count| count + 1);
        self.connections_so_far.get() * 10_000 + u64::from(self.shard.0)
    }

    pub fn held_bytes(&self) -> usize {
        self.requests.used() + self.answers.used() + self.replies.used()
    }

    #[inline]
    pub fn are_requests_waiting(&self) -> bool {
        self.requests.has_waiters()
    }

    pub fn are_answers_waiting(&self) -> bool {
        self.overdraft.has_waiters()
    }

    pub fn is_short_of_memory(&self, now: Instant) -> bool {
        self.are_requests_waiting()
            || self.are_answers_waiting()
            || self.replies_short_until.get().is_some_and(|until| now < until)
    }

    pub async fn room_for_request(&self, bytes: usize) -> Share<'_> {
        if let Some(share) = self.requests.try_take(bytes) {
            return share;
        }
        self.shortage.notify();
        self.requests.take(bytes).await
    }

    /// A reply exists already, so it cannot wait for room.
    pub fn room_for_reply(&self, bytes: usize, now: Instant) -> Option<Share<'_>> {
        let share = self.replies.try_take(bytes);
        if share.is_none() {
            self.replies_short_until.set(Some(now + SHORT_FOR));
            self.shortage.notify();
        }
        share
    }
}
