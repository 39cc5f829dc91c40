//! `raudal produce`.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use raudal::protocol::batch::Compression;
use raudal::protocol::wire::{ProduceRequest, Request, RequestHeader};
use rustix::process::Signal;

use crate::support::*;

fn numbered_lines(numbers: std::ops::Range<u32>) -> String {
    numbers.map(|number| format!("{number}\n")).collect()
}

fn wait_for_records(partition: &mut Partition, count: i64) {
    wait_for("the lines to be stored", || {
        (partition.end_offset() == count).then_some(())
    });
}

#[test]
fn lines_keep_their_bytes_but_for_line_ends_and_a_leading_mark() {
    let node = Node::start(1, &[]);
    let input = b"\xef\xbb\xbfone\r\n\n \xff\0\r two \n\xef\xbb\xbflast";
    for (topic, flags, expected) in [
        ("plain", "", &b"one\n\n \xff\0\r two \n\xef\xbb\xbflast"[..]),
        ("raw", " --raw", input),
    ] {
        let summary = node.run(&format!("produce {topic} --json{flags}"), input);
        assert_eq!(summary, format!("{{\"records\":4,\"topic\":\"{topic}\"}}\n"));
        let mut consumer = node.spawn(&format!("consume {topic}"), "");
        consumer.assert_succeeds();
        assert_eq!(consumer.stdout(), [expected, b"\n"].concat());
    }
    node.spawn("produce plain", b"\xff\xfea\0\n\0")
        .assert_fails_with(&["UTF-16", "--raw"]);
}

#[test]
fn keys_are_split_off_and_placed_as_java_places_them() {
    let node = Node::start(2, &["--set", "num.partitions=12"]);
    node.run("produce t -k \\t", "abc\tone\ttwo\n\n\tno key\nuser-42\t\n");
    let placed =
        |record: &serde_json::Value| format!("{} {} {}", record["key"], record["value"], record["partition"]);
    let mut records: Vec<_> = node.run_json("consume t").iter().map(placed).collect();
    records.sort();
    assert_eq!(
        records,
        [r#""" "no key" 9"#, r#""abc" "one\ttwo" 3"#, r#""user-42" "" 4"#]
    );
}

#[test]
fn lines_travel_in_idempotent_batches_of_the_chosen_codec() {
    let node = Node::start(1, &[]);
    for compression in Compression::ALL {
        let mut partition = node.new_partition(&[]);
        let input = numbered_lines(0..1000);
        node.run(
            &format!("produce {} -z {compression}", partition.topic.name),
            &input,
        );
        let stored = headers(&partition.read_all());
        assert!(stored.len() < 5);
        assert!(
            stored
                .iter()
                .all(|header| header.has_producer() && header.compression() == Ok(compression))
        );
        assert_eq!(node.run(&format!("consume {}", partition.topic.name), ""), input);
    }
}

#[test]
fn a_line_does_not_wait_for_the_next_even_when_that_has_begun() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut producer = node.spawn(&format!("produce {}", partition.topic.name), "first\nsec");
    wait_for_records(&mut partition, 1);
    producer.write_stdin(b"ond\n");
    wait_for_records(&mut partition, 2);
    producer.assert_succeeds();
    assert_eq!(values(&partition.read_all()), ["first", "second"]);
}

#[test]
fn batches_shrink_to_fit_and_a_line_that_never_fits_is_named() {
    let node = Node::start(1, &[]);
    let topic = node.topic(1, &[("max.message.bytes", "300")]).name;
    let fitting = numbered_lines(0..200);
    let input = format!("{fitting}{}\nafter\n", "x".repeat(300));
    node.spawn(&format!("produce {topic}"), input)
        .assert_fails_with(&["line 201:", "MESSAGE_TOO_LARGE"]);
    assert_eq!(node.run(&format!("consume {topic}"), ""), fitting);
}

#[test]
fn a_line_without_the_separator_is_named_and_those_before_it_are_stored() {
    let node = Node::start(1, &[]);
    node.spawn("produce t -k ::", "a::1\nb:2\nc::3\n")
        .assert_fails_with(&["line 2:", "separator"]);
    assert_eq!(node.run("consume t -k =", ""), "a=1\n");
}

#[test]
fn a_missing_topic_or_partition_is_named() {
    let node = Node::start(1, &["--set", "auto.create.topics.enable=false"]);
    node.spawn("produce absent", "x\n")
        .assert_fails_with(&["absent", "UNKNOWN_TOPIC"]);
    node.spawn(&format!("produce {} -p 2", node.topic(2, &[]).name), "x\n")
        .assert_fails_with(&["no partition 2"]);
}

#[test]
fn a_restart_of_the_broker_loses_and_repeats_no_line() {
    let mut node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut producer = node.spawn(
        &format!("produce {}", partition.topic.name),
        numbered_lines(0..100),
    );
    wait_for_records(&mut partition, 100);
    node.process.signal(Signal::STOP);
    producer.write_stdin(numbered_lines(100..200).as_bytes());
    node.stop(Stop::Kill);
    node.start_again_on_its_port();
    producer.assert_succeeds();
    assert_eq!(
        node.run(&format!("consume {}", partition.topic.name), ""),
        numbered_lines(0..200)
    );
}

#[test]
fn a_broker_that_stays_away_ends_the_run_at_the_first_unacknowledged_line() {
    let mut node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut producer = node.spawn(&format!("produce {} --timeout 1", partition.topic.name), "a\n");
    wait_for_records(&mut partition, 1);
    node.stop(Stop::Terminate);
    producer.write_stdin(b"b\n");
    producer.assert_fails_with(&["line 2:", &node.address()]);
}

/// Relays requests and responses until the client disconnects. If `lossy` is set, hangs up in place of relaying a
/// produce response.
fn relay(mut client: TcpStream, broker: &str, lossy: bool) -> io::Result<()> {
    let mut broker = TcpStream::connect(broker)?;
    let read_frame = |from: &mut TcpStream| {
        let mut size = [0; 4];
        from.read_exact(&mut size)?;
        let mut frame = size.to_vec();
        from.take(u32::from_be_bytes(size).into())
            .read_to_end(&mut frame)
            .map(|_| frame)
    };
    loop {
        let request = read_frame(&mut client)?;
        broker.write_all(&request)?;
        let reply = read_frame(&mut broker)?;
        if lossy && RequestHeader::decode(&request[4..]).unwrap().api_key == ProduceRequest::KEY {
            return Ok(());
        }
        client.write_all(&reply)?;
    }
}

#[test]
fn a_batch_whose_acknowledgement_is_lost_is_sent_again_and_stored_once() {
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut node = Node::start(1, &["--advertise", &proxy.local_addr().unwrap().to_string()]);
    let mut partition = node.new_partition(&[]);
    let broker = node.address();
    // After the hang-up, the client also connects once to find out whether it should have logged in.
    thread::spawn(move || [true, false, false].map(|lossy| relay(proxy.accept()?.0, &broker, lossy)));
    node.run(&format!("produce {}", partition.topic.name), "once\n");
    assert_eq!(values(&partition.read_all()), ["once"]);
    node.stop(Stop::Terminate);
    assert_eq!(node.total("produce_requests"), 2);
}
