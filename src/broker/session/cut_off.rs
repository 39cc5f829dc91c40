//! Gets clients away from a node that has lost its lease, and so may not know who leads now.
//!
//! A client asks for metadata over a connection that it already has, and may have none to another node. It opens
//! one only when this one ends.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::close::Close;
use crate::broker::state::Shard;
use crate::runtime::env::Env;

/// A tool that asks a few questions in a row is done by then, and a lease that only flickered is back.
const PATIENCE: Duration = Duration::from_millis(500);

/// The answers on one connection that named leaders which the node could not vouch for.
#[derive(Default)]
pub struct Doubts {
    first_at: Cell<Option<Instant>>,
    have_lasted: Cell<bool>,
}

impl Doubts {
    /// Takes note of an answer about leaders. `is_doubtful` is called only if the node has no lease.
    pub fn note<E: Env>(&self, shard: &Shard<E>, is_doubtful: impl FnOnce() -> bool) {
        let now = E::now();
        if shard.replicas.lease.is_held(now) {
            self.first_at.take();
        } else if is_doubtful() {
            let first_at = self.first_at.get().unwrap_or(now);
            self.first_at.set(Some(first_at));
            self.have_lasted.set(now >= first_at + PATIENCE);
        }
    }

    /// Ends the connection of a client that keeps asking, after its answer.
    pub fn check(&self) -> Result<(), Close> {
        if self.have_lasted.get() { Err(Close::CutOff) } else { Ok(()) }
    }
}
