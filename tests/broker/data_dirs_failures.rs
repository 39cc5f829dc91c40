//! One of a node's data directories fails, is missing or is replaced. `scripts/disk-failures` does the same to real file
//! systems.

use std::fs;

use raudal::protocol::wire::*;

use crate::support::*;

/// Creates a topic of one partition in each of the standalone node's directories, each with the record `a`.
fn topic_in_each(node: &Node, extra: &ExtraDir) -> [Topic; 2] {
    [&node.first_dir(), &extra.path].map(|dir| {
        let topic = node.topic(1, &[]);
        node.move_to(&topic, dir);
        node.partition(&topic, 0).append(&batch(&["a"]));
        topic
    })
}

#[test]
fn a_failed_directory_takes_only_its_own_partitions_offline_and_has_them_when_it_is_back() {
    let extra = ExtraDir::default();
    let mut node = Node::start(1, &[&extra.flag()[..], &WITH_HTTP].concat());
    let [healthy, affected] = topic_in_each(&node, &extra);
    extra.pull_out();
    node.wait_for_leader(&affected, -1);
    node.partition(&healthy, 0).append(&batch(&["b"]));

    let described = node.connect().call(&DescribeLogDirsRequest::default()).results;
    let codes = Vec::from_iter(described.iter().map(|dir| dir.error_code));
    assert_eq!(codes, [OK, ErrorCode::KAFKA_STORAGE_ERROR]);
    assert_eq!(
        node.connect().alter_dir(&healthy, &extra.path),
        ErrorCode::KAFKA_STORAGE_ERROR
    );
    assert!(
        node.doctor()
            .text("disk-offline", "subject")
            .contains(extra.flag()[1])
    );
    node.wait_for_metrics("the failure", |metrics| {
        metrics.sum("raudal_data_dir_offline") == 1.0
    });
    let new = node.topic(4, &[]);
    assert_eq!(names_of(&new, &node.dir()).len(), 4);

    node.stop(Stop::Terminate);
    node.start_again(1, &extra.flag());
    node.wait_for_log_line("it is missing");
    assert!(!extra.path.exists());
    assert_eq!(node.values_once_online(&healthy), ["a", "b"]);
    node.wait_for_leader(&affected, -1);

    node.stop(Stop::Kill);
    extra.put_back();
    node.start_again(1, &extra.flag());
    assert_eq!(node.values_once_online(&affected), ["a"]);
}

#[test]
fn the_partitions_of_a_replaced_or_omitted_disk_do_not_start_empty_until_the_loss_is_accepted() {
    for is_replaced in [true, false] {
        let extra = ExtraDir::default();
        let mut node = Node::start(1, &extra.flag());
        // The last record is only in the journal of the disk that is lost.
        let [healthy, affected] = topic_in_each(&node, &extra);
        node.stop(Stop::Kill);
        extra.pull_out();
        fs::create_dir(&extra.path).unwrap();
        let flags = if is_replaced { &extra.flag()[..] } else { &[] };
        for _ in 0..2 {
            node.start_again(1, flags);
            node.wait_for_leader(&affected, -1);
            assert_eq!(node.values_once_online(&healthy), ["a"]);
            node.stop(Stop::Terminate);
        }
        node.start_again(1, flags);
        node.run(&format!("cluster accept-loss {} 0", affected.name), "");
        assert!(node.values_once_online(&affected).is_empty());
        node.partition(&affected, 0).append(&batch(&["new"]));
        node.stop(Stop::Kill);
        node.start_again(1, flags);
        assert_eq!(node.values_once_online(&affected), ["new"]);
    }
}

#[test]
fn a_node_exits_when_the_directory_with_its_metadata_fails() {
    let extra = ExtraDir::default();
    let mut node = Node::start(1, &extra.flag());
    fs::remove_file(node.dir().join("meta.properties")).unwrap();
    assert!(!node.process.wait().success());
    node.wait_for_log_line("the disk with the node's metadata has failed");
}

#[test]
fn a_replica_on_a_failed_disk_is_copied_to_a_good_one_and_its_old_files_are_never_used() {
    let extras = [(); 3].map(|()| ExtraDir::default());
    let mut cluster = Cluster::of_three_with(&extras);
    let topic = cluster.topic_on(&[1, 2, 3], &[]);
    cluster[1].move_to(&topic, &extras[0].path);
    cluster.leader(&topic).append(&batch(&["a"]));
    extras[0].pull_out();
    cluster[1].wait_until_in(&topic, &cluster[1].first_dir());
    cluster.leader(&topic).append(&batch(&["b"]));
    assert_eq!(cluster.agreed_values(&topic), ["a", "b"]);

    cluster.stop(1, Stop::Kill);
    extras[0].put_back();
    cluster.start_with(1, &extras[0]);
    assert_eq!(cluster.agreed_values(&topic), ["a", "b"]);
    cluster[1].wait_until_in(&topic, &cluster[1].first_dir());
    assert!(matches!(&names_of(&topic, &extras[0].path)[..], [old] if old.ends_with("-stray")));
}

#[test]
fn a_node_whose_metadata_is_lost_rejoins_with_its_other_disk_and_can_recover_the_cluster() {
    let extras = [(); 3].map(|()| ExtraDir::default());
    let mut cluster = Cluster::of_three_with(&extras);
    let topic = cluster.topic_on(&[1, 2, 3], &[]);
    cluster[3].move_to(&topic, &extras[2].path);
    cluster.leader(&topic).append(&batch(&["a"]));
    cluster.stop(3, Stop::Kill);
    empty_dir(&cluster[3].dir());
    cluster.launch_with(3, &extras[2]);
    cluster[3].process.assert_fails_with(&["accept-metadata-loss"]);
    fs::write(cluster[3].dir().join("accept-metadata-loss"), "").unwrap();
    cluster.start_with(3, &extras[2]);
    cluster.wait_for_quorum(&[1, 2, 3], &[]);
    cluster.leader(&topic).append(&batch(&["b"]));
    assert_eq!(cluster.agreed_values(&topic), ["a", "b"]);
    cluster[3].wait_until_in(&topic, &extras[2].path);

    cluster.stop(3, Stop::Kill);
    [1, 2].into_iter().for_each(|id| cluster.wipe(id));
    let recover = |flags: &[&str]| {
        let mut command = raudal();
        command.args(["cluster", "recover", "--node-id", "3"]).args(flags);
        Process::spawn(command.arg("--data-dir").arg(cluster[3].dir()))
    };
    recover(&[]).assert_fails_with(&["pass each data directory"]);
    recover(&extras[2].flag()).assert_succeeds();
    cluster.peers.clear();
    cluster.start_with(3, &extras[2]);
    assert_eq!(cluster[3].values_once_online(&topic), ["a", "b"]);
}

#[test]
fn a_further_directory_whose_meta_properties_is_empty_or_zeroed_is_offline() {
    let extra = ExtraDir::default();
    let mut node = Node::start(1, &extra.flag());
    let [healthy, affected] = topic_in_each(&node, &extra);
    for content in [&[][..], &[0; 100]] {
        node.stop(Stop::Terminate);
        fs::write(extra.path.join("meta.properties"), content).unwrap();
        node.start_again(1, &extra.flag());
        node.wait_for_log_line("meta.properties is damaged");
        assert_eq!(node.values_once_online(&healthy), ["a"]);
        node.wait_for_leader(&affected, -1);
    }
}

#[test]
fn a_replica_of_a_failed_disk_is_copied_once_the_inventory_can_be_stored_again() {
    let extras = [(); 3].map(|()| ExtraDir::default());
    let cluster = Cluster::of_three_with(&extras);
    let topic = cluster.topic_on(&[1, 2, 3], &[]);
    cluster[2].move_to(&topic, &extras[1].path);
    cluster.leader(&topic).append(&batch(&["a"]));
    let blocker = cluster[2].block_inventory();
    extras[1].pull_out();
    cluster[2].wait_for_log_line("cannot be copied from its leader yet");
    fs::remove_dir(blocker).unwrap();
    cluster[2].wait_until_in(&topic, &cluster[2].first_dir());
    assert_eq!(cluster.agreed_values(&topic), ["a"]);
}
