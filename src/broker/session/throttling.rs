//! Throttles clients that are over their quotas.
//!
//! A handler charges its request to the client's [`Quota`]. If the client is over the quota, the response says for how
//! long it is throttled, and the connection calls [`throttle`] to read nothing from it for that time (KIP-219).

use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::client_session::ClientSession;
use super::close::CloseReason;
use super::response_queue::ResponseQueue;
use crate::broker::state::{Phase, Shard};
use crate::protocol::wire::RequestHeader;
use crate::runtime::env::{Env, race};
use crate::security::meters::QuotaAccount;
use crate::security::principal::USER_PREFIX;
use crate::security::quotas::{QuotaKind, Quotas};

/// How often a throttled connection checks for changed quotas, a disconnected client and a shortage of memory.
const RECHECK_INTERVAL: Duration = Duration::from_millis(500);
/// If a throttled client disconnects, the requests that it has already sent are still processed, provided that the
/// throttle ends within this time. Otherwise the connection is dropped.
const MAX_THROTTLE_AFTER_HANGUP: Duration = Duration::from_secs(30);

/// The throttling state of one connection.
#[derive(Default)]
pub struct ThrottleState {
    /// The throttle time in the latest response, until the connection starts to wait for it.
    pending: Cell<Option<Duration>>,
    /// Whether an earlier Produce request on this connection has called [`Quota::wait_for_quota`].
    pub has_waited_for_produce_quota: Cell<bool>,
    /// Whether an earlier Fetch request on this connection has called [`Quota::wait_for_quota`].
    has_waited_for_fetch_quota: Cell<bool>,
}

impl ThrottleState {
    /// Returns whether the latest request has put the client over its quota.
    #[inline]
    pub fn is_pending(&self) -> bool {
        self.pending.get().is_some()
    }

    /// Returns the `throttle_time_ms` for the latest request's response, which is the longest that any quota demands.
    #[inline]
    pub fn time_ms(&self) -> i32 {
        self.pending.get().map_or(0, |time| time.as_millis() as i32)
    }

    /// Has the connection throttled for at least `time` after the latest request.
    pub(super) fn extend_to<E: Env>(&self, shard: &Shard<E>, time: Duration) {
        let added_ms = time.as_millis() as i32 - self.time_ms();
        if added_ms > 0 {
            self.pending.set(Some(time));
            shard.counters.throttled_ms.add(added_ms as usize);
        }
    }
}

/// The quota that applies to one request.
pub struct Quota {
    /// All the cluster's quotas, as they were when the request arrived.
    quotas: Arc<Quotas>,
    account: QuotaAccount,
}

impl Quota {
    /// Returns the quota for the client's user and for the client id in `frame`, or `None` if none applies.
    #[inline]
    pub fn find<E: Env>(
        shard: &Shard<E>,
        client: &ClientSession<E>,
        kind: QuotaKind,
        frame: &[u8],
    ) -> Result<Option<Box<Self>>, CloseReason> {
        if !shard.metadata.borrow_published_image().quotas.has(kind) {
            return Ok(None);
        }
        Ok(Self::of_client(shard, client, kind, &RequestHeader::client_id(frame)?).map(Box::new))
    }

    /// Returns the quota for the client's user and for `client_id`, or `None` if none applies.
    pub(super) fn of_client<E: Env>(
        shard: &Shard<E>,
        client: &ClientSession<E>,
        kind: QuotaKind,
        client_id: &str,
    ) -> Option<Self> {
        let quotas = &shard.metadata.borrow_published_image().quotas;
        let user = client
            .identity
            .get()
            .and_then(|identity| identity.principal.strip_prefix(USER_PREFIX));
        let account = QuotaAccount::of(quotas, kind, user.unwrap_or_default(), client_id)?;
        Some(Self {
            quotas: quotas.clone(),
            account,
        })
    }

    /// Returns the size of one *burst*, which is the most unused quota that a client may save up: one second's worth.
    pub fn burst_bytes(&self) -> usize {
        self.account.burst_bytes()
    }

    /// Sends the queued responses, and then waits until the clients that share this quota are no longer over it. A
    /// connection's first request under a quota calls this, because a client could otherwise escape its throttle by
    /// reconnecting. `held_bytes` is the size of the request's frame, or 0 if the caller has already freed the frame.
    pub async fn wait_for_quota<E: Env>(
        &self,
        shard: &Shard<E>,
        response_queue: &mut ResponseQueue<'_, E>,
        held_bytes: usize,
    ) -> Result<(), CloseReason> {
        response_queue.flush().await?;
        self.wait_until_within(shard, response_queue.client, held_bytes)
            .await
    }

    /// Limits a fetch's `sizes` to [`Self::burst_bytes`]. The first fetch under a quota also waits until the client is
    /// within the quota. Later ones need not, because the connection is throttled between them.
    pub async fn admit_fetch<E: Env>(
        &self,
        shard: &Shard<E>,
        response_queue: &mut ResponseQueue<'_, E>,
        sizes: [&mut i32; 2],
    ) -> Result<(), CloseReason> {
        let burst_bytes = i32::try_from(self.burst_bytes()).unwrap_or(i32::MAX);
        for size in sizes {
            *size = burst_bytes.min(*size);
        }
        let throttle = &response_queue.client.throttle;
        if !throttle.has_waited_for_fetch_quota.replace(true) {
            Box::pin(self.wait_for_quota(shard, response_queue, 0)).await?;
        }
        Ok(())
    }

    /// Does what [`Self::wait_for_quota`] does, for a connection that has no queued responses.
    pub(super) async fn wait_until_within<E: Env>(
        &self,
        shard: &Shard<E>,
        client: &ClientSession<E>,
        held_bytes: usize,
    ) -> Result<(), CloseReason> {
        pause(shard, client, self.record_usage(shard, 0), held_bytes).await?;
        client.timing.request_start.set(E::now());
        Ok(())
    }

    /// Counts `usage` against the quota. If that exceeds it, the connection will be throttled after this request.
    pub fn record<E: Env>(&self, shard: &Shard<E>, client: &ClientSession<E>, usage: usize) {
        client.throttle.extend_to(shard, self.record_usage(shard, usage));
    }

    /// Adds to the usage of all the clients that share the quota, and returns how long they must now wait.
    pub(super) fn record_usage<E: Env>(&self, shard: &Shard<E>, usage: usize) -> Duration {
        if self.is_current(shard) {
            shard
                .clients
                .quota_meters
                .record(&self.quotas, &self.account, usage, E::now())
        } else {
            Duration::ZERO
        }
    }

    /// Returns how much more the clients that share the quota may use. The result is negative if they are over it.
    pub(super) fn available<E: Env>(&self, shard: &Shard<E>) -> f64 {
        if self.is_current(shard) {
            shard
                .clients
                .quota_meters
                .available(&self.quotas, &self.account, E::now())
        } else {
            f64::INFINITY
        }
    }

    /// Returns `false` if the quotas have been replaced while the request waited. The old limit then no longer applies.
    fn is_current<E: Env>(&self, shard: &Shard<E>) -> bool {
        Arc::ptr_eq(&self.quotas, &shard.metadata.borrow_published_image().quotas)
    }
}

/// If the latest request has put the client over its quota, sends the queued responses and then waits for the rest of
/// the throttle time.
pub async fn throttle<E: Env>(
    shard: &Shard<E>,
    response_queue: &mut ResponseQueue<'_, E>,
) -> Result<(), CloseReason> {
    let client = response_queue.client;
    let Some(throttle_time) = client.throttle.pending.take() else {
        return Ok(());
    };
    let start = E::now();
    response_queue.flush().await?;
    response_queue.release_charge();
    pause(shard, client, throttle_time.saturating_sub(E::now() - start), 0).await
}

/// Waits for `duration`, or until the quotas change or the shard stops. Fails if other connections are waiting for
/// memory of a kind that this one holds: the `held_bytes` of a request's frame, or the request's memory charge. Also
/// fails if the client hangs up while more than `MAX_THROTTLE_AFTER_HANGUP` remains.
async fn pause<E: Env>(
    shard: &Shard<E>,
    client: &ClientSession<E>,
    duration: Duration,
    held_bytes: usize,
) -> Result<(), CloseReason> {
    let end = E::now() + duration;
    let quotas = shard.metadata.published_image().quotas.clone();
    client.active_until.set(end);
    let paused = async {
        while E::now() < end && Arc::ptr_eq(&quotas, &shard.metadata.published_image().quotas) {
            if client.has_hung_up().await && E::now() + MAX_THROTTLE_AFTER_HANGUP < end {
                return Err(io::Error::from(io::ErrorKind::ConnectionAborted).into());
            } else if held_bytes > 0 && shard.clients.are_requests_waiting() {
                return Err(CloseReason::Stalled(held_bytes));
            } else if client.charge.bytes() > 0 && shard.clients.are_handlers_waiting() {
                return Err(CloseReason::Stalled(client.charge.bytes()));
            }
            E::sleep_until(end.min(E::now() + RECHECK_INTERVAL)).await;
        }
        Ok(())
    };
    let result = race(paused, shard.lifecycle.reached(Phase::Stopping)).await;
    client.mark_active();
    result.unwrap_or(Ok(()))
}
