//! Creates the metadata log in a data directory, and opens it when the node starts.

use std::path::{Path, PathBuf};

use raft::{Config, RawNode};

use super::error::{QuorumError, damaged};
use super::files::{METADATA_DIR, SNAPSHOT_FILE, read_meta_properties, read_snapshot, reset_to_snapshot};
use super::store::{Store, StoredSnapshot};
use super::wal::Wal;
use super::{DEFAULT_SNAPSHOT_AFTER_BYTES, ELECTION_TICKS, Quorum};
use crate::metadata::meta_properties::MetaProperties;
use crate::metadata::{ClusterIdentity, Founding, Image, ProtocolUpgrade, ProtocolVersion, Record};
use crate::protocol::ids::{NodeId, RaftId, TopicIdPartition, Uuid};
use crate::runtime::env::{At, Disk};
use crate::storage::log::{list_missing_logs, partition_dir};

const HEARTBEAT_TICKS: usize = 2;
const MAX_MESSAGE_BYTES: u64 = 1 << 20;
const MAX_MESSAGES_IN_FLIGHT: usize = 16;

impl<D: Disk> Quorum<D> {
    /// Returns the cluster that `data_dir` belongs to, or `None` if the directory is unused.
    pub async fn cluster_of(data_dir: &Path, node: NodeId) -> Result<Option<ClusterIdentity>, QuorumError> {
        let properties = MetaProperties::load::<D>(data_dir, node).await?;
        if properties.is_none() {
            let has_metadata = Wal::<D>::has_frames(&data_dir.join(METADATA_DIR)).await?;
            MetaProperties::check_unused::<D>(data_dir, has_metadata).await?;
        }
        Ok(properties.map(|properties| properties.cluster()))
    }

    /// Prepares an unused directory to join `cluster`. If that is `None`, founds a new cluster whose only voter is
    /// `node`. `given_id` is the id that the operator gave the cluster.
    pub async fn create(
        data_dir: &Path,
        node: NodeId,
        cluster: Option<Uuid>,
        given_id: Option<Uuid>,
    ) -> Result<(), QuorumError> {
        let mut properties = MetaProperties::generate::<D>(node, cluster);
        properties.given_cluster_id = given_id;
        Self::create_with(data_dir, properties, cluster.is_none(), Vec::new()).await
    }

    /// Founds a cluster of one node whose metadata starts with `records`.
    pub async fn found(data_dir: &Path, node: NodeId, records: Vec<Record>) -> Result<(), QuorumError> {
        Self::create_with(data_dir, MetaProperties::generate::<D>(node, None), true, records).await
    }

    /// Writes the first snapshot and an empty log. `meta.properties` is written last, so that a crash on the way leaves
    /// a directory that still counts as unused.
    async fn create_with(
        data_dir: &Path,
        properties: MetaProperties,
        is_founder: bool,
        mut records: Vec<Record>,
    ) -> Result<(), QuorumError> {
        let dir = data_dir.join(METADATA_DIR);
        records.insert(
            0,
            Founding {
                cluster_id: properties.cluster_id,
                given_id: properties.given_cluster_id,
            }
            .into(),
        );
        let snapshot = if is_founder {
            // Only a cluster that an earlier release has founded needs an earlier version. Starting with one would leave
            // the first changes out of the audit trail, and the first leaders without leases.
            let version = ProtocolVersion::NEWEST;
            records.insert(1, ProtocolUpgrade { version }.into());
            StoredSnapshot {
                index: 1,
                term: 1,
                voters: vec![properties.raft_id()],
                records,
                learners: vec![],
            }
        } else {
            StoredSnapshot {
                records,
                ..StoredSnapshot::default()
            }
        };
        D::create_dir(&dir).await.at("create", &dir)?;
        reset_to_snapshot::<D>(&dir, &snapshot).await?;
        Ok(properties.store::<D>(data_dir).await?)
    }

    /// Discards the metadata and takes a new directory id, so that the node joins its cluster's quorum as a new member.
    /// The partitions' files stay. If a crash interrupts this, it must be called again before the directory is opened.
    pub async fn rejoin(data_dir: &Path, node: NodeId) -> Result<(), QuorumError> {
        let mut properties = read_meta_properties::<D>(data_dir, node).await?;
        properties.directory_id = Uuid::generate(D::random);
        let records = vec![
            Founding {
                cluster_id: properties.cluster_id,
                given_id: properties.given_cluster_id,
            }
            .into(),
        ];
        let snapshot = StoredSnapshot {
            records,
            ..StoredSnapshot::default()
        };
        reset_to_snapshot::<D>(&data_dir.join(METADATA_DIR), &snapshot).await?;
        Ok(properties.rewrite::<D>(data_dir).await?)
    }

    /// Opens the metadata log, and applies the entries that are known to be committed. A node that is the only voter
    /// also elects itself. A data directory of format 1, which has no journal, is upgraded to the current format.
    pub async fn open(data_dir: &Path, node: NodeId) -> Result<Self, QuorumError> {
        let properties = read_meta_properties::<D>(data_dir, node).await?;
        let mut quorum = Self::load(data_dir, &properties).await?;
        quorum.advance(drop).await?;
        if !properties.has_journal {
            // Format 1 has no inventory (`storage/log/inventory.rs`), the file that would show that a partition's log
            // has vanished. So the metadata must say which logs ought to exist.
            list_missing_logs::<D>(data_dir, sole_copies(quorum.image(), node, data_dir)).await?;
        }
        properties.store::<D>(data_dir).await?;
        if quorum.voters() == [properties.raft_id()] {
            quorum.raft.campaign()?;
            quorum.advance(drop).await?;
        }
        Ok(quorum)
    }

    /// Reads the snapshot and the log into a quorum that has applied only the snapshot.
    async fn load(data_dir: &Path, properties: &MetaProperties) -> Result<Self, QuorumError> {
        let dir = data_dir.join(METADATA_DIR);
        let snapshot_path = dir.join(SNAPSHOT_FILE);
        let (snapshot, snapshot_bytes) = read_snapshot::<D>(&dir).await?;
        let mut store = Store::new(&snapshot).map_err(|error| damaged(&snapshot_path, error))?;
        if Some(store.image.cluster_id) == properties.recovered_from {
            return Err(QuorumError::Refused(format!(
                "the recovery of {} was interrupted; run `raudal cluster recover` again",
                data_dir.display()
            )));
        }
        if store.image.cluster_id != properties.cluster_id {
            return Err(damaged(&snapshot_path, "it belongs to another data directory"));
        }
        let (mut wal, frames) = Wal::open(&dir).await?;
        let has_obsolete_entries = store
            .restore(frames)
            .map_err(|error| damaged(wal.path(), error))?;
        if has_obsolete_entries {
            wal = Wal::create(&dir, Some(&store.whole_frame())).await?;
        }
        let config = raft_config(properties.raft_id(), snapshot.index);
        Ok(Self {
            dir,
            directory_id: properties.directory_id,
            raft: RawNode::new(&config, store, &slog::Logger::root(slog::Discard, slog::o!()))?,
            wal,
            snapshot_bytes,
            snapshot_after_bytes: DEFAULT_SNAPSHOT_AFTER_BYTES,
            election_ticks: ELECTION_TICKS.start,
            leadership_checks: 0,
            confirmed_check: 0,
        })
    }
}

fn raft_config(raft_id: RaftId, applied_index: u64) -> Config {
    Config {
        id: raft_id.0,
        applied: applied_index,
        pre_vote: true,
        check_quorum: true,
        heartbeat_tick: HEARTBEAT_TICKS,
        election_tick: ELECTION_TICKS.start,
        min_election_tick: ELECTION_TICKS.start,
        max_election_tick: ELECTION_TICKS.end,
        max_size_per_msg: MAX_MESSAGE_BYTES,
        max_inflight_msgs: MAX_MESSAGES_IN_FLIGHT,
        ..Config::default()
    }
}

/// Returns the topic id, the index and the directory of each partition whose only replica is on `node`.
fn sole_copies(image: &Image, node: NodeId, data_dir: &Path) -> Vec<(TopicIdPartition, PathBuf)> {
    let mut logs = Vec::new();
    for topic in image.topics.values() {
        for (index, partition) in topic.indexed_partitions() {
            if partition.replicas.len() == 1 && partition.has_replica_on(node) {
                logs.push((topic.key(index), partition_dir(data_dir, &topic.name, index)));
            }
        }
    }
    logs
}
