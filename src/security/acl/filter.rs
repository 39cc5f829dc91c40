//! ACLs in the form that the admin APIs use: validating a new ACL, and finding the ACLs that a filter matches.

use super::*;
use crate::protocol::wire::{AclFilter, ApiError, ErrorCode, NewAcl};

/// The code that matches every value of a field in a filter.
pub const ANY: i8 = 1;
/// The pattern type in a filter that matches every pattern which covers the filter's name: the literal one, the
/// wildcard and the prefixes.
pub const MATCH: i8 = 2;

fn refuse(reason: String) -> ApiError {
    ErrorCode::INVALID_REQUEST.because(reason)
}

/// Converts a code from a request. `what` names the kind of code in the error.
fn parse_code<T>(code: i8, from_code: fn(i8) -> Option<T>, what: &str) -> Result<T, ApiError> {
    from_code(code).ok_or_else(|| refuse(format!("{code} is not the code of {what}")))
}

impl Acl {
    /// Converts an ACL from a request. This checks only the codes, and [`Self::check`] checks the rest.
    pub fn from_wire(acl: NewAcl) -> Result<Self, ApiError> {
        Ok(Self {
            resource_type: parse_code(acl.resource_type, ResourceType::from_code, "a resource type")?,
            pattern_type: parse_code(
                acl.resource_pattern_type,
                PatternType::from_code,
                "a pattern type",
            )?,
            name: acl.resource_name,
            principal: acl.principal,
            host: acl.host,
            operation: parse_code(acl.operation, Operation::from_code, "an operation")?,
            permission: parse_code(acl.permission_type, Permission::from_code, "a permission")?,
        })
    }

    pub fn to_wire(&self) -> NewAcl {
        NewAcl {
            resource_type: self.resource_type.code(),
            resource_name: self.name.clone(),
            resource_pattern_type: self.pattern_type.code(),
            principal: self.principal.clone(),
            host: self.host.clone(),
            operation: self.operation.code(),
            permission_type: self.permission.code(),
        }
    }

    /// Checks that the ACL is valid, and may be stored.
    pub fn check(&self) -> Result<(), ApiError> {
        for (what, text, max_bytes) in [
            ("resource name", &self.name, MAX_ACL_NAME_BYTES),
            ("principal", &self.principal, MAX_ACL_NAME_BYTES),
            ("host", &self.host, MAX_ACL_HOST_BYTES),
        ] {
            if !(1..=max_bytes).contains(&text.len()) {
                return Err(refuse(format!(
                    "the {what} of an ACL must have from 1 to {max_bytes} bytes"
                )));
            }
        }
        if self.resource_type == ResourceType::Cluster && self.name != CLUSTER_NAME {
            Err(refuse(format!(
                "the cluster's resource name is {CLUSTER_NAME}, not '{}'",
                self.name
            )))
        } else if !self.principal.contains(':') {
            Err(refuse(format!(
                "the principal '{0}' lacks its type, as in 'User:{0}'",
                self.principal
            )))
        } else if self.host.contains('/') && Hosts::parse(&self.host).is_none() {
            Err(refuse(format!(
                "the host '{}' is not a CIDR range such as 10.0.0.0/8",
                self.host
            )))
        } else {
            Ok(())
        }
    }
}

/// A filter from a request, whose codes have been checked.
pub struct Filter<'a>(&'a AclFilter);

impl<'a> Filter<'a> {
    pub fn new(filter: &'a AclFilter) -> Result<Self, ApiError> {
        fn check_code_or_any<T>(
            code: i8,
            from_code: fn(i8) -> Option<T>,
            what: &str,
        ) -> Result<(), ApiError> {
            if code == ANY {
                Ok(())
            } else {
                parse_code(code, from_code, what).map(drop)
            }
        }
        check_code_or_any(
            filter.resource_type_filter,
            ResourceType::from_code,
            "a resource type",
        )?;
        if filter.pattern_type_filter != MATCH {
            check_code_or_any(
                filter.pattern_type_filter,
                PatternType::from_code,
                "a pattern type",
            )?;
        }
        check_code_or_any(filter.operation, Operation::from_code, "an operation")?;
        check_code_or_any(filter.permission_type, Permission::from_code, "a permission")?;
        Ok(Self(filter))
    }

    /// Returns the ACLs whose resource pattern matches the filter, in sorted order. The caller must test each one with
    /// `matches`.
    pub fn candidates<'b>(&self, acls: &'b Acls) -> impl Iterator<Item = &'b Acl> + use<'b> {
        let AclFilter {
            resource_type_filter: resource_types,
            pattern_type_filter: pattern_types,
            ..
        } = *self.0;
        let mut found: Vec<&Rules> = Vec::new();
        for (&(resource_type, pattern_type), by_name) in &acls.patterns {
            if ![ANY, resource_type.code()].contains(&resource_types)
                || ![ANY, MATCH, pattern_type.code()].contains(&pattern_types)
            {
                continue;
            }
            match (
                self.0.resource_name_filter.as_deref(),
                pattern_types,
                pattern_type,
            ) {
                (None, ..) => found.extend(by_name.values().map(|rules| &**rules)),
                (Some(name), MATCH, PatternType::Prefixed) => {
                    found.extend(acls.prefixes(resource_type, name))
                }
                (Some(name), MATCH, PatternType::Literal) if name != WILDCARD => {
                    found.extend(
                        [WILDCARD, name]
                            .into_iter()
                            .filter_map(|name| acls.literal(resource_type, name)),
                    );
                }
                (Some(name), ..) => found.extend(by_name.get(name).map(|rules| &**rules)),
            }
        }
        found.into_iter().flat_map(|rules| &rules.0).map(|rule| &rule.acl)
    }

    /// Returns whether a candidate's principal, host, operation and permission match the filter. Principals and hosts
    /// are compared as text, so a wildcard in the filter matches only an ACL with that same wildcard.
    pub fn matches(&self, candidate: &Acl) -> bool {
        let filter = self.0;
        filter
            .principal_filter
            .as_ref()
            .is_none_or(|principal| *principal == candidate.principal)
            && filter
                .host_filter
                .as_ref()
                .is_none_or(|host| *host == candidate.host)
            && [ANY, candidate.operation.code()].contains(&filter.operation)
            && [ANY, candidate.permission.code()].contains(&filter.permission_type)
    }
}
