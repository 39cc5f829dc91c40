//! `meta.properties`: whose data a directory holds, and in which format.

use std::path::Path;

use super::{QuorumError, damaged};
use crate::protocol::ids::{NodeId, Uuid};
use crate::runtime::env::{At, Disk, DiskError, read_file, replace_file, sync_dir};
use crate::storage::journal::JournalDir;
use crate::storage::log::parse_dir_name;

const FILE: &str = "meta.properties";
/// The format of the whole data directory.
const FORMAT: &str = "2";
/// It differs only in having no journal.
const FORMAT_WITHOUT_JOURNAL: &str = "1";

pub struct Identity {
    pub cluster_id: Uuid,
    pub directory_id: Uuid,
    /// The cluster that `raudal cluster recover` took the directory out of.
    pub recovered_from: Option<Uuid>,
    node: NodeId,
    pub has_journal: bool,
}

impl Identity {
    pub fn generate<D: Disk>(node: NodeId, cluster: Option<Uuid>) -> Self {
        Self {
            cluster_id: cluster.unwrap_or_else(|| Uuid::generate(D::random)),
            directory_id: Uuid::generate(D::random),
            recovered_from: None,
            node,
            has_journal: false,
        }
    }

    pub fn raft_id(&self) -> u64 {
        self.node.raft_id(self.directory_id)
    }

    /// `None` for a directory that has no identity yet.
    pub async fn load<D: Disk>(data_dir: &Path, node: NodeId) -> Result<Option<Self>, QuorumError> {
        let path = data_dir.join(FILE);
        let dir = data_dir.display();
        let Some(bytes) = read_file::<D>(&path, 1 << 20).await? else { return Ok(None) };
        let text = String::from_utf8_lossy(&bytes);
        let value = |key| {
            text.lines()
                .filter_map(|line| line.split_once('='))
                .find(|pair| pair.0 == key)
                .map(|pair| pair.1.trim())
        };
        let refusal = match (value("raudal.format"), value("node.id")) {
            (None, Some(_)) if value("version").is_some() => {
                format!(
                    "{dir} is an Apache Kafka log directory; choose another --data-dir, which `raudal log import` can fill from it"
                )
            }
            (Some(format), _) if ![FORMAT, FORMAT_WITHOUT_JOURNAL].contains(&format) => format!(
                "{dir} has data format {format}, and this release reads only formats {FORMAT_WITHOUT_JOURNAL} and {FORMAT}; run the release that wrote it, or a later one"
            ),
            (Some(_), Some(owner)) if owner != node.to_string() => {
                format!("{dir} belongs to node {owner}; pass --node-id {owner}, or choose another --data-dir")
            }
            (Some(format), Some(_)) => {
                let id = |key| {
                    value(key)
                        .and_then(Uuid::parse)
                        .ok_or_else(|| damaged(&path, format!("it has no valid {key}")))
                };
                // The process that renamed the file into place may have died before it synced that.
                sync_dir::<D>(data_dir).await?;
                return Ok(Some(Self {
                    cluster_id: id("cluster.id")?,
                    directory_id: id("directory.id")?,
                    recovered_from: value("recovered.from").and_then(Uuid::parse),
                    node,
                    has_journal: format == FORMAT,
                }));
            }
            _ => return Err(damaged(&path, "it has no raudal.format or no node.id")),
        };
        Err(QuorumError::Refused(refusal))
    }

    /// Refuses to found a cluster on top of data that has merely lost its identity.
    pub async fn check_unused<D: Disk>(data_dir: &Path, has_metadata: bool) -> Result<(), QuorumError> {
        let entries = D::list_dir(data_dir).await.at("list", data_dir)?;
        if has_metadata
            || entries.iter().any(|entry| entry.size_bytes.is_none() && parse_dir_name(&entry.name).is_some())
        {
            let dir = data_dir.display();
            return Err(QuorumError::Refused(format!(
                "{dir} holds data but no {FILE}; restore that file, or choose an empty --data-dir"
            )));
        }
        Ok(())
    }

    /// Brings a directory that is new, or of an older format, to the current one. The file changes last, so a crash
    /// on the way leaves the directory as it was.
    pub async fn store<D: Disk>(&self, data_dir: &Path) -> Result<(), DiskError> {
        if self.has_journal { Ok(()) } else { self.rewrite::<D>(data_dir).await }
    }

    /// Like [`Self::store`], and writes the file even if the format stays the same.
    pub async fn rewrite<D: Disk>(&self, data_dir: &Path) -> Result<(), DiskError> {
        let Self { cluster_id, directory_id, recovered_from, node, has_journal } = self;
        if !has_journal {
            JournalDir::of(data_dir).create::<D>().await?;
        }
        let mut text = format!(
            "raudal.format={FORMAT}\ncluster.id={cluster_id}\ndirectory.id={directory_id}\nnode.id={node}\n"
        );
        text.extend(recovered_from.map(|cluster_id| format!("recovered.from={cluster_id}\n")));
        replace_file::<D>(&data_dir.join(FILE), text.into()).await
    }
}
