//! A node's part in the cluster's metadata, which runs on shard 0: the state that its tasks share.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join3, join4};

use super::dispatch::PeerConnection;
use super::leases::{Holder, Promises};
use super::liveness::Liveness;
use super::messages::{Note, Ruling};
use super::metadata_updates::MetadataUpdate;
use super::quorum_connections::Mesh;
use super::run_record::RunRecord;
use super::{NodeError, clean_stop};
use crate::broker::replicas::Lease;
use crate::broker::state::QuorumState;
use crate::config::NodeConfig;
use crate::metadata::controller::{Envelope, UnreplicatedPartition};
use crate::metadata::raft::{Quorum, RaftPosition};
use crate::metadata::{Image, Node};
use crate::net::internode::VersionRange;
use crate::net::rpc::LocalServer;
use crate::protocol::ids::Uuid;
use crate::protocol::wire::Bytes;
use crate::runtime::env::{BufferPool, Env, Lock, Signal, race};

/// How many notes may wait for the Raft loop. Further messages of Raft are dropped, and at twice
/// as many a connection with a petition is not read.
pub const MAX_UNREAD_NOTES: usize = 256;

/// The channels between shard 0 and the rest of the node.
pub struct Wiring<E: Env> {
    pub controller_calls: LocalServer<Envelope, Bytes>,
    /// One for each shard. When they close, the shards stop.
    pub mailboxes: Vec<flume::Sender<MetadataUpdate>>,
    pub peer_connections: Vec<flume::Sender<PeerConnection<E>>>,
    pub lease: Arc<Lease>,
    /// Closes when the node should stop.
    pub stop: flume::Receiver<()>,
    /// Closing this makes the shards hand over their partitions. Each then answers on `departed`.
    pub depart: flume::Sender<()>,
    pub departed: flume::Receiver<Vec<UnreplicatedPartition>>,
    /// Closing this makes the shards stop serving.
    pub halt: flume::Sender<()>,
}

/// What the Raft loop has last made known.
#[derive(Default)]
pub struct View {
    pub leader: Option<u64>,
    pub term: u64,
    pub applied: u64,
    pub image: Arc<Image>,
    pub voters: Vec<u64>,
}

pub struct Control<E: Env> {
    pub config: Arc<NodeConfig>,
    /// The registration of this run. Its directory id is known once the metadata is open.
    pub node: RefCell<Node>,
    pub cluster_id: Cell<Uuid>,
    pub view: RefCell<View>,
    pub quorum_state: Rc<Cell<Option<QuorumState>>>,
    /// The last entry that all shards have applied, or 0.
    pub published: Cell<u64>,
    pub liveness: RefCell<Liveness>,
    pub lease: Arc<Lease>,
    pub holder: RefCell<Holder>,
    pub promises: RefCell<Promises>,
    pub mesh: Mesh,
    pub buffers: BufferPool,
    pub peer_connections: Vec<flume::Sender<PeerConnection<E>>>,
    /// For the Raft loop, with each sender's Raft id.
    pub unread: RefCell<VecDeque<(u64, Note)>>,
    pub unread_changed: Signal,
    /// The petitions that wait for their ruling.
    pub rulings: RefCell<BTreeMap<u64, Option<Ruling>>>,
    pub raft_position: Cell<RaftPosition>,
    pub run_record: Cell<RunRecord>,
    pub storing_run_record: Lock,
    /// See [`Self::forgotten_progress`]. It stays as it is once it is known.
    pub forgotten_progress: Cell<Option<RaftPosition>>,
    pub is_leaving: Cell<bool>,
    is_over: Cell<bool>,
    /// Notified for the view, what is published, rulings, links and the two flags.
    pub changed: Signal,
}

impl<E: Env> Control<E> {
    /// Runs until every shard has left, or until the node cannot go on. It gives the node's epoch if the
    /// shards have opened their logs in it.
    pub async fn run(
        config: Arc<NodeConfig>,
        node: Node,
        wiring: Wiring<E>,
        listener: Option<E::Listener>,
        quorum_state: Rc<Cell<Option<QuorumState>>>,
    ) -> Result<Option<u64>, NodeError> {
        let Wiring { controller_calls, mailboxes, peer_connections, lease, stop, depart, departed, halt } =
            wiring;
        let timeout = Duration::from_millis(config.settings.node_timeout_ms);
        let liveness = Liveness::new(timeout).into();
        let promises = Promises::new(E::now(), timeout).into();
        // Before any greeting is answered. A wiped peer that took this node for empty might found a second cluster.
        let cluster_id =
            Quorum::<E>::cluster_of(&config.data_dir, config.node_id).await?.unwrap_or(Uuid::NONE).into();
        let (view, published, mesh, buffers, unread) = Default::default();
        let (unread_changed, rulings, is_leaving, is_over, changed) = Default::default();
        let control = Rc::new(Self {
            config,
            node: node.into(),
            cluster_id,
            view,
            quorum_state,
            published,
            liveness,
            lease,
            holder: RefCell::default(),
            promises,
            mesh,
            buffers,
            peer_connections,
            unread,
            unread_changed,
            rulings,
            raft_position: Cell::default(),
            run_record: Cell::default(),
            storing_run_record: Lock::default(),
            forgotten_progress: Cell::default(),
            is_leaving,
            is_over,
            changed,
        });
        let working = async {
            let outcome = control.work(mailboxes).await;
            control.finish();
            outcome
        };
        let stopping = async {
            control.unless_over(E::await_other_thread(stop.recv_async())).await;
            control.hand_over(depart, departed).await;
            control.keep_promises_to_the_end().await;
            drop(halt);
        };
        let (outcome, ..) = join4(
            working,
            stopping,
            control.serve_controller_calls(controller_calls),
            control.keep_accepting(listener),
        )
        .await;
        let epoch = control.node.borrow().epoch;
        outcome.map(|()| (control.published.get() > 0).then_some(epoch))
    }

    async fn work(self: &Rc<Self>, mailboxes: Vec<flume::Sender<MetadataUpdate>>) -> Result<(), NodeError> {
        let Some(quorum) = self.open_quorum().await? else { return Ok(()) };
        self.node.borrow_mut().directory_id = quorum.directory_id;
        self.show(&quorum);
        self.load_weakest_accepted(quorum.image()).await?;
        self.begin_run().await?;
        let stored = quorum.image().clone();
        let clean_epoch = clean_stop::load::<E>(&self.config.data_dir).await?;
        let voting = async { self.keep_voting(quorum).await.inspect_err(|_| self.finish()) };
        let publishing =
            async { self.keep_publishing(stored, mailboxes).await.inspect_err(|_| self.finish()) };
        let announcing = self.unless_over(join3(
            self.keep_registered(clean_epoch),
            self.keep_pulsing(),
            self.keep_reporting_expiries(),
        ));
        let switching = self.unless_over(self.finish_switching());
        let (voted, published, ..) = join4(voting, publishing, announcing, switching).await;
        voted?;
        published
    }

    pub fn raft_id(&self) -> u64 {
        self.node.borrow().raft_id()
    }

    pub fn offered_versions(&self) -> VersionRange {
        VersionRange::offered_with(&self.view.borrow().image)
    }

    /// Whether the image has this run's registration. An older one may say that the node leads what it does not.
    pub fn is_registered(&self) -> bool {
        let node = self.node.borrow();
        self.view.borrow().image.nodes.get(&node.id).is_some_and(|known| known.epoch == node.epoch)
    }

    pub fn finish(&self) {
        self.is_over.set(true);
        self.changed.notify();
        self.unread_changed.notify();
    }

    pub fn is_over(&self) -> bool {
        self.is_over.get()
    }

    pub async fn unless_over<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        race(work, self.changed.until(|| self.is_over())).await
    }

    /// Takes a note from a node, which may be this one.
    pub fn deliver(self: &Rc<Self>, from: u64, note: Note) {
        match note {
            Note::Pulse(pulse) => self.liveness.borrow_mut().hear_pulse(from, pulse, E::wall_ms()),
            Note::Ruling(ruling) => {
                self.rulings.borrow_mut().entry(ruling.id).and_modify(|slot| *slot = Some(ruling));
                self.changed.notify();
            }
            Note::Outdated(ref outdated) if outdated.node_epoch != self.node.borrow().epoch => {}
            // These do not wait for the Raft loop, so that a slow disk costs no node its lease.
            Note::LeaseRequest(request) => self.grant_lease(from, request),
            Note::LeaseGrant(grant) => self.take_lease(from, grant),
            Note::RaftMessage(_) | Note::Petition(_) | Note::Outdated(_) | Note::LeaseExpiry(_) => {
                self.unread.borrow_mut().push_back((from, note));
                self.unread_changed.notify();
            }
        }
    }
}
