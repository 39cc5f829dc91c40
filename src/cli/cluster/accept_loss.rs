//! `raudal cluster accept-loss`: lets partitions continue without the records that no replica has any more.

use std::collections::BTreeMap;

use clap::{Args, value_parser};
use serde_json::json;

use super::say;
use crate::cli::Outcome;
use crate::cli::retry::insist;
use crate::cli::text::joined;
use crate::client::{Cluster, PartitionName};
use crate::protocol::ids::Offset;
use crate::tools::rebalance::layout::{Layout, Partition};

#[derive(Args)]
pub struct AcceptLossArgs {
    /// Without a partition, those of its partitions that are offline or have a damaged leader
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

pub fn run(cluster: &mut Cluster, args: &AcceptLossArgs, json: bool) -> Outcome {
    let mut layout = insist(cluster, Layout::read)?;
    layout.keep_topics(args.topic.as_slice())?;
    let is_wanted = |partition: &&Partition| match args.partition {
        Some(index) => partition.name.partition == index,
        None => partition.leader.is_none_or(|leader| partition.damaged.contains(&leader)),
    };
    let names = layout.partitions.iter().filter(is_wanted).map(|partition| partition.name.clone());
    // Each partition maps to the lowest offset that its next record may get.
    let wanted: BTreeMap<_, _> = names.map(|name| (name, Offset(0))).collect();
    if let (Some(topic), Some(index), true) = (&args.topic, args.partition, wanted.is_empty()) {
        return Err(format!("there is no partition {topic}-{index}").into());
    }
    if !args.dry_run && !wanted.is_empty() {
        // The groups' offsets can be read only once their own partitions are back.
        let internal = layout.partitions.iter().filter(|partition| partition.is_internal);
        let (first, mut rest) = wanted
            .clone()
            .into_iter()
            .partition::<BTreeMap<_, _>, _>(|(name, _)| internal.clone().any(|it| it.name == *name));
        accept(cluster, &first)?;
        raise_to_committed_offsets(cluster, &mut rest)?;
        accept(cluster, &rest)?;
    }
    let names = joined(wanted.keys(), ", ");
    say(match (json, wanted.is_empty(), args.dry_run) {
        (true, ..) => {
            json!({ "accepted": Vec::from_iter(wanted.keys()), "dry_run": args.dry_run }).to_string()
        }
        (_, true, _) => "No partition is offline or has a damaged leader.".to_owned(),
        (_, _, true) => format!("Would accept the loss in {names}."),
        _ => format!("Accepted the loss in {names}. The leaders' logs name the offsets that are gone."),
    })
}

fn accept(cluster: &mut Cluster, partitions: &BTreeMap<PartitionName, Offset>) -> Outcome {
    if !partitions.is_empty() {
        insist(cluster, |cluster| cluster.accept_loss(partitions))?;
    }
    Ok(())
}

/// Raises each partition's next offset to the highest offset that any group has committed for it. If the
/// partition reused lower offsets, that group would skip the new records.
fn raise_to_committed_offsets(
    cluster: &mut Cluster,
    partitions: &mut BTreeMap<PartitionName, Offset>,
) -> Outcome {
    if partitions.is_empty() {
        return Ok(());
    }
    for group in insist(cluster, Cluster::list_groups)? {
        for (topic, offsets) in insist(cluster, |cluster| cluster.committed_offsets(&group.group_id))? {
            for (index, committed) in offsets {
                let entry = partitions.entry(PartitionName::new(&topic, index));
                entry.and_modify(|lowest| *lowest = committed.max(*lowest));
            }
        }
    }
    Ok(())
}
