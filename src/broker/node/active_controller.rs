//! The controller, which is whoever leads the quorum. It does one thing at a time, and decides the next
//! only on an image that holds all before it.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::leases::Expiries;
use super::messages::{Petition, Ruling};
use super::metadata_service::Control;
use super::upgrading::next_protocol_version;
use crate::metadata::controller::{Proposal, QuorumMember, QuorumStatus};
use crate::metadata::raft::{Membership, Quorum, QuorumError};
use crate::metadata::{ControllerChange, Node, ProtocolUpgrade, ProtocolVersion};
use crate::protocol::ids::NodeId;
use crate::runtime::env::Env;

/// Further petitions are sent back, and come again.
const MAX_PETITIONS: usize = 1024;

/// A ruling that waits for its records to be committed. One without records waits for a check that this node still
/// leads instead, because a controller that has been replaced would answer from an image that is out of date.
struct Pending {
    to: u64,
    ruling: Ruling,
    term: u64,
    leadership_check: u64,
}

pub struct Leading<'a, E: Env> {
    control: &'a Rc<Control<E>>,
    /// With each sender's Raft id.
    petitions: VecDeque<(u64, Petition)>,
    pending: Option<Pending>,
    tidy_at: Instant,
    handed_over_in_term: u64,
    pub expiries: Expiries,
}

/// A silent node loses its partitions in two steps, so that its lease ends before they get other leaders.
enum NodeChange {
    RevokeLease,
    Fence,
    Readmit,
}

impl<'a, E: Env> Leading<'a, E> {
    pub fn new(control: &'a Rc<Control<E>>) -> Self {
        Self {
            control,
            petitions: VecDeque::new(),
            pending: None,
            tidy_at: E::now(),
            handed_over_in_term: 0,
            expiries: Expiries::default(),
        }
    }

    pub fn take_petition(&mut self, from: u64, petition: Petition, quorum: &Quorum<E>) {
        if self.petitions.len() < MAX_PETITIONS && quorum.members().any(|member| member == from) {
            self.petitions.push_back((from, petition));
        } else {
            self.control.send(from, Ruling { id: petition.id, ..Ruling::default() });
        }
    }

    /// Does the next thing that is due, and says whether there was one.
    pub fn act(&mut self, quorum: &mut Quorum<E>) -> Result<bool, QuorumError> {
        let leads = quorum.leader() == Some(quorum.id());
        // If the term has ended first, nobody can tell yet what becomes of the records.
        self.pending.take_if(|pending| pending.term != quorum.term() || !leads);
        let is_due = |it: &mut Pending| {
            it.ruling.index <= quorum.applied_index() && quorum.is_leadership_confirmed(it.leadership_check)
        };
        if let Some(Pending { to, ruling, .. }) = self.pending.take_if(is_due) {
            self.control.send(to, ruling);
        }
        if !leads {
            self.petitions
                .drain(..)
                .for_each(|(from, it)| self.control.send(from, Ruling { id: it.id, ..Ruling::default() }));
        }
        if !quorum.may_propose() {
            return Ok(false);
        }
        if !self.control.config.is_standalone() && self.do_duty(quorum)? {
            return Ok(true);
        }
        if self.pending.is_some() {
            return Ok(false);
        }
        let Some((from, Petition { id, envelope })) = self.petitions.pop_front() else { return Ok(false) };
        let (reply, index) = self.decide(quorum, |proposal| envelope.decide(proposal))?;
        match reply {
            Ok(reply) => {
                let leadership_check =
                    if index > quorum.applied_index() { 0 } else { quorum.check_leadership() };
                let ruling = Ruling { id, reply: Some(reply), index };
                self.pending = Some(Pending { to: from, ruling, term: quorum.term(), leadership_check });
            }
            Err(error) => tracing::warn!(
                "node {} sent an operation that cannot be read: {error}",
                NodeId::of_raft_id(from)
            ),
        }
        Ok(true)
    }

    /// Proposes an operation's records, and gives its reply with the entry from which that holds.
    fn decide<T>(
        &self,
        quorum: &mut Quorum<E>,
        operation: impl FnOnce(&mut Proposal<'_>) -> T,
    ) -> Result<(T, u64), QuorumError> {
        let mut random = E::random;
        let mut proposal = Proposal::new(quorum.image(), &self.control.config, &mut random);
        let members = quorum.members().map(|raft_id| QuorumMember {
            raft_id,
            is_voter: quorum.voters().contains(&raft_id),
            matched_index: quorum.matched_index(raft_id),
            last_heartbeat_ms: if raft_id == quorum.id() {
                E::wall_ms()
            } else {
                self.control.liveness.borrow().heard_ms(raft_id)
            },
        });
        proposal.quorum = QuorumStatus {
            term: quorum.term(),
            committed: quorum.applied_index(),
            members: members.collect(),
        };
        let reply = operation(&mut proposal);
        let records = proposal.into_records();
        Ok((reply, if records.is_empty() { quorum.applied_index() } else { quorum.propose(&records)? }))
    }

    /// Does the most urgent of what a controller does unasked, and says whether there was anything.
    fn do_duty(&mut self, quorum: &mut Quorum<E>) -> Result<bool, QuorumError> {
        let config = &self.control.config;
        let image = quorum.image().clone();
        let pause = Duration::from_secs(config.settings.leader_check_seconds);
        let changes: Vec<_> =
            image.nodes.values().filter_map(|node| Some((node.id, self.change_for(node, quorum)?))).collect();
        if !changes.is_empty() || image.controller != config.node_id {
            self.decide(quorum, |proposal| {
                if image.controller != config.node_id {
                    tracing::info!(node = config.node_id.0, "this node is the controller now");
                    proposal.add(ControllerChange { controller: config.node_id });
                }
                for (id, change) in changes {
                    match change {
                        NodeChange::RevokeLease => proposal.revoke_lease(id),
                        NodeChange::Fence => {
                            tracing::warn!("node {id} is gone, and is fenced");
                            proposal.set_fenced(id, true);
                        }
                        NodeChange::Readmit => {
                            tracing::warn!("node {id} is heard again");
                            proposal.set_fenced(id, false);
                        }
                    }
                }
            })?;
        } else if let Some(successor) = self.successor(quorum) {
            self.handed_over_in_term = quorum.term();
            quorum.transfer_leadership(successor);
        } else if let Some(change) = self.next_membership(quorum) {
            let Membership { raft_id, is_member, is_voter } = change;
            tracing::info!(node = NodeId::of_raft_id(raft_id).0, is_member, is_voter, "changing the quorum");
            quorum.propose_membership(change)?;
        } else if let Some(version) = self.next_protocol_version(quorum) {
            tracing::info!(%version, "raising the cluster's protocol version, since every node speaks it");
            self.decide(quorum, |proposal| proposal.add(ProtocolUpgrade { version }))?;
        } else if E::now() >= self.tidy_at {
            self.tidy_at = E::now() + pause;
            self.decide(quorum, |proposal| proposal.run_periodic_maintenance())?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn change_for(&self, node: &Node, quorum: &Quorum<E>) -> Option<NodeChange> {
        if !self.should_be_fenced(node, quorum) {
            (node.is_fenced || node.is_lease_revoked).then_some(NodeChange::Readmit)
        } else if node.is_fenced {
            None
        } else if !quorum.image().has_leases() || self.expiries.is_over(node, quorum.voters()) {
            Some(NodeChange::Fence)
        } else {
            (!node.is_lease_revoked).then_some(NodeChange::RevokeLease)
        }
    }

    fn should_be_fenced(&self, node: &Node, quorum: &Quorum<E>) -> bool {
        let liveness = self.control.liveness.borrow();
        let raft_id = node.raft_id();
        // A registration from before there were epochs names no Raft id. Its node is about to register anew.
        let is_lost = node.epoch != 0
            && raft_id != quorum.id()
            && (liveness.is_dead(raft_id) || liveness.is_deaf(raft_id));
        let is_heard = liveness.pulse(raft_id).is_some_and(|pulse| pulse.node_epoch == node.epoch);
        node.has_stopped || is_lost || node.is_fenced && !is_heard
    }

    /// Whom a controller that is stopping hands over to.
    fn successor(&self, quorum: &Quorum<E>) -> Option<u64> {
        let image = quorum.image();
        let is_due = self.control.is_leaving.get()
            && !image.is_live(self.control.config.node_id)
            && self.handed_over_in_term != quorum.term();
        let live = quorum
            .voters()
            .iter()
            .copied()
            .filter(|&voter| is_due && image.is_live(NodeId::of_raft_id(voter)));
        live.max_by_key(|&voter| quorum.matched_index(voter))
    }

    fn next_protocol_version(&self, quorum: &Quorum<E>) -> Option<ProtocolVersion> {
        let peers = self.control.config.peers.keys().copied();
        next_protocol_version(quorum.image(), quorum.members(), peers, &self.control.liveness.borrow())
    }

    /// Every node follows the log as a learner, and votes if it lists itself in `--peers`.
    fn next_membership(&self, quorum: &Quorum<E>) -> Option<Membership> {
        let liveness = self.control.liveness.borrow();
        let nodes = &quorum.image().nodes;
        // A revoked lease is counted out among the voters that granted it, and before a wiped node replaces its old self.
        if nodes.values().any(|node| node.is_lease_revoked) {
            return None;
        }
        let change = |raft_id, is_member, is_voter| Some(Membership { raft_id, is_member, is_voter });
        // An older node's pulse may have come just before the cluster's version rose.
        let may_join = |&raft_id: &u64| {
            quorum.members().all(|member| member != raft_id)
                && liveness
                    .pulse(raft_id)
                    .is_some_and(|pulse| pulse.highest_version >= quorum.image().protocol_version)
        };
        let newcomer = liveness.alive().filter(may_join).find_map(|newcomer| {
            match quorum.members().find(|&member| NodeId::of_raft_id(member) == NodeId::of_raft_id(newcomer))
            {
                None => change(newcomer, true, false),
                // A node that was wiped replaces its old self, but never one that is still running.
                Some(old) if liveness.is_dead(old) => change(old, false, false),
                Some(_) => None,
            }
        });
        newcomer.or_else(|| {
            // The controller never gives up its own vote. It may have to ask for it, since Raft can elect a node before
            // that node has applied the entry which took its vote away.
            let may_change = |member: &u64| *member != quorum.id() || !quorum.voters().contains(member);
            quorum.members().filter(may_change).find_map(|member| {
                let node = nodes.get(&NodeId::of_raft_id(member));
                let is_voter = quorum.voters().contains(&member);
                let is_ready = node.is_some_and(|node| node.raft_id() == member)
                    && quorum.matched_index(member) == quorum.applied_index();
                match liveness.pulse(member) {
                    None if node.is_none() && liveness.is_dead(member) => change(member, false, false),
                    Some(pulse) if pulse.wants_vote != is_voter && is_ready => {
                        change(member, true, pulse.wants_vote)
                    }
                    _ => None,
                }
            })
        })
    }
}
