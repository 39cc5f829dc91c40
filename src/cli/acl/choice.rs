//! The flags of `raudal acl` that select principals, resources and operations, and their conversion into ACLs
//! and filters.

use std::collections::BTreeSet;

use clap::Args;

use super::EVERY_ACL;
use crate::cli::text::joined;
use crate::protocol::wire::AclFilter;
use crate::security::acl::Operation::*;
use crate::security::acl::ResourceType::{self, Cluster, Group, Topic, TransactionalId};
use crate::security::acl::{Acl, CLUSTER_NAME, Operation, PatternType, Permission, WILDCARD};

/// Each flag may be repeated.
#[derive(Args)]
pub struct Scope {
    /// A principal such as User:alice, or just alice. User:* is everyone
    #[arg(long, short, value_name = "NAME", value_parser = parse_principal)]
    principal: Vec<String>,
    /// A topic, or * for all
    #[arg(long, short, value_name = "NAME")]
    topic: Vec<String>,
    /// A consumer group, or * for all
    #[arg(long, short, value_name = "NAME")]
    group: Vec<String>,
    /// A transactional id, or * for all
    #[arg(long, value_name = "ID")]
    transactional_id: Vec<String>,
    /// The cluster itself
    #[arg(long)]
    cluster: bool,
    /// The names of the resources are prefixes
    #[arg(long)]
    prefixed: bool,
}

#[derive(Args)]
pub struct Grants {
    #[command(flatten)]
    pub scope: Scope,
    /// Operations separated by commas, such as read,describe-configs or all
    #[arg(long, short, value_name = "NAME", value_delimiter = ',', value_parser = parse_operation)]
    operation: Vec<Operation>,
    /// What a producer needs: write, describe and create on topics, and write and describe on transactional ids
    #[arg(long, conflicts_with_all = ["operation", "deny"])]
    producer: bool,
    /// What a consumer needs: read and describe on topics, and read on groups
    #[arg(long, conflicts_with_all = ["operation", "deny"])]
    consumer: bool,
    /// Deny the operations, whatever else allows them
    #[arg(long)]
    deny: bool,
    /// Only for clients at this IP address or in this CIDR range
    #[arg(long, value_name = "ADDRESS", default_value = WILDCARD)]
    host: Vec<String>,
}

/// Parses a principal, and adds `User:` to a bare name.
fn parse_principal(text: &str) -> Result<String, &'static str> {
    match text.split_once(':') {
        Some((_, "")) => Err("the name is empty"),
        None if text.is_empty() => Err("the name is empty"),
        Some((kind, _)) if kind != "User" && kind.eq_ignore_ascii_case("User") => {
            Err("the type is spelt User")
        }
        Some(_) => Ok(text.to_owned()),
        None => Ok(format!("User:{text}")),
    }
}

/// Parses an operation in any spelling, such as `DESCRIBE_CONFIGS`, `DescribeConfigs` or `describe-configs`.
fn parse_operation(text: &str) -> Result<Operation, String> {
    let letters = |name: &str| name.replace(['_', '-'], "").to_ascii_lowercase();
    let found = Operation::ALL.iter().find(|operation| letters(operation.name()) == letters(text));
    found.copied().ok_or_else(|| format!("expected one of {}", spelt(Operation::ALL)))
}

/// Lists operations as they are written on the command line.
fn spelt(operations: &[Operation]) -> String {
    joined(operations, ", ").to_ascii_lowercase().replace('_', "-")
}

/// The flag that names a resource of this type, and the operations that a broker ever checks on one.
fn traits(kind: ResourceType) -> (&'static str, &'static [Operation]) {
    match kind {
        Topic => {
            ("--topic", &[All, Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs])
        }
        Group => ("--group", &[All, Read, Delete, Describe, DescribeConfigs, AlterConfigs]),
        TransactionalId => ("--transactional-id", &[All, Write, Describe, TwoPhaseCommit]),
        _ => (
            "--cluster",
            &[All, Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs, IdempotentWrite],
        ),
    }
}

impl Scope {
    /// Returns whether the flags name no principal and no resource, and so match every ACL.
    pub fn is_everything(&self) -> bool {
        self.principal.is_empty() && self.resources().is_empty()
    }

    fn resources(&self) -> Vec<(ResourceType, PatternType, &str)> {
        let pattern_type = if self.prefixed { PatternType::Prefixed } else { PatternType::Literal };
        let named = [(Topic, &self.topic), (Group, &self.group), (TransactionalId, &self.transactional_id)];
        let named = named
            .into_iter()
            .flat_map(|(kind, names)| names.iter().map(move |name| (kind, pattern_type, name.as_str())));
        named.chain(self.cluster.then_some((Cluster, PatternType::Literal, CLUSTER_NAME))).collect()
    }

    /// Filters for the ACLs in scope. `literal` is the filter's pattern type for a name that is no prefix.
    pub fn filters(&self, literal: i8) -> Vec<AclFilter> {
        let by_resource = self.resources().into_iter().map(|(kind, pattern_type, name)| AclFilter {
            resource_type_filter: kind.code(),
            resource_name_filter: Some(name.to_owned()),
            pattern_type_filter: if pattern_type == PatternType::Literal {
                literal
            } else {
                pattern_type.code()
            },
            ..EVERY_ACL
        });
        let mut filters: Vec<_> = by_resource.collect();
        if filters.is_empty() {
            let prefixed = AclFilter { pattern_type_filter: PatternType::Prefixed.code(), ..EVERY_ACL };
            filters.push(if self.prefixed { prefixed } else { EVERY_ACL });
        }
        if self.principal.is_empty() {
            return filters;
        }
        let of = |principal: &String, filter: &AclFilter| AclFilter {
            principal_filter: Some(principal.clone()),
            ..filter.clone()
        };
        self.principal.iter().flat_map(|principal| filters.iter().map(move |it| of(principal, it))).collect()
    }
}

impl Grants {
    /// Returns one ACL for each combination of a principal, a host, a resource and an operation. Fails if a
    /// required flag is missing.
    pub fn acls(&self) -> Result<Vec<Acl>, String> {
        let scope = &self.scope;
        let resources = self.scope.resources();
        let is_role = self.producer || self.consumer;
        for (is_missing, what) in [
            (scope.principal.is_empty(), "a --principal"),
            (!is_role && self.operation.is_empty(), "an --operation, --producer or --consumer"),
            (resources.is_empty(), "a --topic, a --group, a --transactional-id or --cluster"),
            (is_role && scope.topic.is_empty(), "a --topic"),
            (self.consumer && scope.group.is_empty(), "the consumer's --group"),
        ] {
            if is_missing {
                return Err(format!("name {what}"));
            }
        }
        let permission = if self.deny { Permission::Deny } else { Permission::Allow };
        let mut acls = BTreeSet::new();
        for (resource_type, pattern_type, name) in resources {
            for operation in self.operations_on(resource_type)? {
                for principal in &scope.principal {
                    acls.extend(self.host.iter().map(|host| {
                        let name = name.to_owned();
                        let principal = principal.clone();
                        let host = host.clone();
                        Acl { resource_type, pattern_type, name, principal, host, operation, permission }
                    }));
                }
            }
        }
        Ok(acls.into_iter().collect())
    }

    /// Returns the operations that the flags grant or deny on a resource of this type, with `--producer` and
    /// `--consumer` expanded.
    fn operations_on(&self, kind: ResourceType) -> Result<Vec<Operation>, String> {
        let (flag, possible) = traits(kind);
        if let Some(&odd) = self.operation.iter().find(|operation| !possible.contains(operation)) {
            return Err(format!(
                "{} is no operation on a {flag}, which has {}",
                spelt(&[odd]),
                spelt(possible)
            ));
        }
        let (to_produce, to_consume): (&[_], &[_]) = match kind {
            Topic => (&[Write, Describe, Create], &[Read, Describe]),
            Group => (&[], &[Read]),
            TransactionalId => (&[Write, Describe], &[]),
            _ => (&[], &[]),
        };
        let mut operations = self.operation.clone();
        operations.extend(to_produce.iter().filter(|_| self.producer));
        operations.extend(to_consume.iter().filter(|_| self.consumer));
        if operations.is_empty() {
            let role = if self.producer { "--producer" } else { "--consumer" };
            return Err(format!("{role} grants nothing on a {flag}"));
        }
        Ok(operations)
    }
}
