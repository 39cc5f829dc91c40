//! Builds the dashboard's view of one group: its members, and its committed offset and lag in each partition.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use hyper::StatusCode;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::access::HttpError;
use super::collector::{MetricsCollector, REQUEST_TIMEOUT};
use super::lag::{self, Groups, offset_query};
use super::listing::{self, Row, SortKey};
use super::query::Query;
use crate::broker::rpc::GroupDetailsRequest;
use crate::client::{Group, GroupMember, PartitionName};
use crate::coordinator::group::{GroupDescription, GroupDetails, TopicOffsets, start_of_shortened};
use crate::coordinator::state_machine::partition_for;
use crate::metadata::{Image, OFFSETS_TOPIC, Topic};
use crate::protocol::ids::{BrokerId, Offset, PartitionIndex};
use crate::protocol::wire::{DescribedShareConsumer, ErrorCode};
use crate::util::text::printable;

/// The most coordinators that are asked at once for a group whose whole id is unknown.
const COORDINATORS_AT_ONCE: usize = 16;

/// Returns a group's details and its coordinator. A shortened name does not show which coordinator has the group, so
/// each is asked.
pub async fn find(
    collector: &MetricsCollector,
    image: &Image,
    name: &str,
) -> Result<(BrokerId, GroupDetails), HttpError> {
    let mut error = HttpError::new(StatusCode::NOT_FOUND, "there is no such group");
    let Some(topic) = image.topics.get(OFFSETS_TOPIC) else {
        return Err(error);
    };
    let partitions = match start_of_shortened(name) {
        Some(_) => topic.indexed_partitions().map(|(index, _)| index).collect(),
        None => vec![partition_for(name, topic.partitions.len())],
    };
    for partitions in partitions.chunks(COORDINATORS_AT_ONCE) {
        let answers = partitions
            .iter()
            .map(|&partition| ask_coordinator(collector, topic, partition, name));
        for answer in join_all(answers).await {
            match answer {
                Ok(Some(found)) => return Ok(found),
                Ok(None) => {}
                Err(failure) => error = failure,
            }
        }
    }
    Err(error)
}

/// Asks the coordinator of one partition of `__consumer_offsets`. Returns `None` if it has no such group.
async fn ask_coordinator(
    collector: &MetricsCollector,
    offsets_topic: &Topic,
    partition: PartitionIndex,
    name: &str,
) -> Result<Option<(BrokerId, GroupDetails)>, HttpError> {
    let unavailable = |reason: String| HttpError::new(StatusCode::SERVICE_UNAVAILABLE, reason);
    let coordinator = (offsets_topic
        .partition(partition)
        .filter(|partition| partition.has_leader()))
    .ok_or_else(|| unavailable("the group has no coordinator".to_owned()))?
    .leader_broker();
    let request = GroupDetailsRequest {
        partition,
        name: name.to_owned(),
    };
    let reply = collector
        .send(Instant::now() + REQUEST_TIMEOUT, coordinator, request)
        .await;
    let mut reply = reply
        .ok_or_else(|| unavailable(format!("the coordinator, broker {coordinator}, does not answer")))?;
    match reply.details.pop().ok_or(reply.error_code) {
        Ok(details) => Ok(Some((coordinator, details))),
        Err(ErrorCode::GROUP_ID_NOT_FOUND) => Ok(None),
        Err(ErrorCode::MESSAGE_TOO_LARGE) => Err(HttpError::new(
            StatusCode::UNPROCESSABLE_ENTITY,
            "the group is too large for this page; use raudal group describe",
        )),
        Err(code) => Err(unavailable(format!(
            "the coordinator, broker {coordinator}, answers {code}"
        ))),
    }
}

/// What one viewer may see of a group.
pub struct OpenedGroup {
    coordinator: BrokerId,
    group: Group,
    are_members_hidden: bool,
    committed: Vec<TopicOffsets>,
    /// The group's topics that the viewer may not describe.
    hidden_topics: BTreeSet<String>,
}

impl OpenedGroup {
    /// Hides what Kafka's APIs hide from a client that may not describe some of the group's topics: the offsets in them,
    /// and the members of a consumer-protocol or share group that reads them.
    pub fn new(coordinator: BrokerId, details: GroupDetails, may_describe: impl Fn(&str) -> bool) -> Self {
        let (mut group, are_members_hidden) = match details.description {
            GroupDescription::Classic(classic) => (Group::from(classic.0), false),
            GroupDescription::Consumer(consumer) => {
                let topics: BTreeSet<_> = consumer
                    .0
                    .members
                    .iter()
                    .flat_map(|member| member.topic_names())
                    .collect();
                let is_hidden = !topics.into_iter().all(|topic| may_describe(topic));
                (Group::from(consumer.0), is_hidden)
            }
            GroupDescription::Share(share) => {
                let is_visible = |member: &DescribedShareConsumer| {
                    let assigned = member.assignment.topic_partitions.iter().map(|it| &it.topic_name);
                    (member.subscribed_topic_names.iter().chain(assigned)).all(|topic| may_describe(topic))
                };
                let is_hidden = !share.0.members.iter().all(is_visible);
                (Group::from(share.0), is_hidden)
            }
        };
        if are_members_hidden {
            group.members.clear();
        }
        let assigned = group.members.iter().flat_map(|member| member.assignment.keys());
        let topics: BTreeSet<_> = assigned
            .chain(details.topics.iter().map(|topic| &topic.name))
            .collect();
        let hidden_topics = topics
            .into_iter()
            .filter(|topic| !may_describe(topic))
            .cloned()
            .collect();
        Self {
            coordinator,
            group,
            are_members_hidden,
            committed: details.topics,
            hidden_topics,
        }
    }

    /// Returns the group's state, and the page of its members that `query` asks for.
    pub fn members(self, query: &Query) -> Result<Value, HttpError> {
        let Group {
            kind,
            protocol_type,
            state,
            assignor,
            members,
        } = &self.group;
        let mut rows: Vec<_> = members.iter().map(MemberRow::of).collect();
        rows.sort_by(|a, b| a.id.cmp(&b.id));
        let page = listing::page(&rows, query)?;
        Ok(json!({
            "type": kind,
            "protocol_type": printable(protocol_type),
            "state": state,
            "assignor": printable(assignor),
            "coordinator": self.coordinator.0,
            "members": (!self.are_members_hidden).then_some(page),
        }))
    }

    /// Returns the page that `query` asks for, of the partitions that have a committed offset or an owner.
    pub async fn offsets(
        self,
        collector: &MetricsCollector,
        image: &Image,
        query: &Query,
    ) -> Result<Value, HttpError> {
        let mut rows = self.partitions(image);
        let query_of = |row: &OffsetRow| {
            let committed = row.committed.map_or(Offset::NONE, Offset);
            Some(offset_query(
                image.topics.get(row.topic.as_str())?,
                PartitionIndex(row.partition),
                committed,
            ))
        };
        let queries = rows.iter().filter_map(query_of).collect();
        let logs = lag::query_leaders(collector, image, &Groups::default(), queries).await;
        for row in &mut rows {
            let Some(log) = query_of(row).and_then(|query| logs.get(&query)) else {
                continue;
            };
            row.start = Some(log.start.0);
            row.end = Some(log.end.0);
            row.lag_records = row
                .committed
                .map(|committed| (log.end - Offset(committed)).max(0));
            row.lag_seconds = (row.committed.is_some() && log.age_ms >= 0).then(|| log.age_ms as f64 / 1e3);
        }
        // A partition whose leader does not answer may be the worst of all.
        rows.sort_by_key(|row| (row.end.is_some(), std::cmp::Reverse(row.lag_records)));
        Ok(
            json!({ "type": self.group.kind, "offsets": listing::page(&rows, query)?, "hidden_topics": self.hidden_topics.len() }),
        )
    }

    /// Returns a row for each partition, ordered by name, without what only the partition's leader knows.
    fn partitions(&self, image: &Image) -> Vec<OffsetRow> {
        let mut known = BTreeMap::<_, OffsetRow>::new();
        for TopicOffsets { name, partitions } in &self.committed {
            for offset in partitions {
                known
                    .entry(PartitionName::new(name, offset.index.0))
                    .or_default()
                    .committed = Some(offset.committed.0);
            }
        }
        for member in &self.group.members {
            // A classic group's leader may assign any name and number.
            for topic in member
                .assignment
                .keys()
                .filter_map(|name| image.topics.get(name.as_str()))
            {
                for &index in member.assignment[&*topic.name].range(0..topic.partitions.len() as i32) {
                    known
                        .entry(PartitionName::new(&topic.name, index))
                        .or_default()
                        .owner = Some(shown(&member.id));
                }
            }
        }
        let visible = known
            .into_iter()
            .filter(|(name, _)| !self.hidden_topics.contains(&name.topic));
        visible
            .map(|(PartitionName { topic, partition }, row)| OffsetRow {
                topic,
                partition,
                ..row
            })
            .collect()
    }
}

/// Returns a text that a client chose, made printable. Of a very long one it keeps both ends, since a member's id starts
/// with its client's and ends in a random part.
fn shown(text: &str) -> String {
    const KEPT_BYTES: usize = 250;
    if text.len() <= 2 * KEPT_BYTES {
        return printable(text);
    }
    let start = &text[..text.floor_char_boundary(KEPT_BYTES)];
    let end = &text[text.ceil_char_boundary(text.len() - KEPT_BYTES)..];
    printable(format_args!("{start}…{end}"))
}

#[derive(Serialize)]
struct MemberRow {
    id: String,
    instance_id: Option<String>,
    client_id: String,
    host: String,
    /// The assignment as `raudal group describe` prints it, such as `orders:0,1 payments:2`.
    partitions: String,
}

impl MemberRow {
    fn of(member: &GroupMember) -> Self {
        Self {
            id: shown(&member.id),
            instance_id: member.instance_id.as_deref().map(shown),
            client_id: shown(&member.client_id),
            host: shown(&member.host),
            partitions: printable(member.assignment_text()),
        }
    }
}

impl Row for MemberRow {
    fn texts(&self) -> impl Iterator<Item = &str> {
        let texts = [&self.id, &self.client_id, &self.host, &self.partitions];
        texts.into_iter().chain(&self.instance_id).map(String::as_str)
    }

    fn sort_key(&self, column: &str) -> Option<SortKey<'_>> {
        Some(match column {
            "id" => SortKey::Text(&self.id),
            "instance_id" => SortKey::text(self.instance_id.as_deref()),
            "client_id" => SortKey::Text(&self.client_id),
            "host" => SortKey::Text(&self.host),
            _ => return None,
        })
    }
}

#[derive(Default, Serialize)]
struct OffsetRow {
    topic: String,
    partition: i32,
    committed: Option<i64>,
    start: Option<i64>,
    end: Option<i64>,
    lag_records: Option<i64>,
    lag_seconds: Option<f64>,
    /// The id of the member that the partition is assigned to.
    owner: Option<String>,
}

impl Row for OffsetRow {
    fn texts(&self) -> impl Iterator<Item = &str> {
        self.owner.iter().chain([&self.topic]).map(String::as_str)
    }

    fn sort_key(&self, column: &str) -> Option<SortKey<'_>> {
        Some(match column {
            "topic" => SortKey::Text(&self.topic),
            "partition" => SortKey::Number(self.partition.into()),
            "committed" => SortKey::number(self.committed),
            "end" => SortKey::number(self.end),
            "lag_records" => SortKey::number(self.lag_records),
            "lag_seconds" => SortKey::number(self.lag_seconds.map(|seconds| (seconds * 1e3) as i64)),
            "owner" => SortKey::text(self.owner.as_deref()),
            _ => return None,
        })
    }
}
