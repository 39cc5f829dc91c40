//! `raudal cluster`: its subcommands. Those that move replicas make a plan here, and [`reassign`] executes
//! it.

mod accept_loss;
mod addresses;
mod reassign;
mod recover;
mod status;

use clap::{Args, Subcommand, value_parser};
use serde_json::json;

use self::reassign::{ReassignArgs, execute_plan};
use super::retry::{RetryArgs, with_retries};
use super::stdout::print;
use super::text::write_line;
use super::{ClientArgs, CommandResult};
use crate::client::{Cluster, PartitionName};
use crate::protocol::ids::{BrokerId, NodeId, ShardId};
use crate::tools::rebalance;
use crate::tools::rebalance::layout::{self, Layout};
use crate::util::words::count_with_plural;

#[derive(Args)]
pub struct ClusterArgs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    retry: RetryArgs,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Subcommand)]
enum Action {
    /// Show the controller, the nodes, and the partitions that need attention
    Status {
        /// Wait until the cluster is healthy, and fail if it is not within --timeout
        #[arg(long)]
        wait: bool,
    },
    /// Even out replicas, leaders, bytes and traffic over racks, nodes and shards
    Rebalance(RebalanceArgs),
    /// Move every replica off a node
    Drain {
        #[arg(value_parser = parse_node)]
        node: NodeId,
        #[command(flatten)]
        reassign: ReassignArgs,
    },
    /// Move one replica to another broker. Another shard of its node needs no copy
    Move(MoveArgs),
    /// Let partitions go on without the records that are lost or damaged on every replica that is up
    AcceptLoss(accept_loss::AcceptLossArgs),
    /// Forget a node that is drained and stopped
    Unregister {
        #[arg(value_parser = parse_node)]
        node: NodeId,
    },
    /// Make a stopped node a cluster of its own, when half or more of the voters are lost for good
    Recover(recover::RecoverArgs),
}

#[derive(Args)]
struct RebalanceArgs {
    /// Only these topics, separated by commas
    #[arg(long, short, value_name = "NAME", value_delimiter = ',')]
    topic: Vec<String>,
    /// Raise or lower the number of copies. Internal topics change only if --topic names them
    #[arg(long, short, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    replication_factor: Option<u16>,
    /// Cancel the reassignments in progress instead
    #[arg(long, conflicts_with_all = ["replication_factor", "throttle", "no_wait"])]
    cancel: bool,
    #[command(flatten)]
    reassign: ReassignArgs,
}

#[derive(Args)]
struct MoveArgs {
    topic: String,
    #[arg(value_parser = value_parser!(i32).range(0..))]
    partition: i32,
    /// The broker that is to hold the replica: its node's id + 1000 × its shard
    #[arg(long, value_name = "BROKER", value_parser = value_parser!(i32).range(0..))]
    to: i32,
    /// The node that gives its replica up [default: that of --to if it has one, or else the preferred leader]
    #[arg(long, value_name = "NODE", value_parser = parse_node)]
    from: Option<NodeId>,
    #[command(flatten)]
    reassign: ReassignArgs,
}

fn parse_node(text: &str) -> Result<NodeId, &'static str> {
    let node = text.parse().ok().map(NodeId).filter(|&node| node <= NodeId::MAX);
    node.ok_or("expected a node's id, from 0 to 999")
}

pub fn run(
    ClusterArgs {
        action,
        retry,
        client,
    }: ClusterArgs,
) -> CommandResult {
    let connect = || retry.connect(&client);
    let json = client.json;
    match action {
        Action::Status { wait } => status::run(connect, wait.then(|| retry.timeout()), json),
        Action::Rebalance(args) => rebalance(&mut connect()?, &args, json),
        Action::Drain { node, reassign } => drain(&mut connect()?, node, &reassign, json),
        Action::Move(args) => move_replica(&mut connect()?, &args, json),
        Action::AcceptLoss(args) => accept_loss::run(&mut connect()?, &args, json),
        Action::Unregister { node } => unregister(&mut connect()?, node, json),
        Action::Recover(args) => recover::run(args, json),
    }
}

fn rebalance(cluster: &mut Cluster, args: &RebalanceArgs, json: bool) -> CommandResult {
    let mut layout = with_retries(cluster, Layout::read)?;
    layout.keep_topics(&args.topic)?;
    if args.cancel {
        return cancel(cluster, &layout, args.reassign.dry_run, json);
    }
    let factor = |partition: &layout::Partition| {
        args.replication_factor
            .map(usize::from)
            .filter(|_| !partition.is_internal || !args.topic.is_empty())
    };
    if let Some(missing) = layout.read_usage(cluster) {
        eprintln!("warning: {missing}");
    }
    let changes = rebalance::rebalance(&layout, factor)?;
    execute_plan(cluster, &layout, &changes, &args.reassign, json)
}

/// Cancels the reassignments in progress of the partitions in `layout`.
fn cancel(cluster: &mut Cluster, layout: &Layout, dry_run: bool, json: bool) -> CommandResult {
    let moving = layout.partitions.iter().filter(|partition| partition.is_moving());
    let names: Vec<_> = moving.map(|partition| &partition.name).collect();
    if !dry_run && !names.is_empty() {
        with_retries(cluster, |cluster| {
            cluster.reassign(names.iter().map(|&name| (name, None)))
        })?;
    }
    let count = count_with_plural(names.len() as u64, "reassignment", "reassignments");
    print_line(match (json, dry_run) {
        (true, _) => json!({ "cancelled": names, "dry_run": dry_run }).to_string(),
        (false, true) => format!("Would cancel {count}."),
        (false, false) => format!("Cancelled {count}."),
    })
}

fn drain(cluster: &mut Cluster, node: NodeId, reassign: &ReassignArgs, json: bool) -> CommandResult {
    let mut layout = with_retries(cluster, Layout::read)?;
    let changes = rebalance::drain(&layout, node)?;
    layout.partitions.retain(|partition| partition.involves(node));
    execute_plan(cluster, &layout, &changes, reassign, json)
}

fn move_replica(cluster: &mut Cluster, args: &MoveArgs, json: bool) -> CommandResult {
    let mut layout = with_retries(cluster, Layout::read)?;
    let name = PartitionName::new(&args.topic, args.partition);
    layout.partitions.retain(|partition| partition.name == name);
    let partition = layout
        .partitions
        .first()
        .ok_or_else(|| format!("there is no partition {name}"))?;
    let change = rebalance::move_one(&layout, partition, args.from, BrokerId(args.to))?;
    execute_plan(cluster, &layout, change.as_slice(), &args.reassign, json)
}

/// Unregisters a node, unless it still holds a replica.
fn unregister(cluster: &mut Cluster, node: NodeId, json: bool) -> CommandResult {
    let layout = with_retries(cluster, Layout::read)?;
    let held = layout
        .partitions
        .iter()
        .filter(|partition| partition.involves(node))
        .count();
    if held > 0 {
        let held = count_with_plural(held as u64, "replica", "replicas");
        return Err(
            format!("node {node} still holds {held}; run `raudal cluster drain {node}` first").into(),
        );
    }
    cluster.unregister(BrokerId::of(node, ShardId(0)))?;
    print_line(if json {
        json!({ "unregistered": node.0 }).to_string()
    } else {
        format!("Unregistered node {node}.")
    })
}

/// Prints one line on standard output.
fn print_line(line: String) -> CommandResult {
    print(|out| Ok(write_line(line, out)?))
}
