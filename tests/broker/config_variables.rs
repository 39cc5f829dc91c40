//! The variables of Kafka's image, and `RAUDAL_*` variables that are misspelt.

use std::fs;

use raudal::protocol::wire::*;

use crate::config_check::{assert_has, checked};
use crate::config_file::{serve_file, setting, start};
use crate::support::*;

/// The defaults that an image gives in its file.
const IMAGE_FILE: &str =
    "log.dirs=data\nlisteners=PLAINTEXT://0.0.0.0:9092\nadvertised.listeners=PLAINTEXT://localhost:9092";
const ON: (&str, &str) = ("RAUDAL_KAFKA_ENV", "true");

/// Returns what `--check` prints for the image's file and these variables.
fn in_force(variables: &[(&str, &str)]) -> Vec<String> {
    checked(
        serve_file(temp_dir().path(), IMAGE_FILE)
            .envs([ON])
            .envs(variables.iter().copied()),
    )
}

fn cluster_id(node: &Node) -> String {
    node.connect().call(&DescribeClusterRequest::default()).cluster_id
}

#[test]
fn the_variables_of_a_compose_file_start_a_node() {
    let variables = [
        ON,
        ("CLUSTER_ID", "4L6g3nShT-eMCtK--X86sw"),
        ("KAFKA_NODE_ID", "3"),
        ("KAFKA_PROCESS_ROLES", "broker,controller"),
        (
            "KAFKA_LISTENERS",
            "PLAINTEXT://127.0.0.1:0,CONTROLLER://:9094,PLAINTEXT_HOST://127.0.0.1:0",
        ),
        (
            "KAFKA_LISTENER_SECURITY_PROTOCOL_MAP",
            "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,PLAINTEXT_HOST:PLAINTEXT",
        ),
        ("KAFKA_INTER_BROKER_LISTENER_NAME", "PLAINTEXT"),
        ("KAFKA_CONTROLLER_LISTENER_NAMES", "CONTROLLER"),
        ("KAFKA_CONTROLLER_QUORUM_VOTERS", "3@0.0.0.0:9094"),
        ("KAFKA_LOG_DIR", "logs"),
        ("KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR", "1"),
        ("KAFKA_LOG_FLUSH_INTERVAL_MESSAGES", "9223372036854775807"),
        ("KAFKA_LOG_RETENTION_HOURS", "-1"),
        ("KAFKA_NUM_PARTITIONS", "2"),
        ("KAFKA_HEAP_OPTS", "-Xmx1G"),
        ("KAFKA_JMX_PORT", "9101"),
        ("KAFKA_LOG4J_ROOT_LOGLEVEL", "WARN"),
        ("KAFKA_PORT", "tcp://127.0.0.1:9092"),
        ("KAFKA_PORT_9092_TCP_ADDR", "127.0.0.1"),
        ("KAFKA_SERVICE_HOST", "127.0.0.1"),
        ("RAUDAL_PORT", "tcp://127.0.0.1:9092"),
        ("RAUDAL_HTTP_SERVICE_PORT", "8092"),
        ("RAUDAL_NUM_PARTITIONS", "5"),
    ];
    let node = Node::start_command(|dir| {
        let mut command = serve_file(dir, IMAGE_FILE);
        command.envs(variables);
        command
    });
    assert_eq!(cluster_id(&node), "4L6g3nShT-eMCtK--X86sw");
    assert!(node.dir().join("logs").is_dir());
    assert_eq!(
        ["log.retention.ms", "num.partitions"].map(|name| setting(&node, name)),
        ["-1", "5"]
    );
    let broker = node.connect().call(&MetadataRequest::default()).brokers.remove(0);
    assert_eq!((broker.node_id.0, broker.port), (3, node.brokers[0].1.into()));
    let log = node.process.stderr();
    assert!(
        log.contains("uses: KAFKA_HEAP_OPTS, KAFKA_JMX_PORT, KAFKA_LOG4J_ROOT_LOGLEVEL\n"),
        "{log}"
    );
    assert!(!log.contains("RAUDAL_"), "{log}");
}

#[test]
fn names_and_listeners_follow_the_rules_of_kafkas_image() {
    let secrets = temp_dir();
    let password = secrets.path().join("password");
    fs::write(&password, "hunter2\r\n").unwrap();
    let printed = in_force(&[
        ("KAFKA_SSL_KEY_CREDENTIALS", password.to_str().unwrap()),
        ("KAFKA_ADVERTISED_LISTENERS", "A_B://[::1]:1,C-D://localhost:2"),
        (
            "KAFKA_LISTENER_SECURITY_PROTOCOL_MAP",
            "A_B:PLAINTEXT,\\\n  C-D:PLAINTEXT",
        ),
        ("KAFKA_LISTENER_NAME_A__B_SSL_CLIENT_AUTH", "none"),
        ("KAFKA_LISTENER_NAME_C___D_SSL_CLIENT_AUTH", "none"),
        ("KAFKA_SSL_TRUSTSTORE_FILENAME", "ca.jks"),
        ("KAFKA_LOG_DIRS", ""),
    ]);
    assert_has(
        &printed,
        &[
            "listeners=A_B://0.0.0.0:1,C-D://0.0.0.0:2 (KAFKA_ADVERTISED_LISTENERS)",
            "listener.name.a_b.ssl.client.auth=none (KAFKA_LISTENER_NAME_A__B_SSL_CLIENT_AUTH)",
            "listener.name.c-d.ssl.client.auth=none (KAFKA_LISTENER_NAME_C___D_SSL_CLIENT_AUTH)",
            "ssl.truststore.location=/etc/kafka/secrets/ca.jks (KAFKA_SSL_TRUSTSTORE_FILENAME)",
            "ssl.key.password=[hidden] (KAFKA_SSL_KEY_CREDENTIALS)",
            "log.dirs=data (server.properties:1)",
        ],
    );
}

#[test]
fn a_mounted_files_advertised_listeners_outlast_the_variable_for_listeners() {
    for file in [
        "advertised.listeners=PLAINTEXT://localhost:7",
        "advertised.listeners=PLAINTEXT://example.test:7\nlisteners=PLAINTEXT://:1",
    ] {
        let dir = temp_dir();
        let printed = checked(serve_file(dir.path(), file).envs([ON, ("KAFKA_LISTENERS", "PLAINTEXT://:2")]));
        assert_has(
            &printed,
            &[&format!("{} (server.properties:1)", file.lines().next().unwrap())],
        );
    }
}

#[test]
fn a_variable_that_cannot_work_is_named() {
    for (name, value, cause) in [
        ("KAFKA_NUM_PARTITION", "1", "mean num.partitions?"),
        ("KAFKA_CFG_NODE_ID", "1", "Bitnami"),
        ("KAFKA_SSL_KEY_CREDENTIALS", "absent", "/etc/kafka/secrets/absent"),
        ("RAUDAL_DATADIR", "data", "mean RAUDAL_DATA_DIR?"),
        (
            "RAUDAL_LOG_RETENTION_HOURS",
            "1",
            "RAUDAL_SET=log.retention.hours=",
        ),
    ] {
        let dir = temp_dir();
        let variables = [
            ON,
            ("KAFKA_ADVERTISED_LISTENERS", "SSL://localhost:1"),
            (name, value),
        ];
        Process::spawn(serve_file(dir.path(), "").envs(variables)).assert_fails_with(&[name, cause]);
    }
}

#[test]
fn variables_that_are_not_read_are_named_unless_they_are_for_other_programs() {
    let variables = [
        ("KAFKA_NUM_PARTITIONS", "2"),
        ("RAUDAL_DATA", "data"),
        ("KAFKA_HOME", "/opt/kafka"),
        ("RAUDAL_BIN", "raudal"),
        ("RAUDAL_TEST_SEED", "1"),
        ("RAUDAL_BOOTSTRAP", "127.0.0.1:1"),
        ("RAUDAL_SASL_PASSWORD", "hunter2"),
    ];
    let node = start("", &variables, &[]);
    assert_eq!(setting(&node, "num.partitions"), "1");
    let log = node.process.stderr();
    assert!(log.contains("KAFKA_NUM_PARTITIONS, since --kafka-env") && log.contains("mean RAUDAL_DATA_DIR?"));
    assert!(
        variables[2..].iter().all(|(name, _)| !log.contains(name)),
        "{log}"
    );

    let mut client = Process::spawn(raudal().args(["completions", "bash"]).env("RAUDAL_BOOTSRAP", "a"));
    assert!(client.wait().success() && client.stderr().contains("mean RAUDAL_BOOTSTRAP?"));
}

#[test]
fn a_cluster_id_may_be_any_text_and_must_match_the_stored_one() {
    // The first id has spare bits in its last character, which Java passes over. The second is hashed.
    let spare_bits = in_force(&[("CLUSTER_ID", "MkU3OEVBNTcwNTJENDM2Qk")]);
    assert_has(&spare_bits, &["cluster.id=MkU3OEVBNTcwNTJENDM2Qg (CLUSTER_ID)"]);
    let mut node = Node::start(1, &["--cluster-id", "abc"]);
    assert_eq!(cluster_id(&node), "ungWv48Bz-pBQUDeXa4iIw");
    node.stop(Stop::Terminate);
    let stored = fs::read(node.dir().join("meta.properties")).unwrap();
    for flags in [
        &["--cluster-id", "other"][..],
        &["--cluster-id", "other", "--check"],
    ] {
        Process::spawn(&mut serve(&node.dir(), 1, flags))
            .assert_fails_with(&["cluster ungWv48Bz-pBQUDeXa4iIw"]);
    }
    assert_eq!(fs::read(node.dir().join("meta.properties")).unwrap(), stored);
    node.start_again(1, &["--cluster-id", "abc"]);
}
