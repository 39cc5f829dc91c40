//! Measures the time that a connection takes from its shard, and charges it to the client's `request_percentage`.
//!
//! The time is that for which the connection's task runs. So it includes reading, decrypting and sending, and it leaves
//! out every wait, whether for records, replicas, the disk or other members of a group. The clock is read only while
//! the connection's latest request is under such a quota.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::time::{Duration, Instant};

use super::client_session::ClientSession;
use super::close::CloseReason;
use super::throttling::Quota;
use crate::broker::state::Shard;
use crate::runtime::env::Env;
use crate::security::quotas::QuotaKind;

#[derive(Default)]
pub struct RequestTimeMeter {
    /// The quota of the current request, until the request has been charged to it.
    quota: Cell<Option<Box<Quota>>>,
    /// The time since which the task has been running without that being added to `uncharged`. This is `None` if the
    /// connection is not being measured.
    running_since: Cell<Option<Instant>>,
    uncharged: Cell<Duration>,
}

impl RequestTimeMeter {
    /// Runs the connection's request loop, and counts the time for which that is not waiting.
    #[inline]
    pub fn measure<E: Env, F: Future>(&self, mut requests: Pin<&mut F>) -> impl Future<Output = F::Output> {
        poll_fn(move |cx| {
            self.running_since.update(|since| since.map(|_| E::now()));
            let progress = requests.as_mut().poll(cx);
            self.add_running_time::<E>();
            progress
        })
    }

    #[inline]
    fn add_running_time<E: Env>(&self) {
        if let Some(since) = self.running_since.get() {
            let now = E::now();
            self.add(now - since);
            self.running_since.set(Some(now));
        }
    }

    /// Counts time that was spent for the connection outside its task, such as on a helper thread.
    #[inline]
    pub fn add(&self, time: Duration) {
        if self.running_since.get().is_some() {
            self.uncharged.update(|uncharged| uncharged + time);
        }
    }

    /// Stops measuring, and forgets the time that has not been charged.
    #[inline]
    pub fn exempt_request(&self) {
        if self.running_since.take().is_some() {
            self.quota.take();
            self.uncharged.take();
        }
    }
}

impl<E: Env> ClientSession<E> {
    /// Looks up the `request_percentage` for the request in `frame`, and starts or stops measuring accordingly.
    #[inline]
    pub fn find_request_time_quota(&self, shard: &Shard<E>, frame: &[u8]) -> Result<(), CloseReason> {
        let meter = &self.request_time;
        match Quota::find(shard, self, QuotaKind::RequestTime, frame)? {
            Some(quota) => {
                meter.quota.set(Some(quota));
                meter
                    .running_since
                    .update(|since| since.or_else(|| Some(E::now())));
            }
            None => meter.exempt_request(),
        }
        Ok(())
    }

    /// Charges the time that has been measured to the current request's quota, if it has one. Call this just before
    /// the response is encoded. The time for encoding and sending it is charged with the next request.
    #[inline]
    pub fn charge_request_time(&self, shard: &Shard<E>) {
        let meter = &self.request_time;
        if let Some(quota) = meter.quota.take() {
            meter.add_running_time::<E>();
            quota.record(shard, self, meter.uncharged.take().as_nanos() as usize);
        }
    }
}
