//! Finds the JAAS entries of a listener's mechanism, in `sasl.jaas.config` or in the JAAS file that `KAFKA_OPTS` names.

use std::collections::BTreeMap;
use std::path::Path;

use super::sasl::JAAS_CONFIG;
use super::{ConfigFile, ConfigFileError, MAX_FILE_BYTES, Property};
use crate::security::listener::SaslMechanism;
use crate::security::sasl::jaas::{self, Entry};
use crate::util::bounded;

const FILE_PROPERTY: &str = "java.security.auth.login.config";
const SERVER_SECTION: &str = "KafkaServer";
const PLAIN_MODULE: &str = "org.apache.kafka.common.security.plain.PlainLoginModule";
const SCRAM_MODULE: &str = "org.apache.kafka.common.security.scram.ScramLoginModule";
const OAUTHBEARER_MODULE: &str = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule";
/// The module of GSSAPI. A file may still list it, because it has no effect on the other mechanisms.
const KERBEROS_MODULE: &str = "com.sun.security.auth.module.Krb5LoginModule";
const CUSTOM_MODULE: &str =
    "Raudal cannot run Java code, so the login module must be Kafka's own, under its full class name";

/// The system properties that the flags `-DNAME=VALUE` would give to Kafka's JVM.
pub struct SystemProperties(BTreeMap<String, String>);

impl SystemProperties {
    /// Parses the value of `KAFKA_OPTS`. A compose file easily leaves quotes in it, so those are removed.
    pub fn parse(jvm_flags: &str) -> Self {
        let unquoted = jvm_flags.replace(['"', '\''], "");
        let pairs = unquoted
            .split_whitespace()
            .filter_map(|flag| flag.strip_prefix("-D")?.split_once('='));
        Self(
            pairs
                .map(|(name, value)| (name.to_owned(), value.to_owned()))
                .collect(),
        )
    }

    /// Returns the listener's entries in the JAAS file, or `None` if there is no such file or no section for it.
    fn jaas_entries(&self, listener: &str) -> Result<Option<Vec<Entry>>, ConfigFileError> {
        let Some(location) = self.0.get(FILE_PROPERTY) else {
            return Ok(None);
        };
        // Java also takes a URL, and a second equals sign, which turns its other JAAS files off.
        let location = location.trim_start_matches('=');
        let path = Path::new(location.strip_prefix("file:").unwrap_or(location));
        let invalid = |reason: &str| ConfigFileError::Entry(format!("{}: {reason}", path.display()));
        let bytes = bounded::read_file(path, MAX_FILE_BYTES).map_err(|error| {
            invalid(&format!(
                "cannot read this JAAS file, which KAFKA_OPTS names: {error}"
            ))
        })?;
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let mut sections = jaas::parse_file(&text).map_err(|error| {
            ConfigFileError::Entry(format!("{}:{}: {}", path.display(), error.line, error.reason))
        })?;
        let own_section = format!("{}.{SERVER_SECTION}", listener.to_ascii_lowercase());
        let mut entries = sections.remove(&own_section).or(sections.remove(SERVER_SECTION));
        for entry in entries.iter_mut().flatten() {
            check_entry(entry).map_err(invalid)?;
            for value in entry.options.values_mut() {
                *value = self.expand(value).map_err(invalid)?;
            }
        }
        Ok(entries)
    }

    /// Replaces each `${NAME}` with that system property, as Java does in a JAAS file. Otherwise the placeholder itself
    /// would become a password.
    fn expand(&self, value: &str) -> Result<String, &'static str> {
        let mut expanded = String::new();
        let mut rest = value;
        while let Some((before, after)) = rest.split_once("${")
            && let Some((name, after)) = after.split_once('}')
        {
            expanded += before;
            expanded += self
                .0
                .get(name)
                .ok_or("a value has a ${NAME} that no -DNAME in KAFKA_OPTS sets")?;
            rest = after;
        }
        Ok(expanded + rest)
    }
}

impl ConfigFile {
    /// Returns the entries of the login module that belongs to `mechanism`. As in Kafka, they come from the
    /// `sasl.jaas.config` of the listener and mechanism, or else from the JAAS file. Where Kafka would then find none and
    /// refuse to start, a `sasl.jaas.config` with a shorter prefix applies.
    pub fn jaas_entries(
        &self,
        listener: &str,
        mechanism: SaslMechanism,
        system_properties: &SystemProperties,
    ) -> Result<Vec<Entry>, ConfigFileError> {
        let mut entries = if let Some(own) = self.mechanism_override(listener, mechanism, JAAS_CONFIG) {
            vec![parse_setting(own)?]
        } else if let Some(in_file) = system_properties.jaas_entries(listener)? {
            in_file
        } else {
            Vec::from_iter(
                self.for_listener(listener, JAAS_CONFIG)
                    .map(parse_setting)
                    .transpose()?,
            )
        };
        let module = match mechanism {
            SaslMechanism::Plain => PLAIN_MODULE,
            SaslMechanism::Scram(_) => SCRAM_MODULE,
            SaslMechanism::OAuthBearer => OAUTHBEARER_MODULE,
        };
        entries.retain(|entry| entry.module == module);
        Ok(entries)
    }
}

fn parse_setting(setting: &Property) -> Result<Entry, ConfigFileError> {
    let entry = jaas::parse_entry(&setting.value).map_err(|reason| setting.invalid(reason))?;
    check_entry(&entry).map_err(|reason| setting.invalid(reason))?;
    Ok(entry)
}

fn check_entry(entry: &Entry) -> Result<(), &'static str> {
    if ![PLAIN_MODULE, SCRAM_MODULE, OAUTHBEARER_MODULE, KERBEROS_MODULE].contains(&entry.module.as_str()) {
        return Err(CUSTOM_MODULE);
    }
    let mut words = entry.options.keys().chain(entry.options.values());
    if words.any(|word| word.contains(char::REPLACEMENT_CHARACTER)) {
        return Err("an option is not UTF-8; save the file as UTF-8");
    }
    Ok(())
}
