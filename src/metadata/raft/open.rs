//! Opens the metadata in a data directory, or starts it: as a new cluster's, or empty, to join one.

use std::path::{Path, PathBuf};

use raft::{Config, RawNode};

use super::identity::Identity;
use super::store::{Store, StoredSnapshot};
use super::wal::Wal;
use super::{ELECTION_TICKS, Quorum, QuorumError, SNAPSHOT_FILE, SNAPSHOT_MAGIC, damaged, read_required};
use crate::metadata::{Founding, Image, Record};
use crate::protocol::ids::{NodeId, Uuid};
use crate::runtime::env::{At, Disk, replace_file};
use crate::storage::log::{list_missing_logs, partition_dir};
use crate::storage::stored;

pub(super) const DIR: &str = "metadata";
const HEARTBEAT_TICKS: usize = 2;
const MAX_MESSAGE_BYTES: u64 = 1 << 20;
const MAX_MESSAGES_IN_FLIGHT: usize = 16;

/// Gives the snapshot in `dir` with the size of its file.
pub(super) async fn read_snapshot<D: Disk>(dir: &Path) -> Result<(StoredSnapshot, u64), QuorumError> {
    let path = dir.join(SNAPSHOT_FILE);
    let bytes = read_required::<D>(&path).await?;
    let snapshot = stored::unseal(SNAPSHOT_MAGIC, &bytes).map_err(|error| damaged(&path, error))?;
    Ok((snapshot, bytes.len() as u64))
}

impl<D: Disk> Quorum<D> {
    /// The cluster that `data_dir` belongs to, or `None` if it is unused.
    pub async fn cluster_of(data_dir: &Path, node: NodeId) -> Result<Option<Uuid>, QuorumError> {
        let identity = Identity::load::<D>(data_dir, node).await?;
        if identity.is_none() {
            Identity::check_unused::<D>(data_dir, Wal::<D>::has_frames(&data_dir.join(DIR)).await?).await?;
        }
        Ok(identity.map(|identity| identity.cluster_id))
    }

    /// Makes an unused directory part of `cluster`, or of a new one in which it is the only voter.
    ///
    /// It writes the identity last, so that a crash on the way leaves a directory that counts as unused.
    pub async fn create(data_dir: &Path, node: NodeId, cluster: Option<Uuid>) -> Result<(), QuorumError> {
        Self::create_with(data_dir, node, cluster, Vec::new()).await
    }

    /// Founds a cluster of one node that starts with `records`.
    pub async fn found(data_dir: &Path, node: NodeId, records: Vec<Record>) -> Result<(), QuorumError> {
        Self::create_with(data_dir, node, None, records).await
    }

    async fn create_with(
        data_dir: &Path,
        node: NodeId,
        cluster: Option<Uuid>,
        mut records: Vec<Record>,
    ) -> Result<(), QuorumError> {
        let dir = data_dir.join(DIR);
        let identity = Identity::generate::<D>(node, cluster);
        records.insert(0, Founding { cluster_id: identity.cluster_id }.into());
        let snapshot = match cluster {
            None => StoredSnapshot {
                index: 1,
                term: 1,
                voters: vec![identity.raft_id()],
                records,
                learners: vec![],
            },
            Some(_) => StoredSnapshot { records, ..StoredSnapshot::default() },
        };
        D::create_dir(&dir).await.at("create", &dir)?;
        replace_file::<D>(&dir.join(SNAPSHOT_FILE), stored::seal(SNAPSHOT_MAGIC, &snapshot)).await?;
        Wal::<D>::create(&dir, None).await?;
        Ok(identity.store::<D>(data_dir).await?)
    }

    /// Drops the metadata and takes a new directory id, so that the node is a stranger to its cluster's quorum. The
    /// partitions' files stay. After a crash on the way, it must be done again before the directory is opened.
    pub async fn rejoin(data_dir: &Path, node: NodeId) -> Result<(), QuorumError> {
        let loaded = Identity::load::<D>(data_dir, node).await?;
        let mut identity = loaded.ok_or_else(|| damaged(data_dir, "it has no identity"))?;
        identity.directory_id = Uuid::generate(D::random);
        let dir = data_dir.join(DIR);
        let records = vec![Founding { cluster_id: identity.cluster_id }.into()];
        let snapshot = StoredSnapshot { records, ..StoredSnapshot::default() };
        replace_file::<D>(&dir.join(SNAPSHOT_FILE), stored::seal(SNAPSHOT_MAGIC, &snapshot)).await?;
        Wal::<D>::create(&dir, None).await?;
        Ok(identity.rewrite::<D>(data_dir).await?)
    }

    /// Opens the metadata, and replays what is known to be committed.
    pub async fn open(data_dir: &Path, node: NodeId) -> Result<Self, QuorumError> {
        let identity = Identity::load::<D>(data_dir, node)
            .await?
            .ok_or_else(|| damaged(data_dir, "it has no identity"))?;
        let dir = data_dir.join(DIR);
        let id = identity.raft_id();
        let path = dir.join(SNAPSHOT_FILE);
        let (snapshot, snapshot_bytes) = read_snapshot::<D>(&dir).await?;
        let mut store = Store::new(&snapshot).map_err(|reason| damaged(&path, reason))?;
        if Some(store.image.cluster_id) == identity.recovered_from {
            return Err(QuorumError::Refused(format!(
                "the recovery of {} was interrupted; run `raudal cluster recover` again",
                data_dir.display()
            )));
        }
        if store.image.cluster_id != identity.cluster_id {
            return Err(damaged(&path, "it belongs to another data directory"));
        }
        let (mut wal, frames) = Wal::open(&dir).await?;
        if store.restore(frames).map_err(|reason| damaged(wal.path(), reason))? {
            wal = Wal::create(&dir, Some(&store.whole_frame())).await?;
        }
        let config = Config {
            id,
            applied: snapshot.index,
            pre_vote: true,
            check_quorum: true,
            heartbeat_tick: HEARTBEAT_TICKS,
            election_tick: ELECTION_TICKS.start,
            min_election_tick: ELECTION_TICKS.start,
            max_election_tick: ELECTION_TICKS.end,
            max_size_per_msg: MAX_MESSAGE_BYTES,
            max_inflight_msgs: MAX_MESSAGES_IN_FLIGHT,
            ..Config::default()
        };
        let raft = RawNode::new(&config, store, &slog::Logger::root(slog::Discard, slog::o!()))?;
        let directory_id = identity.directory_id;
        let mut quorum = Self {
            dir,
            directory_id,
            raft,
            wal,
            snapshot_bytes,
            election_ticks: ELECTION_TICKS.start,
            leadership_checks: 0,
            confirmed_check: 0,
        };
        quorum.advance(drop).await?;
        if !identity.has_journal {
            list_missing_logs::<D>(data_dir, sole_copies(quorum.image(), node, data_dir)).await?;
        }
        identity.store::<D>(data_dir).await?;
        if quorum.voters() == [id] {
            quorum.raft.campaign()?;
            quorum.advance(drop).await?;
        }
        Ok(quorum)
    }
}

/// The logs of which `node` has the only copy, with their directories.
fn sole_copies(image: &Image, node: NodeId, data_dir: &Path) -> Vec<((Uuid, u32), PathBuf)> {
    let mut logs = Vec::new();
    for topic in image.topics.values() {
        for (index, partition) in topic.partitions.iter().enumerate() {
            if partition.replicas.len() == 1 && partition.has_replica_on(node) {
                logs.push(((topic.id, index as u32), partition_dir(data_dir, &topic.name, index)));
            }
        }
    }
    logs
}
