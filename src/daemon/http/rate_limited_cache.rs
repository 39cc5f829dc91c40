//! Limits how often a value is computed from the shards, however many HTTP requests want it.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::runtime::env::Lock;

/// After each computation comes a pause of this many times its duration, kept within the two bounds below.
const PAUSE_FACTOR: u32 = 4;
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Shares one computation among the requests that wait together, and pauses between computations.
///
/// A request never gets a value whose computation began before the request arrived, so values are never stale.
#[derive(Default)]
pub struct RateLimitedCache<T> {
    lock: Lock,
    /// The latest value. It is kept only while other requests are waiting.
    latest: RefCell<Option<Computed<T>>>,
    /// The earliest time at which the next computation may begin.
    not_before: Cell<Option<Instant>>,
}

#[derive(Clone)]
struct Computed<T> {
    began: Instant,
    value: T,
}

impl<T: Clone> RateLimitedCache<T> {
    /// Returns a value that was computed after this call began, by `compute` or for another waiting request.
    pub async fn get(&self, compute: impl AsyncFnOnce() -> T) -> T {
        let arrived = Instant::now();
        let guard = self.lock.acquire().await;
        let computed = match self.latest.take().filter(|latest| latest.began > arrived) {
            Some(shared) => shared,
            None => self.compute_after_pause(compute).await,
        };
        drop(guard);
        let are_others_waiting = self.lock.is_held();
        self.latest.replace(are_others_waiting.then(|| computed.clone()));
        computed.value
    }

    async fn compute_after_pause(&self, compute: impl AsyncFnOnce() -> T) -> Computed<T> {
        if let Some(time) = self.not_before.get().filter(|time| *time > Instant::now()) {
            sleep_until(time).await;
        }
        let began = Instant::now();
        let value = compute().await;
        let pause = (began.elapsed() * PAUSE_FACTOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.not_before.set(Some(Instant::now() + pause));
        Computed { began, value }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    #[test]
    fn requests_that_arrive_during_a_computation_share_the_next_one() {
        let cache = RateLimitedCache::default();
        let computations = Cell::new(0);
        let compute = async || {
            computations.update(|count| count + 1);
            tokio::task::yield_now().await;
            computations.get()
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()
            .unwrap();
        let start = Instant::now();
        assert_eq!(
            runtime.block_on(join_all([(); 4].map(|()| cache.get(&compute)))),
            [1, 2, 2, 2]
        );
        assert!(start.elapsed() >= SHORTEST_PAUSE && cache.latest.borrow().is_none());
    }
}
