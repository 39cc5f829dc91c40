//! The simulator's access to planted bugs, and the one bug that needs more code than a `fault_point!` condition.

use std::rc::Rc;

use crate::broker::replicas::Replica;
use crate::runtime::env::Disk;
use crate::storage::log::Log;
pub use crate::util::fault_point::Bug;

type Follower<D> = (Rc<Replica<D>>, Rc<Log<D>>);

impl Bug {
    /// Truncates a follower's log to its high watermark, if [`Bug::TruncatesToHighWatermark`] is planted and the
    /// follower has not yet sent a replica fetch on this connection.
    pub async fn truncate_to_high_watermark<D: Disk>(follower: Option<Follower<D>>, has_fetched: bool) {
        if Self::TruncatesToHighWatermark.is_planted()
            && !has_fetched
            && let Some((replica, log)) = follower
            && log.high_watermark() < log.end_offset()
        {
            let epoch = replica.state().leader_epoch;
            replica.replace_log((&log, epoch), async |log| log.truncate(log.high_watermark()).await).await;
        }
    }
}
