//! Evens out the load of a node's shards, by moving replicas between them. Such a move copies nothing.
//!
//! In each round, shard 0 has every shard measure itself (`meter.rs`). It gives the results to the [`Policy`], and has
//! the shards that are too busy give up the replicas that the policy names (`mover.rs`).

mod meter;
mod mover;
mod plan;
mod policy;
#[cfg(test)]
mod tests;

use std::time::Duration;

use futures_util::future::join_all;

use self::meter::LoadMeter;
use self::policy::Policy;
use crate::broker::state::{Phase, Shard};
use crate::net::rpc::{ReplyTo, reply_channel};
use crate::protocol::ids::{ShardId, TopicIdPartition};
use crate::runtime::env::Env;

/// The most replicas that move in one change of the metadata. Their clients wait until all of their logs have been
/// closed and opened again.
const MOVES_AT_ONCE: usize = 32;

/// A request from the balancer to one of its node's shards.
pub enum BalancerRequest {
    /// Asks for the shard's load since the previous such request.
    Measure(ReplyTo<ShardLoad>),
    /// Asks the shard to give replicas up. The reply names those that have moved.
    Move(Vec<Move>, ReplyTo<Vec<TopicIdPartition>>),
}

/// The load of one shard in one round. The figures are shares of the round's length, so 1.0 is a whole core.
#[derive(Clone, Debug, Default)]
pub struct ShardLoad {
    /// The CPU time of the shard's thread, and of the jobs that it gave to its helper threads.
    pub cpu: f64,
    /// The time for which the shard was not idle, which includes waiting for its core.
    pub busy: f64,
    /// The CPU time of the whole process.
    pub process_cpu: f64,
    /// The busiest of the replicas that had traffic.
    pub replicas: Vec<ReplicaLoad>,
}

#[derive(Clone, Copy, Debug)]
pub struct ReplicaLoad {
    pub key: TopicIdPartition,
    /// The estimated part of [`ShardLoad::cpu`] that this replica caused.
    pub cpu: f64,
    pub may_move: bool,
}

/// The move of a replica to another shard of its node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Move {
    pub key: TopicIdPartition,
    pub from: ShardId,
    pub to: ShardId,
    /// The share of a core that the replica is estimated to use.
    pub cpu: f64,
}

/// Answers the balancer's requests, one at a time. Every shard runs this.
pub async fn serve_balancer_requests<E: Env>(shard: &Shard<E>, requests: flume::Receiver<BalancerRequest>) {
    shard.lifecycle.reached(Phase::Serving).await;
    let mut meter = LoadMeter::new::<E>();
    while let Ok(request) = E::await_other_thread(requests.recv_async()).await {
        match request {
            BalancerRequest::Measure(reply_to) => reply_to.send(meter.measure(shard).await),
            BalancerRequest::Move(moves, reply_to) => reply_to.send(mover::move_replicas(shard, moves).await),
        }
    }
}

/// Runs the balancer. `shards` reaches the node's shards by shard id, and is empty on every shard but shard 0.
///
/// The shards are measured even if nothing may move, because that also updates the replicas' rates of traffic.
pub async fn run_balancer<E: Env>(shard: &Shard<E>, shards: Vec<flume::Sender<BalancerRequest>>) {
    if shards.is_empty() {
        return;
    }
    let settings = &shard.config.settings;
    let mut policy = Policy::new(f64::from(settings.balance_busy_percent) / 100.0);
    shard.lifecycle.reached(Phase::Serving).await;
    loop {
        E::sleep(Duration::from_millis(settings.balance_interval_ms)).await;
        let loads = join_all(shards.iter().map(|to| ask::<E, _>(to, BalancerRequest::Measure))).await;
        let has_controller = shard.quorum.get().is_some_and(|quorum| quorum.leader.is_some());
        if settings.balances_shards
            && shards.len() > 1
            && has_controller
            && let Some(mut loads) = loads.into_iter().collect::<Option<Vec<_>>>()
        {
            meter::count_other_threads_as_busy(&mut loads);
            // With thousands of busy replicas on each of many shards, the decision takes milliseconds.
            let moves;
            (moves, policy) = E::offload(move || (policy.next_round(loads), policy)).await;
            policy.hold(execute::<E>(&moves, &shards).await);
        }
    }
}

/// Has the shards make the moves, a few at a time. Returns the replicas that have moved.
async fn execute<E: Env>(moves: &[Move], shards: &[flume::Sender<BalancerRequest>]) -> Vec<TopicIdPartition> {
    let mut moved = Vec::new();
    let by_shard = moves.chunk_by(|a, b| a.from == b.from);
    for few in by_shard.flat_map(|of_shard| of_shard.chunks(MOVES_AT_ONCE)) {
        let request = |reply_to| BalancerRequest::Move(few.to_vec(), reply_to);
        moved.extend(
            ask::<E, _>(&shards[usize::from(few[0].from.0)], request)
                .await
                .unwrap_or_default(),
        );
    }
    moved
}

/// Sends a request to a shard and returns its reply, or `None` if the shard has stopped.
async fn ask<E: Env, R>(
    shard: &flume::Sender<BalancerRequest>,
    request: impl FnOnce(ReplyTo<R>) -> BalancerRequest,
) -> Option<R> {
    let (reply_to, reply) = reply_channel();
    E::await_other_thread(async {
        shard.send_async(request(reply_to)).await.ok()?;
        reply.await
    })
    .await
}
