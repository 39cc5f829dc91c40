//! Share groups, and the changes of state that their coordinator asks of the partitions' leaders.

use super::*;
use crate::coordinator::group::PartitionStatus::{Deleting, Initialized, Initializing};
use crate::coordinator::group::{PartitionStatus, StateChange, StateChangeOutcome};
use crate::metadata::{ProtocolUpgrade, ProtocolVersion, Restore, TopicDeletion, TopicRestore};
use crate::protocol::wire::special_epoch::{JOIN, LEAVE};
use crate::protocol::wire::{
    AlterShareGroupOffsetsRequest, ShareGroupHeartbeatRequest, SharePartitionToAlter, ShareTopicToAlter,
};

const BY_SETTING: PartitionStatus = Initializing(Offset::NONE);

fn upgraded_broker() -> Broker {
    let mut broker = Broker::new(0);
    broker.change_metadata(ProtocolUpgrade {
        version: ProtocolVersion::SHARE_GROUPS,
    });
    broker
}

fn statuses(changes: &[StateChange]) -> Vec<(i32, PartitionStatus)> {
    changes
        .iter()
        .map(|change| (change.partition.index.0, change.status))
        .collect()
}

impl Broker {
    /// Sends a heartbeat that subscribes to the first topic, and returns the assigned partitions.
    fn share_heartbeat(&mut self, member_id: &str, member_epoch: i32) -> Result<Vec<i32>, ErrorCode> {
        let request = ShareGroupHeartbeatRequest {
            group_id: GROUP.to_owned(),
            member_id: member_id.to_owned(),
            member_epoch,
            rack_id: None,
            subscribed_topic_names: Some(vec![TOPICS[0].to_owned()]),
        };
        let response = self.run(|groups, context| groups.share_heartbeat(&request, caller(1), context));
        let topics = response
            .map_err(|error| error.code)?
            .assignment
            .unwrap_or_default()
            .topic_partitions;
        Ok(topics.into_iter().flat_map(|topic| topic.partitions).collect())
    }

    /// Has the leaders give the same answer to `changes`, and returns the next round.
    fn answer(&mut self, changes: &[StateChange], outcome: StateChangeOutcome) -> Vec<StateChange> {
        let answers = changes.iter().map(|&change| (change, outcome)).collect();
        self.run(|groups, context| groups.next_share_changes(GROUP, answers, context))
    }

    fn commit_changes(&mut self, changes: &[StateChange]) -> Vec<StateChange> {
        self.answer(changes, StateChangeOutcome::Committed)
    }

    fn pending(&mut self) -> Vec<StateChange> {
        self.commit_changes(&[])
    }

    fn settle(&mut self) {
        let changes = self.pending();
        assert_eq!(self.commit_changes(&changes), []);
    }

    fn reset(&mut self, partition_index: i32, offset: i64) {
        let partitions = vec![SharePartitionToAlter {
            partition_index,
            start_offset: Offset(offset),
        }];
        let request = AlterShareGroupOffsetsRequest {
            group_id: GROUP.to_owned(),
            topics: vec![ShareTopicToAlter {
                topic_name: TOPICS[0].to_owned(),
                partitions,
            }],
        };
        self.run(|groups, context| groups.alter_share_offsets(&request, context))
            .unwrap();
    }

    fn delete_share_group(&mut self) {
        self.run(|groups, context| groups.delete_group(GROUP, context))
            .unwrap();
    }

    /// Compacts the log and loads it again. Returns whether the new coordinator asks for a task to send changes.
    fn reload(&mut self) -> bool {
        self.compact(0..self.log.len(), true);
        self.restart();
        self.run(|groups, context| groups.tick(context) && !context.groups_to_sync.is_empty())
    }
}

#[test]
fn a_partition_is_assigned_only_once_its_leader_has_the_state() {
    let mut broker = upgraded_broker();
    assert_eq!(broker.share_heartbeat("m", JOIN), Ok(vec![]));
    let changes = broker.pending();
    assert_eq!(statuses(&changes), [(0, BY_SETTING), (1, BY_SETTING)]);
    assert_eq!(broker.commit_changes(&changes[1..]), changes[..1]);
    assert_eq!(broker.share_heartbeat("m", JOIN), Ok(vec![1]));

    assert!(broker.reload());

    assert_eq!(statuses(&broker.pending()), [(0, BY_SETTING), (1, Initialized)]);
    broker.settle();
    assert_eq!(broker.share_heartbeat("m", JOIN), Ok(vec![0, 1]));
}

#[test]
fn only_a_partition_that_was_added_later_starts_at_its_first_record() {
    let mut broker = upgraded_broker();
    broker.reset(0, 7);
    broker.add_partition(0);
    broker.reload();
    broker.share_heartbeat("m", JOIN).unwrap();
    assert_eq!(
        statuses(&broker.pending()),
        [
            (0, Initializing(Offset(7))),
            (1, BY_SETTING),
            (2, Initializing(Offset(0)))
        ]
    );
}

#[test]
fn a_deleted_group_is_gone_at_once_and_is_forgotten_when_its_leaders_have_deleted_its_state() {
    let mut broker = upgraded_broker();
    broker.reset(1, 7);
    broker.delete_share_group();

    assert!(broker.reload());

    assert_eq!(broker.coordinator.list().count(), 0);
    assert_eq!(statuses(&broker.pending()), [(1, Deleting)]);
    broker.settle();
    assert_eq!(broker.coordinator.bytes(), 0);
    broker.reload();
    assert_eq!(broker.log.concat().len(), 0);
}

#[test]
fn a_member_that_joins_during_a_restore_gets_its_partitions_when_that_ends() {
    let restore = |finished_ms| TopicRestore {
        id: topic_id(0),
        restore: Restore {
            backup_id: "backup".to_owned(),
            source_id: topic_id(1),
            stored_since_ms: 0,
            finished_ms,
        },
    };
    let mut broker = upgraded_broker();
    broker.change_metadata(restore(None));
    broker.reset(0, 7);
    broker.reset(1, 7);
    broker.settle();
    assert_eq!(broker.share_heartbeat("m", JOIN), Ok(vec![]));

    broker.change_metadata(restore(Some(0)));

    assert_eq!(broker.share_heartbeat("m", JOIN), Ok(vec![0, 1]));
}

#[test]
fn a_late_answer_does_not_complete_a_later_change() {
    let mut broker = upgraded_broker();
    broker.reset(0, 7);
    let first = broker.pending();
    broker.delete_share_group();
    let second = broker.commit_changes(&first);
    broker.share_heartbeat("m", JOIN).unwrap();
    let third = broker.commit_changes(&second);

    assert_eq!(statuses(&second), [(0, Deleting)]);
    assert_eq!(statuses(&third), [(0, BY_SETTING), (1, BY_SETTING)]);
    assert!(first[0].state_epoch < second[0].state_epoch && second[0].state_epoch < third[0].state_epoch);
}

#[test]
fn a_state_that_is_left_from_a_later_clock_is_replaced() {
    let mut broker = upgraded_broker();
    broker.reset(0, 7);
    let changes = broker.pending();
    let retried = broker.answer(&changes, StateChangeOutcome::Fenced { state_epoch: 1 << 60 });
    assert_eq!(statuses(&retried), statuses(&changes));
    assert!(retried[0].state_epoch > 1 << 60);
}

#[test]
fn members_keep_their_partitions_across_a_load_and_silent_ones_are_removed() {
    let mut broker = upgraded_broker();
    broker.share_heartbeat("b", JOIN).unwrap();
    broker.settle();
    for id in ["b", "left", "a", "b"] {
        broker.share_heartbeat(id, JOIN).unwrap();
    }
    broker.share_heartbeat("left", LEAVE).unwrap();
    let assigned = ["a", "b"].map(|id| broker.share_heartbeat(id, JOIN).unwrap());
    let described = broker.coordinator.describe_share(GROUP, &broker.image);

    broker.reload();

    assert_eq!(
        ["a", "b"].map(|id| broker.share_heartbeat(id, JOIN).unwrap()),
        assigned
    );
    assert_eq!(broker.coordinator.describe_share(GROUP, &broker.image), described);
    broker.advance_clock(44_999);
    assert_eq!(broker.share_heartbeat("a", JOIN).unwrap().len(), 1);
    broker.advance_clock(1);
    assert_eq!(broker.share_heartbeat("a", JOIN), Ok(vec![0, 1]));
    assert_eq!(broker.share_heartbeat("b", 1), Err(ErrorCode::UNKNOWN_MEMBER_ID));
}

#[test]
fn an_empty_group_never_expires_but_forgets_a_deleted_topic() {
    let mut broker = upgraded_broker();
    broker.reset(0, 7);
    broker.settle();
    let bytes = broker.coordinator.bytes();
    broker.change_metadata(TopicDeletion { id: topic_id(0) });
    broker.advance_clock(2 * RETENTION_MS);
    broker.sweep(Sweep::Expired);
    assert_eq!(broker.coordinator.list().count(), 1);
    assert!(broker.coordinator.bytes() < bytes);
}

#[test]
fn a_refused_join_leaves_nothing_behind() {
    let mut short_of_memory = upgraded_broker();
    short_of_memory.settings.group_memory_bytes = 1024;
    for (mut broker, code) in [
        (short_of_memory, ErrorCode::GROUP_MAX_SIZE_REACHED),
        (Broker::new(0), ErrorCode::COORDINATOR_NOT_AVAILABLE),
    ] {
        assert_eq!(broker.share_heartbeat("m", JOIN), Err(code));
        assert_eq!((broker.coordinator.bytes(), broker.log.len()), (0, 0));
    }
}

#[test]
fn a_partition_without_room_fails_heartbeats_until_its_leader_has_the_state() {
    let mut broker = upgraded_broker();
    broker.share_heartbeat("m", JOIN).unwrap();
    let changes = broker.pending();
    broker.commit_changes(&changes[..1]);
    assert_eq!(
        broker.answer(&changes[1..], StateChangeOutcome::Full),
        changes[1..]
    );
    let records = broker.log.len();
    broker.answer(&changes[1..], StateChangeOutcome::Full);

    for id in ["m", "new"] {
        assert_eq!(
            broker.share_heartbeat(id, JOIN),
            Err(ErrorCode::GROUP_MAX_SIZE_REACHED)
        );
    }
    assert_eq!(broker.log.len(), records);
    broker.settle();
    assert_eq!(broker.share_heartbeat("m", JOIN), Ok(vec![0, 1]));
}
