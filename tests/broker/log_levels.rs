//! The node's loggers: their levels, and their lines about denials and retention.

use std::time::Instant;

use raudal::protocol::wire::config_operation::{APPEND, DELETE, SET};
use raudal::protocol::wire::*;

use crate::audit::trail;
use crate::support::*;

const LOGGERS: Resource = (resource_type::BROKER_LOGGER, "1");

/// Sends a request to the last shard, and returns how many such requests the node has logged.
fn logged_requests(node: &Node) -> usize {
    let mut connection = node.connect_to(node.brokers.last().unwrap().0);
    connection.call(&ListGroupsRequest::default());
    node.process.stderr().matches("api=\"ListGroups\"").count()
}

#[test]
fn a_level_applies_at_once_on_every_shard_and_until_the_node_stops() {
    let mut node = Node::start(2, &[]);
    assert_eq!(logged_requests(&node), 0);
    for (words, count) in [
        ("set --loggers 1 root=debug", 1),
        ("set --loggers 1 kafka.request.logger=INFO", 1),
        ("unset --loggers 1 kafka.request.logger", 2),
        ("set --loggers 1001 root=off", 2),
    ] {
        node.run(&format!("config {words}"), "");
        assert_eq!(logged_requests(&node), count, "{words}");
    }
    node.run("topic create unseen", "");
    node.wait_for_log("name=\"unseen\"");
    assert_eq!(
        trail(&node, "--action set-log-level -n 1"),
        ["set-log-level node 1: root DEBUG>OFF"]
    );

    node.stop(Stop::Terminate);
    node.start_again(1, &["--log-level", "DEBUG"]);
    assert_eq!(logged_requests(&node), 1);
    let rows = node.run_json("config describe --loggers 1").remove(0);
    let levels = Vec::from_iter(rows.as_array().unwrap().iter().map(|row| row["value"].as_str()));
    assert_eq!(levels, [Some("DEBUG"); 4]);
}

#[test]
fn a_mistake_changes_no_level() {
    let node = Node::start(1, &[]);
    let mut admin = node.connect();
    let valid = (SET, "raudal.cleaner", "WARN");
    for (change, code) in [
        ((SET, "root", "LOUD"), ErrorCode::INVALID_CONFIG),
        ((SET, "kafka.server", "WARN"), ErrorCode::INVALID_CONFIG),
        ((DELETE, "root", ""), ErrorCode::INVALID_REQUEST),
        ((APPEND, "root", "WARN"), ErrorCode::INVALID_REQUEST),
        (valid, ErrorCode::INVALID_REQUEST),
    ] {
        assert_eq!(admin.change(LOGGERS, &[valid, change]), code, "{change:?}");
    }
    assert_eq!(
        admin.change((LOGGERS.0, "2"), &[valid]),
        ErrorCode::INVALID_REQUEST
    );
    let mut dry_run = change_request(LOGGERS, &[valid]);
    dry_run.validate_only = true;
    assert_eq!(admin.call(&dry_run).responses[0].error_code, OK);
    admin.assert_setting(LOGGERS, valid.1, "INFO", config_source::DYNAMIC_BROKER_LOGGER);
}

#[test]
fn denials_are_logged_at_a_bounded_rate_and_the_others_are_counted() {
    let node = Node::with_sasl_and_acls(&[]);
    let mut ann = node.connect_as("ann");
    let start = Instant::now();
    let mut denials = 0;
    let left_out = wait_for("a line that counts the lines left out", || {
        for _ in 0..20 {
            let code = ann.change(LOGGERS, &[(SET, "root", "OFF")]);
            assert_eq!(code, ErrorCode::CLUSTER_AUTHORIZATION_FAILED);
            denials += 1;
        }
        node.logged::<usize>("left_out", "left_out").pop()
    });
    let line = "denied ALTER_CONFIGS on CLUSTER \"kafka-cluster\" to \"User:ann\" at 127.0.0.1";
    let lines = node.process.stderr().matches(line).count();
    assert!(lines <= 10 * (start.elapsed().as_secs() as usize + 1) && lines + left_out <= denials);
}

#[test]
fn retention_logs_what_it_deletes_and_why_at_a_bounded_rate() {
    const PARTITIONS: i32 = 30;
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut by_size = node.new_partition(&[("retention.bytes", "0")]);
    let records = batch(&["a", "b"]);
    by_size.append(&records);
    let bytes = records.len();
    node.wait_for_log(&format!(
        "{}-0 segments=1 bytes={bytes} first_offset=0 last_offset=1 cause=\"retention.bytes\"",
        by_size.topic.name
    ));

    let topic = node.topic(PARTITIONS, &[]);
    for index in 0..PARTITIONS {
        node.partition(&topic, index).put(HOUR_MS, "a=1");
    }
    let start = Instant::now();
    node.partition(&topic, 0).set("retention.ms", "1000");
    let lines = wait_for("every partition to be logged or counted", || {
        let lines = node.process.stderr().matches("cause=\"retention.ms\"").count();
        let counted: usize = node
            .logged::<usize>("further partitions", "partitions")
            .iter()
            .sum();
        (lines + counted == PARTITIONS as usize).then_some(lines)
    });
    assert!(
        (1..=10 * (start.elapsed().as_secs() as usize + 2)).contains(&lines),
        "{lines}"
    );
}
