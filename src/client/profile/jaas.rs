//! Finds a client's credentials in `sasl.jaas.config`: `Module required username="a" password="b";`.

use super::{Profile, oauthbearer};
use crate::security::sasl::jaas::{self, Entry};

/// Applies the value of `sasl.jaas.config`. A user or a password that it lacks comes from a flag, a variable or a
/// prompt.
pub fn apply(profile: &mut Profile, text: &str) -> Result<(), &'static str> {
    let Entry { module, mut options } = jaas::parse_entry(text)?;
    match module.rsplit('.').next() {
        Some("OAuthBearerLoginModule") => oauthbearer::apply_jaas_options(&mut profile.tokens, &options),
        Some("PlainLoginModule" | "ScramLoginModule") => {
            if options.get("tokenauth").is_some_and(|value| value == "true") {
                return Err("delegation tokens are not supported");
            }
            profile.user = options.remove("username");
            profile.password = options.remove("password");
        }
        _ => return Err("only PlainLoginModule, ScramLoginModule and OAuthBearerLoginModule are supported"),
    }
    Ok(())
}
