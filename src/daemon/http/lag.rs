//! Measures consumer lag: asks coordinators what their groups have committed, and then asks each
//! partition's leader, on whichever node, what lies beyond that.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use super::observer::{Observer, ROUND};
use crate::broker::rpc::{GroupOffsetsRequest, LogOffsets, LogOffsetsRequest, OffsetQuery};
use crate::coordinator::group::{Allowance, Standing, TopicStanding};
use crate::metadata::{Image, OFFSETS_TOPIC, Topic};
use crate::protocol::ids::{BrokerId, NodeId, Offset};
use crate::util::text::printable;

/// The most committed offsets that are looked up at a time.
const MAX_OFFSETS: u32 = 50_000;
/// It bounds the answers that are in memory together.
const BROKERS_AT_ONCE: usize = 16;

/// What each leader has answered.
pub type Readings = BTreeMap<OffsetQuery, LogOffsets>;

#[derive(Default)]
pub struct Groups {
    /// By name.
    pub listed: Vec<Standing>,
    pub omitted: u64,
    /// The coordinators that did not answer, and whose groups are in neither of those.
    pub silent: usize,
}

/// The first groups by name that fit in `rows`, of one node's coordinators or of all.
pub async fn groups(observer: &Observer, image: &Image, node: Option<NodeId>, rows: u32) -> Groups {
    let partitions = image.topics.get(OFFSETS_TOPIC).into_iter().flat_map(|topic| &topic.partitions);
    let led = partitions.filter(|it| it.has_leader() && node.is_none_or(|node| it.leader == node));
    let coordinators: BTreeSet<_> = led.map(|partition| partition.leader_broker()).collect();
    let allowance = Allowance { rows, offsets: MAX_OFFSETS };
    let deadline = Instant::now() + ROUND;
    let surveys = coordinators
        .into_iter()
        .map(|broker| observer.send(deadline, broker, GroupOffsetsRequest { allowance }));
    let mut outcomes = stream::iter(surveys).buffer_unordered(BROKERS_AT_ONCE);
    let mut listed = Vec::new();
    let mut count = 0u64;
    let mut silent = 0;
    while let Some(outcome) = outcomes.next().await {
        silent += usize::from(outcome.is_none());
        let Some(outcome) = outcome else { continue };
        count = count.saturating_add(outcome.group_count);
        listed.extend(
            outcome.groups.into_iter().map(|group| Standing { name: printable(&group.name), ..group }),
        );
        listed.sort_by(|a, b| a.name.cmp(&b.name));
        // A group that is changing its coordinator may be told of twice.
        listed.dedup_by(|a, b| a.name == b.name);
        let mut left = allowance;
        listed.retain(|group| left.admit(group));
    }
    Groups { omitted: count.saturating_sub(listed.len() as u64), listed, silent }
}

pub fn probe(topic: &Topic, index: i32, offset: Offset) -> OffsetQuery {
    OffsetQuery { topic_id: topic.id, index, offset }
}

/// Looks up the groups' offsets, and `others`. What no leader answers for in time is left out.
pub async fn read(observer: &Observer, image: &Image, groups: &Groups, others: Vec<OffsetQuery>) -> Readings {
    let committed = groups.listed.iter().flat_map(|group| &group.topics).flat_map(|standing| {
        let topic = image.topics.get(standing.name.as_str());
        standing.partitions.iter().filter_map(move |it| Some(probe(topic?, it.index, it.committed)))
    });
    let mut by_leader = BTreeMap::<BrokerId, BTreeSet<OffsetQuery>>::new();
    for probe in committed.chain(others) {
        let partition =
            image.topic_by_id(probe.topic_id).and_then(|it| it.partitions.get(probe.index as usize));
        if let Some(partition) = partition.filter(|partition| partition.has_leader()) {
            by_leader.entry(partition.leader_broker()).or_default().insert(probe);
        }
    }
    let deadline = Instant::now() + ROUND;
    let surveys = by_leader.into_iter().map(async |(leader, probes)| {
        let outcome = observer
            .send(deadline, leader, LogOffsetsRequest { queries: probes.iter().copied().collect() })
            .await;
        let readings = probes.into_iter().zip(outcome.unwrap_or_default().logs);
        stream::iter(readings.filter(|(_, reading)| reading.end != Offset::NONE))
    });
    stream::iter(surveys).buffer_unordered(BROKERS_AT_ONCE).flatten().collect().await
}

/// One group's lag in one topic. A figure that lacks any partition is unknown, and not too low.
pub struct Lag {
    /// Summed over the partitions.
    pub records: Option<u64>,
    /// Of the partition that is furthest behind.
    pub seconds: Option<f64>,
}

impl Lag {
    pub fn of(standing: &TopicStanding, image: &Image, readings: &Readings) -> Self {
        let topic = image.topics.get(standing.name.as_str());
        let mut lag = Self { records: Some(0), seconds: Some(0.0) };
        for it in &standing.partitions {
            let reading = topic.and_then(|topic| readings.get(&probe(topic, it.index, it.committed)));
            let records = reading.map(|reading| (reading.end - it.committed).max(0) as u64);
            let age_ms = reading.map(|reading| reading.age_ms).filter(|age_ms| *age_ms >= 0);
            lag.records = lag.records.zip(records).map(|(sum, more)| sum.saturating_add(more));
            lag.seconds = lag.seconds.zip(age_ms).map(|(most, age_ms)| most.max(age_ms as f64 / 1e3));
        }
        lag
    }
}
