//! What an API is told about its request, beyond the message.

use std::future::poll_fn;
use std::io;
use std::time::Duration;

use super::authorizer::Rights;
use super::client_session::Peer;
use super::close::Close;
use crate::broker::state::Shard;
use crate::coordinator::group::Caller;
use crate::runtime::env::{Env, Stream, race};
use crate::security::listener::ListenerConfig;

/// Longer than any timeout that a request can name.
const LONGEST_WAIT: Duration = Duration::from_millis(u32::MAX as u64);
/// A client that has only closed its sending side gets the answers that take less than this.
const WORK_AFTER_HANGUP: Duration = Duration::from_secs(1);

pub struct Call<'a, E: Env> {
    pub(in crate::broker) shard: &'a Shard<E>,
    pub version: i16,
    pub client_id: &'a str,
    pub peer: &'a Peer<E>,
    pub door: &'a ListenerConfig,
    pub rights: Rights<'a>,
}

impl<E: Env> Call<'_, E> {
    pub fn caller(&self) -> Caller<'_> {
        let limited = self.peer.identity.get().filter(|identity| identity.is_subject_to_acls);
        Caller { version: self.version, client_id: self.client_id, address: self.peer.address, limited }
    }

    /// Charges for a part of the reply whose size does not follow from the request's, before that part is built.
    /// `bytes` covers its structures and its encoding.
    pub async fn make_room(&self, bytes: usize) -> Result<(), Close> {
        self.check_wanted().await?;
        self.peer.add_charge(self.shard, bytes).await
    }

    /// Ends a long piece of work whose client has left.
    pub async fn check_wanted(&self) -> Result<(), Close> {
        let is_long = E::iteration_start() >= self.peer.timing.began.get() + WORK_AFTER_HANGUP;
        if is_long && self.peer.has_hung_up().await { Err(Close::Abandoned) } else { Ok(()) }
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
