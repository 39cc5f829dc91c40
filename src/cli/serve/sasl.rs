//! Works out a listener's SASL configuration: its mechanisms, and the users and tokens that it accepts.

use std::sync::Arc;

use super::problems::Problems;
use crate::config::{ConfigFile, SystemProperties};
use crate::security::listener::{ListenerConfig, SaslMechanism};
use crate::security::sasl::jaas_users::JaasUsers;
use crate::security::sasl::oauthbearer::trust_store_in;

/// Returns the system properties in `KAFKA_OPTS`, which may name a JAAS file.
pub fn system_properties() -> SystemProperties {
    SystemProperties::parse(
        &std::env::var_os("KAFKA_OPTS")
            .unwrap_or_default()
            .to_string_lossy(),
    )
}

/// Fills in the SASL parts of `listener`. `flagged` is the value of `--sasl-mechanisms`.
pub fn configure(
    listener: &mut ListenerConfig,
    flagged: &[SaslMechanism],
    file: &ConfigFile,
    problems: &mut Problems,
) {
    let name = &listener.name;
    let system_properties = system_properties();
    listener.mechanisms = match flagged {
        [] => problems
            .note(file.mechanisms(name))
            .flatten()
            .unwrap_or_else(|| default_mechanisms(file, name)),
        flagged => flagged.into(),
    };
    for &mechanism in &listener.mechanisms {
        if let Some(lifetime_ms) = problems.note(file.session_lifetime_ms(name, mechanism)).flatten() {
            listener.session_lifetimes_ms.push((mechanism, lifetime_ms));
        }
        let entries = problems.note(file.jaas_entries(name, mechanism, &system_properties));
        let entries = entries.unwrap_or_default();
        match mechanism {
            SaslMechanism::Plain => listener.jaas_users = JaasUsers::new(&entries),
            SaslMechanism::Scram(_) => {}
            SaslMechanism::OAuthBearer => {
                let trust_store = entries
                    .first()
                    .map(|entry| trust_store_in(&entry.options))
                    .unwrap_or_default();
                listener.token_validator = problems
                    .note(file.token_validator(name, trust_store))
                    .map(Arc::new);
            }
        }
    }
}

/// Returns the mechanisms with passwords, and OAUTHBEARER if the listener has a provider.
fn default_mechanisms(file: &ConfigFile, listener: &str) -> Vec<SaslMechanism> {
    let with_tokens = file
        .has_token_provider(listener)
        .then_some(SaslMechanism::OAuthBearer);
    SaslMechanism::WITH_PASSWORD
        .into_iter()
        .chain(with_tokens)
        .collect()
}
