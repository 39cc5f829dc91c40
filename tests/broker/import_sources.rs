//! Which directories `raudal log import` takes, what it reads in their metadata, and what it refuses.

use std::fs::{self, File};

use raudal::protocol::batch::{Header, filler};
use raudal::protocol::ids::{LeaderEpoch, Offset, Uuid};
use raudal::protocol::wire::{EntityPart, ErrorCode, NewAcl};
use raudal::security::acl::{Operation, Permission, ResourceType};
use raudal::security::listener::SaslMechanism;
use raudal::security::sasl::scram::{Credential, Mechanism};
use rustix::fs::{FlockOperation, fcntl_lock};
use serde_json::{Value, json};

use crate::encoded;
use crate::support::*;

const TOPIC: i8 = 2;
const BROKER: i8 = 4;

fn with_one_record() -> (KafkaDir, Topic) {
    let mut kafka = KafkaDir::new(1);
    let topic = kafka.topic("orders", 1);
    kafka.append(&segment(&topic, 0, 0), batch_at(0, "a=1"));
    (kafka, topic)
}

#[test]
fn settings_are_kept_or_told_of_and_a_dry_run_writes_nothing() {
    let (mut kafka, topic) = with_one_record();
    for (name, value) in [
        ("retention.ms", "-1"),
        ("segment.ms", "5"),
        ("message.format.version", "3.0"),
    ] {
        kafka.set((TOPIC, "orders"), name, Some(value));
    }
    kafka.set((TOPIC, "orders"), "segment.ms", None);
    kafka.set((BROKER, ""), "min.insync.replicas", Some("1"));
    kafka.set((BROKER, ""), "log.retention.bytes", Some("700"));
    kafka.set((BROKER, "1"), "log.retention.bytes", Some("800"));
    kafka.set((BROKER, "1"), "listener.name.a.ssl.key.password", Some("secret"));
    kafka.record(99, vec![]);

    let target = temp_dir();
    let printed = kafka
        .import_into(&target.path().join("new"), &["--dry-run", "--json"])
        .assert_succeeds();

    assert_eq!(fs::read_dir(target.path()).unwrap().count(), 0);
    let lines: Vec<Value> = printed
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let [warnings @ .., imported, totals] = &lines[..] else {
        panic!("{printed}")
    };
    let examples: Vec<_> = warnings
        .iter()
        .map(|line| line["warning"]["examples"].clone())
        .collect();
    assert_eq!(json!(examples), json!([["type 99"], ["broker 1"], ["orders"]]));
    assert!(printed.contains("message.format.version is not a setting") && !printed.contains("secret"));
    assert_eq!(imported["topic"]["settings"], json!({ "retention.ms": "-1" }));
    assert_eq!(
        (&totals["totals"]["topics"], &totals["totals"]["records"]),
        (&json!(1), &json!(1))
    );

    let (node, _) = kafka.imported(&[]);
    let mut admin = node.connect();
    assert_eq!(admin.describe("orders").topic_id, topic.id);
    for (name, value, source) in [
        ("retention.ms", "-1", 1),
        ("retention.bytes", "800", 3),
        ("min.insync.replicas", "1", 5),
    ] {
        admin.assert_setting((TOPIC, "orders"), name, value, source);
    }
}

#[test]
fn deleted_topics_leftovers_and_unfinished_metadata_transactions_are_left_out() {
    let (mut kafka, old) = with_one_record();
    kafka.set((TOPIC, "orders"), "retention.ms", Some("5"));
    kafka.record(9, encoded!(true, old.id, 0u8));
    let new = kafka.placed_topic("orders", &[(&[1], 1)]);
    for (name, end) in [("kept", Some(24)), ("aborted", Some(25)), ("unfinished", None)] {
        kafka.record(23, vec![0]);
        kafka.topic(name, 1);
        end.inspect(|&kind| kafka.record(kind, vec![0]));
    }
    kafka.append(
        "orders-0.0123-delete/00000000000000000000.log",
        batch_at(0, "a=1"),
    );
    kafka.append(
        "orders-0.4567-future/00000000000000000000.log",
        batch_at(0, "a=1"),
    );
    kafka.assert_refused(&[], &["in none of the directories: orders-0"]);

    let (node, warnings) = kafka.imported(&["--partial"]);

    assert_eq!(node.run("topic list", ""), "kept\norders\n");
    assert_eq!(node.partition(&new, 0).end_offset(), 0);
    node.connect()
        .assert_setting((TOPIC, "orders"), "retention.ms", "-1", 1);
    for words in [
        "orders-0.0123-delete, orders-0.4567-future",
        "no current topic",
        "/aborted-0",
        "/orders-0",
    ] {
        assert!(warnings.contains(words), "{warnings}");
    }
}

#[test]
fn the_last_snapshot_and_the_log_after_it_make_the_metadata() {
    let (mut kafka, _) = with_one_record();
    let control = |offset| {
        let empty = filler(Offset(offset), Offset(offset), LeaderEpoch(0));
        Header {
            attributes: 0x20,
            ..empty
        }
        .checksummed(&[])
        .encode()
        .to_vec()
    };
    let records = fs::read(kafka.path(METADATA_LOG)).unwrap();
    let name = "00000000000000000040-0000000000.checkpoint";
    let snapshot = format!("__cluster_metadata-0/{name}");
    kafka.append(&snapshot, [control(0), records].concat());
    kafka.assert_refused(&[], &[name, "cut short"]);
    kafka.append(&snapshot, control(3));
    kafka.append(
        "__cluster_metadata-0/00000000000000000050-0000000000.checkpoint.part",
        "half",
    );
    fs::remove_file(kafka.path(METADATA_LOG)).unwrap();
    kafka.metadata_end = 38;
    kafka.placed_topic("in-the-snapshot-and-deleted-since", &[(&[1], 1)]);
    kafka.topic("later", 1);
    assert_eq!(kafka.imported(&[]).0.run("topic list", ""), "later\norders\n");

    fs::remove_file(kafka.path(&snapshot)).unwrap();
    kafka.assert_refused(&[], &["neither a snapshot nor a segment holds offset 0"]);
}

#[test]
fn each_partition_comes_from_a_broker_that_was_in_sync() {
    let first = KafkaDir::new(1);
    let second = KafkaDir::new(2);
    let mut controller = KafkaDir::new(3);
    let topic = controller.placed_topic("orders", &[(&[1, 2], 1), (&[2, 1], 1), (&[2], 1), (&[3, 1], 2)]);
    for (kafka, words, indexes) in [(&first, "from=1", [0, 1, 3]), (&second, "from=2", [0, 1, 2])] {
        for index in indexes {
            kafka.create_partition_dir(&topic, index);
            kafka.append(&segment(&topic, index, 0), batch_at(0, words));
        }
    }
    let origins = |args: &[&str]| {
        let (node, _) = first.imported(args);
        [0, 1, 2, 3].map(|index| values(&node.partition(&topic, index).read_all()).concat())
    };
    let metadata = ["--metadata-dir", controller.root()];

    first.assert_refused(&[], &["found no __cluster_metadata-0", "--metadata-dir"]);
    first.assert_refused(
        &metadata,
        &[
            "directories: orders-2 (see broker 2)",
            "sync: orders-1 (see broker 2)",
        ],
    );
    assert_eq!(
        origins(&[metadata[0], metadata[1], "--partial"]),
        ["1", "1", "", "1"]
    );
    assert_eq!(
        origins(&[metadata[0], metadata[1], second.root()]),
        ["1", "2", "2", "1"]
    );
    // A broker's own copy of the metadata may be behind.
    first.append(METADATA_LOG, "");
    assert_eq!(origins(&[controller.root(), second.root()]), ["1", "2", "2", "1"]);
}

#[test]
fn a_source_that_is_running_foreign_tiered_or_ambiguous_is_refused() {
    let (mut kafka, topic) = with_one_record();
    let lock = File::create(kafka.path(".lock")).unwrap();
    fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive).unwrap();
    kafka.assert_refused(&[], &["Kafka is running in"]);
    drop(lock);

    let other = KafkaDir::new(1);
    other.create_partition_dir(&topic, 0);
    kafka.assert_refused(&[other.root()], &["both broker 1's copy"]);
    for (text, words) in [
        ("version=1\nnode.id=1\ncluster.id=second", "one cluster at a time"),
        ("version=0\nbroker.id=1\ncluster.id=first", "ZooKeeper"),
        ("raudal.format=1\nnode.id=1", "Raudal's already"),
    ] {
        fs::write(other.path("meta.properties"), text).unwrap();
        kafka.assert_refused(&[other.root()], &[words]);
    }
    kafka.assert_refused(
        &[other.path("orders-0").to_str().unwrap()],
        &["has no meta.properties"],
    );

    kafka.set((TOPIC, "orders"), "remote.storage.enable", Some("true"));
    kafka.assert_refused(&[], &["only in remote storage: orders"]);
    kafka.placed_topic("../out", &[(&[1], 1)]);
    kafka.assert_refused(&["--partial"], &["that no topic can have"]);
}

#[test]
fn only_an_empty_or_interrupted_target_is_filled_and_an_interrupted_one_is_never_served() {
    let (mut kafka, topic) = with_one_record();
    kafka.set((TOPIC, "orders"), "retention.ms", Some("-1"));
    kafka
        .import_into(&kafka.path("new/data"), &[])
        .assert_fails_with(&["is inside Kafka's"]);
    assert!(!kafka.path("new").exists());
    let (mut node, _) = kafka.imported(&[]);
    node.partition(&topic, 0).put(0, "b=1");
    node.stop(Stop::Terminate);
    kafka
        .import_into(&node.dir(), &[])
        .assert_fails_with(&["is not empty"]);

    fs::write(node.dir().join("import.unfinished"), "").unwrap();
    Process::spawn(&mut serve(&node.dir(), 1, &[])).assert_fails_with(&["was interrupted"]);
    kafka
        .import_into(&node.dir(), &["--node-id", "7"])
        .assert_succeeds();

    node.start_again(1, &["--node-id", "7"]);
    assert_eq!(node.partition(&topic, 0).offsets(), [0]);
}

#[test]
fn after_a_power_cut_the_copy_in_sync_that_goes_furthest_is_taken() {
    let mut leader = KafkaDir::new(1);
    let follower = KafkaDir::new(2);
    let topic = leader.placed_topic("orders", &[(&[1, 2], 2), (&[1, 2], 2), (&[1, 2], 1)]);
    for index in 0..3 {
        [&leader, &follower]
            .iter()
            .for_each(|kafka| kafka.create_partition_dir(&topic, index));
        let epoch = if index == 1 { 5 } else { 4 };
        leader.append(&segment(&topic, index, 0), placed(&batch_at(0, "k=a"), 0, epoch));
        follower.append(&segment(&topic, index, 0), placed(&batch_at(0, "k=a k=b"), 0, 4));
    }
    let (node, _) = leader.imported(&[follower.root()]);
    let found = [0, 1, 2].map(|index| values(&node.partition(&topic, index).read_all()).concat());
    assert_eq!(found, ["ab", "a", "a"]);
}

/// Changes the leader, the ISR and the ELR of partition 0.
fn change_replicas(kafka: &mut KafkaDir, topic: &Topic, leader: i32, in_sync: &[i32], eligible: &[i32]) {
    let tagged = encode_with(true, |to| {
        to.tagged_field(0, &in_sync.to_vec());
        to.tagged_field(1, &leader);
        to.tagged_field(6, &eligible.to_vec());
    });
    kafka.record_in(2, 5, [encoded!(true, 0i32, topic.id, 3u8), tagged].concat());
}

#[test]
fn a_replica_that_kafka_no_longer_holds_eligible_is_not_taken_for_complete() {
    let mut kafka = KafkaDir::new(2);
    for name in ["first", "second"] {
        let topic = kafka.placed_topic(name, &[(&[1, 2], 2)]);
        kafka.create_partition_dir(&topic, 0);
        change_replicas(&mut kafka, &topic, 1, &[1], &[2]);
    }
    assert_eq!(kafka.imported(&[]).0.run("topic list", ""), "first\nsecond\n");

    kafka.record(28, encoded!(true, "first".to_owned(), 0u8));
    kafka.assert_refused(&[], &["out of sync: first-0 (see broker 1);"]);
    kafka.record(28, encoded!(true, String::new(), 0u8));
    kafka.assert_refused(
        &[],
        &["out of sync: first-0 (see broker 1), second-0 (see broker 1);"],
    );
}

#[test]
fn a_last_leader_that_has_crashed_since_gives_way_to_an_eligible_replica() {
    let mut kafka = KafkaDir::new(1);
    let topic = kafka.placed_topic("orders", &[(&[1, 2], 2)]);
    kafka.create_partition_dir(&topic, 0);
    change_replicas(&mut kafka, &topic, -1, &[], &[1, 2]);
    assert_eq!(kafka.imported(&[]).0.run("topic list", ""), "orders\n");

    change_replicas(&mut kafka, &topic, -1, &[], &[2]);
    kafka.assert_refused(&[], &["out of sync: orders-0 (see broker 2)"]);
}

#[test]
fn in_a_snapshot_the_last_leader_comes_before_the_other_eligible_replicas() {
    let mut kafka = KafkaDir::new(1);
    let other = KafkaDir::new(2);
    let topic = kafka.placed_topic("orders", &[(&[2, 1], 2)]);
    let both = vec![2, 1];
    let none = Vec::<i32>::new();
    let directories = vec![Uuid::NONE; 2];
    let leaderless = encoded!(
        true,
        0i32,
        topic.id,
        both,
        none,
        none,
        none,
        -1i32,
        5i32,
        0i32,
        directories,
        2u8
    );
    let eligible_and_last_known = encode_with(true, |to| {
        to.tagged_field(1, &both);
        to.tagged_field(2, &vec![1i32]);
    });
    kafka.record_in(2, 3, [leaderless, eligible_and_last_known].concat());
    for (broker, words) in [(&kafka, "k=a k=b"), (&other, "k=a")] {
        broker.append(&segment(&topic, 0, 0), batch_at(0, words));
        broker.append(".kafka_cleanshutdown", "");
    }

    let (node, _) = kafka.imported(&[other.root()]);

    assert_eq!(values(&node.partition(&topic, 0).read_all()), ["a", "b"]);
}

fn add_user(kafka: &mut KafkaDir, name: &str, mechanism: Mechanism, iterations: u32) {
    let Credential {
        salt,
        stored_key,
        server_key,
        ..
    } = Credential::from_password(mechanism, PASSWORD.as_bytes(), b"salt", iterations);
    kafka.record(
        11,
        encoded!(
            true,
            name.to_owned(),
            mechanism,
            salt,
            stored_key,
            server_key,
            iterations,
            0u8
        ),
    );
}

fn set_quota(kafka: &mut KafkaDir, parts: &[(&str, Option<&str>)], key: &str, value: Option<f64>) {
    let part = |&(kind, name): &(&str, Option<&str>)| EntityPart {
        entity_type: kind.into(),
        entity_name: name.map(String::from),
    };
    let entity: Vec<_> = parts.iter().map(part).collect();
    kafka.record(
        14,
        encoded!(
            true,
            entity,
            key.to_owned(),
            value.unwrap_or_default(),
            value.is_none(),
            0u8
        ),
    );
}

#[test]
fn users_log_in_with_their_passwords_and_acls_keep_other_users_out() {
    let (mut kafka, topic) = with_one_record();
    add_user(&mut kafka, "ann", Mechanism::Sha512, 4096);
    add_user(&mut kafka, "bob", Mechanism::Sha256, 4096);
    add_user(&mut kafka, "gone", Mechanism::Sha256, 4096);
    add_user(&mut kafka, "weak", Mechanism::Sha256, 1);
    kafka.record(22, encoded!(true, "gone".to_owned(), Mechanism::Sha256, 0u8));
    let on_orders = |user, operation| acl(user, (operation, ResourceType::Topic, "orders"));
    let denial = NewAcl {
        permission_type: Permission::Deny.code(),
        ..on_orders("bob", Operation::Read)
    };
    for (id, acl) in (1..).zip([
        on_orders("*", Operation::Read),
        denial,
        on_orders("ann", Operation::Write),
    ]) {
        kafka.record(18, encoded!(true, Uuid([id; 16]), acl));
    }
    kafka.record(19, encoded!(true, Uuid([3; 16]), 0u8));

    let flags = [
        "--listen=127.0.0.1:0",
        "--listener=SASL_PLAINTEXT://127.0.0.1:0",
        "--acls",
    ];
    let (mut node, warnings) = kafka.imported_and_served_with(&[], &flags);

    let logged_in = |user, mechanism| {
        let mut connection = node.connect_without_login();
        connection
            .log_in(SaslMechanism::Scram(mechanism), user, PASSWORD)
            .ok()
            .map(|()| connection.for_partition(&topic, 0))
    };
    let mut ann = logged_in("ann", Mechanism::Sha512).unwrap();
    assert_eq!(values(&ann.read_all()), ["1"]);
    assert_eq!(
        ann.produce(&batch(&["x"])),
        Err(ErrorCode::TOPIC_AUTHORIZATION_FAILED)
    );
    assert_eq!(
        logged_in("bob", Mechanism::Sha256).unwrap().fetch(0),
        Err(ErrorCode::TOPIC_AUTHORIZATION_FAILED)
    );
    assert!(logged_in("gone", Mechanism::Sha256).is_none());
    assert!(warnings.contains("cannot take: weak"), "{warnings}");

    node.stop(Stop::Terminate);
    Process::spawn(&mut serve(&node.dir(), 1, &[])).assert_fails_with(&["has ACLs", "--acls"]);
}

#[test]
fn an_acl_that_cannot_be_carried_over_stops_the_import() {
    let (mut kafka, _) = with_one_record();
    let unknown = NewAcl {
        operation: 99,
        ..acl("ann", (Operation::Read, ResourceType::Topic, "orders"))
    };
    kafka.record(18, encoded!(true, Uuid([1; 16]), unknown));
    kafka.assert_refused(
        &["--partial"],
        &[
            "the ACL of User:ann on orders",
            "99 is not the code of an operation",
        ],
    );
}

#[test]
fn quotas_are_kept_and_one_for_a_host_name_is_told_of() {
    let (mut kafka, _) = with_one_record();
    let [ann, any_client] = [("user", Some("ann")), ("client-id", None)];
    set_quota(&mut kafka, &[ann, any_client], "producer_byte_rate", Some(1000.0));
    set_quota(&mut kafka, &[any_client, ann], "consumer_byte_rate", Some(2000.0));
    set_quota(
        &mut kafka,
        &[("user", Some("gone"))],
        "consumer_byte_rate",
        Some(5.0),
    );
    set_quota(&mut kafka, &[("user", Some("gone"))], "consumer_byte_rate", None);
    set_quota(&mut kafka, &[ann], "request_percentage", Some(12.5));
    set_quota(
        &mut kafka,
        &[("ip", Some("10.0.0.1"))],
        "connection_creation_rate",
        Some(9.0),
    );
    set_quota(&mut kafka, &[ann], "controller_mutation_rate", Some(0.5));
    set_quota(
        &mut kafka,
        &[("ip", Some("gateway"))],
        "connection_creation_rate",
        Some(1.0),
    );

    let (node, warnings) = kafka.imported(&[]);

    let same = Node::start(1, &[]);
    same.run(
        "user quota set ann --default-client-id --produce 1000 --fetch 2000",
        "",
    );
    same.run("user quota set ann --request-time 12.5 --mutations 0.5", "");
    same.run("user quota set --ip 10.0.0.1 --connections 9", "");
    assert_eq!(node.run_json("user quota list"), same.run_json("user quota list"));
    assert!(warnings.contains("must be an IP address"), "{warnings}");
    assert!(warnings.contains("ip gateway"), "{warnings}");
}

#[test]
fn topics_keep_the_retention_of_kafkas_file_on_a_node_that_is_started_without_it() {
    let (mut kafka, _) = with_one_record();
    kafka.topic("brief", 1);
    kafka.set((TOPIC, "brief"), "retention.ms", Some("60000"));
    kafka.set((BROKER, ""), "log.retention.bytes", Some("700"));
    let lines = "log.retention.minutes=43200\nlog.retention.hours=1\nlog.retention.bytes=5\n\
                 log.cleanup.policy=compact,delete\nlog.cleaner.min.compaction.lag.ms=0\nssl.keystore.type=JKS\n";
    kafka.append("server.properties", lines);
    let file = kafka.path("server.properties");
    let config = ["--config", file.to_str().unwrap()];

    let (node, warnings) = kafka.imported(&config);

    assert_eq!(warnings, "");
    for (topic, name, value, source) in [
        ("orders", "retention.ms", "2592000000", 1),
        ("orders", "cleanup.policy", "compact,delete", 1),
        ("orders", "retention.bytes", "700", 3),
        ("orders", "min.compaction.lag.ms", "0", 5),
        ("brief", "retention.ms", "60000", 1),
    ] {
        node.connect().assert_setting((TOPIC, topic), name, value, source);
    }
    kafka.append("server.properties", "log.retention.ms=long\n");
    kafka.assert_refused(&config, &["server.properties:7: log.retention.ms"]);
    let wrong_file = kafka.path("meta.properties");
    kafka.assert_refused(
        &["--config", wrong_file.to_str().unwrap()],
        &["the server.properties of a broker"],
    );
}

#[test]
fn a_topic_whose_retention_is_not_known_keeps_every_record() {
    let (mut kafka, _) = with_one_record();
    kafka.topic("compacted", 1);
    kafka.set((TOPIC, "compacted"), "cleanup.policy", Some("compact"));
    let (node, warnings) = kafka.imported(&[]);
    node.connect()
        .assert_setting((TOPIC, "orders"), "retention.ms", "-1", 1);
    assert!(
        warnings.contains("no --config") && warnings.ends_with("retention.ms: orders\n"),
        "{warnings}"
    );

    let other = KafkaDir::new(2);
    kafka.set((BROKER, ""), "log.retention.ms", Some("1000"));
    kafka
        .imported(&[other.root()])
        .0
        .connect()
        .assert_setting((TOPIC, "orders"), "retention.ms", "1000", 3);
    kafka.set((BROKER, "2"), "log.retention.ms", Some("9000"));
    kafka
        .imported(&[other.root()])
        .0
        .connect()
        .assert_setting((TOPIC, "orders"), "retention.ms", "-1", 1);
}

#[test]
fn a_topic_that_was_compacted_by_default_is_not_imported_without_kafkas_file() {
    let (mut kafka, _) = with_one_record();
    kafka.set((TOPIC, "orders"), "retention.ms", Some("60000"));
    kafka.append("cleaner-offset-checkpoint", "0\n1\norders 0 1\n");
    kafka.assert_refused(&[], &["Kafka has compacted orders", "--config"]);

    kafka.append("server.properties", "log.cleanup.policy=compact\n");
    let file = kafka.path("server.properties");
    let (node, _) = kafka.imported(&["--config", file.to_str().unwrap()]);
    node.connect()
        .assert_setting((TOPIC, "orders"), "cleanup.policy", "compact", 1);
}
