//! Moves clients away from a node that has lost its lease (`broker/node/leases`). Such a node may have been fenced
//! without knowing it, so it may not know the current leaders.
//!
//! A client asks for metadata over a connection that it already has, and may have no connection to any other node. The
//! client would keep getting stale answers from this node, so its connection is closed to make it try another node.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::close::CloseReason;
use crate::broker::state::Shard;
use crate::runtime::env::Env;

/// How long a client may keep getting possibly stale metadata before its connection is closed. Within this time, a tool
/// that sends a few requests in a row has finished, and a lease that lapsed only briefly has been renewed.
const GRACE_PERIOD: Duration = Duration::from_millis(500);

/// Tracks for how long one connection's Metadata and FindCoordinator responses may have been stale.
#[derive(Default)]
pub struct StaleMetadataTracker {
    first_stale_at: Cell<Option<Instant>>,
    is_past_grace_period: Cell<bool>,
}

impl StaleMetadataTracker {
    /// Records a response that names leaders. `may_be_stale` says whether this response could be out of date, and is
    /// called only if the node has no lease.
    pub fn record_response<E: Env>(&self, shard: &Shard<E>, may_be_stale: impl FnOnce() -> bool) {
        let now = E::now();
        if shard.replicas.lease.is_held(now) {
            self.first_stale_at.set(None);
        } else if may_be_stale() {
            let first_stale_at = self.first_stale_at.get().unwrap_or(now);
            self.first_stale_at.set(Some(first_stale_at));
            self.is_past_grace_period
                .set(now >= first_stale_at + GRACE_PERIOD);
        }
    }

    /// Fails if the client was still getting possibly stale metadata after the grace period. The connection calls this
    /// after it has queued the response, so the client gets that response before the connection closes.
    pub fn check(&self) -> Result<(), CloseReason> {
        if self.is_past_grace_period.get() {
            Err(CloseReason::StaleMetadata)
        } else {
            Ok(())
        }
    }
}
