//! What ACLs do beyond one refusal for each API: mixed requests, hidden names, and changes that take effect at once.

use raudal::protocol::wire::*;
use raudal::security::acl::Operation::*;
use raudal::security::acl::{Permission, ResourceType};

use crate::support::*;

const DENIED: ErrorCode = ErrorCode::TOPIC_AUTHORIZATION_FAILED;

fn on_topic(operation: raudal::security::acl::Operation, topic: &Topic) -> NewAcl {
    acl("alice", (operation, ResourceType::Topic, &topic.name))
}

#[test]
fn a_change_of_acls_reaches_an_open_connection_and_a_denied_batch_is_not_stored() {
    let node = Node::with_sasl_and_acls(&[]);
    let topic = node.topic(1, &[]);
    let mut alice = node.connect_as("alice").for_partition(&topic, 0);
    assert_eq!(alice.produce(&batch(&["early"])), Err(DENIED));
    node.connect()
        .set_acls([on_topic(Write, &topic), on_topic(Read, &topic)]);
    assert_eq!(alice.produce(&batch(&["allowed"])), Ok(0));
    let denial = NewAcl {
        permission_type: Permission::Deny.code(),
        host: "127.0.0.1".into(),
        ..on_topic(Write, &topic)
    };
    node.connect().set_acls([on_topic(All, &topic), denial]);
    assert_eq!(alice.produce(&batch(&["late"])), Err(DENIED));
    assert_eq!(values(&alice.read_all()), ["allowed"]);
    node.wait_for_log(&format!(
        "denied WRITE on TOPIC {:?} to \"User:alice\"",
        topic.name
    ));
}

#[test]
fn a_fetch_session_stops_serving_a_topic_when_its_acl_goes() {
    let node = Node::with_sasl_and_acls(&[]);
    let mut partition = node.new_partition(&[]);
    node.connect().set_acls([on_topic(Read, &partition.topic)]);
    let mut alice = node.connect_as("alice");
    let session_id = alice
        .call(&FetchRequest {
            session_epoch: 0,
            ..partition.fetch_request(0)
        })
        .session_id;
    node.connect().set_acls([]);
    partition.append(&batch(&["secret"]));
    let response = alice.call(&FetchRequest {
        session_id,
        session_epoch: 1,
        ..Default::default()
    });
    let (found, records) = alice.fetched(&response).remove(0);
    assert_eq!((found.error_code, records), (DENIED, vec![]));
}

#[test]
fn a_transactional_batch_needs_its_id_and_joins_nothing_without_its_topic() {
    let node = Node::with_sasl_and_acls(&[]);
    let topic = node.topic(1, &[]);
    let mut producer = node
        .transactional_producer_named("payments", Generation::Newer)
        .started();
    let mut alice = node.connect_as("alice").for_partition(&topic, 0);
    let batch = producer.batch(&alice, "a");
    let on_id = acl("alice", (Write, ResourceType::TransactionalId, "payments"));
    node.connect().set_acls([on_topic(Write, &topic)]);
    assert_eq!(
        producer.send(&mut alice, &batch),
        Err(ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED)
    );
    node.connect().set_acls([on_id.clone()]);
    assert_eq!(
        (producer.send(&mut alice, &batch), producer.state()),
        (Err(DENIED), "Empty".into())
    );
    node.connect().set_acls([on_id.clone(), on_topic(Write, &topic)]);
    assert_eq!(producer.send(&mut alice, &batch), Ok(0));

    node.connect().set_acls([on_id]);
    let described = alice.connection.call(&DescribeTransactionsRequest {
        transactional_ids: vec!["payments".into()],
    });
    assert_eq!(
        (
            &*described.transaction_states[0].transaction_state,
            &described.transaction_states[0].topics
        ),
        ("Ongoing", &vec![])
    );
}

#[test]
fn a_hidden_topic_is_in_no_list_and_looks_like_one_that_does_not_exist() {
    let node = Node::with_sasl_and_acls(&[]);
    let shown = node.topic(1, &[]);
    let hidden = node.topic(1, &[]);
    let mut group = node.group();
    [&shown, &hidden]
        .into_iter()
        .for_each(|topic| group.commit(topic, &[(0, 1)]));
    node.connect().set_acls([
        on_topic(Read, &shown),
        acl("alice", (Read, ResourceType::Group, &group.id)),
    ]);
    let mut alice = node.connect_as("alice");
    let mut lists = vec![format!(
        "{:?}",
        alice.call(&DescribeTopicPartitionsRequest {
            response_partition_limit: 1,
            ..Default::default()
        })
    )];
    lists.extend([0, 13].map(|version| {
        let topics = (version == 0).then(Vec::new);
        format!(
            "{:?}",
            alice.call_in(
                version,
                &MetadataRequest {
                    topics,
                    ..Default::default()
                }
            )
        )
    }));
    lists.extend([7, 9].map(|version| format!("{:?}", alice.call_in(version, &group.fetch_request(None)))));
    for list in lists {
        assert!(
            list.contains(&shown.name) && !list.contains(&hidden.name) && !list.contains("__consumer"),
            "{list}"
        );
    }
    let by_id = alice.call(&group.fetch_request(None)).groups.remove(0).topics;
    assert_eq!(by_id.iter().map(|it| it.topic_id).collect::<Vec<_>>(), [shown.id]);

    let absent = Topic::unknown();
    let [of_hidden, of_absent] = [&hidden, &absent].map(|topic| {
        let described = alice.call(&metadata_request(&topic.name, true));
        let fetched = alice.call_in(12, &topic.fetch_request([(0, 0)]));
        format!(
            "{:?}",
            (
                described,
                fetched,
                alice.delete(Some(&topic.name), Default::default())
            )
        )
        .replace(&topic.name, "")
    });
    assert_eq!(of_hidden, of_absent);
    let topics = Some(vec![MetadataRequestTopic {
        topic_id: hidden.id,
        name: None,
    }]);
    let found = alice
        .call(&MetadataRequest {
            topics,
            ..Default::default()
        })
        .topics
        .remove(0);
    let deleted = alice.delete(None, hidden.id);
    assert_eq!(
        [(found.error_code, found.name), (deleted.error_code, deleted.name)],
        [(DENIED, None), (DENIED, None)]
    );
}

#[test]
fn a_topic_is_created_on_demand_only_for_a_client_that_may_create_it() {
    let node = Node::with_sasl_and_acls(&[]);
    let topic = Topic::unknown();
    let mut alice = node.connect_as("alice");
    node.connect().set_acls([on_topic(Write, &topic)]);
    assert_eq!(
        alice.call(&metadata_request(&topic.name, true)).topics[0].error_code,
        DENIED
    );
    assert_eq!(
        alice.describe(&topic.name).error_code,
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
    );
    node.connect()
        .set_acls([on_topic(Write, &topic), on_topic(Create, &topic)]);
    let asked = MetadataRequest {
        include_topic_authorized_operations: true,
        ..metadata_request(&topic.name, true)
    };
    let operations = [Write, Create, Describe]
        .iter()
        .map(|it| 1 << it.code())
        .sum::<i32>();
    assert_eq!(
        alice.call(&asked).topics[0].topic_authorized_operations,
        operations
    );
}

#[test]
fn the_allowed_part_of_a_request_is_carried_out() {
    let node = Node::with_sasl_and_acls(&[]);
    let mine = node.topic(1, &[]);
    let theirs = node.topic(1, &[]);
    let mut group = node.group();
    node.connect().set_acls([
        on_topic(Read, &mine),
        acl("alice", (Read, ResourceType::Group, &group.id)),
    ]);
    let mut request = group.commit_request(&theirs, &[(0, 5)]);
    request
        .topics
        .extend(group.commit_request(&mine, &[(0, 7)]).topics);
    let outcomes = node.connect_as("alice").call(&request).topics;
    let codes: Vec<_> = outcomes
        .iter()
        .map(|it| (it.topic_id, it.partitions[0].error_code))
        .collect();
    assert_eq!(codes, [(mine.id, ErrorCode::NONE), (theirs.id, DENIED)]);
    assert_eq!(
        (group.offsets(&mine), group.offsets(&theirs)),
        (vec![(0, 7)], vec![])
    );
}

#[test]
fn a_regular_expression_matches_only_the_topics_that_its_member_may_describe() {
    let node = Node::with_sasl_and_acls(&[]);
    let mine = node.topic(1, &[]);
    let theirs = node.topic(1, &[]);
    let group = node.group();
    let on_group = acl("alice", (Read, ResourceType::Group, &group.id));
    node.connect().set_acls([on_topic(Read, &mine), on_group.clone()]);
    let mut alice = node.connect_as("alice");
    let mut heartbeat = ConsumerGroupHeartbeatRequest {
        group_id: group.id.clone(),
        member_id: "member".into(),
        rebalance_timeout_ms: 60_000,
        subscribed_topic_regex: Some("topic-.*".into()),
        topic_partitions: Some(vec![]),
        ..Default::default()
    };
    let mut assigned = || {
        let reply = alice.call(&heartbeat);
        heartbeat.member_epoch = reply.member_epoch;
        sorted(
            reply
                .assignment
                .unwrap()
                .topic_partitions
                .iter()
                .map(|it| it.topic_id),
        )
    };
    assert_eq!(assigned(), [mine.id]);
    node.connect()
        .set_acls([on_topic(Read, &mine), on_topic(Read, &theirs), on_group]);
    assert_eq!(assigned(), sorted([mine.id, theirs.id]));
}

#[test]
fn a_resource_can_be_left_open_until_an_acl_names_it() {
    let node = Node::with_sasl_and_acls(&["--allow-without-acl"]);
    let topic = node.topic(1, &[]);
    let mut bob = node.connect_as("bob").for_partition(&topic, 0);
    assert_eq!(bob.produce(&batch(&["open"])), Ok(0));
    node.connect().set_acls([on_topic(Read, &topic)]);
    assert_eq!(bob.produce(&batch(&["closed"])), Err(DENIED));
}

#[test]
fn acls_cannot_be_made_on_a_node_that_would_ignore_them() {
    let node = Node::start(1, &[]);
    let disabled = ErrorCode::SECURITY_DISABLED;
    let mut connection = node.connect();
    let creations = vec![on_topic(Read, &Topic::unknown())];
    assert_eq!(
        connection.call(&CreateAclsRequest { creations }).results[0].error_code,
        disabled
    );
    assert_eq!(connection.call(&every_acl()).error_code, disabled);
    assert_eq!(
        connection
            .call(&DeleteAclsRequest {
                filters: vec![every_acl()]
            })
            .filter_results[0]
            .error_code,
        disabled
    );
}
