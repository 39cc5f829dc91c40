//! A group that runs the consumer protocol of KIP-848.
//!
//! Any change of members, subscriptions or topics raises the group's epoch, and the broker computes a
//! target assignment for it. Each member then moves to its target by itself, through its heartbeats.
//! Apart from deadlines, this state changes only by replaying records.

mod assignors;
mod classic_members;
mod heartbeat;
mod member;
mod subscriptions;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Weak;

pub use heartbeat::check_heartbeat;
pub use member::{Member, Partition, Progress, by_topic, named, numbered};
use rustc_hash::FxHashMap;

use super::Turn;
use super::record::Change;
use crate::metadata::Image;
use crate::protocol::wire::{
    AssignedTopic, DescribedAssignment, DescribedConsumer, DescribedConsumerGroup, ErrorCode,
    OffsetCommitRequest, TopicPartitions,
};
use crate::security::policy::Identity;

const FIRST_COMMIT_WITH_MEMBER_EPOCH: i16 = 9;

pub struct Consumer {
    pub epoch: i32,
    /// When the epoch last rose.
    pub epoch_ms: i64,
    /// Stands for the subscribed topics and their partition counts at that epoch.
    metadata_hash: i64,
    target_epoch: i32,
    pub members: BTreeMap<String, Member>,
    /// The member id of each static member.
    instances: BTreeMap<String, String>,
    /// The topics that each subscribed regular expression matches.
    regexes: BTreeMap<String, Vec<String>>,
    /// For each member with such an expression that has called since the group was loaded: who it is, if ACLs
    /// apply to it. An expression matches only topics that all of its members may describe.
    viewers: BTreeMap<String, Option<Rc<Identity>>>,
    /// How many members hold each partition. Only the replay of a compacted log can take that past one.
    holders: FxHashMap<Partition, u32>,
    /// The image that the subscriptions were last checked against.
    checked_image: Weak<Image>,
    pub is_stored: bool,
}

impl Default for Consumer {
    fn default() -> Self {
        let (members, instances, regexes, viewers, holders, checked_image) = Default::default();
        let epoch = 1;
        let target_epoch = 1;
        let is_stored = false;
        Self {
            epoch,
            epoch_ms: 0,
            metadata_hash: 0,
            target_epoch,
            members,
            instances,
            regexes,
            viewers,
            holders,
            checked_image,
            is_stored,
        }
    }
}

impl Consumer {
    pub fn bytes(&self) -> usize {
        let regexes = self.regexes.iter().map(|(regex, topics)| regex.len() + member::names_bytes(topics));
        self.members.iter().map(|(id, member)| id.len() + member.bytes()).chain(regexes).sum()
    }

    pub fn emit(&mut self, change: Change, turn: &mut Turn<'_>) {
        self.replay(&change, turn.wall_ms);
        turn.record(change);
    }

    pub fn replay(&mut self, change: &Change, timestamp_ms: i64) {
        self.is_stored = true;
        match change {
            Change::Epoch(Some(value)) => {
                (self.epoch, self.metadata_hash, self.epoch_ms) =
                    (value.epoch, value.metadata_hash, timestamp_ms);
            }
            Change::TargetEpoch(value) => self.target_epoch = value.as_ref().map_or(0, |value| value.epoch),
            Change::Regex(regex, Some(value)) => {
                drop(self.regexes.insert(regex.clone(), value.topics.clone()))
            }
            Change::Regex(regex, None) => drop(self.regexes.remove(regex)),
            Change::Profile(id, profile) => {
                let known = self.members.get(id).and_then(|member| member.profile.instance_id.as_ref());
                if let Some(instance) = known.filter(|instance| self.instances.get(*instance) == Some(id)) {
                    self.instances.remove(instance);
                }
                if let Some(profile) = profile {
                    self.instances.extend(profile.instance_id.clone().map(|instance| (instance, id.clone())));
                    self.members.entry(id.clone()).or_default().profile = profile.clone();
                } else {
                    self.release(id);
                    self.members.remove(id);
                }
            }
            Change::Target(id, Some(target)) => {
                self.members.entry(id.clone()).or_default().target = member::flatten(&target.topics);
            }
            Change::Current(id, Some(current)) => {
                self.release(id);
                let member = self.members.entry(id.clone()).or_default();
                member.restore(current);
                member.held().for_each(|partition| *self.holders.entry(partition).or_default() += 1);
            }
            // The tombstone of its profile follows, unless the member came back and compaction removed that.
            Change::Target(id, None) => self.members.get_mut(id).into_iter().for_each(|it| it.target.clear()),
            Change::Current(id, None) => {
                self.release(id);
                self.members.get_mut(id).into_iter().for_each(|it| it.restore(&Default::default()));
            }
            Change::Offset(..) | Change::Classic(_) | Change::Epoch(None) => {}
        }
    }

    fn release(&mut self, id: &str) {
        for partition in self.members.get(id).into_iter().flat_map(Member::held) {
            match self.holders.get_mut(&partition) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.holders.remove(&partition)),
            }
        }
    }

    fn member_tombstones(id: &str) -> [Change; 3] {
        [
            Change::Current(id.to_owned(), None),
            Change::Target(id.to_owned(), None),
            Change::Profile(id.to_owned(), None),
        ]
    }

    /// The records that remove the whole group.
    pub fn tombstones(&self) -> Vec<Change> {
        let members = self.members.keys().flat_map(|id| Self::member_tombstones(id));
        let regexes = self.regexes.keys().map(|regex| Change::Regex(regex.clone(), None));
        members.chain(regexes).chain([Change::TargetEpoch(None), Change::Epoch(None)]).collect()
    }

    fn remove(&mut self, id: &str, turn: &mut Turn<'_>) {
        Self::member_tombstones(id).into_iter().for_each(|tombstone| self.emit(tombstone, turn));
    }

    /// Removes members, whose partitions the next heartbeat then shares out.
    fn fence(&mut self, ids: &[String], turn: &mut Turn<'_>) {
        ids.iter().for_each(|id| self.remove(id, turn));
        if !ids.is_empty() {
            self.check_subscriptions(true, turn);
        }
    }

    pub fn tick(&mut self, turn: &mut Turn<'_>) {
        let overdue =
            self.members.iter_mut().filter_map(|(id, member)| member.is_overdue(turn).then(|| id.clone()));
        let overdue: Vec<_> = overdue.collect();
        self.fence(&overdue, turn);
    }

    fn member(&self, id: &str, instance_id: Option<&str>) -> Result<&Member, ErrorCode> {
        match instance_id.map(|instance| self.instances.get(instance)) {
            Some(None) => Err(ErrorCode::UNKNOWN_MEMBER_ID),
            Some(Some(holder)) if holder != id => Err(ErrorCode::FENCED_INSTANCE_ID),
            _ => self.members.get(id).ok_or(ErrorCode::UNKNOWN_MEMBER_ID),
        }
    }

    /// A reader that names no member is a tool, and always may.
    pub fn check_reader(&self, member_id: Option<&str>, epoch: i32) -> Result<(), ErrorCode> {
        if member_id.is_none() && epoch < 0 {
            return Ok(());
        }
        let member = self.member(member_id.unwrap_or_default(), None)?;
        if epoch == member.epoch { Ok(()) } else { Err(member.stale_epoch_error()) }
    }

    /// A commit may cross with a new epoch. It still counts if the member has held its partitions since.
    pub fn check_committer(
        &self,
        request: &OffsetCommitRequest,
        version: i16,
        turn: &Turn<'_>,
    ) -> Result<(), ErrorCode> {
        let member = self.member(&request.member_id, None)?;
        let epoch = request.generation_id_or_member_epoch;
        if member.classic().is_none()
            && version < FIRST_COMMIT_WITH_MEMBER_EPOCH
            && turn.producer_id.is_none()
        {
            return Err(ErrorCode::UNSUPPORTED_VERSION);
        }
        let has_held_all = || {
            request.topics.iter().all(|topic| {
                let id = turn.image.topics.get(topic.name.as_str()).map_or(topic.topic_id, |named| named.id);
                topic.partitions.iter().all(|it| member.has_held_since((id, it.partition_index), epoch))
            })
        };
        if epoch == member.epoch || epoch < member.epoch && has_held_all() {
            Ok(())
        } else {
            Err(member.stale_epoch_error())
        }
    }

    pub fn state_name(&self) -> &'static str {
        let has_arrived =
            |member: &Member| member.progress == Progress::Stable && member.epoch == self.target_epoch;
        match () {
            () if self.members.is_empty() => "Empty",
            () if self.epoch > self.target_epoch => "Assigning",
            () if self.members.values().all(has_arrived) => "Stable",
            () => "Reconciling",
        }
    }

    pub fn describe(&self, image: &Image) -> DescribedConsumerGroup {
        let described = |topics: Vec<TopicPartitions>| {
            let named = topics.into_iter().filter_map(|TopicPartitions { topic_id, partitions }| {
                Some(AssignedTopic {
                    topic_id,
                    topic_name: image.topic_by_id(topic_id)?.name.to_string(),
                    partitions,
                })
            });
            DescribedAssignment { topic_partitions: named.collect() }
        };
        let members = self.members.iter().map(|(id, member)| {
            let profile = member.profile.clone();
            DescribedConsumer {
                member_id: id.clone(),
                instance_id: profile.instance_id,
                rack_id: profile.rack_id,
                member_epoch: member.epoch,
                client_id: profile.client_id,
                client_host: profile.client_host,
                subscribed_topic_names: profile.topics,
                subscribed_topic_regex: Some(profile.regex.unwrap_or_default()),
                // It reads what it must give up until it says that it has done so.
                assignment: described(by_topic(BTreeSet::from_iter(
                    member.assigned.keys().chain(member.revoking.keys()),
                ))),
                target_assignment: described(by_topic(&member.target)),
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
