//! The [`MetadataService`], which runs on shard 0 and takes part in the cluster's metadata quorum for the whole node.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, join_all};

use super::authentication_switch::AuthenticationSwitch;
use super::cluster_port::ClusterPort;
use super::controlled_shutdown::{ControlledShutdown, ShutdownChannels};
use super::controller_requests::ControllerRequests;
use super::discovery::Discovery;
use super::disk_probe::probe_disks;
use super::dispatch::PeerConnection;
use super::heartbeats::HeartbeatSender;
use super::leases::{LeaseGrantor, LeaseHolder};
use super::liveness::Liveness;
use super::local_node::LocalNode;
use super::memory_release::trim_buffers;
use super::message_router::MessageRouter;
use super::metadata_updates::MetadataUpdate;
use super::old_copy::OldCopyGuard;
use super::publisher::MetadataPublisher;
use super::quorum_connections::QuorumConnections;
use super::quorum_view::QuorumView;
use super::raft_inbox::RaftInbox;
use super::raft_loop::RaftLoop;
use super::registration::Registration;
use super::{NodeError, clean_stop};
use crate::broker::replicas::Lease;
use crate::broker::state::QuorumState;
use crate::config::NodeConfig;
use crate::metadata::Node;
use crate::metadata::controller::Envelope;
use crate::metadata::raft::Quorum;
use crate::net::rpc::LocalServer;
use crate::protocol::ids::NodeEpoch;
use crate::runtime::env::{BufferPool, Env};
use crate::storage::dirs::DataDirs;

/// A long-lived task of the service. An error makes the node exit.
type Task<'a> = LocalBoxFuture<'a, Result<(), NodeError>>;

/// The channels between the tasks of the metadata service and the node's shards.
pub struct ServiceChannels {
    pub controller_calls: LocalServer<Envelope, Bytes>,
    /// One sender for each shard. A shard stops when its sender is dropped.
    pub metadata_updates: Vec<flume::Sender<MetadataUpdate>>,
    pub shutdown: ShutdownChannels,
}

/// Runs Raft and the controller, registers the node, renews its lease, and passes new metadata to the shards.
///
/// The service only holds its parts together and starts their tasks. Each part takes the other parts that it needs.
pub struct MetadataService<E: Env> {
    node: Rc<LocalNode>,
    view: Rc<QuorumView>,
    inbox: Rc<RaftInbox>,
    controller_requests: Rc<ControllerRequests<E>>,
    lease_grantor: Rc<LeaseGrantor<E>>,
    old_copy_guard: Rc<OldCopyGuard<E>>,
    cluster_port: Rc<ClusterPort<E>>,
    discovery: Discovery<E>,
    authentication_switch: AuthenticationSwitch,
    raft_loop: RaftLoop<E>,
    publisher: MetadataPublisher<E>,
    registration: Registration<E>,
    heartbeats: HeartbeatSender<E>,
    shutdown: ControlledShutdown<E>,
}

impl<E: Env> MetadataService<E> {
    /// Builds the parts, each from those before it. `peer_connections` reaches the node's shards, by shard id.
    pub fn new(
        config: Arc<NodeConfig>,
        dirs: Arc<DataDirs>,
        registration: Node,
        lease: Arc<Lease>,
        peer_connections: Vec<flume::Sender<PeerConnection<E>>>,
        quorum_metrics: Rc<Cell<Option<QuorumState>>>,
    ) -> Self {
        let session_timeout = Duration::from_millis(config.settings.node_timeout_ms);
        let node = Rc::new(LocalNode::new(config, dirs, registration));
        let view = Rc::new(QuorumView::new(node.clone(), quorum_metrics));
        let liveness = Rc::new(RefCell::new(Liveness::new(session_timeout)));
        let inbox = Rc::<RaftInbox>::default();
        let buffers = Rc::<BufferPool>::default();
        let connections = Rc::new(QuorumConnections::new(
            node.clone(),
            view.clone(),
            liveness.clone(),
            buffers.clone(),
        ));
        let controller_requests = Rc::new(ControllerRequests::new(
            node.clone(),
            view.clone(),
            connections.clone(),
        ));
        let lease_holder = Rc::new(LeaseHolder::new(
            node.clone(),
            view.clone(),
            connections.clone(),
            lease.clone(),
        ));
        let lease_grantor = Rc::new(LeaseGrantor::new(
            node.clone(),
            view.clone(),
            liveness.clone(),
            connections.clone(),
        ));
        let old_copy_guard = Rc::new(OldCopyGuard::new(
            node.clone(),
            view.clone(),
            liveness.clone(),
            connections.clone(),
        ));
        let router = Rc::new(MessageRouter {
            node: node.clone(),
            liveness: liveness.clone(),
            connections: connections.clone(),
            inbox: inbox.clone(),
            controller_requests: controller_requests.clone(),
            lease_grantor: lease_grantor.clone(),
            lease_holder: lease_holder.clone(),
        });
        connections.set_handler(Rc::<MessageRouter<E>>::downgrade(&router));
        Self {
            cluster_port: Rc::new(ClusterPort {
                node: node.clone(),
                view: view.clone(),
                liveness: liveness.clone(),
                buffers: buffers.clone(),
                connections: connections.clone(),
                old_copy_guard: old_copy_guard.clone(),
                inbox: inbox.clone(),
                router,
                shards: peer_connections,
            }),
            discovery: Discovery {
                node: node.clone(),
                view: view.clone(),
                buffers: buffers.clone(),
                old_copy_guard: old_copy_guard.clone(),
            },
            authentication_switch: AuthenticationSwitch {
                node: node.clone(),
                view: view.clone(),
                buffers,
            },
            raft_loop: RaftLoop {
                node: node.clone(),
                view: view.clone(),
                liveness: liveness.clone(),
                inbox: inbox.clone(),
                connections: connections.clone(),
                old_copy_guard: old_copy_guard.clone(),
            },
            publisher: MetadataPublisher {
                node: node.clone(),
                view: view.clone(),
                old_copy_guard: old_copy_guard.clone(),
                lease_holder: lease_holder.clone(),
                lease_grantor: lease_grantor.clone(),
            },
            registration: Registration {
                node: node.clone(),
                view: view.clone(),
                controller_requests: controller_requests.clone(),
                old_copy_guard: old_copy_guard.clone(),
            },
            heartbeats: HeartbeatSender {
                node: node.clone(),
                view: view.clone(),
                liveness: liveness.clone(),
                connections,
                lease_holder: lease_holder.clone(),
            },
            shutdown: ControlledShutdown {
                node: node.clone(),
                view: view.clone(),
                liveness,
                controller_requests: controller_requests.clone(),
                lease,
                lease_holder,
                lease_grantor: lease_grantor.clone(),
            },
            node,
            view,
            inbox,
            controller_requests,
            lease_grantor,
            old_copy_guard,
        }
    }

    /// Runs until every shard has stopped, or until the node cannot go on. Returns this run's node epoch if the shards
    /// have opened their logs in it.
    pub async fn run(
        self,
        channels: ServiceChannels,
        cluster_listener: Option<E::Listener>,
    ) -> Result<Option<NodeEpoch>, NodeError> {
        let ServiceChannels {
            controller_calls,
            metadata_updates,
            shutdown,
        } = channels;
        let config = &self.node.config;
        // The cluster id must be known before any greeting is answered. A wiped peer that took this node for an empty
        // one might otherwise found a second cluster.
        let cluster = Quorum::<E>::cluster_of(&config.data_dir, config.node_id).await?;
        self.node.set_cluster(cluster.unwrap_or_default());
        run_all([
            self.stop_after(self.run_quorum_tasks(metadata_updates)),
            self.shutdown.run(shutdown).map(Ok).boxed_local(),
            self.stop_after(self.controller_requests.serve_shards(controller_calls).map(Ok)),
            self.cluster_port.run(cluster_listener).map(Ok).boxed_local(),
        ])
        .await?;
        Ok(self.view.has_published().then(|| self.node.epoch()))
    }

    /// Opens the metadata log, which may first have to find the cluster, and then runs the tasks that need that log.
    async fn run_quorum_tasks(&self, shards: Vec<flume::Sender<MetadataUpdate>>) -> Result<(), NodeError> {
        let Some(quorum) = self.discovery.open_quorum().await? else {
            return Ok(());
        };
        self.node.registration.borrow_mut().directory_id = quorum.directory_id;
        self.raft_loop.share_state(&quorum);
        self.authentication_switch.load::<E>(quorum.image()).await?;
        self.old_copy_guard.begin_run().await?;
        let stored_image = quorum.image().clone();
        let clean_epoch = clean_stop::load::<E>(&self.node.config.data_dir, &self.node.dirs).await?;
        let probes = probe_disks::<E>(&self.node.config, &self.node.dirs);
        run_all([
            self.stop_on_error(
                self.node
                    .unless_stopped(probes)
                    .map(|failure| failure.map_or(Ok(()), Err)),
            ),
            self.stop_on_error(
                self.raft_loop
                    .run(quorum)
                    .map(|result| result.map_err(NodeError::from)),
            ),
            self.stop_on_error(self.publisher.run(stored_image, shards)),
            self.stop_on_error(
                self.node
                    .unless_stopped(self.registration.run(clean_epoch))
                    .map(|refusal| refusal.map_or(Ok(()), Err)),
            ),
            self.cancel_on_stop(self.heartbeats.run()),
            self.cancel_on_stop(self.lease_grantor.run_expiry_reports()),
            self.cancel_on_stop(self.authentication_switch.run::<E>()),
            self.cancel_on_stop(trim_buffers::<E>(&self.cluster_port.buffers)),
        ])
        .await
    }

    /// Tells every task of the service to end.
    fn stop(&self) {
        self.node.stop();
        self.inbox.changed.notify();
    }

    /// Wraps a task whose end stops the service.
    fn stop_after<'a>(&'a self, task: impl Future<Output = Result<(), NodeError>> + 'a) -> Task<'a> {
        task.inspect(|_| self.stop()).boxed_local()
    }

    /// Wraps a task whose failure stops the service.
    fn stop_on_error<'a>(&'a self, task: impl Future<Output = Result<(), NodeError>> + 'a) -> Task<'a> {
        task.map(|result| result.inspect_err(|_| self.stop()))
            .boxed_local()
    }

    /// Wraps a task that has nothing to finish, so that it is dropped when the service stops.
    fn cancel_on_stop<'a>(&'a self, task: impl Future<Output = ()> + 'a) -> Task<'a> {
        self.node.unless_stopped(task).map(|_| Ok(())).boxed_local()
    }
}

/// Runs tasks until each has ended, and returns the first error in the list.
///
/// The tasks are polled in the order of the list, which keeps a run of the simulator reproducible.
async fn run_all<const N: usize>(tasks: [Task<'_>; N]) -> Result<(), NodeError> {
    join_all(tasks).await.into_iter().collect()
}
