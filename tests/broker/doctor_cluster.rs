//! `raudal doctor` on clusters: a healthy one, one with missing nodes, and one with unreachable ports.

use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;

use raudal::protocol::batch::Compression;
use raudal::protocol::wire::*;
use rustix::net::{AddressFamily, SocketType};

use crate::support::*;

const PORT: &str = "port-unreachable";
/// Settings under which no node is fenced for being slow, and no leader moves by itself.
const STEADY: [&str; 2] = [
    "broker.session.timeout.ms=60000",
    "auto.leader.rebalance.enable=false",
];

fn replicated(cluster: &Cluster, partitions: i32, configs: &[(&str, &str)]) -> Topic {
    cluster.create(NewTopic {
        replication_factor: 3,
        ..new_topic(partitions, configs)
    })
}

/// Connects to the leader of each partition of a topic, once that leader serves it.
fn leaders(cluster: &Cluster, topic: &Topic) -> Vec<Partition> {
    let connect = |found: MetadataPartition| {
        let mut partition = Partition {
            index: found.partition_index,
            ..cluster.replica(found.leader_id.0, topic)
        };
        wait_for("the leader", || {
            (partition.list(special_timestamp::LATEST).error_code == OK).then_some(())
        });
        partition
    };
    cluster
        .any()
        .connect()
        .describe(&topic.name)
        .partitions
        .into_iter()
        .map(connect)
        .collect()
}

#[test]
fn a_healthy_cluster_gives_no_finding_idle_or_under_load() {
    let cluster = Cluster::of_three(2, &STEADY);
    cluster.any().doctor().finds(&[]);
    // Retention bounds the logs, so the findings do not depend on the free space of the machine that runs the test.
    let bounds = [("retention.bytes", "100000000"), ("segment.bytes", "10000000")];
    let events = replicated(&cluster, 6, &bounds);
    let table = replicated(&cluster, 6, &[("cleanup.policy", "compact"), bounds[1]]);
    let mut logs = leaders(&cluster, &events);
    let mut tables = leaders(&cluster, &table);
    let mut group = cluster.group("readers");
    leaders(
        &cluster,
        &Topic {
            name: OFFSETS_TOPIC.into(),
            ..Topic::unknown()
        },
    );
    let [mut a, mut b] = [(); 2].map(|()| group.consumer(&[&events]));
    group.settle(&mut [&mut a, &mut b]);

    let value = "v".repeat(2000);
    let rows = Vec::from_iter((0..100).map(|n| format!("{n}=row"))).join(" ");
    let mut step = || {
        let starts = logs
            .iter_mut()
            .map(|log| (log.index, log.append(&batch(&[&*value; 100]))));
        let mut commit = group.commit_request(&events, &Vec::from_iter(starts));
        tables
            .iter_mut()
            .for_each(|log| _ = log.append(&keyed_batch(Compression::None, now_ms(), &rows)));
        a.heartbeat();
        b.heartbeat();
        (commit.member_id, commit.generation_id_or_member_epoch) = (a.identity().0.into(), a.identity().1);
        assert_eq!(group.commit_in(newest::<OffsetCommitRequest>(), &commit), [OK; 6]);
    };
    // This writes enough to pass every size threshold of the doctor's checks.
    (0..45).for_each(|_| step());
    let found = during(step, || cluster.any().doctor()).finds(&[]);
    assert!(
        found.0["examined"]
            .as_str()
            .unwrap()
            .ends_with("6 brokers, 3 topics, 16 partitions and 1 group")
    );
}

#[test]
fn a_dead_node_shows_in_its_partitions_and_then_in_the_leaders() {
    let mut cluster = Cluster::of_three(1, &STEADY);
    let [controller, _, victim] = cluster.roles();
    let topic = replicated(&cluster, 12, &[]);
    cluster.topic_on(&[controller, victim], &[]);
    let lone = cluster.topic_on(&[victim], &[]);
    cluster.stop(victim, Stop::Kill);
    cluster.wait_for_leader(&lone, -1);
    leaders(&cluster, &topic);
    let found = cluster.any().doctor();
    assert_eq!(
        found.ids(),
        [
            "below-min-insync",
            "node-down",
            "partition-offline",
            "under-replicated"
        ]
    );
    assert_eq!(found.figure("node-down", "replicas"), 14);
    for (id, partitions, severity) in [
        ("below-min-insync", 1, "critical"),
        ("partition-offline", 1, "critical"),
        ("under-replicated", 12, "warning"),
    ] {
        assert_eq!(
            (found.figure(id, "partitions"), found.text(id, "severity")),
            (partitions, severity)
        );
        assert!(
            found
                .text(id, "remedy")
                .starts_with(&format!("Start node {victim},"))
        );
    }

    cluster.start(&[victim]);
    for &id in &cluster.running {
        cluster[id].run_remedy(&found, "under-replicated", "raudal cluster status");
    }
    cluster.leader(&lone);
    let found = cluster.any().doctor().finds(&["leader-imbalance"]);
    assert_eq!(
        ["fewest", "displaced"].map(|name| found.figure("leader-imbalance", name)),
        [1, 4]
    );
    cluster
        .any()
        .run_remedy(&found, "leader-imbalance", "raudal cluster rebalance");
    wait_for("the leaders to be even", || {
        cluster.any().doctor().ids().is_empty().then_some(())
    });
}

#[test]
fn a_node_that_hangs_is_found_and_what_it_holds_is_not_called_healthy() {
    let mut cluster = Cluster::of_three(1, &STEADY);
    let [controller, other, victim] = cluster.roles();
    let change = [(config_operation::SET, "message.max.bytes", "2000000")];
    assert_eq!(
        cluster[other]
            .connect()
            .change((resource_type::BROKER, &other.to_string()), &change),
        OK
    );
    cluster.topic_on(&[victim], &[]);
    cluster.pause(victim);
    // On a busy machine, a healthy node may also miss a timeout this short.
    let found = wait_for("one port to fail", || {
        let found =
            DoctorReport::of(&mut cluster[controller].command("doctor --interval 100ms --timeout 2s"));
        (found.unchecked() == ["unreachable: brokers, with their partitions and groups"]).then_some(found)
    });
    assert_eq!(found.ids(), [PORT, "size-limits-differ"]);
    assert_eq!(
        (found.text(PORT, "subject"), found.figure(PORT, "partitions")),
        (&*format!("node {victim}"), 1)
    );
    assert_eq!(
        found.text("size-limits-differ", "subject"),
        format!("node {controller}")
    );
}

/// Returns a socket that reserves a port and refuses connections, with the port's number.
fn closed_port() -> (OwnedFd, u16) {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    rustix::net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let port = SocketAddr::try_from(rustix::net::getsockname(&socket).unwrap())
        .unwrap()
        .port();
    (socket, port)
}

#[test]
fn advertised_ports_that_refuse_or_swallow_connections_are_found() {
    let mut ports = [closed_port(), closed_port()];
    ports.sort_by_key(|(_, port)| *port);
    let [(swallowing, first), (_refusing, second)] = ports;
    // When the backlog is full, the kernel silently drops new connections, as a firewall does.
    rustix::net::listen(&swallowing, 0).unwrap();
    let _queued = TcpStream::connect(("127.0.0.1", first)).unwrap();
    let address = format!("127.0.0.1:{first}");
    let step = (second - first).to_string();
    let node = Node::start(2, &["--advertise", &address, "--shard-port-step", &step]);
    node.topic(3, &[]);
    let found = node.doctor();
    assert_eq!(found.ids(), [PORT]);
    assert_eq!(
        ["unreachable", "ports", "partitions"].map(|name| found.figure(PORT, name)),
        [2, 2, 3]
    );
    assert!(found.text(PORT, "evidence").contains("timed out"), "{found:?}");
    assert!(
        found
            .text(PORT, "remedy")
            .contains(&format!("{address}, 127.0.0.1:{second}")),
        "{found:?}"
    );
}

#[test]
fn an_advertised_port_that_leads_to_another_cluster_is_found() {
    let other_cluster = Node::start(1, &[]);
    let found = Node::start(1, &["--advertise", &other_cluster.address()]).doctor();
    assert!(
        found
            .text(PORT, "evidence")
            .contains("belongs to another cluster"),
        "{found:?}"
    );
}

#[test]
fn a_cluster_that_cannot_be_examined_is_an_error_and_no_finding() {
    let (_socket, port) = closed_port();
    let mut process = Process::spawn(raudal().args(["doctor", "--bootstrap", &format!("127.0.0.1:{port}")]));
    assert_eq!((process.wait().code(), process.stdout()), (Some(1), Vec::new()));
    assert!(process.stderr().contains("cannot connect"));
}
