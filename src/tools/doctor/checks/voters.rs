//! Finds a metadata quorum that survives the loss of fewer voters than it should.

use crate::client::QuorumDescription;
use crate::metadata::tolerated_losses;
use crate::tools::doctor::report::{Finding, Severity};
use crate::tools::doctor::snapshot::ClusterSnapshot;
use crate::util::words::{count, list_briefly};

/// The smallest quorum that survives the loss of one voter.
const FAULT_TOLERANT_VOTERS: usize = 3;

pub fn check(snapshot: &ClusterSnapshot) -> Vec<Finding> {
    Vec::from_iter(snapshot.quorum.as_ref().and_then(check_quorum))
}

fn check_quorum(quorum: &QuorumDescription) -> Option<Finding> {
    let voters = quorum.voters();
    let node_count = voters.len() + quorum.quorum.observers.len();
    let wanted = quorum.kept_voter_count.max(node_count.min(FAULT_TOLERANT_VOTERS));
    // A broker that is down has the finding `node-down`. A node that is only a controller is not among the brokers.
    let down = &quorum.down_controllers;
    let tolerated = tolerated_losses(voters.len()).saturating_sub(down.len());
    let should_tolerate = tolerated_losses(wanted);
    if tolerated >= should_tolerate {
        return None;
    }
    let remedy = if !down.is_empty() {
        format!("Start node {}, which is down.", list_briefly(down))
    } else if !quorum.next_voters.is_empty() {
        let next = list_briefly(&quorum.next_voters);
        format!(
            "Node {next} will vote once it has the metadata. `raudal cluster status --wait` waits for that."
        )
    } else if quorum.kept_voter_count >= wanted {
        "Start the missing voter, or add a node, which then votes in its place.".to_owned()
    } else {
        format!("List {wanted} nodes in --peers, and restart the nodes one at a time.")
    };
    Some(Finding {
        id: "too-few-voters",
        severity: Severity::Warning,
        subject: "the metadata quorum".to_owned(),
        evidence: format!(
            "its voters ({}) keep a controller after the loss of {}, and {wanted} voters would after the loss of \
             {should_tolerate}",
            list_briefly(&voters),
            count(tolerated, "node"),
        ),
        figures: [
            ("voters", voters.len() as i64),
            ("tolerated", tolerated as i64),
            ("should_tolerate", should_tolerate as i64),
        ]
        .into(),
        remedy,
    })
}
