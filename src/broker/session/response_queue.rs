//! Sends a connection's responses in the order of its requests.
//!
//! A Produce response is encoded at once, as if all its appends had succeeded. It then stays in the queue until each of
//! them can be acknowledged, and the error code of any that fails is overwritten in the encoded bytes. So Produce
//! requests overlap without a task or an allocation each, and responses that become ready together leave in one send.
//!
//! A *position* in this file counts bytes from the start of the connection's first queued response. Fetch responses
//! that [`ResponseQueue::send_with_records`] sends are not counted. The *backlog* is the response bytes that stay in
//! memory because the client reads too slowly and the socket is full.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use super::client_session::ClientSession;
use super::close::CloseReason;
use super::rejected_sequences::RejectedSequences;
use super::transfer_progress::MemoryPermit;
use crate::broker::replicas::{OnlineReplica, RequiredOffset, Role};
use crate::broker::state::Shard;
use crate::net::record_sender::{RecordSender, SendObserver};
use crate::protocol::ids::Offset;
use crate::protocol::wire::{ErrorCode, Request, RequestHeader, encode_response};
use crate::runtime::env::{Env, Stream, Subscription};
use crate::storage::log::Slice;

// A connection reads no further request while it has reached one of these four limits.
const MAX_PENDING_APPENDS: usize = 1024;
const MAX_PENDING_BATCH_BYTES: usize = 8 << 20;
const MAX_UNSENT_BYTES: usize = 64 << 10;
/// The limit on the bytes that wait for the disk in all of the shard's logs in one data directory. It stops only
/// connections that have appends pending there.
const MAX_SHARD_QUEUED_BYTES: usize = 64 << 20;

/// The largest backlog that needs no reservation from the shard's `raudal.reply.memory.bytes`. It is twice
/// `MAX_UNSENT_BYTES`, so a queue that passes that limit by one small response still needs none.
const SMALL_BACKLOG_BYTES: usize = 2 * MAX_UNSENT_BYTES;

/// The capacity that `ResponseQueue::marks` keeps after a large response, which needs one entry for each partition.
const MAX_KEPT_MARKS: usize = 4096;

/// A batch that has been appended to a leader's log, and cannot be acknowledged yet.
pub struct PendingAppend<E: Env> {
    pub leader: OnlineReplica<E>,
    pub required_offset: RequiredOffset,
    pub batch_bytes: usize,
    /// The index of the batch's partition among all the partitions of the response.
    pub index_in_response: usize,
}

/// A pending append and the queued response that waits for it. It does the job of Kafka's `DelayedProduce`, but for one
/// partition, so a request has one of these for each batch that it appended.
struct DelayedProduce<E: Env> {
    append: PendingAppend<E>,
    /// The position at which the response starts. Nothing from there on is sent until the append has completed.
    response_position: usize,
    /// The position of the partition's error code, or `None` under `acks=0`, where there is no response.
    error_code_position: Option<usize>,
    /// The code that reports a storage error in the request's version.
    storage_error: ErrorCode,
    /// The time at which the wait for the high watermark times out. Only `acks=all` has one.
    deadline: Option<Instant>,
    /// The request to count as answered when this append completes. Only a request's last append has it.
    completes: Option<TimedRequest>,
}

/// The facts that the latency metrics need about a request.
#[derive(Clone, Copy)]
struct TimedRequest {
    api_key: i16,
    start: Instant,
}

/// One timer for all the deadlines of a connection. It is replaced only after it has fired, or for an earlier deadline,
/// because a new timer for every request would cost an allocation each time.
#[derive(Default)]
struct DeadlineTimer {
    running: Option<RunningTimer>,
}

struct RunningTimer {
    fires_at: Instant,
    sleep: Pin<Box<dyn Future<Output = ()>>>,
}

impl DeadlineTimer {
    /// Returns whether `deadline` has passed. If it has not, the task will be woken no later than the deadline.
    fn has_passed<E: Env>(&mut self, deadline: Instant, cx: &mut Context<'_>) -> bool {
        loop {
            self.running.take_if(|timer| timer.fires_at > deadline);
            let timer = self.running.get_or_insert_with(|| RunningTimer {
                fires_at: deadline,
                sleep: Box::pin(E::sleep_until(deadline)),
            });
            let is_for_this_deadline = timer.fires_at == deadline;
            if timer.sleep.as_mut().poll(cx).is_pending() {
                return false;
            }
            self.running = None;
            if is_for_this_deadline {
                return true;
            }
        }
    }
}

/// The encoded responses of one connection that have not been sent yet, and the appends that they wait for.
pub struct ResponseQueue<'a, E: Env> {
    shard: &'a Shard<E>,
    pub client: &'a ClientSession<E>,
    buffer: Vec<u8>,
    /// The position of `buffer[0]`.
    buffer_position: usize,
    /// The position of the first byte that has not been sent.
    send_position: usize,
    /// The indexes in `buffer` that the encoder marked in the latest response, one for each partition. They locate the
    /// error codes of a Produce response, and the holes for the records of a Fetch response.
    marks: Vec<usize>,
    delayed: VecDeque<DelayedProduce<E>>,
    /// The total size of the batches in `delayed`.
    pending_batch_bytes: usize,
    /// The subscription that wakes the task when the log of the oldest pending append makes progress.
    log_subscription: Option<Subscription>,
    timer: DeadlineTimer,
    pub rejected_sequences: RejectedSequences,
    /// The memory reserved for a large backlog, while the client is slow to read it.
    backlog_permit: Option<MemoryPermit<'a>>,
}

impl<'a, E: Env> ResponseQueue<'a, E> {
    pub fn new(shard: &'a Shard<E>, client: &'a ClientSession<E>) -> Self {
        Self {
            shard,
            client,
            buffer: Vec::new(),
            buffer_position: 0,
            send_position: 0,
            marks: Vec::new(),
            delayed: VecDeque::new(),
            pending_batch_bytes: 0,
            log_subscription: None,
            timer: DeadlineTimer::default(),
            rejected_sequences: RejectedSequences::default(),
            backlog_permit: None,
        }
    }

    fn end_position(&self) -> usize {
        self.buffer_position + self.buffer.len()
    }

    /// Returns whether the connection must stop reading requests until some responses have been sent.
    pub fn is_full(&self) -> bool {
        self.end_position() - self.send_position >= MAX_UNSENT_BYTES || self.is_full_of_appends()
    }

    /// Returns whether the queue is full because appends are pending, which is not the client's fault.
    pub fn is_full_of_appends(&self) -> bool {
        self.delayed.len() >= MAX_PENDING_APPENDS
            || self.pending_batch_bytes >= MAX_PENDING_BATCH_BYTES
            || (!self.delayed.is_empty() && self.awaits_backlogged_disk())
    }

    /// Returns whether some pending append is for a data directory that has too many bytes waiting for its disk.
    fn awaits_backlogged_disk(&self) -> bool {
        self.shard.replicas.disks.storages.iter().any(|storage| {
            storage.queued_bytes() >= MAX_SHARD_QUEUED_BYTES
                && (self.delayed.iter()).any(|delayed| delayed.append.leader.log.storage().dir == storage.dir)
        })
    }

    /// Queues a SASL token in a frame without a Kafka header.
    pub fn push_bare_token(&mut self, token: &[u8]) {
        self.push_frame(|out, _| out.extend([&(token.len() as u32).to_be_bytes(), token].concat()));
    }

    /// Queues a response that waits only for the responses before it.
    pub fn push<R: Request>(&mut self, response: &R::Response, header: RequestHeader) {
        self.push_frame(|out, marks| encode_response::<R>(response, header, out, marks));
    }

    fn push_frame(&mut self, encode: impl FnOnce(&mut Vec<u8>, &mut Vec<usize>)) {
        self.marks.clear();
        self.shard.buffers.reserve(&mut self.buffer, 256);
        encode(&mut self.buffer, &mut self.marks);
    }

    /// Queues a Produce response that is sent only after all of `appends` have completed. Under `acks=0` the response
    /// is `None`. The appends are tracked all the same, so that a failed one closes the connection.
    pub fn push_delayed<R: Request>(
        &mut self,
        response: Option<&R::Response>,
        header: RequestHeader,
        appends: impl Iterator<Item = PendingAppend<E>>,
        storage_error: ErrorCode,
        deadline: Option<Instant>,
    ) {
        let response_position = self.end_position();
        let earlier_count = self.delayed.len();
        if let Some(response) = response {
            self.push::<R>(response, header);
        }
        for append in appends {
            let error_code_position =
                response.map(|_| self.buffer_position + self.marks[append.index_in_response]);
            self.pending_batch_bytes += append.batch_bytes;
            self.delayed.push_back(DelayedProduce {
                append,
                response_position,
                error_code_position,
                storage_error,
                deadline,
                completes: None,
            });
        }
        let start = self.client.timing.request_start.get();
        match self.delayed.range_mut(earlier_count..).next_back() {
            Some(last) => {
                last.completes = Some(TimedRequest {
                    api_key: header.api_key,
                    start,
                })
            }
            None => self
                .client
                .record_response(self.shard, header.api_key, E::now() - start),
        }
    }

    /// Sends the responses that no longer wait for an append. Returns `Ready` once the queue is empty.
    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), CloseReason>> {
        self.complete_appends(cx)?;
        let sendable_end = self
            .delayed
            .front()
            .map_or(self.end_position(), |delayed| delayed.response_position);
        ready!(self.poll_send(cx, sendable_end))?;
        if self.delayed.is_empty() {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }

    /// Waits until every pending append has completed and every response has been sent.
    pub async fn flush(&mut self) -> Result<(), CloseReason> {
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    /// Removes the oldest appends for as long as they have succeeded, failed or timed out. At the first append that is
    /// still pending, it arranges for the task to be woken when that append's log makes progress or its deadline
    /// passes. Fails if an append under `acks=0` has failed.
    fn complete_appends(&mut self, cx: &mut Context<'_>) -> Result<(), CloseReason> {
        let mut now = None;
        while let Some(delayed) = self.delayed.front() {
            let PendingAppend {
                ref leader,
                required_offset,
                batch_bytes,
                ..
            } = delayed.append;
            let code = match leader.ack_status(required_offset) {
                Some(ErrorCode::KAFKA_STORAGE_ERROR) => delayed.storage_error,
                Some(code) => code,
                // A sole replica never times out, because it waits only for its own write, as with `acks=1`.
                None if leader.role() != Role::SoleReplica
                    && delayed
                        .deadline
                        .is_some_and(|deadline| self.timer.has_passed::<E>(deadline, cx)) =>
                {
                    ErrorCode::REQUEST_TIMED_OUT
                }
                None => {
                    self.log_subscription
                        .get_or_insert_with(|| leader.log.changed().subscribe(cx.waker()));
                    break;
                }
            };
            if code.is_error() {
                let position = delayed
                    .error_code_position
                    .ok_or(CloseReason::FailedWithoutAcks(code))?;
                overwrite_with_error(&mut self.buffer[position - self.buffer_position..], code);
            }
            let completed_request = delayed.completes;
            self.pending_batch_bytes -= batch_bytes;
            self.log_subscription = None;
            self.delayed.pop_front();
            if let Some(TimedRequest { api_key, start }) = completed_request {
                self.client
                    .record_response(self.shard, api_key, *now.get_or_insert_with(E::now) - start);
            }
        }
        Ok(())
    }

    /// Sends the queued bytes up to `end_position`, and then removes them from the buffer.
    fn poll_send(&mut self, cx: &mut Context<'_>, end_position: usize) -> Poll<Result<(), CloseReason>> {
        if self.send_position == end_position {
            self.backlog_permit = None;
            return Poll::Ready(Ok(()));
        }
        let end_index = end_position - self.buffer_position;
        while self.send_position < end_position {
            let unsent = &self.buffer[self.send_position - self.buffer_position..end_index];
            let Poll::Ready(sent_bytes) = self.client.stream.poll_send(cx, unsent)? else {
                return self.wait_for_slow_client();
            };
            self.send_position += sent_bytes;
            self.on_sent(sent_bytes);
        }
        self.buffer.drain(..end_index);
        self.buffer_position = end_position;
        if self.buffer.is_empty() {
            self.shard.buffers.give_back(std::mem::take(&mut self.buffer));
        }
        self.backlog_permit = None;
        Poll::Ready(Ok(()))
    }

    /// Releases the memory charge of the latest request (see `memory_charge.rs`). Its response must have been sent, or
    /// be small, or be covered by a reservation for the backlog.
    #[inline]
    pub fn release_charge(&mut self) {
        if self.client.charge.bytes() > 0 {
            // A large request may have grown these lists, and no budget would account for them from now on.
            self.marks.shrink_to(MAX_KEPT_MARKS);
            self.delayed.shrink_to(2 * MAX_PENDING_APPENDS);
        }
        self.client.release_charge(self.shard);
    }

    /// Sends a Fetch response. `encode` writes the frame with a hole for each partition's records, and `slices` has the
    /// log range for each hole, in order. The queue must be empty.
    pub async fn send_with_records(
        &mut self,
        encode: impl FnOnce(&mut Vec<u8>, &mut Vec<usize>),
        slices: impl Iterator<Item = Option<&Slice<E>>>,
    ) -> Result<(), CloseReason> {
        self.push_frame(encode);
        let frame = std::mem::take(&mut self.buffer);
        let holes = std::mem::take(&mut self.marks);
        let shard = self.shard;
        let client = self.client;
        RecordSender::new(&client.stream, &shard.buffers, self)
            .send(frame, &holes, slices)
            .await?;
        self.marks = holes;
        self.backlog_permit = None;
        Ok(())
    }

    /// Reserves memory for the responses that a full socket has left in the buffer. Returns `Pending`, or the error of
    /// [`Self::reserve_backlog_memory`].
    #[cold]
    fn wait_for_slow_client<T>(&mut self) -> Poll<Result<T, CloseReason>> {
        let has_reserved = self.reserve_backlog_memory(self.buffer.len())?;
        // The reservation covers only the encoded bytes. A request with pending appends holds more, so it stays
        // charged.
        if has_reserved && self.delayed.is_empty() {
            self.release_charge();
        }
        Poll::Pending
    }

    /// Reserves memory for a large backlog, and returns whether this call did so. Nothing is reserved if the connection
    /// already has a reservation or has not authenticated. Fails if the shard has too little of
    /// `raudal.reply.memory.bytes` left, unless the request's own memory charge still covers the backlog.
    fn reserve_backlog_memory(&mut self, backlog_bytes: usize) -> Result<bool, CloseReason> {
        let is_authenticated = self.client.identity.get().is_some();
        if backlog_bytes <= SMALL_BACKLOG_BYTES || self.backlog_permit.is_some() || !is_authenticated {
            return Ok(false);
        }
        match self
            .shard
            .clients
            .try_reserve_backlog_memory(backlog_bytes, E::now())
        {
            Some(share) => self.backlog_permit = Some(self.client.progress.hold(share)),
            None if backlog_bytes <= SMALL_BACKLOG_BYTES + self.client.charge.bytes() => {}
            None => return Err(CloseReason::Backlog(backlog_bytes)),
        }
        Ok(self.backlog_permit.is_some())
    }
}

/// Turns one partition of an encoded Produce response into a failure. `encoded` starts at the partition's error code of
/// 2 bytes, which is followed by its base offset of 8 bytes.
fn overwrite_with_error(encoded: &mut [u8], code: ErrorCode) {
    encoded[..2].copy_from_slice(&code.0.to_be_bytes());
    encoded[2..10].copy_from_slice(&Offset::NONE.0.to_be_bytes());
}

impl<E: Env> SendObserver for ResponseQueue<'_, E> {
    type Error = CloseReason;

    #[inline]
    fn on_sent(&mut self, bytes: usize) {
        self.client.progress.record_transfer(bytes);
        self.client.mark_active();
    }

    fn on_sent_from_file(&mut self, bytes: usize) {
        self.shard.counters.sendfile_bytes.add(bytes);
        self.on_sent(bytes);
    }

    fn on_blocked(&mut self, held_bytes: usize) -> Result<(), CloseReason> {
        self.reserve_backlog_memory(held_bytes).map(drop)
    }
}

impl<E: Env> Drop for ResponseQueue<'_, E> {
    fn drop(&mut self) {
        self.client.release_charge(self.shard);
    }
}
