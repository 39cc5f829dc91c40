//! The long-lived tasks that every shard runs.

use std::rc::Rc;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, join_all};

use super::dispatch::{PeerConnection, serve_local_requests, serve_peer_connections};
use super::memory_release::release_memory;
use super::metadata_updates::{MetadataUpdate, apply_metadata_updates};
use crate::broker::balancer::{BalancerRequest, run_balancer, serve_balancer_requests};
use crate::broker::metrics::{MetricsRequest, serve_metrics_requests};
use crate::broker::replicas::{Cleaner, DirMover, Flusher, LogRepairer, Scrubber, run_dir_failures};
use crate::broker::replication::{HandoverChannels, Replication};
use crate::broker::rpc::{ShardRequest, ShardResponse};
use crate::broker::server::{self, ConnectionQuotas, SocketRouter};
use crate::broker::share::run_share_tasks;
use crate::broker::share_groups::run_state_sync;
use crate::broker::state::{Phase, Shard};
use crate::broker::tiering::run_tiering;
use crate::broker::transactions::MarkerSender;
use crate::net::rpc::LocalServer;
use crate::runtime::env::{Env, race};

/// The channels on which a shard's tasks receive work from other threads.
pub struct ShardInputs<E: Env> {
    pub metadata_updates: flume::Receiver<MetadataUpdate>,
    pub local_requests: LocalServer<ShardRequest, ShardResponse>,
    pub peer_connections: flume::Receiver<PeerConnection<E>>,
    pub metrics_requests: flume::Receiver<MetricsRequest>,
    pub balancer_requests: flume::Receiver<BalancerRequest>,
    /// The senders for every shard's `balancer_requests`. Only shard 0, which runs the balancer, has them.
    pub balanced_shards: Vec<flume::Sender<BalancerRequest>>,
    pub handover: HandoverChannels,
    /// Closes when the shard should stop serving.
    pub halt: flume::Receiver<()>,
}

/// Runs a shard's long-lived tasks until those in the list have ended. The journal and each log start their own
/// writer tasks.
///
/// The tasks are polled in the order of this list, which keeps a run of the simulator reproducible.
pub async fn run_tasks<E: Env>(
    shard: &Rc<Shard<E>>,
    inputs: ShardInputs<E>,
    serve_clients: impl Future<Output = ()>,
) {
    let ShardInputs {
        metadata_updates,
        local_requests,
        peer_connections,
        metrics_requests,
        balancer_requests,
        balanced_shards,
        handover,
        halt,
    } = inputs;
    let replicas = &*shard.replicas;
    let replication = Replication::new(shard);
    // The marker sender wakes for every transaction. In the list below, each wake-up would poll all the other tasks too.
    E::spawn(send_markers(shard.clone()));
    E::spawn(run_tiering(shard.clone()));
    E::spawn(run_share_tasks(shard.clone()));
    let tasks = [
        apply_metadata_updates(shard, metadata_updates).boxed_local(),
        serve_clients.boxed_local(),
        cancel_on_stop(
            shard,
            serve_peer_connections(shard, &replication, peer_connections),
        ),
        replication.run(handover).boxed_local(),
        stop_when_halted(shard, halt).boxed_local(),
        cancel_on_stop(shard, serve_local_requests(shard, local_requests)),
        cancel_on_stop(
            shard,
            shard
                .hanging_transactions
                .run(shard.config.settings.hanging_check_ms),
        ),
        cancel_on_stop(shard, serve_metrics_requests(shard, metrics_requests)),
        cancel_on_stop(shard, run_state_sync(shard)),
        cancel_on_stop(shard, release_memory(shard)),
        cancel_on_stop(shard, claim_object_store(shard)),
        cancel_on_stop(shard, maintain_remote_cache(shard)),
        cancel_on_stop(shard, serve_balancer_requests(shard, balancer_requests)),
        cancel_on_stop(shard, run_balancer(shard, balanced_shards)),
        Flusher::new(replicas).run().boxed_local(),
        Cleaner::new(replicas).run_retention().boxed_local(),
        Cleaner::new(replicas).run_compaction().boxed_local(),
        Scrubber::new(replicas).run().boxed_local(),
        LogRepairer::new(replicas).run().boxed_local(),
        Cleaner::new(replicas)
            .run_space_monitor(&shard.metadata)
            .boxed_local(),
        DirMover::new(replicas).run().boxed_local(),
        run_dir_failures(replicas).boxed_local(),
    ];
    join_all(tasks).await;
}

async fn send_markers<E: Env>(shard: Rc<Shard<E>>) {
    let sender = MarkerSender::new(shard.replicas.clone(), shard.rpc.clone());
    cancel_on_stop(&shard, sender.run(&shard.coordinators)).await;
}

/// Tries the object store once at the start, so that a wrong key or prefix is logged before any topic needs the store.
async fn claim_object_store<E: Env>(shard: &Shard<E>) {
    if let Some(bucket) = shard.bucket.as_ref().filter(|_| shard.id.0 == 0) {
        shard.lifecycle.reached(Phase::Serving).await;
        if bucket.claim().await.is_ok() {
            tracing::info!("the object store is usable");
        }
    }
}

async fn maintain_remote_cache<E: Env>(shard: &Shard<E>) {
    if let Some(reader) = &shard.remote_reader {
        shard.lifecycle.reached(Phase::Serving).await;
        reader.run().await;
    }
}

/// Wraps a task that has nothing to finish, so that it is dropped when the shard stops.
fn cancel_on_stop<'a, E: Env>(
    shard: &'a Shard<E>,
    task: impl Future<Output = ()> + 'a,
) -> LocalBoxFuture<'a, ()> {
    race(task, shard.lifecycle.reached(Phase::Stopping))
        .map(drop)
        .boxed_local()
}

/// Waits for recovery, calls `on_ready` unless the shard is already stopping, and serves clients until the shard has
/// stopped and its connections have ended.
pub async fn serve_clients<E: Env>(
    shard: &Rc<Shard<E>>,
    listeners: Vec<E::Listener>,
    connection_quotas: ConnectionQuotas,
    router: SocketRouter<E>,
    on_ready: impl FnOnce(),
) {
    shard.lifecycle.reached(Phase::Serving).await;
    if !shard.lifecycle.is_stopping() {
        let partitions = shard.replicas.topics().logs().count();
        let checked_bytes = shard.storage.recovered_bytes.get();
        tracing::info!(shard = shard.id.0, partitions, checked_bytes, "shard recovered");
        // This counter should show how often serving reads misses the page cache, so recovery's reads are left out.
        shard.storage.cold_read_bytes.set(0);
        on_ready();
    }
    server::serve(shard.clone(), listeners, connection_quotas, router).await;
    shard.controller.disconnect();
}

async fn stop_when_halted<E: Env>(shard: &Shard<E>, halt: flume::Receiver<()>) {
    race(
        E::await_other_thread(halt.recv_async()),
        shard.lifecycle.reached(Phase::Stopping),
    )
    .await;
    shard.stop();
}
