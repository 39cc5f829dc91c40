//! Charges a request for the memory that it uses from its decoding until its response has been queued, or, for a large
//! response, sent. The charges come out of the shard's budget, which is `raudal.handling.memory.bytes`.
//!
//! A request is charged for its own size when it is decoded. An API whose response can be much larger than its request
//! also charges for each part of the response before building it. A request may therefore wait for memory while it
//! holds some, and such requests could deadlock. The *overdraft* prevents that: the request that has waited longest
//! continues outside the shard's budget, up to `raudal.handling.max.bytes`.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use futures_util::future::{Either, select};

use super::client_session::ClientSession;
use super::close::CloseReason;
use crate::broker::state::{Phase, Shard};
use crate::protocol::wire::{DecodedSize, ProduceRequest, Request, RequestHeader};
use crate::runtime::env::{Env, Stream, race};

/// The memory that a request may use outside the shard's budget, so that small requests never wait.
pub const FREE_BYTES: usize = 64 << 10;
/// The charge for one array element of a request. It covers the decoded element, its part of the response with an
/// error message, and the handler's own state for it.
pub const ELEMENT_BYTES: usize = 512;
/// The charge for a partition that a response describes although the request did not name it.
pub const PARTITION_BYTES: usize = 256;
/// A string from a request may exist three times: in the decoded request, in the response and in the response's
/// encoding.
const COPIES_OF_TEXT: usize = 3;

/// The memory charge of a connection's current request. The request loop releases the charge after each request, and
/// the response queue releases what is left of it when the connection ends.
#[derive(Default)]
pub struct MemoryCharge {
    /// The memory that the request uses, by estimate.
    needed_bytes: Cell<usize>,
    /// The memory that the request has taken from the shard's budget.
    reserved_bytes: Cell<usize>,
    has_overdraft: Cell<bool>,
}

impl MemoryCharge {
    /// Returns the size of the charge, or zero if the request is within [`FREE_BYTES`].
    #[inline]
    pub fn bytes(&self) -> usize {
        let needed_bytes = self.needed_bytes.get();
        if needed_bytes > FREE_BYTES {
            needed_bytes
        } else {
            0
        }
    }
}

fn request_cost(size: DecodedSize) -> usize {
    size.elements * ELEMENT_BYTES + size.copied_bytes * COPIES_OF_TEXT
}

/// Decodes `frame` into `request`, whose allocations are reused, and charges the connection for the result. Waits if
/// the shard is short of memory, and fails if the request's version is not supported.
#[inline]
pub async fn decode_request<E: Env, R: Request>(
    shard: &Shard<E>,
    client: &ClientSession<E>,
    header: RequestHeader,
    frame: &[u8],
    request: &mut R,
) -> Result<(), CloseReason> {
    if !R::VERSIONS.contains(&header.version) {
        return Err(CloseReason::Unsupported(header));
    }
    // The cost is known only after decoding. If it does not fit, the result is freed before any other task runs, so a
    // shard never holds more than one decoded request that is not charged for.
    let bytes = request_cost(header.decode_body(frame, request)?);
    if !client.try_charge(shard, bytes)? {
        *request = R::default();
        // A producer with acks=0 may hang up as soon as it has sent its records, which must still be stored.
        let gives_up_at_hangup = R::KEY != ProduceRequest::KEY;
        Box::pin(client.wait_for_memory(shard, bytes, gives_up_at_hangup)).await?;
        header.decode_body(frame, request)?;
    }
    Ok(())
}

impl<E: Env> ClientSession<E> {
    /// Adds `bytes` to the current request's charge, and waits if the shard is short of memory.
    #[inline]
    pub async fn add_charge(&self, shard: &Shard<E>, bytes: usize) -> Result<(), CloseReason> {
        if self.try_charge(shard, bytes)? {
            Ok(())
        } else {
            Box::pin(self.wait_for_memory(shard, bytes, true)).await
        }
    }

    /// Adds `bytes` to the charge if that needs no waiting, and returns whether it did.
    #[inline]
    fn try_charge(&self, shard: &Shard<E>, bytes: usize) -> Result<bool, CloseReason> {
        let charge = &self.charge;
        let limit = shard.config.settings.max_handling_bytes;
        let needed_bytes = charge.needed_bytes.get() + bytes;
        if needed_bytes > limit {
            return Err(CloseReason::TooLarge(limit));
        }
        let is_covered =
            needed_bytes <= FREE_BYTES.max(charge.reserved_bytes.get()) || charge.has_overdraft.get();
        if !is_covered {
            let step = self.next_reservation(shard, needed_bytes);
            let Some(share) = step.and_then(|step| shard.clients.handling_memory.try_take(step)) else {
                return Ok(false);
            };
            charge
                .reserved_bytes
                .update(|reserved| reserved + share.into_amount());
        }
        self.set_charge(needed_bytes);
        Ok(true)
    }

    /// Returns how much more to take from the shard's budget, or `None` if the request would then hold more than the
    /// whole budget. The step is at least a quarter of what the request has already reserved. The budget serves the
    /// smallest step first, so a request that holds little overtakes those that hold much.
    fn next_reservation(&self, shard: &Shard<E>, needed_bytes: usize) -> Option<usize> {
        let reserved_bytes = self.charge.reserved_bytes.get();
        let step = (needed_bytes - reserved_bytes).max(reserved_bytes / 4);
        (reserved_bytes + step <= shard.config.settings.handling_memory_bytes).then_some(step)
    }

    /// Adds `bytes` to the charge once either the shard's budget has them or this request gets the overdraft.
    async fn wait_for_memory(
        &self,
        shard: &Shard<E>,
        bytes: usize,
        gives_up_at_hangup: bool,
    ) -> Result<(), CloseReason> {
        let charge = &self.charge;
        let clients = &shard.clients;
        let needed_bytes = charge.needed_bytes.get() + bytes;
        let reservation = pin!(async {
            match self.next_reservation(shard, needed_bytes) {
                Some(step) => clients.handling_memory.take(step).await,
                None => std::future::pending().await,
            }
        });
        let overdraft = pin!(clients.overdraft.take(1));
        let hangup = poll_fn(|cx| {
            if gives_up_at_hangup {
                self.stream.poll_hangup(cx)
            } else {
                Poll::Pending
            }
        });
        let interruption = race(hangup, shard.lifecycle.reached(Phase::Stopping));
        clients.shortage.notify();
        match race(select(reservation, overdraft), interruption).await {
            Some(Either::Left((share, _))) => charge
                .reserved_bytes
                .update(|reserved| reserved + share.into_amount()),
            Some(Either::Right((overdraft, _))) => charge.has_overdraft.set(overdraft.into_amount() > 0),
            None if shard.lifecycle.is_stopping() => return Err(CloseReason::Stopping),
            None => return Err(CloseReason::Abandoned),
        }
        self.set_charge(needed_bytes);
        Ok(())
    }

    /// Sets the charge, and updates the total that the watchdog sees the connection holding.
    #[inline]
    fn set_charge(&self, needed_bytes: usize) {
        let previous_bytes = self.charge.bytes();
        self.charge.needed_bytes.set(needed_bytes);
        self.progress
            .held_bytes
            .update(|held| held - previous_bytes + self.charge.bytes());
    }

    /// Releases all the memory that the current request was charged for.
    #[inline]
    pub fn release_charge(&self, shard: &Shard<E>) {
        if self.charge.bytes() > 0 {
            shard
                .clients
                .handling_memory
                .release(self.charge.reserved_bytes.take());
            shard
                .clients
                .overdraft
                .release(self.charge.has_overdraft.take().into());
            self.progress.release_count.update(|count| count + 1);
        }
        self.set_charge(0);
    }
}
