//! Rebuilds Kafka's KRaft metadata from its last snapshot and the log after that snapshot.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::access::Access;
use super::batches::{KafkaLog, LogItem};
use super::record_reader::RecordReader;
use super::source::{Source, list};
use super::{ImportError, Report, damaged};
use crate::config::Overrides;
use crate::protocol::batch::Header;
use crate::protocol::ids::{BrokerId, LeaderEpoch, Offset, ProducerId, Uuid};
use crate::protocol::wire::{DecodeError, Reader, structs};
use crate::runtime::env::At;
use crate::tools::inspect::{SegmentFile, SegmentReader};

/// The resource type of a topic's settings.
pub const TOPIC_RESOURCE: i8 = 2;
/// The resource type of a broker's settings. An empty resource name stands for all brokers.
pub const BROKER_RESOURCE: i8 = 4;
/// The first byte of every metadata record. The record's type and version follow.
const FRAME_VERSION: u8 = 1;
/// The highest version of the partition and partition change records that can be read.
const NEWEST_PARTITION_VERSION: u8 = 2;
/// The highest record type in Kafka 4.4.
const NEWEST_RECORD_TYPE: u8 = 29;
/// The leader in a partition change that leaves the leader as it is.
const SAME_LEADER: BrokerId = BrokerId(-2);

/// The numbers of the metadata record types that the import reads.
mod record_type {
    pub const TOPIC: u8 = 2;
    pub const PARTITION: u8 = 3;
    pub const CONFIG: u8 = 4;
    pub const PARTITION_CHANGE: u8 = 5;
    pub const REMOVE_TOPIC: u8 = 9;
    pub const DELEGATION_TOKEN: u8 = 10;
    pub const SCRAM_CREDENTIAL: u8 = 11;
    pub const CLIENT_QUOTA: u8 = 14;
    pub const PRODUCER_IDS: u8 = 15;
    pub const ACL: u8 = 18;
    pub const REMOVE_ACL: u8 = 19;
    pub const REMOVE_SCRAM_CREDENTIAL: u8 = 22;
    pub const BEGIN_TRANSACTION: u8 = 23;
    pub const END_TRANSACTION: u8 = 24;
    pub const ABORT_TRANSACTION: u8 = 25;
    pub const REMOVE_DELEGATION_TOKEN: u8 = 26;
    pub const CLEAR_ELR: u8 = 28;
}

// These structs declare records of Kafka's metadata log. `access.rs` declares those for credentials and quotas, and
// `Metadata::apply` reads the simpler ones field by field, only as far as they are needed.
structs! {
    KafkaPartition {
        index: i32,
        topic_id: Uuid,
        replicas: Vec<BrokerId>,
        isr: Vec<BrokerId>,
        removing: Vec<BrokerId>,
        adding: Vec<BrokerId>,
        /// After a replay, this is the last leader that the partition had, even if it now has none.
        leader: BrokerId,
        leader_epoch: LeaderEpoch,
        epoch: i32,
        directories: Vec<Uuid> [1..],
    } + {
        1 => elr: Option<Vec<BrokerId>> [2..],
        2 => last_known_elr: Option<Vec<BrokerId>> [2..],
    }
    KafkaPartitionChange { index: i32, topic_id: Uuid } + {
        0 => isr: Option<Vec<BrokerId>> [0..],
        1 => leader: BrokerId [0..] = SAME_LEADER,
        2 => replicas: Option<Vec<BrokerId>> [0..],
        6 => elr: Option<Vec<BrokerId>> [2..],
    }
    KafkaConfig { resource_type: i8, resource: String, name: String, value: Option<String> }
    KafkaDelegationToken { owner: String, requester: String, renewers: Vec<String>, issued_ms: i64, max_ms: i64, expiry_ms: i64, id: String }
}

impl KafkaPartition {
    /// Returns the brokers whose replica has every committed record, starting with the one that is likely to have the
    /// most. A broker may appear more than once.
    pub fn complete_replicas(&self) -> impl Iterator<Item = BrokerId> {
        let electable = self.isr.iter().chain(self.elr.iter().flatten());
        // A last leader that is in neither the ISR nor the ELR may have crashed and lost records since. It counts only
        // if both lists are empty.
        let is_nobody_electable = electable.clone().next().is_none();
        let is_leader_electable = electable.clone().any(|broker| *broker == self.leader);
        let leader = (is_nobody_electable || is_leader_electable).then_some(&self.leader);
        let sole_replica = self.replicas.iter().filter(|_| self.replicas.len() == 1);
        leader
            .into_iter()
            .chain(electable)
            .chain(sole_replica)
            .copied()
            .filter(|broker| *broker != BrokerId::NONE)
    }

    /// Restores the last leader of a partition that has none. A snapshot stores that leader as the only member of the
    /// last known ELR.
    fn with_last_leader(self) -> Self {
        match (self.leader, self.last_known_elr.as_deref()) {
            (BrokerId::NONE, Some(&[leader])) => Self { leader, ..self },
            _ => self,
        }
    }

    /// Applies a partition change, but remembers the last leader if the change leaves the partition without one.
    fn change(
        &mut self,
        KafkaPartitionChange {
            isr,
            leader,
            replicas,
            elr,
            ..
        }: KafkaPartitionChange,
    ) {
        if leader != SAME_LEADER {
            self.leader_epoch = self.leader_epoch.next();
        }
        if leader.0 >= 0 {
            self.leader = leader;
        }
        self.isr = isr.unwrap_or_else(|| self.isr.clone());
        self.replicas = replicas.unwrap_or_else(|| self.replicas.clone());
        self.elr = elr.or(self.elr.take());
    }
}

#[derive(Clone, Default)]
pub struct KafkaTopic {
    pub name: String,
    pub partitions: BTreeMap<i32, KafkaPartition>,
}

/// The kinds of metadata that Raudal has no equivalent for, and that an import leaves out.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unsupported {
    DelegationToken,
    UnknownRecord,
}

/// A position in Kafka's metadata log. Positions are ordered by epoch first, as Raft orders logs.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct LogEnd {
    epoch: LeaderEpoch,
    offset: Offset,
}

/// The state that Kafka's metadata records add up to. It takes about as much memory as it took in Kafka.
#[derive(Clone, Default)]
pub struct Metadata {
    pub topics: BTreeMap<Uuid, KafkaTopic>,
    /// The dynamic settings, by resource type and resource name.
    pub settings: BTreeMap<(i8, String), Overrides>,
    pub next_producer_id: ProducerId,
    pub access: Access,
    /// A description for the operator of each thing that is left out, by its kind and a key that identifies it.
    pub unsupported: BTreeMap<(Unsupported, String), String>,
    /// While a metadata transaction is open, the state to go back to if it is aborted or never ends.
    before_transaction: Option<Box<Self>>,
    /// The end of what has been replayed.
    end: LogEnd,
}

/// Replays every copy of the metadata log, and returns the state of the one that reaches furthest.
pub fn newest(source: &Source, report: &mut Report) -> Result<Metadata, ImportError> {
    let mut newest = Metadata::default();
    for log in &source.metadata_logs {
        newest = std::cmp::max_by_key(newest, replay(log, report)?, |metadata| metadata.end);
    }
    Ok(newest)
}

/// Replaces the empty `metadata` with the contents of the snapshot at `path`.
fn load_snapshot(path: &Path, metadata: &mut Metadata) -> Result<(), ImportError> {
    let size_bytes = fs::metadata(path).at("read", path)?.len();
    let file = SegmentFile::new(path.to_owned(), Offset(0), size_bytes);
    let mut segment_reader = SegmentReader::open(&file).at("open", path)?;
    let mut record_reader = RecordReader::new(path);
    let mut has_footer = false;
    while segment_reader.byte < size_bytes {
        let is_first = segment_reader.byte == 0;
        let (header, batch) = segment_reader
            .read_valid_batch()
            .at("read", path)?
            .map_err(|error| damaged(path, error))?;
        record_reader.for_each_record(&header, batch, |_, record| {
            metadata.apply(record.value.unwrap_or_default())
        })?;
        // A complete snapshot starts with one control batch and ends with another.
        has_footer = header.is_control() && !is_first;
    }
    if !has_footer {
        return Err(damaged(path, "it is cut short"));
    }
    Ok(())
}

/// Replays one copy of the metadata log, starting from its newest snapshot. A transaction that is still open at the
/// end is rolled back.
fn replay(log: &KafkaLog, report: &mut Report) -> Result<Metadata, ImportError> {
    let mut metadata = Metadata::default();
    let mut log = log.clone();
    let files = list(&log.dir)?;
    let snapshots = files
        .iter()
        .filter_map(|(name, path)| Some((parse_snapshot_name(name)?, path)));
    if let Some((end, path)) = snapshots.max() {
        load_snapshot(path, &mut metadata)?;
        metadata.end = end;
    }
    log.start = metadata.end.offset;
    let mut record_reader = RecordReader::new(&log.dir);
    log.read(report, |item| {
        let next = metadata.end.offset;
        match item {
            LogItem::Segment(first)
            | LogItem::Batch(
                Header {
                    base_offset: first, ..
                },
                _,
            ) if first > next => Err(damaged(
                &log.dir,
                format!("neither a snapshot nor a segment holds offset {next}"),
            )),
            LogItem::Segment(_) => Ok(()),
            LogItem::Batch(header, batch) => {
                record_reader.for_each_record(&header, batch, |offset, record| match offset < next {
                    true => Ok(()),
                    false => metadata.apply(record.value.unwrap_or_default()),
                })?;
                metadata.end = LogEnd {
                    epoch: header.leader_epoch,
                    offset: header.next_offset(),
                };
                Ok(())
            }
        }
    })?;
    metadata.roll_back();
    Ok(metadata)
}

/// Returns the position that a snapshot reaches, if `name` is a snapshot's. The name has the end offset and the epoch.
fn parse_snapshot_name(name: &str) -> Option<LogEnd> {
    let (offset, epoch) = name.strip_suffix(".checkpoint")?.split_once('-')?;
    Some(LogEnd {
        epoch: LeaderEpoch(epoch.parse().ok()?),
        offset: Offset(offset.parse().ok()?),
    })
}

impl Metadata {
    /// Undoes the open metadata transaction, if there is one.
    fn roll_back(&mut self) {
        if let Some(before_transaction) = self.before_transaction.take() {
            *self = Self {
                end: self.end,
                ..*before_transaction
            };
        }
    }

    fn topic(&mut self, id: Uuid) -> Result<&mut KafkaTopic, DecodeError> {
        self.topics.get_mut(&id).ok_or(DecodeError::Unknown("topic"))
    }

    /// Empties the ELR of a topic's partitions, or of every topic's if `name` is empty. Kafka does this when
    /// `min.insync.replicas` changes, because records can then be committed without the replicas in the ELR.
    fn clear_elr(&mut self, name: &str) {
        let named = self
            .topics
            .values_mut()
            .filter(|topic| name.is_empty() || topic.name == name);
        for partition in named.flat_map(|topic| topic.partitions.values_mut()) {
            partition.elr = None;
        }
    }

    /// Adds something to the list of what is left out, or removes it if there is no `description`.
    fn set_unsupported(&mut self, kind: Unsupported, key: String, description: Option<String>) {
        match description {
            Some(description) => self.unsupported.insert((kind, key), description),
            None => self.unsupported.remove(&(kind, key)),
        };
    }

    /// Applies one of Kafka's metadata records.
    fn apply(&mut self, value: &[u8]) -> Result<(), DecodeError> {
        use record_type::*;

        let [FRAME_VERSION, kind, version, ref rest @ ..] = *value else {
            return Err(DecodeError::Unknown("framing of a metadata record"));
        };
        let reader = &mut Reader::new(rest, version.into(), true).trusted();
        match (kind, version) {
            (TOPIC, 0) => {
                let topic = KafkaTopic {
                    name: reader.value()?,
                    ..KafkaTopic::default()
                };
                self.topics.insert(reader.value()?, topic);
            }
            (PARTITION, ..=NEWEST_PARTITION_VERSION) => {
                let partition = reader.value::<KafkaPartition>()?.with_last_leader();
                self.topic(partition.topic_id)?
                    .partitions
                    .insert(partition.index, partition);
            }
            (CONFIG, 0) => {
                let KafkaConfig {
                    resource_type,
                    resource,
                    name,
                    value,
                } = reader.value()?;
                let settings = self.settings.entry((resource_type, resource)).or_default();
                match value {
                    Some(value) => settings.insert(name, value),
                    None => settings.remove(&name),
                };
            }
            (PARTITION_CHANGE, ..=NEWEST_PARTITION_VERSION) => {
                let change: KafkaPartitionChange = reader.value()?;
                let partition = self.topic(change.topic_id)?.partitions.get_mut(&change.index);
                partition.ok_or(DecodeError::Unknown("partition"))?.change(change);
            }
            (REMOVE_TOPIC, 0) => {
                let topic = self
                    .topics
                    .remove(&reader.value()?)
                    .ok_or(DecodeError::Unknown("topic"))?;
                self.settings.remove(&(TOPIC_RESOURCE, topic.name));
            }
            (PRODUCER_IDS, 0) => {
                let _broker_id: BrokerId = reader.value()?;
                let _broker_epoch: i64 = reader.value()?;
                self.next_producer_id = self.next_producer_id.max(reader.value()?);
            }
            (SCRAM_CREDENTIAL, 0) => self.access.put_credential(reader)?,
            (REMOVE_SCRAM_CREDENTIAL, 0) => self.access.remove_credential(reader)?,
            (CLIENT_QUOTA, 0) => self.access.change_quota(reader)?,
            (ACL, 0) => self.access.put_acl(reader)?,
            (REMOVE_ACL, 0) => self.access.remove_acl(reader)?,
            (CLEAR_ELR, 0) => self.clear_elr(&reader.value::<String>()?),
            (
                TOPIC
                | PARTITION
                | CONFIG
                | PARTITION_CHANGE
                | REMOVE_TOPIC
                | SCRAM_CREDENTIAL
                | CLIENT_QUOTA
                | PRODUCER_IDS
                | ACL
                | REMOVE_ACL
                | REMOVE_SCRAM_CREDENTIAL
                | CLEAR_ELR,
                _,
            ) => {
                return Err(DecodeError::Unknown(
                    "version of a record; a Kafka later than 4.4 wrote it",
                ));
            }
            (BEGIN_TRANSACTION, _) => {
                self.before_transaction = Some(Box::new(Self {
                    before_transaction: None,
                    ..self.clone()
                }))
            }
            (END_TRANSACTION, _) => self.before_transaction = None,
            (ABORT_TRANSACTION, _) => self.roll_back(),
            _ => self.apply_unsupported(kind, reader)?,
        }
        Ok(())
    }

    /// Handles a record whose contents are not imported, keeping track of those that deserve a warning.
    fn apply_unsupported(&mut self, kind: u8, reader: &mut Reader<'_>) -> Result<(), DecodeError> {
        match kind {
            record_type::DELEGATION_TOKEN => {
                let KafkaDelegationToken { id, owner, .. } = reader.value()?;
                self.set_unsupported(Unsupported::DelegationToken, id, Some(format!("one of {owner}")));
            }
            record_type::REMOVE_DELEGATION_TOKEN => {
                self.set_unsupported(Unsupported::DelegationToken, reader.value()?, None)
            }
            // The other known records are about brokers, controllers and features, which an import does not need.
            ..=NEWEST_RECORD_TYPE => {}
            _ => self.set_unsupported(
                Unsupported::UnknownRecord,
                kind.to_string(),
                Some(format!("type {kind}")),
            ),
        }
        Ok(())
    }
}
