//! ElectLeaders asks the controller to elect new leaders. In a preferred election, the current leader hands over only
//! once the preferred replica has caught up (`replicas/handover.rs`). The response waits for that handover, up to the
//! request's timeout.

use std::time::{Duration, Instant};

use crate::broker::session::{CloseReason, PARTITION_BYTES, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::ids::PartitionIndex;
use crate::protocol::wire::election_type::PREFERRED;
use crate::protocol::wire::{
    ApiError, ElectLeadersRequest, ElectLeadersResponse, ElectedPartition, ElectedTopic, ErrorCode,
};
use crate::runtime::env::Env;

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The longest wait for a handover, whatever the request's timeout. It equals the default of `replica.lag.time.max.ms`,
/// after which a preferred replica that cannot catch up leaves the ISR.
const LONGEST_WAIT_MS: i32 = 30_000;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: ElectLeadersRequest,
    context: &RequestContext<'_, E>,
) -> Result<ElectLeadersResponse, CloseReason> {
    if request.topic_partitions.is_none() {
        let partitions = shard.metadata.published_image().partition_count;
        context.charge_memory(partitions * PARTITION_BYTES).await?;
    }
    let deadline = E::now() + Duration::from_millis(request.timeout_ms.clamp(0, LONGEST_WAIT_MS) as u64);
    let mut response = match context.call_controller(&request).await {
        Ok(response) => response,
        Err(error) => return Ok(refuse_all(request, error)),
    };
    if request.election_type != PREFERRED {
        return Ok(response);
    }
    for elected in &mut response.replica_election_results {
        for result in elected
            .partition_result
            .iter_mut()
            .filter(|result| !result.error_code.is_error())
        {
            let index = PartitionIndex(result.partition_id);
            let outcome = wait_for_preferred_leader(shard, &elected.topic, index, deadline).await;
            (result.error_code, result.error_message) = ApiError::parts(outcome.err());
        }
    }
    Ok(response)
}

/// Waits until the partition's preferred replica is its leader. Fails if the handover is cancelled or `deadline`
/// passes.
async fn wait_for_preferred_leader<E: Env>(
    shard: &Shard<E>,
    topic: &str,
    index: PartitionIndex,
    deadline: Instant,
) -> Result<(), ApiError> {
    loop {
        let image = shard.metadata.published_image();
        let partition = image.topics.get(topic).and_then(|topic| topic.partition(index));
        let partition = partition.ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)?;
        if partition.leader == partition.replicas[0].node {
            return Ok(());
        } else if partition.successors.is_empty() {
            let reason = "the partition changed while its preferred replica was catching up";
            return Err(ErrorCode::PREFERRED_LEADER_NOT_AVAILABLE.because(reason));
        } else if E::now() >= deadline || shard.lifecycle.is_stopping() {
            let reason = "the preferred replica is still catching up, and will lead once it has";
            return Err(ErrorCode::REQUEST_TIMED_OUT.because(reason));
        }
        E::sleep(POLL_INTERVAL).await;
    }
}

/// Returns a response that fails the request, and each partition that it names, with one error.
pub(super) fn refuse_all(
    request: ElectLeadersRequest,
    ApiError {
        code: error_code,
        reason,
    }: ApiError,
) -> ElectLeadersResponse {
    let refuse = |partition_id| ElectedPartition {
        partition_id,
        error_code,
        error_message: Some(reason.clone()),
    };
    let topics = request
        .topic_partitions
        .into_iter()
        .flatten()
        .map(|requested| ElectedTopic {
            topic: requested.topic,
            partition_result: requested.partitions.into_iter().map(refuse).collect(),
        });
    ElectLeadersResponse {
        throttle_time_ms: 0,
        error_code,
        replica_election_results: topics.collect(),
    }
}
