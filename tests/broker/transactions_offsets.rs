//! A group's offsets that are committed inside a transaction.

use raudal::protocol::wire::*;

use crate::support::Generation::*;
use crate::support::*;

const UNSTABLE: Result<i64, ErrorCode> = Err(ErrorCode::UNSTABLE_OFFSET_COMMIT);

#[test]
fn an_offset_is_unstable_until_the_marker_lands() {
    let node = Node::for_transactions(2, &[]);
    let topic = node.topic(1, &[]);
    for generation in GENERATIONS {
        let mut group = node.group();
        let mut producer = node.transactional_producer(generation);
        group.commit(&topic, &[(0, 1)]);
        for (offset, commits, before, after) in [(2, ABORT, 1, 1), (3, COMMIT, 1, 3)] {
            producer.commit_offset(&mut group, &topic, offset);
            assert_eq!(
                (group.stable_offset(&topic), group.offsets(&topic)),
                (UNSTABLE, vec![(0, before)])
            );
            producer.decide(commits);
            assert_eq!(
                wait_for("a stable offset", || group.stable_offset(&topic).ok()),
                after
            );
        }
    }
}

#[test]
fn offsets_are_committed_in_every_version_and_only_a_newer_one_joins_by_itself() {
    let node = Node::for_transactions(1, &[]);
    let topic = node.topic(1, &[]);
    let mut group = node.group();
    let mut producer = node.transactional_producer(Older);
    for version in TxnOffsetCommitRequest::VERSIONS {
        let request = producer.offset_request(&group, &topic, version.into());
        if AddOffsetsToTxnRequest::VERSIONS.contains(&version) {
            let code = if version < 4 {
                ErrorCode::INVALID_TXN_STATE
            } else {
                ErrorCode::TRANSACTION_ABORTABLE
            };
            assert_eq!(
                group.commit_in_transaction(version, &request),
                Err(code),
                "v{version}"
            );
            assert_eq!(producer.add_offsets_in(version, &group), Ok(()));
        }
        assert_eq!(
            group.commit_in_transaction(version, &request),
            Ok(()),
            "v{version}"
        );
        producer.end(COMMIT);
        assert_eq!(group.stable_offset(&topic), Ok(version.into()));
    }
}

#[test]
fn neither_an_unknown_member_nor_a_fenced_producer_commits_offsets() {
    let node = Node::for_transactions(1, &[]);
    let topic = node.topic(1, &[]);
    let mut group = node.group();
    let producer = node.transactional_producer(Newer);
    let member = group.consumer(&[&topic]).joined();
    let (id, epoch) = member.identity();
    let mut commit_as = |member_id: &str, generation_id| {
        let request = producer.offset_request(&group, &topic, 5);
        group.commit_in_transaction(
            5,
            &TxnOffsetCommitRequest {
                member_id: member_id.into(),
                generation_id,
                ..request
            },
        )
    };
    assert_eq!(commit_as("stranger", epoch), Err(ErrorCode::UNKNOWN_MEMBER_ID));
    assert_eq!(commit_as(id, epoch + 1), Err(ErrorCode::ILLEGAL_GENERATION));
    assert_eq!(commit_as(id, epoch), Ok(()));
    node.transactional_producer_named(&producer.id, Newer).started();
    assert_eq!(commit_as(id, epoch), Err(ErrorCode::INVALID_PRODUCER_EPOCH));
    assert_eq!(group.stable_offset(&topic), Ok(-1));
}

#[test]
fn a_later_plain_commit_outlasts_a_transactions() {
    let mut node = Node::for_transactions(1, &[]);
    let topic = node.topic(1, &[]);
    let mut group = node.group();
    let mut producer = node.transactional_producer(Newer);
    producer.commit_offset(&mut group, &topic, 1);
    group.commit(&topic, &[(0, 2)]);
    producer.end(COMMIT);
    assert_eq!(group.stable_offset(&topic), Ok(2));
    node.crash_and_reconnect(&mut group, 1);
    assert_eq!(group.stable_offset(&topic), Ok(2));
}

#[test]
fn pending_offsets_survive_a_kill_and_keep_their_group() {
    let mut node = Node::for_transactions(1, &[]);
    let topic = node.topic(1, &[]);
    let mut group = node.group();
    let mut producer = node.transactional_producer(Newer);
    for (offset, commits) in [(1, COMMIT), (2, ABORT)] {
        producer.commit_offset(&mut group, &topic, offset);
        node.crash_and_reconnect(&mut group, 1);
        assert_eq!(
            (group.stable_offset(&topic), group.delete()),
            (UNSTABLE, ErrorCode::NON_EMPTY_GROUP)
        );
        producer.reconnect(&node);
        producer.end(commits);
        assert_eq!(group.stable_offset(&topic), Ok(1));
    }
    node.crash_and_reconnect(&mut group, 1);
    assert_eq!((group.stable_offset(&topic), group.delete()), (Ok(1), OK));
}
