//! `raudal group reset-offsets`: works out a group's new offsets, and stores them.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};
use serde::Serialize;
use serde_json::json;

use super::offsets_file::{self, SavedOffsets};
use super::stored_offsets::StoredOffsets;
use crate::cli::CommandResult;
use crate::cli::flag_values::parse_group;
use crate::cli::partitions::check_partition;
use crate::cli::retry::{find_topic, list_offset_with_retries, with_retries};
use crate::cli::stdout::Stdout;
use crate::cli::text::{cell, write_line, write_table};
use crate::client::{self, Cluster, Group, Offsets, PartitionName, Topic};
use crate::config::time::Time;
use crate::protocol::ids::Offset;
use crate::protocol::wire::special_timestamp::{EARLIEST, LATEST};
use crate::util::text::printable;
use crate::util::words::{count, nearest_name};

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
        conflicts_with_all = ["all_topics", "from_file"]
    )]
    partition: Vec<usize>,
    /// Move to earliest, latest or an offset
    #[arg(long, value_name = "WHERE", value_parser = parse_target_offset, allow_negative_numbers = true, group = "target")]
    to: Option<Offset>,
    /// Move to a time, such as 1h (ago), '2026-01-31 09:00' or 2026-01-31T09:00:00Z
    #[arg(long, value_name = "TIME", group = "target")]
    to_time: Option<Time>,
    /// Move forward by N offsets, or back if N is negative
    #[arg(long, value_name = "N", allow_negative_numbers = true, group = "target")]
    shift_by: Option<i64>,
    /// Move to the offsets in this file, whose lines are TOPIC,PARTITION,OFFSET
    #[arg(long, value_name = "FILE", groups = ["scope", "target"])]
    from_file: Option<PathBuf>,
    /// First write the old offsets to this new file, from which --from-file puts them back
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Create the group if it does not exist
    #[arg(long)]
    create: bool,
    /// With --create, create a share group
    #[arg(long, requires = "create")]
    share: bool,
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
    /// The new offset is missing if the partition is to have none, which only a file can ask for.
    new_offset: Option<i64>,
}

/// The new offsets, and the topics that they are in.
#[derive(Default)]
struct Plan {
    topics: BTreeMap<String, Topic>,
    offsets: SavedOffsets,
}

pub fn run(cluster: &mut Cluster, args: &ResetArgs, json: bool, out: &mut Stdout) -> CommandResult {
    let group = &args.group;
    let found = check_group(cluster, args)?;
    let stored = StoredOffsets {
        group,
        is_share_group: found.as_ref().map_or(args.share, Group::is_share_group),
    };
    let committed = found
        .map(|_| stored.read(cluster))
        .transpose()?
        .unwrap_or_default();
    let plan = match &args.from_file {
        Some(file) => plan_from_file(cluster, file)?,
        None => plan_from_flags(cluster, args, &committed)?,
    };
    if stored.is_share_group {
        check_share_deletions(&plan, &committed)?;
    }
    let old_offset = |name: &PartitionName| committed.get(&name.topic)?.get(&name.partition).copied();
    let old: SavedOffsets = plan
        .offsets
        .keys()
        .map(|name| (name.clone(), old_offset(name)))
        .collect();
    if !args.dry_run {
        if let Some(file) = &args.save {
            offsets_file::write(file, &old)?;
        }
        apply(cluster, stored, &plan, &old)?;
    }
    let change = |(name, new): (&PartitionName, &Option<Offset>)| OffsetChange {
        topic: name.topic.clone(),
        partition: name.partition,
        old_offset: old[name].map(|offset| offset.0),
        new_offset: new.map(|offset| offset.0),
    };
    let changes: Vec<_> = plan.offsets.iter().map(change).collect();
    if json {
        let mut report = json!({ "group": group, "dry_run": args.dry_run, "partitions": changes });
        if let Some(time) = &args.to_time {
            report["timestamp"] = json!(time.as_ms());
        }
        write_line(report, out)?;
    } else {
        write_changes(args, changes, out)?;
    }
    Ok(())
}

/// Describes the group. Fails if it does not exist, unless it is to be created. It also fails if the group has members,
/// since the coordinator would refuse the change. For that, a dry run only warns.
fn check_group(cluster: &mut Cluster, args: &ResetArgs) -> Result<Option<Group>, Box<dyn Error>> {
    let group = &args.group;
    let found = with_retries(cluster, |cluster| cluster.describe_group(group))?;
    let member_count = match &found {
        Some(found) if args.share && !found.is_share_group() => {
            return Err(format!("group {group} exists, and is not a share group").into());
        }
        Some(found) => found.members.len(),
        None if args.create => 0,
        None => {
            // The list is only for a suggestion, so its failure must not hide the real problem.
            let known = cluster.list_groups().unwrap_or_default();
            let advice = nearest_name(group, known.iter().map(|known| known.group_id.as_str()))
                .map(|nearest| format!(" (did you mean {nearest}?)"))
                .unwrap_or_default();
            return Err(format!("there is no group {group}{advice}; pass --create to create it, with --share for a share group").into());
        }
    };
    if member_count > 0 {
        let members = count(member_count, "live member");
        let problem =
            format!("group {group} has {members}; its offsets can be reset only when all have stopped");
        if !args.dry_run {
            return Err(problem.into());
        }
        eprintln!("warning: {}", printable(problem));
    }
    Ok(found)
}

fn plan_from_flags(
    cluster: &mut Cluster,
    args: &ResetArgs,
    committed: &BTreeMap<String, Offsets>,
) -> Result<Plan, Box<dyn Error>> {
    let names: BTreeSet<_> = if args.all_topics {
        committed.keys().collect()
    } else {
        args.topic.iter().collect()
    };
    if names.is_empty() {
        return Err(format!(
            "group {} has no offsets; name the topics with --topic",
            args.group
        )
        .into());
    }
    let mut plan = Plan::default();
    for name in names {
        let mut topic = find_topic(cluster, name)?;
        let old = committed.get(name).cloned().unwrap_or_default();
        for partition in chosen_partitions(args, &topic, &old)? {
            let offset = new_offset(cluster, args, &mut topic, partition, old.get(&partition).copied())?;
            plan.offsets
                .insert(PartitionName::new(name, partition), Some(offset));
        }
        plan.topics.insert(name.clone(), topic);
    }
    Ok(plan)
}

/// Checks a file's offsets against the logs. Retention may well have passed a saved offset. One beyond the end is more
/// likely a slip or from another cluster, and moving to the end would skip every unread record.
fn plan_from_file(cluster: &mut Cluster, file: &Path) -> Result<Plan, Box<dyn Error>> {
    let mut plan = Plan {
        topics: BTreeMap::new(),
        offsets: offsets_file::read(file)?,
    };
    for (name, offset) in &mut plan.offsets {
        let topic = match plan.topics.entry(name.topic.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(find_topic(cluster, &name.topic)?),
        };
        check_partition(topic, name.partition as usize)?;
        let Some(offset) = offset else {
            continue;
        };
        let first = list_offset_with_retries(cluster, topic, name.partition, EARLIEST)?;
        let end = list_offset_with_retries(cluster, topic, name.partition, LATEST)?;
        if *offset > end {
            return Err(format!(
                "{name} ends at {end}, before the file's offset {offset}; nothing was changed"
            )
            .into());
        }
        if *offset < first {
            eprintln!(
                "warning: {name} no longer has the records from offset {offset}, and starts at {first}"
            );
            *offset = first;
        }
    }
    Ok(plan)
}

/// Stores the plan's offsets in one request, and then deletes those that are to be missing.
fn apply(
    cluster: &mut Cluster,
    stored: StoredOffsets,
    plan: &Plan,
    old: &SavedOffsets,
) -> client::Result<()> {
    let mut to_write = BTreeMap::<&str, Offsets>::new();
    let mut to_delete = BTreeMap::<&str, Vec<i32>>::new();
    for (name, offset) in &plan.offsets {
        if let Some(offset) = offset {
            to_write
                .entry(&name.topic)
                .or_default()
                .insert(name.partition, *offset);
        } else if old[name].is_some() {
            to_delete.entry(&name.topic).or_default().push(name.partition);
        }
    }
    if !to_write.is_empty() {
        stored.write(cluster, &plan.topics, &to_write)?;
    }
    (to_delete.iter()).try_for_each(|(topic, partitions)| stored.delete(cluster, topic, partitions))
}

/// Fails if the plan removes some of a share group's offsets in a topic and keeps others, which the protocol cannot do.
fn check_share_deletions(plan: &Plan, current: &BTreeMap<String, Offsets>) -> CommandResult {
    for (topic, offsets) in current {
        let is_removed =
            |&partition: &i32| plan.offsets.get(&PartitionName::new(topic, partition)) == Some(&None);
        let sets_any = (plan.offsets.iter()).any(|(name, offset)| name.topic == *topic && offset.is_some());
        if offsets.keys().any(is_removed) && (sets_any || !offsets.keys().all(is_removed)) {
            return Err(format!(
                "the file removes only some offsets of topic {topic}, and a share group can lose only all of them; \
                 nothing was changed"
            )
            .into());
        }
    }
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
        .as_ref()
        .map(|time| at(time.as_ms()))
        .transpose()?
        .filter(|&found| found != Offset::NONE);
    let first = at(EARLIEST)?;
    let end = at(LATEST)?;
    let wanted = args.to.or(shifted).or(at_time).unwrap_or(end);
    Ok(wanted.max(first).min(end))
}

fn write_changes(args: &ResetArgs, changes: Vec<OffsetChange>, out: &mut Stdout) -> io::Result<()> {
    if let Some(time) = &args.to_time {
        writeln!(out, "The time is {time}.")?;
    }
    let offsets = count(changes.len(), "offset");
    let rows = changes.into_iter().map(
        |OffsetChange {
             topic,
             partition,
             old_offset,
             new_offset,
         }| { [topic, partition.to_string(), cell(old_offset), cell(new_offset)] },
    );
    write_table(["TOPIC", "PARTITION", "OLD", "NEW"], rows, out)?;
    if args.dry_run {
        return writeln!(out, "This was a dry run: nothing was changed.");
    }
    write_line(format!("Reset {offsets} of group {}.", args.group), out)?;
    if let Some(file) = &args.save {
        write_line(
            format!(
                "The old offsets are in {}; --from-file puts them back.",
                file.display()
            ),
            out,
        )?;
    }
    Ok(())
}
