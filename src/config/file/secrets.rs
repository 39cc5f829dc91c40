//! Decides which values are secret, and so must not be printed or described.

use super::{Property, kafka_settings};

/// A name that contains one of these is secret.
const SECRET_PARTS: [&str; 6] = ["credential", "jaas", "passphrase", "passwd", "password", "secret"];
/// A name whose last word is one of these is secret. Earlier in a name, they describe a secret and are not one.
const SECRET_ENDINGS: [&str; 4] = ["key", "pass", "pwd", "token"];

/// Returns whether the value of a setting, a variable or a flag with this name is secret.
pub fn is_secret_name(name: &str) -> bool {
    let lower = name.to_ascii_lowercase();
    let last_word = lower.rsplit(['.', '_', '-']).next().unwrap_or_default();
    SECRET_PARTS.iter().any(|part| lower.contains(part))
        || SECRET_ENDINGS.contains(&last_word)
        || kafka_settings::named(name).is_some_and(|setting| setting.type_name == "PASSWORD")
}

/// Returns whether the value is a URL with a user's name and password.
fn has_login(value: &str) -> bool {
    let authority = value
        .split_once("://")
        .and_then(|(_, rest)| rest.split(['/', ',']).next());
    authority.is_some_and(|authority| authority.contains('@'))
}

impl Property {
    pub(super) fn is_secret(&self) -> bool {
        self.has_provided_secret || is_secret_name(&self.name) || has_login(&self.value)
    }
}
