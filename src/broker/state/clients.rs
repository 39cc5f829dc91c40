//! The resources that a shard's client connections share: memory, TLS handshakes, quotas and log messages.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::config::Settings;
use crate::protocol::ids::ShardId;
use crate::runtime::env::{Budget, Lock, Share, Signal};
use crate::security::meters::ClientQuotaManager;

/// Clients can cause warnings at will, so each [`WarningLimiter`] lets at most this many be logged in a period.
const WARNINGS_PER_PERIOD: u32 = 10;
/// How long memory counts as short after a response has failed to reserve `backlog_memory`.
const SHORTAGE_DURATION: Duration = Duration::from_secs(3);

pub struct Clients {
    shard: ShardId,
    /// The memory for large requests that are still being received.
    request_memory: Budget,
    /// The memory for handling requests, from their decoding until their response (`raudal.handling.memory.bytes`).
    pub handling_memory: Budget,
    /// Lets one request at a time continue although `handling_memory` is used up. Requests that each hold some of that
    /// memory and wait for more would otherwise deadlock. A request that waits for `handling_memory` also queues for
    /// the overdraft, and takes whichever it gets first (see `session/memory_charge.rs`).
    pub overdraft: Budget,
    /// The memory for responses that wait for a slow client to read them (`raudal.reply.memory.bytes`).
    backlog_memory: Budget,
    backlog_short_until: Cell<Option<Instant>>,
    /// This signal is notified when a connection cannot get the memory that it asks for. It wakes the watchdogs of the
    /// connections that hold memory (`server/watchdog.rs`), and large fetches that are waiting for records.
    pub shortage: Signal,
    /// Lets one TLS handshake compute at a time.
    pub handshakes: Budget,
    /// The clients' usage of their quotas.
    pub quota_meters: ClientQuotaManager,
    /// The IP addresses' usage of their quotas. It is kept apart, so that many addresses cannot crowd the clients out.
    pub address_quota_meters: ClientQuotaManager,
    /// Lets one request at a time create or delete partitions under a mutation quota.
    pub mutation_turn: Lock,
    connection_count: Cell<u64>,
    pub warnings: WarningLimiter,
    /// Limits the warnings about denied operations and failed logins. They have a limiter of their own, so that a flood
    /// of other warnings cannot keep them out of the log.
    pub security_warnings: WarningLimiter,
    /// Limits the audit entries for commits that only look like resets (`session/offset_resets.rs`).
    pub suspected_resets: WarningLimiter,
    /// Limits the audit entries for the commits that are more likely a consumer's first.
    pub first_commits: WarningLimiter,
}

/// Limits how many lines are logged in a period, which is usually a second.
#[derive(Default)]
pub struct WarningLimiter {
    period_start: Cell<Option<Instant>>,
    count_in_period: Cell<u32>,
    left_out: Cell<u32>,
}

impl WarningLimiter {
    /// Counts a warning, and returns whether it may be logged.
    pub fn may_warn(&self, now: Instant) -> bool {
        self.allows(now, Duration::from_secs(1))
    }

    /// Like [`Self::may_warn`], with another period than a second.
    pub fn allows(&self, now: Instant, period: Duration) -> bool {
        if self.period_start.get().is_none_or(|start| now - start >= period) {
            self.period_start.set(Some(now));
            self.count_in_period.set(0);
        }
        let is_allowed = self.count_in_period.get() < WARNINGS_PER_PERIOD;
        let count = if is_allowed {
            &self.count_in_period
        } else {
            &self.left_out
        };
        count.update(|count| count.saturating_add(1));
        is_allowed
    }

    /// Returns how many lines were refused since the last call, if any.
    pub fn take_left_out(&self) -> Option<u32> {
        Some(self.left_out.take()).filter(|&count| count > 0)
    }
}

impl Clients {
    pub fn new(shard: ShardId, settings: &Settings) -> Self {
        Self {
            shard,
            request_memory: Budget::new(settings.request_memory_bytes),
            handling_memory: Budget::new(settings.handling_memory_bytes),
            overdraft: Budget::new(1),
            backlog_memory: Budget::new(settings.backlog_memory_bytes),
            backlog_short_until: Cell::new(None),
            shortage: Signal::default(),
            handshakes: Budget::new(1),
            quota_meters: ClientQuotaManager::default(),
            address_quota_meters: ClientQuotaManager::default(),
            mutation_turn: Lock::default(),
            connection_count: Cell::new(0),
            warnings: WarningLimiter::default(),
            security_warnings: WarningLimiter::default(),
            suspected_resets: WarningLimiter::default(),
            first_commits: WarningLimiter::default(),
        }
    }

    /// Returns an id that is unique within this run of the node. Its last four decimal digits are the shard.
    pub fn next_connection_id(&self) -> u64 {
        self.connection_count.update(|count| count + 1);
        self.connection_count.get() * 10_000 + u64::from(self.shard.0)
    }

    /// Returns the memory that connections have reserved.
    pub fn held_bytes(&self) -> usize {
        self.request_memory.used() + self.handling_memory.used() + self.backlog_memory.used()
    }

    /// Returns whether any connection is waiting for `request_memory`.
    #[inline]
    pub fn are_requests_waiting(&self) -> bool {
        self.request_memory.has_waiters()
    }

    /// Returns whether any request is waiting for `handling_memory`.
    pub fn are_handlers_waiting(&self) -> bool {
        self.overdraft.has_waiters()
    }

    pub fn is_short_of_memory(&self, now: Instant) -> bool {
        self.are_requests_waiting()
            || self.are_handlers_waiting()
            || self.backlog_short_until.get().is_some_and(|until| now < until)
    }

    /// Reserves memory for receiving a request, and waits if there is too little.
    pub async fn reserve_request_memory(&self, bytes: usize) -> Share<'_> {
        if let Some(share) = self.request_memory.try_take(bytes) {
            return share;
        }
        self.shortage.notify();
        self.request_memory.take(bytes).await
    }

    /// Reserves memory for a response that a slow client has yet to read, or returns `None` if there is too little. The
    /// response has already been built, so waiting for a reservation would save no memory.
    pub fn try_reserve_backlog_memory(&self, bytes: usize, now: Instant) -> Option<Share<'_>> {
        let share = self.backlog_memory.try_take(bytes);
        if share.is_none() {
            self.backlog_short_until.set(Some(now + SHORTAGE_DURATION));
            self.shortage.notify();
        }
        share
    }
}
