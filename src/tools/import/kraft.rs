//! Replays Kafka's metadata, from its last snapshot and the log after that.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use super::access::Access;
use super::batches::{Item, KafkaLog, Unpacker};
use super::source::{Source, list};
use super::{ImportError, Report, damaged};
use crate::config::Overrides;
use crate::protocol::batch::Header;
use crate::protocol::ids::{BrokerId, LeaderEpoch, Offset, ProducerId, Uuid};
use crate::protocol::wire::{DecodeError, Reader, structs};
use crate::runtime::env::At;
use crate::tools::inspect::{SegmentFile, SegmentReader};

pub const TOPIC_RESOURCE: i8 = 2;
pub const BROKER_RESOURCE: i8 = 4;
const FRAME_VERSION: u8 = 1;
const NEWEST_PARTITION_VERSION: u8 = 2;
const NEWEST_KIND: u8 = 29;
const SAME_LEADER: BrokerId = BrokerId(-2);

// The records that are not needed whole are read field by field, as far as they are needed.
structs! {
    KafkaPartition {
        index: i32,
        topic_id: Uuid,
        replicas: Vec<BrokerId>,
        in_sync: Vec<BrokerId>,
        removing: Vec<BrokerId>,
        adding: Vec<BrokerId>,
        /// After a replay, the last that it had.
        leader: BrokerId,
        leader_epoch: LeaderEpoch,
        epoch: i32,
        directories: Vec<Uuid> [1..],
    } + {
        1 => eligible: Option<Vec<BrokerId>> [2..],
        2 => last_known: Option<Vec<BrokerId>> [2..],
    }
    Change { index: i32, topic_id: Uuid } + {
        0 => in_sync: Option<Vec<BrokerId>> [0..],
        1 => leader: BrokerId [0..] = SAME_LEADER,
        2 => replicas: Option<Vec<BrokerId>> [0..],
        6 => eligible: Option<Vec<BrokerId>> [2..],
    }
    Config { resource_type: i8, resource: String, name: String, value: Option<String> }
    Token { owner: String, requester: String, renewers: Vec<String>, issued_ms: i64, max_ms: i64, expiry_ms: i64, id: String }
}

impl KafkaPartition {
    /// The brokers whose copy has every committed record, with the one likely to have most first.
    pub fn complete_copies(&self) -> impl Iterator<Item = BrokerId> {
        let listed = self.in_sync.iter().chain(self.eligible.iter().flatten());
        // A last leader that is no longer listed may have crashed since, and counts only if nobody else is listed.
        let leader_counts = listed.clone().next().is_none() || listed.clone().any(|it| *it == self.leader);
        let leader = leader_counts.then_some(&self.leader);
        let only = self.replicas.iter().filter(|_| self.replicas.len() == 1);
        leader.into_iter().chain(listed).chain(only).copied().filter(|it| *it != BrokerId::NONE)
    }

    /// In a snapshot, a partition without a leader has its last one as its only last known replica.
    fn with_last_leader(self) -> Self {
        match (self.leader, self.last_known.as_deref()) {
            (BrokerId::NONE, Some(&[leader])) => Self { leader, ..self },
            _ => self,
        }
    }

    fn change(&mut self, Change { in_sync, leader, replicas, eligible, .. }: Change) {
        if leader != SAME_LEADER {
            self.leader_epoch = self.leader_epoch.next();
        }
        if leader.0 >= 0 {
            self.leader = leader;
        }
        self.in_sync = in_sync.unwrap_or_else(|| self.in_sync.clone());
        self.replicas = replicas.unwrap_or_else(|| self.replicas.clone());
        self.eligible = eligible.or(self.eligible.take());
    }
}

#[derive(Clone, Default)]
pub struct KafkaTopic {
    pub name: String,
    pub partitions: BTreeMap<i32, KafkaPartition>,
}

/// What an import leaves behind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Foreign {
    Token,
    UnknownRecord,
}

/// It takes about as much memory as it took in Kafka.
#[derive(Clone, Default)]
pub struct Metadata {
    pub topics: BTreeMap<Uuid, KafkaTopic>,
    /// By the type and the name of what they are for.
    pub settings: BTreeMap<(i8, String), Overrides>,
    pub next_producer_id: ProducerId,
    pub access: Access,
    /// Each with a key that tells it from others, and a description for the operator.
    pub foreign: BTreeMap<(Foreign, String), String>,
    /// The state before a transaction of the controller's that has not ended.
    before: Option<Box<Self>>,
    end: (LeaderEpoch, Offset),
}

/// The copy of the metadata that has got furthest.
pub fn newest(source: &Source, report: &mut Report) -> Result<Metadata, ImportError> {
    let mut newest = Metadata::default();
    for log in &source.metadata_logs {
        newest = std::cmp::max_by_key(newest, replay(log, report)?, |metadata| metadata.end);
    }
    Ok(newest)
}

fn replay(log: &KafkaLog, report: &mut Report) -> Result<Metadata, ImportError> {
    let mut metadata = Metadata::default();
    let mut log = log.clone();
    if let Some((end, path)) = list(&log.dir)?.into_iter().filter_map(snapshot).max() {
        let size_bytes = fs::metadata(&path).at("read", &path)?.len();
        let file = SegmentFile::new(path.clone(), Offset(0), size_bytes);
        let mut reader = SegmentReader::open(&file).at("open", &path)?;
        let mut unpacker = Unpacker::new(&path);
        let mut is_closed = false;
        while reader.byte < size_bytes {
            let is_first = reader.byte == 0;
            let (header, batch) =
                reader.read_sound().at("read", &path)?.map_err(|fault| damaged(&path, fault))?;
            unpacker
                .each_record(&header, batch, |_, record| metadata.apply(record.value.unwrap_or_default()))?;
            // A snapshot opens with one control batch and closes with another.
            is_closed = header.is_control() && !is_first;
        }
        if !is_closed {
            return Err(damaged(&path, "it is cut short"));
        }
        metadata.end = end;
    }
    log.start = metadata.end.1;
    let mut unpacker = Unpacker::new(&log.dir);
    log.read(report, |item| {
        let next = metadata.end.1;
        match item {
            Item::Segment(first) | Item::Batch(Header { base_offset: first, .. }, _) if first > next => {
                Err(damaged(&log.dir, format!("neither a snapshot nor a segment holds offset {next}")))
            }
            Item::Segment(_) => Ok(()),
            Item::Batch(header, batch) => {
                unpacker.each_record(&header, batch, |offset, record| match offset < next {
                    true => Ok(()),
                    false => metadata.apply(record.value.unwrap_or_default()),
                })?;
                metadata.end = (header.leader_epoch, header.next_offset());
                Ok(())
            }
        }
    })?;
    metadata.roll_back();
    Ok(metadata)
}

/// A snapshot is named for the offset after it and its epoch.
fn snapshot((name, path): (String, PathBuf)) -> Option<((LeaderEpoch, Offset), PathBuf)> {
    let (offset, epoch) = name.strip_suffix(".checkpoint")?.split_once('-')?;
    Some(((LeaderEpoch(epoch.parse().ok()?), Offset(offset.parse().ok()?)), path))
}

impl Metadata {
    fn roll_back(&mut self) {
        if let Some(before) = self.before.take() {
            *self = Self { end: self.end, ..*before };
        }
    }

    fn topic(&mut self, id: Uuid) -> Result<&mut KafkaTopic, DecodeError> {
        self.topics.get_mut(&id).ok_or(DecodeError::Unknown("topic"))
    }

    /// Kafka does this when `min.insync.replicas` changes, after which records can be committed without the
    /// replicas that were eligible. The empty name stands for every topic.
    fn clear_eligible(&mut self, name: &str) {
        let named = self.topics.values_mut().filter(|topic| name.is_empty() || topic.name == name);
        for partition in named.flat_map(|topic| topic.partitions.values_mut()) {
            partition.eligible = None;
        }
    }

    fn note(&mut self, kind: Foreign, key: String, description: Option<String>) {
        match description {
            Some(description) => self.foreign.insert((kind, key), description),
            None => self.foreign.remove(&(kind, key)),
        };
    }

    fn apply(&mut self, value: &[u8]) -> Result<(), DecodeError> {
        let [FRAME_VERSION, kind, version, ref rest @ ..] = *value else {
            return Err(DecodeError::Unknown("framing of a metadata record"));
        };
        let from = &mut Reader::new(rest, version.into(), true).trusted();
        match (kind, version) {
            (2, 0) => {
                let topic = KafkaTopic { name: from.value()?, ..KafkaTopic::default() };
                self.topics.insert(from.value()?, topic);
            }
            (3, ..=NEWEST_PARTITION_VERSION) => {
                let partition = from.value::<KafkaPartition>()?.with_last_leader();
                self.topic(partition.topic_id)?.partitions.insert(partition.index, partition);
            }
            (4, 0) => {
                let Config { resource_type, resource, name, value } = from.value()?;
                let settings = self.settings.entry((resource_type, resource)).or_default();
                match value {
                    Some(value) => settings.insert(name, value),
                    None => settings.remove(&name),
                };
            }
            (5, ..=NEWEST_PARTITION_VERSION) => {
                let change: Change = from.value()?;
                let partition = self.topic(change.topic_id)?.partitions.get_mut(&change.index);
                partition.ok_or(DecodeError::Unknown("partition"))?.change(change);
            }
            (9, 0) => {
                let topic = self.topics.remove(&from.value()?).ok_or(DecodeError::Unknown("topic"))?;
                self.settings.remove(&(TOPIC_RESOURCE, topic.name));
            }
            (15, 0) => {
                let _: (BrokerId, i64) = (from.value()?, from.value()?);
                self.next_producer_id = self.next_producer_id.max(from.value()?);
            }
            (11, 0) => self.access.put_credential(from)?,
            (22, 0) => self.access.remove_credential(from)?,
            (14, 0) => self.access.change_quota(from)?,
            (18, 0) => self.access.put_acl(from)?,
            (19, 0) => self.access.remove_acl(from)?,
            (28, 0) => self.clear_eligible(&from.value::<String>()?),
            (2..=5 | 9 | 11 | 14 | 15 | 18 | 19 | 22 | 28, _) => {
                return Err(DecodeError::Unknown("version of a record; a Kafka later than 4.4 wrote it"));
            }
            (23, _) => self.before = Some(Box::new(Self { before: None, ..self.clone() })),
            (24, _) => self.before = None,
            (25, _) => self.roll_back(),
            _ => self.apply_foreign(kind, from)?,
        }
        Ok(())
    }

    fn apply_foreign(&mut self, kind: u8, from: &mut Reader<'_>) -> Result<(), DecodeError> {
        match kind {
            10 => {
                let Token { id, owner, .. } = from.value()?;
                self.note(Foreign::Token, id, Some(format!("one of {owner}")));
            }
            26 => self.note(Foreign::Token, from.value()?, None),
            // The rest are about brokers, controllers and features.
            ..=NEWEST_KIND => {}
            _ => self.note(Foreign::UnknownRecord, kind.to_string(), Some(format!("type {kind}"))),
        }
        Ok(())
    }
}
