//! Changes the voters of the metadata quorum by restarting a node with another `--peers`, while faults are being
//! injected.

use super::scenario::{VOTERS, cluster_address};
use super::{Cluster, milestones, one_in, pick};
use crate::protocol::ids::NodeId;

impl Cluster {
    /// In a cluster of four nodes, makes the learner a voter, or makes one of four voters a learner. Only that node is
    /// restarted. The others get the new `--peers` at their next start. A cluster of three is left as it is.
    pub(super) async fn change_voters(&self) {
        let mut peers = self.nodes[0].config.borrow().peers.clone();
        let learner = self
            .nodes
            .iter()
            .find(|node| !peers.contains_key(&NodeId(node.host.0)));
        let node = match learner {
            Some(learner) => {
                milestones::record("voter added", learner.host);
                peers.insert(NodeId(learner.host.0), cluster_address(learner.host));
                learner.clone()
            }
            // A node in `--peers` is ready only once it has become a voter. So if all four are ready, three voters
            // remain after the removal.
            None if peers.len() > VOTERS.into() && self.nodes.iter().all(|node| node.is_ready()) => {
                let voter = pick(&self.nodes);
                milestones::record("voter removed", voter.host);
                peers.remove(&NodeId(voter.host.0));
                voter
            }
            None => return,
        };
        for node in &self.nodes {
            node.config.borrow_mut().peers = peers.clone();
        }
        if self.scenario.has_faults && one_in(3) {
            node.kill();
        } else {
            node.stop_cleanly().await;
        }
        node.start();
    }
}
