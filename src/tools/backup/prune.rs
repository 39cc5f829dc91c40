//! Deletes old backups, and then every object that no remaining backup needs.
//!
//! The manifests go first, so a prune that is interrupted leaves no broken backup, and the next one finishes its work.

use std::collections::{BTreeMap, BTreeSet};

use super::manifest::{DATA_DIR, ListId, manifest_name, partition_dir};
use super::running::{Command, Running};
use super::threads::{WORKERS, in_parallel};
use super::{BackupError, Repository, Result};
use crate::runtime::env::StoreError;
use crate::storage::remote::ObjectName;

/// The outcome of [`prune`].
pub struct Pruned {
    pub removed_ids: Vec<String>,
    pub kept_count: usize,
    pub freed_bytes: u64,
}

/// Keeps the newest `keep` backups. With `is_dry_run`, it changes nothing.
pub fn prune(repository: &Repository, keep: usize, is_dry_run: bool) -> Result<Pruned> {
    if is_dry_run {
        return prune_with(repository, keep, &|_| Ok(()));
    }
    Running::run(repository, Command::Prune, |running| {
        prune_with(repository, keep, &|name| {
            running.check()?;
            Ok(repository.delete(name)?)
        })
    })
}

type Delete<'a> = dyn Fn(&str) -> Result<()> + Sync + 'a;

fn prune_with(repository: &Repository, keep: usize, delete: &Delete<'_>) -> Result<Pruned> {
    let mut removed_ids = repository.backup_ids()?;
    let kept_ids = removed_ids.split_off(removed_ids.len().saturating_sub(keep));
    let mut lists_by_dir = BTreeMap::<_, BTreeSet<_>>::new();
    for id in &kept_ids {
        for topic in repository.manifest(id).map_err(cannot_tell)?.topics {
            for (key, partition) in topic.keyed_partitions() {
                lists_by_dir
                    .entry(partition_dir(key))
                    .or_default()
                    .extend(partition.list);
            }
        }
    }
    let mut dirs = Vec::new();
    for topic in repository.dirs_in(DATA_DIR)? {
        let topic_dir = format!("{DATA_DIR}/{topic}");
        dirs.extend(
            (repository.dirs_in(&topic_dir)?.iter()).map(|partition| format!("{topic_dir}/{partition}")),
        );
    }
    let needed_in = |dir: &str| needed_objects(repository, dir, lists_by_dir.get(dir).into_iter().flatten());
    // An older backup may be the only good one, so nothing is deleted before all kept lists have proved readable.
    let kept_dirs = Vec::from_iter(lists_by_dir.keys());
    in_parallel(vec![(); WORKERS], &kept_dirs, |(), dir| needed_in(dir).map(drop))?;

    removed_ids.iter().try_for_each(|id| delete(&manifest_name(id)))?;
    let freed = in_parallel(vec![(); WORKERS], &dirs, |(), dir| {
        delete_unneeded(repository, dir, &needed_in(dir)?, delete)
    })?;
    Ok(Pruned {
        removed_ids,
        kept_count: kept_ids.len(),
        freed_bytes: freed.iter().sum(),
    })
}

/// Returns the names of some lists in `dir`, and those of the objects that they name.
fn needed_objects<'a>(
    repository: &Repository,
    dir: &str,
    lists: impl Iterator<Item = &'a ListId>,
) -> Result<BTreeSet<String>> {
    let mut needed = BTreeSet::new();
    for &id in lists {
        let segments = repository.list(dir, id).map_err(cannot_tell)?.segments;
        let objects = segments.iter().flat_map(|listed| listed.segment.objects());
        needed.extend(objects.map(|object| object.to_string()));
        needed.insert(id.to_string());
    }
    Ok(needed)
}

/// Deletes a directory's lists and segments that are not `needed`, and returns their size. Other objects are left alone.
fn delete_unneeded(
    repository: &Repository,
    dir: &str,
    needed: &BTreeSet<String>,
    delete: &Delete<'_>,
) -> Result<u64> {
    let mut freed_bytes = 0;
    for object in repository.objects_in(dir)? {
        let is_ours = ListId::parse(&object.name).is_some() || ObjectName::parse(&object.name).is_some();
        if is_ours && !needed.contains(&object.name) {
            delete(&format!("{dir}/{}", object.name))?;
            freed_bytes += object.size_bytes;
        }
    }
    Ok(freed_bytes)
}

fn cannot_tell(error: StoreError) -> BackupError {
    BackupError::Refused(format!(
        "cannot tell which objects the kept backups need: {error}"
    ))
}
