//! The arguments of every command that talks to a broker: its address, and the TLS and SASL settings.
//!
//! A flag overrides its environment variable, which overrides the properties file. The TLS variables have
//! other names than those of `raudal serve`. Otherwise a command that is run in a node's environment would
//! present the node's certificate as its own.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::OnceLock;

use clap::Args;
use clap::builder::BoolishValueParser;

use crate::client::{self, ClientError, Cluster, Login, Mechanism, Options, Pem, Profile};

const DEFAULT_BOOTSTRAP: &str = "127.0.0.1:9092";
const PASSWORD_VARIABLE: &str = "RAUDAL_SASL_PASSWORD";
const SECURITY_HEADING: &str = "Connecting securely";

#[derive(Args, Clone, Debug)]
pub struct ClientArgs {
    /// A broker to start from, or several separated by commas [default: 127.0.0.1:9092]
    #[arg(long, global = true, value_name = "HOST:PORT", env = "RAUDAL_BOOTSTRAP")]
    bootstrap: Option<String>,
    /// Print JSON instead of text
    #[arg(long, global = true)]
    pub json: bool,
    /// A Kafka client properties file, with Java's or librdkafka's names
    #[arg(long, global = true, value_name = "FILE", env = "RAUDAL_COMMAND_CONFIG", help_heading = SECURITY_HEADING)]
    command_config: Option<PathBuf>,
    /// Connect with TLS, and trust the system's authorities
    #[arg(long, global = true, env = "RAUDAL_CLIENT_TLS", value_parser = BoolishValueParser::new(), help_heading = SECURITY_HEADING)]
    tls: bool,
    /// Connect with TLS, and trust the certificates in this PEM file
    #[arg(long, global = true, value_name = "FILE", env = "RAUDAL_CLIENT_TLS_CA", help_heading = SECURITY_HEADING)]
    tls_ca: Option<PathBuf>,
    /// Connect with TLS, and show the client certificate in this PEM file
    #[arg(long, global = true, value_name = "FILE", env = "RAUDAL_CLIENT_TLS_CERT", help_heading = SECURITY_HEADING)]
    tls_cert: Option<PathBuf>,
    /// The client certificate's key, if it has a PEM file of its own
    #[arg(long, global = true, value_name = "FILE", env = "RAUDAL_CLIENT_TLS_KEY", help_heading = SECURITY_HEADING)]
    tls_key: Option<PathBuf>,
    /// Log in as this user. The password comes from a file, RAUDAL_SASL_PASSWORD or a prompt
    #[arg(long, visible_alias = "user", global = true, value_name = "NAME", env = "RAUDAL_SASL_USER", help_heading = SECURITY_HEADING)]
    sasl_user: Option<String>,
    /// A file that holds that user's password
    #[arg(long, global = true, value_name = "FILE", env = "RAUDAL_SASL_PASSWORD_FILE", help_heading = SECURITY_HEADING)]
    sasl_password_file: Option<PathBuf>,
    /// PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512 [default: SCRAM-SHA-256]
    #[arg(long, global = true, value_name = "NAME", env = "RAUDAL_SASL_MECHANISM", help_heading = SECURITY_HEADING)]
    sasl_mechanism: Option<Mechanism>,
    /// The resolved arguments. They are cached so that a command that connects again does not prompt for the
    /// password again.
    #[arg(skip)]
    target: OnceLock<Result<Target, String>>,
}

/// The bootstrap addresses to connect to, and the options to connect with.
#[derive(Clone, Debug)]
pub struct Target {
    pub bootstrap: String,
    pub options: Options,
}

impl ClientArgs {
    /// Connects to the cluster with the default timeouts.
    pub fn connect(&self) -> client::Result<Cluster> {
        let Target { bootstrap, options } = self.target()?;
        Cluster::connect(&bootstrap, options)
    }

    /// Resolves the arguments, with the default options for whatever they do not set.
    pub fn target(&self) -> client::Result<Target> {
        self.target_with_defaults(Options::default())
    }

    /// Resolves the arguments, with `defaults` for whatever they do not set. The result is cached, so only
    /// the first call's `defaults` count.
    pub fn target_with_defaults(&self, defaults: Options) -> client::Result<Target> {
        self.target
            .get_or_init(|| self.resolve(defaults))
            .clone()
            .map_err(ClientError::Settings)
    }

    /// Reads the properties file, overrides its settings with the flags, loads the TLS files, and finds the password.
    fn resolve(&self, defaults: Options) -> Result<Target, String> {
        let mut profile = match &self.command_config {
            Some(path) => Profile::read(path).map_err(|error| error.to_string())?,
            None => Profile::default(),
        };
        for warning in &profile.warnings {
            eprintln!("warning: {warning}");
        }
        profile.uses_tls |= self.tls;
        // `--tls-cert` replaces the certificate that the properties file names, so that certificate's key is dropped
        // too.
        if self.tls_cert.is_some() {
            profile.tls.key = None;
        }
        for (flag, path, setting) in [
            ("--tls-ca", &self.tls_ca, &mut profile.tls.authorities),
            ("--tls-cert", &self.tls_cert, &mut profile.tls.certificate),
            ("--tls-key", &self.tls_key, &mut profile.tls.key),
        ] {
            if let Some(path) = path {
                *setting = Some(Pem::File {
                    origin: flag.to_owned(),
                    path: path.clone(),
                });
                profile.uses_tls = true;
            }
        }
        let tls = profile.uses_tls.then(|| profile.tls.client_config());
        let tls = tls.transpose().map_err(|error| error.to_string())?;
        let login = self.login(&profile)?;
        Ok(Target {
            bootstrap: self
                .bootstrap
                .clone()
                .or(profile.bootstrap)
                .unwrap_or(DEFAULT_BOOTSTRAP.to_owned()),
            options: Options {
                client_id: profile.client_id.unwrap_or(defaults.client_id),
                tls,
                ignores_host_name: profile.tls.ignores_host_name,
                login,
                ..defaults
            },
        })
    }

    /// Returns the SASL credentials, or `None` if no user is given. The password comes from the first of
    /// these that has one: the password file, the environment, the properties file, and a prompt.
    fn login(&self, profile: &Profile) -> Result<Option<Login>, String> {
        let Some(user) = self.sasl_user.clone().or(profile.user.clone()) else {
            if profile.uses_sasl || self.sasl_mechanism.is_some() || self.sasl_password_file.is_some() {
                return Err(
                    "SASL needs a user: pass --sasl-user, or set sasl.jaas.config or sasl.username".into(),
                );
            }
            return Ok(None);
        };
        // The password in the properties file is not sent for another user than the one that the file names.
        let is_profile_user = profile.user.as_ref().is_none_or(|named| *named == user);
        let profile_password = profile.password.clone().filter(|_| is_profile_user);
        let given_password = std::env::var(PASSWORD_VARIABLE).ok().or(profile_password);
        let password = match (&self.sasl_password_file, given_password) {
            (Some(path), _) => super::password::read(Some(path), &user)?,
            (None, Some(password)) => password,
            (None, None) => prompt(&user)?,
        };
        if user.is_empty() || password.is_empty() {
            return Err("neither the user nor the password may be empty".to_owned());
        }
        let mechanism = self.sasl_mechanism.or(profile.mechanism).unwrap_or_default();
        Ok(Some(Login {
            mechanism,
            user,
            password,
        }))
    }
}

/// Prompts for the password on the terminal. Standard input is not read, because it may hold records to
/// produce.
fn prompt(user: &str) -> Result<String, String> {
    let typed = std::io::stderr()
        .is_terminal()
        .then(|| rpassword::prompt_password(format!("Password of {user}: ")));
    typed.and_then(Result::ok).ok_or_else(|| {
        format!("user {user} needs a password: pass --sasl-password-file, or set {PASSWORD_VARIABLE}")
    })
}
