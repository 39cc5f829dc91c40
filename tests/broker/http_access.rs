//! Who gets to see the metrics and the dashboard: host names, TLS, logins and ACLs.

use std::io::Write;
use std::time::{Duration, Instant};

use raudal::client;
use raudal::protocol::wire::{FetchPartition, FetchRequest, FetchTopic};
use raudal::security::acl::{Operation, ResourceType};
use raudal::security::listener::SaslMechanism;
use serde_json::Value;

use crate::support::*;

const PROTECTED_PATHS: [&str; 8] = [
    "/",
    "/live.js",
    "/metrics",
    "/dashboard/live",
    "/dashboard/cluster",
    "/dashboard/doctor",
    "/dashboard/groups",
    "/dashboard/topics",
];
const DESCRIBE_CLUSTER: (Operation, ResourceType, &str) =
    (Operation::Describe, ResourceType::Cluster, "kafka-cluster");

fn get_securely(
    node: &Node,
    authority: &CertificateAuthority,
    own: Option<&str>,
    path: &str,
    headers: &[&str],
) -> Reply {
    let session = authority.session(rustls::ALL_VERSIONS, own);
    Reply::to_get(
        rustls::StreamOwned::new(session, node.connect_to_http()),
        path,
        headers,
    )
}

/// Waits for the dashboard's doctor run, which must succeed, and returns its report.
fn report(get: impl Fn(&str) -> Reply) -> Value {
    let answer = wait_for("doctor", || {
        std::thread::sleep(Duration::from_millis(100));
        Some(get("/dashboard/doctor").json()).filter(|it| !it["age_seconds"].is_null())
    });
    assert_eq!(answer["error"], Value::Null);
    answer["report"].clone()
}

#[test]
fn without_a_login_only_the_nodes_own_names_are_answered() {
    let node = Node::start(
        1,
        &[
            "--http",
            "127.0.0.1:0",
            "--http-hosts",
            "broker.example,other.example",
        ],
    );
    let status = |path, host| Reply::to_get(node.connect_to_http(), path, &[&format!("Host: {host}")]).status;
    for host in ["localhost:8092", "127.0.0.1", "[::1]:8092", "Other.Example.:80"] {
        assert_eq!(
            ["/", "/metrics"].map(|path| status(path, host)),
            [200; 2],
            "{host}"
        );
    }
    for host in [
        "rebound.example",
        "localhost.rebound.example",
        "127.0.0.1.rebound.example:8092",
        "",
    ] {
        assert_eq!(PROTECTED_PATHS.map(|path| status(path, host)), [403; 8], "{host}");
        assert_eq!(status("/ready", host), 200);
    }
    let head = node.get("/").head;
    assert!(
        head.contains("default-src 'none'") && head.contains("nosniff") && !head.contains("unsafe"),
        "{head}"
    );
}

#[test]
fn acls_apply_to_an_anonymous_viewer_too() {
    let node = Node::start(1, &["--http", "127.0.0.1:0", "--acls"]);
    assert_eq!(PROTECTED_PATHS.map(|path| node.get(path).status), [403; 8]);
    let node = Node::start(1, &["--http", "127.0.0.1:0", "--acls", "--allow-without-acl"]);
    assert_eq!(node.get("/metrics").status, 200);
}

#[test]
fn a_viewer_needs_the_current_password_and_describe_on_the_cluster() {
    let node = Node::with_sasl_and_acls(&WITH_HTTP);
    let topic = node.topic(1, &[]);
    let mut admin = node.connect();
    admin.set_password("vera", PASSWORD);
    let get =
        |path: &str, login: &str| Reply::to_get(node.connect_to_http(), path, &["Host: any.example", login]);
    let vera = basic("vera", PASSWORD);
    let wrong = basic("vera", "wrong");
    assert_eq!(PROTECTED_PATHS.map(|path| node.get(path).status), [401; 8]);
    assert!(node.get("/").head.contains("www-authenticate: Basic"));
    assert_eq!(["/health", "/ready"].map(|path| node.get(path).status), [200; 2]);
    assert_eq!(PROTECTED_PATHS.map(|path| get(path, &vera).status), [403; 8]);
    admin.set_acls([acl("vera", DESCRIBE_CLUSTER)]);
    assert!(get("/metrics", &vera).body.contains(&topic.name));

    let start = Instant::now();
    for login in [
        &wrong,
        &basic("nobody", PASSWORD),
        "Authorization: Basic !",
        "Authorization: Bearer dmVyYQ==",
    ] {
        assert_eq!(get("/metrics", login).status, 401, "{login}");
    }
    assert!(
        start.elapsed() >= Duration::from_millis(500),
        "wrong passwords are not slowed down"
    );
    node.wait_for_log("refused an HTTP login");
    assert!(!node.process.stderr().contains(PASSWORD));

    // The doctor runs with each viewer's own permissions, and sees nothing more.
    let examined = |login: &str| {
        report(|path| get(path, login))["examined"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    assert!(examined(&basic(ADMIN, PASSWORD)).contains("1 topic"));
    assert_eq!(get("/dashboard/doctor", &vera).json()["report"], Value::Null);

    assert!(
        node.connect_without_login()
            .log_in(SaslMechanism::Plain, "vera", "wrong")
            .is_err()
    );
    wait_for("the failure to be counted", || {
        get("/metrics", &vera)
            .body
            .contains("raudal_failed_authentications_total{shard=\"0\"} 1")
            .then_some(())
    });
    admin.set_password("vera", "changed");
    assert_eq!(
        [vera, basic("vera", "changed")].map(|login| get("/metrics", &login).status),
        [401, 200]
    );
}

#[test]
fn doctor_samples_only_what_the_viewer_may_read_and_no_client_escapes_the_metrics_by_its_name() {
    let node = Node::with_sasl_and_acls(&WITH_HTTP);
    let mut open = node.new_partition(&[("cleanup.policy", "compact")]);
    open.put(
        0,
        &Vec::from_iter((0..1500).map(|key| format!("{key}=v"))).join(" "),
    );
    node.new_partition(&[]).put(0, "k=secret");
    let mut admin = node.connect();
    admin.set_password("vera", PASSWORD);
    let rights = [
        DESCRIBE_CLUSTER,
        (Operation::Describe, ResourceType::Topic, "*"),
        (Operation::DescribeConfigs, ResourceType::Topic, "*"),
        (Operation::Read, ResourceType::Topic, &open.topic.name),
    ];
    admin.set_acls(rights.map(|right| acl("vera", right)));
    let get = |path: &str| Reply::to_get(node.connect_to_http(), path, &[&basic("vera", PASSWORD)]);

    let report = report(get);
    let mut findings = report["findings"].as_array().unwrap().iter();
    assert!(findings.any(|it| it["id"] == "keys-never-repeat"), "{report}");
    let mut unchecked = report["unchecked"].as_array().unwrap().iter();
    let samples = unchecked.find(|it| it["what"] == "samples of batches").unwrap();
    assert!(samples["cause"] == "denied" && samples["count"] == 1, "{report}");
    let has_fetched = |count: u32| {
        let series = format!("raudal_fetched_records_total{{shard=\"0\"}} {count}.0\n");
        complete_reply(|| get("/metrics")).body.contains(&series)
    };
    assert!(has_fetched(0));

    let options = client::Options {
        client_id: "raudal-dashboard".to_owned(),
        ..Default::default()
    };
    let mut namesake =
        client::Connection::open(&format!("127.0.0.1:{}", node.brokers[0].1), &options).unwrap();
    let partitions = vec![FetchPartition {
        partition_max_bytes: 1 << 20,
        ..Default::default()
    }];
    let topics = vec![FetchTopic {
        topic_id: open.topic.id,
        partitions,
        ..Default::default()
    }];
    let request = FetchRequest {
        topics,
        ..Default::default()
    };
    namesake.call(&request).unwrap();
    wait_for("the fetch to be counted", || has_fetched(1500).then_some(()));
}

#[test]
fn with_a_certificate_the_login_is_only_over_tls_and_probes_stay_plain() {
    let authority = CertificateAuthority::named("ca");
    let own = authority.issue("node");
    let password = authority.write("password", PASSWORD);
    let listening = ["--listener", "SASL_SSL://127.0.0.1:0", "--tls-cert", &own];
    let users = ["--superuser", ADMIN, "--superuser-password-file", &password];
    let node = Node::start(1, &[&listening[..], &users, &WITH_HTTP].concat());
    let admin = basic(ADMIN, PASSWORD);
    let plain = Reply::to_get(node.connect_to_http(), "/metrics", &["Host: localhost:1", &admin]);
    assert!(
        plain.status == 307 && plain.head.contains("location: https://localhost:1/metrics"),
        "{plain:?}"
    );
    assert_eq!(node.get("/ready").status, 200);

    node.connect_to_http().write_all(b"\x16 is no handshake").unwrap();
    let get = |path: &str, headers: &[&str]| get_securely(&node, &authority, None, path, headers);
    assert_eq!(
        [
            get("/", &[]).status,
            get("/", &[&admin]).status,
            get("/ready", &[]).status
        ],
        [401, 200, 200]
    );
    assert_eq!(
        report(|path| get(path, &[&admin]))["unchecked"],
        serde_json::json!([])
    );
}

#[test]
fn under_mutual_tls_a_certificate_is_the_login() {
    let authority = CertificateAuthority::named("ca");
    let [own, vera, other] = ["node", "vera", "other"].map(|name| authority.issue(name));
    let ca = authority.ca();
    let tls = [
        "--tls-cert",
        &own,
        "--tls-ca",
        &ca,
        "--tls-client-auth",
        "required",
    ];
    let acl_flags = [
        "--acls",
        "--superuser",
        "node",
        "--tls-name-rules",
        "RULE:^CN=(\\w+),.*/$1/",
    ];
    let node = Node::start(
        1,
        &[
            &["--listener", "SSL://127.0.0.1:0"][..],
            &tls,
            &acl_flags,
            &WITH_HTTP,
        ]
        .concat(),
    );
    let mut admin = authority.connect(node.brokers[0].1, Some(&own));
    admin.set_acls([acl("vera", DESCRIBE_CLUSTER)]);
    admin.set_password("vera", PASSWORD);

    let status = |own, headers: &[&str]| get_securely(&node, &authority, own, "/metrics", headers).status;
    assert_eq!(
        [Some(&*vera), Some(&*other), None].map(|own| status(own, &[])),
        [200, 403, 403]
    );
    // No Kafka listener accepts a password, so the HTTP port does not either.
    assert_eq!(status(None, &[&basic("vera", PASSWORD)]), 403);
    assert_eq!(
        report(|path| get_securely(&node, &authority, Some(&vera), path, &[]))["unchecked"],
        serde_json::json!([])
    );
}

#[test]
fn silent_connections_do_not_keep_a_probe_out() {
    let node = Node::start(1, &WITH_HTTP);
    let _silent = Vec::from_iter(
        (0..2 * raudal::runtime::limits::MAX_HTTP_CONNECTIONS).map(|_| node.connect_to_http()),
    );
    assert_eq!(
        [node.get("/health").status, node.get("/metrics").status],
        [200, 200]
    );
}
