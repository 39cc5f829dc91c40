//! Counts, on the controller, the voters whose grants to a node with a revoked lease have expired.

use std::collections::BTreeMap;

use crate::broker::node::messages::LeaseExpiry;
use crate::metadata::{Image, Node};
use crate::protocol::ids::{NodeId, RaftId};

/// For each voter, the revocation for which it last reported that its grants have expired. A revocation is identified
/// by the index of its entry in the metadata log.
type ReportsByVoter = BTreeMap<RaftId, u64>;

#[derive(Default)]
pub struct ExpiryReports {
    by_holder: BTreeMap<NodeId, ReportsByVoter>,
}

impl ExpiryReports {
    /// Records a report if `from` is a voter, and forgets the reports on leases that are no longer revoked.
    pub fn record(&mut self, from: RaftId, expiry: LeaseExpiry, image: &Image, voters: &[RaftId]) {
        self.by_holder
            .retain(|id, _| image.nodes.get(id).is_some_and(|node| node.is_lease_revoked));
        let reports = self.by_holder.entry(expiry.node).or_default();
        reports.insert(from, expiry.revoked_at_index);
        reports.retain(|voter, _| voters.contains(voter));
    }

    /// Returns whether the node's lease is revoked, and a majority of the voters have reported on that revocation.
    pub fn has_lease_expired(&self, node: &Node, voters: &[RaftId]) -> bool {
        let Some(reports) = self.by_holder.get(&node.id).filter(|_| node.is_lease_revoked) else {
            return false;
        };
        let reported = voters
            .iter()
            .filter(|voter| reports.get(voter) == Some(&node.lease_from_index))
            .count();
        2 * reported > voters.len()
    }
}
