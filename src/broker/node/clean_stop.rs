//! The clean shutdown marker, by which a node shows the controller that its logs have lost nothing since its last run.
//!
//! The marker names the node epoch of that run. No log is touched before the next epoch is registered, and the marker
//! then no longer matches the registration. So the file never needs to be removed.

use std::path::Path;

use crate::protocol::ids::NodeEpoch;
use crate::protocol::wire::structs;
use crate::runtime::env::{Disk, DiskError, read_file, replace_file};
use crate::storage::dirs::DataDirs;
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

/// Counts the partition directories in the data directories that are online and can be listed.
async fn count_partitions<D: Disk>(dirs: &DataDirs) -> u64 {
    let mut count = 0;
    for dir in dirs.online() {
        let entries = D::list_dir(&dir.path).await.unwrap_or_default();
        count += entries
            .iter()
            .filter(|entry| parse_dir_name(&entry.name).is_some())
            .count() as u64;
    }
    count
}

/// Writes the marker for the run with this node epoch. Every log must have been synced and closed.
pub async fn store<D: Disk>(data_dir: &Path, dirs: &DataDirs, epoch: NodeEpoch) -> Result<(), DiskError> {
    let marker = CleanStopMarker {
        epoch,
        partitions: count_partitions::<D>(dirs).await,
    };
    replace_file::<D>(&data_dir.join(FILE), encode_checksummed(MAGIC, &marker)).await
}

/// Returns the node epoch of the last run that stopped cleanly. Returns `NONE` if there is no valid marker, or if the
/// number of partition directories has changed since the marker was written.
pub async fn load<D: Disk>(data_dir: &Path, dirs: &DataDirs) -> Result<NodeEpoch, DiskError> {
    let bytes = read_file::<D>(&data_dir.join(FILE), 1 << 20).await?;
    Ok(
        match bytes.and_then(|bytes| decode_checksummed::<CleanStopMarker>(MAGIC, &bytes).ok()) {
            Some(marker) if marker.partitions == count_partitions::<D>(dirs).await => marker.epoch,
            _ => NodeEpoch::NONE,
        },
    )
}
