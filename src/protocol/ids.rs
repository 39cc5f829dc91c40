//! Gives each kind of identifier and counter its own type, so that the compiler catches a mix-up.

use std::fmt;
use std::ops::{Add, Sub};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::wire::structs;

/// Declares a wrapper type around each integer, which prints as that integer.
macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

numbers! {
    /// A record's position in its partition.
    Offset(i64);
    /// A partition's leader epoch, which rises with each change of leader.
    LeaderEpoch(i32);
    /// The id under which clients see one shard of one node. Each shard is advertised as a broker of its own.
    BrokerId(i32);
    /// The id of a node, which is one process of a cluster.
    NodeId(u16);
    /// The number of a shard within its node. A shard is one thread, pinned to a core.
    ShardId(u16);
    /// The id of an idempotent or transactional producer.
    ProducerId(i64);
    /// A partition's number within its topic. Kafka's messages carry it as a plain `i32`, which may be negative.
    PartitionIndex(i32);
    /// A random number that a node draws at each start, which tells its runs apart.
    NodeEpoch(u64);
    /// A node's id in the metadata quorum. See [`NodeId::raft_id`].
    RaftId(u64);
}

structs! {
    /// Identifies a partition. A topic that is deleted and created again has a new id, so its partitions are never
    /// mistaken for those of the deleted topic.
    #[derive(Copy, Eq, PartialOrd, Ord, Hash)]
    TopicIdPartition { topic_id: Uuid, index: PartitionIndex }
}

/// A producer id and one of its epochs. A later epoch fences the earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerIdAndEpoch {
    pub id: ProducerId,
    pub epoch: i16,
}

impl ProducerIdAndEpoch {
    pub const NONE: Self = Self::new(ProducerId::NONE, -1);

    pub const fn new(id: ProducerId, epoch: i16) -> Self {
        Self { id, epoch }
    }
}

impl PartitionIndex {
    /// Returns the index of the partition at `position` in a topic's list. A position that is too large for Kafka's
    /// protocol gives the largest index, which no topic has.
    #[inline]
    pub fn at(position: usize) -> Self {
        Self(position.try_into().unwrap_or(i32::MAX))
    }

    /// Returns the partition's position in a topic's list. A negative index gives a position beyond any list, so a
    /// lookup finds nothing.
    #[inline]
    pub fn position(self) -> usize {
        self.0 as usize
    }

    /// Pairs each of `items` with a partition index, counting from 0. `items` must be in the order of a topic's
    /// partitions.
    pub fn enumerate<T>(items: impl IntoIterator<Item = T>) -> impl Iterator<Item = (Self, T)> {
        (0..).map(Self).zip(items)
    }
}

impl NodeEpoch {
    /// The value for an unknown epoch, which no node draws.
    pub const NONE: Self = Self(0);
}

impl RaftId {
    /// Returns the node id, which is in the low 16 bits.
    pub fn node(self) -> NodeId {
        NodeId(self.0 as u16)
    }
}

impl Offset {
    pub const NONE: Self = Self(-1);
}

// Offsets come from the network and the disk, so their arithmetic saturates and never panics.
impl Add<i64> for Offset {
    type Output = Self;

    fn add(self, records: i64) -> Self {
        Self(self.0.saturating_add(records))
    }
}

impl Sub for Offset {
    type Output = i64;

    fn sub(self, earlier: Self) -> i64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl LeaderEpoch {
    pub const NONE: Self = Self(-1);

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl ProducerId {
    pub const NONE: Self = Self(-1);
}

impl NodeId {
    pub const MAX: Self = Self(999);
    pub const NONE: Self = Self(u16::MAX);

    /// Returns the node's id in the metadata quorum: 48 bits of its data directory's id, followed by the 16-bit node
    /// id. A node whose disk was wiped has a new directory id, so Raft does not mistake it for the voter that it was.
    /// Raft reserves the id 0. The result is never 0, because its top bit is the variant bit that [`Uuid::generate`]
    /// sets.
    pub fn raft_id(self, directory_id: Uuid) -> RaftId {
        let directory_bits = u128::from_be_bytes(directory_id.0) as u64 & !0xffff;
        RaftId(directory_bits | u64::from(self.0))
    }
}

impl BrokerId {
    pub const NONE: Self = Self(-1);
    const IDS_PER_SHARD: i32 = NodeId::MAX.0 as i32 + 1;

    /// Returns the broker id of a shard: the node id plus 1000 times the shard's number.
    pub fn of(node: NodeId, shard: ShardId) -> Self {
        Self(i32::from(node.0) + Self::IDS_PER_SHARD * i32::from(shard.0))
    }

    /// Returns the node and shard that this id stands for, or `None` if it is negative or too large.
    pub fn split(self) -> Option<(NodeId, ShardId)> {
        let node = u16::try_from(self.0 % Self::IDS_PER_SHARD).ok()?;
        let shard = u16::try_from(self.0 / Self::IDS_PER_SHARD).ok()?;
        Some((NodeId(node), ShardId(shard)))
    }
}

/// The id of a topic, a cluster or a data directory. It prints as Kafka prints it, in URL-safe base64.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Uuid(pub [u8; 16]);

impl Uuid {
    pub const NONE: Self = Self([0; 16]);

    /// Generates a random (version 4) UUID. Its first bit is cleared so that it never prints with a leading dash, which
    /// command-line tools would take for a flag.
    pub fn generate(mut random: impl FnMut() -> u64) -> Self {
        let mut bytes = (u128::from(random()) << 64 | u128::from(random())).to_be_bytes();
        bytes[0] &= 0x7f;
        // These two bytes hold the version and the variant.
        bytes[6] = bytes[6] & 0x0f | 0x40;
        bytes[8] = bytes[8] & 0x3f | 0x80;
        Self(bytes)
    }

    /// Parses the base64 form that `Display` prints.
    pub fn parse(text: &str) -> Option<Self> {
        URL_SAFE_NO_PAD.decode(text).ok()?.try_into().ok().map(Self)
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&URL_SAFE_NO_PAD.encode(self.0))
    }
}

impl fmt::Debug for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broker_id_names_its_node_and_shard() {
        assert_eq!(BrokerId::of(NodeId(1), ShardId(1)), BrokerId(1001));
        assert_eq!(BrokerId(3999).split(), Some((NodeId(999), ShardId(3))));
        assert_eq!(BrokerId(-1).split(), None);
        assert_eq!(BrokerId(-1000).split(), None);
        assert_eq!(BrokerId(i32::MAX).split(), None);
    }

    #[test]
    fn a_uuid_survives_printing_and_never_looks_like_a_flag() {
        let id = Uuid::generate(|| 0xf8f8_f8f8_f8f8_f8f8);
        assert!(!id.to_string().starts_with('-'));
        assert_eq!(Uuid::parse(&id.to_string()), Some(id));
        assert_eq!(Uuid::parse("short"), None);
    }
}
