//! Reading committed records, with Fetch and ListOffsets.

use raudal::protocol::wire::*;

use crate::support::Generation::*;
use crate::support::*;

#[test]
fn the_last_stable_offset_is_exclusive() {
    let node = Node::for_transactions(1, &[]);
    let mut partition = node.new_partition(&[]);
    let [mut first, mut second] = GENERATIONS.map(|generation| node.transactional_producer(generation));
    partition.put(0, "k=a");
    first.write(&mut partition, "k=no");
    second.write(&mut partition, "k=b");
    partition.put(0, "k=c");
    for version in FetchRequest::VERSIONS {
        for (offset, expected) in [(0, vec![0]), (1, vec![]), (3, vec![])] {
            let (found, bytes) = partition.fetch_in(version, &partition.committed_request(offset));
            assert_eq!(
                (
                    found.error_code,
                    found.last_stable_offset.0,
                    found.high_watermark.0
                ),
                (OK, 1, 4)
            );
            assert_eq!(base_offsets(&bytes), expected, "v{version} from {offset}");
        }
    }
    assert_eq!(values(&partition.read_all()), ["a", "no", "b", "c"]);
    first.end(ABORT);
    assert_eq!(
        (partition.stable_offset(), partition.committed()),
        (2, vec!["a".to_owned()])
    );
    second.end(COMMIT);
    assert_eq!(partition.committed(), ["a", "b", "c"]);
}

#[test]
fn a_fetch_names_only_the_aborted_transactions_that_reach_into_it() {
    let node = Node::for_transactions(1, &[]);
    let mut partition = node.new_partition(&[]);
    let [mut long, mut short] = GENERATIONS.map(|generation| node.transactional_producer(generation));
    long.write(&mut partition, "k=no");
    short.transact(&mut partition, "k=no", ABORT);
    short.transact(&mut partition, "k=a", COMMIT);
    long.transact(&mut partition, "k=no", ABORT);
    long.transact(&mut partition, "k=b", COMMIT);
    let both = [(0, long.identity.0), (1, short.identity.0)];
    for (offset, max_bytes, count) in [
        (0, 1, 1),
        (0, i32::MAX, 2),
        (2, 1, 2),
        (3, i32::MAX, 1),
        (7, i32::MAX, 0),
    ] {
        let (found, _) = partition.fetch_with(&FetchRequest {
            max_bytes,
            ..partition.committed_request(offset)
        });
        assert_eq!(aborts(&found), both[..count], "{max_bytes} bytes from {offset}");
    }
    assert_eq!(aborts(&partition.fetch_with(&partition.fetch_request(0)).0), []);
}

#[test]
fn interleaved_transactions_read_the_same_from_any_offset_with_any_fetch_size() {
    let node = Node::for_transactions(1, &[]);
    let mut partition = node.new_partition(&[("segment.ms", "1")]);
    let mut random = fastrand::Rng::with_seed(8);
    let mut producers =
        [Older, Newer, Newer].map(|generation| (node.transactional_producer(generation), Vec::new()));
    let mut expected = Vec::new();
    for step in (0..60).map(Some).chain([None]) {
        if let Some(step) = step {
            let (producer, open) = &mut producers[random.usize(..3)];
            open.push((partition.end_offset(), step.to_string()));
            producer.write(&mut partition, &format!("k={step}"));
        }
        for (producer, open) in &mut producers {
            if !open.is_empty() && (step.is_none() || random.u8(..6) == 0) {
                let commits = random.bool();
                producer.end(commits);
                expected.extend(open.drain(..).filter(|_| commits));
            }
        }
    }
    expected.sort();
    for (start, max_bytes) in (0..partition.end_offset()).zip([1, 300, i32::MAX].into_iter().cycle()) {
        let rest: Vec<_> = expected
            .iter()
            .filter(|it| it.0 >= start)
            .map(|it| it.1.clone())
            .collect();
        assert_eq!(
            partition.committed_from(start, max_bytes),
            rest,
            "{max_bytes} bytes from {start}"
        );
    }
}

#[test]
fn a_long_poll_sleeps_through_open_records_and_wakes_at_the_marker() {
    let node = Node::for_transactions(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut producer = node.transactional_producer(Newer);
    let mut reader = node.partition(&partition.topic, 0);
    for (offset, commits) in [(0, COMMIT), (3, ABORT)] {
        let request = FetchRequest {
            max_wait_ms: FOREVER_MS,
            min_bytes: 1,
            ..reader.committed_request(offset)
        };
        reader.connection.send(newest::<FetchRequest>(), &request, &[]);
        producer.write(&mut partition, "k=a");
        producer.write(&mut partition, "k=b");
        reader.connection.assert_no_reply_yet();
        producer.decide(commits);
        let (found, bytes) = reader.receive_fetch();
        assert_eq!(base_offsets(&bytes), [offset, offset + 1, offset + 2]);
        assert_eq!(aborts(&found).is_empty(), commits);
    }
}

#[test]
fn committed_records_leave_by_sendfile() {
    let mut node = Node::for_transactions(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut producer = node.transactional_producer(Newer);
    let words = format!("k={}", "v".repeat(50_000));
    producer.transact(&mut partition, &words, ABORT);
    producer.transact(&mut partition, &words, COMMIT);
    producer.write(&mut partition, &words);
    node.wait_for_segments();
    let (found, bytes) = partition.fetch_with(&partition.committed_request(0));
    assert_eq!(
        (base_offsets(&bytes), aborts(&found)),
        (vec![0, 1, 2, 3], vec![(0, producer.identity.0)])
    );
    node.stop(Stop::Terminate);
    assert_eq!(node.total("sendfile_bytes"), bytes.len());
}

#[test]
fn a_search_by_time_finds_no_undecided_record() {
    let node = Node::for_transactions(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut producer = node.transactional_producer(Newer);
    partition.put(HOUR_MS, "k=a");
    producer.write(&mut partition, "k=b");
    let recently_ms = now_ms() - MINUTE_MS;
    assert_eq!(
        [partition.list_committed(0), partition.list_committed(recently_ms)],
        [0, -1]
    );
    assert_eq!(partition.list(recently_ms).offset.0, 1);
    producer.end(COMMIT);
    assert_eq!(partition.list_committed(recently_ms), 1);
}

#[test]
fn a_transaction_whose_start_was_deleted_is_still_aborted() {
    let node = Node::for_transactions(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut producer = node.transactional_producer(Newer);
    producer.write(&mut partition, "k=no");
    producer.write(&mut partition, "k=no");
    partition.put(0, "k=a");
    assert_eq!((partition.trim(1), partition.stable_offset()), (Ok(1), 1));
    producer.end(ABORT);
    assert_eq!(partition.committed_from(1, 1), ["a"]);
}
