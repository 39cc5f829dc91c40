//! Finds out at start-up whether to found a cluster, to join one, or to stay out of a foreign one.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;

use super::metadata_service::Control;
use crate::metadata::Image;
use crate::metadata::raft::{Quorum, QuorumError, Survivor};
use crate::net::internode::{Hello, PeerError, dial};
use crate::protocol::ids::{NodeId, Uuid};
use crate::runtime::env::Env;

const PAUSE: Duration = Duration::from_millis(50);
pub const REMINDER: Duration = Duration::from_secs(5);

impl<E: Env> Control<E> {
    /// `None` if the node is stopped before it has found its cluster.
    pub(super) async fn open_quorum(&self) -> Result<Option<Quorum<E>>, QuorumError> {
        let dir = &self.config.data_dir;
        let node = self.config.node_id;
        if self.cluster_id.get() == Uuid::NONE {
            let Some(cluster) = self.unless_over(self.discover()).await else { return Ok(None) };
            if cluster.is_none() {
                tracing::info!("founding a new cluster, since {} is empty", dir.display());
            }
            Quorum::<E>::create(dir, node, cluster).await?;
        } else {
            self.check_not_foreign().await?;
            self.rejoin_if_outdated().await?;
        }
        let mut quorum = Quorum::<E>::open(dir, node).await?;
        quorum.set_snapshot_after_bytes(self.config.metadata_snapshot_bytes);
        self.cluster_id.set(quorum.image().cluster_id);
        if self.config.is_standalone() && !quorum.members().eq([quorum.id()]) {
            let reason = format!("{} belongs to a cluster of several nodes; pass its --peers", dir.display());
            return Err(QuorumError::Refused(reason));
        }
        self.check_acls_enforced(quorum.image())?;
        Ok(Some(quorum))
    }

    /// One forgotten flag must not open everything that the cluster's ACLs protect.
    pub(super) fn check_acls_enforced(&self, image: &Image) -> Result<(), QuorumError> {
        if image.acls.is_empty() || self.config.security.has_acls || self.config.may_ignore_acls {
            return Ok(());
        }
        let reason = "the cluster has ACLs, and this node would not enforce them; pass --acls, or --ignore-acls to let \
                      every client do everything";
        Err(QuorumError::Refused(reason.to_owned()))
    }

    /// Asks every other peer which cluster it belongs to. An empty one answers with none.
    async fn ask_peers(&self) -> BTreeMap<NodeId, Result<Uuid, PeerError>> {
        let others = self.config.peers.iter().filter(|(node, _)| **node != self.config.node_id);
        let hello = Hello { versions: self.offered_versions(), ..Hello::default() };
        let answers = others.map(async |(&node, address)| {
            let answer = match dial::<E>(node, address, &hello, &self.config.security, &self.buffers).await {
                Err(PeerError::OtherCluster(cluster_id)) => Ok(cluster_id),
                Ok(_) | Err(PeerError::NotJoined) => Ok(Uuid::NONE),
                Err(error) => Err(error),
            };
            (node, answer)
        });
        join_all(answers).await.into_iter().collect()
    }

    /// The cluster to join, or `None` to found one. The first peer founds it, and only if all are empty.
    async fn discover(&self) -> Option<Uuid> {
        let mut remind_at = E::now() + REMINDER / 5;
        loop {
            let answers = self.ask_peers().await;
            if let Some(&cluster_id) = answers.values().flatten().find(|id| **id != Uuid::NONE) {
                tracing::info!(%cluster_id, "joining the cluster");
                return Some(cluster_id);
            }
            let is_first = self.config.peers.keys().next().is_none_or(|first| *first == self.config.node_id);
            if is_first && answers.values().all(Result::is_ok) {
                return None;
            }
            if E::now() >= remind_at {
                remind_at = E::now() + REMINDER;
                for (node, error) in
                    answers.iter().filter_map(|(node, answer)| Some((node, answer.as_ref().err()?)))
                {
                    tracing::warn!(
                        "waiting for node {node} at {}, since a cluster is founded only with all its peers: {error}",
                        self.config.peers[node]
                    );
                }
            }
            E::sleep(PAUSE).await;
        }
    }

    async fn check_not_foreign(&self) -> Result<(), QuorumError> {
        let own = self.cluster_id.get();
        let answers = self.ask_peers().await;
        let others: Vec<_> =
            answers.values().flatten().filter(|id| ![own, Uuid::NONE].contains(id)).collect();
        // Of two nodes that disagree, the one that starts later gives way.
        if 2 * others.len() > answers.len() {
            let dir = self.config.data_dir.display();
            let theirs = others[0];
            // The usual advice would wipe the only copy of the data.
            if Survivor::<E>::former_cluster(&self.config.data_dir, self.config.node_id).await?
                == Some(*theirs)
            {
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
