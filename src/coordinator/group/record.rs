//! The records of `__consumer_offsets`, in Kafka's format. A key starts with its type, and a value with its version.

use std::sync::Arc;

use bytes::Bytes;

use crate::metadata::Image;
use crate::protocol::ids::{LeaderEpoch, Offset, PartitionIndex, TopicIdPartition, Uuid};
use crate::protocol::wire::{DecodeError, GroupProtocol, Reader, TopicPartitions, Wire, Writer, structs};

structs! {
    /// A committed offset. This is Kafka's `OffsetCommitValue`.
    CommittedOffset {
        offset: Offset,
        leader_epoch: LeaderEpoch [3..] = LeaderEpoch::NONE,
        metadata: String,
        commit_ms: i64,
        /// The expiry time, or -1 for the broker's retention. Only OffsetCommit versions 2 to 4 can choose one.
        expire_ms: i64 [1..=1] = -1,
    } + {
        0 => topic_id: Uuid [4..],
    }

    /// A whole classic group. This is Kafka's `GroupMetadataValue`.
    StoredClassicGroup {
        protocol_type: String,
        generation: i32,
        protocol: Option<String>,
        leader: Option<String>,
        /// The time of the group's last change of state.
        state_changed_ms: i64 [2..] = -1,
        members: Vec<StoredClassicMember>,
    }
    StoredClassicMember {
        member_id: String,
        instance_id: Option<String> [3..],
        client_id: String,
        client_host: String,
        rebalance_timeout_ms: i32 [1..] = -1,
        session_timeout_ms: i32,
        subscription: Bytes,
        assignment: Bytes,
    }

    /// A consumer group's epoch, with a hash of the subscribed topics and their partition counts in that epoch.
    GroupEpoch { epoch: i32 } + { 0 => metadata_hash: i64 [0..] }
    /// The identity and subscription that a member of a consumer group has sent.
    MemberMetadata {
        instance_id: Option<String>,
        rack_id: Option<String>,
        client_id: String,
        client_host: String,
        topics: Vec<String>,
        regex: Option<String>,
        rebalance_timeout_ms: i32 = -1,
        assignor: Option<String>,
    } + {
        /// The classic protocol's details, or null for a consumer-protocol member. Kafka's default for this tag is an
        /// empty structure, so the null must be written explicitly.
        0 => classic: TaggedOption<ClassicMemberMetadata> [0..] = TaggedOption(Some(ClassicMemberMetadata::default())),
    }
    /// The extra metadata of a classic member in a consumer group.
    ClassicMemberMetadata { session_timeout_ms: i32, protocols: Vec<GroupProtocol> }
    /// The group epoch for which the target assignment was computed.
    TargetEpoch { epoch: i32 } + { 0 => timestamp_ms: i64 [0..] }
    /// The partitions that the assignor wants one member to own.
    TargetAssignment { topics: Vec<TopicPartitions> }
    /// One member's epoch and the partitions that it owns now. `state` is a `MemberState`.
    CurrentAssignment {
        epoch: i32,
        previous_epoch: i32,
        state: i8,
        assigned: Vec<OwnedPartitions>,
        revoking: Vec<OwnedPartitions>,
    }
    /// The partitions of one topic that a member owns.
    OwnedPartitions { topic_id: Uuid, partitions: Vec<i32> } + {
        /// For each of the partitions, the member epoch in which it was assigned.
        0 => assignment_epochs: Option<Vec<i32>> [0..],
    }
    /// The topics that a subscribed regular expression matches.
    ResolvedRegex { topics: Vec<String>, version: i64, timestamp_ms: i64 }

    /// A share group's epoch. Raudal has no use for the hash, and writes 0.
    ShareGroupEpoch { epoch: i32, metadata_hash: i64 }
    /// The identity and subscription that a member of a share group has sent.
    ShareMemberMetadata { rack_id: Option<String>, client_id: String, client_host: String, topics: Vec<String> }
    /// The epoch of a share group's member, and the partitions that it reads. `state` is always 0, for stable.
    ShareAssignment { epoch: i32, previous_epoch: i32, state: i8, assigned: Vec<TopicPartitions> }
    /// The partitions of one topic whose leaders hold state of a share group. This record is Raudal's own.
    StoredShareTopic { state_epoch: i64, first_partition_count: i32, partitions: Vec<StoredSharePartition> }
    /// `status` is 0 if the leader must create the state with `start_offset`, 1 if it has, and 2 if it must delete it.
    StoredSharePartition { index: PartitionIndex, status: i8, start_offset: Offset }
}

/// A nullable structure in a tagged field. Kafka encodes its null as the byte 0, and not as the usual -1.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TaggedOption<T>(pub Option<T>);

impl<T: Wire> Wire for TaggedOption<T> {
    fn read(&mut self, from: &mut Reader<'_>) -> Result<(), DecodeError> {
        let is_present = from.value::<bool>()?;
        self.0 = if is_present { Some(from.value()?) } else { None };
        Ok(())
    }

    fn write(&self, to: &mut Writer<'_>) {
        self.0.is_some().write(to);
        if let Some(value) = &self.0 {
            value.write(to);
        }
    }
}

#[cfg(any(test, fuzzing))]
impl<T: crate::protocol::wire::sample::Sample> crate::protocol::wire::sample::Sample for TaggedOption<T> {
    fn sample(source: &mut crate::protocol::wire::sample::Source) -> Self {
        Self(source.draw())
    }

    fn fields(&self, frame: &[u8]) -> serde_json::Value {
        self.0.fields(frame)
    }
}

/// The change that a record makes to its group. Each variant holds the parts of the key that follow the group id, and
/// then the value, which is `None` for a tombstone.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// A committed offset, keyed by topic name and partition index.
    Offset(String, PartitionIndex, Option<CommittedOffset>),
    /// A whole classic group. The next six variants belong to consumer groups.
    Classic(Option<StoredClassicGroup>),
    Epoch(Option<GroupEpoch>),
    /// A member's metadata, keyed by member id.
    MemberMetadata(String, Option<MemberMetadata>),
    TargetEpoch(Option<TargetEpoch>),
    /// A member's target assignment, keyed by member id.
    TargetAssignment(String, Option<TargetAssignment>),
    /// A member's current assignment, keyed by member id.
    CurrentAssignment(String, Option<CurrentAssignment>),
    /// The topics that match a regular expression, keyed by the expression.
    Regex(String, Option<ResolvedRegex>),
    ShareEpoch(Option<ShareGroupEpoch>),
    /// The metadata of a share group's member, keyed by member id.
    ShareMember(String, Option<ShareMemberMetadata>),
    /// The assignment of a share group's member, keyed by member id.
    ShareAssignment(String, Option<ShareAssignment>),
    /// A share group's partitions in one topic, keyed by topic id.
    ShareTopic(Uuid, Option<StoredShareTopic>),
}

/// One record of `__consumer_offsets`.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub(super) group: Arc<str>,
    pub(super) change: Change,
}

/// An offset that some group has committed for a partition.
pub struct PartitionCommit {
    pub partition: TopicIdPartition,
    pub offset: Offset,
}

impl Record {
    /// Returns the partition and the offset, if this record commits an offset for a partition that exists in `image`.
    pub fn committed_offset_in(&self, image: &Image) -> Option<PartitionCommit> {
        let Change::Offset(name, index, Some(committed)) = &self.change else {
            return None;
        };
        let topic = image
            .topics
            .get(name.as_str())
            .filter(|_| image.has_partition(name, *index))?;
        committed.matches_topic_id(topic.id).then_some(PartitionCommit {
            partition: topic.key(*index),
            offset: committed.offset,
        })
    }
}

/// The first flexible version of the values of offsets and of classic groups. All other values are flexible from
/// version 0.
const FIRST_FLEXIBLE_VERSION: i16 = 4;

/// Generates the encoder and the decoder from a table with one row for each kind of record. A row gives the key type
/// and any older type that is still read, the [`Change`] variant with the parts of its key, a function that picks the
/// version of the value to write, and the first flexible version.
macro_rules! kinds {
    ($($number:literal $(| $older:literal)? => $kind:ident($($part:ident),*), version $version:expr, flexible $flexible:expr;)*) => {
        impl Change {
            pub fn is_tombstone(&self) -> bool {
                match self {
                    $(Self::$kind(.., value) => value.is_none(),)*
                }
            }
        }

        impl Record {
            /// Appends the key and the value to the buffers. Returns `false` for a tombstone, which has no value.
            pub fn encode(&self, key: &mut Vec<u8>, value: &mut Vec<u8>) -> bool {
                let marks = &mut Vec::new();
                match &self.change {
                    $(Change::$kind($($part,)* content) => {
                        let to = &mut Writer::new(key, marks, 0, false);
                        i16::write(&$number, to);
                        to.string(Some(&self.group));
                        $($part.write(to);)*
                        let Some(content) = content else { return false };
                        let version: i16 = $version(content);
                        let to = &mut Writer::new(value, marks, version, version >= $flexible);
                        version.write(to);
                        content.write(to);
                    })*
                }
                true
            }

            /// Decodes a record. Returns `None` for the kinds that only Kafka uses, such as those of streams groups.
            pub fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Option<Self>, DecodeError> {
                let mut key = Reader::new(key, 0, false);
                let (group, change): (String, _) = match key.value::<i16>()? {
                    $($number $(| $older)? => {
                        let group = key.value()?;
                        $(let $part = key.value()?;)*
                        let content = value.map(|value| Reader::versioned(value, $flexible)?.value()).transpose()?;
                        (group, Change::$kind($($part,)* content))
                    })*
                    _ => return Ok(None),
                };
                Ok(Some(Self { group: group.into(), change }))
            }
        }
    };
}

kinds! {
    1 | 0 => Offset(topic, partition), version CommittedOffset::version, flexible FIRST_FLEXIBLE_VERSION;
    2 => Classic(), version always::<3>, flexible FIRST_FLEXIBLE_VERSION;
    3 => Epoch(), version always::<0>, flexible 0;
    5 => MemberMetadata(member), version always::<0>, flexible 0;
    6 => TargetEpoch(), version always::<0>, flexible 0;
    7 => TargetAssignment(member), version always::<0>, flexible 0;
    8 => CurrentAssignment(member), version always::<0>, flexible 0;
    10 => ShareMember(member), version always::<0>, flexible 0;
    11 => ShareEpoch(), version always::<0>, flexible 0;
    14 => ShareAssignment(member), version always::<0>, flexible 0;
    16 => Regex(pattern), version always::<0>, flexible 0;
    1000 => ShareTopic(topic_id), version always::<0>, flexible 0;
}

/// Picks the same version for every value.
fn always<const VERSION: i16>(_: &dyn std::any::Any) -> i16 {
    VERSION
}

impl CommittedOffset {
    /// Returns the version to write. This is normally 4, which has the topic id. An offset with its own expiry time
    /// needs version 1, the only one with a field for that time.
    fn version(&self) -> i16 {
        if self.expire_ms == -1 { 4 } else { 1 }
    }
}
