//! ShareFetch and ShareAcknowledge on one node: locks, sessions, waiting, and logs with gaps.

use raudal::protocol::batch::Compression;
use raudal::protocol::wire::acknowledge_type::*;
use raudal::protocol::wire::share_session_epoch::{CLOSE, OPEN};
use raudal::protocol::wire::*;

use crate::support::*;

const ONE_GROUP_COORDINATOR: &str = "offsets.topic.num.partitions=1";

/// Starts a node with a partition that holds one batch of each of these sizes, and a group with these settings.
fn start(batch_sizes: &[usize], settings: &[(&str, &str)]) -> (Node, Partition, Group) {
    let node = Node::for_groups(
        1,
        &[
            ONE_GROUP_COORDINATOR,
            "group.share.min.record.lock.duration.ms=1000",
        ],
    );
    let mut partition = node.new_partition(&[]);
    for &size in batch_sizes {
        partition.append(&batch(&vec!["job"; size]));
    }
    let group = node.queue(&partition.topic, settings);
    (node, partition, group)
}

fn consumer(node: &Node, group: &Group, partition: &Partition) -> ShareConsumer {
    group.share_consumer(node.partition(&partition.topic, partition.index))
}

#[test]
fn members_share_a_partition_and_get_only_the_batches_of_their_records() {
    let (node, partition, mut group) = start(&[3, 3, 3], &[]);
    let [mut first, mut second] = [(); 2].map(|()| consumer(&node, &group, &partition));
    first.request.share_acquire_mode = share_acquire_mode::BATCH_OPTIMIZED;
    assert_eq!(first.take(1), [(0, 2, 1)]);
    second.request.max_records = 2;
    let fetched = second.fetch();
    assert_eq!(
        (acquired(&fetched), base_offsets(second.batches(&fetched))),
        (vec![(3, 4, 1)], vec![3])
    );

    assert_eq!(
        second.acknowledge(&[(2, 3, ACCEPT)]),
        ErrorCode::INVALID_RECORD_STATE
    );
    assert_eq!(second.acknowledge(&[(3, 3, REJECT), (4, 4, ACCEPT)]), OK);
    first.piggyback(&[(0, 0, ACCEPT), (1, 1, RELEASE), (2, 2, ACCEPT)]);
    assert_eq!(first.take(500), [(1, 1, 2), (5, 8, 1)]);
    assert_eq!(second.take(500), []);
    assert_eq!(group.share_offsets(), [(0, 1, 5)]);
}

#[test]
fn a_fetch_keeps_to_its_bytes_and_sends_large_batches_from_the_file() {
    let (mut node, mut partition, group) = start(&[], &[]);
    let large = bulky_batch(100_000);
    (0..4).for_each(|_| _ = partition.append(&large));
    // After a restart the batches are in the file, and have yet to be verified.
    node.restart(Stop::Terminate);
    let mut consumer = consumer(&node, &group, &partition);
    consumer.request.max_bytes = 1;
    assert_eq!(consumer.take(500), [(0, 0, 1)]);
    consumer.request.max_bytes = 250_000;
    let fetched = consumer.fetch();
    assert_eq!(base_offsets(consumer.batches(&fetched)), [1, 2]);
    drop(consumer);
    node.stop(Stop::Terminate);
    assert_eq!(node.total("sendfile_bytes"), 3 * large.len());
}

#[test]
fn an_expired_lock_wakes_a_waiting_member_until_the_deliveries_are_used_up() {
    const DURATION: &str = "share.record.lock.duration.ms";
    let (node, partition, mut group) =
        start(&[2], &[(DURATION, "60000"), ("share.delivery.count.limit", "2")]);
    // A renewal gives the lock the duration that the group has then, so only this record's lock is short.
    let shorten_first_lock = |group: &mut Group, holder: &mut ShareConsumer| {
        group.set(DURATION, "1000");
        assert_eq!(holder.acknowledge(&[(0, 0, RENEW)]), OK);
        group.set(DURATION, "60000");
    };
    let [mut slow, mut other] = [(); 2].map(|()| consumer(&node, &group, &partition));
    assert_eq!(slow.take(2), [(0, 1, 1)]);
    shorten_first_lock(&mut group, &mut slow);
    assert_eq!(other.wait_and_take(500), [(0, 0, 2)]);
    assert_eq!(
        slow.acknowledge(&[(0, 0, ACCEPT)]),
        ErrorCode::INVALID_RECORD_STATE
    );

    shorten_first_lock(&mut group, &mut other);
    wait_for("the record to be given up", || {
        (group.share_offsets() == [(0, 1, 1)]).then_some(())
    });
    assert_eq!(slow.acknowledge(&[(1, 1, ACCEPT)]), OK);
}

#[test]
fn closing_a_session_or_its_connection_releases_its_records() {
    let (node, partition, group) = start(&[2], &[("share.record.lock.duration.ms", "60000")]);
    let [mut first, mut second, mut third] = [(); 3].map(|()| consumer(&node, &group, &partition));
    assert_eq!(first.take(2), [(0, 1, 1)]);
    first.request.share_session_epoch = CLOSE;
    assert_eq!(first.acknowledge(&[(0, 0, ACCEPT)]), OK);
    first.request.share_session_epoch = 2;
    assert_eq!(first.acknowledge(&[]), ErrorCode::SHARE_SESSION_NOT_FOUND);
    assert_eq!(second.take(2), [(1, 1, 2)]);

    // A session that is opened again on another connection keeps its records when the old connection closes.
    let mut moved = consumer(&node, &group, &partition);
    moved.request.member_id = second.request.member_id.clone();
    assert_eq!(moved.take(2), []);
    second
        .partition
        .connection
        .stream
        .shutdown(std::net::Shutdown::Write)
        .unwrap();
    second.partition.connection.assert_closed("the old connection");
    assert_eq!(third.take(2), []);
    drop(moved);
    assert_eq!(third.wait_and_take(2), [(1, 1, 3)]);
}

#[test]
fn sessions_are_numbered_and_limited() {
    let node = Node::for_groups(1, &[ONE_GROUP_COORDINATOR, "group.share.max.share.sessions=1"]);
    let partition = node.new_partition(&[]);
    let group = node.queue(&partition.topic, &[]);
    let [mut first, mut second] = [(); 2].map(|()| consumer(&node, &group, &partition));
    let error_of = |consumer: &mut ShareConsumer, share_session_epoch| {
        let request = ShareFetchRequest {
            share_session_epoch,
            ..consumer.request.clone()
        };
        consumer.partition.connection.call(&request).error_code
    };
    assert_eq!(error_of(&mut first, 1), ErrorCode::SHARE_SESSION_NOT_FOUND);
    assert_eq!(
        [OPEN, 1, OPEN, 1].map(|epoch| error_of(&mut first, epoch)),
        [OK; 4]
    );
    assert_eq!(error_of(&mut first, 1), ErrorCode::INVALID_SHARE_SESSION_EPOCH);
    assert_eq!(
        error_of(&mut second, OPEN),
        ErrorCode::SHARE_SESSION_LIMIT_REACHED
    );
    assert_eq!(error_of(&mut first, CLOSE), OK);
    assert_eq!(error_of(&mut second, OPEN), OK);
}

#[test]
fn a_group_that_has_all_the_sessions_loses_one_to_another_group_and_keeps_its_records() {
    let node = Node::for_groups(1, &[ONE_GROUP_COORDINATOR, "group.share.max.share.sessions=2"]);
    let mut partition = node.new_partition(&[]);
    partition.append(&batch(&["a", "b"]));
    let [greedy, other] =
        [(); 2].map(|()| node.queue(&partition.topic, &[("share.record.lock.duration.ms", "60000")]));
    let mut holders = [(); 2].map(|()| consumer(&node, &greedy, &partition));
    assert_eq!(
        holders.each_mut().map(|it| it.take(1)),
        [[(0, 0, 1)], [(1, 1, 1)]]
    );

    let mut newcomer = consumer(&node, &other, &partition);
    assert_eq!(newcomer.take(2), [(0, 1, 1)]);

    let codes = holders.each_mut().map(|it| it.acknowledge(&[]));
    assert!(codes.contains(&ErrorCode::SHARE_SESSION_NOT_FOUND));
    assert_eq!(holders[usize::from(codes[1] == OK)].take(2), []);
}

#[test]
fn each_entry_of_a_partition_that_is_named_twice_gets_its_own_result() {
    let (node, partition, group) = start(&[1], &[]);
    let mut consumer = consumer(&node, &group, &partition);
    assert_eq!(consumer.take(1), [(0, 0, 1)]);
    let mut request = consumer.acknowledge_request(&[(0, 0, ACCEPT)]);
    request
        .topics
        .extend(share_topics(&partition.topic, 0, &[(0, 0, REJECT)]));
    let topics = consumer.partition.connection.call(&request).responses;
    assert_eq!(
        Vec::from_iter(topics.iter().map(|topic| topic.partitions[0].error_code)),
        [OK, ErrorCode::INVALID_RECORD_STATE]
    );
}

#[test]
fn waiting_members_are_served_in_the_order_of_their_arrival() {
    let (node, mut partition, group) = start(&[], &[]);
    let mut consumers = [(); 6].map(|()| consumer(&node, &group, &partition));
    let wait = |consumer: &mut ShareConsumer, partition: &mut Partition| {
        consumer.partition.connection.assert_serves();
        (consumer.request.max_wait_ms, consumer.request.max_records) = (FOREVER_MS, 1);
        consumer.send_fetch();
        (0..2).for_each(|_| partition.connection.assert_serves());
    };
    consumers
        .iter_mut()
        .for_each(|consumer| wait(consumer, &mut partition));
    let [gone, mut consumers @ ..] = consumers;
    drop(gone);
    (0..2).for_each(|_| partition.connection.assert_serves());
    for round in 0..2 {
        for (index, consumer) in (0..).zip(&mut consumers) {
            let offset = partition.append(&batch(&["job"]));
            assert_eq!(
                (offset, acquired(&consumer.receive_fetch())),
                (5 * round + index, vec![(offset, offset, 1)])
            );
            wait(consumer, &mut partition);
        }
    }
    partition.append(&batch(&["job"; 5]));
    for (offset, consumer) in (10..).zip(&mut consumers) {
        assert_eq!(acquired(&consumer.receive_fetch()), [(offset, offset, 1)]);
    }
}

#[test]
fn a_fetch_waits_for_its_bytes_and_for_room_among_the_records_in_flight() {
    let (node, mut partition, group) = start(&[1], &[("share.partition.max.record.locks", "100")]);
    let [mut first, mut second] = [(); 2].map(|()| consumer(&node, &group, &partition));
    (first.request.min_bytes, first.request.max_wait_ms) = (500, FOREVER_MS);
    first.send_fetch();
    (0..2).for_each(|_| partition.connection.assert_serves());
    first.partition.connection.assert_no_reply_yet();
    partition.append(&batch(&["job"; 149]));
    assert_eq!(acquired(&first.receive_fetch()), [(0, 99, 1)]);

    assert_eq!(second.take(500), []);
    second.request.max_wait_ms = FOREVER_MS;
    second.send_fetch();
    assert_eq!(first.acknowledge(&[(0, 9, ACCEPT)]), OK);
    assert_eq!(acquired(&second.receive_fetch()), [(100, 109, 1)]);
}

#[test]
fn fetches_that_wait_for_many_bytes_hold_up_no_other() {
    let (node, mut partition, group) = start(&[], &[]);
    let [mut large, mut medium, mut small] = [50_000, 5000, 1].map(|min_bytes| {
        let mut consumer = consumer(&node, &group, &partition);
        consumer.partition.connection.assert_serves();
        (consumer.request.min_bytes, consumer.request.max_wait_ms) = (min_bytes, FOREVER_MS);
        consumer.send_fetch();
        (0..2).for_each(|_| partition.connection.assert_serves());
        consumer
    });
    for (offset, bytes, consumer) in [
        (0, 100, &mut small),
        (1, 5000, &mut medium),
        (2, 50_000, &mut large),
    ] {
        partition.append(&batch(&[&"x".repeat(bytes)]));
        assert_eq!(acquired(&consumer.receive_fetch()), [(offset, offset, 1)]);
    }
}

#[test]
fn a_session_takes_its_partitions_in_turn_and_can_forget_one() {
    let node = Node::for_groups(1, &[ONE_GROUP_COORDINATOR]);
    let topic = node.topic(2, &[]);
    let mut group = node.group();
    assert_eq!(group.alter_share_offsets(&topic, &[(0, 0), (1, 0)]), OK);
    (0..2).for_each(|index| _ = node.partition(&topic, index).append(&batch(&["job"; 9])));
    let mut consumer = group.share_consumer(node.partition(&topic, 0));
    consumer.request.topics.extend(share_topics(&topic, 1, &[]));
    consumer.request.max_records = 1;
    for index in [0, 1, 0, 1] {
        assert_eq!(consumer.fetch().partition_index, index);
        assert_eq!(consumer.acknowledge(&[]), OK);
    }
    consumer.request.forgotten_topics_data = vec![ForgottenShareTopic {
        topic_id: topic.id,
        partitions: vec![0],
    }];
    assert_eq!([(); 2].map(|()| consumer.fetch().partition_index), [1, 1]);
}

#[test]
fn a_new_group_starts_where_its_setting_says() {
    let node = Node::for_groups(1, &[ONE_GROUP_COORDINATOR]);
    let mut partition = node.new_partition(&[]);
    for age_ms in [5 * HOUR_MS, HOUR_MS] {
        partition.append(&timed_batch(Compression::None, &[now_ms() - age_ms]));
    }
    let cases = [("earliest", 0), ("by_duration:PT2H", 1), ("latest", 2)];
    let groups = cases.map(|(reset, _)| {
        let mut group = node.group();
        group.set("share.auto.offset.reset", reset);
        let unassigned = consumer(&node, &group, &partition).fetch();
        assert_eq!(unassigned.error_code, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
        group.share_member(&[&partition.topic]).assigned(1);
        group
    });
    partition.append(&batch(&["after the assignment"]));
    for (mut group, (_, start)) in groups.into_iter().zip(cases) {
        assert_eq!(consumer(&node, &group, &partition).take(500), [(start, 2, 1)]);
        assert_eq!(group.share_offsets(), [(0, start, 3 - start)]);
    }
}

#[test]
fn markers_are_never_delivered_and_aborted_records_only_without_isolation() {
    let node = Node::for_transactions(1, &[ONE_GROUP_COORDINATOR]);
    let mut partition = node.new_partition(&[]);
    let mut producer = node.transactional_producer(Generation::Newer);
    producer.transact(&mut partition, "a b", false);
    producer.transact(&mut partition, "c", true);
    producer.write(&mut partition, "open");

    let group = node.queue(&partition.topic, &[]);
    assert_eq!(
        consumer(&node, &group, &partition).take(500),
        [(0, 1, 1), (3, 3, 1), (5, 5, 1)]
    );
    let mut group = node.queue(&partition.topic, &[("share.isolation.level", "read_committed")]);
    let mut consumer = consumer(&node, &group, &partition);
    assert_eq!((consumer.take(1), consumer.take(1)), (vec![(3, 3, 1)], vec![]));
    producer.end(true);
    assert_eq!(consumer.wait_and_take(500), [(5, 5, 1)]);
    assert_eq!(consumer.acknowledge(&[(3, 3, ACCEPT), (5, 5, ACCEPT)]), OK);
    assert_eq!(group.share_offsets(), [(0, 7, 0)]);
}

#[test]
fn deleted_and_compacted_records_are_passed_over_and_a_deleted_topic_ends_the_wait() {
    let node = Node::start(
        1,
        &[FREQUENT_CLEANUP, &quick_group_flags(&[ONE_GROUP_COORDINATOR])].concat(),
    );
    let mut partition = node.compacted_partition(&[]);
    let group = node.queue(&partition.topic, &[]);
    partition.put(3 * HOUR_MS, "a=1 a=2");
    partition.put(2 * HOUR_MS, "a=3 b=1 b=2");
    partition.put(0, "c=1");
    partition.wait_for_offsets(&[2, 4, 5]);
    let mut consumer_of_compacted = consumer(&node, &group, &partition);
    assert_eq!(consumer_of_compacted.take(1), [(2, 2, 1)]);
    assert_eq!(consumer_of_compacted.take(2), [(3, 4, 1)]);
    assert_eq!(
        consumer_of_compacted.acknowledge(&[(2, 2, ACCEPT), (3, 3, GAP), (4, 4, ACCEPT)]),
        OK
    );

    let mut partition = node.new_partition(&[]);
    let mut group = node.queue(&partition.topic, &[]);
    let mut consumer = consumer(&node, &group, &partition);
    partition.append(&batch(&["job"; 6]));
    assert_eq!(consumer.take(2), [(0, 1, 1)]);
    assert_eq!(partition.trim(4), Ok(4));
    assert_eq!(consumer.acknowledge(&[(0, 0, ACCEPT), (1, 1, RELEASE)]), OK);
    assert_eq!(consumer.take(500), [(4, 5, 1)]);
    assert_eq!(group.share_offsets(), [(0, 4, 2)]);

    consumer.request.max_wait_ms = FOREVER_MS;
    consumer.send_fetch();
    node.connect().delete(None, partition.topic.id);
    let code = consumer.receive_fetch().error_code;
    assert!(
        [ErrorCode::UNKNOWN_TOPIC_ID, ErrorCode::KAFKA_STORAGE_ERROR].contains(&code),
        "{code}"
    );
    assert_eq!(consumer.fetch().error_code, ErrorCode::UNKNOWN_TOPIC_ID);
}

#[test]
fn answered_acknowledgements_survive_a_crash_and_a_reset_voids_the_locks() {
    let (mut node, partition, mut group) = start(&[6], &[]);
    let mut before = consumer(&node, &group, &partition);
    assert_eq!(before.take(6), [(0, 5, 1)]);
    assert_eq!(
        before.acknowledge(&[(0, 0, ACCEPT), (2, 2, RELEASE), (3, 3, REJECT), (5, 5, ACCEPT)]),
        OK
    );
    node.crash_and_reconnect(&mut group, 2);
    let mut after = consumer(&node, &group, &partition);
    assert_eq!(after.take(6), [(1, 1, 1), (2, 2, 2), (4, 4, 1)]);

    assert_eq!(group.alter_share_offsets(&partition.topic, &[(0, 3)]), OK);
    assert_eq!(
        after.acknowledge(&[(4, 4, ACCEPT)]),
        ErrorCode::INVALID_RECORD_STATE
    );
    assert_eq!(after.take(6), [(3, 5, 1)]);
}

#[test]
fn a_move_to_another_shard_keeps_the_acknowledgements_and_ends_a_waiting_fetch() {
    let node = Node::for_groups(2, &[ONE_GROUP_COORDINATOR]);
    let mut partition = node.new_partition(&[]);
    partition.append(&batch(&["job"; 5]));
    let mut group = node.queue(&partition.topic, &[]);
    let [mut holder, mut waiter] = [(); 2].map(|()| consumer(&node, &group, &partition));
    assert_eq!(holder.take(5), [(0, 4, 1)]);
    assert_eq!(
        holder.acknowledge(&[(0, 0, ACCEPT), (2, 2, RELEASE), (3, 3, ACCEPT)]),
        OK
    );
    assert_eq!(waiter.take(5), [(2, 2, 2)]);
    waiter.request.max_wait_ms = FOREVER_MS;
    waiter.send_fetch();

    let mut admin = node.connect();
    let other_shard = 1002 - admin.state(&partition.topic).unwrap().leader_id.0;
    assert_eq!(admin.reassign(&partition.topic, Some(&[other_shard])), OK);
    node.wait_for_leader(&partition.topic, other_shard);

    assert_eq!(
        waiter.receive_fetch().error_code,
        ErrorCode::NOT_LEADER_OR_FOLLOWER
    );
    assert_eq!(
        holder.acknowledge(&[(1, 1, ACCEPT)]),
        ErrorCode::NOT_LEADER_OR_FOLLOWER
    );
    assert_eq!(group.share_offsets(), [(0, 1, 3)]);
    let mut after = consumer(&node, &group, &partition);
    assert_eq!(after.wait_and_take(5), [(1, 1, 1), (2, 2, 2), (4, 4, 1)]);
}

#[test]
fn an_acknowledgement_waits_for_the_followers_and_too_few_of_them_stop_deliveries() {
    let mut cluster = Cluster::of_three(1, &[ONE_GROUP_COORDINATOR]);
    let [leader, follower, _] = cluster.roles();
    let topic = cluster.topic_on(&[leader, follower], &[]);
    let mut partition = cluster.leader(&topic);
    partition.append(&batch(&["a", "b"]));
    let group = cluster.group("workers").into_queue(&topic, &[]);
    let mut consumer = group.share_consumer(cluster.leader(&topic));
    assert_eq!(consumer.wait_and_take(1), [(0, 0, 1)]);
    cluster.pause(follower);
    consumer.send_acknowledge(&[(0, 0, ACCEPT)]);
    (0..2).for_each(|_| partition.connection.assert_serves());
    cluster.stop(follower, Stop::Kill);
    assert_eq!(
        consumer.receive_acknowledge(),
        ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND
    );
    assert_eq!(consumer.take(1), []);
    cluster.start(&[follower]);
    assert_eq!(consumer.wait_and_take(2), [(1, 1, 1)]);
}
