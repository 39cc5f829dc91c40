//! The mark by which a node shows the controller that its logs have lost nothing since its last run.
//!
//! It names that run's epoch. No log is touched before the next epoch is registered, so it is never
//! removed: it just stops matching.

use std::path::Path;

use crate::protocol::wire::structs;
use crate::runtime::env::{At, Disk, DiskError, read_file, replace_file};
use crate::storage::log::parse_dir_name;
use crate::storage::stored::{Magic, decode_checksummed, encode_checksummed};

const FILE: &str = "clean.mark";
const MAGIC: Magic = *b"RAUDALCS";

structs! {
    Mark {
        epoch: u64,
        /// So that a directory that has been removed since does not go unnoticed.
        partitions: u64,
    }
}

async fn count_partitions<D: Disk>(data_dir: &Path) -> Result<u64, DiskError> {
    let entries = D::list_dir(data_dir).await.at("list", data_dir)?;
    Ok(entries.iter().filter(|entry| parse_dir_name(&entry.name).is_some()).count() as u64)
}

/// Every log has been synced and closed.
pub async fn store<D: Disk>(data_dir: &Path, epoch: u64) -> Result<(), DiskError> {
    let mark = Mark { epoch, partitions: count_partitions::<D>(data_dir).await? };
    replace_file::<D>(&data_dir.join(FILE), encode_checksummed(MAGIC, &mark)).await
}

/// The epoch that last stopped cleanly, or 0.
pub async fn load<D: Disk>(data_dir: &Path) -> Result<u64, DiskError> {
    let bytes = read_file::<D>(&data_dir.join(FILE), 1 << 20).await?;
    Ok(match bytes.and_then(|bytes| decode_checksummed::<Mark>(MAGIC, &bytes).ok()) {
        Some(mark) if mark.partitions == count_partitions::<D>(data_dir).await? => mark.epoch,
        _ => 0,
    })
}
