//! Lets a fetch that has found too few records wait for more. This is the job of Kafka's `DelayedFetch`.

use std::future::{pending, poll_fn};
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::capacity_bytes;
use crate::broker::session::ClientSession;
use crate::broker::state::Shard;
use crate::protocol::ids::Offset;
use crate::runtime::env::{Env, Stream, Subscription, race};
use crate::storage::log::Log;
use crate::storage::remote::Miss;

/// A fetch that is large enough to have a memory charge (`session/memory_charge.rs`) waits for records no longer than
/// this while other requests are waiting for memory.
const MAX_WAIT_IN_SHORTAGE: Duration = Duration::from_millis(100);

struct WatchedLog<E: Env> {
    log: Rc<Log<E>>,
    /// The log's high watermark when the fetch read it.
    seen_high_watermark: Offset,
}

impl<E: Env> WatchedLog<E> {
    #[inline]
    fn has_changed(&self) -> bool {
        self.log.high_watermark() != self.seen_high_watermark || !self.log.is_online()
    }
}

/// The logs that a fetch has read, any of which can end its wait.
pub(super) struct WatchedLogs<E: Env> {
    logs: Vec<WatchedLog<E>>,
    /// The downloads that the fetch's remote partitions need, any of which ends its wait too.
    misses: Vec<Rc<Miss>>,
    /// One subscription for each log and miss while the fetch waits, and none otherwise.
    subscriptions: Vec<Subscription>,
}

impl<E: Env> Default for WatchedLogs<E> {
    fn default() -> Self {
        Self {
            logs: Vec::new(),
            misses: Vec::new(),
            subscriptions: Vec::new(),
        }
    }
}

impl<E: Env> WatchedLogs<E> {
    /// Adds a log that is about to be read. Any later change of its high watermark ends the next wait.
    #[inline]
    pub fn watch(&mut self, log: &Rc<Log<E>>) {
        self.logs.push(WatchedLog {
            log: log.clone(),
            seen_high_watermark: log.high_watermark(),
        });
    }

    pub fn watch_miss(&mut self, miss: Rc<Miss>) {
        self.misses.push(miss);
    }

    #[inline]
    pub fn clear(&mut self) {
        self.logs.clear();
        self.misses.clear();
    }

    pub fn capacity_bytes(&self) -> usize {
        capacity_bytes(&self.logs) + capacity_bytes(&self.misses) + capacity_bytes(&self.subscriptions)
    }

    /// Waits until a watched log's high watermark moves, the log goes offline, a download ends, or the node's lease is
    /// found to have expired.
    /// Returns whether the fetch may wait again after its next read. It may not once `deadline` has passed,
    /// the client has hung up, the shard is stopping, or other requests need the memory that the fetch is charged for.
    pub async fn wait_for_change(
        &mut self,
        shard: &Shard<E>,
        client: &ClientSession<E>,
        fetch_start: Instant,
        deadline: Instant,
    ) -> bool {
        client.active_until.set(deadline);
        let seen_lease_expirations = shard.replicas.lease_expirations.get();
        let changed = poll_fn(|cx| {
            if shard.replicas.lease_expirations.get() != seen_lease_expirations {
                return Poll::Ready(true);
            }
            if shard.lifecycle.is_stopping() || client.stream.poll_hangup(cx).is_ready() {
                return Poll::Ready(false);
            }
            if self.logs.iter().any(WatchedLog::has_changed)
                || self.misses.iter().any(|miss| miss.is_finished())
            {
                return Poll::Ready(true);
            }
            if self.subscriptions.is_empty() {
                let of_logs = self.logs.iter().map(|watched| watched.log.changed());
                let signals = of_logs.chain(self.misses.iter().map(|miss| miss.finished()));
                self.subscriptions
                    .extend(signals.map(|signal| signal.subscribe(cx.waker())));
            }
            Poll::Pending
        });
        let memory_needed = async {
            if client.charge.bytes() == 0 {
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
        self.subscriptions.clear();
        let now = E::now();
        // The client asked for this wait, so it must not count toward the time that the request took to handle.
        client.timing.request_start.set(now);
        has_changed && now < deadline
    }
}
