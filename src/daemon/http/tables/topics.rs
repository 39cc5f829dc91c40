//! Builds the dashboard's tables of topics and of one topic's partitions.

use futures_util::future::join;
use hyper::StatusCode;
use serde::Serialize;
use serde_json::Value;

use super::survey::{PartitionState, Survey, count_states};
use crate::broker::replicas::Lease;
use crate::broker::rpc::LogOffsets;
use crate::daemon::http::access::HttpError;
use crate::daemon::http::collector::MetricsCollector;
use crate::daemon::http::lag::{self, Groups, LogOffsetsByQuery, offset_query};
use crate::daemon::http::listing::{self, Row, SortKey};
use crate::daemon::http::query::Query;
use crate::metadata::{Partition, Topic};
use crate::protocol::ids::{BrokerId, Offset, PartitionIndex};

/// A topic's row. A sum is `None` if it is unknown for any partition, since it would otherwise be too low.
#[derive(Serialize)]
struct TopicRow<'a> {
    name: &'a str,
    /// The number of partitions in each state, with the worst state first.
    states: Vec<(PartitionState, usize)>,
    partitions: u64,
    /// The replication factor, which is that of the partition with the fewest replicas.
    replicas: Option<u64>,
    offsets: Option<i64>,
    size_bytes: Option<u64>,
}

impl TopicRow<'_> {
    fn worst_state(&self) -> Option<PartitionState> {
        self.states.first().map(|(state, _)| *state)
    }
}

impl Row for TopicRow<'_> {
    fn texts(&self) -> impl Iterator<Item = &str> {
        [self.name].into_iter()
    }

    fn sort_key(&self, column: &str) -> Option<SortKey<'_>> {
        Some(match column {
            "name" => SortKey::Text(self.name),
            "state" => SortKey::number(self.worst_state().map(|state| state as u8)),
            "partitions" => SortKey::Number(self.partitions.into()),
            "replicas" => SortKey::number(self.replicas),
            "offsets" => SortKey::number(self.offsets),
            "size_bytes" => SortKey::number(self.size_bytes),
            _ => return None,
        })
    }
}

/// A partition's row. Its leader and its ISR are `None` without a controller, because they may have changed.
#[derive(Serialize)]
struct PartitionRow {
    index: i32,
    state: PartitionState,
    leader: Option<i32>,
    replicas: Vec<i32>,
    isr: Option<Vec<i32>>,
    start: Option<i64>,
    end: Option<i64>,
    size_bytes: Option<u64>,
}

impl Row for PartitionRow {
    fn texts(&self) -> impl Iterator<Item = &str> {
        std::iter::empty()
    }

    fn sort_key(&self, column: &str) -> Option<SortKey<'_>> {
        Some(match column {
            "index" => SortKey::Number(self.index.into()),
            "state" => SortKey::Number(self.state as i128),
            "leader" => SortKey::number(self.leader),
            "start" => SortKey::number(self.start),
            "end" => SortKey::number(self.end),
            "size_bytes" => SortKey::number(self.size_bytes),
            _ => return None,
        })
    }
}

/// Every partition's state and offsets.
#[derive(Default)]
pub struct TopicTable {
    survey: Survey,
    log_offsets: LogOffsetsByQuery,
}

impl TopicTable {
    pub async fn gather(collector: &MetricsCollector, lease: &Lease) -> Self {
        let image = collector.image().await;
        let ends = image.topics.values().flat_map(|topic| {
            let query = |index| offset_query(topic, index, Offset::NONE);
            topic.indexes().map(query)
        });
        let (survey, log_offsets) = join(
            Survey::take(collector, lease, image.clone()),
            lag::query_leaders(collector, &image, &Groups::default(), ends.collect()),
        )
        .await;
        Self { survey, log_offsets }
    }

    /// Returns the body of `/dashboard/topics`. Among topics in the same state, the broker's own come last.
    pub fn topics_page(&self, query: &Query) -> Result<Value, HttpError> {
        let topics = self.survey.image.topics.values();
        let (internal, others): (Vec<_>, Vec<_>) = topics.partition(|topic| topic.is_internal());
        let topics = others.into_iter().chain(internal);
        let mut rows: Vec<_> = topics.map(|topic| self.topic_row(topic)).collect();
        rows.sort_by_key(TopicRow::worst_state);
        listing::page(&rows, query)
    }

    /// Returns the body of `/dashboard/partitions`.
    pub fn partitions_page(&self, query: &Query) -> Result<Value, HttpError> {
        let missing = || HttpError::new(StatusCode::NOT_FOUND, "this node knows no topic of that name");
        let topics = &self.survey.image.topics;
        let topic = topics.get(query.required("topic")?).ok_or_else(missing)?;
        let mut rows: Vec<_> = topic
            .indexed_partitions()
            .map(|(index, partition)| self.partition_row(topic, index, partition))
            .collect();
        rows.sort_by_key(|row| row.state);
        listing::page(&rows, query)
    }

    fn log(&self, topic: &Topic, index: PartitionIndex) -> Option<&LogOffsets> {
        self.log_offsets.get(&offset_query(topic, index, Offset::NONE))
    }

    /// Returns a partition's state, which is not called in sync unless its leader has just answered for it.
    fn state(&self, topic: &Topic, index: PartitionIndex) -> PartitionState {
        let state = self.survey.partition_state(&topic.partitions[index.position()]);
        match self.log(topic, index) {
            Some(_) => state,
            None => state.min(PartitionState::Unknown),
        }
    }

    fn topic_row<'a>(&self, topic: &'a Topic) -> TopicRow<'a> {
        let logs = || topic.indexes().map(|index| self.log(topic, index));
        let replica_counts = topic
            .partitions
            .iter()
            .map(|partition| partition.target_replicas().count() as u64);
        TopicRow {
            name: &topic.name,
            states: count_states(topic.indexes().map(|index| self.state(topic, index))),
            partitions: topic.partitions.len() as u64,
            replicas: replica_counts.min(),
            offsets: logs().try_fold(0i64, |sum, log| sum.checked_add(log?.end - log?.start)),
            size_bytes: logs().try_fold(0u64, |sum, log| sum.checked_add(log?.size_bytes)),
        }
    }

    fn partition_row(&self, topic: &Topic, index: PartitionIndex, partition: &Partition) -> PartitionRow {
        let ids = |brokers: Vec<BrokerId>| brokers.iter().map(|broker| broker.0).collect::<Vec<_>>();
        let is_current = self.survey.controller.is_some();
        let log = self.log(topic, index);
        PartitionRow {
            index: index.0,
            state: self.state(topic, index),
            leader: (is_current && partition.has_leader()).then(|| partition.leader_broker().0),
            replicas: ids(partition.replica_brokers()),
            isr: is_current.then(|| ids(partition.brokers_on(&partition.isr))),
            start: log.map(|log| log.start.0),
            end: log.map(|log| log.end.0),
            size_bytes: log.map(|log| log.size_bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;

    use super::*;
    use crate::metadata::{Image, Replica};
    use crate::protocol::ids::NodeId;

    /// Returns a table of 600 topics on node 0, in which only the last partition of the last topic is offline.
    fn table() -> TopicTable {
        let healthy = Partition {
            replicas: vec![Replica::default()],
            isr: vec![NodeId(0)],
            ..Default::default()
        };
        let mut image = Image::default();
        for number in 0..600 {
            let name: Arc<str> = format!("{number:04}").into();
            let mut partitions = vec![healthy.clone(); 30];
            if number == 599 {
                partitions[29].leader = NodeId::NONE;
            }
            let topic = Topic {
                name: name.clone(),
                partitions: partitions.into_iter().collect(),
                ..Topic::default()
            };
            image.topics.insert(name, Arc::new(topic));
        }
        let log_offsets = image.topics.values().flat_map(|topic| {
            let answer = |index| (offset_query(topic, index, Offset::NONE), LogOffsets::default());
            topic.indexes().map(answer)
        });
        let log_offsets = log_offsets.collect();
        let survey = Survey {
            image: image.into(),
            controller: Some(NodeId(0)),
            ..Survey::default()
        };
        TopicTable { survey, log_offsets }
    }

    fn query() -> Query {
        Query::of(&"/?topic=0599".parse().unwrap())
    }

    #[test]
    fn the_one_partition_in_trouble_and_its_topic_come_first() {
        let table = table();
        let topics = table.topics_page(&query()).ok().unwrap();
        assert_eq!(topics["rows"][0]["name"], "0599");
        assert_eq!(
            topics["rows"][0]["states"],
            json!([["offline", 1], ["in sync", 29]])
        );
        assert_eq!(
            table.partitions_page(&query()).ok().unwrap()["rows"][0]["index"],
            29
        );
    }

    #[test]
    fn a_partition_whose_leader_does_not_answer_is_not_called_in_sync() {
        let mut table = table();
        table.log_offsets.clear();
        let topics = table.topics_page(&query()).ok().unwrap();
        assert_eq!(topics["rows"][1]["states"], json!([["unknown", 30]]));
        assert_eq!(topics["rows"][1]["size_bytes"], Value::Null);
    }

    #[test]
    fn a_replica_on_a_node_that_does_not_answer_is_not_called_in_sync() {
        let mut table = table();
        table.survey.answers.insert(NodeId(0), false);
        let topics = table.topics_page(&query()).ok().unwrap();
        assert_eq!(topics["rows"][1]["states"], json!([["unknown", 30]]));
    }
}
