//! Decides which topics are imported and from which copies, and gives the metadata that results.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::batches::KafkaLog;
use super::kraft::{KafkaPartition, KafkaTopic, Metadata, TOPIC_RESOURCE};
use super::retention::DefaultRetention;
use super::source::Source;
use super::{ImportError, Options, Report, Result, Warning, settings};
use crate::config::{Layers, Overrides, Settings, TopicSettings};
use crate::metadata::controller::{check_not_reserved, check_topic_name};
use crate::metadata::{
    BrokerOverrides, OFFSETS_TOPIC, Override, Partition, PartitionChange, ProducerIdReservation, Record,
    Replica, TRANSACTIONS_TOPIC, TopicCreation,
};
use crate::protocol::ids::{LeaderEpoch, NodeId, Offset, ProducerId, ShardId, Uuid};

pub struct PlannedPartition {
    /// Without one it starts empty.
    pub log: Option<KafkaLog>,
    /// The highest that Kafka is known to have used.
    pub leader_epoch: LeaderEpoch,
    /// Known once it has been copied.
    pub offsets: Range<Offset>,
}

pub struct PlannedTopic {
    pub name: String,
    pub id: Uuid,
    pub overrides: Overrides,
    /// As they will be on a node that is started with no settings.
    pub settings: TopicSettings,
    pub partitions: Vec<PlannedPartition>,
}

#[derive(Default)]
pub struct Plan {
    /// The users' own.
    pub topics: BTreeMap<String, PlannedTopic>,
    pub offsets: Option<PlannedTopic>,
    pub transaction_logs: Vec<KafkaLog>,
    pub broker_overrides: Overrides,
    pub next_producer_id: ProducerId,
    /// The records for users, ACLs and quotas.
    access: Vec<Record>,
}

/// What only `--partial` accepts.
struct Shortfalls {
    missing: Warning,
    behind: Warning,
    tiered: Warning,
}

impl Plan {
    pub fn new(metadata: &Metadata, source: &Source, options: &Options, report: &mut Report) -> Result<Self> {
        let by_name: BTreeMap<_, _> =
            metadata.topics.iter().map(|(id, it)| (it.name.as_str(), (*id, it))).collect();
        if let Some(name) = options.excluded.iter().find(|name| !by_name.contains_key(name.as_str())) {
            return Err(ImportError::Refused(format!("--exclude names {name}, and Kafka has no such topic")));
        }
        warn_of_strays(&by_name, source, report);
        let access = metadata.access.records(report)?;
        settings::warn_of_the_rest(metadata, report);
        let broker_overrides = settings::of_brokers(metadata, &source.brokers, report);
        let defaults =
            Layers { started: &Settings::default(), cluster: &broker_overrides, node: &Overrides::new() }
                .settings();
        let retention =
            DefaultRetention::new(options.config.as_deref(), &broker_overrides, metadata, &source.brokers)?;
        let mut plan =
            Self { broker_overrides, access, next_producer_id: metadata.next_producer_id, ..Self::default() };
        let mut shortfalls = Shortfalls {
            missing: Warning::about("some partitions are in none of the directories"),
            behind: Warning::about("some partitions are here only in copies that were out of sync"),
            tiered: Warning::about("some topics may have older records only in remote storage"),
        };
        for (name, (id, topic)) in
            by_name.into_iter().filter(|(name, _)| !options.excluded.iter().any(|it| it == name))
        {
            if check_not_reserved(name).is_err() && ![OFFSETS_TOPIC, TRANSACTIONS_TOPIC].contains(&name) {
                report.warn("left out internal topics of features that Raudal lacks", name);
                continue;
            }
            let partitions = choose_copies(id, topic, source, &mut shortfalls)?;
            if name == TRANSACTIONS_TOPIC {
                plan.transaction_logs =
                    partitions.into_iter().filter_map(|partition| partition.log).collect();
                continue;
            }
            let given = metadata.settings.get(&(TOPIC_RESOURCE, name.to_owned()));
            let remote = given.and_then(|given| given.get("remote.storage.enable"));
            if remote.is_some_and(|value| value.trim().eq_ignore_ascii_case("true")) {
                shortfalls.tiered.add(name);
            }
            let mut overrides = settings::of_topic(metadata, name, report);
            if name == OFFSETS_TOPIC {
                overrides.insert("cleanup.policy".to_owned(), "compact".to_owned());
            } else {
                retention.apply(name, &mut overrides, &defaults, report);
            }
            let topic = PlannedTopic {
                name: name.to_owned(),
                id,
                settings: TopicSettings::new(&defaults, &overrides),
                overrides,
                partitions,
            };
            match name {
                OFFSETS_TOPIC => plan.offsets = Some(topic),
                _ => drop(plan.topics.insert(name.to_owned(), topic)),
            }
        }
        shortfalls.judge(options.is_partial, report)?;
        Ok(plan)
    }

    pub fn all_topics(&self) -> impl Iterator<Item = &PlannedTopic> {
        self.topics.values().chain(&self.offsets)
    }

    pub fn size_bytes(&self) -> u64 {
        let logs = self.all_topics().flat_map(|topic| &topic.partitions).flat_map(|partition| &partition.log);
        logs.chain(&self.transaction_logs).map(KafkaLog::size_bytes).sum()
    }

    /// Everything is on the first shard of `node`, and is spread over the shards when that registers.
    pub fn records(&self, node: NodeId) -> Vec<Record> {
        let mut records: Vec<Record> = vec![
            ProducerIdReservation { next: self.next_producer_id }.into(),
            BrokerOverrides { node: None, settings: Override::list(&self.broker_overrides) }.into(),
        ];
        records.extend_from_slice(&self.access);
        for topic in self.all_topics() {
            records.push(TopicCreation::new(topic.id, &topic.name, &topic.overrides).into());
            records.extend((0..).zip(&topic.partitions).map(|(index, planned)| {
                let partition = Partition {
                    leader: node,
                    leader_epoch: planned.leader_epoch.next(),
                    replicas: vec![Replica { node, shard: ShardId(0) }],
                    in_sync: vec![node],
                    ..Partition::default()
                };
                PartitionChange { topic_id: topic.id, index, partition }.into()
            }));
        }
        records
    }
}

fn warn_of_strays(topics: &BTreeMap<&str, (Uuid, &KafkaTopic)>, source: &Source, report: &mut Report) {
    for ((name, index), replicas) in &source.replicas {
        let owner = topics.get(name.as_str()).filter(|(_, topic)| *index < topic.partitions.len());
        for replica in replicas {
            if owner.is_none_or(|(id, _)| replica.topic_id.is_some_and(|found| found != *id)) {
                report
                    .warn("left out directories that belong to no current topic", replica.log.dir.display());
            }
        }
    }
}

fn choose_copies(
    id: Uuid,
    KafkaTopic { name, partitions }: &KafkaTopic,
    source: &Source,
    shortfalls: &mut Shortfalls,
) -> Result<Vec<PlannedPartition>> {
    // The name becomes a path.
    if check_topic_name(name).is_err() || !partitions.keys().copied().eq(0..partitions.len().max(1) as i32) {
        return Err(ImportError::Refused(format!(
            "Kafka's metadata gives the topic {name:?} a name or partitions that no topic can have; --exclude it"
        )));
    }
    let choose = |(index, partition): (usize, &KafkaPartition)| {
        let found = source.replicas.get(&(name.clone(), index)).into_iter().flatten();
        let copies: Vec<_> = found.filter(|copy| copy.topic_id.is_none_or(|found| found == id)).collect();
        let mut brokers = BTreeSet::new();
        let distinct = partition.complete_copies().filter(|broker| brokers.insert(*broker));
        let in_sync = Vec::from_iter(distinct.filter_map(|id| copies.iter().find(|it| it.broker == id)));
        // A power cut may have taken records from the leader that a follower still has.
        let complete = match in_sync[..] {
            [first, _, ..] if !first.log.is_clean => {
                in_sync.into_iter().min_by_key(|it| Reverse(it.log.reach()))
            }
            _ => in_sync.first().copied(),
        };
        let chosen = complete.or_else(|| copies.iter().max_by_key(|copy| copy.log.size_bytes()));
        if complete.is_none() {
            let shortfall = if chosen.is_some() { &mut shortfalls.behind } else { &mut shortfalls.missing };
            let holder = partition.complete_copies().next().unwrap_or(partition.leader);
            shortfall.add(format_args!("{name}-{index} (see broker {holder})"));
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

impl Shortfalls {
    fn judge(self, is_partial: bool, report: &mut Report) -> Result<()> {
        let found = [self.missing, self.behind, self.tiered].into_iter().filter(|it| it.count > 0);
        if is_partial {
            found.for_each(|shortfall| report.add_warning(shortfall));
            return Ok(());
        }
        match found.map(|shortfall| format!("{shortfall}; ")).collect::<String>() {
            causes if causes.is_empty() => Ok(()),
            causes => Err(ImportError::Refused(format!(
                "{causes}name the other log directories too, --exclude those topics, or pass --partial to take what is here"
            ))),
        }
    }
}
