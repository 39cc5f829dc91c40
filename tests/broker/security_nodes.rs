//! Authentication between nodes: when it is required, which nodes it refuses, and how a rolling restart turns it on.

use std::fs;
use std::io::Read;
use std::net::TcpStream;

use raudal::metadata::ProtocolVersion;
use raudal::net::internode::{Hello, VersionRange, Welcome};
use raudal::protocol::ids::{NodeId, ShardId, Uuid};
use raudal::protocol::wire::DescribeClusterRequest;

use crate::support::*;

const SWITCHING: &str = "raudal_cluster_port_switching";

fn certificate_flags(authority: &CertificateAuthority) -> Vec<String> {
    vec![
        format!("--cluster-ca={}", authority.ca()),
        format!("--cluster-cert={}", authority.issue("node")),
    ]
}

/// Sends a node a `Hello` with no credentials, and returns the connection if the node accepts it.
fn greet_plainly(cluster: &Cluster, id: i32, shard: Option<ShardId>) -> Option<TcpStream> {
    let cluster_id = Uuid::parse(
        &cluster[id]
            .connect()
            .call(&DescribeClusterRequest::default())
            .cluster_id,
    )
    .unwrap();
    let versions = VersionRange {
        lowest: ProtocolVersion::FIRST,
        highest: ProtocolVersion::NEWEST,
    };
    let raft_id = NodeId(9).raft_id(Uuid::NONE);
    let mut stream = TcpStream::connect(cluster.cluster_address(id)).unwrap();
    send_to_node(
        &mut stream,
        &Hello {
            cluster_id,
            raft_id,
            versions,
            shard,
            is_for_requests: true,
            ..Hello::default()
        },
    );
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    // A `Welcome` starts with its size, while a refusal is a TLS alert.
    let mut first = [0];
    assert_eq!(stream.peek(&mut first).unwrap(), 1);
    (first == [0]).then(|| {
        assert_eq!(receive_from_node::<Welcome>(&mut stream).cluster_id, cluster_id);
        stream
    })
}

/// Restarts these nodes with the cluster's current flags. After each restart, checks that a record reaches all three
/// replicas.
fn restart(cluster: &mut Cluster, ids: &[i32], topic: &Topic) {
    for &id in ids {
        let before = cluster.agreed_values(topic).len();
        cluster.stop(id, Stop::Terminate);
        cluster.start(&[id]);
        cluster.leader(topic).append(&batch(&["a"]));
        assert_eq!(cluster.agreed_values(topic).len(), before + 1);
    }
}

fn wait_until_switched(cluster: &Cluster) {
    for &id in &cluster.running {
        cluster[id].wait_for_log("the cluster port now admits only nodes with");
        assert!(greet_plainly(cluster, id, None).is_none());
    }
}

#[test]
fn a_node_whose_clients_authenticate_opens_no_cluster_port_without_credentials_on_any_address() {
    let dir = temp_dir();
    let authority = CertificateAuthority::named("nodes");
    for clients in ["--listener=SASL_PLAINTEXT://127.0.0.1:0", "--acls"] {
        let args = [clients, "--peers=1@127.0.0.1:1", "--cluster-listen=127.0.0.1:0"];
        for more in [&[][..], &["--cluster-plaintext"]] {
            Process::spawn(&mut serve(temp_dir().path(), 1, &[&args[..], more].concat()))
                .assert_fails_with(&["--cluster-secret-file", "--cluster-ca"]);
        }
        for credentials in [vec![secret_flag(&dir, "secret")], certificate_flags(&authority)] {
            let all: Vec<_> = args
                .into_iter()
                .chain(credentials.iter().map(String::as_str))
                .collect();
            assert!(!Node::start(1, &all).process.stderr().contains("cluster port"));
        }
    }
}

#[test]
fn a_secret_that_is_missing_or_short_stops_the_start() {
    let files = CertificateAuthority::named("unused");
    for (path, reason) in [
        (files.path("none"), "No such file"),
        (files.write("short", "word\n"), "has 4 characters"),
    ] {
        Process::spawn(&mut serve(
            temp_dir().path(),
            1,
            &["--cluster-secret-file", &path],
        ))
        .assert_fails_with(&[&path, reason]);
    }
}

#[test]
fn nodes_with_one_secret_replicate_and_keep_out_one_with_another_or_none() {
    let mut cluster = Cluster::unstarted(2, &[]);
    let dir = temp_dir();
    let plain = cluster.args.clone();
    cluster.args.push(secret_flag(&dir, "ours"));
    cluster.start(&[1, 2, 3]);
    let topic = cluster.topic_on(&[1001, 2, 1003], &[]);
    let sent = bulky_batch(900_000);
    cluster.leader(&topic).append(&sent);
    assert_eq!(cluster.agreed_values(&topic), values(&sent));

    assert!((1..=3).all(|id| greet_plainly(&cluster, id, None).is_none()));
    let other = CertificateAuthority::named("other");
    for (flags, complaint) in [
        (
            vec![secret_flag(&dir, "theirs")],
            "the two nodes have different secrets",
        ),
        (certificate_flags(&other), "it does not accept --cluster-ca"),
        (vec![], "only one of the two nodes has --cluster-secret-file"),
    ] {
        cluster.args = [plain.clone(), flags].concat();
        cluster.launch(4);
        cluster[4].wait_for_log(complaint);
        assert_eq!(
            cluster.any().connect().live_brokers(),
            [1, 2, 3, 1001, 1002, 1003]
        );
        cluster.wipe(4);
    }
}

#[test]
fn only_two_nodes_that_both_allow_it_go_on_without_tls() {
    for (allowing, is_zero_copy) in [(&[1, 2][..], true), (&[1], false), (&[2], false)] {
        let mut cluster = Cluster::unstarted(1, &[]);
        let dir = temp_dir();
        cluster.peers = vec![1, 2];
        cluster.args.push(secret_flag(&dir, "secret"));
        let common = cluster.args.clone();
        for id in [1, 2] {
            cluster.args = common.clone();
            cluster
                .args
                .extend(allowing.contains(&id).then(|| "--cluster-plaintext".to_owned()));
            cluster.launch(id);
        }
        cluster.wait_until_ready(&[1, 2]);
        let topic = cluster.topic_on(&[1], &[]);
        cluster.leader(&topic).append(&bulky_batch(900_000));
        cluster.any().connect().reassign(&topic, Some(&[1, 2]));
        cluster.wait_for_isr(&topic, &[1, 2]);
        assert!(greet_plainly(&cluster, 1, None).is_none());
        cluster.stop(1, Stop::Terminate);
        assert_eq!(
            cluster[1].total("sendfile_bytes") > 0,
            is_zero_copy,
            "{allowing:?}"
        );
    }
}

#[test]
fn one_rolling_restart_turns_the_secret_on_for_good_and_another_the_certificates() {
    let mut cluster = Cluster::unstarted(1, &[]);
    let dir = temp_dir();
    let authority = CertificateAuthority::named("nodes");
    cluster.args.extend(WITH_HTTP.map(String::from));
    cluster.start(&[1, 2, 3]);
    let topic = cluster.topic_on(&[1, 2, 3], &[]);

    cluster.args.push(secret_flag(&dir, "secret"));
    restart(&mut cluster, &[1, 2], &topic);
    cluster[1].wait_for_log("WARN the cluster port admits nodes with no credentials until all have");
    assert_eq!(cluster[1].metrics().get(SWITCHING), Some(1.0));
    // A connection for shard requests may stay idle for longer than this test waits, so only the switch can close it.
    let mut early = greet_plainly(&cluster, 1, Some(ShardId(0))).unwrap();
    restart(&mut cluster, &[3], &topic);
    wait_until_switched(&cluster);
    assert_eq!(early.read(&mut [0]).unwrap(), 0);
    cluster[1].wait_for_metrics("the end of the switch", |it| it.get(SWITCHING) == Some(0.0));

    // A node must remember the switch across a restart, because alone it cannot learn that the others have the secret.
    (1..=3).for_each(|id| cluster.stop(id, Stop::Kill));
    cluster.launch(1);
    cluster[1].wait_for_log("shard listening");
    cluster[1].wait_for_metrics("its metadata", |it| it.get("raudal_quorum_voters") == Some(3.0));
    assert_eq!(cluster[1].metrics().get(SWITCHING), Some(0.0));
    [2, 3].into_iter().for_each(|id| cluster.launch(id));
    cluster.wait_until_ready(&[1, 2, 3]);
    assert!(!cluster[1].process.stderr().contains("the cluster port"));

    cluster.args.extend(certificate_flags(&authority));
    restart(&mut cluster, &[1], &topic);
    assert!(greet_plainly(&cluster, 1, None).is_none());
    restart(&mut cluster, &[2, 3], &topic);
    wait_until_switched(&cluster);
    cluster.args.retain(|arg| !arg.starts_with("--cluster-c"));
    cluster.launch(4);
    cluster[4].wait_for_log("it does not accept --cluster-secret-file");
}

#[test]
fn a_rolling_restart_turns_tls_on_and_a_node_that_is_down_does_not_keep_the_ports_open() {
    let mut cluster = Cluster::of_three(1, &[]);
    let authority = CertificateAuthority::named("nodes");
    let topic = cluster.topic_on(&[1, 2, 3], &[]);
    cluster.args.extend(certificate_flags(&authority));
    restart(&mut cluster, &[1, 2], &topic);
    cluster.stop(3, Stop::Kill);
    wait_until_switched(&cluster);
    cluster.start(&[3]);
    assert_eq!(cluster.agreed_values(&topic), ["a", "a"]);
    wait_until_switched(&cluster);
}

#[test]
fn a_node_that_cannot_tell_what_it_accepted_before_demands_its_own_proof() {
    let mut cluster = Cluster::unstarted(1, &[]);
    let dir = temp_dir();
    cluster.peers = vec![1, 2];
    cluster.start(&[1, 2]);
    cluster.stop(2, Stop::Kill);
    fs::write(cluster[2].dir().join("metadata/authentication"), "damaged").unwrap();
    cluster.args.push(secret_flag(&dir, "secret"));
    cluster.launch(2);
    cluster[2].wait_for_log("no cluster connection");
    assert!(!cluster[2].process.stderr().contains("the cluster port admits"));
}

#[test]
fn nodes_that_prove_different_secrets_and_accept_both_form_a_cluster() {
    let mut cluster = Cluster::unstarted(1, &[]);
    let dir = temp_dir();
    cluster.peers = vec![1, 2];
    let plain = cluster.args.clone();
    for (id, secrets) in [(1, ["old", "new"]), (2, ["new", "old"])] {
        cluster.args = [plain.clone(), secrets.map(|name| secret_flag(&dir, name)).into()].concat();
        cluster.launch(id);
    }
    cluster.wait_until_ready(&[1, 2]);
}
