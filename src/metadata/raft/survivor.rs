//! Reads the metadata of a stopped node whose cluster has lost its quorum, and founds a new cluster from it. This is
//! the basis of `raudal cluster recover`.
//!
//! A recovery changes `meta.properties` first and the snapshot last. In between, the two files name different clusters.
//! So no node starts on the directory, and an interrupted recovery can start over from the old metadata.

use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use super::error::{QuorumError, damaged};
use super::files::{METADATA_DIR, SNAPSHOT_FILE, read_meta_properties, read_snapshot, reset_to_snapshot};
use super::store::{Store, StoredSnapshot};
use super::wal::Wal;
use super::{MembershipEntry, check_protocol_version, replay_entry, replay_records};
use crate::metadata::Image;
use crate::metadata::meta_properties::MetaProperties;
use crate::protocol::ids::{NodeId, Uuid};
use crate::runtime::env::Disk;
use crate::storage::stored;

/// The data directory of the node from which the cluster is recovered.
pub struct Survivor<D: Disk> {
    /// The metadata after every entry in the node's log. That includes the entries that the node did not know to be
    /// committed, because the lost voters may have committed them.
    pub image: Image,
    /// The index of the last entry that `image` includes.
    pub index: u64,
    /// The Raft term in which that entry was written.
    pub entry_term: u64,
    /// Whether the node is known to be the quorum's only member, and so needs no recovery.
    pub is_alone: bool,
    term: u64,
    data_dir: PathBuf,
    properties: MetaProperties,
    disk: PhantomData<D>,
}

impl<D: Disk> Survivor<D> {
    /// Reads the metadata of the stopped node `node`. Fails if that metadata has no registration of this data
    /// directory.
    pub async fn read(data_dir: &Path, node: NodeId) -> Result<Self, QuorumError> {
        let properties = read_meta_properties::<D>(data_dir, node).await?;
        let dir = data_dir.join(METADATA_DIR);
        let (snapshot, _) = read_snapshot::<D>(&dir).await?;
        let path = dir.join(SNAPSHOT_FILE);
        let mut store = Store::new(&snapshot).map_err(|error| damaged(&path, error))?;
        let cluster_id = store.image.cluster_id;
        if cluster_id != properties.cluster_id && Some(cluster_id) != properties.recovered_from {
            return Err(damaged(&path, "it belongs to another data directory"));
        }
        let (wal, frames) = Wal::<D>::open(&dir).await?;
        store
            .restore(frames)
            .map_err(|error| damaged(wal.path(), error))?;
        let mut image = Image::clone(&store.image);
        let mut index = snapshot.index;
        let mut entry_term = snapshot.term;
        check_protocol_version(&image, &dir)?;
        let entries = store.whole_frame().entries;
        let is_alone = snapshot
            .voters
            .iter()
            .chain(&snapshot.learners)
            .eq([&properties.raft_id()])
            && !entries.iter().any(|entry| entry.is_membership);
        for entry in entries {
            if entry.is_membership {
                let change: MembershipEntry =
                    stored::decode(&entry.data).map_err(|error| damaged(wal.path(), error))?;
                replay_records(&mut image, &change.records, wal.path())?;
            } else if !entry.data.is_empty() {
                replay_entry(&mut image, &entry.data, wal.path())?;
                check_protocol_version(&image, &dir)?;
            }
            index = entry.index;
            entry_term = entry.term;
        }
        if image.nodes.get(&node).is_none_or(|registered| {
            registered.directory_id != properties.directory_id || !registered.is_broker()
        }) {
            return Err(QuorumError::Refused(format!(
                "{} is not that of a registered broker, so it holds no replicas; recover another node",
                data_dir.display()
            )));
        }
        let term = store.hard_state.term;
        let data_dir = data_dir.to_owned();
        Ok(Self {
            image,
            index,
            entry_term,
            is_alone,
            term,
            data_dir,
            properties,
            disk: PhantomData,
        })
    }

    /// Returns the id of the cluster that `data_dir` belonged to before a recovery, if there has been one.
    pub async fn former_cluster(data_dir: &Path, node: NodeId) -> Result<Option<Uuid>, QuorumError> {
        Ok(MetaProperties::load::<D>(data_dir, node)
            .await?
            .and_then(|properties| properties.recovered_from))
    }

    /// Writes a new cluster id to `meta.properties`, so that no node of the old cluster can join with its data. Returns
    /// that id.
    pub async fn leave_cluster(&mut self) -> Result<Uuid, QuorumError> {
        self.properties.recovered_from = Some(self.image.cluster_id);
        self.properties.cluster_id = Uuid::generate(D::random);
        self.properties.given_cluster_id = None;
        self.properties.rewrite::<D>(&self.data_dir).await?;
        Ok(self.properties.cluster_id)
    }

    /// Makes the node the only voter of a cluster whose metadata starts as `image`.
    pub async fn found_cluster(self, mut image: Image) -> Result<(), QuorumError> {
        image.cluster_id = self.properties.cluster_id;
        image.given_cluster_id = None;
        // A crash may come after the snapshot is written and before the old log is replaced. The snapshot has a later
        // index and term than any entry, so the next start then ignores that log.
        let snapshot = StoredSnapshot {
            index: self.index + 1,
            term: self.term + 1,
            voters: vec![self.properties.raft_id()],
            records: image.snapshot_records(),
            learners: Vec::new(),
        };
        Ok(reset_to_snapshot::<D>(&self.data_dir.join(METADATA_DIR), &snapshot).await?)
    }
}
