//! Decides when the controller may raise the cluster's protocol version.

use super::liveness::Liveness;
use crate::metadata::{Image, Node, ProtocolVersion};
use crate::protocol::ids::{NodeId, RaftId};

/// Returns the highest protocol version that every node speaks, if that is above the cluster's.
///
/// All nodes must be running, because a node that is down may come back with any release. That includes the `peers`
/// that have not joined yet, since the founder of a cluster is at first its only member.
pub fn next_protocol_version(
    image: &Image,
    members: impl IntoIterator<Item = RaftId>,
    peers: impl IntoIterator<Item = NodeId>,
    liveness: &Liveness,
) -> Option<ProtocolVersion> {
    if image.protocol_version >= ProtocolVersion::NEWEST {
        return None;
    }
    let is_running = |node: &Node| {
        let heartbeat = liveness.last_heartbeat(node.raft_id());
        !node.is_fenced && heartbeat.is_some_and(|heartbeat| heartbeat.node_epoch == node.epoch)
    };
    let have_peers_joined = peers
        .into_iter()
        .all(|peer| image.nodes.contains_key(&peer) || image.was_unregistered(peer));
    let are_members_alive = members
        .into_iter()
        .all(|member| liveness.last_heartbeat(member).is_some());
    let are_all_running = have_peers_joined && image.nodes.values().all(is_running) && are_members_alive;
    // Every node that sends heartbeats counts, even one that is not a member yet. If it has an older release, raising
    // the version now would lock it out.
    let heartbeats = liveness
        .alive()
        .filter_map(|raft_id| liveness.last_heartbeat(raft_id));
    let common = heartbeats
        .map(|heartbeat| heartbeat.highest_version)
        .min()?
        .min(ProtocolVersion::NEWEST);
    (are_all_running && common > image.protocol_version).then_some(common)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::broker::node::messages::NodeHeartbeat;
    use crate::metadata::NodeRemoval;
    use crate::protocol::ids::NodeEpoch;

    const OLD: ProtocolVersion = ProtocolVersion::FIRST;
    const NEW: ProtocolVersion = ProtocolVersion::NEWEST;

    /// The controller's knowledge of a cluster.
    struct Cluster {
        image: Image,
        members: Vec<RaftId>,
        peers: Vec<NodeId>,
        liveness: Liveness,
    }

    fn node(id: u16) -> Node {
        Node {
            id: NodeId(id),
            epoch: NodeEpoch(7),
            ..Node::default()
        }
    }

    impl Cluster {
        /// Makes a cluster with one running member for each of these highest versions. The node ids start at 1.
        fn of(versions: &[ProtocolVersion]) -> Self {
            let liveness = Liveness::new(Duration::from_secs(2));
            let mut cluster = Self {
                image: Image::default(),
                members: vec![],
                peers: vec![],
                liveness,
            };
            for (node, &version) in (1..).map(node).zip(versions) {
                cluster.receive_heartbeat(&node, version);
                cluster.members.push(node.raft_id());
                cluster.peers.push(node.id);
                cluster.image.nodes.insert(node.id, node);
            }
            cluster
        }

        fn receive_heartbeat(&mut self, node: &Node, highest_version: ProtocolVersion) {
            let heartbeat = NodeHeartbeat {
                node_epoch: node.epoch,
                wants_vote: true,
                highest_version,
                ..NodeHeartbeat::default()
            };
            self.liveness.record_heartbeat(node.raft_id(), heartbeat, 0);
        }

        fn next_version(&self) -> Option<ProtocolVersion> {
            next_protocol_version(
                &self.image,
                self.members.clone(),
                self.peers.clone(),
                &self.liveness,
            )
        }
    }

    #[test]
    fn the_version_rises_once_when_the_last_node_speaks_it() {
        let mut cluster = Cluster::of(&[NEW, NEW, OLD]);
        assert_eq!(cluster.next_version(), None);
        cluster.receive_heartbeat(&node(3), NEW);
        assert_eq!(cluster.next_version(), Some(NEW));
        cluster.image.protocol_version = NEW;
        assert_eq!(cluster.next_version(), None);
    }

    #[test]
    fn a_peer_that_was_unregistered_is_not_waited_for() {
        let mut cluster = Cluster::of(&[NEW; 3]);
        cluster.peers.push(NodeId(4));
        cluster.image.replay(&node(4).into()).unwrap();
        cluster
            .image
            .replay(&NodeRemoval { id: NodeId(4) }.into())
            .unwrap();
        assert_eq!(cluster.next_version(), Some(NEW));
    }

    #[test]
    fn a_later_release_does_not_take_the_version_beyond_this_one() {
        let later = ProtocolVersion(NEW.0 + 1);
        assert_eq!(Cluster::of(&[NEW, later, later]).next_version(), Some(NEW));
    }

    #[test]
    fn a_node_that_may_not_speak_the_version_holds_it_back() {
        type Change = fn(&mut Cluster);
        let cases: [(&str, Change); 7] = [
            ("a node has died", |cluster| {
                cluster.liveness.set_refusing(NodeId(3), true)
            }),
            ("a node is stopping", |cluster| {
                cluster.image.nodes.get_mut(&NodeId(3)).unwrap().is_fenced = true
            }),
            ("a heartbeat is from another run", |cluster| {
                cluster.image.nodes.get_mut(&NodeId(3)).unwrap().epoch.0 += 1
            }),
            ("a registered node is silent", |cluster| {
                drop(cluster.image.nodes.insert(NodeId(4), node(4)))
            }),
            ("a member is silent", |cluster| {
                cluster.members.push(node(4).raft_id())
            }),
            ("a peer has not joined", |cluster| cluster.peers.push(NodeId(4))),
            ("an old node is joining", |cluster| {
                cluster.receive_heartbeat(&node(4), OLD)
            }),
        ];
        for (case, change) in cases {
            let mut cluster = Cluster::of(&[NEW; 3]);
            assert_eq!(cluster.next_version(), Some(NEW));
            change(&mut cluster);
            assert_eq!(cluster.next_version(), None, "{case}");
        }
    }
}
