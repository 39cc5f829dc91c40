//! Restores a whole backup into a cluster that has no topics, or some of its topics into any cluster.
//!
//! The topics stay closed to clients until the last step. They remember their backup, and their logs show how far they
//! have come, so running the same restore again resumes it.

use std::collections::{BTreeMap, BTreeSet};

use indicatif::ProgressBar;

use super::fill::PartitionFill;
use super::group_offsets::restore_offsets;
use super::manifest::{BackedUpTopic, Manifest};
use super::queues::restore_queues;
use super::requests::{Retries, call, describe, describe_first};
use super::running::{Command, Running};
use super::threads::with_clients;
use super::{BackupError, Repository, Result, Totals, now_ms};
use crate::broker::api::backup::{DescribeForBackupResponse, TopicDescription};
use crate::client::{Cluster, check};
use crate::config::{Overrides, check_topic_override};
use crate::metadata::controller::{
    Access, AddGroupSettings, AddSettings, BeginRestore, FinishRestore, RestoreMetadataRequest, RestoreStep,
    SkipProducerIds,
};
use crate::metadata::{INTERNAL_TOPICS, Override, Restore};
use crate::protocol::ids::{BrokerId, PartitionIndex, TopicIdPartition, Uuid};
use crate::util::words::list_briefly;

/// The most users, ACLs, quotas or groups in one request, which bounds the size of an entry of the metadata log.
const ENTRIES_PER_STEP: usize = 1000;

pub struct RestoreOptions {
    /// The topics to restore. If it is empty, the whole backup is restored.
    pub topics: BTreeSet<String>,
    /// Another name for the only one of `topics`.
    pub new_name: Option<String>,
    pub replication_factor: Option<i16>,
    /// Topic settings that replace those of the backup.
    pub settings: Vec<(String, String)>,
    pub restores_offsets: bool,
}

/// The outcome of [`restore`].
pub struct Restored {
    pub totals: Totals,
    pub warnings: Vec<String>,
}

/// A topic of the backup, and the topic that it becomes.
pub(super) struct RestoredTopic<'a> {
    pub source: &'a BackedUpTopic,
    pub name: &'a str,
    /// The new topic's id, once it has been created.
    pub id: Uuid,
}

pub fn restore(
    cluster: &mut Cluster,
    repository: &Repository,
    manifest: &Manifest,
    options: &RestoreOptions,
    progress: &ProgressBar,
) -> Result<Restored> {
    let is_whole = options.topics.is_empty();
    let topics = select_topics(manifest, options)?;
    let target = describe_first(cluster)?;
    check_replaces_nothing(&target.topics, manifest, &topics, is_whole)?;
    check_resumes_as_asked(&target, &topics, options)?;
    Running::run(repository, Command::Restore, |_| {
        restore_topics(cluster, repository, manifest, options, topics, progress)
            .map_err(|error| BackupError::UnfinishedRestore(error.into()))
    })
}

/// Takes the steps that change the cluster.
fn restore_topics(
    cluster: &mut Cluster,
    repository: &Repository,
    manifest: &Manifest,
    options: &RestoreOptions,
    mut topics: Vec<RestoredTopic<'_>>,
    progress: &ProgressBar,
) -> Result<Restored> {
    let is_whole = options.topics.is_empty();
    if is_whole {
        let used_below = manifest.cluster.next_producer_id;
        take_step(
            cluster,
            SkipProducerIds { used_below },
            "reserve the producer ids",
        )?;
        let settings = manifest.cluster.settings.clone();
        take_step(
            cluster,
            AddSettings { settings },
            "restore the cluster's settings",
        )?;
    }
    let target = Retries::run(cluster, |cluster, _| Ok(describe(cluster, false)?))?;
    let mut warnings = create_topics(cluster, manifest, &target, options, &mut topics)?;
    let mut totals = BackedUpTopic::totals(topics.iter().map(|topic| topic.source));
    restore_group_settings(cluster, manifest, options, &topics)?;
    // The offsets come before the records, so that a consumer that starts meanwhile waits at the right position.
    if options.restores_offsets {
        totals.groups = restore_offsets(cluster, &manifest.groups, &topics)?;
    }
    fill_topics(cluster, repository, &topics, progress)?;
    // A share group's state may not reach beyond the log. The group is not assigned the topics until they are opened.
    if options.restores_offsets {
        totals.groups += restore_queues(cluster, &manifest.queues, &topics)?;
    }
    if is_whole {
        restore_access(cluster, &manifest.cluster.access)?;
        if !target.enforces_acls && !manifest.cluster.access.acls.is_empty() {
            warnings
                .push("the restored ACLs have no effect until the nodes are started with --acls".to_owned());
        }
    }
    let finish = FinishRestore {
        topic_ids: topics.iter().map(|topic| topic.id).collect(),
        now_ms: now_ms(),
    };
    take_step(cluster, finish, "open the restored topics")?;
    Ok(Restored { totals, warnings })
}

fn select_topics<'a>(manifest: &'a Manifest, options: &'a RestoreOptions) -> Result<Vec<RestoredTopic<'a>>> {
    let names = BTreeSet::from_iter(manifest.topics.iter().map(|topic| &topic.name));
    if let Some(missing) = options.topics.iter().find(|name| !names.contains(name)) {
        return Err(BackupError::Refused(format!(
            "backup {} has no topic {missing}; if an earlier backup has, choose it with --backup",
            manifest.id
        )));
    }
    let is_selected =
        |topic: &&BackedUpTopic| options.topics.is_empty() || options.topics.contains(&topic.name);
    let selected = manifest
        .topics
        .iter()
        .filter(is_selected)
        .map(|source| RestoredTopic {
            source,
            name: options.new_name.as_ref().unwrap_or(&source.name),
            id: Uuid::NONE,
        });
    Ok(selected.collect())
}

/// Fails if the cluster has a topic that is in the way, unless an interrupted run of this restore has left it.
fn check_replaces_nothing(
    existing: &[TopicDescription],
    manifest: &Manifest,
    topics: &[RestoredTopic<'_>],
    is_whole: bool,
) -> Result<()> {
    let names = BTreeSet::from_iter(topics.iter().map(|topic| topic.name));
    let mut in_the_way = Vec::new();
    for topic in existing {
        let name = topic.name.as_str();
        if INTERNAL_TOPICS.contains(&name) || !(is_whole || names.contains(name)) {
            continue;
        }
        match topic.restore.as_ref().filter(|_| topic.is_being_restored()) {
            Some(restore) if restore.backup_id == manifest.id => {}
            Some(Restore { backup_id, .. }) => {
                return Err(BackupError::Refused(format!(
                    "topic {name} is being restored from another backup; pass --backup {backup_id} to resume that, or \
                     delete the topic"
                )));
            }
            None => in_the_way.push(name),
        }
    }
    if in_the_way.is_empty() {
        return Ok(());
    }
    let advice = if is_whole {
        "a whole backup needs a cluster without topics, and --topic restores single ones"
    } else {
        "delete it first, or choose another name with --as"
    };
    let names = list_briefly(in_the_way);
    Err(BackupError::Refused(format!(
        "the cluster already has {names}; {advice}"
    )))
}

/// Fails if an interrupted run has created one of `topics` with other settings than this run asks for.
fn check_resumes_as_asked(
    target: &DescribeForBackupResponse,
    topics: &[RestoredTopic<'_>],
    options: &RestoreOptions,
) -> Result<()> {
    let names = BTreeSet::from_iter(topics.iter().map(|topic| topic.name));
    let settings = Overrides::from_iter(options.settings.iter().cloned());
    let factor = options
        .replication_factor
        .map(|factor| target.node_count.min(factor.into()));
    let is_as_asked = |topic: &TopicDescription| {
        let has = |name: &String, value| {
            topic.settings.contains(&Override {
                name: name.clone(),
                value,
            })
        };
        factor.is_none_or(|factor| factor == i32::from(topic.replication_factor))
            && (settings.iter())
                .all(|(name, value)| check_topic_override(name, value).is_ok_and(|value| has(name, value)))
    };
    match (target.topics.iter()).find(|topic| names.contains(topic.name.as_str()) && !is_as_asked(topic)) {
        None => Ok(()),
        Some(topic) => Err(BackupError::Refused(format!(
            "an interrupted restore has created topic {} with another --config or --replication-factor; delete the \
             topic, or resume without those flags and alter it afterwards",
            topic.name
        ))),
    }
}

/// Creates the topics, or finds those of an interrupted run, and fills in their ids. Returns the warnings.
fn create_topics(
    cluster: &mut Cluster,
    manifest: &Manifest,
    target: &DescribeForBackupResponse,
    options: &RestoreOptions,
    topics: &mut [RestoredTopic<'_>],
) -> Result<Vec<String>> {
    let max_factor = target.node_count.try_into().unwrap_or(i16::MAX);
    let mut with_fewer_replicas = Vec::new();
    for topic in topics {
        let wanted_factor = options
            .replication_factor
            .unwrap_or(topic.source.replication_factor);
        if wanted_factor > max_factor {
            with_fewer_replicas.push(topic.name);
        }
        let begin = BeginRestore {
            name: topic.name.to_owned(),
            partition_count: topic.source.partitions.len() as i32,
            replication_factor: wanted_factor.min(max_factor),
            settings: settings_of(topic.source, manifest, target, options),
            restore: Restore {
                backup_id: manifest.id.clone(),
                source_id: topic.source.id,
                stored_since_ms: manifest.cut_ms.saturating_sub(topic.source.extra_retention_ms),
                finished_ms: None,
            },
        };
        topic.id = take_step(cluster, begin, &format!("create topic {}", topic.name))?;
    }
    let warning = (!with_fewer_replicas.is_empty()).then(|| {
        let names = list_briefly(with_fewer_replicas);
        format!("the replication factor of {names} is lowered to {max_factor}, the number of nodes")
    });
    Ok(Vec::from_iter(warning))
}

/// Returns a restored topic's settings. Where the old cluster's default for retention differs from this one's, the topic
/// gets the old default as a setting of its own.
fn settings_of(
    source: &BackedUpTopic,
    manifest: &Manifest,
    target: &DescribeForBackupResponse,
    options: &RestoreOptions,
) -> Vec<Override> {
    let old_defaults = manifest.cluster.retention_defaults.iter();
    let differing = old_defaults.filter(|default| !target.cluster.retention_defaults.contains(default));
    let stored =
        (differing.chain(&source.settings)).map(|setting| (setting.name.clone(), setting.value.clone()));
    Override::list(&Overrides::from_iter(
        stored.chain(options.settings.iter().cloned()),
    ))
}

fn fill_topics(
    cluster: &mut Cluster,
    repository: &Repository,
    topics: &[RestoredTopic<'_>],
    progress: &ProgressBar,
) -> Result<()> {
    let described = Retries::run(cluster, |cluster, _| Ok(describe(cluster, false)?))?;
    let leaders = BTreeMap::from_iter(
        described
            .topics
            .into_iter()
            .map(|topic| (topic.id, topic.leaders)),
    );
    let mut fills = Vec::new();
    for topic in topics {
        let leader_of = |index: PartitionIndex| leaders.get(&topic.id)?.get(index.position()).copied();
        let partitions = topic.source.keyed_partitions();
        fills.extend(partitions.map(|(source_key, partition)| PartitionFill {
            topic,
            source_key,
            first_leader: leader_of(source_key.index).unwrap_or(BrokerId::NONE),
            partition,
        }));
    }
    progress.reset();
    progress.set_length(BackedUpTopic::totals(topics.iter().map(|topic| topic.source)).bytes);
    with_clients(cluster, &fills, |cluster, fill| {
        fill.run(cluster, repository, progress)
    })
    .map(drop)
}

/// Adds the settings of all groups, or, if only some topics are restored, of the groups that get offsets in those.
fn restore_group_settings(
    cluster: &mut Cluster,
    manifest: &Manifest,
    options: &RestoreOptions,
    topics: &[RestoredTopic<'_>],
) -> Result<()> {
    let topic_ids = BTreeSet::from_iter(topics.iter().map(|topic| topic.source.id));
    let is_restored = |key: TopicIdPartition| options.restores_offsets && topic_ids.contains(&key.topic_id);
    let groups =
        (manifest.groups.iter()).filter(|group| group.offsets.iter().any(|it| is_restored(it.partition)));
    let queues =
        (manifest.queues.iter()).filter(|queue| queue.partitions.iter().any(|it| is_restored(it.partition)));
    let ids = BTreeSet::from_iter(
        groups
            .map(|group| &group.id)
            .chain(queues.map(|queue| &queue.group_id)),
    );
    let mut wanted = manifest.cluster.group_settings.clone();
    wanted.retain(|group| options.topics.is_empty() || ids.contains(&group.group_id));
    for groups in wanted.chunks(ENTRIES_PER_STEP).map(<[_]>::to_vec) {
        take_step(
            cluster,
            AddGroupSettings { groups },
            "restore the groups' settings",
        )?;
    }
    Ok(())
}

/// Adds the quotas, users and ACLs. The ACLs come last, because they may take rights from the user who is restoring.
fn restore_access(cluster: &mut Cluster, access: &Access) -> Result<()> {
    // A user's credentials share a request, because a later one would find that the user exists, and change nothing.
    let users = Vec::from_iter(access.credentials.chunk_by(|left, right| left.user == right.user));
    let quotas = access.quotas.chunks(ENTRIES_PER_STEP).map(|quotas| Access {
        quotas: quotas.to_vec(),
        ..Access::default()
    });
    let users = users.chunks(ENTRIES_PER_STEP).map(|users| Access {
        credentials: users.concat(),
        ..Access::default()
    });
    let acls = access.acls.chunks(ENTRIES_PER_STEP).map(|acls| Access {
        acls: acls.to_vec(),
        ..Access::default()
    });
    for step in quotas.chain(users).chain(acls) {
        take_step(cluster, step, "restore the users, ACLs and quotas")?;
    }
    Ok(())
}

/// Has the controller take one step, and returns the id of the topic that the step has created, if any.
fn take_step(cluster: &mut Cluster, step: impl Into<RestoreStep>, action: &str) -> Result<Uuid> {
    let request = RestoreMetadataRequest { step: step.into() };
    Retries::run(cluster, |cluster, _| {
        let response = call(cluster.any_broker()?, &request)?;
        check(response.error_code, response.error_message.as_deref(), || {
            action.to_owned()
        })?;
        Ok(response.topic_id)
    })
}
