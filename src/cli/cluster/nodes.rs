//! The commands that take a node out of the cluster: `cordon`, `uncordon`, `drain`, `rebuild` and `unregister`.

use serde_json::json;

use super::print_line;
use super::reassign::{ReassignArgs, execute_plan};
use crate::cli::CommandResult;
use crate::cli::retry::{poll_until, with_retries};
use crate::cli::text::joined;
use crate::client::{self, Cluster, QuorumDescription};
use crate::metadata::tolerated_losses;
use crate::protocol::ids::{BrokerId, NodeId, ShardId};
use crate::protocol::wire::ErrorCode;
use crate::tools::rebalance::layout::{Layout, broker_numbers};
use crate::tools::rebalance::{self, PartialDrain};
use crate::util::words::{count, list_briefly};

fn first_broker(node: NodeId) -> BrokerId {
    BrokerId::of(node, ShardId(0))
}

fn send_cordon(cluster: &mut Cluster, node: NodeId, is_cordoned: bool) -> client::Result<()> {
    with_retries(cluster, |cluster| {
        cluster.set_cordoned(first_broker(node), is_cordoned)
    })
}

pub fn set_cordoned(cluster: &mut Cluster, node: NodeId, is_cordoned: bool, json: bool) -> CommandResult {
    send_cordon(cluster, node, is_cordoned)?;
    print_line(match (json, is_cordoned) {
        (true, _) => json!({ "node": node.0, "cordoned": is_cordoned }).to_string(),
        (false, true) => describe_cordon(node),
        (false, false) => {
            format!("Node {node} takes new replicas. `raudal cluster rebalance` moves existing ones to it.")
        }
    })
}

fn describe_cordon(node: NodeId) -> String {
    format!("Node {node} is cordoned: it gets no new replicas until `raudal cluster uncordon {node}`.")
}

/// Cordons a node, and moves every replica off it.
pub fn drain(cluster: &mut Cluster, node: NodeId, args: &ReassignArgs, json: bool) -> CommandResult {
    let mut layout = with_retries(cluster, Layout::read)?;
    // The first plan only shows that the node can be drained, so that a refusal leaves it uncordoned. The second also
    // covers the topics that were created before the cordon took effect.
    let mut changes = rebalance::drain(&layout, node)?;
    let is_cordoned = !args.dry_run && cordon_for_drain(cluster, node)?;
    if is_cordoned {
        layout = with_retries(cluster, Layout::read)?;
        changes = rebalance::drain(&layout, node)?;
    }
    layout.partitions.retain(|partition| partition.involves(node));
    let outcome = execute_plan(cluster, &layout, &changes, args, json)?;
    outcome.print_with(json!({ "cordoned": is_cordoned }), json)?;
    if is_cordoned && !json {
        print_line(describe_cordon(node))?;
    }
    Ok(())
}

/// Cordons the node, and returns whether it could be. A drain must also work where that is impossible, since removing
/// a dead node is how an upgrade that waits for that node is completed.
fn cordon_for_drain(cluster: &mut Cluster, node: NodeId) -> client::Result<bool> {
    match send_cordon(cluster, node, true) {
        Ok(()) => Ok(true),
        Err(error) if error.code() == Some(ErrorCode::BROKER_ID_NOT_REGISTERED) => Ok(false),
        Err(error) if error.code() == Some(ErrorCode::UNSUPPORTED_VERSION) => {
            eprintln!("warning: {error}; new topics may use the node again");
            Ok(false)
        }
        Err(error) => Err(error),
    }
}

/// Replaces the replicas of a node that is down with new copies. Fails afterwards if some could not be replaced.
pub fn rebuild(cluster: &mut Cluster, node: NodeId, args: &ReassignArgs, json: bool) -> CommandResult {
    let mut layout = with_retries(cluster, Layout::read)?;
    let PartialDrain {
        changes,
        offline,
        without_room,
    } = rebalance::rebuild(&layout, node)?;
    // A reassignment of an offline partition cannot finish, so the command must not wait for one.
    layout
        .partitions
        .retain(|partition| partition.involves(node) && partition.leader.is_some());
    let mut problems = Vec::new();
    if !offline.is_empty() {
        problems.push(format!(
            "no replica that is up has the records of {}; bring their nodes back, or delete the topics",
            list_briefly(&offline)
        ));
    }
    if !without_room.is_empty() {
        problems.push(format!(
            "no other node can take a replica of {}; add or uncordon a node, and run this command again",
            list_briefly(&without_room)
        ));
    }
    let outcome = execute_plan(cluster, &layout, &changes, args, json)?;
    if json || problems.is_empty() || !outcome.is_empty() {
        outcome.print_with(json!({ "offline": offline, "without_room": without_room }), json)?;
    }
    if problems.is_empty() {
        return Ok(());
    }
    let left = count(offline.len() + without_room.len(), "replica");
    Err(format!(
        "{left} of node {node} cannot be rebuilt: {}",
        problems.join(". Also, ")
    )
    .into())
}

/// Unregisters a node, unless it still holds a replica, and waits until another node has taken over its vote.
pub fn unregister(cluster: &mut Cluster, node: NodeId, is_forced: bool, json: bool) -> CommandResult {
    let layout = with_retries(cluster, Layout::read)?;
    let held = layout
        .partitions
        .iter()
        .filter(|partition| partition.involves(node));
    if let held @ 1.. = held.count() {
        let held = count(held, "replica");
        return Err(
            format!("node {node} still holds {held}; run `raudal cluster drain {node}` first").into(),
        );
    }
    let broker = first_broker(node);
    let voted = with_retries(cluster, Cluster::describe_quorum)?
        .voters()
        .contains(&broker);
    cluster.unregister(broker, is_forced)?;
    let is_settled =
        |quorum: &QuorumDescription| quorum.next_voters.is_empty() && !quorum.voters().contains(&broker);
    let quorum = poll_until(cluster, Cluster::describe_quorum, is_settled)?;
    if !is_settled(&quorum) {
        return Err(format!(
            "node {node} is unregistered, but the voters are still changing; `raudal cluster status` shows them"
        )
        .into());
    }
    let voters = quorum.voters();
    print_line(if json {
        json!({ "unregistered": node.0, "voters": broker_numbers(&voters) }).to_string()
    } else if voted {
        format!(
            "Unregistered node {node}. The voters are now {}, and can lose {}.",
            joined(&voters, ","),
            count(tolerated_losses(voters.len()), "node")
        )
    } else {
        format!("Unregistered node {node}.")
    })
}
