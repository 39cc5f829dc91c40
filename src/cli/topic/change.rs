//! `raudal topic alter`, `add-partitions` and `trim`: the commands that change a topic in place.

use std::collections::BTreeSet;
use std::io::Write;

use clap::{ArgGroup, Args, value_parser};
use serde_json::json;

use crate::cli::partitions::check_partition;
use crate::cli::retry::{find_topic, list_offset_with_retries, with_leader_retries};
use crate::cli::stdout::Stdout;
use crate::cli::{CommandResult, config};
use crate::client::{Cluster, SettingsOwner};
use crate::config::spelling::parse_assignment;
use crate::protocol::ids::Offset;
use crate::protocol::wire::special_timestamp::LATEST;

#[derive(Args)]
#[command(group(ArgGroup::new("changes").required(true).multiple(true)))]
pub struct AlterArgs {
    name: String,
    /// Give a setting a value, such as retention.ms=7d; may be repeated
    #[arg(long, short, visible_alias = "set", value_name = "KEY=VALUE", value_parser = parse_assignment, group = "changes")]
    config: Vec<(String, String)>,
    /// Return a setting to the broker's default; may be repeated
    #[arg(long, short, value_name = "KEY", group = "changes")]
    unset: Vec<String>,
}

#[derive(Args)]
pub struct AddPartitionsArgs {
    name: String,
    /// The number of partitions that the topic is to have in all
    #[arg(long, value_name = "N", value_parser = value_parser!(i32).range(1..))]
    total: i32,
}

#[derive(Args)]
#[command(group(ArgGroup::new("extent").required(true)))]
pub struct TrimArgs {
    name: String,
    /// Delete the records before this offset
    #[arg(long, value_name = "OFFSET", value_parser = value_parser!(i64).range(0..), group = "extent")]
    before: Option<i64>,
    /// Delete every record
    #[arg(long, group = "extent")]
    all: bool,
    /// Trim only these partitions, separated by commas
    #[arg(long, short, value_name = "N", value_delimiter = ',')]
    partition: Vec<usize>,
}

pub fn alter(cluster: &mut Cluster, args: &AlterArgs, json: bool, out: &mut Stdout) -> CommandResult {
    let topic = SettingsOwner::Topic(args.name.clone());
    config::alter(cluster, &topic, &args.config, &args.unset, json, out)
}

pub fn add_partitions(
    cluster: &mut Cluster,
    args: &AddPartitionsArgs,
    json: bool,
    out: &mut Stdout,
) -> CommandResult {
    let AddPartitionsArgs { name, total } = args;
    cluster.create_partitions(name, *total)?;
    eprintln!(
        "warning: keys will move: a key's new records may go to another partition than its old ones, \
         and then neither order nor compaction holds between the two"
    );
    if json {
        writeln!(out, "{}", json!({ "name": name, "partitions": total }))?;
    } else {
        writeln!(out, "Topic {name} now has {total} partitions.")?;
    }
    Ok(())
}

/// Deletes the oldest records of the chosen partitions, and prints where each partition now starts.
pub fn trim(cluster: &mut Cluster, args: &TrimArgs, json: bool, out: &mut Stdout) -> CommandResult {
    let name = &args.name;
    let mut topic = find_topic(cluster, &args.name)?;
    let mut partitions: BTreeSet<_> = args.partition.iter().copied().collect();
    if partitions.is_empty() {
        partitions.extend(0..topic.leaders.len());
    }
    // Deleting cannot be undone, so check every partition before trimming any.
    let mut new_starts = Vec::new();
    for partition in partitions {
        check_partition(&topic, partition)?;
        let end = list_offset_with_retries(cluster, &mut topic, partition as i32, LATEST)?;
        let before = args.before.map_or(end, Offset);
        if before > end {
            return Err(
                format!("{name}-{partition} ends at {end}, before {before}; nothing was deleted").into(),
            );
        }
        new_starts.push((partition as i32, before));
    }
    // Print only after all the deletions. `stdout::print` treats a closed pipe as success, so printing earlier could
    // end the command successfully with partitions left to trim.
    let mut starts = Vec::new();
    let trimmed = new_starts.into_iter().try_for_each(|(partition, before)| {
        let start = with_leader_retries(cluster, &mut topic, |cluster, topic| {
            cluster.delete_records(name, partition, topic.leaders[partition as usize], before)
        });
        start.map(|start| starts.push((partition, start)))
    });
    let printed = starts.into_iter().try_for_each(|(partition, Offset(start))| {
        if json {
            writeln!(
                out,
                "{}",
                json!({ "name": name, "partition": partition, "start_offset": start })
            )
        } else {
            writeln!(out, "{name}-{partition} now starts at offset {start}.")
        }
    });
    trimmed?;
    Ok(printed?)
}
