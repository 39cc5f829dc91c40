//! The topics that the broker keeps for itself: how they come to be, and what clients may not do to them.

use std::sync::Arc;

use super::{Operation, Placement, Proposal};
use crate::config::{Overrides, Settings};
use crate::metadata::{INTERNAL_TOPICS, OFFSETS_TOPIC, TRANSACTIONS_TOPIC, Topic};
use crate::protocol::wire::{ApiError, ErrorCode, structs};

const CLEANUP_POLICY: &str = "cleanup.policy";
const COMPACT: &str = "compact";

structs! {
    /// Creates an internal topic, unless it exists.
    CreateInternalTopic { name: String }
}

/// An internal topic's partitions, replication factor and segment size.
fn shape(name: &str, settings: &Settings) -> Option<(usize, usize, u64)> {
    match name {
        OFFSETS_TOPIC => Some((
            settings.offsets_partitions,
            settings.offsets_replication_factor,
            settings.offsets_segment_bytes,
        )),
        TRANSACTIONS_TOPIC => Some((
            settings.transaction_partitions,
            settings.transaction_replication_factor,
            settings.transaction_segment_bytes,
        )),
        _ => None,
    }
}

impl Operation for CreateInternalTopic {
    type Reply = ();

    fn decide(self, proposal: &mut Proposal<'_>) {
        let missing =
            shape(&self.name, proposal.settings).filter(|_| !proposal.draft.topics.contains_key(&*self.name));
        let Some((partitions, factor, segment_bytes)) = missing else { return };
        let overrides = [
            (CLEANUP_POLICY, COMPACT),
            ("compression.type", "producer"),
            ("segment.bytes", &segment_bytes.to_string()),
        ];
        let overrides =
            overrides.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        let homes = Placement::new(proposal).spread(&[], partitions, factor);
        proposal.add_topic(&self.name, &overrides, homes);
    }
}

/// Gives internal topics the copies that they lack, as a cluster grows.
pub(super) fn add_missing_replicas(proposal: &mut Proposal<'_>) {
    let live_nodes = proposal.draft.nodes.values().filter(|node| !node.is_fenced).count();
    for name in INTERNAL_TOPICS {
        let factor = shape(name, proposal.settings).map_or(1, |(_, factor, _)| factor.min(live_nodes));
        let lacks =
            |topic: &Arc<Topic>| topic.partitions.iter().any(|partition| partition.target().count() < factor);
        let Some(topic) = proposal.draft.topics.get(name).cloned().filter(lacks) else { continue };
        let mut placement = Placement::new(proposal);
        proposal.change_topic(&topic, |partition, _| {
            let mut target: Vec<_> = partition.target().copied().collect();
            placement.extend(&mut target, factor);
            partition.reassign(target);
        });
    }
}

/// Refuses to let a client `act` on an internal topic, because what the topic holds would be lost.
pub(super) fn check_not_internal(topic: &Topic, act: &str) -> Result<(), ApiError> {
    if topic.is_internal() {
        let reason = format!("{} is an internal topic, and to {act} would lose what it holds", topic.name);
        return Err(ErrorCode::INVALID_REQUEST.because(reason));
    }
    Ok(())
}

pub(super) fn check_overrides(topic: &Topic, overrides: &Overrides) -> Result<(), ApiError> {
    match overrides.get(CLEANUP_POLICY) {
        Some(policy) if policy == COMPACT => Ok(()),
        _ => check_not_internal(topic, "change its cleanup.policy"),
    }
}
