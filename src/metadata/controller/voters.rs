//! Decides which nodes vote in the metadata quorum.
//!
//! A node that lists itself in `--peers` votes. If that leaves too few voters, as it does once a voter has been
//! unregistered, other nodes vote as *substitutes*. No record names the substitutes: a voter is one for as long as the
//! cluster would have too few voters without it, so it stays one across restarts with any `--peers`.

use std::collections::{BTreeMap, BTreeSet};

use super::QuorumMember;
use crate::config::Address;
use crate::metadata::{Image, Node, tolerated_losses};
use crate::protocol::ids::{NodeId, RaftId};

/// The registered members of the quorum, sorted by their claim to a vote.
#[derive(Default)]
pub struct VoterPlan<'a> {
    /// The number of voters that the cluster keeps, if it has enough nodes that may vote.
    kept_count: usize,
    voters: Vec<&'a Node>,
    running_voter_count: usize,
    /// The running voters that do not list themselves in `--peers`.
    substitutes: Vec<&'a Node>,
    /// The running learners that list themselves in `--peers`.
    volunteers: Vec<&'a Node>,
    /// The other live learners that may vote.
    candidates: Vec<&'a Node>,
    /// The nodes that are meant to vote and have yet to register, such as a wiped voter. Their places are kept free.
    awaited: BTreeSet<NodeId>,
}

impl<'a> VoterPlan<'a> {
    /// `peers` is the controller's own `--peers`.
    pub fn new(image: &'a Image, members: &[QuorumMember], peers: &BTreeMap<NodeId, Address>) -> Self {
        let is_awaited = |peer: &NodeId| !image.nodes.contains_key(peer) && !image.was_unregistered(*peer);
        let mut plan = Self {
            kept_count: kept_voter_count(image, peers.len()),
            awaited: peers.keys().copied().filter(is_awaited).collect(),
            ..Self::default()
        };
        for member in members {
            let registered = image.nodes.get(&member.raft_id.node());
            let Some(node) = registered.filter(|node| node.raft_id() == member.raft_id) else {
                // The last heartbeat of a node that has just been stopped and unregistered may still count as recent.
                let id = member.raft_id.node();
                plan.awaited
                    .extend((member.wants_vote && !image.was_unregistered(id)).then_some(id));
                continue;
            };
            if member.is_voter {
                plan.voters.push(node);
                plan.running_voter_count += usize::from(member.running_epoch.is_some());
                if member.running_epoch.is_some() && !member.wants_vote {
                    plan.substitutes.push(node);
                }
            } else if member.wants_vote {
                plan.volunteers.push(node);
            } else if member.may_vote && !node.is_fenced {
                plan.candidates.push(node);
            }
        }
        plan
    }

    pub fn kept_count(&self) -> usize {
        self.kept_count
    }

    /// Returns the learners that are to become voters: those that ask to, and then any substitutes that are needed.
    pub fn next_voters(&self) -> Vec<RaftId> {
        let mut chosen = self.volunteers.clone();
        let mut candidates = self.candidates.clone();
        while self.voters.len() + chosen.len() + self.awaited.len() < self.kept_count {
            let voters_in_rack = |node: &Node| {
                let voters = self.voters.iter().chain(&chosen);
                voters.filter(|voter| voter.rack == node.rack).count()
            };
            // A cordoned node is probably the next to be removed.
            candidates.sort_by_key(|node| (node.is_cordoned, voters_in_rack(node), node.id));
            if candidates.is_empty() {
                break;
            }
            chosen.push(candidates.remove(0));
        }
        chosen.into_iter().map(Node::raft_id).collect()
    }

    /// Returns the substitutes of which any one may stop voting, because there are more voters than the cluster keeps.
    /// There are none while the voters that would be left have no running majority.
    pub fn spare_voters(&self) -> impl Iterator<Item = RaftId> {
        let has_spare =
            self.voters.len() > self.kept_count && 2 * self.running_voter_count > self.voters.len() + 1;
        (self.substitutes.iter().filter(move |_| has_spare)).map(|node| node.raft_id())
    }

    /// Returns the number of voters once every change that is due has been made.
    pub fn final_count(&self) -> usize {
        let before_demotions = self.voters.len() + self.volunteers.len();
        let demoted = before_demotions
            .saturating_sub(self.kept_count)
            .min(self.substitutes.len());
        self.voters.len() + self.next_voters().len() - demoted
    }

    /// Returns how many voters the cluster can lose once every change that is due has been made.
    pub fn tolerated_losses(&self) -> usize {
        tolerated_losses(self.final_count())
    }
}

/// Returns the number of voters that the cluster keeps, which follows from the longest `--peers` of any node.
///
/// An even number is rounded down, because its last voter adds no tolerance, and is typical while one voter replaces
/// another. Two is rounded up, because two voters stop when either is lost.
fn kept_voter_count(image: &Image, own_peer_count: usize) -> usize {
    // A registration has no count if a controller of an older release has stored it.
    let counts = image.nodes.values().map(|node| usize::from(node.peer_count));
    match counts.fold(own_peer_count, usize::max) {
        2 => 3,
        count => 2 * tolerated_losses(count) + 1,
    }
}
