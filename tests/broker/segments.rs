//! The log on disk: rolling segments, and sending bytes that are in the page cache and bytes that are not.

use std::fs::{self, File};

use raudal::protocol::batch::Compression;
use rustix::fs::{Advice, fadvise};

use crate::support::*;

fn segment_offsets(node: &Node, topic: &Topic) -> Vec<i64> {
    let logs = node.files(topic, 0, ".log");
    logs.iter()
        .map(|path| path.file_stem().unwrap().to_str().unwrap().parse().unwrap())
        .collect()
}

#[test]
fn a_segment_rolls_before_it_outgrows_its_size_and_holds_the_bytes_that_are_served() {
    for append_io in ["inline", "ring"] {
        let mut node = Node::start(1, &["--append-io", append_io]);
        let mut partition = node.new_partition(&[("segment.bytes", "1048576")]);
        for _ in 0..8 {
            partition.send_produce(9, -1, &bulky_batch(300_000));
        }
        for offset in 0..8 {
            assert_eq!(partition.receive_produce().base_offset.0, offset);
        }
        let served = partition.read_all();
        let topic = &partition.topic;
        node.stop(Stop::Terminate);
        assert_eq!(segment_offsets(&node, topic), [0, 3, 6]);
        let logs: Vec<_> = node
            .files(topic, 0, ".log")
            .iter()
            .map(|path| fs::read(path).unwrap())
            .collect();
        assert!(logs.concat() == served);
        for name in ["00000000000000000003.index", "00000000000000000003.timeindex"] {
            assert_eq!(node.files(topic, 0, name).len(), 1, "{name}");
        }
    }
}

#[test]
fn a_segment_rolls_when_a_record_is_too_much_newer_than_its_first_even_across_a_restart() {
    let mut node = Node::start(1, &[]);
    let topic = node.topic(1, &[("segment.ms", "60000")]);
    let start = now_ms() - 600_000;
    for ages_ms in [[0, 60_000, 60_001], [100_000, 130_000, 0]] {
        for age_ms in ages_ms {
            node.partition(&topic, 0)
                .append(&timed_batch(Compression::None, &[start + age_ms]));
        }
        node.restart(Stop::Terminate);
    }
    assert_eq!(segment_offsets(&node, &topic), [0, 2, 4]);
    let mut partition = node.partition(&topic, 0);
    assert_eq!(
        [1, 60_001, 100_001].map(|age_ms| partition.list(start + age_ms).offset.0),
        [1, 2, 4]
    );
}

/// Writes a few megabytes, calls `meanwhile` on their segment file, and reads them back. Then stops the node.
fn write_then_read(meanwhile: impl Fn(&File)) -> (Node, usize) {
    let mut node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    for _ in 0..4 {
        partition.append(&bulky_batch(700_000));
    }
    let path = node.files(&partition.topic, 0, ".log").remove(0);
    let stored = fs::read(&path).unwrap();
    meanwhile(&File::open(path).unwrap());
    assert!(partition.read_all() == stored);
    node.stop(Stop::Terminate);
    (node, stored.len())
}

#[test]
fn warm_bytes_leave_by_sendfile_without_a_read() {
    let (node, size) = write_then_read(|_| ());
    assert_eq!(
        (node.total("sendfile_bytes"), node.total("cold_read_bytes")),
        (size, 0)
    );
}

#[test]
fn cold_bytes_are_read_through_the_ring() {
    let (node, _) = write_then_read(|file| {
        file.sync_all().unwrap();
        fadvise(file, 0, None, Advice::DontNeed).unwrap();
    });
    assert!(
        node.total("cold_read_bytes") > 0,
        "this test needs a target directory on a disk, not in memory"
    );
}

#[test]
fn a_cold_consumers_next_batch_is_read_before_it_asks() {
    let mut node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let batch = bulky_batch(900_000);
    for _ in 0..6 {
        partition.append(&batch);
    }
    let topic = partition.topic;
    node.stop(Stop::Terminate);
    // The third batch is damaged, so the node's count of damage shows how far it has read.
    let path = node.files(&topic, 0, ".log").remove(0);
    let mut stored = fs::read(&path).unwrap();
    stored[batch.len() * 5 / 2] ^= 1;
    fs::write(&path, stored).unwrap();
    // The scrub is slowed down, so that it does not find the damage instead.
    let slow_scrub = ["--set", "raudal.scrub.bytes.per.second=1024"];
    node.start_again(1, &[&WITH_HTTP[..], &slow_scrub].concat());

    let mut partition = node.partition(&topic, 0);
    for offset in 0..2 {
        let mut request = partition.fetch_request(offset);
        request.topics[0].partitions[0].partition_max_bytes = 1;
        assert_eq!(partition.fetch_with(&request).1.len(), batch.len());
    }
    node.wait_for_metrics("the read of the third batch", |metrics| {
        metrics.sum("raudal_damaged_ranges_total") > 0.0
    });
}
