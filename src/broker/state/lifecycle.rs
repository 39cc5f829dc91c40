//! The phase that a shard is in, which its tasks watch in order to start and to stop.

use std::cell::Cell;

use crate::runtime::env::Signal;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// The shard is recovering its logs. Connections wait in the listener's backlog.
    #[default]
    Starting,
    Serving,
    /// The shard is finishing the requests that it has read, and reads no more.
    Stopping,
}

#[derive(Default)]
pub struct Lifecycle {
    phase: Cell<Phase>,
    changed: Signal,
}

impl Lifecycle {
    pub fn is_starting(&self) -> bool {
        self.phase.get() == Phase::Starting
    }

    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.phase.get() == Phase::Stopping
    }

    /// Moves on to `phase`, unless the shard is in a later one already.
    pub(in crate::broker) fn enter(&self, phase: Phase) {
        self.phase.update(|current| current.max(phase));
        self.changed.notify();
    }

    /// Waits until the shard is in `phase` or a later one.
    pub fn reached(&self, phase: Phase) -> impl Future<Output = ()> {
        self.changed.until(move || self.phase.get() >= phase)
    }
}
