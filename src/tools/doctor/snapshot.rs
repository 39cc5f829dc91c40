//! The data that the doctor has read from a cluster. Anything that could not be read is absent, and the checks skip it.
//! The doctor samples the brokers twice, a few seconds apart, which the comments here call the first and the second
//! sample.

use std::collections::BTreeMap;

use crate::client::{self, PartitionName, QuorumDescription};
use crate::protocol::ids::{BrokerId, Offset, Uuid};

/// The period over which traffic is measured, by the records' timestamps. A sticky partitioner stays with one partition
/// for a while, so in the few seconds between the two samples an even load could look skewed.
pub const RECENT_S: f64 = 60.0;

/// Everything that the checks know about the cluster.
#[derive(Default)]
pub struct ClusterSnapshot {
    pub cluster_id: String,
    /// The Unix time at which the second sample began.
    pub now_ms: i64,
    /// The brokers that Metadata responses advertise to clients.
    pub brokers: BTreeMap<BrokerId, Broker>,
    pub fenced: Vec<BrokerId>,
    /// The brokers that get no new replicas, and so are not expected to carry a share of the load.
    pub cordoned: Vec<BrokerId>,
    /// The metadata quorum of a Raudal cluster.
    pub quorum: Option<QuorumDescription>,
    pub topics: BTreeMap<String, Topic>,
    pub groups: Vec<Group>,
}

#[derive(Default)]
pub struct Broker {
    pub address: String,
    /// Why a client cannot use the address, if it cannot.
    pub failure: Option<String>,
    /// The Unix time at which the certificate expires, if the listener uses TLS.
    pub certificate_expiry_ms: Option<i64>,
    pub settings: Settings,
    pub disks: Vec<Disk>,
    /// The paths of the data directories that have failed.
    pub offline_dirs: Vec<String>,
}

pub struct Disk {
    pub path: String,
    pub total_bytes: f64,
    pub free_bytes: f64,
    /// The broker's in-sync replicas on this disk that grew between the two samples.
    pub growing: Vec<GrowingReplica>,
}

pub struct GrowingReplica {
    pub name: PartitionName,
    pub size_bytes: f64,
    pub bytes_per_s: f64,
}

/// The settings of a broker or a topic by name, as DescribeConfigs returned them.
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
    pub isr: Vec<BrokerId>,
    /// The members of the ISR that Metadata also lists as offline, which is how Raudal shows a replica with batches
    /// that cannot be read.
    pub damaged: Vec<BrokerId>,
    /// Whether the partition was without a leader both at the start and at the end of the examination. If the metadata
    /// could not be read again at the end, this field and `out_of_sync` show the state at the start.
    pub is_offline: bool,
    /// The replicas that were out of sync both at the start and at the end of the examination, and that no reassignment
    /// is adding.
    pub out_of_sync: Vec<BrokerId>,
    pub log: Option<LogOffsets>,
    /// What the leader reported in the second sample, if the partition is tiered and the leader runs Raudal.
    pub uploads: Option<Uploads>,
    /// A summary of the partition's newest batches, if they were read.
    pub tail: Option<Box<BatchSummary>>,
    /// A summary of the partition's oldest batches, if they were read. The doctor reads them for at most one partition
    /// of each compacted topic.
    pub head: Option<Box<BatchSummary>>,
}

/// How far a tiered partition's uploads have got.
#[derive(Clone, Default)]
pub struct Uploads {
    pub remote_bytes: f64,
    pub unuploaded_bytes: f64,
    /// For how long an upload has been due without any succeeding.
    pub overdue_s: f64,
    /// Why the leader cannot use the object store, if an upload is due.
    pub failure: Option<String>,
}

/// The offsets and the size of a partition's log on its leader.
#[derive(Clone, Copy, Default)]
pub struct LogOffsets {
    /// The log start offset. It is taken from the first sample, so that it is older than the committed offsets that it
    /// is compared with. Otherwise a group that keeps just ahead of retention could seem to have been overtaken.
    pub start: Offset,
    /// The end offset in the first sample.
    pub first_end: Offset,
    /// The end offset in the second sample.
    pub end: Offset,
    /// The offset of the first record in the last [`RECENT_S`] seconds, or `end` if there is no such record.
    pub recent_start: Offset,
    /// The time between the readings of the two end offsets.
    pub seconds: f64,
    /// The size of the whole log, including any part that is only in an object store.
    pub size_bytes: Option<f64>,
}

/// Statistics of consecutive stored batches. Transaction markers are not counted.
#[derive(Default)]
pub struct BatchSummary {
    pub batches: i64,
    pub records: i64,
    pub bytes: i64,
    pub oldest_ms: i64,
    pub newest_ms: i64,
    /// The number of distinct producer ids. All producers without an id count as one.
    pub producers: usize,
    pub is_transactional: bool,
    /// The highest mean record size of any one batch, in stored bytes.
    pub largest_record_bytes: i64,
    /// The number of offsets whose records compaction has removed.
    pub removed: i64,
    /// The number of records that were decoded. The fields below cover only these records.
    pub decoded: i64,
    pub tombstones: i64,
    pub keyed: i64,
    pub top_key: Option<TopKey>,
}

/// The most frequent key in a [`BatchSummary`].
pub struct TopKey {
    /// The start of the key, quoted and escaped for printing.
    pub printable: String,
    pub records: i64,
}

pub struct Group {
    pub name: String,
    pub has_members: bool,
    /// The members and their assignments. Only a consumer group with members has a description.
    pub description: Option<client::Group>,
    /// For a share group, these are the start offsets of the partitions that have a backlog.
    pub committed_offsets: Vec<CommittedOffset>,
    /// A share group's figures, by topic.
    pub queues: BTreeMap<String, Queue>,
}

/// A share group's figures in one topic. Kafka does not report redeliveries or dead letters.
#[derive(Clone, Copy, Default)]
pub struct Queue {
    pub backlog: i64,
    /// The dead letters that wait in partitions which had some in both samples, and wrote none in between.
    pub blocked_dead_letters: i64,
    /// The number of redeliveries between the two samples.
    pub redeliveries: i64,
    /// How far the start offsets moved between the two samples.
    pub finished: i64,
}

/// A group's committed offset in one partition.
pub struct CommittedOffset {
    pub name: PartitionName,
    pub committed: Offset,
    /// How fast the committed offset advanced between the two samples.
    pub records_per_s: f64,
    pub unread: Unread,
}

/// What a group would read next at its committed offset.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Unread {
    #[default]
    Unknown,
    /// Only transaction markers are left. A consumer commits the offset after its last record, so a group that is up to
    /// date still shows lag for the marker that follows.
    OnlyMarkers,
    /// The first unread batch has this maximum timestamp, in Unix milliseconds.
    Since(i64),
}

impl Settings {
    /// Returns a numeric setting, or `None` if it is unknown or negative, which means unlimited.
    pub fn limit(&self, name: &str) -> Option<f64> {
        self.0
            .get(name)?
            .trim()
            .parse::<i64>()
            .ok()
            .filter(|&value| value >= 0)
            .map(|value| value as f64)
    }

    pub fn has_policy(&self, policy: &str) -> bool {
        self.0
            .get("cleanup.policy")
            .is_some_and(|list| list.split(',').any(|word| word.trim() == policy))
    }

    pub fn is_tiered(&self) -> bool {
        self.0
            .get("remote.storage.enable")
            .is_some_and(|value| value == "true")
    }

    /// Does what [`Self::retention`] does, for the part of a log that stays on the disk.
    pub fn local_retention(&self, name: &str) -> Option<f64> {
        let local = self.limit(&format!("local.{name}"));
        local.filter(|_| self.is_tiered()).or(self.retention(name))
    }

    /// Returns `retention.ms` or `retention.bytes`, or `None` if it is unlimited or the cleanup policy does not delete.
    pub fn retention(&self, name: &str) -> Option<f64> {
        self.limit(name).filter(|_| self.has_policy("delete"))
    }
}

impl Topic {
    pub fn only_compacts(&self) -> bool {
        self.settings.has_policy("compact") && !self.settings.has_policy("delete")
    }
}

impl Uploads {
    /// Returns whether the uploads fail, or have made no progress for a minute.
    pub fn are_stalled(&self) -> bool {
        self.failure.is_some() || self.overdue_s >= 60.0
    }
}

impl LogOffsets {
    pub fn records(&self) -> i64 {
        self.end - self.start
    }

    /// Returns the number of records written in the last [`RECENT_S`] seconds, or since the first sample if that is
    /// more.
    pub fn recent_records(&self) -> i64 {
        (self.end - self.recent_start.min(self.first_end)).max(0)
    }

    /// Returns the write rate between the two samples or over the last [`RECENT_S`] seconds, whichever is higher.
    pub fn records_per_s(&self) -> f64 {
        ((self.end - self.first_end) as f64 / self.seconds)
            .max((self.end - self.recent_start) as f64 / RECENT_S)
    }
}

impl Partition {
    /// Returns the mean stored size of a record, from the newest batches if they were read and otherwise from the log's
    /// size.
    pub fn record_bytes(&self) -> Option<f64> {
        let sampled = self.tail.as_ref().filter(|tail| tail.records > 0);
        sampled
            .map(|tail| tail.bytes as f64 / tail.records as f64)
            .or_else(|| {
                let log = self.log.filter(|log| log.records() > 0)?;
                Some(log.size_bytes? / log.records() as f64)
            })
    }

    /// Returns an estimate of the bytes written in the last [`RECENT_S`] seconds.
    pub fn recent_bytes(&self) -> Option<f64> {
        match self.log?.recent_records() {
            0 => Some(0.0),
            records => Some(records as f64 * self.record_bytes()?),
        }
    }
}

impl ClusterSnapshot {
    pub fn partitions(&self) -> impl Iterator<Item = (PartitionName, &Topic, &Partition)> {
        self.topics.iter().flat_map(|(name, topic)| {
            topic
                .partitions
                .iter()
                .map(move |(&index, partition)| (PartitionName::new(name, index), topic, partition))
        })
    }

    pub fn partition(&self, name: &PartitionName) -> Option<(&Topic, &Partition)> {
        let topic = self.topics.get(&name.topic)?;
        Some((topic, topic.partitions.get(&name.partition)?))
    }

    pub fn partition_mut(&mut self, name: &PartitionName) -> Option<&mut Partition> {
        self.topics
            .get_mut(&name.topic)?
            .partitions
            .get_mut(&name.partition)
    }

    /// Returns the topics that are not internal.
    pub fn user_topics(&self) -> impl Iterator<Item = (&String, &Topic)> {
        self.topics.iter().filter(|(_, topic)| !topic.is_internal)
    }

    /// Returns whether the cluster runs Apache Kafka and not Raudal, in which case the remedies name Kafka's commands.
    pub fn is_kafka(&self) -> bool {
        let settings = self
            .brokers
            .values()
            .map(|broker| &broker.settings.0)
            .find(|settings| !settings.is_empty());
        settings.is_some_and(|settings| !settings.keys().any(|name| name.starts_with("raudal.")))
    }

    /// Returns the advertised brokers that are not cordoned.
    pub fn uncordoned_brokers(&self) -> impl Iterator<Item = BrokerId> {
        self.brokers
            .keys()
            .copied()
            .filter(|id| !self.cordoned.contains(id))
    }

    /// Returns the id of the node that a broker belongs to. A Raudal broker is one shard of a node, and a Kafka broker
    /// is a node by itself.
    pub fn node_of(&self, broker: BrokerId) -> i32 {
        broker
            .split()
            .filter(|_| !self.is_kafka())
            .map_or(broker.0, |(node, _)| node.0.into())
    }
}
