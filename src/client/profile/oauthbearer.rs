//! Reads a client's OAUTHBEARER settings, under the Java client's names and librdkafka's.

use std::collections::BTreeMap;

use crate::client::TokenSettings;
use crate::security::keys::Source;
use crate::security::sasl::oauthbearer::trust_store_in;

/// Kafka's classes that get a token from a file or with client credentials, as Raudal does.
const KAFKAS_CLASSES: [&str; 4] = [
    ".OAuthBearerLoginCallbackHandler",
    ".DefaultJwtRetriever",
    ".ClientCredentialsJwtRetriever",
    ".FileJwtRetriever",
];

/// Applies one property, and returns whether it is one of OAUTHBEARER's.
pub fn apply(settings: &mut TokenSettings, name: &str, value: &str) -> Result<bool, &'static str> {
    let text = Some(value.to_owned());
    match name.strip_prefix("sasl.oauthbearer.") {
        Some("token.endpoint.url") => settings.location = Some(value.parse()?),
        Some("client.credentials.client.id" | "client.id") => settings.client_id = text,
        Some("client.credentials.client.secret" | "client.secret") => settings.client_secret = text,
        Some("scope") => settings.scope = text,
        Some("header.urlencode") => settings.encodes_credentials = value.eq_ignore_ascii_case("true"),
        Some("method") => return Ok(value.eq_ignore_ascii_case("oidc")),
        Some("jwt.retriever.class") => return Ok(is_kafkas_class(value)),
        None if name == "sasl.login.callback.handler.class" => return Ok(is_kafkas_class(value)),
        None if name == "https.ca.location" => {
            settings.trust_store.certificates = (value != "probe").then(|| Source::file(name, value));
        }
        _ => return Ok(false),
    }
    Ok(true)
}

/// Applies the options of an `OAuthBearerLoginModule`. As in the Java client, a property overrides its option.
pub fn apply_jaas_options(settings: &mut TokenSettings, options: &BTreeMap<String, String>) {
    for (setting, option) in [
        (&mut settings.client_id, "clientId"),
        (&mut settings.client_secret, "clientSecret"),
        (&mut settings.scope, "scope"),
    ] {
        *setting = setting.take().or(options.get(option).cloned());
    }
    settings.trust_store = std::mem::take(&mut settings.trust_store).or(trust_store_in(options));
}

fn is_kafkas_class(class: &str) -> bool {
    class.starts_with("org.apache.kafka.") && KAFKAS_CLASSES.iter().any(|name| class.ends_with(name))
}
