//! Share groups at their coordinator: membership, assignment, and describing, altering and deleting start offsets.

use raudal::protocol::wire::config_operation::SET;
use raudal::protocol::wire::special_epoch::JOIN;
use raudal::protocol::wire::*;
use raudal::storage::share_state::MAX_SHARE_GROUPS;

use crate::support::*;

fn grow(node: &Node, topic: &Topic, count: i32) {
    let name = topic.name.clone();
    let grown = TopicToGrow {
        name,
        count,
        assignments: None,
    };
    assert_eq!(node.connect().grow(grown, false), OK);
}

/// Opens a share session, and returns the first offset that it acquires.
fn first_acquired(partition: &mut Partition, group: &Group) -> i64 {
    let request = ShareFetchRequest {
        group_id: Some(group.id.clone()),
        member_id: Some(fresh_name()),
        max_wait_ms: FOREVER_MS,
        min_bytes: 1,
        max_records: 10,
        batch_size: 10,
        topics: vec![ShareTopic {
            topic_id: partition.topic.id,
            partitions: vec![Default::default()],
        }],
        ..Default::default()
    };
    wait_for("a record", || {
        let response = partition.connection.call(&request);
        Some(
            response.responses.first()?.partitions[0]
                .acquired_records
                .first()?
                .first_offset
                .0,
        )
    })
}

#[test]
fn members_divide_the_partitions_and_share_them_once_they_are_more() {
    let node = Node::for_groups(2, &["group.share.max.size=4"]);
    let topic = node.topic(2, &[]);
    let mut group = node.group();
    let mut members = vec![group.share_member(&[&topic]).assigned(2)];
    let quiet = members[0].heartbeat();
    assert_eq!((quiet.assignment, quiet.heartbeat_interval_ms), (None, 5000));

    for expected in [&[0, 1][..], &[0, 0, 1, 1], &[0, 0, 1, 1]] {
        members.push(group.share_member(&[&topic]));
        members.iter_mut().rev().for_each(|member| _ = member.heartbeat());
        assert_eq!(sorted(members.iter().flat_map(ShareMember::partitions)), expected);
        assert!(members.iter().all(|member| !member.partitions().is_empty()));
    }
    assert_eq!(
        group.share_member(&[&topic]).error_at(JOIN),
        ErrorCode::GROUP_MAX_SIZE_REACHED
    );
    let described = group.describe_share_group();
    assert_eq!(
        (described.members.len(), group.status()),
        (4, "share Stable".into())
    );

    let mut last = members.remove(0);
    members.into_iter().for_each(ShareMember::leave);
    last.heartbeat();
    assert_eq!(last.partitions(), [0, 1]);
    assert_eq!(last.error_at(1000), ErrorCode::FENCED_MEMBER_EPOCH);
}

#[test]
fn a_group_follows_its_own_heartbeat_interval_and_session_timeout() {
    let limits = [
        "group.share.min.heartbeat.interval.ms=1",
        "group.share.min.session.timeout.ms=1",
    ];
    let node = Node::for_groups(1, &limits);
    let topic = node.topic(1, &[]);
    let mut group = node.group();
    let mut member = group.share_member(&[&topic]).assigned(1);
    let changes = [
        (SET, "share.heartbeat.interval.ms", "20"),
        (SET, "share.session.timeout.ms", "100"),
    ];
    assert_eq!(
        node.connect().change((resource_type::GROUP, &group.id), &changes),
        OK
    );

    assert_eq!(member.heartbeat().heartbeat_interval_ms, 20);

    group.wait_for_status("share Empty");
    assert_eq!(
        member.error_at(member.request.member_epoch),
        ErrorCode::UNKNOWN_MEMBER_ID
    );
}

#[test]
fn a_new_group_gets_the_records_that_follow_its_assignment_and_a_recreated_one_starts_anew() {
    let node = Node::for_groups(2, &[]);
    let mut partition = node.new_partition(&[]);
    let mut group = node.group();
    for _ in 0..2 {
        partition.append(&batch(&["earlier"]));
        let member = group.share_member(&[&partition.topic]).assigned(1);
        let offset = partition.append(&batch(&["later"]));
        assert_eq!(first_acquired(&mut partition, &group), offset);

        assert_eq!(
            group.delete_in(newest::<DeleteGroupsRequest>()),
            ErrorCode::NON_EMPTY_GROUP
        );
        member.leave();
        assert_eq!(group.delete_in(newest::<DeleteGroupsRequest>()), OK);
        assert_eq!((group.status(), group.share_offsets()), ("absent".into(), vec![]));
    }
}

#[test]
fn an_added_partition_is_read_from_its_start_and_a_deleted_topic_is_dropped() {
    let node = Node::for_groups(2, &[]);
    let topic = node.topic(1, &[]);
    let mut group = node.group();
    let member = group.share_member(&[&topic]).assigned(1);
    grow(&node, &topic, 2);
    node.partition(&topic, 1).append(&batch(&["a", "b"]));

    let member = member.assigned(2);

    assert_eq!(group.share_offsets(), [(0, -1, -1), (1, 0, 2)]);
    assert_eq!(
        node.connect()
            .delete(Some(&topic.name), Default::default())
            .error_code,
        OK
    );
    member.assigned(0);
    assert_eq!(group.share_offsets(), []);
}

#[test]
fn offsets_are_altered_and_deleted_only_in_an_empty_group_and_survive_a_crash() {
    let mut node = Node::for_groups(2, &[]);
    let topic = node.topic(2, &[]);
    (0..2).for_each(|index| _ = node.partition(&topic, index).append(&batch(&["a", "b", "c"])));
    let mut group = node.group();
    assert_eq!(group.delete_share_offsets(&topic), ErrorCode::GROUP_ID_NOT_FOUND);
    assert_eq!(group.alter_share_offsets(&topic, &[(0, 2), (1, 0)]), OK);
    assert_eq!(
        group.alter_share_offsets(&topic, &[(0, 1), (2, 0)]),
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
    );
    assert_eq!(
        group.alter_share_offsets(&topic, &[(0, -2)]),
        ErrorCode::INVALID_REQUEST
    );
    let mut member = group.share_member(&[&topic]).assigned(2);

    node.crash_and_reconnect(&mut group, 1);

    assert_eq!(group.share_offsets(), [(0, 1, 2), (1, 0, 3)]);
    assert_eq!(
        group.alter_share_offsets(&topic, &[(0, 0)]),
        ErrorCode::NON_EMPTY_GROUP
    );
    assert_eq!(group.delete_share_offsets(&topic), ErrorCode::NON_EMPTY_GROUP);
    member.connection = group.connect();
    assert_eq!(member.heartbeat().assignment, None);
    member.leave();
    assert_eq!(group.delete_share_offsets(&topic), OK);
    assert_eq!(
        (group.status(), group.share_offsets()),
        ("share Empty".into(), vec![])
    );
    assert_eq!(
        group.delete_share_offsets(&topic),
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
    );
}

#[test]
fn a_share_group_and_the_other_types_refuse_each_others_requests() {
    let node = Node::for_groups(1, &[]);
    let topic = node.topic(1, &[]);
    let [mut share, mut other] = [node.group(), node.group()];
    share.share_member(&[&topic]).assigned(1).leave();
    other.commit(&topic, &[(0, 0)]);

    let codes = [
        other.share_member(&[&topic]).error_at(JOIN),
        other.alter_share_offsets(&topic, &[(0, 0)]),
        other.describe_share_group().error_code,
        share.consumer(&[&topic]).error_at(JOIN),
        share.commit_as(("", -1), &topic, 0),
        share.describe().error_code,
        share.describe_consumers().error_code,
    ];

    assert_eq!(codes, [ErrorCode::GROUP_ID_NOT_FOUND; 7]);
    assert_eq!(share.delete_in(newest::<DeleteGroupsRequest>()), OK);
    share.commit(&topic, &[(0, 0)]);
}

#[test]
fn a_group_for_which_a_partition_has_no_room_is_told_so() {
    let flags = quick_group_flags(&["offsets.topic.num.partitions=1"]);
    let node = Node::start(1, &[&flags[..], &["--fsync", "never"]].concat());
    let topic = node.topic(1, &[]);
    let mut first = node.queue(&topic, &[]);
    let mut joiner = first.share_member(&[&topic]);
    let mut others = DescribeShareGroupOffsetsRequest::default();
    for group_id in (1..MAX_SHARE_GROUPS).map(|number| number.to_string()) {
        joiner.request.group_id = group_id.clone();
        assert_eq!(joiner.error_at(JOIN), OK);
        others.groups.push(ShareGroupToDescribe {
            group_id,
            topics: None,
        });
    }
    wait_for("the leader to have every group", || {
        let groups = first.connection.call(&others).groups;
        (groups.iter().all(|it| it.topics[0].partitions[0].in_flight == 0)).then_some(())
    });

    let mut late = node.group();
    assert_eq!(
        late.alter_share_offsets(&topic, &[(0, 0)]),
        ErrorCode::POLICY_VIOLATION
    );
    let mut member = late.share_member(&[&topic]);
    let refusal = member.connection.call(&member.request);
    assert_eq!(refusal.error_code, ErrorCode::GROUP_MAX_SIZE_REACHED);
    assert!(
        refusal
            .error_message
            .unwrap()
            .contains("at most 1000 share groups")
    );

    assert_eq!(first.delete(), OK);
    wait_for("room for the group", || {
        (member.error_at(JOIN) == OK).then_some(())
    });
    member.assigned(1);
}

#[test]
fn an_offline_partition_is_reset_when_it_is_back() {
    let mut cluster = Cluster::of_three(
        1,
        &["offsets.topic.num.partitions=1", "offsets.commit.timeout.ms=500"],
    );
    let mut group = cluster.group("workers");
    let away = (1..=3)
        .rfind(|&id| id != group.broker.0 && id != cluster.controller())
        .unwrap();
    let topic = cluster.topic_on(&[away], &[]);
    cluster.leader(&topic).append(&batch(&["a", "b", "c"]));
    cluster.stop(away, Stop::Terminate);

    wait_for("the reset", || {
        group = cluster.group("workers");
        (group.alter_share_offsets(&topic, &[(0, 2)]) == OK).then_some(())
    });

    assert_eq!(cluster.group("workers").share_offsets(), [(0, 2, -1)]);
    cluster.start(&[away]);
    wait_for("the leader to be reset", || {
        (cluster.group("workers").share_offsets() == [(0, 2, 1)]).then_some(())
    });
}

#[test]
fn the_audit_trail_has_a_groups_settings_and_the_offsets_that_it_had() {
    let node = Node::for_groups(2, &[]);
    node.run("topic create t -p 2", "");
    let topic = node.topic_named("t");
    node.partition(&topic, 0).append(&batch(&["a", "b"]));
    let mut group = node.group_named("g");
    let change = (SET, "share.auto.offset.reset", "earliest");
    assert_eq!(node.connect().change((resource_type::GROUP, "g"), &[change]), OK);
    let member = group.share_member(&[&topic]).assigned(2);
    assert_eq!(
        group.alter_share_offsets(&topic, &[(0, 0)]),
        ErrorCode::NON_EMPTY_GROUP
    );
    member.leave();

    let codes = [
        group.alter_share_offsets(&topic, &[(0, 2)]),
        group.delete_share_offsets(&topic),
        group.alter_share_offsets(&topic, &[(0, 1)]),
        group.delete_in(newest::<DeleteGroupsRequest>()),
    ];

    assert_eq!(codes, [OK; 4]);
    assert_eq!(
        crate::audit::trail(&node, "--name g"),
        [
            "alter group g: share.auto.offset.reset ->earliest",
            "reset-offsets group g: t-0 not started>2",
            "delete-offsets group g: t-0 2>-; t-1 not started>-",
            "reset-offsets group g: t-0 ->1",
            "delete group g: t-0 1>-",
        ]
    );
}
