//! One shard's state: its replicas, and its view of the metadata.

mod clients;
mod controller_client;
mod fetch_sessions;
mod meters;
mod socket_buffers;

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use clients::Clients;
pub use controller_client::{Job, Stage, Update};
pub use fetch_sessions::{Plan, Sessions, TopicKey, Wanted};
pub use meters::{Meters, QuorumState, Traffic};
pub use socket_buffers::SocketBuffers;

use crate::broker::coordinators::Coordinators;
use crate::broker::replicas::Lease;
use crate::broker::replicas::Topics;
use crate::broker::rpc::Post;
use crate::config::NodeConfig;
use crate::metadata::Image;
use crate::protocol::ids::{BrokerId, NodeId, ShardId};
use crate::runtime::env::{Env, Lock, Signal};
use crate::storage::log::Storage;

/// About as long as Kafka takes to fence a broker that was killed.
const JUST_NOW: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub struct Counter(Cell<u64>);

impl Counter {
    #[inline]
    pub fn add(&self, amount: usize) {
        self.0.update(|count| count + amount as u64);
    }

    pub fn get(&self) -> u64 {
        self.0.get()
    }
}

#[derive(Clone, Default)]
pub struct Counters {
    pub requests: Counter,
    pub produce_requests: Counter,
    pub produce_bytes: Counter,
    /// Requests sent to the controller, images received from it, connections taken over, and errands from other shards.
    pub cross_shard_messages: Counter,
    pub sendfile_bytes: Counter,
    pub refused_connections: Counter,
    pub failed_authentications: Counter,
    /// Operations that ACLs have refused.
    pub denials: Counter,
    /// The pauses that quotas have imposed.
    pub throttled_ms: Counter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// Recovering its logs. Connections wait in the listener's backlog.
    Starting,
    Serving,
    /// Finishing the requests it has, and reading no more.
    Stopping,
}

pub struct Shard<E: Env> {
    pub id: ShardId,
    pub broker_id: BrokerId,
    pub config: Arc<NodeConfig>,
    pub storage: Rc<Storage<E>>,
    pub buffers: SocketBuffers<E>,
    pub sessions: RefCell<Sessions>,
    pub coordinators: Rc<Coordinators<E>>,
    pub post: Post,
    pub clients: Clients,
    own: Weak<Self>,
    pub counters: Counters,
    pub meters: Meters,
    /// Kept up to date on shard 0.
    pub quorum: Rc<Cell<Option<QuorumState>>>,
    /// The node's.
    pub lease: Arc<Lease>,
    /// Rises whenever the requests that wait at a leader should look at its lease again.
    pub lease_alarms: Counter,
    pub(super) topics: RefCell<Topics<E>>,
    /// Notified when `topics` has been made to match another image.
    pub topics_changed: Signal,
    /// What clients are told. It trails `topics` until every shard has caught up.
    image: RefCell<Arc<Image>>,
    /// When each node that is not live in that image ceased to be.
    fenced_at: RefCell<BTreeMap<NodeId, Instant>>,
    phase: Cell<Phase>,
    phase_changed: Signal,
    controller: RefCell<Option<flume::Sender<Job>>>,
    producer_ids: RefCell<Range<i64>>,
    reserving_ids: Lock,
}

impl<E: Env> Shard<E> {
    pub fn new(
        id: ShardId,
        config: Arc<NodeConfig>,
        lease: Arc<Lease>,
        controller: flume::Sender<Job>,
        post: Post,
    ) -> Rc<Self> {
        let storage = Storage::new(&config, Some(id));
        Rc::new_cyclic(|own| Self {
            id,
            broker_id: BrokerId::of(config.node_id, id),
            buffers: SocketBuffers::shared_with(&storage),
            storage,
            sessions: Sessions::new(config.settings.max_fetch_sessions).into(),
            coordinators: Rc::new(Coordinators::new(&config)),
            post,
            clients: Clients::new(id, &config.settings),
            own: own.clone(),
            config,
            counters: Counters::default(),
            meters: Meters::default(),
            quorum: Rc::default(),
            lease,
            lease_alarms: Counter::default(),
            topics: RefCell::default(),
            topics_changed: Signal::default(),
            image: RefCell::default(),
            fenced_at: RefCell::default(),
            phase: Cell::new(Phase::Starting),
            phase_changed: Signal::default(),
            controller: Some(controller).into(),
            producer_ids: RefCell::default(),
            reserving_ids: Lock::default(),
        })
    }

    /// The shard, for a task that outlives its caller.
    pub fn share(&self) -> Option<Rc<Self>> {
        self.own.upgrade()
    }

    pub fn image(&self) -> Arc<Image> {
        self.image.borrow().clone()
    }

    /// The same, for the data path, where a copy would touch a count that all shards share.
    #[inline]
    pub fn published(&self) -> &RefCell<Arc<Image>> {
        &self.image
    }

    fn publish(&self, image: Arc<Image>) {
        let before = self.image.replace(image.clone());
        let mut fenced_at = self.fenced_at.borrow_mut();
        fenced_at.extend(
            before.nodes.keys().filter(|node| before.is_live(**node)).map(|node| (*node, E::turn_start())),
        );
        fenced_at.retain(|node, _| !image.is_live(*node));
    }

    pub fn was_just_live(&self, node: NodeId) -> bool {
        self.fenced_at.borrow().get(&node).is_some_and(|at| E::now() < *at + JUST_NOW)
    }

    #[inline]
    pub fn topics(&self) -> Ref<'_, Topics<E>> {
        self.topics.borrow()
    }

    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.phase.get() == Phase::Stopping
    }

    pub fn is_starting(&self) -> bool {
        self.phase.get() == Phase::Starting
    }

    /// Moves on to `phase`, and never back.
    pub fn enter(&self, phase: Phase) {
        self.phase.update(|current| current.max(phase));
        if self.is_stopping() {
            self.coordinators.shut_down();
        }
        self.phase_changed.notify();
    }

    pub fn reached(&self, phase: Phase) -> impl Future<Output = ()> {
        self.phase_changed.until(move || self.phase.get() >= phase)
    }
}
