//! Kafka's log directories: whose they are, whether Kafka has stopped, and which partitions they hold.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::process::{Flock, FlockType, fcntl_getlk};

use super::batches::KafkaLog;
use super::{ImportError, Report, Result, damaged};
use crate::protocol::ids::{BrokerId, Offset, Uuid};
use crate::runtime::env::At;
use crate::storage::log::parse_dir_name;

const METADATA_DIR: &str = "__cluster_metadata-0";
const LEFTOVER_SUFFIXES: [&str; 3] = ["-delete", "-future", "-stray"];
/// A checkpoint file has a line for each partition.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// A topic's name and a partition's index.
pub type PartitionName = (String, usize);

/// One broker's copy of a partition.
pub struct Replica {
    pub broker: BrokerId,
    /// Kafka may have crashed before it had written this down.
    pub topic_id: Option<Uuid>,
    pub log: KafkaLog,
}

#[derive(Default)]
pub struct Source {
    /// Each with the time of its last change.
    dirs: BTreeMap<PathBuf, SystemTime>,
    pub brokers: Vec<BrokerId>,
    pub replicas: BTreeMap<PartitionName, Vec<Replica>>,
    /// Every broker and controller has a copy.
    pub metadata_logs: Vec<KafkaLog>,
}

impl Source {
    pub fn open(log_dirs: &[PathBuf], metadata_dir: Option<&Path>, report: &mut Report) -> Result<Self> {
        let mut source = Self::default();
        let mut first_cluster = None;
        let metadata_dir = metadata_dir.map(|dir| match dir.ends_with(METADATA_DIR) {
            true => dir.join(".."),
            false => dir.to_owned(),
        });
        let all = log_dirs.iter().map(|dir| (dir, true)).chain(metadata_dir.iter().map(|dir| (dir, false)));
        for (given, has_partitions) in all {
            let dir = given.canonicalize().at("read", given)?;
            let (cluster, broker) = identity(&dir)?;
            let (first, first_dir) = first_cluster.get_or_insert_with(|| (cluster.clone(), dir.clone()));
            if *first != cluster {
                let dir = dir.display();
                let first_dir = first_dir.display();
                return Err(ImportError::Refused(format!(
                    "{dir} belongs to the Kafka cluster {cluster}, and {first_dir} to {first}; import one cluster at a time"
                )));
            }
            check_stopped(&dir)?;
            let is_new = source.dirs.insert(dir.clone(), changed_at(&dir)?).is_none();
            let is_clean = dir.join(".kafka_cleanshutdown").exists();
            let metadata = dir.join(METADATA_DIR);
            if has_partitions && is_new {
                source.add_replicas(&dir, broker, is_clean, report)?;
            }
            if has_partitions == metadata_dir.is_none() && metadata.is_dir() {
                source.metadata_logs.push(KafkaLog::open(metadata, Offset(0), None, is_clean)?);
            }
        }
        if source.metadata_logs.is_empty() {
            return Err(ImportError::Refused(format!(
                "found no {METADATA_DIR}, which holds the topics and their settings; name all of Kafka's log.dirs, and its metadata.log.dir with --metadata-dir"
            )));
        }
        Ok(source)
    }

    fn add_replicas(
        &mut self,
        dir: &Path,
        broker: BrokerId,
        is_clean: bool,
        report: &mut Report,
    ) -> Result<()> {
        if !self.brokers.contains(&broker) {
            self.brokers.push(broker);
        }
        let starts = offsets_in(&dir.join("log-start-offset-checkpoint"))?;
        let synced = offsets_in(&dir.join("recovery-point-offset-checkpoint"))?;
        for (name, path) in
            list(dir)?.into_iter().filter(|(name, path)| name != METADATA_DIR && path.is_dir())
        {
            let Some((topic, index)) = parse_dir_name(&name) else {
                if LEFTOVER_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) {
                    report.warn("left out what Kafka had deleted, set aside or not finished moving", &name);
                }
                continue;
            };
            let key = (topic.to_owned(), index);
            let topic_id = read_text(&path.join("partition.metadata"))?
                .and_then(|text| Uuid::parse(text.split_once("topic_id:")?.1.trim()));
            let start = starts.get(&key).copied().unwrap_or_default();
            let log = KafkaLog::open(path, start, synced.get(&key).copied(), is_clean)?;
            let replicas = self.replicas.entry(key).or_default();
            if let Some(twin) = replicas.iter().find(|it| (it.broker, it.topic_id) == (broker, topic_id)) {
                let one = twin.log.dir.display();
                let other = log.dir.display();
                return Err(ImportError::Refused(format!(
                    "{one} and {other} are both broker {broker}'s copy of one partition, and nothing says which is current"
                )));
            }
            replicas.push(Replica { broker, topic_id, log });
        }
        Ok(())
    }

    /// The directory that `path`, which is canonical, is part of.
    pub fn dir_around(&self, path: &Path) -> Option<&PathBuf> {
        self.dirs.keys().find(|dir| path.starts_with(dir))
    }

    /// A Kafka that starts creates or removes a file in each of its directories.
    pub fn check_unchanged(&self) -> Result<()> {
        for (dir, before) in &self.dirs {
            check_stopped(dir)?;
            if changed_at(dir)? != *before {
                let dir = dir.display();
                return Err(ImportError::Refused(format!(
                    "{dir} changed while it was being read; keep Kafka stopped, and import again"
                )));
            }
        }
        Ok(())
    }
}

fn changed_at(dir: &Path) -> Result<SystemTime> {
    Ok(fs::metadata(dir).and_then(|found| found.modified()).at("read", dir)?)
}

/// The ids of the cluster and the node.
fn identity(dir: &Path) -> Result<(String, BrokerId)> {
    let path = dir.join("meta.properties");
    let refuse = |reason| Err(ImportError::Refused(format!("{} {reason}", dir.display())));
    let Some(text) = read_text(&path)? else {
        return refuse("has no meta.properties, so it is not one of Kafka's log.dirs");
    };
    let values = java_properties::read(text.as_bytes()).map_err(|error| damaged(&path, error))?;
    let value = |name| values.get(name).map(|value| value.trim());
    match (value("version"), value("cluster.id"), value("node.id").and_then(|id| id.parse().ok())) {
        _ if value("raudal.format").is_some() => refuse("is Raudal's already; serve it as it is"),
        (Some("0"), ..) => refuse(
            "is from a Kafka that keeps its topics and settings in ZooKeeper; move that cluster to KRaft first, or copy it with MirrorMaker 2",
        ),
        (Some("1"), Some(cluster), Some(node)) => Ok((cluster.to_owned(), BrokerId(node))),
        _ => Err(damaged(&path, "expected version=1, a cluster.id and a node.id")),
    }
}

/// Java's lock is a record lock, which `flock` would not see.
fn check_stopped(dir: &Path) -> Result<()> {
    let path = dir.join(".lock");
    let file = match File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        other => other.at("open", &path)?,
    };
    let holder = fcntl_getlk(&file, &Flock::from(FlockType::WriteLock));
    match holder.map_err(Into::into).at("check the lock on", &path)? {
        None => Ok(()),
        Some(_) => Err(ImportError::Refused(format!("Kafka is running in {}; stop it first", dir.display()))),
    }
}

/// The names and paths in a directory, in order.
pub fn list(dir: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into_owned(), entry.path());
    Ok(fs::read_dir(dir)
        .and_then(|entries| entries.map(|entry| entry.map(named)).collect())
        .at("list", dir)?)
}

fn read_text(path: &Path) -> Result<Option<String>> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Ok(found) if found.len() > MAX_TEXT_BYTES => Err(damaged(path, "it is far too long")),
        _ => Ok(Some(String::from_utf8_lossy(&fs::read(path).at("read", path)?).into_owned())),
    }
}

/// Reads a version, a count, and that many lines of a topic, a partition and an offset.
fn offsets_in(path: &Path) -> Result<BTreeMap<PartitionName, Offset>> {
    let Some(text) = read_text(path)?.filter(|text| !text.is_empty()) else { return Ok(BTreeMap::new()) };
    let entry = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [topic, index, offset] => {
            Some(((topic.to_owned(), index.parse().ok()?), Offset(offset.parse().ok()?)))
        }
        _ => None,
    };
    let mut lines = text.lines();
    let count = lines.next().filter(|version| *version == "0").and_then(|_| lines.next()?.parse().ok());
    let entries: Option<BTreeMap<_, _>> = lines.map(entry).collect();
    entries
        .filter(|entries| Some(entries.len()) == count)
        .ok_or_else(|| damaged(path, "it is not a list of partitions and offsets"))
}
