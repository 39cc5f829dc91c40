//! The journal of the real binary: its contents after a kill, and how a restart and `raudal log` use them.

use std::fs;
use std::path::{Path, PathBuf};

use raudal::protocol::wire::*;

use crate::support::*;

/// Flags under which no background sync runs, so that the journal stays the only copy on the disk.
const NO_ROUNDS: &[&str] = &["--fsync-interval-ms", "86400000"];

fn journal_files(node: &Node) -> Vec<PathBuf> {
    let paths = fs::read_dir(node.dir().join("journal"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = paths
        .filter(|path| path.extension() == Some("journal".as_ref()))
        .collect();
    files.sort();
    files
}

fn log(words: &str, path: &Path) -> Process {
    Process::spawn(raudal().arg("log").args(words.split(' ')).arg(path))
}

fn printed(words: &str, path: &Path) -> String {
    log(words, path).assert_succeeds()
}

/// Returns a killed node whose partitions each have three records in the journal. Their segments are as empty as a
/// power cut may leave them.
fn crashed(shards: usize, partitions: i32) -> (Node, Topic) {
    let mut node = Node::start(shards, NO_ROUNDS);
    let topic = node.topic(partitions, &[]);
    for value in ["one", "two", "three"] {
        (0..partitions).for_each(|index| _ = node.partition(&topic, index).append(&batch(&[value])));
    }
    node.stop(Stop::Kill);
    (0..partitions).for_each(|index| fs::write(&node.files(&topic, index, ".log")[0], "").unwrap());
    (node, topic)
}

fn flip_bit(path: &Path, byte: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[byte] ^= 1;
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_start_with_any_number_of_shards_replays_every_journal() {
    for (before, after) in [(1, 1), (2, 1), (1, 2)] {
        let (mut node, topic) = crashed(before, 4);
        node.start_again(after, &[]);
        for index in 0..4 {
            assert_eq!(
                values(&node.partition(&topic, index).read_all()),
                ["one", "two", "three"]
            );
        }
        assert_eq!(node.logged::<usize>("replayed the journal", "partitions"), [4]);
    }
}

#[test]
fn a_clean_stop_leaves_whole_segments_and_no_journal_file() {
    let mut node = Node::start(1, NO_ROUNDS);
    let mut partition = node.new_partition(&[]);
    partition.append(&batch(&["one"]));
    assert!(!journal_files(&node).is_empty());
    let served = partition.read_all();
    node.stop(Stop::Terminate);
    assert_eq!(journal_files(&node), [] as [PathBuf; 0]);
    assert_eq!(
        fs::read(&node.files(&partition.topic, 0, ".log")[0]).unwrap(),
        served
    );
    node.start_again(1, &[]);
    assert!(!node.process.stderr().contains("replayed"));
}

#[test]
fn a_replay_brings_back_no_record_of_a_deleted_topic() {
    let mut node = Node::start(1, NO_ROUNDS);
    node.run("produce orders", "old\nolder\n");
    node.run("topic delete orders", "");
    node.run("produce orders", "new\n");
    node.restart(Stop::Kill);
    let topic = Topic {
        name: "orders".into(),
        id: node.connect().describe("orders").topic_id,
    };
    assert_eq!(values(&node.partition(&topic, 0).read_all()), ["new"]);
}

#[test]
fn dump_and_verify_see_what_is_only_in_the_journal() {
    let (node, topic) = crashed(1, 2);
    let segment = node.files(&topic, 0, ".log").remove(0);
    assert!(printed("verify", &node.dir()).contains("6 batches and 6 records: no damage"));
    for path in [&segment, segment.parent().unwrap()] {
        let dump = printed("dump --records", path);
        assert!(
            ["read from the journal", "one", "two", "three"]
                .iter()
                .all(|word| dump.contains(word)),
            "{dump}"
        );
    }
    assert!(fs::read(&segment).unwrap().is_empty());

    fs::remove_dir_all(segment.parent().unwrap()).unwrap();
    assert!(printed("verify", &node.dir()).contains("6 batches and 6 records: no damage"));
}

#[test]
fn a_damaged_or_missing_journal_stops_the_start_until_its_loss_is_accepted() {
    let harms: [fn(&Node) -> PathBuf; 3] = [
        |node| {
            journal_files(node)
                .into_iter()
                .next()
                .inspect(|path| flip_bit(path, 4096 + 100))
                .unwrap()
        },
        |node| {
            journal_files(node)
                .into_iter()
                .next()
                .inspect(|path| fs::remove_file(path).unwrap())
                .unwrap()
        },
        |node| {
            fs::remove_dir_all(node.dir().join("journal")).unwrap();
            node.dir().join("journal/shards")
        },
    ];
    for (harm, kept) in harms.into_iter().zip([&["one"][..], &[], &[]]) {
        let (mut node, topic) = crashed(1, 1);
        let harmed = harm(&node);
        let name = harmed.to_str().unwrap();
        let mut verify = log("verify", &node.dir());
        assert_eq!(verify.wait().code(), Some(1));
        assert!(String::from_utf8(verify.stdout()).unwrap().contains(name));
        // The second attempt shows that the first did not skip over the damage.
        for _ in 0..2 {
            Process::spawn(&mut serve(&node.dir(), 1, &[])).assert_fails_with(&[name, "accept-journal-loss"]);
        }

        fs::write(node.dir().join("accept-journal-loss"), "").unwrap();
        node.start_again(1, &[]);
        assert!(node.process.stderr().contains(name));
        assert_eq!(values(&node.partition(&topic, 0).read_all()), kept);
        assert!(!node.dir().join("accept-journal-loss").exists());
    }
}

#[test]
fn small_batches_sync_only_the_journal_and_a_large_one_only_its_segment() {
    const PARTITIONS: i32 = 3;
    let node = Node::with_http(1, &["log.flush.scheduler.interval.ms=86400000"]);
    let topic = node.topic(PARTITIONS, &[]);
    let mut connection = node.connect();
    let sent = batch(&["one"]);
    let batches: Vec<_> = (0..PARTITIONS).map(|index| (index, &sent[..])).collect();
    connection.send(
        newest::<ProduceRequest>(),
        &topic.produce_request(-1, &batches),
        &[&sent[..]; 3],
    );
    connection.receive::<ProduceRequest>();
    let metrics = node.wait_for_metrics("three entries", |it| {
        it.sum("raudal_journal_entries_total") == 3.0
    });
    assert_eq!(
        metrics.sum("raudal_journal_groups_total"),
        metrics.sum("raudal_journal_sync_duration_seconds_count")
    );
    assert_eq!(metrics.sum("raudal_fsync_duration_seconds_count"), 0.0);

    node.partition(&topic, 0).append(&bulky_batch(300_000));
    let metrics = node.wait_for_metrics("a segment's sync", |it| {
        it.sum("raudal_fsync_duration_seconds_count") == 1.0
    });
    assert_eq!(metrics.sum("raudal_journal_entries_total"), 3.0);
}

#[test]
fn a_small_journal_is_reused_and_stays_within_its_size() {
    const JOURNAL_BYTES: u64 = 8 << 20;
    let mut node = Node::start(
        1,
        &[NO_ROUNDS, &["--journal-bytes", &JOURNAL_BYTES.to_string()]].concat(),
    );
    let mut partition = node.new_partition(&[]);
    let sent = bulky_batch(200_000);
    (0..150).for_each(|offset| assert_eq!(partition.append(&sent), offset));
    node.stop(Stop::Kill);
    let sizes = journal_files(&node)
        .into_iter()
        .map(|path| fs::metadata(path).unwrap().len());
    assert!((1..=JOURNAL_BYTES).contains(&sizes.sum()));
    node.start_again(1, &[]);
    assert_eq!(
        headers(&node.partition(&partition.topic, 0).read_all()).len(),
        150
    );
}

#[test]
fn journaled_partitions_are_not_synced_while_they_wait_for_their_checkpoints() {
    let node = Node::with_http(1, &["log.flush.scheduler.interval.ms=100"]);
    let topic = node.topic(200, &[]);
    let record = batch(&["one"]);
    let batches = Vec::from_iter((0..200).map(|index| (index, &record[..])));
    let mut connection = node.connect();
    connection.send(
        newest::<ProduceRequest>(),
        &topic.produce_request(-1, &batches),
        &[&record[..]; 200],
    );
    connection.receive::<ProduceRequest>();
    let checkpoints = || {
        (0..200)
            .flat_map(|index| node.files(&topic, index, "recovery.checkpoint"))
            .count()
    };
    wait_for("several rounds", || (checkpoints() > 16).then_some(()));
    let syncs = node.metrics().sum("raudal_fsync_duration_seconds_count") as usize;
    // The four checkpoints of the current round may have had their syncs already.
    assert!(syncs <= checkpoints() + 4, "{syncs}");
}
