//! The records of `__consumer_offsets`, in Kafka's format. A key opens with its type and a value with
//! its version.

use std::sync::Arc;

use crate::metadata::Image;
use crate::protocol::ids::{LeaderEpoch, Offset, Uuid};
use crate::protocol::wire::{
    Bytes, DecodeError, GroupProtocol, Reader, TopicPartitions, Wire, Writer, structs,
};

structs! {
    Committed {
        offset: Offset,
        leader_epoch: LeaderEpoch [3..] = LeaderEpoch::NONE,
        metadata: String,
        commit_ms: i64,
        /// Set only by the old clients that choose their own retention.
        expire_ms: i64 [1..=1] = -1,
    } + {
        0 => topic_id: Uuid [4..],
    }

    ClassicGroup {
        protocol_type: String,
        generation: i32,
        protocol: Option<String>,
        leader: Option<String>,
        state_ms: i64 [2..] = -1,
        members: Vec<ClassicMember>,
    }
    ClassicMember {
        member_id: String,
        instance_id: Option<String> [3..],
        client_id: String,
        client_host: String,
        rebalance_timeout_ms: i32 [1..] = -1,
        session_timeout_ms: i32,
        subscription: Bytes,
        assignment: Bytes,
    }

    GroupEpoch { epoch: i32 } + { 0 => metadata_hash: i64 [0..] }
    /// What a member of a consumer group has said about itself.
    Profile {
        instance_id: Option<String>,
        rack_id: Option<String>,
        client_id: String,
        client_host: String,
        topics: Vec<String>,
        regex: Option<String>,
        rebalance_timeout_ms: i32 = -1,
        assignor: Option<String>,
    } + {
        // Kafka's default is an empty structure, so the null of a consumer-protocol member is written out.
        0 => classic: TaggedOption<ClassicProfile> [0..] = TaggedOption(Some(ClassicProfile::default())),
    }
    ClassicProfile { session_timeout_ms: i32, protocols: Vec<GroupProtocol> }
    TargetEpoch { epoch: i32 } + { 0 => timestamp_ms: i64 [0..] }
    Target { topics: Vec<TopicPartitions> }
    Current { epoch: i32, previous_epoch: i32, state: i8, assigned: Vec<HeldTopic>, revoking: Vec<HeldTopic> }
    HeldTopic { topic_id: Uuid, partitions: Vec<i32> } + {
        0 => since_epochs: Option<Vec<i32>> [0..],
    }
    ResolvedRegex { topics: Vec<String>, version: i64, timestamp_ms: i64 }
}

/// A nullable structure in a tagged field, where the marker of null is 0 and not -1.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TaggedOption<T>(pub Option<T>);

impl<T: Wire> Wire for TaggedOption<T> {
    fn read(&mut self, from: &mut Reader<'_>) -> Result<(), DecodeError> {
        self.0 = from.value::<bool>()?.then(|| from.value()).transpose()?;
        Ok(())
    }

    fn write(&self, to: &mut Writer<'_>) {
        self.0.is_some().write(to);
        self.0.iter().for_each(|value| value.write(to));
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

/// The rest of a key, and its value or `None` for a tombstone. A lone text is a member's id, except in
/// `Regex`.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Offset(String, i32, Option<Committed>),
    Classic(Option<ClassicGroup>),
    Epoch(Option<GroupEpoch>),
    Profile(String, Option<Profile>),
    TargetEpoch(Option<TargetEpoch>),
    Target(String, Option<Target>),
    Current(String, Option<Current>),
    Regex(String, Option<ResolvedRegex>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub(super) group: Arc<str>,
    pub(super) change: Change,
}

impl Record {
    /// The topic, partition and offset, if this commits an offset for a partition that `image` has.
    pub fn commit_in(&self, image: &Image) -> Option<(Uuid, usize, Offset)> {
        let Change::Offset(name, index, Some(committed)) = &self.change else { return None };
        let topic = image.topics.get(name.as_str()).filter(|_| image.has_partition(name, *index))?;
        [topic.id, Uuid::NONE].contains(&committed.topic_id).then_some((
            topic.id,
            *index as usize,
            committed.offset,
        ))
    }
}

/// The first flexible version of an offset's value and of a classic group's. All others always are.
const OLD_KINDS_FLEXIBLE: i16 = 4;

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
            /// Appends the key and the value, and says whether there is a value.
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

            /// Gives `None` for the kinds that only share groups, streams groups or older brokers use.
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
    1 | 0 => Offset(topic, partition), version Committed::version, flexible OLD_KINDS_FLEXIBLE;
    2 => Classic(), version always::<3>, flexible OLD_KINDS_FLEXIBLE;
    3 => Epoch(), version always::<0>, flexible 0;
    5 => Profile(member), version always::<0>, flexible 0;
    6 => TargetEpoch(), version always::<0>, flexible 0;
    7 => Target(member), version always::<0>, flexible 0;
    8 => Current(member), version always::<0>, flexible 0;
    16 => Regex(pattern), version always::<0>, flexible 0;
}

fn always<const VERSION: i16>(_: &dyn std::any::Any) -> i16 {
    VERSION
}

impl Committed {
    /// Only version 1 has room for an expiry time.
    fn version(&self) -> i16 {
        if self.expire_ms == -1 { 4 } else { 1 }
    }
}
