//! Measures consumer lag, which is a partition's high watermark minus a group's committed offset. It asks the
//! coordinators for the committed offsets, and then asks each partition's leader, on any node, for its high watermark.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use super::collector::{MetricsCollector, REQUEST_TIMEOUT};
use crate::broker::rpc::{GroupOffsetsRequest, LogOffsets, LogOffsetsRequest, OffsetQuery};
use crate::coordinator::group::{GroupOffsets, GroupOffsetsLimits, TopicOffsets};
use crate::metadata::{Image, OFFSETS_TOPIC, Topic};
use crate::protocol::ids::{BrokerId, NodeId, Offset, PartitionIndex};
use crate::util::text::printable;

/// The most brokers that are asked at once, which bounds the memory of their replies.
pub const BROKERS_AT_ONCE: usize = 16;

/// The leaders' replies, by query.
pub type LogOffsetsByQuery = BTreeMap<OffsetQuery, LogOffsets>;

/// The groups that the coordinators have reported, with their committed offsets.
#[derive(Default)]
pub struct Groups {
    /// The groups that fit within the limits, ordered by name.
    pub listed: Vec<GroupOffsets>,
    /// The number of groups that did not fit.
    pub omitted: u64,
    /// Whether some groups may be uncounted, because their coordinator did not answer, is loading or does not exist.
    pub has_missing_coordinators: bool,
}

impl Groups {
    /// Escapes the characters of names that cannot be shown. A group whose name then equals another's is omitted.
    pub fn with_printable_names(mut self) -> Self {
        let count = self.listed.len();
        for group in &mut self.listed {
            group.name = printable(&group.name);
        }
        sort_without_duplicates(&mut self.listed);
        self.omitted += (count - self.listed.len()) as u64;
        self
    }
}

fn sort_without_duplicates(groups: &mut Vec<GroupOffsets>) {
    groups.sort_by(|a, b| a.name.cmp(&b.name));
    groups.dedup_by(|a, b| a.name == b.name);
}

/// Returns the groups, in order of name, that fit within `limits`. The coordinators on `node` are asked, or with `None`
/// all coordinators.
pub async fn list_groups(
    collector: &MetricsCollector,
    image: &Image,
    node: Option<NodeId>,
    limits: GroupOffsetsLimits,
) -> Groups {
    let partitions = || {
        let topic = image.topics.get(OFFSETS_TOPIC);
        topic.into_iter().flat_map(|topic| &topic.partitions)
    };
    let led = partitions()
        .filter(|partition| partition.has_leader() && node.is_none_or(|node| partition.leader == node));
    let coordinators: BTreeSet<_> = led.map(|partition| partition.leader_broker()).collect();
    let deadline = Instant::now() + REQUEST_TIMEOUT;
    let requests = coordinators
        .into_iter()
        .map(|broker| collector.send(deadline, broker, GroupOffsetsRequest { limits }));
    let mut replies = stream::iter(requests).buffer_unordered(BROKERS_AT_ONCE);
    let mut listed = Vec::new();
    let mut count = 0u64;
    let mut has_missing_coordinators = partitions().any(|partition| !partition.has_leader());
    while let Some(reply) = replies.next().await {
        has_missing_coordinators |= reply.as_ref().is_none_or(|reply| reply.error_code.is_error());
        let Some(reply) = reply else { continue };
        count = count.saturating_add(reply.group_count);
        listed.extend(reply.groups);
        // A group that is moving between coordinators may be reported by both.
        sort_without_duplicates(&mut listed);
        let mut remaining = limits;
        listed.retain(|group| remaining.try_deduct(group));
    }
    Groups {
        omitted: count.saturating_sub(listed.len() as u64),
        listed,
        has_missing_coordinators,
    }
}

/// Returns the query for a partition's log offsets, and for the age of the record at `offset`.
pub fn offset_query(topic: &Topic, index: PartitionIndex, offset: Offset) -> OffsetQuery {
    OffsetQuery {
        topic_id: topic.id,
        index,
        offset,
    }
}

/// Asks the leaders about each of the groups' committed offsets, and about `others`. A query that no leader answers in
/// time is left out of the result.
pub async fn query_leaders(
    collector: &MetricsCollector,
    image: &Image,
    groups: &Groups,
    others: Vec<OffsetQuery>,
) -> LogOffsetsByQuery {
    let committed = groups
        .listed
        .iter()
        .flat_map(|group| &group.topics)
        .flat_map(|topic_offsets| {
            let topic = image.topics.get(topic_offsets.name.as_str());
            topic_offsets
                .partitions
                .iter()
                .filter_map(move |partition| Some(offset_query(topic?, partition.index, partition.committed)))
        });
    let mut by_leader = BTreeMap::<BrokerId, BTreeSet<OffsetQuery>>::new();
    for query in committed.chain(others) {
        let partition = image
            .topic_by_id(query.topic_id)
            .and_then(|topic| topic.partition(query.index));
        if let Some(partition) = partition.filter(|partition| partition.has_leader()) {
            by_leader
                .entry(partition.leader_broker())
                .or_default()
                .insert(query);
        }
    }
    let deadline = Instant::now() + REQUEST_TIMEOUT;
    let requests = by_leader.into_iter().map(async |(leader, queries)| {
        let reply = collector
            .send(
                deadline,
                leader,
                LogOffsetsRequest {
                    queries: queries.iter().copied().collect(),
                },
            )
            .await;
        let log_offsets = queries.into_iter().zip(reply.unwrap_or_default().logs);
        stream::iter(log_offsets.filter(|(_, offsets)| offsets.end != Offset::NONE))
    });
    stream::iter(requests)
        .buffer_unordered(BROKERS_AT_ONCE)
        .flatten()
        .collect()
        .await
}

/// One group's lag in one topic. A value is `None` if it is unknown for any partition, since it would otherwise be too
/// low.
#[derive(Default)]
pub struct Lag {
    /// The lag in offsets, summed over the partitions.
    pub records: Option<u64>,
    /// The age of the oldest record that the group has not consumed.
    pub seconds: Option<f64>,
}

impl Lag {
    pub fn of(topic_offsets: &TopicOffsets, image: &Image, log_offsets: &LogOffsetsByQuery) -> Self {
        let topic = image.topics.get(topic_offsets.name.as_str());
        let mut lag = Self {
            records: Some(0),
            seconds: Some(0.0),
        };
        for partition in &topic_offsets.partitions {
            let offsets = topic.and_then(|topic| {
                log_offsets.get(&offset_query(topic, partition.index, partition.committed))
            });
            let records = offsets.map(|offsets| (offsets.end - partition.committed).max(0) as u64);
            let age_ms = offsets
                .map(|offsets| offsets.age_ms)
                .filter(|age_ms| *age_ms >= 0);
            lag.records = lag
                .records
                .zip(records)
                .map(|(sum, more)| sum.saturating_add(more));
            lag.seconds = lag
                .seconds
                .zip(age_ms)
                .map(|(most, age_ms)| most.max(age_ms as f64 / 1e3));
        }
        lag
    }
}
