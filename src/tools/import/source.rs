//! Reads Kafka's log directories: which cluster and broker they belong to, whether Kafka has stopped, and which
//! partitions they hold.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::process::{Flock, FlockType, fcntl_getlk};

use super::batches::KafkaLog;
use super::{ImportError, Report, Result, damaged};
use crate::config::parse_properties;
use crate::protocol::ids::{BrokerId, Offset, Uuid};
use crate::runtime::env::At;
use crate::storage::log::parse_dir_name;

const METADATA_DIR: &str = "__cluster_metadata-0";
/// Kafka gives these suffixes to partition directories that it is deleting, is still moving, or has set aside.
const LEFTOVER_SUFFIXES: [&str; 3] = ["-delete", "-future", "-stray"];
/// The largest text file that is read. It is generous because a checkpoint file has a line for each partition.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// A topic's name and a partition's index.
pub type PartitionName = (String, usize);

/// One broker's copy of a partition.
pub struct Replica {
    pub broker: BrokerId,
    /// The id from `partition.metadata`, which is missing if Kafka crashed before writing that file.
    pub topic_id: Option<Uuid>,
    pub log: KafkaLog,
}

/// The contents of all the Kafka directories that were named.
#[derive(Default)]
pub struct Source {
    /// Each directory, with its modification time when it was opened.
    dirs: BTreeMap<PathBuf, SystemTime>,
    pub brokers: Vec<BrokerId>,
    pub replicas: BTreeMap<PartitionName, Vec<Replica>>,
    /// The copies of the metadata log. Every broker and controller has one.
    pub metadata_logs: Vec<KafkaLog>,
    /// The topics that Kafka's cleaner lists as compacted.
    pub compacted_topics: BTreeSet<String>,
}

impl Source {
    /// Lists the replicas and the metadata logs in the directories. Fails if they belong to different clusters or if
    /// Kafka is running.
    pub fn open(log_dirs: &[PathBuf], metadata_dir: Option<&Path>, report: &mut Report) -> Result<Self> {
        let mut source = Self::default();
        let mut first_cluster = None;
        let metadata_dir = metadata_dir.map(|dir| match dir.ends_with(METADATA_DIR) {
            true => dir.join(".."),
            false => dir.to_owned(),
        });
        let all = log_dirs
            .iter()
            .map(|dir| (dir, true))
            .chain(metadata_dir.iter().map(|dir| (dir, false)));
        for (given, has_partitions) in all {
            let dir = given.canonicalize().at("read", given)?;
            let Identity { cluster, broker } = read_identity(&dir)?;
            let (first, first_dir) = first_cluster.get_or_insert_with(|| (cluster.clone(), dir.clone()));
            if *first != cluster {
                let dir = dir.display();
                let first_dir = first_dir.display();
                return Err(ImportError::Refused(format!(
                    "{dir} belongs to the Kafka cluster {cluster}, and {first_dir} to {first}; import one cluster at a time"
                )));
            }
            check_stopped(&dir)?;
            let is_new = source.dirs.insert(dir.clone(), modified_at(&dir)?).is_none();
            let is_clean = dir.join(".kafka_cleanshutdown").exists();
            let metadata = dir.join(METADATA_DIR);
            if has_partitions && is_new {
                source.add_replicas(&dir, broker, is_clean, report)?;
            }
            // If a metadata directory was named, only its copy of the metadata is used.
            let provides_metadata = if metadata_dir.is_some() {
                !has_partitions
            } else {
                has_partitions
            };
            if provides_metadata && metadata.is_dir() {
                source
                    .metadata_logs
                    .push(KafkaLog::open(metadata, Offset(0), None, is_clean)?);
            }
        }
        if source.metadata_logs.is_empty() {
            return Err(ImportError::Refused(format!(
                "found no {METADATA_DIR}, which holds the topics and their settings; name all of Kafka's log.dirs, and its metadata.log.dir with --metadata-dir"
            )));
        }
        Ok(source)
    }

    /// Adds the partitions in one of a broker's log directories.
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
        let starts = read_offset_checkpoint(&dir.join("log-start-offset-checkpoint"))?;
        let synced = read_offset_checkpoint(&dir.join("recovery-point-offset-checkpoint"))?;
        let cleaned = read_offset_checkpoint(&dir.join("cleaner-offset-checkpoint"))?;
        self.compacted_topics
            .extend(cleaned.into_keys().map(|(topic, _)| topic));
        for (name, path) in list(dir)?
            .into_iter()
            .filter(|(name, path)| name != METADATA_DIR && path.is_dir())
        {
            let Some((topic, index)) = parse_dir_name(&name) else {
                if LEFTOVER_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) {
                    report.warn(
                        "left out what Kafka had deleted, set aside or not finished moving",
                        &name,
                    );
                }
                continue;
            };
            let key = (topic.to_owned(), index);
            let topic_id = read_text(&path.join("partition.metadata"))?
                .and_then(|text| Uuid::parse(text.split_once("topic_id:")?.1.trim()));
            let start = starts.get(&key).copied().unwrap_or_default();
            let log = KafkaLog::open(path, start, synced.get(&key).copied(), is_clean)?;
            let replicas = self.replicas.entry(key).or_default();
            if let Some(duplicate) = replicas
                .iter()
                .find(|replica| (replica.broker, replica.topic_id) == (broker, topic_id))
            {
                let one = duplicate.log.dir.display();
                let other = log.dir.display();
                return Err(ImportError::Refused(format!(
                    "{one} and {other} are both broker {broker}'s copy of one partition, and nothing says which is current"
                )));
            }
            replicas.push(Replica {
                broker,
                topic_id,
                log,
            });
        }
        Ok(())
    }

    /// Returns the Kafka directory that contains `path`, which must be canonical.
    pub fn enclosing_dir(&self, path: &Path) -> Option<&PathBuf> {
        self.dirs.keys().find(|dir| path.starts_with(dir))
    }

    /// Fails if Kafka is running, or has run since the directories were opened. Kafka creates or removes a file in each
    /// of its directories when it starts, which changes their modification times.
    pub fn check_unchanged(&self) -> Result<()> {
        for (dir, before) in &self.dirs {
            check_stopped(dir)?;
            if modified_at(dir)? != *before {
                let dir = dir.display();
                return Err(ImportError::Refused(format!(
                    "{dir} changed while it was being read; keep Kafka stopped, and import again"
                )));
            }
        }
        Ok(())
    }
}

fn modified_at(dir: &Path) -> Result<SystemTime> {
    Ok(fs::metadata(dir)
        .and_then(|found| found.modified())
        .at("read", dir)?)
}

/// The cluster and the broker that a log directory belongs to.
struct Identity {
    cluster: String,
    broker: BrokerId,
}

/// Reads a directory's `meta.properties`, and refuses a directory that is not from a KRaft cluster.
fn read_identity(dir: &Path) -> Result<Identity> {
    let path = dir.join("meta.properties");
    let refuse = |reason| Err(ImportError::Refused(format!("{} {reason}", dir.display())));
    let Some(text) = read_text(&path)? else {
        return refuse("has no meta.properties, so it is not one of Kafka's log.dirs");
    };
    let properties = parse_properties(&path, &text).map_err(|error| damaged(&path, error))?;
    let value = |name: &str| {
        properties
            .iter()
            .find(|entry| entry.name == name)
            .map(|entry| entry.value.as_str())
    };
    match (
        value("version"),
        value("cluster.id"),
        value("node.id").and_then(|id| id.parse().ok()),
    ) {
        _ if value("raudal.format").is_some() => refuse("is Raudal's already; serve it as it is"),
        (Some("0"), ..) => refuse(
            "is from a Kafka that keeps its topics and settings in ZooKeeper; move that cluster to KRaft first, or copy it with MirrorMaker 2",
        ),
        (Some("1"), Some(cluster), Some(node)) => Ok(Identity {
            cluster: cluster.to_owned(),
            broker: BrokerId(node),
        }),
        _ => Err(damaged(&path, "expected version=1, a cluster.id and a node.id")),
    }
}

/// Fails if Kafka holds the directory's lock. Java takes a POSIX record lock, which `flock` would not see.
fn check_stopped(dir: &Path) -> Result<()> {
    let path = dir.join(".lock");
    let file = match File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        other => other.at("open", &path)?,
    };
    let holder = fcntl_getlk(&file, &Flock::from(FlockType::WriteLock));
    match holder.map_err(Into::into).at("check the lock on", &path)? {
        None => Ok(()),
        Some(_) => Err(ImportError::Refused(format!(
            "Kafka is running in {}; stop it first",
            dir.display()
        ))),
    }
}

/// Returns the paths in a directory, by name. Names that are not UTF-8 are escaped, so that they can be shown in a
/// message and match no name that Kafka or Raudal uses.
pub fn list(dir: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let mut paths = BTreeMap::new();
    for entry in fs::read_dir(dir).at("list", dir)? {
        let entry = entry.at("list", dir)?;
        let name = entry
            .file_name()
            .into_string()
            .unwrap_or_else(|name| format!("{name:?}"));
        paths.insert(name, entry.path());
    }
    Ok(paths)
}

/// Returns the text of a file, or `None` if it is missing. A file that is not UTF-8 is damaged.
fn read_text(path: &Path) -> Result<Option<String>> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Ok(found) if found.len() > MAX_TEXT_BYTES => Err(damaged(path, "it is far too long")),
        _ => {
            let bytes = fs::read(path).at("read", path)?;
            String::from_utf8(bytes)
                .map(Some)
                .map_err(|error| damaged(path, error))
        }
    }
}

/// Reads one of Kafka's offset checkpoint files. It has a version, a count, and then that many lines with a topic, a
/// partition and an offset. A missing or empty file has no entries.
fn read_offset_checkpoint(path: &Path) -> Result<BTreeMap<PartitionName, Offset>> {
    let Some(text) = read_text(path)?.filter(|text| !text.is_empty()) else {
        return Ok(BTreeMap::new());
    };
    let entry = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [topic, index, offset] => Some((
            (topic.to_owned(), index.parse().ok()?),
            Offset(offset.parse().ok()?),
        )),
        _ => None,
    };
    let mut lines = text.lines();
    let count = lines
        .next()
        .filter(|version| *version == "0")
        .and_then(|_| lines.next()?.parse().ok());
    let entries: Option<BTreeMap<_, _>> = lines.map(entry).collect();
    entries
        .filter(|entries| Some(entries.len()) == count)
        .ok_or_else(|| damaged(path, "it is not a list of partitions and offsets"))
}
