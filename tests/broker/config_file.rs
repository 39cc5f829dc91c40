//! `--config`: reading Kafka's `server.properties`, the sources that override it, and the settings that are refused.

use std::fs;
use std::path::Path;
use std::process::Command;

use raudal::protocol::ids::BrokerId;
use raudal::protocol::wire::*;

use crate::configs::request;
use crate::support::*;

/// The settings of a one-node Kafka in KRaft mode.
const KRAFT: &str = "\
process.roles=broker,controller
node.id=4
broker.rack=north
controller.quorum.bootstrap.servers=localhost:9093
controller.listener.names=CONTROLLER
listeners=CONTROLLER://127.0.0.1:9093,PLAINTEXT://127.0.0.1:0
advertised.listeners=PLAINTEXT://localhost:19092,CONTROLLER://localhost:9093
inter.broker.listener.name=PLAINTEXT
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL
log.dir=unused
log.dirs=logs
num.io.threads=4
num.network.threads=2
num.partitions=3
offsets.topic.replication.factor=1
transaction.state.log.min.isr=1
log.retention.hours=48
";

/// Returns a `serve` command that runs in `dir`, and gets its data directory and its listener only from the file.
pub fn serve_file(dir: &Path, contents: impl AsRef<[u8]>) -> Command {
    fs::write(dir.join("server.properties"), contents).unwrap();
    let mut command = raudal();
    command
        .current_dir(dir)
        .args(["serve", "--shards", "1", "--http", "off"]);
    command.env("RAUDAL_CONFIG", "server.properties");
    command
}

pub fn start(contents: impl AsRef<[u8]>, variables: &[(&str, &str)], flags: &[&str]) -> Node {
    Node::start_command(|dir| {
        let mut command = serve_file(dir, contents);
        command
            .env("RAUDAL_LISTEN", "127.0.0.1:0")
            .envs(variables.iter().copied())
            .args(flags);
        command
    })
}

pub fn setting(node: &Node, name: &str) -> String {
    let asked = request(
        resource_type::BROKER,
        &node.brokers[0].0.to_string(),
        Some(&[name]),
    );
    node.connect().call(&asked).results[0].configs[0]
        .value
        .as_deref()
        .unwrap()
        .to_owned()
}

/// Checks that a file with `lines` is refused with these words. They start at line 2, after a listener on a free port.
#[track_caller]
pub fn assert_refused(lines: impl AsRef<[u8]>, words: &[&str]) {
    let contents = [b"listeners=PLAINTEXT://127.0.0.1:0\n", lines.as_ref()].concat();
    Process::spawn(&mut serve_file(temp_dir().path(), contents)).assert_fails_with(words);
}

#[test]
fn a_kraft_file_gives_the_id_rack_directory_addresses_and_settings() {
    let node = Node::start_command(|dir| serve_file(dir, KRAFT));
    let broker = Endpoint {
        node_id: BrokerId(4),
        host: "localhost".into(),
        port: 19092,
        rack: Some("north".into()),
    };
    assert_eq!(node.connect().call(&MetadataRequest::default()).brokers, [broker]);
    assert!(node.dir().join("logs").is_dir() && !node.dir().join("unused").exists());
    assert_eq!(
        [
            setting(&node, "num.partitions"),
            setting(&node, "log.retention.ms")
        ],
        ["3", "172800000"]
    );
}

#[test]
fn settings_that_only_kafka_uses_share_one_warning() {
    let log = start(KRAFT, &[], &[]).process.stderr();
    let warnings: Vec<_> = log
        .lines()
        .filter(|line| line.contains("server.properties"))
        .collect();
    assert_eq!(warnings.len(), 1, "{log}");
    for name in [
        "WARN",
        "transaction.state.log.min.isr",
        "num.io.threads",
        "num.network.threads",
    ] {
        assert!(warnings[0].contains(name), "{name}");
    }
    assert!(!warnings[0].contains("num.partitions"));
}

#[test]
fn a_file_is_read_however_it_was_saved() {
    let text = "\u{feff}num.partitions = 2\r\n# año \\\r\n  ! note\r\n\r\n\tnum.partitions : 5 \r\n\
                broker.rack río\\u0021\r\nlog.roll.ms=12\\\r\n    34\\";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for contents in [text.as_bytes(), text.replace("\r\n", "\n").as_bytes(), &utf16] {
        let node = start(contents, &[], &[]);
        assert_eq!(
            [setting(&node, "num.partitions"), setting(&node, "log.roll.ms")],
            ["5", "1234"]
        );
        assert_eq!(
            node.connect().call(&MetadataRequest::default()).brokers[0]
                .rack
                .as_deref(),
            Some("río!")
        );
    }
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let variables = [("RAUDAL_NODE_ID", "5"), ("RAUDAL_SET", "num.partitions=5")];
    let flags = ["--node-id", "6", "--set", "num.partitions=6"];
    for (variables, flags, expected) in [
        (&[][..], &[][..], 4),
        (&variables, &[], 5),
        (&variables, &flags, 6),
    ] {
        let node = start("broker.id=4\nnum.partitions=4", variables, flags);
        assert_eq!(node.brokers[0].0, BrokerId(expected));
        assert_eq!(setting(&node, "num.partitions"), expected.to_string());
    }
}

#[test]
fn the_finer_unit_wins_within_a_source_and_the_stronger_source_across_them() {
    let retention = |file, flags| setting(&start(file, &[], flags), "log.retention.ms");
    assert_eq!(retention("log.retention.ms=5\nlog.retention.minutes=1", &[]), "5");
    assert_eq!(
        retention("log.retention.minutes=1\nlog.retention.hours=1", &[]),
        "60000"
    );
    assert_eq!(
        retention(
            "",
            &["--set", "log.retention.ms=5", "--set", "log.retention.hours=1"]
        ),
        "5"
    );
    assert_eq!(
        retention("log.retention.ms=5", &["--set", "log.retention.hours=1"]),
        "3600000"
    );
}

#[test]
fn flags_and_variables_take_units_and_lists() {
    let variables = [(
        "RAUDAL_SET",
        "log.cleanup.policy=compact,delete,log.retention.bytes=1TB",
    )];
    let node = start(
        "",
        &variables,
        &["--segment-bytes", "64MiB", "--set", "log.retention.ms=2d"],
    );
    let names = [
        "log.cleanup.policy",
        "log.retention.bytes",
        "log.segment.bytes",
        "log.retention.ms",
    ];
    let expected = ["compact,delete", "1000000000000", "67108864", "172800000"];
    assert_eq!(names.map(|name| setting(&node, name)), expected);
}

#[test]
fn the_protocol_takes_no_units() {
    let node = Node::start(1, &[]);
    let configs = vec![NewTopicConfig {
        name: "segment.bytes".into(),
        value: Some("64MiB".into()),
    }];
    let topic = NewTopic {
        name: "units".into(),
        num_partitions: 1,
        replication_factor: 1,
        configs,
        ..Default::default()
    };
    let response = node.connect().call(&CreateTopicsRequest {
        topics: vec![topic],
        ..Default::default()
    });
    assert_eq!(response.topics[0].error_code, ErrorCode::INVALID_CONFIG);
}

#[test]
fn protection_that_the_node_cannot_give_is_refused_with_its_line() {
    for (line, cause) in [
        (
            "sasl.enabled.mechanisms=GSSAPI\nlisteners=SASL_PLAINTEXT://127.0.0.1:0",
            "GSSAPI",
        ),
        (
            "principal.builder.class=com.example.Builder\nlisteners=SASL_PLAINTEXT://127.0.0.1:0",
            "Java",
        ),
        ("super.users=User:a,User:b", "semicolons"),
        ("max.connections.per.ip.overrides=127.0.0.1:5", "all addresses"),
        ("listeners=OUT://127.0.0.1:0", "listener.security.protocol.map"),
        ("advertised.listeners=SASL_SSL://localhost:9092", "SASL_SSL"),
        ("authorizer.class.name=com.example.Authorizer", "authorizer"),
        ("security.protocol=SSL", "client's setting"),
        ("default.replication.factor=2", "one copy"),
        ("min.insync.replicas=2", "one copy"),
        ("log.dirs=,", "at least one directory"),
    ] {
        assert_refused(line, &["server.properties:2: ", cause]);
    }
}

#[test]
fn a_file_gives_listeners_their_own_certificates_mechanisms_and_rules() {
    let authority = CertificateAuthority::named("ca");
    let file = format!(
        "listeners=INSIDE://127.0.0.1:0,OUTSIDE://127.0.0.1:0
         advertised.listeners=OUTSIDE://example.test:7000
         listener.security.protocol.map=INSIDE:SSL,OUTSIDE:SASL_SSL
         ssl.keystore.type=PEM
         ssl.keystore.location={}
         ssl.truststore.location={}
         ssl.client.auth=required
         listener.name.inside.ssl.principal.mapping.rules=RULE:CN=(.*),O=Test/$1/
         listener.name.outside.sasl.enabled.mechanisms=SCRAM-SHA-512
         listener.name.outside.ssl.enabled.protocols=TLSv1.3
         authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
         super.users=User:root; User:admin",
        authority.issue("node"),
        authority.ca()
    );
    let node = Node::start_command(|dir| serve_file(dir, file));
    let inside = |name| authority.connect(node.port_of("INSIDE"), Some(&authority.issue(name)));
    inside("admin").set_password("alice", PASSWORD);
    assert_eq!(
        inside("alice").create(new_topic(1, &[])).error_code,
        ErrorCode::TOPIC_AUTHORIZATION_FAILED
    );

    let mut outside = authority.connect(node.port_of("OUTSIDE"), None);
    outside
        .log_in("SCRAM-SHA-512".parse().unwrap(), "alice", PASSWORD)
        .unwrap();
    assert_eq!(
        outside.call(&MetadataRequest::default()).brokers[0].host,
        "example.test"
    );
    assert_eq!(
        outside
            .call(&SaslHandshakeRequest {
                mechanism: "PLAIN".into()
            })
            .mechanisms,
        ["SCRAM-SHA-512"]
    );
    let mut old = authority.connect_in(&[&rustls::version::TLS12], node.port_of("OUTSIDE"), None);
    assert!(
        std::io::Write::write_all(&mut old, b"hello")
            .unwrap_err()
            .to_string()
            .contains("ProtocolVersion")
    );
}

#[test]
fn a_flag_replaces_what_the_node_cannot_take_but_lifts_no_security() {
    let file = "node.id=1001\nlog.dirs=,\nlisteners=PLAINTEXT://127.0.0.1:0,PLAINTEXT://[::1]:0";
    let node = start(file, &[], &["--node-id", "2", "--data-dir", "three"]);
    assert_eq!(
        (node.brokers[0].0, node.dir().join("three").is_dir()),
        (BrokerId(2), true)
    );

    let mut secure = serve_file(&node.dir(), "listeners=SSL://127.0.0.1:0");
    Process::spawn(secure.args(["--listen", "127.0.0.1:0"])).assert_fails_with(&["TLS"]);
}

#[test]
fn every_mistake_is_named_with_its_line() {
    assert_refused(
        "log.retention.huors=1\nlog.dris=logs\n\nnum.partitions=many",
        &[
            ":2: ",
            "mean log.retention.hours?",
            ":3: ",
            "mean log.dir",
            ":5: num.partitions",
        ],
    );
    assert_refused("node.id=1000", &[":2: node.id", "999"]);
    assert_refused("node.id=1\nbroker.id=2", &[":3: broker.id", "node.id"]);
    assert_refused("listeners=127.0.0.1:0", &[":2: listeners", "NAME://HOST:PORT"]);
    assert_refused(
        "listeners=PLAINTEXT://127.0.0.1:0,PLAINTEXT://[::1]:0",
        &[":2: listeners", "--listen"],
    );
    assert_refused(
        "log.dirs=\"logs\"\nbroker.rack=a # b",
        &[":2: log.dirs: quotes", ":3: broker.rack"],
    );
}

#[test]
fn a_file_that_is_missing_is_named() {
    let dir = temp_dir();
    Process::spawn(&mut serve(dir.path(), 1, &["--config", "absent.conf"]))
        .assert_fails_with(&["absent.conf"]);
}
