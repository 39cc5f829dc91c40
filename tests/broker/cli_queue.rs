//! The tools for share groups: `raudal consume --share`, `raudal group`, `raudal doctor` and the metrics.

use std::collections::BTreeSet;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cli_group::{column, describe, node_with_records};
use crate::support::*;

const CONSUME: &str = "consume t --share -g g";
const DEAD_LETTERS: &str =
    "config set -g g errors.deadletterqueue.topic.name=dlq.t errors.deadletterqueue.copy.record.enable=true";
const CREATE_DEAD_LETTER_TOPIC: &str = "topic create dlq.t --config errors.deadletterqueue.group.enable=true";

/// Returns a node whose topic `t` has the records `a` to `f`, all of which the share group `g` has yet to get.
fn node_with_queue(args: &[&str]) -> Node {
    let node = node_with_records(2, args);
    node.run("group reset-offsets g --create --share -t t --to earliest", "");
    node
}

/// Returns the printed lines in alphabetical order, separated by spaces.
fn sorted(output: &str) -> String {
    let mut lines: Vec<_> = output.lines().collect();
    lines.sort();
    lines.join(" ")
}

fn figures(node: &Node, name: &str) -> Value {
    column(&describe(node, "g")["partitions"], name)
}

#[test]
fn each_record_is_printed_once_across_runs() {
    let node = node_with_queue(&[]);
    assert_eq!(figures(&node, "backlog"), json!([4, 2]));
    let first = node.run(&format!("{CONSUME} -n 3"), "");
    assert_eq!(first.lines().count(), 3);
    let rest = node.run(&format!("{CONSUME} --format {{value}}{{delivery}}"), "");
    assert_eq!(sorted(&(first.replace('\n', "1\n") + &rest)), "a1 b1 c1 d1 e1 f1");
    assert_eq!(node.run(CONSUME, ""), "");
    let group = describe(&node, "g");
    assert_eq!((&group["type"], &group["members"]), (&json!("share"), &json!([])));
    assert_eq!(figures(&node, "start_offset"), json!([4, 2]));
}

#[test]
fn a_new_group_starts_at_the_end_and_is_told_how_to_get_the_rest() {
    let node = node_with_records(1, &[]);
    let mut first = node.spawn(CONSUME, "");
    assert!(first.wait().success() && first.stdout().is_empty());
    let advice = first.stderr();
    node.run("produce t -p 1", "g\n");
    assert_eq!(node.run_json(CONSUME)[0]["delivery_count"], 1);
    node.run(
        advice.split('`').nth(1).unwrap().trim_start_matches("raudal "),
        "",
    );
    assert_eq!(sorted(&node.run(CONSUME, "")), "a b c d e f g");

    node.run("config set -g early share.auto.offset.reset=earliest", "");
    assert_eq!(
        sorted(&node.run("consume t --share -g early", "")),
        "a b c d e f g"
    );
}

#[test]
fn a_follower_survives_a_restart_and_leaves_on_a_signal() {
    let mut node = node_with_queue(&[]);
    let mut member = node.spawn(&format!("{CONSUME} --follow"), "");
    wait_for("the backlog to go", || {
        (figures(&node, "backlog") == json!([0, 0])).then_some(())
    });
    node.stop(Stop::Kill);
    node.start_again_on_its_port();
    node.run("produce t -p 1", "g\n");
    wait_for("the new record", || member.stdout().contains(&b'g').then_some(()));
    member.signal(Signal::INT);
    assert!(member.wait().success(), "{}", member.stderr());
    // The kill may have come before an acknowledgement was answered, in which case its records were printed twice.
    assert_eq!(
        BTreeSet::from_iter(member.stdout()),
        BTreeSet::from(*b"abcdefg\n")
    );
    assert_eq!(describe(&node, "g")["state"], "Empty");
}

#[test]
fn released_records_come_again_and_end_as_dead_letters_that_are_counted() {
    let node = node_with_queue(&["--http", "127.0.0.1:0"]);
    node.run(CREATE_DEAD_LETTER_TOPIC, "");
    node.run(&format!("{DEAD_LETTERS} share.delivery.count.limit=2"), "");
    let backlog = r#"raudal_queue_backlog_records{group="g",topic="t",partition="0"}"#;
    assert_eq!(node.metrics().get(backlog), Some(4.0));

    let printed = node.run(
        &format!("{CONSUME} --ack release --format {{value}}{{delivery}}"),
        "",
    );
    assert_eq!(sorted(&printed), "a1 a2 b1 b2 c1 c2 d1 d2 e1 e2 f1 f2");
    assert_eq!(sorted(&node.run("consume dlq.t", "")), "a b c d e f");
    for (name, expected) in [
        ("redeliveries", [4, 2]),
        ("dead_letters", [4, 2]),
        ("in_flight", [0, 0]),
    ] {
        assert_eq!(figures(&node, name), json!(expected), "{name}");
    }
    node.run("produce t", "g\n");
    node.run(CONSUME, "");
    let metrics = node.wait_for_metrics("the last record", |it| {
        it.sum("raudal_queue_accepted_total") == 1.0
    });
    for (name, expected) in [
        ("redeliveries_total", 6.0),
        ("dead_letters_total", 6.0),
        ("backlog_records", 0.0),
    ] {
        assert_eq!(metrics.sum(&format!("raudal_queue_{name}")), expected, "{name}");
    }
}

#[test]
fn doctor_finds_a_queue_without_workers_and_dead_letters_without_a_topic() {
    let node = node_with_queue(&[]);
    let found = node.doctor().finds(&["queue-unattended"]);
    assert_eq!(found.figure("queue-unattended", "backlog"), 6);

    node.run(DEAD_LETTERS, "");
    let mut member = node.spawn(&format!("{CONSUME} --ack reject"), "");
    wait_for("the rejections", || {
        (figures(&node, "waiting_dead_letters") == json!([4, 2])).then_some(())
    });
    let found = node.doctor().finds(&["dead-letters-blocked"]);
    assert_eq!(found.figure("dead-letters-blocked", "waiting"), 6);
    node.run_remedy(&found, "dead-letters-blocked", "raudal config");
    node.run(CREATE_DEAD_LETTER_TOPIC, "");
    member.assert_succeeds();
    node.doctor().finds(&[]);
}

#[test]
fn start_offsets_are_saved_reset_and_deleted() {
    let node = node_with_queue(&[]);
    let dir = temp_dir();
    let file = dir.path().join("offsets.csv").display().to_string();
    node.run(
        &format!("group reset-offsets g --all-topics --shift-by 3 --save {file}"),
        "",
    );
    assert_eq!(node.run(CONSUME, ""), "d\n");
    node.run(&format!("group reset-offsets g --from-file {file}"), "");
    assert_eq!(figures(&node, "backlog"), json!([4, 2]));

    std::fs::write(&file, "t,0,none\n").unwrap();
    node.spawn(&format!("group reset-offsets g --from-file {file}"), "")
        .assert_fails_with(&["can lose only all of them"]);
    node.run("group delete g -t t", "");
    assert_eq!(figures(&node, "backlog"), json!([]));
    node.run("group delete g", "");
    assert_eq!(node.run_json("group list"), [json!([])]);
}

#[test]
fn a_group_of_the_wrong_type_and_flags_that_do_not_apply_are_refused() {
    let node = node_with_queue(&[]);
    node.run("consume t -g readers", "");
    node.spawn("consume t --share -g readers", "")
        .assert_fails_with(&["readers", "not a share group"]);
    node.spawn("group reset-offsets readers --create --share -t t --to 0", "")
        .assert_fails_with(&["not a share group"]);
    for words in [
        "consume t --share",
        "consume t -g g --ack reject",
        "consume t --share -g g --from end",
    ] {
        assert_eq!(node.spawn(words, "").wait().code(), Some(2), "{words}");
    }
}
