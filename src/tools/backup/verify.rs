//! Reads and checks every object of some backups. An object that several of them share is read once.

use std::collections::{BTreeMap, BTreeSet};

use indicatif::ProgressBar;
use serde::Serialize;

use super::manifest::{ListId, partition_dir};
use super::threads::{WORKERS, in_parallel};
use super::{Repository, Result};
use crate::runtime::env::StoreError;
use crate::storage::remote::{ObjectKind, is_unreadable};

/// The outcome of [`verify`].
#[derive(Default)]
pub struct Verified {
    /// The size of the intact segments.
    pub bytes: u64,
    pub problems: Vec<Problem>,
}

/// An object that is missing or damaged.
#[derive(Serialize)]
pub struct Problem {
    /// A sentence that names the object.
    pub problem: String,
    /// The topic and partition of the object, unless it is a manifest.
    pub partition: Option<String>,
    /// The ids of the backups that need the object.
    pub backups: BTreeSet<String>,
}

/// One partition, with all that the backups hold of it.
#[derive(Default)]
struct Wanted<'a> {
    name: String,
    /// The ids of the backups that use each list.
    lists: BTreeMap<ListId, BTreeSet<&'a str>>,
    /// The partition's largest size in any of the backups, which is its share of the progress bar.
    size_bytes: u64,
}

impl Verified {
    /// Returns what was read, or records the problem if the object is missing or damaged.
    fn check<T>(
        &mut self,
        read: std::result::Result<T, StoreError>,
        partition: Option<&str>,
        backups: &BTreeSet<&str>,
    ) -> Result<Option<T>> {
        match read {
            Err(error) if is_unreadable(&error) => {
                self.problems.push(Problem {
                    problem: error.message,
                    partition: partition.map(str::to_owned),
                    backups: backups.iter().map(|&id| id.to_owned()).collect(),
                });
                Ok(None)
            }
            read => Ok(Some(read?)),
        }
    }
}

pub fn verify(repository: &Repository, ids: &[String], progress: &ProgressBar) -> Result<Verified> {
    let mut verified = Verified::default();
    let mut by_dir = BTreeMap::<_, Wanted<'_>>::new();
    for id in ids {
        let manifest = verified.check(repository.manifest(id), None, &BTreeSet::from([id.as_str()]))?;
        for topic in manifest.iter().flat_map(|manifest| &manifest.topics) {
            for (key, partition) in topic.keyed_partitions() {
                let Some(list) = partition.list else { continue };
                let wanted = by_dir.entry(partition_dir(key)).or_default();
                wanted.name = format!("{}-{}", topic.name, key.index);
                wanted.lists.entry(list).or_default().insert(id);
                wanted.size_bytes = wanted.size_bytes.max(partition.size_bytes);
            }
        }
    }
    progress.set_length((by_dir.values()).fold(0, |sum, wanted| wanted.size_bytes.saturating_add(sum)));
    let partitions = in_parallel(vec![(); WORKERS], &Vec::from_iter(by_dir), |(), (dir, wanted)| {
        verify_partition(repository, dir, wanted, progress)
    })?;
    for partition in partitions {
        verified.bytes += partition.bytes;
        verified.problems.extend(partition.problems);
    }
    Ok(verified)
}

fn verify_partition(
    repository: &Repository,
    dir: &str,
    wanted: &Wanted<'_>,
    progress: &ProgressBar,
) -> Result<Verified> {
    let mut verified = Verified::default();
    let partition = Some(wanted.name.as_str());
    let mut segments = BTreeMap::new();
    for (&id, backups) in &wanted.lists {
        let list = verified.check(repository.list(dir, id), partition, backups)?;
        for listed in list.into_iter().flat_map(|list| list.segments) {
            let name = listed.segment.object(ObjectKind::Log).to_string();
            let (_, users) = segments
                .entry(name)
                .or_insert((listed.segment, BTreeSet::<&str>::new()));
            users.extend(backups);
        }
    }
    for (segment, backups) in segments.values() {
        let batches = verified.check(repository.batches(dir, segment), partition, backups)?;
        verified.bytes += batches.map_or(0, |batches| batches.len() as u64);
        verified.check(repository.check_index(dir, segment), partition, backups)?;
        progress.inc(wanted.size_bytes / segments.len() as u64);
    }
    Ok(verified)
}
