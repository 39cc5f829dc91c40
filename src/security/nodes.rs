//! How nodes prove to each other that they belong to the cluster.

use std::sync::Arc;
use std::sync::atomic::{AtomicI8, Ordering};

use super::cluster_secret::ClusterSecret;
use super::coded::coded;
use super::principal::NameRules;
use super::tls::Tls;

coded! {
    /// What a connection between nodes rests on, from the weakest to the strongest.
    Proof, "kind of proof" {
        Nothing = 0 "no credentials",
        Secret = 1 "--cluster-secret-file",
        Certificate = 2 "--cluster-ca",
    }
}

/// Mutual TLS between nodes that have certificates.
#[derive(Clone, Debug)]
pub struct ClusterTls {
    pub tls: Arc<Tls>,
    pub name_rules: NameRules,
}

#[derive(Clone, Debug)]
pub struct NodeAuthentication {
    pub certificate: Option<ClusterTls>,
    pub secret: Option<ClusterSecret>,
    /// Two nodes that both allow it go on without TLS once they have proved the secret.
    pub allows_plaintext: bool,
    /// The code of a [`Proof`]. Shard 0 sets it, and all shards read it for their connections with other nodes.
    weakest_accepted: Arc<AtomicI8>,
}

impl Default for NodeAuthentication {
    fn default() -> Self {
        Self::new(None, None, false)
    }
}

impl NodeAuthentication {
    /// At first it accepts only its own proof.
    pub fn new(
        certificate: Option<ClusterTls>,
        secret: Option<ClusterSecret>,
        allows_plaintext: bool,
    ) -> Self {
        let weakest_accepted = Arc::new(Proof::Certificate.code().into());
        Self { certificate, secret, allows_plaintext, weakest_accepted }
    }

    fn has(&self, proof: Proof) -> bool {
        match proof {
            Proof::Nothing => true,
            Proof::Secret => self.secret.is_some(),
            Proof::Certificate => self.certificate.is_some(),
        }
    }

    /// The strongest that this node has.
    pub fn own_proof(&self) -> Proof {
        Proof::ALL.iter().copied().rfind(|&proof| self.has(proof)).unwrap_or(Proof::Nothing)
    }

    pub fn weakest_accepted(&self) -> Proof {
        let own = self.own_proof();
        Proof::from_code(self.weakest_accepted.load(Ordering::Relaxed))
            .map_or(own, |weakest| weakest.min(own))
    }

    pub fn set_weakest_accepted(&self, proof: Proof) {
        self.weakest_accepted.store(proof.code(), Ordering::Relaxed);
    }

    /// Whether the node still accepts less than its own proof, because a rolling restart is bringing that in.
    pub fn is_switching(&self) -> bool {
        self.weakest_accepted() < self.own_proof()
    }

    pub fn accepts(&self, proof: Proof) -> bool {
        self.has(proof) && proof >= self.weakest_accepted()
    }

    /// What to offer a peer that has not taken `proof`.
    pub fn next_weaker(&self, proof: Proof) -> Option<Proof> {
        Proof::ALL.iter().copied().rfind(|&weaker| weaker < proof && self.accepts(weaker))
    }
}
