//! Tests the planner on fixed layouts and on random ones.

use std::collections::BTreeSet;

use super::usage::{MissingUsage, Usage};
use super::*;
use crate::protocol::wire::SizedPartition;
use crate::tools::rebalance::layout::{Node, broker_numbers};

/// Returns a layout with nodes numbered from 1, each with the given rack and number of shards.
fn layout(nodes: &[(&str, usize)]) -> Layout {
    let node = |(id, &(rack, shards)): (u16, &(&str, usize))| Node {
        id: NodeId(id),
        address: String::new(),
        rack: rack.to_owned(),
        shards,
        is_live: true,
        is_cordoned: false,
    };
    Layout {
        cluster_id: String::new(),
        nodes: (1..).zip(nodes).map(node).collect(),
        partitions: Vec::new(),
    }
}

fn single_shard_nodes(nodes: usize) -> Layout {
    layout(&[("a", 1), ("b", 1), ("c", 1), ("d", 1)][..nodes])
}

impl Layout {
    /// Adds `count` partitions that all have these replicas.
    fn with(mut self, topic: &str, count: usize, replicas: &[i32]) -> Self {
        let replicas: Vec<_> = replicas.iter().copied().map(BrokerId).collect();
        for _ in 0..count {
            self.partitions.push(Partition {
                name: PartitionName::new(topic, self.partitions.len() as i32),
                is_internal: false,
                leader: Some(replicas[0]),
                replicas: replicas.clone(),
                isr: replicas.clone(),
                damaged: Vec::new(),
                adding: Vec::new(),
                removing: Vec::new(),
                usage: Usage::default(),
            });
        }
        self
    }

    /// Gives the last `count` partitions this size in GiB and this rate of writes in MiB per second.
    fn using(mut self, count: usize, size_gib: f64, written_mib: f64) -> Self {
        for partition in self.partitions.iter_mut().rev().take(count) {
            partition.usage.size_bytes = size_gib * 1024.0 * MIB;
            partition.usage.written_bytes_per_second = written_mib * MIB;
        }
        self
    }

    /// Returns the layout with only one topic.
    fn only(&self, topic: &str) -> Self {
        let mut layout = self.clone();
        layout.keep_topics(&[topic.to_owned()]).unwrap();
        layout
    }

    /// Applies a plan to the layout, and returns the number of copies that it needs.
    fn apply(&mut self, changes: Result<Vec<Change>, PlanError>) -> usize {
        let changes = changes.unwrap();
        for Change { name, to, .. } in &changes {
            let partition = &mut self.partitions[name.partition as usize];
            partition.replicas = to.clone();
            partition.isr = to.clone();
        }
        changes.iter().map(Change::copies).sum()
    }

    fn rebalance(&mut self, factor: Option<usize>) -> usize {
        self.apply(rebalance(self, |_| factor))
    }

    /// Returns how many replicas each broker has, counting only the first `depth` replicas of each partition.
    fn counts<const N: usize>(&self, depth: usize, brokers: [i32; N]) -> [usize; N] {
        let all = || {
            self.partitions
                .iter()
                .flat_map(|partition| partition.replicas.iter().take(depth))
        };
        brokers.map(|id| all().filter(|broker| broker.0 == id).count())
    }
}

const MIB: f64 = 1024.0 * 1024.0;
const LEADERS: usize = 1;
const ALL: usize = usize::MAX;

#[test]
fn a_new_node_gets_its_share_of_each_topic_and_nothing_else_is_copied() {
    let mut layout = single_shard_nodes(4)
        .with("large", 24, &[1, 2, 3])
        .with("small", 8, &[2, 3, 1]);
    assert_eq!(layout.rebalance(None), 24);
    assert_eq!(
        (
            layout.counts(ALL, [1, 2, 3, 4]),
            layout.counts(LEADERS, [1, 2, 3, 4])
        ),
        ([24; 4], [8; 4])
    );
    layout.keep_topics(&["small".to_owned()]).unwrap();
    assert_eq!(layout.counts(ALL, [1, 2, 3, 4]), [6; 4]);
}

#[test]
fn leaders_and_shards_are_evened_out_without_a_copy() {
    let mut layout = layout(&[("a", 2), ("b", 2), ("c", 2)]).with("t", 12, &[1, 2, 3]);
    let brokers = [1, 2, 3, 1001, 1002, 1003];
    assert_eq!(layout.rebalance(None), 0);
    assert_eq!(
        (layout.counts(ALL, brokers), layout.counts(LEADERS, brokers)),
        ([6; 6], [2; 6])
    );
}

#[test]
fn leadership_passes_along_a_chain_of_nodes() {
    let ring = [[1, 2], [1, 4], [2, 3], [4, 3]];
    let mut layout = ring.iter().fold(single_shard_nodes(4), |layout, replicas| {
        layout.with("t", 1, replicas)
    });
    assert_eq!(
        (layout.rebalance(None), layout.counts(LEADERS, [1, 2, 3, 4])),
        (0, [1; 4])
    );
}

#[test]
fn a_node_with_more_shards_takes_more() {
    let mut layout = layout(&[("a", 1), ("b", 3)]).with("t", 8, &[1]);
    assert_eq!(
        (layout.rebalance(None), layout.counts(ALL, [1, 2, 1002, 2002])),
        (6, [2; 4])
    );
}

#[test]
fn spanning_racks_comes_before_even_nodes() {
    let mut layout = layout(&[("a", 1), ("a", 1), ("b", 1)]).with("t", 6, &[1, 2]);
    assert_eq!(
        (layout.rebalance(None), layout.counts(ALL, [1, 2, 3])),
        (6, [3, 3, 6])
    );
}

#[test]
fn raising_the_factor_copies_only_the_new_replicas_and_lowering_it_none() {
    let mut layout = single_shard_nodes(3).with("t", 6, &[1]);
    assert_eq!(
        (layout.rebalance(Some(3)), layout.counts(LEADERS, [1, 2, 3])),
        (12, [2; 3])
    );
    assert_eq!(
        (layout.rebalance(Some(2)), layout.counts(ALL, [1, 2, 3])),
        (0, [4; 3])
    );
    assert!(
        rebalance(&layout, |_| Some(4))
            .unwrap_err()
            .to_string()
            .contains("only 3 nodes are live")
    );
}

#[test]
fn a_node_that_is_down_gains_nothing_and_is_the_first_to_lose_a_replica() {
    let mut layout = single_shard_nodes(4).with("t", 6, &[1, 2, 3]);
    layout.nodes[0].is_live = false;
    assert_eq!(rebalance(&layout, |_| None), Ok(Vec::new()));
    layout.rebalance(Some(2));
    assert_eq!(layout.counts(ALL, [1, 2, 3, 4]), [0, 4, 4, 4]);
}

#[test]
fn draining_replaces_one_nodes_replicas_evenly_and_moves_no_others() {
    for is_live in [true, false] {
        let mut layout = single_shard_nodes(4).with("t", 4, &[2, 1]).with("u", 3, &[2]);
        layout.nodes[0].is_live = is_live;
        assert_eq!(layout.apply(drain(&layout, NodeId(1))), 4);
        assert_eq!(layout.counts(ALL, [1, 2, 3, 4]), [0, 7, 2, 2]);
    }
}

#[test]
fn draining_is_refused_without_enough_nodes_or_a_leader() {
    let mut layout = single_shard_nodes(3).with("t", 1, &[1, 2, 3]);
    let refusal = |layout: &Layout, node| drain(layout, NodeId(node)).unwrap_err().to_string();
    assert!(refusal(&layout, 1).starts_with("topic t has 3 replicas, and only 2 live nodes would be left"));
    assert_eq!(refusal(&layout, 9), "there is no node 9");
    layout.partitions[0].leader = None;
    assert!(refusal(&layout, 1).starts_with("t-0 is offline"));
}

#[test]
fn a_move_replaces_the_replica_on_the_same_node_or_else_the_preferred_leader() {
    let layout = layout(&[("a", 2), ("b", 2), ("c", 2)]).with("t", 1, &[1, 2]);
    let moved = |from: Option<u16>, to| {
        let change = move_one(&layout, &layout.partitions[0], from.map(NodeId), BrokerId(to))
            .map_err(|error| error.to_string());
        change.map(|change| change.map(|change| (broker_numbers(&change.to), change.copies())))
    };
    assert_eq!(moved(None, 1002), Ok(Some((vec![1, 1002], 0))));
    assert_eq!(moved(None, 3), Ok(Some((vec![3, 2], 1))));
    assert_eq!(moved(Some(2), 3), Ok(Some((vec![1, 3], 1))));
    assert_eq!(moved(None, 2), Ok(None));
    assert_eq!(moved(None, 2001), Err("there is no broker 2001".to_owned()));
    assert_eq!(
        moved(Some(1), 1002),
        Err("node 2 has a replica of t-0 already".to_owned())
    );
    assert_eq!(moved(Some(3), 3), Err("node 3 has no replica of t-0".to_owned()));
}

#[test]
fn large_or_busy_replicas_are_swapped_for_others_until_the_nodes_are_even() {
    for (size_gib, written_mib) in [(10.0, 0.0), (0.0, 10.0)] {
        let layout = single_shard_nodes(2)
            .with("heavy", 4, &[1])
            .using(4, size_gib, written_mib);
        let mut layout = layout.with("light", 4, &[2]);
        assert_eq!(layout.rebalance(None), 4);
        assert_eq!(layout.only("heavy").counts(ALL, [1, 2]), [2, 2]);
        assert_eq!(layout.counts(ALL, [1, 2]), [4, 4]);
    }
}

#[test]
fn traffic_is_evened_out_by_changing_leaders_where_that_is_enough() {
    let layout = single_shard_nodes(2)
        .with("busy", 4, &[1, 2])
        .using(4, 10.0, 10.0);
    let mut layout = layout.with("idle", 4, &[2, 1]);
    assert_eq!(layout.rebalance(None), 0);
    assert_eq!(layout.only("busy").counts(LEADERS, [1, 2]), [2, 2]);
    assert_eq!(layout.counts(LEADERS, [1, 2]), [4, 4]);
}

#[test]
fn a_busy_replica_gets_a_shard_to_itself_and_keeps_it() {
    let layout = layout(&[("a", 2)]).with("hot", 1, &[1]).using(1, 0.0, 60.0);
    let mut layout = layout.with("warm", 6, &[1]).using(6, 0.0, 10.0);
    assert_eq!(layout.rebalance(None), 0);
    assert_eq!(layout.counts(ALL, [1, 1001]), [6, 1]);
    assert_eq!(layout.only("hot").counts(ALL, [1, 1001]), [0, 1]);
    assert_eq!(rebalance(&layout, |_| None), Ok(Vec::new()));
}

#[test]
fn replicas_with_a_trickle_of_traffic_are_spread_over_the_shards_by_number() {
    let layout = layout(&[("a", 8)]).with("t", 240, &[1]).with("u", 240, &[1001]);
    let mut layout = layout.using(480, 0.0, 1.2 / 1024.0);
    assert_eq!(layout.rebalance(None), 0);
    assert_eq!(layout.counts(ALL, [1, 1001, 7001]), [60, 60, 60]);
}

#[test]
fn nothing_is_copied_for_small_amounts_small_differences_or_one_huge_partition() {
    let two_nodes = || single_shard_nodes(2);
    for layout in [
        two_nodes()
            .with("t", 4, &[1])
            .using(4, 0.05, 0.05)
            .with("u", 4, &[2]),
        (two_nodes().with("t", 9, &[1]).using(9, 11.0, 11.0))
            .with("u", 9, &[2])
            .using(9, 10.0, 10.0),
        (two_nodes()
            .with("t", 9, &[1])
            .using(9, 0.1, 0.1)
            .using(1, 500.0, 500.0))
        .with("u", 9, &[2]),
    ] {
        assert_eq!(rebalance(&layout, |_| None), Ok(Vec::new()));
    }
}

#[test]
fn one_broker_that_does_not_report_traffic_leaves_only_the_sizes() {
    let usage_with = |follower_written| {
        let mut layout = single_shard_nodes(2).with("t", 1, &[1, 2]);
        let answer = |broker, partition_size, written_bytes_per_second| {
            let replica = SizedPartition {
                partition_size,
                written_bytes_per_second,
                fetched_bytes_per_second: 5,
                ..Default::default()
            };
            (BrokerId(broker), [(PartitionName::new("t", 0), replica)].into())
        };
        let missing = layout.set_usage(&[answer(1, 100, 7), answer(2, 90, follower_written)]);
        let usage = layout.partitions[0].usage;
        let figures = [
            usage.size_bytes,
            usage.written_bytes_per_second,
            usage.fetched_bytes_per_second,
        ];
        (figures, missing)
    };
    assert!(matches!(usage_with(50), ([100.0, 7.0, 10.0], None)));
    assert!(matches!(
        usage_with(-1),
        ([100.0, 0.0, 0.0], Some(MissingUsage::Traffic(BrokerId(2))))
    ));
}

#[test]
fn any_plan_spans_the_racks_keeps_the_factor_and_leaves_nothing_for_a_second_one() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let nodes: Vec<_> = (0..random.usize(1..7))
            .map(|_| (["a", "b", "c"][random.usize(..3)], random.usize(1..4)))
            .collect();
        let mut layout = layout(&nodes);
        for topic in ["t", "u", "v"] {
            let mut ids: Vec<_> = (1..=nodes.len() as i32).collect();
            random.shuffle(&mut ids);
            layout = layout.with(topic, random.usize(1..15), &ids[..random.usize(1..=ids.len())]);
        }
        for partition in layout.partitions.iter_mut().filter(|_| seed % 2 == 1) {
            partition.usage = Usage {
                size_bytes: random.f64().powi(4) * 100_000.0 * MIB,
                written_bytes_per_second: random.f64().powi(4) * 100.0 * MIB,
                fetched_bytes_per_second: random.f64().powi(4) * 100.0 * MIB,
            };
        }
        let before = layout.clone();
        let factor = random.bool().then(|| random.usize(1..=nodes.len()));
        layout.rebalance(factor);
        let racks = BTreeSet::from_iter(nodes.iter().map(|node| node.0)).len();
        for (old, new) in before.partitions.iter().zip(&layout.partitions) {
            let used: Vec<_> = new
                .replicas
                .iter()
                .map(|&id| layout.node(node_of(id)).unwrap())
                .collect();
            let factor = factor.unwrap_or(old.replicas.len());
            assert_eq!(
                BTreeSet::from_iter(used.iter().map(|node| node.id)).len(),
                factor,
                "seed {seed}"
            );
            let spanned = BTreeSet::from_iter(used.iter().map(|node| &node.rack)).len();
            assert_eq!(spanned, factor.min(racks), "seed {seed}");
        }
        assert_eq!(rebalance(&layout, |_| factor), Ok(Vec::new()), "seed {seed}");
    }
}
