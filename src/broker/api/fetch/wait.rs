//! Lets a fetch that has found too few records wait for more. This is the job of Kafka's `DelayedFetch`.

use std::rc::Rc;
use std::task::Context;
use std::time::Instant;

use super::capacity_bytes;
use crate::broker::session::ClientSession;
use crate::broker::state::Shard;
use crate::protocol::ids::Offset;
use crate::runtime::env::{Env, Subscription};
use crate::storage::log::Log;
use crate::storage::remote::Miss;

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

    /// Waits until a watched log's high watermark moves, the log goes offline, or a download ends. The rest, and the
    /// result, are as for [`ClientSession::long_poll`].
    pub async fn wait_for_change(
        &mut self,
        shard: &Shard<E>,
        client: &ClientSession<E>,
        fetch_start: Instant,
        deadline: Instant,
    ) -> bool {
        let has_changed = |cx: &mut Context<'_>| {
            if self.logs.iter().any(WatchedLog::has_changed)
                || self.misses.iter().any(|miss| miss.is_finished())
            {
                return true;
            }
            if self.subscriptions.is_empty() {
                let of_logs = self.logs.iter().map(|watched| watched.log.changed());
                let signals = of_logs.chain(self.misses.iter().map(|miss| miss.finished()));
                self.subscriptions
                    .extend(signals.map(|signal| signal.subscribe(cx.waker())));
            }
            false
        };
        let may_wait_again = client.long_poll(shard, fetch_start, deadline, has_changed).await;
        self.subscriptions.clear();
        may_wait_again
    }
}
