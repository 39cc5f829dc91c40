//! What a seed fixes at its start: the nodes, their settings and the topics.

use std::time::Duration;

use super::{Host, draw, one_in, pick, world};
use crate::config::{Address, AppendIo, Fsync, NodeConfig};
use crate::protocol::ids::NodeId;
use crate::testing::sim::skew::Skew;

pub const VOTERS: u16 = 3;
pub const CLUSTER_PORT: u16 = 7000;
/// Shard 0's. The others follow it.
pub const CLIENT_PORT: u16 = 9000;

pub const PLAIN: &str = "plain";
const EXPIRING: &str = "expiring";
const COMPACTED: &str = "compacted";
pub const TRIMMED: &str = "trimmed";
pub const TRANSACTED: &str = "transacted";
pub const TRANSACTED_PARTITIONS: i32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition {
    pub topic: &'static str,
    pub index: i32,
}

impl Partition {
    pub fn expires(self) -> bool {
        self.topic == EXPIRING
    }

    /// Whether DeleteRecords is used on it.
    pub fn is_trimmed(self) -> bool {
        self.topic == TRIMMED
    }

    pub fn is_compacted(self) -> bool {
        self.topic == COMPACTED
    }

    pub fn topic_settings(self) -> &'static [(&'static str, &'static str)] {
        match self.topic {
            EXPIRING => &[("retention.bytes", "5000")],
            COMPACTED | TRANSACTED => &[("cleanup.policy", "compact"), ("delete.retention.ms", "500")],
            _ => &[],
        }
    }
}

pub fn cluster_address(host: Host) -> Address {
    Address { host: host.name(), port: CLUSTER_PORT }
}

#[derive(Debug)]
pub struct Scenario {
    /// Any beyond [`VOTERS`] has no vote at first.
    pub node_count: u16,
    pub fsync: Fsync,
    pub partitions: Vec<Partition>,
    /// Without faults, leaders change only as planned, and even `acks=1` must lose nothing.
    pub has_faults: bool,
    pub has_watchers: bool,
    has_skew: bool,
    pub has_transactions: bool,
    pub recreates_topic: bool,
    pub has_unclean_topic: bool,
    pub segment_bytes: u64,
    max_lag_ms: usize,
    rebalances: bool,
}

impl Scenario {
    pub fn draw() -> Self {
        let others =
            [(PLAIN, 1), (EXPIRING, 0), (COMPACTED, 0), (TRIMMED, 0)].into_iter().filter(|_| one_in(4));
        Self {
            node_count: VOTERS + u16::from(one_in(3)),
            fsync: pick(&[Fsync::Always, Fsync::Always, Fsync::Interval, Fsync::Never]),
            partitions: [(PLAIN, 0)]
                .into_iter()
                .chain(others)
                .map(|(topic, index)| Partition { topic, index })
                .collect(),
            has_faults: !one_in(10),
            has_watchers: !one_in(3),
            has_skew: one_in(2),
            has_transactions: one_in(2),
            recreates_topic: one_in(3),
            has_unclean_topic: one_in(3),
            segment_bytes: pick(&[2000, 6000, 100_000]),
            max_lag_ms: pick(&[1000, 1500, 4000]),
            rebalances: one_in(2),
        }
    }

    /// Any two clocks may differ by almost the tenth in speed that a lease allows for.
    pub fn skew_clocks(&self) {
        for host in (1..=self.node_count).map(Host).filter(|_| self.has_skew) {
            let head_start = Duration::from_secs(draw(100..100_000) as u64);
            let drift_ppm = pick(&[-45_000, 0, 45_000]);
            let skew = Skew { head_start, drift_ppm, wall_ms: draw(0..20_000) as i64 - 10_000 };
            world(|world| world.skews.insert(host, skew));
        }
    }

    /// Those of the plain clients, and of the transactors.
    pub fn all_partitions(&self) -> Vec<Partition> {
        let transacted = (0..TRANSACTED_PARTITIONS)
            .filter(|_| self.has_transactions)
            .map(|index| Partition { topic: TRANSACTED, index });
        self.partitions.iter().copied().chain(transacted).collect()
    }

    pub fn config(&self, host: Host) -> NodeConfig {
        let mut config = NodeConfig {
            node_id: NodeId(host.0),
            data_dir: host.dir(),
            fsync: self.fsync,
            append_io: pick(&[AppendIo::Auto, AppendIo::Ring, AppendIo::Inline]),
            open_files_per_shard: pick(&[16, 1000]),
            peers: (1..=VOTERS).map(|id| (NodeId(id), cluster_address(Host(id)))).collect(),
            cluster_address: Some(cluster_address(host)),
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
            ("transaction.abort.timed.out.transaction.cleanup.interval.ms", draw(500..3000).to_string()),
            ("group.consumer.session.timeout.ms", "4000".to_owned()),
            ("auto.create.topics.enable", "false".to_owned()),
        ] {
            settings.set(name, &value).unwrap();
        }
        // No operator may ask for segments this small, but a few records then make many.
        (settings.segment_bytes, settings.offsets_segment_bytes) = (self.segment_bytes, self.segment_bytes);
        settings.transaction_segment_bytes = self.segment_bytes;
        // The same goes for a journal whose files are reused after a few groups, and for the memory for tails.
        (settings.journal_bytes, settings.tail_memory_bytes) =
            (pick(&[64 << 10, 512 << 10]), pick(&[4096, 1 << 20]));
        settings.journal_max_batch_bytes = pick(&[150, 1 << 20, 1 << 20]);
        settings.journal_writes_in_flight = draw(1..4);
        config.apply_cluster_defaults();
        config
    }
}
