//! Counts the replicas or leaders on each node or shard, in total and by topic.

use std::cmp::Ordering;

use rustc_hash::FxHashMap;

/// The counts for a set of locations, which are either nodes or the shards of one node. Locations and topics are
/// identified by index. A location's fair share is proportional to its weight, which is the number of shards for a
/// node, and 1 for a shard.
pub struct Load {
    weights: Vec<i64>,
    totals: Vec<i64>,
    /// The count for each pair of a location and a topic.
    by_topic: FxHashMap<(usize, usize), i64>,
}

/// The fraction `count / weight`. Fractions are compared exactly, so that rounding cannot affect a plan.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    count: i64,
    weight: i64,
}

impl Ord for Share {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.count * other.weight).cmp(&(other.count * self.weight))
    }
}

impl PartialOrd for Share {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Share {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Share {}

impl Load {
    pub fn new(weights: impl Iterator<Item = usize>) -> Self {
        let weights: Vec<_> = weights.map(|weight| weight as i64).collect();
        Self {
            totals: vec![0; weights.len()],
            weights,
            by_topic: FxHashMap::default(),
        }
    }

    pub fn add(&mut self, location: usize, topic: usize, count: i64) {
        self.totals[location] += count;
        *self.by_topic.entry((location, topic)).or_default() += count;
    }

    /// Moves one replica or leader of the topic from one location to another.
    pub fn transfer(&mut self, from: usize, to: usize, topic: usize) {
        self.add(from, topic, -1);
        self.add(to, topic, 1);
    }

    /// Returns how much one more replica here would add to the imbalance. The imbalance is the sum of count² / weight
    /// over all locations, which is smallest when the shares are fair. One more replica adds (count + 1)² - count² = 2
    /// × count + 1 to the numerator.
    pub fn addition_cost(&self, location: usize) -> Share {
        Share {
            count: 2 * self.totals[location] + 1,
            weight: self.weights[location],
        }
    }

    /// Returns how much one replica fewer here would take off the imbalance. The numerator falls by count² - (count -
    /// 1)² = 2 × count - 1. A move whose gain exceeds its cost always lowers the imbalance, so a loop of such moves
    /// ends.
    pub fn removal_gain(&self, location: usize) -> Share {
        Share {
            count: 2 * self.totals[location] - 1,
            weight: self.weights[location],
        }
    }

    /// Returns the location's count for one topic, relative to its weight.
    pub fn of_topic(&self, location: usize, topic: usize) -> Share {
        Share {
            count: self.by_topic.get(&(location, topic)).copied().unwrap_or(0),
            weight: self.weights[location],
        }
    }

    /// Returns how much larger the topic's share is on `from` than on `to`.
    pub fn excess(&self, from: usize, to: usize, topic: usize) -> Share {
        let from = self.of_topic(from, topic);
        let to = self.of_topic(to, topic);
        Share {
            count: from.count * to.weight - to.count * from.weight,
            weight: from.weight * to.weight,
        }
    }

    /// Returns each source and destination among `locations` for which a move would lower the imbalance. The fullest
    /// source comes first, and for each source the emptiest destination.
    pub fn uneven_pairs(&self, locations: &[usize]) -> Vec<(usize, usize)> {
        let all = locations
            .iter()
            .flat_map(|&from| locations.iter().map(move |&to| (from, to)));
        let mut pairs: Vec<_> = all
            .filter(|&(from, to)| self.removal_gain(from) > self.addition_cost(to))
            .collect();
        pairs.sort_by_key(|&(from, to)| (std::cmp::Reverse(self.removal_gain(from)), self.addition_cost(to)));
        pairs
    }
}
