//! The [`ClientSession`], which is the broker's state for one client connection.

use std::cell::{Cell, OnceCell};
use std::future::poll_fn;
use std::net::IpAddr;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::login::Login;
use super::memory_charge::MemoryCharge;
use super::offset_resets::ResetDetector;
use super::request_time::RequestTimeMeter;
use super::stale_metadata::StaleMetadataTracker;
use super::throttling::ThrottleState;
use super::timing::RequestTiming;
use super::transfer_progress::TransferProgress;
use crate::broker::state::Shard;
use crate::net::channel::Channel;
use crate::runtime::env::{Env, Stream};
use crate::security::listener::ListenerConfig;
use crate::security::policy::Identity;
use crate::security::principal::ANONYMOUS;

/// One client connection: its socket, who the client is, and the resources that it uses. The request loop, the handlers
/// and the watchdog all run in the connection's task and share this by reference, so its mutable parts are cells.
pub struct ClientSession<E: Env> {
    /// The number that identifies the connection in the log.
    pub id: u64,
    pub stream: Channel<E>,
    pub address: IpAddr,
    /// The position, among the node's listeners, of the one that the client connected to.
    listener_index: usize,
    /// The client's identity, which is unset until the client has authenticated.
    pub identity: OnceCell<Rc<Identity>>,
    pub login: Login,
    /// Whether the client's ApiVersions request named librdkafka, for which Metadata has a workaround.
    pub is_librdkafka: Cell<bool>,
    /// The time from which the connection counts as idle. It is set in the future during a deliberate wait, such as a
    /// Fetch's wait for records, a rebalance or a throttle, so that the wait does not count as idle time.
    pub active_until: Cell<Instant>,
    pub throttle: ThrottleState,
    pub request_time: RequestTimeMeter,
    pub stale_metadata: StaleMetadataTracker,
    pub offset_resets: ResetDetector,
    pub progress: TransferProgress,
    pub charge: MemoryCharge,
    pub timing: RequestTiming,
}

impl<E: Env> ClientSession<E> {
    pub fn new(id: u64, stream: Channel<E>, address: IpAddr, listener_index: usize) -> Self {
        Self {
            id,
            stream,
            address,
            listener_index,
            identity: OnceCell::new(),
            login: Login::default(),
            is_librdkafka: Cell::new(false),
            active_until: Cell::new(E::now()),
            throttle: ThrottleState::default(),
            request_time: RequestTimeMeter::default(),
            stale_metadata: StaleMetadataTracker::default(),
            offset_resets: ResetDetector::default(),
            progress: TransferProgress::default(),
            charge: MemoryCharge::default(),
            timing: RequestTiming::new(E::iteration_start()),
        }
    }

    /// Returns the listener that the client connected to.
    #[inline]
    pub fn listener<'a>(&self, shard: &'a Shard<E>) -> &'a ListenerConfig {
        &shard.config.security.listeners[self.listener_index]
    }

    pub fn principal(&self) -> &str {
        (self.identity.get()).map_or(ANONYMOUS, |identity| &identity.principal)
    }

    /// Restarts the connection's idle timeout.
    #[inline]
    pub fn mark_active(&self) {
        self.active_until.set(E::iteration_start());
    }

    /// Returns at once whether the client has closed its sending side, which nearly always means that it has left.
    pub async fn has_hung_up(&self) -> bool {
        poll_fn(|cx| Poll::Ready(self.stream.poll_hangup(cx).is_ready())).await
    }

    /// Waits until the connection has been idle for `max_idle`.
    pub async fn wait_until_idle_for(&self, max_idle: Duration) {
        while E::now() < self.active_until.get() + max_idle {
            // `active_until` moves back when a deliberate wait ends early, and nothing wakes this loop then. So the
            // loop never sleeps for longer than `max_idle`.
            E::sleep_until(self.active_until.get().min(E::now()) + max_idle).await;
        }
    }
}
