//! Logging in with SASL, and what a connection may do before that and after its session.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use raudal::protocol::wire::*;
use raudal::security::listener::SaslMechanism;
use raudal::security::sasl::scram::{ClientExchange, Mechanism};

use crate::support::*;

fn handshake(mechanism: &str) -> SaslHandshakeRequest {
    SaslHandshakeRequest {
        mechanism: mechanism.into(),
    }
}

#[test]
fn each_mechanism_lets_in_the_first_superuser_and_a_stored_user() {
    let node = Node::with_sasl_and_acls(&[]);
    node.connect().set_password("a,=é", PASSWORD);
    for (mechanism, user) in SaslMechanism::WITH_PASSWORD
        .into_iter()
        .flat_map(|it| [(it, ADMIN), (it, "a,=é")])
    {
        let mut connection = node.connect_without_login();
        connection.assert_serves();
        connection.log_in(mechanism, user, PASSWORD).unwrap();
        assert_eq!(
            connection.create(new_topic(1, &[])).error_code.is_error(),
            user != ADMIN
        );
    }
}

#[test]
fn a_wrong_name_and_a_wrong_password_fail_alike_and_slowly_and_no_password_is_logged_or_stored() {
    let node = Node::with_sasl_and_acls(&["--set", "connection.failed.authentication.delay.ms=150"]);
    node.connect().set_password("alice", PASSWORD);
    for mechanism in SaslMechanism::WITH_PASSWORD {
        let [wrong_name, wrong_password] =
            [("nobody", PASSWORD), ("alice", "guessed word")].map(|(user, password)| {
                let mut connection = node.connect_without_login();
                let start = Instant::now();
                let refusal = connection.log_in(mechanism, user, password).unwrap_err();
                assert!(start.elapsed() >= Duration::from_millis(150));
                connection.assert_closed(user);
                refusal
            });
        assert_eq!(
            (wrong_name.error_code, &wrong_name),
            (ErrorCode::SASL_AUTHENTICATION_FAILED, &wrong_password)
        );
    }
    node.wait_for_log("wrong user name or password, as \"alice\"");
    let stored = std::fs::read_dir(node.dir().join("metadata"))
        .unwrap()
        .map(|file| std::fs::read(file.unwrap().path()).unwrap());
    let text =
        String::from_utf8_lossy(&stored.collect::<Vec<_>>().concat()).into_owned() + &node.process.stderr();
    assert!(text.contains("salt") && !text.contains(PASSWORD) && !text.contains("guessed word"));
}

#[test]
fn a_stored_password_replaces_the_one_in_the_file() {
    let node = Node::with_sasl_and_acls(&[]);
    node.connect().set_password(ADMIN, "another");
    for mechanism in SaslMechanism::WITH_PASSWORD {
        assert!(
            node.connect_without_login()
                .log_in(mechanism, ADMIN, PASSWORD)
                .is_err()
        );
        node.connect_without_login()
            .log_in(mechanism, ADMIN, "another")
            .unwrap();
    }
}

#[test]
fn a_password_that_is_changed_for_one_mechanism_no_longer_works_in_plain() {
    let node = Node::with_sasl_and_acls(&[]);
    node.connect_as("alice");
    let mechanism = Mechanism::Sha512;
    let upsertions = vec![CredentialUpsertion {
        name: "alice".into(),
        mechanism: mechanism.code(),
        iterations: 4096,
        salt: Bytes::from_static(b"salt"),
        salted_password: Secret(mechanism.salted_password(b"new", b"salt", 4096)),
    }];
    node.connect().call(&AlterUserScramCredentialsRequest {
        deletions: vec![],
        upsertions,
    });
    assert!(
        node.connect_without_login()
            .log_in(SaslMechanism::Plain, "alice", PASSWORD)
            .is_err()
    );
    node.connect().set_password("alice", "new");
    node.connect_without_login()
        .log_in(SaslMechanism::Plain, "alice", "new")
        .unwrap();
}

#[test]
fn the_oldest_handshake_is_followed_by_bare_tokens() {
    let node = Node::with_sasl_and_acls(&[]);
    for password in [PASSWORD, "wrong"] {
        let mut connection = node.connect_without_login();
        let token = format!("admin\0admin\0{password}");
        assert_eq!(
            connection.call_in(0, &handshake("PLAIN")).error_code,
            ErrorCode::NONE
        );
        connection
            .write_all(&[&(token.len() as u32).to_be_bytes(), token.as_bytes()].concat())
            .unwrap();
        if password == PASSWORD {
            let mut size = [1; 4];
            connection.read_exact(&mut size).unwrap();
            assert_eq!(
                (size, connection.create(new_topic(1, &[])).error_code),
                ([0; 4], ErrorCode::NONE)
            );
        } else {
            connection.assert_closed("a wrong password");
        }
    }
}

#[test]
fn a_login_out_of_order_or_out_of_shape_ends_its_connection() {
    let node = Node::with_sasl_and_acls(&["--sasl-mechanisms", "PLAIN,SCRAM-SHA-512"]);
    let token = |text: &str| SaslAuthenticateRequest {
        auth_bytes: Secret(text.into()),
    };
    let mut connection = node.connect_without_login();
    let offered = connection.call(&handshake("SCRAM-SHA-256"));
    assert_eq!(
        (offered.error_code, offered.mechanisms.join(",")),
        (
            ErrorCode::UNSUPPORTED_SASL_MECHANISM,
            "PLAIN,SCRAM-SHA-512".into()
        )
    );
    connection.assert_closed("a mechanism that is not offered");

    let mut connection = node.connect_without_login();
    assert_eq!(
        connection
            .call(&token(&format!("\0admin\0{PASSWORD}")))
            .error_code,
        ErrorCode::ILLEGAL_SASL_STATE
    );
    connection.assert_closed("no handshake");
    for malformed in [
        String::new(),
        format!("other\0admin\0{PASSWORD}"),
        format!("\0admin\0{PASSWORD}\0"),
    ] {
        let mut connection = node.connect_without_login();
        connection.call(&handshake("PLAIN"));
        assert_eq!(
            connection.call(&token(&malformed)).error_code,
            ErrorCode::SASL_AUTHENTICATION_FAILED
        );
        connection.assert_closed(&malformed);
    }

    let mut connection = node.connect_without_login();
    connection.call(&handshake("SCRAM-SHA-512"));
    assert_eq!(
        connection.call(&token("n,,n=admin,r=nonce")).error_code,
        ErrorCode::NONE
    );
    connection.send(1, &MetadataRequest::default(), &[]);
    connection.assert_closed("half a login");
    assert_eq!(
        node.connect().call(&handshake("PLAIN")).error_code,
        ErrorCode::ILLEGAL_SASL_STATE
    );
}

#[test]
fn a_client_that_has_not_logged_in_gets_little_memory_and_little_time() {
    let node = Node::with_sasl_and_acls(&["--set", "raudal.handshake.timeout.ms=1500"]);
    let mut silent = node.connect_without_login();
    let mut greedy = node.connect_without_login();
    let mut admin = node.connect_without_login();
    admin.log_in(SaslMechanism::Plain, ADMIN, PASSWORD).unwrap();
    greedy.write_all(&20_000u32.to_be_bytes()).unwrap();
    greedy.assert_closed("a large request");
    node.wait_for_log("sasl.server.max.receive.size, allows 16384");
    silent.assert_closed("silence");
    node.wait_for_log("raudal.handshake.timeout.ms");
    assert_eq!(
        admin
            .for_partition(&node.topic(1, &[]), 0)
            .produce(&bulky_batch(100_000)),
        Ok(0)
    );
}

#[test]
fn a_second_login_may_be_no_larger_than_the_first() {
    let node = Node::with_sasl_and_acls(&[]);
    let refusal = node
        .connect_as("alice")
        .log_in(SaslMechanism::Plain, "alice", &"x".repeat(20_000));
    assert!(
        refusal
            .unwrap_err()
            .error_message
            .unwrap()
            .contains("sasl.server.max.receive.size")
    );
}

#[test]
fn a_session_ends_unless_the_same_user_renews_it() {
    let node = Node::with_sasl_and_acls(&["--set", "connections.max.reauth.ms=1500"]);
    let [mut lapsing, mut renewing, mut switching] = [(); 3].map(|()| node.connect_as("alice"));
    assert!(switching.log_in(SaslMechanism::Plain, ADMIN, PASSWORD).is_err());
    switching.assert_closed("another user");
    wait_for("the session to end", || {
        lapsing.send(1, &MetadataRequest::default(), &[]);
        lapsing
            .stream
            .peek(&mut [0])
            .is_ok_and(|len| len > 0)
            .then(|| lapsing.receive::<MetadataRequest>())
            .is_none()
            .then_some(())
    });
    node.wait_for_log("connections.max.reauth.ms");
    renewing.call(&handshake("PLAIN"));
    let renewed = renewing.call(&SaslAuthenticateRequest {
        auth_bytes: Secret(format!("\0alice\0{PASSWORD}").into()),
    });
    assert_eq!(
        (
            renewed.session_lifetime_ms,
            renewing.call(&MetadataRequest::default()).brokers.len()
        ),
        (1500, 1)
    );
}

#[test]
fn a_listener_and_its_mechanism_may_have_a_session_lifetime_of_their_own() {
    let dir = temp_dir();
    let prefix = "listener.name.sasl_plaintext";
    let file = dir.path().join("server.properties");
    for (lines, lifetime_ms) in [
        (format!("{prefix}.connections.max.reauth.ms=200"), 200),
        (
            format!("{prefix}.connections.max.reauth.ms=0\n{prefix}.plain.connections.max.reauth.ms=300"),
            300,
        ),
        (
            format!("{prefix}.scram-sha-256.connections.max.reauth.ms=0\nconnections.max.reauth.ms=400"),
            400,
        ),
    ] {
        std::fs::write(&file, lines).unwrap();
        let node = Node::with_sasl_and_acls(&["--config", file.to_str().unwrap()]);
        let mut connection = node.connect_without_login();
        connection.call(&handshake("PLAIN"));
        let token = Secret(format!("\0admin\0{PASSWORD}").into());
        assert_eq!(
            connection
                .call(&SaslAuthenticateRequest { auth_bytes: token })
                .session_lifetime_ms,
            lifetime_ms
        );
        wait_for("the session to end", || {
            connection.send(1, &MetadataRequest::default(), &[]);
            let is_open = connection.stream.peek(&mut [0]).is_ok_and(|len| len > 0);
            is_open
                .then(|| connection.receive::<MetadataRequest>())
                .is_none()
                .then_some(())
        });
    }
}

fn delete_user(connection: &mut Connection, user: &str) {
    let deletions = [Mechanism::Sha256, Mechanism::Sha512].map(|mechanism| CredentialDeletion {
        name: user.into(),
        mechanism: mechanism.code(),
    });
    let reply = connection.call(&AlterUserScramCredentialsRequest {
        deletions: deletions.into(),
        upsertions: vec![],
    });
    assert_eq!(reply.results[0].error_code, ErrorCode::NONE);
}

#[test]
fn deleting_a_user_ends_its_connections_and_its_logins_under_way_and_no_others() {
    let node = Node::with_sasl_and_acls(&["--allow-without-acl"]);
    let mut idle = node.connect_as("alice");
    let mut other = node.connect_as("bob");
    let mut polling = node.connect_as("alice").for_partition(&node.topic(1, &[]), 0);
    let long_poll = FetchRequest {
        max_wait_ms: FOREVER_MS,
        min_bytes: 1,
        ..polling.fetch_request(0)
    };
    polling.connection.send(12, &long_poll, &[]);
    let mut halfway = node.connect_without_login();
    let (exchange, first) = ClientExchange::begin(Mechanism::Sha256, "alice", "nonce");
    halfway.call(&handshake("SCRAM-SHA-256"));
    let challenge = halfway
        .call(&SaslAuthenticateRequest {
            auth_bytes: Secret(first),
        })
        .auth_bytes
        .0;

    node.connect().set_password("bob", "another");
    delete_user(&mut node.connect(), "alice");
    let (_, last) = exchange.answer(PASSWORD.as_bytes(), &challenge).unwrap();
    let finished = halfway.call(&SaslAuthenticateRequest {
        auth_bytes: Secret(last),
    });
    assert_eq!(finished.error_code, ErrorCode::SASL_AUTHENTICATION_FAILED);
    idle.assert_closed("an idle connection");
    polling.connection.assert_closed("a long poll");
    node.wait_for_log("its user has been deleted");
    assert_eq!(other.call(&MetadataRequest::default()).brokers.len(), 1);
}

#[test]
fn a_user_that_deletes_itself_gets_the_reply_and_nothing_more() {
    let node = Node::with_sasl_and_acls(&["--allow-without-acl"]);
    let mut alice = node.connect_as("alice");
    delete_user(&mut alice, "alice");
    alice.assert_closed("its own deletion");
}

/// Returns the salt and the iteration count that an unauthenticated client is sent for a user name.
fn challenge_for(node: &Node, user: &str) -> (Vec<u8>, String) {
    let mut connection = node.connect_without_login();
    connection.call(&handshake("SCRAM-SHA-256"));
    let first = ClientExchange::begin(Mechanism::Sha256, user, "nonce").1;
    let challenge = connection
        .call(&SaslAuthenticateRequest {
            auth_bytes: Secret(first),
        })
        .auth_bytes
        .0;
    let (salt, iterations) = str::from_utf8(&challenge)
        .unwrap()
        .split_once(",s=")
        .unwrap()
        .1
        .split_once(",i=")
        .unwrap();
    (BASE64_STANDARD.decode(salt).unwrap(), iterations.to_owned())
}

#[test]
fn an_unknown_name_is_challenged_like_a_real_user_also_after_a_restart() {
    let args = ["--listen=127.0.0.1:0", "--listener=SASL_PLAINTEXT://127.0.0.1:0"];
    let mut node = Node::start(1, &args);
    let salt = [0xff; 64];
    let upsertions = vec![CredentialUpsertion {
        name: "alice".into(),
        mechanism: Mechanism::Sha256.code(),
        iterations: 8192,
        salt: Bytes::copy_from_slice(&salt),
        salted_password: Secret(Mechanism::Sha256.salted_password(b"word", &salt, 8192)),
    }];
    node.connect().call(&AlterUserScramCredentialsRequest {
        deletions: vec![],
        upsertions,
    });
    let shown = ["alice", "nobody", "no one"].map(|user| challenge_for(&node, user));
    assert!(
        shown
            .iter()
            .all(|(salt, iterations)| salt.len() == 64 && iterations == "8192"),
        "{shown:?}"
    );
    assert_ne!(shown[1], shown[2]);
    node.stop(Stop::Kill);
    node.start_again(1, &args);
    assert_eq!(
        ["alice", "nobody", "no one"].map(|user| challenge_for(&node, user)),
        shown
    );
}
