//! `raudal user`, with its quotas.

use raudal::security::listener::SaslMechanism;
use serde_json::json;

use crate::support::*;

#[test]
fn a_user_is_created_changed_listed_and_deleted() {
    let node = Node::start(1, &[]);
    assert_eq!(node.run("user create ann", "first\n"), "Created user ann.\n");
    node.spawn("user create ann", "second\n")
        .assert_fails_with(&["user ann exists"]);
    assert_eq!(
        node.run("user list", ""),
        "USER  MECHANISMS                   ITERATIONS\nann   SCRAM-SHA-256,SCRAM-SHA-512  4096,4096\n"
    );
    let changed = node.run(
        "user set ann --mechanism scram-sha-512 --iterations 5000",
        "second",
    );
    assert_eq!(changed, "Changed the password of user ann.\n");
    let credentials = json!([{ "mechanism": "SCRAM-SHA-512", "iterations": 5000 }]);
    assert_eq!(
        node.run_json("user list"),
        [json!([{ "user": "ann", "credentials": credentials }])]
    );

    assert_eq!(node.run("user delete ann", ""), "Deleted user ann.\n");
    node.spawn("user delete ann", "")
        .assert_fails_with(&["there is no user ann"]);
    assert_eq!(
        node.run_json("user delete ann --if-exists"),
        [json!({ "user": "ann", "deleted": false })]
    );
}

#[test]
fn the_password_that_was_set_last_logs_in_however_its_file_was_saved() {
    let node = Node::with_sasl_and_acls(&[]);
    let dir = temp_dir();
    let password = " río ";
    let logs_in = |password| {
        SaslMechanism::WITH_PASSWORD
            .map(|it| node.connect_without_login().log_in(it, "ann", password).is_ok())
    };
    let path = dir.path().join("password");
    let utf16 = "\u{feff} río \r\n".encode_utf16();
    for saved in [
        " río ".into(),
        "\u{feff} río \r\n\r\n".into(),
        Vec::from_iter(utf16.flat_map(u16::to_le_bytes)),
    ] {
        std::fs::write(&path, saved).unwrap();
        node.run(&format!("user set ann --password-file {}", path.display()), "");
        assert_eq!(logs_in(password), [true; 3]);
    }
    node.run("user set ann --mechanism SCRAM-SHA-512", "other\n");
    assert_eq!(logs_in(password), [false; 3]);
    assert_eq!(
        logs_in("other"),
        SaslMechanism::WITH_PASSWORD.map(|it| it.name() != "SCRAM-SHA-256")
    );
}

#[test]
fn a_password_that_is_not_one_line_of_text_is_refused() {
    let node = Node::start(1, &[]);
    for (input, cause) in [
        (&b"\r\n"[..], "must not be empty"),
        (b"ann\nsecret\n", "more than one line"),
        (b"contrase\xf1a", "not UTF-8"),
        (&[b'x'; 2000], "more than 1024 bytes"),
    ] {
        node.spawn("user set ann", input).assert_fails_with(&[cause]);
    }
    node.spawn("user set ann --password-file missing.txt", "")
        .assert_fails_with(&["missing.txt"]);
    node.spawn("user set ann --iterations 100", "secret")
        .assert_fails_with(&["4096"]);
    assert_eq!(node.run_json("user list"), [json!([])]);
}

#[test]
fn quotas_are_set_listed_and_unset() {
    let node = Node::start(1, &[]);
    assert_eq!(
        node.run("user quota set ann --default-client-id --produce 1KiB/s", ""),
        "Set producer_byte_rate to 1024 for user ann with the default client-id.\n"
    );
    node.run("user quota set --client-id app --produce 1MB --fetch 2MB", "");
    node.run("user quota set --default-user --produce 5 --fetch 6", "");
    node.run("user quota unset --default-user --fetch", "");
    node.run(
        "user quota set --default-user --request-time 12.5% --mutations 3",
        "",
    );
    node.run("user quota set --ip 10.0.0.1 --connections 7", "");
    let expected = "\
        USER       CLIENT-ID  PRODUCE-BYTES/S  FETCH-BYTES/S  REQUEST-%  MUTATIONS/S  IP        CONNECTIONS/S\n\
        -          -          -                -              -          -            10.0.0.1  7\n\
        -          app        1000000          2000000        -          -            -         -\n\
        (default)  -          5                -              12.5       3            -         -\n\
        ann        (default)  1024             -              -          -            -         -\n";
    assert_eq!(node.run("user quota list", ""), expected);

    node.run("user quota unset --client-id app", "");
    node.run("user quota unset --default-user", "");
    node.run("user quota unset --ip 10.0.0.1", "");
    let expected = json!({
        "user": "ann", "default_user": false, "client_id": null, "default_client_id": true,
        "ip": null, "default_ip": false,
        "producer_byte_rate": 1024, "consumer_byte_rate": null, "request_percentage": null,
        "controller_mutation_rate": null, "connection_creation_rate": null,
    });
    assert_eq!(node.run_json("user quota list"), [json!([expected])]);
    node.spawn("user quota set ann --connections 1", "")
        .assert_fails_with(&["only for an ip"]);
    node.spawn("user quota set --produce 1", "")
        .assert_fails_with(&["--default-user"]);
    node.spawn("user quota set ann", "")
        .assert_fails_with(&["--produce"]);
    node.spawn("user quota set ann --fetch 0", "")
        .assert_fails_with(&["above 0"]);
}

#[test]
fn the_quota_command_sets_every_quota_of_every_entity() {
    let node = Node::start(1, &[]);
    let of_clients = "--produce 1KiB --fetch 2KiB --request-time 50 --mutations 4";
    let mut entities = vec![
        ("--ip ::1".to_owned(), "--connections 5"),
        ("--default-ip".to_owned(), "--connections 5"),
    ];
    for user in ["", "ann", "--default-user"] {
        for client_id in ["", "--client-id app", "--default-client-id"] {
            entities.push((format!("{user} {client_id}").trim().to_owned(), of_clients));
        }
    }
    entities.retain(|(entity, _)| !entity.is_empty());
    for (entity, rates) in &entities {
        node.run(&format!("quota set {entity} {rates}"), "");
    }
    let listed = node.run("quota list", "");
    assert_eq!(listed, node.run("user quota list", ""));
    let rows = Vec::from_iter(
        listed
            .lines()
            .map(|row| Vec::from_iter(row.split_whitespace()).join(" ")),
    );
    let count = |end| rows.iter().filter(|row| row.ends_with(end)).count();
    assert_eq!((count("1024 2048 50 4 - -"), count(" 5")), (8, 2), "{listed}");
    for (entity, _) in &entities {
        assert!(
            node.run(&format!("quota unset {entity}"), "")
                .starts_with("Unset ")
        );
    }
    assert_eq!(
        node.run("quota unset ann", ""),
        "There is no quota for user ann.\n"
    );
    assert_eq!(node.run_json("quota list"), [json!([])]);
}

#[test]
fn names_cannot_command_the_terminal() {
    let node = crate::admin_acls::node_with_acls();
    let name = "x\x1b[2J\u{9b}";
    let changes = [
        format!("user set {name}"),
        format!("user quota set {name} --client-id {name} --fetch 1"),
        format!("acl add -p {name} -g {name} -o read"),
    ];
    for command in changes
        .iter()
        .map(String::as_str)
        .chain(["user list", "user quota list", "acl list"])
    {
        for output in [
            node.run(command, "secret"),
            node.run(&format!("{command} --json"), "secret"),
        ] {
            assert!(
                output.contains("x\\u001b[2J\\u009b") && !output.contains(['\x1b', '\u{9b}']),
                "{output:?}"
            );
        }
    }
}
