//! Limits how fast a shard takes new connections: from everyone with `max.connection.creation.rate`, and from each IP
//! address with its `connection_creation_rate` (KIP-612).

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::broker::session::CloseReason;
use crate::broker::state::{Phase, Shard};
use crate::metadata::Image;
use crate::runtime::env::{Env, race};
use crate::security::meters::{BURST, QuotaAccount};

/// The longest that a connection waits for the quota of its address. One that would have to wait longer is closed, so
/// that a flood from one address cannot fill `max.connections` with waiting connections.
const MAX_DELAY: Duration = Duration::from_secs(1);

/// Enforces `max.connection.creation.rate` for all the listeners of one shard.
#[derive(Default)]
pub struct AcceptRate {
    /// The share of a second that each connection uses up.
    interval: Cell<Duration>,
    /// The image that `interval` comes from. Only the pointer is used, to detect a change.
    image: RefCell<Weak<Image>>,
    /// The time by which the rate covers the connections that have been accepted so far.
    paid_off_at: Cell<Option<Instant>>,
}

impl AcceptRate {
    /// Counts an accepted connection, and waits while the shard is over the rate. Further connections stay in the
    /// kernel's backlog meanwhile.
    pub async fn pace<E: Env>(&self, shard: &Shard<E>) {
        let now = E::now();
        let paid_off_at = self.paid_off_at.get().unwrap_or(now).max(now) + self.interval(shard);
        self.paid_off_at.set(Some(paid_off_at));
        wait(shard, (paid_off_at - now).saturating_sub(BURST)).await;
    }

    fn interval<E: Env>(&self, shard: &Shard<E>) -> Duration {
        let image = shard.metadata.borrow_published_image();
        if self.image.borrow().as_ptr() != Arc::as_ptr(&image) {
            let settings = image
                .layers(shard.config.node_id, &shard.config.settings)
                .settings();
            // Kafka never waits longer than a second for one connection, so its rate of 0 works as 1.
            self.interval
                .set(Duration::from_secs(1) / settings.max_connections_per_second.max(1));
            self.image.replace(Arc::downgrade(&image));
        }
        self.interval.get()
    }
}

/// Counts a new connection against the quota of its address, and waits until the address is within that. Fails if that
/// would take too long, and then the connection is not counted.
pub async fn wait_for_address_quota<E: Env>(shard: &Shard<E>, address: IpAddr) -> Result<(), CloseReason> {
    let delay = {
        let quotas = &shard.metadata.borrow_published_image().quotas;
        let Some(account) = QuotaAccount::of_address(quotas, address) else {
            return Ok(());
        };
        let meters = &shard.clients.address_quota_meters;
        if meters.record(quotas, &account, 0, E::now()) + account.cost(1) > MAX_DELAY {
            shard.counters.refused_connections.add(1);
            return Err(CloseReason::ConnectionRate);
        }
        meters.record(quotas, &account, 1, E::now())
    };
    wait(shard, delay).await;
    Ok(())
}

/// Waits for `delay`, or until the shard stops.
async fn wait<E: Env>(shard: &Shard<E>, delay: Duration) {
    if !delay.is_zero() {
        shard.counters.throttled_ms.add(delay.as_millis() as usize);
        Box::pin(race(E::sleep(delay), shard.lifecycle.reached(Phase::Stopping))).await;
    }
}
