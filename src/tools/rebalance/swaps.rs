//! Evens out the nodes' bytes and traffic, by swapping a heavy replica or leadership for a light one. A swap changes no
//! node's number of replicas or leaders, so it does not undo the steps that even those out.

use super::draft::DraftPlan;

/// An amount of stored bytes at index [`BYTES`], and of bytes per second at index [`TRAFFIC`].
type Amounts = [f64; 2];
const BYTES: usize = 0;
pub const TRAFFIC: usize = 1;

const MIB: f64 = 1024.0 * 1024.0;
/// A node or a shard is overloaded if it exceeds its fair share both by this part of it, and by [`MIN_EXCESS`].
const TOLERANCE: f64 = 0.1;
pub const MIN_EXCESS: Amounts = [256.0 * MIB, MIB / 4.0];
/// A transfer may be this many times as large as the one that would make both sides equal. At twice that size it would
/// only make them change places.
pub const MAX_OVERSHOOT: f64 = 4.0 / 3.0;
/// The light side of a swap has at most this share of the heavy side. Swapping near equals would copy much for little.
const MAX_LIGHT_SHARE: f64 = 0.75;
/// The heavy side of a swap has at least this share of the mean replica. Otherwise a node with one huge partition would
/// go on to swap all of its tiny ones.
const MIN_HEAVY_SHARE: f64 = 0.5;
/// A smaller gain may be a rounding error.
const MIN_GAIN: f64 = 1e-12;
/// How many of the heaviest partitions are considered for each side of a swap, and about how many of the others.
const CHOICES: usize = 16;

/// Returns whether `amount` of one resource is too far above the `fair` amount.
pub fn is_overloaded(resource: usize, amount: f64, fair: f64) -> bool {
    amount - fair > (TOLERANCE * fair).max(MIN_EXCESS[resource])
}

/// What the two nodes of a swap give each other.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// The leadership of a partition that both hold, which copies nothing.
    Leadership,
    LeaderReplica,
    FollowerReplica,
}

/// One half of a swap.
#[derive(Clone, Copy)]
struct Transfer {
    /// The partition's position in `DraftPlan::partitions`.
    index: usize,
    from: usize,
    to: usize,
    kind: Kind,
    amounts: Amounts,
    /// The bytes that this adds to what the plan copies. They are negative if it takes a planned copy back.
    copied_bytes: f64,
}

/// The nodes' planned amounts.
struct Totals {
    by_node: Vec<Amounts>,
    shards: Vec<f64>,
    /// The amounts for each shard if the nodes were even.
    fair_per_shard: Amounts,
    mean_replica: Amounts,
}

impl Totals {
    fn of(draft: &DraftPlan<'_>) -> Self {
        let shards: Vec<_> = draft.layout.nodes.iter().map(|node| node.shards as f64).collect();
        let mut by_node = vec![Amounts::default(); shards.len()];
        let mut replica_counts = vec![0.0; shards.len()];
        for (index, assignment) in draft.partitions.iter().enumerate() {
            for (position, replica) in assignment.replicas.iter().enumerate() {
                let amounts = draft.amounts(index, position);
                by_node[replica.node][BYTES] += amounts[BYTES];
                by_node[replica.node][TRAFFIC] += amounts[TRAFFIC];
                replica_counts[replica.node] += 1.0;
            }
        }
        let total_per = |divisors: &[f64]| {
            let divisor: f64 = draft.eligible_nodes().map(|node| divisors[node]).sum();
            let total = |resource: usize| {
                draft
                    .eligible_nodes()
                    .map(|node| by_node[node][resource])
                    .sum::<f64>()
            };
            [BYTES, TRAFFIC].map(|resource| total(resource) / divisor.max(1.0))
        };
        Self {
            fair_per_shard: total_per(&shards),
            mean_replica: total_per(&replica_counts),
            by_node,
            shards,
        }
    }

    fn per_shard(&self, node: usize, resource: usize) -> f64 {
        self.by_node[node][resource] / self.shards[node]
    }

    /// Returns the amount whose transfer would give both nodes the same amount for each shard.
    fn evening_amount(&self, from: usize, to: usize, resource: usize) -> f64 {
        let gap = self.per_shard(from, resource) - self.per_shard(to, resource);
        gap / (1.0 / self.shards[from] + 1.0 / self.shards[to])
    }

    /// Returns how much a swap lowers the imbalance, which is the sum of amount² / shards over the nodes and the two
    /// resources, each relative to its fair amount. Only swaps with a gain are made, so a loop of them ends.
    fn gain(&self, heavy: &Transfer, light: &Transfer) -> f64 {
        let gain_in = |resource: usize| {
            let moved = heavy.amounts[resource] - light.amounts[resource];
            let evening = self.evening_amount(heavy.from, heavy.to, resource);
            let weight = 1.0 / self.shards[heavy.from] + 1.0 / self.shards[heavy.to];
            let unit = self.fair_per_shard[resource].max(MIN_EXCESS[resource] / TOLERANCE);
            weight * moved * (2.0 * evening - moved) / (unit * unit)
        };
        gain_in(BYTES) + gain_in(TRAFFIC)
    }
}

impl DraftPlan<'_> {
    /// Returns what a replica stores, and what it receives and sends. The leader, at position 0, also serves the
    /// followers and the consumers.
    pub fn amounts(&self, index: usize, position: usize) -> Amounts {
        let usage = self.layout.partitions[index].usage;
        let replicas = self.partitions[index].replicas.len() as f64;
        let traffic = match position {
            0 => usage.written_bytes_per_second * replicas + usage.fetched_bytes_per_second,
            _ => usage.written_bytes_per_second,
        };
        [usage.size_bytes, traffic]
    }

    /// Makes swaps until no node is overloaded or no swap helps. Returns whether it has made any.
    pub fn even_out_usage(&mut self) -> bool {
        let mut has_swapped = false;
        while let Some(swap) = self.next_swap() {
            for Transfer {
                index,
                from,
                to,
                kind,
                ..
            } in swap
            {
                match self.partitions[index].position_of(to) {
                    Some(position) if kind == Kind::Leadership => {
                        self.partitions[index].replicas.swap(0, position)
                    }
                    _ => self.move_replica(index, from, to),
                }
            }
            has_swapped = true;
        }
        has_swapped
    }

    /// Finds a swap between an overloaded node and the emptiest node that allows one. Swaps that copy nothing come
    /// first.
    fn next_swap(&self) -> Option<[Transfer; 2]> {
        let totals = Totals::of(self);
        let mut pairs = Vec::new();
        for resource in [TRAFFIC, BYTES] {
            let mut nodes: Vec<_> = self.eligible_nodes().collect();
            nodes.sort_by(|&a, &b| {
                totals
                    .per_shard(a, resource)
                    .total_cmp(&totals.per_shard(b, resource))
            });
            for (rank, &from) in nodes.iter().enumerate().rev() {
                let fair = totals.fair_per_shard[resource] * totals.shards[from];
                if is_overloaded(resource, totals.by_node[from][resource], fair) {
                    pairs.extend(nodes[..rank].iter().map(|&to| (resource, from, to)));
                }
            }
        }
        let tiers: [&[Kind]; 2] = [&[Kind::Leadership], &[Kind::LeaderReplica, Kind::FollowerReplica]];
        tiers.into_iter().find_map(|kinds| {
            (pairs.iter())
                .find_map(|&(resource, from, to)| self.best_swap(&totals, kinds, resource, from, to))
        })
    }

    /// Returns the swap that relieves `from` of a resource with the most gain for each byte that it copies.
    fn best_swap(
        &self,
        totals: &Totals,
        kinds: &[Kind],
        resource: usize,
        from: usize,
        to: usize,
    ) -> Option<[Transfer; 2]> {
        let most_moved = MAX_OVERSHOOT * totals.evening_amount(from, to, resource);
        let is_worthwhile = |heavy: f64, light: f64| {
            heavy >= MIN_HEAVY_SHARE * totals.mean_replica[resource]
                && light < MAX_LIGHT_SHARE * heavy
                && heavy - light <= most_moved
        };
        let mut best = None;
        let mut best_score = 0.0;
        for &kind in kinds {
            let lights = self.choices(kind, resource, to, from);
            for heavy in self.choices(kind, resource, from, to) {
                for &light in &lights {
                    let gain = totals.gain(&heavy, &light);
                    let copied_bytes = (heavy.copied_bytes + light.copied_bytes).max(0.0);
                    let score = gain / (copied_bytes + MIN_EXCESS[BYTES]);
                    if is_worthwhile(heavy.amounts[resource], light.amounts[resource])
                        && gain > MIN_GAIN
                        && score > best_score
                    {
                        (best, best_score) = (Some([heavy, light]), score);
                    }
                }
            }
        }
        best
    }

    /// Returns some of the possible transfers between two nodes: the heaviest, and a selection from the lightest up.
    fn choices(&self, kind: Kind, resource: usize, from: usize, to: usize) -> Vec<Transfer> {
        let mut all: Vec<_> = (0..self.partitions.len())
            .filter_map(|index| self.transfer(kind, index, from, to))
            .collect();
        all.sort_by(|a, b| {
            let by_amount = a.amounts[resource].total_cmp(&b.amounts[resource]);
            by_amount.then(a.copied_bytes.total_cmp(&b.copied_bytes))
        });
        let (lighter, heaviest) = all.split_at(all.len().saturating_sub(CHOICES));
        let step = lighter.len().div_ceil(CHOICES).max(1);
        lighter.iter().step_by(step).chain(heaviest).copied().collect()
    }

    fn transfer(&self, kind: Kind, index: usize, from: usize, to: usize) -> Option<Transfer> {
        let assignment = &self.partitions[index];
        let position = assignment.position_of(from)?;
        if (position == 0) == (kind == Kind::FollowerReplica) || !self.is_movable(index) {
            return None;
        }
        let [size_bytes, traffic] = self.amounts(index, position);
        let (amounts, copied_bytes) = match kind {
            Kind::Leadership => (
                [
                    0.0,
                    traffic - self.amounts(index, assignment.position_of(to)?)[TRAFFIC],
                ],
                0.0,
            ),
            _ if self.can_move(index, from, to) => (
                [size_bytes, traffic],
                size_bytes * f64::from(self.added_copies(index, from, to)),
            ),
            _ => return None,
        };
        Some(Transfer {
            index,
            from,
            to,
            kind,
            amounts,
            copied_bytes,
        })
    }
}
