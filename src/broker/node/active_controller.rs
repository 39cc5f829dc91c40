//! The active controller, which runs on the leader of the metadata quorum.
//!
//! The controller handles one operation at a time. It decides an operation only when the image includes the records of
//! all earlier ones.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::leases::ExpiryReports;
use super::liveness::Liveness;
use super::local_node::LocalNode;
use super::membership::next_membership_change;
use super::messages::{ControllerRequest, ControllerResponse, LeaseExpiry};
use super::protocol_upgrade::next_protocol_version;
use super::quorum_connections::QuorumConnections;
use crate::metadata::audit::{Action, Change, FieldChange, Kind, Origin};
use crate::metadata::controller::{Proposal, QuorumMember, QuorumStatus, VoterPlan, settings_from_brokers};
use crate::metadata::raft::{Membership, Quorum, QuorumError};
use crate::metadata::{ControllerChange, Node, ProtocolUpgrade, ProtocolVersion, Record};
use crate::protocol::ids::{NodeEpoch, NodeId, RaftId};
use crate::runtime::env::Env;

/// How many requests may wait for the controller. The senders of further ones are told to try again.
const MAX_QUEUED_REQUESTS: usize = 1024;

struct QueuedRequest {
    /// The Raft id of the sender.
    from: RaftId,
    request: ControllerRequest,
}

/// A response that waits for its operation's records to be committed.
///
/// If the operation has no records, the response waits instead for a check that this node still leads the quorum. A
/// controller that has been replaced would otherwise answer from an image that is out of date.
struct PendingResponse {
    /// The Raft id of the recipient.
    to: RaftId,
    response: ControllerResponse,
    /// The term in which the operation was decided.
    term: u64,
    /// The number from `Quorum::check_leadership` to wait for, or 0 if the operation has records.
    leadership_check: u64,
}

/// The result of an operation whose records have been proposed.
struct Decision<T> {
    reply: T,
    /// The index of the metadata entry from which every image reflects the reply.
    index: u64,
}

/// A change to whether a node is live. A silent node first has its lease revoked and is fenced only later, so that its
/// lease has ended before its partitions get other leaders.
enum NodeChange {
    RevokeLease,
    Fence,
    Unfence,
}

/// The controller's state, which every node has. On a node that does not lead the quorum, the controller only tells the
/// senders of requests to retry.
pub struct ActiveController<'a, E: Env> {
    node: &'a LocalNode,
    liveness: &'a RefCell<Liveness>,
    connections: &'a Rc<QuorumConnections<E>>,
    requests: VecDeque<QueuedRequest>,
    pending: Option<PendingResponse>,
    next_maintenance_at: Instant,
    /// The last term in which this node tried to pass on the quorum's leadership. It tries once in each term.
    transferred_in_term: u64,
    expiry_reports: ExpiryReports,
}

impl<'a, E: Env> ActiveController<'a, E> {
    pub fn new(
        node: &'a LocalNode,
        liveness: &'a RefCell<Liveness>,
        connections: &'a Rc<QuorumConnections<E>>,
    ) -> Self {
        Self {
            node,
            liveness,
            connections,
            requests: VecDeque::new(),
            pending: None,
            next_maintenance_at: E::now(),
            transferred_in_term: 0,
            expiry_reports: ExpiryReports::default(),
        }
    }

    /// Queues a request. If the queue is full or the sender is not a member of the quorum yet, the sender must retry.
    pub fn enqueue(&mut self, from: RaftId, request: ControllerRequest, quorum: &Quorum<E>) {
        if self.requests.len() < MAX_QUEUED_REQUESTS && quorum.members().any(|member| member == from) {
            self.requests.push_back(QueuedRequest { from, request });
        } else {
            self.connections.send(from, ControllerResponse::retry(request.id));
        }
    }

    pub fn record_lease_expiry(&mut self, from: RaftId, expiry: LeaseExpiry, quorum: &Quorum<E>) {
        self.expiry_reports
            .record(from, expiry, quorum.image(), quorum.voters());
    }

    /// Sends the responses that are due, and starts the next piece of work. Returns whether there was any to start.
    pub fn step(&mut self, quorum: &mut Quorum<E>) -> Result<bool, QuorumError> {
        self.send_due_responses(quorum);
        if !quorum.may_propose() {
            return Ok(false);
        }
        if !self.node.config.is_standalone() && self.do_background_work(quorum)? {
            return Ok(true);
        }
        if self.pending.is_some() {
            return Ok(false);
        }
        let Some(request) = self.requests.pop_front() else {
            return Ok(false);
        };
        self.decide_request(request, quorum)?;
        Ok(true)
    }

    /// Sends the pending response once it is safe, and turns the queued requests away if this node does not lead.
    fn send_due_responses(&mut self, quorum: &Quorum<E>) {
        let is_leader = quorum.leader() == Some(quorum.id());
        // If the term has ended, it is unknown whether the records will be committed, so no response can be given. The
        // sender sees the new term and sends its request again.
        self.pending
            .take_if(|pending| pending.term != quorum.term() || !is_leader);
        let is_due = |pending: &mut PendingResponse| {
            pending.response.index <= quorum.applied_index()
                && quorum.is_leadership_confirmed(pending.leadership_check)
        };
        if let Some(PendingResponse { to, response, .. }) = self.pending.take_if(is_due) {
            self.connections.send(to, response);
        }
        if !is_leader {
            for QueuedRequest { from, request } in self.requests.drain(..) {
                self.connections.send(from, ControllerResponse::retry(request.id));
            }
        }
    }

    /// Decides a request's operation, and makes its response the pending one. An operation that cannot be decoded is
    /// logged, and gets no response.
    fn decide_request(&mut self, queued: QueuedRequest, quorum: &mut Quorum<E>) -> Result<(), QuorumError> {
        let QueuedRequest {
            from,
            request: ControllerRequest { id, envelope },
        } = queued;
        let Decision { reply, index } = self.decide(quorum, |proposal| envelope.decide(proposal))?;
        match reply {
            Ok(reply) => {
                let has_records = index > quorum.applied_index();
                let leadership_check = if has_records { 0 } else { quorum.check_leadership() };
                let response = ControllerResponse {
                    id,
                    reply: Some(reply),
                    index,
                };
                self.pending = Some(PendingResponse {
                    to: from,
                    response,
                    term: quorum.term(),
                    leadership_check,
                });
            }
            Err(error) => {
                tracing::warn!(
                    "node {} sent an operation that cannot be read: {error}",
                    from.node()
                )
            }
        }
        Ok(())
    }

    /// Runs an operation on the current image, and proposes its records to the quorum if it has any.
    fn decide<T>(
        &self,
        quorum: &mut Quorum<E>,
        operation: impl FnOnce(&mut Proposal<'_>) -> T,
    ) -> Result<Decision<T>, QuorumError> {
        let mut random = E::random;
        let of_brokers = settings_from_brokers(&self.node.config, quorum.image());
        let mut proposal = Proposal::new(quorum.image(), &self.node.config, &mut random);
        if let Some(settings) = &of_brokers {
            proposal.use_settings(settings);
        }
        proposal.quorum = self.quorum_status(quorum);
        proposal.now_ms = E::wall_ms();
        let reply = operation(&mut proposal);
        let records = proposal.into_records();
        let index = if records.is_empty() {
            quorum.applied_index()
        } else {
            quorum.propose(&records)?
        };
        Ok(Decision { reply, index })
    }

    /// Describes the quorum for the operations that need more than the image, such as DescribeQuorum.
    fn quorum_status(&self, quorum: &Quorum<E>) -> QuorumStatus {
        let liveness = self.liveness.borrow();
        let members = quorum.members().map(|raft_id| {
            let heartbeat = liveness.last_heartbeat(raft_id);
            let (running_epoch, last_heartbeat_ms) = if raft_id == quorum.id() {
                (Some(self.node.epoch()), E::wall_ms())
            } else {
                let epoch = heartbeat.map(|heartbeat| heartbeat.node_epoch);
                (epoch, liveness.last_heartbeat_ms(raft_id))
            };
            QuorumMember {
                raft_id,
                is_voter: quorum.voters().contains(&raft_id),
                wants_vote: heartbeat.is_some_and(|heartbeat| heartbeat.wants_vote),
                may_vote: heartbeat.is_some_and(|heartbeat| heartbeat.may_vote),
                matched_index: quorum.matched_index(raft_id),
                running_epoch,
                last_heartbeat_ms,
            }
        });
        QuorumStatus {
            term: quorum.term(),
            committed: quorum.applied_index(),
            members: members.collect(),
        }
    }

    /// Starts the most urgent of the jobs that need no request. Returns whether any was due.
    fn do_background_work(&mut self, quorum: &mut Quorum<E>) -> Result<bool, QuorumError> {
        let nodes = quorum.image().nodes.values();
        let node_changes: Vec<_> = nodes
            .filter_map(|node| Some((node.id, self.change_for(node, quorum)?)))
            .collect();
        let is_new_controller = quorum.image().controller != self.node.id();
        if !node_changes.is_empty() || is_new_controller {
            self.decide(quorum, |proposal| {
                if is_new_controller {
                    tracing::info!(node = self.node.id().0, "this node is the controller now");
                    proposal.add(ControllerChange {
                        controller: self.node.id(),
                    });
                }
                for (id, change) in node_changes {
                    change.add_to(proposal, id);
                }
            })?;
        } else if let Some(successor) = self.successor(quorum) {
            self.transferred_in_term = quorum.term();
            quorum.transfer_leadership(successor);
        } else if let Some(change) = self.next_membership_change(quorum) {
            let Membership {
                raft_id,
                is_member,
                is_voter,
            } = change;
            let heartbeat = self.liveness.borrow().last_heartbeat(raft_id);
            if is_voter && heartbeat.is_some_and(|heartbeat| !heartbeat.wants_vote) {
                tracing::info!(
                    node = raft_id.node().0,
                    "promoting a substitute, since there are too few voters"
                );
            }
            tracing::info!(
                node = raft_id.node().0,
                is_member,
                is_voter,
                "changing the quorum"
            );
            let audit_entry = self.audit_entry_for(change, quorum);
            quorum.propose_membership(change, Vec::from_iter(audit_entry))?;
        } else if let Some(version) = self.next_protocol_version(quorum) {
            tracing::info!(%version, "raising the cluster's protocol version, since every node speaks it");
            self.decide(quorum, |proposal| proposal.add(ProtocolUpgrade { version }))?;
        } else if E::now() >= self.next_maintenance_at {
            let interval = Duration::from_secs(self.node.config.settings.leader_check_seconds);
            self.next_maintenance_at = E::now() + interval;
            self.decide(quorum, |proposal| proposal.run_periodic_maintenance())?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Returns the next step towards fencing or unfencing `node`, if one is due.
    fn change_for(&self, node: &Node, quorum: &Quorum<E>) -> Option<NodeChange> {
        if !self.should_be_fenced(node, quorum) {
            (node.is_fenced || node.is_lease_revoked).then_some(NodeChange::Unfence)
        } else if node.is_fenced {
            None
        } else if !quorum.image().has_leases() || self.expiry_reports.has_lease_expired(node, quorum.voters())
        {
            Some(NodeChange::Fence)
        } else {
            (!node.is_lease_revoked).then_some(NodeChange::RevokeLease)
        }
    }

    /// Returns whether `node` has stopped or failed. A fenced node stays fenced until its registered run sends a
    /// heartbeat. A node that has been silent cannot return while another node has one of its addresses.
    fn should_be_fenced(&self, node: &Node, quorum: &Quorum<E>) -> bool {
        let liveness = self.liveness.borrow();
        let raft_id = node.raft_id();
        // A registration from a release without node epochs names no Raft id, so its liveness is unknown. Its node is
        // about to register again.
        let has_failed = node.epoch != NodeEpoch::NONE
            && raft_id != quorum.id()
            && (liveness.is_dead(raft_id) || liveness.is_ignoring_raft(raft_id));
        let is_heartbeating = liveness
            .last_heartbeat(raft_id)
            .is_some_and(|heartbeat| heartbeat.node_epoch == node.epoch);
        let has_lost_address = is_heartbeating
            && (node.is_fenced || node.is_lease_revoked)
            && quorum.image().address_conflict(node, |_| true).is_some();
        node.has_stopped || has_failed || (node.is_fenced && !is_heartbeating) || has_lost_address
    }

    /// Returns the live voter with the most of the metadata log, which should become the next controller. Returns
    /// `None` unless this node is stopping, has been fenced, and has not yet tried a transfer in this term.
    fn successor(&self, quorum: &Quorum<E>) -> Option<RaftId> {
        let image = quorum.image();
        let has_left = self.node.is_leaving.get() && !image.is_live(self.node.id());
        if !has_left || self.transferred_in_term == quorum.term() {
            return None;
        }
        let live_voters = quorum
            .voters()
            .iter()
            .copied()
            .filter(|&voter| image.is_live(voter.node()));
        live_voters.max_by_key(|&voter| quorum.matched_index(voter))
    }

    fn next_membership_change(&self, quorum: &Quorum<E>) -> Option<Membership> {
        let members = self.quorum_status(quorum).members;
        let plan = VoterPlan::new(quorum.image(), &members, &self.node.config.peers);
        next_membership_change(quorum, &self.liveness.borrow(), &plan)
    }

    /// Returns the audit entry for a change of the quorum's members, if the cluster has a trail yet.
    fn audit_entry_for(&self, change: Membership, quorum: &Quorum<E>) -> Option<Record> {
        let raft_id = change.raft_id;
        let current = Membership {
            raft_id,
            is_member: quorum.members().any(|member| member == raft_id),
            is_voter: quorum.voters().contains(&raft_id),
        };
        let role = FieldChange::new("role", current.role(), change.role());
        let change = Change::new(Kind::Node, raft_id.node(), Action::ChangeQuorum).with_fields([role]);
        let image = quorum.image();
        let entry = (image.audit).next_entry(E::wall_ms(), Origin::of_node(self.node.id()), change);
        image.has_audit_trail().then(|| entry.into())
    }

    fn next_protocol_version(&self, quorum: &Quorum<E>) -> Option<ProtocolVersion> {
        let peers = self.node.config.peers.keys().copied();
        next_protocol_version(quorum.image(), quorum.members(), peers, &self.liveness.borrow())
    }
}

impl NodeChange {
    /// Adds the records that make this change to the node `id`.
    fn add_to(self, proposal: &mut Proposal<'_>, id: NodeId) {
        match self {
            Self::RevokeLease => proposal.revoke_lease(id),
            Self::Fence => {
                tracing::warn!("node {id} is gone, and is fenced");
                proposal.set_fenced(id, true);
            }
            Self::Unfence => {
                tracing::warn!("node {id} is sending heartbeats again");
                proposal.set_fenced(id, false);
            }
        }
    }
}
