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

/// Each flag that takes a name may be repeated.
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
    let found = Operation::ALL
        .iter()
        .find(|operation| letters(operation.name()) == letters(text));
    found
        .copied()
        .ok_or_else(|| format!("expected one of {}", operation_names(Operation::ALL)))
}

/// Lists operations as they are written on the command line.
fn operation_names(operations: &[Operation]) -> String {
    joined(operations, ", ").to_ascii_lowercase().replace('_', "-")
}

/// Returns the flag that names a resource of this type.
fn flag_of(kind: ResourceType) -> &'static str {
    match kind {
        Topic => "--topic",
        Group => "--group",
        TransactionalId => "--transactional-id",
        _ => "--cluster",
    }
}

/// One resource, or one prefix of resources, that the flags name.
struct ResourcePattern<'a> {
    resource_type: ResourceType,
    pattern_type: PatternType,
    name: &'a str,
}

impl Scope {
    /// Returns whether the flags name no principal and no resource.
    pub fn is_everything(&self) -> bool {
        self.principal.is_empty() && self.resources().is_empty()
    }

    fn resources(&self) -> Vec<ResourcePattern<'_>> {
        let pattern_type = if self.prefixed {
            PatternType::Prefixed
        } else {
            PatternType::Literal
        };
        let named = [
            (Topic, &self.topic),
            (Group, &self.group),
            (TransactionalId, &self.transactional_id),
        ];
        let mut resources = Vec::new();
        for (resource_type, names) in named {
            resources.extend(names.iter().map(|name| ResourcePattern {
                resource_type,
                pattern_type,
                name,
            }));
        }
        if self.cluster {
            let pattern_type = PatternType::Literal;
            resources.push(ResourcePattern {
                resource_type: Cluster,
                pattern_type,
                name: CLUSTER_NAME,
            });
        }
        resources
    }

    /// Returns one filter for each combination of a principal and a resource. If the flags name no principal, the
    /// filters match any principal, and likewise for resources.
    ///
    /// `literal_pattern_type` is the filter's pattern type for a name that is not a prefix. With `MATCH`, the
    /// filter also finds the wildcard and prefixed ACLs that cover the name.
    pub fn filters(&self, literal_pattern_type: i8) -> Vec<AclFilter> {
        let by_resource = self.resources().into_iter().map(|resource| AclFilter {
            resource_type_filter: resource.resource_type.code(),
            resource_name_filter: Some(resource.name.to_owned()),
            pattern_type_filter: if resource.pattern_type == PatternType::Literal {
                literal_pattern_type
            } else {
                resource.pattern_type.code()
            },
            ..EVERY_ACL
        });
        let mut filters: Vec<_> = by_resource.collect();
        if filters.is_empty() {
            let prefixed = AclFilter {
                pattern_type_filter: PatternType::Prefixed.code(),
                ..EVERY_ACL
            };
            filters.push(if self.prefixed { prefixed } else { EVERY_ACL });
        }
        if self.principal.is_empty() {
            return filters;
        }
        let mut by_principal = Vec::new();
        for principal in &self.principal {
            for filter in &filters {
                by_principal.push(AclFilter {
                    principal_filter: Some(principal.clone()),
                    ..filter.clone()
                });
            }
        }
        by_principal
    }
}

impl Grants {
    /// Returns one ACL for each combination of a principal, a host, a resource and an operation. Fails if a required
    /// flag is missing, or if an operation does not apply to one of the resources.
    pub fn acls(&self) -> Result<Vec<Acl>, String> {
        let scope = &self.scope;
        let resources = self.scope.resources();
        let is_role = self.producer || self.consumer;
        for (is_missing, what) in [
            (scope.principal.is_empty(), "a --principal"),
            (
                !is_role && self.operation.is_empty(),
                "an --operation, --producer or --consumer",
            ),
            (
                resources.is_empty(),
                "a --topic, a --group, a --transactional-id or --cluster",
            ),
            (is_role && scope.topic.is_empty(), "a --topic"),
            (self.consumer && scope.group.is_empty(), "the consumer's --group"),
        ] {
            if is_missing {
                return Err(format!("name {what}"));
            }
        }
        let permission = if self.deny {
            Permission::Deny
        } else {
            Permission::Allow
        };
        let mut acls = BTreeSet::new();
        for ResourcePattern {
            resource_type,
            pattern_type,
            name,
        } in resources
        {
            for operation in self.operations_on(resource_type)? {
                for principal in &scope.principal {
                    acls.extend(self.host.iter().map(|host| {
                        let name = name.to_owned();
                        let principal = principal.clone();
                        let host = host.clone();
                        Acl {
                            resource_type,
                            pattern_type,
                            name,
                            principal,
                            host,
                            operation,
                            permission,
                        }
                    }));
                }
            }
        }
        Ok(acls.into_iter().collect())
    }

    /// Returns the operations that the flags grant or deny on a resource of this type, with `--producer` and
    /// `--consumer` expanded.
    fn operations_on(&self, kind: ResourceType) -> Result<Vec<Operation>, String> {
        let flag = flag_of(kind);
        let valid = &[&[All], kind.operations()].concat();
        if let Some(&invalid) = self.operation.iter().find(|operation| !valid.contains(operation)) {
            return Err(format!(
                "{} is no operation on a {flag}, which has {}",
                operation_names(&[invalid]),
                operation_names(valid)
            ));
        }
        let (to_produce, to_consume): (&[_], &[_]) = match kind {
            Topic => (&[Write, Describe, Create], &[Read, Describe]),
            Group => (&[], &[Read]),
            TransactionalId => (&[Write, Describe], &[]),
            _ => (&[], &[]),
        };
        let mut operations = self.operation.clone();
        if self.producer {
            operations.extend(to_produce);
        }
        if self.consumer {
            operations.extend(to_consume);
        }
        if operations.is_empty() {
            let role = if self.producer { "--producer" } else { "--consumer" };
            return Err(format!("{role} grants nothing on a {flag}"));
        }
        Ok(operations)
    }
}
