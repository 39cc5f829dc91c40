//! A node's certificate, key and trusted authorities, which can be replaced while it runs.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use jiff::Timestamp;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::pem;
use super::validity::Validity;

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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsFiles {
    /// The node's own certificate, and then any intermediate ones.
    pub chain: PathBuf,
    pub key: PathBuf,
    pub authorities: Option<PathBuf>,
    /// Otherwise TLS 1.2 will do too.
    pub needs_tls_1_3: bool,
}

impl TlsFiles {
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.chain, &self.key].into_iter().chain(&self.authorities)
    }
}

struct Configs {
    /// One for each [`ClientAuth`]. Without authorities, the last two are missing.
    servers: Vec<Arc<ServerConfig>>,
    client: Arc<ClientConfig>,
    roots: Arc<RootCertStore>,
    validity: Option<Validity>,
    /// Of the files that all this came from.
    fingerprint: Vec<u8>,
}

/// Only a new connection takes its lock, and only for as long as it takes to copy a pointer.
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
    /// `contents` has the bytes of each of [`TlsFiles::paths`].
    pub fn new(files: TlsFiles, contents: &[Vec<u8>]) -> Result<Self, String> {
        Ok(Self { current: Arc::new(Configs::build(&files, contents)?).into(), files })
    }

    /// Takes effect for new connections, and says whether anything was new. After an error, the old certificate stays.
    pub fn replace(&self, contents: &[Vec<u8>], now: Timestamp) -> Result<bool, String> {
        if self.current().fingerprint == fingerprint(contents) {
            return Ok(false);
        }
        let configs = Arc::new(Configs::build(&self.files, contents)?);
        // If no client accepts the old one either, the files may bring new authorities at no loss.
        if self.current().check_dates(&self.files, now).is_ok() {
            configs.check_dates(&self.files, now)?;
        }
        *self.current.write().unwrap_or_else(PoisonError::into_inner) = configs;
        Ok(true)
    }

    /// Of the certificate in use.
    pub fn validity(&self) -> Option<Validity> {
        self.current().validity
    }

    fn current(&self) -> Arc<Configs> {
        self.current.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// `None` if that asks for certificates, and there are no authorities to check them against.
    pub fn server_config(&self, client_auth: ClientAuth) -> Option<Arc<ServerConfig>> {
        self.current().servers.get(client_auth as usize).cloned()
    }

    /// Shows the node's certificate, and trusts its authorities.
    pub fn client_config(&self) -> Arc<ClientConfig> {
        self.current().client.clone()
    }

    pub fn shares_an_authority_with(&self, other: &Self) -> bool {
        let theirs = other.current();
        self.current().roots.roots.iter().any(|root| theirs.roots.roots.contains(root))
    }
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone")]
pub fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn fingerprint(contents: &[Vec<u8>]) -> Vec<u8> {
    ring::digest::digest(&ring::digest::SHA256, &contents.concat()).as_ref().to_vec()
}

fn unusable<E: fmt::Display>(path: &Path) -> impl FnOnce(E) -> String {
    move |error| format!("cannot use {}: {error}", path.display())
}

impl Configs {
    fn check_dates(&self, files: &TlsFiles, now: Timestamp) -> Result<(), String> {
        let checked = self.validity.map_or(Ok(()), |validity| validity.check(now));
        checked.map_err(|fault| format!("the certificate in {} {fault}", files.chain.display()))
    }

    fn build(files: &TlsFiles, contents: &[Vec<u8>]) -> Result<Self, String> {
        let chain = pem::certificates(&contents[0]).map_err(unusable(&files.chain))?;
        let key = pem::private_key(&contents[1]).map_err(unusable(&files.key))?;
        let validity = Validity::of_chain(&chain);
        let provider = Arc::new(provider());
        let mut verifiers = vec![WebPkiClientVerifier::no_client_auth()];
        let mut roots = Arc::new(RootCertStore::empty());
        if let Some(path) = &files.authorities {
            roots = Arc::new(pem::authorities(&contents[2]).map_err(unusable(path))?);
            let required = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
            verifiers.push(required.clone().allow_unauthenticated().build().map_err(unusable(path))?);
            verifiers.push(required.build().map_err(unusable(path))?);
        }
        let misfit = |error| {
            let key = files.key.display();
            let chain = files.chain.display();
            match error {
                rustls::Error::InconsistentKeys(_) => {
                    format!("{key} is not the key of the first certificate in {chain}")
                }
                other => format!("cannot use {key} with {chain}: {other}"),
            }
        };
        let versions = if files.needs_tls_1_3 { &[&rustls::version::TLS13] } else { rustls::ALL_VERSIONS };
        let servers = verifiers.into_iter().map(|verifier| {
            let builder = ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(versions)
                .map_err(misfit)?
                .with_client_cert_verifier(verifier);
            let mut server = builder.with_single_cert(chain.clone(), key.clone_key()).map_err(misfit)?;
            // A resumed session would outlive the authority that vouched for it, in a cache that shards share.
            server.session_storage = Arc::new(NoServerSessionStorage {});
            server.send_tls13_tickets = 0;
            Ok(Arc::new(server))
        });
        let servers = servers.collect::<Result<_, String>>()?;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(versions)
            .map_err(misfit)?
            .with_root_certificates(roots.clone());
        let mut client = builder.with_client_auth_cert(chain, key).map_err(misfit)?;
        client.resumption = rustls::client::Resumption::disabled();
        Ok(Self { servers, client: Arc::new(client), roots, validity, fingerprint: fingerprint(contents) })
    }
}
