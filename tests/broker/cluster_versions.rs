//! The version of the protocol between nodes: when the cluster raises it, and which nodes it then refuses.

use std::io::Read;
use std::net::{TcpListener, TcpStream};

use raudal::metadata::ProtocolVersion;
use raudal::net::internode::{Hello, VersionRange, Welcome};
use raudal::protocol::ids::{NodeId, Uuid};
use raudal::protocol::wire::DescribeClusterRequest;

use crate::support::*;

fn only(version: u16) -> VersionRange {
    VersionRange {
        lowest: ProtocolVersion(version),
        highest: ProtocolVersion(version),
    }
}

fn wait_for_log(node: &Node, text: &str) {
    wait_for(text, || node.process.stderr().contains(text).then_some(()));
}

#[test]
fn a_standalone_node_has_the_newest_version_as_soon_as_it_is_ready() {
    let metrics = Node::with_http(1, &[]).metrics();
    assert_eq!(metrics.get("raudal_node_protocol_version"), Some(2.0));
    assert_eq!(metrics.get("raudal_cluster_protocol_version"), Some(2.0));
}

#[test]
fn a_new_cluster_has_the_newest_version_and_refuses_nodes_that_do_not_speak_it() {
    let mut cluster = Cluster::unstarted(1, &[]);
    cluster.args.extend(WITH_HTTP.map(String::from));
    cluster.start(&[1, 2, 3]);
    let cluster_id = cluster[1]
        .connect()
        .call(&DescribeClusterRequest::default())
        .cluster_id;
    let cluster_id = Uuid::parse(&cluster_id).unwrap();

    // Each case connects to a different node, because a node logs only one refusal in five seconds.
    for (id, versions, reason) in [
        (
            1,
            VersionRange::default(),
            "it speaks protocol version 1, but this node and its cluster need version 2",
        ),
        (
            2,
            only(3),
            "it and its cluster need protocol version 3, but this node speaks version 2",
        ),
    ] {
        assert_eq!(
            cluster[id].metrics().get("raudal_cluster_protocol_version"),
            Some(2.0)
        );
        let mut stream = TcpStream::connect(cluster.cluster_address(id)).unwrap();
        let raft_id = NodeId(4).raft_id(Uuid::NONE);
        send_to_node(
            &mut stream,
            &Hello {
                cluster_id,
                raft_id,
                versions,
                ..Hello::default()
            },
        );
        assert_eq!(receive_from_node::<Welcome>(&mut stream).versions, only(2));
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
        wait_for_log(&cluster[id], reason);
    }
}

#[test]
fn a_new_cluster_keeps_an_audit_trail_although_a_peer_has_died_before_it_joined() {
    let mut cluster = Cluster::unstarted(1, &[]);
    let peer = TcpListener::bind(cluster.cluster_address(3)).unwrap();
    peer.set_nonblocking(true).unwrap();
    [1, 2].into_iter().for_each(|id| cluster.launch(id));
    wait_for("the founding", || {
        if let Ok((mut stream, _)) = peer.accept() {
            receive_from_node::<Hello>(&mut stream);
            let empty = Welcome {
                node: NodeId(3),
                versions: only(2),
                ..Welcome::default()
            };
            send_to_node(&mut stream, &empty);
        }
        cluster[1]
            .process
            .stderr()
            .contains("founding a new cluster")
            .then_some(())
    });
    drop(peer);
    cluster.wait_until_ready(&[1, 2]);
    cluster[2].run("quota set ann --produce 1000", "");
    assert_eq!(
        crate::audit::trail(&cluster[2], "--kind quota"),
        ["create quota user=ann: producer_byte_rate ->1000"]
    );
}

#[test]
fn an_empty_node_neither_joins_nor_founds_a_cluster_beside_a_peer_that_is_too_new() {
    let mut cluster = Cluster::unstarted(1, &[]);
    cluster.peers = vec![1, 2];
    let peer = TcpListener::bind(cluster.cluster_address(2)).unwrap();
    peer.set_nonblocking(true).unwrap();
    cluster.launch(1);

    let cluster_id = Uuid::generate(|| fastrand::u64(..));
    let reason = "need protocol version 3, but this node speaks versions 1 to 2; upgrade Raudal on this node";
    wait_for("the node to log the reason", || {
        if let Ok((mut stream, _)) = peer.accept() {
            receive_from_node::<Hello>(&mut stream);
            send_to_node(
                &mut stream,
                &Welcome {
                    cluster_id,
                    node: NodeId(2),
                    versions: only(3),
                    ..Welcome::default()
                },
            );
        }
        cluster[1].process.stderr().contains(reason).then_some(())
    });
    assert!(!cluster[1].dir().join("meta.properties").exists());
}
