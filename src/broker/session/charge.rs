//! Charges a request for the memory that it takes while it is decoded, waits and is answered.
//!
//! A request is charged for its own size when it is decoded. An API whose reply can be much larger than its
//! request charges for each part before it builds that. So a request may wait for room while it holds some, and
//! requests could wait for each other for ever. The *overdraft* prevents that: the request that has waited longest
//! goes on without room, up to `raudal.answer.max.bytes`.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use futures_util::future::{Either, select};

use super::client_session::Peer;
use super::close::Close;
use crate::broker::state::{Phase, Shard};
use crate::protocol::wire::{DecodedSize, ProduceRequest, Request, RequestHeader};
use crate::runtime::env::{Env, Stream, race};

/// What a connection may use by itself, so that small requests never wait.
pub const FREE_BYTES: usize = 64 << 10;
/// An array element of a request, its part of the reply with an error message, and what an API keeps for it.
pub const ELEMENT_BYTES: usize = 512;
/// A partition that a reply describes although the request did not name it.
pub const PARTITION_BYTES: usize = 256;
/// A request's text is in the decoded request, and may be in the reply and in its encoding.
const COPIES_OF_TEXT: usize = 3;

/// The charge for a connection's current request. Its outbox ends the last one.
#[derive(Default)]
pub struct Charge {
    needed_bytes: Cell<usize>,
    /// Its part of the shard's budget.
    shared_bytes: Cell<usize>,
    has_overdraft: Cell<bool>,
}

impl Charge {
    /// Zero for a request that is free.
    #[inline]
    pub fn bytes(&self) -> usize {
        Some(self.needed_bytes.get()).filter(|&bytes| bytes > FREE_BYTES).unwrap_or(0)
    }
}

fn cost(size: DecodedSize) -> usize {
    size.elements * ELEMENT_BYTES + size.copied_bytes * COPIES_OF_TEXT
}

/// Decodes a request of a supported version over `request`, once the shard has room for it.
#[inline]
pub async fn decode<E: Env, R: Request>(
    shard: &Shard<E>,
    peer: &Peer<E>,
    header: RequestHeader,
    frame: &[u8],
    request: &mut R,
) -> Result<(), Close> {
    if !R::VERSIONS.contains(&header.version) {
        return Err(Close::Unsupported(header));
    }
    // Only decoding tells the size. Nothing else runs meanwhile, so one request at most is decoded without room.
    let bytes = cost(header.decode_body(frame, request)?);
    if !peer.try_charge(shard, bytes)? {
        *request = R::default();
        // A producer with acks=0 may hang up as soon as it has sent its records.
        Box::pin(peer.wait_for_room(shard, bytes, R::KEY != ProduceRequest::KEY)).await?;
        header.decode_body(frame, request)?;
    }
    Ok(())
}

impl<E: Env> Peer<E> {
    /// Adds `bytes` to the current request's charge, and waits for room if it must.
    #[inline]
    pub(in crate::broker) async fn add_charge(&self, shard: &Shard<E>, bytes: usize) -> Result<(), Close> {
        if self.try_charge(shard, bytes)? {
            Ok(())
        } else {
            Box::pin(self.wait_for_room(shard, bytes, true)).await
        }
    }

    /// Says whether there was room.
    #[inline]
    fn try_charge(&self, shard: &Shard<E>, bytes: usize) -> Result<bool, Close> {
        let charge = &self.charge;
        let limit = shard.config.settings.max_answer_bytes;
        let needed_bytes = charge.needed_bytes.get() + bytes;
        if needed_bytes > limit {
            return Err(Close::TooLarge(limit));
        }
        if needed_bytes > FREE_BYTES.max(charge.shared_bytes.get()) && !charge.has_overdraft.get() {
            let step = self.next_step(shard, needed_bytes);
            let Some(share) = step.and_then(|step| shard.clients.answer_memory.try_take(step)) else {
                return Ok(false);
            };
            charge.shared_bytes.update(|shared| shared + share.into_amount());
        }
        self.set_charge(needed_bytes);
        Ok(true)
    }

    /// What to ask of the budget, unless `needed_bytes` could never fit. The budget serves the smallest first, so
    /// steps that grow with the charge let a small request pass large ones.
    fn next_step(&self, shard: &Shard<E>, needed_bytes: usize) -> Option<usize> {
        let shared_bytes = self.charge.shared_bytes.get();
        let step = (needed_bytes - shared_bytes).max(shared_bytes / 4);
        (shared_bytes + step <= shard.config.settings.answer_memory_bytes).then_some(step)
    }

    async fn wait_for_room(&self, shard: &Shard<E>, bytes: usize, ends_at_hangup: bool) -> Result<(), Close> {
        let charge = &self.charge;
        let clients = &shard.clients;
        let needed_bytes = charge.needed_bytes.get() + bytes;
        let shared = pin!(async {
            match self.next_step(shard, needed_bytes) {
                Some(step) => clients.answer_memory.take(step).await,
                None => std::future::pending().await,
            }
        });
        let overdraft = pin!(clients.overdraft.take(1));
        let hangup = poll_fn(|cx| if ends_at_hangup { self.stream.poll_hangup(cx) } else { Poll::Pending });
        let interruption = race(hangup, shard.lifecycle.reached(Phase::Stopping));
        clients.shortage.notify();
        match race(select(shared, overdraft), interruption).await {
            Some(Either::Left((share, _))) => {
                charge.shared_bytes.update(|shared| shared + share.into_amount())
            }
            Some(Either::Right((overdraft, _))) => charge.has_overdraft.set(overdraft.into_amount() > 0),
            None if shard.lifecycle.is_stopping() => return Err(Close::Stopping),
            None => return Err(Close::Abandoned),
        }
        self.set_charge(needed_bytes);
        Ok(())
    }

    #[inline]
    fn set_charge(&self, needed_bytes: usize) {
        let before = self.charge.bytes();
        self.charge.needed_bytes.set(needed_bytes);
        self.pace.held_bytes.update(|held| held - before + self.charge.bytes());
    }

    /// Gives back all that the current request was charged.
    #[inline]
    pub fn end_charge(&self, shard: &Shard<E>) {
        if self.charge.bytes() > 0 {
            shard.clients.answer_memory.release(self.charge.shared_bytes.take());
            shard.clients.overdraft.release(self.charge.has_overdraft.take().into());
            self.pace.releases.update(|count| count + 1);
        }
        self.set_charge(0);
    }
}
