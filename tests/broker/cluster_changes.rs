//! `raudal cluster`: cordons, rebuilding a dead node's replicas, choosing a leader, and each shard's load.

use raudal::protocol::wire::*;
use serde_json::json;

use crate::support::*;

/// Returns the nodes that hold a replica of some partition of the topic.
fn holders(node: &Node, topic: &str) -> Vec<i32> {
    let partitions = node.connect().describe(topic).partitions;
    let mut holders = sorted(partitions.iter().flat_map(|found| numbers(&found.replica_nodes)));
    holders.dedup();
    holders
}

#[test]
fn a_drained_node_gets_no_replica_of_any_kind_until_it_is_uncordoned() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [controller, kept, drained] = cluster.roles();
    let others = sorted([controller, kept]);
    let old = cluster.topic_on(&[drained, kept], &[]);
    let said = cluster[controller].run(&format!("cluster drain {drained}"), "");
    assert!(said.contains(&format!("Node {drained} is cordoned")), "{said}");
    cluster.stop(drained, Stop::Terminate);
    cluster.start(&[drained]);
    cluster.group("group");

    let node = &cluster[controller];
    node.run("topic create new -p 6 -r 2", "");
    let mut growing = node.spawn(&format!("topic add-partitions {} --total 6", old.name), "");
    assert!(growing.wait().success());
    let backups = Backups::empty();
    backups.create(node);
    backups.run(
        "restore --topic new --as restored --replication-factor 3",
        Some(node),
    );
    node.run("cluster rebalance", "");
    for topic in ["new", &old.name, "restored", OFFSETS_TOPIC] {
        assert_eq!(holders(node, topic), others, "{topic}");
    }
    assert_eq!(
        node.connect().reassign(&old, Some(&[drained, kept])),
        ErrorCode::INVALID_REPLICA_ASSIGNMENT
    );
    for words in [
        "topic create wide -r 3".to_owned(),
        format!("cluster move new 0 --to {drained}"),
    ] {
        node.spawn(&words, "")
            .assert_fails_with(&["cordoned", "raudal cluster uncordon"]);
    }
    assert!(node.run("cluster status", "").contains("live,cordoned"));
    assert!(!node.doctor().ids().contains(&"leader-imbalance"));

    node.run(&format!("cluster uncordon {drained}"), "");
    assert_eq!(holders(node, OFFSETS_TOPIC), [1, 2, 3]);
    node.run("topic create wide -r 3", "");
    node.run(&format!("cluster cordon {kept}"), "");
    node.spawn("topic add-partitions wide --total 2", "")
        .assert_fails_with(&["replication factor is 3, and only 2", "cordoned"]);

    // The internal topic must not regain its third replica on the node that is to be removed.
    node.run(
        &format!("cluster rebalance -r 2 --topic wide,{OFFSETS_TOPIC}"),
        "",
    );
    node.run(&format!("cluster drain {kept}"), "");
    for topic in ["wide", "new", OFFSETS_TOPIC] {
        assert_eq!(holders(node, topic), sorted([controller, drained]), "{topic}");
    }
}

#[test]
fn rebuild_copies_what_it_can_of_a_dead_nodes_replicas_and_names_the_rest() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [controller, spare, dead] = cluster.roles();
    let [pair, alone, everywhere] =
        [&[dead, controller][..], &[dead], &[1, 2, 3]].map(|on| cluster.topic_on(on, &[]));
    cluster.leader(&pair).append(&batch(&["a"]));
    let rebuild = format!("cluster rebuild {dead}");
    cluster[spare]
        .spawn(&rebuild, "")
        .assert_fails_with(&["is up", "cluster drain"]);
    cluster.stop(dead, Stop::Kill);
    cluster.wait_for_leader(&alone, -1);

    cluster[spare].spawn(&rebuild, "").assert_fails_with(&[
        &format!("2 replicas of node {dead} cannot be rebuilt"),
        &format!("has the records of {}-0", alone.name),
        &format!("can take a replica of {}-0", everywhere.name),
    ]);
    cluster.wait_for_isr(&pair, &[controller, spare]);
    assert_eq!(cluster.agreed_values(&pair), ["a"]);

    cluster.start(&[4]);
    cluster[4].run(&format!("topic delete {}", alone.name), "");
    assert_eq!(cluster[4].run_json(&rebuild)[0]["copies"], 1);
    cluster.wait_for_isr(&everywhere, &[controller, spare, 4]);
}

#[test]
fn move_says_what_it_moved_and_lead_chooses_a_leader_that_stays() {
    let cluster = Cluster::of_three(2, &["leader.imbalance.check.interval.seconds=3600"]);
    let topic = cluster.topic_on(&[1, 2], &[]);
    let (node, name) = (&cluster[1], &topic.name);
    cluster.leader(&topic).append(&batch(&["a"]));
    let said = node.run(&format!("cluster move {name} 0 --to 1002"), "");
    let expected = format!(
        "Moved the follower replica of {name}-0 from broker 2 to broker 1002, with no copy.\n\
         Broker 1 leads it. `raudal cluster lead {name} 0 --to 2` makes the moved replica lead.\n"
    );
    assert!(said.ends_with(&expected), "{said}");

    cluster.wait_for_isr(&topic, &[1, 1002]);
    assert_eq!(
        node.run(&format!("cluster lead {name} 0 --to 2"), ""),
        format!("Broker 1002 leads {name}-0, and is the first of its replicas 1002,1.\n")
    );
    assert_eq!(
        node.connect().elect(&topic, election_type::PREFERRED),
        ErrorCode::ELECTION_NOT_NEEDED
    );
    assert_eq!(values(&cluster.leader(&topic).read_all()), ["a"]);
    node.spawn(&format!("cluster lead {name} 0 --to 3"), "")
        .assert_fails_with(&["node 3 has no replica"]);

    let moved = node.run_json(&format!("cluster move {name} 0 --to 3")).remove(0);
    assert_eq!(
        [&moved["moved"], &moved["leader"]],
        [&json!({ "role": "leader", "from": 1002, "to": 3 }), &json!(3)]
    );

    // Only a new controller would run the preferred election before the hour is over, and then this step is repeated.
    let mut order = [3, 1];
    wait_for("a leader that is not the preferred one", || {
        order.reverse();
        assert_eq!(node.connect().reassign(&topic, Some(&order)), OK);
        let said = node.run("cluster status", "");
        (said.contains("not healthy: 1 partition has yet to return to the preferred leader")).then_some(())
    });
    let mut waiting = node.spawn("cluster status --wait --json", "");
    node.connect().elect(&topic, election_type::PREFERRED);
    let status: serde_json::Value = waiting.assert_succeeds().parse().unwrap();
    assert_eq!(status["nodes"][order[0] as usize - 1]["leaders"], 1);
}

#[test]
fn status_shows_each_shards_load() {
    let node = Node::start(2, &["--set", "raudal.balance.interval.ms=20"]);
    let topic = node.topic(1, &[]);
    node.run(&format!("cluster move {} 0 --to 1001", topic.name), "");
    let records = batch(&["a"]);
    node.partition(&topic, 0).append(&records);
    let shards = wait_for("the traffic to be measured", || {
        let shards = node.run_json("cluster status")[0]["shards"].take();
        let is_measured =
            shards[1]["written_bytes_per_second"].as_u64() > Some(0) && shards[0]["cpu_percent"].is_u64();
        is_measured.then_some(shards)
    });
    let figures =
        |shard: usize| ["broker", "leaders", "replicas", "size_bytes"].map(|name| &shards[shard][name]);
    assert_eq!(figures(0), [1, 0, 0, 0]);
    assert_eq!(figures(1), [1001, 1, 1, records.len()]);
    assert_eq!(shards[0]["written_bytes_per_second"], 0);
    assert!(node.run("cluster status", "").contains("LEADERS  REPLICAS  SIZE"));
}
