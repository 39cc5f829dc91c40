//! The classic group protocol: joining, syncing, leaving, fencing and timeouts.

use std::time::{Duration, Instant};

use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn a_member_joins_syncs_heartbeats_and_leaves_in_every_version() {
    let node = Node::for_groups(1, &[]);
    for version in JoinGroupRequest::VERSIONS {
        let mut group = node.group();
        let mut member = ClassicMember {
            max_version: version,
            ..group.worker()
        };
        let joined = member.join();
        assert!(member.id().starts_with("test-"), "{joined:?}");
        let listed = JoinedMember {
            member_id: member.id(),
            group_instance_id: None,
            metadata: bytes("eager"),
        };
        let expected = JoinGroupResponse {
            generation_id: 1,
            protocol_type: (version >= 7).then(|| "connect".into()),
            protocol_name: Some("eager".into()),
            leader: member.id(),
            member_id: member.id(),
            members: vec![listed],
            ..Default::default()
        };
        assert_eq!(joined, expected, "v{version}");
        assert_eq!(group.status(), "classic CompletingRebalance");
        assert_eq!(
            member.sync(&[(&member.id(), bytes("work"))]),
            Ok(bytes("work")),
            "v{version}"
        );
        assert_eq!([member.heartbeat(), member.leave()], [OK; 2], "v{version}");
        assert_eq!(
            [member.heartbeat(), member.leave()],
            [ErrorCode::UNKNOWN_MEMBER_ID; 2],
            "v{version}"
        );
    }
}

#[test]
fn a_refused_join_has_a_null_protocol_name_only_where_the_version_allows_it() {
    let node = Node::for_groups(1, &[]);
    let group = node.group();
    let _leader = group.worker().alone();
    for version in JoinGroupRequest::VERSIONS {
        let mut member = ClassicMember {
            max_version: version,
            ..group.worker()
        };
        member.request.member_id = "stranger".into();
        let reply = member.try_join();
        assert_eq!(
            (reply.error_code, reply.generation_id),
            (ErrorCode::UNKNOWN_MEMBER_ID, -1)
        );
        assert_eq!(reply.protocol_name.is_none(), version >= 7, "v{version}");
    }
}

#[test]
fn a_join_with_bad_values_is_refused() {
    let node = Node::for_groups(1, &[]);
    type Change = fn(&mut JoinGroupRequest);
    let cases: [(Change, _); 6] = [
        (|join| join.group_id.clear(), ErrorCode::INVALID_GROUP_ID),
        (
            |join| join.session_timeout_ms = 99,
            ErrorCode::INVALID_SESSION_TIMEOUT,
        ),
        (
            |join| join.session_timeout_ms = 1_800_001,
            ErrorCode::INVALID_SESSION_TIMEOUT,
        ),
        (
            |join| join.member_id = "stranger".into(),
            ErrorCode::UNKNOWN_MEMBER_ID,
        ),
        (
            |join| join.protocols.clear(),
            ErrorCode::INCONSISTENT_GROUP_PROTOCOL,
        ),
        (
            |join| join.protocol_type.clear(),
            ErrorCode::INCONSISTENT_GROUP_PROTOCOL,
        ),
    ];
    for (change, expected) in cases {
        let mut member = node.group().worker();
        change(&mut member.request);
        assert_eq!(member.try_join().error_code, expected, "{:?}", member.request);
    }
}

#[test]
fn only_the_leader_learns_the_members_and_one_that_it_omits_gets_nothing() {
    let node = Node::for_groups(1, &[]);
    let group = node.group();
    let mut leader = group.worker().alone();
    let mut other = group.worker();
    let [led, followed] = leader.admit(&mut other);
    assert_eq!(
        sorted(led.members.into_iter().map(|m| m.member_id)),
        sorted([leader.id(), other.id()])
    );
    assert_eq!(
        (followed.generation_id, followed.leader, followed.members),
        (2, leader.id(), vec![])
    );

    other.start_sync(&[(&other.id(), bytes("ignored"))]);
    assert_eq!(leader.heartbeat(), OK);
    other.connection.assert_no_reply_yet();
    assert_eq!(leader.sync(&[(&leader.id(), bytes("all"))]), Ok(bytes("all")));
    assert_eq!(other.finish_sync(), Ok(bytes("")));
}

#[test]
fn the_chosen_protocol_is_one_that_every_member_supports() {
    let node = Node::for_groups(1, &[]);
    let group = node.group();
    let [mut first, mut second, mut third] = [&["a", "b"][..], &["c", "b"], &["a", "c"]].map(|names| {
        let mut member = group.worker();
        member.request.protocols = protocols(names);
        member
    });
    assert_eq!(first.join().protocol_name.as_deref(), Some("a"));
    let [led, _] = first.admit(&mut second);
    assert_eq!(led.protocol_name.as_deref(), Some("b"));
    assert_eq!(
        Vec::from_iter(led.members.into_iter().map(|m| m.metadata)),
        [bytes("b"), bytes("b")]
    );

    assert_eq!(
        third.try_join().error_code,
        ErrorCode::INCONSISTENT_GROUP_PROTOCOL
    );
    (third.request.protocol_type, third.request.protocols) = ("other".into(), protocols(&["b"]));
    assert_eq!(
        third.try_join().error_code,
        ErrorCode::INCONSISTENT_GROUP_PROTOCOL
    );
    for (protocol_type, name, expected) in [
        ("other", Some("b"), ErrorCode::INCONSISTENT_GROUP_PROTOCOL),
        ("connect", Some("a"), ErrorCode::INCONSISTENT_GROUP_PROTOCOL),
        ("connect", None, ErrorCode::INCONSISTENT_GROUP_PROTOCOL),
        ("connect", Some("b"), OK),
    ] {
        let mut request = first.sync_request(&[]);
        (request.protocol_type, request.protocol_name) = (Some(protocol_type.into()), name.map(Into::into));
        assert_eq!(
            first.connection.call(&request).error_code,
            expected,
            "{request:?}"
        );
    }
}

#[test]
fn another_generation_or_an_unknown_member_is_fenced() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(1, &[]);
    let (mut member, _other) = group.worker().with(group.worker());
    for (id, generation, expected) in [
        (member.id(), 1, ErrorCode::ILLEGAL_GENERATION),
        (member.id(), 3, ErrorCode::ILLEGAL_GENERATION),
        ("stranger".into(), 2, ErrorCode::UNKNOWN_MEMBER_ID),
    ] {
        (member.request.member_id, member.generation) = (id, generation);
        let committed = group.commit_as(member.identity(), &topic, 1);
        assert_eq!(
            [member.heartbeat(), member.sync(&[]).unwrap_err(), committed],
            [expected; 3]
        );
    }
    assert_eq!(group.offsets(&topic), []);
}

#[test]
fn a_repeated_join_rebalances_only_for_the_leader_or_with_new_metadata() {
    let node = Node::for_groups(1, &[]);
    let group = node.group();
    let (mut leader, mut other) = group.worker().with(group.worker());
    assert_eq!(
        (other.join().generation_id, other.sync(&[])),
        (2, Ok(bytes("second")))
    );
    assert_eq!(leader.heartbeat(), OK);

    assert_eq!(
        other.admit(&mut leader).map(|joined| joined.generation_id),
        [3, 3]
    );
    assert_eq!(leader.sync(&[]), Ok(bytes("")));
    other.request.protocols[0].metadata = bytes("changed");
    assert_eq!(
        leader.admit(&mut other).map(|joined| joined.generation_id),
        [4, 4]
    );
}

#[test]
fn a_member_that_took_an_id_and_vanished_does_not_block_the_group() {
    let node = Node::for_groups(1, &[]);
    let group = node.group();
    let mut leader = group.worker().alone();
    let mut ghost = group.worker();
    ghost.request.session_timeout_ms = 200;
    ghost.request_member_id();
    assert_eq!(leader.join().members.len(), 1);
    assert_eq!(ghost.try_join().error_code, ErrorCode::UNKNOWN_MEMBER_ID);
}

#[test]
fn a_leave_during_a_rebalance_completes_it_at_once() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let (mut leader, mut other) = group.worker().with(group.worker());
    let mut pending = group.worker();
    pending.request_member_id();
    leader.start_join();
    group.wait_for_status("classic PreparingRebalance");
    assert_eq!([other.leave(), pending.leave()], [OK; 2]);
    assert_eq!(leader.finish_join().members.len(), 1);
}

#[test]
fn a_waiting_sync_ends_when_the_leader_leaves() {
    let node = Node::for_groups(1, &[]);
    let group = node.group();
    let mut leader = group.worker().alone();
    let mut other = group.worker();
    leader.admit(&mut other);
    other.start_sync(&[]);
    assert_eq!(leader.leave(), OK);
    assert_eq!(other.finish_sync(), Err(ErrorCode::REBALANCE_IN_PROGRESS));
    assert_eq!(other.join().leader, other.id());
}

#[test]
fn a_silent_member_is_removed_while_one_that_heartbeats_stays() {
    let node = Node::for_groups(1, &[]);
    let group = node.group();
    let mut leader = group.worker();
    let mut silent = group.worker();
    (
        leader.request.session_timeout_ms,
        silent.request.session_timeout_ms,
    ) = (1000, 1500);
    let (mut leader, mut silent) = leader.with(silent);
    leader.wait_for_rebalance();
    assert_eq!(
        (leader.join().members.len(), silent.heartbeat()),
        (1, ErrorCode::UNKNOWN_MEMBER_ID)
    );
}

#[test]
fn a_member_that_does_not_rejoin_or_does_not_sync_is_removed_after_the_rebalance_timeout() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let mut slow = group.worker();
    let mut newcomer = group.worker();
    (
        slow.request.rebalance_timeout_ms,
        newcomer.request.rebalance_timeout_ms,
    ) = (700, 700);
    let mut slow = slow.alone();
    let joined = newcomer.join();
    assert_eq!((joined.leader, joined.members.len()), (newcomer.id(), 1));
    assert_eq!(slow.heartbeat(), ErrorCode::UNKNOWN_MEMBER_ID);
    wait_for("the member to be removed", || {
        group.describe().members.is_empty().then_some(())
    });
    assert_eq!(newcomer.sync(&[]), Err(ErrorCode::UNKNOWN_MEMBER_ID));
}

#[test]
fn members_that_arrive_within_the_initial_delay_share_the_first_generation() {
    let node = Node::for_groups(1, &["group.initial.rebalance.delay.ms=700"]);
    let group = node.group();
    let started = Instant::now();
    let mut members = [group.worker(), group.worker(), group.worker()];
    members.iter_mut().for_each(ClassicMember::start_join);
    assert_eq!(
        members
            .each_mut()
            .map(|member| member.finish_join().generation_id),
        [1; 3]
    );
    assert!(started.elapsed() >= Duration::from_millis(690));
}

#[test]
fn a_restarted_static_member_keeps_its_share_and_fences_its_former_self() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(1, &[]);
    let (mut leader, mut old) = group.worker().with(group.static_worker("b"));
    let mut new = group.static_worker("b");
    assert_eq!(
        (new.join().generation_id, new.sync(&[])),
        (2, Ok(bytes("second")))
    );
    assert_eq!(leader.heartbeat(), OK);

    let mut commit = group.commit_request(&topic, &[(0, 1)]);
    (commit.member_id, commit.generation_id_or_member_epoch) = (old.id(), 2);
    commit.group_instance_id = Some("b".into());
    let committed = group.commit_in(9, &commit)[0];
    let errors = [
        old.heartbeat(),
        old.sync(&[]).unwrap_err(),
        old.try_join().error_code,
        old.leave(),
        committed,
    ];
    assert_eq!(errors, [ErrorCode::FENCED_INSTANCE_ID; 5]);
}

#[test]
fn a_restarted_static_leader_is_kept_from_assigning() {
    let node = Node::for_groups(1, &[]);
    for version in [8, 9] {
        let group = node.group();
        let old = group.static_worker("a").alone();
        let mut new = ClassicMember {
            max_version: version,
            ..group.static_worker("a")
        };
        let joined = new.join();
        let expected = if version == 9 {
            (new.id(), true, 1)
        } else {
            (old.id(), false, 0)
        };
        assert_eq!(
            (joined.leader, joined.skip_assignment, joined.members.len()),
            expected
        );
        assert_eq!((new.generation, new.sync(&[])), (1, Ok(bytes("all"))));
    }
}

#[test]
fn a_static_member_that_restarts_between_join_and_sync_causes_another_rebalance() {
    let node = Node::for_groups(1, &[]);
    let group = node.group();
    let mut leader = group.worker().alone();
    let mut new = group.static_worker("b");
    leader.admit(&mut group.static_worker("b"));
    let [led, _] = leader.admit(&mut new);
    assert_eq!(led.generation_id, 3);
    assert_eq!(
        sorted(led.members.into_iter().map(|m| m.member_id)),
        sorted([leader.id(), new.id()])
    );
}

#[test]
fn a_static_member_is_removed_by_its_instance_id_alone() {
    let node = Node::for_groups(1, &[]);
    let group = node.group();
    let (mut leader, _other) = group.worker().with(group.static_worker("b"));
    assert_eq!(group.static_worker("c").leave(), ErrorCode::UNKNOWN_MEMBER_ID);
    assert_eq!(group.static_worker("b").leave(), OK);
    assert_eq!(
        (leader.heartbeat(), leader.join().members.len()),
        (ErrorCode::REBALANCE_IN_PROGRESS, 1)
    );
}

#[test]
fn a_full_group_refuses_another_member() {
    let node = Node::for_groups(1, &["group.max.size=2"]);
    let group = node.group();
    let (mut leader, _other) = group.worker().with(group.worker());
    assert_eq!(
        group.worker().try_join().error_code,
        ErrorCode::GROUP_MAX_SIZE_REACHED
    );
    assert_eq!(leader.heartbeat(), OK);
}
