//! Backs up the progress of share groups, and restores it.
//!
//! A group's coordinator knows in which partitions the group has state, and their leaders have that state. So a restore
//! first sets the start offsets as an operator would, and then gives each leader the records after them that are done.

use std::collections::BTreeMap;

use super::cut::leaders_of;
use super::manifest::{Queue, QueuePartition};
use super::requests::{Retries, call, find_leader};
use super::restore::RestoredTopic;
use super::threads::with_clients;
use super::{BackupError, Result};
use crate::broker::api::backup::{
    ExportShareStateRequest, RestoreShareStateRequest, ShareStateToExport, TopicDescription,
};
use crate::client::{self, Cluster, check};
use crate::coordinator::group::ExportedShareGroup;
use crate::protocol::ids::{BrokerId, Offset, TopicIdPartition, Uuid};
use crate::protocol::wire::{
    AlterShareGroupOffsetsRequest, ErrorCode, SharePartitionToAlter, ShareTopicToAlter,
};
use crate::storage::delivery_state::StoredState;

/// The most states that one request asks a leader for.
const STATES_AT_ONCE: usize = 500;

impl Queue {
    /// Drops the partitions that the backup lacks, and whatever the others say of offsets beyond their `ends`.
    /// Returns whether any partition is left.
    pub fn cut_at(&mut self, ends: &BTreeMap<TopicIdPartition, Offset>) -> bool {
        self.partitions.retain_mut(|QueuePartition { partition, state }| {
            let end = ends.get(partition);
            end.inspect(|&&end| state.forget_from(end)).is_some()
        });
        !self.partitions.is_empty()
    }
}

/// Reads the state of `groups` in `topics` from the partitions' leaders.
pub(super) fn read_queues(
    cluster: &mut Cluster,
    groups: Vec<ExportedShareGroup>,
    topics: &[&TopicDescription],
) -> client::Result<Vec<Queue>> {
    if groups.is_empty() {
        return Ok(Vec::new());
    }
    let leaders = topics.iter().map(|topic| leaders_of(topic));
    let leaders = BTreeMap::from_iter(leaders.collect::<client::Result<Vec<_>>>()?.concat());
    let mut queues = Vec::from_iter(groups.iter().map(queue_as_coordinator_knows_it));
    let mut by_leader = BTreeMap::<BrokerId, Vec<_>>::new();
    for (group, queue) in groups.iter().zip(&mut queues) {
        for (exported, known) in group.partitions.iter().zip(&mut queue.partitions) {
            if let Some(&leader) = leaders.get(&exported.partition).filter(|_| exported.is_at_leader) {
                by_leader.entry(leader).or_default().push((&*group.id, known));
            }
        }
    }
    for (leader, mut led) in by_leader {
        for wanted in led.chunks_mut(STATES_AT_ONCE) {
            read_states(cluster, leader, wanted)?;
        }
    }
    Ok(queues)
}

fn queue_as_coordinator_knows_it(group: &ExportedShareGroup) -> Queue {
    let partitions = group.partitions.iter().map(|exported| {
        let is_started = exported.start_offset != Offset::NONE;
        // A group that has yet to apply `share.auto.offset.reset` was given the partition at its end.
        let start_offset = if is_started {
            exported.start_offset
        } else {
            Offset(i64::MAX)
        };
        QueuePartition {
            partition: exported.partition,
            state: StoredState {
                is_started,
                start_offset,
                ..StoredState::default()
            },
        }
    });
    Queue {
        group_id: group.id.clone(),
        partitions: partitions.collect(),
    }
}

/// Replaces the state of each group in each partition with the one that `leader` has, if it has one.
fn read_states(
    cluster: &mut Cluster,
    leader: BrokerId,
    wanted: &mut [(&str, &mut QueuePartition)],
) -> client::Result<()> {
    let queries = wanted.iter().map(|(group_id, known)| ShareStateToExport {
        group_id: (*group_id).to_owned(),
        partition: known.partition,
    });
    let request = ExportShareStateRequest {
        queries: queries.collect(),
    };
    let broker = cluster.broker(leader)?;
    let response = call(broker, &request)?;
    check(response.error_code, None, || {
        format!("read the share groups of broker {leader}")
    })?;
    if response.states.len() != wanted.len() {
        return Err(broker.protocol_error("left a share group out of its answer".to_owned()));
    }
    for ((_, known), found) in wanted.iter_mut().zip(response.states) {
        let Some(found) = found else { continue };
        known.state = StoredState::decode(&found.value)
            .map_err(|error| broker.protocol_error(format!("sent an unreadable share state: {error}")))?;
        known.state.forget_from(found.valid_below);
    }
    Ok(())
}

/// Restores the groups' progress in `topics`, whose logs must be filled. Returns the number of groups that have some.
pub(super) fn restore_queues(
    cluster: &Cluster,
    queues: &[Queue],
    topics: &[RestoredTopic<'_>],
) -> Result<usize> {
    let by_source_id: BTreeMap<Uuid, _> = topics.iter().map(|topic| (topic.source.id, topic)).collect();
    let restored = queues.iter().map(|queue| {
        let partitions = queue.partitions.iter();
        let in_topics = partitions.filter_map(|it| Some((*by_source_id.get(&it.partition.topic_id)?, it)));
        (&*queue.group_id, Vec::from_iter(in_topics))
    });
    let restored = Vec::from_iter(restored.filter(|(_, partitions)| !partitions.is_empty()));
    with_clients(cluster, &restored, |cluster, (group_id, partitions)| {
        Retries::run(cluster, |cluster, _| {
            set_start_offsets(cluster, group_id, partitions)
        })?;
        // A state that is only a start offset is complete now.
        let mut unfinished =
            (partitions.iter()).filter(|(_, it)| !it.state.is_started || !it.state.ranges.is_empty());
        unfinished.try_for_each(|(topic, partition)| {
            Retries::run(cluster, |cluster, _| {
                Ok(restore_state(cluster, group_id, topic, partition)?)
            })
        })
    })?;
    Ok(restored.len())
}

fn set_start_offsets(
    cluster: &mut Cluster,
    group_id: &str,
    partitions: &[(&RestoredTopic<'_>, &QueuePartition)],
) -> Result<()> {
    let by_topic = partitions.chunk_by(|(left, _), (right, _)| left.id == right.id);
    let topics = by_topic.map(|partitions| ShareTopicToAlter {
        topic_name: partitions[0].0.name.to_owned(),
        partitions: Vec::from_iter(partitions.iter().map(|(_, it)| SharePartitionToAlter {
            partition_index: it.partition.index.0,
            start_offset: it.state.start_offset,
        })),
    });
    let request = AlterShareGroupOffsetsRequest {
        group_id: group_id.to_owned(),
        topics: topics.collect(),
    };
    let altered = cluster.with_coordinator(group_id, |coordinator| {
        let response = coordinator.call(&request)?;
        let action = || format!("restore the offsets of share group {group_id}");
        check(response.error_code, response.error_message.as_deref(), action)?;
        let mut partitions = response.responses.iter().flat_map(|topic| &topic.partitions);
        partitions.try_for_each(|it| check(it.error_code, it.error_message.as_deref(), action))
    });
    match altered {
        Err(error) if error.code() == Some(ErrorCode::NON_EMPTY_GROUP) => Err(BackupError::Refused(format!(
            "cannot restore the offsets of share group {group_id} while it has members; stop them and run the command \
             again, or pass --no-offsets"
        ))),
        altered => Ok(altered?),
    }
}

fn restore_state(
    cluster: &mut Cluster,
    group_id: &str,
    topic: &RestoredTopic<'_>,
    source: &QueuePartition,
) -> client::Result<()> {
    let index = source.partition.index;
    let request = RestoreShareStateRequest {
        group_id: group_id.to_owned(),
        partition: TopicIdPartition {
            topic_id: topic.id,
            index,
        },
        state: source.state.clone(),
    };
    let leader = find_leader(cluster, topic.name, request.partition)?;
    let response = call(cluster.broker(leader)?, &request)?;
    check(response.error_code, response.error_message.as_deref(), || {
        format!("restore share group {group_id} in {}-{index}", topic.name)
    })
}
