//! One connection. Produce requests overlap. Any other waits for those before it, as in Kafka.

use std::cell::Cell;
use std::future::poll_fn;
use std::net::IpAddr;
use std::task::Poll;
use std::time::Duration;

use super::inbox::Inbox;
use crate::api::{self, Close, FetchState, Outbox, Peer, ProduceState};
use crate::env::{Env, Stream, race};
use crate::shard::{Phase, Shard};
use crate::wire::{FetchRequest, ProduceRequest, Request, RequestHeader};

/// How long a stopping shard waits for a client to take its last replies.
const DRAIN: Duration = Duration::from_secs(5);
/// How long a closing connection discards input. Closing on unread input sends a reset, which can
/// destroy replies that the client has not read yet.
const LINGER: Duration = Duration::from_millis(100);
/// What a fetch request larger than this has allocated is not kept for the next.
const KEPT_STATE_BYTES: usize = 64 << 10;

/// A shard's connections pass one state around, which then stays in the CPU's cache. A second exists
/// only while a produce is suspended.
pub type Producing<E> = Cell<Option<Box<ProduceState<E>>>>;

pub async fn run<E: Env>(
    shard: &Shard<E>,
    producing: &Producing<E>,
    stream: E::Stream,
    address: IpAddr,
) -> Result<(), Close> {
    let peer = Peer::new(stream, address);
    let served = async {
        let mut outbox = Outbox::new(shard, &peer);
        let outcome = exchange(shard, producing, &mut outbox).await;
        if !matches!(outcome, Err(Close::Network(_) | Close::Storage(_))) && outbox.flush().await.is_ok() {
            peer.stream.finish_sending();
            Box::pin(race(discard_input::<E>(&peer.stream), E::sleep(LINGER))).await;
        }
        outcome
    };
    race(served, give_up(shard, &peer)).await.unwrap_or(Ok(()))
}

/// Ends when the connection has been idle for too long, or has not drained in time. It also wakes the
/// connection's task when the shard starts to stop.
async fn give_up<E: Env>(shard: &Shard<E>, peer: &Peer<E>) {
    let max_idle = Duration::from_millis(shard.config.settings.max_idle_ms);
    if race(peer.idle_for(max_idle), shard.reached(Phase::Stopping)).await.is_none() {
        E::sleep(DRAIN).await;
    }
}

async fn exchange<E: Env>(
    shard: &Shard<E>,
    producing: &Producing<E>,
    outbox: &mut Outbox<'_, E>,
) -> Result<(), Close> {
    let (peer, buffers) = (outbox.peer, &shard.storage.buffers);
    let mut inbox = Inbox::new(buffers, shard.config.settings.max_request_bytes);
    let mut fetching = None::<Box<FetchState<E>>>;
    loop {
        let more = poll_fn(|cx| {
            let _ = outbox.poll_flush(cx)?;
            if shard.is_stopping() {
                return Poll::Ready(Ok(false));
            }
            let filled = if outbox.is_full() { Poll::Pending } else { inbox.poll_fill(cx, &peer.stream) };
            if filled.is_pending() {
                inbox.shrink();
            }
            filled.map_err(Close::from)
        });
        if !more.await? {
            return Ok(());
        }
        peer.touch();
        E::yield_if_needed().await;
        while let Some(frame) = inbox.frame()? {
            let (header, frame_bytes) = (RequestHeader::decode(frame)?, frame.len());
            shard.counters.requests.add(1);
            if header.api_key == ProduceRequest::KEY {
                let mut state = producing.take().unwrap_or_default();
                api::produce(shard, header, frame, &mut state, outbox).await?;
                producing.set(Some(state));
                inbox.consume(frame_bytes);
            } else {
                // This one may wait for long, so it must not hold on to the read buffer.
                let mut copy = buffers.take(frame_bytes);
                copy.extend_from_slice(frame);
                inbox.consume(frame_bytes);
                inbox.shrink();
                outbox.flush().await?;
                if header.api_key == FetchRequest::KEY {
                    api::fetch(shard, header, &copy, fetching.get_or_insert_default(), outbox).await?;
                    fetching.take_if(|_| frame_bytes > KEPT_STATE_BYTES);
                } else {
                    Box::pin(api::answer(shard, header, &copy, outbox)).await?;
                }
                buffers.give(copy);
            }
            if outbox.is_full() {
                inbox.shrink();
                poll_fn(|cx| match outbox.poll_flush(cx)? {
                    Poll::Pending if outbox.is_full() => Poll::Pending,
                    _ => Poll::Ready(Ok::<_, Close>(())),
                })
                .await?;
            }
            if inbox.frame()?.is_some() {
                E::yield_if_needed().await;
            }
        }
    }
}

async fn discard_input<E: Env>(stream: &E::Stream) {
    let mut discarded = Vec::new();
    while let Ok(1..) = poll_fn(|cx| stream.poll_recv(cx, 16 << 10, &mut discarded)).await {
        discarded.clear();
        E::yield_if_needed().await;
    }
}
