//! The file `metadata/run`, which numbers the runs of a data directory and shows whether the directory is a copy. A
//! *run* lasts from one start of the node's process to its exit. `old_copy.rs` explains why copies matter.

use std::path::{Path, PathBuf};

use crate::metadata::Run;
use crate::protocol::ids::Uuid;
use crate::protocol::wire::structs;
use crate::runtime::env::{At, Disk, DiskError, Open, read_file, replace_file, temporary_path_of};
use crate::storage::stored::{Magic, decode_checksummed, encode_checksummed};

const MAGIC: Magic = *b"RAUDALRN";

structs! {
    #[derive(Copy)]
    RunRecord {
        /// The cluster in which the record was written. `raudal cluster recover` moves the directory to a new cluster,
        /// where the record no longer applies.
        cluster_id: Uuid,
        run: Run,
        /// Whether the node has applied this run's registration, and so had all the metadata that was committed before
        /// it.
        is_registered: bool,
        /// Whether the directory has been copied or restored since its last registration. It may then lack votes and
        /// entries that it once had.
        is_copy: bool,
        /// Whether another node has proved that the directory is an old copy. The next run then joins as a new member.
        is_old_copy: bool,
        /// The file system's identity of this file, which is based on its inode. A copy of the file has a different
        /// one.
        fingerprint: u64,
    }
}

pub fn path_in(data_dir: &Path) -> PathBuf {
    data_dir.join("metadata").join("run")
}

impl RunRecord {
    /// Reads the record. Returns `None` if there is no file, or if the record is from another cluster. A file that
    /// cannot be decoded does not show that the directory is the original, so it counts as a copy.
    pub async fn load<D: Disk>(data_dir: &Path, cluster_id: Uuid) -> Result<Option<Self>, DiskError> {
        let path = path_in(data_dir);
        let Some(bytes) = read_file::<D>(&path, 1 << 20).await? else {
            return Ok(None);
        };
        let mut record: Self = decode_checksummed(MAGIC, &bytes).unwrap_or(Self {
            cluster_id,
            ..Self::default()
        });
        record.is_copy |= record.fingerprint != D::fingerprint(&path).await.at("examine", &path)?;
        Ok(Some(record).filter(|record| record.cluster_id == cluster_id))
    }

    /// Returns the record for a new run. `registered` is the node's last run according to its own metadata.
    pub fn next<D: Disk>(last: Option<Self>, registered: Run) -> Self {
        match last.unwrap_or_default() {
            // The last run's registration may have been committed without this node learning of it, so the node
            // continues that run.
            last if last.run.number > 0 && !last.is_registered => last,
            last => {
                let run = Run {
                    number: last.run.number.max(registered.number) + 1,
                    token: D::random(),
                };
                Self {
                    run,
                    is_registered: false,
                    ..last
                }
            }
        }
    }

    /// Writes the record with the fingerprint of its new file. The temporary file is created first to learn that
    /// fingerprint, which the rename preserves.
    pub async fn store<D: Disk>(mut self, data_dir: &Path) -> Result<(), DiskError> {
        let path = path_in(data_dir);
        let temporary_path = temporary_path_of(&path);
        D::open(&temporary_path, Open::Create)
            .await
            .at("create", &temporary_path)?;
        self.fingerprint = D::fingerprint(&temporary_path)
            .await
            .at("examine", &temporary_path)?;
        replace_file::<D>(&path, encode_checksummed(MAGIC, &self)).await
    }
}
