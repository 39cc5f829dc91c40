//! Prepares the surviving node's logs, so that the new cluster does not reuse offsets or producer epochs that
//! the lost nodes had handed out.
//!
//! If a group has committed an offset beyond the end of a log, the log skips ahead to that offset. New records would
//! otherwise get lower offsets, and the group would miss them. The producer of each transactional id is fenced.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;
use std::rc::Rc;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::plan::{Finding, ReplicaState};
use crate::config::{NodeConfig, Settings};
use crate::coordinator::{group, transaction};
use crate::metadata::{Image, OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use crate::protocol::batch::{BatchBuilder, Compression, Header, RecordIter};
use crate::protocol::ids::{Offset, PartitionIndex, ProducerId, TopicIdPartition};
use crate::runtime::env::Runtime;
use crate::runtime::linux::Linux;
use crate::storage::dirs::DataDirs;
use crate::storage::journal::LogId;
use crate::storage::log::{InventoryEntry, Log, Storage, load_inventories, partition_dir};
use crate::tools::inspect::{self, Event};

const CONCURRENT_LOGS: usize = 8;
pub const OPEN_FILES: usize = 64;
const BATCH_BYTES: usize = 256 << 10;

/// The highest commit in each range of 2^31 offsets of one partition, by the range's number. The highest commit alone
/// would not do: a client may commit any number, and an absurd one would hide the real commits.
type HighestCommits = BTreeMap<i64, Offset>;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The state that the preparation of all the logs shares.
struct LogPreparer<'a> {
    dirs: &'a DataDirs,
    /// The image of the new cluster.
    image: &'a Image,
    /// The storage in each data directory.
    storages: Vec<Rc<Storage<Linux>>>,
    /// The broker settings that apply where a topic has no override.
    defaults: Settings,
    highest_commits: BTreeMap<TopicIdPartition, HighestCommits>,
    /// The exclusive end of the producer ids that are still free for fencing. [`super::plan::standalone_image`] makes
    /// the new cluster skip a range of ids, and fencing takes its ids downwards from the top of that range.
    unused_ids_end: Cell<ProducerId>,
}

/// Prepares the logs for the new cluster's image `after`, and adds to `findings` the damage and lost offsets
/// that only the logs reveal. It is safe to run again after an interruption.
pub async fn prepare(
    config: &NodeConfig,
    dirs: &DataDirs,
    after: &Image,
    held: Vec<InventoryEntry>,
    findings: &mut [Finding],
) -> Result<()> {
    let logs = LogPreparer {
        dirs,
        image: after,
        storages: Storage::for_each_dir(config, None, &Rc::default()),
        defaults: after.layers(config.node_id, &config.settings).settings(),
        highest_commits: highest_commits(dirs, after)?,
        unused_ids_end: after.next_producer_id.into(),
    };
    let inventory = &logs.storages[0].inventory;
    held.into_iter().for_each(|held| inventory.insert(held));
    // The journals have been emptied, so only the entries from `held` still say how far each log had reached. Store them
    // now in the inventory (`storage/log/inventory.rs`), so that an interruption does not lose them. They replace the
    // files of all shards.
    load_inventories::<Linux>(&config.data_dir, 1).await?;
    inventory.store::<Linux>().await?;
    stream::iter(findings)
        .map(|finding| logs.prepare(finding))
        .buffer_unordered(CONCURRENT_LOGS)
        .try_collect()
        .await
}

/// Calls `visit` with the key and value of each record in a partition's directory, except for transaction markers.
/// Damaged batches are skipped, since the node reports them when it loads the partition.
fn for_each_record(dir: &Path, mut visit: impl FnMut(&[u8], Option<&[u8]>)) -> Result<()> {
    let partitions = match inspect::find_partitions(dir) {
        Err(inspect::FindError::NotALog(_)) => return Ok(()),
        Err(_) if !dir.exists() => return Ok(()),
        found => found?.partitions,
    };
    for segments in partitions {
        inspect::walk(&segments, |event| {
            if let Event::Batch { header, records, .. } = event
                && !header.is_control()
            {
                for record in RecordIter::new(header, records).flatten() {
                    visit(record.key.unwrap_or_default(), record.value);
                }
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// Returns the highest offsets ever committed for each partition. A commit that was later replaced or aborted
/// counts too, because it shows that the offsets below it were read.
fn highest_commits(dirs: &DataDirs, image: &Image) -> Result<BTreeMap<TopicIdPartition, HighestCommits>> {
    let mut highest = BTreeMap::<_, HighestCommits>::new();
    let topic = image.topics.get(OFFSETS_TOPIC).into_iter();
    for partition in topic.flat_map(|topic| topic.indexes().map(|index| topic.key(index))) {
        let Some(home) = dirs.online_home(partition) else {
            continue;
        };
        for_each_record(
            &partition_dir(&home.path, OFFSETS_TOPIC, partition.index),
            |key, value| {
                if let Ok(Some(record)) = group::Record::decode(key, value)
                    && let Some(commit) = record.committed_offset_in(image)
                {
                    let by_range = highest.entry(commit.partition).or_default();
                    let known = by_range.entry(commit.offset.0 >> 31).or_insert(commit.offset);
                    *known = commit.offset.max(*known);
                }
            },
        )?;
    }
    Ok(highest)
}

impl LogPreparer<'_> {
    /// Opens one partition's log, starts its new leader epoch, and skips ahead if a group has committed an offset
    /// beyond its end. In `__transaction_state` it also fences the producers. A log that is too damaged to open is only
    /// noted in `finding`.
    async fn prepare(&self, finding: &mut Finding) -> Result<()> {
        let topic = &self.image.topics[&*finding.topic];
        let index = PartitionIndex::at(finding.partition);
        let key = topic.key(index);
        if self.dirs.is_home_gone(key) {
            finding.copy = ReplicaState::Damaged;
            finding.damage = Some("its data directory is offline".to_owned());
            return Ok(());
        }
        let home = self
            .dirs
            .online_home(key)
            .or_else(|| self.dirs.place(key, &topic.name));
        let home = home.ok_or("no data directory is online")?;
        let dir = partition_dir(&home.path, &topic.name, index);
        let id = LogId::first(topic.id, index);
        let settings = topic.log_settings(&self.defaults);
        let log = match Log::open(&self.storages[home.index.0], dir, id, settings).await {
            Err(error) if error.is_damage() => {
                finding.copy = ReplicaState::Damaged;
                finding.damage = Some(error.to_string());
                return Ok(());
            }
            opened => opened?,
        };
        log.begin_epoch(topic.partitions[index.position()].leader_epoch);
        let end = log.end_offset();
        // An unfinished restore has committed the offsets before the records, and resumes from the log's end.
        let commits = self
            .highest_commits
            .get(&topic.key(index))
            .filter(|_| !topic.is_being_restored())
            .into_iter()
            .flat_map(BTreeMap::values);
        if let Some(&committed) = commits
            .filter(|&&offset| offset > end && log.can_skip_to(offset))
            .max()
        {
            finding.lost_offsets = Some([end.0, committed.0 - 1]);
            if finding.copy == ReplicaState::InSync {
                finding.copy = ReplicaState::OutOfSync;
            }
            log.skip_to(committed);
        }
        if &*topic.name == TRANSACTIONS_TOPIC {
            self.fence_producers(&log)?;
        }
        Ok(log.close().await?)
    }

    /// For each transactional id in this `__transaction_state` log, appends a record that fences its producer. The
    /// latest record of every id is held in memory meanwhile, as it was in the partition's coordinator.
    fn fence_producers(&self, log: &Rc<Log<Linux>>) -> Result<()> {
        let mut latest = BTreeMap::new();
        for_each_record(log.dir(), |key, value| {
            match transaction::Record::decode(key, value) {
                Ok(Some(record)) if record.is_tombstone() => drop(latest.remove(record.id())),
                Ok(Some(record)) => drop(latest.insert(record.id().clone(), record)),
                Ok(None) | Err(_) => {}
            }
        })?;
        let mut builder = BatchBuilder::default();
        while let Some((_, record)) = latest.pop_first() {
            let mut key = Vec::new();
            let mut value = Vec::new();
            record
                .fenced(|| self.take_unused_id())
                .encode(&mut key, &mut value);
            builder.push(Linux::wall_ms(), Some(&key), Some(&value), &[]);
            if latest.is_empty() || builder.size_bytes() >= BATCH_BYTES {
                let mut batch = Vec::new();
                let header = builder.finish(Compression::None, None, &mut batch)?;
                log.append_internal(header, &batch[Header::LEN..])?;
            }
        }
        Ok(())
    }

    /// Returns a producer id that neither the old cluster nor the new one hands out.
    fn take_unused_id(&self) -> ProducerId {
        self.unused_ids_end.update(|end| ProducerId(end.0 - 1));
        self.unused_ids_end.get()
    }
}
