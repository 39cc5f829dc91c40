//! Finds out at start-up whether to found a cluster, to join one, or to stay out of a foreign one.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use super::WARNING_INTERVAL;
use super::local_node::LocalNode;
use super::old_copy::OldCopyGuard;
use super::quorum_view::QuorumView;
use crate::config::NodeConfig;
use crate::metadata::raft::{Quorum, QuorumError, Survivor};
use crate::metadata::{ClusterIdentity, Image, check_cluster_id};
use crate::net::internode::{Hello, PeerError, dial};
use crate::protocol::ids::{NodeId, Uuid};
use crate::runtime::env::{BufferPool, Env};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const FIRST_WARNING_AFTER: Duration = Duration::from_secs(1);

pub struct Discovery<E: Env> {
    pub node: Rc<LocalNode>,
    pub view: Rc<QuorumView>,
    pub buffers: Rc<BufferPool>,
    pub old_copy_guard: Rc<OldCopyGuard<E>>,
}

impl<E: Env> Discovery<E> {
    /// Opens the metadata log, after creating it if the data directory is empty. Returns `None` if the node is stopped
    /// before it has found its cluster.
    pub async fn open_quorum(&self) -> Result<Option<Quorum<E>>, QuorumError> {
        let dir = &self.node.config.data_dir;
        let node = self.node.id();
        if self.node.cluster_id.get() == Uuid::NONE {
            let Some(cluster) = self.node.unless_stopped(self.discover()).await else {
                return Ok(None);
            };
            if cluster.is_none() {
                tracing::info!("founding a new cluster, since {} is empty", dir.display());
            }
            let (id, given_id) = match (cluster, self.node.config.cluster_id) {
                (None, given) => (None, given),
                (Some(theirs), Some(given)) if theirs.reported() != given => {
                    return Err(QuorumError::Refused(format!(
                        "the voters belong to the cluster {}, not to {given}; correct CLUSTER_ID or --cluster-id, or the list of voters",
                        theirs.reported()
                    )));
                }
                (Some(theirs), _) => (Some(theirs.id), theirs.given),
            };
            Quorum::<E>::create(dir, node, id, given_id).await?;
            self.node.given_cluster_id.set(given_id);
        } else {
            check_cluster_id(&self.node.config, self.node.cluster().reported())?;
            self.check_not_foreign().await?;
            self.old_copy_guard.rejoin_if_old_copy().await?;
        }
        let mut quorum = Quorum::<E>::open(dir, node).await?;
        quorum.set_snapshot_after_bytes(self.node.config.metadata_snapshot_bytes);
        self.node.cluster_id.set(quorum.image().cluster_id);
        if self.node.config.is_standalone() && !quorum.members().eq([quorum.id()]) {
            let reason = format!(
                "{} belongs to a cluster of several nodes; pass its --peers",
                dir.display()
            );
            return Err(QuorumError::Refused(reason));
        }
        check_acls_enforced(&self.node.config, quorum.image())?;
        Ok(Some(quorum))
    }

    /// Asks every other node in `--peers` for its cluster id. A node with an empty data directory answers `Uuid::NONE`.
    async fn query_cluster_ids(&self) -> BTreeMap<NodeId, Result<ClusterIdentity, PeerError>> {
        let others = self
            .node
            .config
            .peers
            .iter()
            .filter(|(node, _)| **node != self.node.id());
        let hello = Hello {
            versions: self.view.offered_versions(),
            ..Hello::default()
        };
        let answers = others.map(async |(&node, address)| {
            let answer =
                match dial::<E>(node, address, &hello, &self.node.config.security, &self.buffers).await {
                    Err(PeerError::OtherCluster(cluster)) => Ok(cluster),
                    Ok(_) | Err(PeerError::NotJoined) => Ok(ClusterIdentity::default()),
                    Err(error) => Err(error),
                };
            (node, answer)
        });
        join_all(answers).await.into_iter().collect()
    }

    /// Returns the cluster to join, or `None` if this node should found one. Only the peer with the lowest
    /// id founds a cluster, and only once all the others have answered that they are empty.
    async fn discover(&self) -> Option<ClusterIdentity> {
        let mut next_warning_at = E::now() + FIRST_WARNING_AFTER;
        loop {
            let answers = self.query_cluster_ids().await;
            if let Some(&cluster) = answers.values().flatten().find(|it| it.id != Uuid::NONE) {
                tracing::info!(cluster_id = %cluster.reported(), "joining the cluster");
                return Some(cluster);
            }
            let is_first = self
                .node
                .config
                .peers
                .keys()
                .next()
                .is_none_or(|first| *first == self.node.id());
            if is_first && answers.values().all(Result::is_ok) {
                return None;
            }
            if E::now() >= next_warning_at {
                next_warning_at = E::now() + WARNING_INTERVAL;
                for (node, answer) in &answers {
                    if let Err(error) = answer {
                        tracing::warn!(
                            "waiting for node {node} at {}, since a cluster is founded only with all its peers: {error}",
                            self.node.config.peers[node]
                        );
                    }
                }
            }
            E::sleep(POLL_INTERVAL).await;
        }
    }

    /// Fails if most of the other peers belong to a different cluster than this data directory does.
    async fn check_not_foreign(&self) -> Result<(), QuorumError> {
        let own = self.node.cluster();
        let answers = self.query_cluster_ids().await;
        let foreign_ids: Vec<_> = answers
            .values()
            .flatten()
            .filter(|theirs| ![own.id, Uuid::NONE].contains(&theirs.id))
            .collect();
        // If a cluster has only two nodes and they disagree, the one that starts later exits.
        if 2 * foreign_ids.len() > answers.len() {
            let dir = self.node.config.data_dir.display();
            let theirs = foreign_ids[0];
            // After `raudal cluster recover`, the usual advice to empty this directory would destroy the only copy of
            // the data.
            let former_cluster =
                Survivor::<E>::former_cluster(&self.node.config.data_dir, self.node.id()).await?;
            if former_cluster == Some(theirs.id) {
                return Err(QuorumError::Refused(format!(
                    "{dir} was recovered from the cluster {theirs}, to which the nodes in --peers still belong; stop them, and empty their data directories"
                )));
            }
            return Err(QuorumError::Refused(format!(
                "{dir} belongs to the cluster {own}, but the nodes in --peers to the cluster {theirs}; check --peers, or join with an empty --data-dir"
            )));
        }
        Ok(())
    }
}

/// Fails if the cluster has ACLs that this node would not enforce. One forgotten flag would otherwise give every client
/// access to all that the ACLs protect.
pub fn check_acls_enforced(config: &NodeConfig, image: &Image) -> Result<(), QuorumError> {
    if image.acls.is_empty() || config.security.has_acls || config.may_ignore_acls {
        return Ok(());
    }
    let reason = "the cluster has ACLs, and this node would not enforce them; pass --acls, or --ignore-acls to let \
                  every client do everything";
    Err(QuorumError::Refused(reason.to_owned()))
}
