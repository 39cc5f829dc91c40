//! TLS for clients and between nodes: records, certificates as users, and new certificates without a restart.

use std::fs;
use std::io::{Read, Write};
use std::time::{Duration, SystemTime};

use raudal::protocol::wire::*;
use raudal::security::acl::{Operation, Permission, ResourceType};
use raudal::security::listener::SaslMechanism;

use crate::support::*;

fn start(authority: &CertificateAuthority, args: &[&str]) -> Node {
    let own = [
        "--listen",
        "127.0.0.1:0",
        "--listener",
        "SSL://127.0.0.1:0",
        "--tls-cert",
        &authority.issue("node"),
    ];
    Node::start(1, &[&own, args].concat())
}

/// Returns the error that a client gets in place of its first response, if there is one.
fn refusal(mut connection: Connection) -> Option<String> {
    let sent = connection.write_all(&frame(&ApiVersionsRequest::default(), 0, 1, &[]));
    sent.and_then(|()| connection.read_exact(&mut [0]))
        .err()
        .map(|error| error.to_string())
}

#[test]
fn records_of_every_size_pass_through_both_versions_of_tls_and_never_by_sendfile() {
    let authority = CertificateAuthority::named("ca");
    let mut node = start(&authority, &["--max-message-bytes", "8MiB"]);
    for version in rustls::ALL_VERSIONS {
        let connection = authority.connect_in(&[version], node.port_of("SSL"), None);
        let mut partition = connection.for_partition(&node.topic(1, &[]), 0);
        let sent = [1, 16_300, 16_400, 65_536, 5 * MIB, 10].map(bulky_batch);
        sent.iter()
            .for_each(|batch| partition.send_produce(12, -1, batch));
        assert_eq!(
            [(); 6].map(|()| partition.receive_produce().base_offset.0),
            [0, 1, 2, 3, 4, 5]
        );
        assert_eq!(values(&partition.read_all()), values(&sent.concat()));
    }
    node.stop(Stop::Terminate);
    assert_eq!(node.total("sendfile_bytes"), 0);
}

#[test]
fn a_client_of_the_wrong_kind_or_a_damaged_record_ends_only_its_own_connection() {
    let authority = CertificateAuthority::named("ca");
    let node = start(&authority, &["--set", "raudal.handshake.timeout.ms=1500"]);
    let port = node.port_of("SSL");
    let mut silent = Connection::open(port);
    let mut sound = authority.connect(port, None);
    let mut damaging = authority.connect(port, None);
    [&mut sound, &mut damaging]
        .into_iter()
        .for_each(Connection::assert_serves);
    let mut plain = Connection::open(port);
    plain.send(0, &ApiVersionsRequest::default(), &[]);
    node.wait_for_log("its TLS handshake failed");
    assert!(refusal(authority.connect(node.port_of("PLAINTEXT"), None)).is_some());
    damaging
        .stream
        .write_all(&[&[23, 3, 3, 0, 32][..], &[0; 32]].concat())
        .unwrap();
    assert!(refusal(damaging).is_some());
    silent.assert_closed("no handshake");
    sound.assert_serves();
}

#[test]
fn a_certificate_is_required_and_its_subject_is_the_user() {
    let authority = CertificateAuthority::named("ca");
    let other = CertificateAuthority::named("other");
    for (rules, user) in [
        ("DEFAULT", "CN=Alice,O=Test"),
        ("RULE:CN=([^,]*),.*/$1/L", "alice"),
    ] {
        let args = [
            "--tls-ca",
            &authority.ca(),
            "--tls-name-rules",
            rules,
            "--acls",
            "--superuser",
            "ANONYMOUS",
        ];
        let node = start(&authority, &args);
        let port = node.port_of("SSL");
        let topic = node.topic(1, &[]);
        assert!(
            refusal(authority.connect(port, None))
                .unwrap()
                .contains("CertificateRequired")
        );
        assert!(
            refusal(authority.connect(port, Some(&other.issue("Alice"))))
                .unwrap()
                .contains("UnknownCA")
        );
        node.connect()
            .set_acls([acl(user, (Operation::Write, ResourceType::Topic, &topic.name))]);
        let produce = |name| {
            authority
                .connect(port, Some(&authority.issue(name)))
                .for_partition(&topic, 0)
                .produce(&batch(&["a"]))
        };
        assert_eq!(
            [produce("Alice"), produce("Bob")],
            [Ok(0), Err(ErrorCode::TOPIC_AUTHORIZATION_FAILED)]
        );
    }
}

#[test]
fn a_denial_that_names_a_subject_as_kafka_does_applies() {
    let authority = CertificateAuthority::named("ca");
    let args = ["--tls-ca", &authority.ca(), "--acls", "--superuser", "ANONYMOUS"];
    let node = start(&authority, &args);
    let topic = node.topic(1, &[]);
    let serial_number = rcgen::DnType::CustomDnType(vec![2, 5, 4, 5]);
    let write = |user| acl(user, (Operation::Write, ResourceType::Topic, &topic.name));
    let denial = NewAcl {
        permission_type: Permission::Deny.code(),
        ..write(r"2.5.4.5=#0c0137,CN=a\=b\#c,O=Test")
    };
    node.connect().set_acls([write("*"), denial]);
    let produce = |number: &str| {
        let own = authority.issue_with("a=b#c", |it| {
            it.distinguished_name.push(serial_number.clone(), number)
        });
        authority
            .connect(node.port_of("SSL"), Some(&own))
            .for_partition(&topic, 0)
            .produce(&batch(&["a"]))
    };
    assert_eq!(
        [produce("7"), produce("8")],
        [Err(ErrorCode::TOPIC_AUTHORIZATION_FAILED), Ok(0)]
    );
}

#[test]
fn a_client_without_a_requested_certificate_is_anonymous_and_sasl_names_its_own_user() {
    let authority = CertificateAuthority::named("ca");
    let ca = authority.ca();
    let password = authority.write("password", PASSWORD);
    let sasl = [
        "--listener",
        "SASL_SSL://127.0.0.1:0",
        "--superuser",
        ADMIN,
        "--superuser-password-file",
        &password,
    ];
    let node = start(
        &authority,
        &[
            &["--tls-ca", &ca, "--tls-client-auth", "requested", "--acls"][..],
            &sasl,
        ]
        .concat(),
    );
    let denied = authority
        .connect(node.port_of("SSL"), None)
        .create(new_topic(1, &[]));
    assert_eq!(denied.error_code, ErrorCode::TOPIC_AUTHORIZATION_FAILED);
    node.wait_for_log("User:ANONYMOUS");
    let mut admin = authority.connect(node.port_of("SASL_SSL"), None);
    admin.log_in(SaslMechanism::Plain, ADMIN, PASSWORD).unwrap();
    assert_eq!(admin.create(new_topic(1, &[])).error_code, ErrorCode::NONE);
}

#[test]
fn a_new_certificate_is_taken_up_and_a_broken_one_is_not() {
    let old = CertificateAuthority::named("old");
    let new = CertificateAuthority::named("new");
    let node = start(&old, &[]);
    let port = node.port_of("SSL");
    let mut earlier = old.connect(node.port_of("SSL"), None);
    earlier.assert_serves();
    old.write("node.pem", fs::read(new.ca()).unwrap());
    node.wait_for_log("keeping the old certificate");
    assert_eq!(refusal(old.connect(port, None)), None);
    old.write("node.pem", fs::read(new.issue("node")).unwrap());
    node.wait_for_log("reloaded the certificate");
    assert_eq!(
        (
            refusal(new.connect(port, None)),
            refusal(old.connect(port, None)).is_some()
        ),
        (None, true)
    );
    earlier.assert_serves();
}

/// Issues a new certificate for the node, valid between two times that are given in hours from now. Returns its expiry
/// in Unix time.
fn renew(authority: &CertificateAuthority, hours: [i64; 2]) -> f64 {
    let now_s = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let [from_s, until_s] = hours.map(|hours| now_s.saturating_add_signed(hours * 3600));
    let time = |seconds| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(seconds);
    authority.issue_with("node", |it| {
        (it.not_before, it.not_after) = (time(from_s), time(until_s))
    });
    until_s as f64
}

#[test]
fn a_certificate_outside_its_dates_is_an_error_and_does_not_replace_a_good_one() {
    let authority = CertificateAuthority::named("ca");
    let mut node = start(&authority, &[]);
    for (hours, fault) in [([1, 48], "is not valid before"), ([-48, -1], "expired at")] {
        renew(&authority, hours);
        let file = authority.path("node.pem");
        node.wait_for_log(&format!(
            "ERROR keeping the old certificate: the certificate in {file} {fault}"
        ));
        assert_eq!(refusal(authority.connect(node.port_of("SSL"), None)), None);
    }
    node.stop(Stop::Terminate);
    node.start_again(
        1,
        &[
            "--listener=SSL://127.0.0.1:0",
            "--tls-cert",
            &authority.path("node.pem"),
        ],
    );
    node.wait_for_log("ERROR the certificate in use expired at");
}

#[test]
fn a_certificate_that_expires_soon_shows_in_the_metrics_and_to_doctor() {
    let authority = CertificateAuthority::named("ca");
    let node = start(&authority, &WITH_HTTP);
    let doctor = || {
        let ca = authority.ca();
        let address = format!("127.0.0.1:{}", node.port_of("SSL"));
        DoctorReport::of(
            raudal()
                .args(DOCTOR.split(' '))
                .args(["--tls-ca", &ca, "--bootstrap", &address]),
        )
    };
    doctor().finds(&[]);
    let expiry_s = renew(&authority, [-1, 48]);
    let series = r#"raudal_certificate_expiry_time_seconds{listener="SSL"}"#;
    node.wait_for_metrics("the new expiry", |it| it.get(series) == Some(expiry_s));
    let left_s = doctor()
        .finds(&["certificate-expiring"])
        .figure("certificate-expiring", "seconds_left");
    assert!((47 * 3600..=48 * 3600).contains(&left_s), "{left_s}");
}

#[test]
fn a_node_does_not_start_with_files_or_flags_that_protect_nothing() {
    let authority = CertificateAuthority::named("ca");
    let ssl = "--listener=SSL://127.0.0.1:0";
    let ca = authority.ca();
    let node = authority.issue("node");
    let other = authority.issue("other");
    let store = authority.write("store.jks", [0xfe, 0xed, 0xfe, 0xed, 0]);
    let empty = authority.write("empty", "\n");
    let sasl = "--listener=SASL_PLAINTEXT://127.0.0.1:0";
    for (args, words) in [
        (&[ssl][..], "needs a certificate"),
        (&[ssl, "--tls-cert", "absent.pem"], "cannot read absent.pem"),
        (&[ssl, "--tls-cert", &ca], "holds no private key"),
        (&[ssl, "--tls-cert", &store], "it is damaged"),
        (
            &[ssl, "--tls-cert", &node, "--tls-key", &other],
            "is not the key of",
        ),
        (
            &[ssl, "--tls-cert", &node, "--tls-client-auth", "required"],
            "without --tls-ca",
        ),
        (
            &[ssl, "--tls-cert", &node, "--tls-ca", &ca, "--cluster-ca", &ca],
            "any client could join as a node",
        ),
        (&["--tls-cert", &node], "no listener would use --tls-cert"),
        (
            &["--superuser", ADMIN, "--superuser-password-file", &ca],
            "no listener would use",
        ),
        (&[sasl, "--superuser-password-file", &ca], "needs --superuser"),
        (
            &[sasl, "--superuser", ADMIN, "--superuser-password-file", &empty],
            "must not be empty",
        ),
        (&[sasl, "--sasl-mechanisms", "GSSAPI"], "is not PLAIN"),
    ] {
        Process::spawn(&mut serve(temp_dir().path(), 1, args)).assert_fails_with(&[words]);
    }
}

#[test]
fn nodes_replicate_over_mutual_tls_and_keep_out_one_with_another_certificate_or_none() {
    let authority = CertificateAuthority::named("nodes");
    let other = CertificateAuthority::named("other");
    let flags = |own: String| {
        [
            "--cluster-ca".into(),
            authority.ca(),
            "--cluster-cert".into(),
            own,
        ]
    };
    let mut cluster = Cluster::unstarted(2, &[]);
    let plain = cluster.args.clone();
    cluster.args.extend(flags(authority.issue("node")));
    cluster.start(&[1, 2, 3]);
    let topic = cluster.topic_on(&[1001, 2, 1003], &[]);
    let mut leader = cluster.leader(&topic);
    let sent = [100, 900_000, 30_000].map(bulky_batch);
    sent.iter().for_each(|batch| _ = leader.append(batch));
    assert_eq!(cluster.agreed_values(&topic), values(&sent.concat()));

    for (flags, complaint) in [
        (flags(other.issue("node")).into(), "UnknownCA"),
        (vec![], "--cluster-ca"),
    ] {
        cluster.args = [plain.clone(), flags].concat();
        cluster.launch(4);
        cluster[4].wait_for_log(complaint);
        assert!(!cluster.any().connect().live_brokers().contains(&4));
        cluster.wipe(4);
    }
}

#[test]
fn with_one_authority_for_clients_and_nodes_only_a_superuser_may_be_a_node() {
    let authority = CertificateAuthority::named("ca");
    let mut cluster = Cluster::unstarted(1, &[]);
    let shared = [
        "--listen=127.0.0.1:0",
        "--listener=SSL://127.0.0.1:0",
        "--superuser=CN=node,O=Test",
    ]
    .map(String::from);
    cluster.args.extend(
        shared
            .into_iter()
            .chain(["--tls-ca", "--cluster-ca"].map(|flag| format!("{flag}={}", authority.ca()))),
    );
    cluster.peers = vec![1];
    for (id, name) in [(1, "node"), (2, "node"), (3, "client")] {
        cluster.args.push(format!("--tls-cert={}", authority.issue(name)));
        if name == "node" {
            cluster.start(&[id])
        } else {
            cluster.launch(id)
        }
        cluster.args.pop();
    }
    cluster[1].wait_for_log("only a superuser may be a node");
    assert_eq!(cluster[1].connect().live_brokers(), [1, 2]);
}
