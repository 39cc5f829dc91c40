//! ACLs as the admin APIs spell them: checking a new one, and finding those that a filter selects.

use super::*;
use crate::protocol::wire::{AclFilter, ApiError, ErrorCode, NewAcl};

/// In a filter, every value of a field.
pub const ANY: i8 = 1;
/// As a filter's pattern type, every pattern that covers the name.
pub const MATCH: i8 = 2;

fn refuse(reason: String) -> ApiError {
    ErrorCode::INVALID_REQUEST.because(reason)
}

fn known<T>(code: i8, from_code: fn(i8) -> Option<T>, what: &str) -> Result<T, ApiError> {
    from_code(code).ok_or_else(|| refuse(format!("{code} is not the code of {what}")))
}

impl Acl {
    /// Checks only the codes.
    pub fn from_wire(acl: NewAcl) -> Result<Self, ApiError> {
        Ok(Self {
            resource_type: known(acl.resource_type, ResourceType::from_code, "a resource type")?,
            pattern_type: known(acl.resource_pattern_type, PatternType::from_code, "a pattern type")?,
            name: acl.resource_name,
            principal: acl.principal,
            host: acl.host,
            operation: known(acl.operation, Operation::from_code, "an operation")?,
            permission: known(acl.permission_type, Permission::from_code, "a permission")?,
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

    /// Whether it may be stored.
    pub fn check(&self) -> Result<(), ApiError> {
        for (what, text, most) in [
            ("resource name", &self.name, MAX_ACL_NAME_BYTES),
            ("principal", &self.principal, MAX_ACL_NAME_BYTES),
            ("host", &self.host, MAX_ACL_HOST_BYTES),
        ] {
            if !(1..=most).contains(&text.len()) {
                return Err(refuse(format!("the {what} of an ACL must have from 1 to {most} bytes")));
            }
        }
        if self.resource_type == ResourceType::Cluster && self.name != CLUSTER_NAME {
            Err(refuse(format!("the cluster's resource name is {CLUSTER_NAME}, not '{}'", self.name)))
        } else if !self.principal.contains(':') {
            Err(refuse(format!("the principal '{0}' lacks its type, as in 'User:{0}'", self.principal)))
        } else if self.host.contains('/') && Hosts::parse(&self.host).is_none() {
            Err(refuse(format!("the host '{}' is not a CIDR range such as 10.0.0.0/8", self.host)))
        } else {
            Ok(())
        }
    }
}

/// A filter whose codes are all known.
pub struct Filter<'a>(&'a AclFilter);

impl<'a> Filter<'a> {
    pub fn new(filter: &'a AclFilter) -> Result<Self, ApiError> {
        fn any_or_known<T>(code: i8, from_code: fn(i8) -> Option<T>, what: &str) -> Result<(), ApiError> {
            if code == ANY { Ok(()) } else { known(code, from_code, what).map(drop) }
        }
        any_or_known(filter.resource_type_filter, ResourceType::from_code, "a resource type")?;
        if filter.pattern_type_filter != MATCH {
            any_or_known(filter.pattern_type_filter, PatternType::from_code, "a pattern type")?;
        }
        any_or_known(filter.operation, Operation::from_code, "an operation")?;
        any_or_known(filter.permission_type, Permission::from_code, "a permission")?;
        Ok(Self(filter))
    }

    /// The ACLs of the patterns that the filter selects, in order. [`Self::passes`] sifts them.
    pub fn candidates<'b>(&self, acls: &'b Acls) -> impl Iterator<Item = &'b Acl> + use<'b> {
        let AclFilter { resource_type_filter: kinds, pattern_type_filter: pattern_types, .. } = *self.0;
        let mut found: Vec<&Rules> = Vec::new();
        for (&(kind, pattern_type), by_name) in &acls.patterns {
            if ![ANY, kind.code()].contains(&kinds)
                || ![ANY, MATCH, pattern_type.code()].contains(&pattern_types)
            {
                continue;
            }
            match (self.0.resource_name_filter.as_deref(), pattern_types, pattern_type) {
                (None, ..) => found.extend(by_name.values().map(|rules| &**rules)),
                (Some(name), MATCH, PatternType::Prefixed) => found.extend(acls.prefixes(kind, name)),
                (Some(name), MATCH, PatternType::Literal) if name != WILDCARD => {
                    found.extend([WILDCARD, name].into_iter().filter_map(|name| acls.literal(kind, name)));
                }
                (Some(name), ..) => found.extend(by_name.get(name).map(|rules| &**rules)),
            }
        }
        found.into_iter().flat_map(|rules| &rules.0).map(|rule| &rule.acl)
    }

    /// Principals and hosts are compared as text: a wildcard in either selects only itself.
    pub fn passes(&self, candidate: &Acl) -> bool {
        let filter = self.0;
        filter.principal_filter.as_ref().is_none_or(|principal| *principal == candidate.principal)
            && filter.host_filter.as_ref().is_none_or(|host| *host == candidate.host)
            && [ANY, candidate.operation.code()].contains(&filter.operation)
            && [ANY, candidate.permission.code()].contains(&filter.permission_type)
    }
}
