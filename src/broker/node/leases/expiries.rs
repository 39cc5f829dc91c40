//! The controller's count of the voters whose grants to a revoked node are over.

use std::collections::BTreeMap;

use crate::broker::node::messages::LeaseExpiry;
use crate::metadata::{Image, Node};
use crate::protocol::ids::NodeId;

/// For each node, the voters that have reported, by Raft id, with the revocation that they meant.
#[derive(Default)]
pub struct Expiries(BTreeMap<NodeId, BTreeMap<u64, u64>>);

impl Expiries {
    pub fn take(&mut self, from: u64, expiry: LeaseExpiry, image: &Image, voters: &[u64]) {
        self.0.retain(|id, _| image.nodes.get(id).is_some_and(|node| node.is_lease_revoked));
        let reports = self.0.entry(expiry.node).or_default();
        reports.insert(from, expiry.revoked_at_index);
        reports.retain(|voter, _| voters.contains(voter));
    }

    /// Whether the node's lease has been revoked and has run out.
    pub fn is_over(&self, node: &Node, voters: &[u64]) -> bool {
        let reports = self.0.get(&node.id).filter(|_| node.is_lease_revoked);
        let has_reported =
            |voter: &&u64| reports.is_some_and(|it| it.get(voter) == Some(&node.lease_from_index));
        2 * voters.iter().filter(has_reported).count() > voters.len()
    }
}
