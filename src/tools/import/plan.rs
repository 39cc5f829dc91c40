//! Decides which topics are imported and from which replicas, and builds the metadata records of the new cluster.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::batches::KafkaLog;
use super::kraft::{KafkaPartition, KafkaTopic, Metadata, TOPIC_RESOURCE};
use super::retention::DefaultRetention;
use super::source::{Replica as KafkaReplica, Source};
use super::{ImportError, Options, Report, Result, Warning, settings};
use crate::config::{Overrides, SettingLayers, Settings, TopicSettings};
use crate::metadata::controller::{check_not_reserved, check_topic_name};
use crate::metadata::{
    BrokerOverrides, OFFSETS_TOPIC, Override, Partition, PartitionChange, ProducerIdReservation, Record,
    Replica, TRANSACTIONS_TOPIC, TopicCreation,
};
use crate::protocol::ids::{LeaderEpoch, NodeId, Offset, PartitionIndex, ProducerId, ShardId, Uuid};

pub struct PlannedPartition {
    /// The replica to copy. Without one, the partition starts empty.
    pub log: Option<KafkaLog>,
    /// The highest leader epoch that Kafka is known to have used.
    pub leader_epoch: LeaderEpoch,
    /// The log's start and end offsets, which are known once it has been copied.
    pub offsets: Range<Offset>,
}

pub struct PlannedTopic {
    pub name: String,
    pub id: Uuid,
    pub overrides: Overrides,
    /// The topic's effective settings on a node that is started with no settings of its own.
    pub settings: TopicSettings,
    pub partitions: Vec<PlannedPartition>,
}

#[derive(Default)]
pub struct Plan {
    /// The topics that are not internal, by name.
    pub topics: BTreeMap<String, PlannedTopic>,
    /// `__consumer_offsets`, unless Kafka has none or it is excluded.
    pub offsets: Option<PlannedTopic>,
    /// The partitions of `__transaction_state`, which are read for their commit decisions and are not copied.
    pub transaction_logs: Vec<KafkaLog>,
    pub broker_overrides: Overrides,
    pub next_producer_id: ProducerId,
    /// The metadata records for users, ACLs and quotas.
    access: Vec<Record>,
    group_settings: Vec<Record>,
}

/// The reasons why the import would lack records. Any of them stops the import, unless `--partial` is given.
struct IncompleteData {
    missing: Warning,
    out_of_sync: Warning,
    tiered: Warning,
}

impl Plan {
    pub fn new(metadata: &Metadata, source: &Source, options: &Options, report: &mut Report) -> Result<Self> {
        let by_name: BTreeMap<_, _> = metadata
            .topics
            .iter()
            .map(|(id, topic)| (topic.name.as_str(), (*id, topic)))
            .collect();
        if let Some(name) = options
            .excluded
            .iter()
            .find(|name| !by_name.contains_key(name.as_str()))
        {
            return Err(ImportError::Refused(format!(
                "--exclude names {name}, and Kafka has no such topic"
            )));
        }
        warn_of_strays(&by_name, source, report);
        let access = metadata.access.records(report)?;
        settings::warn_of_unsupported(metadata, report);
        let broker_overrides = settings::broker_overrides(metadata, &source.brokers, report);
        let defaults = SettingLayers {
            started: &Settings::default(),
            cluster: &broker_overrides,
            node: &Overrides::new(),
        }
        .settings();
        let retention = DefaultRetention::new(
            options.config.as_deref(),
            &broker_overrides,
            metadata,
            &source.brokers,
        )?;
        let mut plan = Self {
            broker_overrides,
            access,
            group_settings: settings::group_records(metadata, report),
            next_producer_id: metadata.next_producer_id,
            ..Self::default()
        };
        let mut incomplete = IncompleteData::new();
        for (name, (id, topic)) in by_name {
            if options.excluded.iter().any(|excluded| excluded == name) {
                continue;
            }
            if check_not_reserved(name).is_err() && ![OFFSETS_TOPIC, TRANSACTIONS_TOPIC].contains(&name) {
                report.warn("left out internal topics that Raudal does not use", name);
                continue;
            }
            let partitions = choose_replicas(id, topic, source, &mut incomplete)?;
            if name == TRANSACTIONS_TOPIC {
                plan.transaction_logs = partitions
                    .into_iter()
                    .filter_map(|partition| partition.log)
                    .collect();
                continue;
            }
            if has_remote_storage(metadata, name) {
                incomplete.tiered.add(name);
            }
            let mut overrides = settings::topic_overrides(metadata, name, report);
            if name == OFFSETS_TOPIC {
                overrides.insert("cleanup.policy".to_owned(), "compact".to_owned());
            } else {
                if source.compacted_topics.contains(name) {
                    retention.check_compacted(name, &overrides)?;
                }
                retention.apply(name, &mut overrides, &defaults, report);
            }
            let topic = PlannedTopic {
                name: name.to_owned(),
                id,
                settings: TopicSettings::new(&defaults, &overrides),
                overrides,
                partitions,
            };
            if name == OFFSETS_TOPIC {
                plan.offsets = Some(topic);
            } else {
                plan.topics.insert(name.to_owned(), topic);
            }
        }
        incomplete.warn_or_refuse(options.is_partial, report)?;
        Ok(plan)
    }

    pub fn all_topics(&self) -> impl Iterator<Item = &PlannedTopic> {
        self.topics.values().chain(&self.offsets)
    }

    /// Returns the size of all the logs that the import reads.
    pub fn size_bytes(&self) -> u64 {
        let logs = self
            .all_topics()
            .flat_map(|topic| &topic.partitions)
            .flat_map(|partition| &partition.log);
        logs.chain(&self.transaction_logs).map(KafkaLog::size_bytes).sum()
    }

    /// Returns the metadata records that the new cluster starts with. They put every partition on the first shard of
    /// `node`. When the node first starts and registers, the controller spreads the partitions over its shards.
    pub fn records(&self, node: NodeId) -> Vec<Record> {
        let mut records: Vec<Record> = vec![
            ProducerIdReservation {
                next: self.next_producer_id,
            }
            .into(),
            BrokerOverrides {
                node: None,
                settings: Override::list(&self.broker_overrides),
            }
            .into(),
        ];
        records.extend_from_slice(&self.access);
        records.extend_from_slice(&self.group_settings);
        for topic in self.all_topics() {
            records.push(TopicCreation::new(topic.id, &topic.name, &topic.overrides).into());
            records.extend(
                PartitionIndex::enumerate(&topic.partitions).map(|(index, planned)| {
                    let partition = Partition {
                        leader: node,
                        leader_epoch: planned.leader_epoch.next(),
                        replicas: vec![Replica {
                            node,
                            shard: ShardId(0),
                        }],
                        isr: vec![node],
                        ..Partition::default()
                    };
                    PartitionChange {
                        topic_id: topic.id,
                        index,
                        partition,
                    }
                    .into()
                }),
            );
        }
        records
    }
}

fn has_remote_storage(metadata: &Metadata, topic: &str) -> bool {
    let overrides = metadata.settings.get(&(TOPIC_RESOURCE, topic.to_owned()));
    let value = overrides.and_then(|overrides| overrides.get("remote.storage.enable"));
    value.is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
}

/// Warns of partition directories that the metadata does not know, or that belong to an earlier topic of the same name.
fn warn_of_strays(topics: &BTreeMap<&str, (Uuid, &KafkaTopic)>, source: &Source, report: &mut Report) {
    for ((name, index), replicas) in &source.replicas {
        let owner = topics
            .get(name.as_str())
            .filter(|(_, topic)| *index < topic.partitions.len());
        for replica in replicas {
            if owner.is_none_or(|(id, _)| replica.topic_id.is_some_and(|found| found != *id)) {
                report.warn(
                    "left out directories that belong to no current topic",
                    replica.log.dir.display(),
                );
            }
        }
    }
}

/// Chooses the replica to copy for each partition of a topic. If none of [`KafkaPartition::complete_replicas`] is in
/// the directories, adds the partition to `incomplete`, and takes its largest copy if it has any.
fn choose_replicas(
    id: Uuid,
    KafkaTopic { name, partitions }: &KafkaTopic,
    source: &Source,
    incomplete: &mut IncompleteData,
) -> Result<Vec<PlannedPartition>> {
    // The name becomes part of a path, so an invalid one could lead outside the data directory.
    let is_numbered_from_zero = partitions.keys().copied().eq(0..partitions.len().max(1) as i32);
    if check_topic_name(name).is_err() || !is_numbered_from_zero {
        return Err(ImportError::Refused(format!(
            "Kafka's metadata gives the topic {name:?} a name or partitions that no topic can have; --exclude it"
        )));
    }
    let choose = |(index, partition): (usize, &KafkaPartition)| {
        let found = source.replicas.get(&(name.clone(), index)).into_iter().flatten();
        let copies: Vec<_> = found
            .filter(|copy| copy.topic_id.is_none_or(|found| found == id))
            .collect();
        let complete = best_complete_replica(partition, &copies);
        let chosen = complete.or_else(|| copies.iter().copied().max_by_key(|copy| copy.log.size_bytes()));
        if complete.is_none() {
            let warning = if chosen.is_some() {
                &mut incomplete.out_of_sync
            } else {
                &mut incomplete.missing
            };
            let holder = partition.complete_replicas().next().unwrap_or(partition.leader);
            warning.add(format_args!("{name}-{index} (see broker {holder})"));
        }
        let log = chosen.map(|copy| copy.log.clone());
        PlannedPartition {
            log,
            leader_epoch: partition.leader_epoch.max(LeaderEpoch(0)),
            offsets: Range::default(),
        }
    };
    Ok(partitions.values().enumerate().map(choose).collect())
}

/// Returns the one of `copies` that is likely to have the most records, among those with every committed record.
fn best_complete_replica<'a>(
    partition: &KafkaPartition,
    copies: &[&'a KafkaReplica],
) -> Option<&'a KafkaReplica> {
    let mut brokers = BTreeSet::new();
    let distinct = partition
        .complete_replicas()
        .filter(|broker| brokers.insert(*broker));
    let complete: Vec<_> = distinct
        .filter_map(|broker| copies.iter().copied().find(|copy| copy.broker == broker))
        .collect();
    match complete[..] {
        // After an unclean shutdown, the leader may have lost records that a follower still has.
        [first, _, ..] if !first.log.is_clean => complete
            .into_iter()
            .min_by_key(|copy| Reverse(copy.log.last_epoch_and_end())),
        _ => complete.first().copied(),
    }
}

impl IncompleteData {
    fn new() -> Self {
        Self {
            missing: Warning::about("some partitions are in none of the directories"),
            out_of_sync: Warning::about("some partitions are here only in copies that were out of sync"),
            tiered: Warning::about("some topics may have older records only in remote storage"),
        }
    }

    /// Adds the problems to the report as warnings if `is_partial` is set, and otherwise fails if there are any.
    fn warn_or_refuse(self, is_partial: bool, report: &mut Report) -> Result<()> {
        let found = [self.missing, self.out_of_sync, self.tiered]
            .into_iter()
            .filter(|warning| warning.count > 0);
        if is_partial {
            found.for_each(|warning| report.add_warning(warning));
            return Ok(());
        }
        match found.map(|warning| format!("{warning}; ")).collect::<String>() {
            causes if causes.is_empty() => Ok(()),
            causes => Err(ImportError::Refused(format!(
                "{causes}name the other log directories too, --exclude those topics, or pass --partial to take what is here"
            ))),
        }
    }
}
