//! The file `meta.properties`, which says which cluster and node a data directory belongs to, and which format it has.

use std::path::{Path, PathBuf};

use super::ClusterIdentity;
use crate::config::{NodeConfig, Property, parse_properties};
use crate::protocol::ids::{NodeId, RaftId, Uuid};
use crate::runtime::env::{At, Disk, DiskError, read_file, replace_file, sync_dir};
use crate::storage::dirs::HOLDS_METADATA_KEY;
use crate::storage::journal::JournalDir;
use crate::storage::log::parse_dir_name;

const FILE: &str = "meta.properties";
const GIVEN_CLUSTER_ID: &str = "given.cluster.id";
const MAX_FILE_BYTES: usize = 1 << 20;
/// The current format of the whole data directory.
const FORMAT: &str = "2";
/// The previous format, which differs from the current one only in having no journal.
const FORMAT_WITHOUT_JOURNAL: &str = "1";

/// The reasons why a node cannot use a data directory.
#[derive(Debug, thiserror::Error)]
pub enum DataDirError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("{} is damaged: {reason}", path.display())]
    Damaged { path: PathBuf, reason: String },
    #[error("{} is an Apache Kafka log directory; choose another --data-dir, which `raudal log import` can fill from it", dir.display())]
    WrittenByKafka { dir: PathBuf },
    #[error("{} has data format {format}, and this release reads only formats {FORMAT_WITHOUT_JOURNAL} and {FORMAT}; run the release that wrote it, or a later one", dir.display())]
    UnknownFormat { dir: PathBuf, format: String },
    #[error("{} belongs to node {owner}; pass --node-id {owner}, or choose another --data-dir", dir.display())]
    OtherNode { dir: PathBuf, owner: String },
    #[error("{} belongs to the cluster {stored}, not to {given}; correct CLUSTER_ID or --cluster-id, or choose another --data-dir", dir.display())]
    OtherCluster { dir: PathBuf, stored: Uuid, given: Uuid },
    #[error("{} belongs to the cluster {stored}, which is not that of the node's metadata; leave the directory out, or empty it", dir.display())]
    FromOtherCluster { dir: PathBuf, stored: Uuid },
    #[error("{} is a copy of {}; leave one of them out", dir.display(), original.display())]
    Copy { dir: PathBuf, original: PathBuf },
    #[error("{} holds data but no {FILE}; restore that file, or choose an empty --data-dir", dir.display())]
    FileMissing { dir: PathBuf },
}

fn damaged(data_dir: &Path, reason: impl ToString) -> DataDirError {
    DataDirError::Damaged {
        path: data_dir.join(FILE),
        reason: reason.to_string(),
    }
}

/// Fails if the data directory belongs to the cluster `stored`, and `config` names another.
pub fn check_cluster_id(config: &NodeConfig, stored: Uuid) -> Result<(), DataDirError> {
    match config.cluster_id {
        Some(given) if given != stored => Err(DataDirError::OtherCluster {
            dir: config.data_dir.clone(),
            stored,
            given,
        }),
        _ => Ok(()),
    }
}

/// Checks that a node with `config` may use its data directories, without locking or changing them.
pub fn check_data_dirs(config: &NodeConfig) -> Result<(), DataDirError> {
    let has_failed = |path| (config.log_dirs.iter()).any(|dir| dir.path == path && dir.failure.is_some());
    let mut own_clusters = Vec::new();
    for dir in config.all_dirs().into_iter().filter(|&dir| !has_failed(dir)) {
        let Ok(bytes) = std::fs::read(dir.join(FILE)) else {
            continue;
        };
        let properties = Properties::parse(dir, &bytes)?;
        properties.check_usable_by(config.node_id)?;
        let stored = properties.required_id("cluster.id")?;
        if dir == config.data_dir {
            let given = properties.get(GIVEN_CLUSTER_ID).and_then(Uuid::parse);
            check_cluster_id(config, given.unwrap_or(stored))?;
            own_clusters.push(stored);
            own_clusters.extend(properties.get("recovered.from").and_then(Uuid::parse));
        } else if !own_clusters.is_empty() && !own_clusters.contains(&stored) {
            return Err(DataDirError::FromOtherCluster {
                dir: dir.to_owned(),
                stored,
            });
        }
    }
    Ok(())
}

/// The contents of `meta.properties`.
pub struct MetaProperties {
    pub cluster_id: Uuid,
    /// The id that the operator gave the cluster, if any.
    pub given_cluster_id: Option<Uuid>,
    /// A random id, which distinguishes this directory from any other that the same node has had.
    pub directory_id: Uuid,
    /// The cluster that the directory belonged to before `raudal cluster recover` was run on it.
    pub recovered_from: Option<Uuid>,
    node: NodeId,
    /// Whether the directory has the current format. A new directory has no journal until [`Self::store`] creates one.
    pub has_journal: bool,
    /// Whether this is the one of the node's data directories that holds its metadata.
    holds_metadata: bool,
}

impl MetaProperties {
    /// Returns the properties of a new directory that joins `cluster`, or that founds a new cluster if that is `None`.
    pub fn generate<D: Disk>(node: NodeId, cluster: Option<Uuid>) -> Self {
        Self {
            cluster_id: cluster.unwrap_or_else(|| Uuid::generate(D::random)),
            given_cluster_id: None,
            directory_id: Uuid::generate(D::random),
            recovered_from: None,
            node,
            has_journal: false,
            holds_metadata: true,
        }
    }

    pub fn cluster(&self) -> ClusterIdentity {
        ClusterIdentity {
            id: self.cluster_id,
            given: self.given_cluster_id,
        }
    }

    pub fn raft_id(&self) -> RaftId {
        self.node.raft_id(self.directory_id)
    }

    /// Reads the file, and checks that `node` may use the directory. Returns `None` if there is no such file.
    pub async fn load<D: Disk>(data_dir: &Path, node: NodeId) -> Result<Option<Self>, DataDirError> {
        let Some(bytes) = read_file::<D>(&data_dir.join(FILE), MAX_FILE_BYTES).await? else {
            return Ok(None);
        };
        let properties = Properties::parse(data_dir, &bytes)?;
        properties.check_usable_by(node)?;
        // The process that renamed the file into place may have died before it synced the directory.
        sync_dir::<D>(data_dir).await?;
        Ok(Some(Self {
            cluster_id: properties.required_id("cluster.id")?,
            given_cluster_id: properties.get(GIVEN_CLUSTER_ID).and_then(Uuid::parse),
            directory_id: properties.required_id("directory.id")?,
            recovered_from: properties.get("recovered.from").and_then(Uuid::parse),
            node,
            has_journal: properties.get("raudal.format") == Some(FORMAT),
            holds_metadata: properties.get(HOLDS_METADATA_KEY) != Some("false"),
        }))
    }

    /// Makes `data_dir` a further data directory of the node whose metadata directory has these properties, unless it
    /// already is one. Returns its id, which is new if the directory was empty.
    pub async fn claim_further_dir<D: Disk>(&self, data_dir: &Path) -> Result<Uuid, DataDirError> {
        let mut further = match Self::load::<D>(data_dir, self.node).await? {
            Some(found) if found.cluster_id == self.cluster_id => return Ok(found.directory_id),
            Some(found) if Some(found.cluster_id) == self.recovered_from => found,
            Some(found) => {
                return Err(DataDirError::FromOtherCluster {
                    dir: data_dir.to_owned(),
                    stored: found.cluster_id,
                });
            }
            None => {
                Self::check_unused::<D>(data_dir, false).await?;
                tracing::info!("using {} as a new, empty data directory", data_dir.display());
                Self::generate::<D>(self.node, None)
            }
        };
        further.cluster_id = self.cluster_id;
        further.holds_metadata = false;
        further.rewrite::<D>(data_dir).await?;
        Ok(further.directory_id)
    }

    /// Checks that a directory without `meta.properties` holds neither metadata nor partitions. Otherwise the node
    /// would found a new cluster on top of data that has only lost this one file.
    pub async fn check_unused<D: Disk>(data_dir: &Path, has_metadata: bool) -> Result<(), DataDirError> {
        let entries = D::list_dir(data_dir).await.at("list", data_dir)?;
        let mut subdirectories = entries.iter().filter(|entry| entry.size_bytes.is_none());
        if has_metadata || subdirectories.any(|entry| parse_dir_name(&entry.name).is_some()) {
            return Err(DataDirError::FileMissing {
                dir: data_dir.to_owned(),
            });
        }
        Ok(())
    }

    /// Brings a directory that is new, or that has the previous format, to the current format. The file is written
    /// last, so after a crash on the way the directory still counts as new or as having the previous format.
    pub async fn store<D: Disk>(&self, data_dir: &Path) -> Result<(), DiskError> {
        if self.has_journal {
            Ok(())
        } else {
            self.rewrite::<D>(data_dir).await
        }
    }

    /// Does what [`Self::store`] does, but writes the file even if the directory already has the current format.
    pub async fn rewrite<D: Disk>(&self, data_dir: &Path) -> Result<(), DiskError> {
        let Self {
            cluster_id,
            given_cluster_id,
            directory_id,
            recovered_from,
            node,
            has_journal,
            holds_metadata,
        } = self;
        if !has_journal {
            JournalDir::of(data_dir).create::<D>().await?;
        }
        let mut text = format!(
            "raudal.format={FORMAT}\ncluster.id={cluster_id}\ndirectory.id={directory_id}\nnode.id={node}\n"
        );
        text.extend(given_cluster_id.map(|id| format!("{GIVEN_CLUSTER_ID}={id}\n")));
        text.extend(recovered_from.map(|cluster_id| format!("recovered.from={cluster_id}\n")));
        text.extend((!holds_metadata).then(|| format!("{HOLDS_METADATA_KEY}=false\n")));
        replace_file::<D>(&data_dir.join(FILE), text.into()).await
    }
}

/// The entries of the file in `data_dir`, before they have been checked.
struct Properties<'a> {
    data_dir: &'a Path,
    entries: Vec<Property>,
}

impl<'a> Properties<'a> {
    fn parse(data_dir: &'a Path, bytes: &[u8]) -> Result<Self, DataDirError> {
        let text = str::from_utf8(bytes).map_err(|_| damaged(data_dir, "it is not valid UTF-8"))?;
        let entries =
            parse_properties(&data_dir.join(FILE), text).map_err(|error| damaged(data_dir, error))?;
        Ok(Self { data_dir, entries })
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.entries
            .iter()
            .find(|entry| entry.name == key)
            .map(|entry| entry.value.as_str())
    }

    fn required_id(&self, key: &str) -> Result<Uuid, DataDirError> {
        let id = self.get(key).and_then(Uuid::parse);
        id.ok_or_else(|| damaged(self.data_dir, format!("it has no valid {key}")))
    }

    /// Checks that the directory belongs to `node`, and has a format that this release reads.
    fn check_usable_by(&self, node: NodeId) -> Result<(), DataDirError> {
        let dir = self.data_dir.to_owned();
        match (self.get("raudal.format"), self.get("node.id")) {
            (None, Some(_)) if self.get("version").is_some() => Err(DataDirError::WrittenByKafka { dir }),
            (Some(format), _) if ![FORMAT, FORMAT_WITHOUT_JOURNAL].contains(&format) => {
                Err(DataDirError::UnknownFormat {
                    dir,
                    format: format.to_owned(),
                })
            }
            (Some(_), Some(owner)) if owner != node.to_string() => Err(DataDirError::OtherNode {
                dir,
                owner: owner.to_owned(),
            }),
            (Some(_), Some(_)) => Ok(()),
            _ => Err(damaged(self.data_dir, "it has no raudal.format or no node.id")),
        }
    }
}
