//! Tests which partition stores a group's offsets, and how long the offsets are kept.

use std::sync::Arc;

use super::members::{Kind, Member};
use super::{Broker, GROUP, RETENTION_MS, SESSION_MS, caller, commit_request, topic_id};
use crate::coordinator::state_machine::{CoordinatorStateMachine, Sweep, partition_for};
use crate::metadata::{TopicCreation, TopicDeletion};
use crate::protocol::ids::Uuid;
use crate::protocol::wire::{ConsumerGroupHeartbeatRequest, ErrorCode};

impl Broker {
    /// Creates a broker with offset 7 committed for partition 0 of the first two topics.
    fn with_offsets() -> Self {
        let mut broker = Self::new(0);
        (0..2).for_each(|topic| {
            assert_eq!(
                broker.commit(&commit_request("", -1, (topic, 0), 7)),
                ErrorCode::NONE
            )
        });
        broker
    }

    /// Advances the clock, removes expired offsets, and returns the topics that still have offsets.
    fn kept_after(&mut self, millis: i64) -> Vec<usize> {
        self.now_ms += millis;
        self.sweep(Sweep::Expired);
        self.offsets().into_iter().map(|((topic, _), _)| topic).collect()
    }

    /// Creates a broker on which a member subscribed to the first topic for the retention time without committing, and
    /// then died.
    fn after_idle_reader(kind: Kind) -> Self {
        let mut broker = Self::with_offsets();
        Member::new(kind, Some("idle".to_owned()), [0].into()).send(&mut broker);
        assert_eq!(broker.kept_after(RETENTION_MS), [0]);
        broker.advance_clock(SESSION_MS.into());
        broker
    }
}

#[test]
fn a_group_is_placed_by_javas_hash_of_its_id() {
    // The hashes are 99162322, -862545276, `i32::MIN`, 1772899 (from a surrogate pair) and 0.
    let placed =
        ["hello", "Hello World", "polygenelubricants", "\u{1f600}", ""].map(|id| partition_for(id, 50).0);
    assert_eq!(placed, [22, 26, 0, 49, 0]);
}

#[test]
fn without_members_an_offset_expires_by_its_last_commit_and_the_group_goes_with_the_last() {
    let mut broker = Broker::with_offsets();
    assert_eq!(broker.kept_after(RETENTION_MS - 1), [0, 1]);
    broker.commit(&commit_request("", -1, (1, 0), 8));
    assert_eq!(broker.kept_after(1), [1]);
    assert!(broker.kept_after(RETENTION_MS).is_empty());
    assert_eq!(broker.coordinator.list().count(), 0);
}

#[test]
fn an_offset_outlasts_its_last_reader_by_the_retention_time_also_across_a_restart() {
    for kind in [Kind::Eager, Kind::Consumer] {
        let mut broker = Broker::after_idle_reader(kind);
        broker.restart();
        assert_eq!(broker.kept_after(RETENTION_MS - 1), [0]);
        assert!(broker.kept_after(1).is_empty());
    }
}

#[test]
fn an_offset_does_not_expire_while_its_group_changes_protocol() {
    let mut broker = Broker::after_idle_reader(Kind::Consumer);
    Member::new(Kind::Eager, None, [0].into()).send(&mut broker);
    assert_eq!(broker.kept_after(1), [0]);
}

#[test]
fn a_join_by_the_other_protocol_that_is_never_completed_does_not_expire_the_offsets() {
    let mut broker = Broker::after_idle_reader(Kind::Consumer);
    Member::new(Kind::Eager, None, [0].into()).send(&mut broker);
    broker.restart();
    assert_eq!(broker.kept_after(RETENTION_MS - 1), [0]);
    assert!(broker.kept_after(1).is_empty());
}

#[test]
fn a_refused_regular_expression_leaves_a_classic_group_as_it_was() {
    let mut broker = Broker::after_idle_reader(Kind::Eager);
    let request = ConsumerGroupHeartbeatRequest {
        group_id: GROUP.to_owned(),
        subscribed_topic_regex: Some("[".to_owned()),
        ..Default::default()
    };
    let refusal = broker.run(|groups, context| groups.consumer_heartbeat(&request, caller(1), context));
    assert_eq!(refusal.unwrap_err().code, ErrorCode::INVALID_REGULAR_EXPRESSION);
    assert_eq!(broker.kept_after(1), [0]);
}

#[test]
fn a_new_topic_of_the_same_name_does_not_inherit_offsets() {
    let mut broker = Broker::with_offsets();
    let bytes = broker.coordinator.bytes();
    broker.change_metadata(TopicDeletion { id: topic_id(0) });
    broker.change_metadata(TopicCreation::new(Uuid([9; 16]), "a", &Default::default()));
    assert_eq!(broker.offsets(), [((1, 0), 7)]);
    broker.sweep(Sweep::DeletedTopics);
    assert!(broker.coordinator.bytes() < bytes);
}

#[test]
fn deleting_a_topic_visits_only_the_groups_that_have_offsets_in_it() {
    let mut broker = Broker::with_offsets();
    for number in 0..100 {
        let mut request = commit_request("", -1, (1, 0), 7);
        request.group_id = format!("other-{number}");
        assert_eq!(broker.commit(&request), ErrorCode::NONE);
    }
    broker.restart();
    broker.change_metadata(TopicDeletion { id: topic_id(0) });
    let batches_before = broker.log.len();
    let mut visited: Vec<Arc<str>> = Vec::new();
    while let Some(id) = broker.run(|coordinator, context| {
        coordinator.sweep(Sweep::DeletedTopic("a"), visited.last().map(|id| &**id), context)
    }) {
        visited.push(id);
    }
    assert_eq!(visited, [GROUP.into()]);
    assert_eq!(broker.log.len(), batches_before + 1);
    assert!(!broker.coordinator.has_state_for_topic("a") && broker.coordinator.has_state_for_topic("b"));
}

#[test]
fn a_small_commit_cannot_make_gigabytes_of_records() {
    let mut broker = Broker::new(0);
    let mut request = commit_request("", -1, (0, 0), 7);
    request.group_id = "g".repeat(32_000);
    request.topics[0].partitions = vec![request.topics[0].partitions[0].clone(); 4000];
    assert_eq!(
        (broker.commit(&request), broker.log.len()),
        (ErrorCode::INVALID_COMMIT_OFFSET_SIZE, 0)
    );
}
