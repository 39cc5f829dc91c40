//! Counts replicas or leaders on each node or shard, in all and by topic.

use std::cmp::Ordering;

use rustc_hash::FxHashMap;

/// Places and topics are indexes. A place's fair share is in proportion to its weight.
pub struct Load {
    weights: Vec<i64>,
    totals: Vec<i64>,
    by_topic: FxHashMap<(usize, usize), i64>,
}

/// A count for each unit of weight, compared exactly.
#[derive(Clone, Copy, Debug)]
pub struct Share(i64, i64);

impl Ord for Share {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.0 * other.1).cmp(&(other.0 * self.1))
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
        Self { totals: vec![0; weights.len()], weights, by_topic: FxHashMap::default() }
    }

    pub fn add(&mut self, place: usize, topic: usize, count: i64) {
        self.totals[place] += count;
        *self.by_topic.entry((place, topic)).or_default() += count;
    }

    pub fn shift(&mut self, from: usize, to: usize, topic: usize) {
        self.add(from, topic, -1);
        self.add(to, topic, 1);
    }

    /// What one more adds to the sum of count² / weight, which is least when the shares are fair.
    pub fn cost(&self, place: usize) -> Share {
        Share(2 * self.totals[place] + 1, self.weights[place])
    }

    /// What one fewer takes off that sum. Moving only while it exceeds the cost must come to an end.
    pub fn relief(&self, place: usize) -> Share {
        Share(2 * self.totals[place] - 1, self.weights[place])
    }

    pub fn of_topic(&self, place: usize, topic: usize) -> Share {
        Share(self.by_topic.get(&(place, topic)).copied().unwrap_or(0), self.weights[place])
    }

    /// How much more of the topic `from` has than `to`.
    pub fn excess(&self, from: usize, to: usize, topic: usize) -> Share {
        let Share(a, a_weight) = self.of_topic(from, topic);
        let Share(b, b_weight) = self.of_topic(to, topic);
        Share(a * b_weight - b * a_weight, a_weight * b_weight)
    }

    /// The pairs of `places` between which a move would make the shares fairer, the most urgent first.
    pub fn uneven_pairs(&self, places: &[usize]) -> Vec<(usize, usize)> {
        let all = places.iter().flat_map(|&from| places.iter().map(move |&to| (from, to)));
        let mut pairs: Vec<_> = all.filter(|&(from, to)| self.relief(from) > self.cost(to)).collect();
        pairs.sort_by_key(|&(from, to)| (std::cmp::Reverse(self.relief(from)), self.cost(to)));
        pairs
    }
}
