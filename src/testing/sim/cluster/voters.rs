//! Changes the voters as the manual tells an operator to, while the faults go on.

use super::scenario::{VOTERS, cluster_address};
use super::{Cluster, milestones, one_in, pick};
use crate::protocol::ids::NodeId;

impl Cluster {
    /// Gives the fourth node a vote, or takes one of four votes away. Only the node concerned is restarted for it, and
    /// the others get the new `--peers` whenever they next start.
    pub(super) async fn change_voters(&self) {
        let mut peers = self.nodes[0].config.borrow().peers.clone();
        let learner = self.nodes.iter().find(|node| !peers.contains_key(&NodeId(node.host.0)));
        let node = match learner {
            Some(learner) => {
                milestones::note("voter added", learner.host);
                peers.insert(NodeId(learner.host.0), cluster_address(learner.host));
                learner.clone()
            }
            // A node is ready only once it has its vote, so three voters remain.
            None if peers.len() > VOTERS.into() && self.nodes.iter().all(|node| node.is_ready()) => {
                let voter = pick(&self.nodes);
                milestones::note("voter removed", voter.host);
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
            node.stop_in_time().await;
        }
        node.start();
    }
}
