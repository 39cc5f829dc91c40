//! Evens preferred leaders out over the nodes, by reordering replicas.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::draft::DraftPlan;
use super::load::Load;

/// For each node, the nodes that have a follower of a movable partition whose preferred leader is on that node.
type Followers = Vec<BTreeSet<usize>>;

impl DraftPlan<'_> {
    /// Evens out the preferred leaders. A busy node may share no partition with an idle one, so leadership may be
    /// passed along a chain of nodes, in which each node hands one partition to the next.
    pub fn even_out_leaders(&mut self) {
        let mut load = Load::new(self.layout.nodes.iter().map(|node| node.shards));
        self.partitions
            .iter()
            .for_each(|assignment| load.add(assignment.replicas[0].node, assignment.topic, 1));
        let eligible: Vec<_> = self.eligible_nodes().collect();
        let movable: Vec<_> = (0..self.partitions.len())
            .filter(|&index| self.is_movable(index))
            .collect();
        loop {
            let mut followers = vec![BTreeSet::new(); self.layout.nodes.len()];
            for replicas in movable.iter().map(|&index| &self.partitions[index].replicas) {
                followers[replicas[0].node].extend(replicas[1..].iter().map(|replica| replica.node));
            }
            let mut pairs = load.uneven_pairs(&eligible).into_iter();
            let Some(steps) = pairs.find_map(|(from, to)| shortest_chain(&followers, from, to)) else {
                return;
            };
            for (from, to) in steps {
                let choices = movable.iter().filter_map(|&index| {
                    let assignment = &self.partitions[index];
                    let position = assignment
                        .position_of(to)
                        .filter(|_| assignment.replicas[0].node == from)?;
                    Some((load.excess(from, to, assignment.topic), index, position))
                });
                let (_, index, position) = choices.max().expect("a partition links each step of a chain");
                self.partitions[index].replicas.swap(0, position);
                load.transfer(from, to, self.partitions[index].topic);
            }
        }
    }
}

/// Returns the steps of a shortest chain of leadership transfers from one node to another, with the last step first.
/// Each step is a leader and one of its followers.
fn shortest_chain(followers: &Followers, from: usize, to: usize) -> Option<Vec<(usize, usize)>> {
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
