//! Framing, pipelining and fairness: a misbehaving connection never harms another.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use raudal::protocol::wire::*;

use crate::support::*;

fn sized(content: &[u8]) -> Vec<u8> {
    [&(content.len() as u32).to_be_bytes(), content].concat()
}

#[test]
fn pipelined_requests_of_every_speed_are_answered_in_order() {
    for mode in [["inline", "never"], ["ring", "always"]] {
        let node = Node::start(1, &["--append-io", mode[0], "--fsync", mode[1]]);
        let mut partition = node.new_partition(&[]);
        let idle = FetchRequest {
            max_wait_ms: 10,
            min_bytes: 1,
            ..node.topic(1, &[]).fetch_request([(0, 0)])
        };
        for _ in 0..10 {
            let create = CreateTopicsRequest {
                topics: vec![new_topic(1, &[])],
                ..Default::default()
            };
            partition.send_produce(9, -1, &batch(&["answered"]));
            partition.connection.send(12, &idle, &[]);
            partition.send_produce(9, 0, &batch(&["silent"]));
            partition.connection.send(7, &create, &[]);
            partition
                .connection
                .send(12, &metadata_request(&create.topics[0].name, false), &[]);
            partition.connection.send(0, &ApiVersionsRequest::default(), &[]);
        }
        for round in 0..10 {
            assert_eq!(partition.receive_produce().base_offset.0, 2 * round);
            assert_eq!(partition.receive_fetch().1, b"");
            let created = partition.connection.receive::<CreateTopicsRequest>().topics[0].topic_id;
            assert_eq!(
                partition.connection.receive::<MetadataRequest>().topics[0].topic_id,
                created
            );
            partition.connection.receive::<ApiVersionsRequest>();
        }
    }
}

#[test]
fn a_request_may_arrive_a_byte_at_a_time() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut other = node.connect();
    let sent = batch(&["slowly"]);
    let bytes = frame(
        &partition.topic.produce_request(1, &[(0, &sent)]),
        9,
        77,
        &[&sent],
    );
    partition
        .connection
        .unanswered
        .push_back(RequestHeader::decode(&bytes[4..]).unwrap());
    for byte in bytes {
        partition.connection.stream.write_all(&[byte]).unwrap();
        other.assert_serves();
    }
    assert_eq!(partition.receive_produce().error_code.0, ErrorCode::NONE);
    assert_eq!(values(&partition.read_all()), ["slowly"]);
}

#[test]
fn a_request_that_cannot_be_answered_closes_only_its_connection() {
    let node = Node::start(1, &[]);
    let mut bystander = node.connect();
    let metadata = frame(&metadata_request("name", false), 1, 1, &[]);
    let count_at = metadata.len() - 10;
    let cases = [
        ("an empty frame", sized(b"")),
        ("a cut header", sized(&metadata[4..9])),
        ("a cut body", sized(&metadata[4..metadata.len() - 1])),
        ("a negative size", vec![0xff; 4]),
        (
            "a size past the limit",
            (100 * MIB as u32 + 1).to_be_bytes().into(),
        ),
        ("HTTP", b"GET / HTTP/1.1\r\n\r\n".into()),
        ("an unknown API", sized(&[&[0x7f, 0], &metadata[6..]].concat())),
        ("a negative API", sized(&[&[0xff, 0xff], &metadata[6..]].concat())),
        (
            "a huge count",
            sized(&[&metadata[4..count_at], &i32::MAX.to_be_bytes()].concat()),
        ),
        (
            "a version too new",
            frame(&MetadataRequest::default(), 99, 1, &[]),
        ),
        ("a version too old", frame(&FetchRequest::default(), 3, 1, &[])),
        (
            "a negative version",
            frame(&MetadataRequest::default(), -1, 1, &[]),
        ),
    ];
    for (case, bytes) in cases {
        let mut connection = node.connect();
        connection.stream.write_all(&bytes).unwrap();
        connection.assert_closed(case);
        bystander.assert_serves();
    }
}

#[test]
fn mangled_requests_never_stop_the_node() {
    let mut node = Node::start(1, &["--set", "auto.create.topics.enable=false"]);
    let mut partition = node.new_partition(&[]);
    let sent = batch(&["a", "b"]);
    partition.append(&sent);
    let topic = &partition.topic;
    let create = CreateTopicsRequest {
        topics: vec![new_topic(1, &[])],
        validate_only: true,
        timeout_ms: 1,
    };
    let sound = [
        frame(&topic.produce_request(1, &[(0, &sent)]), 8, 1, &[&sent]),
        frame(
            &FetchRequest {
                session_epoch: 0,
                ..partition.fetch_request(0)
            },
            11,
            1,
            &[],
        ),
        frame(&partition.fetch_request(0), 18, 1, &[]),
        frame(&partition.list_request(0), 5, 1, &[]),
        frame(&partition.epoch_request(0), 3, 1, &[]),
        frame(&metadata_request(&topic.name, false), 12, 1, &[]),
        frame(&create, 4, 1, &[]),
        frame(&DescribeTopicPartitionsRequest::default(), 0, 1, &[]),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for mut bytes in sound.into_iter().cycle().take(1600) {
        let at = random.usize(4..bytes.len());
        let end = (at + random.usize(1..=8)).min(bytes.len());
        bytes[at..end].fill([0, 0x7f, 0x80, 0xff][random.usize(..4)]);
        let mut stream = node.connect().stream;
        stream.write_all(&bytes).unwrap();
        // The reply, if there is one, does not matter.
        let _ = stream
            .shutdown(Shutdown::Write)
            .and_then(|()| stream.read(&mut [0]));
    }
    assert_eq!(values(&partition.read_all())[..2], ["a", "b"]);
    node.stop(Stop::Terminate);
}

#[test]
fn a_declared_size_reserves_no_memory() {
    let node = Node::start(1, &[]);
    let mut bystander = node.connect();
    bystander.assert_serves();
    let sizes = || ["VmSize", "VmRSS"].map(|name| node.process.memory_bytes(name));
    let before = sizes();
    let _liars = [(); 50].map(|()| {
        let mut connection = node.connect();
        connection.assert_serves();
        connection
            .stream
            .write_all(&[&(99 * MIB as u32).to_be_bytes()[..], &[0; 100]].concat())
            .unwrap();
        bystander.assert_serves();
        connection
    });
    let after = sizes();
    assert!(
        after[0] < before[0] + 2048 * MIB && after[1] < before[1] + 50 * MIB,
        "{before:?} to {after:?}"
    );
}

#[test]
fn a_client_that_never_reads_or_that_vanishes_harms_no_other() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    partition.append(&bulky_batch(900_000));
    let mut not_reading = node.connect();
    for _ in 0..500 {
        not_reading.send(12, &partition.fetch_request(0), &[]);
    }
    assert_eq!(partition.append(&batch(&["while it is stuck"])), 1);
    assert!(node.process.memory_bytes("VmRSS") < 200 * MIB);
    drop(not_reading);
    assert_eq!(partition.append(&batch(&["after it left"])), 2);
}

#[test]
fn a_busy_connection_does_not_starve_another() {
    let node = Node::start(1, &[]);
    let mut quiet = node.new_partition(&[]);
    let mut busy = node.connect().stream;
    let mut replies = busy.try_clone().unwrap();
    let burst = frame(&quiet.list_request(special_timestamp::LATEST), 5, 1, &[]).repeat(1000);
    let done = AtomicBool::new(false);
    let answered_bytes = AtomicUsize::new(0);
    let deadline = Instant::now() + TEST_TIMEOUT;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while let Ok(len @ 1..) = replies.read(&mut [0; 1 << 16]) {
                answered_bytes.fetch_add(len, Relaxed);
            }
        });
        let flood = scope.spawn(|| {
            while !done.load(Relaxed) && Instant::now() < deadline {
                busy.write_all(&burst).unwrap();
            }
            busy.shutdown(Shutdown::Both).unwrap();
        });
        wait_for("the flood to begin", || {
            (answered_bytes.load(Relaxed) > 0).then_some(())
        });
        for offset in 0..50 {
            assert_eq!(quiet.append(&batch(&["heard"])), offset);
        }
        assert!(
            !flood.is_finished(),
            "the quiet connection was served only after the flood"
        );
        done.store(true, Relaxed);
    });
}
