//! A listener's name, its security protocol, and the authentication that it requires of clients.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::principal::NameRules;
use super::sasl::jaas_users::JaasUsers;
use super::sasl::oauthbearer::{self, TokenValidator};
use super::sasl::{plain, scram};
use super::tls::{ClientAuth, Tls};

/// Kafka's security protocols. The discriminants are Kafka's ids, and are stored in the metadata.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    Plaintext = 0,
    Ssl = 1,
    SaslPlaintext = 2,
    SaslSsl = 3,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        match self {
            Self::Plaintext => "PLAINTEXT",
            Self::Ssl => "SSL",
            Self::SaslPlaintext => "SASL_PLAINTEXT",
            Self::SaslSsl => "SASL_SSL",
        }
    }

    pub fn has_tls(self) -> bool {
        matches!(self, Self::Ssl | Self::SaslSsl)
    }

    pub fn has_sasl(self) -> bool {
        matches!(self, Self::SaslPlaintext | Self::SaslSsl)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("'{0}' is not PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL")]
pub struct UnknownProtocol(String);

impl FromStr for Protocol {
    type Err = UnknownProtocol;

    fn from_str(name: &str) -> Result<Self, UnknownProtocol> {
        let mut all = [Self::Plaintext, Self::Ssl, Self::SaslPlaintext, Self::SaslSsl].into_iter();
        all.find(|protocol| protocol.name().eq_ignore_ascii_case(name.trim()))
            .ok_or_else(|| UnknownProtocol(name.to_owned()))
    }
}

/// The SASL mechanisms that a listener can offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SaslMechanism {
    Plain,
    Scram(scram::Mechanism),
    OAuthBearer,
}

impl SaslMechanism {
    /// The mechanisms in which a client proves that it knows a password.
    pub const WITH_PASSWORD: [Self; 3] = [
        Self::Plain,
        Self::Scram(scram::Mechanism::Sha256),
        Self::Scram(scram::Mechanism::Sha512),
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => plain::MECHANISM_NAME,
            Self::Scram(mechanism) => mechanism.name(),
            Self::OAuthBearer => oauthbearer::MECHANISM_NAME,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("'{0}' is not PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER")]
pub struct UnknownMechanism(String);

impl FromStr for SaslMechanism {
    type Err = UnknownMechanism;

    fn from_str(name: &str) -> Result<Self, UnknownMechanism> {
        let known = Self::WITH_PASSWORD
            .into_iter()
            .chain([Self::OAuthBearer])
            .find(|mechanism| mechanism.name().eq_ignore_ascii_case(name.trim()));
        known.ok_or_else(|| UnknownMechanism(name.to_owned()))
    }
}

/// The name and the security settings of one listener.
#[derive(Clone, Debug)]
pub struct ListenerConfig {
    /// The name, in upper case. A client is given the other nodes' addresses on their listeners of this name.
    pub name: String,
    pub protocol: Protocol,
    /// The listener's certificate, which is set if and only if the protocol uses TLS.
    pub tls: Option<Arc<Tls>>,
    /// Whether clients must present a certificate, as in `ssl.client.auth`.
    pub client_auth: ClientAuth,
    /// The rules that turn a client's certificate into a principal.
    pub name_rules: NameRules,
    /// The enabled SASL mechanisms. The list is empty if and only if the protocol does not use SASL.
    pub mechanisms: Vec<SaslMechanism>,
    /// The users that can log in with PLAIN on this listener alone.
    pub jaas_users: JaasUsers,
    /// The check of tokens, which is set if and only if `mechanisms` has OAUTHBEARER.
    pub token_validator: Option<Arc<TokenValidator>>,
    /// The mechanisms for which this listener overrides the node's `connections.max.reauth.ms`, each with its value.
    pub session_lifetimes_ms: Vec<(SaslMechanism, u64)>,
    /// Whether this is the node's only listener.
    pub is_only_listener: bool,
}

impl Default for ListenerConfig {
    fn default() -> Self {
        Self {
            name: Protocol::Plaintext.name().to_owned(),
            protocol: Protocol::Plaintext,
            tls: None,
            client_auth: ClientAuth::None,
            name_rules: NameRules::default(),
            mechanisms: Vec::new(),
            jaas_users: JaasUsers::default(),
            token_validator: None,
            session_lifetimes_ms: Vec::new(),
            is_only_listener: true,
        }
    }
}

impl ListenerConfig {
    /// Returns this listener's override of `connections.max.reauth.ms` for `mechanism`, if it has one.
    pub fn session_lifetime_override_ms(&self, mechanism: SaslMechanism) -> Option<u64> {
        let mut overrides = self.session_lifetimes_ms.iter();
        overrides.find_map(|&(overridden, lifetime_ms)| (overridden == mechanism).then_some(lifetime_ms))
    }

    pub fn requires_authentication(&self) -> bool {
        self.protocol.has_sasl() || self.client_auth == ClientAuth::Required
    }
}

impl fmt::Display for ListenerConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
