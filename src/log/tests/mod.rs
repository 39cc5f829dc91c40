//! The log on the simulated disk.

mod damage;
mod life;
mod model;

use std::path::PathBuf;
use std::rc::Rc;

use super::{Log, LogError, Storage};
use crate::batch::{BatchBuilder, Compression, Header};
use crate::config::{NodeConfig, TopicSettings};
use crate::ids::{LeaderEpoch, Offset, ProducerId, Uuid};
use crate::shard::SoleReplica;
use crate::sim::Sim;

const DIR: &str = "/topic-0";

/// Small enough that a few hundred batches make many segments and index pages.
fn settings() -> TopicSettings {
    let defaults = TopicSettings::new(&Default::default(), &Default::default());
    TopicSettings { segment_bytes: 40_000, segment_ms: 1_000_000, index_interval_bytes: 200, ..defaults }
}

fn config() -> NodeConfig {
    NodeConfig { open_files_per_shard: 12, ..NodeConfig::default() }
}

async fn open(config: &NodeConfig, settings: TopicSettings, epoch: i32) -> Result<Rc<Log<Sim>>, LogError> {
    let log = Log::open(&Storage::new(config), PathBuf::from(DIR), Uuid([7; 16]), settings).await?;
    SoleReplica::lead(&log, LeaderEpoch(epoch));
    Ok(log)
}

/// A batch of one record for each timestamp.
fn batch(
    timestamps_ms: &[i64],
    value: &[u8],
    codec: Compression,
    producer: Option<(ProducerId, i16, i32)>,
) -> (Header, Vec<u8>) {
    let (mut builder, mut bytes) = (BatchBuilder::default(), Vec::new());
    timestamps_ms.iter().for_each(|&timestamp_ms| builder.push(timestamp_ms, None, Some(value), &[]));
    let header = builder.finish(codec, producer, &mut bytes).unwrap();
    (header, bytes.split_off(Header::LEN))
}

async fn read(log: &Rc<Log<Sim>>, offset: Offset, max_bytes: usize) -> Result<Vec<u8>, LogError> {
    let mut bytes = Vec::new();
    if let Some(slice) = log.read(offset, max_bytes, true).await?.slice {
        slice.warm(slice.start, slice.len).await?;
        slice.copy_to(&mut bytes).await?;
    }
    Ok(bytes)
}
