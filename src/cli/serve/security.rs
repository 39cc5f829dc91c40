//! The flags for TLS, SASL and ACLs, and how they combine with the configuration file into the node's
//! security policy.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use ring::rand::SystemRandom;

use super::cluster_secret;
use crate::config::ConfigFile;
use crate::daemon::{Listen, load_certificate};
use crate::protocol::wire::Secret;
use crate::security::decoy::KEY_BYTES;
use crate::security::listener::{Door, Protocol, SaslMechanism};
use crate::security::nodes::{ClusterTls, NodeAuthentication};
use crate::security::policy::{FirstUser, Policy};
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
    #[arg(long, value_name = "LIST", env = "RAUDAL_SASL_MECHANISMS", value_delimiter = ',')]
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
    #[arg(long, value_name = "FILE", env = "RAUDAL_CLUSTER_SECRET_FILE", value_delimiter = ',')]
    pub cluster_secret_file: Vec<PathBuf>,
    /// The authorities that sign the nodes' certificates, in PEM. It turns on mutual TLS between nodes
    #[arg(long, value_name = "FILE", env = "RAUDAL_CLUSTER_CA")]
    cluster_ca: Option<PathBuf>,
    /// The certificate that the node shows to other nodes [default: as --tls-cert]
    #[arg(long, value_name = "FILE", env = "RAUDAL_CLUSTER_CERT", requires = "cluster_ca")]
    cluster_cert: Option<PathBuf>,
    /// Its private key [default: in that certificate's file]
    #[arg(long, value_name = "FILE", env = "RAUDAL_CLUSTER_KEY", requires = "cluster_cert")]
    cluster_key: Option<PathBuf>,
    /// Go on without TLS once another node with this flag has proved the cluster's secret
    #[arg(long, env = "RAUDAL_CLUSTER_PLAINTEXT", value_parser = clap::builder::BoolishValueParser::new())]
    pub cluster_plaintext: bool,
}

fn chain_and_key(chain: &Option<PathBuf>, key: &Option<PathBuf>) -> Option<(PathBuf, PathBuf)> {
    chain.clone().map(|chain| (chain.clone(), key.clone().unwrap_or(chain)))
}

impl SecurityArgs {
    pub fn resolve(&self, file: &ConfigFile, listens: &[(Listen, Protocol)]) -> Result<Policy, String> {
        let doors = listens.iter().map(|(listen, protocol)| {
            Ok(Door { is_only: listens.len() == 1, ..self.door(file, &listen.name, *protocol)? })
        });
        let doors = doors.collect::<Result<Vec<_>, String>>()?;
        self.check_all_used(&doors)?;
        if doors.iter().any(|door| door.protocol != Protocol::Plaintext) {
            file.check_no_plugins()?;
        }
        let flagged = self.superuser.iter().map(|name| name.trim()).filter(|name| !name.is_empty());
        let mut superusers: Vec<_> = flagged
            .map(|name| format!("{USER_PREFIX}{}", name.strip_prefix(USER_PREFIX).unwrap_or(name)))
            .collect();
        if superusers.is_empty() {
            superusers = file.superusers()?;
        }
        let run_key = ring::rand::generate::<[u8; KEY_BYTES]>(&SystemRandom::new());
        let run_key = Secret(run_key.map_err(|_| "the system has no source of randomness")?.expose().into());
        let policy = Policy {
            tls: doors.iter().find_map(|door| door.tls.clone()),
            nodes: NodeAuthentication::new(
                self.cluster(file, &doors)?,
                cluster_secret::load(&self.cluster_secret_file)?,
                self.cluster_plaintext,
            ),
            doors,
            has_acls: file.has_acls()? || self.acls,
            allows_without_acl: self.allow_without_acl || file.allows_without_acl()?,
            first_user: self
                .superuser_password_file
                .as_deref()
                .map(|path| first_user(&superusers, path, &run_key))
                .transpose()?,
            run_key,
            superusers: superusers.into_iter().collect(),
        };
        if policy.signs_clients_and_nodes_alike() && policy.superusers.is_empty() {
            return Err("one authority signs both clients and nodes, so any client could join as a node; give the nodes \
                        their own with --cluster-ca, or name each node's certificate with --superuser"
                .to_owned());
        }
        Ok(policy)
    }

    fn door(&self, file: &ConfigFile, name: &str, protocol: Protocol) -> Result<Door, String> {
        let mut door = Door { name: name.to_owned(), protocol, ..Door::default() };
        if protocol.has_sasl() {
            door.mechanisms = match &self.sasl_mechanisms[..] {
                [] => file.mechanisms(name)?.unwrap_or(SaslMechanism::ALL.into()),
                flagged => flagged.into(),
            };
            for &mechanism in &door.mechanisms {
                let own = file.session_lifetime_ms(name, mechanism)?;
                door.session_lifetimes_ms.extend(own.map(|lifetime_ms| (mechanism, lifetime_ms)));
            }
        }
        if !protocol.has_tls() {
            return Ok(door);
        }
        let implied = self.tls_ca.is_some().then_some(ClientAuth::Required);
        let [flagged, implied] =
            [self.tls_client_auth, implied].map(|it| it.filter(|_| !protocol.has_sasl()));
        door.client_auth =
            flagged.or(file.client_auth(name, protocol.has_sasl())?).or(implied).unwrap_or_default();
        door.name_rules = self.name_rules(file, name)?;
        let in_file = chain_and_key(&file.pem_file(name, "keystore")?, &None);
        let (chain, key) = chain_and_key(&self.tls_cert, &self.tls_key).or(in_file).ok_or_else(|| {
            format!("the listener {name} needs a certificate for TLS; pass --tls-cert, or set ssl.keystore.location to a PEM file")
        })?;
        let missing = || {
            format!(
                "the listener {name} cannot check clients' certificates without --tls-ca or ssl.truststore.location"
            )
        };
        let authorities = match door.client_auth {
            ClientAuth::None => self.tls_ca.clone(),
            _ => Some(self.tls_ca.clone().or(file.pem_file(name, "truststore")?).ok_or_else(missing)?),
        };
        let files = TlsFiles { chain, key, authorities, needs_tls_1_3: file.forbids_tls_1_2(name)? };
        Ok(Door { tls: Some(Arc::new(load_certificate(files)?)), ..door })
    }

    fn name_rules(&self, file: &ConfigFile, listener: &str) -> Result<NameRules, String> {
        Ok(self.tls_name_rules.clone().or(file.name_rules(listener)?).unwrap_or_default())
    }

    fn cluster(&self, file: &ConfigFile, doors: &[Door]) -> Result<Option<ClusterTls>, String> {
        let Some(authorities) = self.cluster_ca.clone() else { return Ok(None) };
        let of_a_listener = doors
            .iter()
            .find_map(|door| door.tls.as_ref())
            .map(|it| (it.files.chain.clone(), it.files.key.clone()));
        let own = chain_and_key(&self.cluster_cert, &self.cluster_key)
            .or(chain_and_key(&self.tls_cert, &self.tls_key));
        let (chain, key) = own
            .or(of_a_listener)
            .ok_or("--cluster-ca needs the node's own certificate; pass --cluster-cert")?;
        let tls =
            load_certificate(TlsFiles { chain, key, authorities: Some(authorities), needs_tls_1_3: true })?;
        Ok(Some(ClusterTls { tls: Arc::new(tls), name_rules: self.name_rules(file, "")? }))
    }

    /// An operator who passes one of these believes that it protects something.
    fn check_all_used(&self, doors: &[Door]) -> Result<(), String> {
        let has = |test: fn(Protocol) -> bool| doors.iter().any(|door| test(door.protocol));
        let has_tls = has(Protocol::has_tls);
        let has_ssl = has(|it| it == Protocol::Ssl);
        let has_sasl = has(Protocol::has_sasl);
        let unused = [
            ("--tls-cert", self.tls_cert.is_some() && !has_tls && self.cluster_ca.is_none(), "SSL"),
            ("--tls-ca", self.tls_ca.is_some() && !has_tls, "SSL"),
            (
                "--tls-client-auth",
                self.tls_client_auth.is_some_and(|it| it != ClientAuth::None) && !has_ssl,
                "SSL",
            ),
            ("--sasl-mechanisms", !self.sasl_mechanisms.is_empty() && !has_sasl, "SASL_SSL"),
            ("--superuser-password-file", self.superuser_password_file.is_some() && !has_sasl, "SASL_SSL"),
        ];
        unused.into_iter().find(|(_, is_unused, _)| *is_unused).map_or(Ok(()), |(flag, _, protocol)| {
            Err(format!("no listener would use {flag}; add one with --listener {protocol}://HOST:PORT"))
        })
    }
}

fn first_user(superusers: &[String], path: &Path, run_key: &Secret) -> Result<FirstUser, String> {
    let name = superusers.first().and_then(|it| it.strip_prefix(USER_PREFIX));
    let name = name.ok_or("--superuser-password-file needs --superuser, to say whose password it is")?;
    Ok(FirstUser::new(name.to_owned(), crate::cli::password::read(Some(path), name)?.as_bytes(), run_key))
}
