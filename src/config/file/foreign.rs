//! Refuses the Kafka settings that Raudal does not implement, if ignoring them would lose data or protection.

use super::{ConfigFile, ConfigFileError, Property};
use crate::security::listener::Protocol;

const NO_PLUGINS: &str = "Raudal cannot run a Java policy, so nothing would be checked";
const CLIENT_PROTOCOL: &str = "security.protocol";

/// A setting that is not safe to ignore, because its value may ask for protection that the operator relies on.
struct Guarded {
    name: &'static str,
    /// The value that asks for what the node does anyway. An empty value is always harmless.
    harmless: Option<&'static str>,
    /// The explanation in the error for any other value.
    reason: &'static str,
}

const GUARDED: &[Guarded] = &[
    Guarded {
        name: "alter.config.policy.class.name",
        harmless: None,
        reason: NO_PLUGINS,
    },
    Guarded {
        name: "create.topic.policy.class.name",
        harmless: None,
        reason: NO_PLUGINS,
    },
    Guarded {
        name: "log.cleaner.enable",
        harmless: Some("true"),
        reason: "Raudal always compacts a topic whose policy says so",
    },
    Guarded {
        name: "max.connections.per.ip.overrides",
        harmless: None,
        reason: "Raudal has one limit for all addresses",
    },
    Guarded {
        name: CLIENT_PROTOCOL,
        harmless: Some("PLAINTEXT"),
        reason: "that is a client's setting, and a node takes its protocols from `listeners`",
    },
    Guarded {
        name: "zookeeper.metadata.migration.enable",
        harmless: Some("false"),
        reason: "Raudal cannot take over ZooKeeper's metadata",
    },
];

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    GUARDED.iter().map(|guarded| guarded.name)
}

impl ConfigFile {
    /// Returns an error for each ignored entry whose value asks for something that the node would not provide.
    pub(super) fn check_guarded(&self) -> Vec<ConfigFileError> {
        let listeners = self.listeners().unwrap_or_default();
        let has_secure_listener = listeners
            .iter()
            .any(|listener| listener.protocol != Protocol::Plaintext);
        // Files that tools share with the broker often have the client's setting beside secure listeners.
        let is_met = |entry: &Property| entry.name == CLIENT_PROTOCOL && has_secure_listener;
        let unmet = self.ignored.iter().filter(|entry| !is_met(entry));
        unmet.filter_map(|entry| check(entry).err()).collect()
    }
}

fn check(property: &Property) -> Result<(), ConfigFileError> {
    let Property { name, value, .. } = property;
    let Some(Guarded { harmless, reason, .. }) = GUARDED.iter().find(|guarded| guarded.name == name) else {
        return Ok(());
    };
    if value.is_empty() || harmless.is_some_and(|harmless| value.eq_ignore_ascii_case(harmless)) {
        return Ok(());
    }
    let remedy = harmless.map_or(String::new(), |harmless| format!(", or set it to {harmless}"));
    Err(property.invalid(format_args!(
        "{reason}; remove the line to start without it{remedy}"
    )))
}
