//! `raudal config`.

use serde_json::json;

use crate::support::*;

/// Returns the value and the source of one setting.
fn setting(node: &Node, words: &str) -> String {
    let row = &node.run_json(&format!("config describe {words}"))[0][0];
    format!("{} from {}", row["value"], row["source"]).replace('"', "")
}

#[test]
fn a_topic_overrides_its_node_which_overrides_the_cluster() {
    let node = Node::start(2, &["--set", "log.retention.ms=1h"]);
    node.run("topic create t", "");
    let of_topic = || setting(&node, "--topic t retention.ms");
    assert_eq!(of_topic(), "3600000 from start-up");
    assert_eq!(setting(&node, "--cluster log.retention.ms"), "null from default");
    for (words, expected) in [
        ("set --cluster log.retention.ms=2w", "1209600000 from cluster"),
        ("set --node 1 log.retention.ms=12h", "43200000 from node"),
        ("set --topic t retention.ms=7d", "604800000 from topic"),
        ("unset --topic t retention.ms", "43200000 from node"),
        ("unset --node 1 log.retention.ms", "1209600000 from cluster"),
        ("unset --cluster log.retention.ms", "3600000 from start-up"),
    ] {
        node.run(&format!("config {words}"), "");
        assert_eq!(of_topic(), expected, "{words}");
    }
    assert_eq!(
        node.run("config set --topic t retention.ms=7d retention.bytes=1.5GiB", ""),
        "Changed 2 settings of topic t.\n  retention.bytes=1610612736 (1.5 GiB)\n  retention.ms=604800000 (7.0 days)\n"
    );
    assert_eq!(
        node.run("config describe --topic t --changed", ""),
        "SETTING          VALUE       SOURCE  ALTERABLE\n\
         retention.bytes  1610612736  topic   yes        1.5 GiB\n\
         retention.ms     604800000   topic   yes        7.0 days\n"
    );
    assert_eq!(
        node.run_json("config set --cluster leader.replication.throttled.rate=1MB"),
        [json!({ "cluster": true, "set": { "leader.replication.throttled.rate": "1000000" }, "unset": [] })]
    );
    assert_eq!(setting(&node, "--cluster --changed"), "1000000 from cluster");
    assert_eq!(setting(&node, "--node 1 num.partitions"), "1 from default");
}

#[test]
fn a_mistake_is_named_and_changes_nothing() {
    let node = Node::start(1, &[]);
    node.run("topic create t -c retention.ms=1d", "");
    for (words, cause) in [
        ("config set --topic t retention.ms=6M", "months"),
        ("config set --topic t retention.ms=1GiB", "expected a time"),
        (
            "config set --topic t retention.ms=2d segment.bytes=1B",
            "segment.bytes must be",
        ),
        (
            "config set --cluster retention.ms=2d",
            "did you mean log.retention.ms?",
        ),
        (
            "config set --node 1 num.partitions=2",
            "only when the node starts",
        ),
        ("config set --node 9 log.retention.ms=2d", "no broker '9'"),
        ("config describe --node 9", "no live node"),
        (
            "config describe --topic t retention.sm",
            "did you mean retention.ms?",
        ),
        (
            "config unset --topic t retention.sm",
            "did you mean retention.ms?",
        ),
        (
            "topic alter t --unset log.retention.ms",
            "did you mean retention.ms?",
        ),
        ("config describe", "--topic"),
        ("config describe --topic t --cluster", "cannot be used with"),
    ] {
        node.spawn(words, "").assert_fails_with(&[cause]);
    }
    assert_eq!(setting(&node, "--topic t retention.ms"), "86400000 from topic");
}
