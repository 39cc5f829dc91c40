//! A node whose files were removed, truncated or replaced by older ones must never be trusted to have all its records.

use std::fs;
use std::path::Path;

use raudal::protocol::ids::BrokerId;

use crate::support::*;

/// A segment size that three of this file's large values fill.
const SMALL_SEGMENTS: (&str, &str) = ("segment.bytes", "1048576");

fn large_value(index: usize) -> String {
    index.to_string().repeat(300_000)
}

/// Waits until the standalone node serves the partition, and appends to it.
fn append_once_online(node: &Node, topic: &Topic, value: &str) -> i64 {
    wait_for("the partition to be online", || {
        node.connect()
            .for_partition(topic, 0)
            .produce(&batch(&[value]))
            .ok()
    })
}

#[test]
fn damage_to_the_copy_that_stopped_last_erases_no_other() {
    for is_rolled_back in [false, true] {
        let mut cluster = Cluster::of_three(1, &[]);
        let topic = cluster.topic_on(&[1, 2, 3], &[]);
        let backup = temp_dir();
        cluster.leader(&topic).append(&batch(&["a"]));
        cluster.stop(3, Stop::Terminate);
        copy_dir(&cluster[3].dir_of(&topic), &backup.path().join("old"));
        cluster.start(&[3]);
        cluster.leader(&topic).append(&batch(&["b"]));
        cluster.agreed_values(&topic);
        [1, 2, 3]
            .into_iter()
            .for_each(|id| cluster.stop(id, Stop::Terminate));

        match is_rolled_back {
            true => copy_dir(&backup.path().join("old"), &cluster[3].dir_of(&topic)),
            false => empty_dir(&cluster[3].dir_of(&topic)),
        }
        cluster.start(&[3, 1]);
        cluster[3].wait_for_log_line("is offline");
        cluster.wait_for_leader(&topic, -1);
        cluster.start(&[2]);
        assert_eq!(cluster.agreed_values(&topic), ["a", "b"]);
        let copies = || {
            let names = fs::read_dir(cluster[3].dir())
                .unwrap()
                .map(|entry| entry.unwrap().file_name());
            names
                .filter(|name| name.to_string_lossy().starts_with(&topic.name))
                .count()
        };
        wait_for("the harmed copy to be removed", || (copies() == 1).then_some(()));
    }
}

#[test]
fn of_two_damaged_copies_neither_is_given_up_for_the_other() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [_, cut, emptied] = cluster.roles();
    let topic = cluster.topic_on(&[emptied, cut], &[SMALL_SEGMENTS]);
    (0..5).for_each(|index| _ = cluster.leader(&topic).append(&batch(&[&large_value(index)])));
    [cut, emptied]
        .into_iter()
        .for_each(|id| cluster.stop(id, Stop::Terminate));
    fs::remove_file(&cluster[cut].files(&topic, 0, ".log")[1]).unwrap();
    empty_dir(&cluster[emptied].dir_of(&topic));

    for id in [cut, emptied] {
        cluster.start(&[id]);
        cluster[id].wait_for_log_line("is offline");
        cluster.wait_for_leader(&topic, -1);
    }
    cluster
        .any()
        .run(&format!("cluster accept-loss {} 0", topic.name), "");
    cluster.wait_for_isr(&topic, &[cut, emptied]);
    assert!(values(&cluster.leader(&topic).read_all()) == [0, 1, 2].map(large_value));
}

#[test]
fn a_follower_keeps_committed_records_that_its_leader_lacks_until_the_loss_is_accepted() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [_, leader, follower] = cluster.roles();
    let topic = cluster.topic_on(&[leader, follower], &[("min.insync.replicas", "1")]);
    cluster.leader(&topic).append(&batch(&["a"]));
    cluster.agreed_values(&topic);
    cluster.stop(follower, Stop::Terminate);
    cluster.stop(leader, Stop::Terminate);
    // Without its inventory, the leader cannot notice the loss by itself.
    empty_dir(&cluster[leader].dir_of(&topic));
    fs::remove_file(cluster[leader].dir().join("metadata/inventory-0")).unwrap();
    let kept = fs::read(cluster[follower].first_segment(&topic)).unwrap();

    cluster.start(&[leader]);
    cluster.wait_for_leader(&topic, leader);
    cluster.start(&[follower]);
    cluster[follower].wait_for_log_line("lacks the committed records from offset 0 to 0");
    assert_eq!(fs::read(cluster[follower].first_segment(&topic)).unwrap(), kept);
    cluster
        .any()
        .run(&format!("cluster accept-loss {} 0", topic.name), "");
    cluster.wait_for_isr(&topic, &[leader, follower]);
}

#[test]
fn an_only_copy_that_has_lost_records_is_offline_until_its_files_return() {
    let harms: [fn(&Path); 4] = [
        |dir| fs::remove_dir_all(dir).unwrap(),
        empty_dir,
        |dir| remove(dir, &["00000000000000000000.log", "leader-epoch-checkpoint"]),
        |dir| {
            remove(
                dir,
                &["00000000000000000000.log", "recovery.checkpoint", "synced.mark"],
            )
        },
    ];
    fn remove(dir: &Path, names: &[&str]) {
        names
            .iter()
            .for_each(|name| fs::remove_file(dir.join(name)).unwrap());
    }
    let mut node = Node::start(1, &[]);
    let backup = temp_dir();
    let topic = node.topic(1, &[SMALL_SEGMENTS]);
    let backup = backup.path().join("whole");
    let written: Vec<_> = (0..5).map(large_value).collect();
    written
        .iter()
        .for_each(|value| _ = node.partition(&topic, 0).append(&batch(&[value])));
    for harm in harms {
        node.stop(Stop::Terminate);
        copy_dir(&node.dir_of(&topic), &backup);
        harm(&node.dir_of(&topic));
        node.start_again(1, &[]);
        node.wait_for_leader(&topic, -1);
        assert!(
            node.connect()
                .for_partition(&topic, 0)
                .produce(&batch(&["refused"]))
                .is_err()
        );
        assert!(node.run("cluster status", "").contains("1 partition is offline"));

        node.stop(Stop::Terminate);
        copy_dir(&backup, &node.dir_of(&topic));
        node.start_again(1, &[]);
        node.wait_for_leader(&topic, 1);
        assert!(values(&node.partition(&topic, 0).read_all()) == written);
    }
}

#[test]
fn a_lost_log_that_moves_to_another_shard_stays_lost_and_its_loss_can_be_accepted() {
    let mut cluster = Cluster::of_three(2, &[]);
    let [.., harmed] = cluster.roles();
    let topic = cluster.topic_on(&[harmed], &[]);
    cluster.leader(&topic).append(&batch(&["a"]));
    cluster.stop(harmed, Stop::Terminate);
    empty_dir(&cluster[harmed].dir_of(&topic));
    cluster.start(&[harmed]);
    cluster.wait_for_leader(&topic, -1);

    assert_eq!(
        cluster.any().connect().reassign(&topic, Some(&[harmed + 1000])),
        OK
    );
    cluster
        .any()
        .run(&format!("cluster accept-loss {} 0", topic.name), "");
    assert_eq!(cluster.leader(&topic).append(&batch(&["new"])), 1);
}

#[test]
fn after_an_accepted_loss_no_offset_is_given_out_again_and_a_consumer_misses_no_new_record() {
    for how in [Stop::Terminate, Stop::Kill] {
        let mut node = Node::start(1, &[]);
        let topic = node.topic(1, &[]);
        node.partition(&topic, 0).append(&batch(&["a", "b"]));
        node.restart(Stop::Terminate);
        node.partition(&topic, 0).append(&batch(&["c"]));
        node.stop(how);
        fs::remove_dir_all(node.dir_of(&topic)).unwrap();
        node.start_again(1, &[]);
        node.wait_for_leader(&topic, -1);

        assert!(
            node.run("cluster accept-loss --all", "")
                .contains(&format!("{}-0", topic.name))
        );
        assert_eq!(append_once_online(&node, &topic, "new"), 3, "{how:?}");
        node.restart(how);
        // The restart may come before the controller has heard that the log is open again. The partition then gets its
        // leader only once the node has reported the log's end.
        node.wait_for_leader(&topic, 1);
        assert_eq!(values(&node.partition(&topic, 0).fetch(1).unwrap()), ["new"]);
    }
}

#[test]
fn accepting_the_loss_of_a_segment_keeps_the_others() {
    let mut node = Node::start(1, &[]);
    let topic = node.topic(1, &[SMALL_SEGMENTS]);
    (0..8).for_each(|index| _ = node.partition(&topic, 0).append(&batch(&[&large_value(index)])));
    node.stop(Stop::Terminate);
    fs::remove_file(&node.files(&topic, 0, ".log")[1]).unwrap();
    node.start_again(1, &[]);
    node.wait_for_leader(&topic, -1);

    node.run(&format!("cluster accept-loss {}", topic.name), "");
    assert_eq!(append_once_online(&node, &topic, &large_value(8)), 8);
    assert!(values(&node.partition(&topic, 0).read_all()) == [0, 1, 2, 6, 7, 8].map(large_value));
}

#[test]
fn a_salvage_that_was_interrupted_between_its_renames_keeps_the_intact_batches() {
    let mut node = Node::start(1, &[]);
    let topic = node.topic(1, &[]);
    node.partition(&topic, 0).append(&batch(&["a", "b"]));
    node.stop(Stop::Terminate);
    let segment = &node.files(&topic, 0, ".log")[0];
    std::fs::rename(segment, segment.with_extension("salvaged")).unwrap();
    node.start_again(1, &[]);
    node.run(&format!("cluster accept-loss {} 0", topic.name), "");
    assert_eq!(append_once_online(&node, &topic, "c"), 2);
    assert_eq!(values(&node.partition(&topic, 0).read_all()), ["a", "b", "c"]);
}

#[test]
fn offsets_that_only_the_journal_knew_of_are_not_given_out_again() {
    let mut node = Node::start(1, &["--fsync-interval-ms", "600000"]);
    let topic = node.topic(1, &[]);
    node.partition(&topic, 0).append(&batch(&["a"]));
    node.restart(Stop::Terminate);
    node.partition(&topic, 0).append(&batch(&["b", "c"]));
    node.stop(Stop::Kill);
    fs::remove_file(node.first_segment(&topic)).unwrap();
    fs::remove_file(node.dir_of(&topic).join("recovery.checkpoint")).unwrap();
    node.start_again(1, &[]);
    node.wait_for_leader(&topic, -1);

    node.run("cluster accept-loss --all", "");
    assert_eq!(append_once_online(&node, &topic, "new"), 3);
}

#[test]
fn a_partition_that_left_while_its_node_was_down_is_not_missed_by_verify() {
    let mut cluster = Cluster::of_three(1, &[]);
    let topic = cluster.topic_on(&[3], &[]);
    cluster.leader(&topic).append(&batch(&["a"]));
    cluster.stop(3, Stop::Terminate);
    cluster.any().run(&format!("topic delete {}", topic.name), "");
    cluster.start(&[3]);
    cluster.stop(3, Stop::Terminate);
    Process::spawn(raudal().args(["log", "verify"]).arg(cluster[3].dir())).assert_succeeds();
}

#[test]
fn the_only_copy_on_a_wiped_node_resumes_beyond_what_groups_have_committed() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [.., wiped] = cluster.roles();
    let topic = cluster.topic_on(&[wiped], &[]);
    cluster.leader(&topic).append(&batch(&["a", "b", "c"]));
    cluster.group("readers").commit(&topic, &[(0, 2)]);
    cluster.group("confused").commit(&topic, &[(0, 1 << 50)]);
    cluster.wipe(wiped);
    cluster.start(&[wiped]);
    assert_eq!(cluster.state(&topic).leader_id, BrokerId::NONE);

    cluster.group("readers");
    cluster.group("confused");
    let accept_loss = format!("cluster accept-loss {} 0", topic.name);
    cluster
        .any()
        .spawn(&accept_loss, "")
        .assert_fails_with(&["confused", "unclear where the log ended"]);
    cluster.any().run("group delete confused", "");
    cluster.any().run(&accept_loss, "");
    assert_eq!(cluster.leader(&topic).append(&batch(&["new"])), 2);
}

#[test]
fn an_old_copy_of_a_node_exits_with_the_reason_and_then_joins_as_a_new_member() {
    let mut cluster = Cluster::of_three(1, &[]);
    let backup = temp_dir();
    let topic = cluster.topic_on(&[1, 2, 3], &[]);
    let backup = backup.path().join("old");
    cluster.stop(2, Stop::Terminate);
    copy_dir(&cluster[2].dir(), &backup);
    cluster.start(&[2]);
    cluster.leader(&topic).append(&batch(&["a"]));
    cluster.stop(2, Stop::Terminate);
    copy_dir(&backup, &cluster[2].dir());

    cluster.launch(2);
    cluster[2].process.assert_fails_with(&["is an old copy"]);
    cluster.start(&[2]);
    cluster.wait_for_quorum(&[1, 2, 3], &[]);
    assert_eq!(cluster.agreed_values(&topic), ["a"]);
}

#[test]
fn an_old_copy_and_a_node_that_lags_do_not_make_a_topic_vanish() {
    let mut cluster = Cluster::of_three(1, &[]);
    let backup = temp_dir();
    let backup = backup.path().join("old");
    // Node 3 stops before the copy is made, so it cannot tell that the copy is old.
    [3, 2]
        .into_iter()
        .for_each(|id| cluster.stop(id, Stop::Terminate));
    copy_dir(&cluster[2].dir(), &backup);
    cluster.start(&[2]);
    let topic = cluster.topic_on(&[1], &[]);
    [2, 1].into_iter().for_each(|id| cluster.stop(id, Stop::Kill));
    copy_dir(&backup, &cluster[2].dir());

    [2, 3].into_iter().for_each(|id| cluster.launch(id));
    cluster[2].wait_for_log_line("is a copy, and may lack what this node has acknowledged");
    cluster.start(&[1]);
    cluster.wait_until_ready(&[3]);
    cluster[2].process.assert_fails_with(&["is an old copy"]);
    assert_eq!(cluster[3].connect().describe(&topic.name).topic_id, topic.id);
}

#[test]
fn a_cluster_starts_from_current_copies_of_all_its_nodes() {
    let mut cluster = Cluster::of_three(1, &[]);
    let backup = temp_dir();
    let topic = cluster.topic_on(&[1, 2, 3], &[]);
    let backup = backup.path().join("copy");
    cluster.leader(&topic).append(&batch(&["a"]));
    for id in [1, 2, 3] {
        cluster.stop(id, Stop::Terminate);
        copy_dir(&cluster[id].dir(), &backup);
        copy_dir(&backup, &cluster[id].dir());
    }
    cluster.start(&[1, 2, 3]);
    assert_eq!(cluster.agreed_values(&topic), ["a"]);
}

#[test]
fn founding_a_cluster_is_logged() {
    let mut node = Node::start(1, &[]);
    node.wait_for_log_line("founding a new cluster");
    node.restart(Stop::Terminate);
    assert!(!node.process.stderr().contains("founding"));
}
