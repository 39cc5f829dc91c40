//! The state of the metadata quorum, as the Raft loop last showed it to the node's other tasks.

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use super::local_node::LocalNode;
use super::messages::NodeHeartbeat;
use crate::broker::state::QuorumState;
use crate::metadata::raft::{Quorum, RaftPosition};
use crate::metadata::{Image, ProtocolVersion};
use crate::net::internode::VersionRange;
use crate::protocol::ids::{NodeId, RaftId};
use crate::runtime::env::Env;

/// The state of the quorum after one iteration of the Raft loop.
#[derive(Default)]
pub struct QuorumSnapshot {
    /// The Raft id of the controller, if this node knows of one.
    pub leader: Option<RaftId>,
    pub term: u64,
    /// The index of the last entry that `image` includes.
    pub applied_index: u64,
    pub image: Arc<Image>,
    /// The Raft ids of the voters.
    pub voters: Vec<RaftId>,
}

/// Lets tasks read the quorum's state. They cannot share the [`Quorum`] itself, which the Raft loop holds while it
/// waits for the disk.
pub struct QuorumView {
    node: Rc<LocalNode>,
    snapshot: RefCell<QuorumSnapshot>,
    raft_position: Cell<RaftPosition>,
    /// The index of the last entry that all shards have applied, or 0 before the first image is published.
    published_index: Cell<u64>,
    /// The summary that shard 0 reports in its metrics.
    metrics: Rc<Cell<Option<QuorumState>>>,
}

impl QuorumView {
    pub fn new(node: Rc<LocalNode>, metrics: Rc<Cell<Option<QuorumState>>>) -> Self {
        Self {
            node,
            snapshot: RefCell::default(),
            raft_position: Cell::default(),
            published_index: Cell::new(0),
            metrics,
        }
    }

    /// Copies the state of `quorum`, and wakes the waiting tasks if that state has changed.
    pub fn update<E: Env>(&self, quorum: &Quorum<E>) {
        let leader = quorum.leader();
        let term = quorum.term();
        let applied_index = quorum.applied_index();
        self.raft_position.set(quorum.position());
        let mut snapshot = self.snapshot.borrow_mut();
        let is_unchanged =
            snapshot.leader == leader && snapshot.term == term && snapshot.applied_index == applied_index;
        // The first update must not be skipped. Before any entry is applied, the three compared fields may equal those
        // of the default snapshot, which lacks the quorum's image and voters.
        if is_unchanged && applied_index > 0 {
            return;
        }
        *snapshot = QuorumSnapshot {
            leader,
            term,
            applied_index,
            image: quorum.image().clone(),
            voters: quorum.voters().to_vec(),
        };
        self.metrics.set(Some(QuorumState {
            leader: leader.map(RaftId::node),
            term,
            applied: applied_index,
            voters: snapshot.voters.len(),
            is_voter: snapshot.voters.contains(&quorum.id()),
        }));
        self.node.changed.notify();
    }

    /// Borrows the latest state. The borrow must not be held across an `await`, or the next update panics.
    pub fn snapshot(&self) -> Ref<'_, QuorumSnapshot> {
        self.snapshot.borrow()
    }

    /// Returns the latest committed metadata, which the shards may not have applied yet.
    pub fn image(&self) -> Arc<Image> {
        self.snapshot().image.clone()
    }

    /// Returns the Raft id of the controller, if this node knows of one.
    pub fn leader(&self) -> Option<RaftId> {
        self.snapshot().leader
    }

    /// Returns whether this node is the controller.
    pub fn is_controller(&self) -> bool {
        self.leader() == Some(self.node.raft_id())
    }

    pub fn raft_position(&self) -> RaftPosition {
        self.raft_position.get()
    }

    pub fn published_index(&self) -> u64 {
        self.published_index.get()
    }

    /// Returns whether the shards have applied any image in this run, and so have opened their logs.
    pub fn has_published(&self) -> bool {
        self.published_index() > 0
    }

    /// Records that all shards have applied the metadata up to the entry `index`.
    pub fn set_published_index(&self, index: u64) {
        self.published_index.set(index);
        self.node.changed.notify();
    }

    /// Returns the protocol versions that this node offers when it greets a peer.
    pub fn offered_versions(&self) -> VersionRange {
        VersionRange::offered_with(&self.snapshot().image)
    }

    /// Returns whether the image includes this run's registration. An image from before the registration may name this
    /// node as the leader of partitions that it has since lost.
    pub fn is_registered(&self) -> bool {
        let own = self.node.registration.borrow();
        self.snapshot()
            .image
            .nodes
            .get(&own.id)
            .is_some_and(|registered| registered.epoch == own.epoch)
    }

    /// Returns the nodes that may be voters. `--peers` alone is out of date once a voter has been replaced, and the
    /// metadata alone is out of date when the node starts.
    pub fn possible_voters(&self) -> BTreeSet<NodeId> {
        let quorum = self.snapshot();
        let peers = self.node.config.peers.keys().copied();
        peers
            .filter(|&peer| !quorum.image.was_unregistered(peer))
            .chain(quorum.voters.iter().map(|voter| voter.node()))
            .collect()
    }

    /// Returns the heartbeat that describes this node now.
    pub fn heartbeat(&self) -> NodeHeartbeat {
        let peers = &self.node.config.peers;
        NodeHeartbeat {
            node_epoch: self.node.epoch(),
            wants_vote: peers.is_empty() || peers.contains_key(&self.node.id()),
            may_vote: !self.node.config.is_broker_only,
            highest_version: ProtocolVersion::NEWEST,
            position: self.raft_position(),
        }
    }
}
