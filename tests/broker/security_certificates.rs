//! Which certificates the node and the command line accept, and which they refuse.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use openssl::asn1::Asn1Time;
use openssl::bn::BigNum;
use openssl::dsa::Dsa;
use openssl::hash::MessageDigest;
use openssl::pkey::{PKey, Private};
use openssl::rsa::Rsa;
use openssl::ssl::{SslConnector, SslMethod, SslVersion};
use openssl::x509::extension::{BasicConstraints, ExtendedKeyUsage, SubjectAlternativeName};
use openssl::x509::{X509, X509Builder, X509Name};
use raudal::protocol::wire::ApiVersionsRequest;
use raudal::security::tls::provider;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tempfile::TempDir;

use crate::support::*;

/// What a certificate has beyond its subject and its key. With only dates, a hash or a serial number, it is of X.509 version 1.
#[derive(Clone, Copy)]
enum With {
    AuthorityFlag,
    Host(&'static str),
    /// An extended key usage, such as `serverAuth`.
    Purpose(&'static str),
    /// The first and the last day of its validity, counted from today.
    Days(i64, i64),
    Hash(fn() -> MessageDigest),
    /// A serial number of 32 bytes, where RFC 5280 allows 20.
    LongSerial,
}

/// A private key, with its certificate followed by all of its issuers.
#[derive(Clone)]
struct Identity {
    key: PKey<Private>,
    chain: Vec<X509>,
}

fn p256() -> PKey<Private> {
    PKey::ec_gen("P-256").unwrap()
}

fn rsa(bits: u32) -> PKey<Private> {
    PKey::from_rsa(Rsa::generate(bits).unwrap()).unwrap()
}

fn day(from_today: i64) -> Asn1Time {
    let now_s = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    Asn1Time::from_unix(now_s + from_today * 86_400).unwrap()
}

impl Identity {
    fn new(name: &str, key: PKey<Private>, issuer: Option<&Self>, properties: &[With]) -> Self {
        let mut subject = X509Name::builder().unwrap();
        subject.append_entry_by_text("CN", name).unwrap();
        let subject = subject.build();
        let mut builder = X509Builder::new().unwrap();
        builder.set_subject_name(&subject).unwrap();
        let issuer_name = issuer.map_or(&*subject, |issuer| issuer.chain[0].subject_name());
        builder.set_issuer_name(issuer_name).unwrap();
        builder.set_pubkey(&key).unwrap();
        let (mut first_day, mut last_day, mut hash) = (-1, 30, MessageDigest::sha256());
        for property in properties {
            let extension = match *property {
                With::AuthorityFlag => BasicConstraints::new().critical().ca().build(),
                With::Host(host) => SubjectAlternativeName::new()
                    .dns(host)
                    .build(&builder.x509v3_context(None, None)),
                With::Purpose(purpose) => ExtendedKeyUsage::new().other(purpose).build(),
                With::Days(first, last) => {
                    (first_day, last_day) = (first, last);
                    continue;
                }
                With::Hash(other) => {
                    hash = other();
                    continue;
                }
                With::LongSerial => {
                    let serial = BigNum::from_slice(&[7; 32]).unwrap().to_asn1_integer().unwrap();
                    builder.set_serial_number(&serial).unwrap();
                    continue;
                }
            };
            builder.set_version(2).unwrap();
            builder.append_extension(extension.unwrap()).unwrap();
        }
        builder.set_not_before(&day(first_day)).unwrap();
        builder.set_not_after(&day(last_day)).unwrap();
        builder
            .sign(issuer.map_or(&key, |issuer| &issuer.key), hash)
            .unwrap();
        let mut chain = vec![builder.build()];
        chain.extend(issuer.iter().flat_map(|issuer| issuer.chain.clone()));
        Self { key, chain }
    }

    fn self_signed(name: &str, properties: &[With]) -> Self {
        Self::new(name, p256(), None, properties)
    }

    fn issue(&self, name: &str, properties: &[With]) -> Self {
        Self::new(name, p256(), Some(self), properties)
    }

    fn pem(&self) -> Vec<u8> {
        let chain = self
            .chain
            .iter()
            .flat_map(|certificate| certificate.to_pem().unwrap());
        chain
            .chain(self.key.private_key_to_pem_pkcs8().unwrap())
            .collect()
    }
}

/// A node that requires a client certificate, and that trusts the same certificates as its clients do.
struct Site {
    node: Node,
    dir: TempDir,
}

impl Site {
    fn start(own: &Identity, trusted: &[&Identity]) -> Self {
        let dir = temp_dir();
        let trusted = trusted
            .iter()
            .flat_map(|identity| identity.chain[0].to_pem().unwrap());
        std::fs::write(dir.path().join("ca.pem"), Vec::from_iter(trusted)).unwrap();
        std::fs::write(dir.path().join("node.pem"), own.pem()).unwrap();
        let path = dir.path().display();
        let (cert, ca) = (
            format!("--tls-cert={path}/node.pem"),
            format!("--tls-ca={path}/ca.pem"),
        );
        let node = Node::start(
            1,
            &[
                "--listener=SSL://127.0.0.1:0",
                "--advertise=localhost",
                &cert,
                &ca,
            ],
        );
        Self { node, dir }
    }

    fn list_topics(&self, own: &Identity) -> Process {
        std::fs::write(self.dir.path().join("client.pem"), own.pem()).unwrap();
        let mut command = raudal();
        command
            .current_dir(&self.dir)
            .args(["topic", "list", "--tls-ca=ca.pem", "--tls-cert=client.pem"]);
        Process::spawn(command.arg(format!("--bootstrap=localhost:{}", self.node.port_of("SSL"))))
    }

    /// Sends a request with OpenSSL's client, which shares no TLS code with the node's. Returns the error, if any.
    fn refusal(&self, own: &Identity, version: SslVersion) -> Option<String> {
        let mut client = SslConnector::builder(SslMethod::tls_client()).unwrap();
        // The client must present even a weak certificate, so that it is the node that refuses it.
        client.set_security_level(0);
        client.set_min_proto_version(Some(version)).unwrap();
        client.set_max_proto_version(Some(version)).unwrap();
        client.set_ca_file(self.dir.path().join("ca.pem")).unwrap();
        client.set_certificate(&own.chain[0]).unwrap();
        client.set_private_key(&own.key).unwrap();
        for issuer in &own.chain[1..] {
            client.add_extra_chain_cert(issuer.clone()).unwrap();
        }
        let socket = TcpStream::connect(("127.0.0.1", self.node.port_of("SSL"))).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        match client.build().connect("localhost", socket) {
            Ok(stream) => first_error(stream),
            Err(error) => Some(error.to_string()),
        }
    }
}

/// Sends a request, and returns the error that comes in place of its response, if there is one.
fn first_error(mut stream: impl Read + Write) -> Option<String> {
    let sent = stream.write_all(&frame(&ApiVersionsRequest::default(), 0, 1, &[]));
    // If the node has already closed the connection, its alert is still there to be read.
    stream
        .read_exact(&mut [0])
        .and(sent)
        .err()
        .map(|error| error.to_string())
}

const VERSIONS: [SslVersion; 2] = [SslVersion::TLS1_2, SslVersion::TLS1_3];

#[test]
fn version_1_works_as_node_client_and_authority_with_every_kind_of_key() {
    let authority = Identity::self_signed("ca", &[]);
    for key in [
        p256(),
        PKey::ec_gen("P-384").unwrap(),
        PKey::ec_gen("P-521").unwrap(),
        PKey::generate_ed25519().unwrap(),
        rsa(1024),
    ] {
        let own = Identity::new("localhost", key, Some(&authority), &[]);
        assert_eq!([own.chain[0].version(), own.chain[1].version()], [0, 0]);
        let site = Site::start(&own, &[&authority]);
        site.list_topics(&own).assert_succeeds();
        assert_eq!(VERSIONS.map(|version| site.refusal(&own, version)), [None, None]);
    }
}

#[test]
fn sha_1_is_accepted_from_a_named_authority_and_not_from_the_systems() {
    let authority = Identity::self_signed("ca", &[]);
    let own = authority.issue("localhost", &[With::Hash(MessageDigest::sha1)]);
    let site = Site::start(&own, &[&authority]);
    site.list_topics(&own).assert_succeeds();

    let mut command = raudal();
    command.env("SSL_CERT_FILE", site.dir.path().join("ca.pem"));
    command.args(["topic", "list", "--tls", "--bootstrap"]);
    Process::spawn(command.arg(format!("localhost:{}", site.node.port_of("SSL"))))
        .assert_fails_with(&["too weak"]);
}

#[test]
fn a_certificate_with_a_long_serial_number_has_its_user_and_its_dates() {
    let authority = Identity::self_signed("ca", &[]);
    let site = Site::start(&authority.issue("localhost", &[With::LongSerial]), &[&authority]);
    site.list_topics(&authority.issue("client", &[With::LongSerial]))
        .assert_succeeds();
    let expired = authority.issue("localhost", &[With::LongSerial, With::Days(-9, -1)]);
    std::fs::write(site.dir.path().join("node.pem"), expired.pem()).unwrap();
    site.node.wait_for_log("expired at");
}

#[test]
fn a_dsa_key_is_refused_with_the_command_that_makes_another() {
    let authority = Identity::self_signed("ca", &[]);
    let key = PKey::from_dsa(Dsa::generate(1024).unwrap()).unwrap();
    Site::start(&authority.issue("localhost", &[]), &[&authority])
        .list_topics(&Identity::new("client", key, Some(&authority), &[]))
        .assert_fails_with(&["client.pem", "keytool -genkeypair -keyalg RSA"]);
}

#[test]
fn a_certificate_that_is_trusted_itself_needs_no_authority() {
    let unknown = Identity::self_signed("ca", &[With::AuthorityFlag]);
    let trusted = [
        Identity::self_signed("localhost", &[With::AuthorityFlag]),
        Identity::self_signed("localhost", &[With::Host("localhost")]),
        Identity::self_signed("localhost", &[]),
        unknown.issue("localhost", &[]),
    ];
    for own in &trusted {
        let site = Site::start(own, &trusted.each_ref());
        site.list_topics(own).assert_succeeds();
        for stranger in [
            Identity::self_signed("localhost", &[]),
            unknown.issue("localhost", &[]),
        ] {
            site.list_topics(&stranger)
                .assert_fails_with(&["a client certificate that it trusts"]);
        }
    }
}

#[test]
fn an_old_and_a_new_authority_may_have_the_same_subject() {
    let [old, new, foreign] = [(); 3].map(|()| Identity::self_signed("ca", &[With::AuthorityFlag]));
    let issue = |authority: &Identity| {
        let mut own = authority.issue("localhost", &[]);
        own.chain.truncate(1);
        own
    };
    for (node, client) in [(&old, &new), (&new, &old)] {
        let site = Site::start(&issue(node), &[&old, &new]);
        site.list_topics(&issue(client)).assert_succeeds();
        site.list_topics(&client.issue("with its issuer", &[]))
            .assert_succeeds();
        site.list_topics(&issue(&foreign))
            .assert_fails_with(&["a client certificate that it trusts"]);
    }
}

/// Returns certificates for `localhost` that nobody may accept, each with words from the reason. `pinned` must be
/// trusted besides `authority`.
fn unacceptable(authority: &Identity, pinned: &Identity) -> Vec<(Identity, &'static str)> {
    let intermediate = |issuer: Identity, depth| issuer.issue(&format!("ca{depth}"), &[With::AuthorityFlag]);
    let issuers = [
        (
            Identity::self_signed("foreign", &[With::AuthorityFlag]),
            "UnknownIssuer",
        ),
        (authority.issue("version 1 leaf", &[]), "invalid CA certificate"),
        (
            authority.issue("version 3 leaf", &[With::Host("leaf")]),
            "invalid CA certificate",
        ),
        (pinned.clone(), "invalid CA certificate"),
        (
            authority.issue("expired", &[With::AuthorityFlag, With::Days(-9, -1)]),
            "Expired",
        ),
        (
            (0..9).fold(authority.clone(), intermediate),
            "more than 10 certificates",
        ),
    ];
    let properties = [
        (With::Days(-9, -1), "Expired"),
        (With::Days(1, 9), "NotValidYet"),
        (With::Purpose("codeSigning"), "InvalidPurpose"),
    ];
    let by_issuer = issuers.map(|(issuer, reason)| (issuer.issue("localhost", &[]), reason));
    let by_property =
        properties.map(|(property, reason)| (authority.issue("localhost", &[property]), reason));
    let short_key = Identity::new("short key", rsa(512), Some(authority), &[With::AuthorityFlag]);
    let with_rsa = Identity::new("RSA", rsa(1024), Some(authority), &[With::AuthorityFlag]);
    let forger = Identity {
        key: p256(),
        ..authority.clone()
    };
    // SHA-1 is allowed, and must not excuse any other fault.
    let sha1 = With::Hash(MessageDigest::sha1);
    let by_signature = [
        (
            with_rsa.issue("localhost", &[With::Hash(MessageDigest::md5)]),
            "too weak",
        ),
        (short_key.issue("localhost", &[sha1]), "too weak"),
        (
            authority.issue("localhost", &[sha1, With::Days(-9, -1)]),
            "Expired",
        ),
        (forger.issue("localhost", &[sha1]), "BadSignature"),
    ];
    by_issuer
        .into_iter()
        .chain(by_property)
        .chain(by_signature)
        .collect()
}

#[test]
fn the_node_refuses_expired_foreign_and_misused_certificates() {
    let authority = Identity::self_signed("ca", &[]);
    let pinned = Identity::self_signed("other", &[]).issue("pinned", &[]);
    let mut cases = unacceptable(&authority, &pinned);
    cases.push((
        authority.issue("server", &[With::Purpose("serverAuth")]),
        "InvalidPurpose",
    ));
    for (own, reason) in cases {
        // Each case has its own node, because a node limits how many warnings it logs.
        let site = Site::start(&authority.issue("localhost", &[]), &[&authority, &pinned]);
        for version in VERSIONS {
            assert!(site.refusal(&own, version).is_some(), "{reason}");
        }
        site.node.wait_for_log(reason);
        assert_eq!(site.refusal(&pinned, SslVersion::TLS1_3), None);
    }
}

#[test]
fn a_command_refuses_expired_foreign_and_misused_certificates_and_other_hosts() {
    let authority = Identity::self_signed("ca", &[]);
    let pinned = Identity::self_signed("other", &[]).issue("pinned", &[]);
    let mut cases = unacceptable(&authority, &pinned);
    cases.extend([
        (
            authority.issue("localhost", &[With::Purpose("clientAuth")]),
            "InvalidPurpose",
        ),
        (authority.issue("elsewhere", &[]), "only valid for CN=elsewhere"),
        // The common name counts only if there is no alternative name.
        (
            authority.issue("localhost", &[With::Host("elsewhere")]),
            "only valid for elsewhere",
        ),
    ]);
    for (own, reason) in cases {
        let reason = match reason {
            "UnknownIssuer" | "BadSignature" => "no trusted authority has signed",
            other => other,
        };
        Site::start(&own, &[&authority, &pinned])
            .list_topics(&pinned)
            .assert_fails_with(&["has a certificate", reason]);
    }
}

#[test]
fn a_client_that_lacks_the_key_of_its_certificate_is_refused() {
    let authority = CertificateAuthority::named("ca");
    let own = Identity::self_signed("client", &[]);
    let trusted = authority.write("trusted.pem", own.pem());
    let flags = [
        "--listener=SSL://127.0.0.1:0",
        "--tls-cert",
        &authority.issue("node"),
        "--tls-ca",
        &trusted,
    ];
    let node = Node::start(1, &flags);
    for version in rustls::ALL_VERSIONS {
        for (key, is_refused) in [(own.key.clone(), false), (p256(), true)] {
            let key = PrivatePkcs8KeyDer::from(key.private_key_to_pkcs8().unwrap());
            let key = provider().key_provider.load_private_key(key.into()).unwrap();
            let identity = CertifiedKey::new(vec![own.chain[0].to_der().unwrap().into()], key);
            let config = authority
                .client_builder(&[version])
                .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
            let mut connection = Connection::open(node.port_of("SSL"));
            let session = rustls::ClientConnection::new(config.into(), "localhost".try_into().unwrap());
            connection.tls = Some(session.unwrap());
            assert_eq!(first_error(connection).is_some(), is_refused);
        }
    }
    node.wait_for_log("BadSignature");
}
