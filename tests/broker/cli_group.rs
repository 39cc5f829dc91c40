//! `raudal group`.

use bytes::Bytes;
use raudal::client::{Cluster, Options};
use raudal::protocol::batch::Compression;
use raudal::protocol::wire::consumer_protocol::{self, Assignment, NamedPartitions, Subscription};
use raudal::protocol::wire::{GroupProtocol, JoinGroupRequest, MemberAssignment, SyncGroupRequest};
use serde_json::{Value, json};

use crate::support::*;

pub fn describe(node: &Node, group: &str) -> Value {
    node.run_json(&format!("group describe {group}")).remove(0)
}

/// Returns one field of each entry of a JSON array.
pub fn column(entries: &Value, field: &str) -> Value {
    entries
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| entry[field].clone())
        .collect()
}

pub fn committed(node: &Node, group: &str) -> Value {
    column(&describe(node, group)["partitions"], "committed_offset")
}

/// Starts a node whose topic `t` has two partitions, with four records and two records.
pub fn node_with_records(shards: usize, args: &[&str]) -> Node {
    let node = Node::start(shards, args);
    node.run("topic create t -p 2", "");
    node.run("produce t -p 0", "a\nb\nc\nd\n");
    node.run("produce t -p 1", "e\nf\n");
    node
}

/// Becomes the only member of a classic group and takes partition 1 of `t`. Returns the member's id.
fn join_classic(node: &Node, group: &str, protocol_type: &str, client_id: &str) -> String {
    let options = Options {
        client_id: client_id.to_owned(),
        ..Options::default()
    };
    let mut cluster = Cluster::connect(&node.address(), options).unwrap();
    let id = wait_for("the coordinator", || {
        cluster.describe_group(group).and(cluster.coordinator(group)).ok()
    });
    let coordinator = cluster.broker(id).unwrap();
    let subscription = Subscription {
        topics: vec!["t".into()],
        ..Default::default()
    };
    let metadata: Bytes = consumer_protocol::encode(&subscription, 0);
    let join = JoinGroupRequest {
        group_id: group.into(),
        session_timeout_ms: 60_000,
        rebalance_timeout_ms: 60_000,
        group_instance_id: Some("one".into()),
        protocol_type: protocol_type.into(),
        protocols: vec![GroupProtocol {
            name: "range".into(),
            metadata,
        }],
        ..Default::default()
    };
    let joined = coordinator.call(&join).unwrap();
    let assigned_partitions = vec![NamedPartitions {
        topic: "t".into(),
        partitions: vec![1],
    }];
    let assignment = consumer_protocol::encode(
        &Assignment {
            assigned_partitions,
            user_data: None,
        },
        0,
    );
    let sync = SyncGroupRequest {
        group_id: group.into(),
        generation_id: joined.generation_id,
        member_id: joined.member_id.clone(),
        assignments: vec![MemberAssignment {
            member_id: joined.member_id.clone(),
            assignment,
        }],
        ..Default::default()
    };
    assert!(!coordinator.call_up_to(&sync, 4).unwrap().error_code.is_error());
    joined.member_id
}

#[test]
fn the_groups_of_every_shard_are_listed_and_filtered() {
    let node = node_with_records(2, &[]);
    assert_eq!(node.run_json("group list"), [json!([])]);
    for group in ["a", "b", "c"] {
        node.run(
            &format!("group reset-offsets {group} -t t --to latest --create"),
            "",
        );
    }
    assert_ne!(
        describe(&node, "a")["coordinator"],
        describe(&node, "b")["coordinator"]
    );
    node.run("consume t -g d", "");
    for (flags, expected) in [
        ("", json!(["a", "b", "c", "d"])),
        (" --type consumer", json!(["d"])),
        (" --type classic --state stable,empty", json!(["a", "b", "c"])),
        (" --state Stable", json!([])),
    ] {
        assert_eq!(
            column(&node.run_json(&format!("group list{flags}"))[0], "group"),
            expected,
            "{flags}"
        );
    }
    let text = node.run("group list --type consumer", "");
    assert_eq!(
        text,
        "GROUP  TYPE      PROTOCOL  STATE\nd      consumer  consumer  Empty\n"
    );
}

#[test]
fn a_classic_group_shows_its_members_lag_and_owners() {
    let node = node_with_records(2, &[]);
    node.run("group reset-offsets g -t t -p 0 --to 1 --create", "");
    let member = join_classic(&node, "g", "consumer", "app");
    let found = describe(&node, "g");
    assert_eq!(
        [&found["type"], &found["state"], &found["assignor"]],
        ["classic", "Stable", "range"]
    );
    let members = json!([
        { "id": member, "instance_id": "one", "client_id": "app", "host": "/127.0.0.1", "assignment": { "t": [1] } },
    ]);
    let partitions = json!([
        { "topic": "t", "partition": 0, "committed_offset": 1, "end_offset": 4, "lag": 3, "owner": null },
        { "topic": "t", "partition": 1, "committed_offset": null, "end_offset": 2, "lag": null, "owner": member },
    ]);
    assert_eq!((&found["members"], &found["partitions"]), (&members, &partitions));
    let text = node.run("group describe g", "");
    assert!(
        text.contains("  t:1\n") && text.contains("t      0          1          4    3    -\n"),
        "{text}"
    );
}

#[test]
fn another_protocol_is_not_decoded_and_names_cannot_drive_the_terminal() {
    let node = Node::start(1, &[]);
    let name = "g\x1b[2J\u{9b}\x7f\n\u{202e}";
    join_classic(&node, name, "connect", name);
    let found = describe(&node, name);
    assert_eq!(
        [&found["protocol_type"], &found["members"][0]["client_id"]],
        ["connect", name]
    );
    assert_eq!(found["partitions"], json!([]));
    for words in [
        "list".to_owned(),
        format!("describe {name}"),
        format!("delete {name}"),
    ] {
        for format in ["", " --json"] {
            let mut process = node.spawn(&format!("group {words}{format}"), "");
            process.wait();
            let text = String::from_utf8(process.stdout()).unwrap() + &process.stderr();
            assert!(text.contains(r"g\u001b[2J\u009b\u007f\"), "{text:?}");
            assert!(
                text.bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~')),
                "{text:?}"
            );
        }
    }
}

#[test]
fn offsets_are_reset_within_the_log() {
    let node = node_with_records(2, &[]);
    node.run("topic trim t -p 0 --before 1", "");
    for (flags, expected) in [
        ("-t t --to latest --create", [4, 2]),
        ("-t t --to earliest --dry-run", [4, 2]),
        ("--all-topics --shift-by -1", [3, 1]),
        ("-t t -p 1 --shift-by 9223372036854775807", [3, 2]),
        ("--all-topics --to earliest", [1, 0]),
        ("-t t --to 3", [3, 2]),
        ("-t t --shift-by -9", [1, 0]),
    ] {
        node.run(&format!("group reset-offsets g {flags}"), "");
        assert_eq!(committed(&node, "g"), json!(expected), "{flags}");
    }
    let moves = json!([{ "topic": "t", "partition": 0, "old_offset": 1, "new_offset": 2 }]);
    let printed = node.run_json("group reset-offsets g -t t -p 0 --to 2 --dry-run");
    assert_eq!(
        printed,
        [json!({ "group": "g", "dry_run": true, "partitions": moves })]
    );
}

#[test]
fn a_time_is_the_first_record_that_late_or_else_the_end() {
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[]);
    let now = now_ms();
    partition.append(&timed_batch(Compression::None, &[now, now + 10]));
    for (time, expected) in [(0, 0), (now + 1, 1), (now + 11, 2)] {
        node.run(
            &format!(
                "group reset-offsets g -t {} --to-time {time} --create",
                partition.topic.name
            ),
            "",
        );
        assert_eq!(committed(&node, "g"), json!([expected]));
    }
}

#[test]
fn groups_or_their_offsets_of_one_topic_are_deleted() {
    let node = node_with_records(2, &[]);
    node.run("topic create u -p 1", "");
    for group in ["a", "b"] {
        node.run(
            &format!("group reset-offsets {group} -t t,u --to latest --create"),
            "",
        );
    }
    assert_eq!(
        node.run_json("group delete a -t t"),
        [json!({ "group": "a", "topic": "t", "deleted": true })]
    );
    assert_eq!(column(&describe(&node, "a")["partitions"], "topic"), json!(["u"]));
    node.spawn("group delete absent a", "")
        .assert_fails_with(&["there is no group absent"]);
    assert_eq!(
        node.run("group delete a b --if-exists", ""),
        "There is no group a.\nDeleted group b.\n"
    );
}

#[test]
fn a_refusal_says_why_and_changes_nothing() {
    let node = node_with_records(1, &[]);
    node.run("group reset-offsets live -t t --to 1 --create", "");
    join_classic(&node, "live", "consumer", "app");
    for (words, reason) in [
        ("reset-offsets live -t t --to 0", "has 1 live member"),
        ("delete live", "stop its members"),
        ("delete live -t t", "stop the members"),
        ("delete live -t u", "no offset of topic u"),
        (
            "reset-offsets lvie -t t --to 0",
            "no group lvie (did you mean live?); pass --create",
        ),
        ("reset-offsets new -t t --to 0 --dry-run", "--create"),
        ("describe new", "there is no"),
        ("reset-offsets new --all-topics --to 0 --create", "has no offsets"),
        ("reset-offsets new -t t --shift-by 1 --create", "no offset in t-0"),
        ("reset-offsets new -t t,u --to 0 --create", "find topic u"),
        ("reset-offsets new -t t -p 0,2 --to 0 --create", "no partition 2"),
        ("reset-offsets new -t t --to -1", "--shift-by"),
        ("reset-offsets new -t t", "required"),
        (
            "reset-offsets new --all-topics -p 0 --to 0",
            "cannot be used with",
        ),
        ("describe ", "from 1 to"),
        ("list --state asleep", "Stable"),
    ] {
        node.spawn(&format!("group {words}"), "")
            .assert_fails_with(&[reason]);
    }
    assert_eq!(committed(&node, "live"), json!([1, 1]));
    assert_eq!(column(&node.run_json("group list")[0], "group"), json!(["live"]));
}
