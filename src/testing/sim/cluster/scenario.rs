//! The choices that a seed makes at the start of a run: the nodes, their settings, the topics and the clients.

use std::time::Duration;

use super::focused_faults::FocusedFault;
use super::{SimHost, draw, one_in, pick, world};
use crate::config::{Address, AppendIo, DEAD_LETTERS_ENABLE, Fsync, NodeConfig};
use crate::protocol::ids::NodeId;
use crate::protocol::wire::NewTopicConfig;
use crate::runtime::object_store::StoreConfig;
use crate::testing::sim::skew::Skew;

/// The number of nodes that vote in the metadata quorum at the start.
pub const VOTERS: u16 = 3;
pub const CLUSTER_PORT: u16 = 7000;
/// The client port of shard 0. Shard N listens N ports above it.
pub const CLIENT_PORT: u16 = 9000;

pub const PLAIN: &str = "plain";
const EXPIRING: &str = "expiring";
const COMPACTED: &str = "compacted";
pub const RISKY: &str = "risky";
pub const DEAD_LETTERS: &str = "dlq.plain";
pub const TRIMMED: &str = "trimmed";
pub const TRANSACTIONAL: &str = "transacted";
pub const TRANSACTIONAL_PARTITIONS: i32 = 2;
/// The `retention.bytes` of the topic whose records expire.
pub const EXPIRING_BYTES: u64 = 5000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition {
    pub topic: &'static str,
    pub index: i32,
}

impl Partition {
    /// Returns whether retention deletes this partition's old records.
    pub fn expires(self) -> bool {
        self.topic == EXPIRING
    }

    /// Returns whether the test sends DeleteRecords requests for this partition.
    pub fn is_trimmed(self) -> bool {
        self.topic == TRIMMED
    }

    pub fn is_compacted(self) -> bool {
        self.topic == COMPACTED
    }
}

pub fn cluster_address(host: SimHost) -> Address {
    Address {
        host: host.name(),
        port: CLUSTER_PORT,
    }
}

#[derive(Debug)]
pub struct Scenario {
    /// The number of nodes. A node beyond the first [`VOTERS`] starts without a vote.
    pub node_count: u16,
    pub fsync: Fsync,
    /// The partitions that the non-transactional producers and consumers use.
    pub partitions: Vec<Partition>,
    /// Whether faults are injected. Without faults, leaders change only as planned, and even `acks=1` must lose
    /// nothing.
    pub has_faults: bool,
    /// If this is set, it takes the place of the random faults or planned changes.
    pub only_fault: Option<FocusedFault>,
    /// Whether the clients of `watcher.rs` run.
    pub has_watchers: bool,
    /// Whether the nodes' clocks differ from the true time.
    has_skew: bool,
    pub has_transactions: bool,
    /// Whether a share group reads the first partition.
    pub has_queue: bool,
    pub recreates_topic: bool,
    pub has_unclean_topic: bool,
    /// Whether the nodes have an object store, to which every topic is tiered that is not compacted.
    pub is_tiered: bool,
    /// Whether each node has two data directories, between which replicas are moved.
    pub has_two_dirs: bool,
    pub segment_bytes: u64,
    /// The value of `replica.lag.time.max.ms`.
    max_lag_ms: usize,
    /// The value of `auto.leader.rebalance.enable`.
    rebalances: bool,
}

impl Scenario {
    /// Returns a random scenario without tiered topics, which has a share group once in `queue_one_in` times.
    pub fn draw(queue_one_in: usize) -> Self {
        let others = [(PLAIN, 1), (EXPIRING, 0), (COMPACTED, 0), (TRIMMED, 0)]
            .into_iter()
            .filter(|_| one_in(4));
        Self {
            node_count: VOTERS + u16::from(one_in(3)),
            fsync: pick(&[Fsync::Always, Fsync::Always, Fsync::Interval, Fsync::Never]),
            partitions: [(PLAIN, 0)]
                .into_iter()
                .chain(others)
                .map(|(topic, index)| Partition { topic, index })
                .collect(),
            has_faults: !one_in(10),
            only_fault: None,
            has_watchers: !one_in(3),
            has_skew: one_in(2),
            has_transactions: one_in(2),
            has_queue: one_in(queue_one_in),
            recreates_topic: one_in(3),
            has_unclean_topic: one_in(3),
            is_tiered: false,
            has_two_dirs: one_in(4),
            segment_bytes: pick(&[2000, 6000, 100_000]),
            max_lag_ms: pick(&[1000, 1500, 4000]),
            rebalances: one_in(2),
        }
    }

    /// Gives each node a random clock error, if the scenario has skew. A clock may run 4.5% fast or slow, so two clocks
    /// may differ by 9%. That is just within the 10% that a lease allows for (`usable_micros` in
    /// `broker/node/leases/mod.rs`).
    pub fn skew_clocks(&self) {
        for host in (1..=self.node_count).map(SimHost).filter(|_| self.has_skew) {
            let head_start = Duration::from_secs(draw(100..100_000) as u64);
            let drift_ppm = pick(&[-45_000, 0, 45_000]);
            let skew = Skew {
                head_start,
                drift_ppm,
                wall_ms: draw(0..20_000) as i64 - 10_000,
            };
            world(|world| world.skews.insert(host, skew));
        }
    }

    /// Returns the partitions of the non-transactional clients and those of the transactional producers.
    pub fn all_partitions(&self) -> Vec<Partition> {
        let transactional = (0..TRANSACTIONAL_PARTITIONS)
            .filter(|_| self.has_transactions)
            .map(|index| Partition {
                topic: TRANSACTIONAL,
                index,
            });
        self.partitions.iter().copied().chain(transactional).collect()
    }

    /// Returns the settings with which a topic is created.
    pub fn topic_settings(&self, topic: &str) -> Vec<NewTopicConfig> {
        let is_compacted = topic == COMPACTED || topic == TRANSACTIONAL && !self.is_tiered;
        let expiring_bytes = EXPIRING_BYTES.to_string();
        let settings = [
            (topic == EXPIRING, "retention.bytes", &*expiring_bytes),
            (topic == RISKY, "unclean.leader.election.enable", "true"),
            (topic == DEAD_LETTERS, DEAD_LETTERS_ENABLE, "true"),
            // A batch of dead letters must fit the simulator's smallest segments.
            (topic == DEAD_LETTERS, "max.message.bytes", "1500"),
            (is_compacted, "cleanup.policy", "compact"),
            (is_compacted, "delete.retention.ms", "500"),
            (self.is_tiered && !is_compacted, "remote.storage.enable", "true"),
        ];
        let given = settings.into_iter().filter(|(applies, ..)| *applies);
        let settings = given.map(|(_, name, value)| NewTopicConfig {
            name: name.into(),
            value: Some(value.into()),
        });
        settings.collect()
    }

    /// Returns a node's configuration, with random values for the settings that may differ between nodes.
    pub fn config(&self, host: SimHost) -> NodeConfig {
        let mut config = NodeConfig {
            node_id: NodeId(host.0),
            data_dir: host.dir(),
            fsync: self.fsync,
            append_io: pick(&[AppendIo::Auto, AppendIo::Ring, AppendIo::Inline]),
            open_files_per_shard: pick(&[16, 1000]),
            shared_sync_min_logs: pick(&[1, 1, usize::MAX]),
            peers: (1..=VOTERS)
                .map(|id| (NodeId(id), cluster_address(SimHost(id))))
                .collect(),
            cluster_address: Some(cluster_address(host)),
            // With this small size, even a short run takes snapshots of the metadata log and sends them to nodes that
            // are behind.
            metadata_snapshot_bytes: 2 << 10,
            ..NodeConfig::default()
        };
        let settings = &mut config.settings;
        for (name, value) in [
            ("replica.lag.time.max.ms", self.max_lag_ms.to_string()),
            ("auto.leader.rebalance.enable", self.rebalances.to_string()),
            ("leader.imbalance.check.interval.seconds", draw(1..5).to_string()),
            ("log.index.interval.bytes", pick(&[0, 300, 4096]).to_string()),
            ("log.retention.check.interval.ms", draw(500..3000).to_string()),
            ("log.cleaner.backoff.ms", draw(500..3000).to_string()),
            ("log.cleaner.min.cleanable.ratio", "0.1".to_owned()),
            ("log.cleaner.dedupe.buffer.size", "4096".to_owned()),
            ("raudal.scrub.interval.ms", pick(&[3000, 1_000_000]).to_string()),
            ("offsets.topic.num.partitions", "1".to_owned()),
            ("transaction.state.log.num.partitions", "1".to_owned()),
            (
                "transaction.abort.timed.out.transaction.cleanup.interval.ms",
                draw(500..3000).to_string(),
            ),
            ("group.consumer.session.timeout.ms", "4000".to_owned()),
            ("auto.create.topics.enable", "false".to_owned()),
        ] {
            settings.set(name, &value).unwrap();
        }
        // These segment sizes are below the minimum that an operator may set, so that a few records fill many segments.
        settings.segment_bytes = self.segment_bytes;
        settings.offsets_segment_bytes = self.segment_bytes;
        settings.transaction_segment_bytes = self.segment_bytes;
        // The smaller of these sizes make the journal reuse its files after a few writes, exhaust the memory for
        // batches that are not yet in their segment's file, and make some batches bypass the journal.
        settings.journal_bytes = pick(&[64 << 10, 512 << 10]);
        settings.tail_memory_bytes = pick(&[4096, 1 << 20]);
        settings.journal_max_batch_bytes = pick(&[150, 1 << 20, 1 << 20]);
        settings.journal_writes_in_flight = draw(1..4);
        super::queue::shorten_deliveries(settings);
        if self.is_tiered {
            add_object_store(&mut config);
        }
        if self.has_two_dirs {
            super::two_dirs::add_second_dir(&mut config, host);
        }
        config.apply_cluster_defaults();
        config
    }
}

/// Gives a node an object store, and settings with which a few records are enough to be uploaded, to fill several pages
/// of a manifest and to leave the disk.
fn add_object_store(config: &mut NodeConfig) {
    config.object_store = Some(StoreConfig::directory("/simulated"));
    let settings = &mut config.settings;
    settings.local_retention_bytes = pick(&[0, 1000, 4000]);
    settings.local_retention_ms = pick(&[-2, 500, 500]);
    settings.remote_task_interval_ms = pick(&[100, 400]);
    settings.remote_generation_ms = 500;
    settings.upload_interval_ms = pick(&[0, 1500]);
    settings.remote_segment_bytes = pick(&[300, 1500, 100_000]);
    settings.manifest_page_segments = pick(&[2, 7]);
}
