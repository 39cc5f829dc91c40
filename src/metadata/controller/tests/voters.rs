//! Tests of the choice of voters.

use std::collections::BTreeMap;

use super::*;
use crate::metadata::NodeRemoval;

/// A cluster as its controller sees it.
struct Members {
    image: Image,
    members: Vec<QuorumMember>,
    peers: BTreeMap<NodeId, Address>,
}

impl Members {
    /// Has one node for each letter, with ids from 1 and `peer_count` entries in `--peers`. A capital letter is a voter.
    /// `p` lists itself in `--peers`, `s` may be a substitute, and `b` is only a broker.
    fn new(letters: &str, peer_count: u16) -> Self {
        let mut image = Image::default();
        let members = (1..).map(NodeId).zip(letters.chars()).map(|(id, letter)| {
            let node = Node {
                id,
                rack: id.to_string(),
                peer_count,
                ..Node::default()
            };
            image.replay(&node.clone().into()).unwrap();
            QuorumMember {
                raft_id: node.raft_id(),
                is_voter: letter.is_uppercase(),
                wants_vote: letter.eq_ignore_ascii_case(&'p'),
                may_vote: letter != 'b',
                matched_index: 0,
                running_epoch: Some(node.epoch),
                last_heartbeat_ms: 0,
            }
        });
        Self {
            members: members.collect(),
            image,
            peers: (1..=peer_count)
                .map(|id| (NodeId(id), Address::default()))
                .collect(),
        }
    }

    fn without(mut self, id: u16) -> Self {
        self.image.replay(&NodeRemoval { id: NodeId(id) }.into()).unwrap();
        self.members.retain(|member| member.raft_id.node().0 != id);
        self
    }

    fn node(&mut self, id: u16) -> &mut Node {
        self.image.nodes.get_mut(&NodeId(id)).unwrap()
    }

    fn plan(&self) -> VoterPlan<'_> {
        VoterPlan::new(&self.image, &self.members, &self.peers)
    }

    fn next_voters(&self) -> Vec<u16> {
        self.plan().next_voters().iter().map(|id| id.node().0).collect()
    }

    fn spare_voters(&self) -> Vec<u16> {
        self.plan().spare_voters().map(|id| id.node().0).collect()
    }
}

#[test]
fn a_substitute_is_promoted_only_where_it_restores_the_tolerance() {
    assert_eq!(Members::new("PPPss", 3).next_voters(), [0; 0]);
    assert_eq!(Members::new("PPPss", 3).without(3).next_voters(), [4]);
    assert_eq!(Members::new("PPPPs", 4).without(3).next_voters(), [0; 0]);
    assert_eq!(
        Members::new("PPPPPsss", 5).without(1).without(2).next_voters(),
        [6, 7]
    );
    assert_eq!(Members::new("PPs", 2).next_voters(), [3]);
    assert_eq!(Members::new("Pss", 1).next_voters(), [0; 0]);
    assert_eq!(Members::new("PPPb", 3).without(3).plan().final_count(), 2);
}

#[test]
fn the_place_of_a_node_that_is_meant_to_vote_is_kept_free() {
    assert_eq!(Members::new("PPsp", 3).next_voters(), [4]);
    let mut wiped = Members::new("PPps", 3);
    wiped.node(3).directory_id = crate::protocol::ids::Uuid([7; 16]);
    assert_eq!(wiped.next_voters(), [0; 0]);
    let mut founding = Members::new("PPs", 3);
    founding.peers.insert(NodeId(9), Address::default());
    assert_eq!(founding.next_voters(), [0; 0]);
}

#[test]
fn a_substitute_is_live_and_if_possible_uncordoned_and_in_a_rack_without_a_voter() {
    let mut cluster = Members::new("PPPssss", 3).without(3);
    cluster.node(4).is_fenced = true;
    cluster.node(5).is_cordoned = true;
    cluster.node(6).rack = "1".to_owned();
    assert_eq!(cluster.next_voters(), [7]);
    let cluster = cluster.without(7);
    assert_eq!(cluster.next_voters(), [6]);
    assert_eq!(cluster.without(6).next_voters(), [5]);
}

#[test]
fn a_substitute_votes_until_the_cluster_has_enough_voters_without_it() {
    for peer_count in [2, 3] {
        assert_eq!(Members::new("PPpS", peer_count).without(3).spare_voters(), [0; 0]);
    }
    assert_eq!(Members::new("PPpS", 3).spare_voters(), [0; 0]);
    assert_eq!(Members::new("PPpS", 3).plan().final_count(), 3);
    assert_eq!(Members::new("PPPS", 3).spare_voters(), [4]);
    assert_eq!(Members::new("PPPSS", 3).plan().final_count(), 3);
}

#[test]
fn registrations_from_an_older_release_do_not_lower_the_number_of_voters() {
    let mut cluster = Members::new("PPPs", 3).without(3);
    [1, 2, 4]
        .into_iter()
        .for_each(|id| cluster.node(id).peer_count = 0);
    assert_eq!(cluster.next_voters(), [4]);
}

#[test]
fn an_unregistered_voter_keeps_no_place_while_its_last_heartbeat_is_recent() {
    let mut cluster = Members::new("PPPs", 3);
    cluster
        .image
        .replay(&NodeRemoval { id: NodeId(3) }.into())
        .unwrap();
    assert_eq!(cluster.next_voters(), [4]);
}

#[test]
fn a_spare_voter_stays_while_the_majority_needs_it() {
    let mut cluster = Members::new("PPPSS", 3);
    cluster.members[0].running_epoch = None;
    assert_eq!(cluster.spare_voters(), [4, 5]);
    cluster.members[1].running_epoch = None;
    assert_eq!(cluster.spare_voters(), [0; 0]);
}
