//! Evens preferred leaders out over the nodes, by reordering replicas.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::draft::Draft;
use super::load::Load;

/// For each node, the nodes that follow a partition that it leads.
type Followers = Vec<BTreeSet<usize>>;

impl Draft<'_> {
    /// A busy node may share no partition with an idle one, so leadership is passed along a chain.
    pub fn even_out_leaders(&mut self) {
        let mut load = Load::new(self.layout.nodes.iter().map(|node| node.shards));
        self.partitions.iter().for_each(|placed| load.add(placed.replicas[0].node, placed.topic, 1));
        let open: Vec<_> = self.open_nodes().collect();
        let movable: Vec<_> = (0..self.partitions.len()).filter(|&index| self.is_movable(index)).collect();
        loop {
            let mut followers = vec![BTreeSet::new(); self.layout.nodes.len()];
            for replicas in movable.iter().map(|&index| &self.partitions[index].replicas) {
                followers[replicas[0].node].extend(replicas[1..].iter().map(|replica| replica.node));
            }
            let mut pairs = load.uneven_pairs(&open).into_iter();
            let Some(steps) = pairs.find_map(|(from, to)| chain(&followers, from, to)) else { return };
            for (from, to) in steps {
                let choices = movable.iter().filter_map(|&index| {
                    let placed = &self.partitions[index];
                    let place = placed.place_of(to).filter(|_| placed.replicas[0].node == from)?;
                    Some((load.excess(from, to, placed.topic), index, place))
                });
                let (_, index, place) = choices.max().expect("a partition links each step of a chain");
                self.partitions[index].replicas.swap(0, place);
                load.shift(from, to, self.partitions[index].topic);
            }
        }
    }
}

/// The steps of a shortest way from one node to another, the last first.
fn chain(followers: &Followers, from: usize, to: usize) -> Option<Vec<(usize, usize)>> {
    let mut came_from = BTreeMap::new();
    let mut queue = VecDeque::from([from]);
    while let Some(node) = queue.pop_front() {
        for &next in followers[node].iter().filter(|&&next| next != from) {
            came_from.entry(next).or_insert_with(|| {
                queue.push_back(next);
                node
            });
        }
    }
    let step_to = |node: usize| Some((*came_from.get(&node)?, node));
    Some(std::iter::successors(Some(step_to(to)?), |&(earlier, _)| step_to(earlier)).collect())
}
