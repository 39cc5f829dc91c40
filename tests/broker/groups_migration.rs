//! Groups that move between the classic protocol and the consumer protocol, while empty or while they have members.

use raudal::protocol::wire::special_epoch::{JOIN, LEAVE};
use raudal::protocol::wire::*;

use crate::support::*;

/// Upgrades a group whose classic member has both partitions of `topic`, until each member has one.
fn mixed(group: &mut Group, topic: &Topic) -> (ClassicMember, ConsumerMember) {
    let mut classic = group.classic_consumer(topic).owning(topic, &[0, 1]);
    assert_eq!(group.commit_as(classic.identity(), topic, 7), OK);
    let mut modern = group.consumer(&[topic]).joined();
    assert_eq!(
        (modern.owned(topic), group.status()),
        (vec![], "consumer Reconciling".into())
    );

    classic.wait_for_rebalance();
    classic.subscribe(topic, &[]);
    let joined = classic.join();
    assert_eq!(
        (joined.generation_id, &*joined.leader, joined.members),
        (modern.identity().1, "", vec![])
    );
    let kept = classic.sync_partitions();
    group.settle(&mut [&mut modern]);
    assert_eq!(sorted([kept, modern.owned(topic)]), [[0], [1]]);
    (classic, modern)
}

#[test]
fn an_empty_group_changes_protocol_and_keeps_its_offsets() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(1, &[]);
    group.commit(&topic, &[(0, 7)]);
    for _ in 0..2 {
        let mut modern = group.consumer(&[&topic]).joined();
        assert_eq!(
            (group.status(), group.offsets(&topic)),
            ("consumer Stable".into(), vec![(0, 7)])
        );
        modern.leave(LEAVE);
        let mut classic = group.classic_consumer(&topic).owning(&topic, &[0]);
        assert_eq!(
            (group.status(), group.offsets(&topic)),
            ("classic Stable".into(), vec![(0, 7)])
        );
        assert_eq!(classic.leave(), OK);
    }
}

#[test]
fn members_of_both_protocols_share_a_group_and_its_offsets() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(2, &[]);
    let (mut classic, mut modern) = mixed(&mut group, &topic);
    assert_eq!((classic.heartbeat(), group.offsets(&topic)), (OK, vec![(0, 7)]));
    assert_eq!(
        sorted(
            group
                .describe_consumers()
                .members
                .iter()
                .map(|member| member.member_type)
        ),
        [0, 1]
    );
    assert_eq!(group.commit_as(classic.identity(), &topic, 8), OK);
    assert_eq!(
        group.commit_as((&classic.id(), 99), &topic, 9),
        ErrorCode::ILLEGAL_GENERATION
    );

    assert_eq!(classic.leave(), OK);
    modern.wait_to_own(&topic, &[0, 1]);
    assert_eq!(group.offsets(&topic), [(0, 8)]);
}

#[test]
fn a_group_turns_classic_again_when_its_last_new_member_leaves() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(2, &[]);
    let (mut classic, mut modern) = mixed(&mut group, &topic);
    modern.leave(LEAVE);
    classic.wait_for_rebalance();
    let generation = classic.generation;
    let joined = classic.join();
    assert_eq!(
        (joined.leader, joined.generation_id),
        (classic.id(), generation + 1)
    );
    assert_eq!(classic.sync(&[]), Ok(bytes("")));
    assert_eq!(
        (group.status(), group.offsets(&topic)),
        ("classic Stable".into(), vec![(0, 7)])
    );
}

#[test]
fn a_mixed_group_survives_a_kill() {
    let mut node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(2, &[]);
    let (mut classic, mut modern) = mixed(&mut group, &topic);
    node.crash_and_reconnect(&mut group, 1);
    (classic.connection, modern.connection) = (group.connect(), group.connect());
    assert_eq!(
        (classic.heartbeat(), modern.heartbeat().member_epoch),
        (OK, classic.generation)
    );
    assert_eq!(
        sorted([classic.sync_partitions(), modern.owned(&topic)]),
        [[0], [1]]
    );
}

#[test]
fn a_cooperative_classic_member_keeps_a_partition_until_it_joins_without_it() {
    let node = Node::for_groups(1, &[]);
    let group = node.group();
    let topic = node.topic(2, &[]);
    let mut classic = group.classic_consumer(&topic).owning(&topic, &[0, 1]);
    let mut modern = group.consumer(&[&topic]).joined();
    classic.subscribe(&topic, &[0, 1]);
    classic.join();
    let kept = classic.sync_partitions();
    modern.heartbeat();
    assert_eq!((kept.len(), modern.owned(&topic)), (1, vec![]));
    classic.subscribe(&topic, &kept);
    classic.join();
    modern.wait_to_own(&topic, &[1 - kept[0]]);
}

#[test]
fn a_classic_consumer_joins_a_working_consumer_group() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(2, &[]);
    let mut modern = group.consumer(&[&topic]).joined();
    let mut classic = group.classic_consumer(&topic);
    classic.join();
    assert_eq!(classic.sync_partitions().len(), 0);
    modern.heartbeat();
    modern.heartbeat();
    classic.wait_for_rebalance();
    classic.join();
    assert_eq!(
        sorted([classic.sync_partitions(), modern.owned(&topic)]),
        [[0], [1]]
    );
    assert_eq!(group.status(), "consumer Stable");
}

#[test]
fn a_static_member_that_changes_protocol_takes_its_former_selfs_place() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(2, &[]);
    let [before, mut after] = [(); 2].map(|()| group.static_worker("a")).map(|mut member| {
        member.subscribe(&topic, &[]);
        member
    });
    before.owning(&topic, &[0, 1]);
    let mut modern = group.static_consumer(&topic, "a").joined();
    assert_eq!(
        (modern.owned(&topic), group.describe_consumers().members.len()),
        (vec![0, 1], 1)
    );
    modern.leave(special_epoch::LEAVE_STATIC);
    after.join();
    after.wait_for_rebalance();
    let joined = after.join();
    assert_eq!((joined.leader, joined.members.len()), (after.id(), 1));
}

#[test]
fn workers_and_consumers_cannot_share_a_group() {
    let node = Node::for_groups(1, &[]);
    let workers = node.group();
    let consumers = node.group();
    let mut worker = workers.worker().alone();
    let _consumer = consumers.consumer(&[]).joined();
    assert_eq!(
        workers.consumer(&[]).error_at(JOIN),
        ErrorCode::GROUP_ID_NOT_FOUND
    );
    assert_eq!(
        consumers.worker().try_join().error_code,
        ErrorCode::INCONSISTENT_GROUP_PROTOCOL
    );
    assert_eq!(worker.heartbeat(), OK);
}
