//! What any broker can tell: the topics' settings, the fenced brokers, and a second look at the replicas.

use std::collections::BTreeMap;

use super::broker_sample::{settings_in, settings_request};
use super::worker_pool::{Crew, Shift};
use crate::client::{Cluster, PartitionName};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::{ErrorCode, MetadataTopic, MovingPartition, resource_type};
use crate::tools::doctor::observed::{Observed, Settings};
use crate::tools::doctor::report::Gaps;

const TOPICS_PER_REQUEST: usize = 500;
const TOPIC_SETTINGS: [&str; 6] = [
    "cleanup.policy",
    "max.message.bytes",
    "min.insync.replicas",
    "retention.bytes",
    "retention.ms",
    "segment.bytes",
];

struct Question {
    address: String,
    topics: Vec<String>,
    has_replicas_behind: bool,
}

#[derive(Default)]
struct Census {
    topics: Option<Vec<MetadataTopic>>,
    fenced: Vec<BrokerId>,
    settings: BTreeMap<String, Settings>,
    moving: BTreeMap<PartitionName, MovingPartition>,
}

pub fn take(crew: &Crew, address: String, seen: &mut Observed, gaps: &mut Gaps) {
    let has_replicas_behind = seen.partitions().any(|(_, _, partition)| !partition.behind.is_empty());
    let question = Question { address, topics: seen.topics.keys().cloned().collect(), has_replicas_behind };
    let Some(census) = crew.run(WHAT, vec![question], 1, gaps, ask).pop() else { return };
    seen.fenced = census.fenced;
    for (name, settings) in census.settings {
        seen.topics.entry(name).and_modify(|topic| topic.settings = settings);
    }
    let Some(topics) = census.topics else { return };
    let topics: BTreeMap<_, _> = topics.iter().map(|topic| (topic.name.as_deref(), topic)).collect();
    seen.topics.retain(|name, topic| {
        let Some(now) = topics.get(&Some(name)).filter(|now| now.topic_id == topic.id) else { return false };
        for now in &now.partitions {
            let Some(partition) = topic.partitions.get_mut(&now.partition_index) else { continue };
            let moving = census.moving.get(&PartitionName::new(name, now.partition_index));
            partition.is_offline &= now.leader_id == BrokerId::NONE;
            partition.behind.retain(|id| {
                let is_joining = moving.is_some_and(|moving| moving.adding_replicas.contains(id));
                now.replica_nodes.contains(id) && !now.isr_nodes.contains(id) && !is_joining
            });
            partition.in_sync.clone_from(&now.isr_nodes);
        }
        true
    });
}

const WHAT: &str = "descriptions of the cluster";

fn ask(question: Question, shift: &mut Shift) -> Census {
    const SETTINGS: &str = "settings of topics";
    let mut census = Census::default();
    let options = shift.options.clone();
    let Some(mut cluster) = shift.ask(WHAT, 1, || Cluster::connect(&question.address, options)) else {
        return census;
    };
    // Reassignments come first, so that one which ends meanwhile cannot leave its new replica unexplained.
    if question.has_replicas_behind {
        census.moving =
            shift.ask("lists of reassignments", 1, || cluster.reassignments()).unwrap_or_default();
    }
    census.topics = shift.ask(WHAT, 1, || cluster.metadata(None)).map(|found| found.topics);
    let brokers = shift.ask(WHAT, 1, || cluster.describe_brokers()).unwrap_or_default().brokers;
    census.fenced = brokers.iter().filter(|broker| broker.is_fenced).map(|broker| broker.broker_id).collect();
    for names in question.topics.chunks(TOPICS_PER_REQUEST) {
        let request = settings_request(resource_type::TOPIC, names.iter(), &TOPIC_SETTINGS);
        for found in
            shift.ask(SETTINGS, names.len(), || cluster.any()?.call(&request)).unwrap_or_default().results
        {
            if found.error_code != ErrorCode::UNKNOWN_TOPIC_OR_PARTITION {
                let name = found.resource_name.clone();
                census
                    .settings
                    .extend(shift.gaps.take(SETTINGS, 1, settings_in(found)).map(|told| (name, told)));
            }
        }
    }
    census
}
