//! What an API is told about its request, beyond the message.

use std::future::poll_fn;
use std::io;
use std::time::Duration;

use super::{Close, Peer, Rights};
use crate::env::{Env, Stream, race};
use crate::group::Caller;
use crate::security::door::Door;

/// Longer than any timeout that a request can name.
const LONGEST_WAIT: Duration = Duration::from_millis(u32::MAX as u64);

pub struct Call<'a, E: Env> {
    pub version: i16,
    pub client_id: &'a str,
    pub peer: &'a Peer<E>,
    pub door: &'a Door,
    pub rights: Rights<'a>,
}

impl<E: Env> Call<'_, E> {
    pub fn caller(&self) -> Caller<'_> {
        let limited = self.peer.identity.get().filter(|identity| identity.is_limited);
        Caller { version: self.version, client_id: self.client_id, address: self.peer.address, limited }
    }

    /// Waits for something that may take long, unless the client hangs up. That time is not idle time.
    pub async fn wait<T>(&self, work: impl Future<Output = T>) -> Result<T, Close> {
        self.peer.active_until.set(E::now() + LONGEST_WAIT);
        let outcome = race(work, poll_fn(|cx| self.peer.stream.poll_hangup(cx))).await;
        self.peer.touch();
        self.peer.timing.began.set(E::now());
        outcome.ok_or_else(|| io::Error::from(io::ErrorKind::ConnectionAborted).into())
    }
}
