//! Completes what a coordinator knows of a share group's start offsets with what the partitions' leaders know.

use super::leader_requests::ask_leaders;
use super::messages::{DescribeState, ShareState, ShareStateQuery};
use crate::broker::coordinators::GroupRuntime;
use crate::broker::state::Shard;
use crate::coordinator::group::{PartitionStart, ShareTopicStarts};
use crate::protocol::ids::{PartitionIndex, TopicIdPartition};
use crate::protocol::wire::{
    ApiError, ErrorCode, ShareGroupToDescribe, SharePartitionOffset, ShareTopicOffsets,
};
use crate::runtime::env::Env;

/// Describes every partition in which a group has share state. A group of another type has none.
pub async fn describe_all_offsets<E: Env>(
    shard: &Shard<E>,
    runtime: &GroupRuntime<E>,
    group_id: &str,
) -> Result<Vec<ShareTopicOffsets>, ErrorCode> {
    let all = ShareGroupToDescribe {
        group_id: group_id.to_owned(),
        topics: None,
    };
    runtime.loaded().await?;
    let starts = runtime.apply(None, |groups, context| groups.share_starts(&all, context.image))?;
    Ok(describe_offsets(shard, group_id, starts).await)
}

pub async fn describe_offsets<E: Env>(
    shard: &Shard<E>,
    group_id: &str,
    topics: Vec<ShareTopicStarts>,
) -> Vec<ShareTopicOffsets> {
    let mut queries = Vec::new();
    for topic in &topics {
        let at_leaders = (topic.partitions.iter()).filter(|(_, start)| *start == PartitionStart::AtLeader);
        queries.extend(at_leaders.map(|&(index, _)| ShareStateQuery {
            partition: TopicIdPartition {
                topic_id: topic.id,
                index,
            },
            action: DescribeState {}.into(),
        }));
    }
    let mut answers = ask_leaders(shard, group_id, &queries).await.into_iter();
    let mut state_of = |start| match start {
        PartitionStart::AtLeader => answers.next().unwrap_or_default(),
        PartitionStart::Known(start_offset) => ShareState {
            start_offset,
            ..Default::default()
        },
    };
    let described = topics.into_iter().map(|topic| ShareTopicOffsets {
        topic_name: topic.name,
        topic_id: topic.id,
        partitions: (topic.partitions.into_iter())
            .map(|(index, start)| describe_partition(index, state_of(start)))
            .collect(),
    });
    described.collect()
}

fn describe_partition(index: PartitionIndex, state: ShareState) -> SharePartitionOffset {
    let (error_code, error_message) =
        ApiError::parts(state.error_code.is_error().then(|| state.error_code.into()));
    SharePartitionOffset {
        partition_index: index.0,
        start_offset: state.start_offset,
        leader_epoch: state.leader_epoch,
        lag: state.lag,
        error_code,
        error_message,
        in_flight: state.in_flight,
        waiting_dead_letters: state.waiting_dead_letters,
        redeliveries: state.redeliveries,
        dead_letters: state.dead_letters,
    }
}
