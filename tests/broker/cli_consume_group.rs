//! `raudal consume --group`.

use raudal::protocol::wire::ConsumerGroupHeartbeatRequest;
use raudal::protocol::wire::special_epoch::LEAVE;
use rustix::process::Signal;
use serde_json::json;

use crate::cli_group::{column, committed, describe, node_with_records};
use crate::support::*;

const BRISK: &[&str] = &["--set", "group.consumer.heartbeat.interval.ms=100"];
const FOLLOW: &str = "consume t -g g --follow";

/// Returns the one-letter records that these members have printed, in alphabetical order.
fn letters(members: &[&Process]) -> String {
    let mut printed: Vec<_> = members.iter().flat_map(|member| member.stdout()).collect();
    printed.sort();
    String::from_utf8(printed).unwrap().replace('\n', "")
}

#[track_caller]
fn wait_for_letters(members: &[&Process], expected: &str) {
    wait_for(expected, || (letters(members) == expected).then_some(()));
}

/// Starts a member, and waits until it has printed and committed all the records.
fn caught_up(node: &Node) -> Process {
    let member = node.spawn(FOLLOW, "");
    wait_for_letters(&[&member], "abcdef");
    wait_for("the commit", || {
        (committed(node, "g") == json!([4, 2])).then_some(())
    });
    member
}

#[test]
fn each_run_goes_on_after_the_last_record_printed() {
    let node = node_with_records(2, BRISK);
    assert_eq!(node.run("consume t -g g -n 3", ""), "a\nb\nc\n");
    assert_eq!(
        (committed(&node, "g"), &describe(&node, "g")["members"]),
        (json!([3, 0]), &json!([]))
    );
    assert_eq!(node.run("consume t -g g --from end", ""), "d\ne\nf\n");
    assert_eq!(node.run("consume t -g g", ""), "");
}

#[test]
fn a_new_group_starts_where_the_flag_says_and_keeps_that_place() {
    let node = node_with_records(1, BRISK);
    assert_eq!(node.run("consume t -g g --from end", ""), "");
    node.run("produce t -p 1", "g\n");
    assert_eq!(node.run_json("consume t -g g --from end")[0]["value"], "g");
}

#[test]
fn members_share_the_partitions_and_hand_them_over_without_repeats() {
    let node = node_with_records(2, BRISK);
    let mut first = node.spawn(FOLLOW, "");
    wait_for_letters(&[&first], "abcdef");
    let mut second = node.spawn(FOLLOW, "");
    wait_for("a partition each", || {
        let owners = column(&describe(&node, "g")["partitions"], "owner");
        (owners[0].is_string() && owners[1].is_string() && owners[0] != owners[1]).then_some(())
    });
    node.run("produce t -p 0", "g\n");
    node.run("produce t -p 1", "h\n");
    wait_for_letters(&[&first, &second], "abcdefgh");
    assert_eq!(letters(&[&second]).len(), 1);
    first.signal(Signal::INT);
    first.assert_succeeds();
    node.run("produce t -p 0", "i\n");
    node.run("produce t -p 1", "j\n");
    wait_for_letters(&[&first, &second], "abcdefghij");
    second.signal(Signal::TERM);
    second.assert_succeeds();
    assert_eq!(
        (committed(&node, "g"), &describe(&node, "g")["state"]),
        (json!([6, 4]), &json!("Empty"))
    );
}

#[test]
fn a_run_without_follow_waits_for_its_share() {
    let node = node_with_records(1, BRISK);
    node.run("topic create u -p 2", "");
    node.run("group reset-offsets g -t u --to earliest --create", "");
    let holder = node.spawn("consume u -g g --follow", "");
    let owners = || column(&describe(&node, "g")["partitions"], "owner");
    wait_for("an owner", || owners()[1].is_string().then_some(()));
    holder.signal(Signal::STOP);
    let mut visitor = node.spawn("consume u -g g", "");
    wait_for("two members", || describe(&node, "g")["members"].get(1).map(drop));
    node.run("produce u -p 0", "x\n");
    node.run("produce u -p 1", "x\n");
    assert!(!visitor.has_exited());
    holder.signal(Signal::CONT);
    visitor.assert_succeeds();
    wait_for_letters(&[&holder, &visitor], "xx");
}

#[test]
fn a_member_goes_on_through_a_restart_and_into_new_partitions() {
    let mut node = node_with_records(1, BRISK);
    let member = caught_up(&node);
    node.stop(Stop::Kill);
    node.start_again(1, &[BRISK, &["--listen", &node.address()]].concat());
    assert!(
        node.spawn("topic add-partitions t --total 3", "")
            .wait()
            .success()
    );
    node.run("produce t -p 2", "g\n");
    wait_for_letters(&[&member], "abcdefg");
    wait_for("the commit", || {
        (committed(&node, "g") == json!([4, 2, 1])).then_some(())
    });
}

#[test]
fn a_member_that_the_group_dropped_joins_again() {
    let node = node_with_records(1, BRISK);
    let member = caught_up(&node);
    let member_id = describe(&node, "g")["members"][0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    let leave = ConsumerGroupHeartbeatRequest {
        group_id: "g".into(),
        member_id,
        member_epoch: LEAVE,
        ..Default::default()
    };
    assert!(!node.connect().call(&leave).error_code.is_error());
    wait_for("the warning", || {
        member.stderr().contains("joining again").then_some(())
    });
    node.run("produce t -p 0", "g\n");
    // As the warning says, a record that arrives while the member rejoins may be printed twice.
    wait_for("a commit as a member", || {
        (committed(&node, "g") == json!([5, 2])).then_some(())
    });
    assert_eq!(letters(&[&member]).trim_end_matches('g'), "abcdef");
    assert!(letters(&[&member]).ends_with('g'));
}

#[test]
fn records_that_could_not_be_written_are_not_committed() {
    let node = node_with_records(1, BRISK);
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    Process::spawn_into(&mut node.command(FOLLOW), Some(full.into())).assert_fails_with(&["cannot write"]);
    assert_eq!(node.run("consume t -g g", ""), "a\nb\nc\nd\ne\nf\n");
}

#[test]
fn a_broker_that_stays_away_ends_the_run() {
    let mut node = node_with_records(1, BRISK);
    let mut member = node.spawn(&format!("{FOLLOW} --timeout 2"), "");
    wait_for_letters(&[&member], "abcdef");
    node.stop(Stop::Kill);
    member.assert_fails_with(&["cannot connect"]);
}

#[test]
fn what_cannot_be_read_in_a_group_is_named() {
    let node = node_with_records(1, BRISK);
    node.spawn("consume t -g g -p 0", "")
        .assert_fails_with(&["--group", "--partition"]);
    node.run("consume t -g g -n 1", "");
    node.run("topic trim t --all", "");
    node.spawn("consume t -g g", "")
        .assert_fails_with(&["offset 1 is outside t-0", "reset-offsets"]);
    assert_eq!(describe(&node, "g")["state"], "Empty");
}
