//! Further data directories for a node, and the requests about them.

use std::path::{Path, PathBuf};

use raudal::protocol::wire::*;
use tempfile::TempDir;

use super::{Cluster, Connection, Node, OK, Topic, temp_dir, wait_for};

/// A data directory besides the one that every test node has.
pub struct ExtraDir {
    pub path: PathBuf,
    _parent: TempDir,
}

impl Default for ExtraDir {
    fn default() -> Self {
        let parent = temp_dir();
        Self {
            path: parent.path().canonicalize().unwrap().join("disk"),
            _parent: parent,
        }
    }
}

impl ExtraDir {
    pub fn flag(&self) -> [&str; 2] {
        ["--data-dir", self.path.to_str().unwrap()]
    }

    /// Makes the directory disappear, as if its disk had been pulled out.
    pub fn pull_out(&self) {
        std::fs::rename(&self.path, self.path.with_extension("out")).unwrap();
    }

    pub fn put_back(&self) {
        std::fs::rename(self.path.with_extension("out"), &self.path).unwrap();
    }
}

/// Returns the names in a data directory that start with the topic's name.
pub fn names_of(topic: &Topic, data_dir: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(data_dir).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.filter(|name| name.starts_with(&topic.name)).collect()
}

impl Connection {
    /// Returns this broker's current and future replicas of a topic, each with its directory.
    pub fn replicas_in_dirs(&mut self, topic: &Topic) -> Vec<(PathBuf, SizedPartition)> {
        let mut replicas = Vec::new();
        for dir in self.call(&DescribeLogDirsRequest::default()).results {
            let topics = dir.topics.into_iter().filter(|found| found.name == topic.name);
            let partitions = topics.flat_map(|found| found.partitions);
            replicas.extend(partitions.map(|partition| (PathBuf::from(&dir.log_dir), partition)));
        }
        replicas
    }

    /// Calls AlterReplicaLogDirs for partition 0.
    pub fn alter_dir(&mut self, topic: &Topic, dir: &Path) -> ErrorCode {
        self.call(&topic.dir_request(0, dir)).results[0].partitions[0].error_code
    }
}

impl Node {
    /// Returns the first data directory as the node reports it.
    pub fn first_dir(&self) -> PathBuf {
        self.dir().canonicalize().unwrap()
    }

    /// Makes every store of the first shard's inventory fail before its rename, as on a full disk. Removing the returned
    /// directory ends that.
    pub fn block_inventory(&self) -> PathBuf {
        let blocker = self.dir().join("metadata/inventory-0.tmp");
        wait_for("the inventory's temporary name to be free", || {
            std::fs::create_dir(&blocker).ok()
        });
        blocker
    }

    /// Waits until the first shard has its only replica of the topic in `dir`, and no future one.
    #[track_caller]
    pub fn wait_until_in(&self, topic: &Topic, dir: &Path) {
        wait_for(&format!("the replica to be in {}", dir.display()), || {
            let replicas = self.connect().replicas_in_dirs(topic);
            matches!(&replicas[..], [(found, replica)] if found == dir && !replica.is_future_key)
                .then_some(())
        });
    }

    /// Moves the first shard's replica of partition 0, and waits until that is done.
    #[track_caller]
    pub fn move_to(&self, topic: &Topic, dir: &Path) {
        wait_for("the move to be accepted", || {
            (self.connect().alter_dir(topic, dir) == OK).then_some(())
        });
        self.wait_until_in(topic, dir);
    }

    /// Waits until the first shard serves partition 0, and returns its values.
    #[track_caller]
    pub fn values_once_online(&self, topic: &Topic) -> Vec<String> {
        let mut partition = self.connect().for_partition(topic, 0);
        wait_for("the partition to be online", || {
            (partition.list(special_timestamp::LATEST).error_code == OK).then_some(())
        });
        super::values(&partition.read_all())
    }
}

impl Cluster {
    /// Starts three nodes of one shard, each with one of `extras` as its second data directory.
    pub fn of_three_with(extras: &[ExtraDir; 3]) -> Self {
        let mut cluster = Self::unstarted(1, &[]);
        (1..)
            .zip(extras)
            .for_each(|(id, extra)| cluster.launch_with(id, extra));
        cluster.wait_until_ready(&[1, 2, 3]);
        cluster
    }

    pub fn launch_with(&mut self, id: i32, extra: &ExtraDir) {
        let shared_flags = self.args.len();
        self.args.extend(extra.flag().map(String::from));
        self.launch(id);
        self.args.truncate(shared_flags);
    }

    pub fn start_with(&mut self, id: i32, extra: &ExtraDir) {
        self.launch_with(id, extra);
        self.wait_until_ready(&[id]);
    }
}
