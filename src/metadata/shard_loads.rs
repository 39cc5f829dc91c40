//! Counts the replicas on each shard, so that placing a new partition need not visit the existing ones.

use imbl::OrdMap;

use super::Partition;
use crate::protocol::ids::BrokerId;

/// The replicas that one shard will have once the reassignments in progress have finished.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ShardLoad {
    /// The number of partitions whose preferred leader is this shard.
    pub leaders: usize,
    /// The number of replicas on this shard, including those that `leaders` counts.
    pub replicas: usize,
}

/// The load of each shard that has a replica.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ShardLoads(OrdMap<BrokerId, ShardLoad>);

impl ShardLoads {
    pub fn of(&self, broker: BrokerId) -> ShardLoad {
        self.0.get(&broker).copied().unwrap_or_default()
    }

    pub(super) fn add(&mut self, partition: &Partition) {
        for (position, replica) in partition.target_replicas().enumerate() {
            let load = self.0.entry(replica.broker()).or_default();
            load.replicas += 1;
            load.leaders += usize::from(position == 0);
        }
    }

    /// Undoes [`Self::add`] for the same state of the partition.
    pub(super) fn remove(&mut self, partition: &Partition) {
        for (position, replica) in partition.target_replicas().enumerate() {
            let load = &mut self.0[&replica.broker()];
            load.replicas -= 1;
            load.leaders -= usize::from(position == 0);
            if load.replicas == 0 {
                self.0.remove(&replica.broker());
            }
        }
    }
}
