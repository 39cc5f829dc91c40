//! Carries errands between nodes, over one connection from shard to shard that lasts while it is used.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::messages::{Errand, Outcome, Returned, Sent};
use super::{MAX_IN_HAND, TIMEOUT, carry_out};
use crate::broker::state::{Phase, Shard};
use crate::net::channel::Channel;
use crate::net::internode::{Link, PeerError, Purpose, dial_shard};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::encode_message;
use crate::runtime::env::{Env, Signal, race};

/// The sender closes an unused connection after this, and the receiver after twice as long.
const IDLE: Duration = Duration::from_secs(30);
/// Holds a transaction over every partition that there can be.
const MAX_FRAME_BYTES: usize = 64 << 20;

#[derive(Default)]
struct Courier {
    /// Each errand is somebody's one request or transaction, and those are bounded.
    unsent: RefCell<Vec<u8>>,
    awaited: RefCell<BTreeMap<u64, Rc<Awaited>>>,
    last_id: Cell<u64>,
    is_over: Cell<bool>,
    /// Notified when there is more to send, and when it is over.
    stirred: Signal,
}

#[derive(Default)]
struct Awaited {
    outcome: Cell<Option<Outcome>>,
    is_done: Cell<bool>,
    done: Signal,
}

impl Awaited {
    fn finish(&self, outcome: Option<Outcome>) {
        self.outcome.set(outcome);
        self.is_done.set(true);
        self.done.notify();
    }
}

/// A broker, and whether the errands are surveys. Those have a connection of their own, so that a large or
/// late one holds up no transaction.
type Route = (BrokerId, bool);

#[derive(Default)]
pub(in crate::broker) struct Couriers(RefCell<BTreeMap<Route, Rc<Courier>>>);

pub(in crate::broker) async fn send<E: Env>(
    shard: &Shard<E>,
    broker: BrokerId,
    errand: Errand,
) -> Option<Outcome> {
    let own = shard.share()?;
    let route = (broker, matches!(errand, Errand::GroupSurvey(_) | Errand::LogSurvey(_)));
    let courier =
        shard.post.couriers.0.borrow_mut().entry(route).or_insert_with(|| start(own, route)).clone();
    courier.last_id.update(|id| id + 1);
    let id = courier.last_id.get();
    let awaited = Rc::<Awaited>::default();
    courier.awaited.borrow_mut().insert(id, awaited.clone());
    encode_message(&Sent { id, errand }, &mut courier.unsent.borrow_mut(), &mut Vec::new());
    courier.stirred.notify();
    if race(awaited.done.until(|| awaited.is_done.get()), E::sleep(TIMEOUT)).await.is_none() {
        // The connection may be dead without anybody having said so.
        courier.is_over.set(true);
        courier.stirred.notify();
    }
    awaited.outcome.take()
}

fn start<E: Env>(shard: Rc<Shard<E>>, route: Route) -> Rc<Courier> {
    let courier = Rc::<Courier>::default();
    let own = courier.clone();
    E::spawn(async move {
        let is_over = race(own.stirred.until(|| own.is_over.get()), shard.lifecycle.reached(Phase::Stopping));
        race(carry(&shard, route.0, &own), is_over).await;
        shard.post.couriers.0.borrow_mut().remove(&route);
        own.awaited.take().into_values().for_each(|awaited| awaited.finish(None));
    });
    courier
}

async fn carry<E: Env>(shard: &Shard<E>, broker: BrokerId, courier: &Courier) -> Result<(), PeerError> {
    let stream = dial_shard(shard, broker, Purpose::Errands).await?;
    let mut link = Link::<E>::new(&stream, &shard.buffers, MAX_FRAME_BYTES);
    loop {
        // Whoever starts this has subscribed its task to `stirred`.
        let input = poll_fn(|cx| link.poll_sending_from(cx, &courier.unsent));
        match race(input, E::sleep(IDLE)).await {
            Some(outcome) => outcome?,
            None if courier.awaited.borrow().is_empty() => return Ok(()),
            None => {}
        }
        while let Some((Returned { id, outcome }, _)) = link.arrived()? {
            if let Some(awaited) = courier.awaited.borrow_mut().remove(&id) {
                awaited.finish(Some(outcome));
            }
        }
        E::yield_if_needed().await;
    }
}

/// Carries out the errands that arrive on a connection, many at a time.
pub async fn serve_peer<E: Env>(shard: &Shard<E>, stream: &Channel<E>) -> Result<(), PeerError> {
    let mut link = Link::<E>::new(stream, &shard.buffers, MAX_FRAME_BYTES);
    let mut in_hand = FuturesUnordered::new();
    loop {
        while in_hand.len() < MAX_IN_HAND
            && let Some((Sent { id, errand }, _)) = link.arrived()?
        {
            in_hand.push(async move { Returned { id, outcome: carry_out(shard, errand).await } });
        }
        let progress = poll_fn(|cx| {
            let was_full = in_hand.len() >= MAX_IN_HAND;
            while let Poll::Ready(Some(returned)) = in_hand.poll_next_unpin(cx) {
                link.queue(&returned);
            }
            match link.poll_flush(cx)? {
                // A peer that does not take its outcomes is not read either.
                Poll::Pending => Poll::Pending,
                Poll::Ready(()) if in_hand.len() >= MAX_IN_HAND => Poll::Pending,
                Poll::Ready(()) if was_full => Poll::Ready(Ok(())),
                Poll::Ready(()) => link.poll_input(cx),
            }
        });
        race(progress, E::sleep(2 * IDLE)).await.ok_or_else(PeerError::timed_out)??;
        E::yield_if_needed().await;
    }
}
