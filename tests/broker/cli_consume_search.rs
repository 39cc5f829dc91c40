//! Finding a record with `raudal consume`: by key and by time, and printed by a template or on a terminal.

use std::fs::File;
use std::io::Read;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::{null, null_mut};

use crate::support::*;

/// Runs a command that must succeed, and returns its sorted lines and its standard error.
fn lines_and_notes(node: &Node, words: &str) -> (String, String) {
    let mut process = node.spawn(words, "");
    assert!(process.wait().success());
    let output = String::from_utf8(process.stdout()).unwrap();
    let mut lines: Vec<_> = output.lines().collect();
    lines.sort();
    (lines.join(" "), process.stderr())
}

#[test]
fn a_key_is_read_from_the_partitions_where_the_common_clients_put_it() {
    let node = Node::start(1, &["--set", "num.partitions=12"]);
    for partitioner in ["murmur2", "crc32", "fnv1a"] {
        let input = format!("añejo:{partitioner}\nañejo2:other\n");
        node.run(&format!("produce t -k : --partitioner {partitioner}"), input);
    }
    node.run("produce t -k : -p 1", "añej:other\n");
    node.run("produce t -k : -p 0", "añejo:custom\n:empty\n");
    node.run("produce t -p 0", "null\n");
    let find = |flags| {
        lines_and_notes(
            &node,
            &format!("consume t --format {{partition}}:{{value}} {flags}"),
        )
    };
    for flags in ["--key añejo", "--key-base64 YcOxZWpv"] {
        let (found, notes) = find(flags);
        assert_eq!(found, "1:murmur2 3:crc32 8:fnv1a");
        assert!(
            notes.contains("1, 3, 8 of 12") && notes.contains("--all-partitions"),
            "{notes}"
        );
    }
    for (flags, expected) in [
        (
            "--key añejo --all-partitions",
            "0:custom 1:murmur2 3:crc32 8:fnv1a",
        ),
        ("--key añejo -p 0", "0:custom"),
        ("--key=", "0:empty"),
    ] {
        assert_eq!(find(flags), (expected.to_owned(), String::new()), "{flags}");
    }
}

#[test]
fn a_followed_key_is_found_in_its_new_partition() {
    let node = Node::start(1, &[]);
    node.run("produce t -k :", "user-42:before\n");
    let mut consumer = node.spawn("consume t --key user-42 --follow -n 2", "");
    wait_for("the first record", || {
        (consumer.stdout() == b"before\n").then_some(())
    });
    assert!(
        node.spawn("topic add-partitions t --total 12", "")
            .wait()
            .success()
    );
    node.run("produce t -k :", "user-42:after\n");
    assert_eq!(consumer.assert_succeeds(), "before\nafter\n");
}

#[test]
fn a_time_without_a_zone_is_the_hosts_and_is_printed() {
    let node = Node::start(1, &[]);
    let input =
        "{\"timestamp\":1769849999999,\"value\":\"a\"}\n{\"timestamp\":1769850000000,\"value\":\"b\"}\n";
    node.run("produce t --input json", input);
    for (flag, expected) in [("--since", b"b\n"), ("--until", b"a\n")] {
        let mut process = Process::spawn(
            node.command("consume t")
                .env("TZ", "CET-1")
                .args([flag, "2026-01-31 10:00"]),
        );
        assert!(process.wait().success());
        assert_eq!(process.stdout(), expected);
        assert_eq!(
            process.stderr(),
            format!("{flag} is 2026-01-31T10:00:00+01:00 (2026-01-31T09:00:00Z).\n")
        );
    }
}

#[test]
fn until_gives_every_record_of_its_range_when_timestamps_are_out_of_order() {
    let node = Node::start(1, &quick_group_flags(&[]));
    for (second, value) in [(2, "a"), (9, "b"), (3, "c"), (5, "d"), (1, "e"), (4, "f")] {
        let input = format!(r#"{{"timestamp":176985000{second}000,"value":"{value}"}}"#);
        node.run("produce t --input json", input);
    }
    for (flags, expected) in [
        ("--until @1769850005", "acef"),
        ("--since @1769850003 --until @1769850005", "cf"),
        ("--from 2 --until @1769850004", "ce"),
        ("--until @1769850005 -n 2", "ac"),
        ("--until @1769850005 --group g", "acef"),
        // The group has not moved past "b", which it has yet to get.
        ("--group g", "bcdef"),
    ] {
        let output = node.run(&format!("consume t {flags}"), "");
        assert_eq!(output.replace('\n', ""), expected, "{flags}");
    }
}

#[test]
fn a_template_shows_every_field() {
    let node = Node::start(1, &[]);
    let input = r#"{"timestamp":1769850000000,"key":"k","value":"{key}","headers":[{"key":"a","value":"1"},{"key":"b"}]}"#;
    node.run("produce t --input json", input);
    assert_eq!(
        node.run(r"consume t --format {topic}-{partition}@{offset}\t{time}|{timestamp}|{{{headers}}}\n{key}→{value}", ""),
        "t-0@0\t2026-01-31T09:00:00.000Z|1769850000000|{a=1,b}\nk→{key}\n"
    );
}

/// Returns the two ends of a new terminal: the screen, and the one that a program writes to.
fn open_terminal() -> (File, OwnedFd) {
    let (mut screen, mut program) = (0, 0);
    // SAFETY: The two pointers are to live integers, and the others may be null. On success both integers are new file
    // descriptors that nothing else owns.
    unsafe {
        assert_eq!(
            libc::openpty(&mut screen, &mut program, null_mut(), null(), null()),
            0
        );
        (File::from_raw_fd(screen), OwnedFd::from_raw_fd(program))
    }
}

#[test]
fn a_records_bytes_cannot_drive_a_terminal() {
    let node = Node::start(1, &[]);
    node.run("produce t -k : -H h\x07=\r", b"\x1b[2J:\xc3\xb1\t\xc2\x9b\xff\n");
    let (mut screen, program) = open_terminal();
    let mut command = node.command("consume t --format {key}|{value}|{headers}");
    Process::spawn_into(&mut command, Some(program.into())).assert_succeeds();
    let mut shown = Vec::new();
    while !shown.ends_with(b"\n") {
        let mut byte = [0];
        screen.read_exact(&mut byte).unwrap();
        shown.extend(byte);
    }
    assert_eq!(
        String::from_utf8(shown).unwrap(),
        "\\u001b[2J|ñ\t\\u009b\\xff|h\\u0007=\\u000d\r\n"
    );
}
