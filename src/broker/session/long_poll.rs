//! The wait of a Fetch or ShareFetch request for records, and everything other than records that ends it.

use std::future::{pending, poll_fn};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::client_session::ClientSession;
use crate::broker::state::Shard;
use crate::runtime::env::{Env, Stream, race};

/// A fetch that is large enough to have a memory charge (`memory_charge.rs`) waits for records no longer than this
/// while other requests are waiting for memory.
const MAX_WAIT_IN_SHORTAGE: Duration = Duration::from_millis(100);

impl<E: Env> ClientSession<E> {
    /// Waits until `has_changed` holds, or the node's lease is found to have expired. `has_changed` must see to it that
    /// the task is woken.
    ///
    /// Returns whether the fetch may wait again after its next read. It may not once `deadline` has passed, the client
    /// has hung up, the shard is stopping, or other requests need the memory that the fetch is charged for.
    #[inline]
    pub async fn long_poll(
        &self,
        shard: &Shard<E>,
        fetch_start: Instant,
        deadline: Instant,
        mut has_changed: impl FnMut(&mut Context<'_>) -> bool,
    ) -> bool {
        self.active_until.set(deadline);
        let seen_lease_expirations = shard.replicas.lease_expirations.get();
        let changed = poll_fn(|cx| {
            if shard.replicas.lease_expirations.get() != seen_lease_expirations {
                Poll::Ready(true)
            } else if shard.lifecycle.is_stopping() || self.stream.poll_hangup(cx).is_ready() {
                Poll::Ready(false)
            } else if has_changed(cx) {
                Poll::Ready(true)
            } else {
                Poll::Pending
            }
        });
        let memory_needed = async {
            if self.charge.bytes() == 0 {
                pending::<()>().await;
            }
            shard
                .clients
                .shortage
                .until(|| shard.clients.are_handlers_waiting())
                .await;
            E::sleep_until(fetch_start + MAX_WAIT_IN_SHORTAGE).await;
        };
        let has_changed = race(changed, race(E::sleep_until(deadline), memory_needed)).await == Some(true);
        let now = E::now();
        // The client asked for this wait, so it must not count toward the time that the request took to handle.
        self.timing.request_start.set(now);
        has_changed && now < deadline
    }
}
