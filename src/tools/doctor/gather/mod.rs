//! Reads a cluster in four steps: two samples of every broker, one sample of the whole cluster, and some stored
//! batches.
//!
//! Nothing here changes the cluster. In particular, a group is read from the broker that lists it, because
//! FindCoordinator would create `__consumer_offsets`.

mod batch_reader;
mod batch_summary;
mod batches;
mod broker_sample;
mod cluster_sample;
mod groups;
mod worker_pool;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

pub use self::batch_reader::{BatchQuery, BatchSource};
use self::broker_sample::{BrokerSample, DiskSpace, LogDir, Round, SampleTarget};
use self::worker_pool::WorkerPool;
use super::Options;
use super::report::{Cause, UncheckedList};
use super::snapshot::{Broker, ClusterSnapshot, Disk, GrowingReplica, LogOffsets, Partition, Topic};
use crate::client::{self, Cluster, PartitionName, address_of};
use crate::protocol::ids::{BrokerId, Offset};
use crate::protocol::wire::MetadataResponse;

/// How many brokers are sampled at once. The number is high so that the connection attempts to many ports that hang all
/// time out together.
const BROKERS_AT_ONCE: usize = 128;
const MAX_BROKERS: usize = 4096;
const MAX_PARTITIONS: usize = 200_000;

/// Returns a snapshot of the cluster, and the list of what could not be read. Fails only if the bootstrap broker cannot
/// be reached or returns no metadata.
pub fn observe(
    cluster: &mut Cluster,
    options: &Options,
    source: Option<BatchSource>,
) -> client::Result<(ClusterSnapshot, UncheckedList)> {
    let mut unchecked = UncheckedList::default();
    let mut snapshot = snapshot_from_metadata(cluster.metadata(None)?, &mut unchecked);
    let bootstrap = cluster.any_broker()?.address().to_owned();
    let pool = WorkerPool::new(cluster.options(), options.timeout);

    let mut first = sample_brokers(&pool, &snapshot, Round::First, &mut unchecked);
    for (id, broker) in &mut snapshot.brokers {
        if let Some(sample) = first.get_mut(id) {
            broker.failure = sample.failure.take();
            broker.settings = std::mem::take(&mut sample.settings);
            broker.certificate_expiry_ms = sample.certificate_expiry_ms;
        }
    }
    // The interval counts from the last broker's answer. If the first round then went on waiting for a port that hangs,
    // the pause is shorter by that time.
    let last_answer = first.values().filter_map(|sample| sample.ends_at).max();
    std::thread::sleep(
        options
            .interval
            .saturating_sub(last_answer.unwrap_or(Instant::now()).elapsed()),
    );
    snapshot.now_ms = wall_ms();
    for (id, second) in sample_brokers(&pool, &snapshot, Round::Second, &mut unchecked) {
        if let Some(first) = first.remove(&id) {
            add_log_offsets(&mut snapshot, &first, &second);
            add_uploads(&mut snapshot, &second);
            snapshot
                .groups
                .extend(groups::compare(&first.groups, second.groups));
            let seconds = seconds_between(first.dirs_at, second.dirs_at);
            add_disks(&mut snapshot, id, first.dirs, second.dirs, seconds);
        }
    }
    cluster_sample::take(&pool, bootstrap, &mut snapshot, &mut unchecked);
    correct_tiered_sizes(&mut snapshot);
    batches::read(&pool, source, &mut snapshot, &mut unchecked);
    Ok((snapshot, unchecked))
}

fn wall_ms() -> i64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |elapsed| elapsed.as_millis() as i64)
}

/// Starts a snapshot with the brokers, topics and partitions of a Metadata response, up to the limits.
fn snapshot_from_metadata(metadata: MetadataResponse, unchecked: &mut UncheckedList) -> ClusterSnapshot {
    let mut snapshot = ClusterSnapshot {
        cluster_id: metadata.cluster_id.unwrap_or_default(),
        ..Default::default()
    };
    let excess_brokers = metadata.brokers.len().saturating_sub(MAX_BROKERS);
    unchecked.add(
        "brokers",
        Cause::Limit,
        excess_brokers,
        format!("at most {MAX_BROKERS} are examined"),
    );
    for broker in metadata.brokers.iter().take(MAX_BROKERS) {
        let address = address_of(&broker.host, broker.port);
        snapshot.brokers.insert(
            broker.node_id,
            Broker {
                address,
                ..Default::default()
            },
        );
    }
    let mut partitions_left = MAX_PARTITIONS;
    for found in metadata.topics {
        let name = found.name.unwrap_or_default();
        let described = client::check(found.error_code, None, || format!("find topic {name}"));
        if unchecked.ok_or_add("topics", 1, described).is_none() {
            continue;
        }
        let Some(left) = partitions_left.checked_sub(found.partitions.len()) else {
            unchecked.add(
                "topics",
                Cause::Limit,
                1,
                format!("at most {MAX_PARTITIONS} partitions are examined"),
            );
            continue;
        };
        partitions_left = left;
        let mut topic = Topic {
            id: found.topic_id,
            is_internal: found.is_internal,
            ..Default::default()
        };
        for found in found.partitions {
            let leader = Some(found.leader_id).filter(|&leader| leader != BrokerId::NONE);
            let out_of_sync = found
                .replica_nodes
                .iter()
                .filter(|id| !found.isr_nodes.contains(id));
            let partition = Partition {
                leader,
                is_offline: leader.is_none(),
                out_of_sync: out_of_sync.copied().collect(),
                damaged: found
                    .offline_replicas
                    .into_iter()
                    .filter(|id| found.isr_nodes.contains(id))
                    .collect(),
                replicas: found.replica_nodes,
                isr: found.isr_nodes,
                ..Default::default()
            };
            topic.partitions.insert(found.partition_index, partition);
        }
        snapshot.topics.insert(name, topic);
    }
    snapshot
}

/// Samples every broker whose address has not been found unusable.
fn sample_brokers(
    pool: &WorkerPool,
    snapshot: &ClusterSnapshot,
    round: Round,
    unchecked: &mut UncheckedList,
) -> BTreeMap<BrokerId, BrokerSample> {
    let mut led_partitions = BTreeMap::<_, Vec<_>>::new();
    for (name, _, partition) in snapshot.partitions() {
        led_partitions.entry(partition.leader).or_default().push(name);
    }
    let cluster_id = Arc::<str>::from(&*snapshot.cluster_id);
    let targets = snapshot
        .brokers
        .iter()
        .filter(|(_, broker)| broker.failure.is_none())
        .map(|(&id, broker)| SampleTarget {
            id,
            address: broker.address.clone(),
            cluster_id: cluster_id.clone(),
            led_partitions: led_partitions.remove(&Some(id)).unwrap_or_default(),
            broker_count: snapshot.brokers.len(),
            round,
        });
    let mut missed = UncheckedList::default();
    let samples = pool.run(
        "brokers",
        targets.collect(),
        BROKERS_AT_ONCE,
        &mut missed,
        broker_sample::take,
    );
    unchecked.merge_repeated(missed);
    samples.into_iter().collect()
}

/// Records the offsets and the size of each log that a broker reported in both of its samples.
fn add_log_offsets(snapshot: &mut ClusterSnapshot, first: &BrokerSample, second: &BrokerSample) {
    let seconds = seconds_between(first.ends_at, second.ends_at);
    let sizes: BTreeMap<&PartitionName, _> = second.dirs.iter().flat_map(|dir| &dir.sizes).collect();
    for (name, &end) in &second.ends {
        if let Some(&start) = first.starts.get(name)
            && let Some(&first_end) = first.ends.get(name)
            && let Some(&recent) = second.starts.get(name)
            && let Some(partition) = snapshot.partition_mut(name)
        {
            // ListOffsets returns no offset if the log has no recent record.
            let recent_start = if recent == Offset::NONE { end } else { recent };
            let size_bytes = sizes.get(name).copied().copied();
            partition.log = Some(LogOffsets {
                start,
                first_end,
                end,
                recent_start,
                seconds,
                size_bytes,
            });
        }
    }
}

fn add_uploads(snapshot: &mut ClusterSnapshot, sample: &BrokerSample) {
    for (name, uploads) in sample.dirs.iter().flat_map(|dir| &dir.uploads) {
        if let Some(partition) = snapshot.partition_mut(name) {
            partition.uploads = Some(uploads.clone());
        }
    }
}

/// Replaces the size on the disk by that of the whole log, for each tiered partition. Kafka does not tell that size.
fn correct_tiered_sizes(snapshot: &mut ClusterSnapshot) {
    let tiered = snapshot
        .topics
        .values_mut()
        .filter(|topic| topic.settings.is_tiered());
    for partition in tiered.flat_map(|topic| topic.partitions.values_mut()) {
        if let Some(log) = &mut partition.log {
            log.size_bytes =
                (partition.uploads.as_ref()).map(|uploads| uploads.remote_bytes + uploads.unuploaded_bytes);
        }
    }
}

/// Records a broker's disks, and how fast each replica grew in the `seconds` between the two samples.
fn add_disks(
    snapshot: &mut ClusterSnapshot,
    id: BrokerId,
    first: Vec<LogDir>,
    second: Vec<LogDir>,
    seconds: f64,
) {
    let before: BTreeMap<_, _> = first.into_iter().flat_map(|dir| dir.sizes).collect();
    let growth = |(name, size_bytes): (PartitionName, f64)| {
        let bytes_per_s = (size_bytes - before.get(&name)?) / seconds;
        // A replica outside the ISR is ignored. It grows fast while it catches up, which would skew the forecast.
        let is_in_sync = snapshot.partition(&name)?.1.isr.contains(&id);
        (bytes_per_s > 0.0 && is_in_sync).then_some(GrowingReplica {
            name,
            size_bytes,
            bytes_per_s,
        })
    };
    let offline_dirs = second
        .iter()
        .filter(|dir| dir.is_offline)
        .map(|dir| dir.path.clone())
        .collect();
    let disks = second.into_iter().filter_map(|dir| {
        let DiskSpace {
            total_bytes,
            free_bytes,
        } = dir.space?;
        let growing = dir.sizes.into_iter().filter_map(growth).collect();
        Some(Disk {
            path: dir.path,
            total_bytes,
            free_bytes,
            growing,
        })
    });
    let disks = disks.collect();
    snapshot.brokers.entry(id).and_modify(|broker| {
        broker.disks = disks;
        broker.offline_dirs = offline_dirs;
    });
}

/// Returns the time between two readings as a divisor for rates. It is never 0, and it is infinite if a reading is
/// missing.
fn seconds_between(first: Option<Instant>, second: Option<Instant>) -> f64 {
    first.zip(second).map_or(f64::INFINITY, |(first, second)| {
        (second - first).as_secs_f64().max(1e-3)
    })
}
