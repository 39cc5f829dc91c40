//! Fetches the keys with which an OIDC provider signs its tokens, on one thread for each OAUTHBEARER listener. A
//! provider that is slow or down therefore holds up neither a shard nor the node's start.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crate::client::{ProviderClient, ProviderError};
use crate::runtime::host_error::{HostError, failed_to};
use crate::security::policy::Policy;
use crate::security::sasl::oauthbearer::{KeyCache, KeySet, Location, TokenValidator};

/// The least time between two fetches, unless the settings ask for less. Anyone can send a token with an unknown key
/// id, and must not be able to flood the provider through this node.
const MIN_PAUSE_ON_REQUEST: Duration = Duration::from_secs(2);
/// The least time between two fetches, whatever the settings say.
const MIN_PAUSE: Duration = Duration::from_millis(10);

#[derive(Debug, thiserror::Error)]
enum FetchError {
    #[error(transparent)]
    Provider(#[from] ProviderError),
    #[error("it is not a JWKS document: {0}")]
    NotJwks(#[from] serde_json::Error),
}

/// Starts the threads. Fails if a file with keys or with trusted authorities cannot be used, since waiting would not
/// cure that.
pub fn watch(policy: &Policy) -> Result<(), HostError> {
    for (listener, validator) in policy.token_validators() {
        let endpoint = &validator.cache.source.endpoint;
        let doing = || format!("use the OAUTHBEARER keys in {}", endpoint.location);
        let fetcher = KeyFetcher {
            listener: listener.to_owned(),
            validator: validator.clone(),
            provider: ProviderClient::new(endpoint).map_err(failed_to(doing()))?,
            latest_outcome: None,
        };
        if matches!(endpoint.location, Location::File(_)) {
            validator
                .cache
                .replace(fetcher.fetch().map_err(failed_to(doing()))?);
        }
        thread::Builder::new()
            .name("token-keys".to_owned())
            .spawn(move || fetcher.run())
            .map_err(failed_to("start the thread that fetches OAUTHBEARER keys"))?;
    }
    Ok(())
}

struct KeyFetcher {
    listener: String,
    validator: Arc<TokenValidator>,
    provider: ProviderClient,
    /// The number of keys, or the error, of the latest attempt. An outcome is logged only if it differs from this.
    latest_outcome: Option<Result<usize, String>>,
}

impl KeyFetcher {
    /// Fetches the keys at once, and again whenever they are due or a login asks for it. This never returns.
    fn run(mut self) {
        let validator = self.validator.clone();
        let KeyCache { source, requests, .. } = &validator.cache;
        let mut backoff = source.retry_backoff;
        let mut waiting = Vec::new();
        loop {
            // A request that arrives during a fetch waits for the next one, since its key may be newer than the reply.
            waiting.extend(requests.drain());
            let pause = if self.refresh() {
                backoff = source.retry_backoff;
                source.refresh_interval
            } else {
                let pause = backoff.min(source.max_retry_backoff);
                backoff = pause.max(MIN_PAUSE).saturating_mul(2);
                pause
            };
            waiting.clear();
            let due = Instant::now() + pause;
            thread::sleep(pause.clamp(MIN_PAUSE, MIN_PAUSE_ON_REQUEST));
            waiting.extend(requests.recv_deadline(due));
        }
    }

    fn fetch(&self) -> Result<KeySet, FetchError> {
        Ok(KeySet::parse(self.provider.get()?.as_bytes())?)
    }

    /// Replaces the cached keys with the provider's, and returns whether that succeeded.
    fn refresh(&mut self) -> bool {
        let fetched = self.fetch();
        let outcome = fetched.as_ref().map(KeySet::count).map_err(ToString::to_string);
        if self.latest_outcome.as_ref() != Some(&outcome) {
            self.log(&outcome);
        }
        self.latest_outcome = Some(outcome);
        let cache = &self.validator.cache;
        match fetched {
            Ok(keys) => cache.replace(keys),
            Err(_) => cache.record_failure(),
        }
        cache.is_provider_up()
    }

    fn log(&self, outcome: &Result<usize, String>) {
        let cache = &self.validator.cache;
        let listener = &self.listener;
        let url = &cache.source.endpoint.location;
        match outcome {
            Ok(0) => {
                tracing::error!(%listener, "{url} lists no usable signing key, so every token is refused")
            }
            Ok(keys) => tracing::info!(%listener, keys, "fetched the OAUTHBEARER keys from {url}"),
            Err(error) => tracing::error!(
                %listener,
                kept_keys = cache.keys().count(),
                "cannot fetch the OAUTHBEARER keys from {url}: {error}"
            ),
        }
    }
}
