//! Reads a cluster in four steps: two samples of every broker, a census, and some stored batches.
//!
//! Nothing here changes the cluster. In particular, groups are asked about at the broker that lists them,
//! because FindCoordinator would create `__consumer_offsets`.

mod batches;
mod broker_sample;
mod cluster_sample;
mod groups;
mod tally;
mod worker_pool;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use self::broker_sample::{Round, Stop, Visit};
use self::worker_pool::Crew;
use super::Options;
use super::observed::{Broker, Disk, Growth, Log, Observed, Partition, Topic};
use super::report::{Cause, Gaps};
use crate::client::{self, Cluster, PartitionName, address_of};
use crate::protocol::ids::{BrokerId, Offset};
use crate::protocol::wire::MetadataResponse;

/// So many hanging connection attempts cost no more time than one.
const BROKERS_AT_ONCE: usize = 128;
const MAX_BROKERS: usize = 4096;
const MAX_PARTITIONS: usize = 200_000;

pub fn observe(cluster: &mut Cluster, options: &Options) -> client::Result<(Observed, Gaps)> {
    let mut gaps = Gaps::default();
    let mut seen = layout(cluster.metadata(None)?, &mut gaps);
    let bootstrap = cluster.any()?.address().to_owned();
    let crew = Crew::new(cluster.options(), options.timeout);

    let mut first = sample(&crew, &seen, Round::First, &mut gaps);
    for (id, broker) in &mut seen.brokers {
        if let Some(visit) = first.get_mut(id) {
            (broker.failure, broker.settings) = (visit.failure.take(), std::mem::take(&mut visit.settings));
            broker.certificate_expiry_ms = visit.certificate_expiry_ms;
        }
    }
    // The time that was spent waiting for hanging ports counts towards the interval.
    let last_answer = first.values().filter_map(|visit| visit.ends_at).max();
    std::thread::sleep(options.interval.saturating_sub(last_answer.unwrap_or(Instant::now()).elapsed()));
    seen.now_ms = wall_ms();
    for (id, second) in sample(&crew, &seen, Round::Second, &mut gaps) {
        if let Some(first) = first.remove(&id) {
            compare(&mut seen, id, first, second);
        }
    }
    cluster_sample::take(&crew, bootstrap, &mut seen, &mut gaps);
    batches::read(&crew, &mut seen, &mut gaps);
    Ok((seen, gaps))
}

fn wall_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as i64)
}

fn layout(metadata: MetadataResponse, gaps: &mut Gaps) -> Observed {
    let mut seen = Observed { cluster_id: metadata.cluster_id.unwrap_or_default(), ..Default::default() };
    let beyond = metadata.brokers.len().saturating_sub(MAX_BROKERS);
    gaps.note("brokers", Cause::Limit, beyond, format!("at most {MAX_BROKERS} are examined"));
    for broker in metadata.brokers.iter().take(MAX_BROKERS) {
        let address = address_of(&broker.host, broker.port);
        seen.brokers.insert(broker.node_id, Broker { address, ..Default::default() });
    }
    let mut room = MAX_PARTITIONS;
    for found in metadata.topics {
        let name = found.name.unwrap_or_default();
        let described = client::check(found.error_code, None, || format!("find topic {name}"));
        if gaps.take("topics", 1, described).is_none() {
            continue;
        }
        let Some(left) = room.checked_sub(found.partitions.len()) else {
            gaps.note("topics", Cause::Limit, 1, format!("at most {MAX_PARTITIONS} partitions are examined"));
            continue;
        };
        room = left;
        let mut topic = Topic { id: found.topic_id, is_internal: found.is_internal, ..Default::default() };
        for found in found.partitions {
            let leader = Some(found.leader_id).filter(|&leader| leader != BrokerId::NONE);
            let behind = found.replica_nodes.iter().filter(|id| !found.isr_nodes.contains(id));
            let partition = Partition {
                leader,
                is_offline: leader.is_none(),
                behind: behind.copied().collect(),
                damaged: found
                    .offline_replicas
                    .into_iter()
                    .filter(|id| found.isr_nodes.contains(id))
                    .collect(),
                replicas: found.replica_nodes,
                in_sync: found.isr_nodes,
                ..Default::default()
            };
            topic.partitions.insert(found.partition_index, partition);
        }
        seen.topics.insert(name, topic);
    }
    seen
}

/// Visits every broker that has not failed yet.
fn sample(crew: &Crew, seen: &Observed, round: Round, gaps: &mut Gaps) -> BTreeMap<BrokerId, Visit> {
    let mut led = BTreeMap::<_, Vec<_>>::new();
    for (name, _, partition) in seen.partitions() {
        led.entry(partition.leader).or_default().push(name);
    }
    let cluster_id = Arc::<str>::from(&*seen.cluster_id);
    let stops =
        seen.brokers.iter().filter(|(_, broker)| broker.failure.is_none()).map(|(&id, broker)| Stop {
            id,
            address: broker.address.clone(),
            cluster_id: cluster_id.clone(),
            led: led.remove(&Some(id)).unwrap_or_default(),
            brokers: seen.brokers.len(),
            round,
        });
    let mut missed = Gaps::default();
    let visits = crew.run("brokers", stops.collect(), BROKERS_AT_ONCE, &mut missed, broker_sample::visit);
    gaps.overlay(missed);
    visits.into_iter().collect()
}

/// Turns a broker's two samples into sizes and rates.
fn compare(seen: &mut Observed, id: BrokerId, first: Visit, second: Visit) {
    let seconds = seconds_between(first.ends_at, second.ends_at);
    let sizes: BTreeMap<&PartitionName, _> = second.dirs.iter().flat_map(|dir| &dir.sizes).collect();
    for (name, &end) in &second.ends {
        let known = (first.marks.get(name), first.ends.get(name), second.marks.get(name));
        if let ((Some(&start), Some(&first_end), Some(&recent)), Some(partition)) =
            (known, seen.partition_mut(name))
        {
            let recent_start = if recent == Offset::NONE { end } else { recent };
            let size_bytes = sizes.get(name).copied().copied();
            partition.log = Some(Log { start, first_end, end, recent_start, seconds, size_bytes });
        }
    }
    let seconds = seconds_between(first.dirs_at, second.dirs_at);
    let before: BTreeMap<_, _> = first.dirs.into_iter().flat_map(|dir| dir.sizes).collect();
    let growth = |(name, size_bytes): (PartitionName, f64)| {
        let bytes_per_s = (size_bytes - before.get(&name)?) / seconds;
        // A replica that is catching up grows fast, but not for long.
        let is_in_sync = seen.partition(&name)?.1.in_sync.contains(&id);
        (bytes_per_s > 0.0 && is_in_sync).then_some(Growth { name, size_bytes, bytes_per_s })
    };
    let disks = second.dirs.into_iter().filter_map(|dir| {
        let (total_bytes, free_bytes) = dir.space?;
        let growing = dir.sizes.into_iter().filter_map(growth).collect();
        Some(Disk { path: dir.path, total_bytes, free_bytes, growing })
    });
    let disks = disks.collect();
    seen.brokers.entry(id).and_modify(|broker| broker.disks = disks);
    seen.groups.extend(groups::compare(&first.groups, second.groups));
}

/// Never 0, so that it can divide.
fn seconds_between(first: Option<Instant>, second: Option<Instant>) -> f64 {
    first.zip(second).map_or(f64::INFINITY, |(first, second)| (second - first).as_secs_f64().max(1e-3))
}
