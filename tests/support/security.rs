//! Certificates, SASL logins and ACLs for tests, and a node that requires them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use bytes::Bytes;
use raudal::protocol::wire::*;
use raudal::security::acl::{Operation, PatternType, Permission, ResourceType};
use raudal::security::listener::SaslMechanism;
use raudal::security::sasl::scram::{ClientExchange, Mechanism};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::client::WantsClientCert;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, ConfigBuilder, RootCertStore};
use tempfile::TempDir;

use super::{Connection, Node, quick_group_flags, temp_dir};

pub const ADMIN: &str = "admin";
/// The password of every test user.
pub const PASSWORD: &str = "correct horse";

/// A certificate authority, with a temporary directory for the files that it issues.
pub struct CertificateAuthority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    dir: TempDir,
}

impl CertificateAuthority {
    pub fn named(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let authority = Self {
            issuer,
            dir: temp_dir(),
        };
        authority.write("ca.pem", authority.issuer.pem());
        authority
    }

    /// Writes a file in the authority's directory, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        fs::write(self.dir.path().join(name), contents).unwrap();
        self.path(name)
    }

    pub fn path(&self, name: &str) -> String {
        self.dir.path().join(name).into_os_string().into_string().unwrap()
    }

    /// Returns the path of the authority's own certificate.
    pub fn ca(&self) -> String {
        self.path("ca.pem")
    }

    /// Issues a certificate for `CN=name,O=Test` that is valid for loopback addresses. Returns the path of a file with
    /// the certificate and its key.
    pub fn issue(&self, name: &str) -> String {
        self.issue_with(name, |_| {})
    }

    /// Issues a certificate like [`Self::issue`], after `change` has edited its parameters.
    pub fn issue_with(&self, name: &str, change: impl FnOnce(&mut CertificateParams)) -> String {
        let hosts = [
            "localhost",
            "::1",
            "127.0.0.1",
            "127.0.1.1",
            "127.0.1.2",
            "127.0.1.3",
            "127.0.1.4",
        ];
        let mut params = CertificateParams::new(hosts.map(String::from)).unwrap();
        params.distinguished_name = Default::default();
        params.distinguished_name.push(DnType::OrganizationName, "Test");
        params.distinguished_name.push(DnType::CommonName, name);
        change(&mut params);
        let key = KeyPair::generate().unwrap();
        self.write(
            &format!("{name}.pem"),
            params.signed_by(&key, &self.issuer).unwrap().pem() + &key.serialize_pem(),
        )
    }

    /// Opens a TLS connection that trusts this authority and presents the certificate in the file `own`, if given. The
    /// handshake runs with the first request.
    pub fn connect(&self, port: u16, own: Option<&str>) -> Connection {
        self.connect_in(rustls::ALL_VERSIONS, port, own)
    }

    pub fn connect_in(
        &self,
        versions: &[&'static rustls::SupportedProtocolVersion],
        port: u16,
        own: Option<&str>,
    ) -> Connection {
        let mut connection = Connection::open(port);
        connection.tls = Some(self.session(versions, own));
        connection
    }

    /// Begins the configuration of a client that trusts this authority.
    pub fn client_builder(
        &self,
        versions: &[&'static rustls::SupportedProtocolVersion],
    ) -> ConfigBuilder<ClientConfig, WantsClientCert> {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        ClientConfig::builder_with_provider(Arc::new(raudal::security::tls::provider()))
            .with_protocol_versions(versions)
            .unwrap()
            .with_root_certificates(roots)
    }

    pub fn session(
        &self,
        versions: &[&'static rustls::SupportedProtocolVersion],
        own: Option<&str>,
    ) -> ClientConnection {
        self.session_with("localhost", versions, own)
    }

    /// Returns a TLS session with the server `name`.
    pub fn session_with(
        &self,
        name: &str,
        versions: &[&'static rustls::SupportedProtocolVersion],
        own: Option<&str>,
    ) -> ClientConnection {
        let builder = self.client_builder(versions);
        let config = match own {
            Some(path) => {
                let chain = vec![CertificateDer::from_pem_file(path).unwrap()];
                builder
                    .with_client_auth_cert(chain, PrivateKeyDer::from_pem_file(path).unwrap())
                    .unwrap()
            }
            None => builder.with_no_client_auth(),
        };
        ClientConnection::new(Arc::new(config), name.to_owned().try_into().unwrap()).unwrap()
    }
}

/// Writes a cluster secret that is derived from `name`, and returns the flag that names its file.
pub fn secret_flag(dir: &TempDir, name: &str) -> String {
    let path = dir.path().join(name);
    fs::write(&path, format!("{name:-<32}\n")).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    format!("--cluster-secret-file={}", path.display())
}

/// Returns an ACL that allows a user one operation on one resource.
pub fn acl(user: &str, (operation, kind, name): (Operation, ResourceType, &str)) -> NewAcl {
    NewAcl {
        resource_type: kind.code(),
        resource_name: name.into(),
        resource_pattern_type: PatternType::Literal.code(),
        principal: format!("User:{user}"),
        host: "*".into(),
        operation: operation.code(),
        permission_type: Permission::Allow.code(),
    }
}

/// Returns a filter that matches every ACL.
pub fn every_acl() -> AclFilter {
    const ANY: i8 = 1;
    AclFilter {
        resource_type_filter: ANY,
        pattern_type_filter: ANY,
        operation: ANY,
        permission_type: ANY,
        ..Default::default()
    }
}

impl Connection {
    /// Sends one SaslAuthenticate request. Returns the server's token, or the whole response if it is an error.
    fn pass_token(&mut self, token: Vec<u8>) -> Result<Vec<u8>, SaslAuthenticateResponse> {
        let reply = self.call(&SaslAuthenticateRequest {
            auth_bytes: Secret(token),
        });
        if reply.error_code.is_error() {
            Err(reply)
        } else {
            Ok(reply.auth_bytes.0)
        }
    }

    #[track_caller]
    pub fn log_in(
        &mut self,
        mechanism: SaslMechanism,
        user: &str,
        password: &str,
    ) -> Result<(), SaslAuthenticateResponse> {
        assert_eq!(
            self.call(&SaslHandshakeRequest {
                mechanism: mechanism.name().into()
            })
            .error_code,
            ErrorCode::NONE
        );
        let SaslMechanism::Scram(mechanism) = mechanism else {
            return self.pass_token(format!("\0{user}\0{password}").into()).map(drop);
        };
        let (exchange, first) = ClientExchange::begin(mechanism, user, "nonce");
        let (proof, last) = exchange
            .answer(password.as_bytes(), &self.pass_token(first)?)
            .unwrap();
        self.pass_token(last)
            .map(|signature| proof.verify(&signature).unwrap())
    }

    /// Sets a user's password for both SCRAM mechanisms.
    #[track_caller]
    pub fn set_password(&mut self, user: &str, password: &str) {
        let upsertions = [Mechanism::Sha256, Mechanism::Sha512].map(|mechanism| CredentialUpsertion {
            name: user.into(),
            mechanism: mechanism.code(),
            iterations: 4096,
            salt: Bytes::from_static(b"salt"),
            salted_password: Secret(mechanism.salted_password(password.as_bytes(), b"salt", 4096)),
        });
        // Kafka allows only one change for each user in a request.
        for upsertion in upsertions {
            let reply = self.call(&AlterUserScramCredentialsRequest {
                deletions: vec![],
                upsertions: vec![upsertion],
            });
            assert_eq!(reply.results[0].error_code, ErrorCode::NONE);
        }
    }

    /// Deletes every ACL, and creates these.
    #[track_caller]
    pub fn set_acls(&mut self, creations: impl IntoIterator<Item = NewAcl>) {
        let deleted = self.call(&DeleteAclsRequest {
            filters: vec![every_acl()],
        });
        assert_eq!(deleted.filter_results[0].error_code, ErrorCode::NONE);
        let created = self.call(&CreateAclsRequest {
            creations: creations.into_iter().collect(),
        });
        assert!(
            created.results.iter().all(|result| !result.error_code.is_error()),
            "{created:?}"
        );
    }
}

impl Node {
    /// Starts a node of one shard with ACLs, a plaintext listener and a SASL listener. [`ADMIN`] is a superuser. So are
    /// the anonymous clients of the plaintext listener, so that the other helpers keep working.
    pub fn with_sasl_and_acls(args: &[&str]) -> Self {
        let dir = temp_dir();
        let password = dir.path().join("password");
        fs::write(&password, format!("{PASSWORD}\n")).unwrap();
        let own = [
            "--listen",
            "127.0.0.1:0",
            "--listener",
            "SASL_PLAINTEXT://127.0.0.1:0",
            "--acls",
        ];
        let users = [
            "--superuser",
            "admin;ANONYMOUS",
            "--superuser-password-file",
            password.to_str().unwrap(),
        ];
        Self::start(1, &[&own[..], &users, &quick_group_flags(&[]), args].concat())
    }

    /// Returns the first shard's port on a listener.
    pub fn port_of(&self, listener: &str) -> u16 {
        let names = self.logged::<String>("listening shard=0", "listener");
        let ports = self.logged::<u16>("listening shard=0", "port");
        ports[names
            .iter()
            .position(|name| name == listener)
            .expect("a listener of that name")]
    }

    /// Connects to the SASL listener without logging in.
    pub fn connect_without_login(&self) -> Connection {
        Connection::open(self.port_of("SASL_PLAINTEXT"))
    }

    /// Gives the user a password, and returns a connection that has logged in with it.
    pub fn connect_as(&self, user: &str) -> Connection {
        self.connect().set_password(user, PASSWORD);
        let mut connection = self.connect_without_login();
        connection.log_in(SaslMechanism::Plain, user, PASSWORD).unwrap();
        connection
    }

    #[track_caller]
    pub fn wait_for_log(&self, words: &str) {
        super::wait_for(&format!("{words:?} in the log"), || {
            self.process.stderr().contains(words).then_some(())
        });
    }
}
