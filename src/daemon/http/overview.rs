//! The whole cluster as the dashboard's tables show it: nodes, topics, partitions and groups.

use std::collections::BTreeMap;

use futures_util::future::join;
use serde_json::{Value, json};

use super::lag::{self, Groups, Lag, Readings, probe};
use super::observer::Observer;
use crate::metadata::{Image, Partition, Topic};
use crate::protocol::ids::{NodeId, Offset};

const MAX_TOPICS: usize = 500;
const MAX_PARTITIONS: usize = 5000;
const MAX_GROUP_ROWS: u32 = 500;

fn is_troubled(partition: &Partition) -> bool {
    !partition.has_leader() || partition.is_under_replicated()
}

/// The topics to list, each with the partitions to list. Those in trouble get the room first.
fn choose(image: &Image) -> Vec<(&Topic, Vec<i32>)> {
    let mut topics: Vec<_> = image.topics.values().map(|topic| (&**topic, Vec::new())).collect();
    topics.sort_by_cached_key(|(topic, _)| (!topic.partitions.iter().any(is_troubled), topic.is_internal()));
    topics.truncate(MAX_TOPICS);
    let mut room = MAX_PARTITIONS;
    for troubled in [true, false] {
        for (topic, chosen) in &mut topics {
            let before = chosen.len();
            let fitting = (0..).zip(&topic.partitions).filter(|(_, it)| is_troubled(it) == troubled);
            chosen.extend(fitting.map(|(index, _)| index).take(room));
            room -= chosen.len() - before;
            chosen.sort_unstable();
        }
    }
    topics
}

pub async fn gather(observer: &Observer) -> Value {
    let (shards, image) = join(observer.vitals(), observer.image()).await;
    let controller = shards.first().and_then(|shard| shard.vitals.quorum?.leader);
    let topics = choose(&image);
    let ends =
        topics.iter().flat_map(|(topic, chosen)| chosen.iter().map(|&it| probe(topic, it, Offset::NONE)));
    let groups = lag::groups(observer, &image, None, MAX_GROUP_ROWS).await;
    let readings = lag::read(observer, &image, &groups, ends.collect()).await;
    let partitions = || image.topics.values().flat_map(|topic| &topic.partitions);
    json!({
        "id": (!image.nodes.is_empty()).then(|| image.cluster_id.to_string()),
        "has_controller": controller.is_some(),
        "nodes": nodes(&image, controller),
        "topic_count": image.topics.len(),
        "partition_count": image.partition_count,
        "offline": partitions().filter(|it| !it.has_leader()).count(),
        "under_replicated": partitions().filter(|it| it.has_leader() && it.is_under_replicated()).count(),
        "topics": topics.iter().map(|(it, chosen)| topic(it, chosen, &readings)).collect::<Vec<_>>(),
        "groups": lags(&groups, &image, &readings),
        "omitted_groups": groups.omitted,
        "silent_coordinators": groups.silent,
    })
}

fn nodes(image: &Image, controller: Option<NodeId>) -> Vec<Value> {
    let mut counts = BTreeMap::<NodeId, (usize, usize)>::new();
    for partition in image.topics.values().flat_map(|topic| &topic.partitions) {
        for replica in &partition.replicas {
            let (held, led) = counts.entry(replica.node).or_default();
            (*held, *led) = (*held + 1, *led + usize::from(partition.leader == replica.node));
        }
    }
    let nodes = image.nodes.values().map(|node| {
        let (replicas, leaders) = counts.get(&node.id).copied().unwrap_or_default();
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

fn topic(topic: &Topic, chosen: &[i32], readings: &Readings) -> Value {
    let partitions = chosen.iter().map(|&index| {
        let partition = &topic.partitions[index as usize];
        let log = readings.get(&probe(topic, index, Offset::NONE));
        json!({
            "index": index,
            "leader": partition.has_leader().then(|| partition.leader_broker().0),
            "replicas": partition.replica_brokers().iter().map(|it| it.0).collect::<Vec<_>>(),
            "in_sync": partition.brokers_on(&partition.isr).iter().map(|it| it.0).collect::<Vec<_>>(),
            "start": log.map(|log| log.start.0),
            "end": log.map(|log| log.end.0),
            "size_bytes": log.map(|log| log.size_bytes),
        })
    });
    let all = || topic.partitions.iter();
    json!({
        "name": &*topic.name,
        "partition_count": topic.partitions.len(),
        "copies": all().map(|it| it.target_replicas().count()).min(),
        "offline": all().filter(|it| !it.has_leader()).count(),
        "under_replicated": all().filter(|it| it.has_leader() && it.is_under_replicated()).count(),
        "partitions": partitions.collect::<Vec<_>>(),
    })
}

fn lags(groups: &Groups, image: &Image, readings: &Readings) -> Vec<Value> {
    let groups = groups.listed.iter().map(|group| {
        let topics = group.topics.iter().map(|topic| {
            let Lag { records, seconds } = Lag::of(topic, image, readings);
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
        let sound =
            Partition { replicas: vec![Replica::default()], isr: vec![NodeId(0)], ..Default::default() };
        let mut image = Image::default();
        for number in 0..=MAX_TOPICS {
            let name: Arc<str> = format!("{number:04}").into();
            let mut partitions =
                vec![sound.clone(); if number == MAX_TOPICS { 2 * MAX_PARTITIONS } else { 20 }];
            partitions
                .last_mut()
                .filter(|_| number == MAX_TOPICS)
                .into_iter()
                .for_each(|it| it.leader = NodeId::NONE);
            image.topics.insert(name.clone(), Arc::new(Topic { name, partitions, ..Topic::default() }));
        }
        let chosen = choose(&image);
        assert_eq!((chosen.len(), chosen.iter().map(|(_, it)| it.len()).sum()), (MAX_TOPICS, MAX_PARTITIONS));
        assert_eq!(
            (&*chosen[0].0.name, chosen[0].1.last()),
            ("0500", Some(&(2 * MAX_PARTITIONS as i32 - 1)))
        );
    }
}
