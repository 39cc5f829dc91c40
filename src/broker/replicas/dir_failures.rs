//! Gives up a shard's replicas in a data directory that has failed.
//!
//! Such a replica counts as having lost its records. So the rules for a lost log apply (`docs/damage.md`): another replica
//! leads, and this one is copied again, into a directory that is online, once that cannot discard a committed record.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join, join_all};

use super::replica::Replica;
use super::replica_manager::ReplicaManager;
use crate::broker::state::Phase;
use crate::config::Fsync;
use crate::runtime::env::{Env, race};
use crate::storage::dirs::{DataDir, Home};

/// How often a shard looks whether shard 0's probe has taken a directory offline.
const CHECK_PAUSE: Duration = Duration::from_millis(250);
/// The pause between attempts to create an empty log. Each one costs a record in the metadata log.
const RETRY_PAUSE: Duration = Duration::from_secs(3);

/// Runs until the shard stops.
pub async fn run_dir_failures<E: Env>(replicas: &ReplicaManager<E>) {
    let dirs = &replicas.disks.dirs;
    if dirs.has_several() {
        let watching = join_all(dirs.all().iter().map(|dir| watch(replicas, dir)));
        race(
            join(watching, retry_empty_logs(replicas)),
            replicas.lifecycle.reached(Phase::Stopping),
        )
        .await;
        let failed = dirs.all().iter().filter(|dir| !dir.is_online());
        failed.for_each(|dir| E::give_up_data_dir(&dir.path));
    }
}

/// Reports the loss again for each replica whose empty log could not be created, which makes it start again. That waits
/// until it can succeed, since the reports would otherwise use up the space that is reserved for the metadata log.
async fn retry_empty_logs<E: Env>(replicas: &ReplicaManager<E>) {
    let disks = &replicas.disks;
    let is_due = |replica: &Replica<E>| {
        replica.damage.awaits_empty_log.get()
            && !replica.is_lost()
            && replicas.can_copy_again(&replica.state())
    };
    loop {
        E::sleep(RETRY_PAUSE).await;
        let is_any_due = replicas.topics().replicas().any(|replica| is_due(replica));
        let has_space = disks.online().any(|storage| !storage.is_full.get());
        if is_any_due && has_space && disks.store_inventory().await.is_ok() {
            for replica in replicas.topics().replicas().filter(|replica| is_due(replica)) {
                replica.note_lost(&replicas.storage, 0);
            }
        }
    }
}

async fn watch<E: Env>(replicas: &ReplicaManager<E>, dir: &DataDir) {
    while dir.is_online() {
        E::sleep(CHECK_PAUSE).await;
    }
    E::give_up_data_dir(&dir.path);
    let mut image = replicas.applied_image();
    give_up_replicas(replicas, dir).await;
    // Closing only ends the journal's tasks. It keeps every entry that a segment lacks, in case the disk comes back.
    let _ = replicas.disks.storage_in(dir).journal.close().await;
    // A log that was being opened when the directory failed appears only with the next image.
    loop {
        let has_new_image = || !Arc::ptr_eq(&replicas.topics().applied_image, &image);
        replicas.image_applied.until(has_new_image).await;
        image = replicas.applied_image();
        give_up_replicas(replicas, dir).await;
        E::sleep(CHECK_PAUSE).await;
    }
}

async fn give_up_replicas<E: Env>(replicas: &ReplicaManager<E>, dir: &DataDir) {
    let dirs = &replicas.disks.dirs;
    let all: Vec<_> = replicas.topics().replicas().cloned().collect();
    let mut has_changed = false;
    for replica in all {
        let is_affected = || {
            // Reporting a loss makes the replica start again. Without any directory to start in, that would never end.
            let awaits_dir = dirs.online().next().is_none() && !replica.is_open_or_opening();
            dirs.placement().home(replica.key) == Some(Home::In(dir.index)) && !awaits_dir
        };
        if !replica.is_lost() && is_affected() {
            let syncs_always = replicas.config.fsync == Fsync::Always;
            replica
                .give_up_with_disk(&replicas.storage, syncs_always, is_affected)
                .await;
            has_changed = true;
        }
        E::yield_if_needed().await;
    }
    if has_changed {
        replicas.notify_leadership_change();
    }
}
