//! The consumer protocol of KIP-848: assignment by the broker, handing partitions over, and fencing.

use raudal::protocol::wire::special_epoch::{JOIN, LEAVE, LEAVE_STATIC};
use raudal::protocol::wire::*;

use crate::support::*;

const IMPATIENT: &[&str] = &[
    "group.consumer.session.timeout.ms=1000",
    "group.consumer.heartbeat.interval.ms=100",
];

#[test]
fn a_lone_member_gets_every_partition_and_is_told_so_once() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(3, &[]);
    let mut member = group.consumer(&[&topic]);
    let joined = member.heartbeat();
    assert_eq!(
        (joined.member_id.as_deref(), joined.member_epoch),
        (Some(member.identity().0), 2)
    );
    assert_eq!(
        (joined.heartbeat_interval_ms, member.owned(&topic)),
        (5000, vec![0, 1, 2])
    );

    let brief = member.try_heartbeat(|heartbeat| {
        (
            heartbeat.rebalance_timeout_ms,
            heartbeat.subscribed_topic_names,
            heartbeat.topic_partitions,
        ) = (-1, None, None);
    });
    assert_eq!(
        brief,
        ConsumerGroupHeartbeatResponse {
            assignment: None,
            ..joined.clone()
        }
    );
    assert_eq!(
        member
            .heartbeat()
            .assignment
            .map(|all| all.topic_partitions.len()),
        Some(1)
    );
    assert_eq!(group.commit_as(member.identity(), &topic, 1), OK);
    member.leave(LEAVE);
    assert_eq!(group.status(), "consumer Empty");
}

#[test]
fn version_0_gets_its_member_id_from_the_broker() {
    let node = Node::for_groups(1, &[]);
    let mut member = node.group().consumer(&[&node.topic(1, &[])]);
    member.request.member_id.clear();
    let joined = member.connection.call_in(0, &member.request);
    assert_eq!(joined.error_code, OK);
    (member.request.member_id, member.request.member_epoch) =
        (joined.member_id.unwrap(), joined.member_epoch);
    assert_eq!(member.connection.call_in(0, &member.request).error_code, OK);
}

#[test]
fn a_heartbeat_with_bad_values_is_refused_and_makes_no_group() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(1, &[]);
    let mut member = group.consumer(&[&topic]);
    let invalid = ErrorCode::INVALID_REQUEST;
    type Change = fn(&mut ConsumerGroupHeartbeatRequest);
    let cases: [(Change, _); 13] = [
        (|heartbeat| heartbeat.group_id.clear(), invalid),
        (|heartbeat| heartbeat.member_id.clear(), invalid),
        (|heartbeat| heartbeat.instance_id = Some(String::new()), invalid),
        (|heartbeat| heartbeat.rack_id = Some(String::new()), invalid),
        (|heartbeat| heartbeat.rebalance_timeout_ms = -1, invalid),
        (|heartbeat| heartbeat.subscribed_topic_names = None, invalid),
        (|heartbeat| heartbeat.topic_partitions = None, invalid),
        (
            |heartbeat| heartbeat.topic_partitions = Some(vec![TopicPartitions::default()]),
            invalid,
        ),
        (|heartbeat| heartbeat.member_epoch = LEAVE_STATIC, invalid),
        (|heartbeat| heartbeat.member_epoch = -3, invalid),
        (
            |heartbeat| heartbeat.member_epoch = 1,
            ErrorCode::GROUP_ID_NOT_FOUND,
        ),
        (
            |heartbeat| heartbeat.server_assignor = Some("sticky".into()),
            ErrorCode::UNSUPPORTED_ASSIGNOR,
        ),
        (
            |heartbeat| heartbeat.subscribed_topic_regex = Some("(".into()),
            ErrorCode::INVALID_REGULAR_EXPRESSION,
        ),
    ];
    assert_eq!(
        cases.map(|(change, _)| member.try_heartbeat(change).error_code),
        cases.map(|(_, error)| error)
    );
    assert_eq!(group.status(), "absent");
}

#[test]
fn a_partition_is_assigned_only_after_its_owner_has_given_it_up() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(2, &[]);
    let mut first = group.consumer(&[&topic]).joined();
    let mut second = group.consumer(&[&topic]).joined();
    let old_epoch = first.identity().1;
    let held = first.request.topic_partitions.clone();
    assert_eq!(
        (second.identity().1, second.owned(&topic)),
        (old_epoch + 1, vec![])
    );

    assert_eq!(
        (first.heartbeat().member_epoch, first.owned(&topic).len()),
        (old_epoch, 1)
    );
    assert_eq!(
        first
            .try_heartbeat(|heartbeat| heartbeat.topic_partitions = held)
            .member_epoch,
        old_epoch
    );
    second.heartbeat();
    assert_eq!(
        (second.owned(&topic), group.status()),
        (vec![], "consumer Reconciling".into())
    );

    assert_eq!(first.heartbeat().member_epoch, old_epoch + 1);
    second.heartbeat();
    assert_eq!(sorted([first.owned(&topic), second.owned(&topic)]), [[0], [1]]);
    assert_eq!(group.status(), "consumer Stable");
}

#[test]
fn the_uniform_assignor_evens_out_all_topics_and_moves_little() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let a = node.topic(3, &[]);
    let b = node.topic(3, &[]);
    let [mut x, mut y, mut z] = [(); 3].map(|()| group.consumer(&[&a, &b]));
    let held = |member: &ConsumerMember| {
        Vec::from_iter(
            member
                .owned(&a)
                .into_iter()
                .chain(member.owned(&b).into_iter().map(|index| index + 3)),
        )
    };
    group.settle(&mut [&mut x, &mut y]);
    let before = [held(&x), held(&y)];
    assert_eq!(before.each_ref().map(Vec::len), [3, 3]);

    group.settle(&mut [&mut z, &mut x, &mut y]);
    let after = [held(&x), held(&y), held(&z)];
    assert_eq!(
        (after.each_ref().map(Vec::len), sorted(after.concat())),
        ([2; 3], Vec::from_iter(0..6))
    );
    assert!(
        before
            .iter()
            .zip(&after)
            .all(|(old, new)| new.iter().all(|kept| old.contains(kept)))
    );
}

#[test]
fn the_range_assignor_gives_a_member_the_same_partitions_of_each_topic() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let a = node.topic(3, &[]);
    let b = node.topic(3, &[]);
    let [mut x, mut y] = [(); 2].map(|()| group.consumer(&[&a, &b]));
    x.request.server_assignor = Some("range".into());
    group.settle(&mut [&mut x, &mut y]);
    assert_eq!(sorted([x.owned(&a), y.owned(&a)]), [vec![0, 1], vec![2]]);
    assert_eq!((x.owned(&a), y.owned(&a)), (x.owned(&b), y.owned(&b)));
    assert_eq!(group.describe_consumers().assignor_name, "range");
}

#[test]
fn a_member_gets_only_topics_that_it_subscribes_to() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let a = node.topic(2, &[]);
    let b = node.topic(2, &[]);
    let mut x = group.consumer(&[&a, &b]);
    let mut y = group.consumer(&[&b]);
    group.settle(&mut [&mut x, &mut y]);
    assert_eq!(
        [x.owned(&a), x.owned(&b), y.owned(&a), y.owned(&b)].map(|owned| owned.len()),
        [2, 0, 0, 2]
    );
    x.request.subscribed_topic_names = Some(vec![b.name.clone()]);
    group.settle(&mut [&mut x, &mut y]);
    assert_eq!(
        [x.owned(&a), x.owned(&b), y.owned(&b)].map(|owned| owned.len()),
        [0, 1, 1]
    );
}

#[test]
fn a_topic_that_appears_or_grows_is_assigned() {
    let node = Node::for_groups(2, &[]);
    let mut topic = Topic::unknown();
    let mut member = node.group().consumer(&[&topic]).joined();
    topic.id = node
        .connect()
        .create(NewTopic {
            name: topic.name.clone(),
            ..new_topic(1, &[])
        })
        .topic_id;
    member.wait_to_own(&topic, &[0]);
    assert_eq!(
        node.connect().grow(
            TopicToGrow {
                name: topic.name.clone(),
                count: 3,
                assignments: None
            },
            false
        ),
        OK
    );
    member.wait_to_own(&topic, &[0, 1, 2]);
}

#[test]
fn a_regex_matches_whole_names_and_follows_creation_and_deletion() {
    let node = Node::for_groups(1, &[]);
    let prefix = fresh_name();
    let create = |suffix| {
        let name = format!("{prefix}{suffix}");
        Topic {
            id: node
                .connect()
                .create(NewTopic {
                    name: name.clone(),
                    ..new_topic(1, &[])
                })
                .topic_id,
            name,
        }
    };
    let early = create("-a");
    let longer = create("-ab");
    let mut member = node.group().consumer(&[]);
    member.request.subscribed_topic_regex = Some(format!("{prefix}-[a-z]"));
    member.wait_to_own(&early, &[0]);
    let late = create("-b");
    member.wait_to_own(&late, &[0]);
    assert_eq!(node.connect().delete(None, early.id).error_code, OK);
    member.wait_to_own(&early, &[]);
    assert_eq!(member.owned(&longer).len(), 0);
    member.request.subscribed_topic_regex = Some(String::new());
    member.wait_to_own(&late, &[]);
}

#[test]
fn a_wrong_epoch_is_fenced_unless_a_reply_was_lost() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(2, &[]);
    let mut first = group.consumer(&[&topic]).joined();
    let mut second = group.consumer(&[&topic]);
    let old_epoch = first.identity().1;
    let held = first.request.topic_partitions.clone();
    assert_eq!(second.error_at(old_epoch), ErrorCode::UNKNOWN_MEMBER_ID);
    group.settle(&mut [&mut second, &mut first]);

    let repeated = first.try_heartbeat(|heartbeat| heartbeat.member_epoch = old_epoch);
    assert_eq!((repeated.error_code, repeated.member_epoch), (OK, old_epoch + 1));
    let greedy = first
        .try_heartbeat(|heartbeat| (heartbeat.member_epoch, heartbeat.topic_partitions) = (old_epoch, held));
    assert_eq!(
        [greedy.error_code, first.error_at(old_epoch + 2)],
        [ErrorCode::FENCED_MEMBER_EPOCH; 2]
    );

    let kept = first.owned(&topic);
    (first.request.member_epoch, first.request.topic_partitions) = (JOIN, Some(Vec::new()));
    assert_eq!(first.joined().owned(&topic), kept);
}

#[test]
fn a_silent_members_partitions_go_to_the_rest() {
    let node = Node::for_groups(1, IMPATIENT);
    let group = node.group();
    let topic = node.topic(2, &[]);
    let mut silent = group.consumer(&[&topic]).joined();
    group.consumer(&[&topic]).wait_to_own(&topic, &[0, 1]);
    assert_eq!(
        silent.try_heartbeat(|_| ()).error_code,
        ErrorCode::UNKNOWN_MEMBER_ID
    );
}

#[test]
fn a_member_that_does_not_revoke_a_partition_is_removed_after_its_rebalance_timeout() {
    let node = Node::for_groups(1, &[]);
    let group = node.group();
    let topic = node.topic(2, &[]);
    let mut clinging = group.consumer(&[&topic]);
    clinging.request.rebalance_timeout_ms = 200;
    clinging.heartbeat();
    let mut other = group.consumer(&[&topic]).joined();
    let error = wait_for("the removal", || {
        Some(clinging.try_heartbeat(|_| ()).error_code).filter(|code| *code != OK)
    });
    assert_eq!(error, ErrorCode::UNKNOWN_MEMBER_ID);
    other.wait_to_own(&topic, &[0, 1]);
}

#[test]
fn a_static_members_partitions_wait_for_its_successor() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(2, &[]);
    let mut old = group.static_consumer(&topic, "a");
    let mut other = group.consumer(&[&topic]);
    group.settle(&mut [&mut old, &mut other]);
    let mut new = group.static_consumer(&topic, "a");
    let epoch = old.identity().1;
    assert_eq!(new.error_at(JOIN), ErrorCode::UNRELEASED_INSTANCE_ID);

    old.leave(LEAVE_STATIC);
    assert_eq!(
        (other.heartbeat().member_epoch, other.owned(&topic).len()),
        (epoch, 1)
    );
    assert_eq!(
        (new.heartbeat().member_epoch, new.owned(&topic)),
        (epoch, old.owned(&topic))
    );
    assert_eq!(old.error_at(epoch), ErrorCode::FENCED_INSTANCE_ID);
    new.leave(LEAVE);
    other.wait_to_own(&topic, &[0, 1]);
}

#[test]
fn a_static_member_that_stays_away_loses_its_partitions() {
    let node = Node::for_groups(1, IMPATIENT);
    let mut group = node.group();
    let topic = node.topic(2, &[]);
    group.static_consumer(&topic, "a").joined().leave(LEAVE_STATIC);
    group.consumer(&[&topic]).wait_to_own(&topic, &[0, 1]);
    assert_eq!(group.describe_consumers().members.len(), 1);
}

#[test]
fn a_full_group_takes_a_member_only_after_another_has_left() {
    let node = Node::for_groups(1, &["group.consumer.max.size=2"]);
    let group = node.group();
    let [mut first, _second] = [(); 2].map(|()| group.consumer(&[]).joined());
    let mut third = group.consumer(&[]);
    assert_eq!(third.error_at(JOIN), ErrorCode::GROUP_MAX_SIZE_REACHED);
    first.leave(LEAVE);
    assert_eq!(third.error_at(JOIN), OK);
}

#[test]
fn a_member_that_has_just_left_may_join_with_only_its_subscription_unless_it_is_static() {
    let node = Node::for_groups(1, &[]);
    let topic = node.topic(2, &[]);
    let bare = |heartbeat: &mut ConsumerGroupHeartbeatRequest| {
        (heartbeat.member_epoch, heartbeat.rebalance_timeout_ms) = (0, -1);
        (heartbeat.topic_partitions, heartbeat.instance_id) = (None, None);
    };
    let mut member = node.group().consumer(&[&topic]).joined();
    member.leave(-1);
    assert_eq!(
        member.try_heartbeat(bare).assignment.unwrap().topic_partitions[0].partitions,
        [0, 1]
    );

    let mut member = node.group().static_consumer(&topic, "a").joined();
    member.leave(-2);
    assert_eq!(member.try_heartbeat(bare).error_code, ErrorCode::INVALID_REQUEST);
}
