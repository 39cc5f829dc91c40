//! Several listeners, each with its own addresses, and what a node says about ports beyond loopback.

use std::net::TcpStream;

use raudal::protocol::wire::*;
use raudal::security::listener::SaslMechanism;

use crate::support::*;

fn addresses(connection: &mut Connection) -> Vec<String> {
    connection
        .call(&MetadataRequest::default())
        .brokers
        .iter()
        .map(|it| format!("{}:{}", it.host, it.port))
        .collect()
}

#[test]
fn a_client_is_told_the_addresses_of_the_listener_that_it_came_by() {
    let listeners = [
        "--listener",
        "inside:PLAINTEXT://127.0.0.1:0,OUTSIDE:PLAINTEXT://[::1]:0",
    ];
    let node = Node::start(
        2,
        &[
            &listeners[..],
            &["--advertise", "OUTSIDE://example.test:7000"],
            &quick_group_flags(&[]),
        ]
        .concat(),
    );
    let inside: Vec<_> = node
        .brokers
        .iter()
        .map(|(_, port)| format!("127.0.0.1:{port}"))
        .collect();
    assert_eq!(addresses(&mut node.connect()), inside);

    let mut outside = Connection::over(TcpStream::connect(("::1", node.port_of("OUTSIDE"))).unwrap());
    assert_eq!(
        addresses(&mut outside),
        ["example.test:7000", "example.test:7100"]
    );
    assert_eq!(
        outside.call(&DescribeClusterRequest::default()).brokers[1].port,
        7100
    );
    let found = outside.call(&FindCoordinatorRequest {
        coordinator_keys: vec!["g".into()],
        ..Default::default()
    });
    assert_eq!(found.coordinators[0].host, "example.test");
    let hints = outside
        .call(&node.topic(2, &[]).fetch_request([(0, 0), (1, 0)]))
        .node_endpoints;
    assert_eq!((&*hints[0].host, hints[0].port), ("example.test", 7100));
}

#[test]
fn a_node_without_the_clients_listener_is_left_out() {
    let mut cluster = Cluster::unstarted(1, &[]);
    let dir = temp_dir();
    cluster.args.push(secret_flag(&dir, "secret"));
    cluster.peers = vec![1];
    cluster.start(&[1]);
    let password = CertificateAuthority::named("unused");
    let sasl = [
        "--listen=127.0.0.1:0",
        "--listener=SASL_PLAINTEXT://127.0.0.1:0",
        "--superuser=admin",
    ]
    .map(String::from);
    cluster.args.extend(sasl.into_iter().chain([format!(
        "--superuser-password-file={}",
        password.write("it", PASSWORD)
    )]));
    cluster.start(&[2]);
    let topic = cluster.topic_on(&[1], &[]);
    let mut admin = cluster[2].connect_without_login();
    admin.log_in(SaslMechanism::Plain, ADMIN, PASSWORD).unwrap();
    assert_eq!(
        addresses(&mut admin),
        [format!("127.0.0.1:{}", cluster[2].port_of("SASL_PLAINTEXT"))]
    );
    assert_eq!(admin.call(&MetadataRequest::default()).controller_id.0, 2);
    assert_eq!(
        admin.describe(&topic.name).partitions[0].error_code,
        ErrorCode::LISTENER_NOT_FOUND
    );
    assert_eq!(
        addresses(&mut cluster[1].connect()),
        [cluster[1].address(), cluster[2].address()]
    );
}

#[test]
fn listeners_that_clash_or_are_misnamed_are_refused() {
    for (args, words) in [
        (
            "--listener=A:PLAINTEXT://127.0.0.1:19092,B:PLAINTEXT://0.0.0.0:19192",
            "shard 1 of A and shard 0 of B overlap",
        ),
        (
            "--listen=127.0.0.1:0 --listener=PLAINTEXT://[::1]:0",
            "two listeners are named PLAINTEXT",
        ),
        ("--listener=OUTSIDE://127.0.0.1:0", "SASL_SSL"),
        ("--listener=127.0.0.1:0", "PROTOCOL://HOST:PORT"),
        ("--advertise=OUTSIDE://example.test", "no listener has that name"),
        ("--advertise=a,b", "advertised twice"),
    ] {
        Process::spawn(&mut serve(
            temp_dir().path(),
            2,
            &args.split(' ').collect::<Vec<_>>(),
        ))
        .assert_fails_with(&[words]);
    }
}

#[test]
fn only_a_listener_beyond_loopback_with_no_authentication_is_warned_of() {
    let listeners = "--listener=A:PLAINTEXT://127.0.0.1:0,B:PLAINTEXT://[::]:0,C:SASL_PLAINTEXT://0.0.0.0:0";
    let node = Node::start(1, &[listeners]);
    let log = node.process.stderr();
    let warnings: Vec<_> = log
        .lines()
        .filter(|line| line.contains("with no authentication"))
        .collect();
    assert!(
        matches!(warnings[..], [only] if only.contains("WARN the listener B")),
        "{log}"
    );
    Connection::open(node.port_of("B")).assert_serves();
}
