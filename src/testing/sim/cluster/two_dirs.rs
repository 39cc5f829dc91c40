//! Gives each node a second data directory, and moves replicas between the two while the usual faults go on.

use std::path::PathBuf;
use std::rc::Rc;

use super::client::Connection;
use super::{Cluster, SimHost, draw, milestones, pick, sleep_ms, world};
use crate::config::{LogDirConfig, NodeConfig};
use crate::protocol::ids::{BrokerId, NodeId, ShardId};
use crate::protocol::wire::{AlterReplicaLogDirsRequest, DestinationDir, TopicForDir};
use crate::testing::sim::LogEnds;

impl SimHost {
    /// Returns the second data directory. It lies inside the first, so that a power cut or a rollback covers both.
    pub(super) fn second_dir(self) -> PathBuf {
        self.dir().join("second")
    }

    /// Puts an empty disk in the place of the second directory, while the node is stopped.
    pub(super) fn replace_second_disk(self) {
        milestones::record("disk replaced", self);
        world(|world| {
            world.files.create_durably(&self.second_dir());
            world.damaged_hosts.push(self);
        });
        LogEnds::forget_under(&self.dir());
    }
}

pub fn add_second_dir(config: &mut NodeConfig, host: SimHost) {
    config.log_dirs = [host.dir(), host.second_dir()].map(LogDirConfig::new).into();
    config.open_files_per_shard *= 2;
    config.settings.dir_move_throttle_bytes = pick(&[20_000, 1 << 30]);
}

/// Creates a node's directories if they are missing, as the start of the process does.
pub fn create_dirs(config: &NodeConfig) {
    for dir in &config.log_dirs {
        world(|world| {
            if world.files.find(&dir.path).is_err() {
                world.files.create_durably(&dir.path);
            }
        });
    }
}

impl Cluster {
    /// Asks random shards to move random replicas until the faults end. Many of these requests are refused.
    pub(super) async fn run_dir_moves(self: Rc<Self>) {
        while !self.is_healed.get() {
            sleep_ms(0..300).await;
            let host = pick(&self.nodes).host;
            let partition = pick(&self.scenario.all_partitions());
            let (topic, index) = pick(&[
                (partition.topic, partition.index),
                (partition.topic, partition.index),
                (crate::metadata::OFFSETS_TOPIC, 0),
                (crate::metadata::TRANSACTIONS_TOPIC, 0),
            ]);
            let request = AlterReplicaLogDirsRequest {
                dirs: vec![DestinationDir {
                    path: pick(&[host.dir(), host.second_dir()]).display().to_string(),
                    topics: vec![TopicForDir {
                        name: topic.to_owned(),
                        partitions: vec![index],
                    }],
                }],
            };
            let broker = BrokerId::of(NodeId(host.0), ShardId(draw(0..2) as u16));
            if let Some(mut connection) = Connection::open(broker).await {
                connection.call(&request).await;
            }
        }
    }
}
