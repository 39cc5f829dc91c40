//! An address without a host, which listens on IPv4 and IPv6.

use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;

use raudal::protocol::wire::*;
use raudal::security::acl::{Operation, Permission, ResourceType};
use raudal::security::listener::SaslMechanism;

use crate::support::*;

fn connect(host: &str, port: u16) -> Connection {
    Connection::over(TcpStream::connect((host, port)).unwrap())
}

/// Returns a port that was free on every interface a moment ago.
fn free_port() -> u16 {
    TcpListener::bind("[::]:0").unwrap().local_addr().unwrap().port()
}

#[test]
fn a_listener_of_a_file_takes_both_and_counts_an_ipv4_client_by_its_ipv4_address() {
    let dir = temp_dir();
    let file = dir.path().join("server.properties");
    std::fs::write(&file, "listeners=PLAINTEXT://:0\nmax.connections.per.ip=1\n").unwrap();
    let node = Node::start_command(|data_dir| {
        let mut command = raudal();
        command.args(["serve", "--shards=1", "--http=off", "--config"]);
        command.arg(&file).arg("--data-dir").arg(data_dir);
        command
    });
    let port = node.brokers[0].1;
    let mut open = ["127.0.0.1", "::1"].map(|host| connect(host, port));
    open.iter_mut().for_each(Connection::assert_serves);
    connect("127.0.0.1", port).assert_closed("one too many");
    node.wait_for_log("refused 127.0.0.1:");
    node.wait_for_log("open beyond loopback");
}

#[test]
fn an_acl_for_an_ipv4_host_applies_to_the_ipv4_clients() {
    let node = Node::with_sasl_and_acls(&["--listener=BOTH:SASL_PLAINTEXT://:0"]);
    let topic = node.topic(1, &[]);
    let allowed = acl("ana", (Operation::Describe, ResourceType::Topic, &topic.name));
    let denied = NewAcl {
        host: "127.0.0.1".into(),
        permission_type: Permission::Deny.code(),
        ..allowed.clone()
    };
    node.connect().set_password("ana", PASSWORD);
    node.connect().set_acls([allowed, denied]);
    for (host, expected) in [("127.0.0.1", ErrorCode::TOPIC_AUTHORIZATION_FAILED), ("::1", OK)] {
        let mut ana = connect(host, node.port_of("BOTH"));
        ana.log_in(SaslMechanism::Plain, "ana", PASSWORD).unwrap();
        assert_eq!(ana.describe(&topic.name).error_code, expected, "{host}");
    }
}

#[test]
fn an_ipv6_listener_on_the_same_port_keeps_its_clients() {
    let port = free_port();
    let listeners = format!("--listener=FOUR:PLAINTEXT://:{port},SIX:PLAINTEXT://[::]:{port}");
    let _node = Node::start(1, &[&listeners, "--advertise=FOUR://four.test,SIX://six.test"]);
    for (host, advertised) in [("127.0.0.1", "four.test"), ("::1", "six.test")] {
        let brokers = connect(host, port).call(&MetadataRequest::default()).brokers;
        assert_eq!(brokers[0].host, advertised);
    }
}

#[test]
fn the_cluster_port_takes_both() {
    let port = free_port();
    let listen = format!("--cluster-listen=:{port}");
    let _first = Node::start(1, &[&format!("--peers=1@127.0.0.1:{port}"), &listen]);
    for (id, host) in [(2, "127.0.0.1"), (3, "[::1]")] {
        let peers = format!("--peers=1@{host}:{port}");
        let joined = Node::start(1, &[&peers, &format!("--node-id={id}"), "--cluster-listen=:0"]);
        assert!(joined.connect().live_brokers().contains(&1));
    }
}

#[test]
fn a_kernel_without_ipv6_listens_on_ipv4() {
    let node = Node::start_command(|dir| {
        let mut command = serve(dir, 1, &["--listen=:0"]);
        // SAFETY: `block_ipv6` makes only system calls, which are safe between fork and exec.
        unsafe { command.pre_exec(block_ipv6) };
        command
    });
    node.connect().assert_serves();
    node.wait_for_log("the listener PLAINTEXT on 0.0.0.0:");
}
