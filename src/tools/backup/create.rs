//! Makes a backup: takes a cut, copies every partition up to it, and writes the manifest.

use std::collections::BTreeMap;
use std::time::Duration;

use indicatif::ProgressBar;

use super::copy::{CopyContext, OwnLists, PartitionCopy};
use super::cut::{CLEANUP_PAUSE, Cut};
use super::manifest::{BackedUpPartition, BackedUpTopic, Manifest, backup_id, time_of_id};
use super::paused_logs::PausedLogs;
use super::requests::describe_first;
use super::running::{Command, Running};
use super::threads::{repeating, with_clients};
use super::{BackupError, Repository, Result, Totals};
use crate::client::Cluster;
use crate::protocol::ids::Uuid;
use crate::storage::remote::is_unreadable;

/// How many cuts a backup tries. Each keeps what the earlier ones have copied, so it needs less time than they did.
const MAX_CUTS: usize = 10;

/// The outcome of [`create`].
#[derive(Default)]
pub struct Created {
    pub id: String,
    pub totals: Totals,
    pub uploaded_bytes: u64,
    pub warnings: Vec<String>,
}

/// Backs the cluster up. With `is_full`, it uploads everything again.
pub fn create(
    cluster: &mut Cluster,
    repository: &Repository,
    is_full: bool,
    progress: &ProgressBar,
) -> Result<Created> {
    let cluster_id = describe_first(cluster)?.cluster.id;
    Running::run(repository, Command::Create, |running| {
        check_owner(repository, cluster_id)?;
        let mut created = Created::default();
        let mut own_lists = is_full.then(BTreeMap::new);
        let mut cuts_left = MAX_CUTS;
        let mut manifest = loop {
            let cut = Cut::take(cluster)?;
            cuts_left -= 1;
            match copy_partitions(
                cluster,
                repository,
                &cut,
                own_lists.as_mut(),
                progress,
                &mut created,
            ) {
                Ok(partitions) => break manifest_of(cut, partitions, &mut created.warnings),
                Err(BackupError::CutOutdated(reason)) if cuts_left == 0 => {
                    let reason = format!("none of {MAX_CUTS} cuts could be copied; after the last, {reason}");
                    return Err(BackupError::Refused(reason));
                }
                Err(BackupError::CutOutdated(reason)) => {
                    (created.warnings).push(format!("{reason} during the backup, so a later cut was taken"));
                }
                Err(error) => return Err(error),
            }
        };
        // The id must sort last even if this host's clock is behind that of an earlier backup.
        let newest_ms = repository.backup_ids()?.last().and_then(|id| time_of_id(id));
        manifest.id = backup_id(manifest.cut_ms.max(newest_ms.map_or(0, |ms| ms + 1)));
        // Another cluster's first backup may have been running at the same time.
        check_owner(repository, cluster_id)?;
        running.check()?;
        repository.put_manifest(&manifest)?;
        created.totals = manifest.totals();
        created.id = manifest.id;
        Ok(created)
    })
}

/// Fails if the URL holds another cluster's backups, which `prune` and `restore` would take for this one's.
fn check_owner(repository: &Repository, cluster_id: Uuid) -> Result<()> {
    for id in repository.backup_ids()?.iter().rev() {
        match repository.manifest(id) {
            Ok(manifest) if manifest.cluster.id == cluster_id => break,
            Ok(manifest) => {
                return Err(BackupError::Refused(format!(
                    "{} holds the backups of cluster {}, and this is cluster {cluster_id}; use another URL",
                    repository.url, manifest.cluster.id
                )));
            }
            Err(error) if is_unreadable(&error) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Copies all partitions, in the order of the cut. If the cut turns out to be outdated for some, the others are still
/// copied, so that the next cut has little left to do.
fn copy_partitions(
    cluster: &mut Cluster,
    repository: &Repository,
    cut: &Cut,
    own_lists: Option<&mut OwnLists>,
    progress: &ProgressBar,
    created: &mut Created,
) -> Result<Vec<BackedUpPartition>> {
    let offset_counts =
        (cut.partitions.iter()).map(|partition| (partition.log.end - partition.log.start).max(0) as u64);
    progress.reset();
    progress.set_length(offset_counts.fold(0, u64::saturating_add));
    let keys = || cut.partitions.iter().map(|partition| partition.key);
    let paused_logs = PausedLogs::new(keys());
    paused_logs.pause_for(cluster, CLEANUP_PAUSE);
    let context = CopyContext {
        repository,
        paused_logs: &paused_logs,
        progress,
        own_lists: own_lists.as_deref(),
    };
    let copy_all = || {
        with_clients(cluster, &cut.partitions, |cluster, partition| {
            let mut copy = PartitionCopy::new(&context, partition);
            match copy.run(cluster) {
                copied @ (Ok(_) | Err(BackupError::CutOutdated(_))) => Ok((copied, copy.uploaded_bytes)),
                Err(error) => Err(error),
            }
        })
    };
    let mut renewer = cluster.connect_again()?;
    let renew = || paused_logs.pause_for(&mut renewer, CLEANUP_PAUSE);
    let copies = repeating(CLEANUP_PAUSE / 4, renew, copy_all);
    // A finished copy has ended only the pause of its leader.
    PausedLogs::new(keys()).pause_for(cluster, Duration::ZERO);
    let (partitions, uploaded_bytes): (Vec<_>, Vec<u64>) = copies?.into_iter().unzip();
    created.uploaded_bytes += uploaded_bytes.iter().sum::<u64>();
    if let Some(own_lists) = own_lists {
        let copies = cut.partitions.iter().zip(&partitions);
        own_lists
            .extend(copies.filter_map(|(at_cut, copied)| Some((at_cut.key, copied.as_ref().ok()?.list?))));
    }
    partitions.into_iter().collect()
}

/// Returns the manifest, which has no id yet, and adds a warning for whatever it lacks.
fn manifest_of(cut: Cut, partitions: Vec<BackedUpPartition>, warnings: &mut Vec<String>) -> Manifest {
    let ends = BTreeMap::from_iter((cut.partitions.iter()).map(|at_cut| (at_cut.key, at_cut.log.end)));
    for name in cut.unfinished_topics {
        warnings.push(format!(
            "topic {name} is left out, because its restore is unfinished"
        ));
    }
    let mut groups = cut.groups;
    for group in &mut groups {
        // A client may commit any number, even one beyond the end of the partition.
        group.offsets.retain_mut(|committed| {
            let end = ends.get(&committed.partition);
            end.inspect(|&&end| committed.offset = committed.offset.min(end))
                .is_some()
        });
    }
    groups.retain(|group| !group.offsets.is_empty());
    let mut queues = cut.queues;
    queues.retain_mut(|queue| queue.cut_at(&ends));
    let mut partitions = partitions.into_iter();
    let topics = cut.topics.into_iter().map(|topic| BackedUpTopic {
        id: topic.id,
        partitions: partitions.by_ref().take(topic.leaders.len()).collect(),
        name: topic.name,
        settings: topic.settings,
        replication_factor: topic.replication_factor,
        extra_retention_ms: topic.extra_retention_ms,
    });
    Manifest {
        id: String::new(),
        cut_ms: cut.time_ms,
        cluster: cut.cluster,
        topics: topics.collect(),
        groups,
        queues,
    }
}
