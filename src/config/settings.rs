//! The table of broker settings. Flags, `--set`, DescribeConfigs and `docs/configuration.md` all come from it.
//!
//! To add a setting, add an entry to the table and read its field of [`Settings`]. Then run
//! `RAUDAL_TEST_WRITE_DOCS=1 cargo test --test reference` to update the documentation. To let a topic override the
//! setting, also add it to `TOPIC_SETTINGS` and `TopicSettings` in `topic.rs`.

use std::collections::BTreeSet;

use super::{Kind, Setting, SettingError};

const KIB: i64 = 1024;
const MIB: i64 = 1024 * KIB;
const INT_MAX: i64 = i32::MAX as i64;
const DAY_MS: i64 = 24 * 60 * 60 * 1000;
/// The upper limit for request and fetch sizes. It leaves space for a response's headers and one oversized batch under
/// the protocol's frame limit of 2 GiB.
const FRAME_MAX: i64 = 1000 * MIB;

/// Generates [`Settings`], with one typed field for each entry, and [`Settings::ALL`], with one [`Setting`] for each.
///
/// ```text
/// /// The help text, which must be exactly one line.
/// segment_bytes: u64 = "log.segment.bytes", Int 1024 * MIB, MIB..=INT_MAX, flag "segment-bytes";
/// ```
///
/// An entry gives the field and its Rust type, the setting's name, its [`Kind`], its default and its range. The
/// default and the range are `i64` for every kind, and the field's type must be able to hold the whole range:
///
/// - A `Boolean` is 0 or 1, and a `Double` is in millionths.
/// - A `String` or a `List` names its words after the range, as in `of ["compact", "delete"]`. The value of a
///   `String` is its word's index, and that of a `List` has one bit for each word.
///
/// The optional `flag` at the end gives the setting a command-line flag of its own. Use Kafka's name for a setting
/// that Kafka has, and the prefix `raudal.` for any other.
macro_rules! settings {
    ($(
        #[doc = $help:literal]
        $field:ident: $type:ident = $name:literal, $kind:ident $default:expr, $range:expr $(, of [$($word:literal),*])? $(, flag $flag:literal)?;
    )*) => {
        /// The value of every broker setting.
        #[derive(Clone, Debug)]
        pub struct Settings {
            $(#[doc = $help] pub $field: $type,)*
            /// The names of the settings that have been set.
            given: BTreeSet<&'static str>,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($field: settings!(@cast $type, $default),)* given: BTreeSet::new() }
            }
        }

        impl Settings {
            pub const ALL: &[Setting] = &[$(Setting {
                name: $name,
                flag: settings!(@flag $($flag)?),
                kind: Kind::$kind,
                default: $default,
                range: $range,
                words: &[$($($word),*)?],
                help: $help.trim_ascii(),
                get: |settings| settings.$field as i64,
                put: |settings, value| settings.$field = settings!(@cast $type, value),
            }),*];
        }
    };
    (@cast bool, $value:expr) => { $value != 0 };
    (@cast $type:ident, $value:expr) => { $value as $type };
    (@flag) => { None };
    (@flag $flag:literal) => { Some($flag) };
}

settings! {
    /// Whether a metadata request creates the topics that it names.
    auto_create_topics: bool = "auto.create.topics.enable", Boolean 1, 0..=1, flag "auto-create-topics";
    /// Whether topics may be deleted.
    delete_topics: bool = "delete.topic.enable", Boolean 1, 0..=1;
    /// The partitions of a topic whose creator names no number.
    num_partitions: i32 = "num.partitions", Int 1, 1..=10_000, flag "num-partitions";
    /// The replication factor of a topic whose creator names none. In a cluster the default is the number of peers, up to 3.
    default_replication_factor: i16 = "default.replication.factor", Int 1, 1..=i16::MAX as i64;
    /// The size at which a segment rolls.
    segment_bytes: u64 = "log.segment.bytes", Int 1024 * MIB, MIB..=INT_MAX, flag "segment-bytes";
    /// The span of record timestamps at which a segment rolls.
    segment_ms: i64 = "log.roll.ms", Long 7 * DAY_MS, 1..=i64::MAX, flag "segment-ms";
    /// The largest record batch, as sent.
    max_message_bytes: usize = "message.max.bytes", Int MIB + 12, 0..=INT_MAX, flag "max-message-bytes";
    /// The log bytes between two index entries.
    index_interval_bytes: u64 = "log.index.interval.bytes", Int 4 * KIB, 0..=INT_MAX;
    /// What keeps a log in bounds: retention, compaction, or both.
    cleanup_policy: u8 = "log.cleanup.policy", List 2, 0..=3, of ["compact", "delete"];
    /// How long a segment is kept after its newest record's timestamp, or -1 for ever.
    retention_ms: i64 = "log.retention.ms", Long 7 * DAY_MS, -1..=i64::MAX, flag "retention-ms";
    /// How much of each partition is kept, or -1 for all of it.
    retention_bytes: i64 = "log.retention.bytes", Long -1, -1..=i64::MAX, flag "retention-bytes";
    /// The pause between two rounds of retention.
    retention_check_ms: u64 = "log.retention.check.interval.ms", Long 300_000, 1..=365 * DAY_MS;
    /// The share of a log that must be new since its last compaction before it is compacted again.
    min_dirty_millionths: i64 = "log.cleaner.min.cleanable.ratio", Double 500_000, 0..=1_000_000;
    /// How long a tombstone stays after the first compaction that saw it.
    tombstone_retention_ms: i64 = "log.cleaner.delete.retention.ms", Long DAY_MS, 0..=i64::MAX;
    /// How old a record must be before it may be compacted.
    min_compaction_lag_ms: i64 = "log.cleaner.min.compaction.lag.ms", Long 0, 0..=i64::MAX;
    /// How old a record may get before its log is compacted, however little is new.
    max_compaction_lag_ms: i64 = "log.cleaner.max.compaction.lag.ms", Long i64::MAX, 1..=i64::MAX;
    /// The pause when no log needs compacting.
    cleaner_backoff_ms: u64 = "log.cleaner.backoff.ms", Long 15_000, 1..=365 * DAY_MS;
    /// The memory for keys while a shard compacts. More keys than fit take more passes.
    cleaner_buffer_bytes: usize = "log.cleaner.dedupe.buffer.size", Long 128 * MIB, KIB..=INT_MAX;
    /// How much each shard's compaction may read and write in a second.
    cleaner_bytes_per_second: u64 = "log.cleaner.io.max.bytes.per.second", Long 512 * MIB, KIB..=i64::MAX;
    /// How much of the node's logs the scrub reads in a second, in its search for damage.
    scrub_bytes_per_second: u64 = "raudal.scrub.bytes.per.second", Long 8 * MIB, KIB..=i64::MAX;
    /// The least time from the start of one pass of the scrub to the start of the next.
    scrub_interval_ms: u64 = "raudal.scrub.interval.ms", Long DAY_MS, 1..=3650 * DAY_MS;
    /// The free disk space below which appends are refused. It is never more than a tenth of the disk.
    disk_reserve_bytes: u64 = "raudal.disk.reserve.bytes", Long 1024 * MIB, 0..=i64::MAX;
    /// The codec that batches are stored in. With `producer`, they are stored as sent.
    compression_type: usize = "compression.type", String 5, 0..=5, of ["uncompressed", "gzip", "snappy", "lz4", "zstd", "producer"];
    /// Whether records keep their producer's timestamp or get the broker's.
    stamps_append_time: bool = "log.message.timestamp.type", String 0, 0..=1, of ["CreateTime", "LogAppendTime"];
    /// How far a producer's timestamp may lie behind the broker's clock.
    max_timestamp_lag_ms: i64 = "log.message.timestamp.before.max.ms", Long i64::MAX, 0..=i64::MAX;
    /// How far a producer's timestamp may lie ahead of the broker's clock.
    max_timestamp_lead_ms: i64 = "log.message.timestamp.after.max.ms", Long DAY_MS / 24, 0..=i64::MAX;
    /// The append that leaves this many records unsynced is synced before it is acknowledged.
    flush_records: i64 = "log.flush.interval.messages", Long i64::MAX, 1..=i64::MAX;
    /// A partition is synced in the next background round once its last sync is this old.
    flush_ms: u64 = "log.flush.interval.ms", Long i64::MAX, 0..=i64::MAX;
    /// The in-sync replicas that committing a record takes, up to as many as the partition has. With three or more peers the default is 2.
    min_in_sync_replicas: usize = "min.insync.replicas", Int 1, 1..=INT_MAX;
    /// Whether a partition with no complete replica left gets an incomplete one as its leader, which loses records.
    may_elect_unclean: bool = "unclean.leader.election.enable", Boolean 0, 0..=1;
    /// How long a follower may lag before it is out of sync.
    max_replica_lag_ms: u64 = "replica.lag.time.max.ms", Long 30_000, 100..=365 * DAY_MS;
    /// How long a node may be silent before its partitions get other leaders.
    node_timeout_ms: u64 = "broker.session.timeout.ms", Int 2000, 500..=INT_MAX;
    /// Whether leadership returns to each partition's first replica by itself.
    rebalances_leaders: bool = "auto.leader.rebalance.enable", Boolean 1, 0..=1;
    /// The pause between two rounds of returning leadership to each partition's first replica.
    leader_check_seconds: u64 = "leader.imbalance.check.interval.seconds", Long 15, 1..=INT_MAX;
    /// The bytes in a second that each shard sends to replicas that a reassignment is filling.
    leader_throttle_bytes: u64 = "leader.replication.throttled.rate", Long 100 * MIB, 1..=i64::MAX;
    /// The bytes in a second that each shard takes for replicas that a reassignment is filling.
    follower_throttle_bytes: u64 = "follower.replication.throttled.rate", Long 100 * MIB, 1..=i64::MAX;
    /// The pause between two rounds of background syncs and checkpoints.
    sync_interval_ms: u64 = "log.flush.scheduler.interval.ms", Long 1000, 1..=DAY_MS, flag "fsync-interval-ms";
    /// The most disk space for each shard's journal, which grows only under load. A full journal holds back acknowledgements.
    journal_bytes: u64 = "raudal.journal.bytes", Long 512 * MIB, 8 * MIB..=64 * 1024 * MIB, flag "journal-bytes";
    /// A larger batch skips the journal, and is written and synced in its own segment. With 0, every batch does.
    journal_max_batch_bytes: usize = "raudal.journal.max.batch.bytes", Int 256 * KIB, 0..=1_000_000, flag "journal-max-batch-bytes";
    /// How many groups each shard's journal writes at once.
    journal_writes_in_flight: usize = "raudal.journal.writes.in.flight", Int 1, 1..=8, flag "journal-writes-in-flight";
    /// The memory in which each shard's batches wait, once they are in the journal, to reach their segments in large writes.
    tail_memory_bytes: usize = "raudal.tail.memory.bytes", Long 64 * MIB, MIB..=64 * 1024 * MIB, flag "tail-memory-bytes";
    /// The most disk space reserved ahead of a busy partition's end, or 0 for none.
    preallocate_bytes: u64 = "raudal.preallocate.bytes", Int 64 * MIB, 0..=1024 * MIB, flag "preallocate-bytes";
    /// Start writing a partition back to disk each time it has grown by this much, or 0 to leave it to the kernel.
    writeback_bytes: u64 = "raudal.writeback.bytes", Int 0, 0..=1024 * MIB, flag "writeback-bytes";
    /// The largest request. A larger one closes its connection.
    max_request_bytes: usize = "socket.request.max.bytes", Int 100 * MIB, KIB..=FRAME_MAX;
    /// The most record bytes in one fetch reply, unless its first batch is larger.
    max_fetch_bytes: usize = "fetch.max.bytes", Int 55 * MIB, KIB..=FRAME_MAX;
    /// The most that one batch may decompress to.
    max_decompressed_bytes: usize = "raudal.max.decompressed.bytes", Int 64 * MIB, KIB..=INT_MAX;
    /// Each connection's kernel send buffer, or -1 to let the kernel tune it.
    send_buffer_bytes: i32 = "socket.send.buffer.bytes", Int -1, -1..=INT_MAX;
    /// Each connection's kernel receive buffer, or -1 to let the kernel tune it.
    receive_buffer_bytes: i32 = "socket.receive.buffer.bytes", Int -1, -1..=INT_MAX;
    /// The node's most connections. Left at its default, it becomes two fifths of the open-file limit.
    max_connections: usize = "max.connections", Int INT_MAX, 1..=INT_MAX, flag "max-connections";
    /// The node's most connections from one address.
    max_connections_per_address: usize = "max.connections.per.ip", Int INT_MAX, 0..=INT_MAX;
    /// How long a new connection may take for its TLS handshake and its SASL login together.
    handshake_timeout_ms: u64 = "raudal.handshake.timeout.ms", Int 10_000, 1..=INT_MAX;
    /// The largest request on a SASL listener before the client has logged in.
    max_login_bytes: usize = "sasl.server.max.receive.size", Int 16 * KIB, KIB..=INT_MAX;
    /// How long the response to a failed login is delayed.
    failed_login_delay_ms: u64 = "connection.failed.authentication.delay.ms", Int 100, 0..=INT_MAX;
    /// How long a SASL login lasts before the client must repeat it, or 0 for as long as its connection.
    session_lifetime_ms: u64 = "connections.max.reauth.ms", Long 0, 0..=i64::MAX;
    /// The most memory for each shard's large requests while they arrive. Further ones wait.
    request_memory_bytes: usize = "raudal.request.memory.bytes", Long 128 * MIB, 64 * KIB..=i64::MAX;
    /// The memory that each shard's large requests share while they are decoded, wait and are answered. Further ones wait.
    answer_memory_bytes: usize = "raudal.answer.memory.bytes", Long 128 * MIB, 64 * KIB..=i64::MAX;
    /// The most memory that answering one request may take. One request at a time may have this on top of what they share.
    max_answer_bytes: usize = "raudal.answer.max.bytes", Long 256 * MIB, MIB..=1024 * MIB;
    /// The most memory for each shard's large replies while they wait for their readers. Further ones hold up other large requests.
    reply_memory_bytes: usize = "raudal.reply.memory.bytes", Long 64 * MIB, 64 * KIB..=i64::MAX;
    /// How long a connection may stay silent before it is closed.
    max_idle_ms: u64 = "connections.max.idle.ms", Long 600_000, 1..=365 * DAY_MS;
    /// A request that takes this long is logged. Time that it asked to wait does not count.
    slow_request_ms: u64 = "raudal.slow.request.ms", Long 500, 0..=365 * DAY_MS, flag "slow-request-ms";
    /// The most topics that have metrics of their own.
    metrics_max_topics: usize = "raudal.metrics.max.topics", Int 1000, 0..=100_000;
    /// The most replicas on the node that have metrics of their own.
    metrics_max_partitions: usize = "raudal.metrics.max.partitions", Int 2000, 0..=100_000;
    /// The most groups whose lag the node reports. A group counts once for each topic that it has offsets in.
    metrics_max_groups: u32 = "raudal.metrics.max.groups", Int 2000, 0..=50_000;
    /// Each shard's most fetch sessions. Further consumers fetch without one.
    max_fetch_sessions: usize = "max.incremental.fetch.session.cache.slots", Int 1000, 0..=INT_MAX;
    /// The most partitions in one DescribeTopicPartitions reply.
    max_described_partitions: i32 = "max.request.partition.size.limit", Int 2000, 1..=INT_MAX;
    /// The most partitions in all topics together.
    max_partitions: usize = "raudal.max.partitions", Int 100_000, 1..=INT_MAX;
    /// How long a partition remembers an idempotent producer after its last append.
    producer_expiration_ms: i64 = "producer.id.expiration.ms", Int DAY_MS, 1..=INT_MAX;
    /// The most idempotent producers that a partition remembers. Further ones are refused until some expire.
    max_producers_per_partition: usize = "raudal.max.producers.per.partition", Int 500_000, 1..=1_000_000;
    /// The most memory for the producers that each shard's partitions remember. Further ones are refused until some expire.
    producer_memory_bytes: usize = "raudal.producer.memory.bytes", Long 512 * MIB, KIB..=i64::MAX;
    /// How long a new classic group waits after each arriving member for more of them.
    initial_rebalance_delay_ms: i32 = "group.initial.rebalance.delay.ms", Int 3000, 0..=INT_MAX;
    /// The shortest session timeout that a classic member may ask for.
    min_session_timeout_ms: i32 = "group.min.session.timeout.ms", Int 6000, 0..=INT_MAX;
    /// The longest session timeout that a classic member may ask for.
    max_session_timeout_ms: i32 = "group.max.session.timeout.ms", Int 1_800_000, 1..=INT_MAX;
    /// The most members of a classic group.
    max_classic_members: usize = "group.max.size", Int 10_000, 1..=INT_MAX;
    /// The most members of a consumer-protocol group.
    max_consumer_members: usize = "group.consumer.max.size", Int 10_000, 1..=INT_MAX;
    /// How long a consumer-protocol member may be silent before it is removed.
    consumer_session_timeout_ms: i32 = "group.consumer.session.timeout.ms", Int 45_000, 1..=INT_MAX;
    /// The pause between a consumer-protocol member's heartbeats.
    consumer_heartbeat_interval_ms: i32 = "group.consumer.heartbeat.interval.ms", Int 5000, 1..=INT_MAX;
    /// The most memory that each shard's groups, members and offsets may take.
    group_memory_bytes: usize = "raudal.group.memory.bytes", Long 512 * MIB, KIB..=i64::MAX;
    /// The most metadata that may be committed with an offset.
    max_offset_metadata_bytes: usize = "offset.metadata.max.bytes", Int 4 * KIB, 0..=INT_MAX;
    /// How long a coordinator waits for its records to be committed, or for its own loading.
    commit_timeout_ms: u64 = "offsets.commit.timeout.ms", Int 5000, 1..=INT_MAX;
    /// How long offsets are kept once no member reads their topic.
    offsets_retention_minutes: i64 = "offsets.retention.minutes", Int 7 * 24 * 60, 1..=INT_MAX;
    /// The pause between two rounds of removing expired offsets and empty groups.
    offsets_retention_check_ms: u64 = "offsets.retention.check.interval.ms", Long 600_000, 1..=365 * DAY_MS;
    /// The partitions that `__consumer_offsets` is created with.
    offsets_partitions: usize = "offsets.topic.num.partitions", Int 50, 1..=10_000;
    /// The copies that `__consumer_offsets` is created with and grows to, as far as there are nodes. In a cluster the default is the number of peers, up to 3.
    offsets_replication_factor: usize = "offsets.topic.replication.factor", Int 1, 1..=i16::MAX as i64;
    /// The segment size that `__consumer_offsets` is created with.
    offsets_segment_bytes: u64 = "offsets.topic.segment.bytes", Int 100 * MIB, MIB..=INT_MAX;
    /// The longest that a producer may ask for its transactions to last.
    max_transaction_timeout_ms: i32 = "transaction.max.timeout.ms", Int 900_000, 1..=INT_MAX;
    /// How long an unused transactional id is remembered.
    transactional_id_expiration_ms: i64 = "transactional.id.expiration.ms", Int 7 * DAY_MS, 1..=INT_MAX;
    /// The pause between two rounds of removing expired transactional ids.
    transactional_id_check_ms: u64 = "transaction.remove.expired.transaction.cleanup.interval.ms", Int 3_600_000, 1..=INT_MAX;
    /// How often, and after how long, a partition checks that a coordinator knows of each open transaction.
    hanging_check_ms: i64 = "transaction.abort.timed.out.transaction.cleanup.interval.ms", Int 10_000, 10..=INT_MAX;
    /// The most memory that each shard's transactional ids may take.
    transaction_memory_bytes: usize = "raudal.transaction.memory.bytes", Long 256 * MIB, KIB..=i64::MAX;
    /// The partitions that `__transaction_state` is created with.
    transaction_partitions: usize = "transaction.state.log.num.partitions", Int 50, 1..=10_000;
    /// The copies that `__transaction_state` is created with and grows to, as far as there are nodes. In a cluster the default is the number of peers, up to 3.
    transaction_replication_factor: usize = "transaction.state.log.replication.factor", Int 1, 1..=i16::MAX as i64;
    /// The segment size that `__transaction_state` is created with.
    transaction_segment_bytes: u64 = "transaction.state.log.segment.bytes", Int 100 * MIB, MIB..=INT_MAX;
}

impl Settings {
    /// Parses and checks `value`, and stores it in the setting with this name.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), SettingError> {
        let setting = Setting::named(name)?;
        (setting.put)(self, setting.parse(name, value)?);
        self.given.insert(setting.name);
        Ok(())
    }

    /// Returns whether the setting has been set, as opposed to being left at its default.
    pub fn is_given(&self, name: &str) -> bool {
        self.given.contains(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_setting_holds_both_ends_of_its_range_and_its_default() {
        for setting in Settings::ALL {
            assert_eq!(setting.value_in(&Settings::default()), setting.default);
            for value in [*setting.range.start(), *setting.range.end(), setting.default] {
                let mut settings = Settings::default();
                settings.set(setting.name, &setting.format_value(value)).unwrap();
                assert_eq!(setting.value_in(&settings), value, "{}", setting.name);
            }
        }
    }

    #[test]
    fn an_error_says_what_would_work() {
        let error = |name, value| Settings::default().set(name, value).unwrap_err().to_string();
        assert_eq!(
            error("num.partitions", "0"),
            "num.partitions must be a whole number from 1 to 10000, not '0'"
        );
        assert_eq!(error("delete.topic.enable", "1"), "delete.topic.enable must be true or false, not '1'");
        assert!(error("num.partition", "1").ends_with("did you mean num.partitions?"));
    }
}
