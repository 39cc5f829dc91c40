//! Reads a Kafka client properties file, which may use the Java client's names or librdkafka's.
//!
//! No error or warning here quotes a value, because any value may be a password that was put on the wrong
//! line.

mod jaas;
mod oauthbearer;
mod syntax;
#[cfg(test)]
mod tests;

use std::path::Path;

use rustls::SupportedCipherSuite;
use rustls::crypto::ring::DEFAULT_CIPHER_SUITES;

use super::{TlsSettings, TokenSettings};
use crate::config::{ConfigFileError, Property, Variables, resolve_placeholders};
use crate::security::keys::Source;
use crate::security::listener::{Protocol, SaslMechanism};

/// The security properties that are ignored without a warning, because they would change nothing. For
/// example, the type of a store is detected from its content.
const SILENTLY_IGNORED: [&str; 6] = [
    "ssl.truststore.type",
    "ssl.keystore.type",
    "ssl.protocol",
    "ssl.keymanager.algorithm",
    "ssl.trustmanager.algorithm",
    "sasl.kerberos.service.name",
];

/// The connection settings in a client properties file. The files that it names have not been read yet,
/// and flags may still override any setting.
#[derive(Default)]
pub struct Profile {
    pub bootstrap: Option<String>,
    pub client_id: Option<String>,
    pub uses_tls: bool,
    pub tls: TlsSettings,
    pub uses_sasl: bool,
    pub mechanism: Option<SaslMechanism>,
    pub user: Option<String>,
    pub password: Option<String>,
    pub tokens: TokenSettings,
    /// One message for each security property that is not supported, or that its own client may read differently.
    pub warnings: Vec<String>,
}

/// The reason that a client properties file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ProfileError {
    /// The file cannot be read, or is not a properties file.
    #[error("{0}")]
    Unreadable(ConfigFileError),
    /// One property is invalid. The message names its file, its line and its name.
    #[error("{0}")]
    InvalidProperty(String),
}

impl ProfileError {
    fn invalid(property: &Property, reason: &str) -> Self {
        Self::InvalidProperty(property.error_with_name(reason))
    }
}

impl Profile {
    /// Reads and checks the file at `path`. `variables` are for its placeholders.
    pub fn read(path: &Path, variables: &Variables) -> Result<Self, ProfileError> {
        let mut profile = Self::default();
        let properties = syntax::read(path, &mut profile.warnings)?;
        let properties = resolve_placeholders(properties, variables)
            .map_err(|error| ProfileError::InvalidProperty(error.to_string()))?;
        // The protocol is applied first, because it decides whether the SASL properties count.
        let protocol = properties
            .iter()
            .find(|property| property.name == "security.protocol" && !property.value.is_empty());
        if let Some(protocol) = protocol {
            let expected = "expected PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL";
            let parsed: Protocol = protocol
                .value
                .parse()
                .map_err(|_| ProfileError::invalid(protocol, expected))?;
            (profile.uses_sasl, profile.uses_tls) = (parsed.has_sasl(), parsed.has_tls());
        }
        for property in &properties {
            let name = &property.name;
            let is_set = !property.value.is_empty();
            if protocol.is_none() && is_set && (name.starts_with("ssl.") || name.starts_with("sasl.")) {
                let reason = "it needs security.protocol: SSL, SASL_PLAINTEXT or SASL_SSL";
                return Err(ProfileError::invalid(property, reason));
            }
            // An empty value counts as unset, except in this property, where it turns the host name check off.
            if is_set || name == "ssl.endpoint.identification.algorithm" {
                profile
                    .apply(property)
                    .map_err(|reason| ProfileError::invalid(property, reason))?;
            }
        }
        if let Some(protocol) = protocol
            && profile.uses_sasl
            && profile.mechanism.is_none()
        {
            let reason = "SASL needs sasl.mechanism: PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER";
            return Err(ProfileError::invalid(protocol, reason));
        }
        Ok(profile)
    }

    /// Applies one property. The `sasl.*` properties are ignored unless `security.protocol` uses SASL. An unknown
    /// property is ignored too, with a warning if it is about security and not in [`SILENTLY_IGNORED`].
    fn apply(&mut self, property: &Property) -> Result<(), &'static str> {
        let value = &property.value;
        if self.uses_sasl && oauthbearer::apply(&mut self.tokens, &property.name, value)? {
            return Ok(());
        }
        let tls = &mut self.tls;
        let file = || Some(Source::file(property.full_location(), value));
        let text = || Some(Source::fixed(property.full_location(), value.as_str()));
        match &*property.name {
            "bootstrap.servers" | "metadata.broker.list" => self.bootstrap = Some(value.clone()),
            "client.id" => self.client_id = Some(value.clone()),
            "security.protocol" => {}

            name if name.starts_with("sasl.") && !self.uses_sasl => {}
            "sasl.mechanism" | "sasl.mechanisms" => {
                let expected = "expected PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER";
                self.mechanism = Some(value.parse().map_err(|_| expected)?);
            }
            "sasl.username" => self.user = Some(value.clone()),
            "sasl.password" => self.password = Some(value.clone()),
            "sasl.jaas.config" => jaas::apply(self, value)?,

            "ssl.ca.location" if value == "probe" => tls.trust_store.certificates = None,
            "ssl.truststore.location" | "ssl.ca.location" => tls.trust_store.certificates = file(),
            "ssl.truststore.certificates" | "ssl.ca.pem" => tls.trust_store.certificates = text(),
            "ssl.keystore.location" | "ssl.certificate.location" => tls.key_store.certificate = file(),
            "ssl.keystore.certificate.chain" | "ssl.certificate.pem" => tls.key_store.certificate = text(),
            "ssl.key.location" => tls.key_store.key = file(),
            "ssl.keystore.key" | "ssl.key.pem" => tls.key_store.key = text(),
            "ssl.truststore.password" => tls.trust_store.password = text(),
            "ssl.keystore.password" => tls.key_store.password = text(),
            "ssl.key.password" => tls.key_store.key_password = text(),
            "ssl.endpoint.identification.algorithm" => {
                tls.ignores_host_name = match &*value.to_ascii_lowercase() {
                    "" | "none" => true,
                    "https" => false,
                    _ => return Err("expected https, none or nothing"),
                };
            }
            "ssl.cipher.suites" => self.retain_cipher_suites(value, |suite| {
                suite
                    .suite()
                    .as_str()
                    .unwrap_or_default()
                    .replace("TLS13_", "TLS_")
            })?,
            "ssl.enabled.protocols" => self.retain_cipher_suites(value, |suite| {
                suite
                    .version()
                    .version
                    .as_str()
                    .unwrap_or_default()
                    .replace('_', ".")
            })?,
            "enable.ssl.certificate.verification" if !value.eq_ignore_ascii_case("true") => {
                return Err("certificates are always checked; name the broker's with ssl.ca.location");
            }

            name if ["ssl.", "sasl.", "security."]
                .iter()
                .any(|prefix| name.starts_with(prefix))
                && !SILENTLY_IGNORED.contains(&name) =>
            {
                self.warnings
                    .push(property.error_with_name("it is not supported, and is ignored"));
            }
            _ => {}
        }
        Ok(())
    }

    /// Narrows the cipher suites to those for which `name` returns an item of `list`.
    fn retain_cipher_suites(
        &mut self,
        list: &str,
        name: fn(&SupportedCipherSuite) -> String,
    ) -> Result<(), &'static str> {
        let suites = self
            .tls
            .cipher_suites
            .get_or_insert_with(|| DEFAULT_CIPHER_SUITES.to_vec());
        suites.retain(|suite| list.split([',', ':']).any(|item| item.trim() == name(suite)));
        if suites.is_empty() {
            return Err(
                "it leaves no cipher suite that is supported, such as TLS_AES_256_GCM_SHA384 of TLSv1.3",
            );
        }
        Ok(())
    }
}
