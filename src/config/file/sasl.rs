//! Reads a listener's SASL mechanisms and session lifetimes from a configuration file.

use super::{ConfigFile, ConfigFileError, Property, oauthbearer};
use crate::config::{Settings, spelling};
use crate::security::listener::SaslMechanism;

const MECHANISMS: &str = "sasl.enabled.mechanisms";
const SESSION_LIFETIME: &str = "connections.max.reauth.ms";
pub(super) const JAAS_CONFIG: &str = "sasl.jaas.config";

/// Returns the SASL settings. Each can also be given with the prefix `listener.name.NAME.`, and all but the list of
/// mechanisms with `listener.name.NAME.MECHANISM.`.
pub(super) fn names() -> impl Iterator<Item = &'static str> {
    [MECHANISMS, SESSION_LIFETIME, JAAS_CONFIG]
        .into_iter()
        .chain(oauthbearer::SETTINGS)
}

impl ConfigFile {
    /// Returns the entry that sets `name` for this listener and mechanism alone.
    pub(super) fn mechanism_override(
        &self,
        listener: &str,
        mechanism: SaslMechanism,
        name: &str,
    ) -> Option<&Property> {
        self.listener_override(
            listener,
            &format!("{}.{name}", mechanism.name().to_ascii_lowercase()),
        )
    }

    /// Returns the listener's `sasl.enabled.mechanisms`, or `None` if it lists none.
    pub fn mechanisms(&self, listener: &str) -> Result<Option<Vec<SaslMechanism>>, ConfigFileError> {
        let listed = self.parse_for_listener(listener, MECHANISMS, |entry| {
            entry
                .items()
                .map(str::parse::<SaslMechanism>)
                .collect::<Result<Vec<_>, _>>()
        })?;
        Ok(listed.filter(|listed| !listed.is_empty()))
    }

    /// Returns the `connections.max.reauth.ms` given for this listener and mechanism, or else for this listener. With
    /// `None`, the node-wide broker setting applies.
    pub fn session_lifetime_ms(
        &self,
        listener: &str,
        mechanism: SaslMechanism,
    ) -> Result<Option<u64>, ConfigFileError> {
        let Some(listener_override) = self
            .mechanism_override(listener, mechanism, SESSION_LIFETIME)
            .or(self.listener_override(listener, SESSION_LIFETIME))
        else {
            return Ok(None);
        };
        let mut settings = Settings::default();
        spelling::assign(&mut settings, SESSION_LIFETIME, &listener_override.value)
            .map_err(|error| ConfigFileError::Entry(listener_override.error(error)))?;
        Ok(Some(settings.session_lifetime_ms))
    }
}
