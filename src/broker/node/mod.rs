//! Connects a node's shards to each other, and runs each from start to stop.
//!
//! `shard_tasks.rs` lists the tasks that every shard runs. Shard 0 also runs the node's metadata service, whose parts
//! and tasks are listed in `metadata_service.rs`.

mod active_controller;
mod authentication_switch;
mod clean_stop;
mod cluster_port;
mod controlled_shutdown;
mod controller_requests;
mod discovery;
mod disk_probe;
mod dispatch;
mod heartbeats;
mod leases;
mod liveness;
mod local_node;
mod locating;
mod membership;
mod memory_release;
mod message_router;
pub(crate) mod messages;
mod metadata_service;
mod metadata_updates;
mod old_copy;
mod protocol_upgrade;
mod publisher;
mod quorum_connections;
mod quorum_view;
mod raft_inbox;
mod raft_loop;
mod recovery;
mod registration;
mod run_record;
mod shard_tasks;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use controlled_shutdown::ShutdownChannels;
use disk_probe::probe_disks_during_stop;
use dispatch::PeerConnection;
pub use dispatch::{ShardClient, ShardService};
use futures_util::future::{join, pending, select};
use metadata_service::{MetadataService, ServiceChannels};
pub use recovery::recover_data_dirs;
use shard_tasks::{ShardInputs, run_tasks, serve_clients};

use crate::broker::metrics::{MAX_METRICS_REQUESTS, MetricsRequest};
use crate::broker::replicas::{CloseOutcome, Lease};
use crate::broker::replication::HandoverChannels;
use crate::broker::rpc::{ShardRequest, ShardResponse};
use crate::broker::server::{ConnectionQuotas, SocketRouter};
use crate::broker::state::{Phase, Shard};
use crate::config::{Address, Fsync, NodeConfig};
use crate::metadata::controller::Envelope;
use crate::metadata::raft::QuorumError;
use crate::metadata::{AddressConflict, DataDirError, Node, NodeListener, Override};
use crate::net::rpc::{LocalClient, local_channel};
use crate::protocol::ids::{NodeEpoch, NodeId, ShardId};
use crate::runtime::env::{DiskError, Env};
use crate::security::listener::Protocol;
use crate::storage::SharedSync;
use crate::storage::dirs::DataDirs;
use crate::storage::journal::ReplayError;

/// How many calls may wait for the controller. Further callers wait until there is space.
const MAX_QUEUED_CONTROLLER_CALLS: usize = 64;
/// How many requests from the node's other shards may wait for a shard. Further callers wait until there is space.
const MAX_QUEUED_SHARD_REQUESTS: usize = 256;
/// How many connections from other nodes may wait for a shard. Further ones are closed.
const MAX_QUEUED_PEER_CONNECTIONS: usize = 64;
/// How often a warning is repeated while the node waits for a peer or for the controller.
const WARNING_INTERVAL: Duration = Duration::from_secs(5);

/// The reason why a node cannot start, cannot go on, or has not stopped cleanly.
#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error(transparent)]
    Metadata(#[from] QuorumError),
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Journal(#[from] ReplayError),
    #[error(transparent)]
    DataDir(#[from] DataDirError),
    #[error("{} and {} are copies of the same partition; remove the older one", .0.display(), .1.display())]
    TwoCopies(PathBuf, PathBuf),
    #[error("the disk with the node's metadata has failed: {0}")]
    MetadataDisk(String),
    #[error(
        "{0}. Each shard takes a port of its own, --shard-port-step above the last, so give the nodes ranges that do not \
         overlap or hosts of their own with --advertise"
    )]
    AddressTaken(AddressConflict),
    #[error(
        "node {0} holds replicas, so it cannot be only a controller; give it both roles, and run `raudal cluster drain {0}` first"
    )]
    HoldsReplicas(NodeId),
    #[error("{0} partition(s) could not be synced at shutdown")]
    Unsynced(usize),
}

/// Everything that one shard needs in order to run, ready to be sent to its thread.
pub struct ShardLauncher<E: Env> {
    pub id: ShardId,
    pub config: Arc<NodeConfig>,
    pub lease: Arc<Lease>,
    dirs: Arc<DataDirs>,
    /// The handle on the store that `config` names. The caller of [`prepare_shards`] provides it.
    pub object_store: Option<E::ObjectStore>,
    controller: LocalClient<Envelope, Bytes>,
    local_shards: Vec<LocalClient<ShardRequest, ShardResponse>>,
    inputs: ShardInputs<E>,
    metrics_sender: flume::Sender<MetricsRequest>,
    connection_quotas: ConnectionQuotas,
    router: SocketRouter<E>,
    /// The shard sends one message here if all its logs have closed cleanly.
    closed_cleanly: flume::Sender<()>,
    shard_zero: Option<ShardZeroInputs<E>>,
}

/// The inputs for the work that shard 0 does on behalf of the whole node.
struct ShardZeroInputs<E: Env> {
    registration: Node,
    channels: ServiceChannels,
    /// The channels that take a peer's connection to a shard, by shard id.
    peer_connections: Vec<flume::Sender<PeerConnection<E>>>,
    clean_shards: CleanShards,
}

/// Counts the shards whose logs have all closed cleanly.
struct CleanShards {
    reports: flume::Receiver<()>,
    shard_count: usize,
}

impl CleanShards {
    /// Waits until every shard has closed its logs, and returns whether all of them did so cleanly.
    async fn are_all_clean<E: Env>(&self) -> bool {
        let mut clean_count = 0;
        while E::await_other_thread(self.reports.recv_async()).await.is_ok() {
            clean_count += 1;
        }
        clean_count == self.shard_count
    }
}

/// A handle that stops the node when it is dropped.
pub struct StopOnDrop(#[expect(dead_code, reason = "shard 0 watches for its drop")] flume::Sender<()>);

/// Prepares a node's shards and the channels between them. There is one shard for each of the `addresses`, which are
/// those that the shards advertise for the first listener.
pub fn prepare_shards<E: Env>(
    config: NodeConfig,
    addresses: Vec<Address>,
) -> (Vec<ShardLauncher<E>>, StopOnDrop) {
    let config = Arc::new(config);
    let shard_count = addresses.len();
    let registration = new_registration::<E>(&config, addresses);
    let dirs = Arc::new(DataDirs::new(&config));
    let lease = Arc::new(Lease::new(E::now()));
    let connection_quotas = ConnectionQuotas::default();
    let (controller, controller_calls) = local_channel(MAX_QUEUED_CONTROLLER_CALLS);
    let (local_shards, local_servers): (Vec<_>, Vec<_>) = (0..shard_count)
        .map(|_| local_channel(MAX_QUEUED_SHARD_REQUESTS))
        .unzip();
    let (stop_sender, stop_requested) = flume::bounded(0);
    let (begin_handover, handover_begun) = flume::bounded(0);
    let (handover_done, handover_results) = flume::bounded(shard_count);
    let (halt_sender, halt) = flume::bounded(0);
    let (closed_cleanly, clean_reports) = flume::bounded(shard_count);

    let mut update_senders = Vec::new();
    let mut connection_senders = Vec::new();
    let mut balancer_senders = Vec::new();
    let mut shards = Vec::new();
    let routers = SocketRouter::for_shards(shard_count);
    for ((id, local_requests), router) in (0..).zip(local_servers).zip(routers) {
        let (update_sender, metadata_updates) = flume::bounded(1);
        let (connection_sender, peer_connections) = flume::bounded(MAX_QUEUED_PEER_CONNECTIONS);
        let (metrics_sender, metrics_requests) = flume::bounded(MAX_METRICS_REQUESTS);
        let (balancer_sender, balancer_requests) = flume::bounded(1);
        balancer_senders.push(balancer_sender);
        update_senders.push(update_sender);
        connection_senders.push(connection_sender);
        shards.push(ShardLauncher {
            id: ShardId(id),
            config: config.clone(),
            lease: lease.clone(),
            dirs: dirs.clone(),
            object_store: None,
            controller: controller.clone(),
            local_shards: local_shards.clone(),
            inputs: ShardInputs {
                metadata_updates,
                local_requests,
                peer_connections,
                metrics_requests,
                balancer_requests,
                balanced_shards: Vec::new(),
                handover: HandoverChannels {
                    begun: handover_begun.clone(),
                    done: handover_done.clone(),
                },
                halt: halt.clone(),
            },
            metrics_sender,
            connection_quotas: connection_quotas.clone(),
            router,
            closed_cleanly: closed_cleanly.clone(),
            shard_zero: None,
        });
    }
    if let Some(first) = shards.first_mut() {
        let shutdown = ShutdownChannels {
            stop_requested,
            begin_handover,
            handover_results,
            halt: halt_sender,
        };
        first.inputs.balanced_shards = balancer_senders;
        first.shard_zero = Some(ShardZeroInputs {
            registration,
            channels: ServiceChannels {
                controller_calls,
                metadata_updates: update_senders,
                shutdown,
            },
            peer_connections: connection_senders,
            clean_shards: CleanShards {
                reports: clean_reports,
                shard_count,
            },
        });
    }
    (shards, StopOnDrop(stop_sender))
}

/// Makes the record with which this run registers, under a new random node epoch.
fn new_registration<E: Env>(config: &NodeConfig, shard_addresses: Vec<Address>) -> Node {
    // A node whose only listener is plaintext lists none, since the shards' addresses already describe that listener.
    let listeners = config
        .security
        .listeners
        .iter()
        .filter(|listener| !listener.is_only_listener || listener.protocol != Protocol::Plaintext)
        .map(|listener| NodeListener {
            name: listener.name.clone(),
            protocol: listener.protocol as u8,
            shards: config.advertised.get(&listener.name).cloned().unwrap_or_default(),
        });
    Node {
        id: config.node_id,
        rack: config
            .rack
            .clone()
            .unwrap_or_else(|| format!("node-{}", config.node_id)),
        has_default_rack: config.rack.is_none(),
        shards: if config.is_controller_only {
            Vec::new()
        } else {
            shard_addresses
        },
        controller_settings: Override::list(&config.controller_settings),
        listeners: listeners.collect(),
        epoch: NodeEpoch(E::random().max(1)),
        cluster_address: config.cluster_address.clone(),
        has_object_store: config.object_store.is_some(),
        syncs_always: config.fsync == Fsync::Always,
        peer_count: config.peers.len() as u16,
        ..Node::default()
    }
}

impl<E: Env> ShardLauncher<E> {
    /// Returns the channel on which another thread may ask for the shard's metrics.
    pub fn metrics_requests(&self) -> flume::Sender<MetricsRequest> {
        self.metrics_sender.clone()
    }

    /// Returns the channels on which shard 0's balancer reaches the node's shards, for the simulator.
    #[cfg(test)]
    pub(crate) fn balanced_shards(&self) -> Vec<flume::Sender<crate::broker::balancer::BalancerRequest>> {
        self.inputs.balanced_shards.clone()
    }

    /// Recovers the shard's logs, calls `on_ready`, and serves clients until the node stops. It then syncs and closes
    /// the logs. `listeners` has a socket for each of [`NodeConfig::listeners_accepting_on`]. Only shard 0 of a node
    /// with peers has a `cluster_listener`.
    pub async fn run(
        self,
        listeners: Vec<E::Listener>,
        cluster_listener: Option<E::Listener>,
        on_ready: impl FnOnce(),
    ) -> Result<(), NodeError> {
        let Self {
            id,
            config,
            lease,
            dirs,
            object_store,
            controller,
            local_shards,
            inputs,
            connection_quotas,
            router,
            closed_cleanly,
            shard_zero,
            ..
        } = self;
        let mut shared_syncs = Vec::new();
        for dir in dirs.all() {
            let opened = match dir.is_online() {
                true => SharedSync::open_dir(&config, &dir.path).await,
                false => None,
            };
            shared_syncs.push(opened.map(|sync| sync.for_one_of(local_shards.len())));
        }
        if dirs.online().any(|dir| shared_syncs[dir.index.0].is_none()) && id == ShardId(0) {
            tracing::info!(
                "a stop will sync each partition by itself, since shared syncs need ext4 or XFS and Linux 5.17"
            );
        }
        let shard = Shard::<E>::new(
            id,
            config.clone(),
            dirs.clone(),
            lease.clone(),
            controller,
            local_shards,
            object_store,
        );
        let tasks = run_tasks(
            &shard,
            inputs,
            serve_clients(&shard, listeners, connection_quotas, router, on_ready),
        );
        let metadata_service = async {
            let ShardZeroInputs {
                registration,
                channels,
                peer_connections,
                clean_shards,
            } = shard_zero?;
            let service = MetadataService::new(
                config.clone(),
                dirs.clone(),
                registration,
                lease,
                peer_connections,
                shard.quorum.clone(),
            );
            Some((
                Box::pin(service.run(channels, cluster_listener)).await,
                clean_shards,
            ))
        };
        let run_and_close = async {
            let (service_outcome, ()) = join(metadata_service, tasks).await;

            let outcomes = shard.replicas.close_logs(&shared_syncs).await;
            if outcomes.iter().all(|outcome| *outcome == CloseOutcome::Cleanly) {
                let _ = closed_cleanly.try_send(());
            }
            drop(closed_cleanly);
            if let Some((service_result, clean_shards)) = service_outcome
                && let Some(node_epoch) = service_result?
                && !config.is_standalone()
                && clean_shards.are_all_clean::<E>().await
            {
                clean_stop::store::<E>(&config.data_dir, &dirs, node_epoch).await?;
            }
            Ok::<_, NodeError>(outcomes)
        };
        let probes = async {
            shard.lifecycle.reached(Phase::Stopping).await;
            Box::pin(probe_disks_during_stop::<E>(&config, &dirs)).await;
            pending().await
        };
        let outcomes = select(Box::pin(run_and_close), Box::pin(probes))
            .await
            .factor_first()
            .0?;
        log_counters(&shard);
        match outcomes
            .iter()
            .filter(|outcome| **outcome == CloseOutcome::Unsynced)
            .count()
        {
            0 => Ok(()),
            unsynced => Err(NodeError::Unsynced(unsynced)),
        }
    }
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
