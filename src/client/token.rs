//! Gets the access token for an OAUTHBEARER login, from a file or from an OIDC provider's token endpoint.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use super::{ClientError, ProviderClient, Result};
use crate::security::keys::TrustStore;
use crate::security::sasl::oauthbearer::{Endpoint, Location};

/// The OAUTHBEARER settings of a client, before any file is read.
#[derive(Clone, Default)]
pub struct TokenSettings {
    /// The provider's token endpoint, or a file that holds a token.
    pub location: Option<Location>,
    pub trust_store: TrustStore,
    pub client_id: Option<String>,
    pub client_secret: Option<String>,
    pub scope: Option<String>,
    /// Whether the id and the secret are URL-encoded in the `Authorization` header, as RFC 6749 asks. Kafka's clients
    /// do not encode them by default.
    pub encodes_credentials: bool,
}

/// Supplies the tokens for all of a client's connections.
pub struct TokenSource {
    provider: ProviderClient,
    /// The request to the token endpoint. It is `None` if the token is in a file.
    grant: Option<ClientCredentialsGrant>,
    cached: Mutex<Option<CachedToken>>,
}

struct ClientCredentialsGrant {
    authorization: String,
    form: String,
}

struct CachedToken {
    token: String,
    fetched_at: Instant,
    usable_for: Duration,
}

impl TokenSettings {
    pub fn token_source(&self) -> std::result::Result<TokenSource, String> {
        let location = self.location.clone().ok_or(
            "OAUTHBEARER needs a token: pass --sasl-token-file, or set sasl.oauthbearer.token.endpoint.url",
        )?;
        let grant = matches!(location, Location::Http(_))
            .then(|| self.grant())
            .transpose()?;
        let endpoint = Endpoint {
            location,
            trust_store: self.trust_store.clone(),
        };
        Ok(TokenSource {
            provider: ProviderClient::new(&endpoint).map_err(|error| error.to_string())?,
            grant,
            cached: Mutex::default(),
        })
    }

    fn grant(&self) -> std::result::Result<ClientCredentialsGrant, &'static str> {
        let (Some(id), Some(secret)) = (&self.client_id, &self.client_secret) else {
            return Err(
                "the token endpoint needs sasl.oauthbearer.client.credentials.client.id and .client.secret",
            );
        };
        let [id, secret] = [id, secret].map(|text| {
            if self.encodes_credentials {
                form_urlencoded::byte_serialize(text.as_bytes()).collect()
            } else {
                text.clone()
            }
        });
        let form = form_urlencoded::Serializer::new(String::new())
            .append_pair("grant_type", "client_credentials")
            .extend_pairs(self.scope.iter().map(|scope| ("scope", scope)))
            .finish();
        Ok(ClientCredentialsGrant {
            authorization: format!("Basic {}", BASE64_STANDARD.encode(format!("{id}:{secret}"))),
            form,
        })
    }
}

impl TokenSource {
    /// Returns a token. A file is read each time, so that another program can renew the token in it.
    pub(super) fn token(&self) -> Result<String> {
        let token = match &self.grant {
            Some(grant) => self.cached_or_new_token(grant)?,
            None => self
                .provider
                .get()
                .map_err(|error| self.failure(error))?
                .trim()
                .to_owned(),
        };
        if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(self.failure("expected the token alone, as one word"));
        }
        Ok(token)
    }

    /// A token is used for the first half of its life. A connection logs in again when three quarters of its session
    /// are over, and so gets a new token then.
    fn cached_or_new_token(&self, grant: &ClientCredentialsGrant) -> Result<String> {
        let mut cached = self.cached.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(cached) = cached
            .as_ref()
            .filter(|it| it.fetched_at.elapsed() < it.usable_for)
        {
            return Ok(cached.token.clone());
        }
        let fetched_at = Instant::now();
        let answer = self.provider.post_form(&grant.authorization, grant.form.clone());
        let answer: Value =
            serde_json::from_str(&answer.map_err(|error| self.failure(error))?).unwrap_or_default();
        let token = answer["access_token"].as_str();
        let token = token.ok_or_else(|| self.failure("the answer has no access_token"))?;
        *cached = Some(CachedToken {
            token: token.to_owned(),
            fetched_at,
            usable_for: Duration::from_secs(answer["expires_in"].as_u64().unwrap_or(0)) / 2,
        });
        Ok(token.to_owned())
    }

    fn failure(&self, cause: impl std::fmt::Display) -> ClientError {
        ClientError::Settings(format!(
            "cannot get a token from {}: {cause}",
            self.provider.location
        ))
    }
}
