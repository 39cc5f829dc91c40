//! ListPartitionReassignments: the partitions whose replicas are being moved.

use std::collections::{BTreeMap, BTreeSet};

use super::Close;
use crate::broker::session::{Call, PARTITION_BYTES};
use crate::broker::state::Shard;
use crate::protocol::wire::{
    ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse, MovingPartition, MovingTopic,
};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: ListPartitionReassignmentsRequest,
    call: &Call<'_, E>,
) -> Result<ListPartitionReassignmentsResponse, Close> {
    if request.topics.is_none() {
        let partitions = shard.metadata.published_image().partition_count;
        call.make_room(partitions * PARTITION_BYTES).await?;
    }
    let mut wanted = BTreeMap::<&str, BTreeSet<i32>>::new();
    for topic in request.topics.iter().flatten() {
        wanted.entry(&topic.name).or_default().extend(&topic.partition_indexes);
    }
    let image = shard.metadata.published_image();
    let topics = image.topics.values().filter_map(|topic| {
        let indexes = wanted.get(&*topic.name);
        let is_wanted = |index| request.topics.is_none() || indexes.is_some_and(|it| it.contains(&index));
        let moving = (0..)
            .zip(&topic.partitions)
            .filter(|(index, partition)| partition.is_reassigning() && is_wanted(*index));
        let partitions = moving.map(|(partition_index, partition)| MovingPartition {
            partition_index,
            replicas: partition.replica_brokers(),
            adding_replicas: partition.brokers_on(&partition.adding_replicas),
            removing_replicas: partition.brokers_on(&partition.removing_replicas),
        });
        let partitions: Vec<_> = partitions.collect();
        (!partitions.is_empty()).then(|| MovingTopic { name: topic.name.to_string(), partitions })
    });
    Ok(ListPartitionReassignmentsResponse { topics: topics.collect(), ..Default::default() })
}
