//! Requests that are small on the wire, and large in memory or in work.

use std::io::Read;
use std::net::Shutdown;

use bytes::Bytes;
use raudal::protocol::batch::{Compression, Header};
use raudal::protocol::ids::Uuid;
use raudal::protocol::wire::*;

use crate::support::*;

const SMALL_BUDGET: &str = "raudal.handling.memory.bytes=64KiB";

/// Returns a long-polling fetch of one partition, which also names many topics that have no partitions.
fn wide_poll(partition: &Partition, topics: usize) -> FetchRequest {
    let mut request = FetchRequest {
        min_bytes: 1,
        max_wait_ms: FOREVER_MS,
        ..partition.fetch_request(0)
    };
    request.topics.resize(
        topics,
        FetchTopic {
            topic_id: Uuid([7; 16]),
            ..Default::default()
        },
    );
    request
}

/// Creates topics, and returns the DescribeConfigs request that gets the largest response about them.
fn describe_new_topics(node: &Node, count: usize) -> DescribeConfigsRequest {
    let topics = (0..count).map(|_| new_topic(1, &[])).collect();
    let created = node.connect().call(&CreateTopicsRequest {
        topics,
        ..Default::default()
    });
    let resources = created.topics.into_iter().map(|topic| ConfigResource {
        resource_type: resource_type::TOPIC,
        resource_name: topic.name,
        configuration_keys: None,
    });
    DescribeConfigsRequest {
        resources: resources.collect(),
        include_synonyms: true,
        include_documentation: true,
    }
}

/// Sends one produce request that repeats the same batch for one partition `count` times.
fn send_many(partition: &mut Partition, acks: i16, batch: &[u8], count: usize) {
    let request = partition.topic.produce_request(acks, &vec![(0, batch); count]);
    partition
        .connection
        .send(newest::<ProduceRequest>(), &request, &vec![batch; count]);
}

/// Returns a valid batch that is compressed to about a kilobyte, with one record of `len` zeros.
fn zeros(len: usize) -> Vec<u8> {
    build_batch(Compression::Zstd, [(now_ms(), &vec![0; len][..])])
}

/// Starts a node whose allocator returns freed memory at once. It otherwise keeps that for a while, which adds tens of
/// mebibytes to the peak, depending on the machine's speed.
fn node_with_exact_peak(args: &[&str]) -> Node {
    Node::start_command(|dir| {
        let mut command = serve(dir, 1, args);
        command.env("MIMALLOC_PURGE_DELAY", "0");
        command
    })
}

fn growth_of_peak(node: &Node, work: impl FnOnce()) -> usize {
    let before = node.process.memory_bytes("VmHWM");
    work();
    node.process.memory_bytes("VmHWM") - before
}

#[test]
fn wide_long_polls_take_turns_and_are_all_answered() {
    const POLLS: usize = 50;
    let node = node_with_exact_peak(&WITH_HTTP);
    let mut partition = node.new_partition(&[]);
    let poll = wide_poll(&partition, 42_000);
    let requests = node.metrics().sum("raudal_requests_total");
    let grown_bytes = growth_of_peak(&node, || {
        let mut polls = [(); POLLS].map(|()| node.connect());
        // In version 12 a topic takes three bytes.
        polls
            .iter_mut()
            .for_each(|connection| connection.send(12, &poll, &[]));
        node.wait_for_metrics("the polls", |it| {
            it.sum("raudal_requests_total") >= requests + POLLS as f64
        });
        partition.append(&batch(&["a"]));
        for connection in &mut polls {
            assert_eq!(
                connection.receive::<FetchRequest>().responses[0].partitions[0].error_code,
                OK
            );
        }
    });
    assert!(grown_bytes < 100 * MIB, "{grown_bytes}");
    node.wait_for_metrics("the memory to be free", |it| {
        it.sum("raudal_shard_client_buffer_bytes") == 0.0
    });
}

#[test]
fn a_wide_long_poll_ends_early_only_when_another_request_needs_its_memory() {
    let node = Node::with_http(1, &[SMALL_BUDGET]);
    let mut partition = node.new_partition(&[]);
    let poll = wide_poll(&partition, 1000);
    let mut other = node.connect();
    partition.connection.send(12, &poll, &[]);
    node.wait_for_metrics("the poll", |it| it.sum("raudal_shard_unanswered_requests") == 1.0);
    other.assert_serves();
    partition.connection.assert_no_reply_yet();

    other.call_in(
        12,
        &FetchRequest {
            max_wait_ms: 0,
            ..poll
        },
    );
    assert!(partition.receive_fetch().1.is_empty());
}

#[test]
fn many_clients_that_describe_many_topics_at_once_all_get_their_answer() {
    let node = node_with_exact_peak(&[
        "--set",
        "raudal.handling.memory.bytes=8MiB",
        "--set",
        "raudal.reply.memory.bytes=2MiB",
    ]);
    let request = describe_new_topics(&node, 200);
    let mut connection = node.connect();
    assert!(
        connection
            .call(&request)
            .results
            .iter()
            .all(|result| result.configs.len() > 20)
    );
    let expected = &connection.reply;
    let grown_bytes = growth_of_peak(&node, || {
        std::thread::scope(|scope| {
            for _ in 0..150 {
                scope.spawn(|| {
                    let mut connection = node.connect();
                    // The last client waits for the answers to all the others.
                    let timeout = Some(10 * TEST_TIMEOUT);
                    connection.stream.set_read_timeout(timeout).unwrap();
                    let mut reply = vec![0; 4 + expected.len()];
                    connection.send(newest::<DescribeConfigsRequest>(), &request, &[]);
                    connection.read_exact(&mut reply).unwrap();
                    assert!(reply[4..] == *expected);
                });
            }
        });
    });
    // The replies alone add up to over 120 MiB. The node may use its two budgets, 32 MiB of spare buffers, and the
    // 64 KiB that each request gets outside the budgets.
    assert!(grown_bytes < 80 * MIB, "{grown_bytes}");
}

#[test]
fn a_request_past_the_limit_is_refused_with_the_name_of_the_setting() {
    let node = Node::start(1, &["--set", "raudal.handling.max.bytes=1MiB"]);
    let request = describe_new_topics(&node, 100);
    let mut partition = node.new_partition(&[]);
    let results = partition.connection.call(&request).results;
    assert_eq!(
        (results[0].error_code, results[99].error_code),
        (OK, ErrorCode::POLICY_VIOLATION)
    );
    assert!(
        results[99]
            .error_message
            .as_ref()
            .unwrap()
            .contains("raudal.handling.max.bytes")
    );

    partition.connection.send(12, &wide_poll(&partition, 5000), &[]);
    partition.connection.assert_closed("a request past the limit");
    node.wait_for_log("raudal.handling.max.bytes");
}

#[test]
fn members_that_wait_for_a_rebalance_hold_none_of_the_memory_for_answers() {
    let node = Node::for_groups(1, &[SMALL_BUDGET]);
    let mut group = node.group();
    let mut leader = group.worker().alone();
    let mut joiners = [(); 3].map(|()| group.worker());
    for joiner in &mut joiners {
        joiner.request.protocols[0].metadata = Bytes::from(vec![0; 300_000]);
        joiner.start_join();
    }
    wait_for("the joins", || {
        (group.describe().members.len() == 4).then_some(())
    });
    assert_eq!(leader.join().members.len(), 4);
    joiners.iter_mut().for_each(|joiner| _ = joiner.finish_join());
}

#[test]
fn a_produce_of_many_bombs_is_refused_after_the_first_few() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut frame = Vec::new();
    Compression::Zstd
        .compress(&vec![0; 16 * MIB], &mut frame)
        .unwrap();
    let bomb = altered(&zeros(1), |_: &mut Header, body| *body = frame.repeat(5));
    send_many(&mut partition, -1, &bomb, 2000);
    let answers = partition
        .connection
        .receive::<ProduceRequest>()
        .responses
        .remove(0)
        .partition_responses;
    let count = |code| {
        answers
            .iter()
            .filter(|answer| answer.error_code.0 == code)
            .count()
    };
    let examined = count(ErrorCode::MESSAGE_TOO_LARGE);
    assert!((1..10).contains(&examined), "{examined}");
    assert_eq!(count(ErrorCode::NOT_ENOUGH_REPLICAS), 2000 - examined);
    assert_eq!(partition.produce(&zeros(8 * MIB)), Ok(0));
}

#[test]
fn costly_produces_end_when_their_client_hangs_up_unless_it_expects_no_reply() {
    const REQUESTS: i64 = 30;
    let node = Node::start(1, &[]);
    let costly = zeros(8 * MIB);
    for acks in [1, 0] {
        let mut partition = node.new_partition(&[]);
        node.process.pause();
        (0..REQUESTS).for_each(|_| send_many(&mut partition, acks, &costly, 1));
        partition.connection.stream.shutdown(Shutdown::Write).unwrap();
        node.process.signal(rustix::process::Signal::CONT);
        partition.connection.read_to_end(&mut Vec::new()).unwrap();
        let stored = node.partition(&partition.topic, 0).end_offset();
        assert_eq!(stored, if acks == 0 { REQUESTS } else { 1 });
    }
}
