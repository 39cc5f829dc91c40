//! Creates and grows the internal topics, and refuses the changes by clients that would lose their contents.

use std::sync::Arc;

use super::{Operation, Placement, Proposal};
use crate::config::{Overrides, Settings};
use crate::metadata::{INTERNAL_TOPICS, OFFSETS_TOPIC, Partitions, TRANSACTIONS_TOPIC, Topic};
use crate::protocol::wire::{ApiError, ErrorCode, structs};

const CLEANUP_POLICY: &str = "cleanup.policy";
const COMPACT: &str = "compact";

structs! {
    /// Creates an internal topic, unless it exists.
    CreateInternalTopic { name: String }
}

/// The broker settings that determine how an internal topic is created.
struct InternalTopicSettings {
    partitions: usize,
    replication_factor: usize,
    segment_bytes: u64,
}

impl InternalTopicSettings {
    /// Returns `None` if `name` is not an internal topic.
    fn of(name: &str, settings: &Settings) -> Option<Self> {
        match name {
            OFFSETS_TOPIC => Some(Self {
                partitions: settings.offsets_partitions,
                replication_factor: settings.offsets_replication_factor,
                segment_bytes: settings.offsets_segment_bytes,
            }),
            TRANSACTIONS_TOPIC => Some(Self {
                partitions: settings.transaction_partitions,
                replication_factor: settings.transaction_replication_factor,
                segment_bytes: settings.transaction_segment_bytes,
            }),
            _ => None,
        }
    }
}

impl Operation for CreateInternalTopic {
    type Reply = ();

    fn decide(self, proposal: &mut Proposal<'_>) {
        let Some(settings) = InternalTopicSettings::of(&self.name, proposal.settings) else {
            return;
        };
        if proposal.draft.topics.contains_key(&*self.name) {
            return;
        }
        let overrides = [
            (CLEANUP_POLICY, COMPACT),
            ("compression.type", "producer"),
            ("segment.bytes", &settings.segment_bytes.to_string()),
        ];
        let overrides = overrides
            .into_iter()
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        let assignments = Placement::new(proposal).place_partitions(
            &Partitions::default(),
            settings.partitions,
            settings.replication_factor,
        );
        // Nothing can be placed if every broker is cordoned, which happens when the others have been unregistered.
        if !assignments.is_empty() {
            proposal.add_topic(&self.name, &overrides, assignments);
        }
    }
}

/// Starts reassignments that bring the internal topics up to their configured replication factor, as far as there are
/// live nodes. A topic lacks replicas if it was created while the cluster was smaller.
pub(super) fn add_missing_replicas(proposal: &mut Proposal<'_>) {
    let live_nodes = proposal
        .draft
        .nodes
        .values()
        .filter(|node| node.takes_replicas() && !node.is_fenced)
        .count();
    for name in INTERNAL_TOPICS {
        let factor = InternalTopicSettings::of(name, proposal.settings)
            .map_or(1, |settings| settings.replication_factor.min(live_nodes));
        let lacks_replicas = |topic: &Arc<Topic>| {
            topic
                .partitions
                .iter()
                .any(|partition| partition.target_replicas().count() < factor)
        };
        let Some(topic) = proposal.draft.topics.get(name).cloned().filter(lacks_replicas) else {
            continue;
        };
        let mut placement = Placement::new(proposal);
        proposal.change_topic(&topic, |partition, _| {
            let mut target: Vec<_> = partition.target_replicas().collect();
            placement.add_followers(&mut target, factor);
            partition.reassign(target);
        });
    }
}

/// Fails if `topic` is internal. `action` says what the client wanted to do, for the error's message.
pub(super) fn check_not_internal(topic: &Topic, action: &str) -> Result<(), ApiError> {
    if topic.is_internal() {
        let reason = format!(
            "{} is an internal topic, and to {action} would lose what it holds",
            topic.name
        );
        return Err(ErrorCode::INVALID_REQUEST.because(reason));
    }
    Ok(())
}

/// Fails if the new settings would give an internal topic any `cleanup.policy` other than `compact`.
pub(super) fn check_overrides(topic: &Topic, overrides: &Overrides) -> Result<(), ApiError> {
    match overrides.get(CLEANUP_POLICY) {
        Some(policy) if policy == COMPACT => Ok(()),
        _ => check_not_internal(topic, "change its cleanup.policy"),
    }
}
