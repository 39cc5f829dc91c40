//! What was seen of a cluster. Whatever could not be read is missing, and no check judges it.

use std::collections::BTreeMap;

use crate::client::{self, PartitionName};
use crate::protocol::ids::{BrokerId, Offset, Uuid};

/// Traffic is counted over this long by the records' timestamps. Producers stay with one partition for a
/// while, so the few seconds between the samples would show skew where there is none.
pub const RECENT_S: f64 = 60.0;

#[derive(Default)]
pub struct Observed {
    pub cluster_id: String,
    pub now_ms: i64,
    /// Those that clients are told of.
    pub brokers: BTreeMap<BrokerId, Broker>,
    pub fenced: Vec<BrokerId>,
    pub topics: BTreeMap<String, Topic>,
    pub groups: Vec<Group>,
}

#[derive(Default)]
pub struct Broker {
    pub address: String,
    /// Why a client cannot use that address.
    pub failure: Option<String>,
    /// In Unix time, if that address has TLS.
    pub certificate_expiry_ms: Option<i64>,
    pub settings: Settings,
    pub disks: Vec<Disk>,
}

pub struct Disk {
    pub path: String,
    pub total_bytes: f64,
    pub free_bytes: f64,
    /// The broker's replicas on it that grew between the samples.
    pub growing: Vec<Growth>,
}

pub struct Growth {
    pub name: PartitionName,
    pub size_bytes: f64,
    pub bytes_per_s: f64,
}

#[derive(Default)]
pub struct Settings(pub BTreeMap<String, String>);

#[derive(Default)]
pub struct Topic {
    pub id: Uuid,
    pub is_internal: bool,
    pub settings: Settings,
    pub partitions: BTreeMap<i32, Partition>,
}

#[derive(Default)]
pub struct Partition {
    pub leader: Option<BrokerId>,
    pub replicas: Vec<BrokerId>,
    pub in_sync: Vec<BrokerId>,
    /// Those of them that have batches which cannot be read.
    pub damaged: Vec<BrokerId>,
    /// It had no leader in either sample.
    pub is_offline: bool,
    /// The replicas that were out of sync in both samples, and that no reassignment is adding.
    pub behind: Vec<BrokerId>,
    pub log: Option<Log>,
    /// Its newest batches.
    pub tail: Option<Box<Sample>>,
    /// Its oldest batches, if it is compacted.
    pub head: Option<Box<Sample>>,
}

#[derive(Clone, Copy, Default)]
pub struct Log {
    /// In the first sample, so that it is older than any committed offset that it is compared with.
    pub start: Offset,
    pub first_end: Offset,
    pub end: Offset,
    /// Where the records of the last [`RECENT_S`] begin.
    pub recent_start: Offset,
    /// Between the two ends.
    pub seconds: f64,
    pub size_bytes: Option<f64>,
}

/// A run of stored batches, without transaction markers.
#[derive(Default)]
pub struct Sample {
    pub batches: i64,
    pub records: i64,
    pub bytes: i64,
    pub oldest_ms: i64,
    pub newest_ms: i64,
    /// Those without an id count as one.
    pub producers: usize,
    pub is_transactional: bool,
    /// The stored bytes for each record, in the batch where that is most.
    pub largest_record_bytes: i64,
    /// Offsets that have no record any more.
    pub removed: i64,
    /// The records that were decoded, which the rest is about.
    pub decoded: i64,
    pub tombstones: i64,
    pub keyed: i64,
    /// How the most frequent key begins, and its count.
    pub top_key: Option<(String, i64)>,
}

pub struct Group {
    pub name: String,
    pub has_members: bool,
    /// Only for consumers.
    pub description: Option<client::Group>,
    pub positions: Vec<Position>,
}

pub struct Position {
    pub name: PartitionName,
    pub committed: Offset,
    pub records_per_s: f64,
    pub unread: Unread,
}

/// What lies at a committed offset.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Unread {
    #[default]
    Unknown,
    /// A consumer commits the offset after its last record, which leaves a transaction's marker unread.
    OnlyMarkers,
    Since(i64),
}

impl Settings {
    /// A limit, unless it is unknown or switched off.
    pub fn limit(&self, name: &str) -> Option<f64> {
        self.0.get(name)?.trim().parse::<i64>().ok().filter(|&value| value >= 0).map(|value| value as f64)
    }

    pub fn has_policy(&self, policy: &str) -> bool {
        self.0.get("cleanup.policy").is_some_and(|list| list.split(',').any(|word| word.trim() == policy))
    }

    /// `retention.ms` or `retention.bytes`, if it is in force.
    pub fn retention(&self, name: &str) -> Option<f64> {
        self.limit(name).filter(|_| self.has_policy("delete"))
    }
}

impl Topic {
    pub fn only_compacts(&self) -> bool {
        self.settings.has_policy("compact") && !self.settings.has_policy("delete")
    }
}

impl Log {
    pub fn records(&self) -> i64 {
        self.end - self.start
    }

    pub fn recent_records(&self) -> i64 {
        (self.end - self.recent_start.min(self.first_end)).max(0)
    }

    pub fn records_per_s(&self) -> f64 {
        ((self.end - self.first_end) as f64 / self.seconds)
            .max((self.end - self.recent_start) as f64 / RECENT_S)
    }
}

impl Partition {
    /// The stored bytes of an average record.
    pub fn record_bytes(&self) -> Option<f64> {
        let sampled = self.tail.as_ref().filter(|tail| tail.records > 0);
        sampled.map(|tail| tail.bytes as f64 / tail.records as f64).or_else(|| {
            let log = self.log.filter(|log| log.records() > 0)?;
            Some(log.size_bytes? / log.records() as f64)
        })
    }

    /// An estimate of what was written in the last [`RECENT_S`].
    pub fn recent_bytes(&self) -> Option<f64> {
        match self.log?.recent_records() {
            0 => Some(0.0),
            records => Some(records as f64 * self.record_bytes()?),
        }
    }
}

impl Observed {
    pub fn partitions(&self) -> impl Iterator<Item = (PartitionName, &Topic, &Partition)> {
        self.topics.iter().flat_map(|(name, topic)| {
            topic
                .partitions
                .iter()
                .map(move |(&index, found)| (PartitionName::new(name, index), topic, found))
        })
    }

    pub fn partition(&self, name: &PartitionName) -> Option<(&Topic, &Partition)> {
        let topic = self.topics.get(&name.topic)?;
        Some((topic, topic.partitions.get(&name.partition)?))
    }

    pub fn partition_mut(&mut self, name: &PartitionName) -> Option<&mut Partition> {
        self.topics.get_mut(&name.topic)?.partitions.get_mut(&name.partition)
    }

    /// The topics that clients write.
    pub fn own_topics(&self) -> impl Iterator<Item = (&String, &Topic)> {
        self.topics.iter().filter(|(_, topic)| !topic.is_internal)
    }

    /// Whether the brokers are Apache Kafka's, whose remedies are other commands.
    pub fn is_kafka(&self) -> bool {
        let told = self.brokers.values().map(|broker| &broker.settings.0).find(|told| !told.is_empty());
        told.is_some_and(|told| !told.keys().any(|name| name.starts_with("raudal.")))
    }

    /// The process that a broker is part of.
    pub fn node_of(&self, broker: BrokerId) -> i32 {
        broker.split().filter(|_| !self.is_kafka()).map_or(broker.0, |(node, _)| node.0.into())
    }
}
