//! Runs the policy against a model of a node, and counts its moves.

use super::plan::WINDOW_ROUNDS;
use super::policy::{HOLD_ROUNDS, MAX_PAUSE_ROUNDS, Policy};
use super::{ReplicaLoad, ShardLoad};
use crate::protocol::ids::{PartitionIndex, TopicIdPartition};

/// An hour at the default interval.
const HOUR: usize = 720;

/// A node whose replicas each demand some share of a core. A shard that is asked for more than its core slows all of
/// its replicas down alike.
struct Node {
    policy: Policy,
    shard_count: usize,
    /// The shard of each replica.
    shard_of: Vec<usize>,
    /// The replicas that report that they may not move.
    fixed: Vec<usize>,
    /// The first round in which a planned move succeeds.
    moves_fail_until: usize,
    /// For each shard, the share of its time for which it waits for its core.
    waiting: Vec<f64>,
    /// Each measurement of a replica is off by up to this share.
    noise: f64,
    random: fastrand::Rng,
    round: usize,
    /// The round and the replica of each move.
    moves: Vec<(usize, usize)>,
}

impl Node {
    fn new(shard_count: usize, shard_of: impl IntoIterator<Item = usize>) -> Self {
        Self {
            policy: Policy::new(0.5),
            shard_count,
            shard_of: shard_of.into_iter().collect(),
            fixed: Vec::new(),
            moves_fail_until: 0,
            waiting: vec![0.0; shard_count],
            noise: 0.05,
            random: fastrand::Rng::with_seed(1),
            round: 0,
            moves: Vec::new(),
        }
    }

    /// Runs rounds in which `demand` gives the load for a round and a replica. Returns the number of their moves.
    fn run(&mut self, rounds: usize, demand: impl Fn(usize, usize) -> f64) -> usize {
        let before = self.moves.len();
        for _ in 0..rounds {
            let loads = self.measure(&demand);
            for planned in self.policy.next_round(loads) {
                let replica = planned.key.index.position();
                assert_eq!(self.shard_of[replica], usize::from(planned.from.0));
                if self.round < self.moves_fail_until {
                    continue;
                }
                self.policy.hold([planned.key]);
                self.shard_of[replica] = planned.to.0.into();
                self.moves.push((self.round, replica));
            }
            self.round += 1;
        }
        self.moves.len() - before
    }

    fn measure(&mut self, demand: impl Fn(usize, usize) -> f64) -> Vec<ShardLoad> {
        let mut loads = vec![ShardLoad::default(); self.shard_count];
        for (replica, &shard) in self.shard_of.iter().enumerate() {
            let cpu = demand(self.round, replica) * (1.0 + self.noise * (2.0 * self.random.f64() - 1.0));
            if cpu > 0.0 {
                let key = TopicIdPartition {
                    index: PartitionIndex::at(replica),
                    ..Default::default()
                };
                let may_move = !self.fixed.contains(&replica);
                loads[shard].cpu += cpu;
                loads[shard].replicas.push(ReplicaLoad { key, cpu, may_move });
            }
        }
        for (load, waiting) in loads.iter_mut().zip(&self.waiting) {
            let slowdown = (load.cpu / (1.0 - waiting)).max(1.0);
            load.replicas
                .iter_mut()
                .for_each(|replica| replica.cpu /= slowdown);
            load.cpu /= slowdown;
            load.busy = load.cpu + waiting;
        }
        loads
    }

    fn counts(&self) -> Vec<usize> {
        let count = |shard| self.shard_of.iter().filter(|&&other| other == shard).count();
        (0..self.shard_count).map(count).collect()
    }

    fn demands_by_shard(&self, demands: &[f64]) -> Vec<f64> {
        let mut sums = vec![0.0; self.shard_count];
        for (&shard, demand) in self.shard_of.iter().zip(demands) {
            sums[shard] += demand;
        }
        sums
    }
}

#[test]
fn busy_replicas_on_one_shard_are_spread_by_one_plan_and_then_stay() {
    for (shard_count, replicas, demand, expected) in [
        (2, 2, 0.4, vec![1, 1]),
        (2, 3, 0.3, vec![2, 1]),
        (2, 8, 0.08, vec![4, 4]),
        (2, 8, 0.5, vec![4, 4]),
        (4, 8, 0.2, vec![2, 2, 2, 2]),
    ] {
        let mut node = Node::new(shard_count, vec![0; replicas]);
        assert_eq!(node.run(WINDOW_ROUNDS - 1, |_, _| demand), 0);
        assert_eq!(node.run(1, |_, _| demand), replicas - expected[0]);
        assert_eq!((node.run(HOUR, |_, _| demand), node.counts()), (0, expected));
    }
}

#[test]
fn moves_that_have_failed_are_planned_again_after_the_usual_pause() {
    let mut node = Node::new(2, [0; 8]);
    node.moves_fail_until = 2 * WINDOW_ROUNDS;
    assert_eq!(node.run(HOLD_ROUNDS as usize / 2, |_, _| 0.1), 4);
}

#[test]
fn a_thousand_small_replicas_are_spread_by_one_plan() {
    let mut node = Node::new(2, [0; 1000]);
    assert!((450..=500).contains(&node.run(WINDOW_ROUNDS, |_, _| 0.0009)));
    assert_eq!(node.run(HOUR / 4, |_, _| 0.0009), 0);
}

#[test]
fn an_idle_a_lightly_loaded_and_an_evenly_loaded_node_move_nothing() {
    assert_eq!(Node::new(2, [0; 8]).run(HOUR, |_, _| 0.0), 0);
    assert_eq!(Node::new(2, [0; 8]).run(HOUR, |_, _| 0.05), 0);
    assert_eq!(
        Node::new(2, [0, 0, 0, 0, 0, 1, 1, 1, 1]).run(HOUR, |_, _| 0.18),
        0
    );
}

#[test]
fn one_hot_replica_stays_and_so_do_the_nearly_idle_ones_beside_it() {
    let demand = |_, replica| if replica == 0 { 2.0 } else { 0.001 };
    assert_eq!(Node::new(4, [0; 50]).run(HOUR, demand), 0);
}

#[test]
fn only_the_replicas_that_make_a_difference_move() {
    let mut node = Node::new(2, [0; 100]);
    node.run(HOUR, |_, replica| *[0.7, 0.2].get(replica).unwrap_or(&0.0001));
    assert_eq!(node.moves, [(WINDOW_ROUNDS - 1, 1)]);
}

#[test]
fn a_load_that_alternates_between_shards_or_between_replicas_moves_nothing() {
    for turn in 1..WINDOW_ROUNDS {
        let demand = |round, replica| {
            if round / turn % 2 == replica % 2 {
                0.24
            } else {
                0.01
            }
        };
        assert_eq!(Node::new(2, [0, 1].repeat(4)).run(HOUR, demand), 0, "{turn}");
    }
    for turn in 1..50 {
        let demand = |round, replica| if round / turn % 2 == replica { 0.9 } else { 0.01 };
        assert_eq!(Node::new(2, [0, 1]).run(HOUR, demand), 0, "{turn}");
        assert_eq!(Node::new(2, [0, 0]).run(HOUR, demand), 0, "{turn}");
    }
}

#[test]
fn a_load_that_alternates_slowly_is_spread_once() {
    let demand = |round, replica| if round / 30 % 2 == replica % 2 { 0.24 } else { 0.0 };
    let mut node = Node::new(2, [0, 1].repeat(4));
    assert_eq!((node.run(60, demand), node.run(HOUR, demand)), (4, 0));
}

#[test]
fn nothing_moves_to_a_shard_that_is_waiting_for_its_core() {
    let mut node = Node::new(2, [0; 8]);
    node.waiting[1] = 0.8;
    assert_eq!(node.run(HOUR, |_, _| 0.1), 0);
}

#[test]
fn other_replicas_move_in_place_of_those_that_may_not() {
    let mut node = Node::new(2, [0; 4]);
    node.fixed = vec![0, 2];
    node.run(HOUR, |_, _| 0.2);
    assert_eq!(node.shard_of, [0, 1, 0, 1]);
}

#[test]
fn busy_replicas_that_an_operator_has_moved_stay_for_a_while() {
    let mut node = Node::new(2, [0, 0]);
    node.run(1, |_, _| 0.4);
    node.shard_of = vec![1, 1];
    assert_eq!(node.run(HOLD_ROUNDS as usize, |_, _| 0.4), 0);
    assert_eq!(node.run(1, |_, _| 0.4), 1);
}

#[test]
fn plans_become_rare_if_each_is_undone_and_prompt_again_after_a_calm_time() {
    let mut node = Node::new(2, [0; 400]);
    // After each plan, four other replicas become the busy ones.
    let run_until_plan = |node: &mut Node| {
        let (start, busy_group) = (node.round, node.moves.len() / 2);
        let demand = |_, replica| if replica / 4 == busy_group { 0.2 } else { 0.0 };
        while node.run(1, demand) == 0 {
            assert!(node.round < start + HOUR);
        }
        node.round - start
    };
    let waits: Vec<_> = (0..8).map(|_| run_until_plan(&mut node)).collect();
    assert_eq!(waits, [5, 5, 12, 24, 48, 96, 120, 120]);
    node.run(2 * MAX_PAUSE_ROUNDS as usize, |_, _| 0.0);
    assert_eq!([run_until_plan(&mut node), run_until_plan(&mut node)], [5, 5]);
}

#[test]
fn any_steady_load_settles_after_a_few_plans_that_each_make_the_shards_more_even() {
    let highest_demand =
        |node: &Node, demands: &[f64]| node.demands_by_shard(demands).into_iter().fold(0.0, f64::max);
    let mut total_moves = 0;
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let shard_count = random.usize(2..6);
        let crowded = random.usize(1..=shard_count);
        let shard_of: Vec<_> = (0..random.usize(1..30))
            .map(|_| random.usize(..crowded))
            .collect();
        let mut demands: Vec<_> = shard_of.iter().map(|_| random.f64().powi(3) + 0.001).collect();
        let mut node = Node::new(shard_count, shard_of);
        (node.random, node.noise) = (random, 0.2);
        let scale = 0.8 / highest_demand(&node, &demands);
        demands.iter_mut().for_each(|demand| *demand *= scale);

        // This sum is lowest when the shards are even. If each plan lowers it, no placement can ever come back.
        let imbalance = |node: &Node| {
            node.demands_by_shard(&demands)
                .iter()
                .map(|sum| sum * sum)
                .sum::<f64>()
        };
        let mut plans = 0;
        for _ in 0..HOUR / 2 {
            let before = imbalance(&node);
            if node.run(1, |_, replica| demands[replica]) > 0 {
                plans += 1;
                assert!(imbalance(&node) < before, "seed {seed}");
            }
        }
        assert!(
            plans <= 4 && highest_demand(&node, &demands) < 0.8001,
            "seed {seed}: {:?}",
            node.moves
        );
        total_moves += node.moves.len();
    }
    assert!(total_moves > 100);
}
