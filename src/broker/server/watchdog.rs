//! Says when to give up on a connection, whatever it is waiting for.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::future::select;

use crate::broker::session::Close;
use crate::broker::session::{Pace, Peer};
use crate::broker::state::{Clients, Phase, Shard};
use crate::runtime::env::{Env, race};

/// How long a stopping shard waits for a client to take its last replies.
const DRAIN: Duration = Duration::from_secs(5);
/// While memory is short, whoever holds some must move one part of it in each such time.
const PROBATION: Duration = Duration::from_secs(1);
const PARTS: u64 = 32;

/// It also wakes the connection's task when the shard starts to stop.
pub async fn give_up<E: Env>(shard: &Shard<E>, peer: &Peer<E>, login_deadline: Instant) -> Result<(), Close> {
    let patience = async {
        if peer.identity.get().is_none() {
            E::sleep_until(login_deadline).await;
            peer.identity.get().ok_or(Close::HandshakeTimeout)?;
        }
        peer.idle_for(Duration::from_millis(shard.config.settings.max_idle_ms)).await;
        Ok(())
    };
    let stalling = async { Err(Close::Stalled(stall::<E>(&shard.clients, &peer.pace).await)) };
    match race(select(pin!(patience), pin!(stalling)), shard.lifecycle.reached(Phase::Stopping)).await {
        Some(ended) => ended.factor_first().0,
        None => race(pending(), E::sleep(DRAIN)).await.unwrap_or(Ok(())),
    }
}

/// Ends, with the bytes that the connection holds, once it is too slow with memory that others need.
/// Only the connection's own task changes what it holds, so that needs no wake-up.
async fn stall<E: Env>(clients: &Clients, pace: &Pace) -> usize {
    let holds = || pace.held_bytes.get() > 0 && !pace.is_excused.get();
    loop {
        let mut subscription = None;
        let in_the_way = poll_fn(|cx| {
            if !holds() {
                subscription = None;
            } else if clients.is_short_of_memory(E::iteration_start()) {
                return Poll::Ready(());
            } else {
                subscription.get_or_insert_with(|| clients.shortage.subscribe(cx.waker()));
            }
            Poll::Pending
        });
        in_the_way.await;
        drop(subscription);
        let releases = pace.releases.get();
        let moved_bytes = pace.moved_bytes.get();
        E::sleep(PROBATION).await;
        let is_slow = (pace.moved_bytes.get() - moved_bytes) * PARTS < pace.held_bytes.get() as u64;
        if is_slow && holds() && pace.releases.get() == releases && clients.is_short_of_memory(E::now()) {
            return pace.held_bytes.get();
        }
    }
}
