//! Counts each replica's traffic, for the balancer and for `raudal cluster rebalance`.
//!
//! The data path only adds to two cells of the replica. A *period* is one round of the balancer. A replica joins its
//! shard's list with its first traffic in a period, and only that list is visited when the period ends. So an idle
//! replica causes no work.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use super::replica::Replica;
use crate::runtime::env::Disk;

/// The age at which traffic counts in a replica's rates with 1/e of the weight of the latest traffic.
const AVERAGING_SECONDS: f64 = 300.0;
/// How long a replica remembers a write with `acks=0`.
const ACKS_NONE_SECONDS: f64 = 600.0;

/// What a replica has done in one period.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    /// The number of appends, and of reads that found records.
    pub operations: u64,
    /// The bytes from producers or, for a follower in the ISR, from the leader.
    pub written_bytes: u64,
    /// The bytes sent to consumers.
    pub fetched_bytes: u64,
    /// The bytes sent to followers, or copied from the leader to catch up.
    pub replicated_bytes: u64,
}

/// A replica's recent traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates {
    pub written_bytes_per_second: f64,
    pub fetched_bytes_per_second: f64,
}

/// Sums of bytes in which older periods count exponentially less. Times are on the clock of the [`ActivityTracker`].
#[derive(Clone, Copy, Default)]
struct DecayingSums {
    written_bytes: f64,
    fetched_bytes: f64,
    /// The start of the first period with traffic.
    since_seconds: f64,
    /// The end of the last period with traffic, or 0 if there has been none.
    until_seconds: f64,
}

impl DecayingSums {
    fn with_period(self, work: Work, start_seconds: f64, end_seconds: f64) -> Self {
        let kept = self.share_kept_at(end_seconds);
        let is_first = self.until_seconds == 0.0;
        Self {
            written_bytes: self.written_bytes * kept + work.written_bytes as f64,
            fetched_bytes: self.fetched_bytes * kept + work.fetched_bytes as f64,
            since_seconds: if is_first {
                start_seconds
            } else {
                self.since_seconds
            },
            until_seconds: end_seconds,
        }
    }

    fn share_kept_at(self, now_seconds: f64) -> f64 {
        ((self.until_seconds - now_seconds) / AVERAGING_SECONDS).exp()
    }

    /// Averages only over the time since the first traffic. A replica that has just come from another shard would
    /// otherwise look idle for minutes.
    fn rates_at(self, now_seconds: f64) -> Rates {
        let seconds = -AVERAGING_SECONDS * ((self.since_seconds - now_seconds) / AVERAGING_SECONDS).exp_m1();
        if seconds <= 0.0 {
            return Rates::default();
        }
        let kept = self.share_kept_at(now_seconds);
        Rates {
            written_bytes_per_second: self.written_bytes * kept / seconds,
            fetched_bytes_per_second: self.fetched_bytes * kept / seconds,
        }
    }
}

/// The traffic of one replica.
#[derive(Default)]
pub(super) struct Activity {
    current: Cell<Work>,
    earlier: Cell<DecayingSums>,
    /// The time until which the replica counts as having a producer with `acks=0`.
    acks_none_until_seconds: Cell<f64>,
}

/// Counts the traffic of a shard's replicas, in periods that the balancer ends.
pub struct ActivityTracker<D: Disk> {
    /// The replicas that have had traffic in the current period, each once.
    active: RefCell<Vec<Weak<Replica<D>>>>,
    /// The total length of the periods that have ended.
    clock_seconds: Cell<f64>,
}

impl<D: Disk> Default for ActivityTracker<D> {
    fn default() -> Self {
        Self {
            active: RefCell::default(),
            clock_seconds: Cell::default(),
        }
    }
}

impl<D: Disk> ActivityTracker<D> {
    #[inline]
    pub fn count_write(&self, replica: &Rc<Replica<D>>, bytes: usize) {
        self.count(replica, |work| work.written_bytes += bytes as u64);
    }

    #[inline]
    pub fn count_fetch(&self, replica: &Rc<Replica<D>>, bytes: usize) {
        self.count(replica, |work| work.fetched_bytes += bytes as u64);
    }

    #[inline]
    pub fn count_replication(&self, replica: &Rc<Replica<D>>, bytes: usize) {
        self.count(replica, |work| work.replicated_bytes += bytes as u64);
    }

    #[inline]
    fn count(&self, replica: &Rc<Replica<D>>, add_bytes: impl FnOnce(&mut Work)) {
        let mut work = replica.activity.current.get();
        if work.operations == 0 {
            self.active.borrow_mut().push(Rc::downgrade(replica));
        }
        work.operations += 1;
        add_bytes(&mut work);
        replica.activity.current.set(work);
    }

    /// Records that a producer has written to the replica with `acks=0`.
    pub fn note_acks_none(&self, replica: &Replica<D>) {
        let until_seconds = self.clock_seconds.get() + ACKS_NONE_SECONDS;
        replica.activity.acks_none_until_seconds.set(until_seconds);
    }

    /// Returns whether a producer has recently written to the replica with `acks=0`.
    pub fn has_acks_none(&self, replica: &Replica<D>) -> bool {
        self.clock_seconds.get() < replica.activity.acks_none_until_seconds.get()
    }

    /// Returns the replica's average traffic up to the end of the last period.
    pub fn rates(&self, replica: &Replica<D>) -> Rates {
        replica.activity.earlier.get().rates_at(self.clock_seconds.get())
    }

    /// Ends a period of this length, and returns the replicas that had traffic in it.
    pub async fn end_period(&self, length: Duration) -> Vec<(Rc<Replica<D>>, Work)> {
        let start_seconds = self.clock_seconds.get();
        let end_seconds = start_seconds + length.as_secs_f64();
        self.clock_seconds.set(end_seconds);
        let mut ended = Vec::new();
        // A replica that gets traffic during a yield is not listed again before this loop has reset its counts.
        for listed in self.active.take() {
            if let Some(replica) = listed.upgrade() {
                let Activity { current, earlier, .. } = &replica.activity;
                let work = current.take();
                earlier.update(|sums| sums.with_period(work, start_seconds, end_seconds));
                ended.push((replica, work));
            }
            D::yield_if_needed().await;
        }
        ended
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::broker::replicas::Lease;
    use crate::protocol::ids::{BrokerId, TopicIdPartition};
    use crate::runtime::env::Runtime;
    use crate::testing::sim::{self, Sim};

    const PERIOD: Duration = Duration::from_secs(5);

    fn replica() -> Rc<Replica<Sim>> {
        let lease = Arc::new(Lease::new(Sim::now()));
        Replica::new(TopicIdPartition::default(), BrokerId(1), lease, None)
    }

    #[test]
    fn a_period_lists_each_replica_with_traffic_once_and_no_other() {
        sim::reset(0);
        sim::run(async {
            let tracker = ActivityTracker::<Sim>::default();
            let [busy, deleted] = [replica(), replica()];
            tracker.count_write(&busy, 100);
            tracker.count_write(&deleted, 1);
            tracker.count_fetch(&busy, 20);
            tracker.count_replication(&busy, 3);
            drop(deleted);
            let ended = tracker.end_period(PERIOD).await;
            let expected = Work {
                operations: 3,
                written_bytes: 100,
                fetched_bytes: 20,
                replicated_bytes: 3,
            };
            assert_eq!(Vec::from_iter(ended.iter().map(|(_, work)| *work)), [expected]);
            assert!(tracker.end_period(PERIOD).await.is_empty());
        });
    }

    #[test]
    fn a_steady_rate_shows_from_the_first_period_and_fades_once_the_replica_is_idle() {
        sim::reset(0);
        sim::run(async {
            let tracker = ActivityTracker::<Sim>::default();
            let replica = replica();
            let rate = || tracker.rates(&replica).written_bytes_per_second;
            assert_eq!(rate(), 0.0);
            tracker.end_period(1000 * PERIOD).await;
            tracker.note_acks_none(&replica);
            assert!(tracker.has_acks_none(&replica));
            for _ in 0..200 {
                tracker.count_write(&replica, 5000);
                tracker.end_period(PERIOD).await;
                assert!((990.0..1010.0).contains(&rate()), "{}", rate());
            }
            tracker.end_period(200 * PERIOD).await;
            assert!(rate() < 50.0 && !tracker.has_acks_none(&replica));
        });
    }
}
