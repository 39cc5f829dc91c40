//! `raudal cluster accept-loss`: lets partitions continue without the records that no replica has any more.

use std::collections::BTreeMap;

use clap::{Args, value_parser};
use serde_json::json;

use super::print_line;
use crate::cli::CommandResult;
use crate::cli::retry::with_retries;
use crate::cli::text::joined;
use crate::client::{Cluster, PartitionName};
use crate::protocol::ids::Offset;
use crate::storage::log::MAX_GAP;
use crate::tools::rebalance::layout::{Layout, Partition};

#[derive(Args)]
pub struct AcceptLossArgs {
    /// The topic. Without a partition, this selects those of its partitions that are offline or have a damaged leader
    #[arg(required_unless_present = "all")]
    topic: Option<String>,
    #[arg(value_parser = value_parser!(i32).range(0..))]
    partition: Option<i32>,
    /// Every topic's partitions that are offline or have a damaged leader
    #[arg(long, conflicts_with = "topic")]
    all: bool,
    /// Only name the partitions
    #[arg(long)]
    dry_run: bool,
}

pub fn run(cluster: &mut Cluster, args: &AcceptLossArgs, json: bool) -> CommandResult {
    let mut layout = with_retries(cluster, Layout::read)?;
    layout.keep_topics(args.topic.as_slice())?;
    let is_wanted = |partition: &&Partition| match args.partition {
        Some(index) => partition.name.partition == index,
        None => partition
            .leader
            .is_none_or(|leader| partition.damaged.contains(&leader)),
    };
    let names = layout
        .partitions
        .iter()
        .filter(is_wanted)
        .map(|partition| partition.name.clone());
    // Each partition maps to the lowest offset that its next record may get.
    let wanted: BTreeMap<_, _> = names.map(|name| (name, Offset(0))).collect();
    if let (Some(topic), Some(index)) = (&args.topic, args.partition)
        && wanted.is_empty()
    {
        return Err(format!("there is no partition {topic}-{index}").into());
    }
    if !args.dry_run && !wanted.is_empty() {
        // The internal topics go first, because the groups' committed offsets cannot be read while
        // `__consumer_offsets` is offline.
        let internal_partitions = layout.partitions.iter().filter(|partition| partition.is_internal);
        let is_internal = |name: &PartitionName| internal_partitions.clone().any(|found| found.name == *name);
        let (internal, mut others): (BTreeMap<_, _>, BTreeMap<_, _>) = wanted
            .clone()
            .into_iter()
            .partition(|(name, _)| is_internal(name));
        accept(cluster, &internal)?;
        raise_to_committed_offsets(cluster, &mut others)?;
        accept(cluster, &others)?;
    }
    let names = joined(wanted.keys(), ", ");
    print_line(if json {
        json!({ "accepted": Vec::from_iter(wanted.keys()), "dry_run": args.dry_run }).to_string()
    } else if wanted.is_empty() {
        "No partition is offline or has a damaged leader.".to_owned()
    } else if args.dry_run {
        format!("Would accept the loss in {names}.")
    } else {
        format!("Accepted the loss in {names}. The leaders' logs name the offsets that are gone.")
    })
}

fn accept(cluster: &mut Cluster, partitions: &BTreeMap<PartitionName, Offset>) -> CommandResult {
    if !partitions.is_empty() {
        with_retries(cluster, |cluster| cluster.accept_loss(partitions))?;
    }
    Ok(())
}

/// Raises each offset in `partitions` to the highest offset that any group has committed for that partition. Suppose
/// that a group has committed offset 100 and the remaining log ends at 80. If new records got the offsets 80 to 99, the
/// group would skip them.
fn raise_to_committed_offsets(
    cluster: &mut Cluster,
    partitions: &mut BTreeMap<PartitionName, Offset>,
) -> CommandResult {
    if partitions.is_empty() {
        return Ok(());
    }
    let mut commits = BTreeMap::<PartitionName, BTreeMap<Offset, String>>::new();
    for group in with_retries(cluster, Cluster::list_groups)? {
        for (topic, offsets) in with_retries(cluster, |cluster| cluster.committed_offsets(&group.group_id))? {
            for (index, committed) in offsets {
                let name = PartitionName::new(&topic, index);
                if partitions.contains_key(&name) {
                    let by_offset = commits.entry(name).or_default();
                    by_offset.insert(committed.max(Offset(0)), group.group_id.clone());
                }
            }
        }
    }
    for (name, by_offset) in commits {
        let (Some((&lowest, low_group)), Some((&highest, high_group))) =
            (by_offset.first_key_value(), by_offset.last_key_value())
        else {
            continue;
        };
        // A client may commit any number. The leader would ignore an absurd one, and so skip none of the real ones.
        if highest - lowest > MAX_GAP {
            return Err(format!(
                "in {name}, group {low_group} has committed offset {lowest} and group {high_group} offset {highest}, \
                 so it is unclear where the log ended; remove the wrong one with `raudal group delete --topic`"
            )
            .into());
        }
        partitions.insert(name, highest);
    }
    Ok(())
}
