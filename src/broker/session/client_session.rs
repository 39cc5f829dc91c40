//! The other end of a connection: who it is, and whether it keeps up.

use std::cell::{Cell, OnceCell};
use std::future::poll_fn;
use std::net::IpAddr;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::charge::Charge;
use super::cut_off::Doubts;
use super::login::Login;
use super::timing::Timing;
use crate::net::channel::Channel;
use crate::runtime::env::{Env, Share, Stream};
use crate::security::policy::Identity;

pub struct Peer<E: Env> {
    /// Names the connection in the log.
    pub id: u64,
    pub stream: Channel<E>,
    pub address: IpAddr,
    /// Which of the node's listeners it came by.
    pub door: usize,
    /// Unset until it has authenticated.
    pub identity: OnceCell<Rc<Identity>>,
    pub login: Login,
    pub is_librdkafka: Cell<bool>,
    /// The connection counts as idle from here on.
    pub active_until: Cell<Instant>,
    /// It is past a quota, and is not read for this long after its replies have left.
    pub pause: Cell<Option<Duration>>,
    pub has_met_produce_quota: Cell<bool>,
    pub doubts: Doubts,
    pub pace: Pace,
    pub charge: Charge,
    pub timing: Timing,
}

impl<E: Env> Peer<E> {
    pub fn new(id: u64, stream: Channel<E>, address: IpAddr, door: usize) -> Self {
        let (identity, login, is_librdkafka, pause, has_met_produce_quota, pace) = Default::default();
        Self {
            id,
            stream,
            address,
            door,
            identity,
            login,
            is_librdkafka,
            active_until: E::now().into(),
            pause,
            has_met_produce_quota,
            doubts: Doubts::default(),
            pace,
            charge: Charge::default(),
            timing: Timing::new(E::iteration_start()),
        }
    }

    #[inline]
    pub fn touch(&self) {
        self.active_until.set(E::iteration_start());
    }

    /// Whether the client has finished sending, which nearly always means that it has left.
    pub async fn has_hung_up(&self) -> bool {
        poll_fn(|cx| Poll::Ready(self.stream.poll_hangup(cx).is_ready())).await
    }

    pub async fn idle_for(&self, max_idle: Duration) {
        while E::now() < self.active_until.get() + max_idle {
            E::sleep_until(self.active_until.get().min(E::now()) + max_idle).await;
        }
    }
}

/// How much of its shard's memory a connection holds, and how fast it works that off.
#[derive(Default)]
pub struct Pace {
    pub held_bytes: Cell<usize>,
    /// Received and sent.
    pub moved_bytes: Cell<u64>,
    /// Rises whenever it gives memory back.
    pub releases: Cell<u64>,
    /// It is the node that is slow, with its appends or with the request in hand.
    pub is_excused: Cell<bool>,
}

/// A share of memory that counts against a connection's pace.
pub struct Holding<'a> {
    pace: &'a Pace,
    share: Share<'a>,
}

impl Pace {
    #[inline]
    pub fn moved(&self, bytes: usize) {
        self.moved_bytes.update(|moved| moved + bytes as u64);
    }

    pub fn hold<'a>(&'a self, share: Share<'a>) -> Holding<'a> {
        self.held_bytes.update(|held| held + share.amount);
        Holding { pace: self, share }
    }
}

impl Drop for Holding<'_> {
    fn drop(&mut self) {
        self.pace.held_bytes.update(|held| held - self.share.amount);
        self.pace.releases.update(|count| count + 1);
    }
}
