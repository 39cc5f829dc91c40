//! A connection's replies, in the order of its requests.
//!
//! A produce reply is encoded at once, as if its appends had succeeded, and then held back by one
//! gate for each of them. So requests overlap with no task or allocation of their own, and the replies
//! that become ready together leave in one send.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use super::client_session::{Holding, Peer};
use super::close::Close;
use super::rejected_sequences::Refusals;
use crate::broker::replicas::{Claim, OnlineReplica, Role};
use crate::broker::state::Shard;
use crate::net::record_sender::{RecordSender, SendObserver};
use crate::protocol::ids::Offset;
use crate::protocol::wire::{ErrorCode, Request, RequestHeader, encode_response};
use crate::runtime::env::{Env, Stream, Subscription};
use crate::storage::log::Slice;

// A connection reads no further request while it is past one of these.
const MAX_GATES: usize = 1024;
const MAX_GATED_BYTES: usize = 8 << 20;
const MAX_UNSENT_BYTES: usize = 64 << 10;
/// Counts the whole shard's write queues. It holds back only connections that have a share in them.
const MAX_QUEUED_BYTES: usize = 64 << 20;

/// What may wait for a slow reader without room in the shard's budget.
const SMALL_BACKLOG_BYTES: usize = 2 * MAX_UNSENT_BYTES;

/// One for each partition in a reply.
const MAX_KEPT_MARKS: usize = 4096;

/// An append that a reply waits for.
pub struct Gate<E: Env> {
    pub leader: OnlineReplica<E>,
    pub claim: Claim,
    pub batch_bytes: usize,
    /// Which of the reply's partitions this is.
    pub place: usize,
}

struct Held<E: Env> {
    gate: Gate<E>,
    /// Positions in the stream of all reply bytes: of the reply, and of this partition's error code.
    reply_at: usize,
    error_at: Option<usize>,
    /// What the request's version calls a storage error.
    storage_error: ErrorCode,
    /// When it stops waiting for followers.
    deadline: Option<Instant>,
    /// Only a request's last gate has its API key, and the time at which it began.
    request: Option<(i16, Instant)>,
}

type Alarm = (Instant, Pin<Box<dyn Future<Output = ()>>>);

pub struct Outbox<'a, E: Env> {
    shard: &'a Shard<E>,
    pub peer: &'a Peer<E>,
    bytes: Vec<u8>,
    /// The position of `bytes[0]`, and of the first byte not yet sent.
    start: usize,
    sent: usize,
    marks: Vec<usize>,
    gates: VecDeque<Held<E>>,
    gated_bytes: usize,
    /// To the log of the first gate.
    subscription: Option<Subscription>,
    /// Rings no later than the first gate's deadline. It is set anew only then, and not for each gate.
    alarm: Option<Alarm>,
    pub refusals: Refusals,
    room: Option<Holding<'a>>,
}

impl<'a, E: Env> Outbox<'a, E> {
    pub fn new(shard: &'a Shard<E>, peer: &'a Peer<E>) -> Self {
        let (bytes, marks, gates, subscription, alarm, refusals) = Default::default();
        Self {
            shard,
            peer,
            bytes,
            start: 0,
            sent: 0,
            marks,
            gates,
            gated_bytes: 0,
            subscription,
            alarm,
            refusals,
            room: None,
        }
    }

    fn end(&self) -> usize {
        self.start + self.bytes.len()
    }

    pub fn is_full(&self) -> bool {
        self.end() - self.sent >= MAX_UNSENT_BYTES || self.is_full_of_appends()
    }

    pub fn is_full_of_appends(&self) -> bool {
        self.gates.len() >= MAX_GATES
            || self.gated_bytes >= MAX_GATED_BYTES
            || !self.gates.is_empty() && self.shard.storage.queued_bytes() >= MAX_QUEUED_BYTES
    }

    /// Queues a frame with no header.
    pub fn push_bare(&mut self, bytes: &[u8]) {
        self.push_frame(|out, _| out.extend([&(bytes.len() as u32).to_be_bytes(), bytes].concat()));
    }

    pub fn push<R: Request>(&mut self, response: &R::Response, header: RequestHeader) {
        self.push_frame(|out, marks| encode_response::<R>(response, header, out, marks));
    }

    fn push_frame(&mut self, encode: impl FnOnce(&mut Vec<u8>, &mut Vec<usize>)) {
        self.marks.clear();
        self.shard.buffers.reserve(&mut self.bytes, 256);
        encode(&mut self.bytes, &mut self.marks);
    }

    /// Queues a reply, or under `acks=0` none, behind `gates`.
    pub fn push_gated<R: Request>(
        &mut self,
        response: Option<&R::Response>,
        header: RequestHeader,
        gates: impl Iterator<Item = Gate<E>>,
        storage_error: ErrorCode,
        deadline: Option<Instant>,
    ) {
        let reply_at = self.end();
        let gates_before = self.gates.len();
        if let Some(response) = response {
            self.push::<R>(response, header);
        }
        for gate in gates {
            let error_at = response.map(|_| self.start + self.marks[gate.place]);
            self.gated_bytes += gate.batch_bytes;
            self.gates.push_back(Held { gate, reply_at, error_at, storage_error, deadline, request: None });
        }
        let began = self.peer.timing.began.get();
        match self.gates.range_mut(gates_before..).next_back() {
            Some(last) => last.request = Some((header.api_key, began)),
            None => self.peer.note_answer(self.shard, header.api_key, E::now() - began),
        }
    }

    /// Sends what may be sent. It is ready when nothing is left.
    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Close>> {
        self.open_gates(cx)?;
        ready!(self.poll_send(cx, self.gates.front().map_or(self.end(), |held| held.reply_at)))?;
        if self.gates.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    pub async fn flush(&mut self) -> Result<(), Close> {
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    fn open_gates(&mut self, cx: &mut Context<'_>) -> Result<(), Close> {
        let mut now = None;
        while let Some(&Held { ref gate, error_at, storage_error, deadline, request, .. }) =
            self.gates.front()
        {
            let code = match gate.leader.outcome(gate.claim) {
                Some(ErrorCode::KAFKA_STORAGE_ERROR) => storage_error,
                Some(code) => code,
                None if gate.leader.role() != Role::Alone
                    && deadline.is_some_and(|deadline| Self::has_passed(&mut self.alarm, deadline, cx)) =>
                {
                    ErrorCode::REQUEST_TIMED_OUT
                }
                None => {
                    self.subscription.get_or_insert_with(|| gate.leader.log.progress().subscribe(cx.waker()));
                    break;
                }
            };
            if code.is_error() {
                // The base offset follows the error code.
                let at = error_at.ok_or(Close::Unacknowledged(code))? - self.start;
                self.bytes[at..at + 2].copy_from_slice(&code.0.to_be_bytes());
                self.bytes[at + 2..at + 10].copy_from_slice(&Offset::NONE.0.to_be_bytes());
            }
            self.gated_bytes -= gate.batch_bytes;
            self.subscription = None;
            self.gates.pop_front();
            if let Some((api_key, began)) = request {
                self.peer.note_answer(self.shard, api_key, *now.get_or_insert_with(E::now) - began);
            }
        }
        Ok(())
    }

    fn has_passed(alarm: &mut Option<Alarm>, deadline: Instant, cx: &mut Context<'_>) -> bool {
        loop {
            alarm.take_if(|(rings_at, _)| *rings_at > deadline);
            let (rings_at, ringing) =
                alarm.get_or_insert_with(|| (deadline, Box::pin(E::sleep_until(deadline))));
            let is_this_one = *rings_at == deadline;
            if ringing.as_mut().poll(cx).is_pending() {
                return false;
            }
            *alarm = None;
            if is_this_one {
                return true;
            }
        }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>, until: usize) -> Poll<Result<(), Close>> {
        if self.sent == until {
            self.room = None;
            return Poll::Ready(Ok(()));
        }
        while self.sent < until {
            let unsent = &self.bytes[self.sent - self.start..until - self.start];
            let Poll::Ready(sent_bytes) = self.peer.stream.poll_send(cx, unsent)? else {
                return self.wait_for_reader();
            };
            self.sent += sent_bytes;
            self.on_sent(sent_bytes);
        }
        self.bytes.drain(..until - self.start);
        self.start = until;
        if self.bytes.is_empty() {
            self.shard.buffers.give_back(std::mem::take(&mut self.bytes));
        }
        self.room = None;
        Poll::Ready(Ok(()))
    }

    /// Ends the charge for the last request, whose reply has left or is small.
    #[inline]
    pub fn end_charge(&mut self) {
        if self.peer.charge.bytes() > 0 {
            // Nothing else would pay for what a large request has made these grow to.
            self.marks.shrink_to(MAX_KEPT_MARKS);
            self.gates.shrink_to(2 * MAX_GATES);
        }
        self.peer.end_charge(self.shard);
    }

    /// Sends the frame that `encode` makes, whose record sets are `slices`, in order. The queue must be empty.
    pub async fn send_with_records(
        &mut self,
        encode: impl FnOnce(&mut Vec<u8>, &mut Vec<usize>),
        slices: impl Iterator<Item = Option<&Slice<E>>>,
    ) -> Result<(), Close> {
        self.push_frame(encode);
        let frame = std::mem::take(&mut self.bytes);
        let holes = std::mem::take(&mut self.marks);
        let shard = self.shard;
        let peer = self.peer;
        RecordSender::new(&peer.stream, &shard.buffers, self).send(frame, &holes, slices).await?;
        self.marks = holes;
        self.room = None;
        Ok(())
    }

    #[cold]
    fn wait_for_reader<T>(&mut self) -> Poll<Result<T, Close>> {
        let has_reserved = self.reserve_backlog_memory(self.bytes.len())?;
        // A produce holds more than its bytes until the reply has left, so it stays charged.
        if has_reserved && self.gates.is_empty() {
            self.end_charge();
        }
        Poll::Pending
    }

    /// Reserves memory for a large backlog that waits for a slow reader, and returns whether this call did so. It
    /// fails if the shard has no memory left, unless the request is still charged for that much.
    fn reserve_backlog_memory(&mut self, backlog_bytes: usize) -> Result<bool, Close> {
        if backlog_bytes <= SMALL_BACKLOG_BYTES || self.room.is_some() || self.peer.identity.get().is_none() {
            return Ok(false);
        }
        match self.shard.clients.try_reserve_reply_memory(backlog_bytes, E::now()) {
            Some(share) => self.room = Some(self.peer.pace.hold(share)),
            None if backlog_bytes <= SMALL_BACKLOG_BYTES + self.peer.charge.bytes() => {}
            None => return Err(Close::Backlog(backlog_bytes)),
        }
        Ok(self.room.is_some())
    }
}

impl<E: Env> SendObserver for Outbox<'_, E> {
    type Error = Close;

    #[inline]
    fn on_sent(&mut self, bytes: usize) {
        self.peer.pace.moved(bytes);
        self.peer.touch();
    }

    fn on_sent_from_file(&mut self, bytes: usize) {
        self.shard.counters.sendfile_bytes.add(bytes);
        self.on_sent(bytes);
    }

    fn on_blocked(&mut self, held_bytes: usize) -> Result<(), Close> {
        self.reserve_backlog_memory(held_bytes).map(drop)
    }
}

impl<E: Env> Drop for Outbox<'_, E> {
    fn drop(&mut self) {
        self.peer.end_charge(self.shard);
    }
}
