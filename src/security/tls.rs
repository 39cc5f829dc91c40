//! A certificate with its private key and trusted authorities, which can be replaced while the node runs.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use jiff::Timestamp;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::pem;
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

/// The reasons why a set of files cannot be used for TLS.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot use {}: {reason}", path.display())]
    UnusableFile { path: PathBuf, reason: String },
    #[error("{} is not the key of the first certificate in {}", key.display(), chain.display())]
    KeyMismatch { key: PathBuf, chain: PathBuf },
    #[error("cannot use {} with {}: {error}", key.display(), chain.display())]
    UnusableKeyPair {
        key: PathBuf,
        chain: PathBuf,
        error: rustls::Error,
    },
    #[error("the certificate in {} {error}", chain.display())]
    InvalidDates { chain: PathBuf, error: ValidityError },
}

/// The PEM files that a [`Tls`] is loaded from, and the TLS versions that it allows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsFiles {
    /// The file with the node's own certificate, followed by any intermediate ones.
    pub chain: PathBuf,
    pub key: PathBuf,
    /// The file with the certificate authorities against which the other side's certificate is verified.
    pub authorities: Option<PathBuf>,
    /// Whether TLS 1.2 is refused.
    pub needs_tls_1_3: bool,
}

impl TlsFiles {
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.chain, &self.key].into_iter().chain(&self.authorities)
    }

    /// Explains why rustls has refused the certificate together with the key.
    fn key_pair_error(&self, error: rustls::Error) -> TlsError {
        let key = self.key.clone();
        let chain = self.chain.clone();
        match error {
            rustls::Error::InconsistentKeys(_) => TlsError::KeyMismatch { key, chain },
            error => TlsError::UnusableKeyPair { key, chain, error },
        }
    }
}

/// Everything that is built from one version of the files.
struct Configs {
    /// One configuration for each [`ClientAuth`], in the order of its variants. Without authorities there is only the
    /// first.
    servers: Vec<Arc<ServerConfig>>,
    client: Arc<ClientConfig>,
    roots: Arc<RootCertStore>,
    validity: Option<Validity>,
    /// A hash of the files' contents, by which a change is detected.
    fingerprint: Vec<u8>,
}

/// The current TLS configurations for one set of files. All shards share this. The lock is held only to clone or
/// replace a pointer, and an established connection never takes it.
pub struct Tls {
    pub files: TlsFiles,
    current: RwLock<Arc<Configs>>,
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.files.fmt(f)
    }
}

impl Tls {
    /// Builds the configurations. `contents` holds the bytes of each of [`TlsFiles::paths`], in that order.
    pub fn new(files: TlsFiles, contents: &[Vec<u8>]) -> Result<Self, TlsError> {
        let configs = Configs::build(&files, contents)?;
        Ok(Self {
            current: Arc::new(configs).into(),
            files,
        })
    }

    /// Switches new connections to the files' new contents, and returns whether those had changed. After an error, the
    /// old certificate stays in use.
    pub fn replace(&self, contents: &[Vec<u8>], now: Timestamp) -> Result<bool, TlsError> {
        if self.current().fingerprint == fingerprint(contents) {
            return Ok(false);
        }
        let configs = Arc::new(Configs::build(&self.files, contents)?);
        // A certificate that is expired or not yet valid must not replace a valid one. If the old one is invalid too,
        // nothing is lost by switching, and the files may bring new authorities.
        if self.current().check_dates(&self.files, now).is_ok() {
            configs.check_dates(&self.files, now)?;
        }
        *self.current.write().unwrap_or_else(PoisonError::into_inner) = configs;
        Ok(true)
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

    pub fn shares_an_authority_with(&self, other: &Self) -> bool {
        let theirs = other.current();
        self.current()
            .roots
            .roots
            .iter()
            .any(|root| theirs.roots.roots.contains(root))
    }
}

/// Returns the cryptographic algorithms that all TLS connections use.
#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone"
)]
pub fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn fingerprint(contents: &[Vec<u8>]) -> Vec<u8> {
    ring::digest::digest(&ring::digest::SHA256, &contents.concat())
        .as_ref()
        .to_vec()
}

fn unusable<E: fmt::Display>(path: &Path) -> impl FnOnce(E) -> TlsError {
    move |error| TlsError::UnusableFile {
        path: path.to_owned(),
        reason: error.to_string(),
    }
}

impl Configs {
    /// Fails if the certificate is expired or not yet valid.
    fn check_dates(&self, files: &TlsFiles, now: Timestamp) -> Result<(), TlsError> {
        match self.validity.and_then(|validity| validity.violation(now)) {
            Some(error) => Err(TlsError::InvalidDates {
                chain: files.chain.clone(),
                error,
            }),
            None => Ok(()),
        }
    }

    fn build(files: &TlsFiles, contents: &[Vec<u8>]) -> Result<Self, TlsError> {
        let chain = pem::certificates(&contents[0]).map_err(unusable(&files.chain))?;
        let key = pem::private_key(&contents[1]).map_err(unusable(&files.key))?;
        let validity = Validity::of_chain(&chain);
        let provider = Arc::new(provider());
        let mut verifiers = vec![WebPkiClientVerifier::no_client_auth()];
        let mut roots = Arc::new(RootCertStore::empty());
        if let Some(path) = &files.authorities {
            roots = Arc::new(pem::authorities(&contents[2]).map_err(unusable(path))?);
            let required = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
            verifiers.push(
                required
                    .clone()
                    .allow_unauthenticated()
                    .build()
                    .map_err(unusable(path))?,
            );
            verifiers.push(required.build().map_err(unusable(path))?);
        }
        let key_pair_error = |error| files.key_pair_error(error);
        let versions = if files.needs_tls_1_3 {
            &[&rustls::version::TLS13]
        } else {
            rustls::ALL_VERSIONS
        };
        let servers = verifiers.into_iter().map(|verifier| {
            let builder = ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(versions)
                .map_err(key_pair_error)?
                .with_client_cert_verifier(verifier);
            let mut server = builder
                .with_single_cert(chain.clone(), key.clone_key())
                .map_err(key_pair_error)?;
            // Session resumption is off. A resumed session skips the check of the certificate, so it would still work
            // after its authority was removed. It would also need a cache that all shards share.
            server.session_storage = Arc::new(NoServerSessionStorage {});
            server.send_tls13_tickets = 0;
            Ok(Arc::new(server))
        });
        let servers = servers.collect::<Result<_, TlsError>>()?;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(versions)
            .map_err(key_pair_error)?
            .with_root_certificates(roots.clone());
        let mut client = builder
            .with_client_auth_cert(chain, key)
            .map_err(key_pair_error)?;
        client.resumption = rustls::client::Resumption::disabled();
        Ok(Self {
            servers,
            client: Arc::new(client),
            roots,
            validity,
            fingerprint: fingerprint(contents),
        })
    }
}
