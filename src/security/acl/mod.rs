//! Access control lists, and the decision that they give, by the rules of Kafka's standard authorizer.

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
/// For a resource name or a principal, which may be the subject of a certificate.
pub const MAX_ACL_NAME_BYTES: usize = 512;
pub const MAX_ACL_HOST_BYTES: usize = 64;

/// The name of the one resource of type [`ResourceType::Cluster`].
pub const CLUSTER_NAME: &str = "kafka-cluster";
/// As a literal name, every resource of a type. As a host, every address.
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

structs! {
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

/// Who asks.
#[derive(Clone, Copy, Debug)]
pub struct Subject<'a> {
    /// Such as `User:alice`.
    pub principal: &'a str,
    pub address: IpAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Allowed,
    Denied,
    /// No ACL covers the resource, for this subject or any other.
    NoAclForResource,
}

/// An ACL, with its host parsed. A host that is no address applies to nobody.
#[derive(Debug, PartialEq)]
struct Rule {
    acl: Acl,
    hosts: Option<Hosts>,
}

impl Rule {
    fn names(&self, operation: Operation) -> bool {
        self.acl.operation == operation || self.acl.operation == Operation::All
    }

    /// Whoever may use or change a resource may also describe it. A denial implies nothing.
    fn implies(&self, operation: Operation) -> bool {
        use Operation::*;
        matches!(
            (self.acl.operation, operation),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        )
    }
}

/// The rules of one pattern. They are sorted, so those of a principal lie together.
#[derive(Clone, Debug, Default, PartialEq)]
struct Rules(Vec<Arc<Rule>>);

impl Rules {
    fn position(&self, acl: &Acl) -> Result<usize, usize> {
        self.0.binary_search_by(|rule| rule.acl.cmp(acl))
    }

    fn applying(&self, subject: Subject<'_>) -> impl Iterator<Item = &Rule> {
        let of_principal = [subject.principal, EVERY_PRINCIPAL].into_iter().flat_map(move |principal| {
            let first = self.0.partition_point(|rule| rule.acl.principal.as_str() < principal);
            self.0[first..].iter().map(|rule| &**rule).take_while(move |rule| rule.acl.principal == principal)
        });
        of_principal.filter(move |rule| rule.hosts.is_some_and(|hosts| hosts.contains(subject.address)))
    }

    fn has(&self, subject: Subject<'_>, operation: Operation, permission: Permission) -> bool {
        self.applying(subject).any(|rule| rule.acl.permission == permission && rule.names(operation))
    }
}

type ByName = BTreeMap<Arc<str>, Arc<Rules>>;

/// Copies share their unchanged patterns.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Acls {
    patterns: BTreeMap<(ResourceType, PatternType), ByName>,
    len: usize,
}

impl Acls {
    /// Allocates nothing, and looks only at the rules of this principal on the patterns that cover `name`.
    pub fn decide(
        &self,
        subject: Subject<'_>,
        operation: Operation,
        kind: ResourceType,
        name: &str,
    ) -> Verdict {
        let mut verdict = Verdict::NoAclForResource;
        for rules in self.covering(kind, name) {
            if verdict == Verdict::NoAclForResource {
                verdict = Verdict::Denied;
            }
            for rule in rules.applying(subject) {
                match rule.acl.permission {
                    Permission::Deny if rule.names(operation) => return Verdict::Denied,
                    Permission::Allow if rule.names(operation) || rule.implies(operation) => {
                        verdict = Verdict::Allowed;
                    }
                    _ => {}
                }
            }
        }
        verdict
    }

    /// Whether an ACL allows `operation` on some resource of a type, and no denial hides all that it covers.
    /// It may visit every pattern of the type.
    pub fn allows_some(&self, subject: Subject<'_>, operation: Operation, kind: ResourceType) -> bool {
        let denies = |rules: &Rules| rules.has(subject, operation, Permission::Deny);
        let allowed = |pattern_type| {
            let patterns = self.by_name(kind, pattern_type).iter();
            patterns.filter(move |(_, rules)| rules.has(subject, operation, Permission::Allow))
        };
        if self.literal(kind, WILDCARD).is_some_and(denies) {
            return false;
        }
        allowed(PatternType::Literal)
            .any(|(name, _)| &**name == WILDCARD || !self.covering(kind, name).any(denies))
            || allowed(PatternType::Prefixed).any(|(name, _)| !self.prefixes(kind, name).any(denies))
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn contains(&self, acl: &Acl) -> bool {
        let rules = self.by_name(acl.resource_type, acl.pattern_type).get(acl.name.as_str());
        rules.is_some_and(|rules| rules.position(acl).is_ok())
    }

    /// In order, so the ACLs of a pattern lie together.
    pub fn iter(&self) -> impl Iterator<Item = &Acl> {
        self.patterns.values().flat_map(ByName::values).flat_map(|rules| &rules.0).map(|rule| &rule.acl)
    }

    pub fn insert(&mut self, acl: &Acl) {
        let by_name = self.patterns.entry((acl.resource_type, acl.pattern_type)).or_default();
        let rules = by_name.entry(acl.name.as_str().into()).or_default();
        if let Err(at) = rules.position(acl) {
            let rule = Rule { acl: acl.clone(), hosts: Hosts::parse(&acl.host) };
            Arc::make_mut(rules).0.insert(at, Arc::new(rule));
            self.len += 1;
        }
    }

    pub fn remove(&mut self, acl: &Acl) {
        let key = (acl.resource_type, acl.pattern_type);
        let Some(by_name) = self.patterns.get_mut(&key) else { return };
        let Some(rules) = by_name.get_mut(acl.name.as_str()) else { return };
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

    fn by_name(&self, kind: ResourceType, pattern_type: PatternType) -> &ByName {
        static NONE: ByName = ByName::new();
        self.patterns.get(&(kind, pattern_type)).unwrap_or(&NONE)
    }

    fn literal(&self, kind: ResourceType, name: &str) -> Option<&Rules> {
        self.by_name(kind, PatternType::Literal).get(name).map(|rules| &**rules)
    }

    fn covering(&self, kind: ResourceType, name: &str) -> impl Iterator<Item = &Rules> {
        let literals = [self.literal(kind, name), self.literal(kind, WILDCARD)];
        literals.into_iter().flatten().chain(self.prefixes(kind, name))
    }

    /// The prefixed patterns that cover `name`, longest first. Each search finds one or shortens the name.
    fn prefixes(&self, kind: ResourceType, name: &str) -> impl Iterator<Item = &Rules> {
        let by_name = self.by_name(kind, PatternType::Prefixed);
        let mut end = Bound::Included(name);
        std::iter::from_fn(move || {
            loop {
                let (prefix, rules) = by_name.range::<str, _>((Bound::Unbounded, end)).next_back()?;
                let shared = prefix.bytes().zip(name.bytes()).take_while(|(a, b)| a == b).count();
                if shared == prefix.len() {
                    end = Bound::Excluded(&name[..shared]);
                    return Some(&**rules);
                }
                end = Bound::Included(&name[..name.floor_char_boundary(shared)]);
            }
        })
    }
}
