//! `raudal cluster recover`, which restores a cluster after most voters have lost their disks.

use serde_json::{Value, json};

use crate::support::*;

fn recover(cluster: &Cluster, id: i32, args: &[&str]) -> Process {
    let mut command = raudal();
    command
        .args(["cluster", "recover", "--node-id", &id.to_string(), "--data-dir"])
        .arg(cluster[id].dir());
    Process::spawn(command.args(args))
}

fn finding<'a>(report: &'a Value, topic: &Topic) -> &'a Value {
    report["partitions"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["topic"] == *topic.name)
        .unwrap()
}

#[test]
fn the_last_node_with_a_disk_is_recovered_and_grows_into_a_cluster_again() {
    let mut cluster = Cluster::of_three(2, &[]);
    let kept = cluster.topic_on(&[1, 2, 1003], &[]);
    let lost = cluster.topic_on(&[1], &[]);
    cluster.leader(&kept).append(&batch(&["a", "b"]));
    cluster.leader(&lost).append(&batch(&["c", "d", "e"]));
    cluster.group("group").commit(&kept, &[(0, 1)]);
    cluster.group("group").commit(&lost, &[(0, 3)]);
    // A commit far beyond the log's end must not hide the real one.
    cluster.group("confused").commit(&lost, &[(0, 1 << 40)]);
    for topic in [&kept, &lost] {
        assert_eq!(
            cluster.group(&topic.name).alter_share_offsets(topic, &[(0, 1)]),
            OK
        );
    }
    // After a kill, the survivor's last records may be only in its journal.
    cluster.stop(3, Stop::Kill);
    [1, 2].into_iter().for_each(|id| cluster.wipe(id));
    let identity = cluster[3].dir().join("meta.properties");
    let before = std::fs::read(&identity).unwrap();

    let told = recover(&cluster, 3, &["--dry-run"]).assert_succeeds();
    assert!(
        told.contains(&format!("{}-0  every record", lost.name)) && !told.contains(&kept.name),
        "{told}"
    );
    assert_eq!(std::fs::read(&identity).unwrap(), before);
    let report: Value = serde_json::from_str(&recover(&cluster, 3, &["--json"]).assert_succeeds()).unwrap();

    assert_eq!(
        [&finding(&report, &kept)["copy"], &finding(&report, &lost)["copy"]],
        ["in_sync", "missing"]
    );
    assert_eq!(finding(&report, &lost)["lost_offsets"], json!([0, 2]));
    let epoch = report["metadata_epoch"].as_u64().unwrap();
    assert!(
        epoch > 0 && told.contains(&format!("At epoch {epoch} and entry")),
        "{told}"
    );
    recover(&cluster, 3, &[]).assert_fails_with(&["a cluster of its own already"]);
    Process::spawn(raudal().args(["log", "verify"]).arg(cluster[3].dir())).assert_succeeds();
    cluster.start(&[1, 2, 3]);
    cluster.wait_for_quorum(&[1, 2, 3], &[]);
    assert_eq!(cluster.group("group").offsets(&kept), [(0, 1)]);
    assert_eq!(
        crate::audit::trail(&cluster[3], "--action recover"),
        ["recover cluster : nodes 1,2,3>3"]
    );
    // The group is at offset 3, and must not skip this record.
    assert_eq!(cluster.leader(&lost).append(&batch(&["f"])), 3);
    assert_eq!(values(&cluster.leader(&lost).read_all()), ["f"]);
    // A share group whose state was lost with the partition gets all that the partition has now.
    assert_eq!(cluster.group(&kept.name).share_offsets(), [(0, 1, 1)]);
    wait_for("the lost state to be created again", || {
        matches!(cluster.group(&lost.name).share_offsets()[..], [(0, 0..=3, 1..)]).then_some(())
    });
    cluster[3].run("cluster rebalance --replication-factor 3", "");
    assert_eq!(cluster.agreed_values(&kept), ["a", "b"]);
    assert_eq!(cluster.agreed_values(&lost), ["f"]);
}

#[test]
fn tiered_records_survive_the_loss_of_every_disk_that_had_them() {
    let bucket = BucketDir::create();
    let mut cluster = bucket.start_cluster();
    let [kept, lost] = [&[1, 2, 3][..], &[1]].map(|replicas| cluster.topic_on(replicas, &ONLY_REMOTE));
    for topic in [&lost, &kept] {
        cluster.leader(topic).put(0, "k=old");
        cluster[1].wait_for_first_local_offset(topic, 1);
    }
    cluster[3].wait_for_first_local_offset(&kept, 1);
    [1, 2].into_iter().for_each(|id| cluster.wipe(id));
    cluster.stop(3, Stop::Kill);

    let told = recover(&cluster, 3, &[]).assert_succeeds();
    let markers = Vec::from_iter(
        told.split([' ', ','])
            .filter(|word| word.starts_with("cluster-id/")),
    );
    std::fs::rename(bucket.path().join(markers[0]), bucket.path().join(markers[1])).unwrap();
    cluster.start(&[1, 2, 3]);
    for topic in [&lost, &kept] {
        let mut partition = cluster.leader(topic);
        let first = wait_for("a record", || {
            values(&partition.fetch(0).ok()?).into_iter().next()
        });
        assert_eq!((first.as_str(), partition.put(0, "k=new")), ("old", 1));
        cluster[3].wait_for_first_local_offset(topic, 2);
    }
}

#[test]
fn a_copy_that_has_gone_back_in_time_is_reported_and_stays_offline() {
    let mut cluster = Cluster::of_three(1, &[]);
    let backup = temp_dir();
    let topic = cluster.topic_on(&[3], &[]);
    let backup = backup.path().join("old");
    cluster.leader(&topic).append(&batch(&["a"]));
    cluster.stop(3, Stop::Terminate);
    copy_dir(&cluster[3].dir_of(&topic), &backup);
    cluster.start(&[3]);
    cluster.leader(&topic).append(&batch(&["b"]));
    cluster.stop(3, Stop::Terminate);
    copy_dir(&backup, &cluster[3].dir_of(&topic));
    [1, 2].into_iter().for_each(|id| cluster.wipe(id));

    let report: Value = serde_json::from_str(&recover(&cluster, 3, &["--json"]).assert_succeeds()).unwrap();
    assert_eq!(finding(&report, &topic)["copy"], "damaged");
    cluster.start(&[1, 2, 3]);
    cluster.wait_for_leader(&topic, -1);
}

#[test]
fn a_recovered_node_reuses_no_id_or_epoch_that_the_others_gave_out_without_it() {
    let mut cluster = Cluster::of_three(1, &[ONE_COORDINATOR]);
    let [controller, other, survivor] = cluster.roles();
    let topic = cluster.topic_on(&[controller, other, survivor], &[]);
    let mut producer = cluster
        .any()
        .transactional_producer_named("payments", Generation::Newer)
        .started();
    producer.transact(&mut cluster.leader(&topic), "k=committed", COMMIT);
    producer.write(&mut cluster.leader(&topic), "k=open");
    cluster.stop(survivor, Stop::Kill);

    cluster.wait_for_isr(&topic, &[controller, other]);
    cluster.redirect(&mut producer);
    producer.end(ABORT);
    for replicas in [[other, controller, survivor], [controller, other, survivor]].repeat(2) {
        cluster.move_leadership(&topic, &replicas);
    }
    let last_epoch = cluster.state(&topic).leader_epoch;
    let mut connections = [controller, other].map(|id| cluster[id].connect());
    let last_id = connections
        .iter_mut()
        .map(Connection::new_producer)
        .max()
        .unwrap();
    [controller, other].into_iter().for_each(|id| cluster.wipe(id));

    recover(&cluster, survivor, &[]).assert_succeeds();
    cluster.peers.clear();
    cluster.start(&[survivor]);

    assert!(cluster.state(&topic).leader_epoch > last_epoch);
    assert!(cluster.any().connect().new_producer() > last_id);
    let mut successor = cluster
        .any()
        .transactional_producer_named("payments", Generation::Newer)
        .started();
    assert!(successor.identity.0 > last_id, "{:?}", successor.identity);
    successor.transact(&mut cluster.leader(&topic), "k=new", COMMIT);
    assert_eq!(cluster.leader(&topic).committed(), ["committed", "new"]);
}

#[test]
fn recovery_waits_for_every_node_to_stop_and_shuts_the_old_cluster_out() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [controller, other, survivor] = cluster.roles();
    let [behind, damaged, emptied] = [(); 3].map(|()| cluster.topic_on(&[controller, other, survivor], &[]));
    cluster.leader(&damaged).append(&batch(&["a"]));
    recover(&cluster, survivor, &[]).assert_fails_with(&["in use"]);
    cluster.stop(survivor, Stop::Terminate);
    recover(&cluster, survivor, &[]).assert_fails_with(&["still answers"]);
    [controller, other]
        .into_iter()
        .for_each(|id| cluster.stop(id, Stop::Kill));
    std::fs::write(&cluster[survivor].files(&damaged, 0, ".log")[0], "cut").unwrap();
    let dir = cluster[survivor].dir().join(format!("{}-0", emptied.name));
    std::fs::remove_dir_all(&dir)
        .and_then(|()| std::fs::create_dir(&dir))
        .unwrap();

    let report: Value =
        serde_json::from_str(&recover(&cluster, survivor, &["--json"]).assert_succeeds()).unwrap();

    assert_eq!(finding(&report, &damaged)["copy"], "damaged");
    assert_eq!(finding(&report, &emptied)["copy"], "missing");
    assert_eq!(finding(&report, &behind)["copy"], "out_of_sync");
    cluster.start(&[controller, other]);
    cluster.launch(survivor);
    cluster[survivor]
        .process
        .assert_fails_with(&["was recovered", "empty their data directories"]);
    assert_eq!(cluster.leader(&behind).append(&batch(&["b"])), 0);
}

#[test]
fn an_interrupted_recovery_is_never_served_and_can_be_run_again() {
    let mut cluster = Cluster::of_three(1, &[]);
    let topic = cluster.topic_on(&[1, 2, 3], &[]);
    cluster.leader(&topic).append(&batch(&["a"]));
    cluster.stop(1, Stop::Kill);
    [2, 3].into_iter().for_each(|id| cluster.wipe(id));
    cluster.peers.clear();
    let files = ["snapshot", "log"].map(|name| cluster[1].dir().join("metadata").join(name));
    let old = files.clone().map(|path| std::fs::read(path).unwrap());
    let put_back = |place: usize| std::fs::write(&files[place], &old[place]).unwrap();

    // The snapshot and then the log are the last files that a recovery replaces.
    recover(&cluster, 1, &[]).assert_succeeds();
    [0, 1].into_iter().for_each(put_back);
    cluster.launch(1);
    cluster[1]
        .process
        .assert_fails_with(&["was interrupted", "raudal cluster recover"]);
    recover(&cluster, 1, &[]).assert_succeeds();
    put_back(1);

    cluster.start(&[1]);
    assert_eq!(cluster.leader(&topic).append(&batch(&["b"])), 1);
}
