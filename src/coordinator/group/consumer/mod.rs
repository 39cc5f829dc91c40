//! A group that uses the consumer protocol of KIP-848.
//!
//! A change of members, subscriptions or subscribed topics raises the group epoch, and the broker computes a target
//! assignment for the new epoch. A static member that restarts with the same subscription is not such a change. Each
//! member then reconciles with its target independently, through its heartbeats. All of the stored state changes only
//! by replaying records.

mod assignors;
mod classic_members;
mod heartbeat;
mod member;
mod partitions;
mod subscriptions;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::{Arc, Weak};

pub use heartbeat::check_heartbeat;
pub use member::{Member, MemberState, PARTITION_BYTES, names_bytes};
pub use partitions::{by_topic, described, flatten, with_topic_ids, with_topic_names};
use rustc_hash::FxHashMap;
pub use subscriptions::sorted;

use super::OperationContext;
use super::record::{Change, MemberMetadata};
use crate::metadata::Image;
use crate::protocol::ids::{PartitionIndex, TopicIdPartition};
use crate::protocol::wire::{DescribedConsumer, DescribedConsumerGroup, ErrorCode, OffsetCommitRequest};
use crate::security::policy::Identity;

/// The first version of OffsetCommit that a consumer-protocol member may use.
const FIRST_COMMIT_WITH_MEMBER_EPOCH: i16 = 9;

pub struct ConsumerGroup {
    /// The group epoch.
    pub epoch: i32,
    /// The time at which the group epoch last rose.
    pub epoch_changed_ms: i64,
    /// A hash of the subscribed topics and their partition counts in this epoch. A different hash raises the epoch.
    metadata_hash: i64,
    /// The group epoch for which the members' target assignments were computed.
    target_epoch: i32,
    pub members: BTreeMap<String, Member>,
    /// The member id of each static member, by instance id.
    static_members: BTreeMap<String, String>,
    /// The topics that each subscribed regular expression matches.
    regexes: BTreeMap<String, Vec<String>>,
    /// The principal and address of each member that subscribes with a regular expression, by member id, or `None` if
    /// ACLs do not restrict the member. An expression matches only the topics that all of its subscribers in this map
    /// may describe. Identities are not stored, so a loaded member is missing here until its next heartbeat.
    regex_subscribers: BTreeMap<String, Option<Rc<Identity>>>,
    /// The number of members that own each partition. It is normally one. It can be higher while a compacted log is
    /// being replayed, or if the group was converted from a classic group in which two members had the same partition.
    owner_counts: FxHashMap<TopicIdPartition, u32>,
    /// The metadata image that the subscriptions were last checked against.
    checked_image: Weak<Image>,
    /// The image against which all regular expressions were last matched, if the group has any and its members have not
    /// changed since. Only the topics that have changed since that image need to be matched again.
    matched_image: Option<Arc<Image>>,
    /// Whether the log has any record of this group.
    pub is_stored: bool,
}

impl Default for ConsumerGroup {
    fn default() -> Self {
        Self {
            epoch: 1,
            epoch_changed_ms: 0,
            metadata_hash: 0,
            target_epoch: 1,
            members: BTreeMap::new(),
            static_members: BTreeMap::new(),
            regexes: BTreeMap::new(),
            regex_subscribers: BTreeMap::new(),
            owner_counts: FxHashMap::default(),
            checked_image: Weak::new(),
            matched_image: None,
            is_stored: false,
        }
    }
}

impl ConsumerGroup {
    /// Returns an estimate of the memory that the members and their regular expressions take.
    pub fn bytes(&self) -> usize {
        let regexes = self
            .regexes
            .iter()
            .map(|(regex, topics)| regex.len() + names_bytes(topics));
        self.members
            .iter()
            .map(|(id, member)| id.len() + member.bytes())
            .chain(regexes)
            .sum()
    }

    /// Applies a change in memory, and queues its record.
    pub fn emit(&mut self, change: Change, context: &mut OperationContext<'_>) {
        self.replay(&change, context.wall_ms);
        context.add_record(change);
    }

    /// Applies one record's change. Any of a member's records, other than a tombstone, creates the member if it is
    /// missing, since compaction may have removed the earlier records.
    pub fn replay(&mut self, change: &Change, timestamp_ms: i64) {
        self.is_stored = true;
        match change {
            Change::Epoch(Some(value)) => {
                self.epoch = value.epoch;
                self.metadata_hash = value.metadata_hash;
                self.epoch_changed_ms = timestamp_ms;
            }
            Change::TargetEpoch(value) => self.target_epoch = value.as_ref().map_or(0, |value| value.epoch),
            Change::Regex(regex, Some(value)) => {
                self.regexes.insert(regex.clone(), value.topics.clone());
            }
            Change::Regex(regex, None) => {
                self.regexes.remove(regex);
            }
            Change::MemberMetadata(id, metadata) => self.replay_member_metadata(id, metadata.as_ref()),
            Change::TargetAssignment(id, Some(target)) => {
                self.members.entry(id.clone()).or_default().target = flatten(&target.topics);
            }
            Change::CurrentAssignment(id, Some(current)) => {
                self.release_partitions(id);
                let member = self.members.entry(id.clone()).or_default();
                member.restore(current);
                for partition in member.owned_partitions() {
                    *self.owner_counts.entry(partition).or_default() += 1;
                }
            }
            // The tombstone of the member's metadata normally follows these two, and removes the member. If the member
            // has joined again since, compaction may have removed that tombstone, so these must clear their own parts.
            Change::TargetAssignment(id, None) => {
                if let Some(member) = self.members.get_mut(id) {
                    member.target.clear();
                }
            }
            Change::CurrentAssignment(id, None) => {
                self.release_partitions(id);
                if let Some(member) = self.members.get_mut(id) {
                    member.restore(&Default::default());
                }
            }
            _ => {}
        }
    }

    /// Sets a member's metadata, or removes the member for a tombstone, and updates the index of instance ids.
    fn replay_member_metadata(&mut self, id: &str, metadata: Option<&MemberMetadata>) {
        let old_instance = self
            .members
            .get(id)
            .and_then(|member| member.metadata.instance_id.as_ref());
        if let Some(instance) = old_instance
            && self
                .static_members
                .get(instance)
                .is_some_and(|holder| holder == id)
        {
            self.static_members.remove(instance);
        }
        let Some(metadata) = metadata else {
            self.release_partitions(id);
            self.members.remove(id);
            return;
        };
        if let Some(instance) = &metadata.instance_id {
            self.static_members.insert(instance.clone(), id.to_owned());
        }
        self.members.entry(id.to_owned()).or_default().metadata = metadata.clone();
    }

    /// Stops counting a member as an owner of its partitions.
    fn release_partitions(&mut self, id: &str) {
        for partition in self
            .members
            .get(id)
            .into_iter()
            .flat_map(Member::owned_partitions)
        {
            match self.owner_counts.get_mut(&partition) {
                Some(count @ 2..) => *count -= 1,
                _ => {
                    self.owner_counts.remove(&partition);
                }
            }
        }
    }

    fn member_tombstones(id: &str) -> [Change; 3] {
        [
            Change::CurrentAssignment(id.to_owned(), None),
            Change::TargetAssignment(id.to_owned(), None),
            Change::MemberMetadata(id.to_owned(), None),
        ]
    }

    /// Returns the tombstones that remove the whole group, apart from its offsets.
    pub fn tombstones(&self) -> Vec<Change> {
        let members = self.members.keys().flat_map(|id| Self::member_tombstones(id));
        let regexes = self
            .regexes
            .keys()
            .map(|regex| Change::Regex(regex.clone(), None));
        members
            .chain(regexes)
            .chain([Change::TargetEpoch(None), Change::Epoch(None)])
            .collect()
    }

    /// Removes a member without raising the group epoch.
    fn remove(&mut self, id: &str, context: &mut OperationContext<'_>) {
        for tombstone in Self::member_tombstones(id) {
            self.emit(tombstone, context);
        }
    }

    /// Removes members and raises the group epoch. Their partitions are reassigned at the next ConsumerGroupHeartbeat
    /// or JoinGroup that calls [`Self::update_target`].
    fn fence(&mut self, ids: &[String], context: &mut OperationContext<'_>) {
        for id in ids {
            self.remove(id, context);
        }
        if !ids.is_empty() {
            self.update_group_epoch(true, context);
        }
    }

    /// Removes the members whose session timeout or rebalance timeout has expired.
    pub fn tick(&mut self, context: &mut OperationContext<'_>) {
        let timed_out = self
            .members
            .iter_mut()
            .filter_map(|(id, member)| member.has_timed_out(context).then(|| id.clone()));
        let timed_out: Vec<_> = timed_out.collect();
        self.fence(&timed_out, context);
    }

    /// Looks up a member. If the request has an instance id, that must belong to the same member.
    fn member(&self, id: &str, instance_id: Option<&str>) -> Result<&Member, ErrorCode> {
        match instance_id.map(|instance| self.static_members.get(instance)) {
            Some(None) => Err(ErrorCode::UNKNOWN_MEMBER_ID),
            Some(Some(holder)) if holder != id => Err(ErrorCode::FENCED_INSTANCE_ID),
            _ => self.members.get(id).ok_or(ErrorCode::UNKNOWN_MEMBER_ID),
        }
    }

    /// Checks the member id and epoch of an OffsetFetch. A request with neither is always allowed, because admin
    /// clients and classic members send neither.
    pub fn check_offset_fetch(&self, member_id: Option<&str>, epoch: i32) -> Result<(), ErrorCode> {
        if member_id.is_none() && epoch < 0 {
            return Ok(());
        }
        let member = self.member(member_id.unwrap_or_default(), None)?;
        if epoch == member.epoch {
            Ok(())
        } else {
            Err(member.stale_epoch_error())
        }
    }

    /// Checks that a member may commit offsets. The member's epoch may rise while its commit is on the way, so an older
    /// epoch is accepted if the member has owned all of the commit's partitions since that epoch.
    pub fn check_committer(
        &self,
        request: &OffsetCommitRequest,
        version: i16,
        context: &OperationContext<'_>,
    ) -> Result<(), ErrorCode> {
        let member = self.member(&request.member_id, None)?;
        let epoch = request.generation_id_or_member_epoch;
        if member.classic().is_none()
            && version < FIRST_COMMIT_WITH_MEMBER_EPOCH
            && context.producer_id.is_none()
        {
            return Err(ErrorCode::UNSUPPORTED_VERSION);
        }
        let has_owned_all = || {
            request.topics.iter().all(|topic| {
                let id = context
                    .image
                    .topics
                    .get(topic.name.as_str())
                    .map_or(topic.topic_id, |found| found.id);
                topic.partitions.iter().all(|commit| {
                    member.has_owned_since(
                        TopicIdPartition {
                            topic_id: id,
                            index: PartitionIndex(commit.partition_index),
                        },
                        epoch,
                    )
                })
            })
        };
        if epoch == member.epoch || (epoch < member.epoch && has_owned_all()) {
            Ok(())
        } else {
            Err(member.stale_epoch_error())
        }
    }

    /// Returns Kafka's name for the group's state.
    pub fn state_name(&self) -> &'static str {
        let is_reconciled =
            |member: &Member| member.state == MemberState::Stable && member.epoch == self.target_epoch;
        if self.members.is_empty() {
            "Empty"
        } else if self.epoch > self.target_epoch {
            "Assigning"
        } else if self.members.values().all(is_reconciled) {
            "Stable"
        } else {
            "Reconciling"
        }
    }

    /// Describes the group for ConsumerGroupDescribe. Partitions of deleted topics are left out.
    pub fn describe(&self, image: &Image) -> DescribedConsumerGroup {
        let members = self.members.iter().map(|(id, member)| {
            let metadata = member.metadata.clone();
            DescribedConsumer {
                member_id: id.clone(),
                instance_id: metadata.instance_id,
                rack_id: metadata.rack_id,
                member_epoch: member.epoch,
                client_id: metadata.client_id,
                client_host: metadata.client_host,
                subscribed_topic_names: metadata.topics,
                subscribed_topic_regex: Some(metadata.regex.unwrap_or_default()),
                // A member still owns the partitions that it must revoke, until it reports that it has done so.
                assignment: described(
                    BTreeSet::from_iter(member.assigned.keys().chain(member.revoking.keys())),
                    image,
                ),
                target_assignment: described(&member.target, image),
                member_type: member.classic().is_none().into(),
            }
        });
        DescribedConsumerGroup {
            group_state: self.state_name().to_owned(),
            group_epoch: self.epoch,
            assignment_epoch: self.target_epoch,
            assignor_name: self.assignor().name().to_owned(),
            members: members.collect(),
            ..Default::default()
        }
    }
}
