//! `raudal produce` with headers, tombstones, and the JSON that `consume` prints.

use raudal::protocol::batch::{BatchBuilder, Compression, Header};
use serde_json::json;

use crate::support::*;

#[test]
fn headers_and_tombstones_are_sent() {
    let node = Node::start(1, &[]);
    node.run("produce t -k : --tombstones -H a=1=2 -H a=", "ann:tea\nann:\n");
    let records = node.run_json("consume t");
    assert_eq!(
        [&records[0]["value"], &records[1]["value"]],
        [&json!("tea"), &json!(null)]
    );
    assert_eq!(records[1]["key"], "ann");
    assert_eq!(
        records[1]["headers"],
        json!([{ "key": "a", "value": "1=2" }, { "key": "a", "value": "" }])
    );
}

#[test]
fn what_consume_prints_as_json_is_copied_byte_for_byte() {
    let node = Node::start(1, &[]);
    let [source, copy] = [(); 2].map(|()| node.topic(3, &[]));
    let every_byte = Vec::from_iter(0..=255);
    let headers = [
        (&b"\xff"[..], Some(&every_byte[..])),
        (b"h", None),
        (b"h", Some(b"")),
        (b"", None),
    ];
    let mut builder = BatchBuilder::default();
    builder.push_with_byte_headers(now_ms(), Some(&every_byte), Some(&every_byte), &headers);
    builder.push(1, Some(b""), None, &[]);
    builder.push(-1, None, Some(b""), &[]);
    builder.push(
        0,
        Some(b"null"),
        Some("\u{feff}\0\r\n\x7f\u{202e}😀".as_bytes()),
        &[],
    );
    builder.push(2, None, Some(br#"{"base64":"/wA="}"#), &[]);
    let mut sent = Vec::new();
    builder.finish(Compression::None, None, &mut sent).unwrap();
    node.partition(&source, 2).append(&sent);

    let printed = node.run(&format!("consume {} --json", source.name), "");
    node.run(
        &format!("produce {} --input json --keep-partitions", copy.name),
        &printed,
    );
    assert_eq!(
        node.partition(&copy, 2).read_all()[Header::LEN..],
        sent[Header::LEN..]
    );

    node.run(
        "produce narrow --input json",
        format!("\u{feff}{}\r\n", printed.replace('\n', "\r\n")),
    );
    assert_eq!(node.run_json("consume narrow").len(), 5);
    node.spawn("produce narrow --input json --keep-partitions", &printed)
        .assert_fails_with(&["line 1:", "no partition 2"]);
}

#[test]
fn a_line_that_is_no_record_is_named_and_those_before_it_are_stored() {
    let node = Node::start(1, &[]);
    let cases = [
        (r#"{"key":"k"}"#, "missing field `value`"),
        (r#"{"kye":"k","value":"v"}"#, "unknown field `kye`"),
        (r#"{"value":{"id":1}}"#, "expected a string or"),
        (r#"{"value":{"base64":"?"}}"#, "invalid base64"),
        ("text", "one JSON object"),
    ];
    for (line, cause) in cases {
        node.spawn("produce t --input json", format!("{{\"value\":\"v\"}}\n{line}\n"))
            .assert_fails_with(&["line 2:", cause]);
    }
    assert_eq!(node.run("consume t", ""), "v\n".repeat(cases.len()));
}
