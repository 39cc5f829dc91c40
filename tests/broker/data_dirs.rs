//! A node with several data directories: where replicas go, and which sets of directories it starts on.

use std::fs;
use std::path::Path;

use crate::support::*;

fn assert_refused(first: &Path, args: &[&str], words: &str) {
    Process::spawn(&mut serve(first, 1, args)).assert_fails_with(&[words]);
}

#[test]
fn replicas_are_spread_and_are_found_again_in_another_order_and_on_other_shards() {
    let extra = ExtraDir::default();
    let mut node = Node::start(2, &extra.flag());
    let topic = node.topic(8, &[]);
    (0..8).for_each(|index| {
        _ = node
            .partition(&topic, index)
            .append(&batch(&[&index.to_string()]))
    });
    assert_eq!(
        [&node.dir(), &extra.path].map(|dir| names_of(&topic, dir).len()),
        [4, 4]
    );
    // After a kill, the records are only in the journal of each one's own directory.
    node.stop(Stop::Kill);
    for dir in [&node.dir(), &extra.path] {
        let dumped = Process::spawn(raudal().args(["log", "verify"]).arg(dir)).assert_succeeds();
        assert!(dumped.contains("4 records"), "{dumped}");
    }

    node.process = Process::spawn(&mut serve(
        &extra.path,
        1,
        &["--data-dir", node.dir().to_str().unwrap()],
    ));
    node.wait_until_ready();
    for index in 0..8 {
        assert_eq!(
            values(&node.partition(&topic, index).read_all()),
            [index.to_string()]
        );
    }
    assert!(!extra.path.join("metadata").exists());
    assert_eq!(
        node.connect()
            .delete(Some(&topic.name), Default::default())
            .error_code,
        OK
    );
    for dir in [&node.dir(), &extra.path] {
        wait_for("the files to be removed", || {
            names_of(&topic, dir).is_empty().then_some(())
        });
    }
}

#[test]
fn a_directory_is_added_to_a_node_and_is_drained_and_removed_again() {
    let extra = ExtraDir::default();
    let mut node = Node::start(1, &[]);
    let old = node.topic(1, &[]);
    node.partition(&old, 0).append(&batch(&["old"]));
    node.stop(Stop::Kill);
    node.start_again(1, &extra.flag());
    let new = node.topic(1, &[]);
    node.partition(&new, 0).append(&batch(&["new"]));
    node.wait_until_in(&old, &node.first_dir());
    node.wait_until_in(&new, &extra.path);

    node.stop(Stop::Terminate);
    node.start_again(1, &[extra.flag(), ["--drain-dir", extra.flag()[1]]].concat());
    node.wait_until_in(&new, &node.first_dir());
    let refusal = node.connect().alter_dir(&old, &extra.path);
    assert_eq!(
        refusal,
        raudal::protocol::wire::ErrorCode::INVALID_REPLICA_ASSIGNMENT
    );
    node.restart(Stop::Kill);
    assert_eq!(
        [&old, &new].map(|topic| node.values_once_online(topic)),
        [["old"], ["new"]]
    );
}

#[test]
fn a_partition_that_was_moved_by_hand_is_found_with_the_records_of_its_old_journal() {
    let extra = ExtraDir::default();
    let mut node = Node::start(1, &[]);
    let topic = node.topic(1, &[]);
    node.partition(&topic, 0).append(&batch(&["synced"]));
    node.restart(Stop::Terminate);
    node.partition(&topic, 0).append(&batch(&["journaled"]));
    node.stop(Stop::Kill);
    fs::create_dir(&extra.path).unwrap();
    node.start_again(1, &extra.flag());
    node.partition(&topic, 0).append(&batch(&["last"]));
    node.stop(Stop::Kill);
    fs::rename(node.dir_of(&topic), extra.path.join(format!("{}-0", topic.name))).unwrap();
    node.start_again(1, &extra.flag());
    assert_eq!(node.values_once_online(&topic), ["synced", "journaled", "last"]);
    node.wait_until_in(&topic, &extra.path);
}

#[test]
fn a_wrong_set_of_directories_is_refused_by_name() {
    let [extra, copy, foreign] = [(); 3].map(|()| ExtraDir::default());
    let mut node = Node::start(1, &extra.flag());
    let mut other = Node::start(1, &foreign.flag());
    [&mut node, &mut other]
        .into_iter()
        .for_each(|node| node.stop(Stop::Terminate));
    let (first, empty) = (node.dir(), temp_dir());
    let link = empty.path().join("link");
    std::os::unix::fs::symlink(&extra.path, &link).unwrap();
    copy_dir(&extra.path, &copy.path);

    let with = |path: &Path, words| {
        assert_refused(
            &first,
            &[extra.flag(), ["--data-dir", path.to_str().unwrap()]].concat(),
            words,
        )
    };
    with(&link, "are the same directory");
    with(&extra.path.join("inner"), "lie inside each other");
    with(&copy.path, "is a copy of");
    with(&other.dir(), "hold the metadata of a node");
    with(&foreign.path, "belongs to the cluster");
    assert_refused(
        &extra.path,
        &[],
        "none of the data directories holds the node's metadata",
    );
    assert_refused(
        empty.path(),
        &extra.flag(),
        "a standalone node cannot go on without it",
    );
    assert_refused(&first, &["--drain-dir", "elsewhere"], "is not a data directory");
    node.start_again(1, &extra.flag());
}

#[test]
fn the_metadata_can_have_a_directory_of_its_own_and_a_cordoned_one_gets_no_replica() {
    let [open, cordoned] = [(); 2].map(|()| ExtraDir::default());
    let node = Node::start_command(|dir| {
        let (open, cordoned) = (open.path.display(), cordoned.path.display());
        let mut command = raudal();
        command.args([
            "serve",
            "--listen",
            "127.0.0.1:0",
            "--http",
            "off",
            "--shards",
            "1",
        ]);
        command.args(["--set", &format!("metadata.log.dir={}", dir.display())]);
        command.args(["--set", &format!("log.dirs={cordoned}, {open}")]);
        command.args(["--set", &format!("cordoned.log.dirs={cordoned}")]);
        command
    });
    let topic = node.topic(3, &[]);
    node.partition(&topic, 0).append(&batch(&["a"]));
    let dirs = [&node.dir(), &cordoned.path, &open.path];
    assert_eq!(dirs.map(|dir| names_of(&topic, dir).len()), [0, 0, 3]);
    assert_eq!(
        dirs.map(|dir| dir.join("metadata").exists()),
        [true, false, false]
    );
    let described = node
        .connect()
        .call(&raudal::protocol::wire::DescribeLogDirsRequest::default());
    assert_eq!(
        Vec::from_iter(described.results.iter().map(|dir| dir.is_cordoned)),
        [true, false]
    );
}
