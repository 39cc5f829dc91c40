//! Remembers which data directory holds each of a node's replicas, and chooses one for a replica that is new or must
//! move.

use std::collections::BTreeMap;

use super::{DataDir, DataDirs, DirIndex};
use crate::config::DirUsage;
use crate::protocol::ids::{PartitionIndex, TopicIdPartition};
use crate::runtime::env::Space;
use crate::storage::log::reserve_of;

/// The most replicas that are not on the node yet, and for which AlterReplicaLogDirs has named a directory.
const MAX_PREFERENCES: usize = 10_000;
/// A disk is short of space once it has less than this many times its reserve free. Replicas leave it from then on, so
/// that its producers need never be refused.
const RESERVES_KEPT_FREE: u64 = 2;

/// Where a replica's files are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    In(DirIndex),
    /// They are in a directory that was offline, replaced or not configured when the node started.
    Absent,
}

#[derive(Clone, Copy, Default)]
struct DirLoad {
    replicas: u64,
    space: Option<Space>,
}

/// A replica's move to another directory, which has been asked for and has not ended.
#[derive(Clone, Copy)]
struct Move {
    to: DirIndex,
    size_bytes: u64,
}

/// The directory of each replica of the node, and the moves between directories.
pub struct Placement {
    /// The home of a replica that `homes` does not list. With this, a node with one directory needs no entries.
    default_home: Option<Home>,
    homes: BTreeMap<TopicIdPartition, Home>,
    moves: BTreeMap<TopicIdPartition, Move>,
    preferences: BTreeMap<(String, PartitionIndex), DirIndex>,
    loads: Vec<DirLoad>,
    configured_reserve_bytes: u64,
}

impl Placement {
    pub(super) fn new(dir_count: usize, has_several: bool, configured_reserve_bytes: u64) -> Self {
        Self {
            default_home: (!has_several).then_some(Home::In(DirIndex(0))),
            homes: BTreeMap::new(),
            moves: BTreeMap::new(),
            preferences: BTreeMap::new(),
            loads: vec![DirLoad::default(); dir_count],
            configured_reserve_bytes,
        }
    }

    /// Returns where a replica's files are, or `None` if it has not been placed yet.
    pub fn home(&self, key: TopicIdPartition) -> Option<Home> {
        self.homes.get(&key).copied().or(self.default_home)
    }

    /// Records where a replica's files are. A move to that directory is thereby over.
    pub fn set_home(&mut self, key: TopicIdPartition, home: Home) {
        self.remove_home(key);
        if self.move_of(key).map(Home::In) == Some(home) {
            self.cancel_move(key);
        }
        if Some(home) != self.default_home {
            self.homes.insert(key, home);
            if let Home::In(dir) = home {
                self.loads[dir.0].replicas += 1;
            }
        }
    }

    fn remove_home(&mut self, key: TopicIdPartition) {
        if let Some(Home::In(dir)) = self.homes.remove(&key) {
            self.loads[dir.0].replicas -= 1;
        }
    }

    /// Forgets a replica that has left the node.
    pub fn forget(&mut self, key: TopicIdPartition) {
        self.remove_home(key);
        self.cancel_move(key);
    }

    /// Asks the replica's shard to move it, in place of any earlier move. Its size counts against the room in `to`.
    pub fn request_move(&mut self, key: TopicIdPartition, to: DirIndex, size_bytes: u64) {
        self.moves.insert(key, Move { to, size_bytes });
    }

    pub fn cancel_move(&mut self, key: TopicIdPartition) {
        self.moves.remove(&key);
    }

    /// Returns the directory to which a replica is moving.
    pub fn move_of(&self, key: TopicIdPartition) -> Option<DirIndex> {
        self.moves.get(&key).map(|planned| planned.to)
    }

    /// Returns each replica that is moving, with its destination.
    pub fn moves(&self) -> Vec<(TopicIdPartition, DirIndex)> {
        self.moves
            .iter()
            .map(|(key, planned)| (*key, planned.to))
            .collect()
    }

    /// Names the directory for a replica that may be assigned to the node later.
    pub fn prefer(&mut self, topic: &str, index: PartitionIndex, dir: DirIndex) {
        if self.preferences.len() >= MAX_PREFERENCES {
            self.preferences.pop_first();
        }
        self.preferences.insert((topic.to_owned(), index), dir);
    }

    pub fn preference(&self, topic: &str, index: PartitionIndex) -> Option<DirIndex> {
        self.preferences.get(&(topic.to_owned(), index)).copied()
    }

    pub fn take_preference(&mut self, topic: &str, index: PartitionIndex) -> Option<DirIndex> {
        self.preferences.remove(&(topic.to_owned(), index))
    }

    pub fn note_space(&mut self, dir: DirIndex, space: Space) {
        self.loads[dir.0].space = Some(space);
    }

    /// Returns the last measurement of a directory's file system.
    pub fn space(&self, dir: DirIndex) -> Option<Space> {
        self.loads[dir.0].space
    }

    /// Returns how many bytes a directory may take before it is short of space.
    fn room_bytes(&self, dir: DirIndex) -> u64 {
        self.space(dir).map_or(0, |space| {
            let kept_bytes = RESERVES_KEPT_FREE * reserve_of(space, self.configured_reserve_bytes);
            space.free_bytes.saturating_sub(kept_bytes)
        })
    }

    pub fn is_short_of_space(&self, dir: DirIndex) -> bool {
        self.space(dir).is_some() && self.room_bytes(dir) == 0
    }
}

impl DataDirs {
    /// Returns the directory that holds a replica, if that is online.
    pub fn online_home(&self, key: TopicIdPartition) -> Option<&DataDir> {
        match self.placement().home(key)? {
            Home::In(dir) => Some(self.get(dir)).filter(|dir| dir.is_online()),
            Home::Absent => None,
        }
    }

    /// Returns whether a replica has files in a directory that is not online.
    pub fn is_home_gone(&self, key: TopicIdPartition) -> bool {
        let is_placed = self.placement().home(key).is_some();
        is_placed && self.online_home(key).is_none()
    }

    /// Chooses and records the directory of a replica that starts empty. Returns `None` if no directory is online.
    ///
    /// It is the one that AlterReplicaLogDirs has named, or else the one with the most room for each replica. The room
    /// alone would put all the partitions of a new topic on one disk, since they take no space yet.
    pub fn place(&self, key: TopicIdPartition, topic: &str) -> Option<&DataDir> {
        let mut placement = self.placement();
        let preferred = placement.take_preference(topic, key.index);
        let chosen = self.online().max_by_key(|dir| {
            let load = placement.loads[dir.index.0];
            (
                Some(dir.index) == preferred,
                dir.usage == DirUsage::Open,
                placement.room_bytes(dir.index) / (load.replicas + 1),
                load.space.map(|space| space.free_bytes),
            )
        })?;
        placement.set_home(key, Home::In(chosen.index));
        Some(chosen)
    }

    /// Returns the open directory other than `from` that will have the most room once all moves have ended, and that
    /// room in bytes. Returns `None` if none will have any.
    pub fn roomiest_besides(&self, from: DirIndex) -> Option<(DirIndex, u64)> {
        let placement = self.placement();
        let others = self
            .online()
            .filter(|dir| dir.index != from && dir.usage == DirUsage::Open);
        let rooms = others.map(|dir| {
            let incoming = placement.moves.values().filter(|planned| planned.to == dir.index);
            let incoming_bytes = incoming.map(|planned| planned.size_bytes).sum();
            (
                dir.index,
                placement.room_bytes(dir.index).saturating_sub(incoming_bytes),
            )
        });
        rooms
            .filter(|(_, room_bytes)| *room_bytes > 0)
            .max_by_key(|(_, room_bytes)| *room_bytes)
    }

    /// Returns the space of the online directory that has the smallest share free.
    pub fn fullest_space(&self) -> Option<Space> {
        let placement = self.placement();
        let free_share = |space: &Space| space.free_bytes as f64 / space.total_bytes.max(1) as f64;
        self.online()
            .filter_map(|dir| placement.space(dir.index))
            .min_by(|left, right| free_share(left).total_cmp(&free_share(right)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{LogDirConfig, NodeConfig};
    use crate::protocol::ids::Uuid;

    const GIB: u64 = 1 << 30;

    /// Returns directories on disks of 1,000 GiB, with this many GiB free. The default reserve is 1 GiB.
    fn dirs_with(free_gib: [u64; 3]) -> DataDirs {
        let dirs = DataDirs::new(&NodeConfig {
            data_dir: "/a".into(),
            log_dirs: ["/a", "/b", "/c"].map(LogDirConfig::new).into(),
            ..NodeConfig::default()
        });
        for (index, free_gib) in free_gib.into_iter().enumerate() {
            let space = Space {
                free_bytes: free_gib * GIB,
                total_bytes: 1000 * GIB,
            };
            dirs.placement().note_space(DirIndex(index), space);
        }
        dirs
    }

    fn key(index: i32) -> TopicIdPartition {
        TopicIdPartition {
            topic_id: Uuid([1; 16]),
            index: PartitionIndex(index),
        }
    }

    fn counts_after_placing(dirs: &DataDirs, replicas: i32) -> [usize; 3] {
        let mut counts = [0; 3];
        (0..replicas).for_each(|index| counts[dirs.place(key(index), "topic").unwrap().index.0] += 1);
        counts
    }

    #[test]
    fn new_replicas_are_spread_in_proportion_to_the_room() {
        assert_eq!(counts_after_placing(&dirs_with([500, 500, 500]), 9), [3, 3, 3]);
        assert_eq!(counts_after_placing(&dirs_with([302, 102, 1]), 8), [6, 2, 0]);
        let dirs = dirs_with([900, 100, 100]);
        dirs.get(DirIndex(0)).fail("a test");
        assert_eq!(counts_after_placing(&dirs, 4), [0, 2, 2]);
    }

    #[test]
    fn a_move_uses_up_room_before_it_has_copied_anything() {
        let dirs = dirs_with([1, 12, 7]);
        assert!(dirs.placement().is_short_of_space(DirIndex(0)));
        assert_eq!(dirs.roomiest_besides(DirIndex(0)), Some((DirIndex(1), 10 * GIB)));
        dirs.placement().request_move(key(0), DirIndex(1), 8 * GIB);
        assert_eq!(dirs.roomiest_besides(DirIndex(0)), Some((DirIndex(2), 5 * GIB)));
    }
}
