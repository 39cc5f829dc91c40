//! Moves replicas from this shard to other shards of its node, so that clients see no more than a retry.
//!
//! A leader that closes its log fails the appends that its followers have not confirmed yet. Those records stay in the
//! log, so a producer without idempotence would store them again with its retry. A leader therefore first refuses
//! producers until its whole log is committed, and only then asks the controller for the move.

use std::rc::Rc;
use std::time::Duration;

use super::Move;
use crate::broker::replicas::{Replica, Role};
use crate::broker::state::Shard;
use crate::metadata::controller::{ReplicaReport, ReportReplicas};
use crate::metadata::{NodeInEpoch, ProtocolVersion};
use crate::protocol::ids::TopicIdPartition;
use crate::runtime::env::{Env, race};
use crate::storage::log::Log;

/// How long leaders refuse producers while they wait for their followers.
const MAX_PAUSE: Duration = Duration::from_millis(500);
/// The pause before a request that the controller has not answered is sent again.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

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
    let can_close =
        replica.log().is_some_and(|log| !log.is_damaged()) && !shard.storage.disk_budget.is_used_up();
    // A producer with `acks=0` never retries, so it would lose what it sends before it finds the new shard.
    let can_producers_retry = !shard.replicas.activity.has_acks_none(replica);
    is_supported
        && is_ordinary
        && can_close
        && can_producers_retry
        && replica.is_assigned_here()
        && replica.state().is_settled()
        && !shard.replicas.lease.is_leaving()
}

/// A replica that is about to move. If it leads other replicas, it refuses producers until this is dropped.
struct Departure<E: Env> {
    replica: Rc<Replica<E>>,
    log: Rc<Log<E>>,
    planned: Move,
}

impl<E: Env> Departure<E> {
    fn begin(shard: &Shard<E>, planned: Move) -> Option<Self> {
        let replica = shard.replicas.topics().replica(planned.key)?;
        let log = replica.log().filter(|_| may_move(shard, &replica))?;
        replica.is_changing_shard.set(true);
        Some(Self {
            replica,
            log,
            planned,
        })
    }

    /// Returns whether the log can close without failing an append. A sole replica acknowledges its appends even then.
    fn is_ready(&self) -> bool {
        matches!(self.replica.leadership.role(), Role::SoleReplica | Role::Follower)
            || self.log.high_watermark() >= self.log.end_offset()
    }

    fn report(&self) -> ReplicaReport {
        let state = self.replica.state();
        ReplicaReport {
            topic_id: self.planned.key.topic_id,
            index: self.planned.key.index,
            leader_epoch: state.leader_epoch,
            partition_epoch: state.partition_epoch,
            moves_to: Some(self.planned.to),
            ..ReplicaReport::default()
        }
    }
}

impl<E: Env> Drop for Departure<E> {
    fn drop(&mut self) {
        self.replica.is_changing_shard.set(false);
    }
}

/// Makes those of the moves that are possible now, and returns the replicas that have moved.
pub async fn move_replicas<E: Env>(shard: &Shard<E>, moves: Vec<Move>) -> Vec<TopicIdPartition> {
    let mut departures: Vec<_> = moves
        .into_iter()
        .filter_map(|planned| Departure::begin(shard, planned))
        .collect();
    let all_ready = async {
        for departure in &departures {
            departure.log.changed().until(|| departure.is_ready()).await;
        }
    };
    race(all_ready, E::sleep(MAX_PAUSE)).await;
    departures.retain(Departure::is_ready);
    ask_controller(shard, &departures).await;
    let moved: Vec<_> = (departures.iter())
        .filter(|departure| confirm(shard, &departure.planned))
        .map(|departure| departure.planned.key)
        .collect();
    shard.meters.balancer_moves.add(moved.len());
    moved
}

/// Asks the controller for the moves, and waits until this node has applied its decision. Until then a move may take
/// effect at any moment, so the leaders must go on refusing producers.
async fn ask_controller<E: Env>(shard: &Shard<E>, departures: &[Departure<E>]) {
    let id = shard.config.node_id;
    let epoch = shard
        .replicas
        .applied_image()
        .nodes
        .get(&id)
        .map(|node| node.epoch);
    let Some(epoch) = epoch.filter(|_| !departures.is_empty()) else {
        return;
    };
    let request = ReportReplicas {
        sender: NodeInEpoch { id, epoch },
        reports: departures.iter().map(Departure::report).collect(),
    };
    // The reply is ignored, because only the metadata shows which moves the controller has made.
    while shard.controller.call(&request).await.is_err() {
        E::sleep(RETRY_PAUSE).await;
    }
}

/// Returns whether the metadata shows the move, and logs it if so.
fn confirm<E: Env>(shard: &Shard<E>, &Move { key, from, to, cpu }: &Move) -> bool {
    let image = shard.metadata.published_image();
    let Some(topic) = image.topic_by_id(key.topic_id) else {
        return false;
    };
    let node = shard.config.node_id;
    let has_moved = topic
        .partition(key.index)
        .is_some_and(|partition| partition.broker_on(node).split() == Some((node, to)));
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
