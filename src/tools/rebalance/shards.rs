//! Chooses each replica's shard within its node.

use super::draft::Draft;
use super::load::Load;

impl Draft<'_> {
    /// Gives the new replicas a shard. With `even_out`, old ones may change shard too.
    pub fn assign_shards(&mut self, even_out: bool) {
        for node in self.open_nodes().collect::<Vec<_>>() {
            let mut load = Load::new(std::iter::repeat_n(1, self.layout.nodes[node].shards));
            let held = self.partitions.iter().enumerate();
            let held = held.filter_map(|(index, placed)| Some((index, placed.place_of(node)?)));
            // Leaders do the most work, so they are spread first and the followers fill the gaps.
            let (leaders, followers): (Vec<_>, Vec<_>) = held.partition(|&(_, place)| place == 0);
            for replicas in [leaders, followers] {
                self.fill(node, &replicas, &mut load);
                while even_out && self.shift_one(node, &replicas, &mut load) {}
            }
        }
    }

    /// `replicas` holds each one's partition and its place there.
    fn fill(&mut self, node: usize, replicas: &[(usize, usize)], load: &mut Load) {
        let mut replicas = replicas.to_vec();
        replicas.sort_by_key(|&(index, place)| self.partitions[index].replicas[place].shard.is_none());
        for (index, place) in replicas {
            let placed = &mut self.partitions[index];
            let shard = *placed.replicas[place].shard.get_or_insert_with(|| {
                let shards = 0..self.layout.nodes[node].shards;
                shards
                    .min_by_key(|&shard| (load.cost(shard), load.of_topic(shard, placed.topic)))
                    .unwrap_or(0)
            });
            load.add(shard, placed.topic, 1);
        }
    }

    /// Says whether a move was worth making.
    fn shift_one(&mut self, node: usize, replicas: &[(usize, usize)], load: &mut Load) -> bool {
        let to = (0..self.layout.nodes[node].shards).min_by_key(|&shard| load.cost(shard)).unwrap_or(0);
        let choices =
            replicas.iter().filter(|&&(index, _)| self.is_movable(index)).filter_map(|&(index, place)| {
                let placed = &self.partitions[index];
                let from = placed.replicas[place].shard.filter(|&from| load.relief(from) > load.cost(to))?;
                Some((load.relief(from), load.excess(from, to, placed.topic), from, index, place))
            });
        let Some((.., from, index, place)) = choices.max() else { return false };
        self.partitions[index].replicas[place].shard = Some(to);
        load.shift(from, to, self.partitions[index].topic);
        true
    }
}
