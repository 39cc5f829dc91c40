//! Moves replicas from this shard to other shards of its node, so that clients see no more than a retry.

use std::time::Duration;

use super::Move;
use crate::broker::replicas::Replica;
use crate::broker::state::Shard;
use crate::metadata::controller::{ReplicaReport, ReportReplicas};
use crate::metadata::{Partition, ProtocolVersion};
use crate::protocol::ids::TopicIdPartition;
use crate::runtime::env::{Env, race};

/// How long the next moves wait for leaders that are still committing their logs.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// Returns whether the balancer may move a replica now.
pub fn may_move<E: Env>(shard: &Shard<E>, replica: &Replica<E>) -> bool {
    let topics = shard.replicas.topics();
    // The controller of a release that speaks only the first version ignores the request for a move.
    let is_supported = topics.applied_image.protocol_version > ProtocolVersion::FIRST;
    // Any move starts a new leader epoch. A coordinator would then load its state again, which stalls its groups and
    // ends their rebalances.
    let topic = topics.with_id(replica.key.topic_id);
    let is_ordinary = topic.is_ok_and(|topic| !topic.topic.is_internal());
    // A log that fails to close stays offline, which is likely on a full disk.
    let can_close = replica
        .log()
        .is_some_and(|log| !log.is_damaged() && !log.storage().disk_budget.is_used_up());
    // The new shard would have to start the copy to another data directory again.
    let is_changing_dir = || {
        shard
            .replicas
            .disks
            .dirs
            .placement()
            .move_of(replica.key)
            .is_some()
    };
    // A producer with `acks=0` never retries, so it would lose what it sends before it finds the new shard.
    let can_producers_retry = !shard.replicas.activity.has_acks_none(replica);
    is_supported
        && is_ordinary
        && can_close
        && !is_changing_dir()
        && can_producers_retry
        && replica.is_assigned_here()
        && replica.state().is_settled()
        && !shard.replicas.lease.is_leaving()
}

/// Asks the controller for those of the moves that are possible now. Returns the replicas whose move it has accepted.
pub async fn move_replicas<E: Env>(shard: &Shard<E>, moves: Vec<Move>) -> Vec<TopicIdPartition> {
    let possible = moves
        .into_iter()
        .filter_map(|planned| request_for(shard, &planned).map(|report| (planned, report)));
    let (mut moves, reports): (Vec<_>, Vec<_>) = possible.unzip();
    let Some(sender) = shard
        .replicas
        .applied_image()
        .node_in_epoch(shard.config.node_id)
        .filter(|_| !moves.is_empty())
    else {
        return Vec::new();
    };
    // The reply is ignored, because only the metadata shows which moves the controller has made.
    let _ = shard.controller.call(&ReportReplicas { sender, reports }).await;
    let is_waiting = |planned: &Move| {
        let replica = shard.replicas.topics().replica(planned.key);
        replica.is_some_and(|replica| replica.state().shard_move.is_some())
    };
    let all_made = shard
        .replicas
        .image_applied
        .until(|| !moves.iter().any(is_waiting));
    race(all_made, E::sleep(LONGEST_WAIT)).await;
    moves.retain(|planned| confirm(shard, planned));
    shard.meters.balancer_moves.add(moves.len());
    moves.iter().map(|planned| planned.key).collect()
}

/// Returns the report that asks for a move, or `None` if the replica may not move now.
fn request_for<E: Env>(shard: &Shard<E>, planned: &Move) -> Option<ReplicaReport> {
    let replica = shard.replicas.topics().replica(planned.key)?;
    let state = replica.state();
    may_move(shard, &replica).then(|| ReplicaReport {
        topic_id: planned.key.topic_id,
        index: planned.key.index,
        leader_epoch: state.leader_epoch,
        partition_epoch: state.partition_epoch,
        moves_to: Some(planned.to),
        ..ReplicaReport::default()
    })
}

/// Returns whether the metadata shows the move, and logs it if so.
fn confirm<E: Env>(shard: &Shard<E>, &Move { key, from, to, cpu }: &Move) -> bool {
    let image = shard.metadata.published_image();
    let Some(topic) = image.topic_by_id(key.topic_id) else {
        return false;
    };
    let node = shard.config.node_id;
    let is_moved = |partition: &Partition| {
        partition
            .target_replicas()
            .any(|replica| (replica.node, replica.shard) == (node, to))
    };
    let has_moved = topic.partition(key.index).is_some_and(is_moved);
    if has_moved {
        tracing::info!(
            "balancing the shards: moved {}-{}, which used about {:.1}% of a core, from shard {from} to shard {to}",
            topic.name,
            key.index,
            100.0 * cpu
        );
    }
    has_moved
}
