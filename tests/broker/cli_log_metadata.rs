//! `raudal log dump` on the snapshot and the log of the metadata.

use std::path::Path;

use raudal::security::acl::{Operation, ResourceType};
use serde_json::{Value, json};

use crate::support::*;

fn dump(path: &Path, flags: &[&str]) -> Process {
    Process::spawn(raudal().args(["log", "dump"]).arg(path).args(flags))
}

#[test]
fn the_snapshot_and_the_log_are_printed_without_secrets_and_up_to_any_damage() {
    let mut node = Node::with_sasl_and_acls(&[]);
    node.run("topic create old", "");
    // So many ACLs make the node write a snapshot.
    let acls = (0..2000).map(|number| acl(&number.to_string(), (Operation::Read, ResourceType::Topic, "t")));
    node.connect().set_acls(acls);
    node.connect().set_password("ann\x1b[2J", PASSWORD);
    node.run("config set --topic old retention.ms=1234", "");
    node.run("topic create last", "");
    node.stop(Stop::Terminate);
    let dir = node.dir().join("metadata");

    let text = dump(&dir, &[]).assert_succeeds();
    let (snapshot, log) = text.split_once("metadata/log: ").unwrap();
    assert!(snapshot.contains("voters=1 ") && snapshot.contains("    TopicCreation topic=old { id: "));
    assert!(log.contains("    TopicOverrides topic=old ") && log.contains("value: \"1234\""));
    assert!(log.contains("salt: <secret>, iterations: 4096, stored_key: <secret>, server_key: <secret>"));
    assert!(text.contains("DecoyKey { key: <secret> }") && !text.contains('\x1b'));

    let output = dump(&dir.join("log"), &["--json"]).assert_succeeds();
    let lines = Vec::from_iter(output.lines().map(|line| line.parse::<Value>().unwrap()));
    let creation = lines
        .iter()
        .position(|it| it["record"]["kind"] == "TopicCreation")
        .unwrap();
    assert_eq!(lines[creation]["record"]["topic"], "last");
    assert_eq!(lines[creation - 1]["entry"]["committed"], json!(true));

    let bytes = std::fs::read(dir.join("log")).unwrap();
    flip_bit_on_disk(
        &dir.join("log"),
        bytes.windows(4).position(|it| it == b"last").unwrap(),
    );
    let mut damaged = dump(&dir, &[]);
    damaged.assert_fails_with(&["found damage in 1 place"]);
    let text = String::from_utf8(damaged.stdout()).unwrap();
    assert!(text.contains("value: \"1234\"") && text.contains("metadata/log is damaged at byte"));
    assert!(!text.contains("topic=last"));
}
