//! Decides which replica serves a consumer (KIP-392), and whether the consumer's position is valid in that replica's
//! log.

use std::rc::Rc;

use super::FIRST_WITH_FOLLOWER_FETCHING;
use crate::broker::replicas::{LocalTopic, PartitionLookupError};
use crate::broker::session::ClientSession;
use crate::broker::state::Shard;
use crate::protocol::ids::{BrokerId, LeaderEpoch, PartitionIndex};
use crate::protocol::wire::{DivergingEpoch, ErrorCode, FetchPartition};
use crate::runtime::env::Env;
use crate::storage::log::Log;

/// Returns the partition's log if this shard may serve the fetch. A follower may if it is in the ISR, has a lease, and
/// finds the consumer's position valid. Otherwise it sends the consumer to the leader, because its own log may be
/// behind, and an error such as `OFFSET_OUT_OF_RANGE` could be wrong.
#[inline]
pub(super) fn log_to_read<E: Env>(
    shard: &Shard<E>,
    local_topic: &LocalTopic<E>,
    request: &FetchPartition,
    version: i16,
) -> Result<Rc<Log<E>>, PartitionLookupError> {
    // In a Fetch request, any negative leader epoch means that the consumer has none.
    let epoch = request.current_leader_epoch.max(LeaderEpoch::NONE);
    local_topic
        .leader_log(PartitionIndex(request.partition), epoch)
        .or_else(|refusal| {
            let replica = local_topic.replica(PartitionIndex(request.partition), epoch)?;
            let may_serve_as_follower = version >= FIRST_WITH_FOLLOWER_FETCHING
                && replica.state().isr.contains(&shard.config.node_id);
            let log = replica.log().filter(|_| replica.has_lease());
            log.filter(|log| may_serve_as_follower && check_fetch_offset(log, request) == Ok(None))
                .ok_or(refusal)
        })
}

/// Returns an ISR member in the consumer's rack, if this shard is the leader and is in another rack. The member must
/// offer the listener that the consumer uses, and its log must hold the fetch offset. Otherwise the consumer would fail
/// there, come back to the leader, and be sent to the same member again.
#[inline]
pub(super) fn preferred_read_replica<E: Env>(
    shard: &Shard<E>,
    client: &ClientSession<E>,
    local_topic: &LocalTopic<E>,
    request: &FetchPartition,
    rack: &str,
) -> Option<BrokerId> {
    if rack.is_empty() {
        return None;
    }
    let leader = local_topic
        .leader(PartitionIndex(request.partition), LeaderEpoch::NONE)
        .ok()?;
    let image = shard.metadata.borrow_published_image();
    let listener = client.listener(shard);
    let node_in_rack = |node_id| image.nodes.get(&node_id).filter(|node| node.rack == rack);
    if node_in_rack(shard.config.node_id).is_some() {
        return None;
    }
    let partition = leader.replica.state();
    let follower = partition.isr.iter().copied().find(|&node_id| {
        node_in_rack(node_id).is_some_and(|node| node.addresses_for(listener).is_some())
            && leader.replica.follower_holds(node_id, request.fetch_offset)
    })?;
    Some(partition.broker_on(follower))
}

/// Checks the consumer's fetch offset and last fetched epoch against the log. If the consumer has read records that the
/// log does not have, as after an unclean election, this returns the epoch and offset at which the two diverge.
pub(super) fn check_fetch_offset<E: Env>(
    log: &Log<E>,
    request: &FetchPartition,
) -> Result<Option<DivergingEpoch>, ErrorCode> {
    let FetchPartition {
        fetch_offset,
        last_fetched_epoch,
        ..
    } = *request;
    if fetch_offset < log.start_offset() {
        return Err(ErrorCode::OFFSET_OUT_OF_RANGE);
    }
    if last_fetched_epoch > LeaderEpoch::NONE {
        let end = log.epoch_end_for_consumer(last_fetched_epoch);
        let (epoch, end_offset) = end.ok_or(ErrorCode::OFFSET_OUT_OF_RANGE)?;
        if epoch < last_fetched_epoch || end_offset < fetch_offset {
            return Ok(Some(DivergingEpoch { epoch, end_offset }));
        }
    }
    if fetch_offset > log.end_offset() {
        Err(ErrorCode::OFFSET_OUT_OF_RANGE)
    } else {
        Ok(None)
    }
}
