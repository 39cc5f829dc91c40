//! Bounds how often the shards are asked for something, however many requests want it.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::runtime::env::Lock;

/// After each gathering comes a pause of this many times its length, within the two limits.
const PAUSE_FACTOR: u32 = 4;
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A request never gets what was gathered before it came. Those that wait together share one result.
#[derive(Default)]
pub struct Paced<T> {
    turn: Lock,
    /// With the time at which its gathering began. It is kept only while requests wait.
    latest: RefCell<Option<(Instant, T)>>,
    not_before: Cell<Option<Instant>>,
}

impl<T: Clone> Paced<T> {
    pub async fn get(&self, gather: impl AsyncFnOnce() -> T) -> T {
        let came = Instant::now();
        let turn = self.turn.acquire().await;
        let (began, value) = match self.latest.take().filter(|(began, _)| *began > came) {
            Some(shared) => shared,
            None => {
                if let Some(time) = self.not_before.get().filter(|time| *time > Instant::now()) {
                    sleep_until(time).await;
                }
                let began = Instant::now();
                let value = gather().await;
                let pause = (began.elapsed() * PAUSE_FACTOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
                self.not_before.set(Some(Instant::now() + pause));
                (began, value)
            }
        };
        drop(turn);
        self.latest.replace(self.turn.is_held().then(|| (began, value.clone())));
        value
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    #[test]
    fn requests_that_come_during_a_gathering_share_the_next_one() {
        let paced = Paced::default();
        let gatherings = Cell::new(0);
        let gather = async || {
            gatherings.update(|count| count + 1);
            tokio::task::yield_now().await;
            gatherings.get()
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let start = Instant::now();
        assert_eq!(runtime.block_on(join_all([(); 4].map(|()| paced.get(&gather)))), [1, 2, 2, 2]);
        assert!(start.elapsed() >= SHORTEST_PAUSE && paced.latest.borrow().is_none());
    }
}
