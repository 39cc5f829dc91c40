//! The [`Shard`], which is the state of one broker, and the small parts of it that have no folder of their own.

mod clients;
mod controller_client;
mod fetch_sessions;
mod lifecycle;
mod metadata_cache;
mod meters;
mod producer_ids;
mod socket_buffers;

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;

pub use clients::Clients;
pub use controller_client::{ControllerClient, Job};
pub use fetch_sessions::{Plan, Sessions, TopicKey, Wanted};
pub use lifecycle::{Lifecycle, Phase};
pub use metadata_cache::MetadataCache;
pub use meters::{Counter, Counters, Meters, QuorumState, Traffic};
pub use producer_ids::ProducerIds;
pub use socket_buffers::SocketBuffers;

use crate::broker::coordinators::Coordinators;
use crate::broker::replicas::{Lease, ReplicaManager};
use crate::broker::rpc::Post;
use crate::config::NodeConfig;
use crate::protocol::ids::{BrokerId, ShardId};
use crate::runtime::env::Env;
use crate::storage::log::Storage;

/// One thread of a node, which clients see as one Kafka broker.
///
/// A shard only holds its parts together. API handlers take the whole shard, and the code below them takes the parts
/// that it needs. No part refers back to the shard.
pub struct Shard<E: Env> {
    pub id: ShardId,
    pub broker_id: BrokerId,
    pub config: Arc<NodeConfig>,
    pub lifecycle: Rc<Lifecycle>,
    pub metadata: Rc<MetadataCache>,
    pub storage: Rc<Storage<E>>,
    pub buffers: SocketBuffers<E>,
    pub replicas: Rc<ReplicaManager<E>>,
    pub coordinators: Rc<Coordinators<E>>,
    pub controller: Rc<ControllerClient<E>>,
    pub producer_ids: Rc<ProducerIds<E>>,
    pub post: Post,
    own: Weak<Self>,
    pub clients: Clients,
    pub fetch_sessions: RefCell<Sessions>,
    pub counters: Rc<Counters>,
    pub meters: Rc<Meters>,
    /// The state of the metadata quorum, for metrics. Only shard 0 has it.
    pub quorum: Rc<Cell<Option<QuorumState>>>,
}

impl<E: Env> Shard<E> {
    pub fn new(
        id: ShardId,
        config: Arc<NodeConfig>,
        lease: Arc<Lease>,
        controller: flume::Sender<Job>,
        post: Post,
    ) -> Rc<Self> {
        let broker_id = BrokerId::of(config.node_id, id);
        let lifecycle = Rc::<Lifecycle>::default();
        let metadata = Rc::<MetadataCache>::default();
        let counters = Rc::<Counters>::default();
        let meters = Rc::<Meters>::default();
        let storage = Storage::new(&config, Some(id));
        let buffers = SocketBuffers::shared_with(&storage);
        let controller = Rc::new(ControllerClient::new(controller, counters.clone()));
        let producer_ids = Rc::new(ProducerIds::new(controller.clone()));
        let coordinators = Rc::new(Coordinators::new(&config));
        let replicas = Rc::new(ReplicaManager::new(
            id,
            config.clone(),
            storage.clone(),
            lease,
            lifecycle.clone(),
            meters.clone(),
            coordinators.clone(),
        ));
        Rc::new_cyclic(|own| Self {
            id,
            broker_id,
            lifecycle,
            metadata,
            storage,
            buffers,
            replicas,
            coordinators,
            controller,
            producer_ids,
            post,
            own: own.clone(),
            clients: Clients::new(id, &config.settings),
            fetch_sessions: Sessions::new(config.settings.max_fetch_sessions).into(),
            counters,
            meters,
            quorum: Rc::default(),
            config,
        })
    }

    pub fn share(&self) -> Option<Rc<Self>> {
        self.own.upgrade()
    }

    /// Stops the coordinators, and tells every task of the shard to finish.
    pub fn stop(&self) {
        self.coordinators.shut_down();
        self.lifecycle.enter(Phase::Stopping);
    }
}
