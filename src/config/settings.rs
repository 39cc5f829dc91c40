//! The table of broker settings. Flags, `--set`, DescribeConfigs and `docs/configuration.md` all come from it.
//!
//! To add a setting, add an entry to the table and read its field of [`Settings`]. Then run
//! `RAUDAL_TEST_WRITE_DOCS=1 cargo test --test reference -- --test-threads 1` to update the documentation. To let a
//! topic override the setting, also add it to `TOPIC_SETTINGS` and `TopicSettings` in `topic.rs`.

use std::collections::BTreeSet;

use super::setting::TextField;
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
/// that Kafka has, and the prefix `raudal.` for any other. The few settings that take any text come first, in `text`.
macro_rules! settings {
    (text { $(#[doc = $text_help:literal] $text_field:ident = $text_name:literal, $text_default:literal;)* } $(
        #[doc = $help:literal]
        $field:ident: $type:ident = $name:literal, $kind:ident $default:expr, $range:expr $(, of [$($word:literal),*])? $(, flag $flag:literal)?;
    )*) => {
        /// The value of every broker setting.
        #[derive(Clone, Debug)]
        pub struct Settings {
            $(#[doc = $help] pub $field: $type,)*
            $(#[doc = $text_help] pub $text_field: String,)*
            /// The names of the settings that have been set.
            given: BTreeSet<&'static str>,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self {
                    $($field: settings!(@cast $type, $default),)*
                    $($text_field: $text_default.to_owned(),)*
                    given: BTreeSet::new(),
                }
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
                text: None,
            },)* $(Setting::of_text($text_name, $text_help.trim_ascii(), TextField {
                default: $text_default,
                get: |settings| &settings.$text_field,
                put: |settings, text| settings.$text_field = text,
            })),*];
        }
    };
    (@cast bool, $value:expr) => { $value != 0 };
    (@cast $type:ident, $value:expr) => { $value as $type };
    (@flag) => { None };
    (@flag $flag:literal) => { Some($flag) };
}

settings! {
    text {
        /// The text with which the name of every dead-letter topic must start.
        dead_letter_topic_prefix = "errors.deadletterqueue.topic.name.prefix", "dlq.";
    }
    /// Whether a metadata request creates the topics that it names.
    auto_create_topics: bool = "auto.create.topics.enable", Boolean 1, 0..=1, flag "auto-create-topics";
    /// Whether topics may be deleted.
    delete_topics: bool = "delete.topic.enable", Boolean 1, 0..=1;
    /// The number of partitions for a topic that is created without one.
    num_partitions: i32 = "num.partitions", Int 1, 1..=10_000, flag "num-partitions";
    /// The replication factor for a topic that is created without one. In a cluster the default is the number of peers, up to 3.
    default_replication_factor: i16 = "default.replication.factor", Int 1, 1..=i16::MAX as i64;
    /// The size at which a segment rolls.
    segment_bytes: u64 = "log.segment.bytes", Int 1024 * MIB, MIB..=INT_MAX, flag "segment-bytes";
    /// A segment rolls when the timestamps of its records span this much time.
    segment_ms: i64 = "log.roll.ms", Long 7 * DAY_MS, 1..=i64::MAX, flag "segment-ms";
    /// The largest record batch that a producer may send, measured after compression.
    max_message_bytes: usize = "message.max.bytes", Int MIB + 12, 0..=INT_MAX, flag "max-message-bytes";
    /// The number of log bytes between two entries of a segment's index.
    index_interval_bytes: u64 = "log.index.interval.bytes", Int 4 * KIB, 0..=INT_MAX;
    /// How old records are removed: by retention (`delete`), by compaction (`compact`), or by both.
    cleanup_policy: u8 = "log.cleanup.policy", List 2, 0..=3, of ["compact", "delete"];
    /// How long a segment is kept after its newest record's timestamp, or -1 for ever.
    retention_ms: i64 = "log.retention.ms", Long 7 * DAY_MS, -1..=i64::MAX, flag "retention-ms";
    /// How many bytes of each partition retention keeps, or -1 for no limit.
    retention_bytes: i64 = "log.retention.bytes", Long -1, -1..=i64::MAX, flag "retention-bytes";
    /// The pause between two checks for segments that retention should delete.
    retention_check_ms: u64 = "log.retention.check.interval.ms", Long 300_000, 1..=365 * DAY_MS;
    /// How long a tiered topic's uploaded segment stays on the disk after its newest record's timestamp. -1 means for ever, and -2 as long as `retention.ms`.
    local_retention_ms: i64 = "log.local.retention.ms", Long -2, -2..=i64::MAX;
    /// How many bytes of each tiered partition stay on the disk once they are uploaded. -1 means no limit, and -2 as many as `retention.bytes`.
    local_retention_bytes: i64 = "log.local.retention.bytes", Long -2, -2..=i64::MAX;
    /// How old a segment's newest record must be before the segment is uploaded, unless its lag in bytes is reached first. 0 means no wait, and -1 the local retention time.
    copy_lag_ms: i64 = "log.remote.copy.lag.ms", Long 0, -1..=i64::MAX;
    /// How many bytes must follow a segment before it is uploaded, unless its lag in time is reached first. 0 means no wait, and -1 the local retention size.
    copy_lag_bytes: i64 = "log.remote.copy.lag.bytes", Long -1, -1..=i64::MAX;
    /// The pause between two checks for records to upload and remote segments to delete.
    remote_task_interval_ms: u64 = "remote.log.manager.task.interval.ms", Long 1000, 1..=DAY_MS;
    /// The longest time for which a tiered partition's committed records wait for more before they are uploaded, unless the topic sets a copy lag.
    upload_interval_ms: u64 = "raudal.remote.upload.interval.ms", Long 600_000, 0..=365 * DAY_MS;
    /// The largest segment in the object store, unless it is a single batch. A partition uploads whenever this much has collected.
    remote_segment_bytes: u64 = "raudal.remote.segment.bytes", Int 32 * MIB, KIB..=64 * MIB;
    /// How often a cluster with tiered topics leaves a sign in the object store, by which a copy of the cluster notices it. A node that starts waits for two such signs before it uploads or deletes.
    remote_generation_ms: u64 = "raudal.remote.generation.ms", Long 20_000, 100..=DAY_MS;
    /// How many remote segments one page of a partition's manifest lists.
    manifest_page_segments: usize = "raudal.remote.manifest.page.segments", Int 512, 1..=65_536;
    /// The share of a log that must be new since its last compaction before it is compacted again.
    min_dirty_millionths: i64 = "log.cleaner.min.cleanable.ratio", Double 500_000, 0..=1_000_000;
    /// How long a tombstone is kept after the first compaction that covered it.
    tombstone_retention_ms: i64 = "log.cleaner.delete.retention.ms", Long DAY_MS, 0..=i64::MAX;
    /// How old a record must be before it may be compacted.
    min_compaction_lag_ms: i64 = "log.cleaner.min.compaction.lag.ms", Long 0, 0..=i64::MAX;
    /// How old an uncompacted record may get before its log is compacted, even if the log is below the minimum dirty ratio.
    max_compaction_lag_ms: i64 = "log.cleaner.max.compaction.lag.ms", Long i64::MAX, 1..=i64::MAX;
    /// How long the log cleaner pauses when no log needs compacting.
    cleaner_backoff_ms: u64 = "log.cleaner.backoff.ms", Long 15_000, 1..=365 * DAY_MS;
    /// The memory for each shard's map of keys during compaction. If a log's keys do not fit, compaction takes several passes.
    cleaner_buffer_bytes: usize = "log.cleaner.dedupe.buffer.size", Long 128 * MIB, KIB..=INT_MAX;
    /// How much each shard's compaction may read and write in a second.
    cleaner_bytes_per_second: u64 = "log.cleaner.io.max.bytes.per.second", Long i64::MAX, KIB..=i64::MAX;
    /// How many bytes per second the node's scrub reads. The scrub checks the stored logs for damage in the background.
    scrub_bytes_per_second: u64 = "raudal.scrub.bytes.per.second", Long 8 * MIB, KIB..=i64::MAX;
    /// The least time from the start of one pass of the scrub to the start of the next.
    scrub_interval_ms: u64 = "raudal.scrub.interval.ms", Long DAY_MS, 1..=3650 * DAY_MS;
    /// Appends are refused when the free disk space falls below this. The reserve is capped at a tenth of the disk.
    disk_reserve_bytes: u64 = "raudal.disk.reserve.bytes", Long 1024 * MIB, 0..=i64::MAX;
    /// On a node with several data directories, how long a disk may take over a small synced write before its directory is taken offline.
    disk_timeout_ms: u64 = "raudal.disk.timeout.ms", Long 30_000, 1000..=DAY_MS;
    /// The most bytes per second that each shard copies when it moves replicas between data directories.
    dir_move_throttle_bytes: u64 = "replica.alter.log.dirs.io.max.bytes.per.second", Long 100 * MIB, 1..=i64::MAX;
    /// The codec that batches are stored in. With `producer`, they are stored as sent.
    compression_type: usize = "compression.type", String 5, 0..=5, of ["uncompressed", "gzip", "snappy", "lz4", "zstd", "producer"];
    /// Whether records keep the producer's timestamp or get the time at which the broker appended them.
    stamps_append_time: bool = "log.message.timestamp.type", String 0, 0..=1, of ["CreateTime", "LogAppendTime"];
    /// How far a producer's timestamp may lie behind the broker's clock.
    max_timestamp_lag_ms: i64 = "log.message.timestamp.before.max.ms", Long i64::MAX, 0..=i64::MAX;
    /// How far a producer's timestamp may lie ahead of the broker's clock.
    max_timestamp_lead_ms: i64 = "log.message.timestamp.after.max.ms", Long DAY_MS / 24, 0..=i64::MAX;
    /// When this many of a partition's records are unsynced, the append that reached the number is synced before it is acknowledged.
    flush_records: i64 = "log.flush.interval.messages", Long i64::MAX, 1..=i64::MAX;
    /// Once a partition's last sync is this old, the next background sync includes the partition.
    flush_ms: u64 = "log.flush.interval.ms", Long i64::MAX, 0..=i64::MAX;
    /// The fewest in-sync replicas with which a record can be committed, capped at the partition's number of replicas. With three or more peers the default is 2.
    min_in_sync_replicas: usize = "min.insync.replicas", Int 1, 1..=INT_MAX;
    /// Whether a replica that may lack committed records can become the leader when no complete replica is available. This can lose records.
    may_elect_unclean: bool = "unclean.leader.election.enable", Boolean 0, 0..=1;
    /// How long a follower may lag behind its leader before it is removed from the in-sync replicas.
    max_replica_lag_ms: u64 = "replica.lag.time.max.ms", Long 30_000, 100..=365 * DAY_MS;
    /// How long a node may go without sending a heartbeat before its partitions get other leaders.
    node_timeout_ms: u64 = "broker.session.timeout.ms", Int 2000, 500..=INT_MAX;
    /// Whether leadership automatically returns to each partition's preferred replica, which is its first.
    rebalances_leaders: bool = "auto.leader.rebalance.enable", Boolean 1, 0..=1;
    /// The pause between two checks for partitions whose leadership should return to the preferred replica.
    leader_check_seconds: u64 = "leader.imbalance.check.interval.seconds", Long 15, 1..=INT_MAX;
    /// Whether the node moves partitions from a busy shard to its less busy shards.
    balances_shards: bool = "raudal.balance.shards.enable", Boolean 1, 0..=1, flag "balance-shards";
    /// The pause between two measurements of the shards' load. Partitions move only after five in a row show the need.
    balance_interval_ms: u64 = "raudal.balance.interval.ms", Int 5000, 10..=60_000;
    /// The percentage of its time for which a shard must be busy before partitions move away from it.
    balance_busy_percent: u8 = "raudal.balance.busy.percent", Int 50, 1..=100;
    /// The most bytes per second that each shard sends to new replicas that are catching up during a reassignment.
    leader_throttle_bytes: u64 = "leader.replication.throttled.rate", Long 100 * MIB, 1..=i64::MAX;
    /// The most bytes per second that each shard fetches for its new replicas that are catching up during a reassignment.
    follower_throttle_bytes: u64 = "follower.replication.throttled.rate", Long 100 * MIB, 1..=i64::MAX;
    /// The pause between two runs of the background task that syncs logs and writes checkpoints.
    sync_interval_ms: u64 = "log.flush.scheduler.interval.ms", Long 1000, 1..=DAY_MS, flag "fsync-interval-ms";
    /// The most disk space for each shard's journal, which grows only under load. While the journal is full, acknowledgements are delayed under `--fsync always`, and batches skip the journal otherwise.
    journal_bytes: u64 = "raudal.journal.bytes", Long 512 * MIB, 8 * MIB..=64 * 1024 * MIB, flag "journal-bytes";
    /// The largest batch that goes through the journal. A larger one goes directly to its segment. The limit is at most 4 KiB unless `--fsync` is `always`. With 0, no batch uses the journal.
    journal_max_batch_bytes: usize = "raudal.journal.max.batch.bytes", Int 256 * KIB, 0..=1_000_000, flag "journal-max-batch-bytes";
    /// How many writes each shard's journal may have in progress at once.
    journal_writes_in_flight: usize = "raudal.journal.writes.in.flight", Int 1, 1..=8, flag "journal-writes-in-flight";
    /// Each shard's memory for batches that are in the journal but not yet in their segments. Collecting them allows larger writes.
    tail_memory_bytes: usize = "raudal.tail.memory.bytes", Long 64 * MIB, MIB..=64 * 1024 * MIB, flag "tail-memory-bytes";
    /// The most disk space reserved ahead of a busy partition's end, or 0 for none.
    preallocate_bytes: u64 = "raudal.preallocate.bytes", Int 64 * MIB, 0..=1024 * MIB, flag "preallocate-bytes";
    /// How much a partition may grow before the broker starts writing it back to disk, or 0 to leave that to the kernel.
    writeback_bytes: u64 = "raudal.writeback.bytes", Int 0, 0..=1024 * MIB, flag "writeback-bytes";
    /// The largest request. A connection that sends a larger one is closed.
    max_request_bytes: usize = "socket.request.max.bytes", Int 100 * MIB, KIB..=FRAME_MAX;
    /// The most record bytes in one fetch response, unless its first batch is larger.
    max_fetch_bytes: usize = "fetch.max.bytes", Int 55 * MIB, KIB..=FRAME_MAX;
    /// How long a fetch that has no records yet waits for them to be downloaded from the object store, if its own limit is shorter.
    remote_fetch_wait_ms: u64 = "remote.fetch.max.wait.ms", Int 500, 1..=INT_MAX;
    /// How long a ListOffsets request without a timeout of its own waits for the object store.
    remote_list_offsets_timeout_ms: u64 = "remote.list.offsets.request.timeout.ms", Long 30_000, 1..=INT_MAX;
    /// The most disk space for each shard's cache of records from the object store. The caches also take at most a quarter of the space that the logs leave free.
    remote_cache_bytes: u64 = "raudal.remote.cache.bytes", Long 1024 * MIB, MIB..=i64::MAX, flag "remote-cache-bytes";
    /// The largest record in a compressed batch that a producer may send, measured after decompression.
    max_decompressed_record_bytes: usize = "max.decompressed.message.bytes", Int INT_MAX - 8, 1..=INT_MAX - 8;
    /// The most that a producer's batch may decompress to. If this is left at its default, a topic allows only 64 MiB unless its own size limits call for more.
    max_decompressed_bytes: usize = "raudal.max.decompressed.bytes", Int 256 * MIB, KIB..=INT_MAX;
    /// Each connection's kernel send buffer, or -1 to let the kernel tune it.
    send_buffer_bytes: i32 = "socket.send.buffer.bytes", Int -1, -1..=INT_MAX;
    /// Each connection's kernel receive buffer, or -1 to let the kernel tune it.
    receive_buffer_bytes: i32 = "socket.receive.buffer.bytes", Int -1, -1..=INT_MAX;
    /// The most connections to the node. If this is left at its default or exceeds the open files allowed, the limit is two fifths of the open-file limit.
    max_connections: usize = "max.connections", Int INT_MAX, 1..=INT_MAX, flag "max-connections";
    /// The most connections to the node from one IP address.
    max_connections_per_address: usize = "max.connections.per.ip", Int INT_MAX, 0..=INT_MAX;
    /// The most new connections that each shard accepts in a second. Further ones wait.
    max_connections_per_second: u32 = "max.connection.creation.rate", Int INT_MAX, 0..=INT_MAX;
    /// How long a new connection may take for its TLS handshake and its SASL login together.
    handshake_timeout_ms: u64 = "raudal.handshake.timeout.ms", Int 10_000, 1..=INT_MAX;
    /// The largest request on a SASL listener before the client has logged in.
    max_login_bytes: usize = "sasl.server.max.receive.size", Int 16 * KIB, KIB..=INT_MAX;
    /// How long the response to a failed login is delayed.
    failed_login_delay_ms: u64 = "connection.failed.authentication.delay.ms", Int 100, 0..=INT_MAX;
    /// How long a SASL login is valid before the client must authenticate again, or 0 for no limit.
    session_lifetime_ms: u64 = "connections.max.reauth.ms", Long 0, 0..=i64::MAX;
    /// Each shard's memory for large requests that are being received. When it is used up, further large requests wait.
    request_memory_bytes: usize = "raudal.request.memory.bytes", Long 128 * MIB, 64 * KIB..=i64::MAX;
    /// Each shard's memory for large requests that are being processed. When it is used up, further large requests wait.
    handling_memory_bytes: usize = "raudal.handling.memory.bytes", Long 128 * MIB, 64 * KIB..=i64::MAX;
    /// The most memory that processing one request may take. One request at a time may use this much in addition to `raudal.handling.memory.bytes`.
    max_handling_bytes: usize = "raudal.handling.max.bytes", Long 256 * MIB, MIB..=1024 * MIB;
    /// Each shard's memory for large responses that clients have not read yet. When it is used up, further large responses delay other large requests.
    backlog_memory_bytes: usize = "raudal.reply.memory.bytes", Long 64 * MIB, 64 * KIB..=i64::MAX;
    /// How long a connection may be idle before it is closed.
    max_idle_ms: u64 = "connections.max.idle.ms", Long 600_000, 1..=365 * DAY_MS;
    /// A request that takes this long is logged. Waiting that the client asked for, such as a fetch's wait for records, does not count.
    slow_request_ms: u64 = "raudal.slow.request.ms", Long 500, 0..=365 * DAY_MS, flag "slow-request-ms";
    /// The most topics that have metrics of their own.
    metrics_max_topics: usize = "raudal.metrics.max.topics", Int 1000, 0..=100_000;
    /// The most replicas on the node that have metrics of their own.
    metrics_max_partitions: usize = "raudal.metrics.max.partitions", Int 2000, 0..=100_000;
    /// The most groups whose lag the node reports. A group counts once for each topic that it has offsets in. Also the most partitions of share groups.
    metrics_max_groups: u32 = "raudal.metrics.max.groups", Int 2000, 0..=50_000;
    /// The most fetch sessions on each shard. Further consumers fetch without a session.
    max_fetch_sessions: usize = "max.incremental.fetch.session.cache.slots", Int 1000, 0..=INT_MAX;
    /// The most share sessions on each shard. A share consumer needs one for each broker that it fetches from.
    max_share_sessions: usize = "group.share.max.share.sessions", Int 2000, 1..=INT_MAX;
    /// The most partitions in one DescribeTopicPartitions response.
    max_described_partitions: i32 = "max.request.partition.size.limit", Int 2000, 1..=INT_MAX;
    /// The most partitions in all topics together.
    max_partitions: usize = "raudal.max.partitions", Int 100_000, 1..=INT_MAX;
    /// How long a partition keeps the state of an idempotent producer after that producer's last append.
    producer_expiration_ms: i64 = "producer.id.expiration.ms", Int DAY_MS, 1..=INT_MAX;
    /// The most idempotent producers whose state one partition keeps. New producers are refused until some expire.
    max_producers_per_partition: usize = "raudal.max.producers.per.partition", Int 500_000, 1..=1_000_000;
    /// The most memory for the state of idempotent producers on each shard. New producers are refused until some expire.
    producer_memory_bytes: usize = "raudal.producer.memory.bytes", Long 512 * MIB, KIB..=i64::MAX;
    /// How long an empty classic group waits for more members before its first rebalance. Each new member restarts the wait.
    initial_rebalance_delay_ms: i32 = "group.initial.rebalance.delay.ms", Int 3000, 0..=INT_MAX;
    /// The shortest session timeout that a classic member may ask for.
    min_session_timeout_ms: i32 = "group.min.session.timeout.ms", Int 6000, 0..=INT_MAX;
    /// The longest session timeout that a classic member may ask for.
    max_session_timeout_ms: i32 = "group.max.session.timeout.ms", Int 1_800_000, 1..=INT_MAX;
    /// The most members of a classic group.
    max_classic_members: usize = "group.max.size", Int 10_000, 1..=INT_MAX;
    /// The most members of a consumer-protocol group.
    max_consumer_members: usize = "group.consumer.max.size", Int 10_000, 1..=INT_MAX;
    /// How long a consumer-protocol member may go without sending a heartbeat before it is removed from its group.
    consumer_session_timeout_ms: i32 = "group.consumer.session.timeout.ms", Int 45_000, 1..=INT_MAX;
    /// The pause between a consumer-protocol member's heartbeats.
    consumer_heartbeat_interval_ms: i32 = "group.consumer.heartbeat.interval.ms", Int 5000, 1..=INT_MAX;
    /// The lowest `consumer.session.timeout.ms` that a group may be given.
    min_consumer_session_ms: i32 = "group.consumer.min.session.timeout.ms", Int 45_000, 1..=INT_MAX;
    /// The highest `consumer.session.timeout.ms` that a group may be given.
    max_consumer_session_ms: i32 = "group.consumer.max.session.timeout.ms", Int 60_000, 1..=INT_MAX;
    /// The lowest `consumer.heartbeat.interval.ms` that a group may be given.
    min_consumer_heartbeat_ms: i32 = "group.consumer.min.heartbeat.interval.ms", Int 5000, 1..=INT_MAX;
    /// The highest `consumer.heartbeat.interval.ms` that a group may be given.
    max_consumer_heartbeat_ms: i32 = "group.consumer.max.heartbeat.interval.ms", Int 15_000, 1..=INT_MAX;
    /// The most members of a share group.
    max_share_members: usize = "group.share.max.size", Int 200, 1..=1000;
    /// How long a member of a share group may go without sending a heartbeat before it is removed from its group.
    share_session_ms: i32 = "group.share.session.timeout.ms", Int 45_000, 1..=INT_MAX;
    /// The lowest `share.session.timeout.ms` that a group may be given.
    min_share_session_ms: i32 = "group.share.min.session.timeout.ms", Int 45_000, 1..=INT_MAX;
    /// The highest `share.session.timeout.ms` that a group may be given.
    max_share_session_ms: i32 = "group.share.max.session.timeout.ms", Int 60_000, 1..=INT_MAX;
    /// The pause between the heartbeats of a share group's member.
    share_heartbeat_ms: i32 = "group.share.heartbeat.interval.ms", Int 5000, 1..=INT_MAX;
    /// The lowest `share.heartbeat.interval.ms` that a group may be given.
    min_share_heartbeat_ms: i32 = "group.share.min.heartbeat.interval.ms", Int 5000, 1..=INT_MAX;
    /// The highest `share.heartbeat.interval.ms` that a group may be given.
    max_share_heartbeat_ms: i32 = "group.share.max.heartbeat.interval.ms", Int 15_000, 1..=INT_MAX;
    /// How long a share group's member may hold a record before the record is delivered again.
    lock_duration_ms: i32 = "group.share.record.lock.duration.ms", Int 30_000, 1000..=3_600_000;
    /// The lowest `share.record.lock.duration.ms` that a group may be given.
    min_lock_duration_ms: i32 = "group.share.min.record.lock.duration.ms", Int 15_000, 1000..=30_000;
    /// The highest `share.record.lock.duration.ms` that a group may be given.
    max_lock_duration_ms: i32 = "group.share.max.record.lock.duration.ms", Int 60_000, 30_000..=3_600_000;
    /// How many times a record is delivered to a share group before the group gives up on it.
    delivery_limit: i32 = "group.share.delivery.count.limit", Int 5, 2..=10;
    /// The lowest `share.delivery.count.limit` that a group may be given.
    min_delivery_limit: i32 = "group.share.min.delivery.count.limit", Int 2, 2..=5;
    /// The highest `share.delivery.count.limit` that a group may be given.
    max_delivery_limit: i32 = "group.share.max.delivery.count.limit", Int 10, 5..=25;
    /// The most records of one partition that a share group may have in flight.
    lock_limit: i32 = "group.share.partition.max.record.locks", Int 2000, 100..=10_000;
    /// The lowest `share.partition.max.record.locks` that a group may be given.
    min_lock_limit: i32 = "group.share.min.partition.max.record.locks", Int 100, 100..=2000;
    /// The highest `share.partition.max.record.locks` that a group may be given.
    max_lock_limit: i32 = "group.share.max.partition.max.record.locks", Int 4000, 2000..=10_000;
    /// Whether a share group's dead-letter topic is created when the first dead letter needs it.
    auto_create_dead_letter_topics: bool = "errors.deadletterqueue.auto.create.topics.enable", Boolean 0, 0..=1;
    /// The most memory that each shard's groups, members and offsets may take.
    group_memory_bytes: usize = "raudal.group.memory.bytes", Long 512 * MIB, KIB..=i64::MAX;
    /// The most metadata that may be committed with an offset.
    max_offset_metadata_bytes: usize = "offset.metadata.max.bytes", Int 4 * KIB, 0..=INT_MAX;
    /// How long a request waits for its coordinator to load, or for the coordinator's records to be committed.
    commit_timeout_ms: u64 = "offsets.commit.timeout.ms", Int 5000, 1..=INT_MAX;
    /// How long a group's offsets are kept when no member subscribes to their topic.
    offsets_retention_minutes: i64 = "offsets.retention.minutes", Int 7 * 24 * 60, 1..=INT_MAX;
    /// The pause between two checks for expired offsets and empty groups.
    offsets_retention_check_ms: u64 = "offsets.retention.check.interval.ms", Long 600_000, 1..=365 * DAY_MS;
    /// The number of partitions that `__consumer_offsets` is created with.
    offsets_partitions: usize = "offsets.topic.num.partitions", Int 50, 1..=10_000;
    /// The replication factor of `__consumer_offsets`. With too few nodes, the topic starts with fewer replicas and gains more as nodes join. In a cluster the default is the number of peers, up to 3.
    offsets_replication_factor: usize = "offsets.topic.replication.factor", Int 1, 1..=i16::MAX as i64;
    /// The segment size that `__consumer_offsets` is created with.
    offsets_segment_bytes: u64 = "offsets.topic.segment.bytes", Int 100 * MIB, MIB..=INT_MAX;
    /// The longest transaction timeout that a producer may ask for.
    max_transaction_timeout_ms: i32 = "transaction.max.timeout.ms", Int 900_000, 1..=INT_MAX;
    /// How long the coordinator keeps a transactional id that is not in use.
    transactional_id_expiration_ms: i64 = "transactional.id.expiration.ms", Int 7 * DAY_MS, 1..=INT_MAX;
    /// The pause between two checks for expired transactional ids.
    transactional_id_check_ms: u64 = "transaction.remove.expired.transaction.cleanup.interval.ms", Int 3_600_000, 1..=INT_MAX;
    /// How often partition leaders look for hanging transactions. They ask the coordinators about each transaction that has been open for at least this long.
    hanging_check_ms: i64 = "transaction.abort.timed.out.transaction.cleanup.interval.ms", Int 10_000, 10..=INT_MAX;
    /// The most memory that each shard's transactional ids may take.
    transaction_memory_bytes: usize = "raudal.transaction.memory.bytes", Long 256 * MIB, KIB..=i64::MAX;
    /// The number of partitions that `__transaction_state` is created with.
    transaction_partitions: usize = "transaction.state.log.num.partitions", Int 50, 1..=10_000;
    /// The replication factor of `__transaction_state`. With too few nodes, the topic starts with fewer replicas and gains more as nodes join. In a cluster the default is the number of peers, up to 3.
    transaction_replication_factor: usize = "transaction.state.log.replication.factor", Int 1, 1..=i16::MAX as i64;
    /// The segment size that `__transaction_state` is created with.
    transaction_segment_bytes: u64 = "transaction.state.log.segment.bytes", Int 100 * MIB, MIB..=INT_MAX;
}

impl Settings {
    /// Parses and checks `value`, and stores it in the setting with this name.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), SettingError> {
        let setting = Setting::named(name)?;
        setting.store(self, value)?;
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
        for setting in Settings::ALL.iter().filter(|setting| setting.text.is_none()) {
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
        assert_eq!(
            error("delete.topic.enable", "1"),
            "delete.topic.enable must be true or false, not '1'"
        );
        assert!(error("num.partition", "1").ends_with("did you mean num.partitions?"));
    }
}
