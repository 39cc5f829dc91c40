//! Writes a transaction's markers into the partitions that the shard leads.

use crate::broker::replicas::{Claim, OnlineReplica, Role};
use crate::broker::rpc::TIMEOUT;
use crate::broker::rpc::messages::{Marked, Markers, Outcome};
use crate::broker::state::Shard;
use crate::metadata::OFFSETS_TOPIC;
use crate::protocol::batch::Marker;
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::{Env, race};
use crate::storage::log::Seal;

/// A partition's code is `NONE` only once its marker is committed.
pub(in crate::broker) async fn write_all<E: Env>(shard: &Shard<E>, markers: Markers) -> Outcome {
    let mut written = Vec::new();
    for &partition in &markers.partitions {
        written.push(write(shard, &markers, partition, None).await);
        E::yield_if_needed().await;
    }
    let deadline = E::now() + TIMEOUT / 2;
    let mut codes = Vec::new();
    for outcome in written {
        codes.push(match outcome {
            Ok((leader, claim)) => {
                race(
                    leader.log.progress().until(|| leader.outcome(claim).is_some()),
                    E::sleep_until(deadline),
                )
                .await;
                leader.outcome(claim).unwrap_or(ErrorCode::REQUEST_TIMED_OUT)
            }
            Err(code) => code,
        });
    }
    Outcome { codes, ..Outcome::default() }
}

/// Appends one marker, if given a `seal` then only while that holds.
pub(in crate::broker) async fn write<E: Env>(
    shard: &Shard<E>,
    markers: &Markers,
    partition: Marked,
    seal: Option<Seal>,
) -> Result<(OnlineReplica<E>, Claim), ErrorCode> {
    let &Markers { producer_id, epoch, commits, coordinator_epoch, decision, .. } = markers;
    let hosted = shard.replicas.topics().with_id(partition.topic_id)?;
    let groups = (*hosted.topic.name == *OFFSETS_TOPIC)
        .then(|| shard.coordinators.groups.runtime_at(partition.index as usize))
        .transpose()?;
    if let Some(groups) = &groups {
        groups.loaded().await?;
        // It fails if the coordinator has resigned. Its successor may be loading, and would miss the marker.
        groups.apply(None, |_, _| ())?;
    }
    let leader = hosted.leader(partition.index, partition.leader_epoch).map_err(|refusal| refusal.code)?;
    if leader.role() == Role::ShortLeader {
        return Err(ErrorCode::NOT_ENOUGH_REPLICAS);
    } else if seal.is_some_and(|seal| seal != leader.log.seal_of(producer_id)) {
        return Err(ErrorCode::INVALID_TXN_STATE);
    }
    if leader.append_marker((producer_id, epoch), Marker { commits, coordinator_epoch }, decision)?
        && let Some(groups) = groups
    {
        groups.apply(None, |groups, turn| groups.end_transaction(producer_id, commits, turn))?;
    }
    let claim = leader.claim(leader.log.end_offset(), true);
    Ok((leader, claim))
}
