//! `raudal cluster`: status, rebalance, drain, move and unregister.

use raudal::protocol::ids::BrokerId;
use raudal::protocol::wire::*;
use serde_json::{Value, json};

use crate::support::*;

fn column(status: &Value, field: &str) -> Value {
    status["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|node| node[field].clone())
        .collect()
}

fn healthy_status(cluster: &Cluster) -> Value {
    cluster.any().run_json("cluster status --wait").remove(0)
}

#[test]
fn status_shows_what_a_dead_node_leaves_offline_or_short_and_can_wait_for_its_return() {
    let mut cluster = Cluster::of_three(2, &[]);
    let [controller, _, dead] = cluster.roles();
    let short = cluster.topic_on(&[controller, dead], &[]);
    let offline = cluster.topic_on(&[dead], &[]);
    let status = healthy_status(&cluster);
    assert_eq!(
        (&status["controller"], &status["voters"]),
        (&json!(controller), &json!([1, 2, 3]))
    );
    assert_eq!(column(&status, "rack"), json!(["node-1", "node-2", "node-3"]));
    let node = &status["nodes"][dead as usize - 1];
    assert_eq!([&node["shards"], &node["leaders"], &node["replicas"]], [2, 1, 2]);

    cluster.stop(dead, Stop::Kill);
    cluster.wait_for_leader(&offline, -1);
    let status = cluster.any().run_json("cluster status").remove(0);
    assert_eq!(
        [
            &status["offline"][0]["topic"],
            &status["under_replicated"][0]["topic"]
        ],
        [&offline.name, &short.name]
    );
    let problems = format!("node {dead} is down; 1 partition is offline; 1 partition is under-replicated");
    assert!(cluster.any().run("cluster status", "").contains(&problems));
    let mut waiting = cluster.any().spawn("cluster status --wait", "");
    cluster
        .any()
        .spawn("cluster status --wait --timeout 1", "")
        .assert_fails_with(&[&problems]);
    cluster.start(&[dead]);
    assert!(waiting.assert_succeeds().contains("is healthy"));
}

#[test]
fn rebalance_fills_a_new_node_and_drain_empties_a_live_one_and_a_dead_one() {
    let mut cluster = Cluster::of_three(1, &[]);
    let topic = cluster.create(NewTopic {
        replication_factor: 3,
        ..new_topic(4, &[])
    });
    let produce = format!("produce {} -k :", topic.name);
    let consume = format!("consume {}", topic.name);
    cluster[1].run(&produce, "a:1\nb:2\nc:3\nd:4\ne:5\nf:6\n");
    cluster[1]
        .spawn("cluster drain 3", "")
        .assert_fails_with(&["3 replicas, and only 2 live nodes"]);

    cluster.start(&[4]);
    assert!(
        cluster[4]
            .run("cluster rebalance --dry-run", "")
            .contains("with 3 new copies")
    );
    assert_eq!(column(&healthy_status(&cluster), "replicas"), json!([4, 4, 4, 0]));
    assert_eq!(cluster[1].run_json("cluster rebalance")[0]["copies"], 3);
    let status = healthy_status(&cluster);
    assert_eq!(
        [column(&status, "replicas"), column(&status, "leaders")],
        [json!([3, 3, 3, 3]), json!([1, 1, 1, 1])]
    );
    assert_eq!(status["non_voters"], json!([4]));
    assert_eq!(
        cluster[1].run("cluster rebalance", ""),
        "Nothing needs to move.\n"
    );

    assert_eq!(
        cluster[1].run_json("cluster rebalance --replication-factor 2")[0]["state"],
        "done"
    );
    cluster.stop(4, Stop::Kill);
    cluster.wait_for_all("the node to be fenced", |node| node.live_brokers() == [1, 2, 3]);
    cluster[1]
        .spawn("cluster unregister 4", "")
        .assert_fails_with(&["still holds 2 replicas", "drain 4"]);
    for words in ["cluster drain 4", "cluster unregister 4", "cluster drain 3"] {
        cluster[1].run(words, "");
    }
    assert_eq!(column(&healthy_status(&cluster), "replicas"), json!([4, 4, 0]));
    assert_eq!(
        sorted(cluster[1].run(&consume, "").lines()),
        ["1", "2", "3", "4", "5", "6"]
    );
}

#[test]
fn a_cluster_is_not_healthy_before_its_peers_have_joined() {
    let mut cluster = Cluster::unstarted(1, &[]);
    let peers = std::mem::take(&mut cluster.peers);
    cluster.start(&[1]);
    cluster.stop(1, Stop::Terminate);
    cluster.peers = peers;
    cluster.start(&[1, 2]);
    cluster.wait_for_quorum(&[1, 2], &[]);
    let mut waiting = cluster.any().spawn("cluster status --wait", "");
    let mut hasty = cluster.any().spawn("cluster status --wait --timeout 1", "");
    hasty.assert_fails_with(&["node 3 is in the controller's --peers and does not vote"]);
    cluster.start(&[3]);
    assert!(waiting.assert_succeeds().contains("voters 1,2,3"));
}

#[test]
fn a_throttled_move_shows_in_status_and_its_cancellation_fails_whoever_waits_for_it() {
    let cluster = Cluster::of_three(1, &[]);
    let topic = cluster.topic_on(&[1], &[]);
    for _ in 0..8 {
        cluster.leader(&topic).append(&bulky_batch(MIB / 2));
    }
    let node = &cluster[1];
    let words = format!("cluster move {} 0 --to 2", topic.name);
    let mut waiting = node.spawn(&format!("{words} --throttle 1KB/s"), "");
    let moving = wait_for("the move to show", || {
        node.run_json("cluster status")[0]["reassignments"]
            .get(0)
            .cloned()
    });
    assert_eq!(
        [&moving["adding"], &moving["removing"]],
        [&json!([2]), &json!([1])]
    );
    assert_eq!(
        node.run("cluster rebalance --cancel", ""),
        "Cancelled 1 reassignment.\n"
    );
    waiting.assert_fails_with(&["is on 1, not 2", "cancelled"]);

    assert_eq!(
        node.run_json(&format!("{words} --no-wait"))[0]["state"],
        "started"
    );
    assert_eq!(
        node.run(&format!("{words} --throttle 1GiB"), ""),
        "Moved 1 partition, with 0 new copies.\n"
    );
    assert_eq!(cluster.state(&topic).leader_id.0, 2);
}

#[test]
fn a_standalone_node_moves_partitions_between_its_shards() {
    let node = Node::start(2, &[]);
    let name = node.topic(2, &[]).name;
    let leaders = || {
        sorted(
            node.connect()
                .describe(&name)
                .partitions
                .iter()
                .map(|found| found.leader_id.0),
        )
    };
    for partition in [0, 1] {
        assert_eq!(
            node.run_json(&format!("cluster move {name} {partition} --to 1001"))[0]["copies"],
            0
        );
    }
    assert_eq!(leaders(), [1001, 1001]);
    assert!(
        node.run("cluster rebalance", "")
            .ends_with("Moved 1 partition, with 0 new copies.\n")
    );
    assert_eq!(leaders(), [1, 1001]);
}

#[test]
fn what_cannot_be_done_is_refused_with_the_reason() {
    let node = Node::start(1, &[]);
    node.run("cluster status --wait", "");
    node.spawn("cluster unregister 1", "")
        .assert_fails_with(&["cannot unregister node 1"]);
    node.run("topic create t", "");
    for (words, reason) in [
        ("rebalance --topic absent", "there is no topic absent"),
        ("rebalance -r 2", "only 1 node is live"),
        ("rebalance --cancel -r 1", "cannot be used with"),
        ("rebalance --throttle 0", "above 0"),
        ("drain 1", "only 0 live nodes would be left"),
        ("cordon 1", "no other node could take new replicas"),
        ("uncordon 2", "there is no broker 2"),
        ("lead t 0 --to 2", "there is no node 2"),
        ("drain 2", "there is no node 2"),
        ("drain 1001", "from 0 to 999"),
        ("move t 1 --to 1", "there is no partition t-1"),
        ("move t 0 --to 1001", "there is no broker 1001"),
    ] {
        node.spawn(&format!("cluster {words}"), "")
            .assert_fails_with(&[reason]);
    }
}

#[test]
fn a_node_that_was_unregistered_with_its_replicas_shows_as_down_and_can_still_be_drained() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [controller, spare, gone] = cluster.roles();
    let topic = cluster.topic_on(&[controller, gone], &[]);
    cluster.stop(gone, Stop::Terminate);
    let node = &cluster[controller];
    let request = UnregisterBrokerRequest {
        broker_id: BrokerId(gone),
        is_forced: true,
    };
    wait_for("the node to be unregistered", || {
        (node.connect().call(&request).error_code == OK).then_some(())
    });
    assert!(
        node.run("cluster status", "")
            .contains(&format!("node {gone} is down"))
    );
    node.run(&format!("cluster drain {gone}"), "");
    cluster.wait_for_isr(&topic, &[controller, spare]);
}
