//! The context that an API handler gets with its request, like Kafka's `RequestContext`.

use std::future::poll_fn;
use std::io;
use std::time::Duration;

use super::authorizer::Authorizer;
use super::client_session::ClientSession;
use super::close::CloseReason;
use super::timing::MAX_CLIENT_ID_BYTES;
use crate::broker::state::Shard;
use crate::config::loggers;
use crate::coordinator::group::Caller;
use crate::runtime::env::{Env, Stream, race};
use crate::security::listener::ListenerConfig;

/// A time that is longer than any timeout that a request can specify.
const LONGEST_WAIT: Duration = Duration::from_millis(u32::MAX as u64);
/// How long a request must have run before `check_not_abandoned` gives it up because its client has hung up. A client
/// that has closed only its sending side may still be reading, so quicker requests are still answered.
const WORK_AFTER_HANGUP: Duration = Duration::from_secs(1);

/// The facts about a request that are not in its message, such as its version and who sent it.
pub struct RequestContext<'a, E: Env> {
    pub shard: &'a Shard<E>,
    pub api_name: &'static str,
    pub version: i16,
    pub client_id: &'a str,
    pub client: &'a ClientSession<E>,
    /// The listener that the client connected to. A response advertises the brokers' addresses for this listener.
    pub listener: &'a ListenerConfig,
    pub authorizer: Authorizer<'a>,
}

impl<E: Env> RequestContext<'_, E> {
    /// Returns the part of the context that the group coordinator needs.
    pub fn caller(&self) -> Caller<'_> {
        let limited = self
            .client
            .identity
            .get()
            .filter(|identity| identity.is_subject_to_acls);
        Caller {
            version: self.version,
            client_id: self.client_id,
            address: self.client.address,
            acl_identity: limited,
        }
    }

    /// Logs who sent the request, if the request logger asks for that. The request's body may hold secrets.
    pub fn log_request(&self) {
        tracing::debug!(
            target: loggers::REQUESTS,
            shard = self.shard.id.0,
            connection = self.client.id,
            address = %self.client.address,
            principal = self.client.identity.get().map(|identity| identity.principal.as_str()),
            client_id = &self.client_id[..self.client_id.floor_char_boundary(MAX_CLIENT_ID_BYTES)],
            api = self.api_name,
            version = self.version,
            "request"
        );
    }

    /// Charges the request for a part of its response, and waits if the shard is short of memory. Call this before
    /// building any part whose size does not follow from the size of the request. `bytes` must cover both the part's
    /// structs and its encoding.
    pub async fn charge_memory(&self, bytes: usize) -> Result<(), CloseReason> {
        self.check_not_abandoned().await?;
        self.client.add_charge(self.shard, bytes).await
    }

    /// Fails if the request has been running for long and its client has hung up. A handler calls this between steps,
    /// so that it does not go on with expensive work whose result nobody will read.
    pub async fn check_not_abandoned(&self) -> Result<(), CloseReason> {
        let has_run_long = E::iteration_start() >= self.client.timing.request_start.get() + WORK_AFTER_HANGUP;
        if has_run_long && self.client.has_hung_up().await {
            Err(CloseReason::Abandoned)
        } else {
            Ok(())
        }
    }

    /// Waits for `work`, which may take minutes, and fails if the client hangs up first. The wait counts neither
    /// towards the connection's idle timeout nor towards the request's latency.
    pub async fn wait_unless_hung_up<T>(&self, work: impl Future<Output = T>) -> Result<T, CloseReason> {
        self.client.active_until.set(E::now() + LONGEST_WAIT);
        let result = race(work, poll_fn(|cx| self.client.stream.poll_hangup(cx))).await;
        self.client.mark_active();
        self.client.timing.request_start.set(E::now());
        result.ok_or_else(|| io::Error::from(io::ErrorKind::ConnectionAborted).into())
    }
}
