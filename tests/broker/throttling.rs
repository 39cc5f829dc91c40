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
