//! Reads what any broker can answer for the whole cluster: the topics' settings, the fenced brokers, the quorum, and
//! a second copy of the partitions' leaders and ISRs.

use std::collections::BTreeMap;

use super::broker_sample::{parse_settings, settings_request};
use super::worker_pool::{JobContext, WorkerPool};
use crate::client::{Cluster, PartitionName, QuorumDescription};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::{ErrorCode, MetadataTopic, MovingPartition, resource_type};
use crate::tools::doctor::report::UncheckedList;
use crate::tools::doctor::snapshot::{ClusterSnapshot, Settings};

const TOPICS_PER_REQUEST: usize = 500;
const TOPIC_SETTINGS: [&str; 9] = [
    "cleanup.policy",
    "local.retention.bytes",
    "local.retention.ms",
    "max.message.bytes",
    "min.insync.replicas",
    "remote.storage.enable",
    "retention.bytes",
    "retention.ms",
    "segment.bytes",
];

/// The broker to ask, and what to ask it about.
struct ClusterQuery {
    address: String,
    topics: Vec<String>,
    has_out_of_sync_replicas: bool,
    is_kafka: bool,
}

/// The answers to a [`ClusterQuery`].
#[derive(Default)]
struct ClusterSample {
    /// `None` if the Metadata request failed.
    topics: Option<Vec<MetadataTopic>>,
    fenced: Vec<BrokerId>,
    cordoned: Vec<BrokerId>,
    quorum: Option<QuorumDescription>,
    settings: BTreeMap<String, Settings>,
    reassignments: BTreeMap<PartitionName, MovingPartition>,
}

/// Samples the cluster through the broker at `address`, and updates the snapshot. A partition remains offline, or a
/// replica out of sync, only if it still is in this sample, so that a passing state is not reported. If this sample's
/// metadata cannot be read, the partitions keep the state that the first Metadata response gave them.
pub fn take(
    pool: &WorkerPool,
    address: String,
    snapshot: &mut ClusterSnapshot,
    unchecked: &mut UncheckedList,
) {
    let has_out_of_sync_replicas = snapshot
        .partitions()
        .any(|(_, _, partition)| !partition.out_of_sync.is_empty());
    let query = ClusterQuery {
        address,
        topics: snapshot.topics.keys().cloned().collect(),
        has_out_of_sync_replicas,
        is_kafka: snapshot.is_kafka(),
    };
    let Some(sample) = pool.run(WHAT, vec![query], 1, unchecked, query_cluster).pop() else {
        return;
    };
    snapshot.fenced = sample.fenced;
    snapshot.cordoned = sample.cordoned;
    snapshot.quorum = sample.quorum;
    for (name, settings) in sample.settings {
        snapshot
            .topics
            .entry(name)
            .and_modify(|topic| topic.settings = settings);
    }
    if let Some(topics) = sample.topics {
        keep_lasting_problems(snapshot, &topics, &sample.reassignments);
    }
}

/// Compares the snapshot with newer metadata. Drops the topics that have been deleted or recreated since, and clears
/// the problems that have passed.
fn keep_lasting_problems(
    snapshot: &mut ClusterSnapshot,
    topics: &[MetadataTopic],
    reassignments: &BTreeMap<PartitionName, MovingPartition>,
) {
    let topics: BTreeMap<_, _> = topics
        .iter()
        .map(|topic| (topic.name.as_deref(), topic))
        .collect();
    snapshot.topics.retain(|name, topic| {
        let Some(current_topic) = topics
            .get(&Some(name))
            .filter(|current| current.topic_id == topic.id)
        else {
            return false;
        };
        for current in &current_topic.partitions {
            let Some(partition) = topic.partitions.get_mut(&current.partition_index) else {
                continue;
            };
            let reassignment = reassignments.get(&PartitionName::new(name, current.partition_index));
            partition.is_offline &= current.leader_id == BrokerId::NONE;
            partition.out_of_sync.retain(|id| {
                let is_joining =
                    reassignment.is_some_and(|reassignment| reassignment.adding_replicas.contains(id));
                current.replica_nodes.contains(id) && !current.isr_nodes.contains(id) && !is_joining
            });
            partition.damaged.retain(|id| current.isr_nodes.contains(id));
            partition.isr.clone_from(&current.isr_nodes);
        }
        true
    });
}

/// The label under which a failure of these requests is listed as unchecked.
const WHAT: &str = "descriptions of the cluster";

fn query_cluster(query: ClusterQuery, context: &mut JobContext) -> ClusterSample {
    const SETTINGS: &str = "settings of topics";
    let mut sample = ClusterSample::default();
    let options = context.options.clone();
    let Some(mut cluster) = context.try_request(WHAT, 1, || Cluster::connect(&query.address, options)) else {
        return sample;
    };
    // Reassignments are read before the metadata. In the other order, one that ended in between would leave a replica
    // that is out of sync in the metadata with no reassignment to explain it.
    if query.has_out_of_sync_replicas {
        sample.reassignments = context
            .try_request("lists of reassignments", 1, || cluster.reassignments())
            .unwrap_or_default();
    }
    sample.topics = context
        .try_request(WHAT, 1, || cluster.metadata(None))
        .map(|found| found.topics);
    let brokers = context
        .try_request(WHAT, 1, || cluster.describe_brokers())
        .unwrap_or_default()
        .brokers;
    sample.fenced = brokers
        .iter()
        .filter(|broker| broker.is_fenced)
        .map(|broker| broker.broker_id)
        .collect();
    let cordoned = brokers.iter().filter(|broker| broker.is_cordoned);
    sample.cordoned = cordoned.map(|broker| broker.broker_id).collect();
    for names in query.topics.chunks(TOPICS_PER_REQUEST) {
        let request = settings_request(resource_type::TOPIC, names.iter(), &TOPIC_SETTINGS);
        for found in context
            .try_request(SETTINGS, names.len(), || cluster.any_broker()?.call(&request))
            .unwrap_or_default()
            .results
        {
            if found.error_code != ErrorCode::UNKNOWN_TOPIC_OR_PARTITION {
                let name = found.resource_name.clone();
                sample.settings.extend(
                    context
                        .unchecked
                        .ok_or_add(SETTINGS, 1, parse_settings(found))
                        .map(|settings| (name, settings)),
                );
            }
        }
    }
    // This request comes last, because without a controller it takes seconds to fail. Neither Kafka nor an older
    // release says how many voters it keeps.
    if !query.is_kafka {
        sample.quorum = context
            .try_request("descriptions of the quorum", 1, || cluster.describe_quorum())
            .filter(|quorum| quorum.kept_voter_count > 0);
    }
    sample
}
