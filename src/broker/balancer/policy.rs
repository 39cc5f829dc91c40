//! Decides when replicas may move. It does no I/O and reads no clock: its time is the number of rounds.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::plan::{Round, WINDOW_ROUNDS, plan_moves};
use super::{Move, ShardLoad};
use crate::protocol::ids::TopicIdPartition;

/// For how many rounds a replica stays on its shard after a move, whether the balancer or an operator made it.
pub const HOLD_ROUNDS: u64 = 60;
/// The first plan may be corrected as soon as the window has filled again. After the second there is a pause of this
/// many rounds, which doubles with each further plan.
const FIRST_PAUSE_ROUNDS: u64 = 12;
/// The longest pause. The pauses start from nothing again once no plan has followed a pause for this long.
pub const MAX_PAUSE_ROUNDS: u64 = 120;

pub struct Policy {
    /// The share of its time for which a shard must be busy before it gives replicas up.
    min_busy: f64,
    round_count: u64,
    /// The last [`WINDOW_ROUNDS`] rounds, oldest first. A plan empties it, since its moves make those rounds obsolete.
    window: VecDeque<Round>,
    /// The replicas that have moved recently, each with the round in which it may move again.
    held_until: FxHashMap<TopicIdPartition, u64>,
    /// The round in which the current pause ends.
    paused_until: u64,
    next_pause_rounds: u64,
}

impl Policy {
    pub fn new(min_busy: f64) -> Self {
        Self {
            min_busy,
            round_count: 0,
            window: VecDeque::new(),
            held_until: FxHashMap::default(),
            paused_until: 0,
            next_pause_rounds: 0,
        }
    }

    /// Takes the load of each shard in the latest round, and returns the moves to make, grouped by their source. The
    /// caller must pass those that succeed to [`Self::hold`].
    pub fn next_round(&mut self, loads: Vec<ShardLoad>) -> Vec<Move> {
        self.round_count += 1;
        self.held_until.retain(|_, until| *until > self.round_count);
        self.add_to_window(Round::new(loads));
        if self.window.len() < WINDOW_ROUNDS || self.round_count < self.paused_until {
            return Vec::new();
        }
        let is_held = |key: &TopicIdPartition| self.held_until.contains_key(key);
        let moves = plan_moves(self.window.make_contiguous(), self.min_busy, is_held);
        if !moves.is_empty() {
            self.window.clear();
            self.begin_pause();
        }
        moves
    }

    fn add_to_window(&mut self, round: Round) {
        let moved_by_others = self.window.back().map(|previous| round.moved_since(previous));
        self.hold(moved_by_others.into_iter().flatten());
        if self.window.len() == WINDOW_ROUNDS {
            self.window.pop_front();
        }
        self.window.push_back(round);
    }

    /// Keeps replicas that have just moved on their new shards for [`HOLD_ROUNDS`].
    pub fn hold(&mut self, keys: impl IntoIterator<Item = TopicIdPartition>) {
        let until = self.round_count + HOLD_ROUNDS;
        self.held_until.extend(keys.into_iter().map(|key| (key, until)));
    }

    /// Makes plans rarer while they keep being needed. That happens if the load moves on after each plan, and following
    /// it would only disturb clients.
    fn begin_pause(&mut self) {
        if self.round_count >= self.paused_until + MAX_PAUSE_ROUNDS {
            self.next_pause_rounds = 0;
        }
        self.paused_until = self.round_count + self.next_pause_rounds;
        self.next_pause_rounds = (2 * self.next_pause_rounds).clamp(FIRST_PAUSE_ROUNDS, MAX_PAUSE_ROUNDS);
    }
}
