//! The times that `raudal group reset-offsets` takes, and its files of saved offsets.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::cli_group::{committed, node_with_records};
use crate::support::*;

/// The zone of central Europe, as a rule that needs no time zone database.
const ZONE: &str = "CET-1CEST,M3.5.0,M10.5.0/3";

fn reset_to_time(node: &Node, zone: &str, time: &str, flags: &str) -> Process {
    let mut command = node.command(&format!("group reset-offsets g -t t {flags}"));
    Process::spawn(command.env("TZ", zone).arg(format!("--to-time={time}")))
}

/// Runs a `group` command whose last argument is `file`, which may have spaces in its path.
fn with_file(node: &Node, words: &str, file: &Path) -> Process {
    let mut command = raudal();
    command.args(["group", "--bootstrap", &node.address()]);
    Process::spawn(command.args(words.split(' ')).arg(file))
}

#[test]
fn a_time_is_printed_as_it_was_understood() {
    let node = node_with_records(1, &[]);
    for (time, understood) in [
        ("2026-12-29", "2026-12-29T00:00:00+01:00 (2026-12-28T23:00:00Z)"),
        (
            "2026-07-29 10:00",
            "2026-07-29T10:00:00+02:00 (2026-07-29T08:00:00Z)",
        ),
        ("2026-12-29 10:00 UTC", "2026-12-29T10:00:00Z"),
        (
            "2026-12-29T10:00-05:00",
            "2026-12-29T10:00:00-05:00 (2026-12-29T15:00:00Z)",
        ),
        ("@1769850000", "2026-01-31T09:00:00Z"),
        ("1769850000001", "2026-01-31T09:00:00.001Z"),
    ] {
        let printed = reset_to_time(&node, ZONE, time, "--create --dry-run").assert_succeeds();
        assert!(
            printed.starts_with(&format!("The time is {understood}.\n")),
            "{printed}"
        );
    }
    for (time, age_ms, expected) in [
        ("now", 0, [4, 2]),
        ("1h", 3_600_000, [0, 0]),
        ("2 days ago", 172_800_000, [0, 0]),
    ] {
        let before = now_ms();
        let printed = reset_to_time(&node, ZONE, time, "--create --json").assert_succeeds();
        let timestamp = serde_json::from_str::<Value>(&printed).unwrap()["timestamp"]
            .as_i64()
            .unwrap();
        assert!((before..=now_ms()).contains(&(timestamp + age_ms)), "{printed}");
        assert_eq!(committed(&node, "g"), json!(expected), "{time}");
    }
}

#[test]
fn a_time_that_could_be_misread_moves_nothing() {
    let node = node_with_records(1, &[]);
    node.run("group reset-offsets g -t t --to 1 --create", "");
    for (zone, time, cause) in [
        (ZONE, "1769850000", "write @1769850000 for seconds"),
        (ZONE, "20261229", "13 digits"),
        (ZONE, "1769850000000000000", "13 digits"),
        (ZONE, "@1769850000000", "10 digits"),
        (ZONE, "1769850000.5", "expected a time"),
        (ZONE, "-1", "expected a time"),
        (ZONE, "", "expected a time"),
        (ZONE, "+1h", "expected a time"),
        (ZONE, "01/02/2026", "expected a time"),
        (ZONE, "2026-10-25 02:30", "add its offset"),
        ("Europe/Nowhere", "2026-12-29", "TZ=Europe/Nowhere"),
    ] {
        reset_to_time(&node, zone, time, "--json").assert_fails_with(&[cause]);
    }
    assert_eq!(committed(&node, "g"), json!([1, 1]));
}

#[test]
fn saved_offsets_are_put_back_and_never_overwritten() {
    let node = node_with_records(1, &[]);
    let dir = temp_dir();
    let [old, new] = ["old.csv", "new.csv"].map(|name| dir.path().join(name));
    node.run("group reset-offsets g -t t -p 0 --to 1 --create", "");
    with_file(&node, "reset-offsets g -t t --to latest --save", &old).assert_succeeds();
    with_file(&node, "reset-offsets g -t t --to 0 --save", &old).assert_fails_with(&["exists already"]);
    with_file(&node, "save-offsets g", &new).assert_succeeds();
    assert_eq!(fs::read_to_string(&old).unwrap(), "t,0,1\nt,1,none\n");
    assert_eq!(fs::read_to_string(&new).unwrap(), "t,0,4\nt,1,2\n");

    with_file(&node, "reset-offsets g --from-file", &old).assert_succeeds();
    assert_eq!(committed(&node, "g"), json!([1]));
    node.run("topic trim t -p 0 --before 3", "");
    let mut late = with_file(&node, "reset-offsets g --from-file", &old);
    assert!(late.wait().success() && late.stderr().contains("starts at 3"));
    assert_eq!(committed(&node, "g"), json!([3]));
}

#[test]
fn an_edited_file_gives_the_same_offsets_or_names_its_mistake() {
    let node = node_with_records(1, &[]);
    let dir = temp_dir();
    let file = dir.path().join("offsets.csv");
    let restore = |bytes: &[u8]| {
        fs::write(&file, bytes).unwrap();
        with_file(&node, "reset-offsets g --create --from-file", &file)
    };
    let utf16 = Vec::from_iter(
        "\u{feff}t\t0\t3\r\nt\t1\t1\r\n"
            .encode_utf16()
            .flat_map(u16::to_le_bytes),
    );
    for bytes in [
        &b"\xef\xbb\xbfTopic;Partition;Offset\r\nt;0;3;\r\n;;;\r\nt;1;1;\r\n"[..],
        b"# Before the release\n\n\"t\", \"0\", \"3\" \rt,1,1",
        b"topic,offset,partition\nt,3,0\nt,1,1\n",
        &utf16,
    ] {
        restore(bytes).assert_succeeds();
        assert_eq!(committed(&node, "g"), json!([3, 1]));
        node.run("group reset-offsets g -t t --to 0", "");
    }
    for (second_line, cause) in [
        ("t,1,\"1,234\"", "line 2: expected TOPIC,PARTITION,OFFSET"),
        ("t,1,1.234", "line 2: expected an offset"),
        ("t,1,", "line 2: expected TOPIC"),
        ("t,one,1", "line 2: expected a partition"),
        ("t,0,2", "line 2: an earlier line gives t-0 another offset"),
        ("t,1,3", "t-1 ends at 2"),
        ("t,2,0", "no partition 2"),
        ("u,0,0", "find topic u"),
    ] {
        restore(format!("t,0,3\n{second_line}\n").as_bytes()).assert_fails_with(&[cause]);
    }
    restore(b"\n").assert_fails_with(&["no offsets"]);
    assert_eq!(committed(&node, "g"), json!([0, 0]));
}
