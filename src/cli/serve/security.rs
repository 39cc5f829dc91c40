//! The flags for SASL and ACLs, and how they combine with the configuration file into the node's
//! security policy.

use std::path::{Path, PathBuf};

use clap::Args;
use ring::rand::SystemRandom;

use super::listeners::ResolvedListener;
use super::tls::TlsArgs;
use super::{cluster_secret, sasl};
use crate::config::ConfigFile;
use crate::protocol::wire::Secret;
use crate::security::decoy::KEY_BYTES;
use crate::security::listener::{ListenerConfig, Protocol, SaslMechanism};
use crate::security::nodes::NodeAuthentication;
use crate::security::policy::{BootstrapUser, Policy};
use crate::security::principal::USER_PREFIX;

#[derive(Args)]
#[command(next_help_heading = "Security")]
pub struct SecurityArgs {
    #[command(flatten)]
    tls: TlsArgs,
    /// What SASL listeners offer [default: PLAIN,SCRAM-SHA-256,SCRAM-SHA-512, and OAUTHBEARER with sasl.oauthbearer.jwks.endpoint.url]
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
    /// Go on without TLS once another node with this flag has proved the cluster's secret
    #[arg(long, env = "RAUDAL_CLUSTER_PLAINTEXT", value_parser = clap::builder::BoolishValueParser::new())]
    pub cluster_plaintext: bool,
}

impl SecurityArgs {
    /// Builds the node's security policy, and loads the certificates and secrets that it needs.
    pub fn resolve(&self, file: &ConfigFile, listeners: &[ResolvedListener]) -> Result<Policy, String> {
        let tls = self.tls.read_passwords()?;
        let mut configs = Vec::new();
        for ResolvedListener { listen, protocol } in listeners {
            let mut config = self.listener_config(file, &listen.name, *protocol)?;
            tls.configure(file, &mut config)?;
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
                tls.cluster_tls(file, &configs)?,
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

    /// Returns the configuration of one listener, apart from TLS.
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
            sasl::configure(&mut config, &self.sasl_mechanisms, file)?;
        }
        Ok(config)
    }

    /// Fails if one of the flags below is given although no listener would use it. The operator would otherwise believe
    /// that the flag protects the node.
    fn check_all_used(&self, listeners: &[ListenerConfig]) -> Result<(), String> {
        let has_sasl = listeners.iter().any(|listener| listener.protocol.has_sasl());
        let unused = |flag: &str, protocol: &str| {
            Err(format!(
                "no listener would use {flag}; add one with --listener {protocol}://HOST:PORT"
            ))
        };
        if let Some(flag) = self.tls.unused_flag(listeners) {
            return unused(flag, "SSL");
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
