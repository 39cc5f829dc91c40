//! A certificate with its private key and trusted authorities, which can be replaced while the node runs.

use std::fmt;
use std::sync::{Arc, PoisonError, RwLock};

use jiff::Timestamp;
use openssl::sha::Sha256;
use openssl::x509::X509;
use rustls::crypto::CryptoProvider;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoClientAuth, NoServerSessionStorage};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ServerConfig, SupportedProtocolVersion};

use super::keys::{KeyError, KeyStore, TrustStore};
use super::trust::{ClientVerifier, ServerVerifier};
use super::validity::{Validity, ValidityError};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum ClientAuth {
    /// Clients show no certificate
    #[default]
    None,
    /// A client may show one, and is anonymous without it
    Requested,
    /// Every client must show one
    Required,
}

/// The reasons why [`TlsSources`] cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error(transparent)]
    Keys(#[from] KeyError),
    #[error("TLS needs a certificate")]
    NoCertificate,
    #[error("cannot set up TLS: {0}")]
    Setup(#[from] rustls::Error),
    #[error("the certificate in {chain} {error}")]
    InvalidDates { chain: String, error: ValidityError },
}

/// The stores that a [`Tls`] is loaded from, and the TLS versions that it allows.
#[derive(Clone)]
pub struct TlsSources {
    pub key_store: KeyStore,
    /// The certificates against which the other side's certificate is verified.
    pub trust_store: TrustStore,
    /// Whether TLS 1.2 is refused.
    pub needs_tls_1_3: bool,
    /// Whether a node that this node dials may have a certificate for another host name.
    pub ignores_host_name: bool,
}

impl TlsSources {
    /// Reads the stores. Returns sources that always give what was read, and a hash of that. The passwords are not
    /// part of the hash, because a new password matters only together with a new store.
    fn snapshot(&self) -> Result<(Self, Fingerprint), KeyError> {
        let mut snapshot = self.clone();
        let mut hash = Sha256::new();
        let stores = [
            &mut snapshot.key_store.certificate,
            &mut snapshot.key_store.key,
            &mut snapshot.trust_store.certificates,
        ];
        for source in stores.into_iter().flatten() {
            *source = source.snapshot()?;
            hash.update(&source.read()?);
        }
        Ok((snapshot, hash.finish()))
    }
}

/// Shows the file or the property that has the certificate.
impl fmt::Display for TlsSources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut certificate = self.key_store.certificate.iter();
        certificate.try_for_each(|source| write!(f, "{source}"))
    }
}

/// A hash of the stores' contents, by which a change is detected.
type Fingerprint = [u8; 32];

/// Everything that is built from one version of the stores.
struct Configs {
    /// One configuration for each [`ClientAuth`], in the order of its variants. Without a trust store there is only the
    /// first.
    servers: Vec<Arc<ServerConfig>>,
    client: Arc<ClientConfig>,
    identity: Arc<CertifiedKey>,
    trusted: Vec<X509>,
    validity: Option<Validity>,
    fingerprint: Fingerprint,
}

/// The current TLS configurations for one set of stores. All shards share this. The lock is held only to clone or
/// replace a pointer, and an established connection never takes it.
pub struct Tls {
    pub sources: TlsSources,
    current: RwLock<Arc<Configs>>,
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.sources)
    }
}

impl Tls {
    /// Reads the stores, and builds the configurations.
    pub fn load(sources: TlsSources) -> Result<Self, TlsError> {
        let (snapshot, fingerprint) = sources.snapshot()?;
        Ok(Self {
            current: Arc::new(Configs::build(&snapshot, fingerprint)?).into(),
            sources,
        })
    }

    /// Reads the stores again, switches new connections to them, and returns whether they had changed. After an error,
    /// the old certificate stays in use. This blocks, so it must not run on a shard.
    pub fn reload(&self, now: Timestamp) -> Result<bool, TlsError> {
        let (snapshot, fingerprint) = self.sources.snapshot()?;
        if self.current().fingerprint == fingerprint {
            return Ok(false);
        }
        let configs = Arc::new(Configs::build(&snapshot, fingerprint)?);
        // A certificate that is expired or not yet valid must not replace a valid one. If the old one is invalid too,
        // nothing is lost by switching, and the stores may bring new authorities.
        if self.current().check_dates(&self.sources, now).is_ok() {
            configs.check_dates(&self.sources, now)?;
        }
        *self.current.write().unwrap_or_else(PoisonError::into_inner) = configs;
        Ok(true)
    }

    /// Returns the current certificate chain and its key.
    pub fn identity(&self) -> Arc<CertifiedKey> {
        self.current().identity.clone()
    }

    /// Returns the certificates that are trusted now.
    pub fn trusted(&self) -> Vec<X509> {
        self.current().trusted.clone()
    }

    /// Returns the period in which the current certificate is valid.
    pub fn validity(&self) -> Option<Validity> {
        self.current().validity
    }

    fn current(&self) -> Arc<Configs> {
        self.current
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    /// Returns the configuration for accepting a connection. Returns `None` if `client_auth` asks for client
    /// certificates and there are no authorities to verify them.
    pub fn server_config(&self, client_auth: ClientAuth) -> Option<Arc<ServerConfig>> {
        self.current().servers.get(client_auth as usize).cloned()
    }

    /// Returns the configuration for connecting to another node, which presents this certificate and trusts these
    /// authorities.
    pub fn client_config(&self) -> Arc<ClientConfig> {
        self.current().client.clone()
    }

    /// Returns whether both trust a certificate with the same key.
    pub fn shares_an_authority_with(&self, other: &Self) -> bool {
        let keys = |tls: &Self| -> Vec<_> {
            tls.current()
                .trusted
                .iter()
                .flat_map(|it| it.public_key())
                .collect()
        };
        let theirs = keys(other);
        keys(self)
            .iter()
            .any(|key| theirs.iter().any(|their| their.public_eq(key)))
    }
}

/// Returns the cryptographic algorithms that all TLS connections use.
#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone"
)]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Builds the configuration of a client, which presents `identity` if the server asks for a certificate.
pub(crate) fn client_config(
    provider: CryptoProvider,
    versions: &[&'static SupportedProtocolVersion],
    verifier: ServerVerifier,
    identity: Option<Arc<CertifiedKey>>,
) -> Result<ClientConfig, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(Arc::new(provider))
        .with_protocol_versions(versions)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    Ok(match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
        None => builder.with_no_client_auth(),
    })
}

impl Configs {
    /// Fails if the certificate is expired or not yet valid.
    fn check_dates(&self, sources: &TlsSources, now: Timestamp) -> Result<(), TlsError> {
        match self.validity.and_then(|validity| validity.violation(now)) {
            Some(error) => Err(TlsError::InvalidDates {
                chain: sources.to_string(),
                error,
            }),
            None => Ok(()),
        }
    }

    fn build(sources: &TlsSources, fingerprint: Fingerprint) -> Result<Self, TlsError> {
        let identity = sources.key_store.load()?.ok_or(TlsError::NoCertificate)?;
        let trusted = sources.trust_store.load()?.unwrap_or_default();
        let mut verifiers: Vec<Arc<dyn ClientCertVerifier>> = vec![Arc::new(NoClientAuth)];
        if !trusted.is_empty() {
            for is_required in [false, true] {
                verifiers.push(Arc::new(ClientVerifier::new(&trusted, is_required)?));
            }
        }
        let versions = if sources.needs_tls_1_3 {
            &[&rustls::version::TLS13]
        } else {
            rustls::ALL_VERSIONS
        };
        let servers = verifiers.into_iter().map(|verifier| {
            let mut server = ServerConfig::builder_with_provider(Arc::new(provider()))
                .with_protocol_versions(versions)?
                .with_client_cert_verifier(verifier)
                .with_cert_resolver(Arc::new(SingleCertAndKey::from(identity.clone())));
            // Session resumption is off. A resumed session skips the check of the certificate, so it would still work
            // after its authority was removed. It would also need a cache that all shards share.
            server.session_storage = Arc::new(NoServerSessionStorage {});
            server.send_tls13_tickets = 0;
            Ok(Arc::new(server))
        });
        let servers = servers.collect::<Result<_, TlsError>>()?;
        let verifier = ServerVerifier {
            trusted: trusted.clone(),
            ignores_host_name: sources.ignores_host_name,
            allows_sha1: true,
        };
        let mut client = client_config(provider(), versions, verifier, Some(identity.clone()))?;
        client.resumption = rustls::client::Resumption::disabled();
        Ok(Self {
            servers,
            client: Arc::new(client),
            validity: Validity::of_chain(&identity.cert),
            identity,
            trusted,
            fingerprint,
        })
    }
}
