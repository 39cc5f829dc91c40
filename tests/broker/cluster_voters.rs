//! The cluster keeps its number of voters when one is removed, and changes it with `--peers`.

use serde_json::json;

use crate::support::*;

const QUICK_LEADER_CHECK: &str = "leader.imbalance.check.interval.seconds=1";

#[test]
fn an_added_node_takes_over_a_removed_voters_vote_and_keeps_it_across_restarts_with_the_old_peers() {
    let mut cluster = Cluster::of_three(1, &[QUICK_LEADER_CHECK]);
    let [controller, kept, old] = cluster.roles();
    let voters = sorted([controller, kept, 4]);
    let topic = cluster.create(raudal::protocol::wire::NewTopic {
        replication_factor: 3,
        ..new_topic(3, &[])
    });
    cluster.leader(&topic).append(&batch(&["a"]));
    cluster.start(&[4]);
    cluster[4].run(&format!("cluster drain {old}"), "");
    cluster.stop(old, Stop::Terminate);
    cluster.wait_for_all("the fencing", |node| node.live_brokers() == voters);
    assert_eq!(
        cluster[4].run_json(&format!("cluster unregister {old}")),
        [json!({ "unregistered": old, "voters": voters })]
    );

    // A node on a copy of its directory waits for the other voters, and must not wait for the one that was removed.
    let backup = temp_dir();
    let backup = backup.path().join("copy");
    voters.iter().for_each(|&id| cluster.stop(id, Stop::Kill));
    for &id in &voters {
        copy_dir(&cluster[id].dir(), &backup);
        copy_dir(&backup, &cluster[id].dir());
    }
    cluster.start(&voters);
    let status = cluster[4].run_json("cluster status --wait").remove(0);
    assert_eq!(status["voters"], json!(voters));
    let leaders = status["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|node| &node["leaders"]);
    assert_eq!(Vec::from_iter(leaders), [1, 1, 1]);

    // Two voters of three are left, so the cluster has a controller only if node 4 really votes.
    cluster.stop(controller, Stop::Kill);
    cluster.controller();
    cluster.topic_on(&[4], &[]);
    assert_eq!(values(&cluster.leader(&topic).read_all()), ["a"]);
}

#[test]
fn a_removal_that_lowers_the_tolerance_needs_force_and_the_next_node_then_votes() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [controller, kept, old] = cluster.roles();
    cluster.stop(old, Stop::Terminate);
    let two = sorted([controller, kept]);
    cluster.wait_for_all("the fencing", |node| node.live_brokers() == two);
    let unregister = format!("cluster unregister {old}");
    cluster[kept]
        .spawn(&unregister, "")
        .assert_fails_with(&["2 voters, which can lose 0 and not 1", "--force"]);
    cluster.wait_for_quorum(&[1, 2, 3], &[]);

    let said = cluster[kept].run(&format!("{unregister} --force"), "");
    assert!(
        said.contains(&format!("now {},{}, and can lose 0 nodes", two[0], two[1])),
        "{said}"
    );
    let found = cluster[kept].doctor().finds(&["too-few-voters"]);
    assert_eq!(
        ["voters", "tolerated", "should_tolerate"].map(|name| found.figure("too-few-voters", name)),
        [2, 0, 1]
    );

    // An operator may also have taken the removed node out of `--peers`.
    cluster.peers = two.clone();
    cluster.start(&[4]);
    let status = cluster[4].run_json("cluster status --wait").remove(0);
    assert_eq!(status["voters"], json!(sorted([controller, kept, 4])));
    cluster[4].doctor().finds(&[]);

    // Once a substitute is the controller, no `--peers` lists that.
    let controller = cluster.controller();
    cluster.peers = Vec::from_iter(two.into_iter().filter(|&id| id != controller));
    cluster.start(&[5]);
}

#[test]
fn the_cluster_goes_from_three_voters_to_five_and_back() {
    let mut cluster = Cluster::of_three(1, &[]);
    cluster.peers = vec![1, 2, 3, 4, 5];
    cluster.start(&[4, 5]);
    cluster.wait_for_quorum(&[1, 2, 3, 4, 5], &[]);

    cluster.peers = vec![1, 2, 3];
    for id in [4, 5] {
        cluster.stop(id, Stop::Terminate);
        cluster.start(&[id]);
    }
    wait_for(
        "nodes 4 and 5 to stop voting, unless one is the controller",
        || {
            let (controller, voters, observers) = cluster[1].connect().quorum()?;
            let expected = Vec::from_iter((1..=5).filter(|&id| id <= 3 || id == controller));
            (voters == expected && voters.len() + observers.len() == 5).then_some(())
        },
    );
}
