//! Reads, writes and checks whole files in the `metadata` directory. [`super::wal`] has the format of the log file.

use std::io;
use std::path::{Path, PathBuf};

use super::error::{QuorumError, damaged};
use super::store::StoredSnapshot;
use super::wal;
use crate::metadata::meta_properties::MetaProperties;
use crate::protocol::ids::NodeId;
use crate::runtime::env::{Disk, DiskError, read_file, replace_file};
use crate::storage::stored::{self, Magic};

/// The subdirectory of the data directory that holds the metadata log and its snapshot.
pub const METADATA_DIR: &str = "metadata";
pub const SNAPSHOT_FILE: &str = "snapshot";
pub const SNAPSHOT_MAGIC: Magic = *b"RAUDALMS";
pub const MAX_FILE_BYTES: usize = 1 << 30;

/// Reads a whole file. A missing file counts as damage.
pub async fn read_required<D: Disk>(path: &Path) -> Result<Vec<u8>, QuorumError> {
    read_file::<D>(path, MAX_FILE_BYTES)
        .await?
        .ok_or_else(|| damaged(path, "it is missing"))
}

/// Reads the `meta.properties` of a data directory that must have one.
pub async fn read_meta_properties<D: Disk>(
    data_dir: &Path,
    node: NodeId,
) -> Result<MetaProperties, QuorumError> {
    MetaProperties::load::<D>(data_dir, node)
        .await?
        .ok_or_else(|| damaged(data_dir, "it has no identity"))
}

/// Returns the snapshot in `dir`, and the size of its file.
pub async fn read_snapshot<D: Disk>(dir: &Path) -> Result<(StoredSnapshot, u64), QuorumError> {
    let path = dir.join(SNAPSHOT_FILE);
    let bytes = read_required::<D>(&path).await?;
    let snapshot =
        stored::decode_checksummed(SNAPSHOT_MAGIC, &bytes).map_err(|error| damaged(&path, error))?;
    Ok((snapshot, bytes.len() as u64))
}

/// Returns the contents of the file for `snapshot`.
pub fn encode_snapshot(snapshot: &StoredSnapshot) -> Vec<u8> {
    stored::encode_checksummed(SNAPSHOT_MAGIC, snapshot)
}

/// Replaces the snapshot in `dir`, and then replaces the log with an empty one.
pub async fn reset_to_snapshot<D: Disk>(dir: &Path, snapshot: &StoredSnapshot) -> Result<(), DiskError> {
    replace_file::<D>(&dir.join(SNAPSHOT_FILE), encode_snapshot(snapshot)).await?;
    wal::Wal::<D>::create(dir, None).await?;
    Ok(())
}

/// Checks the snapshot and the metadata log in `data_dir`, and returns each that is unreadable or damaged, with the
/// reason. A node refuses to start on such a file.
pub fn find_damaged_files(
    data_dir: &Path,
    read: impl Fn(&Path) -> io::Result<Vec<u8>>,
) -> Vec<(PathBuf, String)> {
    let dir = data_dir.join(METADATA_DIR);
    let mark = read(&dir.join(wal::MARK_FILE)).unwrap_or_default();
    let check_snapshot = |bytes: &[u8]| {
        stored::decode_checksummed::<StoredSnapshot>(SNAPSHOT_MAGIC, bytes)
            .err()
            .map(|error| error.to_string())
    };
    let check_log = |bytes: &[u8]| wal::parse(bytes, &mark).err().map(|error| error.to_string());
    let find_damage = |name: &str, check: &dyn Fn(&[u8]) -> Option<String>| {
        let path = dir.join(name);
        let reason = match read(&path) {
            Ok(bytes) => check(&bytes)?,
            Err(error) => error.to_string(),
        };
        Some((path, reason))
    };
    [
        find_damage(SNAPSHOT_FILE, &check_snapshot),
        find_damage(wal::FILE, &check_log),
    ]
    .into_iter()
    .flatten()
    .collect()
}
