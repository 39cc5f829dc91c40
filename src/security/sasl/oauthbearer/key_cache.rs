//! Holds a provider's latest keys, which the shards read and a thread of its own replaces.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use super::{Endpoint, KeySet};

/// The most logins that may wait for the keys to be fetched again.
const MAX_WAITING_LOGINS: usize = 1024;

/// Where the keys come from, and how often. These are the settings under `sasl.oauthbearer.jwks.endpoint.`.
#[derive(Clone, Debug)]
pub struct KeySource {
    pub endpoint: Endpoint,
    pub refresh_interval: Duration,
    /// The pause after a first failure. It doubles with each further one, up to `max_retry_backoff`.
    pub retry_backoff: Duration,
    pub max_retry_backoff: Duration,
}

/// A login's request for new keys. The fetching thread drops it after its next attempt, which wakes the login.
pub struct RefreshRequest {
    _done: flume::Sender<()>,
}

/// The keys of one listener. The lock is held only to clone or replace a pointer, and only a login takes it.
#[derive(Debug)]
pub struct KeyCache {
    pub source: KeySource,
    keys: RwLock<Arc<KeySet>>,
    is_provider_up: AtomicBool,
    request_sender: flume::Sender<RefreshRequest>,
    /// The requests that the fetching thread has yet to take.
    pub requests: flume::Receiver<RefreshRequest>,
}

impl KeyCache {
    /// Returns a cache that has no keys yet.
    pub fn new(source: KeySource) -> Self {
        let (request_sender, requests) = flume::bounded(MAX_WAITING_LOGINS);
        Self {
            source,
            keys: RwLock::default(),
            is_provider_up: AtomicBool::new(false),
            request_sender,
            requests,
        }
    }

    pub fn keys(&self) -> Arc<KeySet> {
        self.keys.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Returns whether the latest attempt to fetch the keys succeeded.
    pub fn is_provider_up(&self) -> bool {
        self.is_provider_up.load(Ordering::Acquire)
    }

    pub fn replace(&self, keys: KeySet) {
        *self.keys.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(keys);
        self.is_provider_up.store(true, Ordering::Release);
    }

    /// Records that the keys could not be fetched. The old ones stay in use.
    pub fn record_failure(&self) {
        self.is_provider_up.store(false, Ordering::Release);
    }

    /// Asks for the keys to be fetched again, waits for that attempt, and returns whether it succeeded. Returns `false`
    /// at once if too many logins are waiting.
    pub async fn refresh(&self) -> bool {
        let (done_sender, done) = flume::bounded(1);
        if self
            .request_sender
            .try_send(RefreshRequest { _done: done_sender })
            .is_err()
        {
            return false;
        }
        let _ = done.recv_async().await;
        self.is_provider_up()
    }
}
