//! `raudal serve --check`, and what DescribeConfigs tells of a node's configuration.

use std::fs;
use std::process::Command;

use raudal::protocol::wire::config_source::{DEFAULT, STATIC_BROKER};
use raudal::protocol::wire::*;

use crate::config_file::serve_file;
use crate::config_providers::PROVIDERS;
use crate::support::*;

/// Runs `--check`, expects it to pass, and returns its lines with single spaces.
#[track_caller]
pub fn checked(command: &mut Command) -> Vec<String> {
    let mut process = Process::spawn(command.arg("--check"));
    assert!(process.wait().success());
    let printed = String::from_utf8(process.stdout()).unwrap();
    let lines = printed
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
    lines.collect()
}

#[track_caller]
pub fn assert_has(printed: &[String], lines: &[&str]) {
    for line in lines {
        assert!(
            printed.iter().any(|found| found == line),
            "no {line} in {printed:#?}"
        );
    }
}

#[test]
fn check_prints_each_setting_with_its_source_and_writes_nothing() {
    let dir = temp_dir();
    let file =
        format!("log.retention.hours=1\nbroker.rack=old\nsuper.users=User:${{env:ADMIN_SECRET}}{PROVIDERS}");
    let mut command = serve_file(dir.path(), file);
    command
        .env("ADMIN_SECRET", "hunter2")
        .env("RAUDAL_NUM_PARTITIONS", "3")
        .env("RAUDAL_RACK", "new");
    let printed = checked(command.args([
        "--set",
        "log.roll.ms=1d",
        "--peers",
        "1@127.0.0.1:1,2@127.0.0.1:2",
    ]));
    assert_has(
        &printed,
        &[
            "log.retention.ms=3600000 (server.properties:1)",
            "num.partitions=3 (RAUDAL_NUM_PARTITIONS)",
            "log.roll.ms=86400000 (--set)",
            "--rack=new (RAUDAL_RACK)",
            "--shards=1 (command line)",
            "--fsync=always (default)",
            "listeners=PLAINTEXT://127.0.0.1:9092 (default)",
            "default.replication.factor=2 (default for this cluster)",
            "super.users=[hidden] (server.properties:3)",
        ],
    );
    assert!(
        !printed
            .iter()
            .any(|line| line.contains("hunter2") || line.contains("=old"))
    );
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
}

#[test]
fn check_reports_the_problems_of_every_source_at_once() {
    let dir = temp_dir();
    let file = "num.partition=1\nlog.dirs=,\nnode.id=x\nlisteners=SSL://127.0.0.1:1\nsuper.users=admin\n\
                controller.quorum.voters=1@a,2@b\nadvertised.listeners=SSL://0.0.0.0:1";
    let mut command = serve_file(dir.path(), file);
    command
        .env("RAUDAL_ACL", "true")
        .args(["--check", "--set", "log.roll.ms=soon"]);
    Process::spawn(&mut command).assert_fails_with(&[
        ":1: num.partition ",
        ":2: log.dirs",
        ":3: node.id",
        "SSL needs a certificate",
        ":5: super.users",
        ":6: controller.quorum.voters",
        "cannot connect to 0.0.0.0:1",
        "mean RAUDAL_ACLS?",
        "--set: log.roll.ms",
    ]);
}

#[test]
fn check_reports_every_problem_of_certificates_logins_and_ports_at_once() {
    let authority = CertificateAuthority::named("ca");
    let expired = authority.issue_with("old", |params| {
        params.not_after = rcgen::date_time_ymd(2001, 1, 1)
    });
    let file = format!(
        "listeners=A://127.0.0.1:1,B://127.0.0.1:1,C://127.0.0.1:2,D://127.0.0.1:2,E://127.0.0.1:port
         listener.security.protocol.map=A:SSL,B:SASL_SSL,C:SASL_PLAINTEXT,D:SSL,E:SSL
         advertised.listeners=A://0.0.0.0:1,B://localhost:0
         ssl.keystore.location=absent.jks
         ssl.truststore.location=absent.p12
         listener.name.a.ssl.client.auth=required
         listener.name.b.ssl.keystore.location=server.properties
         listener.name.b.ssl.principal.mapping.rules=none
         listener.name.b.sasl.enabled.mechanisms=GSSAPI
         listener.name.c.plain.sasl.jaas.config=broken
         listener.name.d.ssl.keystore.location={expired}
         principal.builder.class=com.example.Builder
         allow.everyone.if.no.acl.found=maybe"
    );
    let dir = temp_dir();
    let mut process =
        Process::spawn(serve_file(dir.path(), file).args(["--check", "--cluster-secret-file=absent.secret"]));
    process.assert_fails_with(&[
        "'port' is not a port",
        "of A and shard 0 of B overlap on port 1",
        "of C and shard 0 of D overlap on port 2",
        "cannot connect to 0.0.0.0:1",
        "cannot connect to localhost:0",
        ":4: ssl.keystore.location",
        ":5: ssl.truststore.location",
        ":7: listener.name.b.ssl.keystore",
        ":8: listener.name.b.ssl.principal",
        ":9: listener.name.b.sasl",
        ":10: listener.name.c.plain",
        "old.pem",
        ":12: principal.builder.class",
        ":13: allow.everyone",
        "absent.secret",
    ]);
}

#[test]
fn check_runs_beside_a_node_and_knows_whose_directory_it_is() {
    let node = Node::start(1, &[]);
    checked(&mut serve(&node.dir(), 1, &["--listen", &node.address()]));
    Process::spawn(&mut serve(&node.dir(), 1, &["--check", "--node-id", "2"]))
        .assert_fails_with(&["belongs to node 1"]);
}

#[test]
fn a_broker_describes_what_it_took_from_its_file_but_no_secret() {
    let listeners = "PLAINTEXT://127.0.0.1:0,CONTROLLER://127.0.0.1:9093";
    let file = format!(
        "listeners={listeners}\ncontroller.listener.names=CONTROLLER\nbroker.rack=north\nlog.retention.hours=2\n\
         num.io.threads=3\nsuper.users=User:${{env:ADMIN_SECRET}}{PROVIDERS}"
    );
    let node = Node::start_command(|dir| {
        let mut command = serve_file(dir, file);
        command.env("ADMIN_SECRET", "hunter2");
        command
    });
    let broker = (resource_type::BROKER, "1");
    let mut connection = node.connect();
    for (name, value) in [
        ("listeners", listeners),
        ("broker.rack", "north"),
        ("log.retention.hours", "2"),
    ] {
        connection.assert_setting(broker, name, value, STATIC_BROKER);
    }
    assert!(connection.described(broker, "num.io.threads").is_none());
    let secret = connection.described(broker, "super.users").unwrap();
    assert!(secret.is_sensitive && !format!("{secret:?}").contains("hunter2"));
}

#[test]
fn a_node_of_one_shard_without_a_rack_reports_none() {
    let mut node = Node::start(1, &[]);
    let mut connection = node.connect();
    assert_eq!(connection.call(&MetadataRequest::default()).brokers[0].rack, None);
    assert_eq!(
        connection.call(&DescribeClusterRequest::default()).brokers[0].rack,
        None
    );
    let rack = connection
        .described((resource_type::BROKER, "1"), "broker.rack")
        .unwrap();
    assert_eq!(
        (rack.value, rack.config_source, rack.is_sensitive),
        (None, DEFAULT, false)
    );

    node.stop(Stop::Terminate);
    node.start_again(1, &["--rack", "node-1"]);
    let brokers = node.connect().call(&MetadataRequest::default()).brokers;
    assert_eq!(brokers[0].rack.as_deref(), Some("node-1"));
}
