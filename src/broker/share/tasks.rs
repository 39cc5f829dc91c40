//! The work for share groups that no request asks for: loading their states, expiring locks and writing dead letters.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join3;

use super::dead_letter_writer::DeadLetterWriter;
use super::partitions::SharePartitions;
use crate::broker::state::{Phase, Shard};
use crate::metadata::Image;
use crate::runtime::env::{Env, race};

/// How often the shard looks for logs that have closed or opened without a change of the metadata, as in a repair.
const RELOAD_INTERVAL: Duration = Duration::from_secs(5);
/// The least time between two searches for expired locks, each of which visits all of the shard's share partitions.
const EXPIRY_PAUSE: Duration = Duration::from_millis(50);

/// Runs until the shard stops.
pub async fn run_share_tasks<E: Env>(shard: Rc<Shard<E>>) {
    let tasks = join3(
        follow_leadership(&shard.shares),
        expire_locks(&shard.shares),
        start_dead_letter_writers(&shard),
    );
    race(tasks, shard.lifecycle.reached(Phase::Stopping)).await;
}

async fn follow_leadership<E: Env>(shares: &SharePartitions<E>) {
    let replicas = &shares.replicas;
    let mut seen = Arc::<Image>::default();
    loop {
        let affected = replicas.topics().replicas_affected_since(&seen);
        seen = replicas.applied_image();
        for replica in affected {
            shares.reload(replica.key);
            E::yield_if_needed().await;
        }
        shares.reload_outdated();
        let has_new_image = || !Arc::ptr_eq(&seen, &replicas.topics().applied_image);
        race(
            replicas.image_applied.until(has_new_image),
            E::sleep(RELOAD_INTERVAL),
        )
        .await;
    }
}

/// One timer serves all the locks of the shard. An acknowledgement does not reset it, so while consumers keep up, it
/// fires once in a lock's duration and finds nothing to do.
async fn expire_locks<E: Env>(shares: &SharePartitions<E>) {
    loop {
        let awaited = shares.next_expiry.get();
        let has_changed = shares.has_work.until(|| shares.next_expiry.get() != awaited);
        let Some(expiry) = awaited else {
            has_changed.await;
            continue;
        };
        if race(E::sleep_until(expiry), has_changed).await.is_none() {
            continue;
        }
        shares.next_expiry.set(None);
        let now = E::now();
        for partition in shares.all() {
            let next_expiry = partition.deliveries.borrow().next_expiry();
            if next_expiry.is_some_and(|expiry| expiry <= now) {
                let rules = shares.settings_of(&partition.group).rules;
                // Nobody waits for the result. If the change is lost, so are the locks.
                let _ = shares.update(&partition, |deliveries| deliveries.expire_locks(now, &rules));
            } else {
                shares.schedule_work(&partition);
            }
            E::yield_if_needed().await;
        }
        E::sleep(EXPIRY_PAUSE).await;
    }
}

/// Starts a task for each share partition that has dead letters, so that one whose topic is unwritable holds up no other.
async fn start_dead_letter_writers<E: Env>(shard: &Rc<Shard<E>>) {
    let writer = Rc::new(DeadLetterWriter::new(shard.clone()));
    let waiting = &shard.shares.with_new_dead_letters;
    loop {
        shard.shares.has_work.until(|| !waiting.borrow().is_empty()).await;
        for partition in waiting.take() {
            let (shard, writer) = (shard.clone(), writer.clone());
            E::spawn(async move {
                race(
                    writer.write_all(&partition),
                    shard.lifecycle.reached(Phase::Stopping),
                )
                .await;
            });
        }
    }
}
