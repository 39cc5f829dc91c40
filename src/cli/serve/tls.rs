//! The flags for TLS, and how they combine with the configuration file into the certificates of the listeners and of
//! the cluster port.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;

use super::problems::Problems;
use crate::cli::key_flags::KeyFlags;
use crate::config::ConfigFile;
use crate::security::keys::{KeyStore, TrustStore};
use crate::security::listener::{ListenerConfig, Protocol};
use crate::security::nodes::ClusterTls;
use crate::security::principal::NameRules;
use crate::security::tls::{ClientAuth, Tls, TlsError, TlsSources};

#[derive(Args)]
#[command(next_help_heading = "Security")]
pub struct TlsArgs {
    /// The node's certificate and any intermediate ones, as PEM, JKS or PKCS #12. This and the other files are read again when they change
    #[arg(long, value_name = "FILE", env = "RAUDAL_TLS_CERT")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM [default: in the certificate's file]
    #[arg(long, value_name = "FILE", env = "RAUDAL_TLS_KEY", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The authorities that sign clients' certificates, as PEM, JKS or PKCS #12
    #[arg(long, value_name = "FILE", env = "RAUDAL_TLS_CA")]
    tls_ca: Option<PathBuf>,
    /// A file that holds the password of --tls-cert
    #[arg(long, value_name = "FILE", env = "RAUDAL_TLS_CERT_PASSWORD_FILE")]
    tls_cert_password_file: Option<PathBuf>,
    /// A file that holds the password of its private key [default: that of --tls-cert]
    #[arg(long, value_name = "FILE", env = "RAUDAL_TLS_KEY_PASSWORD_FILE")]
    tls_key_password_file: Option<PathBuf>,
    /// A file that holds the password of --tls-ca
    #[arg(long, value_name = "FILE", env = "RAUDAL_TLS_CA_PASSWORD_FILE")]
    tls_ca_password_file: Option<PathBuf>,
    /// Whether SSL listeners ask for a certificate, whose subject is then the user [default: required with --tls-ca, else none]
    #[arg(long, value_enum, env = "RAUDAL_TLS_CLIENT_AUTH")]
    tls_client_auth: Option<ClientAuth>,
    /// How a subject becomes a user's name, as in Kafka's ssl.principal.mapping.rules [default: the whole subject]
    #[arg(long, value_name = "RULES", env = "RAUDAL_TLS_NAME_RULES")]
    tls_name_rules: Option<NameRules>,
    /// The authorities that sign the nodes' certificates. It turns on mutual TLS between nodes
    #[arg(long, value_name = "FILE", env = "RAUDAL_CLUSTER_CA")]
    cluster_ca: Option<PathBuf>,
    /// The certificate that the node shows to other nodes [default: as --tls-cert]
    #[arg(
        long,
        value_name = "FILE",
        env = "RAUDAL_CLUSTER_CERT",
        requires = "cluster_ca"
    )]
    cluster_cert: Option<PathBuf>,
    /// Its private key [default: in that certificate's file]
    #[arg(
        long,
        value_name = "FILE",
        env = "RAUDAL_CLUSTER_KEY",
        requires = "cluster_cert"
    )]
    cluster_key: Option<PathBuf>,
    /// A file that holds the password of --cluster-cert
    #[arg(
        long,
        value_name = "FILE",
        env = "RAUDAL_CLUSTER_CERT_PASSWORD_FILE",
        requires = "cluster_cert"
    )]
    cluster_cert_password_file: Option<PathBuf>,
    /// A file that holds the password of its private key [default: that of --cluster-cert]
    #[arg(
        long,
        value_name = "FILE",
        env = "RAUDAL_CLUSTER_KEY_PASSWORD_FILE",
        requires = "cluster_cert"
    )]
    cluster_key_password_file: Option<PathBuf>,
    /// A file that holds the password of --cluster-ca
    #[arg(
        long,
        value_name = "FILE",
        env = "RAUDAL_CLUSTER_CA_PASSWORD_FILE",
        requires = "cluster_ca"
    )]
    cluster_ca_password_file: Option<PathBuf>,
}

impl TlsArgs {
    /// Reads the password files. Each is read once here, and not once for each listener, because it may be a pipe.
    pub fn read_passwords(&self, problems: &mut Problems) -> Option<TlsFlags<'_>> {
        let of_listeners = KeyFlags {
            prefix: "--tls",
            cert: &self.tls_cert,
            key: &self.tls_key,
            ca: &self.tls_ca,
            cert_password_file: &self.tls_cert_password_file,
            key_password_file: &self.tls_key_password_file,
            ca_password_file: &self.tls_ca_password_file,
        }
        .stores();
        let of_cluster = KeyFlags {
            prefix: "--cluster",
            cert: &self.cluster_cert,
            key: &self.cluster_key,
            ca: &self.cluster_ca,
            cert_password_file: &self.cluster_cert_password_file,
            key_password_file: &self.cluster_key_password_file,
            ca_password_file: &self.cluster_ca_password_file,
        }
        .stores();
        let (of_listeners, of_cluster) = (problems.note(of_listeners), problems.note(of_cluster));
        let ((key_store, trust_store), (cluster_key_store, cluster_trust_store)) =
            of_listeners.zip(of_cluster)?;
        Some(TlsFlags {
            args: self,
            key_store,
            trust_store,
            cluster_key_store,
            cluster_trust_store,
        })
    }

    pub fn has_cluster_ca(&self) -> bool {
        self.cluster_ca.is_some()
    }

    /// Returns a flag that is given although no listener would use it.
    pub fn unused_flag(&self, listeners: &[ListenerConfig]) -> Option<&'static str> {
        let has_tls = listeners.iter().any(|listener| listener.protocol.has_tls());
        let has_ssl = listeners
            .iter()
            .any(|listener| listener.protocol == Protocol::Ssl);
        if self.tls_cert.is_some() && !has_tls && self.cluster_ca.is_none() {
            Some("--tls-cert")
        } else if self.tls_ca.is_some() && !has_tls {
            Some("--tls-ca")
        } else if self.tls_client_auth.is_some_and(|auth| auth != ClientAuth::None) && !has_ssl {
            Some("--tls-client-auth")
        } else {
            None
        }
    }
}

/// The TLS flags, with the stores that they name.
pub struct TlsFlags<'a> {
    args: &'a TlsArgs,
    key_store: KeyStore,
    trust_store: TrustStore,
    cluster_key_store: KeyStore,
    cluster_trust_store: TrustStore,
}

impl TlsFlags<'_> {
    /// Loads the listener's certificate and sets its other TLS settings, if its protocol has TLS.
    pub fn configure(&self, file: &ConfigFile, listener: &mut ListenerConfig, problems: &mut Problems) {
        if listener.protocol.has_tls() {
            let name = &listener.name;
            let client_auth = self.client_auth(file, name, listener.protocol);
            listener.client_auth = problems.note(client_auth).unwrap_or_default();
            listener.name_rules = problems.note(self.name_rules(file, name)).unwrap_or_default();
            let sources = self.sources(file, name, listener.client_auth, problems);
            listener.tls = load(sources, problems);
        }
    }

    /// Returns whether a TLS listener asks clients for a certificate. For a SASL_SSL listener, whose clients log in
    /// with SASL, the flags play no part in this. As in Kafka, only its own `listener.name.NAME.ssl.client.auth`
    /// counts.
    fn client_auth(&self, file: &ConfigFile, name: &str, protocol: Protocol) -> Result<ClientAuth, String> {
        let in_file = file.client_auth(name, protocol.has_sasl())?;
        if protocol.has_sasl() {
            return Ok(in_file.unwrap_or_default());
        }
        let implied_by_ca = self.args.tls_ca.is_some().then_some(ClientAuth::Required);
        Ok(self
            .args
            .tls_client_auth
            .or(in_file)
            .or(implied_by_ca)
            .unwrap_or_default())
    }

    /// Returns the stores of a TLS listener, from the flags or else from the configuration file.
    fn sources(
        &self,
        file: &ConfigFile,
        name: &str,
        client_auth: ClientAuth,
        problems: &mut Problems,
    ) -> TlsSources {
        let key_store = self.key_store.clone().or(file.key_store(name));
        if key_store.certificate.is_none() {
            problems.add(format_args!(
                "the listener {name} needs a certificate for TLS; pass --tls-cert, or set ssl.keystore.location or \
                 ssl.keystore.certificate.chain"
            ));
        }
        let mut trust_store = self.trust_store.clone().or(file.trust_store(name));
        if client_auth == ClientAuth::None {
            // The file's trust store is of no use to this listener, so it need not even exist.
            trust_store.certificates = self.trust_store.certificates.clone();
        } else if trust_store.certificates.is_none() {
            problems.add(format_args!(
                "the listener {name} cannot check clients' certificates without --tls-ca or ssl.truststore.location"
            ));
        }
        TlsSources {
            key_store,
            trust_store,
            needs_tls_1_3: problems.note(file.forbids_tls_1_2(name)).unwrap_or_default(),
            ignores_host_name: false,
        }
    }

    /// Returns the rules that map a certificate's subject to a user's name.
    fn name_rules(&self, file: &ConfigFile, listener: &str) -> Result<NameRules, String> {
        let flagged = self.args.tls_name_rules.clone();
        Ok(flagged.or(file.name_rules(listener)?).unwrap_or_default())
    }

    /// Returns the mutual TLS between nodes, if `--cluster-ca` turns it on. The node presents `--cluster-cert`,
    /// or else the certificate of its first TLS listener, or else `--tls-cert`.
    pub fn cluster_tls(
        &self,
        file: &ConfigFile,
        listeners: &[ListenerConfig],
        problems: &mut Problems,
    ) -> Option<ClusterTls> {
        self.args.cluster_ca.as_ref()?;
        let of_listeners = listeners.iter().filter_map(|listener| listener.tls.as_ref());
        let key_store = std::iter::once(&self.cluster_key_store)
            .chain(of_listeners.map(|tls| &tls.sources.key_store))
            .chain([&self.key_store])
            .find(|store| store.certificate.is_some())
            .ok_or("--cluster-ca needs the node's own certificate; pass --cluster-cert");
        let sources = TlsSources {
            key_store: problems.note(key_store).cloned().unwrap_or_default(),
            trust_store: self.cluster_trust_store.clone(),
            needs_tls_1_3: true,
            ignores_host_name: false,
        };
        Some(ClusterTls {
            name_rules: problems.note(self.name_rules(file, "")).unwrap_or_default(),
            tls: load(sources, problems)?,
            is_of_listener: false,
        })
    }
}

/// Loads the stores, or notes the problem of each. The caller notes it if there is no certificate at all.
pub fn load(sources: TlsSources, problems: &mut Problems) -> Option<Arc<Tls>> {
    let error = match Tls::load(sources.clone()) {
        Ok(tls) => return Some(Arc::new(tls)),
        Err(error) => error,
    };
    let of_stores = [sources.key_store.load().err(), sources.trust_store.load().err()];
    if of_stores.iter().all(Option::is_none) && !matches!(error, TlsError::NoCertificate) {
        problems.add(error);
    }
    problems.add_all(of_stores.into_iter().flatten());
    None
}
