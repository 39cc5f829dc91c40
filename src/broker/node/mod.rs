//! Wires a node's shards together and runs each from start to stop. Shard 0 also runs the node's part in
//! the cluster's metadata, which starts in `control.rs`.

mod active_controller;
mod clean_stop;
mod cluster_port;
mod controller_requests;
mod discovery;
mod dispatch;
mod leases;
mod liveness;
pub(crate) mod messages;
mod metadata_service;
mod metadata_updates;
mod old_copy;
mod publishing;
mod quorum_connections;
mod raft_loop;
mod run_record;
mod switching;
mod upgrading;

use std::rc::Rc;
use std::sync::Arc;

use dispatch::{PeerConnection, serve_local_requests, serve_peer_connections};
pub use dispatch::{ShardClient, ShardService};
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, OptionFuture, join, join_all};
use metadata_updates::{MetadataUpdate, apply_metadata_updates};

use crate::broker::metrics::{MAX_METRICS_REQUESTS, MetricsRequest, serve_metrics_requests};
use crate::broker::replicas::{Cleaner, Closed, Flusher, Lease, LogRepairer, Scrubber};
use crate::broker::replication::{Departure, Replication};
use crate::broker::rpc::{ShardRequest, ShardResponse};
use crate::broker::server::{self, Census};
use crate::broker::state::{Phase, Shard};
use crate::broker::transactions::MarkerSender;
use crate::config::{Address, Fsync, NodeConfig};
use crate::metadata::controller::Envelope;
use crate::metadata::raft::QuorumError;
use crate::metadata::{Node, NodeListener};
use crate::net::rpc::{LocalClient, LocalServer, local_channel};
use crate::protocol::ids::ShardId;
use crate::protocol::wire::Bytes;
use crate::runtime::env::{DiskError, Env, race};
use crate::security::listener::Protocol;
use crate::storage::journal::ReplayError;
use metadata_service::{Control, Wiring};

/// How many calls may wait for the controller. Further callers wait until there is space.
const MAX_QUEUED_CONTROLLER_CALLS: usize = 64;
/// How many requests from the node's other shards may wait for a shard. Further callers wait until there is space.
const MAX_QUEUED_SHARD_REQUESTS: usize = 256;
/// How many connections from other nodes may wait for a shard. Further ones are closed.
const MAX_QUEUED_PEER_CONNECTIONS: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error(transparent)]
    Metadata(#[from] QuorumError),
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Journal(#[from] ReplayError),
    #[error("{0} partition(s) could not be synced at shutdown")]
    Unsynced(usize),
}

/// Everything that one shard needs, ready to be sent to its thread.
pub struct ShardSeed<E: Env> {
    pub id: ShardId,
    pub config: Arc<NodeConfig>,
    pub lease: Arc<Lease>,
    controller: LocalClient<Envelope, Bytes>,
    local_shards: Vec<LocalClient<ShardRequest, ShardResponse>>,
    inputs: ShardInputs<E>,
    metrics_sender: flume::Sender<MetricsRequest>,
    census: Census,
    /// Gets a message if all the shard's logs have closed whole.
    closed_whole: flume::Sender<()>,
    first: Option<FirstShard<E>>,
}

/// The channels on which a shard's tasks receive work from other threads.
struct ShardInputs<E: Env> {
    metadata_updates: flume::Receiver<MetadataUpdate>,
    local_requests: LocalServer<ShardRequest, ShardResponse>,
    peer_connections: flume::Receiver<PeerConnection<E>>,
    metrics_requests: flume::Receiver<MetricsRequest>,
    departure: Departure,
    /// Closes when the shard should stop serving.
    halt: flume::Receiver<()>,
}

struct FirstShard<E: Env> {
    node: Node,
    wiring: Wiring<E>,
    closed_whole: flume::Receiver<()>,
}

/// Dropping this stops the node.
pub struct StopOnDrop(#[expect(dead_code, reason = "shard 0 watches for its drop")] flume::Sender<()>);

/// Makes one shard for each address, which is what its first listener advertises.
pub fn plan<E: Env>(config: NodeConfig, shards: Vec<Address>) -> (Vec<ShardSeed<E>>, StopOnDrop) {
    let config = Arc::new(config);
    let (controller, controller_calls) = local_channel(MAX_QUEUED_CONTROLLER_CALLS);
    let (closed_whole, all_closed) = flume::bounded(shards.len());
    let (stopper, stop) = flume::bounded(0);
    let (halter, halt) = flume::bounded(0);
    let (mailboxes, updates): (Vec<_>, Vec<_>) = shards.iter().map(|_| flume::bounded(1)).unzip();
    let (peer_connection_senders, peer_connections): (Vec<_>, Vec<_>) =
        shards.iter().map(|_| flume::bounded(MAX_QUEUED_PEER_CONNECTIONS)).unzip();
    let (local_shards, local_requests): (Vec<_>, Vec<_>) =
        shards.iter().map(|_| local_channel(MAX_QUEUED_SHARD_REQUESTS)).unzip();
    let rack = config.rack.clone().unwrap_or_else(|| format!("node-{}", config.node_id));
    let epoch = E::random().max(1);
    let cluster_address = config.cluster_address.clone();
    let listeners = config
        .security
        .listeners
        .iter()
        .filter(|door| !door.is_only_listener || door.protocol != Protocol::Plaintext);
    let listeners = listeners
        .map(|door| NodeListener {
            name: door.name.clone(),
            protocol: door.protocol as u8,
            shards: config.advertised.get(&door.name).cloned().unwrap_or_default(),
        })
        .collect();
    let syncs_always = config.fsync == Fsync::Always;
    let node = Node {
        id: config.node_id,
        rack,
        shards,
        listeners,
        epoch,
        cluster_address,
        syncs_always,
        ..Node::default()
    };
    let lease = Arc::new(Lease::new(E::now()));
    let (depart, begun) = flume::bounded(0);
    let (done, departed) = flume::bounded(mailboxes.len());
    let departure = Departure { begun, done };
    let wiring = Wiring {
        controller_calls,
        mailboxes,
        peer_connections: peer_connection_senders,
        lease: lease.clone(),
        stop,
        depart,
        departed,
        halt: halter,
    };
    let mut first = Some(FirstShard { node, wiring, closed_whole: all_closed });
    let census = Census::default();
    let receivers = updates.into_iter().zip(peer_connections).zip(local_requests);
    let seeds = (0..).zip(receivers).map(|(id, ((metadata_updates, peer_connections), local_requests))| {
        let (metrics_sender, metrics_requests) = flume::bounded(MAX_METRICS_REQUESTS);
        ShardSeed {
            id: ShardId(id),
            config: config.clone(),
            lease: lease.clone(),
            controller: controller.clone(),
            local_shards: local_shards.clone(),
            inputs: ShardInputs {
                metadata_updates,
                local_requests,
                peer_connections,
                metrics_requests,
                departure: departure.clone(),
                halt: halt.clone(),
            },
            metrics_sender,
            census: census.clone(),
            closed_whole: closed_whole.clone(),
            first: first.take(),
        }
    });
    (seeds.collect(), StopOnDrop(stopper))
}

impl<E: Env> ShardSeed<E> {
    /// Returns the channel on which another thread may ask for the shard's metrics.
    pub fn metrics_requests(&self) -> flume::Sender<MetricsRequest> {
        self.metrics_sender.clone()
    }

    /// Recovers, calls `on_ready`, serves until told to stop, drains, and syncs. Only shard 0 of a node
    /// with peers has a `cluster_listener`.
    pub async fn run(
        self,
        listeners: Vec<E::Listener>,
        cluster_listener: Option<E::Listener>,
        on_ready: impl FnOnce(),
    ) -> Result<(), NodeError> {
        let Self { id, config, lease, controller, local_shards, inputs, census, closed_whole, first, .. } =
            self;
        let shard = Shard::<E>::new(id, config.clone(), lease, controller, local_shards);
        let (controlling, all_closed) = first
            .map(|FirstShard { node, wiring, closed_whole }| {
                let shards = node.shards.len();
                (
                    Box::pin(Control::run(
                        config.clone(),
                        node,
                        wiring,
                        cluster_listener,
                        shard.quorum.clone(),
                    )),
                    (closed_whole, shards),
                )
            })
            .unzip();
        let serving = serve_clients(&shard, listeners, census, on_ready);
        let (controlled, ()) =
            join(OptionFuture::from(controlling), run_tasks(&shard, inputs, serving)).await;

        let closed = shard.replicas.close_logs().await;
        if closed.iter().all(|how| *how == Closed::Whole) {
            let _ = closed_whole.try_send(());
        }
        drop(closed_whole);
        if let Some((epoch, (all_closed, shards))) =
            controlled.transpose()?.flatten().zip(all_closed).filter(|_| !config.is_standalone())
        {
            let mut whole = 0;
            while E::await_other_thread(all_closed.recv_async()).await.is_ok() {
                whole += 1;
            }
            if whole == shards {
                clean_stop::store::<E>(&config.data_dir, epoch).await?;
            }
        }
        log_counters(&shard);
        match closed.iter().filter(|how| **how == Closed::Unsynced).count() {
            0 => Ok(()),
            unsynced => Err(NodeError::Unsynced(unsynced)),
        }
    }
}

/// Runs all of a shard's long-lived tasks until each has ended.
///
/// They are polled in the order of this list, which keeps a run of the simulator reproducible.
async fn run_tasks<E: Env>(
    shard: &Rc<Shard<E>>,
    inputs: ShardInputs<E>,
    serve_clients: impl Future<Output = ()>,
) {
    let ShardInputs { metadata_updates, local_requests, peer_connections, metrics_requests, departure, halt } =
        inputs;
    let replicas = &*shard.replicas;
    let replication = Replication::new(shard);
    let marker_sender = MarkerSender::new(shard.replicas.clone(), shard.rpc.clone());
    let tasks = [
        apply_metadata_updates(shard, metadata_updates).boxed_local(),
        serve_clients.boxed_local(),
        cancel_on_stop(shard, serve_peer_connections(shard, &replication, peer_connections)),
        replication.run(departure).boxed_local(),
        stop_when_halted(shard, halt).boxed_local(),
        cancel_on_stop(shard, serve_local_requests(shard, local_requests)),
        cancel_on_stop(shard, shard.hanging_transactions.run(shard.config.settings.hanging_check_ms)),
        cancel_on_stop(shard, marker_sender.run(&shard.coordinators)),
        cancel_on_stop(shard, serve_metrics_requests(shard, metrics_requests)),
        Flusher::new(replicas).run().boxed_local(),
        Cleaner::new(replicas).run_retention().boxed_local(),
        Cleaner::new(replicas).run_compaction().boxed_local(),
        Scrubber::new(replicas).run().boxed_local(),
        LogRepairer::new(replicas).run().boxed_local(),
        Cleaner::new(replicas).run_space_monitor(&shard.metadata).boxed_local(),
    ];
    join_all(tasks).await;
}

/// Wraps a task that has nothing to finish, so that it is dropped when the shard stops.
fn cancel_on_stop<'a, E: Env>(
    shard: &'a Shard<E>,
    task: impl Future<Output = ()> + 'a,
) -> LocalBoxFuture<'a, ()> {
    race(task, shard.lifecycle.reached(Phase::Stopping)).map(drop).boxed_local()
}

/// Waits for recovery, calls `on_ready`, and serves clients until the shard has stopped and its connections have ended.
async fn serve_clients<E: Env>(
    shard: &Rc<Shard<E>>,
    listeners: Vec<E::Listener>,
    census: Census,
    on_ready: impl FnOnce(),
) {
    shard.lifecycle.reached(Phase::Serving).await;
    if !shard.lifecycle.is_stopping() {
        let partitions = shard.replicas.topics().logs().count();
        let checked_bytes = shard.storage.recovered_bytes.get();
        tracing::info!(shard = shard.id.0, partitions, checked_bytes, "shard recovered");
        // The metric is about clients' reads, so leave out those of recovery.
        shard.storage.cold_read_bytes.set(0);
        on_ready();
    }
    server::serve(shard.clone(), listeners, census).await;
    shard.controller.disconnect();
}

async fn stop_when_halted<E: Env>(shard: &Shard<E>, halt: flume::Receiver<()>) {
    race(E::await_other_thread(halt.recv_async()), shard.lifecycle.reached(Phase::Stopping)).await;
    shard.stop();
}

fn log_counters<E: Env>(shard: &Shard<E>) {
    let counters = &shard.counters;
    tracing::info!(
        shard = shard.id.0,
        requests = counters.requests.get(),
        produce_requests = counters.produce_requests.get(),
        produce_bytes = counters.produce_bytes.get(),
        cross_shard_messages = counters.cross_shard_messages.get(),
        sendfile_bytes = counters.sendfile_bytes.get(),
        cold_read_bytes = shard.storage.cold_read_bytes.get(),
        "shard stopped"
    );
}
