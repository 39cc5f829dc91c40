//! Prepares a survivor's logs, so that what the lost nodes gave out is not given out again.
//!
//! Each log is extended to the highest offset that a group has committed for it, or that group would skip new
//! records. The producer of each transactional id is fenced.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;
use std::rc::Rc;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::plan::{Copy, Finding};
use crate::config::{Fsync, NodeConfig, Settings, TopicSettings};
use crate::coordinator::{group, transaction};
use crate::metadata::{Image, OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use crate::protocol::batch::{BatchBuilder, Compression, Header, RecordIter};
use crate::protocol::ids::{NodeId, Offset, ProducerId, Uuid};
use crate::runtime::env::Runtime;
use crate::runtime::uring::Uring;
use crate::storage::journal::{self, LogId};
use crate::storage::log::{Held, Log, Storage, add_journal_ends, load_inventories, partition_dir};
use crate::tools::inspect::{self, Event};

const LOGS_AT_ONCE: usize = 8;
const OPEN_FILES: usize = 64;
const BATCH_BYTES: usize = 256 << 10;
/// A client may commit any number. One above this was made up, and must not hide the true ones of other groups.
const MAX_BELIEVED_OFFSET: Offset = Offset(1 << 42);

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct Logs<'a> {
    data_dir: &'a Path,
    /// The image of the new cluster.
    image: &'a Image,
    storage: Rc<Storage<Uring>>,
    defaults: Settings,
    /// By topic and partition.
    highest_commits: BTreeMap<(Uuid, usize), Offset>,
    /// The ids just below this one are among those that the new cluster skips.
    unused_ids_end: Cell<ProducerId>,
}

/// Readies the logs for the image `after`, and adds to `findings` what only they can show. Running it again after an
/// interruption does no harm.
pub async fn prepare(
    data_dir: &Path,
    node: NodeId,
    after: &Image,
    held: Vec<Held>,
    findings: &mut [Finding],
) -> Result<()> {
    let config = NodeConfig {
        data_dir: data_dir.to_owned(),
        open_files_per_shard: OPEN_FILES,
        fsync: Fsync::Interval,
        ..Default::default()
    };
    let logs = Logs {
        data_dir,
        image: after,
        storage: Storage::new(&config, None),
        defaults: after.layers(node, &config.settings).settings(),
        highest_commits: highest_commits(data_dir, after)?,
        unused_ids_end: after.next_producer_id.into(),
    };
    held.into_iter().for_each(|held| logs.storage.inventory.insert(held));
    // The replay has emptied the journals, so only the inventory remembers what they showed.
    logs.storage.inventory.store::<Uring>().await?;
    stream::iter(findings)
        .map(|finding| logs.prepare(finding))
        .buffer_unordered(LOGS_AT_ONCE)
        .try_collect()
        .await
}

/// Gives what each log is known to have held.
pub async fn replay_journals(data_dir: &Path, node: NodeId, image: &Image) -> Result<Vec<Held>> {
    let dir_if_held = |topic_id, index| {
        let topic = image.topic_by_id(topic_id)?;
        let is_held = topic.partitions.get(index as usize)?.has_replica_on(node);
        is_held.then(|| partition_dir(data_dir, &topic.name, index as usize))
    };
    let shard_count = image.nodes.get(&node).map_or(1, |node| node.shards.len() as u16);
    let missing = journal::replay::<Uring>(data_dir, shard_count, OPEN_FILES, &dir_if_held).await?;
    let mut held = load_inventories::<Uring>(data_dir, 1).await?;
    add_journal_ends(&mut held, missing);
    Ok(held.into_values().collect())
}

/// Gives `visit` each key and value in a partition's directory. It passes over damage, which the node reports when
/// it loads the partition.
fn each_record(dir: &Path, mut visit: impl FnMut(&[u8], Option<&[u8]>)) -> Result<()> {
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
                RecordIter::new(header, records)
                    .flatten()
                    .for_each(|it| visit(it.key.unwrap_or_default(), it.value));
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// A commit that was later replaced or aborted counts too, since it shows that the offsets below it were read.
fn highest_commits(data_dir: &Path, image: &Image) -> Result<BTreeMap<(Uuid, usize), Offset>> {
    let mut highest = BTreeMap::new();
    for index in 0..image.topics.get(OFFSETS_TOPIC).map_or(0, |topic| topic.partitions.len()) {
        each_record(&partition_dir(data_dir, OFFSETS_TOPIC, index), |key, value| {
            if let Ok(Some(record)) = group::Record::decode(key, value)
                && let Some((topic_id, partition, offset)) = record.commit_in(image)
                && offset <= MAX_BELIEVED_OFFSET
            {
                let known = highest.entry((topic_id, partition)).or_insert(offset);
                *known = offset.max(*known);
            }
        })?;
    }
    Ok(highest)
}

impl Logs<'_> {
    async fn prepare(&self, finding: &mut Finding) -> Result<()> {
        let topic = &self.image.topics[&*finding.topic];
        let index = finding.partition;
        let dir = partition_dir(self.data_dir, &topic.name, index);
        let id = LogId::first(topic.id, index as u32);
        let log =
            match Log::open(&self.storage, dir, id, TopicSettings::new(&self.defaults, &topic.overrides))
                .await
            {
                Err(error) if error.is_damage() => {
                    (finding.copy, finding.damage) = (Copy::Damaged, Some(error.to_string()));
                    return Ok(());
                }
                opened => opened?,
            };
        log.begin_epoch(topic.partitions[index].leader_epoch);
        let end = log.end_offset();
        if let Some(&committed) =
            self.highest_commits.get(&(topic.id, index)).filter(|it| **it > end && log.can_skip_to(**it))
        {
            finding.lost_offsets = Some([end.0, committed.0 - 1]);
            if finding.copy == Copy::InSync {
                finding.copy = Copy::OutOfSync;
            }
            log.skip_to(committed);
        }
        if &*topic.name == TRANSACTIONS_TOPIC {
            self.fence_producers(&log)?;
        }
        Ok(log.close().await?)
    }

    /// It holds one record for each transactional id, as the partition's coordinator did.
    fn fence_producers(&self, log: &Rc<Log<Uring>>) -> Result<()> {
        let mut latest = BTreeMap::new();
        each_record(log.dir(), |key, value| match transaction::Record::decode(key, value) {
            Ok(Some(record)) if record.is_tombstone() => drop(latest.remove(record.id())),
            Ok(Some(record)) => drop(latest.insert(record.id().clone(), record)),
            Ok(None) | Err(_) => {}
        })?;
        let mut builder = BatchBuilder::default();
        while let Some((_, record)) = latest.pop_first() {
            let (mut key, mut value, mut batch) = Default::default();
            record.fenced(|| self.take_unused_id()).encode(&mut key, &mut value);
            builder.push(Uring::wall_ms(), Some(&key), Some(&value), &[]);
            if latest.is_empty() || builder.size_bytes() >= BATCH_BYTES {
                let header = builder.finish(Compression::None, None, &mut batch)?;
                log.append_own(header, &batch[Header::LEN..])?;
            }
        }
        Ok(())
    }

    fn take_unused_id(&self) -> ProducerId {
        self.unused_ids_end.update(|end| ProducerId(end.0 - 1));
        self.unused_ids_end.get()
    }
}
