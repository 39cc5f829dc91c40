//! The identifiers and counters that must never be mixed up, each as its own type.

use std::fmt;
use std::ops::{Add, Sub};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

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
    /// A record's place in its partition.
    Offset(i64);
    /// Counts a partition's changes of leader.
    LeaderEpoch(i32);
    /// What clients call one shard of one node.
    BrokerId(i32);
    /// One process of a cluster.
    NodeId(u16);
    /// One pinned executor of a node.
    ShardId(u16);
    /// An idempotent producer.
    ProducerId(i64);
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

    /// The node id under some of its directory's id, so that a wiped node is a new voter. It is never 0,
    /// since the id's variant bit is set.
    pub fn raft_id(self, directory_id: Uuid) -> u64 {
        u128::from_be_bytes(directory_id.0) as u64 & !0xffff | u64::from(self.0)
    }

    pub fn of_raft_id(raft_id: u64) -> Self {
        Self(raft_id as u16)
    }
}

impl BrokerId {
    pub const NONE: Self = Self(-1);
    const PER_SHARD: i32 = NodeId::MAX.0 as i32 + 1;

    pub fn of(node: NodeId, shard: ShardId) -> Self {
        Self(i32::from(node.0) + Self::PER_SHARD * i32::from(shard.0))
    }

    /// The node and shard that this id stands for, if it can stand for any.
    pub fn split(self) -> Option<(NodeId, ShardId)> {
        let node = u16::try_from(self.0 % Self::PER_SHARD).ok()?;
        let shard = u16::try_from(self.0 / Self::PER_SHARD).ok()?;
        Some((NodeId(node), ShardId(shard)))
    }
}

/// The id of a topic, a cluster or a data directory. It prints as Kafka prints it, in URL-safe base64.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Uuid(pub [u8; 16]);

impl Uuid {
    pub const NONE: Self = Self([0; 16]);

    /// Draws a version 4 id that does not print with a leading dash, which tools would take for a flag.
    pub fn generate(mut random: impl FnMut() -> u64) -> Self {
        let mut bytes = (u128::from(random()) << 64 | u128::from(random())).to_be_bytes();
        bytes[0] &= 0x7f;
        bytes[6] = bytes[6] & 0x0f | 0x40;
        bytes[8] = bytes[8] & 0x3f | 0x80;
        Self(bytes)
    }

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
