//! The commands that change one partition: `move` moves one of its replicas, and `lead` its leadership.

use clap::{Args, value_parser};
use serde_json::json;

use super::reassign::{ReassignArgs, execute_plan};
use super::{parse_node, print_line};
use crate::cli::CommandResult;
use crate::cli::retry::{poll_until, with_retries};
use crate::cli::text::joined;
use crate::client::{Cluster, PartitionName};
use crate::protocol::ids::{BrokerId, NodeId};
use crate::tools::rebalance::layout::{Layout, Partition, broker_numbers, node_of};
use crate::tools::rebalance::{self, Change};

#[derive(Args)]
struct PartitionArgs {
    topic: String,
    #[arg(value_parser = value_parser!(i32).range(0..))]
    partition: i32,
}

#[derive(Args)]
pub struct MoveArgs {
    #[command(flatten)]
    name: PartitionArgs,
    /// The broker that is to hold the replica: its node's id + 1000 × its shard
    #[arg(long, value_name = "BROKER", value_parser = value_parser!(i32).range(0..))]
    to: i32,
    /// The node that gives its replica up [default: that of --to if it has one, or else the preferred leader]
    #[arg(long, value_name = "NODE", value_parser = parse_node)]
    from: Option<NodeId>,
    #[command(flatten)]
    reassign: ReassignArgs,
}

#[derive(Args)]
pub struct LeadArgs {
    #[command(flatten)]
    name: PartitionArgs,
    /// The node that is to lead. It must have a replica that is in sync
    #[arg(long, value_name = "NODE", value_parser = parse_node)]
    to: NodeId,
}

impl PartitionArgs {
    /// Returns the partition, and a layout that holds no other.
    fn read(&self, cluster: &mut Cluster) -> CommandResult<(Layout, Partition)> {
        let mut layout = with_retries(cluster, Layout::read)?;
        let partition = layout
            .partition(&PartitionName::new(&self.topic, self.partition))?
            .clone();
        layout.partitions = vec![partition.clone()];
        Ok((layout, partition))
    }
}

pub fn move_replica(cluster: &mut Cluster, args: &MoveArgs, json: bool) -> CommandResult {
    let (layout, before) = args.name.read(cluster)?;
    let to = BrokerId(args.to);
    let change = rebalance::move_one(&layout, &before, args.from, to)?;
    let outcome = execute_plan(cluster, &layout, change.as_slice(), &args.reassign, json)?;
    let Some(change) = &change else {
        return outcome.print(json);
    };
    let replaced = change
        .from
        .iter()
        .copied()
        .find(|broker| !change.to.contains(broker));
    let from = replaced.expect("a move replaces one replica");
    let role = if before.leader == Some(from) {
        "leader"
    } else {
        "follower"
    };
    let leader = match outcome.is_done() {
        true => wait_for_leader(cluster, &change.name, &change.to)?,
        false => before.leader,
    };
    if json {
        let moved = json!({ "role": role, "from": from.0, "to": to.0 });
        return outcome.print_with(
            json!({ "moved": moved, "leader": leader.map(|leader| leader.0) }),
            json,
        );
    }
    let copy = if change.copies() == 0 {
        "no copy"
    } else {
        "a new copy"
    };
    let Change { name, .. } = change;
    print_line(format!(
        "{} the {role} replica of {name} from broker {from} to broker {to}, with {copy}.",
        outcome.verb()
    ))?;
    match leader.filter(|_| outcome.is_done()) {
        Some(leader) if node_of(leader) == node_of(to) => print_line(format!("Broker {leader} leads it.")),
        Some(leader) => print_line(format!(
            "Broker {leader} leads it. `raudal cluster lead {} {} --to {}` makes the moved replica lead.",
            name.topic,
            name.partition,
            node_of(to)
        )),
        None => Ok(()),
    }
}

/// Makes a node the partition's preferred leader, and elects it. An election alone would be undone by the next
/// automatic one.
pub fn lead(cluster: &mut Cluster, args: &LeadArgs, json: bool) -> CommandResult {
    let (layout, before) = args.name.read(cluster)?;
    let name = &before.name;
    let change = rebalance::prefer_leader(&layout, &before, args.to)?;
    let replicas = change.as_ref().map_or(&before.replicas, |change| &change.to);
    if change.is_some() {
        with_retries(cluster, |cluster| {
            cluster.reassign([(name, Some(&replicas[..]))].into_iter())
        })?;
    }
    with_retries(cluster, |cluster| cluster.elect_preferred([name].into_iter()))?;
    let Some(leader) = wait_for_leader(cluster, name, replicas)?.filter(|&leader| node_of(leader) == args.to)
    else {
        let node = args.to;
        return Err(
            format!("node {node} is now the preferred leader of {name}, but has not taken over yet").into(),
        );
    };
    print_line(if json {
        let replicas = broker_numbers(replicas);
        json!({ "topic": name.topic, "partition": name.partition, "leader": leader.0, "replicas": replicas })
            .to_string()
    } else {
        let replicas = joined(replicas, ",");
        format!("Broker {leader} leads {name}, and is the first of its replicas {replicas}.")
    })
}

/// Waits for a limited time until the partition has these replicas and the first of them leads if it can. Returns the
/// leader. The wait is needed because a leader changes its shard only after the request has been answered.
fn wait_for_leader(
    cluster: &mut Cluster,
    name: &PartitionName,
    replicas: &[BrokerId],
) -> CommandResult<Option<BrokerId>> {
    let is_settled = |found: &Partition| found.replicas == replicas && !found.awaits_preferred_leader();
    let layout = poll_until(cluster, Layout::read, |layout| {
        layout.partition(name).ok().is_none_or(is_settled)
    })?;
    Ok(layout.partition(name)?.leader)
}
