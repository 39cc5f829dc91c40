//! Checks that this release opens the data directories in `tests/data`, which earlier releases wrote.
//!
//! No check may depend on the age of those directories. Anything that could expire is either kept for ever or ended by
//! the check itself.

use std::path::Path;
use std::process::Command;

use raudal::protocol::batch::Compression;
use raudal::protocol::ids::LeaderEpoch;
use raudal::protocol::wire::*;
use raudal::security::listener::SaslMechanism;
use raudal::security::sasl::scram::Mechanism;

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

fn copy_dir(from: &Path, to: &Path) {
    Process::spawn(Command::new("cp").arg("-RT").args([from, to])).assert_succeeds();
}

fn topic_named(node: &Node, name: &str) -> Topic {
    Topic {
        name: name.into(),
        id: node.connect().describe(name).topic_id,
    }
}

fn write(node: &mut Node) {
    let cluster = (resource_type::BROKER, "");
    assert_eq!(
        node.connect()
            .change(cluster, &[(config_operation::SET, "log.retention.ms", "-1")]),
        OK
    );
    node.run("topic create compressed -p 2 -c max.message.bytes=500000", "");
    let compaction = "-c cleanup.policy=compact -c segment.ms=60000 -c min.cleanable.dirty.ratio=0";
    node.run(
        &format!("topic create compacted {compaction} -c delete.retention.ms={FOR_EVER}"),
        "",
    );
    node.run("topic create transactional", "");
    let [compressed, compacted, transactional] =
        ["compressed", "compacted", "transactional"].map(|name| topic_named(node, name));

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

    // All that comes after this restart is in the second leader epoch.
    node.stop(Stop::Terminate);
    node.start_again(2, FLAGS);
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

    let own = (resource_type::BROKER, "1");
    assert_eq!(
        node.connect()
            .change(own, &[(config_operation::SET, "log.roll.ms", FOR_EVER)]),
        OK
    );
    node.run("user create ann", PASSWORD);
    node.run("acl add -p ann -t comp --prefixed -o read", "");
    node.run("acl add -p ann -t compacted -o all --deny --host 127.0.0.0/8", "");
    node.run("user quota set ann --client-id app --produce 1MB --fetch 2MB", "");
    node.stop(Stop::Terminate);
}

/// Starts a node on a copy of `data_dir`, and checks its contents.
fn check(data_dir: &Path) {
    Process::spawn(raudal().args(["log", "verify"]).arg(data_dir)).assert_succeeds();
    let node = Node::start_command(|dir| {
        copy_dir(data_dir, dir);
        serve(dir, 1, FLAGS)
    });
    assert_eq!(
        node.logged::<u64>("shard recovered", "checked_bytes"),
        [0],
        "the checkpoints count"
    );
    check_records(&node);
    check_settings(&node);
    check_groups(&node);
    check_transactions(&node);
    check_access(&node);
    assert!(!node.process.stderr().contains("ERROR"));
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
    let compressed = topic_named(node, "compressed");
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
    let mut thinned = node.partition(&topic_named(node, "compacted"), 0);
    assert_eq!(words(&mut thinned), ["2 a=2", "4 b=2", "5 c=", "6 d=1"]);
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
        assert_eq!(group.offsets(&topic_named(node, topic)), [(0, offset)]);
    }
}

/// Checks the transactions. The open one is aborted by its timeout if the directory is old enough, and otherwise by the
/// next producer with its transactional id.
fn check_transactions(node: &Node) {
    let mut partition = node.partition(&topic_named(node, "transactional"), 0);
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
            .stable_offset(&topic_named(node, "compressed")),
        Ok(1)
    );
    assert!(node.connect().new_producer() > first_id);
}

fn check_access(node: &Node) {
    for mechanism in [Mechanism::Sha256, Mechanism::Sha512] {
        let mut ann = node.connect_without_login();
        ann.log_in(SaslMechanism::Scram(mechanism), "ann", PASSWORD)
            .unwrap();
        let denied = ErrorCode::TOPIC_AUTHORIZATION_FAILED;
        let seen = ["compressed", "compacted", "transactional"].map(|name| ann.describe(name).error_code);
        assert_eq!(seen, [OK, denied, denied]);
    }
    let quota = node.run("user quota list", "");
    assert!(
        quota
            .split_whitespace()
            .skip(8)
            .eq(["ann", "app", "1000000", "2000000", "-", "-", "-", "-"]),
        "{quota}"
    );
}

#[test]
fn a_directory_of_release_0_1_opens_with_all_that_it_held() {
    check(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/0.1"));
}

#[test]
fn a_partition_that_is_missing_from_a_directory_of_release_0_1_is_offline() {
    let node = Node::start_command(|dir| {
        copy_dir(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/0.1"), dir);
        std::fs::remove_dir_all(dir.join("compacted-0")).unwrap();
        serve(dir, 1, FLAGS)
    });
    node.wait_for_leader(&topic_named(&node, "compacted"), -1);
    assert_eq!(
        words(&mut node.partition(&topic_named(&node, "compressed"), 1)),
        ["1 b=kept"]
    );
}

/// With `RAUDAL_TEST_WRITE_DATA=DIR`, the directory is also kept there.
#[test]
fn a_directory_written_now_passes_the_same_check() {
    let mut node = Node::start(2, FLAGS);
    write(&mut node);
    std::fs::remove_file(node.dir().join(".lock")).unwrap();
    check(&node.dir());
    if let Some(kept) = std::env::var_os("RAUDAL_TEST_WRITE_DATA") {
        std::fs::create_dir(&kept).expect("a kept directory is never written again");
        copy_dir(&node.dir(), kept.as_ref());
    }
}
