//! The node's log: its two formats, and slow requests.

use std::net::TcpListener;
use std::time::Instant;

use raudal::protocol::wire::*;
use serde_json::{Value, json};

use crate::support::*;

fn events(process: &Process) -> Vec<Value> {
    let log = process.stderr();
    let whole = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole
        .map(|line| serde_json::from_str(line).expect(line))
        .collect()
}

fn greet_as(connection: &mut Connection, client_id: &str) {
    let mut frame = Vec::new();
    encode_request(
        &ApiVersionsRequest::default(),
        0,
        0,
        client_id,
        &mut frame,
        &mut Vec::new(),
    );
    std::io::Write::write_all(&mut connection.stream, &frame).unwrap();
    connection.unanswered.push_back(RequestHeader {
        api_key: ApiVersionsRequest::KEY,
        version: 0,
        correlation_id: 0,
    });
    connection.receive::<ApiVersionsRequest>();
}

const AWKWARD: &str = "a\"\n\x1b[2J\u{9b}\u{202e}";

#[test]
fn in_json_every_line_is_an_object_and_a_connection_keeps_its_id() {
    let node = Node::launch(|dir| serve(dir, 1, &["--log-format", "json", "--slow-request-ms", "0"]));
    let with = |message: &str| {
        let all = events(&node.process).into_iter();
        all.filter(|event| event["message"].as_str().unwrap().starts_with(message))
            .collect::<Vec<_>>()
    };
    let port = wait_for("the port", || with("shard listening").pop())["port"]
        .as_u64()
        .unwrap() as u16;
    let [mut first, mut second] = [port; 2].map(Connection::open);
    greet_as(&mut first, AWKWARD);
    second.assert_serves();
    first.send(99, &MetadataRequest::default(), &[]);
    let closed = wait_for("the warning", || with("closed the connection").pop());

    let slow = with("slow request");
    assert_eq!(
        (slow.len(), &slow[0]["client_id"], &slow[0]["api"]),
        (2, &json!(AWKWARD), &json!("ApiVersions"))
    );
    assert!(slow[0]["level"] == "WARN" && slow[0]["timestamp"].is_string() && slow[0]["took_ms"].is_u64());
    assert!(closed["connection"] == slow[0]["connection"] && closed["connection"] != slow[1]["connection"]);
    assert!(!node.process.stderr().contains(['\x1b', '\u{9b}', '\u{202e}']));
}

#[test]
fn in_json_a_failure_to_start_is_an_event_too() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let args = [
        "--log-format",
        "json",
        "--listen",
        &taken.local_addr().unwrap().to_string(),
    ];
    let mut node = Node::launch(|dir| serve(dir, 1, &args));
    node.process.assert_fails_with(&[args[3]]);
    assert_eq!(events(&node.process).last().unwrap()["level"], "ERROR");
}

#[test]
fn slow_requests_are_all_counted_and_logged_on_one_line_each_at_a_bounded_rate() {
    let node = Node::with_http(1, &["raudal.slow.request.ms=0"]);
    let start = Instant::now();
    let mut connection = node.connect();
    (0..500).for_each(|_| greet_as(&mut connection, AWKWARD));
    assert_eq!(node.metrics().sum("raudal_slow_requests_total"), 500.0);
    let lines = node.logged::<u64>("slow request", "took_ms").len() as u64;
    assert!(
        (10..=10 * (start.elapsed().as_secs() + 1)).contains(&lines),
        "{lines}"
    );
    assert!(!node.process.stderr().contains(['\x1b', '\u{9b}', '\u{202e}']));
}

#[test]
fn a_wait_that_a_request_asked_for_is_not_slowness_but_a_wait_for_replicas_is() {
    const WAIT_MS: i32 = 2000;
    let settings = [
        "raudal.slow.request.ms=1900",
        "group.initial.rebalance.delay.ms=2000",
        "broker.session.timeout.ms=60000",
    ];
    let mut cluster = Cluster::of_three(1, &settings);
    let group = cluster.group("readers");
    let home = group.broker.0;
    let controller = cluster.controller();
    let paused = (1..=3).find(|id| ![home, controller].contains(id)).unwrap();
    let topic = cluster.topic_on(&[home, paused], &[]);
    let [mut producer, mut consumer] = [(); 2].map(|()| cluster.leader(&topic));
    let long_poll = FetchRequest {
        min_bytes: 1,
        max_wait_ms: WAIT_MS,
        ..consumer.fetch_request(0)
    };
    consumer
        .connection
        .send(newest::<FetchRequest>(), &long_poll, &[]);
    assert_eq!(group.worker().join().error_code, OK);
    assert!(consumer.receive_fetch().1.is_empty());

    cluster.pause(paused);
    let records = batch(&["a"]);
    let request = ProduceRequest {
        timeout_ms: WAIT_MS,
        ..topic.produce_request(-1, &[(0, &records)])
    };
    producer
        .connection
        .send(newest::<ProduceRequest>(), &request, &[&records]);
    assert_eq!(
        producer.receive_produce().error_code.0,
        ErrorCode::REQUEST_TIMED_OUT
    );
    let slow = cluster[home].logged::<String>("slow request", "api");
    let count = |api: &str| slow.iter().filter(|it| it.trim_matches('"') == api).count();
    assert_eq!(["Produce", "Fetch", "JoinGroup"].map(count), [1, 0, 0]);
}
