//! Reads a listener's `sasl.oauthbearer.` settings from a configuration file.

use std::time::Duration;

use super::{ConfigFile, ConfigFileError, Property};
use crate::security::keys::TrustStore;
use crate::security::listener::SaslMechanism;
use crate::security::sasl::oauthbearer::{Endpoint, KeyCache, KeySource, TokenRules, TokenValidator};

const JWKS_URL: &str = "sasl.oauthbearer.jwks.endpoint.url";
const REFRESH_MS: &str = "sasl.oauthbearer.jwks.endpoint.refresh.ms";
const BACKOFF_MS: &str = "sasl.oauthbearer.jwks.endpoint.retry.backoff.ms";
const MAX_BACKOFF_MS: &str = "sasl.oauthbearer.jwks.endpoint.retry.backoff.max.ms";
const ISSUER: &str = "sasl.oauthbearer.expected.issuer";
const ANY_ISSUER: &str = "sasl.oauthbearer.allow.unverified.issuer";
const AUDIENCE: &str = "sasl.oauthbearer.expected.audience";
const ANY_AUDIENCE: &str = "sasl.oauthbearer.allow.unverified.audience";
const SUBJECT_CLAIM: &str = "sasl.oauthbearer.sub.claim.name";
const CLOCK_SKEW_SECONDS: &str = "sasl.oauthbearer.clock.skew.seconds";

pub(super) const SETTINGS: [&str; 10] = [
    JWKS_URL,
    REFRESH_MS,
    BACKOFF_MS,
    MAX_BACKOFF_MS,
    ISSUER,
    ANY_ISSUER,
    AUDIENCE,
    ANY_AUDIENCE,
    SUBJECT_CLAIM,
    CLOCK_SKEW_SECONDS,
];

impl ConfigFile {
    /// Returns whether the file names an OIDC provider's keys for the listener.
    pub fn has_token_provider(&self, listener: &str) -> bool {
        ListenerSettings { file: self, listener }.get(JWKS_URL).is_some()
    }

    /// Returns the listener's OAUTHBEARER configuration. `trust_store` comes from its JAAS entry.
    pub fn token_validator(
        &self,
        listener: &str,
        trust_store: TrustStore,
    ) -> Result<TokenValidator, ConfigFileError> {
        let settings = ListenerSettings { file: self, listener };
        let url = settings.get(JWKS_URL).ok_or_else(|| {
            ConfigFileError::Entry(format!(
                "the listener {listener} offers OAUTHBEARER, which needs {JWKS_URL}; unsigned tokens are never accepted"
            ))
        })?;
        let location = url.value.parse().map_err(|reason: &str| url.invalid(reason))?;
        let issuer = settings.demanded(url, ISSUER, ANY_ISSUER)?;
        let audiences = settings.demanded(url, AUDIENCE, ANY_AUDIENCE)?;
        let rules = TokenRules {
            issuer: issuer.map(|entry| entry.value.clone()),
            audiences: audiences
                .into_iter()
                .flat_map(Property::items)
                .map(str::to_owned)
                .collect(),
            subject_claim: settings
                .get(SUBJECT_CLAIM)
                .map_or("sub", |entry| &entry.value)
                .to_owned(),
            clock_skew_ms: settings.number(CLOCK_SKEW_SECONDS, 30)?.saturating_mul(1000),
        };
        let source = KeySource {
            endpoint: Endpoint {
                location,
                trust_store,
            },
            refresh_interval: Duration::from_millis(settings.number(REFRESH_MS, 3_600_000)?),
            retry_backoff: Duration::from_millis(settings.number(BACKOFF_MS, 100)?),
            max_retry_backoff: Duration::from_millis(settings.number(MAX_BACKOFF_MS, 10_000)?),
        };
        Ok(TokenValidator {
            rules,
            cache: KeyCache::new(source),
        })
    }
}

/// The entries of a file that apply to OAUTHBEARER on one listener.
struct ListenerSettings<'a> {
    file: &'a ConfigFile,
    listener: &'a str,
}

impl<'a> ListenerSettings<'a> {
    /// Returns the entry with the longest prefix.
    fn get(&self, name: &str) -> Option<&'a Property> {
        let for_mechanism = self
            .file
            .mechanism_override(self.listener, SaslMechanism::OAuthBearer, name);
        for_mechanism.or(self.file.for_listener(self.listener, name))
    }

    fn number(&self, name: &str, default: u64) -> Result<u64, ConfigFileError> {
        self.get(name).map_or(Ok(default), |entry| {
            entry
                .value
                .parse()
                .map_err(|_| entry.invalid("expected a whole number from 0 up"))
        })
    }

    /// Returns the entry for `name`, which may be missing only if the setting `waiver` is true. One provider often signs
    /// for many tenants and services, so its signature alone does not show that a token is meant for this cluster.
    fn demanded(
        &self,
        url: &Property,
        name: &str,
        waiver: &str,
    ) -> Result<Option<&'a Property>, ConfigFileError> {
        let is_waived = self.get(waiver).map_or(Ok(false), |entry| {
            let value = entry.value.to_ascii_lowercase();
            value
                .parse::<bool>()
                .map_err(|_| entry.invalid("expected true or false"))
        })?;
        let entry = self.get(name).filter(|entry| entry.items().next().is_some());
        if entry.is_none() && !is_waived {
            return Err(url.invalid(format_args!("it needs {name} too, unless {waiver} is true")));
        }
        Ok(entry)
    }
}
