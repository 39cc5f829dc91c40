//! DescribeProducers lists the idempotent and transactional producers whose state each partition holds.

use std::collections::{BTreeMap, BTreeSet};

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::metadata::controller::check_topic_name;
use crate::protocol::ids::{LeaderEpoch, PartitionIndex};
use crate::protocol::wire::{
    DescribeProducersRequest, DescribeProducersResponse, ProducersOfPartition, ProducersOfTopic,
};
use crate::runtime::env::Env;

/// The memory that one producer takes in the response and in the response's encoding.
const PRODUCER_BYTES: usize = 96;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DescribeProducersRequest,
    context: &RequestContext<'_, E>,
) -> Result<DescribeProducersResponse, CloseReason> {
    let mut topics = Vec::new();
    // A repeated partition is described only once. Otherwise a small request could ask for a huge response.
    let mut answered = BTreeMap::<_, BTreeSet<_>>::new();
    for requested in &request.topics {
        let mut partitions = Vec::new();
        let name_check = check_topic_name(&requested.name).map_err(|error| error.code);
        let answered = answered.entry(&requested.name).or_default();
        for &partition_index in requested
            .partition_indexes
            .iter()
            .filter(|&&index| answered.insert(index))
        {
            let local_topic = name_check.and_then(|()| shard.replicas.topics().named(&requested.name));
            let log = local_topic.and_then(|local_topic| {
                local_topic.leader_or_follower_log(PartitionIndex(partition_index), LeaderEpoch::NONE)
            });
            let count = log.as_ref().map_or(0, |log| log.producers().count());
            context.charge_memory(count * PRODUCER_BYTES).await?;
            let active_producers = log
                .as_ref()
                .map(|log| log.producers().describe())
                .unwrap_or_default();
            partitions.push(ProducersOfPartition {
                partition_index,
                error_code: log.err().unwrap_or_default(),
                error_message: None,
                active_producers,
            });
            E::yield_if_needed().await;
        }
        topics.push(ProducersOfTopic {
            name: requested.name.clone(),
            partitions,
        });
    }
    Ok(DescribeProducersResponse {
        throttle_time_ms: 0,
        topics,
    })
}
