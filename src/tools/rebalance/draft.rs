//! A plan in the making, and the steps that choose nodes, which are those that cost copies.

use std::cmp::Reverse;

use super::Change;
use super::load::Load;
use crate::protocol::ids::{BrokerId, NodeId, ShardId};
use crate::tools::rebalance::layout::{Layout, has_node, node_of};

/// Nodes and partitions are indexes into the layout.
pub struct Draft<'a> {
    pub layout: &'a Layout,
    pub partitions: Vec<Placed>,
    /// By node: whether it may gain replicas.
    is_open: Vec<bool>,
    load: Load,
}

pub struct Placed {
    pub topic: usize,
    pub replicas: Vec<Replica>,
}

#[derive(Clone, Copy)]
pub struct Replica {
    pub node: usize,
    /// `None` for a new replica, until the shards are assigned.
    pub shard: Option<usize>,
}

impl Placed {
    pub fn place_of(&self, node: usize) -> Option<usize> {
        self.replicas.iter().position(|replica| replica.node == node)
    }
}

fn index_of(layout: &Layout, id: NodeId) -> usize {
    layout.nodes.partition_point(|node| node.id < id)
}

impl<'a> Draft<'a> {
    pub fn new(layout: &'a Layout) -> Self {
        let mut load = Load::new(layout.nodes.iter().map(|node| node.shards));
        let mut partitions = Vec::new();
        for (topic, of_topic) in layout.partitions.chunk_by(|a, b| a.name.topic == b.name.topic).enumerate() {
            for partition in of_topic {
                let replica = |&broker: &BrokerId| {
                    let node = index_of(layout, node_of(broker));
                    let shard = broker.split().map(|(_, shard)| usize::from(shard.0));
                    Replica { node, shard: shard.filter(|&shard| shard < layout.nodes[node].shards) }
                };
                let replicas: Vec<_> = partition.replicas.iter().map(replica).collect();
                replicas.iter().for_each(|replica| load.add(replica.node, topic, 1));
                partitions.push(Placed { topic, replicas });
            }
        }
        Self { layout, partitions, is_open: layout.nodes.iter().map(|node| node.is_live).collect(), load }
    }

    /// Keeps new replicas off a node, and returns its index.
    pub fn close(&mut self, id: NodeId) -> usize {
        let node = index_of(self.layout, id);
        self.is_open[node] = false;
        node
    }

    pub fn open_nodes(&self) -> impl Iterator<Item = usize> {
        (0..self.is_open.len()).filter(|&node| self.is_open[node])
    }

    /// A partition that is offline, or waits for a node to return, is not put at more risk for balance.
    pub fn is_movable(&self, index: usize) -> bool {
        self.layout.partitions[index].leader.is_some()
            && self.partitions[index].replicas.iter().all(|replica| self.is_open[replica.node])
    }

    /// Adds or drops replicas, and says whether there were enough nodes.
    pub fn resize(&mut self, index: usize, factor: usize) -> bool {
        while self.partitions[index].replicas.len() > factor {
            let place = self.worst_place(index);
            let Placed { topic, replicas } = &mut self.partitions[index];
            self.load.add(replicas.remove(place).node, *topic, -1);
        }
        while self.partitions[index].replicas.len() < factor {
            let Some(node) = self.best_node(index, None) else { return false };
            self.load.add(node, self.partitions[index].topic, 1);
            self.partitions[index].replicas.push(Replica { node, shard: None });
        }
        true
    }

    /// Moves the partition's replica off `from`, and says whether another node could take it.
    pub fn replace(&mut self, index: usize, from: usize) -> bool {
        self.best_node(index, Some(from)).map(|to| self.shift(index, from, to)).is_some()
    }

    pub fn spread_over_racks(&mut self) {
        for index in 0..self.partitions.len() {
            while self.is_movable(index) {
                let replicas = self.partitions[index].replicas.iter().map(|replica| replica.node);
                let better = replicas.filter_map(|from| {
                    let to = self.best_node(index, Some(from))?;
                    let mates = |node| self.rack_mates(index, node, Some(from));
                    (mates(to) < mates(from)).then_some((from, to))
                });
                let Some((from, to)) = better.max_by_key(|&(from, _)| self.load.relief(from)) else { break };
                self.shift(index, from, to);
            }
        }
    }

    /// Moves replicas from full nodes straight to empty ones, so that each copy narrows a gap.
    pub fn even_out_replicas(&mut self) {
        let open: Vec<_> = self.open_nodes().collect();
        while let Some((index, from, to)) = (self.load.uneven_pairs(&open).into_iter())
            .find_map(|(from, to)| Some((self.best_to_move(from, to)?, from, to)))
        {
            self.shift(index, from, to);
        }
    }

    pub fn changes(&self) -> Vec<Change> {
        let broker = |replica: &Replica| {
            BrokerId::of(self.layout.nodes[replica.node].id, ShardId(replica.shard.unwrap_or(0) as u16))
        };
        let both = self.layout.partitions.iter().zip(&self.partitions);
        both.filter_map(|(old, new)| Change::of(old, new.replicas.iter().map(broker).collect())).collect()
    }

    fn shift(&mut self, index: usize, from: usize, to: usize) {
        let Placed { topic, replicas } = &mut self.partitions[index];
        self.load.shift(from, to, *topic);
        for replica in replicas.iter_mut().filter(|replica| replica.node == from) {
            *replica = Replica { node: to, shard: None };
        }
    }

    /// How many of the partition's replicas, other than that on `except`, share the rack of `node`.
    fn rack_mates(&self, index: usize, node: usize, except: Option<usize>) -> usize {
        let rack = |node: usize| &self.layout.nodes[node].rack;
        let others = self.partitions[index].replicas.iter().filter(|replica| Some(replica.node) != except);
        others.filter(|replica| rack(replica.node) == rack(node)).count()
    }

    fn had(&self, index: usize, node: usize) -> bool {
        has_node(&self.layout.partitions[index].replicas, self.layout.nodes[node].id)
    }

    fn best_node(&self, index: usize, leaving: Option<usize>) -> Option<usize> {
        let placed = &self.partitions[index];
        self.open_nodes().filter(|&node| placed.place_of(node).is_none()).min_by_key(|&node| {
            (
                self.rack_mates(index, node, leaving),
                self.load.cost(node),
                self.load.of_topic(node, placed.topic),
            )
        })
    }

    /// The replica that would be missed least.
    fn worst_place(&self, index: usize) -> usize {
        let placed = &self.partitions[index];
        let in_sync = &self.layout.partitions[index].in_sync;
        let badness = |&place: &usize| {
            let node = placed.replicas[place].node;
            let is_behind = !has_node(in_sync, self.layout.nodes[node].id);
            (!self.is_open[node], is_behind, self.rack_mates(index, node, None), self.load.relief(node))
        };
        (0..placed.replicas.len()).max_by_key(badness).unwrap_or(0)
    }

    /// Best is a move that costs no further copy, and then one that evens its own topic out.
    fn best_to_move(&self, from: usize, to: usize) -> Option<usize> {
        let fits = |&index: &usize| {
            let placed = &self.partitions[index];
            placed.place_of(from).is_some()
                && placed.place_of(to).is_none()
                && self.is_movable(index)
                && self.rack_mates(index, to, Some(from)) <= self.rack_mates(index, from, Some(from))
        };
        (0..self.partitions.len()).filter(fits).min_by_key(|&index| {
            let copies = i8::from(self.had(index, from)) - i8::from(self.had(index, to));
            (copies, Reverse(self.load.excess(from, to, self.partitions[index].topic)))
        })
    }
}
