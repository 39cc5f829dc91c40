//! The flags for SASL and ACLs, and how they combine with the configuration file into the node's
//! security policy.

use std::path::{Path, PathBuf};

use clap::Args;
use ring::rand::SystemRandom;

use super::listeners::ResolvedListener;
use super::problems::Problems;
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
    /// Builds the node's security policy, and loads the certificates and secrets that it needs. The policy lacks whatever
    /// has a problem, so the node must not start if there is one.
    pub fn resolve(
        &self,
        file: &ConfigFile,
        listeners: &[ResolvedListener],
        problems: &mut Problems,
    ) -> Policy {
        let tls = self.tls.read_passwords(problems);
        let mut configs = Vec::new();
        for ResolvedListener { listen, protocol } in listeners {
            let mut config = ListenerConfig {
                name: listen.name.clone(),
                protocol: *protocol,
                is_only_listener: listeners.len() == 1,
                ..ListenerConfig::default()
            };
            if protocol.has_sasl() {
                sasl::configure(&mut config, &self.sasl_mechanisms, file, problems);
            }
            if let Some(tls) = &tls {
                tls.configure(file, &mut config, problems);
            }
            configs.push(config);
        }
        // Without listeners, every flag for TLS or SASL would be reported as unused.
        if !configs.is_empty() {
            problems.add_all(self.unused_flags(&configs));
        }
        if configs
            .iter()
            .any(|config| config.protocol != Protocol::Plaintext)
        {
            problems.note(file.check_no_plugins());
        }
        let superusers = problems.note(self.superusers(file)).unwrap_or_default();
        let run_key = ring::rand::generate::<[u8; KEY_BYTES]>(&SystemRandom::new())
            .map(|key| Secret(key.expose().into()))
            .map_err(|_| "the system has no source of randomness");
        let run_key = problems.note(run_key).unwrap_or_default();
        let policy = Policy {
            tls: configs.iter().find_map(|config| config.tls.clone()),
            nodes: NodeAuthentication::new(
                tls.and_then(|tls| tls.cluster_tls(file, &configs, problems)),
                problems
                    .note(cluster_secret::load(&self.cluster_secret_file))
                    .flatten(),
                self.cluster_plaintext,
            ),
            listeners: configs,
            has_acls: problems.note(file.has_acls()).unwrap_or(true) || self.acls,
            allows_without_acl: self.allow_without_acl
                || problems.note(file.allows_without_acl()) == Some(true),
            bootstrap_user: (self.superuser_password_file.as_ref())
                .and_then(|path| problems.note(first_user(&superusers, path, &run_key))),
            run_key,
            superusers: superusers.into_iter().collect(),
        };
        if policy.clients_and_nodes_share_authority() && policy.superusers.is_empty() {
            problems.add(
                "one authority signs both clients and nodes, so any client could join as a node; give the nodes \
                 their own with --cluster-ca, or name each node's certificate with --superuser",
            );
        }
        policy
    }

    /// Returns whether a flag gives the node credentials for the cluster port.
    pub fn has_cluster_credentials(&self) -> bool {
        !self.cluster_secret_file.is_empty() || self.tls.has_cluster_ca()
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

    /// Returns a problem for each flag that is given although no listener would use it. The operator would otherwise
    /// believe that the flag protects the node.
    fn unused_flags(&self, listeners: &[ListenerConfig]) -> impl Iterator<Item = String> {
        let has_sasl = listeners.iter().any(|listener| listener.protocol.has_sasl());
        let unused = [
            self.tls.unused_flag(listeners).map(|flag| (flag, "SSL")),
            (!self.sasl_mechanisms.is_empty() && !has_sasl).then_some(("--sasl-mechanisms", "SASL_SSL")),
            (self.superuser_password_file.is_some() && !has_sasl)
                .then_some(("--superuser-password-file", "SASL_SSL")),
        ];
        unused.into_iter().flatten().map(|(flag, protocol)| {
            format!("no listener would use {flag}; add one with --listener {protocol}://HOST:PORT")
        })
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
