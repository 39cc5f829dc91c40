//! Access control lists, and the decisions that follow from them by the rules of Kafka's `StandardAuthorizer`.

mod filter;
mod hosts;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Bound;
use std::sync::Arc;

pub use self::filter::{ANY, Filter, MATCH};
pub use self::hosts::Hosts;
use super::coded::coded;
use crate::protocol::wire::structs;

pub const MAX_ACLS: usize = 50_000;
/// The longest resource name or principal in an ACL. The limit is large enough for the subject of a certificate.
pub const MAX_ACL_NAME_BYTES: usize = 512;
pub const MAX_ACL_HOST_BYTES: usize = 64;

/// The name of the one resource of type [`ResourceType::Cluster`].
pub const CLUSTER_NAME: &str = "kafka-cluster";
/// As a literal resource name, this matches every resource of a type. As a host, it matches every address.
pub const WILDCARD: &str = "*";
pub const EVERY_PRINCIPAL: &str = "User:*";

coded!(ResourceType, "resource type" {
    Topic = 2 "TOPIC",
    Group = 3 "GROUP",
    Cluster = 4 "CLUSTER",
    TransactionalId = 5 "TRANSACTIONAL_ID",
    DelegationToken = 6 "DELEGATION_TOKEN",
    User = 7 "USER",
});

coded!(PatternType, "pattern type" {
    Literal = 3 "LITERAL",
    Prefixed = 4 "PREFIXED",
});

coded!(Operation, "operation" {
    All = 2 "ALL",
    Read = 3 "READ",
    Write = 4 "WRITE",
    Create = 5 "CREATE",
    Delete = 6 "DELETE",
    Alter = 7 "ALTER",
    Describe = 8 "DESCRIBE",
    ClusterAction = 9 "CLUSTER_ACTION",
    DescribeConfigs = 10 "DESCRIBE_CONFIGS",
    AlterConfigs = 11 "ALTER_CONFIGS",
    IdempotentWrite = 12 "IDEMPOTENT_WRITE",
    CreateTokens = 13 "CREATE_TOKENS",
    DescribeTokens = 14 "DESCRIBE_TOKENS",
    TwoPhaseCommit = 15 "TWO_PHASE_COMMIT",
});

coded!(Permission, "permission" {
    Deny = 2 "DENY",
    Allow = 3 "ALLOW",
});

impl ResourceType {
    /// Returns the operations that a broker ever checks on a resource of this type.
    pub fn operations(self) -> &'static [Operation] {
        use Operation::*;
        match self {
            Self::Topic => &[
                Read,
                Write,
                Create,
                Delete,
                Alter,
                Describe,
                DescribeConfigs,
                AlterConfigs,
            ],
            Self::Group => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            Self::Cluster => &[
                Create,
                Alter,
                Describe,
                ClusterAction,
                DescribeConfigs,
                AlterConfigs,
                IdempotentWrite,
            ],
            Self::TransactionalId => &[Write, Describe, TwoPhaseCommit],
            Self::DelegationToken | Self::User => &[],
        }
    }
}

structs! {
    /// One ACL, which Kafka calls an ACL binding. `name` is the resource's name or prefix.
    #[derive(Eq, PartialOrd, Ord)]
    Acl {
        resource_type: ResourceType,
        pattern_type: PatternType,
        name: String,
        principal: String,
        host: String,
        operation: Operation,
        permission: Permission,
    }
}

/// The client whose request is being authorized.
#[derive(Clone, Copy, Debug)]
pub struct Requester<'a> {
    /// The client's principal, such as `User:alice`.
    pub principal: &'a str,
    pub address: IpAddr,
}

/// The result of looking a request up in the ACLs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AclDecision {
    Allowed,
    Denied,
    /// No ACL covers the resource, for this client or for any other.
    NoAclForResource,
}

/// An ACL with its host parsed. If the host is not `*`, an address or a range, `hosts` is `None` and the ACL applies to
/// nobody.
#[derive(Debug, PartialEq)]
struct Rule {
    acl: Acl,
    hosts: Option<Hosts>,
}

impl Rule {
    /// Returns whether the ACL is for `operation` or for all operations.
    fn is_for(&self, operation: Operation) -> bool {
        self.acl.operation == operation || self.acl.operation == Operation::All
    }

    /// Returns whether allowing the ACL's operation also allows `operation`. As in Kafka, Read, Write, Delete and Alter
    /// imply Describe, and AlterConfigs implies DescribeConfigs. An ACL that denies implies nothing.
    fn implies(&self, operation: Operation) -> bool {
        use Operation::*;
        matches!(
            (self.acl.operation, operation),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        )
    }
}

/// The ACLs of one resource pattern. They are sorted, so that the ACLs of one principal are adjacent.
#[derive(Clone, Debug, Default, PartialEq)]
struct Rules(Vec<Arc<Rule>>);

impl Rules {
    /// Returns the position of `acl`, or as the error the position at which to insert it.
    fn position(&self, acl: &Acl) -> Result<usize, usize> {
        self.0.binary_search_by(|rule| rule.acl.cmp(acl))
    }

    /// Returns the ACLs whose principal and host match the client.
    fn matching(&self, requester: Requester<'_>) -> impl Iterator<Item = &Rule> {
        let of_principal = [requester.principal, EVERY_PRINCIPAL]
            .into_iter()
            .flat_map(move |principal| {
                let first = self
                    .0
                    .partition_point(|rule| rule.acl.principal.as_str() < principal);
                self.0[first..]
                    .iter()
                    .map(|rule| &**rule)
                    .take_while(move |rule| rule.acl.principal == principal)
            });
        of_principal.filter(move |rule| rule.hosts.is_some_and(|hosts| hosts.contains(requester.address)))
    }

    /// Returns whether an ACL with `permission` matches both the client and `operation`.
    fn has(&self, requester: Requester<'_>, operation: Operation, permission: Permission) -> bool {
        self.matching(requester)
            .any(|rule| rule.acl.permission == permission && rule.is_for(operation))
    }
}

/// The patterns of one resource type and pattern type, by their name or prefix.
type ByName = BTreeMap<Arc<str>, Arc<Rules>>;

/// All the ACLs in the metadata, indexed by their resource pattern. A clone shares the patterns that have not changed
/// with the original.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Acls {
    patterns: BTreeMap<(ResourceType, PatternType), ByName>,
    len: usize,
}

impl Acls {
    /// Decides whether the client may perform `operation` on the resource `name`. A denial takes precedence over any
    /// permission.
    ///
    /// With `--acls`, this runs for each resource of a request, so it allocates nothing and examines only the client's
    /// own ACLs on the patterns that cover `name`.
    pub fn decide(
        &self,
        requester: Requester<'_>,
        operation: Operation,
        resource_type: ResourceType,
        name: &str,
    ) -> AclDecision {
        let mut decision = AclDecision::NoAclForResource;
        for rules in self.covering(resource_type, name) {
            if decision == AclDecision::NoAclForResource {
                decision = AclDecision::Denied;
            }
            for rule in rules.matching(requester) {
                match rule.acl.permission {
                    Permission::Deny if rule.is_for(operation) => return AclDecision::Denied,
                    Permission::Allow if rule.is_for(operation) || rule.implies(operation) => {
                        decision = AclDecision::Allowed;
                    }
                    _ => {}
                }
            }
        }
        decision
    }

    /// Returns whether the client may perform `operation` on at least one resource of a type. The client needs an ACL
    /// that allows `operation` or all operations, and whose resources are not all covered by a denial. Implied
    /// operations do not count. This may examine every pattern of the type.
    pub fn allows_some(
        &self,
        requester: Requester<'_>,
        operation: Operation,
        resource_type: ResourceType,
    ) -> bool {
        let denies = |rules: &Rules| rules.has(requester, operation, Permission::Deny);
        let allowed = |pattern_type| {
            let patterns = self.by_name(resource_type, pattern_type).iter();
            patterns.filter(move |(_, rules)| rules.has(requester, operation, Permission::Allow))
        };
        if self.literal(resource_type, WILDCARD).is_some_and(denies) {
            return false;
        }
        let allows_literal = allowed(PatternType::Literal)
            .any(|(name, _)| &**name == WILDCARD || !self.covering(resource_type, name).any(denies));
        allows_literal
            || allowed(PatternType::Prefixed).any(|(name, _)| !self.prefixes(resource_type, name).any(denies))
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn contains(&self, acl: &Acl) -> bool {
        let rules = self
            .by_name(acl.resource_type, acl.pattern_type)
            .get(acl.name.as_str());
        rules.is_some_and(|rules| rules.position(acl).is_ok())
    }

    /// Returns all ACLs in sorted order, so that the ACLs of one pattern are adjacent.
    pub fn iter(&self) -> impl Iterator<Item = &Acl> {
        self.patterns
            .values()
            .flat_map(ByName::values)
            .flat_map(|rules| &rules.0)
            .map(|rule| &rule.acl)
    }

    pub fn insert(&mut self, acl: &Acl) {
        let by_name = self
            .patterns
            .entry((acl.resource_type, acl.pattern_type))
            .or_default();
        let rules = by_name.entry(acl.name.as_str().into()).or_default();
        if let Err(at) = rules.position(acl) {
            let rule = Rule {
                acl: acl.clone(),
                hosts: Hosts::parse(&acl.host),
            };
            Arc::make_mut(rules).0.insert(at, Arc::new(rule));
            self.len += 1;
        }
    }

    pub fn remove(&mut self, acl: &Acl) {
        let key = (acl.resource_type, acl.pattern_type);
        let Some(by_name) = self.patterns.get_mut(&key) else {
            return;
        };
        let Some(rules) = by_name.get_mut(acl.name.as_str()) else {
            return;
        };
        let Ok(at) = rules.position(acl) else { return };
        Arc::make_mut(rules).0.remove(at);
        self.len -= 1;
        if rules.0.is_empty() {
            by_name.remove(acl.name.as_str());
        }
        if by_name.is_empty() {
            self.patterns.remove(&key);
        }
    }

    fn by_name(&self, resource_type: ResourceType, pattern_type: PatternType) -> &ByName {
        static NONE: ByName = ByName::new();
        self.patterns.get(&(resource_type, pattern_type)).unwrap_or(&NONE)
    }

    fn literal(&self, resource_type: ResourceType, name: &str) -> Option<&Rules> {
        self.by_name(resource_type, PatternType::Literal)
            .get(name)
            .map(|rules| &**rules)
    }

    /// Returns the ACLs of every pattern that covers `name`: the literal name, the wildcard and the prefixes.
    fn covering(&self, resource_type: ResourceType, name: &str) -> impl Iterator<Item = &Rules> {
        let literals = [
            self.literal(resource_type, name),
            self.literal(resource_type, WILDCARD),
        ];
        literals
            .into_iter()
            .flatten()
            .chain(self.prefixes(resource_type, name))
    }

    /// Returns the ACLs of the prefixed patterns that cover `name`, the longest prefix first.
    ///
    /// Each step looks up the last pattern that sorts no later than what is left of the name. If that pattern is not a
    /// prefix, the search goes on with the part that the two have in common. So the number of steps is bounded by the
    /// name's length, and not by the number of patterns.
    fn prefixes(&self, resource_type: ResourceType, name: &str) -> impl Iterator<Item = &Rules> {
        let by_name = self.by_name(resource_type, PatternType::Prefixed);
        let mut end = Bound::Included(name);
        std::iter::from_fn(move || {
            loop {
                let (prefix, rules) = by_name.range::<str, _>((Bound::Unbounded, end)).next_back()?;
                let shared = prefix
                    .bytes()
                    .zip(name.bytes())
                    .take_while(|(a, b)| a == b)
                    .count();
                if shared == prefix.len() {
                    end = Bound::Excluded(&name[..shared]);
                    return Some(&**rules);
                }
                end = Bound::Included(&name[..name.floor_char_boundary(shared)]);
            }
        })
    }
}
