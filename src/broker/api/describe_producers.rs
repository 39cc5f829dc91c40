//! DescribeProducers: the idempotent and transactional producers that each partition remembers.

use std::collections::{BTreeMap, BTreeSet};

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::metadata::controller::check_topic_name;
use crate::protocol::ids::LeaderEpoch;
use crate::protocol::wire::{
    DescribeProducersRequest, DescribeProducersResponse, ProducersOfPartition, ProducersOfTopic,
};
use crate::runtime::env::Env;

/// In the reply and in its encoding.
const PRODUCER_BYTES: usize = 96;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: DescribeProducersRequest,
    call: &Call<'_, E>,
) -> Result<DescribeProducersResponse, Close> {
    // Each partition is answered once, so that a small request cannot ask for a huge reply.
    let mut topics = Vec::new();
    let mut answered = BTreeMap::<_, BTreeSet<_>>::new();
    for wanted in &request.topics {
        let mut partitions = Vec::new();
        let is_valid = check_topic_name(&wanted.name).map_err(|error| error.code);
        let answered = answered.entry(&wanted.name).or_default();
        for &partition_index in wanted.partition_indexes.iter().filter(|&&index| answered.insert(index)) {
            let hosted = is_valid.and_then(|()| shard.replicas.topics().named(&wanted.name));
            let log = hosted.and_then(|it| it.any_log(partition_index, LeaderEpoch::NONE));
            let count = log.as_ref().map_or(0, |log| log.producers().count());
            call.make_room(count * PRODUCER_BYTES).await?;
            let active_producers = log.as_ref().map(|log| log.producers().describe()).unwrap_or_default();
            partitions.push(ProducersOfPartition {
                partition_index,
                error_code: log.err().unwrap_or_default(),
                error_message: None,
                active_producers,
            });
            E::yield_if_needed().await;
        }
        topics.push(ProducersOfTopic { name: wanted.name.clone(), partitions });
    }
    Ok(DescribeProducersResponse { throttle_time_ms: 0, topics })
}
