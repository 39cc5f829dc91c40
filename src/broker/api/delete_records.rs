//! DeleteRecords: moves a partition's start offset forward, on every replica.
//!
//! Followers store their start lazily, and some may be away. So the controller records the new start before the
//! client is answered, and no later leader can bring the records back.

use std::time::{Duration, Instant};

use super::Close;
use crate::broker::replicas::{OnlineReplica, Role};
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::metadata::controller::{ReplicaReport, ReportReplicas};
use crate::metadata::{INTERNAL_TOPICS, NodeInEpoch, ProtocolVersion};
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::protocol::wire::{
    DeleteRecordsRequest, DeleteRecordsResponse, ErrorCode, PartitionToTrim, TrimmedPartition, TrimmedTopic,
};
use crate::runtime::env::{Env, race};

/// A partition whose leader has moved its own start offset.
struct Deletion<E: Env> {
    leader: OnlineReplica<E>,
    offset: Offset,
}

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: DeleteRecordsRequest,
    _call: &Call<'_, E>,
) -> Result<DeleteRecordsResponse, Close> {
    let deadline = E::now() + Duration::from_millis(request.timeout_ms.max(0) as u64);
    let mut deletions = Vec::new();
    for topic in &request.topics {
        for wanted in &topic.partitions {
            deletions.push(delete_on_leader(shard, &topic.name, wanted).await);
            E::yield_if_needed().await;
        }
    }
    let reports = deletions.iter().flatten().filter_map(|deletion| deletion.report(shard)).collect();
    let has_timed_out = race(tell_controller(shard, reports), E::sleep_until(deadline)).await != Some(true);

    let mut deletions = deletions.into_iter();
    let mut topics = Vec::new();
    for topic in request.topics {
        let mut partitions = Vec::new();
        for (wanted, deletion) in topic.partitions.iter().zip(&mut deletions) {
            let low_watermark = match deletion {
                Err(code) => Err(code),
                Ok(deletion) if deletion.report(shard).is_none() => {
                    deletion.wait_for_followers(deadline).await
                }
                Ok(_) if has_timed_out => Err(ErrorCode::REQUEST_TIMED_OUT),
                // The controller ignores the report of a leader that it has replaced.
                Ok(_) => Err(ErrorCode::NOT_LEADER_OR_FOLLOWER),
            };
            partitions.push(TrimmedPartition {
                partition_index: wanted.partition_index,
                low_watermark: low_watermark.unwrap_or(Offset::NONE),
                error_code: low_watermark.err().unwrap_or_default(),
            });
            E::yield_if_needed().await;
        }
        topics.push(TrimmedTopic { name: topic.name, partitions });
    }
    Ok(DeleteRecordsResponse { throttle_time_ms: 0, topics })
}

async fn delete_on_leader<E: Env>(
    shard: &Shard<E>,
    topic: &str,
    wanted: &PartitionToTrim,
) -> Result<Deletion<E>, ErrorCode> {
    if INTERNAL_TOPICS.contains(&topic) {
        return Err(ErrorCode::INVALID_TOPIC_EXCEPTION);
    }
    let hosted = shard.replicas.topics().named(topic)?;
    let index = wanted.partition_index;
    let leader = hosted.leader(index, LeaderEpoch::NONE).map_err(|refusal| refusal.code)?;
    let log = &leader.log;
    if log.settings().compacts && !log.settings().deletes {
        return Err(ErrorCode::POLICY_VIOLATION);
    }
    let offset = if wanted.offset == Offset::NONE { log.high_watermark() } else { wanted.offset };
    if !(Offset(0)..=log.high_watermark()).contains(&offset) {
        return Err(ErrorCode::OFFSET_OUT_OF_RANGE);
    }
    log.delete_records_before(offset).await.map_err(|error| error.code())?;
    Ok(Deletion { leader, offset })
}

/// Says whether the controller has answered, or had no need to.
async fn tell_controller<E: Env>(shard: &Shard<E>, reports: Vec<ReplicaReport>) -> bool {
    let id = shard.config.node_id;
    let epoch = shard.metadata.published_image().nodes.get(&id).map_or(0, |node| node.epoch);
    reports.is_empty()
        || shard.controller.call(&ReportReplicas { sender: NodeInEpoch { id, epoch }, reports }).await.is_ok()
}

impl<E: Env> Deletion<E> {
    /// What the controller has yet to record. A sole replica has made its start durable by itself, and the metadata
    /// of the first protocol version has no place for it.
    fn report(&self, shard: &Shard<E>) -> Option<ReplicaReport> {
        let (topic_id, index) = self.leader.replica.key;
        let state = self.leader.replica.state();
        let is_needed = state.replicas.len() > 1
            && state.deleted_below < self.offset
            && shard.metadata.published_image().protocol_version > ProtocolVersion::FIRST;
        is_needed.then(|| ReplicaReport {
            topic_id,
            index,
            leader_epoch: state.leader_epoch,
            deleted_below: self.offset,
            ..ReplicaReport::default()
        })
    }

    /// Gives the lowest start offset among the in-sync replicas, once all of them have moved theirs.
    async fn wait_for_followers(&self, deadline: Instant) -> Result<Offset, ErrorCode> {
        let replica = &self.leader.replica;
        let log = &self.leader.log;
        let has_resigned = || self.leader.role() == Role::Follower || !log.is_online();
        let is_everywhere =
            log.progress().until(|| replica.lowest_start(log) >= self.offset || has_resigned());
        race(is_everywhere, E::sleep_until(deadline)).await.ok_or(ErrorCode::REQUEST_TIMED_OUT)?;
        if has_resigned() { Err(ErrorCode::NOT_LEADER_OR_FOLLOWER) } else { Ok(replica.lowest_start(log)) }
    }
}
