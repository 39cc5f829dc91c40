//! Opens connections from this shard to the shards of other nodes.

use std::rc::Rc;
use std::sync::Arc;

use super::{Lifecycle, Phase};
use crate::broker::replicas::ReplicaManager;
use crate::config::NodeConfig;
use crate::net::channel::Channel;
use crate::net::internode::{Hello, PeerError, VersionRange, dial};
use crate::net::rpc::Connector;
use crate::protocol::ids::BrokerId;
use crate::runtime::env::{BufferPool, Env};

/// The protocol that a connection between two shards carries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    ReplicaFetch,
    ShardRequests,
}

pub struct ShardDialer<E: Env> {
    pub(super) config: Arc<NodeConfig>,
    pub(super) lifecycle: Rc<Lifecycle>,
    /// Provides the image in which nodes' addresses are looked up.
    pub(super) replicas: Rc<ReplicaManager<E>>,
    pub(super) buffers: Rc<BufferPool>,
}

impl<E: Env> ShardDialer<E> {
    /// Connects to `broker` through its node's cluster port. An address in `--peers` overrides the registered one.
    pub async fn dial(&self, broker: BrokerId, purpose: Purpose) -> Result<Channel<E>, PeerError> {
        let image = self.replicas.applied_image();
        let (node, shard) = broker.split().ok_or(PeerError::NotJoined)?;
        let registered_address = image
            .nodes
            .get(&node)
            .ok_or(PeerError::NotJoined)?
            .cluster_address
            .as_ref();
        let address = self
            .config
            .peers
            .get(&node)
            .or(registered_address)
            .ok_or(PeerError::NotJoined)?;
        let own = image
            .nodes
            .get(&self.config.node_id)
            .ok_or(PeerError::NotJoined)?;
        let hello = Hello {
            cluster_id: image.cluster_id,
            raft_id: own.raft_id(),
            node_epoch: own.epoch,
            shard: Some(shard),
            is_for_requests: purpose == Purpose::ShardRequests,
            versions: VersionRange::offered_with(&image),
            ..Hello::default()
        };
        let (channel, _) = dial::<E>(node, address, &hello, &self.config.security, &self.buffers).await?;
        Ok(channel)
    }
}

impl<E: Env> Connector for ShardDialer<E> {
    type Env = E;

    async fn connect(&self, broker: BrokerId) -> Result<Channel<E>, PeerError> {
        self.dial(broker, Purpose::ShardRequests).await
    }

    fn buffers(&self) -> &BufferPool {
        &self.buffers
    }

    async fn stopping(&self) {
        self.lifecycle.reached(Phase::Stopping).await;
    }
}
