//! How the cluster port takes its protection from Kafka's controller and inter-broker listeners.

use std::io::Read;
use std::net::TcpStream;

use raudal::metadata::ProtocolVersion;
use raudal::net::internode::{Hello, VersionRange};
use raudal::protocol::ids::{NodeId, ShardId, Uuid};

use crate::config_check::checked;
use crate::config_roles::{Files, assert_replicates};
use crate::support::*;

const BOTH: &str = "broker,controller";
const ACLS: &str = "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer";
const PLAIN: &str = "org.apache.kafka.common.security.plain.PlainLoginModule required";

/// Returns the lines for TLS between brokers, with a certificate for `CN=name` that names no host.
fn tls(authority: &CertificateAuthority, name: &str) -> String {
    format!(
        "listener.security.protocol.map=INSIDE:SSL\nssl.keystore.location={}\nssl.truststore.location={}\n\
         ssl.client.auth=required\nssl.endpoint.identification.algorithm=\n",
        authority.issue_with(name, |params| params.subject_alt_names.clear()),
        authority.ca()
    )
}

/// Returns the lines for a login between brokers. The listener has the users `node` and `app`.
fn login(user: &str, password: &str) -> String {
    format!(
        "listener.security.protocol.map=INSIDE:SASL_PLAINTEXT\nsasl.mechanism.inter.broker.protocol=PLAIN\n\
         listener.name.inside.plain.sasl.jaas.config={PLAIN} username=\"{user}\" password=\"{password}\" \
         user_node=\"one\" user_app=\"two\" user_{user}=\"{password}\";\n"
    )
}

/// Returns whether a cluster port answers the greeting of voter 1 that comes with no credentials.
fn answers_plain_greeting(address: &str, shard: Option<ShardId>) -> bool {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let hello = Hello {
        raft_id: NodeId(1).raft_id(Uuid::NONE),
        versions: VersionRange {
            lowest: ProtocolVersion::FIRST,
            highest: ProtocolVersion::NEWEST,
        },
        shard,
        ..Hello::default()
    };
    send_to_node(&mut stream, &hello);
    // A `Welcome` starts with its size, while a refusal is a TLS alert or the end of the stream.
    let mut first = [1];
    stream.read(&mut first).is_ok() && first == [0]
}

fn assert_check_fails(lines: &str, words: &[&str]) {
    Process::spawn(
        Files::new(&[1, 2])
            .serve(temp_dir().path(), 1, BOTH, lines)
            .arg("--check"),
    )
    .assert_fails_with(words);
}

#[test]
fn the_stores_of_the_inter_broker_listener_admit_only_superusers_as_nodes() {
    let (files, authority) = (Files::new(&[1, 2]), CertificateAuthority::named("ca"));
    let with_acls = |name, superuser| {
        format!(
            "{}{ACLS}\nsuper.users=User:ANONYMOUS;User:CN={superuser},O=Test",
            tls(&authority, name)
        )
    };
    let lines = with_acls("node", "node");
    let mut nodes = [1, 2].map(|id| files.launch(id, BOTH, &lines));
    nodes.iter_mut().for_each(Node::wait_until_ready);
    assert_replicates(&nodes);
    assert!(!answers_plain_greeting(&files.address(2), None));

    let _client = files.launch(3, "broker", &with_acls("app", "app"));
    nodes[0].wait_for_log("only a superuser may be a node");
    assert_check_fails(&with_acls("app", "node"), &["CN=app", "super.users"]);
}

#[test]
fn host_names_are_checked_unless_the_file_turns_that_off() {
    let (files, authority) = (Files::new(&[1, 2]), CertificateAuthority::named("ca"));
    let lines = tls(&authority, "node") + "ssl.endpoint.identification.algorithm=https";
    let nodes = [1, 2].map(|id| files.launch(id, BOTH, &lines));
    nodes[0].wait_for_log("not valid for name");
}

#[test]
fn brokers_keep_their_records_protected_although_their_controller_has_no_credentials() {
    let authority = CertificateAuthority::named("ca");
    let with_tls = tls(&authority, "node");
    let with_both = format!(
        "{with_tls}{}listener.security.protocol.map=INSIDE:SASL_SSL",
        login("node", "one")
    );
    for lines in [with_tls, login("node", "one"), with_both] {
        let files = Files::new(&[1]);
        let controller = files.launch(1, "controller", "");
        let mut brokers = [2, 3].map(|id| {
            Node::launch(|dir| {
                let mut command = files.serve(dir, id, "broker", &lines);
                command.args(["--cluster-listen", &files.address(id)]);
                command
            })
        });
        brokers.iter_mut().for_each(Node::wait_until_ready);
        assert_replicates(&brokers);
        wait_for("the controller's answer", || {
            answers_plain_greeting(&files.address(1), None).then_some(())
        });
        for shard in [None, Some(ShardId(0))] {
            assert!(!answers_plain_greeting(&files.address(2), shard));
        }
        assert!(!controller.process.stderr().contains("it comes with"));
    }
}

#[test]
fn a_plain_login_must_be_right_and_with_acls_a_superusers() {
    let files = Files::new(&[1]);
    let with_acls = |user, password| {
        let others = "offsets.topic.replication.factor=2";
        format!(
            "{}{ACLS}\nsuper.users=User:{user}\n{others}",
            login(user, password)
        )
    };
    for (user, password) in [("node", "wrong"), ("app", "two")] {
        let mut voter = files.launch(1, BOTH, &with_acls("node", "one"));
        voter.wait_until_ready();
        files
            .launch(2, "broker", &with_acls("node", "one"))
            .wait_until_ready();
        assert!(!voter.process.stderr().contains("its login"));
        let _stranger = files.launch(3, "broker", &with_acls(user, password));
        voter.wait_for_log("its login is missing or wrong");
    }
    assert_check_fails(
        &(login("node", "one") + ACLS),
        &["User:node must be in super.users"],
    );
}

#[test]
fn a_secure_controller_listener_protects_controllers_and_brokers_alike() {
    let (files, authority) = (Files::new(&[1]), CertificateAuthority::named("ca"));
    let lines = tls(&authority, "node").replace("\nssl.", "\nlistener.name.controller.ssl.")
        + "listener.security.protocol.map=INSIDE:PLAINTEXT,CONTROLLER:SSL";
    let _controller = files.launch(1, "controller", &lines);
    let mut broker = files.launch(2, "broker", &lines);
    broker.wait_until_ready();
    assert!(!answers_plain_greeting(&files.address(1), None));
    assert!(!broker.process.stderr().contains("only Kafka uses"));
}

#[test]
fn the_port_is_open_beside_clients_that_log_in_only_if_the_file_leaves_that_way_in() {
    let outside = "listener.security.protocol.map=INSIDE:PLAINTEXT,PLAINTEXT:SASL_PLAINTEXT\n";
    for lines in [
        outside.to_owned(),
        format!("{outside}{ACLS}\nsuper.users=User:ANONYMOUS"),
    ] {
        checked(&mut Files::new(&[1, 2]).serve(temp_dir().path(), 1, BOTH, &lines));
    }
    let authority = CertificateAuthority::named("ca");
    let with_tls = tls(&authority, "node");
    let plain = login("node", "one");
    for lines in [
        format!("{outside}{ACLS}"),
        format!("{outside}listeners=PLAINTEXT://127.0.0.1:0,INSIDE://127.0.0.1:0,CONTROLLER://:1"),
        format!("{plain}sasl.mechanism.inter.broker.protocol=SCRAM-SHA-256"),
        format!("{with_tls}listener.security.protocol.map=INSIDE:SASL_SSL"),
        format!(
            "{with_tls}listener.security.protocol.map=INSIDE:SSL,CONTROLLER:SSL\n\
             listener.name.controller.ssl.client.auth=none"
        ),
    ] {
        assert_check_fails(&lines, &["--cluster-secret-file"]);
    }
    assert_check_fails(
        "listener.security.protocol.map=INSIDE:PLAINTEXT,CONTROLLER:SLL",
        &["gives CONTROLLER no known protocol"],
    );
}
