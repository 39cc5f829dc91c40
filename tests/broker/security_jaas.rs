//! The PLAIN users that `sasl.jaas.config` or a JAAS file names.

use std::path::Path;
use std::process::Command;

use raudal::protocol::wire::*;
use raudal::security::listener::SaslMechanism;

use crate::support::*;

const MODULE: &str = "org.apache.kafka.common.security.plain.PlainLoginModule required";

/// Returns the command for a node with the SASL listeners IN and OUT. With `jaas_file`, `KAFKA_OPTS` names a file with
/// that text.
fn serve_with_jaas(dir: &Path, lines: &str, jaas_file: Option<&str>) -> Command {
    let file = dir.join("server.properties");
    std::fs::write(
        &file,
        format!("connection.failed.authentication.delay.ms=0\n{lines}"),
    )
    .unwrap();
    let listeners = [
        "--listen=127.0.0.1:0",
        "--listener=IN:SASL_PLAINTEXT://127.0.0.1:0,OUT:SASL_PLAINTEXT://127.0.0.1:0",
    ];
    let mut command = serve(&dir.join("data"), 1, &[listeners, WITH_HTTP].concat());
    command.arg("--config").arg(file);
    if let Some(text) = jaas_file {
        let path = dir.join("jaas.conf");
        std::fs::write(&path, text).unwrap();
        let flags = format!(
            "-Xmx1g -Djava.security.auth.login.config={} -Dword=given",
            path.display()
        );
        command.env("KAFKA_OPTS", flags);
    }
    command
}

fn start(lines: &str, jaas_file: Option<&str>) -> Node {
    Node::start_command(|dir| serve_with_jaas(dir, lines, jaas_file))
}

fn log_in(node: &Node, listener: &str, user: &str, password: &str) -> Result<(), SaslAuthenticateResponse> {
    let mut connection = Connection::open(node.port_of(listener));
    connection.log_in(SaslMechanism::Plain, user, password)?;
    assert_eq!(connection.call(&MetadataRequest::default()).brokers.len(), 1);
    Ok(())
}

#[test]
fn a_listeners_users_log_in_there_and_nowhere_else_and_no_password_is_shown() {
    let node = start(
        &format!(
            r#"listener.name.in.plain.sasl.jaas.config={MODULE} \
                 username="broker" password="hunter2-own" \
                 user_ann="hunter2 #;\\"ñ" user_bo-b.c='hunter2-b' user_open="";"#
        ),
        None,
    );
    log_in(&node, "IN", "ann", "hunter2 #;\"ñ").unwrap();
    // This is what a Java client sends if its own file has the same password in UTF-8.
    log_in(&node, "IN", "ann", "hunter2 #;\"Ã±").unwrap();
    log_in(&node, "IN", "bo-b.c", "hunter2-b").unwrap();
    let unknown = log_in(&node, "IN", "nobody", "hunter2-b").unwrap_err();
    for (listener, user, password) in [
        ("IN", "ann", "hunter2-b"),
        ("IN", "broker", "hunter2-own"),
        ("IN", "open", ""),
        ("OUT", "bo-b.c", "hunter2-b"),
    ] {
        assert_eq!(
            log_in(&node, listener, user, password),
            Err(unknown.clone()),
            "{user}"
        );
    }
    let status =
        |password| Reply::to_get(node.connect_to_http(), "/metrics", &[&basic("bo-b.c", password)]).status;
    assert_eq!(["hunter2-b", "wrong"].map(status), [200, 401]);

    let described = node.connect().call(&DescribeConfigsRequest {
        resources: vec![ConfigResource {
            resource_type: 4,
            resource_name: "1".into(),
            configuration_keys: None,
        }],
        include_synonyms: true,
        ..Default::default()
    });
    let shown = format!("{described:?} {}", node.process.stderr());
    assert!(shown.contains("num.partitions") && !shown.contains("hunter2"));
}

#[test]
fn a_jaas_password_replaces_a_stored_one_for_plain_on_its_listener_only() {
    let node = start(
        &format!("listener.name.in.plain.sasl.jaas.config={MODULE} user_ann=\"in-file\";"),
        None,
    );
    for user in ["ann", "bob"] {
        node.connect().set_password(user, "stored");
    }
    log_in(&node, "IN", "ann", "in-file").unwrap();
    log_in(&node, "IN", "ann", "stored").unwrap_err();
    log_in(&node, "IN", "bob", "stored").unwrap();
    log_in(&node, "OUT", "ann", "stored").unwrap();
}

#[test]
fn a_setting_without_a_prefix_applies_to_every_listener() {
    let node = start(&format!("sasl.jaas.config={MODULE} user_ann=\"word\";"), None);
    log_in(&node, "IN", "ann", "word").unwrap();
    log_in(&node, "OUT", "ann", "word").unwrap();
}

#[test]
fn a_listener_takes_its_setting_or_its_section_of_the_file_or_the_common_section() {
    let file = format!(
        "\u{feff}// The brokers' users.\r
         KafkaServer {{\r
           org.apache.kafka.common.security.scram.ScramLoginModule required user_scram=\"word\";\r
           {MODULE} /* user_gone=\"word\" */\r
             user_common=\"word\" user_late=\"a-${{word}}\";  \r
         }};\r
         in.KafkaServer {{ {MODULE} user_section=\"word\"; }};\r
         Client {{ org.apache.zookeeper.server.auth.DigestLoginModule required user_client=\"word\"; }};"
    );
    let users_of = |node: &Node, listener| {
        let mut users = vec!["scram", "gone", "common", "section", "client", "setting"];
        users.retain(|user| log_in(node, listener, user, "word").is_ok());
        users
    };
    let node = start("", Some(&file));
    assert_eq!(
        [users_of(&node, "IN"), users_of(&node, "OUT")],
        [["section"], ["common"]]
    );
    log_in(&node, "OUT", "late", "a-given").unwrap();
    let setting = format!("listener.name.in.plain.sasl.jaas.config={MODULE} user_setting=\"word\";");
    assert_eq!(users_of(&start(&setting, Some(&file)), "IN"), ["setting"]);
}

#[test]
fn a_jaas_configuration_that_cannot_be_used_stops_the_start_and_is_not_quoted() {
    let setting = |value: &str| (format!("listener.name.in.plain.sasl.jaas.config={value}"), None);
    let file = |entry: &str| (String::new(), Some(format!("KafkaServer {{\n{entry}\n}};")));
    for ((lines, jaas_file), cause) in [
        (
            setting(&format!("{MODULE} user_ann=\"hunter2;")),
            "a quote is not closed",
        ),
        (
            setting(&format!("{MODULE} user_ann=hunter2; user_bob=hunter2;")),
            "one semicolon",
        ),
        (
            setting("com.example.LdapLoginModule required password=hunter2;"),
            "cannot run Java code",
        ),
        (
            file(&format!("{MODULE} user_ann \"hunter2\";")),
            "jaas.conf:2: expected",
        ),
        (file(&format!("{MODULE} user_ann=\"${{hunter2}}\";")), "no -DNAME"),
        (
            file("com.example.LdapLoginModule required password=hunter2;"),
            "cannot run Java code",
        ),
    ] {
        let dir = temp_dir();
        let mut process = Process::spawn(&mut serve_with_jaas(dir.path(), &lines, jaas_file.as_deref()));
        process.assert_fails_with(&[cause]);
        assert!(!process.stderr().contains("hunter2"));
    }
}
