//! DescribeShareGroupOffsets tells where share groups stand in their partitions, and how many records they have left.
//! The group's coordinator knows the partitions, and asks their leaders for the rest.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::share_groups::{DescribeState, ShareState, ShareStateQuery, ask_leaders};
use crate::broker::state::Shard;
use crate::coordinator::group::{PartitionStart, ShareTopicStarts};
use crate::protocol::ids::{PartitionIndex, TopicIdPartition};
use crate::protocol::wire::{
    ApiError, DescribeShareGroupOffsetsRequest, DescribeShareGroupOffsetsResponse, ShareGroupOffsets,
    SharePartitionOffset, ShareTopicOffsets,
};
use crate::runtime::env::Env;
use crate::util::lists::distinct;

/// The memory for one partition's query, its answer, its part of the response and the encoding of that.
const PARTITION_BYTES: usize = 384;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DescribeShareGroupOffsetsRequest,
    context: &RequestContext<'_, E>,
) -> Result<DescribeShareGroupOffsetsResponse, CloseReason> {
    let mut response = DescribeShareGroupOffsetsResponse::default();
    for wanted in distinct(&request.groups, |group| &group.group_id) {
        let id = &wanted.group_id;
        let starts =
            (shard.coordinators.groups).run(id, |groups, context| groups.share_starts(wanted, context.image));
        let (topics, error) = match starts.await {
            Ok(starts) => {
                let count: usize = starts.iter().map(|topic| 1 + topic.partitions.len()).sum();
                context.charge_memory(count * PARTITION_BYTES).await?;
                (describe_topics(shard, id, starts).await, None)
            }
            Err(code) => (Vec::new(), Some(code.into())),
        };
        let (error_code, error_message) = ApiError::parts(error);
        response.groups.push(ShareGroupOffsets {
            group_id: id.clone(),
            topics,
            error_code,
            error_message,
        });
        E::yield_if_needed().await;
    }
    Ok(response)
}

async fn describe_topics<E: Env>(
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
