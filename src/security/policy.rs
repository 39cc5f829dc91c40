//! What a node was told about security when it started.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use super::acl::{Acls, Operation, ResourceType, Subject, Verdict};
use super::decoy::{self, DEFAULT_ITERATIONS, Model};
use super::listener::Door;
use super::nodes::{ClusterTls, NodeAuthentication};
use super::sasl::scram::{Credential, Mechanism};
use super::subject::subject_of;
use super::tls::Tls;
use super::users::Users;
use crate::protocol::wire::Secret;

/// A superuser whose password the node was given, and holds only in memory, as salted hashes.
#[derive(Clone, Debug)]
pub struct FirstUser {
    name: String,
    sha256: Credential,
    sha512: Credential,
}

impl FirstUser {
    /// `run_key` is [`Policy::run_key`].
    pub fn new(name: String, password: &[u8], run_key: &Secret) -> Self {
        let [sha256, sha512] = [Mechanism::Sha256, Mechanism::Sha512].map(|mechanism| {
            let salt = decoy::salt(&run_key.0, &name, mechanism);
            Credential::from_password(mechanism, password, &salt, DEFAULT_ITERATIONS)
        });
        Self { name, sha256, sha512 }
    }

    fn credential(&self, mechanism: Mechanism) -> &Credential {
        if mechanism == Mechanism::Sha256 { &self.sha256 } else { &self.sha512 }
    }
}

/// Who a connection has proved to be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub principal: String,
    pub address: IpAddr,
    /// Whether ACLs apply to it.
    pub is_limited: bool,
    allows_without_acl: bool,
}

impl Identity {
    fn subject(&self) -> Subject<'_> {
        Subject { principal: &self.principal, address: self.address }
    }

    pub fn may(&self, acls: &Acls, operation: Operation, kind: ResourceType, name: &str) -> bool {
        !self.is_limited
            || match acls.decide(self.subject(), operation, kind, name) {
                Verdict::Allowed => true,
                Verdict::Denied => false,
                Verdict::NoAclForResource => self.allows_without_acl,
            }
    }

    /// No ACL can name the empty name alone, so that stands for the resources that none names.
    pub fn may_on_some(&self, acls: &Acls, operation: Operation, kind: ResourceType) -> bool {
        self.may(acls, operation, kind, "") || acls.allows_some(self.subject(), operation, kind)
    }
}

#[derive(Clone, Debug)]
pub struct Policy {
    /// The listeners. There is at least one.
    pub doors: Vec<Door>,
    /// The certificate of the first listener that has one, which HTTP uses too.
    pub tls: Option<Arc<Tls>>,
    pub nodes: NodeAuthentication,
    pub has_acls: bool,
    /// Principals, such as `User:admin`.
    pub superusers: BTreeSet<String>,
    /// Whether a resource that no ACL names is open to everyone.
    pub allows_without_acl: bool,
    pub first_user: Option<FirstUser>,
    /// Drawn at each start. The salts of the first user, and of the decoys that imitate it, come from it.
    pub run_key: Secret,
}

impl Default for Policy {
    fn default() -> Self {
        let (tls, nodes, has_acls, superusers, allows_without_acl, first_user, run_key) = Default::default();
        Self {
            doors: vec![Door::default()],
            tls,
            nodes,
            has_acls,
            superusers,
            allows_without_acl,
            first_user,
            run_key,
        }
    }
}

impl Policy {
    /// Whether any listener does.
    pub fn requires_authentication(&self) -> bool {
        self.doors.iter().any(Door::requires_authentication)
    }

    /// Each with its listener's name. That of the cluster port is in small letters, as no listener's is.
    pub fn certificates(&self) -> impl Iterator<Item = (&str, &Arc<Tls>)> {
        let of_listeners = self.doors.iter().filter_map(|door| Some((&*door.name, door.tls.as_ref()?)));
        of_listeners.chain(self.nodes.certificate.iter().map(|cluster| ("cluster", &cluster.tls)))
    }

    pub fn identify(&self, principal: String, address: IpAddr) -> Identity {
        let is_limited = self.has_acls && !self.superusers.contains(&principal);
        Identity { principal, address, is_limited, allows_without_acl: self.allows_without_acl }
    }

    pub fn has_user(&self, users: &Users, name: &str) -> bool {
        users.contains(name) || self.first_user.as_ref().is_some_and(|first| first.name == name)
    }

    /// A password in the metadata, for any mechanism, replaces the one that the node was given.
    pub fn credential<'a>(
        &'a self,
        users: &'a Users,
        name: &str,
        mechanism: Mechanism,
    ) -> Option<&'a Credential> {
        match self.first_user.as_ref().filter(|first| first.name == name && !users.contains(name)) {
            Some(first) => Some(first.credential(mechanism)),
            None => users.credential(name, mechanism),
        }
    }

    /// What is shown for a name that has no credential for this mechanism.
    pub fn decoy(&self, users: &Users, name: &str, mechanism: Mechanism) -> Credential {
        let key = &users.decoy_key.as_ref().unwrap_or(&self.run_key).0;
        let stored = users.iter().filter(|(_, of, _)| *of == mechanism);
        let stored = stored.map(|(name, _, credential)| Model { name, credential, key });
        let first = self.first_user.iter().filter(|first| !users.contains(&first.name)).map(|first| Model {
            name: &first.name,
            credential: first.credential(mechanism),
            key: &self.run_key.0,
        });
        decoy::decoy(key, name, mechanism, stored.chain(first))
    }

    /// Takes milliseconds, so it must not run on a shard. The password must fit every hash, or changing it for one
    /// mechanism would leave the old one good. Both mechanisms are always computed, so the time gives no user away.
    pub fn check_password(&self, users: &Users, name: &str, password: &[u8]) -> bool {
        let fits = [Mechanism::Sha256, Mechanism::Sha512].map(|mechanism| {
            let known = self.credential(users, name, mechanism);
            let decoy = self.decoy(users, name, mechanism);
            let fits = std::hint::black_box(known.unwrap_or(&decoy).matches_password(mechanism, password));
            known.map(|_| fits)
        });
        fits.contains(&Some(true)) && !fits.contains(&Some(false))
    }

    /// Checks the certificate of a peer on the cluster port, which its authority has already vouched for.
    pub fn admit_node(&self, cluster: &ClusterTls, certificate: &[u8]) -> Result<(), String> {
        if !self.signs_clients_and_nodes_alike() {
            return Ok(());
        }
        let principal = cluster.name_rules.principal_of(&subject_of(certificate)?)?;
        self.superusers.contains(&principal).then_some(()).ok_or_else(|| {
            format!("it is {principal:?}, and with one authority for clients and nodes only a superuser may be a node")
        })
    }

    pub fn signs_clients_and_nodes_alike(&self) -> bool {
        let mut of_clients = self
            .doors
            .iter()
            .filter(|door| door.client_auth != Default::default())
            .filter_map(|door| door.tls.as_ref());
        self.nodes
            .certificate
            .as_ref()
            .is_some_and(|cluster| of_clients.any(|tls| tls.shares_an_authority_with(&cluster.tls)))
    }
}
