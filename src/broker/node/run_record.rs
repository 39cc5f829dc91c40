//! `metadata/run`: which run of its data directory a node is in, and whether that directory is a copy.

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
        /// `raudal cluster recover` makes the directory another cluster's, in which none of this holds.
        cluster_id: Uuid,
        run: Run,
        /// The node has seen this run's registration committed, and so had all the metadata up to that.
        is_registered: bool,
        /// The directory has been copied or restored since then, so it may lack votes and entries that it once had.
        is_copy: bool,
        /// It is known to be an old copy. The next start gives up its identity.
        is_outdated: bool,
        /// That of the file itself. Only a copy of the file has another.
        fingerprint: u64,
    }
}

pub fn path_in(data_dir: &Path) -> PathBuf {
    data_dir.join("metadata").join("run")
}

impl RunRecord {
    /// `None` if there is no such file. One that cannot be read proves nothing, and so counts as a copy.
    pub async fn load<D: Disk>(data_dir: &Path, cluster_id: Uuid) -> Result<Option<Self>, DiskError> {
        let path = path_in(data_dir);
        let Some(bytes) = read_file::<D>(&path, 1 << 20).await? else { return Ok(None) };
        let mut record: Self =
            decode_checksummed(MAGIC, &bytes).unwrap_or(Self { cluster_id, ..Self::default() });
        record.is_copy |= record.fingerprint != D::fingerprint(&path).await.at("examine", &path)?;
        Ok(Some(record).filter(|record| record.cluster_id == cluster_id))
    }

    /// The record for a start. `registered` is the node's last run according to its own metadata.
    pub fn next<D: Disk>(last: Option<Self>, registered: Run) -> Self {
        match last.unwrap_or_default() {
            // Its registration may have been committed without the node's hearing of it.
            last if last.run.number > 0 && !last.is_registered => last,
            last => {
                let run = Run { number: last.run.number.max(registered.number) + 1, token: D::random() };
                Self { run, is_registered: false, ..last }
            }
        }
    }

    pub async fn store<D: Disk>(mut self, data_dir: &Path) -> Result<(), DiskError> {
        let path = path_in(data_dir);
        let draft = temporary_path_of(&path);
        D::open(&draft, Open::Create).await.at("create", &draft)?;
        self.fingerprint = D::fingerprint(&draft).await.at("examine", &draft)?;
        replace_file::<D>(&path, encode_checksummed(MAGIC, &self)).await
    }
}
