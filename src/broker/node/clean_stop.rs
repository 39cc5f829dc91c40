//! The clean shutdown marker, by which a node shows the controller that its logs have lost nothing since its last run.
//!
//! The marker names the node epoch of that run. No log is touched before the next epoch is registered, and the marker
//! then no longer matches the registration. So the file never needs to be removed.

use std::path::Path;

use crate::protocol::ids::NodeEpoch;
use crate::protocol::wire::structs;
use crate::runtime::env::{At, Disk, DiskError, read_file, replace_file};
use crate::storage::log::parse_dir_name;
use crate::storage::stored::{Magic, decode_checksummed, encode_checksummed};

const FILE: &str = "clean.mark";
const MAGIC: Magic = *b"RAUDALCS";

structs! {
    CleanStopMarker {
        epoch: NodeEpoch,
        /// The number of partition directories, which reveals if one has been removed since the stop.
        partitions: u64,
    }
}

async fn count_partitions<D: Disk>(data_dir: &Path) -> Result<u64, DiskError> {
    let entries = D::list_dir(data_dir).await.at("list", data_dir)?;
    Ok(entries
        .iter()
        .filter(|entry| parse_dir_name(&entry.name).is_some())
        .count() as u64)
}

/// Writes the marker for the run with this node epoch. Every log must have been synced and closed.
pub async fn store<D: Disk>(data_dir: &Path, epoch: NodeEpoch) -> Result<(), DiskError> {
    let marker = CleanStopMarker {
        epoch,
        partitions: count_partitions::<D>(data_dir).await?,
    };
    replace_file::<D>(&data_dir.join(FILE), encode_checksummed(MAGIC, &marker)).await
}

/// Returns the node epoch of the last run that stopped cleanly. Returns `NONE` if there is no valid marker, or if the
/// number of partition directories has changed since the marker was written.
pub async fn load<D: Disk>(data_dir: &Path) -> Result<NodeEpoch, DiskError> {
    let bytes = read_file::<D>(&data_dir.join(FILE), 1 << 20).await?;
    Ok(
        match bytes.and_then(|bytes| decode_checksummed::<CleanStopMarker>(MAGIC, &bytes).ok()) {
            Some(marker) if marker.partitions == count_partitions::<D>(data_dir).await? => marker.epoch,
            _ => NodeEpoch::NONE,
        },
    )
}
