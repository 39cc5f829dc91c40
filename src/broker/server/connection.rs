//! One connection. Produce requests overlap. Any other waits for those before it, as in Kafka.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::select;

use super::entry::{Arrival, enter};
use super::watchdog::give_up;
use crate::broker::api::{self, FetchState, ProduceState};
use crate::broker::session::Close;
use crate::broker::session::{self, Frame, Holding, Login, Outbox};
use crate::broker::state::{Phase, Shard};
use crate::net::channel::{Inbox, linger};
use crate::protocol::wire::{FetchRequest, ProduceRequest, Request, RequestHeader};
use crate::runtime::env::{Env, race};

/// A shard's connections pass one state around, which then stays in the CPU's cache. A second exists
/// only while a produce is suspended.
pub type Producing<E> = Cell<Option<Box<ProduceState<E>>>>;

pub async fn run<E: Env>(
    shard: &Shard<E>,
    producing: &Producing<E>,
    arrival: Arrival<E>,
) -> Result<(), Close> {
    let deadline = E::now() + Duration::from_millis(shard.config.settings.handshake_timeout_ms);
    let peer = enter(shard, arrival, deadline).await?;
    let _counted = peer.count_in(shard);
    let served = async {
        let mut outbox = Outbox::new(shard, &peer);
        let outcome = exchange(shard, producing, &mut outbox).await;
        peer.pace.is_excused.set(false);
        if !matches!(outcome, Err(Close::Network(_) | Close::Storage(_) | Close::Backlog(_)))
            && outbox.flush().await.is_ok()
        {
            outbox.end_charge();
            Box::pin(linger::<E>(&peer.stream)).await;
        }
        outcome
    };
    select(pin!(served), pin!(give_up(shard, &peer, deadline))).await.factor_first().0
}

async fn exchange<'a, E: Env>(
    shard: &'a Shard<E>,
    producing: &Producing<E>,
    outbox: &mut Outbox<'a, E>,
) -> Result<(), Close> {
    let peer = outbox.peer;
    let buffers = &shard.buffers;
    let settings = &shard.config.settings;
    let max_frame_bytes =
        || if peer.identity.get().is_some() { settings.max_request_bytes } else { settings.max_login_bytes };
    let mut inbox = Inbox::new(buffers, max_frame_bytes());
    let mut fetching = None::<Box<FetchState<E>>>;
    let mut room = None;
    loop {
        if let Some(frame_bytes) = inbox.frame_bytes_to_reserve() {
            room = Some(make_room(shard, frame_bytes, &mut inbox, outbox).await?);
        }
        if !receive(shard, &mut inbox, outbox).await? {
            return Ok(());
        }
        E::yield_if_needed().await;
        while let Some(frame) = inbox.frame()? {
            let frame_bytes = frame.len();
            shard.counters.requests.add(1);
            if peer.login.is_barred::<E>() {
                Box::pin(log_in(shard, frame, outbox)).await?;
                inbox.consume(frame_bytes);
                inbox.max_frame_bytes = max_frame_bytes();
            } else if let header @ RequestHeader { api_key: ProduceRequest::KEY, .. } =
                RequestHeader::decode(frame)?
            {
                peer.begin_request(shard);
                let mut state = producing.take().unwrap_or_default();
                peer.pace.is_excused.set(true);
                api::produce(shard, header, frame, &mut state, outbox).await?;
                peer.pace.is_excused.set(false);
                producing.set(Some(state));
                inbox.consume(frame_bytes);
            } else {
                // This one may wait for long, so it must not hold on to the read buffer.
                let header = RequestHeader::decode(frame)?;
                peer.begin_request(shard);
                peer.note_client_id(frame);
                let frame = Frame::copy(header, frame, buffers, room.take());
                inbox.consume(frame_bytes);
                inbox.shrink();
                peer.pace.is_excused.set(false);
                outbox.flush().await?;
                peer.pace.is_excused.set(true);
                if header.api_key == FetchRequest::KEY {
                    api::fetch(shard, frame, fetching.get_or_insert_default(), outbox).await?;
                    fetching.take_if(|state| !state.is_small());
                } else {
                    api::answer(shard, frame, outbox).await?;
                    peer.login.check_not_failed()?;
                    peer.doubts.check()?;
                }
                peer.pace.is_excused.set(false);
                peer.finish_request(shard, header);
            }
            room = None;
            if outbox.is_full() || peer.pause.get().is_some() {
                inbox.shrink();
                Box::pin(hold_back(shard, outbox)).await?;
            }
            outbox.end_charge();
            if inbox.frame()?.is_some() {
                E::yield_if_needed().await;
            }
        }
    }
}

/// Sends replies until more bytes have arrived. It gives `false` if no more requests are to be read.
async fn receive<E: Env>(
    shard: &Shard<E>,
    inbox: &mut Inbox<'_>,
    outbox: &mut Outbox<'_, E>,
) -> Result<bool, Close> {
    let peer = outbox.peer;
    let received = poll_fn(|cx| {
        let _ = outbox.poll_flush(cx)?;
        if shard.lifecycle.is_stopping() {
            return Poll::Ready(Ok(0));
        }
        let is_frugal = shard.clients.are_requests_waiting();
        let filled =
            if outbox.is_full() { Poll::Pending } else { inbox.poll_fill(cx, &peer.stream, is_frugal) };
        peer.pace.is_excused.set(filled.is_pending() && outbox.is_full_of_appends());
        if filled.is_pending() {
            inbox.shrink();
        }
        filled.map_err(Close::from)
    });
    let received_bytes = received.await?;
    peer.touch();
    peer.pace.moved(received_bytes);
    Ok(received_bytes > 0)
}

/// Reads no further in a large request until the shard has memory for all of it.
async fn make_room<'a, E: Env>(
    shard: &'a Shard<E>,
    frame_bytes: usize,
    inbox: &mut Inbox<'_>,
    outbox: &mut Outbox<'a, E>,
) -> Result<Holding<'a>, Close> {
    let mut room = pin!(race(
        shard.clients.reserve_request_memory(frame_bytes),
        shard.lifecycle.reached(Phase::Stopping)
    ));
    let share = poll_fn(|cx| {
        let _ = outbox.poll_flush(cx)?;
        let share = room.as_mut().poll(cx);
        if share.is_pending() {
            inbox.shrink();
        }
        share.map(|share| share.ok_or(Close::Stopping))
    });
    let share = share.await?;
    inbox.has_reserved_memory = true;
    Ok(outbox.peer.pace.hold(share))
}

/// Waits until the outbox has room again, and any pause for a quota is over.
async fn hold_back<E: Env>(shard: &Shard<E>, outbox: &mut Outbox<'_, E>) -> Result<(), Close> {
    if let Some(pause) = outbox.peer.pause.take() {
        let start = E::now();
        outbox.flush().await?;
        outbox.end_charge();
        session::sit_out(shard, outbox.peer, pause.saturating_sub(E::now() - start)).await?;
    }
    poll_fn(|cx| match outbox.poll_flush(cx)? {
        Poll::Pending if outbox.is_full() => {
            outbox.peer.pace.is_excused.set(outbox.is_full_of_appends());
            Poll::Pending
        }
        _ => Poll::Ready(Ok(())),
    })
    .await
}

/// Takes a frame from a client that has not authenticated, or whose session has run out.
async fn log_in<E: Env>(shard: &Shard<E>, frame: &[u8], outbox: &mut Outbox<'_, E>) -> Result<(), Close> {
    let peer = outbox.peer;
    outbox.flush().await?;
    if peer.login.expects_bare_token() {
        session::step(shard, peer, frame).await.iter().for_each(|token| outbox.push_bare(token));
    } else {
        let header = RequestHeader::decode(frame)?;
        if !Login::needs_no_login(header.api_key) {
            let reason = match peer.identity.get() {
                Some(_) => "its session has outlasted connections.max.reauth.ms".to_owned(),
                None => format!(
                    "it called API {} before logging in, and this listener needs SASL",
                    header.api_key
                ),
            };
            return Err(Close::Authentication(reason));
        }
        peer.begin_request(shard);
        peer.note_client_id(frame);
        api::answer(shard, Frame::copy(header, frame, &shard.buffers, None), outbox).await?;
        peer.finish_request(shard, header);
    }
    peer.login.check_not_failed()
}
