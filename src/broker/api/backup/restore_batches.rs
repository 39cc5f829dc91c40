//! RestoreBatches appends a backup's batches, at their own offsets, to a partition that is being restored. Followers copy
//! them like any others.

use std::time::{Duration, Instant};

use super::{RestoreBatchesRequest, RestoreBatchesResponse};
use crate::broker::api::delete_records::trim;
use crate::broker::replicas::{OnlineReplica, Role};
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::metadata::controller::RESTORED_PRODUCER_BIT;
use crate::protocol::batch::{BatchError, Header, Marker, batches};
use crate::protocol::ids::{Offset, ProducerId, ProducerIdAndEpoch, TopicIdPartition};
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::runtime::env::{Env, race};

/// How long a request waits for the other replicas and for the controller.
const TIMEOUT: Duration = Duration::from_secs(20);

pub async fn handle<E: Env>(
    shard: &Shard<E>,
    request: RestoreBatchesRequest,
    _context: &RequestContext<'_, E>,
) -> Result<RestoreBatchesResponse, CloseReason> {
    let result = restore(shard, request).await;
    let end = result.as_ref().map_or(Offset::NONE, |end| *end);
    let (error_code, error_message) = ApiError::parts(result.err());
    Ok(RestoreBatchesResponse {
        error_code,
        error_message,
        end,
    })
}

async fn restore<E: Env>(shard: &Shard<E>, request: RestoreBatchesRequest) -> Result<Offset, ApiError> {
    let deadline = E::now() + TIMEOUT;
    let mut leader = find_leader(shard, request.partition)?;
    let mut parsed_bytes = 0;
    for batch in batches(&request.batches) {
        let (header, batch) = batch?;
        append(&leader, header, batch)?;
        parsed_bytes += batch.len();
        E::yield_if_needed().await;
        leader = find_leader(shard, request.partition)?;
    }
    if parsed_bytes != request.batches.len() {
        return Err(BatchError::Invalid("the last batch is incomplete").into());
    }
    if request.final_start.is_some() {
        abort_open_transactions(&leader)?;
    }
    leader.log.forget_idle_producers();
    let end = wait_for_commit(&leader, deadline).await?;
    if let Some(start) = request.final_start.filter(|start| *start > Offset(0)) {
        trim(shard, leader, start, deadline).await?;
    }
    Ok(end)
}

/// Returns the partition's replica, if its topic is being restored and this shard can append to it now.
fn find_leader<E: Env>(shard: &Shard<E>, partition: TopicIdPartition) -> Result<OnlineReplica<E>, ApiError> {
    let local_topic = shard.replicas.topics().with_id(partition.topic_id)?;
    if !local_topic.topic.is_being_restored() {
        return Err(ErrorCode::INVALID_REQUEST.because("the topic is not being restored"));
    }
    let leader = (shard.replicas.topics().replica(partition))
        .filter(|replica| replica.has_lease() && !replica.refuses_producers())
        .and_then(|replica| replica.online())
        .ok_or(ErrorCode::NOT_LEADER_OR_FOLLOWER)?;
    // An accepted loss leaves empty batches in place of records, and a restore would take those for its own.
    if (leader.replica.state().unclean_election).is_some_and(|election| election.is_loss_accepted) {
        let reason =
            "the partition has lost records during the restore, so delete the topic and restore it again";
        return Err(ErrorCode::POLICY_VIOLATION.because(reason));
    }
    match leader.role() {
        Role::Follower => Err(ErrorCode::NOT_LEADER_OR_FOLLOWER.into()),
        Role::LeaderUnderMinIsr => Err(ErrorCode::NOT_ENOUGH_REPLICAS.into()),
        Role::Leader | Role::SoleReplica => Ok(leader),
    }
}

/// Appends one batch, unless an earlier attempt has.
fn append<E: Env>(leader: &OnlineReplica<E>, header: Header, batch: &[u8]) -> Result<(), ApiError> {
    let end = leader.log.end_offset();
    if !header.checksum_matches(batch) {
        return Err(BatchError::Checksum.into());
    }
    if header.last_offset_delta < 0 {
        return Err(BatchError::Invalid("the batch covers no offset").into());
    }
    if header.next_offset() <= end {
        return Ok(());
    }
    if header.base_offset != end {
        let reason = format!(
            "the batch starts at offset {}, and the log ends at {end}",
            header.base_offset
        );
        return Err(ErrorCode::OFFSET_OUT_OF_RANGE.because(reason));
    }
    if leader.log.storage().disk_budget.is_used_up() {
        return Err(ErrorCode::KAFKA_STORAGE_ERROR.because("the broker's disk is nearly full"));
    }
    let body = &batch[Header::LEN..];
    leader
        .log
        .append_internal(with_restored_producer(header, body), body)?;
    Ok(())
}

/// Moves a batch's producer id out of the range that clusters hand out. A live producer with the same id would otherwise
/// be fenced by the restored batches, or have a new batch taken for a retry of one of them.
fn with_restored_producer(header: Header, body: &[u8]) -> Header {
    if !header.has_producer() {
        return header;
    }
    let producer_id = ProducerId(header.producer_id.0 | RESTORED_PRODUCER_BIT);
    Header {
        producer_id,
        ..header
    }
    .checksummed(body)
}

/// Aborts the transactions that were open at the backup's cut.
fn abort_open_transactions<E: Env>(leader: &OnlineReplica<E>) -> Result<(), ApiError> {
    let abort = Marker {
        commits: false,
        coordinator_epoch: -1,
    };
    let open: Vec<_> = leader.log.producers().transactions.open().copied().collect();
    for transaction in open {
        let producer = ProducerIdAndEpoch::new(transaction.producer_id, transaction.epoch);
        leader.append_marker(producer, abort, Offset::NONE)?;
    }
    Ok(())
}

/// Waits until the whole log is committed, and returns its end.
async fn wait_for_commit<E: Env>(leader: &OnlineReplica<E>, deadline: Instant) -> Result<Offset, ErrorCode> {
    let required = leader.required_offset(leader.log.end_offset(), true);
    let is_decided = || leader.ack_status(required).is_some();
    race(leader.log.changed().until(is_decided), E::sleep_until(deadline)).await;
    match leader.ack_status(required) {
        Some(ErrorCode::NONE) => Ok(required.end),
        status => Err(status.unwrap_or(ErrorCode::REQUEST_TIMED_OUT)),
    }
}
