//! The topics that the broker keeps for itself: how they come to be, and what clients may not do to them.

use super::{Operation, Placement, Proposal};
use crate::config::{Overrides, Settings};
use crate::metadata::{OFFSETS_TOPIC, Topic};
use crate::wire::{ApiError, ErrorCode, structs};

const CLEANUP_POLICY: &str = "cleanup.policy";
const COMPACT: &str = "compact";

structs! {
    /// Creates `__consumer_offsets`, unless it exists.
    CreateOffsetsTopic {}
}

impl Operation for CreateOffsetsTopic {
    type Reply = ();

    fn decide(self, proposal: &mut Proposal<'_>) {
        if proposal.draft.topics.contains_key(OFFSETS_TOPIC) {
            return;
        }
        let segment_bytes = proposal.settings.offsets_segment_bytes.to_string();
        let overrides =
            [(CLEANUP_POLICY, COMPACT), ("compression.type", "producer"), ("segment.bytes", &segment_bytes)];
        let overrides =
            overrides.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        let Settings { offsets_partitions, offsets_replication_factor, .. } = *proposal.settings;
        let homes = Placement::new(proposal).spread(&[], offsets_partitions, offsets_replication_factor);
        proposal.add_topic(OFFSETS_TOPIC, &overrides, homes);
    }
}

/// Gives internal topics the copies that they lack, as a cluster grows.
pub(super) fn add_missing_replicas(proposal: &mut Proposal<'_>) {
    let Some(topic) = proposal.draft.topics.get(OFFSETS_TOPIC).cloned() else { return };
    let live_nodes = proposal.draft.nodes.values().filter(|node| !node.is_fenced).count();
    let factor = proposal.settings.offsets_replication_factor.min(live_nodes);
    if topic.partitions.iter().all(|partition| partition.target().count() >= factor) {
        return;
    }
    let mut placement = Placement::new(proposal);
    proposal.change_topic(&topic, |partition, _| {
        let mut target: Vec<_> = partition.target().copied().collect();
        placement.extend(&mut target, factor);
        partition.reassign(target);
    });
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
