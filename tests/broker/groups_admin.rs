//! Listing, describing and deleting groups.

use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn groups_are_listed_in_every_version_and_filtered_by_state_and_type() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let _member = group.worker().alone();
    for version in ListGroupsRequest::VERSIONS {
        let expected = ListedGroup {
            group_id: group.id.clone(),
            protocol_type: "connect".into(),
            group_state: if version >= 4 { "Stable" } else { "" }.into(),
            group_type: if version >= 5 { "classic" } else { "" }.into(),
        };
        assert_eq!(
            group.listed_in(version, &ListGroupsRequest::default()),
            Some(expected)
        );
    }
    let words = |text: &str| text.split_whitespace().map(String::from).collect();
    for (states, types, listed) in [
        ("Empty STABLE", "", true),
        ("Empty", "", false),
        ("stable", "Classic", true),
        ("Stable", "consumer", false),
        ("", "nonsense", false),
    ] {
        let request = ListGroupsRequest {
            states_filter: words(states),
            types_filter: words(types),
        };
        assert_eq!(group.listed_in(5, &request).is_some(), listed, "{request:?}");
    }
}

#[test]
fn a_classic_group_is_described_in_every_version() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let member = group.static_worker("a").alone();
    for version in DescribeGroupsRequest::VERSIONS {
        let described = DescribedMember {
            member_id: member.id(),
            group_instance_id: (version >= 4).then(|| "a".into()),
            client_id: "test".into(),
            client_host: "/127.0.0.1".into(),
            member_metadata: bytes("eager"),
            member_assignment: bytes("all"),
        };
        let expected = DescribedGroup {
            group_id: group.id.clone(),
            group_state: "Stable".into(),
            protocol_type: "connect".into(),
            protocol_data: "eager".into(),
            members: vec![described],
            ..Default::default()
        };
        assert_eq!(group.describe_in(version), expected, "v{version}");
    }
}

#[test]
fn a_rebalancing_group_is_described_with_its_last_shares_but_no_protocol() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    group.worker().alone().join();
    let DescribedGroup {
        group_state,
        protocol_data,
        members,
        ..
    } = group.describe();
    assert_eq!((&*group_state, &*protocol_data), ("CompletingRebalance", ""));
    assert_eq!(
        (&members[0].member_metadata, &members[0].member_assignment),
        (&bytes(""), &bytes("all"))
    );
}

#[test]
fn a_consumer_group_is_described_with_what_members_hold_and_are_meant_to_hold() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(1, &[]);
    let mut member = group.static_consumer(&topic, "a");
    member.request.rack_id = Some("east".into());
    let epoch = member.heartbeat().member_epoch;
    let held = AssignedTopic {
        topic_id: topic.id,
        topic_name: topic.name.clone(),
        partitions: vec![0],
    };
    let held = DescribedAssignment {
        topic_partitions: vec![held],
    };
    for version in ConsumerGroupDescribeRequest::VERSIONS {
        let described = DescribedConsumer {
            member_id: member.identity().0.into(),
            instance_id: Some("a".into()),
            rack_id: Some("east".into()),
            member_epoch: epoch,
            client_id: "test".into(),
            client_host: "/127.0.0.1".into(),
            subscribed_topic_names: vec![topic.name.clone()],
            subscribed_topic_regex: Some(String::new()),
            assignment: held.clone(),
            target_assignment: held.clone(),
            member_type: if version >= 1 { 1 } else { -1 },
        };
        let expected = DescribedConsumerGroup {
            group_id: group.id.clone(),
            group_state: "Stable".into(),
            group_epoch: epoch,
            assignment_epoch: epoch,
            assignor_name: "uniform".into(),
            members: vec![described],
            ..Default::default()
        };
        let request = ConsumerGroupDescribeRequest {
            group_ids: vec![group.id.clone()],
            ..Default::default()
        };
        assert_eq!(group.connection.call_in(version, &request).groups, [expected]);
    }
}

#[test]
fn a_missing_group_or_one_of_the_other_protocol_is_not_found() {
    let node = Node::for_groups(1, &[]);
    let mut missing = node.group();
    let mut classic = node.group();
    let mut modern = node.group();
    let _members = (classic.worker().alone(), modern.consumer(&[]).joined());
    for group in [&mut missing, &mut modern] {
        let old = group.describe_in(5);
        let new = group.describe_in(6);
        assert_eq!((old.error_code, &*old.group_state), (OK, "Dead"));
        assert_eq!(
            (new.error_code, &*new.group_state),
            (ErrorCode::GROUP_ID_NOT_FOUND, "Dead")
        );
    }
    for group in [&mut missing, &mut classic] {
        assert_eq!(
            group.describe_consumers().error_code,
            ErrorCode::GROUP_ID_NOT_FOUND
        );
    }
}

#[test]
fn a_group_is_deleted_with_its_offsets_in_every_version() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(1, &[]);
    for version in DeleteGroupsRequest::VERSIONS {
        group.commit(&topic, &[(0, 1)]);
        assert_eq!(
            [group.delete_in(version), group.delete_in(version)],
            [OK, ErrorCode::GROUP_ID_NOT_FOUND]
        );
        assert_eq!((group.status(), group.offsets(&topic)), ("absent".into(), vec![]));
    }
}

#[test]
fn a_group_is_deleted_only_once_it_is_empty() {
    let node = Node::for_groups(1, &[]);
    let mut group = node.group();
    let topic = node.topic(1, &[]);
    group.commit(&topic, &[(0, 1)]);
    let mut classic = group.classic_consumer(&topic).owning(&topic, &[0]);
    assert_eq!(
        [group.delete(), classic.leave()],
        [ErrorCode::NON_EMPTY_GROUP, OK]
    );
    let mut modern = group.consumer(&[&topic]).joined();
    assert_eq!(group.delete(), ErrorCode::NON_EMPTY_GROUP);
    modern.leave(special_epoch::LEAVE);
    assert_eq!((group.delete(), group.status()), (OK, "absent".into()));
}

#[test]
fn one_request_covers_groups_of_several_partitions() {
    let node = Node::for_groups(1, &[]);
    let mut groups = [(); 5].map(|()| node.group());
    let topic = node.topic(1, &[]);
    groups
        .iter_mut()
        .for_each(|group| group.commit(&topic, &[(0, 1)]));
    let ids = sorted(groups.iter().map(|group| group.id.clone()));
    let mut connection = node.connect();

    let asked = groups
        .iter()
        .flat_map(|group| group.fetch_request(None).groups)
        .collect();
    let fetched = connection
        .call(&OffsetFetchRequest {
            groups: asked,
            ..Default::default()
        })
        .groups;
    assert_eq!(
        sorted(
            fetched
                .into_iter()
                .filter(|of| of.topics.len() == 1)
                .map(|of| of.group_id)
        ),
        ids
    );
    let described = connection
        .call(&DescribeGroupsRequest {
            groups: ids.clone(),
            ..Default::default()
        })
        .groups;
    assert_eq!(
        sorted(
            described
                .into_iter()
                .filter(|of| of.group_state == "Empty")
                .map(|of| of.group_id)
        ),
        ids
    );
    let deleted = connection
        .call(&DeleteGroupsRequest {
            groups_names: ids.clone(),
        })
        .results;
    assert_eq!(
        sorted(
            deleted
                .into_iter()
                .filter(|of| of.error_code == OK)
                .map(|of| of.group_id)
        ),
        ids
    );
}
