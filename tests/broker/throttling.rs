//! Quotas: the throttle time in a response, which clients share a quota, and its enforcement.

use std::time::{Duration, Instant};

use raudal::protocol::wire::*;

use crate::support::*;

const RATE: usize = 100_000;

/// Sets a quota. A name of `None` means the default entity, and a rate of 0 removes the quota.
fn set_quota(node: &Node, (entity_type, name): (&str, Option<&str>), key: &str, rate: usize) {
    let entity = vec![EntityPart {
        entity_type: entity_type.into(),
        entity_name: name.map(Into::into),
    }];
    let ops = vec![QuotaOperation {
        key: key.into(),
        value: rate as f64,
        remove: rate == 0,
    }];
    let request = AlterClientQuotasRequest {
        entries: vec![QuotasToAlter { entity, ops }],
        validate_only: false,
    };
    assert_eq!(
        node.connect().call(&request).entries[0].error_code,
        ErrorCode::NONE
    );
}

fn produce(partition: &mut Partition, bytes: usize) -> i32 {
    partition.send_produce(12, 1, &bulky_batch(bytes));
    let response = partition.connection.receive::<ProduceRequest>();
    assert_eq!(
        response.responses[0].partition_responses[0].error_code.0,
        ErrorCode::NONE
    );
    response.throttle_time_ms
}

#[test]
fn a_producer_past_its_quota_is_told_to_pause_and_is_made_to() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    set_quota(&node, ("client-id", Some("other")), "producer_byte_rate", 1);
    assert_eq!(produce(&mut partition, 5 * RATE), 0);
    set_quota(&node, ("client-id", Some("test")), "producer_byte_rate", RATE);
    let start = Instant::now();
    assert!((500..510).contains(&produce(&mut partition, RATE * 3 / 2)));
    partition.connection.assert_serves();
    assert!(start.elapsed() >= Duration::from_millis(500));
}

#[test]
fn a_users_connections_share_a_quota_that_others_do_not_and_lifting_it_ends_the_pause() {
    let node = Node::with_sasl_and_acls(&["--allow-without-acl"]);
    let topic = node.topic(1, &[]);
    let [mut first, mut second, mut bob] =
        ["alice", "alice", "bob"].map(|user| node.connect_as(user).for_partition(&topic, 0));
    set_quota(&node, ("user", None), "producer_byte_rate", 1000);
    assert_eq!(produce(&mut second, 1), 0);
    assert!(produce(&mut first, 500_000) > 400_000 && produce(&mut second, 1) > 400_000);
    assert_eq!(produce(&mut bob, 1), 0);
    first.connection.send(0, &ApiVersionsRequest::default(), &[]);
    bob.connection.assert_serves();
    first.connection.assert_no_reply_yet();
    set_quota(&node, ("user", None), "producer_byte_rate", 0);
    assert_eq!(
        first.connection.receive::<ApiVersionsRequest>().error_code,
        ErrorCode::NONE
    );
}

#[test]
fn a_consumer_gets_its_rate_in_small_replies_and_gains_nothing_by_reconnecting() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    (0..4).for_each(|_| _ = partition.append(&bulky_batch(RATE * 3 / 4)));
    set_quota(&node, ("client-id", None), "consumer_byte_rate", RATE);
    let start = Instant::now();
    for offset in 0..4 {
        let mut connection = node.connect();
        let response = connection.call(&partition.fetch_request(offset));
        assert_eq!(base_offsets(&connection.fetched(&response)[0].1), [offset]);
        assert!(offset > 0 || response.throttle_time_ms == 0);
    }
    assert!(start.elapsed() >= Duration::from_millis(1250));
    partition.append(&bulky_batch(5 * RATE));
    assert!(
        partition
            .connection
            .call(&partition.fetch_request(4))
            .throttle_time_ms
            >= 4000
    );
}

#[test]
fn a_producer_gains_nothing_by_reconnecting() {
    let node = Node::start(1, &[]);
    let topic = node.topic(1, &[]);
    set_quota(&node, ("client-id", None), "producer_byte_rate", RATE);
    let start = Instant::now();
    (0..4).for_each(|_| _ = produce(&mut node.connect().for_partition(&topic, 0), RATE * 3 / 4));
    assert!(start.elapsed() >= Duration::from_millis(1250));
}

#[test]
fn a_client_that_hangs_up_in_a_long_pause_gives_up_its_connection() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    set_quota(&node, ("client-id", None), "producer_byte_rate", 1);
    assert!(produce(&mut partition, RATE) > 3_600_000);
    partition
        .connection
        .stream
        .shutdown(std::net::Shutdown::Write)
        .unwrap();
    partition.connection.assert_closed("a client that has hung up");
}

#[test]
fn request_time_throttles_every_kind_of_request_for_at_most_a_second_and_only_its_own_client() {
    let node = Node::start(1, &[]);
    let topic = node.topic(1, &[]);
    let partition = || node.partition(&topic, 0);
    // This quota is one nanosecond in each second, so that any request exceeds it.
    node.run("user quota set --client-id other --request-time 0.0000001", "");
    assert_eq!(produce(&mut partition(), 1), 0);
    let [mut producer, mut consumer] = [(); 2].map(|()| partition());
    node.run("user quota set --client-id test --request-time 0.0000001", "");

    assert_eq!(produce(&mut producer, 1), 1000);
    let request = consumer.fetch_request(0);
    assert_eq!(consumer.connection.call(&request).throttle_time_ms, 1000);
    let mut connection = node.connect();
    let start = Instant::now();
    assert_eq!(
        connection.call(&MetadataRequest::default()).throttle_time_ms,
        1000
    );
    connection.assert_serves();
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn waiting_for_records_is_not_request_time() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    node.run("user quota set --client-id test --request-time 40", "");
    let request = FetchRequest {
        max_wait_ms: 600,
        min_bytes: 1,
        ..partition.fetch_request(0)
    };
    assert_eq!(partition.connection.call(&request).throttle_time_ms, 0);
}

/// Starts a node on which the tests' client may create or delete 1.1 partitions at once, and one more every ten seconds.
fn node_with_mutation_quota() -> (Node, Topic) {
    let node = Node::start(1, &[]);
    let topic = node.topic(1, &[]);
    node.run("user quota set --client-id test --mutations 0.1", "");
    (node, topic)
}

#[test]
fn a_client_over_its_mutation_quota_has_its_topics_refused_unless_they_would_change_nothing() {
    const EXCEEDED: ErrorCode = ErrorCode::THROTTLING_QUOTA_EXCEEDED;
    let (node, existing) = node_with_mutation_quota();
    let create = |topics: &[NewTopic], validate_only| {
        let request = CreateTopicsRequest {
            topics: topics.into(),
            validate_only,
            ..Default::default()
        };
        let response = node.connect().call(&request);
        let code_of = |topic: &NewTopic| {
            response
                .topics
                .iter()
                .find(|it| it.name == topic.name)
                .unwrap()
                .error_code
        };
        (
            Vec::from_iter(topics.iter().map(code_of)),
            response.throttle_time_ms,
        )
    };
    let invalid = new_topic(50, &[("no.such.setting", "1")]);
    assert_eq!(create(&[invalid], false), (vec![ErrorCode::INVALID_CONFIG], 0));
    let topics = [1, 20, 1].map(|partitions| new_topic(partitions, &[]));
    assert_eq!(create(&topics, true), (vec![ErrorCode::NONE; 3], 0));
    let (codes, throttle_time_ms) = create(&topics, false);
    assert_eq!(codes, [ErrorCode::NONE, ErrorCode::NONE, EXCEEDED]);
    assert!(
        (190_000..=199_000).contains(&throttle_time_ms),
        "{throttle_time_ms}"
    );
    assert_eq!(
        create(&topics[1..], false).0,
        [ErrorCode::TOPIC_ALREADY_EXISTS, EXCEEDED]
    );

    let growth = TopicToGrow {
        name: existing.name.clone(),
        count: 2,
        assignments: None,
    };
    assert_eq!(node.connect().grow(growth, false), EXCEEDED);
    assert_eq!(node.connect().delete(None, existing.id).error_code, EXCEEDED);
    let response = node.connect().call(&metadata_request("automatic", true));
    assert_eq!(
        (response.topics[0].error_code, response.throttle_time_ms),
        (ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, 0)
    );
    assert_eq!(node.connect().describe(&existing.name).partitions.len(), 1);
}

#[test]
fn an_old_client_is_throttled_for_its_mutations_instead_and_gains_nothing_by_reconnecting() {
    let (node, existing) = node_with_mutation_quota();
    let topics = vec![TopicToGrow {
        name: existing.name.clone(),
        count: 21,
        assignments: None,
    }];
    let grown = node.connect().call_in(
        2,
        &CreatePartitionsRequest {
            topics,
            ..Default::default()
        },
    );
    assert_eq!(grown.results[0].error_code, ErrorCode::NONE);
    assert_eq!(grown.throttle_time_ms, 189_000);

    let mut connection = node.connect();
    let deletion = DeleteTopicsRequest {
        topic_names: vec![existing.name.clone()],
        ..Default::default()
    };
    connection.send(4, &deletion, &[]);
    assert_eq!(node.connect().describe(&existing.name).partitions.len(), 21);
    connection.assert_no_reply_yet();
    node.run("user quota unset --client-id test", "");
    assert_eq!(
        connection.receive::<DeleteTopicsRequest>().responses[0].error_code,
        ErrorCode::NONE
    );
}

#[test]
fn connections_beyond_the_rate_of_their_address_wait_for_a_second_at_most_and_are_otherwise_closed() {
    let node = Node::start(1, &[]);
    let mut admin = node.connect();
    set_quota(&node, ("ip", Some("127.0.0.1")), "connection_creation_rate", 1);
    // The node accepts all the connections at once when it continues.
    node.process.pause();
    let [mut first, mut second, mut third] = [(); 3].map(|()| node.connect());
    let start = Instant::now();
    node.process.signal(rustix::process::Signal::CONT);
    first.assert_serves();
    third.assert_closed("a connection beyond the rate");
    second.assert_serves();
    assert!(start.elapsed() >= Duration::from_secs(1));
    admin.assert_serves();
    node.wait_for_log("connection_creation_rate");
}

#[test]
fn connections_beyond_the_brokers_rate_wait_and_the_rate_can_be_altered() {
    let node = Node::start(1, &["--set", "max.connection.creation.rate=1000"]);
    let change = (config_operation::SET, "max.connection.creation.rate", "10");
    assert_eq!(
        node.connect().change((resource_type::BROKER, ""), &[change]),
        ErrorCode::NONE
    );
    let start = Instant::now();
    (0..15).for_each(|_| node.connect().assert_serves());
    assert!(start.elapsed() >= Duration::from_millis(500));
}

#[test]
fn a_share_consumer_gets_one_burst_at_a_time_and_is_told_to_pause() {
    let node = Node::for_groups(1, &["offsets.topic.num.partitions=1"]);
    let mut partition = node.new_partition(&[]);
    (0..2).for_each(|_| _ = partition.append(&bulky_batch(5 * RATE)));
    let mut consumer = node.queue(&partition.topic, &[]).share_consumer(partition);
    set_quota(&node, ("client-id", Some("test")), "consumer_byte_rate", RATE);
    let response = consumer.partition.connection.call(&consumer.request);
    assert_eq!(acquired(&response.responses[0].partitions[0]), [(0, 0, 1)]);
    assert!(response.throttle_time_ms >= 4000);
}
