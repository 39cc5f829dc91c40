//! Fetch gives a consumer the batches from an offset on, in each of its partitions.
//!
//! The handler finds each partition's byte range, and waits for appends if there is less than `min_bytes`. The records
//! are not part of the encoded response: the response queue sends them from the logs. Followers do not use this API.

mod plan;
mod read;
mod read_ahead;
mod replica_selection;
mod response;
mod wait;

use std::time::Duration;

use self::plan::update_plan;
use self::read::{ReadResults, Reader};
pub use self::read_ahead::ReadAhead;
use self::response::ResponseBuilder;
use self::wait::WatchedLogs;
use crate::broker::session::{
    CloseReason, ELEMENT_BYTES, FREE_BYTES, Quota, RequestFrame, ResponseQueue, decode_request,
};
use crate::broker::state::{CachedPartition, FetchPlan, Shard, TopicKey};
use crate::protocol::wire::{FetchRequest, FetchResponse, RequestHeader, encode_response};
use crate::runtime::env::Env;
use crate::security::quotas::QuotaKind;

const FIRST_WITH_STORAGE_ERROR: i16 = 6;
const FIRST_WITH_FOLLOWER_FETCHING: i16 = 11;
const FIRST_WITH_TOPIC_IDS: i16 = 13;

/// The memory charge for each partition in a fetch session. It is half the charge for a partition that the request
/// names, because a session's partition is in the response only if it has records or something about it has changed.
const SESSION_PARTITION_BYTES: usize = ELEMENT_BYTES / 2;
/// The most memory that a connection may keep from one fetch for the next.
const MAX_KEPT_BYTES: usize = 2 * FREE_BYTES;

/// The buffers of a connection's fetch. Unless they have grown beyond `MAX_KEPT_BYTES`, they are reused for the
/// connection's next fetch, so that a steady consumer causes no allocation.
pub struct FetchState<E: Env> {
    request: FetchRequest,
    /// The partitions to read. For an incremental fetch, the plan is borrowed from the fetch session.
    plan: FetchPlan,
    results: ReadResults<E>,
    watched_logs: WatchedLogs<E>,
    builder: ResponseBuilder,
}

impl<E: Env> Default for FetchState<E> {
    fn default() -> Self {
        Self {
            request: FetchRequest::default(),
            plan: FetchPlan::default(),
            results: ReadResults::default(),
            watched_logs: WatchedLogs::default(),
            builder: ResponseBuilder::default(),
        }
    }
}

/// Handles the Fetch request in `frame`, and sends its response. The response queue must be empty.
pub async fn fetch<E: Env>(
    shard: &Shard<E>,
    frame: RequestFrame<'_>,
    state: &mut FetchState<E>,
    response_queue: &mut ResponseQueue<'_, E>,
) -> Result<(), CloseReason> {
    let header = frame.header;
    let client = response_queue.client;
    decode_request(shard, client, header, &frame.bytes, &mut state.request).await?;
    let quota = Quota::find(shard, client, QuotaKind::Fetch, &frame.bytes)?;
    drop(frame);
    let session_partitions = shard
        .fetch_sessions
        .borrow()
        .partition_count(state.request.session_id);
    client
        .add_charge(shard, session_partitions * SESSION_PARTITION_BYTES)
        .await?;
    if let Some(quota) = &quota {
        let sizes = [&mut state.request.min_bytes, &mut state.request.max_bytes];
        quota.admit_fetch(shard, response_queue, sizes).await?;
    }

    let start = E::now();
    let session_id = match update_plan(shard, &state.request, header.version, &mut state.plan, start) {
        Ok(session_id) => session_id,
        Err(error_code) => {
            client.charge_request_time(shard);
            response_queue.push::<FetchRequest>(
                &FetchResponse {
                    throttle_time_ms: client.throttle.time_ms(),
                    error_code,
                    ..Default::default()
                },
                header,
            );
            return Ok(());
        }
    };

    let max_wait = Duration::from_millis(state.request.max_wait_ms.max(0) as u64);
    let remote_wait = Duration::from_millis(shard.config.settings.remote_fetch_wait_ms);
    let mut may_wait = true;
    loop {
        let FetchState {
            request,
            plan,
            results,
            watched_logs,
            ..
        } = &mut *state;
        let is_ready = Reader::new(shard, client, request, header.version, results, watched_logs)
            .read_plan(plan)
            .await;
        if is_ready || !may_wait {
            break;
        }
        // A long poll ends with its session. It would otherwise deliver records long after the client's token has
        // expired.
        let deadline = client
            .login
            .limit_to_session(start + results.longest_wait(max_wait, remote_wait));
        if deadline <= start {
            break;
        }
        // Everything is read again after the wait. The results are dropped now, because no memory charge covers their
        // lists of aborted transactions.
        results.partitions.clear();
        may_wait = watched_logs.wait_for_change(shard, client, start, deadline).await;
    }
    state.watched_logs.clear();

    let response = state
        .builder
        .build(shard, client, &state.results, &mut state.plan);
    if let Some(quota) = quota {
        quota.record(shard, client, state.results.record_bytes());
    }
    client.charge_request_time(shard);
    response.throttle_time_ms = client.throttle.time_ms();
    response.session_id = session_id.map_or(0, |id| plan::return_to_session(shard, id, &mut state.plan));
    state.send_response(header, response_queue).await
}

impl<E: Env> FetchState<E> {
    /// Sends the response that has been built, with each partition's records from its log.
    #[inline]
    async fn send_response(
        &mut self,
        header: RequestHeader,
        response_queue: &mut ResponseQueue<'_, E>,
    ) -> Result<(), CloseReason> {
        // From here on, the watchdog (`server/watchdog.rs`) blames any delay on the client reading slowly.
        response_queue.client.progress.is_waiting_on_broker.set(false);
        let response = &self.builder.response;
        let slices = self.results.partitions.iter().map(|result| result.slice.as_ref());
        let sent = response_queue
            .send_with_records(
                |out, marks| encode_response::<FetchRequest>(response, header, out, marks),
                slices,
            )
            .await;
        self.results.partitions.clear();
        sent
    }

    /// Takes the reads that would prepare the client's next fetch.
    #[inline]
    pub fn take_read_ahead(&mut self) -> ReadAhead<E> {
        std::mem::take(&mut self.results.read_ahead)
    }

    /// Returns whether the buffers are small enough to keep for the next fetch. They must be small, because no memory
    /// charge covers them between two fetches.
    pub fn is_small(&self) -> bool {
        let plan_bytes = self.plan.partitions.capacity() * size_of::<((TopicKey, i32), CachedPartition)>();
        let total_bytes = request_capacity_bytes(&self.request)
            + plan_bytes
            + capacity_bytes(&self.results.partitions)
            + self.watched_logs.capacity_bytes()
            + self.builder.capacity_bytes();
        total_bytes <= MAX_KEPT_BYTES
    }
}

/// Returns the memory that a decoded request's lists of topics and partitions have allocated.
fn request_capacity_bytes(request: &FetchRequest) -> usize {
    let FetchRequest {
        topics,
        forgotten_topics_data: forgotten,
        ..
    } = request;
    let in_topics: usize = topics
        .iter()
        .map(|topic| topic.topic.capacity() + capacity_bytes(&topic.partitions))
        .sum();
    let in_forgotten: usize = forgotten
        .iter()
        .map(|topic| topic.topic.capacity() + capacity_bytes(&topic.partitions))
        .sum();
    capacity_bytes(topics) + in_topics + capacity_bytes(forgotten) + in_forgotten
}

/// Returns the memory that a vector has allocated, without any that its items point to.
fn capacity_bytes<T>(items: &Vec<T>) -> usize {
    items.capacity() * size_of::<T>()
}
