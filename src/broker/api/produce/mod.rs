//! Produce appends one batch to each of the request's partitions.
//!
//! The handler does not wait for its batches to reach the disk or the followers. It leaves its response in the
//! connection's [`ResponseQueue`], which sends it once the batches can be acknowledged.

mod append;
mod transaction;
mod validation;

use std::time::Duration;

use self::append::Appender;
use self::transaction::verify_transaction;
use crate::broker::session::{CloseReason, PendingAppend, Quota, ResponseQueue, decode_request};
use crate::broker::state::Shard;
use crate::protocol::wire::{ErrorCode, ProduceRequest, ProduceResponse, RequestHeader};
use crate::runtime::env::Env;
use crate::security::quotas::QuotaKind;

/// The oldest supported version. Older ones carry the record formats 0 and 1.
const FIRST_VERSION: i16 = 3;
const FIRST_WITH_STORAGE_ERROR: i16 = 4;
const FIRST_WITH_ZSTD: i16 = 7;
pub const FIRST_WITH_TOPIC_IDS: i16 = 13;

const ACKS_NONE: i16 = 0;
const ACKS_ALL: i16 = -1;

/// If a request has more topics, partitions and record errors than this, its buffers are freed and not reused.
const MAX_KEPT_ELEMENTS: usize = 1024;

/// The buffers of a Produce request. They are reused for the next one, so that a steady producer causes no allocation.
pub struct ProduceState<E: Env> {
    request: ProduceRequest,
    response: ProduceResponse,
    pending_appends: Vec<PendingAppend<E>>,
}

impl<E: Env> Default for ProduceState<E> {
    fn default() -> Self {
        Self {
            request: Default::default(),
            response: Default::default(),
            pending_appends: Vec::new(),
        }
    }
}

/// Handles the Produce request in `frame`, and queues its response.
pub async fn produce<E: Env>(
    shard: &Shard<E>,
    header: RequestHeader,
    frame: &[u8],
    state: &mut ProduceState<E>,
    response_queue: &mut ResponseQueue<'_, E>,
) -> Result<(), CloseReason> {
    let client = response_queue.client;
    decode_request(shard, client, header, frame, &mut state.request).await?;
    shard.counters.produce_requests.add(1);
    shard.counters.produce_bytes.add(frame.len());

    let quota = wait_for_quota(shard, frame, response_queue).await?;
    let transaction = verify_transaction(shard, client, &state.request, frame, header.version).await;

    let mut appender = Appender::new(
        shard,
        &state.request,
        frame,
        header.version,
        transaction,
        &mut state.pending_appends,
        response_queue,
    );
    appender.append_to_each_partition(&mut state.response).await?;
    let summary = appender.into_summary();

    if let Some(quota) = quota {
        quota.record(shard, client, frame.len());
    }
    if state.request.acks == ACKS_NONE {
        // As in Kafka, only the byte rate limits a producer that cannot be told of a throttle.
        client.request_time.exempt_request();
    }
    client.charge_request_time(shard);
    state.response.throttle_time_ms = client.throttle.time_ms();
    queue_response(state, header, response_queue);

    let unreported_error = summary.first_error.filter(|_| state.request.acks == ACKS_NONE);
    if state.request.topic_data.len() + summary.partition_count + summary.record_error_count
        > MAX_KEPT_ELEMENTS
    {
        *state = ProduceState::default();
    }
    if summary.decompression.is_abandoned(client).await {
        // The client has left, and its socket may hold many more requests that are as expensive to decompress.
        return Err(CloseReason::Abandoned);
    }
    unreported_error.map_or(Ok(()), |code| Err(CloseReason::FailedWithoutAcks(code)))
}

/// Returns the client's produce quota, if it has one. The connection's first request under a quota waits here until the
/// client is within it. Later requests need not, because the connection is throttled between them.
#[inline]
async fn wait_for_quota<E: Env>(
    shard: &Shard<E>,
    frame: &[u8],
    response_queue: &mut ResponseQueue<'_, E>,
) -> Result<Option<Box<Quota>>, CloseReason> {
    let client = response_queue.client;
    let quota = Quota::find(shard, client, QuotaKind::Produce, frame)?;
    if let Some(quota) = &quota
        && !client.throttle.has_waited_for_produce_quota.replace(true)
    {
        Box::pin(quota.wait_for_quota(shard, response_queue, frame.len())).await?;
    }
    Ok(quota)
}

/// Queues the response, to be sent when the request's appends have completed. Under `acks=0` there is no response.
#[inline]
fn queue_response<E: Env>(
    state: &mut ProduceState<E>,
    header: RequestHeader,
    response_queue: &mut ResponseQueue<'_, E>,
) {
    let ProduceState {
        request,
        response,
        pending_appends,
    } = state;
    let response = (request.acks != ACKS_NONE).then_some(&*response);
    // Only `acks=all` can time out. With `acks=1` the leader's own write is awaited however long it takes.
    let deadline = (request.acks == ACKS_ALL)
        .then(|| E::iteration_start() + Duration::from_millis(request.timeout_ms.max(0) as u64));
    let storage_error = storage_error_code(header.version);
    response_queue.push_delayed::<ProduceRequest>(
        response,
        header,
        pending_appends.drain(..),
        storage_error,
        deadline,
    );
}

/// Returns the code that reports a storage error to a client of this version.
#[inline]
fn storage_error_code(version: i16) -> ErrorCode {
    if version >= FIRST_WITH_STORAGE_ERROR {
        ErrorCode::KAFKA_STORAGE_ERROR
    } else {
        ErrorCode::NOT_LEADER_OR_FOLLOWER
    }
}
