//! Executes a reassignment plan: starts the reassignments, waits for them, and elects the preferred leaders.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::Args;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde::Serialize;
use serde_json::{Value, json};

use super::print_line;
use crate::cli::CommandResult;
use crate::cli::flag_values::parse_rate;
use crate::cli::retry::with_retries;
use crate::cli::stdout::print;
use crate::cli::text::{joined, write_table};
use crate::client::{Cluster, PartitionName};
use crate::protocol::ids::BrokerId;
use crate::tools::rebalance::Change;
use crate::tools::rebalance::layout::{Layout, Partition, broker_numbers, has_node, node_of};
use crate::util::words::count_with_plural;

/// The first pause between two checks of the progress. The pause grows up to [`MAX_POLL_INTERVAL`].
const FIRST_POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The most partitions that one request starts to reassign. This bounds the size of the request, and of the change that
/// it makes to the metadata.
const PARTITIONS_PER_REQUEST: usize = 1000;

#[derive(Args)]
pub struct ReassignArgs {
    /// Print the plan and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// From now on, copy at most this much a second on each shard, such as 20MiB
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    throttle: Option<usize>,
    /// Return once the copies have started
    #[arg(long)]
    no_wait: bool,
}

/// How far a plan has been executed. The names are the JSON output.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Planned,
    Started,
    Done,
}

/// The result of executing a plan, for the command's summary.
pub struct Outcome<'a> {
    state: State,
    changes: &'a [Change],
    /// The number of partitions in `changes`, and of those that were moving already.
    partition_count: usize,
}

impl Outcome<'_> {
    pub fn is_done(&self) -> bool {
        self.state == State::Done
    }

    pub fn is_empty(&self) -> bool {
        self.partition_count == 0
    }

    /// Returns the first words of a sentence about what moved.
    pub fn verb(&self) -> &'static str {
        match self.state {
            State::Planned => "Would move",
            State::Started => "Moving",
            State::Done => "Moved",
        }
    }

    pub fn print(&self, json: bool) -> CommandResult {
        self.print_with(json!({}), json)
    }

    /// Prints the summary. The JSON form also has the fields of the object `fields`.
    pub fn print_with(&self, mut fields: Value, json: bool) -> CommandResult {
        let copies: usize = self.changes.iter().map(Change::copies).sum();
        print_line(if json {
            let entry = |Change { name, from, to }: &Change| json!({ "topic": name.topic, "partition": name.partition, "from": broker_numbers(from), "to": broker_numbers(to) });
            fields["state"] = json!(self.state);
            fields["copies"] = copies.into();
            fields["changes"] = self.changes.iter().map(entry).collect();
            fields.to_string()
        } else if self.is_empty() {
            "Nothing needs to move.".to_owned()
        } else {
            format!(
                "{} {}, with {}.",
                self.verb(),
                count_with_plural(self.partition_count, "partition", "partitions"),
                count_with_plural(copies, "new copy", "new copies")
            )
        })
    }
}

/// Prints the plan, and executes it as far as `args` allow.
///
/// `layout` holds only the partitions that the command is about. The command also waits for those of them
/// that were already being reassigned.
pub fn execute_plan<'a>(
    cluster: &mut Cluster,
    layout: &Layout,
    changes: &'a [Change],
    args: &ReassignArgs,
    json: bool,
) -> CommandResult<Outcome<'a>> {
    if !json && !changes.is_empty() {
        let list = |brokers: &[BrokerId]| joined(brokers, ",");
        let row = |change: &Change| {
            [
                change.name.to_string(),
                list(&change.from),
                list(&change.to),
                change.copies().to_string(),
            ]
        };
        print(|out| {
            Ok(write_table(
                ["PARTITION", "FROM", "TO", "COPIES"],
                changes.iter().map(row),
                out,
            )?)
        })?;
    }
    let moving = layout.partitions.iter().filter(|partition| partition.is_moving());
    let mut targets: BTreeMap<_, _> = moving.map(|found| (&found.name, &found.replicas[..])).collect();
    targets.extend(changes.iter().map(|change| (&change.name, &change.to[..])));
    let state = if args.dry_run {
        State::Planned
    } else if args.no_wait {
        start_reassignments(cluster, changes, args.throttle)?;
        State::Started
    } else {
        start_reassignments(cluster, changes, args.throttle)?;
        wait_for_reassignments(cluster, &targets)?;
        with_retries(cluster, |cluster| {
            cluster.elect_preferred(layout.partitions.iter().map(|found| &found.name))
        })?;
        State::Done
    };
    Ok(Outcome {
        state,
        changes,
        partition_count: targets.len(),
    })
}

/// Sets the replication throttle, if one is given, and starts the reassignments.
fn start_reassignments(cluster: &mut Cluster, changes: &[Change], throttle: Option<usize>) -> CommandResult {
    if let Some(rate) = throttle {
        with_retries(cluster, |cluster| cluster.throttle(rate))?;
    }
    for changes in changes.chunks(PARTITIONS_PER_REQUEST) {
        let targets = || changes.iter().map(|change| (&change.name, Some(&change.to[..])));
        with_retries(cluster, |cluster| cluster.reassign(targets()))?;
    }
    Ok(())
}

/// Waits until none of the partitions is being reassigned, and checks that each ended up on its target nodes.
fn wait_for_reassignments(
    cluster: &mut Cluster,
    targets: &BTreeMap<&PartitionName, &[BrokerId]>,
) -> CommandResult {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} partitions, {elapsed} {wide_msg}")?;
    let bar = ProgressBar::new(targets.len() as u64).with_style(style);
    let mut pause = FIRST_POLL_INTERVAL;
    let finished = loop {
        let mut partitions = with_retries(cluster, Layout::read)?.partitions;
        partitions.retain(|partition| targets.contains_key(&partition.name));
        let moving: Vec<_> = partitions
            .iter()
            .filter(|partition| partition.is_moving())
            .collect();
        if moving.is_empty() {
            break partitions;
        }
        if !bar.is_hidden() {
            bar.set_position((targets.len() - moving.len()) as u64);
            bar.set_message(format!(
                "{} left to copy",
                HumanBytes(bytes_left(cluster, &moving))
            ));
        }
        std::thread::sleep(pause);
        pause = MAX_POLL_INTERVAL.min(pause * 5 / 4);
    };
    bar.finish_and_clear();
    for Partition { name, replicas, .. } in &finished {
        let target = targets[name];
        if replicas.len() != target.len() || !target.iter().all(|&id| has_node(replicas, node_of(id))) {
            let found = joined(replicas, ",");
            let target = joined(target, ",");
            Err(format!(
                "{name} is on {found}, not {target}: its reassignment was cancelled or replaced"
            ))?;
        }
    }
    Ok(())
}

/// Estimates the bytes that the new replicas still have to copy. A broker that does not answer counts as
/// holding nothing.
fn bytes_left(cluster: &mut Cluster, moving: &[&Partition]) -> u64 {
    let mut sizes = BTreeMap::new();
    let mut size = |broker, name: &PartitionName| {
        let held = sizes
            .entry(broker)
            .or_insert_with(|| cluster.replica_sizes(broker).unwrap_or_default());
        held.get(name).copied().unwrap_or(0)
    };
    let mut left = 0;
    for Partition {
        name, leader, adding, ..
    } in moving
    {
        let leader_bytes: u64 = leader.map_or(0, |leader| size(leader, name));
        left += adding
            .iter()
            .map(|&broker| leader_bytes.saturating_sub(size(broker, name)))
            .sum::<u64>();
    }
    left
}
