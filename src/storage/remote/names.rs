//! The names of a partition's objects.

use std::fmt;

use crate::protocol::ids::{LeaderEpoch, Offset, TopicIdPartition, Uuid};
use crate::protocol::wire::structs;

structs! {
    /// Makes an object's name unique, so that no object is ever overwritten, and says who wrote the object.
    #[derive(Copy, Eq, Hash)]
    ObjectId {
        /// The number of the manifest that was to name the object first. A partition's manifests count from 1.
        sequence: u64,
        /// The epoch of the leader that wrote the object.
        leader_epoch: LeaderEpoch,
        random: u64,
    }
}

/// What an object holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ObjectKind {
    /// A remote segment's batches, as in a local `.log` file.
    Log,
    /// A remote segment's [`super::SegmentIndex`].
    Index,
    /// A [`super::Page`] of a manifest.
    Page,
    /// A [`super::Manifest`].
    Manifest,
}

impl ObjectKind {
    const ALL: [Self; 4] = [Self::Log, Self::Index, Self::Page, Self::Manifest];

    fn extension(self) -> &'static str {
        match self {
            Self::Log => "log",
            Self::Index => "index",
            Self::Page => "page",
            Self::Manifest => "manifest",
        }
    }
}

/// An object's name within its partition's directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ObjectName {
    /// The first offset that the object covers.
    pub base: Offset,
    /// The offset after the last one that the object covers.
    pub end: Offset,
    pub id: ObjectId,
    pub kind: ObjectKind,
}

impl ObjectName {
    /// Returns the whole name that the object has in the directory `dir`.
    pub fn in_dir(&self, dir: &str) -> String {
        format!("{dir}/{self}")
    }

    /// Parses a name without its directory. Returns `None` for a name that `Display` does not write.
    pub fn parse(text: &str) -> Option<Self> {
        let (stem, extension) = text.split_once('.')?;
        let mut parts = stem.split('-');
        let name = Self {
            base: Offset(parts.next()?.parse().ok()?),
            end: Offset(parts.next()?.parse().ok()?),
            id: ObjectId {
                sequence: parts.next()?.parse().ok()?,
                leader_epoch: LeaderEpoch(parts.next()?.parse().ok()?),
                random: u64::from_str_radix(parts.next()?, 16).ok()?,
            },
            kind: (ObjectKind::ALL.into_iter()).find(|kind| kind.extension() == extension)?,
        };
        (name.to_string() == text).then_some(name)
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { base, end, id, kind } = self;
        write!(
            f,
            "{:020}-{:020}-{}-{}-{:016x}.{}",
            base.0,
            end.0,
            id.sequence,
            id.leader_epoch,
            id.random,
            kind.extension()
        )
    }
}

/// Returns the directory that holds all objects of a tiered topic.
pub fn topic_dir(topic_id: Uuid) -> String {
    format!("topics/{topic_id}")
}

/// Returns the directory that holds all objects of a tiered partition.
pub fn partition_dir(key: TopicIdPartition) -> String {
    format!("{}/{}", topic_dir(key.topic_id), key.index)
}
