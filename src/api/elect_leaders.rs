//! ElectLeaders: the controller decides, and the reply waits until every shard has applied that.

use super::charge::PARTITION_BYTES;
use super::{Call, Close};
use crate::env::Env;
use crate::shard::Shard;
use crate::wire::{ApiError, ElectLeadersRequest, ElectLeadersResponse, ElectedPartition, ElectedTopic};

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: ElectLeadersRequest,
    call: &Call<'_, E>,
) -> Result<ElectLeadersResponse, Close> {
    if request.topic_partitions.is_none() {
        let partitions = shard.image().partition_count;
        call.make_room(partitions * PARTITION_BYTES).await?;
    }
    Ok(shard.control(&request).await.unwrap_or_else(|error| refuse_all(request, error)))
}

pub fn refuse_all(
    request: ElectLeadersRequest,
    ApiError { code: error_code, reason }: ApiError,
) -> ElectLeadersResponse {
    let refuse =
        |partition_id| ElectedPartition { partition_id, error_code, error_message: Some(reason.clone()) };
    let topics = request.topic_partitions.into_iter().flatten().map(|wanted| ElectedTopic {
        topic: wanted.topic,
        partition_result: wanted.partitions.into_iter().map(refuse).collect(),
    });
    ElectLeadersResponse { throttle_time_ms: 0, error_code, replica_election_results: topics.collect() }
}
