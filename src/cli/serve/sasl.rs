//! Works out a listener's SASL configuration: its mechanisms, and the users and tokens that it accepts.

use std::sync::Arc;

use crate::config::{ConfigFile, ConfigFileError, SystemProperties};
use crate::security::listener::{ListenerConfig, SaslMechanism};
use crate::security::sasl::jaas_users::JaasUsers;
use crate::security::sasl::oauthbearer::trust_store_in;

/// Fills in the SASL parts of `listener`. `flagged` is the value of `--sasl-mechanisms`.
pub fn configure(
    listener: &mut ListenerConfig,
    flagged: &[SaslMechanism],
    file: &ConfigFile,
) -> Result<(), ConfigFileError> {
    let name = &listener.name;
    let jvm_flags = std::env::var_os("KAFKA_OPTS").unwrap_or_default();
    let system_properties = SystemProperties::parse(&jvm_flags.to_string_lossy());
    listener.mechanisms = match flagged {
        [] => file
            .mechanisms(name)?
            .unwrap_or_else(|| default_mechanisms(file, name)),
        flagged => flagged.into(),
    };
    for &mechanism in &listener.mechanisms {
        if let Some(lifetime_ms) = file.session_lifetime_ms(name, mechanism)? {
            listener.session_lifetimes_ms.push((mechanism, lifetime_ms));
        }
        let entries = file.jaas_entries(name, mechanism, &system_properties)?;
        match mechanism {
            SaslMechanism::Plain => listener.jaas_users = JaasUsers::new(&entries),
            SaslMechanism::Scram(_) => {}
            SaslMechanism::OAuthBearer => {
                let trust_store = entries
                    .first()
                    .map(|entry| trust_store_in(&entry.options))
                    .unwrap_or_default();
                listener.token_validator = Some(Arc::new(file.token_validator(name, trust_store)?));
            }
        }
    }
    Ok(())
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
