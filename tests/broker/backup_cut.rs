//! A backup is a consistent cut, whatever transactions, compaction and retention do while it runs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::thread;

use raudal::broker::api::backup::{HoldCommitsRequest, PauseCleanupRequest};
use raudal::protocol::ids::{Offset, PartitionIndex, TopicIdPartition};
use raudal::protocol::wire::*;

use crate::support::Generation::*;
use crate::support::*;

/// A producer whose transaction number `n` writes `<name>:<n>` to every topic, and commits the offset `n` of the first
/// topic in the group `<name>`. It aborts every third transaction.
struct Writer {
    producer: TransactionalProducer,
    partitions: Vec<Partition>,
    group: Group,
    number: i64,
}

fn commits(number: i64) -> bool {
    number % 3 != 0
}

impl Writer {
    fn new(node: &Node, generation: Generation, partitions: Vec<Partition>, group: Group) -> Self {
        Self {
            producer: node.transactional_producer(generation),
            partitions,
            group,
            number: 0,
        }
    }

    fn begin(&mut self) {
        self.number += 1;
        for partition in &mut self.partitions {
            self.producer
                .write(partition, &format!("k={}:{}", self.group.id, self.number));
        }
        (self.producer).commit_offset(&mut self.group, &self.partitions[0].topic, self.number);
    }

    fn end(&mut self) {
        self.producer.decide(commits(self.number));
    }
}

/// Checks what a restored node has of one writer, which had finished `finished` transactions when the backup began.
fn check_cut(node: &Node, topics: &[Topic], writer: &str, finished: i64) -> Result<(), String> {
    let topics = Vec::from_iter(topics.iter().map(|topic| node.topic_named(&topic.name)));
    let offset = node
        .group_named(writer)
        .offsets(&topics[0])
        .first()
        .map_or(0, |(_, offset)| *offset);
    if (offset + 1..=finished).any(commits) {
        return Err(format!(
            "{writer} had finished {finished} transactions, but its offset is {offset}"
        ));
    }
    let expected = Vec::from_iter(
        (1..=offset)
            .filter(|&number| commits(number))
            .map(|number| format!("{writer}:{number}")),
    );
    for topic in &topics {
        let mut partition = node.partition(topic, 0);
        if partition.stable_offset() != partition.end_offset() {
            return Err(format!("{} has an open transaction", topic.name));
        }
        let mut found = partition.committed();
        found.retain(|value| value.starts_with(&format!("{writer}:")));
        if found != expected {
            return Err(format!(
                "at the offset {offset} of {writer}, {} has {found:?}",
                topic.name
            ));
        }
    }
    Ok(())
}

#[test]
fn backups_of_three_nodes_under_transactional_load_restore_consistently_into_one() {
    let cluster = Cluster::of_three(
        1,
        &[
            "transaction.state.log.num.partitions=3",
            "auto.leader.rebalance.enable=false",
            "broker.session.timeout.ms=60000",
        ],
    );
    let topics = [[1, 2], [2, 3], [3, 1]].map(|replicas| cluster.topic_on(&replicas, &[]));
    let names = ["ann", "bob", "cy", "di"];
    let writers = names
        .iter()
        .zip([Older, Newer, Older, Newer])
        .map(|(name, generation)| {
            let partitions = topics.iter().map(|topic| cluster.leader(topic)).collect();
            Writer::new(cluster.any(), generation, partitions, cluster.group(name))
        });
    let writers = Vec::from_iter(writers);
    let finished = names.map(|_| AtomicI64::new(0));
    let is_done = AtomicBool::new(false);
    let backups = Backups::empty();
    let taken = thread::scope(|scope| {
        for (mut writer, finished) in writers.into_iter().zip(&finished) {
            let is_done = &is_done;
            scope.spawn(move || {
                while !is_done.load(SeqCst) {
                    writer.begin();
                    writer.end();
                    finished.store(writer.number, SeqCst);
                }
            });
        }
        let mut before = [0; 4];
        let take = |()| {
            before = wait_for("more transactions", || {
                let now = finished.each_ref().map(|count| count.load(SeqCst));
                now.iter()
                    .zip(before)
                    .all(|(now, before)| *now > before + 2)
                    .then_some(now)
            });
            (backups.create(cluster.any()).0, before)
        };
        // The load must also end if a backup fails.
        let taken = catch_unwind(AssertUnwindSafe(|| [(); 2].map(take)));
        is_done.store(true, SeqCst);
        taken.unwrap()
    });
    drop(cluster);

    for (id, finished) in taken {
        let node = Node::for_groups(2, &[]);
        backups.run(&format!("restore --backup {id}"), Some(&node));
        for (writer, finished) in names.iter().zip(finished) {
            assert_eq!(check_cut(&node, &topics, writer, finished), Ok(()));
        }
    }
}

#[test]
fn the_check_fails_for_topics_from_different_backups_and_for_an_old_backup() {
    let source = Node::for_transactions(1, &[]);
    let topics = [(); 2].map(|()| source.topic(1, &[]));
    let partitions = topics.iter().map(|topic| source.partition(topic, 0)).collect();
    let mut writer = Writer::new(&source, Older, partitions, source.group_named("ann"));
    let backups = Backups::empty();
    let ids = [(); 2].map(|()| {
        writer.begin();
        writer.end();
        backups.create(&source).0
    });

    let node = Node::for_groups(1, &[]);
    for (id, topic) in ids.iter().zip(&topics) {
        backups.run(
            &format!("restore --backup {id} --topic {}", topic.name),
            Some(&node),
        );
    }
    assert_eq!(check_cut(&node, &topics[..1], "ann", 1), Ok(()));
    assert!(check_cut(&node, &topics, "ann", 1).unwrap_err().contains("ann:2"));
    assert!(
        check_cut(&node, &topics[..1], "ann", 2)
            .unwrap_err()
            .contains("had finished")
    );
}

#[test]
fn a_commit_that_outwaits_the_hold_causes_another_cut() {
    let (gate, source) = Gate::with_node(&quick_group_flags(&[ONE_COORDINATOR]));
    let partition = source.new_partition(&[]);
    let topics = [partition.topic.clone()];
    let mut writer = Writer::new(&source, Older, vec![partition], source.group_named("ann"));
    writer.begin();
    let backups = Backups::empty();
    // The second request reads the log ends, after the group offsets.
    let mut backup = gate.stop_at::<PauseCleanupRequest>(1, || backups.spawn("create", Some(&source)));
    writer.producer.end(COMMIT);
    writer.begin();
    gate.open();
    backup.assert_succeeds();

    let node = Node::for_groups(1, &[]);
    backups.run("restore", Some(&node));
    assert_eq!(check_cut(&node, &topics, "ann", 1), Ok(()));
}

#[test]
fn a_hold_delays_commits_but_no_aborts() {
    let node = Node::for_transactions(1, &[]);
    let mut partition = node.new_partition(&[]);
    let [mut committer, mut aborter] = GENERATIONS.map(|generation| node.transactional_producer(generation));
    committer.write(&mut partition, "k=yes");
    aborter.write(&mut partition, "k=no");
    let hold = |duration_ms| {
        let partitions = vec![PartitionIndex(0)];
        let response = node.connect().call(&HoldCommitsRequest {
            partitions,
            duration_ms,
        });
        assert_eq!(response.error_code, OK);
        response.stamps
    };
    let stamps = hold(u32::MAX);
    let request = committer.end_request(COMMIT);
    committer.connection.send(3, &request, &[]);
    aborter.end(ABORT);
    assert_eq!(hold(0), stamps);
    assert_eq!(committer.connection.receive::<EndTxnRequest>().error_code, OK);
    assert_ne!(hold(u32::MAX), stamps);
    assert_eq!(partition.committed(), ["yes"]);
}

/// Starts a backup of a node with one partition that is not empty, and stops it before it has read any record.
fn stop_before_reading(gate: &Gate, backups: &Backups, node: &Node) -> Process {
    gate.stop_at::<FetchRequest>(0, || backups.spawn("create", Some(node)))
}

/// Ends the pause of a partition's cleanup, as its expiry would.
fn end_pause(partition: &mut Partition) {
    let partitions = vec![TopicIdPartition {
        topic_id: partition.topic.id,
        index: PartitionIndex(0),
    }];
    partition.connection.call(&PauseCleanupRequest {
        partitions,
        duration_ms: 0,
    });
}

#[test]
fn a_new_leader_still_has_the_records_that_have_expired_since_the_cut() {
    let (gate, cluster) = Gate::with_cluster(&[
        "log.retention.check.interval.ms=50",
        "raudal.disk.reserve.bytes=0",
    ]);
    let expiring = cluster.topic_on(&[1, 2], &[]);
    cluster.leader(&expiring).put(HOUR_MS, "k=old");
    let backups = Backups::empty();
    let mut backup = stop_before_reading(&gate, &backups, &cluster[2]);
    cluster.leader(&expiring).set("retention.ms", "1");
    cluster.move_leadership(&expiring, &[2, 1]);
    // Retention has visited every log of node 2 once it has emptied two of them, one after the other.
    for _ in 0..2 {
        let mut other = cluster.leader(&cluster.topic_on(&[2], &[("retention.ms", "1")]));
        other.put(HOUR_MS, "k=v");
        other.wait_for_start(1);
    }
    gate.open();
    backup.assert_succeeds();
    assert_ne!(backups.run("list", None)[0]["totals"]["bytes"], 0);
    cluster.leader(&expiring).wait_for_start(1);
}

#[test]
fn delete_records_waits_for_the_backup() {
    let (gate, node) = Gate::with_node(&["--set", "raudal.disk.reserve.bytes=0"]);
    let mut partition = node.new_partition(&[]);
    partition.put(0, "k=a");
    let backups = Backups::empty();
    let mut backup = stop_before_reading(&gate, &backups, &node);
    let impatient = DeleteRecordsRequest {
        topics: vec![TopicToTrim {
            name: partition.topic.name.clone(),
            partitions: vec![PartitionToTrim {
                partition_index: 0,
                offset: Offset(1),
            }],
        }],
        timeout_ms: 1,
    };
    let answer = node.connect().call(&impatient);
    assert_eq!(
        answer.topics[0].partitions[0].error_code,
        ErrorCode::REQUEST_TIMED_OUT
    );
    gate.open();
    assert_eq!(partition.trim(1), Ok(1));
    backup.assert_succeeds();
    assert_eq!(backups.copy_of(&partition.topic, &node).committed(), ["a"]);
}

#[test]
fn compaction_and_retention_wait_for_the_backup_and_then_resume() {
    // Without a reserve, the disk of the test cannot count as nearly full, which would override the pause.
    let (gate, node) =
        Gate::with_node(&[FREQUENT_CLEANUP, &["--set", "raudal.disk.reserve.bytes=0"]].concat());
    let mut compacted = node.compacted_partition(&[]);
    let mut expiring = node.new_partition(&[]);
    compacted.put(HOUR_MS, "k=at-cut");
    expiring.put(HOUR_MS, "k=old");
    let backups = Backups::empty();
    let mut backup = stop_before_reading(&gate, &backups, &node);
    compacted.put(HOUR_MS, "k=later");
    compacted.put(0, "roll=x");
    expiring.set("retention.ms", "1");
    node.wait_for_cleanup();
    gate.open();
    backup.assert_succeeds();

    compacted.wait_for_offsets(&[1, 2]);
    expiring.wait_for_start(1);
    assert_eq!(backups.copy_of(&compacted.topic, &node).committed(), ["at-cut"]);
    assert_eq!(backups.copy_of(&expiring.topic, &node).committed(), ["old"]);
}

#[test]
fn compaction_past_the_cut_causes_another_cut() {
    let (gate, node) = Gate::with_node(FREQUENT_CLEANUP);
    let mut partition = node.compacted_partition(&[]);
    partition.put(HOUR_MS, "k=at-cut other=a");
    let backups = Backups::empty();
    let mut backup = stop_before_reading(&gate, &backups, &node);
    partition.put(HOUR_MS, "k=later");
    partition.put(0, "roll=x");
    wait_for("compaction", || {
        end_pause(&mut partition);
        (partition.offsets() == [1, 2, 3]).then_some(())
    });
    gate.open();
    assert!(backup.wait().success() && backup.stderr().contains("was compacted"));
    assert_eq!(
        backups.copy_of(&partition.topic, &node).committed(),
        ["a", "later", "x"]
    );
}

#[test]
fn a_backup_keeps_its_cut_through_a_crash_of_the_leader() {
    let (gate, mut node) = Gate::with_node(&[]);
    let mut partition = node.new_partition(&[]);
    partition.put(0, "k=a");
    let backups = Backups::empty();
    let mut backup = stop_before_reading(&gate, &backups, &node);
    partition.put(0, "k=later");
    gate.restart(&mut node);
    gate.open();
    backup.assert_succeeds();
    assert_eq!(backups.copy_of(&partition.topic, &node).committed(), ["a"]);
}

#[test]
fn records_and_topics_that_are_deleted_during_the_backup_cause_another_cut() {
    let (gate, node) = Gate::with_node(&[]);
    let [mut trimmed, mut deleted] = [(); 2].map(|()| node.new_partition(&[]));
    trimmed.put(0, "k=a k=b");
    deleted.put(0, "k=a");
    let backups = Backups::empty();
    let mut backup = stop_before_reading(&gate, &backups, &node);
    node.run(&format!("topic delete {}", deleted.topic.name), "");
    gate.open();
    assert!(backup.wait().success() && backup.stderr().contains("was deleted"));
    assert_eq!(backups.run("list", None)[0]["totals"]["topics"], 1);

    let mut backup = stop_before_reading(&gate, &backups, &node);
    end_pause(&mut trimmed);
    assert_eq!(trimmed.trim(2), Ok(2));
    gate.open();
    assert!(
        backup.wait().success()
            && backup
                .stderr()
                .contains("before offset 2 deleted during the backup, so a later cut")
    );
    let mut copy = backups.copy_of(&trimmed.topic, &node);
    assert_eq!((copy.start_offset(), copy.end_offset()), (2, 2));
}

#[test]
fn a_key_that_was_deleted_and_compacted_away_between_two_backups_stays_deleted() {
    let node = Node::start(1, FREQUENT_CLEANUP);
    let mut partition = node.compacted_partition(&[("delete.retention.ms", "0")]);
    partition.put(HOUR_MS, "gone=a");
    partition.put(HOUR_MS, "kept=b");
    let backups = Backups::empty();
    backups.create(&node);
    partition.put(HOUR_MS, "gone");
    partition.put(0, "roll=x");
    partition.wait_for_offsets(&[1, 3]);
    backups.create(&node);
    assert_eq!(
        backups.copy_of(&partition.topic, &node).records(),
        partition.records()
    );
}

#[test]
fn a_log_that_lost_its_end_between_two_backups_is_copied_again() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [controller, leader, behind] = cluster.roles();
    let configs = [
        ("min.insync.replicas", "1"),
        ("unclean.leader.election.enable", "true"),
    ];
    let topic = cluster.topic_on(&[leader, behind], &configs);
    cluster.leader(&topic).put(0, "k=a");
    cluster.stop(behind, Stop::Terminate);
    cluster.leader(&topic).put(0, "k=lost");
    let backups = Backups::empty();
    backups.create(&cluster[controller]);
    cluster.stop(leader, Stop::Terminate);
    cluster.start(&[behind]);
    for words in ["k=b", "k=c"] {
        cluster.leader(&topic).put(0, words);
    }
    backups.create(&cluster[controller]);

    let node = Node::start(1, &[]);
    assert_eq!(backups.copy_of(&topic, &node).committed(), ["a", "b", "c"]);
}
