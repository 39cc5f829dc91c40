//! What a consumer group reads: follows its subscriptions and topics, and keeps its target up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::sync::{Arc, Weak};

use rustc_hash::FxBuildHasher;

use super::assignors::{Assignor, Subscriber};
use super::{Consumer, Member, by_topic};
use crate::coordinator::group::record::{Change, GroupEpoch, ResolvedRegex, Target, TargetEpoch};
use crate::coordinator::group::{Caller, Turn};
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::security::acl::{Operation, ResourceType};
use crate::util::pattern::compile;

/// Each of a group's expressions is compiled and run over all topics whenever the metadata changes.
const MAX_REGEXES: usize = 64;

pub fn sorted(mut topics: Vec<String>) -> Vec<String> {
    topics.sort();
    topics.dedup();
    topics
}

impl Consumer {
    pub fn check_regex(&self, regex: Option<&str>) -> Result<(), ApiError> {
        let Some(regex) = regex.filter(|regex| !self.regexes.contains_key(*regex)) else { return Ok(()) };
        let refuse = |reason: String| ErrorCode::INVALID_REGULAR_EXPRESSION.because(reason);
        if self.regexes.len() >= MAX_REGEXES {
            return Err(refuse(format!(
                "a group may subscribe with at most {MAX_REGEXES} regular expressions"
            )));
        }
        compile(regex)
            .map(drop)
            .map_err(|error| refuse(format!("the subscription is not a valid regular expression: {error}")))
    }

    pub(super) fn note_viewer(&mut self, id: &str, caller: Caller<'_>) {
        if self.viewers.get(id).is_none_or(|known| known.as_ref() != caller.limited) {
            self.viewers.insert(id.to_owned(), caller.limited.cloned());
            self.checked_image = Weak::new();
        }
    }

    fn topics_of<'a>(&'a self, member: &'a Member) -> impl Iterator<Item = &'a str> {
        let matched = member.profile.regex.as_ref().and_then(|regex| self.regexes.get(regex));
        member.profile.topics.iter().chain(matched.into_iter().flatten()).map(String::as_str)
    }

    pub fn subscribed_topics(&self) -> BTreeSet<&str> {
        let mut topics = BTreeSet::new();
        topics.extend(self.members.values().flat_map(|member| &member.profile.topics).map(String::as_str));
        topics.extend(self.regexes.values().flatten().map(String::as_str));
        topics
    }

    /// Raises the epoch if the members have changed, or the topics that they read have.
    pub(super) fn check_subscriptions(&mut self, have_members_changed: bool, turn: &mut Turn<'_>) {
        let is_new_image = self.checked_image.as_ptr() != Arc::as_ptr(turn.image);
        if !have_members_changed && !is_new_image {
            return;
        }
        self.checked_image = Arc::downgrade(turn.image);
        let have_matches_changed = self.resolve_regexes(is_new_image, turn);
        let topics = self.subscribed_topics().into_iter().filter_map(|name| turn.image.topics.get(name));
        let sizes: Vec<_> = topics.map(|topic| (topic.id, topic.partitions.len())).collect();
        let metadata_hash = FxBuildHasher.hash_one(sizes) as i64;
        if have_members_changed || have_matches_changed || metadata_hash != self.metadata_hash {
            let epoch = self.epoch.saturating_add(1);
            self.emit(Change::Epoch(Some(GroupEpoch { epoch, metadata_hash })), turn);
        }
    }

    fn resolve_regexes(&mut self, is_new_image: bool, turn: &mut Turn<'_>) -> bool {
        self.viewers
            .retain(|id, _| self.members.get(id).is_some_and(|member| member.profile.regex.is_some()));
        let wanted: BTreeSet<_> =
            self.members.values().filter_map(|member| member.profile.regex.as_ref()).collect();
        let unused = self.regexes.keys().filter(|regex| !wanted.contains(regex));
        let mut changes: Vec<_> = unused.map(|regex| Change::Regex(regex.clone(), None)).collect();
        for regex in wanted.into_iter().filter(|regex| is_new_image || !self.regexes.contains_key(*regex)) {
            let uses_it = |id: &String| self.members[id].profile.regex.as_ref() == Some(regex);
            let mut viewers: Vec<_> =
                self.viewers.iter().filter(|(id, _)| uses_it(id)).map(|(_, it)| it).collect();
            if viewers.is_empty() {
                continue;
            }
            viewers.dedup();
            let compiled = compile(regex).ok();
            let acls = &turn.image.acls;
            let matches = |name: &&Arc<str>| {
                let mut limited = viewers.iter().copied().flatten();
                compiled.as_ref().is_some_and(|it| it.is_match(name.as_bytes()))
                    && limited.all(|it| it.is_allowed(acls, Operation::Describe, ResourceType::Topic, name))
            };
            let topics: Vec<_> = turn.image.topics.keys().filter(matches).map(ToString::to_string).collect();
            if self.regexes.get(regex) != Some(&topics) {
                let resolved = ResolvedRegex { topics, version: 0, timestamp_ms: turn.wall_ms };
                changes.push(Change::Regex(regex.clone(), Some(resolved)));
            }
        }
        let has_changed = !changes.is_empty();
        changes.into_iter().for_each(|change| self.emit(change, turn));
        has_changed
    }

    /// The assignor that most members ask for.
    pub(super) fn assignor(&self) -> Assignor {
        let mut votes = BTreeMap::<_, usize>::new();
        for assignor in
            self.members.values().filter_map(|member| Assignor::named(member.profile.assignor.as_ref()?))
        {
            *votes.entry(assignor).or_default() += 1;
        }
        votes.into_iter().max_by_key(|(_, count)| *count).map_or(Assignor::Uniform, |(assignor, _)| assignor)
    }

    pub(super) fn update_target(&mut self, turn: &mut Turn<'_>) {
        if self.target_epoch >= self.epoch {
            return;
        }
        // Static members go by their instance id, so that a restart does not change their range.
        let mut members: Vec<_> = self.members.iter().collect();
        members
            .sort_by_key(|(_, member)| (member.profile.instance_id.is_none(), &member.profile.instance_id));
        let mut topics = BTreeMap::<&str, Vec<Subscriber>>::new();
        for (place, (_, member)) in members.iter().enumerate() {
            for name in self.topics_of(member) {
                let subscribers = topics.entry(name).or_default();
                if subscribers.last() != Some(&place) {
                    subscribers.push(place);
                }
            }
        }
        let known = topics
            .into_iter()
            .filter_map(|(name, subscribers)| Some((&**turn.image.topics.get(name)?, subscribers)));
        let before: Vec<_> = members.iter().map(|(_, member)| &member.target).collect();
        let after = self.assignor().assign(known, &before);
        let changed = members.iter().zip(after).filter(|((_, member), target)| member.target != *target);
        let mut changes: Vec<_> = changed
            .map(|((id, _), target)| {
                Change::Target((*id).clone(), Some(Target { topics: by_topic(&target) }))
            })
            .collect();
        changes
            .push(Change::TargetEpoch(Some(TargetEpoch { epoch: self.epoch, timestamp_ms: turn.wall_ms })));
        changes.into_iter().for_each(|change| self.emit(change, turn));
    }
}
