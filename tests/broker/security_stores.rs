//! Key stores and trust stores in every format, for the node and the command line. `tests/keys/generate` has made the
//! files with keytool and OpenSSL.

use std::fs;
use std::process::Command;

use openssl::pkcs12::Pkcs12;
use openssl::pkey::PKey;
use openssl::x509::X509;
use raudal::security::keys::{KeyStore, Source, TrustStore};

use crate::config_file::serve_file;
use crate::support::*;

const KEYS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/keys");
const STORE_PASSWORD: &str = "store-secret";
const KEY_PASSWORD: &str = "clé #1";

/// Replaces `@` with the directory of the stores, and `STORE` and `KEY` after an equals sign with the passwords.
fn expand(text: &str) -> String {
    text.replace('@', &format!("{KEYS}/"))
        .replace("=STORE", &format!("={STORE_PASSWORD}"))
        .replace("=KEY", r"=cl\u00e9 #1")
}

fn text_of(name: &str) -> String {
    fs::read_to_string(format!("{KEYS}/{name}")).unwrap()
}

/// Returns the settings that hold the key and the chain of a PEM file, with `separator` in place of each line break.
fn inline(name: &str, separator: &str) -> String {
    let pem = text_of(name).replace('\n', separator);
    let (key, chain) = pem.split_at(pem.find("-----BEGIN CERTIFICATE").unwrap());
    format!("ssl.keystore.key={key} \nssl.keystore.certificate.chain={chain} \nssl.key.password=KEY")
}

/// Starts a node with a listener for each item of `settings`, which are named `L0`, `L1` and so on.
fn start(settings: &[String], for_all: &str) -> Node {
    Node::start_command(|dir| serve_file(dir, server_properties(settings, for_all)))
}

fn server_properties(settings: &[String], for_all: &str) -> String {
    let list = |end| Vec::from_iter((0..settings.len()).map(|index| format!("L{index}:{end}"))).join(",");
    let mut file = format!(
        "listeners={}\nlistener.security.protocol.map={}\n{for_all}\n",
        list("//127.0.0.1:0"),
        list("SSL")
    );
    for (index, own) in settings.iter().enumerate() {
        file += &format!("\n{own}\n").replace("\nssl.", &format!("\nlistener.name.l{index}.ssl."));
    }
    expand(&file)
}

fn list_topics(port: u16) -> Command {
    let mut command = raudal();
    command.args(["topic", "list", "--bootstrap", &format!("localhost:{port}")]);
    command
}

/// Lists the topics on the listener of this number, with a client that has these settings.
fn list_by_file(node: &Node, listener: usize, settings: &str) -> Process {
    let file = node.dir().join("client.properties");
    fs::write(&file, expand(&format!("security.protocol=SSL\n{settings}"))).unwrap();
    let mut command = list_topics(node.port_of(&format!("L{listener}")));
    Process::spawn(command.arg("--command-config").arg(file))
}

#[test]
fn every_form_of_key_store_works_for_a_listener_and_for_the_command_line() {
    let stored = |name| format!("ssl.keystore.location=@{name}\nssl.keystore.password=STORE");
    let encrypted = |name| format!("ssl.keystore.location=@{name}\nssl.key.password=KEY");
    let forms = [
        stored("keytool.jks") + "\nssl.key.password=KEY",
        stored("usual.jks") + "\nssl.keystore.type=JKS",
        stored("keytool-legacy.p12"),
        stored("keytool.jceks") + "\nssl.key.password=key-secret",
        stored("key-password.p12") + "\nssl.key.password=key-secret",
        stored("two-keys.p12"),
        stored("openssl.p12"),
        stored("openssl-legacy.p12"),
        stored("ed448.pem"),
        stored("pss.pem"),
        stored("pss-sha384.pem"),
        encrypted("aes.pem"),
        encrypted("3des.pem"),
        encrypted("des.pem"),
        encrypted("traditional.pem"),
        inline("plain.pem", " "),
        inline("aes.pem", "\\\r\n  "),
        inline("traditional.pem", "\\n"),
    ];
    // A node has at most 16 listeners.
    for forms in forms.chunks(16) {
        // Each listener's own store overrides the one for all listeners, even if only one of them is inline.
        let node = start(
            forms,
            "ssl.client.auth=required\nssl.truststore.location=@ca.pem\nssl.keystore.location=absent",
        );
        for (listener, form) in forms.iter().enumerate() {
            list_by_file(
                &node,
                listener,
                &format!("ssl.truststore.location=@ca.pem\n{form}"),
            )
            .assert_succeeds();
        }
        assert!(!node.process.stderr().contains("ignoring"));
    }
}

#[test]
fn every_form_of_trust_store_works_for_a_listener_and_for_the_command_line() {
    let stored = |name| format!("ssl.truststore.location=@{name}\nssl.truststore.password=STORE");
    let forms = [
        stored("trust.jks"),
        "ssl.truststore.location=@trust.jks".to_owned(),
        stored("trust.p12"),
        stored("trust-open.p12"),
        stored("usual.jks"),
        format!(
            "ssl.truststore.certificates={}",
            text_of("ca.pem").replace('\n', " ")
        ),
    ];
    let own = "ssl.keystore.location=@plain.pem";
    let node = start(&forms, &format!("ssl.client.auth=required\n{own}"));
    let foreign = CertificateAuthority::named("ca");
    let foreign = format!("ssl.keystore.location={}", foreign.issue("client"));
    for (listener, form) in forms.iter().enumerate() {
        list_by_file(&node, listener, &format!("{form}\n{own}")).assert_succeeds();
        list_by_file(&node, listener, &format!("{form}\n{foreign}"))
            .assert_fails_with(&["a client certificate that it trusts"]);
    }
}

#[test]
fn a_key_store_that_is_used_as_a_trust_store_does_not_trust_its_keys_issuers() {
    for name in [
        "keytool.jks",
        "keytool.jceks",
        "keytool-legacy.p12",
        "openssl.p12",
        "key-password.p12",
        "two-keys.p12",
    ] {
        let store = TrustStore {
            certificates: Some(Source::file("store", format!("{KEYS}/{name}"))),
            password: Some(Source::fixed("password", STORE_PASSWORD)),
        };
        let own = X509::from_pem(text_of("plain.pem").as_bytes()).unwrap();
        let mut trusted = store.load().unwrap().unwrap();
        trusted.dedup();
        assert_eq!(trusted, [own], "{name}");
    }
}

#[test]
fn flags_take_stores_with_passwords_from_files_for_listeners_nodes_and_commands() {
    let files = CertificateAuthority::named("unused");
    let store = files.write("store", format!("\u{feff}{STORE_PASSWORD}\r\n"));
    let key = files.write("key", KEY_PASSWORD);
    let flags = |prefix: &str| {
        [
            format!("--{prefix}-cert={KEYS}/keytool.jks"),
            format!("--{prefix}-cert-password-file={store}"),
            format!("--{prefix}-key-password-file={key}"),
            format!("--{prefix}-ca={KEYS}/trust.p12"),
            format!("--{prefix}-ca-password-file={store}"),
        ]
    };
    let mut cluster = Cluster::unstarted(1, &[]);
    cluster.peers = vec![1];
    let others = [
        "--listen=127.0.0.1:0",
        "--listener=SSL://127.0.0.1:0",
        "--superuser=CN=node",
    ];
    cluster.args.extend(others.map(String::from));
    cluster
        .args
        .extend(flags("tls").into_iter().chain(flags("cluster")));
    cluster.start(&[1, 2]);
    assert_eq!(cluster[1].connect().live_brokers(), [1, 2]);
    Process::spawn(list_topics(cluster[2].port_of("SSL")).args(flags("tls"))).assert_succeeds();
}

#[test]
fn a_wrong_or_missing_password_is_named_and_not_shown() {
    let node = start(&[String::new()], "ssl.keystore.location=@plain.pem");
    let dir = temp_dir();
    for (settings, cause) in [
        (
            "location=@keytool.jks\nssl.keystore.password=hunter2",
            "the password is wrong",
        ),
        (
            "location=@openssl.p12\nssl.keystore.password=hunter2",
            "the password is wrong",
        ),
        (
            "location=@openssl.p12\nssl.keystore.password=hunter2\\u0000",
            "hold no NUL",
        ),
        ("location=@usual.jks", "set ssl.keystore.password"),
        (
            "location=@keytool.jks\nssl.keystore.password=STORE",
            "set ssl.key.password",
        ),
        (
            "location=@keytool.jks\nssl.key.password=hunter2",
            "password of its private key is wrong",
        ),
        (
            "location=@aes.pem\nssl.key.password=hunter2",
            "password of its private key is wrong",
        ),
        (
            "location=@key-password.p12\nssl.keystore.password=STORE",
            "set ssl.key.password",
        ),
        (
            "location=@keytool.jceks\nssl.key.password=hunter2",
            "password of its private key is wrong",
        ),
        (
            "location=@secret-key.jceks",
            "convert it with `keytool -importkeystore",
        ),
        ("location=@traditional.pem", "set ssl.key.password"),
        ("location=@trust.jks", "holds no private key"),
        ("location=-----BEGIN PRIVATE KEY-----hunter2", "not PEM itself"),
        (
            "certificate.chain=-----BEGIN CERTIFICATE-----hunter2",
            "has no END line",
        ),
        (
            "location=@plain.pem\nssl.truststore.location=@trust.p12",
            "set ssl.truststore.password",
        ),
        (
            "location=@plain.pem\nssl.truststore.location=@trust.jks\nssl.truststore.password=hunter2",
            "the password is wrong",
        ),
    ] {
        let settings = format!("ssl.truststore.location=@ca.pem\nssl.keystore.{settings}");
        let server = server_properties(&[String::new()], &format!("ssl.client.auth=required\n{settings}"));
        for mut process in [
            Process::spawn(&mut serve_file(dir.path(), server)),
            list_by_file(&node, 0, &settings),
        ] {
            process.assert_fails_with(&[".properties:", cause]);
            let error = process.stderr();
            assert!(
                !error.contains("hunter2") && !error.contains(STORE_PASSWORD),
                "{error}"
            );
        }
    }
}

#[test]
fn a_damaged_jks_store_is_an_error_and_never_a_panic() {
    let sound = fs::read(format!("{KEYS}/keytool.jks")).unwrap();
    // Without the store's password its checksum is not verified, so the damage reaches the parser.
    let loads = |bytes: &[u8]| {
        let store = KeyStore {
            certificate: Some(Source::fixed("store", bytes)),
            key_password: Some(Source::fixed("password", KEY_PASSWORD)),
            ..KeyStore::default()
        };
        store.load().is_ok()
    };
    assert!(loads(&sound));
    // The header, the key and the first certificate's length are in these bytes.
    for place in 0..260 {
        assert!(!loads(&sound[..place]), "{place}");
        let mut damaged = sound.clone();
        damaged[place] ^= 0xff;
        loads(&damaged);
    }
}

#[test]
fn a_jceks_key_with_a_damaged_number_of_rounds_is_refused() {
    let mut bytes = fs::read(format!("{KEYS}/keytool.jceks")).unwrap();
    // These bytes are the number 10,000 in ASN.1, and the change makes it negative.
    let rounds_at = bytes.windows(4).position(|it| it == [2, 2, 0x27, 0x10]).unwrap();
    bytes[rounds_at + 2] = 0xff;
    let store = KeyStore {
        certificate: Some(Source::fixed("store", bytes)),
        ..KeyStore::default()
    };
    assert!(
        store
            .load()
            .unwrap_err()
            .to_string()
            .contains("its private key cannot be parsed")
    );
}

#[test]
fn a_password_may_be_saved_as_latin_1() {
    let settings = server_properties(&["ssl.keystore.location=@aes.pem".to_owned()], "");
    let file = [settings.as_bytes(), b"ssl.key.password=cl\xe9 #1\r\n"].concat();
    let node = Node::start_command(|dir| serve_file(dir, file));
    list_by_file(&node, 0, "ssl.truststore.location=@ca.pem").assert_succeeds();
}

#[test]
fn the_password_file_that_a_variable_of_kafkas_image_names_is_read_again_on_renewal() {
    let old = CertificateAuthority::named("old");
    let (store, password) = (old.issue("node"), old.write("password", "old-secret\n"));
    let node = Node::start_command(|dir| {
        let mut command = serve_file(dir, server_properties(&[String::new()], ""));
        command.envs([
            ("RAUDAL_KAFKA_ENV", "true"),
            ("KAFKA_SSL_KEYSTORE_FILENAME", &store),
            ("KAFKA_SSL_KEYSTORE_CREDENTIALS", &password),
        ]);
        command
    });
    fs::write(password, format!("{STORE_PASSWORD}\n")).unwrap();
    fs::copy(format!("{KEYS}/openssl.p12"), store).unwrap();
    node.wait_for_log("reloaded the certificate");
    list_by_file(&node, 0, "ssl.truststore.location=@ca.pem").assert_succeeds();
}

#[test]
fn pem_gives_the_same_certificate_however_it_was_saved() {
    let pem = text_of("traditional.pem");
    let chain = |bytes: Vec<u8>| {
        let store = KeyStore {
            certificate: Some(Source::fixed("store", bytes)),
            password: Some(Source::fixed("password", KEY_PASSWORD)),
            ..KeyStore::default()
        };
        store.load().unwrap().unwrap().cert.clone()
    };
    let utf16 = format!("\u{feff}{pem}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for saved in [
        utf16,
        format!("\u{feff}{}", pem.replace('\n', "  \r\n")).into_bytes(),
        format!(
            "Bag Attributes\n    friendlyName: node\n{}",
            pem.replace('\n', "\n\t")
        )
        .into_bytes(),
    ] {
        assert_eq!(chain(saved), chain(pem.clone().into_bytes()));
    }
}

#[test]
fn every_form_is_renewed_without_a_restart_even_with_a_new_password() {
    let old = CertificateAuthority::named("old");
    let pem = fs::read_to_string(old.issue("node")).unwrap();
    let old_store = Pkcs12::builder()
        .cert(&X509::from_pem(pem.as_bytes()).unwrap())
        .pkey(&PKey::private_key_from_pem(pem.as_bytes()).unwrap())
        .build2("old-secret")
        .unwrap();
    let renewed = ["openssl.p12", "keytool.jks", "aes.pem"];
    let paths = renewed.map(|name| old.write(name, old_store.to_der().unwrap()));
    let in_files = |passwords| {
        paths
            .clone()
            .map(|path| format!("ssl.keystore.location={path}\n{passwords}"))
    };
    let line = pem.replace('\n', " ");
    let mut settings = in_files("ssl.keystore.password=old-secret\nssl.key.password=old-secret").to_vec();
    settings.push(format!(
        "ssl.keystore.key={line}\nssl.keystore.certificate.chain={line}\nssl.key.password=unused"
    ));
    let node = start(&settings, "");
    let trusting = |listener, authority: &str| {
        let settings = format!("ssl.truststore.location={authority}");
        list_by_file(&node, listener, &settings).wait().success()
    };
    assert!((0..4).all(|listener| trusting(listener, &old.ca()) && !trusting(listener, "@ca.pem")));

    let mut settings = in_files("ssl.keystore.password=STORE\nssl.key.password=KEY").to_vec();
    settings.push(inline("aes.pem", " "));
    fs::write(
        node.dir().join("server.properties"),
        server_properties(&settings, ""),
    )
    .unwrap();
    for name in renewed {
        fs::copy(format!("{KEYS}/{name}"), old.path(name)).unwrap();
    }
    wait_for("every listener's renewal", || {
        (node.process.stderr().matches("reloaded the certificate").count() >= 4).then_some(())
    });
    assert!((0..4).all(|listener| trusting(listener, "@ca.pem")));
}
