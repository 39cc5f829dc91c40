//! The topics that the broker keeps for itself: how they come to be, and what clients may not do to them.

use super::{Operation, Placement, Proposal};
use crate::config::Overrides;
use crate::ids::Uuid;
use crate::metadata::{OFFSETS_TOPIC, Topic, TopicCreation};
use crate::wire::{ApiError, ErrorCode};

const CLEANUP_POLICY: &str = "cleanup.policy";
const COMPACT: &str = "compact";

/// Creates `__consumer_offsets`, unless it exists.
pub struct CreateOffsetsTopic;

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
        let homes = Placement::new(&proposal.draft).spread(&[], proposal.settings.offsets_partitions);
        let id = Uuid::generate(&mut proposal.random);
        proposal.add(TopicCreation::new(id, OFFSETS_TOPIC, &overrides));
        proposal.add_partitions(id, 0, homes);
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
