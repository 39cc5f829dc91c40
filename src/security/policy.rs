//! The security configuration that a node started with, and the decisions about users and peers that follow from it.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use super::acl::{AclDecision, Acls, Operation, Requester, ResourceType};
use super::decoy::{self, DEFAULT_ITERATIONS, RealUser};
use super::listener::ListenerConfig;
use super::nodes::{ClusterTls, NodeAuthentication, NodeLogin};
use super::principal::{PrincipalError, USER_PREFIX};
use super::sasl::oauthbearer::TokenValidator;
use super::sasl::scram::{Credential, Mechanism};
use super::subject::subject_of;
use super::tls::{ClientAuth, Tls};
use super::users::Users;
use crate::protocol::wire::Secret;

/// The superuser from `--superuser-password-file`, which lets an operator log in before the metadata has any user. The
/// node holds the password only in memory, as salted hashes.
#[derive(Clone, Debug)]
pub struct BootstrapUser {
    name: String,
    sha256: Credential,
    sha512: Credential,
}

impl BootstrapUser {
    /// Hashes the password for both SCRAM mechanisms. The salts are derived from `run_key`, which is
    /// [`Policy::run_key`].
    pub fn new(name: String, password: &[u8], run_key: &Secret) -> Self {
        let [sha256, sha512] = [Mechanism::Sha256, Mechanism::Sha512].map(|mechanism| {
            let salt = decoy::salt(&run_key.0, &name, mechanism);
            Credential::from_password(mechanism, password, &salt, DEFAULT_ITERATIONS)
        });
        Self { name, sha256, sha512 }
    }

    fn credential(&self, mechanism: Mechanism) -> &Credential {
        if mechanism == Mechanism::Sha256 {
            &self.sha256
        } else {
            &self.sha512
        }
    }
}

/// The authenticated principal of a connection, with the client's address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub principal: String,
    pub address: IpAddr,
    /// Whether ACLs apply to the principal. They do not if it is a superuser, or if the node runs without `--acls`.
    pub is_subject_to_acls: bool,
    allows_without_acl: bool,
}

impl Identity {
    fn requester(&self) -> Requester<'_> {
        Requester {
            principal: &self.principal,
            address: self.address,
        }
    }

    /// Returns whether the principal may perform `operation` on the resource `name`.
    pub fn is_allowed(
        &self,
        acls: &Acls,
        operation: Operation,
        resource_type: ResourceType,
        name: &str,
    ) -> bool {
        !self.is_subject_to_acls
            || match acls.decide(self.requester(), operation, resource_type, name) {
                AclDecision::Allowed => true,
                AclDecision::Denied => false,
                AclDecision::NoAclForResource => self.allows_without_acl,
            }
    }

    /// Returns whether the principal may perform `operation` on at least one resource of a type, like Kafka's
    /// `authorizeByResourceType`.
    pub fn is_allowed_on_any(&self, acls: &Acls, operation: Operation, resource_type: ResourceType) -> bool {
        // No ACL can name the empty name, so that name stands for the resources without an ACL of their own.
        self.is_allowed(acls, operation, resource_type, "")
            || acls.allows_some(self.requester(), operation, resource_type)
    }
}

/// A node's security configuration, which does not change while the node runs.
#[derive(Clone, Debug)]
pub struct Policy {
    /// The listeners for clients. A node that is only a controller has none.
    pub listeners: Vec<ListenerConfig>,
    /// The certificate of the first listener that has one. The HTTP server uses it too, unless some listener asks for
    /// client certificates.
    pub tls: Option<Arc<Tls>>,
    pub nodes: NodeAuthentication,
    /// Whether the node enforces ACLs.
    pub has_acls: bool,
    /// The principals to which no ACL applies, such as `User:admin`.
    pub superusers: BTreeSet<String>,
    /// Whether a resource that no ACL covers is open to everyone, as in `allow.everyone.if.no.acl.found`.
    pub allows_without_acl: bool,
    pub bootstrap_user: Option<BootstrapUser>,
    /// A random key that is generated at each start. The salts of the bootstrap user, and of the [decoys](super::decoy)
    /// that imitate that user, are derived from it. It also stands in for [`Users::decoy_key`] while the cluster has
    /// none.
    pub run_key: Secret,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            listeners: vec![ListenerConfig::default()],
            tls: None,
            nodes: NodeAuthentication::default(),
            has_acls: false,
            superusers: BTreeSet::new(),
            allows_without_acl: false,
            bootstrap_user: None,
            run_key: Secret::default(),
        }
    }
}

impl Policy {
    /// Returns whether any listener requires its clients to authenticate.
    pub fn requires_authentication(&self) -> bool {
        self.listeners.iter().any(ListenerConfig::requires_authentication)
    }

    /// Returns every certificate in use, with the name of its listener. The cluster port's is named `cluster`, which
    /// cannot collide with a listener's name because those are in upper case.
    pub fn certificates(&self) -> impl Iterator<Item = (&str, &Arc<Tls>)> {
        let of_listeners = self
            .listeners
            .iter()
            .filter_map(|listener| Some((&*listener.name, listener.tls.as_ref()?)));
        of_listeners.chain(
            self.nodes
                .certificate
                .iter()
                .map(|cluster| ("cluster", &cluster.tls)),
        )
    }

    /// Returns the name and the validator of each listener that offers OAUTHBEARER.
    pub fn token_validators(&self) -> impl Iterator<Item = (&str, &Arc<TokenValidator>)> {
        self.listeners
            .iter()
            .filter_map(|listener| Some((&*listener.name, listener.token_validator.as_ref()?)))
    }

    /// Returns the identity of a client at `address` that has authenticated as `principal`.
    pub fn identify(&self, principal: String, address: IpAddr) -> Identity {
        let is_limited = self.has_acls && !self.superusers.contains(&principal);
        Identity {
            principal,
            address,
            is_subject_to_acls: is_limited,
            allows_without_acl: self.allows_without_acl,
        }
    }

    /// Returns whether a client that may make a backup may also have the password hashes in it. Without ACLs every
    /// client may make one, and could then guess the other users' passwords at leisure.
    pub fn may_read_password_hashes(&self, identity: &Identity) -> bool {
        self.has_acls || self.superusers.contains(&identity.principal) || identity.address.is_loopback()
    }

    /// Returns whether `name` is a user in the metadata, or the bootstrap user.
    pub fn has_user(&self, users: &Users, name: &str) -> bool {
        users.contains(name) || self.bootstrap_user.as_ref().is_some_and(|user| user.name == name)
    }

    /// Returns a user's credential for `mechanism`. Once the metadata has a credential for the bootstrap user, for any
    /// mechanism, the password from the file no longer counts.
    pub fn credential<'a>(
        &'a self,
        users: &'a Users,
        name: &str,
        mechanism: Mechanism,
    ) -> Option<&'a Credential> {
        match self
            .bootstrap_user
            .as_ref()
            .filter(|user| user.name == name && !users.contains(name))
        {
            Some(user) => Some(user.credential(mechanism)),
            None => users.credential(name, mechanism),
        }
    }

    /// Returns the made-up credential to use for a name that has no credential for `mechanism`.
    pub fn decoy(&self, users: &Users, name: &str, mechanism: Mechanism) -> Credential {
        let key = &users.decoy_key.as_ref().unwrap_or(&self.run_key).0;
        let stored = users
            .iter()
            .filter(|(_, user_mechanism, _)| *user_mechanism == mechanism);
        let stored = stored.map(|(name, _, credential)| RealUser {
            name,
            credential,
            key,
        });
        let bootstrap = self
            .bootstrap_user
            .iter()
            .filter(|user| !users.contains(&user.name))
            .map(|user| RealUser {
                name: &user.name,
                credential: user.credential(mechanism),
                key: &self.run_key.0,
            });
        decoy::decoy(key, name, mechanism, stored.chain(bootstrap))
    }

    /// Checks a password that arrived in the clear, by SASL PLAIN or HTTP. This takes milliseconds, so it must not run
    /// on a shard.
    ///
    /// The password must match every credential that the user has. Otherwise the old password would still work after it
    /// was changed for only one mechanism. Both hashes are always computed, so the time taken does not reveal whether
    /// the user exists.
    pub fn check_password(&self, users: &Users, name: &str, password: &[u8]) -> bool {
        // Each result is `None` if the user has no credential for that mechanism.
        let results = [Mechanism::Sha256, Mechanism::Sha512].map(|mechanism| {
            let real = self.credential(users, name, mechanism);
            let decoy = self.decoy(users, name, mechanism);
            let matches = std::hint::black_box(real.unwrap_or(&decoy).matches_password(mechanism, password));
            real.map(|_| matches)
        });
        results.contains(&Some(true)) && !results.contains(&Some(false))
    }

    /// Checks the password of an HTTP login, which is as slow as [`Self::check_password`]. It also accepts a listener's
    /// JAAS users, unless that listener would demand a certificate from them too.
    pub fn check_http_password(&self, users: &Users, name: &str, password: &[u8]) -> bool {
        let is_jaas_user = self
            .listeners
            .iter()
            .filter(|listener| listener.client_auth != ClientAuth::Required)
            .any(|listener| listener.jaas_users.check_password(name, password));
        self.check_password(users, name, password) || is_jaas_user
    }

    /// Checks that a peer on the cluster port may act as a node. TLS has already verified its certificate. If one
    /// certificate authority is trusted for both nodes and clients, the peer must be a superuser. Without that rule,
    /// any client could join as a node.
    pub fn check_node_certificate(
        &self,
        cluster: &ClusterTls,
        certificate: &[u8],
    ) -> Result<(), PrincipalError> {
        let rules = &self.nodes.rules;
        let needs_superuser = match cluster.is_of_listener {
            true => rules.needs_superuser && rules.login.is_none(),
            false => self.clients_and_nodes_share_authority(),
        };
        if !needs_superuser {
            return Ok(());
        }
        let principal = cluster.name_rules.principal_of(&subject_of(certificate)?)?;
        if !self.superusers.contains(&principal) {
            return Err(PrincipalError::NodeIsNoSuperuser { principal });
        }
        Ok(())
    }

    /// Returns whether a peer on the cluster port that presents `login` may act as a node.
    pub fn admits_node_login(&self, login: Option<&NodeLogin>) -> bool {
        let rules = &self.nodes.rules;
        rules.login.is_none()
            || login.is_some_and(|NodeLogin { user, password }| {
                rules.users.check_password(user, &password.0)
                    && (!rules.needs_superuser || self.superusers.contains(&format!("{USER_PREFIX}{user}")))
            })
    }

    /// Returns whether some certificate authority is trusted both for the cluster port and for the clients of a
    /// listener.
    pub fn clients_and_nodes_share_authority(&self) -> bool {
        let Some(cluster) = &self.nodes.certificate else {
            return false;
        };
        let checking_clients = self
            .listeners
            .iter()
            .filter(|listener| listener.client_auth != ClientAuth::None);
        checking_clients
            .filter_map(|listener| listener.tls.as_ref())
            .any(|tls| tls.shares_an_authority_with(&cluster.tls))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_acls_only_a_superuser_or_a_client_on_the_same_host_may_read_password_hashes() {
        let may_read = |has_acls, principal: &str, address: &str| {
            let policy = Policy {
                has_acls,
                superusers: ["User:admin".to_owned()].into(),
                ..Policy::default()
            };
            policy.may_read_password_hashes(&policy.identify(principal.to_owned(), address.parse().unwrap()))
        };
        assert!(!may_read(false, "User:ANONYMOUS", "192.0.2.1"));
        assert!(!may_read(false, "User:app", "192.0.2.1"));
        assert!(may_read(false, "User:admin", "192.0.2.1"));
        assert!(may_read(false, "User:ANONYMOUS", "127.0.0.1"));
        assert!(may_read(true, "User:app", "192.0.2.1"));
    }
}
