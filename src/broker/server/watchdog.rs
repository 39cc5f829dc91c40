//! Decides when to close a connection regardless of what it is waiting for: when its client does not log in, is idle,
//! or is too slow while it holds memory that others need, and when the shard stops.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::future::select;

use crate::broker::session::{ClientSession, CloseReason, TransferProgress};
use crate::broker::state::{Clients, Phase, Shard};
use crate::runtime::env::{Env, race};

/// How long a stopping shard waits for a client to read its last responses.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// The time over which a client's speed is measured while memory is short.
const MEASURING_INTERVAL: Duration = Duration::from_secs(1);
/// A client is too slow if it would need more than this many intervals to transfer as many bytes as it holds.
const MAX_INTERVALS_TO_TRANSFER: u64 = 32;

/// Returns when the connection must be closed. The watchdog runs in the same task as the request loop, so its wait for
/// the shard to stop also wakes the request loop, which then stops reading.
pub async fn run_watchdog<E: Env>(
    shard: &Shard<E>,
    client: &ClientSession<E>,
    login_deadline: Instant,
) -> Result<(), CloseReason> {
    let timed_out = async {
        if client.identity.get().is_none() {
            E::sleep_until(login_deadline).await;
            client.identity.get().ok_or(CloseReason::HandshakeTimeout)?;
        }
        client
            .wait_until_idle_for(Duration::from_millis(shard.config.settings.max_idle_ms))
            .await;
        Ok(())
    };
    let stalled = async {
        let held_bytes = wait_until_stalled::<E>(&shard.clients, &client.progress).await;
        Err(CloseReason::Stalled(held_bytes))
    };
    match race(
        select(pin!(timed_out), pin!(stalled)),
        shard.lifecycle.reached(Phase::Stopping),
    )
    .await
    {
        Some(ended) => ended.factor_first().0,
        None => {
            E::sleep(DRAIN_TIMEOUT).await;
            Ok(())
        }
    }
}

/// Waits until the client has been too slow for one interval while it held memory that others need. Returns how many
/// bytes the connection holds.
async fn wait_until_stalled<E: Env>(clients: &Clients, progress: &TransferProgress) -> usize {
    loop {
        wait_until_holding_scarce_memory::<E>(clients, progress).await;
        let earlier_release_count = progress.release_count.get();
        let earlier_transferred_bytes = progress.transferred_bytes.get();
        E::sleep(MEASURING_INTERVAL).await;
        let transferred_bytes = progress.transferred_bytes.get() - earlier_transferred_bytes;
        let held_bytes = progress.held_bytes.get();
        let is_slow = transferred_bytes * MAX_INTERVALS_TO_TRANSFER < held_bytes as u64;
        let has_released = progress.release_count.get() != earlier_release_count;
        if is_slow
            && !has_released
            && is_client_holding_memory(progress)
            && clients.is_short_of_memory(E::now())
        {
            return held_bytes;
        }
    }
}

/// Waits until the client holds memory while the shard is short of it. This future subscribes only to the shortage. A
/// change in the held memory needs no wake-up, because only the connection's own task makes such a change, and that
/// task polls this future afterwards.
async fn wait_until_holding_scarce_memory<E: Env>(clients: &Clients, progress: &TransferProgress) {
    let mut subscription = None;
    poll_fn(|cx| {
        if !is_client_holding_memory(progress) {
            subscription = None;
        } else if clients.is_short_of_memory(E::iteration_start()) {
            return Poll::Ready(());
        } else {
            subscription.get_or_insert_with(|| clients.shortage.subscribe(cx.waker()));
        }
        Poll::Pending
    })
    .await
}

/// Returns whether the connection holds memory whose release depends on the client, and not on the broker.
fn is_client_holding_memory(progress: &TransferProgress) -> bool {
    progress.held_bytes.get() > 0 && !progress.is_waiting_on_broker.get()
}
