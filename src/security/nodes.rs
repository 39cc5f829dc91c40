//! The credentials with which nodes authenticate to each other on the cluster port.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicI8, Ordering};

use super::cluster_secret::ClusterSecret;
use super::coded::coded;
use super::principal::NameRules;
use super::sasl::jaas_users::JaasUsers;
use super::tls::Tls;
use crate::protocol::ids::NodeId;
use crate::protocol::wire::{Secret, structs};

coded! {
    /// The ways in which a node can prove that it belongs to the cluster, from the weakest to the strongest.
    Proof, "kind of proof" {
        Nothing = 0 "no credentials",
        Secret = 1 "--cluster-secret-file",
        Certificate = 2 "--cluster-ca",
    }
}

/// The settings for mutual TLS between nodes that have certificates.
#[derive(Clone, Debug)]
pub struct ClusterTls {
    pub tls: Arc<Tls>,
    pub name_rules: NameRules,
    /// Whether the stores are those of a Kafka listener, so that [`ListenerRules`] say who may be a node.
    pub is_of_listener: bool,
}

structs! {
    /// The `username` and `password` with which Kafka's nodes log in to each other with PLAIN.
    NodeLogin { user: String, password: Secret }
}

/// Who may be a node according to Kafka's controller or inter-broker listener. A node that has a cluster secret or
/// `--cluster-ca` has the default, which adds no rule.
#[derive(Clone, Debug, Default)]
pub struct ListenerRules {
    /// The login that this node presents. If it has one, it demands one.
    pub login: Option<NodeLogin>,
    /// The users whose logins are accepted.
    pub users: JaasUsers,
    /// Whether a peer's login, or else its certificate, must be a superuser's.
    pub needs_superuser: bool,
    /// The voters with which this broker exchanges quorum messages without credentials, because the controller listener
    /// is plaintext. A Kafka broker has no port for those messages. So a peer must repeat this node's epoch, which only
    /// someone with access to a voter can know.
    pub open_voters: BTreeSet<NodeId>,
}

/// This node's credentials for the cluster port, and the weakest proof that it accepts from other nodes.
#[derive(Clone, Debug)]
pub struct NodeAuthentication {
    pub certificate: Option<ClusterTls>,
    pub secret: Option<ClusterSecret>,
    /// Whether `--cluster-plaintext` is set. Two nodes that both have it continue without TLS once they have proved the
    /// secret.
    pub allows_plaintext: bool,
    pub rules: ListenerRules,
    /// The code of the weakest [`Proof`] that this node accepts. `AuthenticationSwitch` sets it on shard 0, and every
    /// shard reads it for its connections with other nodes.
    weakest_accepted: Arc<AtomicI8>,
}

impl Default for NodeAuthentication {
    fn default() -> Self {
        Self::new(None, None, false)
    }
}

impl NodeAuthentication {
    /// Returns a value that accepts only this node's strongest proof, until [`Self::set_weakest_accepted`] is called.
    pub fn new(
        certificate: Option<ClusterTls>,
        secret: Option<ClusterSecret>,
        allows_plaintext: bool,
    ) -> Self {
        let weakest_accepted = Arc::new(Proof::Certificate.code().into());
        Self {
            certificate,
            secret,
            allows_plaintext,
            rules: ListenerRules::default(),
            weakest_accepted,
        }
    }

    /// Returns whether this node has the credentials for `proof`.
    fn has(&self, proof: Proof) -> bool {
        match proof {
            Proof::Nothing => true,
            Proof::Secret => self.secret.is_some(),
            Proof::Certificate => self.certificate.is_some(),
        }
    }

    /// Returns whether this node authenticates its peers in any way.
    pub fn has_credentials(&self) -> bool {
        self.own_proof() != Proof::Nothing || self.rules.login.is_some()
    }

    /// Returns the strongest proof for which this node has credentials.
    pub fn own_proof(&self) -> Proof {
        Proof::ALL
            .iter()
            .copied()
            .rfind(|&proof| self.has(proof))
            .unwrap_or(Proof::Nothing)
    }

    /// Returns the weakest proof that this node accepts, which is never stronger than its own.
    pub fn weakest_accepted(&self) -> Proof {
        let own = self.own_proof();
        Proof::from_code(self.weakest_accepted.load(Ordering::Relaxed))
            .map_or(own, |weakest| weakest.min(own))
    }

    pub fn set_weakest_accepted(&self, proof: Proof) {
        self.weakest_accepted.store(proof.code(), Ordering::Relaxed);
    }

    /// Returns whether this node still accepts a weaker proof than its own. That is so while a rolling restart is
    /// introducing the new credentials.
    pub fn is_switching(&self) -> bool {
        self.weakest_accepted() < self.own_proof()
    }

    pub fn accepts(&self, proof: Proof) -> bool {
        self.has(proof) && proof >= self.weakest_accepted()
    }

    /// Returns whether a peer with `proof` may be one of [`ListenerRules::open_voters`].
    pub fn may_be_open_voter(&self, proof: Proof) -> bool {
        proof == Proof::Nothing && !self.rules.open_voters.is_empty()
    }

    /// Returns the proof to try next with a peer that has refused `proof`.
    pub fn next_weaker(&self, proof: Proof) -> Option<Proof> {
        Proof::ALL
            .iter()
            .copied()
            .rfind(|&weaker| weaker < proof && self.accepts(weaker))
    }
}
