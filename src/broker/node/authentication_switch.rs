//! Lets one rolling restart turn on authentication between nodes, or change it from a secret to certificates.
//!
//! A [`Proof`] is how a node authenticates: from weakest to strongest, with nothing, a secret or a certificate. A node
//! that restarts with a stronger proof still accepts the proof that it accepted before, until the other nodes have the
//! stronger one too. It then stores that the switch is complete, so that no peer can make it accept a weaker proof
//! again.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use super::local_node::LocalNode;
use super::quorum_view::QuorumView;
use crate::config::Address;
use crate::metadata::{Image, ProtocolVersion};
use crate::net::internode::{Hello, PeerError, dial_with};
use crate::protocol::ids::NodeId;
use crate::protocol::wire::structs;
use crate::runtime::env::{BufferPool, DiskError, Env, read_file, replace_file};
use crate::security::nodes::Proof;
use crate::storage::stored::{Magic, decode_checksummed, encode_checksummed};

const FILE: &str = "metadata/authentication";
const MAGIC: Magic = *b"RAUDALNA";
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const SWITCH_WARNING_INTERVAL: Duration = Duration::from_secs(60);

structs! {
    /// The contents of [`FILE`].
    StoredAuthentication { weakest_accepted: Proof }
}

pub struct AuthenticationSwitch {
    pub node: Rc<LocalNode>,
    pub view: Rc<QuorumView>,
    pub buffers: Rc<BufferPool>,
}

impl AuthenticationSwitch {
    fn authentication_file(&self) -> PathBuf {
        self.node.config.data_dir.join(FILE)
    }

    async fn store_weakest_accepted<E: Env>(&self, weakest_accepted: Proof) -> Result<(), DiskError> {
        replace_file::<E>(
            &self.authentication_file(),
            encode_checksummed(MAGIC, &StoredAuthentication { weakest_accepted }),
        )
        .await
    }

    /// Sets the weakest proof that the node accepts to the one that its previous run stored, or to the node's own proof
    /// if that is weaker. If nothing is stored, the node accepts only its own proof, except that a node with a secret
    /// accepts any peer during an upgrade from protocol version 1.
    pub async fn load<E: Env>(&self, image: &Image) -> Result<(), DiskError> {
        if self.node.config.is_standalone() {
            return Ok(());
        }
        let security = &self.node.config.security.nodes;
        let bytes = read_file::<E>(&self.authentication_file(), 1 << 20).await?;
        // The release with protocol version 1 wrote no such file and supported no secret, but it may have used
        // certificates.
        let is_upgrading = bytes.is_none()
            && image.protocol_version == ProtocolVersion::FIRST
            && image.nodes.keys().any(|node| *node != self.node.id());
        let stored = bytes
            .and_then(|bytes| decode_checksummed::<StoredAuthentication>(MAGIC, &bytes).ok())
            .map(|stored| stored.weakest_accepted);
        let weakest = match (stored, security.own_proof()) {
            (Some(stored), own) => stored.min(own),
            (None, Proof::Secret) if is_upgrading => Proof::Nothing,
            (None, own) => own,
        };
        // During an upgrade the peers may turn out to have no certificates, and the operator must then be able to
        // restart this node with a secret instead. A stored demand for certificates would make that next run refuse
        // peers with no credentials, so it is not stored yet.
        let is_unconfirmed = is_upgrading && weakest == Proof::Certificate;
        // A login is no kind of proof. But if a secret replaces it, the next run must not admit peers that have neither.
        let to_store = match security.rules.login {
            Some(_) => weakest.max(Proof::Secret),
            None => weakest,
        };
        if stored != Some(to_store) && !is_unconfirmed {
            self.store_weakest_accepted::<E>(to_store).await?;
        }
        security.set_weakest_accepted(weakest);
        Ok(())
    }

    /// Waits until the other nodes have this node's proof, and from then on refuses weaker ones.
    pub async fn run<E: Env>(&self) {
        let security = &self.node.config.security.nodes;
        if !security.is_switching() {
            return;
        }
        let own = security.own_proof();
        let weakest = security.weakest_accepted();
        let mut next_warning_at = E::now();
        while let Some(reason) = self.reason_to_wait::<E>(own).await {
            if E::now() >= next_warning_at {
                next_warning_at = E::now() + SWITCH_WARNING_INTERVAL;
                tracing::warn!(
                    "the cluster port admits nodes with {weakest} until all have {own}; waiting for {reason}"
                );
            }
            E::sleep(POLL_INTERVAL).await;
        }
        security.set_weakest_accepted(own);
        while let Err(error) = self.store_weakest_accepted::<E>(own).await {
            tracing::warn!("a restart would admit nodes with {weakest} again for a moment: {error}");
            E::sleep(SWITCH_WARNING_INTERVAL).await;
        }
        tracing::info!("the cluster port now admits only nodes with {own}");
    }

    /// Returns what the switch still waits for, in words for the log, or `None` if it can be completed.
    ///
    /// Nodes that are fenced and unreachable do not delay the switch, because they can be given the proof before they
    /// start. More than half of the voters must be up, though.
    async fn reason_to_wait<E: Env>(&self, proof: Proof) -> Option<String> {
        let image = self.view.image();
        let voters = self.view.possible_voters();
        let own_id = self.node.id();
        let mut nodes_down = Vec::new();
        for (node, error) in self.nodes_without::<E>(proof, &image).await {
            if image.is_live(node) || !matches!(error, PeerError::Unreachable(_)) {
                return Some(format!("node {node}: {error}"));
            }
            nodes_down.push(node);
        }
        let voters_down = nodes_down.iter().filter(|node| voters.contains(node)).count();
        if 2 * voters_down >= voters.len() {
            return Some("most of the nodes in --peers to be up".to_owned());
        }
        // An image from before this run's registration may lack nodes, or show live nodes as down.
        let is_current = image
            .nodes
            .get(&own_id)
            .is_some_and(|own| own.epoch == self.node.epoch());
        (!is_current).then(|| "a controller".to_owned())
    }

    /// Greets every other node with `proof`, and returns the nodes for which that fails.
    async fn nodes_without<E: Env>(&self, proof: Proof, image: &Image) -> Vec<(NodeId, PeerError)> {
        let registered = image
            .nodes
            .values()
            .filter_map(|node| Some((&node.id, node.cluster_address.as_ref()?)));
        let mut others: BTreeMap<&NodeId, &Address> = registered.chain(&self.node.config.peers).collect();
        others.remove(&self.node.id());
        let hello = Hello {
            versions: self.view.offered_versions(),
            ..Hello::default()
        };
        let security = &self.node.config.security.nodes;
        let needs_no_proof = |id: &NodeId| {
            security.rules.open_voters.contains(id)
                && image.nodes.get(id).is_some_and(|node| !node.is_broker())
        };
        others.retain(|id, _| !needs_no_proof(id));
        let failures = others.into_iter().map(async |(&node, address)| {
            match dial_with::<E>(proof, node, address, &hello, security, &self.buffers).await {
                // The greeting names no cluster, so these errors are expected. They come only after the proof has been
                // accepted.
                Ok(_) | Err(PeerError::OtherCluster(_) | PeerError::NotJoined) => None,
                Err(error) => Some((node, error)),
            }
        });
        join_all(failures).await.into_iter().flatten().collect()
    }
}
