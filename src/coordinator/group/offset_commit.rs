//! OffsetCommit and TxnOffsetCommit: checks that the client may commit, and stores its offsets.

use super::offsets::{OFFSET_BYTES, check_partition, find_topic};
use super::record::{Change, CommittedOffset};
use super::{Coordinator, Group, Membership, OperationContext};
use crate::config::Settings;
use crate::metadata::{Image, Topic};
use crate::protocol::ids::PartitionIndex;
use crate::protocol::wire::{
    CommitPartition, CommitTopic, ErrorCode, OffsetCommitRequest, PartitionOutcome, TopicOutcome,
};

/// The first version of OffsetCommit that reports an unknown group as `GROUP_ID_NOT_FOUND`.
const FIRST_WITH_GROUP_NOT_FOUND: i16 = 9;
/// The most that the records of one commit may take, apart from their metadata.
const MAX_COMMIT_BYTES: usize = 32 << 20;

/// Returns an error for every partition of a commit if none of them exists. Returns `None` if any does.
pub fn errors_if_all_partitions_unknown(
    topics: &[CommitTopic],
    version: i16,
    image: &Image,
) -> Option<Vec<TopicOutcome>> {
    let mut outcomes = Vec::new();
    for wanted in topics {
        let topic = find_topic(image, &wanted.name, wanted.topic_id, version);
        let mut partitions = Vec::new();
        for &CommitPartition { partition_index, .. } in &wanted.partitions {
            let Err(error_code) = check_partition(topic, PartitionIndex(partition_index)) else {
                return None;
            };
            partitions.push(PartitionOutcome {
                partition_index,
                error_code,
            });
        }
        outcomes.push(TopicOutcome {
            name: wanted.name.clone(),
            topic_id: wanted.topic_id,
            partitions,
        });
    }
    Some(outcomes)
}

/// Refuses a commit whose records would be too large. Every record repeats the group id, which the request contains
/// only once, so a small request could otherwise produce gigabytes of records.
pub(super) fn check_size(request: &OffsetCommitRequest) -> Result<(), ErrorCode> {
    let count: usize = request.topics.iter().map(|topic| topic.partitions.len()).sum();
    if count * (OFFSET_BYTES + request.group_id.len()) > MAX_COMMIT_BYTES {
        return Err(ErrorCode::INVALID_COMMIT_OFFSET_SIZE);
    }
    Ok(())
}

/// Checks the size of an offset's metadata, and deducts from `free_bytes` what the offset takes beyond the one that it
/// replaces.
pub(super) fn reserve_room(
    commit: &CommitPartition,
    replaced: Option<&CommittedOffset>,
    settings: &Settings,
    free_bytes: &mut usize,
) -> Result<(), ErrorCode> {
    let metadata_bytes = commit.committed_metadata.as_ref().map_or(0, |text| text.len());
    if metadata_bytes > settings.max_offset_metadata_bytes {
        return Err(ErrorCode::OFFSET_METADATA_TOO_LARGE);
    }
    let added_bytes =
        (OFFSET_BYTES + metadata_bytes).saturating_sub(replaced.map_or(0, CommittedOffset::bytes));
    *free_bytes = (free_bytes.checked_sub(added_bytes)).ok_or(ErrorCode::INVALID_COMMIT_OFFSET_SIZE)?;
    Ok(())
}

impl Coordinator {
    /// Stores a request's offsets, and returns a result for each partition. If the context names a producer, the
    /// offsets are pending until that producer's transaction ends.
    pub fn commit_offsets(
        &mut self,
        request: &OffsetCommitRequest,
        version: i16,
        context: &mut OperationContext<'_>,
    ) -> Vec<TopicOutcome> {
        self.with_group(&request.group_id, context, |group, context| {
            let image = context.image;
            let request_check = group
                .check_committer(request, version, context)
                .and(check_size(request));
            let topics = request.topics.iter().map(|wanted| {
                let topic = find_topic(image, &wanted.name, wanted.topic_id, version);
                let partitions = wanted.partitions.iter().map(|partition| {
                    // An unknown partition reports its own error, even if the whole request is refused.
                    let stored =
                        check_partition(topic, PartitionIndex(partition.partition_index)).and_then(|topic| {
                            request_check?;
                            group.store_offset(topic, partition, request.retention_time_ms, context)
                        });
                    let error_code = stored.err().unwrap_or_default();
                    PartitionOutcome {
                        partition_index: partition.partition_index,
                        error_code,
                    }
                });
                TopicOutcome {
                    name: wanted.name.clone(),
                    topic_id: wanted.topic_id,
                    partitions: partitions.collect(),
                }
            });
            topics.collect()
        })
    }
}

impl Group {
    /// Checks that the sender of a commit is a current member, or is allowed to commit without being one.
    fn check_committer(
        &mut self,
        request: &OffsetCommitRequest,
        version: i16,
        context: &mut OperationContext<'_>,
    ) -> Result<(), ErrorCode> {
        let has_no_generation = request.generation_id_or_member_epoch < 0;
        let names_no_member =
            has_no_generation && request.member_id.is_empty() && request.group_instance_id.is_none();
        // A transactional producer that names no member relies on its transactional id alone to fence zombies.
        let is_plain_producer = names_no_member && context.producer_id.is_some();
        // Tools, and consumers that assign their own partitions, may commit while the group has no members.
        let needs_no_member = is_plain_producer || (has_no_generation && !self.has_members());
        let is_blank = self.is_blank();
        match &mut self.membership {
            Membership::Share(_) => Err(ErrorCode::GROUP_ID_NOT_FOUND),
            _ if needs_no_member => Ok(()),
            _ if is_blank && version >= FIRST_WITH_GROUP_NOT_FOUND => Err(ErrorCode::GROUP_ID_NOT_FOUND),
            _ if is_blank => Err(ErrorCode::ILLEGAL_GENERATION),
            Membership::Classic(classic) => classic.check_committer(request, context),
            Membership::Consumer(consumer) => consumer.check_committer(request, version, context),
        }
    }

    /// Stores one partition's offset, if its metadata and the shard's memory are within their limits. A `retention_ms`
    /// of -1 selects the broker's retention time.
    fn store_offset(
        &mut self,
        topic: &Topic,
        commit: &CommitPartition,
        retention_ms: i64,
        context: &mut OperationContext<'_>,
    ) -> Result<(), ErrorCode> {
        let index = PartitionIndex(commit.partition_index);
        // A pending offset is held in addition to the committed one.
        let replaced = (self.offsets.get(&topic.name, index)).filter(|_| context.producer_id.is_none());
        reserve_room(commit, replaced, context.settings, &mut context.free_bytes)?;
        let value = CommittedOffset {
            offset: commit.committed_offset,
            leader_epoch: commit.committed_leader_epoch,
            metadata: commit.committed_metadata.clone().unwrap_or_default(),
            commit_ms: context.wall_ms,
            expire_ms: if retention_ms == -1 {
                -1
            } else {
                context.wall_ms.saturating_add(retention_ms)
            },
            topic_id: topic.id,
        };
        self.emit(
            Change::Offset(topic.name.to_string(), index, Some(value)),
            context,
        );
        Ok(())
    }
}
