//! Committing, fetching, deleting and expiring a group's offsets.

use raudal::protocol::ids::{LeaderEpoch, Offset};
use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn an_offset_committed_in_any_version_is_fetched_in_every_version() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(2, &[]);
    for written in OffsetCommitRequest::VERSIONS {
        let mut request = group.commit_request(&topic, &[(0, written.into())]);
        let partition = &mut request.topics[0].partitions[0];
        (partition.committed_leader_epoch, partition.committed_metadata) =
            (LeaderEpoch(3), Some("note".into()));
        assert_eq!(group.commit_in(written, &request), [OK], "v{written}");
        for read in OffsetFetchRequest::VERSIONS {
            let epoch = if written >= 6 && read >= 5 { 3 } else { -1 };
            let expected = [(0, written.into(), epoch, "note"), (1, -1, -1, "")];
            let expected = expected.map(|(partition_index, offset, epoch, metadata)| CommittedPartition {
                partition_index,
                committed_offset: Offset(offset),
                committed_leader_epoch: LeaderEpoch(epoch),
                metadata: Some(metadata.into()),
                error_code: OK,
            });
            let found = group.fetch_in(read, &group.fetch_request(Some((&topic, &[0, 1]))));
            assert_eq!(found.topics[0].partitions, expected, "v{written}, then v{read}");
        }
    }
    for read in 2..=newest::<OffsetFetchRequest>() {
        let all = group.fetch_in(read, &group.fetch_request(None)).topics.remove(0);
        assert!(
            if read >= 10 {
                all.topic_id == topic.id
            } else {
                all.name == topic.name
            },
            "v{read}"
        );
        assert_eq!(all.partitions.len(), 1, "v{read}");
    }
}

#[test]
fn each_partition_of_a_commit_succeeds_or_fails_alone() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(2, &[]);
    let mut request = group.commit_request(&topic, &[(0, 5), (1, 6), (2, 7)]);
    for (partition, length) in request.topics[0].partitions.iter_mut().zip([4096, 4097]) {
        partition.committed_metadata = Some("m".repeat(length));
    }
    let expected = [
        OK,
        ErrorCode::OFFSET_METADATA_TOO_LARGE,
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
    ];
    assert_eq!(
        (group.commit_in(9, &request), group.offsets(&topic)),
        (expected.into(), vec![(0, 5)])
    );
}

#[test]
fn an_unknown_topic_takes_no_commit_and_has_no_offset() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = Topic::unknown();
    let by_name = ErrorCode::UNKNOWN_TOPIC_OR_PARTITION;
    let by_id = ErrorCode::UNKNOWN_TOPIC_ID;
    for (version, on_commit, on_fetch) in [(9, by_name, OK), (10, by_id, by_id)] {
        assert_eq!(
            group.commit_in(version, &group.commit_request(&topic, &[(0, 1)])),
            [on_commit]
        );
        let found = group
            .fetch_in(version, &group.fetch_request(Some((&topic, &[0]))))
            .topics
            .remove(0);
        assert_eq!(
            (
                found.partitions[0].error_code,
                found.partitions[0].committed_offset.0
            ),
            (on_fetch, -1)
        );
    }
    assert_eq!(group.status(), "absent");
}

#[test]
fn a_members_commit_to_a_missing_group_is_refused() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(1, &[]);
    let mut request = group.commit_request(&topic, &[(0, 1)]);
    (request.member_id, request.generation_id_or_member_epoch) = ("stranger".into(), 1);
    assert_eq!(group.commit_in(8, &request), [ErrorCode::ILLEGAL_GENERATION]);
    assert_eq!(group.commit_in(9, &request), [ErrorCode::GROUP_ID_NOT_FOUND]);
}

#[test]
fn a_classic_member_commits_before_it_rejoins_but_not_between_join_and_sync() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(1, &[]);
    let (mut leader, mut other) = group.worker().with(group.worker());
    assert_eq!(group.commit_as(("", -1), &topic, 1), ErrorCode::UNKNOWN_MEMBER_ID);
    assert_eq!(
        [other.leave(), group.commit_as(leader.identity(), &topic, 2)],
        [OK; 2]
    );
    leader.join();
    assert_eq!(
        group.commit_as(leader.identity(), &topic, 3),
        ErrorCode::REBALANCE_IN_PROGRESS
    );
    assert_eq!(group.offsets(&topic), [(0, 2)]);
}

#[test]
fn a_consumer_commits_and_fetches_only_with_its_id_and_epoch() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(1, &[]);
    let member = group.consumer(&[&topic]).joined();
    let (id, epoch) = member.identity();
    for (id, epoch, expected) in [
        (id, epoch, OK),
        (id, epoch - 1, ErrorCode::STALE_MEMBER_EPOCH),
        (id, epoch + 1, ErrorCode::STALE_MEMBER_EPOCH),
        ("stranger", epoch, ErrorCode::UNKNOWN_MEMBER_ID),
    ] {
        let mut fetch = group.fetch_request(None);
        (fetch.groups[0].member_id, fetch.groups[0].member_epoch) = (Some(id.into()), epoch);
        let errors = [
            group.commit_as((id, epoch), &topic, 1),
            group.fetch_in(9, &fetch).error_code,
        ];
        assert_eq!(errors, [expected; 2], "{id} at {epoch}");
    }
    assert_eq!(group.commit_as(("", -1), &topic, 2), ErrorCode::UNKNOWN_MEMBER_ID);
    let mut old = group.commit_request(&topic, &[(0, 3)]);
    (old.member_id, old.generation_id_or_member_epoch) = (id.into(), epoch);
    assert_eq!(group.commit_in(8, &old), [ErrorCode::UNSUPPORTED_VERSION]);
}

#[test]
fn an_earlier_epoch_commits_only_partitions_that_the_member_has_held_since() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(2, &[]);
    let mut first = group.consumer(&[&topic]).joined();
    let mut second = group.consumer(&[&topic]);
    let old_epoch = first.identity().1;
    group.settle(&mut [&mut second, &mut first]);
    for (owner, expected) in [(&first, OK), (&second, ErrorCode::STALE_MEMBER_EPOCH)] {
        let mut request = group.commit_request(&topic, &[(owner.owned(&topic)[0], 1)]);
        (request.member_id, request.generation_id_or_member_epoch) = (first.identity().0.into(), old_epoch);
        assert_eq!(group.commit_in(9, &request), [expected]);
    }
}

#[test]
fn offsets_are_deleted_unless_a_member_subscribes_to_their_topic() {
    let node = Node::for_groups(1, &[]);
    let read = node.topic(1, &[]);
    let idle = node.topic(2, &[]);
    for classic in [true, false] {
        let mut group = node.group();
        assert_eq!(
            group.delete_offsets(&idle, &[0]),
            Err(ErrorCode::GROUP_ID_NOT_FOUND)
        );
        group.commit(&read, &[(0, 1)]);
        group.commit(&idle, &[(0, 2), (1, 3)]);
        if classic {
            group.classic_consumer(&read).owning(&read, &[0]);
        } else {
            group.consumer(&[&read]).heartbeat();
        }
        assert_eq!(
            group.delete_offsets(&read, &[0]),
            Ok(vec![ErrorCode::GROUP_SUBSCRIBED_TO_TOPIC])
        );
        assert_eq!(
            group.delete_offsets(&idle, &[0, 2]),
            Ok(vec![OK, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION])
        );
        assert_eq!([group.offsets(&read), group.offsets(&idle)], [[(0, 1)], [(1, 3)]]);
    }
}

#[test]
fn no_offset_is_deleted_while_a_group_has_members_that_are_not_consumers() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(1, &[]);
    let _member = group.worker().alone();
    assert_eq!(
        group.delete_offsets(&topic, &[0]),
        Err(ErrorCode::NON_EMPTY_GROUP)
    );
}

#[test]
fn an_offset_expires_once_nobody_subscribes_and_takes_an_empty_group_with_it() {
    let node = Node::for_groups(1, &["offsets.retention.check.interval.ms=50"]);
    let mut group = node.group();
    let read = node.topic(1, &[]);
    let idle = node.topic(2, &[]);
    group.commit(&idle, &[(1, 9)]);
    let mut member = group.classic_consumer(&read).owning(&read, &[0]);
    for topic in [&read, &idle] {
        let mut request = group.commit_request(topic, &[(0, 1)]);
        (request.member_id, request.generation_id_or_member_epoch) = (member.id(), member.generation);
        request.retention_time_ms = 1;
        assert_eq!(group.commit_in(4, &request), [OK]);
    }
    wait_for("the idle offset to expire", || {
        (group.offsets(&idle) == [(1, 9)]).then_some(())
    });
    assert_eq!(group.offsets(&read), [(0, 1)]);
    assert_eq!(
        (group.delete_offsets(&idle, &[1]), member.leave()),
        (Ok(vec![OK]), OK)
    );
    group.wait_for_status("absent");
    assert_eq!(group.offsets(&read), []);
}

#[test]
fn a_topic_that_is_created_again_has_no_offsets() {
    let node = Node::for_groups(2, &[]);
    let mut group = node.group();
    let gone = node.topic(1, &[]);
    let kept = node.topic(1, &[]);
    group.commit(&gone, &[(0, 5)]);
    group.commit(&kept, &[(0, 6)]);
    assert_eq!(node.connect().delete(None, gone.id).error_code, OK);
    let id = node
        .connect()
        .create(NewTopic {
            name: gone.name.clone(),
            ..new_topic(1, &[])
        })
        .topic_id;
    let again = Topic { id, ..gone };
    wait_for("the offset to go", || {
        group.offsets(&again).is_empty().then_some(())
    });
    assert_eq!(
        group.fetch(Some((&again, &[0]))).topics[0].partitions[0]
            .committed_offset
            .0,
        -1
    );
    assert_eq!(group.offsets(&kept), [(0, 6)]);
}
