//! Tracks the topics that a consumer group subscribes to, and keeps the group epoch and the target assignment up to
//! date.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::sync::{Arc, Weak};

use rustc_hash::FxBuildHasher;

use super::assignors::{Assignor, Subscriber};
use super::{ConsumerGroup, Member, by_topic};
use crate::coordinator::group::record::{Change, GroupEpoch, ResolvedRegex, TargetAssignment, TargetEpoch};
use crate::coordinator::group::{Caller, OperationContext};
use crate::metadata::{Image, TopicChange};
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::security::acl::{Operation, ResourceType};
use crate::util::pattern::{Alphabet, Pattern};

/// The most regular expressions in one group. After each change of the cluster's metadata, the group's next
/// ConsumerGroupHeartbeat compiles each of them and matches it against the topics that have changed.
const MAX_REGEXES: usize = 64;

/// Sorts topic names and removes duplicates, so that equal subscriptions compare as equal.
pub fn sorted(mut topics: Vec<String>) -> Vec<String> {
    topics.sort();
    topics.dedup();
    topics
}

impl ConsumerGroup {
    /// Checks that a regular expression is valid and within the group's limit, unless the group has it already.
    pub fn check_regex(&self, regex: Option<&str>) -> Result<(), ApiError> {
        let Some(regex) = regex.filter(|regex| !self.regexes.contains_key(*regex)) else {
            return Ok(());
        };
        let refuse = |reason: String| ErrorCode::INVALID_REGULAR_EXPRESSION.because(reason);
        if self.regexes.len() >= MAX_REGEXES {
            return Err(refuse(format!(
                "a group may subscribe with at most {MAX_REGEXES} regular expressions"
            )));
        }
        Pattern::compile(regex, Alphabet::Ascii)
            .map(drop)
            .map_err(|error| {
                refuse(format!(
                    "the subscription is not a valid regular expression: {error}"
                ))
            })
    }

    /// Remembers the identity of a member that subscribes with a regular expression. If the identity is new, this
    /// clears `checked_image`, so that [`Self::update_group_epoch`] matches the expressions again, because the member's
    /// ACLs may allow other topics.
    pub(super) fn track_regex_subscriber(&mut self, id: &str, caller: Caller<'_>) {
        if self
            .regex_subscribers
            .get(id)
            .is_none_or(|known| known.as_ref() != caller.acl_identity)
        {
            self.regex_subscribers
                .insert(id.to_owned(), caller.acl_identity.cloned());
            self.checked_image = Weak::new();
            self.matched_image = None;
        }
    }

    /// Returns the topics that a member subscribes to, by name or by regular expression. A topic may appear twice.
    fn topics_of<'a>(&'a self, member: &'a Member) -> impl Iterator<Item = &'a str> {
        let matched = member
            .metadata
            .regex
            .as_ref()
            .and_then(|regex| self.regexes.get(regex));
        member
            .metadata
            .topics
            .iter()
            .chain(matched.into_iter().flatten())
            .map(String::as_str)
    }

    /// Returns the topics that any member subscribes to, by name or by regular expression.
    pub fn subscribed_topics(&self) -> BTreeSet<&str> {
        let mut topics = BTreeSet::new();
        topics.extend(
            self.members
                .values()
                .flat_map(|member| &member.metadata.topics)
                .map(String::as_str),
        );
        topics.extend(self.regexes.values().flatten().map(String::as_str));
        topics
    }

    /// Raises the group epoch if `have_members_changed`, or if the subscribed topics or their partition counts have
    /// changed.
    pub(super) fn update_group_epoch(
        &mut self,
        have_members_changed: bool,
        context: &mut OperationContext<'_>,
    ) {
        let is_new_image = self.checked_image.as_ptr() != Arc::as_ptr(context.image);
        if !have_members_changed && !is_new_image {
            return;
        }
        self.checked_image = Arc::downgrade(context.image);
        // Other members or other ACLs may allow other topics, so every topic must then be matched again.
        let matched_image = (self.matched_image.take())
            .filter(|matched| !have_members_changed && Arc::ptr_eq(&matched.acls, &context.image.acls));
        let have_matches_changed = self.resolve_regexes(matched_image.as_deref(), context);
        self.matched_image = (!self.regexes.is_empty()).then(|| context.image.clone());
        let topics = self
            .subscribed_topics()
            .into_iter()
            .filter_map(|name| context.image.topics.get(name));
        let sizes: Vec<_> = topics.map(|topic| (topic.id, topic.partitions.len())).collect();
        let metadata_hash = FxBuildHasher.hash_one(sizes) as i64;
        if have_members_changed || have_matches_changed || metadata_hash != self.metadata_hash {
            let epoch = self.epoch.saturating_add(1);
            self.emit(Change::Epoch(Some(GroupEpoch { epoch, metadata_hash })), context);
        }
    }

    /// Drops the regular expressions that no member uses, and matches the others against the topics. Their matches are
    /// up to date as of `matched_image`, if that is given. Returns whether anything changed.
    fn resolve_regexes(&mut self, matched_image: Option<&Image>, context: &mut OperationContext<'_>) -> bool {
        self.regex_subscribers.retain(|id, _| {
            self.members
                .get(id)
                .is_some_and(|member| member.metadata.regex.is_some())
        });
        let wanted: BTreeSet<_> = self
            .members
            .values()
            .filter_map(|member| member.metadata.regex.as_ref())
            .collect();
        let unused = self.regexes.keys().filter(|regex| !wanted.contains(regex));
        let mut changes: Vec<_> = unused.map(|regex| Change::Regex(regex.clone(), None)).collect();
        for regex in wanted {
            let Some(topics) = self.matching_topics(regex, matched_image, context) else {
                continue;
            };
            if self.regexes.get(regex) != Some(&topics) {
                let resolved = ResolvedRegex {
                    topics,
                    version: 0,
                    timestamp_ms: context.wall_ms,
                };
                changes.push(Change::Regex(regex.clone(), Some(resolved)));
            }
        }
        let has_changed = !changes.is_empty();
        for change in changes {
            self.emit(change, context);
        }
        has_changed
    }

    /// Returns the topics that match `regex` and that all of its known subscribers may describe. Returns `None` if no
    /// subscriber has sent a heartbeat since the group was loaded, because their ACLs cannot be checked until then.
    fn matching_topics(
        &self,
        regex: &str,
        matched_image: Option<&Image>,
        context: &OperationContext<'_>,
    ) -> Option<Vec<String>> {
        let uses_regex = |id: &String| self.members[id].metadata.regex.as_deref() == Some(regex);
        let mut identities: Vec<_> = self
            .regex_subscribers
            .iter()
            .filter(|(id, _)| uses_regex(id))
            .map(|(_, identity)| identity)
            .collect();
        if identities.is_empty() {
            return None;
        }
        identities.dedup();
        let Ok(compiled) = Pattern::compile(regex, Alphabet::Ascii) else {
            return Some(Vec::new());
        };
        let acls = &context.image.acls;
        let all_may_describe = |name: &str| {
            let mut restricted = identities.iter().copied().flatten();
            restricted
                .all(|identity| identity.is_allowed(acls, Operation::Describe, ResourceType::Topic, name))
        };
        let is_match = |name: &&str| compiled.matches(name) && all_may_describe(name);
        let Some((matched_image, matched)) = matched_image.zip(self.regexes.get(regex)) else {
            let names = context.image.topics.keys().map(|name| &**name);
            return Some(names.filter(is_match).map(str::to_owned).collect());
        };
        let mut matching: BTreeSet<_> = matched.iter().map(String::as_str).collect();
        for change in context.image.topic_changes_since(matched_image) {
            match change {
                TopicChange::Created(topic) => matching.extend(Some(&*topic.name).filter(is_match)),
                TopicChange::Deleted(topic) => _ = matching.remove(&*topic.name),
                TopicChange::Altered { .. } => {}
            }
        }
        Some(matching.into_iter().map(str::to_owned).collect())
    }

    /// Returns the assignor that most members ask for. `uniform` wins a tie, and is used if no member names one.
    pub(super) fn assignor(&self) -> Assignor {
        let mut votes = BTreeMap::<_, usize>::new();
        for assignor in self
            .members
            .values()
            .filter_map(|member| Assignor::named(member.metadata.assignor.as_ref()?))
        {
            *votes.entry(assignor).or_default() += 1;
        }
        votes
            .into_iter()
            .max_by_key(|(_, count)| *count)
            .map_or(Assignor::Uniform, |(assignor, _)| assignor)
    }

    /// Computes a new target assignment if the group epoch has risen since the last one.
    pub(super) fn update_target(&mut self, context: &mut OperationContext<'_>) {
        if self.target_epoch >= self.epoch {
            return;
        }
        // Sort static members by instance id, so that a restart with a new member id does not change their ranges.
        let mut members: Vec<_> = self.members.iter().collect();
        members.sort_by_key(|(_, member)| {
            (
                member.metadata.instance_id.is_none(),
                &member.metadata.instance_id,
            )
        });
        let mut topics = BTreeMap::<&str, Vec<Subscriber>>::new();
        for (position, (_, member)) in members.iter().enumerate() {
            for name in self.topics_of(member) {
                let subscribers = topics.entry(name).or_default();
                if subscribers.last() != Some(&position) {
                    subscribers.push(position);
                }
            }
        }
        let known = topics
            .into_iter()
            .filter_map(|(name, subscribers)| Some((&**context.image.topics.get(name)?, subscribers)));
        let before: Vec<_> = members.iter().map(|(_, member)| &member.target).collect();
        let after = self.assignor().assign(known, &before);
        let mut changes = Vec::new();
        for ((id, member), target) in members.into_iter().zip(after) {
            if member.target != target {
                changes.push(Change::TargetAssignment(
                    id.clone(),
                    Some(TargetAssignment {
                        topics: by_topic(&target),
                    }),
                ));
            }
        }
        changes.push(Change::TargetEpoch(Some(TargetEpoch {
            epoch: self.epoch,
            timestamp_ms: context.wall_ms,
        })));
        for change in changes {
            self.emit(change, context);
        }
    }
}
