//! Reads Kafka's settings for TLS from a configuration file. Each can also be given for a single listener, with the
//! prefix `listener.name.NAME.`.

use super::security::is_one_of;
use super::{ConfigFile, ConfigFileError, Property};
use crate::security::keys::{KeyStore, Source, TrustStore};
use crate::security::principal::NameRules;
use crate::security::tls::ClientAuth;

/// The settings whose value is a name, a path or a list. A store's type is accepted but not needed.
const SETTINGS: [&str; 7] = [
    "ssl.client.auth",
    "ssl.enabled.protocols",
    "ssl.keystore.location",
    "ssl.keystore.type",
    "ssl.principal.mapping.rules",
    "ssl.truststore.location",
    "ssl.truststore.type",
];
/// The settings whose value is a password or PEM.
const SECRETS: [&str; 6] = [
    "ssl.key.password",
    "ssl.keystore.certificate.chain",
    "ssl.keystore.key",
    "ssl.keystore.password",
    "ssl.truststore.certificates",
    "ssl.truststore.password",
];

pub(super) fn is_about_tls(name: &str) -> bool {
    is_one_of(&SETTINGS, name) || is_one_of(&SECRETS, name)
}

impl ConfigFile {
    /// Returns where the listener's certificate and key come from. Nothing is read or checked until the store is
    /// loaded, so a flag can override a mistake.
    pub fn key_store(&self, listener: &str) -> KeyStore {
        let certificate = self.store(
            listener,
            "ssl.keystore.location",
            "ssl.keystore.certificate.chain",
        );
        let is_file = certificate.as_ref().is_some_and(|source| source.path().is_some());
        let key = self
            .for_listener(listener, "ssl.keystore.key")
            .filter(|_| !is_file);
        KeyStore {
            certificate,
            key: key.map(|key| self.inline_pem(key)),
            password: self.password(listener, "ssl.keystore.password"),
            key_password: self.password(listener, "ssl.key.password"),
        }
    }

    /// Returns where the certificates that the listener trusts come from.
    pub fn trust_store(&self, listener: &str) -> TrustStore {
        TrustStore {
            certificates: self.store(listener, "ssl.truststore.location", "ssl.truststore.certificates"),
            password: self.password(listener, "ssl.truststore.password"),
        }
    }

    /// Returns the file that the setting `location` names, or the PEM in the setting `inline`. Either one with the
    /// listener's prefix overrides both without it.
    fn store(&self, listener: &str, location: &str, inline: &str) -> Option<Source> {
        let entries = match [location, inline].map(|name| self.listener_override(listener, name)) {
            [None, None] => [location, inline].map(|name| self.get(name)),
            own => own,
        };
        match entries {
            [Some(file), None] => Some(Source::file(file.full_location(), &file.value)),
            [None, pem] => pem.map(|pem| self.inline_pem(pem)),
            [Some(file), Some(pem)] => {
                let reason = format!("{} is set too; keep one of them", pem.name);
                Some(Source::new(file.full_location(), move || Err(reason.clone())))
            }
        }
    }

    /// Returns a source that follows the entry's value as the configuration file changes.
    fn inline_pem(&self, entry: &Property) -> Source {
        let current_value = self.follow(entry);
        Source::new(entry.full_location(), move || {
            current_value().map(String::into_bytes)
        })
    }

    /// Returns a source that follows the password, because a renewed store may have a new one. If the configuration
    /// file has become unusable, the password from the start is used, so that the store's renewal still works.
    fn password(&self, listener: &str, name: &str) -> Option<Source> {
        let entry = self.for_listener(listener, name)?;
        let (current_value, first) = (self.follow(entry), entry.value.clone());
        let read = move || Ok(current_value().unwrap_or_else(|_| first.clone()).into_bytes());
        Some(Source::new(entry.full_location(), read))
    }

    /// Returns the listener's `ssl.client.auth`. As in Kafka, a SASL listener ignores the general setting, and asks for
    /// client certificates only if the setting with its own prefix says so.
    pub fn client_auth(&self, listener: &str, has_sasl: bool) -> Result<Option<ClientAuth>, ConfigFileError> {
        if has_sasl && self.listener_override(listener, "ssl.client.auth").is_none() {
            return Ok(None);
        }
        self.parse_for_listener(listener, "ssl.client.auth", |entry| {
            clap::ValueEnum::from_str(&entry.value, true).map_err(|_| "expected none, requested or required")
        })
    }

    /// Returns whether `ssl.enabled.protocols` allows only TLS 1.3.
    pub fn forbids_tls_1_2(&self, listener: &str) -> Result<bool, ConfigFileError> {
        let forbids = self.parse_for_listener(listener, "ssl.enabled.protocols", |entry| {
            let allows_1_2 = entry.items().any(|item| item == "TLSv1.2");
            let allows_1_3 = entry.items().any(|item| item == "TLSv1.3");
            if !allows_1_2 && !allows_1_3 {
                return Err("Raudal speaks only TLSv1.2 and TLSv1.3");
            }
            Ok(!allows_1_2)
        });
        Ok(forbids? == Some(true))
    }

    /// Returns the listener's `ssl.principal.mapping.rules`.
    pub fn name_rules(&self, listener: &str) -> Result<Option<NameRules>, ConfigFileError> {
        self.parse_for_listener(listener, "ssl.principal.mapping.rules", |entry| {
            entry.value.parse::<NameRules>()
        })
    }
}
