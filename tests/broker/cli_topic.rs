//! `raudal topic`.

use serde_json::json;

use crate::support::*;

#[test]
fn a_topic_is_created_listed_described_and_deleted() {
    let node = Node::start(2, &[]);
    assert_eq!(
        node.run("topic create b -p 2 -c segment.ms=5s", ""),
        "Created topic b with 2 partitions and replication factor 1.\n  segment.ms=5000 (5 s)\n"
    );
    assert_eq!(
        node.run("topic create a", ""),
        "Created topic a with 1 partition and replication factor 1.\n"
    );
    assert_eq!(node.run("topic list", ""), "a\nb\n");
    node.run("produce b --partition 1", "x\ny\n");

    let found = node.connect().describe("b");
    let id = found.topic_id.to_string();
    let leader = found.partitions[1].leader_id.0;
    assert_eq!(
        node.run_json("topic list")[0][1],
        json!({ "name": "b", "id": id, "partitions": 2 })
    );
    let described = node.run_json("topic describe b").remove(0);
    assert_eq!(described["configs"], json!({ "segment.ms": "5000" }));
    let expected = json!({
        "partition": 1, "leader": leader, "leader_epoch": 0, "replicas": [leader], "isr": [leader],
        "start_offset": 0, "end_offset": 2,
    });
    assert_eq!(described["partitions"][1], expected);
    let text = node.run("topic describe b", "");
    assert!(
        text.starts_with(&format!("Topic b, id {id}\n  segment.ms=5000 (5 s)\nPARTITION")),
        "{text}"
    );
    assert!(text.ends_with("0      2\n"), "{text}");

    assert_eq!(node.run("topic delete b", ""), "Deleted topic b.\n");
    assert_eq!(node.run("topic list", ""), "a\n");
}

#[test]
fn a_refusal_fails_with_its_cause_unless_it_was_allowed_for() {
    let node = Node::start(1, &[]);
    node.run("topic create t", "");
    node.spawn("topic create t", "")
        .assert_fails_with(&["TOPIC_ALREADY_EXISTS"]);
    node.spawn("topic create u -c no.such=1", "")
        .assert_fails_with(&["no.such", "INVALID_CONFIG"]);
    for action in ["describe", "delete"] {
        node.spawn(&format!("topic {action} absent"), "")
            .assert_fails_with(&["absent", "UNKNOWN_TOPIC"]);
    }
    assert_eq!(
        node.run_json("topic create t --if-not-exists")[0]["created"],
        false
    );
    assert_eq!(
        node.run_json("topic delete absent --if-exists")[0]["deleted"],
        false
    );
}

#[test]
fn no_command_claims_more_copies_than_are_kept() {
    let node = Node::start(2, &[]);
    for words in ["topic create t -r 2", "bench produce --replication-factor 2"] {
        node.spawn(words, "")
            .assert_fails_with(&["would keep 1 of the 2 copies"]);
    }
    node.spawn("topic create t -r 3", "")
        .assert_fails_with(&["one node keeps one copy"]);
    assert_eq!(node.run("topic list", ""), "");
    for words in [
        "topic create t -c min.insync.replicas=2",
        "topic alter t -c min.insync.replicas=3",
        "topic describe t",
        "config describe --topic t",
    ] {
        assert!(node.run(words, "").contains("only 1 in effect"), "{words}");
    }
    assert_eq!(
        node.run_json("topic create t -r 2 --if-not-exists")[0]["replication_factor"],
        1
    );
    node.spawn("bench produce --topic t --replication-factor 2", "")
        .assert_fails_with(&["replication factor 1, not 2"]);
}

#[test]
fn a_partition_that_cannot_be_read_is_shown_and_fails_the_command() {
    let mut cluster = Cluster::of_three(1, &[]);
    assert_eq!(
        cluster.any().run_json("topic create copied -r 3")[0]["replication_factor"],
        3
    );
    let coordinator = cluster.group("g").broker.0;
    let doomed = (1..=3)
        .find(|&id| id != coordinator && id != cluster.controller())
        .unwrap();
    let name = cluster.topic_on(&[doomed], &[]).name;
    cluster[coordinator].run(&format!("group reset-offsets g -t {name} --to 0 --create"), "");
    cluster.stop(doomed, Stop::Terminate);
    for words in [format!("topic describe {name}"), "group describe g".to_owned()] {
        let mut process = cluster[coordinator].spawn(&format!("{words} --json"), "");
        process.assert_fails_with(&["1 partition could not be read"]);
        let report: serde_json::Value = serde_json::from_slice(&process.stdout()).unwrap();
        assert!(report["partitions"][0]["error"].is_string(), "{report}");
    }
}

#[test]
fn every_command_names_the_address_that_does_not_answer() {
    let mut node = Node::start(1, &[]);
    node.stop(Stop::Kill);
    for words in ["topic list", "produce t", "consume t"] {
        node.spawn(words, "").assert_fails_with(&[&node.address()]);
    }
}

#[test]
fn what_other_clients_chose_cannot_drive_the_terminal() {
    const TEXT: &str = "x\x1b[2m\u{9b}\u{202e}";
    let node = Node::start(1, &[]);
    let mut partition = node.new_partition(&[("leader.replication.throttled.replicas", TEXT)]);
    partition.append(&batch(&[TEXT]));
    let name = &partition.topic.name;
    let mut dump = raudal();
    dump.args(["log", "dump", "--records", "--json"]).arg(node.dir());
    let of_clients = [
        format!("topic describe {name}"),
        format!("topic describe {name} --json"),
        format!("topic alter {name} --config {TEXT}=1"),
        format!("consume {name} --json"),
        format!("consume {TEXT}"),
        format!("cluster move {TEXT} 0 --to 1"),
    ];
    for mut command in of_clients.iter().map(|words| node.command(words)).chain([dump]) {
        let mut process = Process::spawn(&mut command);
        process.wait();
        let text = String::from_utf8(process.stdout()).unwrap() + &process.stderr();
        assert!(text.contains(r"x\u001b[2m\u009b\u202e"), "{command:?}: {text:?}");
        assert!(
            text.bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~')),
            "{command:?}: {text:?}"
        );
    }
}
