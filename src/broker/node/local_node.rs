//! This node's identity, and whether it is stopping. The parts of the metadata service share this state.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use crate::config::NodeConfig;
use crate::metadata::{ClusterIdentity, Node};
use crate::protocol::ids::{NodeEpoch, NodeId, RaftId, Uuid};
use crate::runtime::env::{Signal, race};
use crate::storage::dirs::DataDirs;

/// The node on which this code runs.
pub struct LocalNode {
    pub config: Arc<NodeConfig>,
    pub dirs: Arc<DataDirs>,
    /// The record with which this run registers. Its directory id is filled in once the metadata log is open.
    pub registration: RefCell<Node>,
    /// The id of the node's cluster, or `Uuid::NONE` until the node has founded or joined one.
    pub cluster_id: Cell<Uuid>,
    /// The id that the operator gave that cluster, if any.
    pub given_cluster_id: Cell<Option<Uuid>>,
    /// Whether the controlled shutdown has begun.
    pub is_leaving: Cell<bool>,
    /// Whether the metadata service has been told to end its tasks.
    is_stopped: Cell<bool>,
    /// The signal on which the tasks of the metadata service wait. It is notified when the view of the quorum changes,
    /// an image is published, a controller response or a missing lease arrives, a connection opens, or the service
    /// stops.
    pub changed: Signal,
}

impl LocalNode {
    pub fn new(config: Arc<NodeConfig>, dirs: Arc<DataDirs>, registration: Node) -> Self {
        Self {
            config,
            dirs,
            registration: RefCell::new(registration),
            cluster_id: Cell::new(Uuid::NONE),
            given_cluster_id: Cell::new(None),
            is_leaving: Cell::new(false),
            is_stopped: Cell::new(false),
            changed: Signal::default(),
        }
    }

    pub fn id(&self) -> NodeId {
        self.config.node_id
    }

    pub fn cluster(&self) -> ClusterIdentity {
        ClusterIdentity {
            id: self.cluster_id.get(),
            given: self.given_cluster_id.get(),
        }
    }

    pub fn set_cluster(&self, cluster: ClusterIdentity) {
        self.cluster_id.set(cluster.id);
        self.given_cluster_id.set(cluster.given);
    }

    pub fn raft_id(&self) -> RaftId {
        self.registration.borrow().raft_id()
    }

    /// Returns the node epoch, a random number that identifies this run of the process.
    pub fn epoch(&self) -> NodeEpoch {
        self.registration.borrow().epoch
    }

    /// Ends every wait in [`Self::unless_stopped`].
    pub fn stop(&self) {
        self.is_stopped.set(true);
        self.changed.notify();
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped.get()
    }

    /// Runs `work`, but drops it and returns `None` if the metadata service stops first.
    pub async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        race(work, self.changed.until(|| self.is_stopped())).await
    }
}
