//! The client commands over TLS and SASL, configured by flags, variables and properties files, and their messages when
//! they are refused.

use std::fs;
use std::process::Command;

use raudal::client::{Connection, Login, Options};
use raudal::protocol::wire::MetadataRequest;
use raudal::security::acl::{Operation, ResourceType};
use raudal::security::listener::SaslMechanism;
use raudal::security::sasl::scram::Mechanism;
use serde_json::Value;

use crate::support::{CertificateAuthority, DOCTOR, Node, PASSWORD, Process, acl, raudal, wait_for};

const SCRAM: &str = "org.apache.kafka.common.security.scram.ScramLoginModule required";

/// A node with ACLs and a listener of each protocol. Its `SSL` listener requires a certificate.
struct SecureNode {
    node: Node,
    authority: CertificateAuthority,
}

impl SecureNode {
    fn start(args: &[&str]) -> Self {
        let authority = CertificateAuthority::named("site");
        let own = authority.issue("node");
        let ca = authority.ca();
        let tls = [
            "--listener",
            "SSL://127.0.0.1:0,SASL_SSL://127.0.0.1:0",
            "--tls-cert",
            &own,
            "--tls-ca",
            &ca,
        ];
        let node = Node::with_sasl_and_acls(&[&tls[..], &["--superuser", "CN=ann,O=Test"], args].concat());
        authority.write("password", format!("{PASSWORD}\r\n"));
        node.run("topic create t", "");
        Self { node, authority }
    }

    /// Replaces `@` in `text` with the directory of the certificate authority's files.
    fn expand(&self, text: &str) -> String {
        text.replace('@', self.authority.ca().trim_end_matches("ca.pem"))
    }

    fn command(&self, listener: &str, words: &str) -> Command {
        let mut command = raudal();
        command.args(self.expand(words).split_whitespace());
        command.env(
            "RAUDAL_BOOTSTRAP",
            format!("127.0.0.1:{}", self.node.port_of(listener)),
        );
        command
    }

    #[track_caller]
    fn run(&self, listener: &str, words: &str, input: &str) -> String {
        let mut process = Process::spawn(&mut self.command(listener, words));
        process.write_stdin(input.as_bytes());
        process.assert_succeeds()
    }

    /// Lists the topics with a client that is configured only by a properties file.
    fn list_by_file(&self, listener: &str, text: &str) -> Process {
        let text = format!(
            "bootstrap.servers=127.0.0.1:{}\n{}",
            self.node.port_of(listener),
            self.expand(text)
        );
        let file = self.authority.write("client.properties", text);
        Process::spawn(
            raudal()
                .args(["topic", "list"])
                .env("RAUDAL_COMMAND_CONFIG", file),
        )
    }
}

const AS_ADMIN: &str = "--tls-ca @ca.pem --user admin --sasl-password-file @password";

#[test]
fn every_command_works_over_sasl_and_tls() {
    let secure = SecureNode::start(&[]);
    let run = |words: &str, input| secure.run("SASL_SSL", &format!("{words} {AS_ADMIN}"), input);
    let lines = format!("{}\nlast\n", "x".repeat(300_000));
    run("produce t", &lines);
    assert_eq!(run("consume t", ""), lines);
    assert_eq!(run("consume t --group g", ""), lines);
    run("user create bob", "secret");
    run("acl add --principal bob --producer --topic t", "");
    for (words, shown) in [
        ("topic describe t", "t"),
        ("group describe g", "Empty"),
        ("cluster status", "ealthy"),
        ("user list", "bob"),
        ("acl list", "User:bob"),
    ] {
        assert!(run(words, "").contains(shown), "{words}");
    }
}

#[test]
fn bench_logs_in_to_read_the_metrics_only_over_tls() {
    let secure = SecureNode::start(&["--http", "127.0.0.1:0"]);
    let report = |protocol, login: &str| {
        let words = format!("bench produce --records 16 --warmup 0 --duration 1m --json {login}");
        serde_json::from_str::<Value>(&secure.run(protocol, &words, "")).unwrap()
    };
    assert_eq!(report("SASL_SSL", AS_ADMIN)["nodes"][0]["node_id"], "1");
    let problem =
        &report("SASL_PLAINTEXT", "--user admin --sasl-password-file @password")["metrics_problems"][0];
    assert!(
        problem.as_str().unwrap().contains("sent only over TLS"),
        "{problem}"
    );
}

#[test]
fn bench_moves_small_and_large_requests_over_tls() {
    let secure = SecureNode::start(&[]);
    for (words, side, records) in [
        (
            "produce --record-size 900KB --partitions 4 --partitions-per-request 4 --records 16",
            "produced",
            16,
        ),
        ("consume --once --fill 2MB", "consumed", 2000),
        (
            "e2e --batch-size 0 --connections 3 --records 300",
            "consumed",
            300,
        ),
    ] {
        let report = secure.run(
            "SASL_SSL",
            &format!("bench {words} --warmup 0 --duration 1m --json {AS_ADMIN}"),
            "",
        );
        assert_eq!(
            serde_json::from_str::<Value>(&report).unwrap()[side]["records"],
            records,
            "{words}"
        );
    }
}

#[test]
fn each_mechanism_and_a_certificate_get_in_by_flags_and_by_variables() {
    let secure = SecureNode::start(&[]);
    for mechanism in ["PLAIN", "scram-sha-256", "SCRAM-SHA-512"] {
        assert_eq!(
            secure.run(
                "SASL_SSL",
                &format!("topic list {AS_ADMIN} --sasl-mechanism {mechanism}"),
                ""
            ),
            "t\n"
        );
    }
    secure.authority.issue("ann");
    assert_eq!(
        secure.run("SSL", "topic list --tls-ca @ca.pem --tls-cert @ann.pem", ""),
        "t\n"
    );

    let mut command = secure.command("SASL_SSL", "topic list");
    command.envs([
        ("RAUDAL_CLIENT_TLS", "1"),
        ("RAUDAL_SASL_USER", "admin"),
        ("RAUDAL_SASL_PASSWORD", PASSWORD),
    ]);
    assert_eq!(
        Process::spawn(command.env("SSL_CERT_FILE", secure.authority.ca())).assert_succeeds(),
        "t\n"
    );
}

#[test]
fn javas_and_librdkafkas_files_are_read() {
    let secure = SecureNode::start(&[]);
    let inline = |path: String| fs::read_to_string(path).unwrap().trim().replace('\n', " \\\n  ");
    let ca = inline(secure.authority.ca());
    let ann = inline(secure.authority.issue("ann"));
    let (chain, key) = ann.split_at(ann.find("-----BEGIN PRIVATE").unwrap());
    let jaas = format!(
        "sasl.mechanism=SCRAM-SHA-512\nsasl.jaas.config={SCRAM} username=\"admin\" password=\"{PASSWORD}\";"
    );
    let rdkafka = format!("sasl.mechanisms=PLAIN\nsasl.username=admin\nsasl.password={PASSWORD}");
    for (protocol, text) in [
        ("SASL_PLAINTEXT", jaas.clone()),
        (
            "SASL_SSL",
            format!("{jaas}\nssl.truststore.type=PEM\nssl.truststore.location=@ca.pem"),
        ),
        (
            "SASL_SSL",
            format!("{rdkafka}\nssl.ca.location=@ca.pem\nssl.enabled.protocols=TLSv1.2"),
        ),
        (
            "SSL",
            "ssl.truststore.location=@ca.pem\nssl.keystore.location=@ann.pem".to_owned(),
        ),
        (
            "SSL",
            "ssl.ca.location=@\nssl.certificate.location=@ann.pem\nssl.key.location=@ann.pem".to_owned(),
        ),
        (
            "SSL",
            format!(
                "ssl.truststore.certificates={ca}\nssl.keystore.key={key}\nssl.keystore.certificate.chain={chain}"
            ),
        ),
    ] {
        let text = format!("security.protocol={protocol}\n{text}");
        assert_eq!(
            secure.list_by_file(protocol, &text).assert_succeeds(),
            "t\n",
            "{text}"
        );
    }
}

#[test]
fn every_command_takes_bootstrap_server_and_addresses_with_a_protocol() {
    let node = Node::start(1, &[]);
    let addresses = format!("PLAINTEXT://{0}, my_listener://{0}", node.address());
    node.run("topic create t", "");
    let bench = "bench produce --records 1 --warmup 0 --duration 1m";
    for words in [
        "topic list",
        "consume t",
        "group list",
        "cluster status",
        "user list",
        bench,
        DOCTOR,
    ] {
        Process::spawn(
            raudal()
                .args(words.split(' '))
                .args(["--bootstrap-server", &addresses]),
        )
        .assert_succeeds();
    }
    let file = node.dir().join("client.properties");
    fs::write(&file, format!("bootstrap.servers={addresses}")).unwrap();
    let mut list = raudal();
    list.args(["topic", "list", "--command-config"]).arg(file);
    assert_eq!(Process::spawn(&mut list).assert_succeeds(), "t\n");
}

#[test]
fn a_flag_beats_the_file() {
    let secure = SecureNode::start(&[]);
    let stale =
        "bootstrap.servers=nowhere\nsecurity.protocol=SASL_SSL\nssl.ca.location=gone\nsasl.mechanism=PLAIN";
    secure.authority.write(
        "stale",
        format!("{stale}\nsasl.username=old\nsasl.password=older"),
    );
    assert_eq!(
        secure.run(
            "SASL_SSL",
            &format!("topic list --command-config @stale {AS_ADMIN}"),
            ""
        ),
        "t\n"
    );
    let mut other_user = secure.command(
        "SASL_SSL",
        "topic list --command-config @stale --tls-ca @ca.pem --user admin",
    );
    Process::spawn(&mut other_user).assert_fails_with(&["user admin needs a password"]);
}

#[test]
fn a_command_that_is_turned_away_says_why_at_once_and_shows_no_secret() {
    let secure = SecureNode::start(&["--sasl-mechanisms", "PLAIN,SCRAM-SHA-256"]);
    let foreign = CertificateAuthority::named("foreign");
    secure.node.connect().set_password("bob", PASSWORD);
    secure
        .node
        .connect()
        .set_acls([acl("bob", (Operation::Describe, ResourceType::Topic, "t"))]);
    secure.authority.write("wrong", "incorrect horse");
    secure
        .authority
        .write("store.jks", [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2]);
    let own = foreign.issue("ann");
    let ca = foreign.ca();
    for (listener, flags, cause) in [
        ("PLAINTEXT", "--tls-ca @ca.pem", "a port without TLS"),
        ("SSL", "", "speaks TLS on this port"),
        (
            "SSL",
            &format!("--tls-ca {ca}"),
            "no trusted authority has signed",
        ),
        ("SSL", "--tls-ca @ca.pem", "requires a client certificate"),
        (
            "SSL",
            &format!("--tls-ca @ca.pem --tls-cert {own}"),
            "a client certificate that it trusts",
        ),
        (
            "SSL",
            &format!("--tls-ca @ca.pem --tls-cert {own} --tls-key @node.pem"),
            "is not the key of",
        ),
        ("SSL", "--tls-ca @store.jks", "it is damaged"),
        ("SASL_SSL", "--tls-ca @ca.pem", "requires a SASL login"),
        ("SASL_PLAINTEXT", "", "requires a SASL login"),
        (
            "PLAINTEXT",
            "--user admin --sasl-password-file @password",
            "does not use SASL",
        ),
        (
            "SASL_SSL",
            &format!("{AS_ADMIN} --sasl-mechanism SCRAM-SHA-512"),
            "only \"PLAIN, SCRAM-SHA-256\"",
        ),
        (
            "SASL_PLAINTEXT",
            "--user admin --sasl-password-file @wrong",
            "the password is wrong",
        ),
        (
            "SASL_PLAINTEXT",
            "--user admin --sasl-password-file @wrong --sasl-mechanism PLAIN",
            "the password is wrong",
        ),
        ("SASL_PLAINTEXT", "--user admin", "needs a password"),
        (
            "SASL_PLAINTEXT",
            "--user bob --sasl-password-file @password",
            "the ACLs let this user write to no topic",
        ),
    ] {
        // The timeout is an hour, so a command that retried this error would fail the test.
        let mut process =
            Process::spawn(&mut secure.command(listener, &format!("produce t --timeout 3600 {flags}")));
        process.write_stdin(b"record\n");
        process.assert_fails_with(&[cause]);
        assert!(!process.stderr().contains("horse"), "{flags}");
    }
    secure.node.run("produce t", "record");
    let mut reader = secure.command(
        "SASL_PLAINTEXT",
        "consume t --timeout 3600 --user bob --sasl-password-file @password",
    );
    Process::spawn(&mut reader).assert_fails_with(&["cannot read t-0: the ACLs do not allow it"]);
}

#[test]
fn a_self_signed_certificate_is_trusted_only_if_named_and_its_host_is_checked_unless_told_not_to() {
    let files = CertificateAuthority::named("other");
    let key = rcgen::KeyPair::generate().unwrap();
    let mut params = rcgen::CertificateParams::new(["broker.example".to_owned()]).unwrap();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let own = files.write(
        "own.pem",
        params.self_signed(&key).unwrap().pem() + &key.serialize_pem(),
    );
    let node = Node::start(1, &["--listener", "SSL://127.0.0.1:0", "--tls-cert", &own]);
    let secure = SecureNode {
        node,
        authority: files,
    };
    let list = |trusted: &str, algorithm: &str| {
        let settings =
            format!("ssl.ca.location=@{trusted}\nssl.endpoint.identification.algorithm={algorithm}");
        secure.list_by_file("SSL", &format!("security.protocol=SSL\n{settings}"))
    };
    list("own.pem", "https").assert_fails_with(&["for another name", "127.0.0.1", "broker.example"]);
    list("ca.pem", "").assert_fails_with(&["self-signed certificate that is not trusted"]);
    list("own.pem", "").assert_succeeds();
}

#[test]
fn a_connection_logs_in_again_before_its_session_ends() {
    let node = Node::with_sasl_and_acls(&["--set", "connections.max.reauth.ms=1000"]);
    let options = Options {
        login: Login::with_password(
            SaslMechanism::Scram(Mechanism::Sha256),
            "admin".into(),
            PASSWORD.into(),
        ),
        ..Options::default()
    };
    let mut connection =
        Connection::open(&format!("127.0.0.1:{}", node.port_of("SASL_PLAINTEXT")), &options).unwrap();
    // This session starts later and is not renewed. Once it has expired, the first session would have expired too.
    let mut witness = node.connect_as("bob");
    let request = MetadataRequest::default();
    wait_for("a session to end", || {
        connection.call(&request).unwrap();
        witness.send(1, &request, &[]);
        let is_answered = witness.stream.peek(&mut [0]).is_ok_and(|len| len > 0);
        is_answered
            .then(|| witness.receive::<MetadataRequest>())
            .is_none()
            .then_some(())
    });
    connection.call(&request).unwrap();
}

#[test]
fn a_quota_for_the_files_client_id_slows_the_commands_and_fails_none() {
    let secure = SecureNode::start(&[]);
    secure.node.run(
        "user quota set --client-id slow --produce 100KB --fetch 100KB",
        "",
    );
    secure.authority.write("slow", "client.id=slow");
    let run = |words: &str, input| secure.run("PLAINTEXT", &format!("{words} --command-config @slow"), input);
    let lines = format!("{}\n", "x".repeat(999)).repeat(130);
    run("produce t", &lines);
    assert_eq!(run("consume t", ""), lines);
    let report = run("bench produce --records 130 --warmup 0 --duration 1m --json", "");
    assert!(
        serde_json::from_str::<Value>(&report).unwrap()["throttled_replies"]
            .as_u64()
            .unwrap()
            > 0
    );
}
