//! `raudal cluster`: its subcommands. Those that move replicas make a plan, and [`reassign`] executes it.

mod accept_loss;
mod addresses;
mod nodes;
mod partition;
mod reassign;
mod recover;
mod shards;
mod status;

use clap::{Args, Subcommand, value_parser};
use serde_json::json;

use self::reassign::{ReassignArgs, execute_plan};
use super::retry::{RetryArgs, with_retries};
use super::stdout::print;
use super::text::write_line;
use super::{ClientArgs, CommandResult};
use crate::client::Cluster;
use crate::protocol::ids::NodeId;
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
    /// Show the controller, the nodes, each shard's load, and the partitions that need attention
    Status {
        /// Wait until the cluster is healthy and its leaders have spread, and fail if it is not within --timeout
        #[arg(long)]
        wait: bool,
    },
    /// Even out replicas, leaders, bytes and traffic over racks, nodes and shards
    Rebalance(RebalanceArgs),
    /// Cordon a node, and move every replica off it
    Drain(EmptyNodeArgs),
    /// Replace the replicas of a node that stays down with new copies on the other nodes
    Rebuild(EmptyNodeArgs),
    /// Keep new replicas off a node
    Cordon {
        #[arg(value_parser = parse_node)]
        node: NodeId,
    },
    /// Let a cordoned or drained node take new replicas again
    Uncordon {
        #[arg(value_parser = parse_node)]
        node: NodeId,
    },
    /// Move one replica to another broker. Another shard of its node needs no copy
    Move(partition::MoveArgs),
    /// Hand a partition's leadership to one of its nodes, where it then stays
    Lead(partition::LeadArgs),
    /// Let partitions go on without the records that are lost or damaged on every replica that is up
    AcceptLoss(accept_loss::AcceptLossArgs),
    /// Forget a node that is drained and stopped. If it was a voter, another node takes over its vote
    Unregister {
        #[arg(value_parser = parse_node)]
        node: NodeId,
        /// Remove a voter even if the cluster then survives the loss of fewer nodes
        #[arg(long)]
        force: bool,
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
struct EmptyNodeArgs {
    #[arg(value_parser = parse_node)]
    node: NodeId,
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
        Action::Drain(args) => nodes::drain(&mut connect()?, args.node, &args.reassign, json),
        Action::Rebuild(args) => nodes::rebuild(&mut connect()?, args.node, &args.reassign, json),
        Action::Cordon { node } => nodes::set_cordoned(&mut connect()?, node, true, json),
        Action::Uncordon { node } => nodes::set_cordoned(&mut connect()?, node, false, json),
        Action::Move(args) => partition::move_replica(&mut connect()?, &args, json),
        Action::Lead(args) => partition::lead(&mut connect()?, &args, json),
        Action::AcceptLoss(args) => accept_loss::run(&mut connect()?, &args, json),
        Action::Unregister { node, force } => nodes::unregister(&mut connect()?, node, force, json),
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
    execute_plan(cluster, &layout, &changes, &args.reassign, json)?.print(json)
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

/// Prints one line on standard output.
fn print_line(line: String) -> CommandResult {
    print(|out| Ok(write_line(line, out)?))
}
