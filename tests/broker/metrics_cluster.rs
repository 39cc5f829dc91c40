//! The metrics and the dashboard's tables in a cluster, where no one node has all the facts.

use serde_json::json;

use crate::support::*;

fn cluster() -> Cluster {
    let mut cluster = Cluster::unstarted(2, &[]);
    cluster.args.extend(WITH_HTTP.map(String::from));
    cluster.start(&[1, 2, 3]);
    cluster
}

#[test]
fn the_coordinators_node_reports_lag_from_leaders_on_other_nodes() {
    let mut cluster = cluster();
    let mut group = cluster.group("readers");
    let home = group.broker.0 % 1000;
    let [away, third] = [home % 3 + 1, (home + 1) % 3 + 1];
    let topic = cluster.topic_on(&[away + 1000], &[]);
    let mut partition = cluster.leader(&topic);
    partition.put(2 * HOUR_MS, "k=a");
    partition.put(HOUR_MS, "k=b k=c");
    group.commit(&topic, &[(0, 1)]);

    let metrics =
        cluster[home].wait_for_metrics("the lag", |it| !it.named("raudal_group_lag_seconds").is_empty());
    let labels = format!(r#"{{group="readers",topic="{}"}}"#, topic.name);
    assert_eq!(metrics.sum(&format!("raudal_group_lag_records{labels}")), 2.0);
    assert!((3600.0..4200.0).contains(&metrics.sum(&format!("raudal_group_lag_seconds{labels}"))));
    assert!(
        [away, third]
            .iter()
            .all(|&id| cluster[id].metrics().named("raudal_group_").is_empty())
    );

    let shown = &cluster[third].get("/dashboard/groups").json()["rows"][0];
    assert_eq!(
        (&shown["name"], &shown["lag_records"]),
        (&json!("readers"), &json!(2))
    );
    let path = format!("/dashboard/partitions?topic={}", topic.name);
    let shown = &cluster[third].get(&path).json()["rows"][0];
    assert_eq!((&shown["end"], &shown["isr"]), (&json!(3), &json!([away + 1000])));

    // While the partition's leader is down, the lag must be reported as unknown and not as zero.
    cluster.stop(away, Stop::Kill);
    let metrics = cluster[home].wait_for_metrics("an offline partition", |it| {
        it.sum("raudal_cluster_offline_partitions") == 1.0
    });
    assert_eq!(
        (
            metrics.named("raudal_group_lag"),
            metrics.sum(r#"raudal_metrics_omitted{kind="lags"}"#)
        ),
        (vec![], 1.0)
    );
}

#[test]
fn without_a_quorum_the_dashboard_calls_no_node_live_and_no_topic_in_sync() {
    let mut cluster = cluster();
    let topic = cluster.topic_on(&[1, 2, 3], &[]);
    let wait_for_states = |node: &Node, nodes: [&str; 3], partitions: &str| {
        wait_for("the dashboard's states", || {
            let shown = node.get("/dashboard/cluster").json();
            let topics = node
                .get(&format!("/dashboard/topics?search={}", topic.name))
                .json();
            let states = [0, 1, 2].map(|row| shown["nodes"][row]["state"].clone());
            (states == nodes && topics["rows"][0]["states"] == json!([[partitions, 1]])).then_some(())
        });
    };
    wait_for_states(&cluster[1], ["live"; 3], "in sync");
    cluster.stop(2, Stop::Kill);
    cluster.stop(3, Stop::Kill);
    wait_for_states(
        &cluster[1],
        ["not answering", "not answering", "answering"],
        "unknown",
    );
}

#[test]
fn a_lost_replica_shows_on_its_leader_until_it_is_back() {
    let mut cluster = cluster();
    let [leader, follower, lost] = cluster.roles();
    let topic = cluster.topic_on(&[leader, follower, lost], &[]);
    let records = batch(&["a"]);
    cluster.leader(&topic).append(&records);
    let figures = |node: &Node, names: &[&str]| {
        let metrics = node.metrics();
        names
            .iter()
            .map(|name| metrics.sum(&format!("raudal_{name}")) as usize)
            .collect::<Vec<_>>()
    };
    let copying = [
        "produced_bytes_total",
        "replication_sent_bytes_total",
        "replication_received_bytes_total",
    ];
    assert_eq!(
        figures(&cluster[leader], &copying),
        [records.len(), 2 * records.len(), 0]
    );
    assert_eq!(figures(&cluster[follower], &copying), [0, 0, records.len()]);
    let quorum = [
        "quorum_has_leader",
        "quorum_is_leader",
        "quorum_is_voter",
        "quorum_voters",
        "partition_leader",
    ];
    assert_eq!(
        [leader, follower].map(|id| figures(&cluster[id], &quorum)),
        [[1, 1, 1, 3, 1], [1, 0, 1, 3, 0]]
    );

    let health = [
        "under_replicated_partitions",
        "isr_shrinks_total",
        "isr_expansions_total",
        "cluster_fenced_nodes",
    ];
    cluster.stop(lost, Stop::Kill);
    cluster.wait_for_isr(&topic, &[leader, follower]);
    assert_eq!(
        [leader, follower].map(|id| figures(&cluster[id], &health)),
        [[1, 1, 0, 1], [0, 0, 0, 1]]
    );
    cluster.start(&[lost]);
    cluster.wait_for_isr(&topic, &[leader, follower, lost]);
    assert_eq!(figures(&cluster[leader], &health), [0, 1, 1, 0]);

    cluster.move_leadership(&topic, &[follower, leader, lost]);
    assert_eq!(
        [leader, follower].map(|id| figures(&cluster[id], &["leader_changes_total"])),
        [[0], [1]]
    );
    [leader, lost]
        .into_iter()
        .for_each(|id| cluster.stop(id, Stop::Kill));
    cluster[follower].wait_for_metrics("the loss of the quorum", |it| {
        it.sum("raudal_quorum_has_leader") == 0.0
    });
}
