//! Opens a replica's log, and decides what to do about one that turns out to have lost records.

use std::cell::Cell;
use std::rc::Rc;

use super::replica::{PartitionKey, Replica};
use super::replica_manager::ReplicaManager;
use crate::config::TopicSettings;
use crate::metadata::{Image, Partition, Topic};
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::runtime::env::Env;
use crate::storage::journal::LogId;
use crate::storage::log::{
    InventoryEntry, Log, LogError, ReplacedDir, partition_dir, segment_bytes_in, set_aside,
};

impl<E: Env> ReplicaManager<E> {
    /// At the node's start, takes what its last run knew of the logs that are now this shard's.
    pub(in crate::broker) fn take_inventory(&self, image: &Image, all: &[InventoryEntry]) {
        let is_here = |held: &&InventoryEntry| {
            let partition =
                image.topic_by_id(held.topic_id).and_then(|it| it.partitions.get(held.partition as usize));
            partition.is_some_and(|it| it.broker_on(self.config.node_id) == self.broker_id)
        };
        self.storage.inventory.note_restart();
        all.iter().filter(is_here).for_each(|held| self.storage.inventory.insert(*held));
    }

    /// Whether nothing rests on this node's copy, and a leader can send it all again. A copy that once had every
    /// committed record is kept until the leader has opened its own, which may turn out to have lost even more.
    pub(in crate::broker) fn can_refill(&self, partition: &Partition) -> bool {
        let node = self.config.node_id;
        let was_complete = partition.last_known_elr.contains(&node) || partition.has_lost_log_on(node);
        partition.has_leader() && !partition.is_electable(node) && !was_complete
    }

    /// Makes a replica with its log. If the partition `may_have_been_open` on some shard since the node started, a
    /// journal may still have its entries. One that `is_lost` already is not looked at again, but copied afresh.
    pub(in crate::broker) async fn open_replica(
        &self,
        (topic, index): (&Topic, usize),
        settings: TopicSettings,
        may_have_been_open: bool,
        is_lost: bool,
    ) -> Rc<Replica<E>> {
        let name = &topic.name;
        let partition = &topic.partitions[index];
        let key = (topic.id, index as u32);
        let held = self.enter_in_inventory(key, partition);
        let replaced_dir = Cell::new(None);
        let opened =
            self.open_log((topic, index), settings, may_have_been_open, is_lost, &replaced_dir).await;
        let replica = Replica::new(key, self.broker_id, self.lease.clone(), opened.as_ref().ok().cloned());
        replica.health.replaced_dir.set(replaced_dir.take());
        match opened {
            // With no entry in the inventory, nothing shows whether the log had records.
            Ok(log) if log.is_new && held.is_none() && !may_have_been_open && was_led_alone(partition) => {
                tracing::error!(
                    "the directory of partition {name}-{index} is missing, so it starts empty; unless a power cut came \
                     before its first sync, records are lost"
                );
            }
            Ok(_) => {}
            Err(error) if error.is_damage() => {
                tracing::error!(
                    "{error}; this replica of {name}-{index} is offline, and its files are left as they are. If no \
                     other replica takes over, put the files back and restart the node, or run \
                     `raudal cluster accept-loss {name} {index}`"
                );
                let dir = partition_dir(&self.config.data_dir, name, index);
                replica.note_lost(&self.storage, segment_bytes_in::<E>(&dir).await);
            }
            Err(error) => {
                tracing::error!(
                    "{error}; partition {name}-{index} is offline, and its segments are left as they are"
                );
            }
        }
        replica
    }

    /// Gives the entry as it was. The controller's record of a loss counts too, should the inventory itself be gone.
    fn enter_in_inventory(&self, key: PartitionKey, partition: &Partition) -> Option<InventoryEntry> {
        let before = self.storage.inventory.get(key);
        let (topic_id, index) = key;
        let mut held = InventoryEntry {
            topic_id,
            partition: index,
            opened_in: partition.leader_epoch,
            ..before.unwrap_or_default()
        };
        let lost_here = partition.lost_logs.iter().filter(|lost| lost.node == self.config.node_id);
        lost_here.for_each(|lost| held.raise_end(lost.end));
        self.storage.inventory.insert(held);
        before
    }

    async fn open_log(
        &self,
        (topic, index): (&Topic, usize),
        settings: TopicSettings,
        may_have_been_open: bool,
        is_lost: bool,
        replaced_dir: &Cell<Option<ReplacedDir>>,
    ) -> Result<Rc<Log<E>>, LogError> {
        let partition = &topic.partitions[index];
        let first_id = LogId::first(topic.id, index as u32);
        let dir = partition_dir(&self.config.data_dir, &topic.name, index);
        let open = async || {
            let id = match may_have_been_open {
                true => self.storage.journal.void_entries_of(first_id).await?,
                false => first_id,
            };
            Log::open(&self.storage, dir.clone(), id, settings).await
        };
        let refill = async |why: String| {
            // The files go before their entry in the inventory, or after a crash they would pass for a whole log.
            let why = format!("will be copied from its leader again{why}");
            if partition.has_just_accepted_loss() {
                // These files may hold records that the leader lacks, so only the operator may remove them.
                set_aside::<E>(&dir, &why).await?;
            } else {
                tracing::warn!("{} {why}", dir.display());
                replaced_dir.set(ReplacedDir::take::<E>(&dir).await?);
            }
            self.storage.inventory.update(first_id.key(), InventoryEntry::clear);
            self.storage.inventory.store::<E>().await?;
            open().await
        };
        if is_lost {
            return refill(String::new()).await;
        }
        match open().await {
            Err(error) if error.is_damage() && self.can_refill(partition) => {
                refill(format!(", since {error}")).await
            }
            // It may date from an earlier assignment, and tombstones have not waited for it since.
            Ok(log)
                if settings.compacts
                    && !log.is_new
                    && partition.is_new_replica_catching_up(self.config.node_id)
                    && self.can_refill(partition) =>
            {
                log.restart_at(Offset(0)).await
            }
            opened => opened,
        }
    }
}

fn was_led_alone(partition: &Partition) -> bool {
    partition.replicas.len() == 1 && partition.has_leader() && partition.leader_epoch > LeaderEpoch(0)
}
