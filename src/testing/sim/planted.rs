//! Bugs that a test can switch on in the production code, to show that the simulator catches them.

use std::cell::Cell;
use std::rc::Rc;

use crate::broker::replicas::Replica;
use crate::runtime::env::Disk;
use crate::storage::log::Log;

type Follower<D> = (Rc<Replica<D>>, Rc<Log<D>>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// A replica that starts to follow drops what lies beyond the high watermark that it knows.
    TruncatesToHighWatermark,
    /// A leader answers `acks=all` without waiting for its followers.
    AcknowledgesEarly,
    /// A coordinator takes a transaction for complete although a partition has not got its marker.
    CompletesEarly,
    /// A group's batches count as secured as soon as their journal write has begun.
    AcknowledgesBeforeJournalWrite,
    /// A replay writes the entries that a truncation has voided.
    ReplaysTruncatedData,
    /// A leader goes on serving after its lease has run out.
    IgnoresLease,
    /// A leader hands over without waiting for its successor to catch up.
    HandsOverAtOnce,
}

thread_local! {
    static PLANTED: Cell<Option<Bug>> = const { Cell::new(None) };
}

impl Bug {
    /// Plants it for the rest of this thread's life.
    pub fn plant(self) {
        PLANTED.set(Some(self));
    }

    pub fn is_planted(self) -> bool {
        PLANTED.get() == Some(self)
    }

    /// If that is planted, does it before a follower's first ask on a connection.
    pub async fn truncate_to_high_watermark<D: Disk>(follower: Option<Follower<D>>, has_asked: bool) {
        if let Some((replica, log)) =
            follower.filter(|_| Self::TruncatesToHighWatermark.is_planted() && !has_asked)
            && log.high_watermark() < log.end_offset()
        {
            let epoch = replica.state().leader_epoch;
            replica.replace_log((&log, epoch), async |log| log.truncate(log.high_watermark()).await).await;
        }
    }
}
