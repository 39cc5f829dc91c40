//! Lets one rolling restart turn on authentication between nodes, or take it from a secret to certificates.
//!
//! A node that restarts with a stronger proof goes on accepting what it accepted before, until the others have that
//! proof too. It then stores that fact, so nothing that a peer says or does can make it accept less again.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::join_all;

use super::metadata_service::Control;
use crate::config::Address;
use crate::metadata::{Image, ProtocolVersion};
use crate::net::internode::{Hello, PeerError, dial_with};
use crate::protocol::ids::NodeId;
use crate::protocol::wire::structs;
use crate::runtime::env::{DiskError, Env, read_file, replace_file};
use crate::security::nodes::Proof;
use crate::storage::stored::{Magic, decode_checksummed, encode_checksummed};

const FILE: &str = "metadata/authentication";
const MAGIC: Magic = *b"RAUDALNA";
const PAUSE: Duration = Duration::from_millis(250);
const REMINDER: Duration = Duration::from_secs(60);

structs! {
    Stored { weakest_accepted: Proof }
}

impl<E: Env> Control<E> {
    fn authentication_file(&self) -> PathBuf {
        self.config.data_dir.join(FILE)
    }

    async fn store_weakest_accepted(&self, weakest_accepted: Proof) -> Result<(), DiskError> {
        replace_file::<E>(
            &self.authentication_file(),
            encode_checksummed(MAGIC, &Stored { weakest_accepted }),
        )
        .await
    }

    /// Accepts what the last run did. Without word of that, the node accepts only its own proof.
    pub(super) async fn load_weakest_accepted(&self, image: &Image) -> Result<(), DiskError> {
        if self.config.is_standalone() {
            return Ok(());
        }
        let nodes = &self.config.security.nodes;
        let bytes = read_file::<E>(&self.authentication_file(), 1 << 20).await?;
        // The release of protocol version 1 had no such file and no secret. It may have had certificates.
        let is_upgrading = bytes.is_none()
            && image.protocol_version == ProtocolVersion::FIRST
            && image.nodes.keys().any(|node| *node != self.config.node_id);
        let stored = bytes
            .and_then(|bytes| decode_checksummed::<Stored>(MAGIC, &bytes).ok())
            .map(|it| it.weakest_accepted);
        let weakest = match (stored, nodes.own_proof()) {
            (Some(stored), own) => stored.min(own),
            (None, Proof::Secret) if is_upgrading => Proof::Nothing,
            (None, own) => own,
        };
        // If its peers turn out to have no certificates, the node must be able to start again with a secret instead.
        let is_unconfirmed = is_upgrading && weakest == Proof::Certificate;
        if stored != Some(weakest) && !is_unconfirmed {
            self.store_weakest_accepted(weakest).await?;
        }
        nodes.set_weakest_accepted(weakest);
        Ok(())
    }

    /// Waits until the other nodes have this one's proof, and from then on accepts no less.
    pub(super) async fn finish_switching(&self) {
        let nodes = &self.config.security.nodes;
        if !nodes.is_switching() {
            return;
        }
        let own = nodes.own_proof();
        let weakest = nodes.weakest_accepted();
        let mut remind_at = E::now();
        while let Some(reason) = self.reason_to_wait(own).await {
            if E::now() >= remind_at {
                remind_at = E::now() + REMINDER;
                tracing::warn!(
                    "the cluster port admits nodes with {weakest} until all have {own}; waiting for {reason}"
                );
            }
            E::sleep(PAUSE).await;
        }
        nodes.set_weakest_accepted(own);
        while let Err(error) = self.store_weakest_accepted(own).await {
            tracing::warn!("a restart would admit nodes with {weakest} again for a moment: {error}");
            E::sleep(REMINDER).await;
        }
        tracing::info!("the cluster port now admits only nodes with {own}");
    }

    /// A node that is down does not keep the port open, since it can be given the proof before it starts.
    async fn reason_to_wait(&self, proof: Proof) -> Option<String> {
        let image = self.view.borrow().image.clone();
        let peers = &self.config.peers;
        let own_id = self.config.node_id;
        let mut without = Vec::new();
        for (node, error) in self.nodes_without(proof, &image).await {
            if image.is_live(node) || !matches!(error, PeerError::Unreachable(_)) {
                return Some(format!("node {node}: {error}"));
            }
            without.push(node);
        }
        let peers_without = without.iter().filter(|node| peers.contains_key(node)).count();
        if 2 * peers_without >= peers.len() {
            return Some("most of the nodes in --peers to be up".to_owned());
        }
        // An image from before this run's registration may lack nodes, or show live ones as down.
        let is_current = image.nodes.get(&own_id).is_some_and(|own| own.epoch == self.node.borrow().epoch);
        (!is_current).then(|| "a controller".to_owned())
    }

    /// Greets every other node with `proof`, and gives those for which that fails.
    async fn nodes_without(&self, proof: Proof, image: &Image) -> Vec<(NodeId, PeerError)> {
        let registered =
            image.nodes.values().filter_map(|node| Some((&node.id, node.cluster_address.as_ref()?)));
        let mut others: BTreeMap<&NodeId, &Address> = registered.chain(&self.config.peers).collect();
        others.remove(&self.config.node_id);
        let hello = Hello { versions: self.offered_versions(), ..Hello::default() };
        let nodes = &self.config.security.nodes;
        let failures = others.into_iter().map(async |(&node, address)| {
            match dial_with::<E>(proof, node, address, &hello, nodes, &self.buffers).await {
                // A greeting that names no cluster gets one of these, once the proof has been accepted.
                Ok(_) | Err(PeerError::OtherCluster(_) | PeerError::NotJoined) => None,
                Err(error) => Some((node, error)),
            }
        });
        join_all(failures).await.into_iter().flatten().collect()
    }
}
