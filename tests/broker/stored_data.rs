//! Checks that this release opens the data directories, buckets and backups in `tests/data`, which earlier releases wrote.
//!
//! No check may depend on the age of those directories. Anything that could expire is either kept for ever or ended by
//! the check itself.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use raudal::protocol::batch::Compression;
use raudal::protocol::ids::LeaderEpoch;
use raudal::protocol::wire::acknowledge_type::{ACCEPT, REJECT, RELEASE};
use raudal::protocol::wire::*;
use raudal::security::listener::SaslMechanism;
use raudal::security::sasl::scram::Mechanism;
use tempfile::TempDir;

use crate::audit::trail;
use crate::support::*;

/// 2026-01-01, the time of every record outside a transaction.
const WRITTEN_MS: i64 = 1_767_225_600_000;
const FOR_EVER: &str = "9223372036854775807";
const FLAGS: &[&str] = &[
    "--listen=127.0.0.1:0",
    "--listener=SASL_PLAINTEXT://127.0.0.1:0",
    "--acls",
    "--superuser=ANONYMOUS",
    "--set=offsets.topic.num.partitions=2",
    "--set=transaction.state.log.num.partitions=1",
    "--set=group.initial.rebalance.delay.ms=0",
    "--set=group.consumer.session.timeout.ms=600000",
    "--set=log.cleaner.backoff.ms=50",
    "--set=offsets.retention.check.interval.ms=31536000000",
    "--set=transaction.remove.expired.transaction.cleanup.interval.ms=2147483647",
];

const COMPACTED: [&str; 4] = ["2 a=2", "4 b=2", "5 c=", "6 d=1"];
/// The rows of `raudal quota list`. Release 0.1 has only the first.
const QUOTAS: [&str; 3] = [
    "ann app 1000000 2000000 - - - -",
    "bob - - - 50 7 - -",
    "- - - - - - 192.0.2.1 9",
];
/// The end of the tiered partition, all of whose records are only in the bucket.
const TIERED_END: i64 = 6;
/// What a worker acquires from the queue as it was before the writes that are only in the journal.
const JOBS_BEFORE_THE_JOURNAL: [Acquired; 2] = [(1, 1, 2), (3, 3, 2)];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/data")
        .join(name)
}

fn unpack(archive: &Path) -> TempDir {
    let dir = temp_dir();
    let mut tar = Command::new("tar");
    Process::spawn(tar.arg("-xzmf").arg(archive).current_dir(&dir)).assert_succeeds();
    dir
}

/// Returns [`FLAGS`] and `more`.
fn flags_with(more: &[String]) -> Vec<&str> {
    Vec::from_iter((FLAGS.iter().copied()).chain(more.iter().map(String::as_str)))
}

fn copy_dir(from: &Path, to: &Path) {
    Process::spawn(Command::new("cp").arg("-RT").args([from, to])).assert_succeeds();
}

/// Makes an archive of a data directory, its bucket and a backup. An archive is small although the journal's files are
/// not, because those hold mostly zeros.
fn write(archive: &Path) {
    let (bucket, backups) = (BucketDir::create(), Backups::empty());
    let bucket_flags = bucket.flags(&[]);
    let flags = flags_with(&bucket_flags);
    let mut node = Node::start(2, &flags);
    write_records(&node);

    // All that comes after this restart is in the second leader epoch.
    node.stop(Stop::Terminate);
    node.start_again(2, &flags);
    write_groups_and_transactions(&node);
    write_access(&node);
    write_tiered(&node, &bucket);
    write_queue(&node);
    backups.create(&node);
    backups.run("restore --topic transactional --as restored", Some(&node));

    // No background round runs after this restart, so the journal is the only copy that is synced.
    node.stop(Stop::Terminate);
    node.start_again(2, &[&flags[..], &["--fsync-interval-ms=86400000"]].concat());
    write_journal_and_crash(&mut node);

    fs::remove_file(node.dir().join(".lock")).unwrap();
    let all = temp_dir();
    for (name, dir) in [
        ("data", node.dir()),
        ("bucket", bucket.path()),
        ("backups", backups.dir()),
    ] {
        copy_dir(&dir, &all.path().join(name));
    }
    let mut tar = Command::new("tar");
    tar.args(["--sort=name", "--owner=0", "--group=0", "--numeric-owner", "-czf"]);
    Process::spawn(tar.arg(archive).arg(".").current_dir(&all)).assert_succeeds();
}

fn write_records(node: &Node) {
    node.run("config set --cluster log.retention.ms=-1", "");
    node.run(&format!("config set --node 1 log.roll.ms={FOR_EVER}"), "");
    node.run("topic create compressed -p 2 -c max.message.bytes=500000", "");
    let compaction = "-c cleanup.policy=compact -c segment.ms=60000 -c min.cleanable.dirty.ratio=0";
    node.run(
        &format!("topic create compacted {compaction} -c delete.retention.ms={FOR_EVER}"),
        "",
    );
    let [compressed, compacted] = ["compressed", "compacted"].map(|name| node.topic_named(name));

    let mut whole = node.partition(&compressed, 0);
    let mut trimmed = node.partition(&compressed, 1);
    for (time_ms, codec) in (WRITTEN_MS..).step_by(10).zip(Compression::ALL) {
        whole.append(&keyed_batch(codec, time_ms, &format!("codec={codec}")));
    }
    trimmed.append(&keyed_batch(Compression::None, WRITTEN_MS, "a=gone b=kept"));
    assert_eq!(trimmed.trim(1), Ok(1));

    let mut thinned = node.partition(&compacted, 0);
    for (age_ms, words) in [(0, "a=1 b=1"), (0, "a=2 c=1 b=2"), (0, "c"), (HOUR_MS, "d=1")] {
        thinned.append(&keyed_batch(Compression::Lz4, WRITTEN_MS + age_ms, words));
    }
    thinned.wait_for_offsets(&[2, 4, 5, 6]);
}

fn write_groups_and_transactions(node: &Node) {
    node.run("topic create transactional", "");
    let [compressed, compacted, transactional] =
        ["compressed", "compacted", "transactional"].map(|name| node.topic_named(name));
    let mut classic = node.group_named("classic");
    let mut consumer = node.group_named("consumer");
    let member = classic.classic_consumer(&compressed).owning(&compressed, &[0, 1]);
    assert_eq!(classic.commit_as(member.identity(), &compressed, 3), OK);
    let mut member = consumer.consumer(&[&compacted]).joined();
    member.wait_to_own(&compacted, &[0]);
    assert_eq!(consumer.commit_as(member.identity(), &compacted, 5), OK);

    let mut partition = node.partition(&transactional, 0);
    let mut copiers = node.group_named("copiers");
    let mut producer = node
        .transactional_producer_named("copier", Generation::Newer)
        .started();
    for (offset, words, outcome) in [
        (1, "a=committed", Some(COMMIT)),
        (2, "a=aborted", Some(ABORT)),
        (3, "a=open", None),
    ] {
        producer.write(&mut partition, words);
        producer.commit_offset(&mut copiers, &compressed, offset);
        outcome.inspect(|&commits| producer.end(commits));
    }
}

fn write_access(node: &Node) {
    node.run("user create ann", PASSWORD);
    node.run("acl add -p ann -t comp --prefixed -o read", "");
    node.run("acl add -p ann -t compacted -o all --deny --host 127.0.0.0/8", "");
    node.run("user quota set ann --client-id app --produce 1MB --fetch 2MB", "");
    node.run("quota set bob --request-time 50 --mutations 7", "");
    node.run("quota set --ip 192.0.2.1 --connections 9", "");
}

/// Uploads enough segments to fill a page of the manifest, and waits until none of them is local.
fn write_tiered(node: &Node, bucket: &BucketDir) {
    node.run(
        "topic create tiered -c remote.storage.enable=true -c local.retention.ms=0",
        "",
    );
    let topic = node.topic_named("tiered");
    let mut partition = node.partition(&topic, 0);
    for (age_ms, words) in [(0, "a=first"), (10, "a=second")] {
        let offset = partition.append(&keyed_batch(Compression::None, WRITTEN_MS + age_ms, words));
        bucket.wait_for_offsets(&topic, 0, offset + 1);
    }
    let mut producer = node
        .transactional_producer_named("uploader", Generation::Newer)
        .started();
    producer.transact(&mut partition, "a=aborted", ABORT);
    producer.transact(&mut partition, "a=committed", COMMIT);
    bucket.wait_for_offsets(&topic, 0, TIERED_END);
    node.wait_for_first_local_offset(&topic, TIERED_END);
}

fn write_queue(node: &Node) {
    node.run(
        "topic create dlq.jobs -c errors.deadletterqueue.group.enable=true",
        "",
    );
    node.run("topic create jobs", "");
    let topic = node.topic_named("jobs");
    node.partition(&topic, 0)
        .append(&batch(&["a", "b", "c", "d", "e"]));
    let settings = [
        ("share.delivery.count.limit", "3"),
        ("errors.deadletterqueue.topic.name", "dlq.jobs"),
        ("errors.deadletterqueue.copy.record.enable", "true"),
    ];
    let mut group = node.group_named("workers").into_queue(&topic, &settings);
    group.share_member(&[&topic]).assigned(1);
    let (mut worker, acquired) = take_jobs(node);
    assert_eq!(acquired, [(0, 4, 1)]);
    let outcomes = [
        (0, 0, ACCEPT),
        (1, 1, RELEASE),
        (2, 2, REJECT),
        (3, 3, RELEASE),
        (4, 4, ACCEPT),
    ];
    assert_eq!(worker.acknowledge(&outcomes), OK);
    wait_for_dead_letters(node, &["c"]);
    wait_for("the rejected job to be finished", || {
        (group.share_offsets() == [(0, 1, 2)]).then_some(())
    });
}

/// Adds jobs and acknowledgements, and leaves them only in the journal, as a power cut may.
fn write_journal_and_crash(node: &mut Node) {
    // After a move between shards, the partition's entries count only together with its incarnation file.
    let leader = node.connect().describe("jobs").partitions[0].leader_id;
    let (other, _) = *node.brokers.iter().find(|(id, _)| *id != leader).unwrap();
    node.run(&format!("cluster move jobs 0 --to {other}"), "");
    let topic = node.topic_named("jobs");
    node.wait_for_leader(&topic, other.0);
    let segment = node.files(&topic, 0, ".log").pop().unwrap();
    let synced = fs::read(&segment).unwrap();

    node.partition(&topic, 0).append(&batch(&["f", "g"]));
    let (mut worker, acquired) = take_jobs(node);
    assert_eq!(acquired, [(1, 1, 2), (3, 3, 2), (5, 6, 1)]);
    let outcomes = [(1, 1, RELEASE), (3, 3, ACCEPT), (5, 5, ACCEPT), (6, 6, RELEASE)];
    assert_eq!(worker.acknowledge(&outcomes), OK);
    node.stop(Stop::Kill);
    fs::write(segment, synced).unwrap();
}

/// Returns a new worker of the queue, and the jobs that it has acquired.
fn take_jobs(node: &Node) -> (ShareConsumer, Vec<Acquired>) {
    let jobs = node.partition(&node.topic_named("jobs"), 0);
    let mut worker = node.group_named("workers").share_consumer(jobs);
    let acquired = worker.wait_and_take(10);
    (worker, acquired)
}

#[track_caller]
fn wait_for_dead_letters(node: &Node, expected: &[&str]) {
    let mut dead_letters = node.partition(&node.topic_named("dlq.jobs"), 0);
    wait_for(&format!("the dead letters {expected:?}"), || {
        let mut found = Vec::from_iter(dead_letters.records().into_iter().filter_map(|it| it.value));
        // A late reply makes the leader write a dead letter again.
        found.dedup();
        (found == expected).then_some(())
    });
}

/// Verifies `data_dir`, and starts a node on a copy of it.
fn start_on_copy(data_dir: &Path, more_flags: &[String]) -> Node {
    Process::spawn(raudal().args(["log", "verify"]).arg(data_dir)).assert_succeeds();
    let node = Node::start_command(|dir| {
        copy_dir(data_dir, dir);
        serve(dir, 1, &flags_with(more_flags))
    });
    let replayed_bytes: u64 = node.logged::<u64>("replayed the journal", "bytes").iter().sum();
    assert_eq!(
        node.logged::<u64>("shard recovered", "checked_bytes"),
        [replayed_bytes],
        "the checkpoints count"
    );
    node
}

fn check_contents_of_release_0_1(node: &Node) {
    check_records(node);
    check_settings(node);
    check_groups(node);
    check_transactions(node);
}

fn words(partition: &mut Partition) -> Vec<String> {
    let word = |it: StoredRecord| {
        format!(
            "{} {}={}",
            it.offset,
            it.key.unwrap(),
            it.value.unwrap_or_default()
        )
    };
    partition.records().into_iter().map(word).collect()
}

fn check_records(node: &Node) {
    let compressed = node.topic_named("compressed");
    let mut whole = node.partition(&compressed, 0);
    let codecs = headers(&whole.read_all())
        .into_iter()
        .map(|header| header.compression().unwrap());
    assert_eq!(Vec::from_iter(codecs), Compression::ALL);
    assert_eq!(
        words(&mut whole),
        [
            "0 codec=none",
            "1 codec=gzip",
            "2 codec=snappy",
            "3 codec=lz4",
            "4 codec=zstd"
        ]
    );
    assert_eq!(whole.list(WRITTEN_MS + 15).offset.0, 2);
    assert_eq!(
        (whole.epoch_end(0).leader_epoch, whole.epoch_end(0).end_offset.0),
        (LeaderEpoch(0), 5)
    );
    assert_eq!(whole.put(0, "codec=new"), 5);
    assert!(headers(&whole.fetch(5).unwrap())[0].leader_epoch > LeaderEpoch(1));
    assert_eq!(words(&mut node.partition(&compressed, 1)), ["1 b=kept"]);
    let mut thinned = node.partition(&node.topic_named("compacted"), 0);
    assert_eq!(words(&mut thinned), COMPACTED);
}

fn check_settings(node: &Node) {
    for (topic, name, value, source) in [
        ("compacted", "cleanup.policy", "compact", 1),
        ("compressed", "max.message.bytes", "500000", 1),
        ("compressed", "segment.ms", FOR_EVER, 2),
        ("compressed", "retention.ms", "-1", 3),
    ] {
        node.connect()
            .assert_setting((resource_type::TOPIC, topic), name, value, source);
    }
}

fn check_groups(node: &Node) {
    for (name, topic, offset) in [("classic", "compressed", 3), ("consumer", "compacted", 5)] {
        let mut group = node.group_named(name);
        assert_eq!(group.status(), format!("{name} Stable"));
        assert_eq!(group.offsets(&node.topic_named(topic)), [(0, offset)]);
    }
}

/// Checks the transactions. The open one is aborted by its timeout if the directory is old enough, and otherwise by the
/// next producer with its transactional id.
fn check_transactions(node: &Node) {
    let mut partition = node.partition(&node.topic_named("transactional"), 0);
    let first_id = headers(&partition.fetch(0).unwrap())[0].producer_id;
    let mut successor = node
        .transactional_producer_named("copier", Generation::Newer)
        .started();
    assert!(
        successor.identity.0 == first_id && successor.identity.1 > 2,
        "{:?}",
        successor.identity
    );
    successor.transact(&mut partition, "a=new", COMMIT);

    assert_eq!(partition.committed(), ["committed", "new"]);
    let all = partition
        .records()
        .into_iter()
        .filter(|record| record.key.as_deref() == Some("a"));
    assert_eq!(
        Vec::from_iter(all.filter_map(|it| it.value)),
        ["committed", "aborted", "open", "new"]
    );
    assert_eq!(
        node.group_named("copiers")
            .stable_offset(&node.topic_named("compressed")),
        Ok(1)
    );
    assert!(node.connect().new_producer() > first_id);
}

fn check_access(node: &Node, quotas: &[&str]) {
    for mechanism in [Mechanism::Sha256, Mechanism::Sha512] {
        let mut ann = node.connect_without_login();
        ann.log_in(SaslMechanism::Scram(mechanism), "ann", PASSWORD)
            .unwrap();
        let denied = ErrorCode::TOPIC_AUTHORIZATION_FAILED;
        let seen = ["compressed", "compacted", "transactional"].map(|name| ann.describe(name).error_code);
        assert_eq!(seen, [OK, denied, denied]);
    }
    let table = node.run("quota list", "");
    let rows = table
        .lines()
        .skip(1)
        .map(|row| Vec::from_iter(row.split_whitespace()).join(" "));
    assert_eq!(sorted(rows), sorted(quotas.iter().copied()));
}

fn check_journal(node: &Node) {
    let mut jobs = node.partition(&node.topic_named("jobs"), 0);
    assert_eq!(values(&jobs.read_all()), ["a", "b", "c", "d", "e", "f", "g"]);
}

/// Checks the queue's progress, and that the group still has its limit on deliveries and its dead-letter topic.
fn check_queue(node: &Node) {
    let (mut worker, acquired) = take_jobs(node);
    // A job's last delivery comes by itself.
    assert_eq!((acquired, worker.take(10)), (vec![(1, 1, 3)], vec![(6, 6, 2)]));
    assert_eq!(worker.acknowledge(&[(1, 1, RELEASE)]), OK);
    wait_for_dead_letters(node, &["c", "b"]);
}

fn check_tiering(node: &Node, bucket: &BucketDir) {
    let topic = node.topic_named("tiered");
    assert_eq!(node.first_local_offset(&topic), Some(TIERED_END));
    let mut partition = node.partition(&topic, 0);
    assert_eq!(partition.list(WRITTEN_MS + 5).offset.0, 1);
    partition.put(0, "a=new");
    bucket.wait_for_offsets(&topic, 0, TIERED_END + 1);
    assert_eq!(partition.committed(), ["first", "second", "committed", "new"]);
}

fn check_audit_trail(node: &Node) {
    assert_eq!(
        trail(node, "--kind node,cluster --action alter"),
        [
            "alter cluster : log.retention.ms ->-1".to_owned(),
            format!("alter node 1: log.roll.ms ->{FOR_EVER}"),
        ]
    );
    let entries = node.run_json("audit --kind user");
    let fields = ["action", "name", "principal", "address"].map(|name| &entries[0][name]);
    assert_eq!(fields, ["create", "ann", "User:ANONYMOUS", "127.0.0.1"]);
}

/// Restores the backup into a new node. It lacks what was written to the journal afterwards.
fn check_backup(backups: &Backups) {
    backups.run("verify", None);
    let node = Node::start(1, FLAGS);
    backups.run("restore -c remote.storage.enable=false", Some(&node));
    let partition = |name| node.partition(&node.topic_named(name), 0);
    assert_eq!(words(&mut partition("compacted")), COMPACTED);
    assert_eq!(partition("transactional").committed(), ["committed"]);
    assert_eq!(partition("tiered").committed(), ["first", "second", "committed"]);
    let offsets = node
        .group_named("classic")
        .offsets(&node.topic_named("compressed"));
    assert_eq!(offsets, [(0, 3)]);
    assert_eq!(take_jobs(&node).1, JOBS_BEFORE_THE_JOURNAL);
    check_access(&node, &QUOTAS);
}

/// Checks an archive that [`write`] has made.
fn check(archive: &Path) {
    let unpacked = unpack(archive);
    let (bucket, backups) = (BucketDir::create(), Backups::empty());
    copy_dir(&unpacked.path().join("bucket"), &bucket.path());
    copy_dir(&unpacked.path().join("backups"), &backups.dir());
    let node = start_on_copy(&unpacked.path().join("data"), &bucket.flags(&[]));
    check_journal(&node);
    check_audit_trail(&node);
    check_contents_of_release_0_1(&node);
    check_access(&node, &QUOTAS);
    check_queue(&node);
    check_tiering(&node, &bucket);
    let mut restored = node.partition(&node.topic_named("restored"), 0);
    assert_eq!(restored.committed(), ["committed"]);
    assert!(!node.process.stderr().contains("ERROR"));
    check_backup(&backups);
}

#[test]
fn a_directory_of_release_0_1_opens_with_all_that_it_held() {
    let node = start_on_copy(&fixture("0.1"), &[]);
    check_contents_of_release_0_1(&node);
    check_access(&node, &QUOTAS[..1]);
    assert!(!node.process.stderr().contains("ERROR"));
}

#[test]
fn a_partition_that_is_missing_from_a_directory_of_release_0_1_is_offline() {
    let node = Node::start_command(|dir| {
        copy_dir(&fixture("0.1"), dir);
        fs::remove_dir_all(dir.join("compacted-0")).unwrap();
        serve(dir, 1, FLAGS)
    });
    node.wait_for_leader(&node.topic_named("compacted"), -1);
    assert_eq!(
        words(&mut node.partition(&node.topic_named("compressed"), 1)),
        ["1 b=kept"]
    );
}

#[test]
fn the_directory_bucket_and_backup_of_release_0_2_open_with_all_that_they_held() {
    check(&fixture("0.2.tar.gz"));
}

#[test]
fn the_last_jobs_and_acknowledgements_of_release_0_2_are_only_in_its_journal() {
    let unpacked = unpack(&fixture("0.2.tar.gz"));
    let bucket = format!("--object-store=file://{}/bucket", unpacked.path().display());
    let node = Node::start_command(|dir| {
        copy_dir(&unpacked.path().join("data"), dir);
        fs::remove_dir_all(dir.join("journal")).unwrap();
        fs::write(dir.join("accept-journal-loss"), "").unwrap();
        serve(dir, 1, &[FLAGS, &[&bucket]].concat())
    });
    assert_eq!(take_jobs(&node).1, JOBS_BEFORE_THE_JOURNAL);
}

/// With `RAUDAL_TEST_WRITE_DATA=FILE`, the archive is also kept under that name.
#[test]
fn a_directory_written_now_passes_the_same_check() {
    let dir = temp_dir();
    let archive = dir.path().join("now.tar.gz");
    write(&archive);
    check(&archive);
    if let Some(kept) = std::env::var_os("RAUDAL_TEST_WRITE_DATA") {
        assert!(
            !Path::new(&kept).exists(),
            "a kept archive is never written again"
        );
        fs::copy(archive, kept).unwrap();
    }
}
