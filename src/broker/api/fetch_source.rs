//! Which replica serves a consumer's fetch, and whether the consumer's place fits its log.

use std::rc::Rc;

use crate::broker::replicas::{LocalTopic, Refusal};
use crate::broker::session::{Peer, Rights};
use crate::broker::state::{Shard, TopicKey};
use crate::protocol::ids::{BrokerId, LeaderEpoch};
use crate::protocol::wire::{DivergingEpoch, ErrorCode, FetchPartition};
use crate::runtime::env::Env;
use crate::security::acl::Operation;
use crate::storage::log::Log;

const FIRST_FROM_FOLLOWERS: i16 = 11;

#[inline]
pub fn readable<E: Env>(
    shard: &Shard<E>,
    rights: &Rights<'_>,
    key: &TopicKey,
) -> Result<Rc<LocalTopic<E>>, ErrorCode> {
    match key {
        TopicKey::Id(id) => rights
            .need_on_topic(Operation::Read, "", Some(*id))
            .and_then(|()| shard.replicas.topics().with_id(*id)),
        TopicKey::Name(name) => rights
            .need_on_topic(Operation::Read, name, None)
            .and_then(|()| shard.replicas.topics().named(name)),
    }
}

/// The log to read. A follower serves what it can, and leaves every doubt to the leader.
#[inline]
pub fn log_for<E: Env>(
    shard: &Shard<E>,
    hosted: &LocalTopic<E>,
    request: &FetchPartition,
    version: i16,
) -> Result<Rc<Log<E>>, Refusal> {
    // In a fetch, every negative epoch stands for none.
    let epoch = request.current_leader_epoch.max(LeaderEpoch::NONE);
    hosted.log(request.partition, epoch).or_else(|refusal| {
        let replica = hosted.replica(request.partition, epoch)?;
        let is_in_sync =
            version >= FIRST_FROM_FOLLOWERS && replica.state().isr.contains(&shard.config.node_id);
        let log = replica.log().filter(|_| replica.has_lease());
        log.filter(|log| is_in_sync && divergence(log, request) == Ok(None)).ok_or(refusal)
    })
}

/// An in-sync follower in the consumer's rack, if the leader is in another. It must have the consumer's listener
/// and offset, or the consumer would come back and be sent there again.
#[inline]
pub fn nearer_replica<E: Env>(
    shard: &Shard<E>,
    peer: &Peer<E>,
    hosted: &LocalTopic<E>,
    request: &FetchPartition,
    rack: &str,
) -> Option<BrokerId> {
    if rack.is_empty() {
        return None;
    }
    let leader = hosted.leader(request.partition, LeaderEpoch::NONE).ok()?;
    let image = shard.metadata.borrow_published_image();
    let door = &shard.config.security.listeners[peer.door];
    let in_rack = |node| image.nodes.get(&node).filter(|node| node.rack == rack);
    if in_rack(shard.config.node_id).is_some() {
        return None;
    }
    let partition = leader.replica.state();
    let near = partition.isr.iter().copied().find(|&node| {
        in_rack(node).is_some_and(|node| node.addresses_for(door).is_some())
            && leader.replica.follower_holds(node, request.fetch_offset)
    })?;
    Some(partition.broker_on(near))
}

/// Checks a reader's place against the log. It gives where their histories part, if they do.
pub fn divergence<E: Env>(
    log: &Log<E>,
    request: &FetchPartition,
) -> Result<Option<DivergingEpoch>, ErrorCode> {
    let FetchPartition { fetch_offset, last_fetched_epoch, .. } = *request;
    if fetch_offset < log.start_offset() {
        return Err(ErrorCode::OFFSET_OUT_OF_RANGE);
    }
    if last_fetched_epoch > LeaderEpoch::NONE {
        let end = log.epochs().end_of(last_fetched_epoch, log.end_offset());
        let (epoch, end_offset) = end.ok_or(ErrorCode::OFFSET_OUT_OF_RANGE)?;
        if epoch < last_fetched_epoch || end_offset < fetch_offset {
            return Ok(Some(DivergingEpoch { epoch, end_offset }));
        }
    }
    if fetch_offset > log.end_offset() { Err(ErrorCode::OFFSET_OUT_OF_RANGE) } else { Ok(None) }
}
