//! Which nodes are alive, by their pulses and their connections.
//!
//! Silence is counted in this node's own pulses and not by the clock, so that after a pause it does not
//! take everyone else for dead.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::messages::Pulse;
use crate::protocol::ids::NodeId;

pub const PULSE: Duration = Duration::from_millis(200);
/// Raft's answers wait for the disk, so they may be this many times as late as a pulse.
const RAFT_PATIENCE: u64 = 3;
const MAX_HEARD: usize = 4096;

struct Heard {
    pulse: Pulse,
    /// When it was, in beats and by the wall clock.
    beat: u64,
    at_ms: i64,
    raft_beat: u64,
    /// Its process has ended since. A successor that opens the port again does not bring it back.
    has_ended: bool,
}

#[derive(Default)]
pub struct Liveness {
    timeout_beats: u64,
    beat: u64,
    /// By Raft id.
    heard: BTreeMap<u64, Heard>,
    /// The connections that each node has open to this one.
    connections: BTreeMap<NodeId, usize>,
    /// The nodes whose port has refused the latest connection.
    refusing: BTreeSet<NodeId>,
    leading_since_beat: Option<u64>,
}

impl Liveness {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout_beats: timeout.as_millis().div_ceil(PULSE.as_millis()) as u64, ..Self::default() }
    }

    pub fn beat(&mut self) {
        self.beat += 1;
    }

    pub fn hear_pulse(&mut self, raft_id: u64, pulse: Pulse, at_ms: i64) {
        if self.heard.len() >= MAX_HEARD {
            self.heard.retain(|_, heard| self.beat - heard.beat <= self.timeout_beats);
        }
        let before = self.heard.get(&raft_id);
        if before.is_some() || self.heard.len() < MAX_HEARD {
            let same_run = before.filter(|before| before.pulse.node_epoch == pulse.node_epoch);
            let raft_beat = same_run.map_or(self.beat, |before| before.raft_beat);
            self.heard.insert(raft_id, Heard { pulse, beat: self.beat, at_ms, raft_beat, has_ended: false });
        }
    }

    pub fn hear_raft(&mut self, raft_id: u64) {
        self.heard.entry(raft_id).and_modify(|heard| heard.raft_beat = self.beat);
    }

    pub fn set_leading(&mut self, leads: bool) {
        self.leading_since_beat = leads.then(|| self.leading_since_beat.unwrap_or(self.beat));
    }

    pub fn set_refusing(&mut self, node: NodeId, is_refusing: bool) {
        if is_refusing {
            self.refusing.insert(node);
        } else {
            self.note_return(node);
        }
    }

    fn note_return(&mut self, node: NodeId) {
        if self.refusing.remove(&node) && !self.connections.contains_key(&node) {
            let earlier = self.heard.iter_mut().filter(|(raft_id, _)| NodeId::of_raft_id(**raft_id) == node);
            earlier.for_each(|(_, heard)| heard.has_ended = true);
        }
    }

    pub fn count_connection(&mut self, node: NodeId, is_opening: bool) {
        if is_opening {
            self.note_return(node);
        }
        let count = self.connections.remove(&node).unwrap_or(0);
        let count = if is_opening { count + 1 } else { count - 1 };
        self.connections.extend((count > 0).then_some((node, count)));
    }

    /// Whether its host says that its process has ended. That needs no timeout.
    pub fn is_gone(&self, raft_id: u64) -> bool {
        let node = NodeId::of_raft_id(raft_id);
        self.refusing.contains(&node) && !self.connections.contains_key(&node)
            || self.heard.get(&raft_id).is_some_and(|heard| heard.has_ended)
    }

    pub fn is_dead(&self, raft_id: u64) -> bool {
        self.is_gone(raft_id)
            || self.beat - self.heard.get(&raft_id).map_or(0, |heard| heard.beat) > self.timeout_beats
    }

    /// Whether a member sends pulses but does not answer the leader, as when only one direction works.
    pub fn is_deaf(&self, raft_id: u64) -> bool {
        let since = self
            .heard
            .get(&raft_id)
            .zip(self.leading_since_beat)
            .map(|(heard, leading)| heard.raft_beat.max(leading));
        since.is_some_and(|since| self.beat - since > RAFT_PATIENCE * self.timeout_beats)
    }

    /// The latest pulse of a node that is alive.
    pub fn pulse(&self, raft_id: u64) -> Option<Pulse> {
        self.heard.get(&raft_id).filter(|_| !self.is_dead(raft_id)).map(|heard| heard.pulse)
    }

    pub fn alive(&self) -> impl Iterator<Item = u64> {
        self.heard.keys().copied().filter(|&raft_id| !self.is_dead(raft_id))
    }

    pub fn heard_ms(&self, raft_id: u64) -> i64 {
        self.heard.get(&raft_id).map_or(-1, |heard| heard.at_ms)
    }
}
