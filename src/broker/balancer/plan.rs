//! Chooses the replicas to move, from the loads of the last few rounds.
//!
//! Every condition must hold in each of those rounds, and not just on average. So a burst, or a load that alternates
//! between shards or between replicas, moves nothing.

use rustc_hash::FxHashMap;

use super::{Move, ReplicaLoad, ShardLoad};
use crate::protocol::ids::{ShardId, TopicIdPartition};

/// The number of rounds that a plan is based on.
pub const WINDOW_ROUNDS: usize = 5;
/// A shard gets replicas only if its load is at most this share of their shard's.
const MAX_DESTINATION_SHARE: f64 = 0.7;
/// A replica moves only if its load is at most this share of the gap between the two shards. Half of the gap would even
/// them out, and the whole gap would only swap their places.
const MAX_SHARE_OF_GAP: f64 = 2.0 / 3.0;
/// A shard gives replicas up only if they make up at least this share of its load.
const MIN_RELIEF: f64 = 0.1;
/// The smallest replicas of a plan stay where they are, as long as together they make up less than this share of their
/// shard's load.
const NEGLIGIBLE_RELIEF: f64 = 0.02;

/// A load in each round of the window.
type Series = [f64; WINDOW_ROUNDS];

fn mean(series: &Series) -> f64 {
    series.iter().sum::<f64>() / WINDOW_ROUNDS as f64
}

fn in_every_round(condition: impl Fn(usize) -> bool) -> bool {
    (0..WINDOW_ROUNDS).all(condition)
}

/// The loads of a node's shards in one round.
pub struct Round {
    /// [`ShardLoad::cpu`] by shard.
    cpu: Vec<f64>,
    /// [`ShardLoad::busy`] by shard.
    busy: Vec<f64>,
    /// The replicas that had traffic, each with its shard.
    replicas: FxHashMap<TopicIdPartition, (usize, ReplicaLoad)>,
}

impl Round {
    pub fn new(loads: Vec<ShardLoad>) -> Self {
        let replicas = loads.iter().enumerate().flat_map(|(shard, load)| {
            load.replicas
                .iter()
                .map(move |&replica| (replica.key, (shard, replica)))
        });
        Self {
            cpu: loads.iter().map(|load| load.cpu).collect(),
            busy: loads.iter().map(|load| load.busy).collect(),
            replicas: replicas.collect(),
        }
    }

    /// Returns the replicas that had traffic on another shard in the `previous` round.
    pub fn moved_since(&self, previous: &Self) -> Vec<TopicIdPartition> {
        let has_moved = |key: &TopicIdPartition| {
            let before = previous.replicas.get(key);
            before.is_some_and(|(shard, _)| *shard != self.replicas[key].0)
        };
        self.replicas.keys().copied().filter(has_moved).collect()
    }
}

/// A replica that may move.
struct Candidate {
    key: TopicIdPartition,
    cpu: Series,
}

/// Returns the moves that even out the shards, grouped by their source. `window` has [`WINDOW_ROUNDS`] rounds.
pub fn plan_moves(window: &[Round], min_busy: f64, is_held: impl Fn(&TopicIdPartition) -> bool) -> Vec<Move> {
    let shards = 0..window[0].cpu.len();
    // This is each shard's load as it would have been with the moves that are planned so far.
    let mut cpu: Vec<Series> = shards
        .clone()
        .map(|shard| std::array::from_fn(|round| window[round].cpu[shard]))
        .collect();
    let is_busy = |&shard: &usize| window.iter().all(|round| round.busy[shard] >= min_busy);
    let mut sources: Vec<_> = shards.clone().filter(is_busy).collect();
    sources.sort_by(|&a, &b| mean(&cpu[b]).total_cmp(&mean(&cpu[a])));

    let mut moves = Vec::new();
    for from in sources {
        // A shard that shares its core with another process may use little CPU time and still have no time to spare.
        let has_room = |&to: &usize| {
            in_every_round(|round| {
                cpu[to][round] < MAX_DESTINATION_SHARE * cpu[from][round]
                    && window[round].busy[to] < MAX_DESTINATION_SHARE * window[round].busy[from]
            })
        };
        let destinations: Vec<_> = shards.clone().filter(has_room).collect();
        if destinations.is_empty() {
            continue;
        }
        let placed = place(
            candidates(window, from, &is_held),
            from,
            &destinations,
            cpu.clone(),
        );
        for (candidate, to) in worthwhile(placed, mean(&cpu[from])) {
            transfer(&mut cpu, &candidate, from, to);
            moves.push(Move {
                key: candidate.key,
                from: ShardId(from as u16),
                to: ShardId(to as u16),
                cpu: mean(&candidate.cpu),
            });
        }
    }
    moves
}

/// Returns the replicas that may leave a shard, the busiest first, so that few moves are needed.
fn candidates(window: &[Round], from: usize, is_held: impl Fn(&TopicIdPartition) -> bool) -> Vec<Candidate> {
    let cpu_in = |round: &Round, key| round.replicas.get(&key).map_or(0.0, |(_, replica)| replica.cpu);
    let mut candidates: Vec<_> = window[WINDOW_ROUNDS - 1]
        .replicas
        .values()
        .filter(|(shard, replica)| *shard == from && replica.may_move && !is_held(&replica.key))
        .map(|&(_, ReplicaLoad { key, .. })| Candidate {
            key,
            cpu: std::array::from_fn(|round| cpu_in(&window[round], key)),
        })
        .collect();
    candidates.sort_by(|a, b| mean(&b.cpu).total_cmp(&mean(&a.cpu)).then(a.key.cmp(&b.key)));
    candidates
}

/// Gives each candidate in turn to the least loaded destination, if that narrows the gap between the two shards.
fn place(
    candidates: Vec<Candidate>,
    from: usize,
    destinations: &[usize],
    mut cpu: Vec<Series>,
) -> Vec<(Candidate, usize)> {
    let place_one = |candidate: Candidate| {
        let to = *destinations
            .iter()
            .min_by(|&&a, &&b| mean(&cpu[a]).total_cmp(&mean(&cpu[b])))?;
        let narrows_gap = in_every_round(|round| {
            candidate.cpu[round] <= MAX_SHARE_OF_GAP * (cpu[from][round] - cpu[to][round])
        });
        narrows_gap.then(|| {
            transfer(&mut cpu, &candidate, from, to);
            (candidate, to)
        })
    };
    candidates.into_iter().filter_map(place_one).collect()
}

/// Keeps only the moves that make a difference to a shard whose load is `source_cpu`. `placed` has the busiest first.
fn worthwhile(mut placed: Vec<(Candidate, usize)>, source_cpu: f64) -> Vec<(Candidate, usize)> {
    let mut dropped_cpu = 0.0;
    while let Some((smallest, _)) = placed.last() {
        dropped_cpu += mean(&smallest.cpu);
        if dropped_cpu >= NEGLIGIBLE_RELIEF * source_cpu {
            break;
        }
        placed.pop();
    }
    if placed
        .iter()
        .map(|(candidate, _)| mean(&candidate.cpu))
        .sum::<f64>()
        < MIN_RELIEF * source_cpu
    {
        placed.clear();
    }
    placed
}

fn transfer(cpu: &mut [Series], candidate: &Candidate, from: usize, to: usize) {
    for (round, load) in candidate.cpu.iter().enumerate() {
        cpu[from][round] -= load;
        cpu[to][round] += load;
    }
}
