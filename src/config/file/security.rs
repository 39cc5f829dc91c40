//! Reads Kafka's settings for ACLs, and finds each listener's own settings. A listener's settings are checked only if
//! that listener uses the protocol that they are for.

use std::fmt::Display;

use super::{ConfigFile, ConfigFileError, Property, sasl};
use crate::security::principal::USER_PREFIX;

/// The settings that name a Java class that would decide who a client is.
const PLUGINS: [&str; 4] = [
    "principal.builder.class",
    "sasl.oauthbearer.jwt.validator.class",
    "sasl.server.callback.handler.class",
    "ssl.engine.factory.class",
];
/// Kafka's own classes for those settings, whose work Raudal does. Each name follows `org.apache.kafka.common.security.`.
const BUILT_IN_PLUGINS: [&str; 7] = [
    "authenticator.DefaultKafkaPrincipalBuilder",
    "oauthbearer.BrokerJwtValidator",
    "oauthbearer.DefaultJwtValidator",
    "oauthbearer.OAuthBearerValidatorCallbackHandler",
    "oauthbearer.secured.OAuthBearerValidatorCallbackHandler",
    "plain.internals.PlainServerCallbackHandler",
    "scram.internals.ScramServerCallbackHandler",
];
/// Kafka's built-in authorizers, whose ACLs Raudal implements.
const AUTHORIZERS: [&str; 2] = [
    "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "kafka.security.authorizer.AclAuthorizer",
];

/// Returns whether `name` is one of `names`, either as it is or with a listener's prefix.
pub(super) fn is_one_of(names: &[&str], name: &str) -> bool {
    let has_listener_prefix = |known: &str| {
        name.starts_with("listener.name.")
            && name
                .strip_suffix(known)
                .is_some_and(|prefix| prefix.ends_with('.'))
    };
    names
        .iter()
        .any(|known| name == *known || has_listener_prefix(known))
}

pub(super) fn is_about_listeners(name: &str) -> bool {
    sasl::names().any(|known| is_one_of(&[known], name))
        || is_one_of(&PLUGINS, name)
        || is_one_of(&[super::quorum::HOST_NAME_CHECK], name)
        || super::tls::is_about_tls(name)
}

impl ConfigFile {
    /// Returns the entry that sets `name` for this listener alone.
    pub(super) fn listener_override(&self, listener: &str, name: &str) -> Option<&Property> {
        self.get(&format!("listener.name.{}.{name}", listener.to_ascii_lowercase()))
    }

    /// Returns the listener's own entry for `name`, or else the entry for all listeners.
    pub(super) fn for_listener(&self, listener: &str, name: &str) -> Option<&Property> {
        self.listener_override(listener, name).or(self.get(name))
    }

    /// Parses the entry for `name` that applies to the listener, if there is one.
    pub(super) fn parse_for_listener<T, E: Display>(
        &self,
        listener: &str,
        name: &str,
        parse: impl Fn(&Property) -> Result<T, E>,
    ) -> Result<Option<T>, ConfigFileError> {
        let property = self.for_listener(listener, name);
        property
            .map(|entry| parse(entry).map_err(|reason| entry.invalid(reason)))
            .transpose()
    }

    /// Fails if the file names a custom Java class for authentication. Call this if the node authenticates clients,
    /// since ignoring the class could change who a client is taken to be.
    pub fn check_no_plugins(&self) -> Result<(), ConfigFileError> {
        let is_custom = |entry: &&Property| {
            let in_kafka = entry.value.strip_prefix("org.apache.kafka.common.security.");
            !entry.value.is_empty() && !in_kafka.is_some_and(|class| BUILT_IN_PLUGINS.contains(&class))
        };
        let plugin = self
            .for_flags
            .iter()
            .filter(|entry| is_one_of(&PLUGINS, &entry.name))
            .find(is_custom);
        plugin.map_or(Ok(()), |entry| {
            Err(entry.invalid("Raudal cannot run Java code; remove the line to start without it"))
        })
    }

    /// Returns whether `authorizer.class.name` turns ACLs on. Fails if it names a custom authorizer.
    pub fn has_acls(&self) -> Result<bool, ConfigFileError> {
        match self.get("authorizer.class.name") {
            Some(class) if !AUTHORIZERS.contains(&class.value.as_str()) => Err(class.invalid(format_args!(
                "Raudal cannot run a Java authorizer, and has the ACLs of {}",
                AUTHORIZERS[0]
            ))),
            class => Ok(class.is_some()),
        }
    }

    /// Returns the value of `allow.everyone.if.no.acl.found`.
    pub fn allows_without_acl(&self) -> Result<bool, ConfigFileError> {
        let Some(allows) = self.get("allow.everyone.if.no.acl.found") else {
            return Ok(false);
        };
        allows
            .value
            .to_ascii_lowercase()
            .parse()
            .map_err(|_| allows.invalid("expected true or false"))
    }

    /// Returns the principals in `super.users`.
    pub fn superusers(&self) -> Result<Vec<String>, ConfigFileError> {
        let Some(users) = self.get("super.users") else {
            return Ok(Vec::new());
        };
        let mut principals = Vec::new();
        for principal in users
            .value
            .split(';')
            .map(str::trim)
            .filter(|principal| !principal.is_empty())
        {
            // A name may contain commas, but ",User:" shows a list with the wrong separator.
            if !principal.starts_with(USER_PREFIX) || principal.contains(",User:") {
                return Err(users.invalid(format_args!(
                    "expected User:NAME, separated by semicolons, not '{principal}'"
                )));
            }
            principals.push(principal.to_owned());
        }
        Ok(principals)
    }
}
