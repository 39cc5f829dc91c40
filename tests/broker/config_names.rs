//! Which of Kafka's and its vendors' settings start a node, and at which values.

use raudal::config::Settings;
use raudal::protocol::wire::resource_type;

use crate::config_file::{assert_refused, setting, start};

/// Kafka's own declaration: the name, the type, the default, the lowest and the highest value.
fn kafka_settings() -> impl Iterator<Item = [&'static str; 5]> {
    let rows = include_str!("../../src/config/file/kafka_settings.tsv").lines();
    rows.map(|row| row.split('\t').collect::<Vec<_>>().try_into().unwrap())
}

#[test]
fn every_kafka_setting_at_its_default_is_honoured_or_listed_as_ignored() {
    let written: Vec<_> = kafka_settings()
        .filter(|[_, _, default, ..]| *default != "null")
        .collect();
    assert!(written.len() > 200);
    let file: String = written
        .iter()
        .map(|[name, _, default, ..]| format!("{name}={default}\n"))
        .collect();
    let node = start(file, &[], &["--data-dir", "data", "--listen", "127.0.0.1:0"]);
    let log = node.process.stderr();
    let warning = log.lines().find(|line| line.contains("ignoring")).unwrap();
    let ignored: Vec<_> = warning.split([' ', ',']).collect();
    let mut connection = node.connect();
    for [name, _, default, ..] in written {
        let is_described = connection.described((resource_type::BROKER, "1"), name).is_some();
        let is_replaced_by_flag = name == "log.dir";
        assert!(
            is_described || ignored.contains(&name) || is_replaced_by_flag || default.is_empty(),
            "{name}"
        );
    }
    assert_eq!(setting(&node, "log.flush.scheduler.interval.ms"), "1000");
    assert_eq!(
        setting(&node, "log.cleaner.io.max.bytes.per.second"),
        i64::MAX.to_string()
    );
    assert_eq!(setting(&node, "offsets.topic.replication.factor"), "3");
}

#[test]
fn a_node_starts_with_the_lowest_and_with_the_highest_values_that_kafka_allows() {
    for bound in [3, 4] {
        let honoured = kafka_settings()
            .filter(|row| row[bound] != "null" && Settings::ALL.iter().any(|setting| setting.name == row[0]));
        let lines: Vec<_> = honoured.map(|row| format!("{}={}", row[0], row[bound])).collect();
        assert!(lines.len() > 50);
        // A node alone refuses to promise more than one copy.
        let file = lines.join("\n") + "\ndefault.replication.factor=1\nmin.insync.replicas=1";
        let log = start(file, &[], &[]).process.stderr();
        assert!(log.contains("socket.request.max.bytes: using 10"), "{log}");
    }
}

#[test]
fn a_value_that_only_kafka_allows_keeps_its_meaning() {
    let file =
        "connections.max.idle.ms=-1\nlog.retention.bytes=-5\nfetch.max.bytes=2147483647\nlog.roll.ms=0";
    let node = start(file, &[], &[]);
    let names = [
        "connections.max.idle.ms",
        "log.retention.bytes",
        "fetch.max.bytes",
        "log.roll.ms",
    ];
    assert_eq!(
        names.map(|name| setting(&node, name)),
        ["31536000000", "-1", "1048576000", "604800000"]
    );
    assert!(
        node.process
            .stderr()
            .contains(":3: fetch.max.bytes: using 1048576000")
    );
    assert_refused(
        "fetch.max.bytes=2147483648\nnum.partitions=0",
        &[":2: fetch.max.bytes", ":3: num.partitions"],
    );
}

#[test]
fn more_connections_than_the_host_can_open_are_lowered() {
    let node = start("max.connections=2147483646", &[], &[]);
    let lowered = setting(&node, "max.connections");
    assert!(
        node.process
            .stderr()
            .contains(&format!("using max.connections={lowered}, since"))
    );
}

#[test]
fn vendors_lines_are_listed_as_ignored_and_a_stray_line_only_by_its_place() {
    let names = [
        "confluent.balancer.enable",
        "confluent.metadata.topic.replication.factor",
        "cruise.control.metrics.topic",
        "rsm.config.storage.backend.class",
        "listener.name.gone.ssl.client.auth",
        "zookeeper.connect",
        "fetch.min.bytes",
    ];
    let file = format!(
        "MIIEvQIBADANBgkqhkiG9w0\n{}",
        names.map(|name| format!("{name}=1\n")).concat()
    );
    let log = start(file, &[], &[]).process.stderr();
    for name in names.iter().chain(&["server.properties:1"]) {
        assert!(log.contains(name), "{name}");
    }
    assert!(!log.contains("MIIE"));
}

#[test]
fn a_misspelt_name_stops_the_start_whatever_its_prefix() {
    for (name, meant) in [
        ("ssl.client.aut", "ssl.client.auth"),
        ("ssl.client.authentication", "ssl.client.auth"),
        ("listener.name.plaintext.ssl.cleint.auth", "ssl.client.auth"),
        ("listeners.name.plaintext.ssl.client.auth", "listener.name."),
        ("group.max.sise", "group.max.size"),
        ("log.retention.days", "log.retention.ms"),
        ("retention.ms", "log.retention.ms"),
        ("KAFKA_LOG_DIRS", "log.dirs"),
        ("raudal.journal.size", "raudal.journal.bytes"),
    ] {
        assert_refused(
            format!("{name}=1"),
            &[&format!(":2: {name} "), &format!("mean {meant}?")],
        );
    }
}

#[test]
fn set_takes_the_same_names_as_the_file() {
    let flags = [
        "--set",
        "broker.id=7",
        "--set",
        "log.dir=chosen",
        "--set",
        "num.io.threads=8",
    ];
    let variables = [(
        "RAUDAL_SET",
        "super.users=User:CN=a,O=b broker.rack=east,log.cleaner.enable=",
    )];
    let node = start(
        "node.id=3\nlog.dirs=unused\nlog.cleaner.enable=false",
        &variables,
        &flags,
    );
    assert_eq!(node.brokers[0].0.0, 7);
    assert!(node.dir().join("chosen").is_dir());
    assert_eq!(
        ["super.users", "broker.rack"].map(|name| setting(&node, name)),
        ["User:CN=a,O=b", "east"]
    );
    assert!(
        node.process
            .stderr()
            .contains("--set: ignoring what only Kafka uses: log.cleaner.enable, num.io.threads")
    );
}
