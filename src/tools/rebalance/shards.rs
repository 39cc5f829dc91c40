//! Chooses each replica's shard within its node. Busy replicas are spread by their traffic, and the others by number.

use super::draft::DraftPlan;
use super::load::Load;
use super::swaps::{MAX_OVERSHOOT, MIN_EXCESS, TRAFFIC, is_overloaded};

/// A replica with less traffic than this is not busy.
const BUSY_BYTES_PER_SECOND: f64 = 1024.0;

/// Identifies one replica in the plan.
#[derive(Clone, Copy)]
struct ReplicaRef {
    /// The partition's position in `DraftPlan::partitions`.
    index: usize,
    /// The replica's position in the partition's list, where 0 is the preferred leader.
    position: usize,
}

impl DraftPlan<'_> {
    /// Chooses each new replica's shard. With `even_out`, existing replicas may also move to another shard of their
    /// node.
    pub fn assign_shards(&mut self, even_out: bool) {
        for node in self.eligible_nodes().collect::<Vec<_>>() {
            let mut load = Load::new(std::iter::repeat_n(1, self.layout.nodes[node].shards));
            let on_node = self.partitions.iter().enumerate();
            let on_node = on_node.filter_map(|(index, assignment)| {
                Some(ReplicaRef {
                    index,
                    position: assignment.position_of(node)?,
                })
            });
            let on_node: Vec<_> = on_node.collect();
            // With less traffic than this, no shard might count as overloaded even while others are empty.
            let min_traffic = 2.0 * MIN_EXCESS[TRAFFIC] * self.layout.nodes[node].shards as f64;
            let has_traffic = on_node.iter().map(|&replica| self.traffic(replica)).sum::<f64>() > min_traffic;
            let (busy, quiet): (Vec<_>, Vec<_>) = (on_node.into_iter())
                .partition(|&replica| has_traffic && self.traffic(replica) >= BUSY_BYTES_PER_SECOND);
            self.spread_by_traffic(node, busy);
            // Leaders do the most work, so they are spread first and the followers fill the gaps.
            let (leaders, followers): (Vec<_>, Vec<_>) =
                quiet.into_iter().partition(|replica| replica.position == 0);
            for replicas in [leaders, followers] {
                self.assign_missing_shards(node, &replicas, &mut load);
                while even_out && self.move_one_replica(node, &replicas, &mut load) {}
            }
        }
    }

    fn traffic(&self, ReplicaRef { index, position }: ReplicaRef) -> f64 {
        self.amounts(index, position)[TRAFFIC]
    }

    /// Puts each of the `busy` replicas that has no shard on the shard with the least traffic, and moves others there
    /// while their own shard is overloaded. The busiest go first.
    fn spread_by_traffic(&mut self, node: usize, mut busy: Vec<ReplicaRef>) {
        busy.sort_by(|&a, &b| self.traffic(b).total_cmp(&self.traffic(a)));
        let mut by_shard = vec![0.0; self.layout.nodes[node].shards];
        let fair = busy.iter().map(|&replica| self.traffic(replica)).sum::<f64>() / by_shard.len() as f64;
        for &replica in &busy {
            if let Some(shard) = self.partitions[replica.index].replicas[replica.position].shard {
                by_shard[shard] += self.traffic(replica);
            }
        }
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for &replica in &busy {
                let traffic = self.traffic(replica);
                let to = (0..by_shard.len())
                    .min_by(|&a, &b| by_shard[a].total_cmp(&by_shard[b]))
                    .unwrap_or(0);
                if let Some(from) = self.partitions[replica.index].replicas[replica.position].shard {
                    let helps = is_overloaded(TRAFFIC, by_shard[from], fair)
                        && traffic <= MAX_OVERSHOOT * (by_shard[from] - by_shard[to]) / 2.0;
                    if !helps || !self.is_movable(replica.index) {
                        continue;
                    }
                    by_shard[from] -= traffic;
                }
                by_shard[to] += traffic;
                self.partitions[replica.index].replicas[replica.position].shard = Some(to);
                has_changed = true;
            }
        }
    }

    /// Adds `replicas` to `load`, and puts each that has no shard on the least loaded one. Replicas that have a shard
    /// are counted first, so that the choice takes them into account.
    fn assign_missing_shards(&mut self, node: usize, replicas: &[ReplicaRef], load: &mut Load) {
        let mut replicas = replicas.to_vec();
        replicas.sort_by_key(|&ReplicaRef { index, position }| {
            self.partitions[index].replicas[position].shard.is_none()
        });
        for ReplicaRef { index, position } in replicas {
            let assignment = &mut self.partitions[index];
            let shard = *assignment.replicas[position].shard.get_or_insert_with(|| {
                let shards = 0..self.layout.nodes[node].shards;
                shards
                    .min_by_key(|&shard| (load.addition_cost(shard), load.of_topic(shard, assignment.topic)))
                    .unwrap_or(0)
            });
            load.add(shard, assignment.topic, 1);
        }
    }

    /// Moves one of `replicas` to the node's least loaded shard. Returns false if no move would improve the balance.
    fn move_one_replica(&mut self, node: usize, replicas: &[ReplicaRef], load: &mut Load) -> bool {
        let to = (0..self.layout.nodes[node].shards)
            .min_by_key(|&shard| load.addition_cost(shard))
            .unwrap_or(0);
        let choices = replicas
            .iter()
            .filter(|&&ReplicaRef { index, .. }| self.is_movable(index))
            .filter_map(|&ReplicaRef { index, position }| {
                let assignment = &self.partitions[index];
                let from = assignment.replicas[position]
                    .shard
                    .filter(|&from| load.removal_gain(from) > load.addition_cost(to))?;
                Some((
                    load.removal_gain(from),
                    load.excess(from, to, assignment.topic),
                    from,
                    index,
                    position,
                ))
            });
        let Some((.., from, index, position)) = choices.max() else {
            return false;
        };
        self.partitions[index].replicas[position].shard = Some(to);
        load.transfer(from, to, self.partitions[index].topic);
        true
    }
}
