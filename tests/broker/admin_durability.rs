//! Users, ACLs and quotas outlive restarts, snapshots and the loss of a node.

use raudal::security::acl::PatternType;

use crate::admin_acls::{OPEN_ACLS, acl, create, node_with_acls};
use crate::support::*;

fn change_each_kind(node: &Node, name: &str) {
    node.run(&format!("user set {name}"), "secret");
    node.run(
        &format!("acl add -p {name} --producer -t {name} --prefixed --host ::1"),
        "",
    );
    node.run(
        &format!("user quota set {name} --default-client-id --fetch 1MB"),
        "",
    );
}

fn undo_each_kind(node: &Node, name: &str) {
    node.run(&format!("user delete {name}"), "");
    node.run(&format!("acl remove --all -p {name}"), "");
    node.run(&format!("user quota unset {name} --default-client-id"), "");
}

fn everything(node: &Node) -> [String; 3] {
    ["user list", "acl list", "user quota list"].map(|command| node.run(command, ""))
}

/// Grows the metadata log until a snapshot replaces it.
fn force_snapshot(node: &Node) {
    let acls = (0..600).map(|number| acl(PatternType::Literal, &format!("{number:x>500}")));
    create(&mut node.connect(), &Vec::from_iter(acls));
    let size = || {
        std::fs::metadata(node.dir().join("metadata/snapshot"))
            .unwrap()
            .len()
    };
    wait_for("a snapshot that holds the ACLs", || {
        (size() > 300_000).then_some(())
    });
}

#[test]
fn a_killed_node_has_them_back_from_its_snapshot_and_its_log() {
    let mut node = node_with_acls();
    change_each_kind(&node, "early");
    change_each_kind(&node, "gone");
    force_snapshot(&node);
    undo_each_kind(&node, "gone");
    change_each_kind(&node, "late");
    let before = everything(&node);
    assert!(
        before
            .iter()
            .all(|list| list.contains("early") && list.contains("late") && !list.contains("gone"))
    );
    node.stop(Stop::Kill);
    node.start_again(1, &[&quick_group_flags(&[])[..], &OPEN_ACLS].concat());
    assert_eq!(everything(&node), before);
}

#[test]
fn a_cluster_spreads_them_from_any_node_and_to_one_that_returns_empty() {
    let mut cluster = Cluster::unstarted(1, &[]);
    let dir = temp_dir();
    cluster.args.extend(OPEN_ACLS.map(String::from));
    cluster.args.push(secret_flag(&dir, "secret"));
    cluster.start(&[1, 2, 3]);
    let [controller, second, third] = cluster.roles();
    change_each_kind(&cluster[second], "early");
    force_snapshot(&cluster[controller]);
    cluster.wipe(controller);
    wait_for("a new controller", || {
        (cluster.controller() != controller).then_some(())
    });
    change_each_kind(&cluster[third], "late");
    let expected = everything(&cluster[third]);
    assert!(
        expected
            .iter()
            .all(|list| list.contains("early") && list.contains("late"))
    );
    cluster.start(&[controller]);
    for id in [controller, second] {
        wait_for("the changes to arrive", || {
            (everything(&cluster[id]) == expected).then_some(())
        });
    }
}

#[test]
fn a_node_does_not_start_without_enforcing_the_acls_of_its_cluster() {
    let mut cluster = Cluster::unstarted(1, &[]);
    let dir = temp_dir();
    cluster.args.push(secret_flag(&dir, "secret"));
    let without_acls = cluster.args.clone();
    cluster.args.extend(OPEN_ACLS.map(String::from));
    cluster.start(&[1, 2, 3]);
    let [_, restarted, _] = cluster.roles();
    change_each_kind(&cluster[restarted], "ann");
    cluster.stop(restarted, Stop::Terminate);

    cluster.args = without_acls;
    for id in [restarted, 4] {
        cluster.launch(id);
        cluster[id]
            .process
            .assert_fails_with(&["has ACLs", "--acls", "--ignore-acls"]);
    }
    cluster.args.push("--ignore-acls".into());
    cluster.start(&[restarted]);
}
