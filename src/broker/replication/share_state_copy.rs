//! Copies the newest share state to the other replicas of a partition that has no leader.
//!
//! Under `--fsync interval` or `never`, a power cut can leave a replica with the longest log and an old share state. No
//! replica may then have both all committed records and all answered acknowledgements. So the controller elects the
//! longest log only once its replica has reported the newest share state.

use futures_util::{StreamExt, stream};

use super::Replication;
use crate::broker::replicas::{Replica, ReplicaManager};
use crate::broker::rpc::{ShareChangeReply, ShareChangeRequest};
use crate::protocol::ids::{BrokerId, TopicIdPartition};
use crate::runtime::env::Env;

/// This bounds the memory for the replies, each of which may hold a whole share state.
const COPIES_AT_ONCE: usize = 4;

/// Answers another replica's request. The reply is empty unless this shard has a newer share state.
pub fn handle_share_change<E: Env>(
    replicas: &ReplicaManager<E>,
    request: ShareChangeRequest,
) -> ShareChangeReply {
    let replica = replicas.topics().replica(request.partition);
    let log = replica.and_then(|replica| replica.log());
    ShareChangeReply {
        share_change: log.and_then(|log| log.share_change_for_follower(request.known)),
    }
}

/// Returns the broker from which `replica` should copy the share state, if its own is behind. Replicas report their
/// versions only while the partition has no leader.
pub(super) fn share_state_source<E: Env>(replica: &Replica<E>) -> Option<BrokerId> {
    let state = replica.state();
    let newest = state.newest_share_state()?;
    (replica.log()?.share_version() < newest.share_version).then(|| state.broker_on(newest.node))
}

impl<E: Env> Replication<E> {
    /// Makes the copies that the checks in `reports.rs` ask for. The next full check asks again for one that has failed.
    pub(super) async fn run_share_state_copies(&self) {
        let due = &self.share_state_copies_due;
        loop {
            due.added.until(|| !due.is_empty()).await;
            let copy = async |key| _ = self.copy_share_state(key).await;
            (stream::iter(due.take()).for_each_concurrent(COPIES_AT_ONCE, copy)).await;
        }
    }

    async fn copy_share_state(&self, partition: TopicIdPartition) -> Option<()> {
        let replica = self.replicas.topics().replica(partition)?;
        let source = share_state_source(&replica)?;
        let known = replica.log()?.share_version();
        let reply = self.rpc.call(source, ShareChangeRequest { partition, known });
        let change = reply.await?.share_change?;
        // Once there is a new leader, only that may change the share state. The source may have learned of it first.
        if replica.state().has_leader() || change.version.leader_epoch > replica.state().leader_epoch {
            return None;
        }
        let log = replica.log()?;
        let dir = log.dir().display();
        if let Err(error) = log.apply_share_change(&change) {
            tracing::warn!("cannot copy the share state of {dir} from broker {source}: {error}");
            return None;
        }
        tracing::info!(partition = %dir, from = %source, "copied a newer share state");
        self.request_report(partition);
        Some(())
    }
}
