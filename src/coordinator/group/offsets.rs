//! A group's committed offsets, and the requests that write, read and delete them.

use std::collections::{BTreeMap, BTreeSet};

use super::record::{Change, Committed};
use super::{Coordinator, Group, Membership, OVERHEAD_BYTES, Turn};
use crate::metadata::{Image, Topic};
use crate::protocol::ids::{LeaderEpoch, Offset, Uuid};
use crate::protocol::wire::{
    CommitPartition, CommitTopic, CommittedPartition, CommittedTopic, ErrorCode, OffsetCommitRequest,
    OffsetDeleteRequest, OffsetFetchGroup, OffsetFetchTopic, PartitionOutcome, TopicOutcome,
};

const FIRST_WITH_GROUP_NOT_FOUND: i16 = 9;
/// Of OffsetCommit and OffsetFetch alike.
pub const FIRST_OFFSETS_WITH_TOPIC_IDS: i16 = 10;
/// What one offset is taken to cost, apart from its metadata.
const OFFSET_BYTES: usize = 128;
/// The most that the records of one commit may take, apart from their metadata.
const MAX_COMMIT_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Offsets {
    pub(super) by_topic: BTreeMap<String, BTreeMap<i32, Committed>>,
    bytes: usize,
}

impl Committed {
    fn bytes(&self) -> usize {
        OFFSET_BYTES + self.metadata.len()
    }

    /// Whether its topic still exists, and is not a new one of the same name.
    pub(super) fn is_for(&self, topic: Option<&Topic>) -> bool {
        topic.is_some_and(|topic| [topic.id, Uuid::NONE].contains(&self.topic_id))
    }
}

impl Offsets {
    pub fn is_empty(&self) -> bool {
        self.by_topic.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes + self.by_topic.len() * OVERHEAD_BYTES
    }

    fn get(&self, topic: &str, partition: i32) -> Option<&Committed> {
        self.by_topic.get(topic)?.get(&partition)
    }

    pub fn set(&mut self, topic: &str, partition: i32, value: Option<Committed>) {
        let partitions = match self.by_topic.get_mut(topic) {
            Some(partitions) => partitions,
            None => self.by_topic.entry(topic.to_owned()).or_default(),
        };
        self.bytes += value.as_ref().map_or(0, Committed::bytes);
        let before = match value {
            Some(value) => partitions.insert(partition, value),
            None => partitions.remove(&partition),
        };
        self.bytes -= before.as_ref().map_or(0, Committed::bytes);
        if partitions.is_empty() {
            self.by_topic.remove(topic);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, i32, &Committed)> {
        self.by_topic
            .iter()
            .flat_map(|(topic, of)| of.iter().map(move |(&index, value)| (topic, index, value)))
    }

    pub fn tombstones(&self, is_doomed: impl Fn(&str, &Committed) -> bool) -> Vec<Change> {
        self.iter()
            .filter(|(topic, _, value)| is_doomed(topic, value))
            .map(|(topic, partition, _)| Change::Offset(topic.clone(), partition, None))
            .collect()
    }
}

fn find_topic<'a>(image: &'a Image, name: &str, id: Uuid, version: i16) -> Result<&'a Topic, ErrorCode> {
    let found = match version {
        FIRST_OFFSETS_WITH_TOPIC_IDS.. => image.topic_by_id(id).ok_or(ErrorCode::UNKNOWN_TOPIC_ID),
        _ => image.topics.get(name).ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
    };
    found.map(AsRef::as_ref)
}

fn with_partition(topic: Result<&Topic, ErrorCode>, index: i32) -> Result<&Topic, ErrorCode> {
    topic?.partitions.get(index as usize).map_or(Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION), |_| topic)
}

/// Every partition's error, if a commit names none that exists.
pub fn refuse_if_all_unknown(
    topics: &[CommitTopic],
    version: i16,
    image: &Image,
) -> Option<Vec<TopicOutcome>> {
    let refuse = |wanted: &CommitTopic| {
        let topic = find_topic(image, &wanted.name, wanted.topic_id, version);
        let partitions = wanted.partitions.iter().map(|&CommitPartition { partition_index, .. }| {
            Some(PartitionOutcome {
                partition_index,
                error_code: with_partition(topic, partition_index).err()?,
            })
        });
        let partitions = partitions.collect::<Option<_>>()?;
        Some(TopicOutcome { name: wanted.name.clone(), topic_id: wanted.topic_id, partitions })
    };
    topics.iter().map(refuse).collect()
}

/// Every record repeats the group's id, which the request holds only once.
fn check_size(request: &OffsetCommitRequest) -> Result<(), ErrorCode> {
    let count: usize = request.topics.iter().map(|topic| topic.partitions.len()).sum();
    (count * (OFFSET_BYTES + request.group_id.len()) <= MAX_COMMIT_BYTES)
        .then_some(())
        .ok_or(ErrorCode::INVALID_COMMIT_OFFSET_SIZE)
}

impl Coordinator {
    pub fn commit(
        &mut self,
        request: &OffsetCommitRequest,
        version: i16,
        turn: &mut Turn<'_>,
    ) -> Vec<TopicOutcome> {
        self.with_group(&request.group_id, turn, |group, turn| {
            let image = turn.image;
            let allowed = group.check_committer(request, version, turn);
            let allowed = allowed.and(check_size(request));
            let topics = request.topics.iter().map(|wanted| {
                let topic = find_topic(image, &wanted.name, wanted.topic_id, version);
                let partitions = wanted.partitions.iter().map(|partition| {
                    let stored = with_partition(topic, partition.partition_index).and_then(|topic| {
                        allowed?;
                        group.store(topic, partition, request.retention_time_ms, turn)
                    });
                    let error_code = stored.err().unwrap_or_default();
                    PartitionOutcome { partition_index: partition.partition_index, error_code }
                });
                TopicOutcome {
                    name: wanted.name.clone(),
                    topic_id: wanted.topic_id,
                    partitions: partitions.collect(),
                }
            });
            topics.collect()
        })
    }

    pub fn fetch_offsets(
        &self,
        request: &OffsetFetchGroup,
        version: i16,
        image: &Image,
    ) -> Result<Vec<CommittedTopic>, ErrorCode> {
        let group = self.groups.get(request.group_id.as_str());
        let none = Offsets::default();
        if let Some(Group { membership: Membership::Consumer(consumer), .. }) = group {
            consumer.check_reader(request.member_id.as_deref(), request.member_epoch)?;
        }
        let offsets = group.map_or(&none, |group| &group.offsets);
        let Some(wanted) = &request.topics else {
            let topics = offsets.by_topic.iter().filter_map(|(name, of_topic)| {
                let topic = image.topics.get(name.as_str())?;
                let live = of_topic.iter().filter(|(_, value)| value.is_for(Some(topic)));
                let partitions: Vec<_> =
                    live.map(|(&index, value)| describe(index, Ok(Some(value)))).collect();
                (!partitions.is_empty()).then(|| CommittedTopic {
                    name: name.clone(),
                    topic_id: topic.id,
                    partitions,
                })
            });
            return Ok(topics.collect());
        };
        // Each partition is answered once, so that a small request cannot ask for a huge reply.
        let mut answered = BTreeMap::<_, BTreeSet<_>>::new();
        let topics = wanted.iter().map(|OffsetFetchTopic { name, topic_id, partition_indexes }| {
            let topic = find_topic(image, name, *topic_id, version);
            let answered = answered.entry((name, topic_id)).or_default();
            let unanswered = partition_indexes.iter().filter(|&&index| answered.insert(index));
            let partitions = unanswered.map(|&index| match topic {
                Ok(topic) => {
                    describe(index, Ok(offsets.get(&topic.name, index).filter(|it| it.is_for(Some(topic)))))
                }
                Err(code @ ErrorCode::UNKNOWN_TOPIC_ID) => describe(index, Err(code)),
                Err(_) => describe(index, Ok(None)),
            });
            CommittedTopic { name: name.clone(), topic_id: *topic_id, partitions: partitions.collect() }
        });
        Ok(topics.collect())
    }

    pub fn delete_offsets(
        &mut self,
        request: &OffsetDeleteRequest,
        turn: &mut Turn<'_>,
    ) -> Result<Vec<TopicOutcome>, ErrorCode> {
        self.with_group(&request.group_id, turn, |group, turn| {
            if group.is_vacant() {
                return Err(ErrorCode::GROUP_ID_NOT_FOUND);
            }
            let image = turn.image;
            let subscribed = group.subscribed_topics().ok_or(ErrorCode::NON_EMPTY_GROUP)?;
            let topics = request.topics.iter().map(|wanted| {
                let name = &wanted.name;
                let topic = find_topic(image, &wanted.name, Uuid::NONE, 0);
                let partitions = wanted.partitions.iter().map(|partition| {
                    let partition_index = partition.partition_index;
                    let error_code = match with_partition(topic, partition_index) {
                        Err(code) => code,
                        Ok(_) if subscribed.contains(name) => ErrorCode::GROUP_SUBSCRIBED_TO_TOPIC,
                        Ok(_) => {
                            if group.offsets.get(name, partition_index).is_some() {
                                group.emit(Change::Offset(name.clone(), partition_index, None), turn);
                            }
                            ErrorCode::NONE
                        }
                    };
                    PartitionOutcome { partition_index, error_code }
                });
                TopicOutcome { name: name.clone(), topic_id: Uuid::NONE, partitions: partitions.collect() }
            });
            Ok(topics.collect())
        })
    }
}

fn describe(partition_index: i32, found: Result<Option<&Committed>, ErrorCode>) -> CommittedPartition {
    let value = found.unwrap_or_default();
    CommittedPartition {
        partition_index,
        committed_offset: value.map_or(Offset::NONE, |value| value.offset),
        committed_leader_epoch: value.map_or(LeaderEpoch::NONE, |value| value.leader_epoch),
        metadata: Some(value.map(|value| value.metadata.clone()).unwrap_or_default()),
        error_code: found.err().unwrap_or_default(),
    }
}

impl Group {
    fn check_committer(
        &mut self,
        request: &OffsetCommitRequest,
        version: i16,
        turn: &mut Turn<'_>,
    ) -> Result<(), ErrorCode> {
        let has_members = self.has_members();
        let is_vacant = self.is_vacant();
        let names_no_member = request.generation_id_or_member_epoch < 0
            && request.member_id.is_empty()
            && request.group_instance_id.is_none();
        match &mut self.membership {
            // Such a producer relies on its transactional id alone to keep a zombie out.
            _ if names_no_member && turn.producer_id.is_some() => Ok(()),
            // Tools, and consumers that assign partitions to themselves.
            _ if request.generation_id_or_member_epoch < 0 && !has_members => Ok(()),
            _ if is_vacant && version >= FIRST_WITH_GROUP_NOT_FOUND => Err(ErrorCode::GROUP_ID_NOT_FOUND),
            _ if is_vacant => Err(ErrorCode::ILLEGAL_GENERATION),
            Membership::Classic(classic) => classic.check_committer(request, turn),
            Membership::Consumer(consumer) => consumer.check_committer(request, version, turn),
        }
    }

    fn store(
        &mut self,
        topic: &Topic,
        commit: &CommitPartition,
        retention_ms: i64,
        turn: &mut Turn<'_>,
    ) -> Result<(), ErrorCode> {
        let metadata = commit.committed_metadata.as_deref().unwrap_or_default();
        if metadata.len() > turn.settings.max_offset_metadata_bytes {
            return Err(ErrorCode::OFFSET_METADATA_TOO_LARGE);
        }
        let value = Committed {
            offset: commit.committed_offset,
            leader_epoch: commit.committed_leader_epoch,
            metadata: metadata.to_owned(),
            commit_ms: turn.wall_ms,
            expire_ms: if retention_ms == -1 { -1 } else { turn.wall_ms.saturating_add(retention_ms) },
            topic_id: topic.id,
        };
        let before_bytes = self
            .offsets
            .get(&topic.name, commit.partition_index)
            .filter(|_| turn.producer_id.is_none())
            .map_or(0, Committed::bytes);
        let left = turn.room_bytes.checked_sub(value.bytes().saturating_sub(before_bytes));
        turn.room_bytes = left.ok_or(ErrorCode::INVALID_COMMIT_OFFSET_SIZE)?;
        self.emit(Change::Offset(topic.name.to_string(), commit.partition_index, Some(value)), turn);
        Ok(())
    }

    /// The topics that the members read, or `None` if there are members and nobody can tell.
    pub(super) fn subscribed_topics(&self) -> Option<BTreeSet<String>> {
        match &self.membership {
            Membership::Classic(classic) => classic.subscribed_topics(),
            Membership::Consumer(consumer) => {
                Some(consumer.subscribed_topics().into_iter().map(str::to_owned).collect())
            }
        }
    }
}
