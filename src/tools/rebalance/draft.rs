//! The working copy of a plan, and the steps that choose the nodes of replicas. Only these steps and `swaps.rs` cause
//! data to be copied, while those in `leaders.rs` and `shards.rs` keep each replica on its node.

use std::cmp::Reverse;

use super::Change;
use super::load::Load;
use crate::protocol::ids::{BrokerId, NodeId, ShardId};
use crate::tools::rebalance::layout::{Layout, has_node, node_of};

/// The replica assignments while they are being planned. Nodes and partitions are identified by their indexes in the
/// layout.
pub struct DraftPlan<'a> {
    pub layout: &'a Layout,
    /// The planned assignment of each of the layout's partitions, in the same order.
    pub partitions: Vec<Assignment>,
    /// For each node, whether it may gain replicas.
    accepts_replicas: Vec<bool>,
    /// The number of planned replicas on each node.
    load: Load,
}

/// The planned replicas of one partition. The first is the preferred leader.
pub struct Assignment {
    /// The topic's index among the layout's topics.
    pub topic: usize,
    pub replicas: Vec<Replica>,
}

#[derive(Clone, Copy)]
pub struct Replica {
    pub node: usize,
    /// `None` for a new replica, and for one on a shard that the layout does not list, until
    /// [`DraftPlan::assign_shards`] chooses a shard.
    pub shard: Option<usize>,
}

impl Assignment {
    /// Returns the position in `replicas` of the replica on `node`.
    pub fn position_of(&self, node: usize) -> Option<usize> {
        self.replicas.iter().position(|replica| replica.node == node)
    }
}

fn index_of(layout: &Layout, id: NodeId) -> usize {
    layout.nodes.partition_point(|node| node.id < id)
}

impl<'a> DraftPlan<'a> {
    /// Starts from the layout's current assignments. Only live nodes that are not cordoned may gain replicas.
    pub fn new(layout: &'a Layout) -> Self {
        let mut load = Load::new(layout.nodes.iter().map(|node| node.shards));
        let mut partitions = Vec::new();
        for (topic, of_topic) in layout
            .partitions
            .chunk_by(|a, b| a.name.topic == b.name.topic)
            .enumerate()
        {
            for partition in of_topic {
                let replica = |&broker: &BrokerId| {
                    let node = index_of(layout, node_of(broker));
                    let shard = broker.split().map(|(_, shard)| usize::from(shard.0));
                    Replica {
                        node,
                        shard: shard.filter(|&shard| shard < layout.nodes[node].shards),
                    }
                };
                let replicas: Vec<_> = partition.replicas.iter().map(replica).collect();
                replicas
                    .iter()
                    .for_each(|replica| load.add(replica.node, topic, 1));
                partitions.push(Assignment { topic, replicas });
            }
        }
        Self {
            layout,
            partitions,
            accepts_replicas: layout
                .nodes
                .iter()
                .map(|node| node.is_live && !node.is_cordoned)
                .collect(),
            load,
        }
    }

    /// Keeps new replicas off a node, and returns its index.
    pub fn exclude_node(&mut self, id: NodeId) -> usize {
        let node = index_of(self.layout, id);
        self.accepts_replicas[node] = false;
        node
    }

    /// Returns the nodes that may gain replicas.
    pub fn eligible_nodes(&self) -> impl Iterator<Item = usize> {
        (0..self.accepts_replicas.len()).filter(|&node| self.accepts_replicas[node])
    }

    /// Returns whether a partition may be moved for the sake of balance. A partition that is offline, or that has a
    /// replica on a node that is down, cordoned or excluded, is not put at further risk.
    pub fn is_movable(&self, index: usize) -> bool {
        self.layout.partitions[index].leader.is_some()
            && self.partitions[index]
                .replicas
                .iter()
                .all(|replica| self.accepts_replicas[replica.node])
    }

    /// Adds or drops replicas until the partition has `factor` of them. Returns false if there are too few nodes.
    pub fn resize(&mut self, index: usize, factor: usize) -> bool {
        while self.partitions[index].replicas.len() > factor {
            let position = self.position_to_drop(index);
            let Assignment { topic, replicas } = &mut self.partitions[index];
            self.load.add(replicas.remove(position).node, *topic, -1);
        }
        while self.partitions[index].replicas.len() < factor {
            let Some(node) = self.best_node(index, None) else {
                return false;
            };
            self.load.add(node, self.partitions[index].topic, 1);
            self.partitions[index]
                .replicas
                .push(Replica { node, shard: None });
        }
        true
    }

    /// Moves the partition's replica off the node `from`. Returns false if no other node can take it.
    pub fn replace(&mut self, index: usize, from: usize) -> bool {
        self.best_node(index, Some(from))
            .map(|to| self.move_replica(index, from, to))
            .is_some()
    }

    /// Moves replicas until each partition for which [`Self::is_movable`] holds spans as many racks as it can.
    pub fn spread_over_racks(&mut self) {
        for index in 0..self.partitions.len() {
            while self.is_movable(index) {
                let replicas = self.partitions[index].replicas.iter().map(|replica| replica.node);
                let better = replicas.filter_map(|from| {
                    let to = self.best_node(index, Some(from))?;
                    let in_rack = |node| self.replicas_in_rack(index, node, Some(from));
                    (in_rack(to) < in_rack(from)).then_some((from, to))
                });
                let Some((from, to)) = better.max_by_key(|&(from, _)| self.load.removal_gain(from)) else {
                    break;
                };
                self.move_replica(index, from, to);
            }
        }
    }

    /// Moves replicas from the fullest nodes directly to the emptiest, so that every copy improves the balance.
    pub fn even_out_replicas(&mut self) {
        let eligible: Vec<_> = self.eligible_nodes().collect();
        loop {
            let mut pairs = self.load.uneven_pairs(&eligible).into_iter();
            let next_move =
                pairs.find_map(|(from, to)| Some((self.best_partition_to_move(from, to)?, from, to)));
            let Some((index, from, to)) = next_move else {
                return;
            };
            self.move_replica(index, from, to);
        }
    }

    /// Returns a change for each partition whose planned replicas differ from its current ones.
    pub fn changes(&self) -> Vec<Change> {
        // A replica on a node that is not live may have no shard in the plan, and then stays where it is.
        let broker = |replica: &Replica, old: &[BrokerId]| {
            let node = self.layout.nodes[replica.node].id;
            let unmoved = || old.iter().copied().find(|&broker| node_of(broker) == node);
            let planned = replica
                .shard
                .map(|shard| BrokerId::of(node, ShardId(shard as u16)));
            planned.or_else(unmoved).unwrap_or(BrokerId::of(node, ShardId(0)))
        };
        let old_and_new = self.layout.partitions.iter().zip(&self.partitions);
        old_and_new
            .filter_map(|(old, new)| {
                Change::of(
                    old,
                    new.replicas
                        .iter()
                        .map(|replica| broker(replica, &old.replicas))
                        .collect(),
                )
            })
            .collect()
    }

    pub fn move_replica(&mut self, index: usize, from: usize, to: usize) {
        let Assignment { topic, replicas } = &mut self.partitions[index];
        self.load.transfer(from, to, *topic);
        for replica in replicas.iter_mut().filter(|replica| replica.node == from) {
            *replica = Replica {
                node: to,
                shard: None,
            };
        }
    }

    /// Returns how many of the partition's replicas are in the rack of `node`, not counting the one on `except`.
    fn replicas_in_rack(&self, index: usize, node: usize, except: Option<usize>) -> usize {
        let rack = |node: usize| &self.layout.nodes[node].rack;
        let others = self.partitions[index]
            .replicas
            .iter()
            .filter(|replica| Some(replica.node) != except);
        others.filter(|replica| rack(replica.node) == rack(node)).count()
    }

    /// Returns whether the node held a replica of the partition before the plan.
    fn had_replica(&self, index: usize, node: usize) -> bool {
        has_node(
            &self.layout.partitions[index].replicas,
            self.layout.nodes[node].id,
        )
    }

    /// Returns the best node for a new replica of the partition, which may replace the one on `leaving`. A rack with
    /// few of the partition's replicas matters most, then the node's total load, and then its share of the topic.
    fn best_node(&self, index: usize, leaving: Option<usize>) -> Option<usize> {
        let assignment = &self.partitions[index];
        self.eligible_nodes()
            .filter(|&node| assignment.position_of(node).is_none())
            .min_by_key(|&node| {
                (
                    self.replicas_in_rack(index, node, leaving),
                    self.load.addition_cost(node),
                    self.load.of_topic(node, assignment.topic),
                )
            })
    }

    /// Returns the position of the replica that is best dropped: first one on a node that is down or cordoned, then one
    /// outside the ISR, then one in the most crowded rack, and then one on the fullest node.
    fn position_to_drop(&self, index: usize) -> usize {
        let assignment = &self.partitions[index];
        let isr = &self.layout.partitions[index].isr;
        let drop_priority = |&position: &usize| {
            let node = assignment.replicas[position].node;
            let is_behind = !has_node(isr, self.layout.nodes[node].id);
            (
                !self.accepts_replicas[node],
                is_behind,
                self.replicas_in_rack(index, node, None),
                self.load.removal_gain(node),
            )
        };
        (0..assignment.replicas.len())
            .max_by_key(drop_priority)
            .unwrap_or(0)
    }

    /// Returns the partition whose replica is best moved between two nodes, among those that would span no fewer racks.
    /// It prefers a move that adds no copy to the plan, such as that of a replica which the plan itself put on `from`,
    /// and then one that evens out the partition's own topic.
    fn best_partition_to_move(&self, from: usize, to: usize) -> Option<usize> {
        let movable = (0..self.partitions.len()).filter(|&index| self.can_move(index, from, to));
        movable.min_by_key(|&index| {
            (
                self.added_copies(index, from, to),
                Reverse(self.load.excess(from, to, self.partitions[index].topic)),
            )
        })
    }

    /// Returns whether the partition has a replica on `from` that may move to `to`, and would then span no fewer racks.
    pub fn can_move(&self, index: usize, from: usize, to: usize) -> bool {
        let assignment = &self.partitions[index];
        assignment.position_of(from).is_some()
            && assignment.position_of(to).is_none()
            && self.is_movable(index)
            && self.replicas_in_rack(index, to, Some(from)) <= self.replicas_in_rack(index, from, Some(from))
    }

    /// Returns how this move changes the number of replicas that the plan must copy to a new node: 1 if only `from` held
    /// the partition before the plan, -1 if only `to` did, and otherwise 0.
    pub fn added_copies(&self, index: usize, from: usize, to: usize) -> i8 {
        i8::from(self.had_replica(index, from)) - i8::from(self.had_replica(index, to))
    }
}
