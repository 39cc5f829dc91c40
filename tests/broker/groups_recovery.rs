//! Groups and offsets after a kill, a change in the number of shards, and compaction.

use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn a_classic_group_carries_on_after_a_kill() {
    let mut node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let (mut leader, mut other) = group.worker().with(group.static_worker("b"));
    node.crash_and_reconnect(&mut group, 1);
    (leader.connection, other.connection) = (group.connect(), group.connect());
    assert_eq!((leader.heartbeat(), other.sync(&[])), (OK, Ok(bytes("second"))));
    assert_eq!(group.static_worker("b").join().generation_id, 2);
    assert_eq!(other.heartbeat(), ErrorCode::FENCED_INSTANCE_ID);
}

#[test]
fn a_static_member_that_took_over_during_a_rebalance_keeps_its_place_after_a_kill() {
    for has_left in [false, true] {
        let mut node = Node::for_groups(1, &[]);
        let mut group = node.group();
        let (mut leader, mut old) = group.worker().with(group.static_worker("b"));
        if has_left {
            assert_eq!(old.leave(), OK);
        } else {
            leader.start_join();
            old.wait_for_rebalance();
        }
        let mut new = group.static_worker("b");
        new.start_join();
        if has_left {
            wait_for("the successor", || {
                (group.describe().members.len() == 2).then_some(())
            });
            leader.start_join();
        }
        leader.finish_join();
        new.finish_join();

        node.crash_and_reconnect(&mut group, 1);
        for member in [&mut leader, &mut old, &mut new] {
            member.connection = group.connect();
        }
        assert_eq!(
            old.heartbeat(),
            ErrorCode::FENCED_INSTANCE_ID,
            "has left: {has_left}"
        );
        new.start_join();
        leader.start_join();
        assert_eq!(
            new.finish_join().generation_id,
            leader.finish_join().generation_id
        );
    }
}

#[test]
fn a_member_that_does_not_return_after_a_kill_times_out() {
    let mut node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(1, &[]);
    let mut member = group.worker();
    member.request.session_timeout_ms = 1000;
    assert_eq!(group.commit_as(member.alone().identity(), &topic, 1), OK);
    node.crash_and_reconnect(&mut group, 1);
    group.wait_for_status("classic Empty");
}

#[test]
fn a_handover_between_consumers_carries_on_after_a_kill() {
    let mut node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(2, &[]);
    let [mut first, mut second] = [(); 2].map(|()| group.consumer(&[&topic]).joined());
    first.heartbeat();
    node.crash_and_reconnect(&mut group, 1);
    (first.connection, second.connection) = (group.connect(), group.connect());
    second.heartbeat();
    assert_eq!(second.owned(&topic).len(), 0);
    let kept = first.owned(&topic);
    group.settle(&mut [&mut first, &mut second]);
    assert_eq!(
        (second.owned(&topic), first.owned(&topic)),
        (vec![1 - kept[0]], kept)
    );
}

#[test]
fn offsets_follow_their_groups_when_the_number_of_shards_changes() {
    let mut node = Node::for_groups(1, &[]);
    let topic = node.topic(1, &[]);
    let ids = ["a", "b", "c", "d"];
    for shards in [2, 1] {
        for (id, offset) in ids.iter().zip(shards * 10..) {
            node.group_named(id).commit(&topic, &[(0, offset)]);
        }
        node.crash_and_reconnect(&mut node.group(), shards as usize);
        for (id, offset) in ids.iter().zip(shards * 10..) {
            assert_eq!(
                node.group_named(id).offsets(&topic),
                [(0, offset)],
                "{id} on {shards} shards"
            );
        }
    }
}

#[test]
fn what_was_deleted_stays_deleted_after_a_kill() {
    let mut node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let mut deleted = node.group();
    let topic = node.topic(2, &[]);
    let gone = node.topic(1, &[]);
    group.commit(&topic, &[(0, 1), (1, 2)]);
    group.commit(&gone, &[(0, 3)]);
    deleted.commit(&topic, &[(0, 4)]);
    deleted.consumer(&[&topic]).joined().leave(special_epoch::LEAVE);
    assert_eq!(
        (group.delete_offsets(&topic, &[0]), deleted.delete()),
        (Ok(vec![OK]), OK)
    );
    assert_eq!(node.connect().delete(None, gone.id).error_code, OK);

    node.crash_and_reconnect(&mut group, 1);
    assert_eq!(
        node.connect()
            .create(NewTopic {
                name: gone.name.clone(),
                ..new_topic(1, &[])
            })
            .error_code,
        OK
    );
    assert_eq!(
        (group.offsets(&topic), group.offsets(&gone)),
        (vec![(1, 2)], vec![])
    );
    assert_eq!(node.group_named(&deleted.id).status(), "absent");
}

#[test]
fn a_group_is_loaded_from_a_compacted_log() {
    let settings = [
        "offsets.topic.num.partitions=1",
        "offsets.topic.segment.bytes=1048576",
        "log.cleaner.backoff.ms=50",
    ];
    let mut node = Node::for_groups(1, &settings);
    let mut group = node.group();
    let topic = node.topic(2, &[]);
    group.commit(&topic, &[(1, 7)]);
    // The group first changes its protocol and its members, so that compaction has outdated records to remove.
    assert_eq!(group.classic_consumer(&topic).owning(&topic, &[0, 1]).leave(), OK);
    let [mut leaver, mut member] = [(); 2].map(|()| group.consumer(&[&topic]).joined());
    leaver.leave(special_epoch::LEAVE);
    member.wait_to_own(&topic, &[0, 1]);
    let mut request = group.commit_request(&topic, &[(0, 8); 100]);
    request.topics[0]
        .partitions
        .iter_mut()
        .for_each(|of| of.committed_metadata = Some("m".repeat(4096)));
    (request.member_id, request.generation_id_or_member_epoch) =
        (member.identity().0.into(), member.identity().1);
    for _ in 0..4 {
        assert_eq!(group.commit_in(9, &request), [OK; 100]);
    }
    let id = group.connection.describe(OFFSETS_TOPIC).topic_id;
    let mut log = node.partition(
        &Topic {
            name: OFFSETS_TOPIC.into(),
            id,
        },
        0,
    );
    wait_for("compaction", || (log.offsets().len() < 300).then_some(()));

    let before = group.describe_consumers();
    node.crash_and_reconnect(&mut group, 1);
    assert_eq!(
        (group.describe_consumers(), group.offsets(&topic)),
        (before, vec![(0, 8), (1, 7)])
    );
}
