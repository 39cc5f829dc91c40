//! Builds the JSON behind the dashboard's tables of the whole cluster: nodes, topics, partitions and groups.

use std::collections::BTreeMap;

use futures_util::future::join;
use serde_json::{Value, json};

use super::collector::MetricsCollector;
use super::lag::{self, Groups, Lag, LogOffsetsByQuery, offset_query};
use crate::metadata::{Image, Partition, Topic};
use crate::protocol::ids::{NodeId, Offset, PartitionIndex};

const MAX_TOPICS: usize = 500;
const MAX_PARTITIONS: usize = 5000;
const MAX_GROUP_ROWS: u32 = 500;

/// Returns whether a partition is offline or under-replicated.
fn is_unhealthy(partition: &Partition) -> bool {
    !partition.has_leader() || partition.is_under_replicated()
}

/// A topic that the dashboard lists.
struct ListedTopic<'a> {
    topic: &'a Topic,
    /// The indexes of the partitions to list, in ascending order.
    partitions: Vec<PartitionIndex>,
}

/// Chooses the topics and partitions to list. Unhealthy ones are chosen first, so that the limits do not hide them.
fn choose_topics(image: &Image) -> Vec<ListedTopic<'_>> {
    let mut topics: Vec<_> = image
        .topics
        .values()
        .map(|topic| ListedTopic {
            topic,
            partitions: Vec::new(),
        })
        .collect();
    topics.sort_by_cached_key(|ListedTopic { topic, .. }| {
        let is_healthy = !topic.partitions.iter().any(is_unhealthy);
        (is_healthy, topic.is_internal())
    });
    topics.truncate(MAX_TOPICS);
    let mut remaining = MAX_PARTITIONS;
    for wants_unhealthy in [true, false] {
        for ListedTopic { topic, partitions } in &mut topics {
            let before = partitions.len();
            let matching = topic
                .indexed_partitions()
                .filter(|(_, partition)| is_unhealthy(partition) == wants_unhealthy);
            partitions.extend(matching.map(|(index, _)| index).take(remaining));
            remaining -= partitions.len() - before;
            partitions.sort_unstable();
        }
    }
    topics
}

/// Returns the body of `/dashboard/cluster`.
pub async fn gather(collector: &MetricsCollector) -> Value {
    let (shards, image) = join(collector.shard_metrics(), collector.image()).await;
    let controller = shards.first().and_then(|shard| shard.metrics.quorum?.leader);
    let topics = choose_topics(&image);
    let ends = topics.iter().flat_map(|listed| {
        listed
            .partitions
            .iter()
            .map(|&index| offset_query(listed.topic, index, Offset::NONE))
    });
    let groups = lag::list_groups(collector, &image, None, MAX_GROUP_ROWS).await;
    let log_offsets = lag::query_leaders(collector, &image, &groups, ends.collect()).await;
    let partitions = || image.topics.values().flat_map(|topic| &topic.partitions);
    json!({
        "id": (!image.nodes.is_empty()).then(|| image.reported_cluster_id()),
        "has_controller": controller.is_some(),
        "nodes": nodes_json(&image, controller),
        "topic_count": image.topics.len(),
        "partition_count": image.partition_count,
        "offline": partitions().filter(|partition| !partition.has_leader()).count(),
        "under_replicated": partitions().filter(|partition| partition.has_leader() && partition.is_under_replicated()).count(),
        "topics": topics.iter().map(|listed| topic_json(listed, &log_offsets)).collect::<Vec<_>>(),
        "groups": groups_json(&groups, &image, &log_offsets),
        "omitted_groups": groups.omitted,
        "silent_coordinators": groups.unresponsive_coordinators,
    })
}

#[derive(Clone, Copy, Default)]
struct ReplicaCounts {
    replicas: usize,
    leaders: usize,
}

fn nodes_json(image: &Image, controller: Option<NodeId>) -> Vec<Value> {
    let mut counts_by_node = BTreeMap::<NodeId, ReplicaCounts>::new();
    for partition in image.topics.values().flat_map(|topic| &topic.partitions) {
        for replica in &partition.replicas {
            let counts = counts_by_node.entry(replica.node).or_default();
            counts.replicas += 1;
            counts.leaders += usize::from(partition.leader == replica.node);
        }
    }
    let nodes = image.nodes.values().map(|node| {
        let ReplicaCounts { replicas, leaders } = counts_by_node.get(&node.id).copied().unwrap_or_default();
        json!({
            "id": node.id.0,
            "address": node.shards.first().map(ToString::to_string),
            "rack": node.rack,
            "shards": node.shards.len(),
            "state": if node.has_stopped { "stopped" } else if node.is_fenced { "fenced" } else { "live" },
            "is_controller": controller == Some(node.id),
            "replicas": replicas,
            "leaders": leaders,
        })
    });
    nodes.collect()
}

fn topic_json(listed: &ListedTopic<'_>, log_offsets: &LogOffsetsByQuery) -> Value {
    let topic = listed.topic;
    let partitions = listed.partitions.iter().map(|&index| {
        let partition = &topic.partitions[index.position()];
        let log = log_offsets.get(&offset_query(topic, index, Offset::NONE));
        json!({
            "index": index.0,
            "leader": partition.has_leader().then(|| partition.leader_broker().0),
            "replicas": partition.replica_brokers().iter().map(|broker| broker.0).collect::<Vec<_>>(),
            "in_sync": partition.brokers_on(&partition.isr).iter().map(|broker| broker.0).collect::<Vec<_>>(),
            "start": log.map(|log| log.start.0),
            "end": log.map(|log| log.end.0),
            "size_bytes": log.map(|log| log.size_bytes),
        })
    });
    let all = || topic.partitions.iter();
    json!({
        "name": &*topic.name,
        "partition_count": topic.partitions.len(),
        "copies": all().map(|partition| partition.target_replicas().count()).min(),
        "offline": all().filter(|partition| !partition.has_leader()).count(),
        "under_replicated": all().filter(|partition| partition.has_leader() && partition.is_under_replicated()).count(),
        "partitions": partitions.collect::<Vec<_>>(),
    })
}

fn groups_json(groups: &Groups, image: &Image, log_offsets: &LogOffsetsByQuery) -> Vec<Value> {
    let groups = groups.listed.iter().map(|group| {
        let topics = group.topics.iter().map(|topic| {
            let Lag { records, seconds } = Lag::of(topic, image, log_offsets);
            json!({ "name": topic.name, "lag_records": records, "lag_seconds": seconds })
        });
        json!({ "name": group.name, "state": group.state, "members": group.members, "topics": topics.collect::<Vec<_>>() })
    });
    groups.collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::metadata::Replica;

    #[test]
    fn the_lists_are_bounded_and_never_crowd_out_a_partition_in_trouble() {
        let healthy = Partition {
            replicas: vec![Replica::default()],
            isr: vec![NodeId(0)],
            ..Default::default()
        };
        let mut image = Image::default();
        for number in 0..=MAX_TOPICS {
            let name: Arc<str> = format!("{number:04}").into();
            let mut partitions = vec![
                healthy.clone();
                if number == MAX_TOPICS {
                    2 * MAX_PARTITIONS
                } else {
                    20
                }
            ];
            if number == MAX_TOPICS {
                partitions.last_mut().unwrap().leader = NodeId::NONE;
            }
            image.topics.insert(
                name.clone(),
                Arc::new(Topic {
                    name,
                    partitions: partitions.into_iter().collect(),
                    ..Topic::default()
                }),
            );
        }
        let chosen = choose_topics(&image);
        let partition_count = chosen.iter().map(|listed| listed.partitions.len()).sum();
        assert_eq!((chosen.len(), partition_count), (MAX_TOPICS, MAX_PARTITIONS));
        assert_eq!(
            (&*chosen[0].topic.name, chosen[0].partitions.last()),
            ("0500", Some(&PartitionIndex::at(2 * MAX_PARTITIONS - 1)))
        );
    }
}
