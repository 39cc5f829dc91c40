//! A share group (KIP-932), whose members may read the same partitions.
//!
//! A member need not give up a partition before another gets it. So each member gets its whole target assignment with
//! its next heartbeat, and the targets need not be stored. Which records a member holds is not known here, but only to
//! the partition's leader. `topics.rs` keeps track of the leaders that hold such state for the group.

mod assignor;
mod audit;
mod export;
mod heartbeat;
mod offsets;
mod topics;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Weak;
use std::time::Instant;

pub use audit::removed_share_offsets;
pub use export::ExportedShareGroup;
pub use heartbeat::check_share_heartbeat;
pub use offsets::{PartitionStart, ShareTopicStarts};
pub use topics::{PartitionStatus, ShareTopics, StateChange, StateChangeOutcome};

use super::consumer::{PARTITION_BYTES, described, flatten, names_bytes};
use super::record::{Change, ShareGroupEpoch, ShareMemberMetadata};
use super::{OVERHEAD_BYTES, OperationContext};
use crate::metadata::Image;
use crate::protocol::ids::TopicIdPartition;
use crate::protocol::wire::{DescribedShareConsumer, DescribedShareGroup};

/// Kafka's name for the type of the group, and for its protocol.
pub const SHARE: &str = "share";
/// Kafka's name for its assignor, whose rules ours follows.
const ASSIGNOR_NAME: &str = "simple";

#[derive(Default)]
pub struct ShareGroup {
    /// The group epoch, which rises when a member joins or leaves, and when a subscription or a target changes.
    epoch: i32,
    pub members: BTreeMap<String, Member>,
    /// The [`ShareTopics::version`] for which the targets were computed, or `None` if the members have changed since.
    assigned_version: Option<u64>,
    /// The metadata image that the subscriptions were last checked against.
    checked_image: Weak<Image>,
}

#[derive(Default)]
pub struct Member {
    metadata: ShareMemberMetadata,
    epoch: i32,
    /// The epoch before the current one. A member that missed the response with its new epoch still sends this one.
    previous_epoch: i32,
    /// The partitions that the member has been told to read.
    assigned: BTreeSet<TopicIdPartition>,
    /// The partitions that the member gets with its next heartbeat.
    target: BTreeSet<TopicIdPartition>,
    /// The time at which the session expires. For a loaded member, this is `None` until its first tick or heartbeat.
    session_deadline: Option<Instant>,
}

impl ShareMemberMetadata {
    /// Returns an estimate of the memory that the metadata takes.
    fn bytes(&self) -> usize {
        let rack_bytes = self.rack_id.as_ref().map_or(0, String::len);
        OVERHEAD_BYTES + self.client_id.len() + rack_bytes + names_bytes(&self.topics)
    }
}

impl Member {
    fn renew_session(&mut self, context: &mut OperationContext<'_>) -> Instant {
        let deadline = context.deadline_in(context.group_settings().share_session_timeout_ms);
        *self.session_deadline.insert(deadline)
    }
}

impl ShareGroup {
    /// Returns an estimate of the memory that the members take.
    pub fn bytes(&self) -> usize {
        let bytes_of = |member: &Member| {
            member.metadata.bytes() + PARTITION_BYTES * (member.assigned.len() + member.target.len())
        };
        self.members.values().map(bytes_of).sum()
    }

    /// Applies a change in memory, and queues its record.
    fn emit(&mut self, change: Change, context: &mut OperationContext<'_>) {
        self.replay(&change);
        context.add_record(change);
    }

    /// Applies one record's change. Either of a member's records creates the member if it is missing, since compaction
    /// may have removed the earlier one.
    pub fn replay(&mut self, change: &Change) {
        match change {
            Change::ShareEpoch(Some(value)) => self.epoch = value.epoch,
            Change::ShareMember(id, Some(metadata)) => {
                self.members.entry(id.clone()).or_default().metadata = metadata.clone();
            }
            Change::ShareAssignment(id, Some(value)) => {
                let member = self.members.entry(id.clone()).or_default();
                member.epoch = value.epoch;
                member.previous_epoch = value.previous_epoch;
                member.assigned = flatten(&value.assigned);
                member.target = member.assigned.clone();
            }
            // A member's two records are always removed together, and both are written again if it comes back.
            Change::ShareMember(id, None) | Change::ShareAssignment(id, None) => {
                self.members.remove(id);
            }
            _ => {}
        }
    }

    /// Raises the group epoch. A group's first epoch is also the record that creates it.
    pub fn raise_epoch(&mut self, context: &mut OperationContext<'_>) {
        let epoch = ShareGroupEpoch {
            epoch: self.epoch.saturating_add(1),
            metadata_hash: 0,
        };
        self.emit(Change::ShareEpoch(Some(epoch)), context);
    }

    fn member_tombstones(id: &str) -> [Change; 2] {
        [
            Change::ShareAssignment(id.to_owned(), None),
            Change::ShareMember(id.to_owned(), None),
        ]
    }

    /// Returns the tombstones that remove the group, apart from its topics.
    pub fn tombstones(&self) -> Vec<Change> {
        let members = self.members.keys().flat_map(|id| Self::member_tombstones(id));
        members.chain([Change::ShareEpoch(None)]).collect()
    }

    /// Removes a member. The next heartbeat of any other member has its partitions reassigned.
    fn remove(&mut self, id: &str, context: &mut OperationContext<'_>) {
        for tombstone in Self::member_tombstones(id) {
            self.emit(tombstone, context);
        }
        self.assigned_version = None;
        self.raise_epoch(context);
    }

    /// Removes the members whose sessions have expired, and starts the sessions of those that were just loaded.
    pub fn tick(&mut self, context: &mut OperationContext<'_>) {
        let mut timed_out = Vec::new();
        for (id, member) in &mut self.members {
            let deadline = (member.session_deadline).unwrap_or_else(|| member.renew_session(context));
            if context.has_passed(deadline) {
                timed_out.push(id.clone());
            }
        }
        for id in timed_out {
            self.remove(&id, context);
        }
    }

    /// Returns Kafka's name for the group's state.
    pub fn state_name(&self) -> &'static str {
        if self.members.is_empty() {
            "Empty"
        } else {
            "Stable"
        }
    }

    /// Describes the group for ShareGroupDescribe. Partitions of deleted topics are left out.
    pub fn describe(&self, image: &Image) -> DescribedShareGroup {
        let members = self.members.iter().map(|(id, member)| {
            let metadata = member.metadata.clone();
            DescribedShareConsumer {
                member_id: id.clone(),
                rack_id: metadata.rack_id,
                member_epoch: member.epoch,
                client_id: metadata.client_id,
                client_host: metadata.client_host,
                subscribed_topic_names: metadata.topics,
                assignment: described(&member.assigned, image),
            }
        });
        DescribedShareGroup {
            group_state: self.state_name().to_owned(),
            group_epoch: self.epoch,
            assignment_epoch: self.epoch,
            assignor_name: ASSIGNOR_NAME.to_owned(),
            members: members.collect(),
            ..Default::default()
        }
    }
}
