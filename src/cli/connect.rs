//! The arguments of every command that talks to a broker: its address, and the TLS and SASL settings.
//!
//! A flag overrides its environment variable, which overrides the properties file. The TLS variables have
//! other names than those of `raudal serve`. Otherwise a command that is run in a node's environment would
//! present the node's certificate as its own.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use clap::Args;
use clap::builder::BoolishValueParser;

use super::key_flags::KeyFlags;
use crate::client::{self, ClientError, Cluster, Login, Options, Profile};
use crate::security::listener::SaslMechanism;
use crate::security::sasl::oauthbearer::Location;
use crate::security::sasl::scram;
use crate::util::text;

const DEFAULT_BOOTSTRAP: &str = "127.0.0.1:9092";
pub(super) const PASSWORD_VARIABLE: &str = "RAUDAL_SASL_PASSWORD";
const SECURITY_HEADING: &str = "Connecting securely";

#[derive(Args, Clone, Debug)]
pub struct ClientArgs {
    /// A broker to start from, or several separated by commas [default: 127.0.0.1:9092]
    #[arg(
        long,
        visible_alias = "bootstrap-server",
        global = true,
        value_name = "HOST:PORT",
        env = "RAUDAL_BOOTSTRAP"
    )]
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
    /// Connect with TLS, and trust the certificates in this PEM, JKS or PKCS #12 file
    #[arg(long, global = true, value_name = "FILE", env = "RAUDAL_CLIENT_TLS_CA", help_heading = SECURITY_HEADING)]
    tls_ca: Option<PathBuf>,
    /// Connect with TLS, and show the client certificate in this PEM, JKS or PKCS #12 file
    #[arg(long, global = true, value_name = "FILE", env = "RAUDAL_CLIENT_TLS_CERT", help_heading = SECURITY_HEADING)]
    tls_cert: Option<PathBuf>,
    /// The client certificate's key, if it has a PEM file of its own
    #[arg(long, global = true, value_name = "FILE", env = "RAUDAL_CLIENT_TLS_KEY", help_heading = SECURITY_HEADING)]
    tls_key: Option<PathBuf>,
    /// A file that holds the password of --tls-ca
    #[arg(long, global = true, value_name = "FILE", env = "RAUDAL_CLIENT_TLS_CA_PASSWORD_FILE", help_heading = SECURITY_HEADING)]
    tls_ca_password_file: Option<PathBuf>,
    /// A file that holds the password of --tls-cert
    #[arg(long, global = true, value_name = "FILE", env = "RAUDAL_CLIENT_TLS_CERT_PASSWORD_FILE", help_heading = SECURITY_HEADING)]
    tls_cert_password_file: Option<PathBuf>,
    /// A file that holds the password of the private key [default: that of --tls-cert]
    #[arg(long, global = true, value_name = "FILE", env = "RAUDAL_CLIENT_TLS_KEY_PASSWORD_FILE", help_heading = SECURITY_HEADING)]
    tls_key_password_file: Option<PathBuf>,
    /// Log in as this user. The password comes from a file, RAUDAL_SASL_PASSWORD or a prompt
    #[arg(long, visible_alias = "user", global = true, value_name = "NAME", env = "RAUDAL_SASL_USER", help_heading = SECURITY_HEADING)]
    sasl_user: Option<String>,
    /// A file that holds that user's password
    #[arg(long, global = true, value_name = "FILE", env = "RAUDAL_SASL_PASSWORD_FILE", help_heading = SECURITY_HEADING)]
    sasl_password_file: Option<PathBuf>,
    /// Log in with OAUTHBEARER, and the access token in this file. It is read again for each login
    #[arg(long, global = true, value_name = "FILE", env = "RAUDAL_SASL_TOKEN_FILE", help_heading = SECURITY_HEADING)]
    sasl_token_file: Option<PathBuf>,
    /// PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER [default: SCRAM-SHA-256]
    #[arg(long, global = true, value_name = "NAME", env = "RAUDAL_SASL_MECHANISM", help_heading = SECURITY_HEADING)]
    sasl_mechanism: Option<SaslMechanism>,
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
            Some(path) => {
                Profile::read(path, &super::variables::read()).map_err(|error| error.to_string())?
            }
            None => Profile::default(),
        };
        for warning in &profile.warnings {
            eprintln!("warning: {warning}");
        }
        let files = [&self.tls_ca, &self.tls_cert, &self.tls_key];
        profile.uses_tls |= self.tls || files.iter().any(|file| file.is_some());
        let (key_store, trust_store) = KeyFlags {
            prefix: "--tls",
            cert: &self.tls_cert,
            key: &self.tls_key,
            ca: &self.tls_ca,
            cert_password_file: &self.tls_cert_password_file,
            key_password_file: &self.tls_key_password_file,
            ca_password_file: &self.tls_ca_password_file,
        }
        .stores()?;
        profile.tls.key_store = key_store.or(profile.tls.key_store);
        profile.tls.trust_store = trust_store.or(profile.tls.trust_store);
        let tls = profile.uses_tls.then(|| profile.tls.client_config());
        let tls = tls.transpose().map_err(|error| error.to_string())?;
        let login = self.login(&profile)?;
        let bootstrap = self.bootstrap.as_deref().or(profile.bootstrap.as_deref());
        Ok(Target {
            bootstrap: without_protocols(bootstrap.unwrap_or(DEFAULT_BOOTSTRAP)),
            options: Options {
                client_id: profile.client_id.unwrap_or(defaults.client_id),
                tls,
                ignores_host_name: profile.tls.ignores_host_name,
                login,
                ..defaults
            },
        })
    }

    /// Returns the SASL login, or `None` if neither a user nor a token is given.
    fn login(&self, profile: &Profile) -> Result<Option<Login>, String> {
        let implied = self
            .sasl_token_file
            .is_some()
            .then_some(SaslMechanism::OAuthBearer);
        let mechanism = self
            .sasl_mechanism
            .or(implied)
            .or(profile.mechanism)
            .unwrap_or(SaslMechanism::Scram(scram::Mechanism::Sha256));
        if mechanism != SaslMechanism::OAuthBearer {
            return self.password_login(profile, mechanism);
        }
        if self.sasl_user.is_some() {
            return Err("a token names its own user, so OAUTHBEARER does not go with --sasl-user".to_owned());
        }
        let mut settings = profile.tokens.clone();
        settings.location = self
            .sasl_token_file
            .clone()
            .map(Location::File)
            .or(settings.location);
        Ok(Some(Login::OAuthBearer(Arc::new(settings.token_source()?))))
    }

    /// Returns the login with a password, or `None` if no user is given. The password comes from the first of
    /// these that has one: the password file, the environment, the properties file, and a prompt.
    fn password_login(&self, profile: &Profile, mechanism: SaslMechanism) -> Result<Option<Login>, String> {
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
        Ok(Login::with_password(mechanism, user, password))
    }
}

/// Removes a prefix such as `PLAINTEXT://` from each address of a list. As in Kafka's Java client, the prefix does not
/// choose the protocol, because it may be any listener's name.
fn without_protocols(addresses: &str) -> String {
    Vec::from_iter(text::items(addresses).map(text::without_scheme)).join(",")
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
