//! Starting again after a kill, with files that are torn, missing or damaged.

use std::fs;
use std::path::Path;

use raudal::protocol::wire::*;

use crate::support::*;

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, &bytes).unwrap();
    bytes
}

/// Creates a topic of two partitions. The first has three segments of three batches, and the second has one record.
fn filled_topic(node: &Node) -> Topic {
    let topic = node.topic(2, &[("segment.bytes", "1048576")]);
    let mut partition = node.partition(&topic, 0);
    for _ in 0..9 {
        partition.append(&bulky_batch(300_000));
    }
    node.partition(&topic, 1).append(&batch(&["healthy"]));
    topic
}

#[test]
fn every_acknowledged_record_survives_a_kill_amid_writes() {
    for mode in [
        ["inline", "interval"],
        ["ring", "never"],
        ["ring", "always"],
        ["inline", "always"],
    ] {
        let args = ["--append-io", mode[0], "--fsync", mode[1]];
        let mut node = Node::start(1, &args);
        let topic = node.topic(1, &[("segment.bytes", "1048576")]);
        let mut acknowledged = Vec::new();
        for _ in 0..3 {
            let mut partition = node.partition(&topic, 0);
            let sent = [(); 30].map(|()| bulky_batch(40_000));
            sent.iter().for_each(|batch| partition.send_produce(9, -1, batch));
            for batch in &sent[..15] {
                acknowledged.push((partition.receive_produce().base_offset.0, headers(batch)[0].crc));
            }
            node.stop(Stop::Kill);
            node.start_again(1, &args);
        }
        let stored = headers(&node.partition(&topic, 0).read_all());
        for (offset, crc) in acknowledged {
            assert_eq!(stored[offset as usize].crc, crc, "offset {offset} with {mode:?}");
        }
    }
}

#[test]
fn many_partitions_that_share_their_syncs_keep_their_records_and_need_no_scan_after_a_stop() {
    // A shard shares its syncs from 256 partitions on.
    const PARTITIONS: i32 = 300;
    let mut node = Node::start(1, &[]);
    let topic = node.topic(PARTITIONS, &[]);
    let sent = batch(&["one"]);
    let batches: Vec<_> = (0..PARTITIONS).map(|index| (index, &sent[..])).collect();
    for stop in [Stop::Terminate, Stop::Kill, Stop::Terminate] {
        let mut connection = node.connect();
        connection.send(
            newest::<ProduceRequest>(),
            &topic.produce_request(-1, &batches),
            &vec![&sent[..]; batches.len()],
        );
        connection.receive::<ProduceRequest>();
        node.stop(stop);
        let can_share = !node
            .process
            .stderr()
            .contains("a stop will sync each partition by itself");
        let expected = (can_share && matches!(stop, Stop::Terminate)).then_some(PARTITIONS);
        assert_eq!(
            node.logged::<i32>("stored checkpoints with shared syncs", "shared"),
            Vec::from_iter(expected)
        );
        node.start_again(1, &[]);
    }
    assert_eq!(
        node.logged::<u64>("shard recovered", "checked_bytes").last(),
        Some(&0)
    );
    let mut connection = node.connect();
    let response = connection.call(&topic.fetch_request((0..PARTITIONS).map(|index| (index, 0))));
    let found: Vec<_> = connection
        .fetched(&response)
        .iter()
        .flat_map(|(_, bytes)| values(bytes))
        .collect();
    assert_eq!(found, vec!["one"; 3 * batches.len()]);
}

#[test]
fn a_torn_tail_is_cut_and_writing_goes_on() {
    let next = altered(&batch(&["torn"]), |header, _| header.base_offset.0 = 2);
    let mut bad_checksum = next.clone();
    *bad_checksum.last_mut().unwrap() ^= 1;
    let huge_length = [&next[..8], &i32::MAX.to_be_bytes(), &next[12..]].concat();
    let tails = [
        &next[..7],
        &next[..next.len() - 1],
        &bad_checksum,
        &huge_length,
        &[0; 5000],
        &[0xa7; 5000],
    ];

    let mut node = Node::start(1, &["--fsync", "never"]);
    let topic = node.topic(tails.len() as i32, &[]);
    for (index, _) in (0..).zip(tails) {
        node.partition(&topic, index).append(&batch(&["a", "b"]));
    }
    node.wait_for_segments();
    node.stop(Stop::Kill);
    for (index, tail) in (0..).zip(tails) {
        edit(&node.files(&topic, index, ".log")[0], |bytes| bytes.extend(tail));
    }
    node.start_again(1, &[]);
    for (index, _) in (0..).zip(tails) {
        let mut partition = node.partition(&topic, index);
        assert_eq!(partition.produce(&batch(&["c"])), Ok(2), "tail {index}");
        let served = partition.read_all();
        assert_eq!(values(&served), ["a", "b", "c"]);
        node.wait_for_segments();
        assert_eq!(fs::read(&node.files(&topic, index, ".log")[0]).unwrap(), served);
    }
}

#[test]
fn missing_or_garbled_indexes_and_checkpoints_are_rebuilt() {
    let damages: [fn(&Path); 3] = [
        |path| fs::remove_file(path).unwrap(),
        |path| drop(edit(path, |bytes| bytes.fill(0xa7))),
        |path| drop(edit(path, |bytes| bytes.truncate(5))),
    ];
    let mut node = Node::start(1, &[]);
    let topic = filled_topic(&node);
    let stored = headers(&node.partition(&topic, 0).read_all());
    for suffix in ["index", "recovery.checkpoint"] {
        for (round, damage) in damages.iter().enumerate() {
            node.stop(Stop::Terminate);
            let files = node.files(&topic, 0, suffix);
            assert!(!files.is_empty());
            files.iter().for_each(|path| damage(path));
            node.start_again(1, &[]);
            let mut partition = node.partition(&topic, 0);
            for header in &stored {
                let fetched = partition
                    .fetch(header.base_offset.0)
                    .map(|bytes| headers(&bytes)[0]);
                assert_eq!(fetched, Ok(*header), "{suffix}, damage {round}");
                let first = stored
                    .iter()
                    .find(|other| other.max_timestamp_ms >= header.max_timestamp_ms);
                assert_eq!(
                    partition.list(header.max_timestamp_ms).offset,
                    first.unwrap().base_offset
                );
            }
        }
    }
}

/// Starts the node, and checks that the damage to `path` takes only its own partition offline.
#[track_caller]
fn assert_damage_is_reported(node: &mut Node, topic: &Topic, path: &Path) {
    let damaged = fs::read(path).unwrap();
    node.start_again(1, &[]);
    node.wait_for_leader(topic, -1);
    let mut partition = node.connect().for_partition(topic, 0);
    assert_eq!(
        partition.fetch(0).map(|bytes| bytes.len()),
        Err(ErrorCode::NOT_LEADER_OR_FOLLOWER)
    );
    assert_eq!(
        partition.produce(&batch(&["refused"])),
        Err(ErrorCode::NOT_LEADER_OR_FOLLOWER)
    );
    assert_eq!(values(&node.partition(topic, 1).read_all()), ["healthy"]);
    node.stop(Stop::Terminate);
    assert!(
        node.process
            .stderr()
            .contains(path.file_name().unwrap().to_str().unwrap())
    );
    assert!(fs::read(path).unwrap() == damaged, "the damaged file was changed");
    assert_eq!(node.files(topic, 0, ".log").len(), 3);
}

#[test]
fn a_flipped_byte_in_synced_data_is_reported_and_never_cut_away() {
    for segment in [0, 2] {
        let mut node = Node::start(1, &["--fsync", "always"]);
        let topic = filled_topic(&node);
        node.stop(Stop::Kill);
        node.files(&topic, 0, "recovery.checkpoint")
            .iter()
            .for_each(|path| fs::remove_file(path).unwrap());
        let path = node.files(&topic, 0, ".log").remove(segment);
        edit(&path, |bytes| bytes[400_000] ^= 1);
        // The second start shows that the first did not mark the damaged log as recovered.
        assert_damage_is_reported(&mut node, &topic, &path);
        assert_damage_is_reported(&mut node, &topic, &path);

        edit(&path, |bytes| bytes[400_000] ^= 1);
        node.start_again(1, &[]);
        node.wait_for_leader(&topic, 1);
        assert_eq!(headers(&node.partition(&topic, 0).read_all()).len(), 9);
    }
}

#[test]
fn a_synced_segment_that_has_shrunk_is_reported() {
    for segment in [1, 2] {
        let mut node = Node::start(1, &[]);
        let topic = filled_topic(&node);
        node.stop(Stop::Terminate);
        let path = node.files(&topic, 0, ".log").remove(segment);
        edit(&path, |bytes| bytes.truncate(400_000));
        assert_damage_is_reported(&mut node, &topic, &path);
    }
}

#[test]
fn synced_data_is_not_scanned_again() {
    let mut node = Node::start(1, &[]);
    let topic = filled_topic(&node);
    node.stop(Stop::Terminate);
    // Only a scan of the whole segment could notice this flipped bit.
    edit(&node.files(&topic, 0, ".log")[0], |bytes| bytes[400_000] ^= 1);
    node.start_again(1, &[]);
    assert_eq!(node.partition(&topic, 0).produce(&batch(&["unsynced"])), Ok(9));
    node.restart(Stop::Kill);
    assert_eq!(node.partition(&topic, 0).end_offset(), 10);
}
