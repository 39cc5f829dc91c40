//! Byte quotas. A client past its quota is told how long to pause, and is not read for that long.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::client_session::Peer;
use super::close::Close;
use crate::broker::state::{Phase, Shard};
use crate::protocol::wire::RequestHeader;
use crate::runtime::env::{Env, race};
use crate::security::meters::QuotaAccount;
use crate::security::principal::USER_PREFIX;
use crate::security::quotas::{QuotaKind, Quotas};

/// How often a paused connection looks whether the quotas have changed.
const RECHECK: Duration = Duration::from_millis(500);
/// What a client that has hung up had sent is still read, if its pause ends this soon.
const LINGER: Duration = Duration::from_secs(30);

pub struct Quota(Arc<Quotas>, QuotaAccount);

impl Quota {
    #[inline]
    pub fn of<E: Env>(
        shard: &Shard<E>,
        peer: &Peer<E>,
        kind: QuotaKind,
        frame: &[u8],
    ) -> Result<Option<Box<Self>>, Close> {
        let quotas = &shard.metadata.borrow_published_image().quotas;
        if quotas.is_empty() {
            return Ok(None);
        }
        let user =
            peer.identity.get().and_then(|it| it.principal.strip_prefix(USER_PREFIX)).unwrap_or_default();
        let account = QuotaAccount::of(quotas, kind, user, &RequestHeader::client_id(frame)?);
        Ok(account.map(|account| Box::new(Self(quotas.clone(), account))))
    }

    pub fn burst_bytes(&self) -> usize {
        self.1.burst_bytes()
    }

    /// What all who share the quota owe together.
    fn debt<E: Env>(&self, shard: &Shard<E>, more_bytes: usize) -> Duration {
        // A request that has waited may hold quotas that have since been replaced.
        let is_current = Arc::ptr_eq(&self.0, &shard.metadata.borrow_published_image().quotas);
        if is_current {
            shard.clients.quota_meters.charge(&self.0, &self.1, more_bytes, E::now())
        } else {
            Duration::ZERO
        }
    }

    /// For a connection's first request under a quota, since a new connection must be no way round a pause.
    pub async fn wait_out_debt<E: Env>(
        &self,
        shard: &Shard<E>,
        peer: &Peer<E>,
        held_bytes: usize,
    ) -> Result<(), Close> {
        pause_holding(shard, peer, self.debt(shard, 0), held_bytes).await?;
        peer.timing.began.set(E::now());
        Ok(())
    }

    /// Gives the reply's `throttle_time_ms`.
    pub fn charge<E: Env>(&self, shard: &Shard<E>, peer: &Peer<E>, bytes: usize) -> i32 {
        let pause = self.debt(shard, bytes);
        let pause_ms = pause.as_millis() as i32;
        peer.pause.set((pause_ms > 0).then_some(pause));
        shard.counters.throttled_ms.add(pause_ms as usize);
        pause_ms
    }
}

/// Ends early if the quotas change or the shard stops.
pub async fn sit_out<E: Env>(shard: &Shard<E>, peer: &Peer<E>, pause: Duration) -> Result<(), Close> {
    pause_holding(shard, peer, pause, 0).await
}

async fn pause_holding<E: Env>(
    shard: &Shard<E>,
    peer: &Peer<E>,
    pause: Duration,
    held_bytes: usize,
) -> Result<(), Close> {
    let end = E::now() + pause;
    let quotas = shard.metadata.published_image().quotas.clone();
    peer.active_until.set(end);
    let paused = async {
        while E::now() < end && Arc::ptr_eq(&quotas, &shard.metadata.published_image().quotas) {
            if peer.has_hung_up().await && E::now() + LINGER < end {
                return Err(io::Error::from(io::ErrorKind::ConnectionAborted).into());
            } else if held_bytes > 0 && shard.clients.are_requests_waiting() {
                return Err(Close::Stalled(held_bytes));
            } else if peer.charge.bytes() > 0 && shard.clients.are_answers_waiting() {
                return Err(Close::Stalled(peer.charge.bytes()));
            }
            E::sleep_until(end.min(E::now() + RECHECK)).await;
        }
        Ok(())
    };
    let outcome = race(paused, shard.lifecycle.reached(Phase::Stopping)).await;
    peer.touch();
    outcome.unwrap_or(Ok(()))
}
