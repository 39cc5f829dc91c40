//! A TLS port that all shards share, on which a client's SNI chooses the shard.

use std::io::{Read, Write};
use std::process::Command;

use raudal::protocol::ids::BrokerId;
use raudal::protocol::wire::*;
use rcgen::SanType;
use serde_json::Value;

use crate::support::*;

const TEMPLATE: &str = "--advertise=SSL://b{broker}.raudal.test";

/// Returns the flags for a plaintext listener, and for an SSL listener with a certificate for `name` and `localhost`.
fn flags(authority: &CertificateAuthority, name: &str) -> Vec<String> {
    let certificate = authority.issue_with("node", |params| {
        params
            .subject_alt_names
            .push(SanType::DnsName(name.try_into().unwrap()));
    });
    vec![
        "--listen=127.0.0.1:0".to_owned(),
        "--listener=SSL://127.0.0.1:0".to_owned(),
        format!("--tls-cert={certificate}"),
    ]
}

/// A node of two shards with a shared port.
struct SharedPort {
    node: Node,
    authority: CertificateAuthority,
    port: u16,
}

impl SharedPort {
    fn start(args: &[&str]) -> Self {
        let authority = CertificateAuthority::named("Test");
        let flags = flags(&authority, "*.raudal.test");
        let flags: Vec<_> = flags.iter().map(String::as_str).collect();
        let node = Node::start(2, &[&flags, args].concat());
        let port = node.port_of("SSL");
        Self {
            node,
            authority,
            port,
        }
    }

    fn connect(&self, name: &str) -> Connection {
        connect_by_name(&self.authority, self.port, name)
    }

    /// Returns a client command that bootstraps from the shared port. It resolves names by a hosts file of its own.
    fn command(&self, words: &str) -> Command {
        let hosts = "127.0.0.1 kafka.raudal.test b1.raudal.test b1001.raudal.test\n";
        let mut command = raudal();
        command
            .args(words.split(' '))
            .arg(format!("--bootstrap=kafka.raudal.test:{}", self.port))
            .arg(format!("--tls-ca={}", self.authority.ca()));
        with_hosts(&self.authority, hosts, &command)
    }

    #[track_caller]
    fn run(&self, words: &str, input: &str) -> String {
        let mut process = Process::spawn(&mut self.command(words));
        process.write_stdin(input.as_bytes());
        process.assert_succeeds()
    }
}

/// Returns a command that resolves names only by the lines in `hosts`, which are saved beside the authority's files.
fn with_hosts(authority: &CertificateAuthority, hosts: &str, command: &Command) -> Command {
    let mounts = [("hosts", hosts), ("nsswitch.conf", "hosts: files\n")]
        .map(|(file, text)| format!("mount --bind '{}' /etc/{file}", authority.write(file, text)));
    with_mounts(&mounts.join(" && "), command)
}

fn connect_by_name(authority: &CertificateAuthority, port: u16, name: &str) -> Connection {
    let mut connection = Connection::open(port);
    connection.tls = Some(authority.session_with(name, rustls::ALL_VERSIONS, None));
    connection
}

/// Returns the broker that serves the connection. ApiVersions fails for every other broker id.
fn serving_broker(connection: &mut Connection) -> i32 {
    let cluster = connection.call(&DescribeClusterRequest::default());
    let mut brokers = cluster.brokers.iter().map(|broker| broker.broker_id);
    let serving = brokers.find(|&node_id| {
        let request = ApiVersionsRequest {
            client_software_name: "test".into(),
            client_software_version: "1".into(),
            cluster_id: Some(cluster.cluster_id.clone()),
            node_id,
        };
        connection.call(&request).error_code == OK
    });
    serving.unwrap().0
}

/// Returns the ClientHello that the connection would send, which the test must then send itself.
fn take_hello(connection: &mut Connection) -> Vec<u8> {
    let mut hello = Vec::new();
    connection.tls.as_mut().unwrap().write_tls(&mut hello).unwrap();
    hello
}

/// Wraps each `size` bytes of a handshake message in a TLS record.
fn in_records(message: &[u8], size: usize) -> Vec<u8> {
    let record = |part: &[u8]| [&[22, 3, 1], &(part.len() as u16).to_be_bytes()[..], part].concat();
    message.chunks(size).flat_map(record).collect()
}

#[test]
fn each_name_leads_to_its_shard_which_alone_serves_the_records() {
    let mut shared = SharedPort::start(&[
        "--advertise=SSL://B{broker}.Raudal.test.:443",
        "--http=127.0.0.1:0",
    ]);
    let topic = shared.node.topic(2, &[]);
    let brokers = shared
        .connect("localhost")
        .call(&MetadataRequest::default())
        .brokers;
    let advertised: Vec<_> = brokers
        .iter()
        .map(|it| (it.node_id, &*it.host, it.port))
        .collect();
    assert_eq!(
        advertised,
        [
            (BrokerId(1), "B1.Raudal.test", 443),
            (BrokerId(1001), "B1001.Raudal.test", 443)
        ]
    );
    assert_eq!(
        shared.node.logged::<u16>("listener=SSL", "port"),
        [shared.port; 2]
    );

    for partition in shared.node.connect().describe(&topic.name).partitions {
        let name = format!("b{}.raudal.TEST", partition.leader_id);
        let mut leader = shared
            .connect(&name)
            .for_partition(&topic, partition.partition_index);
        leader.append(&batch(&[&name]));
        assert_eq!(values(&leader.read_all()), [name]);
    }
    let mut open = [(); 3].map(|()| shared.connect("b1001.raudal.test"));
    assert_eq!(open.each_mut().map(serving_broker), [1001; 3]);
    shared
        .node
        .wait_for_metrics("only shard 1 to have connections", |metrics| {
            let of_shard = |shard| metrics.get(&format!("raudal_connections{{shard=\"{shard}\"}}"));
            [0, 1].map(of_shard) == [Some(0.0), Some(3.0)]
        });
    assert!(!shared.node.process.stderr().contains("subject alternative name"));

    // A socket that has yet to name its shard does not hold up a stop.
    let _silent = Connection::open(shared.port);
    shared.node.stop(Stop::Terminate);
    assert_eq!(
        shared.node.logged::<usize>("shard stopped", "produce_requests"),
        [1, 1]
    );
}

#[test]
fn the_shards_take_turns_to_serve_a_client_with_another_name_or_none() {
    let shared = SharedPort::start(&[TEMPLATE]);
    // A client sends no name for an IP address. The last two brokers do not exist.
    let names = [
        "127.0.0.1",
        "kafka.raudal.test",
        "b2001.raudal.test",
        "b7.raudal.test",
    ];
    let served_by = names.map(|name| serving_broker(&mut shared.connect(name)));
    assert_eq!(served_by, [1, 1001, 1, 1001]);
}

#[test]
fn a_hello_in_pieces_is_routed_and_holds_up_nobody() {
    let shared = SharedPort::start(&[TEMPLATE]);
    let mut slow = shared.connect("b1001.raudal.test");
    let hello = take_hello(&mut slow);
    let mut other = shared.connect("b1.raudal.test");
    // The pieces end within records and their headers, and shard 0 answers a request after each piece.
    for piece in in_records(&hello[5..], 40).chunks(7) {
        slow.stream.write_all(piece).unwrap();
        other.assert_serves();
    }
    assert_eq!(serving_broker(&mut slow), 1001);
}

#[test]
fn a_hello_that_is_late_endless_or_not_tls_is_refused_with_the_reason() {
    let shared = SharedPort::start(&[TEMPLATE]);
    let mut endless = Connection::open(shared.port);
    let largest_message = [&[1, 0, 0xff, 0xff][..], &[0; 0xfffe]].concat();
    // The write fails if the node has already closed the connection.
    let _ = endless.write_all(&in_records(&largest_message, 100));
    endless.assert_closed("an endless hello");
    shared.node.wait_for_log("its TLS handshake failed");

    let mut plain = Connection::open(shared.port);
    plain.send(0, &ApiVersionsRequest::default(), &[]);
    let mut alert = [0; 2];
    plain.read_exact(&mut alert).unwrap();
    assert_eq!(alert, [21, 3]);

    let hasty = SharedPort::start(&[TEMPLATE, "--set=raudal.handshake.timeout.ms=50"]);
    let mut late = Connection::open(hasty.port);
    late.write_all(&[22, 3, 1]).unwrap();
    late.assert_closed("half a hello");
    hasty.node.wait_for_log("raudal.handshake.timeout.ms");
}

#[test]
fn a_socket_counts_once_towards_the_limits_while_it_waits_and_after_it_has_moved() {
    let shared = SharedPort::start(&[TEMPLATE, "--set=max.connections.per.ip=2"]);
    let mut moved = shared.connect("b1001.raudal.test");
    moved.assert_serves();
    let mut waiting = shared.connect("b1001.raudal.test");
    Connection::open(shared.port).assert_closed("one too many");
    waiting.assert_serves();

    drop(moved);
    wait_for("the address to be let in again", || {
        let mut connection = shared.connect("b1001.raudal.test");
        let request = frame(&ApiVersionsRequest::default(), 0, 1, &[]);
        connection
            .write_all(&request)
            .and_then(|()| connection.read_exact(&mut [0]))
            .ok()
    });
}

#[test]
fn a_client_that_wants_a_broker_of_another_live_node_is_turned_away() {
    let authority = CertificateAuthority::named("Test");
    let mut cluster = Cluster::unstarted(2, &[]);
    cluster.peers = vec![1];
    cluster.args.extend(flags(&authority, "*.raudal.test"));
    cluster.args.push(format!("{TEMPLATE}:9092"));
    cluster.start(&[1, 2]);
    let port = cluster[1].port_of("SSL");
    let mut lost = connect_by_name(&authority, port, "b1002.raudal.test");
    assert!(lost.write_all(b"request").is_err());
    cluster[1].wait_for_log("it asks for b1002.raudal.test, which is broker 1002 of another node");
    let mut right = connect_by_name(&authority, cluster[2].port_of("SSL"), "b1002.raudal.test");
    assert_eq!(serving_broker(&mut right), 1002);

    cluster.stop(2, Stop::Kill);
    cluster.wait_for_all("node 2 to be fenced", |connection| {
        connection.live_brokers() == [1, 1001]
    });
    connect_by_name(&authority, port, "b1002.raudal.test").assert_serves();
}

#[test]
fn a_non_voter_from_a_kafka_file_is_reached_at_the_name_of_its_first_broker() {
    let authority = CertificateAuthority::named("Test");
    let voter = Cluster::unstarted(2, &[]);
    let voters = format!("1@{}", voter.cluster_address(1));
    let file = authority.write(
        "server.properties",
        format!("process.roles=broker\ncontroller.quorum.voters={voters}\ninter.broker.listener.name=SSL"),
    );
    let flags = flags(&authority, "*.raudal.test");
    let start = |id: &str, membership: &str| {
        let mut args = Vec::from_iter(flags.iter().map(String::as_str));
        args.extend([TEMPLATE, "--node-id", id, membership]);
        Node::start_command(|dir| with_hosts(&authority, "127.0.1.2 b2.raudal.test\n", &serve(dir, 2, &args)))
    };
    let first = start("1", &format!("--peers={voters}"));
    let second = start("2", &format!("--config={file}"));
    wait_for("node 2 to join", || {
        (first.connect().live_brokers() == [1, 2, 1001, 1002]).then_some(())
    });
    let mut connection = connect_by_name(&authority, second.port_of("SSL"), "b1002.raudal.test");
    assert_eq!(serving_broker(&mut connection), 1002);
}

#[test]
fn the_commands_work_through_a_shared_port() {
    let shared = SharedPort::start(&[&[TEMPLATE], &quick_group_flags(&[])[..]].concat());
    shared.run("topic create t --partitions 2", "");
    shared.run("produce t --partition 0", "left\n");
    shared.run("produce t --partition 1", "right\n");
    assert_eq!(
        sorted(shared.run("consume t --group g", "").lines()),
        ["left", "right"]
    );
    assert!(shared.run("cluster status", "").contains("is healthy"));
    let report = DoctorReport::of(&mut shared.command(DOCTOR));
    assert!(
        !report.ids().contains(&"port-unreachable") && report.unchecked().is_empty(),
        "{report:#?}"
    );
    let words = "bench produce --partitions 2 --records 16 --warmup 0 --duration 1m --json";
    let report: Value = serde_json::from_str(&shared.run(words, "")).unwrap();
    assert_eq!(report["produced"]["records"], 16);
}

#[test]
fn a_template_comes_from_a_file_too_and_a_name_that_the_certificate_lacks_is_warned_of() {
    let authority = CertificateAuthority::named("Test");
    let file = authority.write(
        "server.properties",
        "advertised.listeners=SSL://b{broker}.raudal.test:9092\n",
    );
    let mut args = flags(&authority, "b1.raudal.test");
    args.push(format!("--config={file}"));
    let node = Node::start(2, &Vec::from_iter(args.iter().map(String::as_str)));
    node.wait_for_log("no subject alternative name for b1001.raudal.test,");
    let mut first = connect_by_name(&authority, node.port_of("SSL"), "b1.raudal.test");
    assert_eq!(serving_broker(&mut first), 1);
}

#[test]
fn a_template_that_cannot_work_is_refused_with_the_reason() {
    for (protocol, host, reason) in [
        (
            "PLAINTEXT",
            "b{broker}.raudal.test",
            "needs an SSL or SASL_SSL listener",
        ),
        (
            "SASL_PLAINTEXT",
            "b{broker}.raudal.test",
            "this one is SASL_PLAINTEXT",
        ),
        ("SSL", "b{shard}.raudal.test", "the only placeholder is {broker}"),
        ("SSL", "b{broker}", "with a dot"),
        ("SSL", "b_{broker}.raudal.test", "no underscore"),
        ("SSL", "10.0.0.{broker}", "host names"),
    ] {
        let listener = format!("--listener={protocol}://127.0.0.1:0");
        let advertise = format!("--advertise={host}:9092");
        Process::spawn(&mut serve(temp_dir().path(), 2, &[&listener, &advertise]))
            .assert_fails_with(&[host, reason]);
    }
}
