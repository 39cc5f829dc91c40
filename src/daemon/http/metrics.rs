//! Builds the body of `/metrics`. Each metric is declared here once, with its help text and the source of its samples.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::{join, join3};

use super::collector::{MetricsCollector, ShardSnapshot, merge_histograms};
use super::lag::{self, Groups, Lag, LogOffsetsByQuery};
use super::metric_set::{Family, MetricSet, Value};
use super::queues::{Queues, list_queues};
use crate::broker::api;
use crate::broker::metrics::{PartitionMetrics, QueueFigures, ReplicaMetrics, ShardMetrics, TopicMetrics};
use crate::config::NodeConfig;
use crate::coordinator::group::GroupOffsetsLimits;
use crate::metadata::{Image, Partition, ProtocolVersion};
use crate::util::text::printable;

/// The data that was collected for one scrape.
#[derive(Default)]
struct Scrape {
    config: Arc<NodeConfig>,
    started_seconds: f64,
    image: Arc<Image>,
    shards: Vec<ShardSnapshot>,
    replica_metrics: Vec<Rc<ReplicaMetrics>>,
    groups: Groups,
    log_offsets: LogOffsetsByQuery,
    queues: Queues,
}

/// The most committed offsets from which a scrape computes lag. A group that does not fit is counted as omitted.
const MAX_COMMITTED_OFFSETS: u32 = 50_000;

/// Collects the node's metrics, and returns them in Prometheus's text format.
pub async fn scrape(collector: &MetricsCollector) -> String {
    let config = collector.config.clone();
    let (mut shards, image) = join(collector.shard_metrics(), collector.image()).await;
    let measure_lag = async {
        let limits = GroupOffsetsLimits {
            rows: config.settings.metrics_max_groups,
            offsets: MAX_COMMITTED_OFFSETS,
        };
        let groups = lag::list_groups(collector, &image, Some(config.node_id), limits).await;
        let groups = groups.with_printable_names();
        let log_offsets = lag::query_leaders(collector, &image, &groups, Vec::new()).await;
        (groups, log_offsets)
    };
    let queues = list_queues(
        collector,
        &image,
        Some(config.node_id),
        config.settings.metrics_max_groups,
    );
    let (snapshots, (groups, log_offsets), queues) =
        join3(collector.replica_metrics(), measure_lag, queues).await;
    for (shard, snapshot) in shards.iter_mut().zip(&snapshots) {
        shard.is_responsive &= snapshot.is_new;
    }
    let replica_metrics = snapshots.into_iter().map(|snapshot| snapshot.metrics).collect();
    let started_seconds = collector.started_unix_seconds;
    Scrape {
        config,
        started_seconds,
        image,
        shards,
        replica_metrics,
        groups,
        log_offsets,
        queues,
    }
    .to_metric_set()
    .into_text()
}

/// Returns every metric that a node may serve. The table of metrics in the docs is generated from this.
pub fn catalogue() -> Vec<Family> {
    Scrape::default().to_metric_set().families
}

/// Returns the process's resident memory.
fn resident_bytes() -> Option<usize> {
    let pages: usize = std::fs::read_to_string("/proc/self/statm")
        .ok()?
        .split(' ')
        .nth(1)?
        .parse()
        .ok()?;
    Some(pages * rustix::param::page_size())
}

/// The declaration of a metric whose samples come from values of type `T`.
struct Metric<T> {
    name: &'static str,
    help: &'static str,
    read: fn(&T) -> Value,
}

const fn metric<T>(name: &'static str, help: &'static str, read: fn(&T) -> Value) -> Metric<T> {
    Metric { name, help, read }
}

/// The number of topics, partitions, groups or lags that a scrape leaves out.
struct Omitted {
    kind: &'static str,
    count: u64,
}

#[rustfmt::skip]
const SHARD_METRICS: &[Metric<ShardMetrics>] = &[
    metric("raudal_produced_records_total", "Records that producers have stored, not counting duplicates from retries.", |it| it.meters.traffic.produced.records.get().into()),
    metric("raudal_produced_bytes_total", "Bytes of the batches that producers have stored, as they were sent.", |it| it.meters.traffic.produced.bytes.get().into()),
    metric("raudal_fetched_records_total", "Offsets sent to consumers, including those of transaction markers and of records that compaction has removed.", |it| it.meters.traffic.fetched.records.get().into()),
    metric("raudal_fetched_bytes_total", "Bytes of batches sent to consumers.", |it| it.meters.traffic.fetched.bytes.get().into()),
    metric("raudal_replication_sent_bytes_total", "Bytes of batches sent to followers.", |it| it.meters.bytes_to_followers.get().into()),
    metric("raudal_replication_received_bytes_total", "Bytes of batches received from leaders.", |it| it.meters.bytes_from_leaders.get().into()),
    metric("raudal_zero_copy_bytes_total", "Bytes sent to consumers and followers by sendfile.", |it| it.counters.sendfile_bytes.get().into()),
    metric("raudal_cold_read_bytes_total", "Bytes read from the disk because the page cache lacked them.", |it| it.cold_read_bytes.into()),
    metric("raudal_journal_groups_total", "Writes to the journal, each of which holds one group of appends.", |it| it.journal.groups.get().into()),
    metric("raudal_journal_entries_total", "Appends written to the journal.", |it| it.journal.entries.get().into()),
    metric("raudal_journal_written_bytes_total", "Bytes written to the journal, including padding.", |it| it.journal.written_bytes.get().into()),
    metric("raudal_journal_sync_duration_seconds", "Time to write and sync one group of appends in the journal.", |it| it.journal.write_times.clone().into()),
    metric("raudal_journal_used_bytes", "Bytes of the journal that a start after a crash would replay.", |it| it.journal.used_bytes.into()),
    metric("raudal_journal_disk_bytes", "Size of the journal's files, which raudal.journal.bytes bounds.", |it| it.journal.disk_bytes.into()),
    metric("raudal_journal_push_back_seconds_total", "Time that journal writes have waited for space in the journal, or for memory to hold batches until they are in their segments.", |it| it.journal.push_back.get().as_secs_f64().into()),
    metric("raudal_journal_failures_total", "Failures to write the journal or to prepare its files, after which appends go to their segments.", |it| it.journal.failures.get().into()),
    metric("raudal_tail_bytes", "Memory of the batches that are not yet written to their segment files.", |it| it.tail_bytes.into()),
    metric("raudal_producer_state_bytes", "Memory of the partitions' producer state, which raudal.producer.memory.bytes bounds.", |it| it.producer_bytes.into()),
    metric("raudal_producer_refusals_total", "Batches refused because their producer was new and a limit on producer state was reached.", |it| it.producer_refusals.into()),
    metric("raudal_requests_total", "Requests read.", |it| it.counters.requests.get().into()),
    metric("raudal_slow_requests_total", "Requests that took raudal.slow.request.ms or longer.", |it| it.meters.slow_requests.get().into()),
    metric("raudal_connections", "Open connections of clients.", |it| it.meters.connections.get().into()),
    metric("raudal_refused_connections_total", "Connections closed at once because a connection limit was reached.", |it| it.counters.refused_connections.get().into()),
    metric("raudal_failed_authentications_total", "Connections closed for a failed handshake or login.", |it| it.counters.failed_authentications.get().into()),
    metric("raudal_denied_operations_total", "Operations that ACLs have refused.", |it| it.counters.denials.get().into()),
    metric("raudal_throttled_seconds_total", "Time for which quotas have throttled clients.", |it| (it.counters.throttled_ms.get() as f64 / 1e3).into()),
    metric("raudal_shard_cpu_seconds_total", "CPU time of the shard's thread, and of the jobs that it gave to its helper threads.", |it| it.load.cpu.as_secs_f64().into()),
    metric("raudal_shard_busy_seconds_total", "Time that the shard was not idle, including time blocked in a system call or waiting for its CPU.", |it| it.load.busy.as_secs_f64().into()),
    metric("raudal_shard_stalls_total", "Times that the shard went 50 ms or more without looking for new work.", |it| it.load.stalls.into()),
    metric("raudal_shard_stalled_seconds_total", "Total length of the shard's stalls.", |it| it.load.stalled.as_secs_f64().into()),
    metric("raudal_shard_unanswered_requests", "Requests in progress, long polls included.", |it| it.meters.unanswered.get().into()),
    metric("raudal_shard_client_buffer_bytes", "Memory set aside for large requests and replies.", |it| it.held_bytes.into()),
    metric("raudal_shard_write_queue_bytes", "Bytes accepted and not yet written.", |it| it.queued_bytes.into()),
    metric("raudal_shard_io_uring", "1 if the shard's disk I/O goes through io_uring, and 0 if it runs on threads.", |it| it.load.uses_io_uring.into()),
    metric("raudal_shard_ring_operations", "Disk operations in flight on the ring and on the shard's threads.", |it| it.load.ring_operations.into()),
    metric("raudal_shard_out_of_disk", "1 while appends are refused because the disk is nearly full.", |it| it.is_disk_full.into()),
    metric("raudal_isr_shrinks_total", "Replicas that left the ISR of a partition that this shard leads.", |it| it.meters.isr_shrinks.get().into()),
    metric("raudal_isr_expansions_total", "Replicas that joined the ISR of a partition that this shard leads.", |it| it.meters.isr_expansions.get().into()),
    metric("raudal_leader_changes_total", "Times that a replica on this shard became the leader.", |it| it.meters.leader_changes.get().into()),
    metric("raudal_balancer_moves_total", "Replicas that moved from this shard to another of the node, to even out the load.", |it| it.meters.balancer_moves.get().into()),
    metric("raudal_object_store_requests_total", "Requests to the object store, not counting their retries.", |it| it.tiering.requests.into()),
    metric("raudal_object_store_failures_total", "Requests that the object store did not answer, or refused.", |it| it.tiering.failed_requests.into()),
    metric("raudal_object_store_sent_bytes_total", "Bytes of all objects that were stored.", |it| it.tiering.sent_bytes.into()),
    metric("raudal_object_store_received_bytes_total", "Bytes that were downloaded from the object store.", |it| it.tiering.received_bytes.into()),
    metric("raudal_remote_uploaded_segments_total", "Remote segments that were uploaded and confirmed.", |it| it.tiering.uploaded_segments.into()),
    metric("raudal_remote_uploaded_bytes_total", "Bytes of the batches that were uploaded and confirmed.", |it| it.tiering.uploaded_bytes.into()),
    metric("raudal_remote_upload_failures_total", "Failed attempts to upload or delete remote segments.", |it| it.tiering.failed_uploads.into()),
    metric("raudal_remote_read_bytes_total", "Bytes of remote segments that fetches have read from the cache.", |it| it.tiering.reads.read_bytes.get().into()),
    metric("raudal_remote_read_failures_total", "Failed attempts to download records that a client has asked for.", |it| it.tiering.reads.failures.get().into()),
    metric("raudal_remote_damaged_reads_total", "Attempts to read from the object store that met a damaged or missing object.", |it| it.tiering.reads.damaged_objects.get().into()),
    metric("raudal_remote_cache_misses_total", "Times that a reader of remote segments had to wait for a download.", |it| it.tiering.reads.misses.get().into()),
    metric("raudal_remote_cache_bytes", "Size of the cache of remote segments, which raudal.remote.cache.bytes bounds.", |it| it.tiering.reads.cache_bytes.into()),
];

#[rustfmt::skip]
const REPLICA_METRICS: &[Metric<ReplicaMetrics>] = &[
    metric("raudal_replicas", "Replicas on this shard.", |it| (it.online + it.offline).into()),
    metric("raudal_leader_replicas", "Replicas that lead.", |it| it.led.into()),
    metric("raudal_offline_replicas", "Replicas whose log has failed.", |it| it.offline.into()),
    metric("raudal_damaged_replicas", "Replicas that have stored batches which cannot be read.", |it| it.damaged.into()),
    metric("raudal_damaged_ranges_total", "Ranges of batches that were found damaged.", |it| it.damaged_ranges.into()),
    metric("raudal_repaired_bytes_total", "Damaged bytes that were overwritten with a good copy from another replica.", |it| it.repaired_bytes.into()),
    metric("raudal_scrubbed_bytes_total", "Bytes that the scrub has checked.", |it| it.scrubbed_bytes.into()),
    metric("raudal_log_size_bytes", "Size of the replicas' segments.", |it| it.size_bytes.into()),
    metric("raudal_compaction_backlog_bytes", "Size of the segments that may be compacted and have not been.", |it| it.uncompacted_bytes.into()),
    metric("raudal_remote_size_bytes", "Size of the remote segments of the partitions that this shard leads.", |it| it.remote_bytes.into()),
    metric("raudal_remote_upload_backlog_bytes", "Bytes of the tiered partitions that this shard leads which are not uploaded yet.", |it| it.unuploaded_bytes.into()),
    metric("raudal_remote_upload_overdue_seconds", "The longest time for which a partition has had an upload due without any succeeding.", |it| it.longest_overdue_upload.as_secs_f64().into()),
];

#[rustfmt::skip]
const TOPIC_METRICS: &[Metric<TopicMetrics>] = &[
    metric("raudal_topic_produced_records_total", "Records that producers have stored on this node.", |it| it.traffic.produced.records.get().into()),
    metric("raudal_topic_produced_bytes_total", "Bytes of the batches that producers have stored, as they were sent.", |it| it.traffic.produced.bytes.get().into()),
    metric("raudal_topic_fetched_records_total", "Offsets that this node sent to consumers.", |it| it.traffic.fetched.records.get().into()),
    metric("raudal_topic_fetched_bytes_total", "Bytes of batches that this node sent to consumers.", |it| it.traffic.fetched.bytes.get().into()),
    metric("raudal_topic_size_bytes", "Size of the topic's replicas on this node.", |it| it.size_bytes.into()),
];

#[rustfmt::skip]
const PARTITION_METRICS: &[Metric<PartitionMetrics>] = &[
    metric("raudal_partition_size_bytes", "Size of this node's replica.", |it| it.size_bytes.into()),
    metric("raudal_partition_start_offset", "The replica's log start offset.", |it| it.start.0.into()),
    metric("raudal_partition_high_watermark", "The replica's high watermark, below which its records are committed.", |it| it.high_watermark.0.into()),
    metric("raudal_partition_end_offset", "The replica's log end offset, which its next record will get.", |it| it.end.0.into()),
    metric("raudal_partition_leader", "1 if the replica is the leader, and 0 if it is a follower.", |it| it.leads.into()),
];

#[rustfmt::skip]
const QUEUE_METRICS: &[Metric<QueueFigures>] = &[
    metric("raudal_queue_backlog_records", "Records that a share group has not finished, including those in flight.", |it| it.backlog.into()),
    metric("raudal_queue_in_flight_records", "Records that the group's members hold.", |it| it.in_flight.into()),
    metric("raudal_queue_waiting_dead_letters", "Records that wait to be written to the dead-letter topic.", |it| it.waiting_dead_letters.into()),
    metric("raudal_queue_accepted_total", "Records that members have accepted.", |it| it.accepted.into()),
    metric("raudal_queue_redeliveries_total", "Deliveries that were not a record's first.", |it| it.redeliveries.into()),
    metric("raudal_queue_expired_locks_total", "Deliveries whose lock expired before they were acknowledged.", |it| it.expired_locks.into()),
    metric("raudal_queue_dead_letters_total", "Records written to the dead-letter topic.", |it| it.dead_letters.into()),
    metric("raudal_queue_discarded_total", "Records that were rejected or reached the delivery limit, in a group without a dead-letter topic.", |it| it.discarded.into()),
];

impl Scrape {
    fn to_metric_set(&self) -> MetricSet {
        let mut set = MetricSet::default();
        self.add_node_metrics(&mut set);
        self.add_token_metrics(&mut set);
        self.add_shard_metrics(&mut set);
        self.add_cluster_metrics(&mut set);
        let omitted = self
            .add_topic_metrics(&mut set)
            .into_iter()
            .chain(self.add_group_metrics(&mut set))
            .chain([self.add_queue_metrics(&mut set)]);
        let help = "Topics, partitions, groups and queues left out because of the raudal.metrics.max settings, and lags that could not be measured.";
        set.add(
            "raudal_metrics_omitted",
            help,
            ["kind"],
            omitted.map(|Omitted { kind, count }| ([kind.into()], count)),
        );
        set
    }

    fn add_node_metrics(&self, set: &mut MetricSet) {
        let about = [self.config.node_id.to_string(), env!("CARGO_PKG_VERSION").into()];
        set.add(
            "raudal_node_info",
            "Always 1.",
            ["node_id", "version"],
            [(about, true)],
        );
        let help = "The highest version of the protocol between nodes that this node speaks.";
        set.add_single(
            "raudal_node_protocol_version",
            help,
            Some(u64::from(ProtocolVersion::NEWEST.0)),
        );
        set.add_single(
            "process_start_time_seconds",
            "When the node started, in Unix time.",
            Some(self.started_seconds),
        );
        set.add_single(
            "process_cpu_seconds_total",
            "CPU time of all threads, including the kernel's io_uring workers.",
            Some(crate::runtime::linux::process_cpu_time().as_secs_f64()),
        );
        set.add_single(
            "process_resident_memory_bytes",
            "Resident memory.",
            resident_bytes(),
        );
        let limit = self.config.settings.max_connections;
        set.add_single(
            "raudal_connections_limit",
            "The node's max.connections.",
            Some(limit),
        );
        let help = "1 while the cluster port still accepts weaker authentication than this node's secret or certificate, because another node lacks it.";
        set.add_single(
            "raudal_cluster_port_switching",
            help,
            Some(u64::from(self.config.security.nodes.is_switching())),
        );
        let expiries = self.config.security.certificates().filter_map(|(listener, tls)| {
            Some((
                [listener.to_owned()],
                tls.validity()?.not_after.as_second() as f64,
            ))
        });
        let help = "When the certificate in use expires, in Unix time. The cluster port's certificate has the listener `cluster`.";
        set.add(
            "raudal_certificate_expiry_time_seconds",
            help,
            ["listener"],
            expiries,
        );
        let space = self
            .shards
            .iter()
            .filter(|it| it.is_responsive)
            .find_map(|it| it.metrics.meters.space.get());
        let help = "Size of the file system that holds the data. With several data directories, it is the fullest one.";
        set.add_single("raudal_disk_size_bytes", help, space.map(|it| it.total_bytes));
        set.add_single(
            "raudal_disk_free_bytes",
            "Free space of that file system.",
            space.map(|it| it.free_bytes),
        );
        let responsive = self.shards.iter().filter(|it| it.is_responsive);
        let dirs = Vec::from_iter(responsive.take(1).flat_map(|it| &it.metrics.dirs));
        let spaces = || {
            dirs.iter()
                .filter_map(|dir| Some(([dir.path.clone()], dir.space?)))
        };
        set.add(
            "raudal_data_dir_offline",
            "1 if the data directory has failed, or the node has started without it.",
            ["dir"],
            dirs.iter().map(|dir| ([dir.path.clone()], !dir.is_online)),
        );
        set.add(
            "raudal_data_dir_size_bytes",
            "Size of the data directory's file system.",
            ["dir"],
            spaces().map(|(labels, space)| (labels, space.total_bytes)),
        );
        set.add(
            "raudal_data_dir_free_bytes",
            "Free space of the data directory's file system.",
            ["dir"],
            spaces().map(|(labels, space)| (labels, space.free_bytes)),
        );

        let by_api = api::versions().into_iter().filter_map(|(name, api)| {
            let all = merge_histograms(&self.shards, |it| it.meters.latencies.of(api.api_key));
            let is_used = all.counts().any(|count| count > 0);
            // Produce and Fetch are listed even when unused, because a series that starts above zero hides its first
            // requests from Prometheus's `rate`.
            (is_used || ["Produce", "Fetch"].contains(&name)).then(|| ([name.to_owned()], all))
        });
        let help = "Time from reading a request to its answer, not counting waits that the client asked for, such as a long poll.";
        set.add("raudal_request_duration_seconds", help, ["api"], by_api);
        let syncs = merge_histograms(&self.shards, |it| Some(&it.sync_times));
        set.add_single(
            "raudal_fsync_duration_seconds",
            "Time to sync one partition.",
            Some(syncs),
        );
    }

    fn add_token_metrics(&self, set: &mut MetricSet) {
        let caches = || {
            let validators = self.config.security.token_validators();
            validators.map(|(listener, validator)| ([listener.to_owned()], &validator.cache))
        };
        let help = "1 if the latest attempt to fetch the OIDC provider's keys succeeded.";
        let states = caches().map(|(labels, cache)| (labels, cache.is_provider_up()));
        set.add("raudal_oauthbearer_provider_up", help, ["listener"], states);
        let help = "The provider's keys against which tokens are checked.";
        let counts = caches().map(|(labels, cache)| (labels, cache.keys().count()));
        set.add("raudal_oauthbearer_keys", help, ["listener"], counts);
    }

    fn add_shard_metrics(&self, set: &mut MetricSet) {
        let shards = || (0u16..).map(|id| [id.to_string()]);
        let help = "1 if the shard answered this scrape in time. If not, its last figures are repeated.";
        let responsive = self.shards.iter().map(|it| it.is_responsive);
        set.add(
            "raudal_shard_responsive",
            help,
            ["shard"],
            shards().zip(responsive),
        );
        for Metric { name, help, read } in SHARD_METRICS {
            set.add(
                name,
                help,
                ["shard"],
                shards().zip(self.shards.iter().map(|it| read(&it.metrics))),
            );
        }
        for Metric { name, help, read } in REPLICA_METRICS {
            set.add(
                name,
                help,
                ["shard"],
                shards().zip(self.replica_metrics.iter().map(|it| read(it))),
            );
        }
    }

    #[rustfmt::skip]
    fn add_cluster_metrics(&self, set: &mut MetricSet) {
        let node = self.config.node_id;
        let image = Some(&self.image).filter(|image| !image.nodes.is_empty());
        let count = |test: &dyn Fn(&Partition) -> bool| {
            image.map(|image| image.topics.values().flat_map(|it| &it.partitions).filter(|it| test(it)).count())
        };
        let nodes = |are_fenced| image.map(|image| image.nodes.values().filter(|it| it.is_fenced == are_fenced).count());
        set.add_single("raudal_under_replicated_partitions", "Partitions that this node leads with a replica outside the ISR, other than one being added.", count(&|it| it.leader == node && it.is_under_replicated()));
        set.add_single("raudal_under_min_isr_partitions", "Partitions that this node leads with an ISR smaller than min.insync.replicas.", count(&|it| it.leader == node && it.is_under_min_isr()));
        set.add_single("raudal_cluster_offline_partitions", "The cluster's partitions that have no leader.", count(&|it| !it.has_leader()));
        set.add_single("raudal_cluster_partitions", "The cluster's partitions.", image.map(|image| image.partition_count));
        set.add_single("raudal_cluster_topics", "The cluster's topics.", image.map(|image| image.topics.len()));
        set.add_single("raudal_cluster_live_nodes", "The cluster's nodes that are not fenced.", nodes(false));
        set.add_single("raudal_cluster_fenced_nodes", "The cluster's nodes that are fenced, because they have stopped or missed their heartbeats.", nodes(true));
        set.add_single("raudal_cluster_protocol_version", "The version of the protocol between nodes that the cluster uses.", image.map(|image| u64::from(image.protocol_version.0)));

        // A node that is still looking for its peers has no quorum state, and reports that it knows of no controller.
        let quorum = self.shards.first().map(|shard| shard.metrics.quorum.unwrap_or_default());
        set.add_single("raudal_quorum_has_leader", "1 if this node knows of a controller.", quorum.map(|it| it.leader.is_some()));
        set.add_single("raudal_quorum_is_leader", "1 if this node is the controller.", quorum.map(|it| it.leader == Some(node)));
        set.add_single("raudal_quorum_is_voter", "1 if this node is a voter in the metadata quorum.", quorum.map(|it| it.is_voter));
        set.add_single("raudal_quorum_voters", "Voters in the metadata quorum.", quorum.map(|it| it.voters));
        set.add_single("raudal_quorum_term", "The Raft term, which rises with each election.", quorum.map(|it| it.term));
        set.add_single("raudal_quorum_applied_index", "The last metadata entry that this node has applied.", quorum.map(|it| it.applied));
    }

    /// Adds the metrics of topics and partitions up to their limits, and returns how many were left out.
    fn add_topic_metrics(&self, set: &mut MetricSet) -> [Omitted; 2] {
        let settings = &self.config.settings;
        let mut topics = BTreeMap::<&str, TopicMetrics>::new();
        for (name, on_shard) in self.replica_metrics.iter().flat_map(|it| &it.topics) {
            let sum = topics.entry(name).or_default();
            sum.traffic.add(&on_shard.traffic);
            sum.size_bytes += on_shard.size_bytes;
        }
        for Metric { name, help, read } in TOPIC_METRICS {
            let listed = topics.iter().take(settings.metrics_max_topics);
            set.add(
                name,
                help,
                ["topic"],
                listed.map(|(topic, it)| ([topic.to_string()], read(it))),
            );
        }

        let mut replicas: Vec<_> = self.replica_metrics.iter().flat_map(|it| &it.replicas).collect();
        replicas.sort_by_key(|it| (&it.topic, it.index));
        // A replica that was moving between two shards may have been reported by both.
        replicas.dedup_by_key(|it| (&it.topic, it.index));
        replicas.truncate(settings.metrics_max_partitions);
        for Metric { name, help, read } in PARTITION_METRICS {
            let samples = replicas
                .iter()
                .map(|it| ([it.topic.to_string(), it.index.to_string()], read(it)));
            set.add(name, help, ["topic", "partition"], samples);
        }
        let online: usize = self.replica_metrics.iter().map(|it| it.online).sum();
        [
            Omitted {
                kind: "topics",
                count: self
                    .image
                    .topics
                    .len()
                    .saturating_sub(settings.metrics_max_topics) as u64,
            },
            Omitted {
                kind: "partitions",
                count: online.saturating_sub(settings.metrics_max_partitions) as u64,
            },
        ]
    }

    /// Adds the metrics of share groups in the partitions that this node leads, and returns how many were left out. Each
    /// partition has series of its own, because a sum would fall when a partition moves, which looks like a restart.
    fn add_queue_metrics(&self, set: &mut MetricSet) -> Omitted {
        // Two ids may be the same once they are escaped, and a scrape must not have a series twice.
        let mut by_labels = BTreeMap::new();
        for figures in &self.queues.listed {
            if let Some(topic) = self.image.topic_by_id(figures.partition.topic_id) {
                let index = figures.partition.index.to_string();
                by_labels.insert(
                    [printable(&figures.group), topic.name.to_string(), index],
                    figures,
                );
            }
        }
        for Metric { name, help, read } in QUEUE_METRICS {
            let samples = by_labels.iter().map(|(labels, it)| (labels.clone(), read(it)));
            set.add(name, help, ["group", "topic", "partition"], samples);
        }
        Omitted {
            kind: "queues",
            count: self.queues.omitted + (self.queues.listed.len() - by_labels.len()) as u64,
        }
    }

    /// Adds the metrics of the groups that this node coordinates, and returns how many groups and lags were left out.
    fn add_group_metrics(&self, set: &mut MetricSet) -> [Omitted; 2] {
        let members = self
            .groups
            .listed
            .iter()
            .map(|it| ([it.name.clone()], u64::from(it.members)));
        set.add(
            "raudal_group_members",
            "Members of a group that this node coordinates.",
            ["group"],
            members,
        );
        let mut lags = Vec::new();
        for group in &self.groups.listed {
            for topic in &group.topics {
                let labels = [group.name.clone(), topic.name.clone()];
                lags.push((labels, Lag::of(topic, &self.image, &self.log_offsets)));
            }
        }
        let records = lags
            .iter()
            .filter_map(|(labels, lag)| Some((labels.clone(), lag.records?)));
        let help = "High watermarks minus committed offsets, summed over the partitions.";
        set.add("raudal_group_lag_records", help, ["group", "topic"], records);
        let seconds = lags
            .iter()
            .filter_map(|(labels, lag)| Some((labels.clone(), lag.seconds?)));
        let help =
            "Age of the first record beyond the committed offset, in the partition where it is oldest.";
        set.add("raudal_group_lag_seconds", help, ["group", "topic"], seconds);
        let unknown = lags.iter().filter(|(_, lag)| lag.seconds.is_none()).count();
        [
            Omitted {
                kind: "groups",
                count: self.groups.omitted,
            },
            Omitted {
                kind: "lags",
                count: unknown as u64,
            },
        ]
    }
}
