//! Tests of the log on the simulated disk, and the helpers that they share with the journal's tests.

mod compaction_work;
mod damage;
mod many_logs;
mod model;
mod retention_and_compaction;
mod share_state;

use std::path::PathBuf;
use std::rc::Rc;

use super::{Log, LogError, Storage};
use crate::broker::replicas::SoleReplica;
use crate::config::{NodeConfig, TopicSettings};
use crate::protocol::batch::{BatchBuilder, Compression, Header, ProducerSequence};
use crate::protocol::ids::{
    LeaderEpoch, Offset, PartitionIndex, ProducerId, ShardId, TopicIdPartition, Uuid,
};
use crate::runtime::env::Disk;
use crate::storage::SharedSync;
use crate::storage::journal::{self, JournalDir, LogId, ReplayError, SHARD_COUNT_MAGIC};
use crate::storage::stored::encode_checksummed;
use crate::testing::sim::{Sim, world};

const DIR: &str = "/topic-0";

/// Returns topic settings under which a few hundred batches make many segments and index pages.
pub(in crate::storage) fn settings() -> TopicSettings {
    let defaults = TopicSettings::new(&Default::default(), &Default::default());
    TopicSettings {
        segment_bytes: 40_000,
        segment_ms: 1_000_000,
        index_interval_bytes: 200,
        ..defaults
    }
}

const TOPIC_ID: Uuid = Uuid([7; 16]);
/// The descriptors that are open beyond the shard's limit: the journal's current, ready and next file, and its
/// manifest.
const JOURNAL_FILES: usize = 4;

/// Returns a configuration whose journal is so small that a few dozen batches make it reuse a file.
pub(in crate::storage) fn config() -> NodeConfig {
    let mut config = NodeConfig {
        data_dir: "/".into(),
        open_files_per_shard: 12,
        ..NodeConfig::default()
    };
    config.settings.journal_bytes = 128 << 10;
    config.settings.tail_memory_bytes = 16 << 10;
    config
}

/// Replays the journal as a starting node does, and returns the storage of its only shard.
pub(in crate::storage) async fn start_shard(config: &NodeConfig) -> Result<Rc<Storage<Sim>>, ReplayError> {
    let journal = JournalDir::of(&config.data_dir);
    if Sim::list_dir(journal.path()).await.is_err() {
        world(|world| world.files.create_durably(journal.path()));
        world(|world| {
            world.files.put_durably(
                &journal.shard_count(),
                encode_checksummed(SHARD_COUNT_MAGIC, &0u16),
            )
        });
    }
    let dir_of = |key: TopicIdPartition| Some(format!("/topic-{}", key.index).into());
    let shared_sync = SharedSync::open(config).await;
    journal::replay::<Sim>(
        &config.data_dir,
        1,
        config.open_files_per_shard,
        shared_sync,
        &dir_of,
    )
    .await?;
    Ok(Storage::new(config, Some(ShardId(0))))
}

/// Starts a shard, and opens the test's partition as its sole replica and leader in `epoch`.
async fn open(config: &NodeConfig, settings: TopicSettings, epoch: i32) -> Result<Rc<Log<Sim>>, LogError> {
    let storage = start_shard(config).await.map_err(|error| match error {
        ReplayError::Disk(error) | ReplayError::Partition { error, .. } => error,
        damaged => panic!("{damaged}"),
    })?;
    let log = Log::open(
        &storage,
        PathBuf::from(DIR),
        LogId::first(TOPIC_ID, PartitionIndex(0)),
        settings,
    )
    .await?;
    SoleReplica::lead(&log, LeaderEpoch(epoch));
    Ok(log)
}

/// Returns the header and the body of a batch with one record for each timestamp.
pub(in crate::storage) fn batch(
    timestamps_ms: &[i64],
    value: &[u8],
    codec: Compression,
    producer: Option<ProducerSequence>,
) -> (Header, Vec<u8>) {
    let mut builder = BatchBuilder::default();
    let mut bytes = Vec::new();
    timestamps_ms
        .iter()
        .for_each(|&timestamp_ms| builder.push(timestamp_ms, None, Some(value), &[]));
    let header = builder.finish(codec, producer, &mut bytes).unwrap();
    (header, bytes.split_off(Header::LEN))
}

/// Returns the bytes that a fetch from `offset` would get.
pub(in crate::storage) async fn read(
    log: &Rc<Log<Sim>>,
    offset: Offset,
    max_bytes: usize,
) -> Result<Vec<u8>, LogError> {
    let mut bytes = Vec::new();
    if let Some(slice) = log.read(offset, max_bytes, true).await?.slice {
        if slice.len_in_file() > 0 {
            slice
                .load_into_page_cache(slice.start, slice.len_in_file())
                .await?;
        }
        slice.copy_to(&mut bytes).await?;
    }
    Ok(bytes)
}
