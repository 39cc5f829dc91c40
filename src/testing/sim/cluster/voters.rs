//! Changes the voters of the metadata quorum while faults are being injected: by restarting a node with another
//! `--peers`, or by unregistering one.

use super::client::back_off;
use super::nodes::Node;
use super::scenario::{VOTERS, cluster_address};
use super::{Cluster, milestones, one_in, pick, with_timeout};
use crate::protocol::ids::{BrokerId, NodeId};
use crate::protocol::wire::{
    DescribeQuorumRequest, ErrorCode, METADATA_TOPIC, QuorumPartition, QuorumTopic, UnregisterBrokerRequest,
};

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

    /// Wipes and unregisters one of four nodes, which is never refused, since the fourth can take over a vote. Half of
    /// the time it waits for the new voters, and otherwise the next fault may strike while they change. The node
    /// registers again when it is started, and its substitute then stops voting.
    pub(super) async fn unregister(&self, node: &Node) {
        node.kill();
        node.host.wipe();
        let broker_id = BrokerId(node.host.0.into());
        let request = UnregisterBrokerRequest {
            broker_id,
            is_forced: false,
        };
        let is_removed = async || {
            let code = self
                .call_any_node(&request)
                .await
                .map(|response| response.error_code);
            matches!(code, Some(ErrorCode::NONE | ErrorCode::BROKER_ID_NOT_REGISTERED))
        };
        with_timeout("a node to be unregistered", async {
            while !is_removed().await {
                back_off().await;
            }
        })
        .await;
        milestones::record("node unregistered", node.host);
        if one_in(2) {
            return;
        }
        let are_others =
            |voters: Vec<BrokerId>| voters.len() == usize::from(VOTERS) && !voters.contains(&broker_id);
        with_timeout("the other three nodes to vote", async {
            while !self.voters().await.is_some_and(are_others) {
                back_off().await;
            }
        })
        .await;
    }

    /// Asks a random node for the voters.
    async fn voters(&self) -> Option<Vec<BrokerId>> {
        let topics = vec![QuorumTopic {
            topic_name: METADATA_TOPIC.to_owned(),
            partitions: vec![QuorumPartition { partition_index: 0 }],
        }];
        let mut response = self.call_any_node(&DescribeQuorumRequest { topics }).await?;
        let voters = response.topics.pop()?.partitions.pop()?.current_voters;
        Some(voters.iter().map(|voter| voter.replica_id).collect())
    }
}
