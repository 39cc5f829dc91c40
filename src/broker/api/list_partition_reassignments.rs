//! ListPartitionReassignments lists the partitions whose replicas are being reassigned.

use std::collections::{BTreeMap, BTreeSet};

use crate::broker::session::{CloseReason, PARTITION_BYTES, RequestContext};
use crate::broker::state::Shard;
use crate::metadata::Partition;
use crate::protocol::wire::{
    ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse, MovingPartition, MovingTopic,
};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: ListPartitionReassignmentsRequest,
    context: &RequestContext<'_, E>,
) -> Result<ListPartitionReassignmentsResponse, CloseReason> {
    if request.topics.is_none() {
        let partitions = shard.metadata.published_image().partition_count;
        context.charge_memory(partitions * PARTITION_BYTES).await?;
    }
    let mut requested = BTreeMap::<&str, BTreeSet<i32>>::new();
    for topic in request.topics.iter().flatten() {
        requested
            .entry(&topic.name)
            .or_default()
            .extend(&topic.partition_indexes);
    }
    let image = shard.metadata.published_image();
    let topics = image.topics.values().filter_map(|topic| {
        let indexes = requested.get(&*topic.name);
        let is_requested =
            |index| request.topics.is_none() || indexes.is_some_and(|indexes| indexes.contains(&index));
        let moving = (0..)
            .zip(&topic.partitions)
            .filter(|(index, partition)| partition.is_reassigning() && is_requested(*index));
        let partitions = moving.map(|(index, partition)| describe(index, partition));
        let partitions: Vec<_> = partitions.collect();
        (!partitions.is_empty()).then(|| MovingTopic {
            name: topic.name.to_string(),
            partitions,
        })
    });
    Ok(ListPartitionReassignmentsResponse {
        topics: topics.collect(),
        ..Default::default()
    })
}

fn describe(partition_index: i32, partition: &Partition) -> MovingPartition {
    let mut replicas: Vec<_> = partition
        .target_replicas()
        .map(|replica| replica.broker())
        .collect();
    let mut adding_replicas = partition.brokers_on(&partition.adding_replicas);
    let mut removing_replicas = partition.brokers_on(&partition.removing_replicas);
    // To a client, a leader that moves to another shard leaves one broker for another.
    if let Some(to) = partition.shard_move {
        adding_replicas.retain(|&broker| broker != partition.broker_on(to.node));
        adding_replicas.push(to.broker());
        removing_replicas.push(partition.broker_on(to.node));
    }
    replicas.extend(&removing_replicas);
    MovingPartition {
        partition_index,
        replicas,
        adding_replicas,
        removing_replicas,
    }
}
