//! A new cluster: its founding, its defaults, its placement of replicas, and the nodes that it refuses.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::TcpStream;

use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn three_empty_nodes_found_one_cluster_that_keeps_three_copies_by_default() {
    let cluster = Cluster::of_three(1, &[]);
    let id_at = |id| {
        cluster[id]
            .connect()
            .call(&DescribeClusterRequest::default())
            .cluster_id
    };
    assert_eq!([id_at(2), id_at(3)], [id_at(1), id_at(1)]);
    cluster.wait_for_quorum(&[1, 2, 3], &[]);
    cluster.wait_for_all("Metadata to name the controller", |connection| {
        connection.call(&MetadataRequest::default()).controller_id.0 == cluster.controller()
    });

    let topic = cluster.create(NewTopic {
        replication_factor: -1,
        ..new_topic(1, &[])
    });
    cluster.wait_for_isr(&topic, &[1, 2, 3]);
    let setting = cluster[2]
        .connect()
        .described((resource_type::TOPIC, &topic.name), "min.insync.replicas");
    assert_eq!(setting.unwrap().value.as_deref(), Some("2"));
    let refused = cluster[3].connect().create(NewTopic {
        replication_factor: 4,
        ..new_topic(1, &[])
    });
    assert_eq!(refused.error_code, ErrorCode::INVALID_REPLICATION_FACTOR);
}

#[test]
fn an_early_client_cannot_leave_the_offsets_with_fewer_copies_while_a_peer_is_down() {
    let mut cluster = Cluster::unstarted(1, &[]);
    for id in [1, 2] {
        cluster.launch(id);
    }
    wait_for("node 1 to listen", || {
        cluster[1].find_brokers();
        cluster[1].brokers.first().copied()
    });
    let mut early = cluster[1].connect();
    let request = FindCoordinatorRequest {
        coordinator_keys: vec!["early".into()],
        ..Default::default()
    };
    early.send(newest::<FindCoordinatorRequest>(), &request, &[]);
    cluster.launch(3);
    cluster.wait_until_ready(&[1, 2, 3]);
    early.receive::<FindCoordinatorRequest>();

    cluster.group("early");
    cluster.wait_for_all("three copies of the offsets", |connection| {
        let partitions = connection.describe(OFFSETS_TOPIC).partitions;
        !partitions.is_empty() && partitions.iter().all(|partition| partition.isr_nodes.len() == 3)
    });
}

#[test]
fn a_topic_that_is_created_while_a_node_is_down_still_gets_three_copies() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [_, _, away] = cluster.roles();
    cluster.stop(away, Stop::Terminate);
    let topic = cluster.create(NewTopic {
        replication_factor: -1,
        ..new_topic(1, &[])
    });
    cluster.leader(&topic).append(&batch(&["a"]));
    cluster.group("group").commit(&topic, &[(0, 1)]);
    cluster.start(&[away]);
    cluster.wait_for_isr(&topic, &[1, 2, 3]);
    cluster.wait_for_isr(
        &Topic {
            name: OFFSETS_TOPIC.into(),
            ..Topic::unknown()
        },
        &[1, 2, 3],
    );
    assert_eq!(cluster.agreed_values(&topic), ["a"]);
}

#[test]
fn leaders_and_replicas_are_spread_evenly_over_nodes_and_shards() {
    let cluster = Cluster::of_three(2, &[]);
    for factor in [1, 2, 3] {
        let topic = cluster.create(NewTopic {
            replication_factor: factor,
            ..new_topic(12, &[])
        });
        let partitions = cluster[1].connect().describe(&topic.name).partitions;
        for partition in &partitions {
            let nodes = BTreeSet::from_iter(partition.replica_nodes.iter().map(|broker| broker.0 % 1000));
            assert_eq!(nodes.len(), factor as usize);
        }
        for &(broker, _) in (1..=3).flat_map(|id| &cluster[id].brokers) {
            let led = partitions
                .iter()
                .filter(|found| found.leader_id == broker)
                .count();
            let held = partitions
                .iter()
                .filter(|found| found.replica_nodes.contains(&broker))
                .count();
            assert!(
                led == 2 && held.abs_diff(2 * factor as usize) <= 1,
                "{broker} of {partitions:?}"
            );
        }
    }
}

#[test]
fn garbage_on_the_cluster_port_harms_nothing() {
    let cluster = Cluster::of_three(1, &[]);
    let topic = cluster.topic_on(&[1, 2, 3], &[("min.insync.replicas", "3")]);
    let mut random = fastrand::Rng::with_seed(1);
    let mut garbage = vec![
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        frame(&ApiVersionsRequest::default(), 0, 1, &[]),
        vec![0xff; 64],
        vec![0; 64],
        vec![0, 0],
    ];
    for len in 0..40_u32 {
        garbage.push(
            len.to_be_bytes()
                .into_iter()
                .chain((0..len).map(|_| random.u8(..4)))
                .collect(),
        );
    }
    let mut still_open = Vec::new();
    for (id, bytes) in (1..=3).flat_map(|id| garbage.iter().map(move |bytes| (id, bytes))) {
        let mut stream = TcpStream::connect(cluster.cluster_address(id)).unwrap();
        stream.write_all(bytes).unwrap();
        still_open.push(stream);
    }
    cluster.leader(&topic).append(&batch(&["a"]));
    cluster.topic_on(&[3], &[]);
    assert_eq!(cluster.agreed_values(&topic), ["a"]);
}

#[test]
fn a_bad_list_of_peers_is_refused_with_the_flag_at_fault() {
    let planned = Cluster::unstarted(1, &[]);
    let [a, b] = [1, 2].map(|id| planned.cluster_address(id));
    for (peers, flag) in [
        (a.clone(), "--peers"),
        (format!("one@{a}"), "--peers"),
        (format!("1@{a},1000@{b}"), "--peers"),
        ("1@127.0.0.1".to_owned(), "--peers"),
        ("1@127.0.0.1:0".to_owned(), "--peers"),
        (format!("1@{a},1@{b}"), "--peers"),
        (format!("1@{a},2@{a}"), "--peers"),
        (format!("2@{b}"), "--cluster-listen"),
    ] {
        let mut node = Node::launch(|dir| serve(dir, 1, &["--node-id", "1", "--peers", &peers]));
        wait_for(&format!("--peers {peers} to be refused"), || {
            node.process.has_exited().then_some(())
        });
        node.process.assert_fails_with(&[flag]);
    }
}
