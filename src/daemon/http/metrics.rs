//! `/metrics`: declares each metric once, with its help and where its samples come from.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join;

use super::lag::{self, Groups, Lag, Readings};
use super::metric_set::{Family, Sheet, Value};
use super::observer::{Observer, ShardView, merged};
use crate::broker::api;
use crate::broker::metrics::{PartitionMetrics, ReplicaMetrics, ShardMetrics, TopicMetrics};
use crate::config::NodeConfig;
use crate::metadata::{Image, Partition, ProtocolVersion};

#[derive(Default)]
struct Scrape {
    config: Arc<NodeConfig>,
    started_seconds: f64,
    image: Arc<Image>,
    shards: Vec<ShardView>,
    holdings: Vec<Rc<ReplicaMetrics>>,
    groups: Groups,
    readings: Readings,
}

pub async fn scrape(observer: &Observer) -> String {
    let config = observer.config.clone();
    let (mut shards, image) = join(observer.vitals(), observer.image()).await;
    let lagging = async {
        let groups =
            lag::groups(observer, &image, Some(config.node_id), config.settings.metrics_max_groups).await;
        (lag::read(observer, &image, &groups, Vec::new()).await, groups)
    };
    let (holdings, (readings, groups)) = join(observer.holdings(), lagging).await;
    shards.iter_mut().zip(&holdings).for_each(|(shard, (is_new, _))| shard.is_responsive &= is_new);
    let holdings = holdings.into_iter().map(|(_, holdings)| holdings).collect();
    let started_seconds = observer.started_unix_seconds;
    Scrape { config, started_seconds, image, shards, holdings, groups, readings }.sheet().text()
}

/// Every metric that a node may serve.
pub fn catalogue() -> Vec<Family> {
    Scrape::default().sheet().0
}

fn resident_bytes() -> Option<usize> {
    let pages: usize = std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size())
}

/// A metric's name and help, and how to read it from one source.
type Row<T> = (&'static str, &'static str, fn(&T) -> Value);

#[rustfmt::skip]
const OF_SHARD: &[Row<ShardMetrics>] = &[
    ("raudal_produced_records_total", "Records that producers have stored, without retries.", |it| it.meters.traffic.produced.records.get().into()),
    ("raudal_produced_bytes_total", "Bytes of those records' batches, as sent.", |it| it.meters.traffic.produced.bytes.get().into()),
    ("raudal_fetched_records_total", "Offsets sent to consumers, which include markers and what compaction has removed.", |it| it.meters.traffic.fetched.records.get().into()),
    ("raudal_fetched_bytes_total", "Bytes of batches sent to consumers.", |it| it.meters.traffic.fetched.bytes.get().into()),
    ("raudal_replication_sent_bytes_total", "Bytes of batches sent to followers.", |it| it.meters.bytes_to_followers.get().into()),
    ("raudal_replication_received_bytes_total", "Bytes of batches received from leaders.", |it| it.meters.bytes_from_leaders.get().into()),
    ("raudal_zero_copy_bytes_total", "Bytes sent to consumers and followers by sendfile.", |it| it.counters.sendfile_bytes.get().into()),
    ("raudal_cold_read_bytes_total", "Bytes read from the disk because the page cache lacked them.", |it| it.cold_read_bytes.into()),
    ("raudal_journal_groups_total", "Groups written to the journal, each with one write.", |it| it.journal.groups.get().into()),
    ("raudal_journal_entries_total", "Appends in those groups.", |it| it.journal.entries.get().into()),
    ("raudal_journal_written_bytes_total", "Bytes of those groups, with their padding.", |it| it.journal.written_bytes.get().into()),
    ("raudal_journal_sync_duration_seconds", "Time to write and sync one group.", |it| it.journal.write_times.clone().into()),
    ("raudal_journal_used_bytes", "What a start after a crash would read of the journal.", |it| it.journal.used_bytes.into()),
    ("raudal_journal_disk_bytes", "Size of the journal's files, which raudal.journal.bytes bounds.", |it| it.journal.disk_bytes.into()),
    ("raudal_journal_push_back_seconds_total", "Time that groups have waited for room in the journal, or for memory for tails.", |it| it.journal.push_back.get().as_secs_f64().into()),
    ("raudal_journal_failures_total", "Failures to write the journal or to prepare its files, after which appends go to their segments.", |it| it.journal.failures.get().into()),
    ("raudal_tail_bytes", "Memory of the batches that are not in their segments yet.", |it| it.tail_bytes.into()),
    ("raudal_producer_state_bytes", "Memory of the producers that the partitions remember, which raudal.producer.memory.bytes bounds.", |it| it.producer_bytes.into()),
    ("raudal_producer_refusals_total", "Batches refused because their producer was new and found no room.", |it| it.producer_refusals.into()),
    ("raudal_requests_total", "Requests read.", |it| it.counters.requests.get().into()),
    ("raudal_slow_requests_total", "Requests that took raudal.slow.request.ms or longer.", |it| it.meters.slow_requests.get().into()),
    ("raudal_connections", "Open connections of clients.", |it| it.meters.connections.get().into()),
    ("raudal_refused_connections_total", "Connections closed at once, for a limit on their number.", |it| it.counters.refused_connections.get().into()),
    ("raudal_failed_authentications_total", "Connections closed for a failed handshake or login.", |it| it.counters.failed_authentications.get().into()),
    ("raudal_denied_operations_total", "Operations that ACLs have refused.", |it| it.counters.denials.get().into()),
    ("raudal_throttled_seconds_total", "The pauses that quotas have imposed.", |it| (it.counters.throttled_ms.get() as f64 / 1e3).into()),
    ("raudal_shard_cpu_seconds_total", "CPU time of the shard's thread.", |it| it.load.cpu.as_secs_f64().into()),
    ("raudal_shard_busy_seconds_total", "Time awake, which includes being blocked and waiting for the core.", |it| it.load.busy.as_secs_f64().into()),
    ("raudal_shard_stalls_total", "Times that the shard went 50 ms or more without looking for new work.", |it| it.load.stalls.into()),
    ("raudal_shard_stalled_seconds_total", "The length of those stalls.", |it| it.load.stalled.as_secs_f64().into()),
    ("raudal_shard_unanswered_requests", "Requests in progress, long polls included.", |it| it.meters.unanswered.get().into()),
    ("raudal_shard_client_buffer_bytes", "Memory set aside for large requests and replies.", |it| it.held_bytes.into()),
    ("raudal_shard_write_queue_bytes", "Bytes accepted and not yet written.", |it| it.queued_bytes.into()),
    ("raudal_shard_ring_operations", "Disk operations in flight on the ring and the helper threads.", |it| it.load.ring_operations.into()),
    ("raudal_shard_out_of_disk", "1 while appends are refused because the disk is nearly full.", |it| it.is_disk_full.into()),
    ("raudal_isr_shrinks_total", "Replicas that left the in-sync set of a partition led here.", |it| it.meters.isr_shrinks.get().into()),
    ("raudal_isr_expansions_total", "Replicas that joined the in-sync set of a partition led here.", |it| it.meters.isr_expansions.get().into()),
    ("raudal_leader_changes_total", "Times that a replica here took over as the leader.", |it| it.meters.leader_changes.get().into()),
];

#[rustfmt::skip]
const OF_HOLDINGS: &[Row<ReplicaMetrics>] = &[
    ("raudal_replicas", "Replicas held.", |it| (it.online + it.offline).into()),
    ("raudal_leader_replicas", "Replicas that lead.", |it| it.led.into()),
    ("raudal_offline_replicas", "Replicas whose log has failed.", |it| it.offline.into()),
    ("raudal_damaged_replicas", "Replicas that have stored batches which cannot be read.", |it| it.damaged.into()),
    ("raudal_damaged_ranges_total", "Ranges of batches that were found damaged.", |it| it.damaged_ranges.into()),
    ("raudal_repaired_bytes_total", "Damaged bytes that were overwritten with another replica's.", |it| it.repaired_bytes.into()),
    ("raudal_scrubbed_bytes_total", "Bytes that the scrub has checked.", |it| it.scrubbed_bytes.into()),
    ("raudal_log_size_bytes", "Size of the replicas' segments.", |it| it.size_bytes.into()),
    ("raudal_compaction_backlog_bytes", "Size of the segments that may be compacted and have not been.", |it| it.uncompacted_bytes.into()),
];

#[rustfmt::skip]
const OF_TOPIC: &[Row<TopicMetrics>] = &[
    ("raudal_topic_produced_records_total", "Records that producers have stored on this node.", |it| it.traffic.produced.records.get().into()),
    ("raudal_topic_produced_bytes_total", "Bytes of those records' batches, as sent.", |it| it.traffic.produced.bytes.get().into()),
    ("raudal_topic_fetched_records_total", "Offsets that this node sent to consumers.", |it| it.traffic.fetched.records.get().into()),
    ("raudal_topic_fetched_bytes_total", "Bytes of batches that this node sent to consumers.", |it| it.traffic.fetched.bytes.get().into()),
    ("raudal_topic_size_bytes", "Size of the topic's replicas on this node.", |it| it.size_bytes.into()),
];

#[rustfmt::skip]
const OF_REPLICA: &[Row<PartitionMetrics>] = &[
    ("raudal_partition_size_bytes", "Size of this node's replica.", |it| it.size_bytes.into()),
    ("raudal_partition_start_offset", "Its first offset.", |it| it.start.0.into()),
    ("raudal_partition_high_watermark", "The offset below which its records are committed.", |it| it.high_watermark.0.into()),
    ("raudal_partition_end_offset", "The offset that its next record will get.", |it| it.end.0.into()),
    ("raudal_partition_leader", "1 if it leads, and 0 if it follows.", |it| it.leads.into()),
];

impl Scrape {
    fn sheet(&self) -> Sheet {
        let mut sheet = Sheet::default();
        self.of_node(&mut sheet);
        self.of_shards(&mut sheet);
        self.of_cluster(&mut sheet);
        let omitted = self.of_topics(&mut sheet).into_iter().chain(self.of_groups(&mut sheet));
        let help = "Topics, partitions and groups beyond their bounds, and lags that could not be measured.";
        sheet.add(
            "raudal_metrics_omitted",
            help,
            ["kind"],
            omitted.map(|(kind, count)| ([kind.into()], count)),
        );
        sheet
    }

    fn of_node(&self, sheet: &mut Sheet) {
        let about = [self.config.node_id.to_string(), env!("CARGO_PKG_VERSION").into()];
        sheet.add("raudal_node_info", "Always 1.", ["node_id", "version"], [(about, true)]);
        let help = "The highest version of the protocol between nodes that this node speaks.";
        sheet.one("raudal_node_protocol_version", help, Some(u64::from(ProtocolVersion::NEWEST.0)));
        sheet.one(
            "process_start_time_seconds",
            "When the node started, in Unix time.",
            Some(self.started_seconds),
        );
        sheet.one("process_resident_memory_bytes", "Resident memory.", resident_bytes());
        let limit = self.config.settings.max_connections;
        sheet.one("raudal_connections_limit", "The node's max.connections.", Some(limit));
        let help = "1 while the cluster port accepts less than this node's own secret or certificate, because another node lacks that.";
        sheet.one(
            "raudal_cluster_port_switching",
            help,
            Some(u64::from(self.config.security.nodes.is_switching())),
        );
        let expiries = self.config.security.certificates().filter_map(|(listener, tls)| {
            Some(([listener.to_owned()], tls.validity()?.not_after.as_second() as f64))
        });
        let help = "When the certificate in use expires, in Unix time. That of the cluster port has the listener `cluster`.";
        sheet.add("raudal_certificate_expiry_time_seconds", help, ["listener"], expiries);
        let space =
            self.shards.iter().filter(|it| it.is_responsive).find_map(|it| it.vitals.meters.space.get());
        let help = "Size of the file system that holds the data.";
        sheet.one("raudal_disk_size_bytes", help, space.map(|it| it.total_bytes));
        sheet.one("raudal_disk_free_bytes", "Its free space.", space.map(|it| it.free_bytes));

        let by_api = api::versions().into_iter().filter_map(|(name, api)| {
            let all = merged(&self.shards, |it| it.meters.latencies.of(api.api_key));
            let is_used = all.counts().any(|count| count > 0);
            // A series that starts above zero hides its first requests from `rate`.
            (is_used || ["Produce", "Fetch"].contains(&name)).then(|| ([name.to_owned()], all))
        });
        let help = "Time from reading a request to its answer, without the waiting that it asked for.";
        sheet.add("raudal_request_duration_seconds", help, ["api"], by_api);
        let syncs = merged(&self.shards, |it| Some(&it.sync_times));
        sheet.one("raudal_fsync_duration_seconds", "Time to sync one partition.", Some(syncs));
    }

    fn of_shards(&self, sheet: &mut Sheet) {
        let shards = || (0u16..).map(|id| [id.to_string()]);
        let help = "1 if the shard answered this scrape in time. If not, its last figures are repeated.";
        let responsive = self.shards.iter().map(|it| it.is_responsive);
        sheet.add("raudal_shard_responsive", help, ["shard"], shards().zip(responsive));
        for (name, help, read) in OF_SHARD {
            sheet.add(name, help, ["shard"], shards().zip(self.shards.iter().map(|it| read(&it.vitals))));
        }
        for (name, help, read) in OF_HOLDINGS {
            sheet.add(name, help, ["shard"], shards().zip(self.holdings.iter().map(|it| read(it))));
        }
    }

    #[rustfmt::skip]
    fn of_cluster(&self, sheet: &mut Sheet) {
        let node = self.config.node_id;
        let image = Some(&self.image).filter(|image| !image.nodes.is_empty());
        let count = |test: &dyn Fn(&Partition) -> bool| {
            image.map(|image| image.topics.values().flat_map(|it| &it.partitions).filter(|it| test(it)).count())
        };
        let nodes = |are_fenced| image.map(|image| image.nodes.values().filter(|it| it.is_fenced == are_fenced).count());
        sheet.one("raudal_under_replicated_partitions", "Partitions led here that have a replica out of sync, other than one being added.", count(&|it| it.leader == node && it.is_under_replicated()));
        sheet.one("raudal_under_min_isr_partitions", "Partitions led here with fewer replicas in sync than min.insync.replicas.", count(&|it| it.leader == node && it.is_under_min_isr()));
        sheet.one("raudal_cluster_offline_partitions", "The cluster's partitions that have no leader.", count(&|it| !it.has_leader()));
        sheet.one("raudal_cluster_partitions", "The cluster's partitions.", image.map(|image| image.partition_count));
        sheet.one("raudal_cluster_topics", "The cluster's topics.", image.map(|image| image.topics.len()));
        sheet.one("raudal_cluster_live_nodes", "The cluster's nodes that serve.", nodes(false));
        sheet.one("raudal_cluster_fenced_nodes", "The cluster's nodes that have stopped or fallen silent.", nodes(true));
        sheet.one("raudal_cluster_protocol_version", "The version of the protocol between nodes that the cluster uses.", image.map(|image| u64::from(image.protocol_version.0)));

        // A node that is still looking for its peers knows of no controller.
        let quorum = self.shards.first().map(|shard| shard.vitals.quorum.unwrap_or_default());
        sheet.one("raudal_quorum_has_leader", "1 if this node knows of a controller.", quorum.map(|it| it.leader.is_some()));
        sheet.one("raudal_quorum_is_leader", "1 if this node is the controller.", quorum.map(|it| it.leader == Some(node)));
        sheet.one("raudal_quorum_is_voter", "1 if this node votes.", quorum.map(|it| it.is_voter));
        sheet.one("raudal_quorum_voters", "The nodes that vote.", quorum.map(|it| it.voters));
        sheet.one("raudal_quorum_term", "The Raft term, which rises with each election.", quorum.map(|it| it.term));
        sheet.one("raudal_quorum_applied_index", "The last metadata entry that this node has applied.", quorum.map(|it| it.applied));
    }

    fn of_topics(&self, sheet: &mut Sheet) -> [(&'static str, u64); 2] {
        let settings = &self.config.settings;
        let mut topics = BTreeMap::<&str, TopicMetrics>::new();
        for (name, figures) in self.holdings.iter().flat_map(|it| &it.topics) {
            let sum = topics.entry(name).or_default();
            sum.traffic.add(&figures.traffic);
            sum.size_bytes += figures.size_bytes;
        }
        for (name, help, read) in OF_TOPIC {
            let listed = topics.iter().take(settings.metrics_max_topics);
            sheet.add(name, help, ["topic"], listed.map(|(topic, it)| ([topic.to_string()], read(it))));
        }

        let mut replicas: Vec<_> = self.holdings.iter().flat_map(|it| &it.replicas).collect();
        replicas.sort_by_key(|it| (&it.topic, it.index));
        // Two shards may both have seen one that was moving between them.
        replicas.dedup_by_key(|it| (&it.topic, it.index));
        replicas.truncate(settings.metrics_max_partitions);
        for (name, help, read) in OF_REPLICA {
            let samples = replicas.iter().map(|it| ([it.topic.to_string(), it.index.to_string()], read(it)));
            sheet.add(name, help, ["topic", "partition"], samples);
        }
        let online: usize = self.holdings.iter().map(|it| it.online).sum();
        [
            ("topics", self.image.topics.len().saturating_sub(settings.metrics_max_topics) as u64),
            ("partitions", online.saturating_sub(settings.metrics_max_partitions) as u64),
        ]
    }

    fn of_groups(&self, sheet: &mut Sheet) -> [(&'static str, u64); 2] {
        let members = self.groups.listed.iter().map(|it| ([it.name.clone()], u64::from(it.members)));
        sheet.add(
            "raudal_group_members",
            "Members of a group that this node coordinates.",
            ["group"],
            members,
        );
        let lags: Vec<_> = (self.groups.listed.iter())
            .flat_map(|group| group.topics.iter().map(move |topic| (group, topic)))
            .map(|(group, topic)| {
                ([group.name.clone(), topic.name.clone()], Lag::of(topic, &self.image, &self.readings))
            })
            .collect();
        let records = lags.iter().filter_map(|(labels, lag)| Some((labels.clone(), lag.records?)));
        let help = "High watermarks less committed offsets, summed over the partitions.";
        sheet.add("raudal_group_lag_records", help, ["group", "topic"], records);
        let seconds = lags.iter().filter_map(|(labels, lag)| Some((labels.clone(), lag.seconds?)));
        let help =
            "Age of the first record beyond the committed offset, in the partition where it is oldest.";
        sheet.add("raudal_group_lag_seconds", help, ["group", "topic"], seconds);
        let unknown = lags.iter().filter(|(_, lag)| lag.seconds.is_none()).count();
        [("groups", self.groups.omitted), ("lags", unknown as u64)]
    }
}
