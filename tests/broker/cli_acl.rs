//! `raudal acl`.

use serde_json::json;

use crate::admin_acls::node_with_acls;
use crate::support::*;

/// Returns the rows of the table that a command prints, with single spaces between the columns.
fn rows(node: &Node, command: &str) -> Vec<String> {
    let output = node.run(command, "");
    let rows = output
        .lines()
        .skip_while(|line| !line.starts_with("RESOURCE"))
        .skip(1);
    rows.map(|row| Vec::from_iter(row.split_whitespace()).join(" "))
        .collect()
}

#[test]
fn the_roles_grant_what_their_clients_need() {
    let node = node_with_acls();
    assert_eq!(
        rows(
            &node,
            "acl add -p ann --producer -t pay --transactional-id tx --prefixed"
        ),
        [
            "TOPIC pay PREFIXED User:ann * WRITE ALLOW",
            "TOPIC pay PREFIXED User:ann * CREATE ALLOW",
            "TOPIC pay PREFIXED User:ann * DESCRIBE ALLOW",
            "TRANSACTIONAL_ID tx PREFIXED User:ann * WRITE ALLOW",
            "TRANSACTIONAL_ID tx PREFIXED User:ann * DESCRIBE ALLOW",
        ]
    );
    assert_eq!(
        rows(
            &node,
            "acl add -p User:bob --consumer -t * -g readers --host 10.0.0.0/8"
        ),
        [
            "TOPIC * LITERAL User:bob 10.0.0.0/8 READ ALLOW",
            "TOPIC * LITERAL User:bob 10.0.0.0/8 DESCRIBE ALLOW",
            "GROUP readers LITERAL User:bob 10.0.0.0/8 READ ALLOW",
        ]
    );
    for (scope, count) in [
        ("", 8),
        (" -p bob", 3),
        (" -t payroll", 5),
        (" -t pay --prefixed", 3),
        (" --cluster", 0),
    ] {
        assert_eq!(rows(&node, &format!("acl list{scope}")).len(), count, "{scope}");
    }
}

#[test]
fn remove_takes_away_exactly_what_it_names() {
    let node = node_with_acls();
    node.run("acl add -p ann -p bob -t pay -o read,DescribeConfigs", "");
    node.run("acl add -p ann -t pay --prefixed -o read", "");
    let denial = json!([{
        "resource_type": "CLUSTER", "name": "kafka-cluster", "pattern_type": "LITERAL",
        "principal": "User:ann", "host": "*", "operation": "ALL", "permission": "DENY",
    }]);
    assert_eq!(node.run_json("acl add -p ann --cluster -o all --deny")[0], denial);

    node.spawn("acl remove -p ann --cluster -o all", "")
        .assert_fails_with(&["no such ACL"]);
    assert_eq!(
        node.run("acl remove -p ann --cluster -o all --if-exists", ""),
        "Removed 0 ACLs.\n"
    );
    assert!(
        node.run("acl remove --all -p ann --dry-run", "")
            .starts_with("Would remove 4 ACLs.\n")
    );
    assert_eq!(
        rows(&node, "acl remove -p ann -t pay -o read"),
        ["TOPIC pay LITERAL User:ann * READ ALLOW"]
    );
    assert_eq!(rows(&node, "acl remove --all -t pay").len(), 3);
    assert_eq!(
        rows(&node, "acl remove --all --prefixed -p ann"),
        ["TOPIC pay PREFIXED User:ann * READ ALLOW"]
    );
    assert_eq!(node.run_json("acl list")[0], denial);
}

#[test]
fn an_acl_that_could_never_apply_is_refused_and_nothing_is_added() {
    let node = node_with_acls();
    for (arguments, cause) in [
        ("add -t t -o read", "--principal"),
        ("add -p ann -t t", "--operation"),
        ("add -p ann -o read", "--topic"),
        ("add -p user:ann -t t -o read", "spelt User"),
        ("add -p ann -t t -o fly", "describe-configs"),
        (
            "add -p ann -t t -g g -o write",
            "write is no operation on a --group",
        ),
        ("add -p ann -t t --consumer", "--group"),
        (
            "add -p ann -t t -g g --producer",
            "--producer grants nothing on a --group",
        ),
        (
            "add -p ann -t t -o read --deny --host ::1 --host db.example",
            "not 'db.example'",
        ),
        ("add -p ann -t pay* --prefixed -o read", "leave the * out"),
        ("remove --all", "--all needs"),
    ] {
        node.spawn(&format!("acl {arguments}"), "")
            .assert_fails_with(&[cause]);
    }
    assert_eq!(node.run_json("acl list"), [json!([])]);
}
