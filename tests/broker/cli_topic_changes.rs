//! `raudal topic alter`, `add-partitions` and `trim`.

use serde_json::json;

use crate::support::*;

#[test]
fn alter_sets_and_unsets_settings_and_leaves_the_others() {
    let node = Node::start(1, &[]);
    node.run("topic create t -c segment.ms=5000 -c retention.bytes=7", "");
    let said = node.run(
        "topic alter t -c cleanup.policy=compact --unset retention.bytes",
        "",
    );
    assert_eq!(said, "Changed 2 settings of topic t.\n  cleanup.policy=compact\n");
    let said = node.run_json("topic alter t --set retention.ms=-1");
    assert_eq!(
        said,
        [json!({ "name": "t", "set": { "retention.ms": "-1" }, "unset": [] })]
    );

    node.spawn("topic alter t -u segment.ms -c no.such=1", "")
        .assert_fails_with(&["no.such", "INVALID_CONFIG"]);
    node.spawn("topic alter absent -u segment.ms", "")
        .assert_fails_with(&["absent", "UNKNOWN_TOPIC"]);
    node.spawn("topic alter t", "")
        .assert_fails_with(&["--config", "--unset"]);
    let expected = json!({ "cleanup.policy": "compact", "retention.ms": "-1", "segment.ms": "5000" });
    assert_eq!(node.run_json("topic describe t")[0]["configs"], expected);
}

#[test]
fn adding_partitions_warns_that_keys_will_move() {
    let node = Node::start(2, &[]);
    node.run("topic create t", "");
    let mut adding = node.spawn("topic add-partitions t --total 3", "");
    assert!(adding.wait().success());
    assert_eq!(adding.stdout(), b"Topic t now has 3 partitions.\n");
    assert!(adding.stderr().starts_with("warning: keys will move"));
    node.run("produce t -p 2", "x\n");
    node.spawn("topic add-partitions t --total 2", "")
        .assert_fails_with(&["INVALID_PARTITIONS"]);
}

#[test]
fn trim_cuts_the_chosen_partitions_and_consume_starts_after_the_cut() {
    let node = Node::start(2, &[]);
    node.run("topic create t -p 2", "");
    node.run("produce t -p 0", "a\nb\nc\n");
    node.run("produce t -p 1", "d\n");
    assert_eq!(
        node.run("topic trim t --before 2 -p 0", ""),
        "t-0 now starts at offset 2.\n"
    );
    assert_eq!(node.run("consume t", ""), "c\nd\n");
    assert_eq!(node.run("consume t -p 0 --from -3", ""), "c\n");
    node.spawn("consume t -p 0 --from 1", "")
        .assert_fails_with(&["starts at 2"]);

    let start = |partition, offset| json!({ "name": "t", "partition": partition, "start_offset": offset });
    assert_eq!(node.run_json("topic trim t --all"), [start(0, 3), start(1, 1)]);
    assert_eq!(node.run("consume t", ""), "");
}

#[test]
fn a_trim_that_is_wrong_for_one_partition_deletes_nothing() {
    let node = Node::start(1, &[]);
    node.run("topic create t -p 2", "");
    node.run("produce t -p 0", "a\nb\n");
    node.spawn("topic trim t --before 1", "")
        .assert_fails_with(&["t-1 ends at 0"]);
    node.spawn("topic trim t --all -p 0,2", "")
        .assert_fails_with(&["no partition 2"]);
    node.spawn("topic trim t", "")
        .assert_fails_with(&["--before", "--all"]);
    node.spawn("topic trim t --all --before 1", "")
        .assert_fails_with(&["cannot be used with"]);
    assert_eq!(node.run("consume t", ""), "a\nb\n");
}

#[test]
fn a_trim_of_a_compacted_topic_names_the_policy() {
    let node = Node::start(1, &[]);
    node.run("topic create t -c cleanup.policy=compact", "");
    node.spawn("topic trim t --all", "")
        .assert_fails_with(&["cleanup.policy", "POLICY_VIOLATION"]);
}
