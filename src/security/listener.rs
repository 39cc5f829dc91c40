//! A listener as its clients meet it: its name, and what it asks of them.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::principal::NameRules;
use super::sasl::scram;
use super::tls::{ClientAuth, Tls};

/// The discriminants are Kafka's, and are stored.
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
        ["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"][self as usize]
    }

    pub fn has_tls(self) -> bool {
        matches!(self, Self::Ssl | Self::SaslSsl)
    }

    pub fn has_sasl(self) -> bool {
        matches!(self, Self::SaslPlaintext | Self::SaslSsl)
    }
}

impl FromStr for Protocol {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let mut all = [Self::Plaintext, Self::Ssl, Self::SaslPlaintext, Self::SaslSsl].into_iter();
        all.find(|protocol| protocol.name().eq_ignore_ascii_case(name.trim()))
            .ok_or_else(|| format!("'{name}' is not PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SaslMechanism {
    Plain,
    Scram(scram::Mechanism),
}

impl SaslMechanism {
    pub const ALL: [Self; 3] =
        [Self::Plain, Self::Scram(scram::Mechanism::Sha256), Self::Scram(scram::Mechanism::Sha512)];

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::Scram(mechanism) => mechanism.name(),
        }
    }
}

impl FromStr for SaslMechanism {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known =
            Self::ALL.into_iter().find(|mechanism| mechanism.name().eq_ignore_ascii_case(name.trim()));
        known.ok_or_else(|| format!("'{name}' is not PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512"))
    }
}

#[derive(Clone, Debug)]
pub struct Door {
    /// In capitals. A client is told the addresses that have this name on the other nodes.
    pub name: String,
    pub protocol: Protocol,
    /// There exactly if the protocol has TLS.
    pub tls: Option<Arc<Tls>>,
    pub client_auth: ClientAuth,
    pub name_rules: NameRules,
    /// Empty exactly if the protocol has no SASL.
    pub mechanisms: Vec<SaslMechanism>,
    /// The mechanisms whose logins last for another time than the node's `connections.max.reauth.ms`.
    pub session_lifetimes_ms: Vec<(SaslMechanism, u64)>,
    /// Whether the node has no other.
    pub is_only: bool,
}

impl Default for Door {
    fn default() -> Self {
        let (protocol, tls, client_auth, name_rules, mechanisms, session_lifetimes_ms) = Default::default();
        let name = Protocol::Plaintext.name().to_owned();
        Self { name, protocol, tls, client_auth, name_rules, mechanisms, session_lifetimes_ms, is_only: true }
    }
}

impl Door {
    pub fn own_session_lifetime_ms(&self, mechanism: SaslMechanism) -> Option<u64> {
        self.session_lifetimes_ms.iter().find(|(of, _)| *of == mechanism).map(|&(_, lifetime_ms)| lifetime_ms)
    }

    pub fn requires_authentication(&self) -> bool {
        self.protocol.has_sasl() || self.client_auth == ClientAuth::Required
    }
}

impl fmt::Display for Door {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
