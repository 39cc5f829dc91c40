//! `raudal group reset-offsets`: works out a group's new offsets, and commits them.

use std::collections::BTreeSet;
use std::error::Error;
use std::io::{self, Write};

use clap::{ArgGroup, Args};
use serde::Serialize;
use serde_json::json;

use crate::cli::CommandResult;
use crate::cli::flag_values::{parse_group, parse_time};
use crate::cli::partitions::check_partition;
use crate::cli::retry::{find_topic, list_offset_with_retries, with_retries};
use crate::cli::stdout::Stdout;
use crate::cli::text::{cell, write_line, write_table};
use crate::client::{Cluster, NO_MEMBER, Offsets, Topic};
use crate::protocol::ids::Offset;
use crate::protocol::wire::special_timestamp::{EARLIEST, LATEST};
use crate::util::text::printable;
use crate::util::words::count_with_plural;

#[derive(Args)]
#[command(group(ArgGroup::new("scope").required(true)), group(ArgGroup::new("target").required(true)))]
pub struct ResetArgs {
    #[arg(value_parser = parse_group)]
    group: String,
    /// Reset these topics, separated by commas
    #[arg(long, short, value_name = "NAME", value_delimiter = ',', group = "scope")]
    topic: Vec<String>,
    /// Reset every topic in which the group has an offset
    #[arg(long, group = "scope")]
    all_topics: bool,
    /// Reset only these partitions of each topic, separated by commas
    #[arg(
        long,
        short,
        value_name = "N",
        value_delimiter = ',',
        conflicts_with = "all_topics"
    )]
    partition: Vec<usize>,
    /// Move to earliest, latest or an offset
    #[arg(long, value_name = "WHERE", value_parser = parse_target_offset, allow_negative_numbers = true, group = "target")]
    to: Option<Offset>,
    /// Move to a time, such as 2026-01-31T09:00:00Z, or in milliseconds since 1970
    #[arg(long, value_name = "TIME", value_parser = parse_time, group = "target")]
    to_time: Option<i64>,
    /// Move forward by N offsets, or back if N is negative
    #[arg(long, value_name = "N", allow_negative_numbers = true, group = "target")]
    shift_by: Option<i64>,
    /// Show the new offsets and change nothing
    #[arg(long)]
    dry_run: bool,
}

/// Parses `--to`. `earliest` becomes offset 0 and `latest` the highest possible offset, which works because
/// [`new_offset`] clamps every offset to the log's range.
fn parse_target_offset(text: &str) -> Result<Offset, &'static str> {
    match (text, text.parse()) {
        ("earliest" | "beginning", _) => Ok(Offset(0)),
        ("latest" | "end", _) => Ok(Offset(i64::MAX)),
        (_, Ok(offset @ 0..)) => Ok(Offset(offset)),
        _ => Err("expected earliest, latest or an offset; see also --to-time and --shift-by"),
    }
}

/// The change of one partition's committed offset. Its fields are the JSON output.
#[derive(Serialize)]
struct OffsetChange {
    topic: String,
    partition: i32,
    old_offset: Option<i64>,
    new_offset: i64,
}

pub fn run(cluster: &mut Cluster, args: &ResetArgs, json: bool, out: &mut Stdout) -> CommandResult {
    let group = &args.group;
    refuse_if_in_use(cluster, args)?;
    let mut committed = with_retries(cluster, |cluster| cluster.committed_offsets(group))?;
    let names: BTreeSet<_> = if args.all_topics {
        committed.keys().cloned().collect()
    } else {
        args.topic.iter().cloned().collect()
    };
    if names.is_empty() {
        return Err(format!("group {group} has no offsets; name the topics with --topic").into());
    }
    let mut plan = Vec::new();
    let mut changes = Vec::new();
    for name in names {
        let mut topic = find_topic(cluster, &name)?;
        let old = committed.remove(&name).unwrap_or_default();
        let mut new = Offsets::new();
        for partition in chosen_partitions(args, &topic, &old)? {
            let old = old.get(&partition).copied();
            let offset = new_offset(cluster, args, &mut topic, partition, old)?;
            new.insert(partition, offset);
            let old_offset = old.map(|old| old.0);
            changes.push(OffsetChange {
                topic: name.clone(),
                partition,
                old_offset,
                new_offset: offset.0,
            });
        }
        plan.push((topic, new));
    }
    if !args.dry_run {
        let offsets = || plan.iter().map(|(topic, offsets)| (topic, offsets));
        with_retries(cluster, |cluster| {
            cluster.commit_offsets(group, NO_MEMBER, offsets())
        })?;
    }
    if json {
        write_line(
            json!({ "group": group, "dry_run": args.dry_run, "partitions": changes }),
            out,
        )?;
    } else {
        write_changes(args, changes, out)?;
    }
    Ok(())
}

/// Fails if the group has members, since the coordinator would refuse the commit. A dry run only warns.
fn refuse_if_in_use(cluster: &mut Cluster, ResetArgs { group, dry_run, .. }: &ResetArgs) -> CommandResult {
    let found = with_retries(cluster, |cluster| cluster.describe_group(group))?;
    let Some(count @ 1..) = found.map(|found| found.members.len() as u64) else {
        return Ok(());
    };
    let members = count_with_plural(count, "live member", "live members");
    let problem = format!("group {group} has {members}; its offsets can be reset only when all have stopped");
    if !dry_run {
        return Err(problem.into());
    }
    eprintln!("warning: {}", printable(problem));
    Ok(())
}

/// Returns the partitions of `topic` to reset.
fn chosen_partitions(args: &ResetArgs, topic: &Topic, committed: &Offsets) -> Result<BTreeSet<i32>, String> {
    if !args.partition.is_empty() {
        return args
            .partition
            .iter()
            .map(|&partition| Ok(check_partition(topic, partition)? as i32))
            .collect();
    }
    let all = 0..topic.leaders.len() as i32;
    // `--shift-by` needs a committed offset to start from, so it skips the partitions without one. If the
    // topic has none at all, every partition is returned, so that `new_offset` reports the mistake.
    let is_shift = args.shift_by.is_some() && !committed.is_empty();
    Ok(all
        .filter(|partition| !is_shift || committed.contains_key(partition))
        .collect())
}

/// Returns a partition's new offset, clamped to the range of its log. A time after the last record gives the
/// end of the log.
fn new_offset(
    cluster: &mut Cluster,
    args: &ResetArgs,
    topic: &mut Topic,
    partition: i32,
    committed: Option<Offset>,
) -> Result<Offset, Box<dyn Error>> {
    let shifted = match (args.shift_by, committed) {
        (None, _) => None,
        (Some(shift), Some(from)) => Some(Offset(from.0.saturating_add(shift))),
        (Some(_), None) => Err(format!(
            "group {} has no offset in {}-{partition} to shift; nothing was changed",
            args.group, topic.name
        ))?,
    };
    let mut at = |timestamp| list_offset_with_retries(cluster, topic, partition, timestamp);
    let at_time = args
        .to_time
        .map(&mut at)
        .transpose()?
        .filter(|&found| found != Offset::NONE);
    let first = at(EARLIEST)?;
    let end = at(LATEST)?;
    let wanted = args.to.or(shifted).or(at_time).unwrap_or(end);
    Ok(wanted.max(first).min(end))
}

fn write_changes(args: &ResetArgs, changes: Vec<OffsetChange>, out: &mut Stdout) -> io::Result<()> {
    let count = count_with_plural(changes.len() as u64, "offset", "offsets");
    let rows = changes.into_iter().map(
        |OffsetChange {
             topic,
             partition,
             old_offset,
             new_offset,
         }| {
            [
                topic,
                partition.to_string(),
                cell(old_offset),
                new_offset.to_string(),
            ]
        },
    );
    write_table(["TOPIC", "PARTITION", "OLD", "NEW"], rows, out)?;
    if args.dry_run {
        writeln!(out, "This was a dry run: nothing was changed.")
    } else {
        write_line(format!("Reset {count} of group {}.", args.group), out)
    }
}
