//! Two brokers with one advertised address, and the check of the addresses by `raudal cluster status`.

use std::net::TcpListener;

use raudal::protocol::wire::*;
use serde_json::json;

use crate::support::*;

/// Returns a cluster of two-shard nodes whose advertised ports are consecutive.
fn unstarted(peers: &[i32]) -> Cluster {
    let mut cluster = Cluster::unstarted(2, &["broker.session.timeout.ms=1000"]);
    cluster.peers = peers.to_vec();
    cluster.args.push("--shard-port-step=1".to_owned());
    cluster
}

fn launch_at(cluster: &mut Cluster, id: i32, address: &str) {
    cluster.args.push(format!("--advertise={address}"));
    cluster.launch(id);
    cluster.args.pop();
}

fn start_at(cluster: &mut Cluster, id: i32, address: &str) {
    launch_at(cluster, id, address);
    cluster.wait_until_ready(&[id]);
}

/// Returns each live broker with its advertised port.
fn ports(connection: &mut Connection) -> Vec<(i32, i32)> {
    let brokers = connection.call(&DescribeClusterRequest::default()).brokers;
    sorted(brokers.iter().map(|broker| (broker.broker_id.0, broker.port)))
}

#[test]
fn a_node_whose_ports_overlap_anothers_exits_and_starts_once_they_are_moved() {
    let mut cluster = unstarted(&[1]);
    start_at(&mut cluster, 1, "localhost:29092");
    launch_at(&mut cluster, 2, "localhost:29093");
    cluster[2].process.assert_fails_with(&[
        "broker 2 cannot advertise localhost:29093",
        "node 1 advertises it for broker 1001",
        "--shard-port-step",
    ]);
    assert_eq!(ports(&mut cluster[1].connect()), [(1, 29092), (1001, 29093)]);
    start_at(&mut cluster, 2, "localhost:29094");
}

#[test]
fn a_new_node_may_take_the_address_of_a_silent_one_which_then_cannot_return() {
    let mut cluster = unstarted(&[1]);
    start_at(&mut cluster, 1, "kafka.test:7000");
    start_at(&mut cluster, 2, "kafka.test:8000");
    // The controller has yet to notice the silence when the new node first asks.
    cluster.pause(2);
    start_at(&mut cluster, 3, "kafka.test:8000");
    cluster.wait_for_all("node 2 to be fenced", |connection| {
        connection.live_brokers() == [1, 3, 1001, 1003]
    });

    cluster.resume(2);
    cluster[2]
        .process
        .assert_fails_with(&["broker 2 cannot advertise kafka.test:8000", "node 3"]);
    assert!(
        !cluster[1]
            .process
            .stderr()
            .contains("node 2 is sending heartbeats again")
    );
}

#[test]
fn nodes_may_swap_addresses_in_a_restart_that_fences_neither() {
    let mut cluster = Cluster::unstarted(1, &[]);
    cluster.peers = vec![1, 2];
    for [first, second] in [[7000, 8000], [8000, 7000]] {
        launch_at(&mut cluster, 1, &format!("kafka.test:{first}"));
        launch_at(&mut cluster, 2, &format!("kafka.test:{second}"));
        cluster.wait_until_ready(&[1, 2]);
        cluster.wait_for_all("the new addresses", |connection| {
            ports(connection) == [(1, first), (2, second)]
        });
        // Neither node may see the other die.
        cluster.pause(1);
        cluster.stop(2, Stop::Kill);
        cluster.stop(1, Stop::Kill);
    }
}

#[test]
fn status_names_the_addresses_that_refuse_stay_silent_or_lead_to_another_broker() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let silent_address = silent.local_addr().unwrap().to_string();
    let mut cluster = Cluster::unstarted(1, &[]);
    cluster.peers = vec![1];
    cluster.start(&[1]);
    let relay = Link::to(cluster[1].address());
    // Nothing listens at the first address, and the test's hold on its port keeps other servers from choosing it.
    let addresses = [
        silent_address.replace("127.0.0.1", "127.0.0.2"),
        silent_address,
        relay.address.to_string(),
    ];
    for (id, address) in (2..).zip(&addresses) {
        launch_at(&mut cluster, id, address);
    }
    cluster.wait_until_ready(&[2, 3, 4]);

    let mut waiting = cluster[1].spawn("cluster status --wait --timeout 1", "");
    let status = cluster[1].run_json("cluster status").remove(0);
    assert_eq!(status["healthy"], false);
    let unreachable = status["unreachable"].as_array().unwrap();
    let listed = Vec::from_iter(unreachable.iter().map(|it| json!([it["broker"], it["address"]])));
    assert_eq!(
        listed,
        Vec::from_iter((2..).zip(&addresses).map(|pair: (i32, _)| json!(pair)))
    );
    for (found, words) in unreachable
        .iter()
        .zip(["refused", "answer", "another broker than 4"])
    {
        assert!(found["reason"].as_str().unwrap().contains(words), "{found}");
    }
    waiting.assert_fails_with(&["3 brokers are unreachable", &addresses[0], &addresses[2]]);
    assert!(
        String::from_utf8(waiting.stdout())
            .unwrap()
            .contains("UNREACHABLE")
    );
}

#[test]
fn doctor_finds_an_address_that_leads_to_another_broker() {
    let mut cluster = Cluster::unstarted(1, &[]);
    cluster.peers = vec![1];
    cluster.start(&[1]);
    let relay = Link::to(cluster[1].address());
    start_at(&mut cluster, 2, &relay.address.to_string());
    let report = cluster[1].doctor();
    assert!(
        report
            .text("port-unreachable", "evidence")
            .contains("another broker than 2")
    );
}
