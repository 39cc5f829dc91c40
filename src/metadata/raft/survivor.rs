//! Reads the metadata of a stopped node whose cluster has lost its quorum, and founds a new cluster from it.
//!
//! The identity changes first and the snapshot last. In between the two name different clusters, so no node starts
//! on the directory, and a recovery that was interrupted can start over from the old metadata.

use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use super::identity::Identity;
use super::open::{DIR, read_snapshot};
use super::store::{Store, StoredSnapshot};
use super::wal::Wal;
use super::{QuorumError, SNAPSHOT_FILE, SNAPSHOT_MAGIC, check_protocol_version, damaged};
use crate::metadata::{Image, Record};
use crate::protocol::ids::{NodeId, Uuid};
use crate::runtime::env::{Disk, replace_file};
use crate::storage::stored;

pub struct Survivor<D: Disk> {
    /// It includes the entries that the node did not know to be committed, since the lost voters may have
    /// committed them.
    pub image: Image,
    /// The last entry in the image.
    pub index: u64,
    /// Whether the node is known to be the quorum's only member, and so needs no recovery.
    pub is_alone: bool,
    term: u64,
    data_dir: PathBuf,
    identity: Identity,
    disk: PhantomData<D>,
}

impl<D: Disk> Survivor<D> {
    pub async fn read(data_dir: &Path, node: NodeId) -> Result<Self, QuorumError> {
        let identity = Identity::load::<D>(data_dir, node).await?;
        let identity = identity.ok_or_else(|| damaged(data_dir, "it has no identity"))?;
        let dir = data_dir.join(DIR);
        let (snapshot, _) = read_snapshot::<D>(&dir).await?;
        let path = dir.join(SNAPSHOT_FILE);
        let mut store = Store::new(&snapshot).map_err(|reason| damaged(&path, reason))?;
        if ![Some(identity.cluster_id), identity.recovered_from].contains(&Some(store.image.cluster_id)) {
            return Err(damaged(&path, "it belongs to another data directory"));
        }
        let (wal, frames) = Wal::<D>::open(&dir).await?;
        store.restore(frames).map_err(|reason| damaged(wal.path(), reason))?;
        let mut image = Image::clone(&store.image);
        let mut index = snapshot.index;
        check_protocol_version(&image, &dir)?;
        let entries = store.whole_frame().entries;
        let is_alone = snapshot.voters.iter().chain(&snapshot.learners).eq([&identity.raft_id()])
            && !entries.iter().any(|entry| entry.is_membership);
        for entry in entries {
            if !entry.is_membership && !entry.data.0.is_empty() {
                let records: Vec<Record> =
                    stored::decode(&entry.data.0).map_err(|error| damaged(wal.path(), error))?;
                let replayed = records.iter().try_for_each(|record| image.replay(record));
                replayed.map_err(|error| damaged(wal.path(), error))?;
                check_protocol_version(&image, &dir)?;
            }
            index = entry.index;
        }
        if image.nodes.get(&node).is_none_or(|known| known.directory_id != identity.directory_id) {
            return Err(QuorumError::Refused(format!(
                "{} is not that of a registered node, so it holds no replicas; recover another node",
                data_dir.display()
            )));
        }
        let term = store.hard_state.term;
        let data_dir = data_dir.to_owned();
        Ok(Self { image, index, is_alone, term, data_dir, identity, disk: PhantomData })
    }

    /// The cluster that a recovery has taken `data_dir` out of.
    pub async fn former_cluster(data_dir: &Path, node: NodeId) -> Result<Option<Uuid>, QuorumError> {
        Ok(Identity::load::<D>(data_dir, node).await?.and_then(|identity| identity.recovered_from))
    }

    /// Gives the directory the id of a new cluster, which no node of the old one can take part in.
    pub async fn leave_cluster(&mut self) -> Result<Uuid, QuorumError> {
        self.identity.recovered_from = Some(self.image.cluster_id);
        self.identity.cluster_id = Uuid::generate(D::random);
        self.identity.rewrite::<D>(&self.data_dir).await?;
        Ok(self.identity.cluster_id)
    }

    /// Makes the node the only voter of a cluster that starts with `image`.
    pub async fn found_cluster(self, mut image: Image) -> Result<(), QuorumError> {
        image.cluster_id = self.identity.cluster_id;
        // With a later index and term, the snapshot voids the old log even if a crash keeps that from being replaced.
        let snapshot = StoredSnapshot {
            index: self.index + 1,
            term: self.term + 1,
            voters: vec![self.identity.raft_id()],
            records: image.records(),
            learners: Vec::new(),
        };
        let dir = self.data_dir.join(DIR);
        replace_file::<D>(&dir.join(SNAPSHOT_FILE), stored::seal(SNAPSHOT_MAGIC, &snapshot)).await?;
        Wal::<D>::create(&dir, None).await?;
        Ok(())
    }
}
