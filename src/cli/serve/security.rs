//! The flags for TLS, SASL and ACLs, and how they combine with the configuration file into the node's
//! security policy.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use ring::rand::SystemRandom;

use super::cluster_secret;
use super::listeners::ResolvedListener;
use crate::config::ConfigFile;
use crate::daemon::load_certificate;
use crate::protocol::wire::Secret;
use crate::security::decoy::KEY_BYTES;
use crate::security::listener::{ListenerConfig, Protocol, SaslMechanism};
use crate::security::nodes::{ClusterTls, NodeAuthentication};
use crate::security::policy::{BootstrapUser, Policy};
use crate::security::principal::{NameRules, USER_PREFIX};
use crate::security::tls::{ClientAuth, TlsFiles};

#[derive(Args)]
#[command(next_help_heading = "Security")]
pub struct SecurityArgs {
    /// The node's certificate and any intermediate ones, in PEM. This and the other PEM files are read again when they change
    #[arg(long, value_name = "FILE", env = "RAUDAL_TLS_CERT")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM [default: in the certificate's file]
    #[arg(long, value_name = "FILE", env = "RAUDAL_TLS_KEY", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The authorities that sign clients' certificates, in PEM
    #[arg(long, value_name = "FILE", env = "RAUDAL_TLS_CA")]
    tls_ca: Option<PathBuf>,
    /// Whether SSL listeners ask for a certificate, whose subject is then the user [default: required with --tls-ca, else none]
    #[arg(long, value_enum, env = "RAUDAL_TLS_CLIENT_AUTH")]
    tls_client_auth: Option<ClientAuth>,
    /// How a subject becomes a user's name, as in Kafka's ssl.principal.mapping.rules [default: the whole subject]
    #[arg(long, value_name = "RULES", env = "RAUDAL_TLS_NAME_RULES")]
    tls_name_rules: Option<NameRules>,
    /// What SASL listeners offer [default: PLAIN,SCRAM-SHA-256,SCRAM-SHA-512]
    #[arg(
        long,
        value_name = "LIST",
        env = "RAUDAL_SASL_MECHANISMS",
        value_delimiter = ','
    )]
    sasl_mechanisms: Vec<SaslMechanism>,
    /// Allow clients only what an ACL allows
    #[arg(long, env = "RAUDAL_ACLS", value_parser = clap::builder::BoolishValueParser::new())]
    acls: bool,
    /// Leave a resource open to everyone until an ACL names it
    #[arg(long, env = "RAUDAL_ALLOW_WITHOUT_ACL", value_parser = clap::builder::BoolishValueParser::new())]
    allow_without_acl: bool,
    /// A user to whom no ACL applies; may be repeated, or separated by semicolons
    #[arg(long, value_name = "NAME", env = "RAUDAL_SUPERUSER", value_delimiter = ';')]
    superuser: Vec<String>,
    /// A file with the password of the first superuser. It holds until that user is given one by `raudal user`
    #[arg(long, value_name = "FILE", env = "RAUDAL_SUPERUSER_PASSWORD_FILE")]
    superuser_password_file: Option<PathBuf>,
    /// A file with a random secret that all nodes share. It turns on mutual TLS between them, with no certificates. Repeat it to accept further secrets
    #[arg(
        long,
        value_name = "FILE",
        env = "RAUDAL_CLUSTER_SECRET_FILE",
        value_delimiter = ','
    )]
    pub cluster_secret_file: Vec<PathBuf>,
    /// The authorities that sign the nodes' certificates, in PEM. It turns on mutual TLS between nodes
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
    /// Go on without TLS once another node with this flag has proved the cluster's secret
    #[arg(long, env = "RAUDAL_CLUSTER_PLAINTEXT", value_parser = clap::builder::BoolishValueParser::new())]
    pub cluster_plaintext: bool,
}

/// The PEM files of a certificate chain and of its private key.
struct CertificateFiles {
    chain: PathBuf,
    key: PathBuf,
}

impl CertificateFiles {
    /// Returns `None` without a chain. Without a key file, the key is in the chain's file.
    fn new(chain: Option<&Path>, key: Option<&Path>) -> Option<Self> {
        let chain = chain?;
        Some(Self {
            chain: chain.to_owned(),
            key: key.unwrap_or(chain).to_owned(),
        })
    }
}

impl SecurityArgs {
    /// Builds the node's security policy, and loads the certificates and secrets that it needs.
    pub fn resolve(&self, file: &ConfigFile, listeners: &[ResolvedListener]) -> Result<Policy, String> {
        let mut configs = Vec::new();
        for ResolvedListener { listen, protocol } in listeners {
            let config = self.listener_config(file, &listen.name, *protocol)?;
            configs.push(ListenerConfig {
                is_only_listener: listeners.len() == 1,
                ..config
            });
        }
        self.check_all_used(&configs)?;
        if configs
            .iter()
            .any(|config| config.protocol != Protocol::Plaintext)
        {
            file.check_no_plugins()?;
        }
        let superusers = self.superusers(file)?;
        let run_key = ring::rand::generate::<[u8; KEY_BYTES]>(&SystemRandom::new());
        let run_key = Secret(
            run_key
                .map_err(|_| "the system has no source of randomness")?
                .expose()
                .into(),
        );
        let policy = Policy {
            tls: configs.iter().find_map(|config| config.tls.clone()),
            nodes: NodeAuthentication::new(
                self.cluster_tls(file, &configs)?,
                cluster_secret::load(&self.cluster_secret_file)?,
                self.cluster_plaintext,
            ),
            listeners: configs,
            has_acls: file.has_acls()? || self.acls,
            allows_without_acl: self.allow_without_acl || file.allows_without_acl()?,
            bootstrap_user: match &self.superuser_password_file {
                Some(path) => Some(first_user(&superusers, path, &run_key)?),
                None => None,
            },
            run_key,
            superusers: superusers.into_iter().collect(),
        };
        if policy.clients_and_nodes_share_authority() && policy.superusers.is_empty() {
            return Err("one authority signs both clients and nodes, so any client could join as a node; give the nodes \
                        their own with --cluster-ca, or name each node's certificate with --superuser"
                .to_owned());
        }
        Ok(policy)
    }

    /// Returns the principals of `--superuser`, or else those of the file's `super.users`.
    fn superusers(&self, file: &ConfigFile) -> Result<Vec<String>, String> {
        let names = self
            .superuser
            .iter()
            .map(|name| name.trim())
            .filter(|name| !name.is_empty());
        let mut principals: Vec<_> = names
            .map(|name| format!("{USER_PREFIX}{}", name.strip_prefix(USER_PREFIX).unwrap_or(name)))
            .collect();
        if principals.is_empty() {
            principals = file.superusers()?;
        }
        Ok(principals)
    }

    /// Returns the SASL and TLS configuration of one listener.
    fn listener_config(
        &self,
        file: &ConfigFile,
        name: &str,
        protocol: Protocol,
    ) -> Result<ListenerConfig, String> {
        let mut config = ListenerConfig {
            name: name.to_owned(),
            protocol,
            ..ListenerConfig::default()
        };
        if protocol.has_sasl() {
            config.mechanisms = match &self.sasl_mechanisms[..] {
                [] => file.mechanisms(name)?.unwrap_or(SaslMechanism::ALL.into()),
                flagged => flagged.into(),
            };
            for &mechanism in &config.mechanisms {
                let lifetime_ms = file.session_lifetime_ms(name, mechanism)?;
                config
                    .session_lifetimes_ms
                    .extend(lifetime_ms.map(|lifetime_ms| (mechanism, lifetime_ms)));
            }
        }
        if protocol.has_tls() {
            config.client_auth = self.client_auth(file, name, protocol)?;
            config.name_rules = self.name_rules(file, name)?;
            let files = self.tls_files(file, name, config.client_auth)?;
            config.tls = Some(Arc::new(load_certificate(files)?));
        }
        Ok(config)
    }

    /// Returns whether a TLS listener asks clients for a certificate. For a SASL_SSL listener, whose clients log in
    /// with SASL, the flags play no part in this. As in Kafka, only its own `listener.name.NAME.ssl.client.auth`
    /// counts.
    fn client_auth(&self, file: &ConfigFile, name: &str, protocol: Protocol) -> Result<ClientAuth, String> {
        let in_file = file.client_auth(name, protocol.has_sasl())?;
        if protocol.has_sasl() {
            return Ok(in_file.unwrap_or_default());
        }
        let implied_by_ca = self.tls_ca.is_some().then_some(ClientAuth::Required);
        Ok(self
            .tls_client_auth
            .or(in_file)
            .or(implied_by_ca)
            .unwrap_or_default())
    }

    /// Returns the PEM files of a TLS listener, from the flags or else from the configuration file.
    fn tls_files(&self, file: &ConfigFile, name: &str, client_auth: ClientAuth) -> Result<TlsFiles, String> {
        let in_file = CertificateFiles::new(file.pem_file(name, "keystore")?.as_deref(), None);
        let CertificateFiles { chain, key } = self.tls_certificate().or(in_file).ok_or_else(|| {
            format!("the listener {name} needs a certificate for TLS; pass --tls-cert, or set ssl.keystore.location to a PEM file")
        })?;
        let missing = || {
            format!(
                "the listener {name} cannot check clients' certificates without --tls-ca or ssl.truststore.location"
            )
        };
        let authorities = match client_auth {
            ClientAuth::None => self.tls_ca.clone(),
            _ => Some(
                self.tls_ca
                    .clone()
                    .or(file.pem_file(name, "truststore")?)
                    .ok_or_else(missing)?,
            ),
        };
        Ok(TlsFiles {
            chain,
            key,
            authorities,
            needs_tls_1_3: file.forbids_tls_1_2(name)?,
        })
    }

    /// Returns the files of `--tls-cert` and `--tls-key`.
    fn tls_certificate(&self) -> Option<CertificateFiles> {
        CertificateFiles::new(self.tls_cert.as_deref(), self.tls_key.as_deref())
    }

    /// Returns the rules that map a certificate's subject to a user's name.
    fn name_rules(&self, file: &ConfigFile, listener: &str) -> Result<NameRules, String> {
        Ok(self
            .tls_name_rules
            .clone()
            .or(file.name_rules(listener)?)
            .unwrap_or_default())
    }

    /// Returns the mutual TLS between nodes, if `--cluster-ca` turns it on. The node presents `--cluster-cert`,
    /// or else `--tls-cert`, or else the certificate of its first TLS listener.
    fn cluster_tls(
        &self,
        file: &ConfigFile,
        listeners: &[ListenerConfig],
    ) -> Result<Option<ClusterTls>, String> {
        let Some(authorities) = self.cluster_ca.clone() else {
            return Ok(None);
        };
        let of_first_listener = listeners
            .iter()
            .find_map(|listener| listener.tls.as_ref())
            .map(|tls| CertificateFiles {
                chain: tls.files.chain.clone(),
                key: tls.files.key.clone(),
            });
        let CertificateFiles { chain, key } =
            CertificateFiles::new(self.cluster_cert.as_deref(), self.cluster_key.as_deref())
                .or(self.tls_certificate())
                .or(of_first_listener)
                .ok_or("--cluster-ca needs the node's own certificate; pass --cluster-cert")?;
        let tls = load_certificate(TlsFiles {
            chain,
            key,
            authorities: Some(authorities),
            needs_tls_1_3: true,
        })?;
        Ok(Some(ClusterTls {
            tls: Arc::new(tls),
            name_rules: self.name_rules(file, "")?,
        }))
    }

    /// Fails if one of the flags below is given although no listener would use it. The operator would otherwise believe
    /// that the flag protects the node.
    fn check_all_used(&self, listeners: &[ListenerConfig]) -> Result<(), String> {
        let has_tls = listeners.iter().any(|listener| listener.protocol.has_tls());
        let has_ssl = listeners
            .iter()
            .any(|listener| listener.protocol == Protocol::Ssl);
        let has_sasl = listeners.iter().any(|listener| listener.protocol.has_sasl());
        let unused = |flag: &str, protocol: &str| {
            Err(format!(
                "no listener would use {flag}; add one with --listener {protocol}://HOST:PORT"
            ))
        };
        if self.tls_cert.is_some() && !has_tls && self.cluster_ca.is_none() {
            return unused("--tls-cert", "SSL");
        }
        if self.tls_ca.is_some() && !has_tls {
            return unused("--tls-ca", "SSL");
        }
        if self.tls_client_auth.is_some_and(|auth| auth != ClientAuth::None) && !has_ssl {
            return unused("--tls-client-auth", "SSL");
        }
        if !self.sasl_mechanisms.is_empty() && !has_sasl {
            return unused("--sasl-mechanisms", "SASL_SSL");
        }
        if self.superuser_password_file.is_some() && !has_sasl {
            return unused("--superuser-password-file", "SASL_SSL");
        }
        Ok(())
    }
}

/// Returns the first superuser with the password in `path`, who can log in before any user has been created.
fn first_user(superusers: &[String], path: &Path, run_key: &Secret) -> Result<BootstrapUser, String> {
    let name = superusers
        .first()
        .and_then(|principal| principal.strip_prefix(USER_PREFIX));
    let name = name.ok_or("--superuser-password-file needs --superuser, to say whose password it is")?;
    let password = crate::cli::password::read(Some(path), name)?;
    Ok(BootstrapUser::new(name.to_owned(), password.as_bytes(), run_key))
}
