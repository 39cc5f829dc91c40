//! Changes the voters of the metadata quorum by the documented procedure, while faults are being injected.

use super::scenario::{VOTERS, cluster_address};
use super::{Cluster, milestones, one_in, pick};
use crate::protocol::ids::NodeId;

impl Cluster {
    /// Makes the fourth node a voter, or removes one of four voters. Only that node is restarted. The others get the
    /// new `--peers` at their next start.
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
            // A voter is ready only once it has joined the quorum. So if all four are ready, three voters remain after
            // the removal.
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
