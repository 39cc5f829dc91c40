//! ListPartitionReassignments: the partitions whose replicas are being moved.

use std::collections::BTreeSet;

use super::{Call, Close};
use crate::env::Env;
use crate::shard::Shard;
use crate::wire::{
    ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse, MovingPartition, MovingTopic,
};

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: ListPartitionReassignmentsRequest,
    _call: &Call<'_, E>,
) -> Result<ListPartitionReassignmentsResponse, Close> {
    let wanted: Option<BTreeSet<_>> = request.topics.as_ref().map(|topics| {
        topics
            .iter()
            .flat_map(|topic| topic.partition_indexes.iter().map(|&index| (topic.name.as_str(), index)))
            .collect()
    });
    let image = shard.image();
    let topics = image.topics.values().filter_map(|topic| {
        let is_wanted = |index| wanted.as_ref().is_none_or(|wanted| wanted.contains(&(&*topic.name, index)));
        let moving = (0..)
            .zip(&topic.partitions)
            .filter(|(index, partition)| partition.is_moving() && is_wanted(*index));
        let partitions = moving.map(|(partition_index, partition)| MovingPartition {
            partition_index,
            replicas: partition.replica_brokers(),
            adding_replicas: partition.brokers_on(&partition.adding),
            removing_replicas: partition.brokers_on(&partition.removing),
        });
        let partitions: Vec<_> = partitions.collect();
        (!partitions.is_empty()).then(|| MovingTopic { name: topic.name.to_string(), partitions })
    });
    Ok(ListPartitionReassignmentsResponse { topics: topics.collect(), ..Default::default() })
}
