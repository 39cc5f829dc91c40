//! Decides CreateAcls and DeleteAcls.

use super::{Operation, Proposal};
use crate::metadata::{AclCreation, AclDeletion};
use crate::protocol::wire::{
    AclFilter, ApiError, CreateAclsRequest, CreateAclsResponse, CreatedAcl, DeleteAclsRequest,
    DeleteAclsResponse, DeletedAcl, DeletedAcls, ErrorCode,
};
use crate::security::acl::{Acl, Acls, Filter, MAX_ACLS};

/// The most ACLs that one request may create or delete, as in Kafka. The limit bounds the size of an entry of the
/// metadata log.
const MAX_CHANGES: usize = 10_000;
/// Once the filters of one request have examined this many ACLs, its remaining filters are refused. The limit bounds
/// how long the request occupies the controller.
const MAX_EXAMINED: usize = 20 * MAX_ACLS;

impl Operation for CreateAclsRequest {
    type Reply = CreateAclsResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> CreateAclsResponse {
        let is_too_long = self.creations.len() > MAX_CHANGES;
        let results = self.creations.into_iter().map(|acl| {
            let error = match is_too_long {
                true => Some(
                    ErrorCode::POLICY_VIOLATION
                        .because(format!("a request creates at most {MAX_CHANGES} ACLs")),
                ),
                false => Acl::from_wire(acl).and_then(|acl| add(acl, proposal)).err(),
            };
            let (error_code, error_message) = ApiError::parts(error);
            CreatedAcl {
                error_code,
                error_message,
            }
        });
        CreateAclsResponse {
            throttle_time_ms: 0,
            results: results.collect(),
        }
    }
}

/// Adds one ACL, unless it exists already.
pub(super) fn add(acl: Acl, proposal: &mut Proposal<'_>) -> Result<(), ApiError> {
    acl.check()?;
    if !proposal.draft.acls.contains(&acl) {
        if proposal.draft.acls.len() >= MAX_ACLS {
            return Err(
                ErrorCode::POLICY_VIOLATION.because(format!("a cluster holds at most {MAX_ACLS} ACLs"))
            );
        }
        proposal.add(AclCreation { acl });
    }
    Ok(())
}

impl Operation for DeleteAclsRequest {
    type Reply = DeleteAclsResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> DeleteAclsResponse {
        // Every filter is matched against the ACLs as they were before the request. So two filters may report the same
        // ACL.
        let before = proposal.draft.acls.clone();
        let mut search = AclSearch {
            acls: &before,
            examined: 0,
            matched: 0,
        };
        let filter_results = self.filters.iter().map(|filter| match search.select(filter) {
            Ok(acls) => {
                let matching_acls = acls.into_iter().map(|acl| delete(acl, proposal)).collect();
                DeletedAcls {
                    matching_acls,
                    ..Default::default()
                }
            }
            Err(error) => DeletedAcls {
                error_code: error.code,
                error_message: Some(error.reason),
                matching_acls: vec![],
            },
        });
        DeleteAclsResponse {
            throttle_time_ms: 0,
            filter_results: filter_results.collect(),
        }
    }
}

/// Matches the filters of one request, and enforces the limits on their total work and their total matches.
struct AclSearch<'a> {
    acls: &'a Acls,
    examined: usize,
    matched: usize,
}

impl<'a> AclSearch<'a> {
    /// Returns the ACLs that `filter` matches.
    fn select(&mut self, filter: &AclFilter) -> Result<Vec<&'a Acl>, ApiError> {
        let filter = Filter::new(filter)?;
        if self.examined >= MAX_EXAMINED {
            let reason =
                format!("the filters of a request look at {MAX_EXAMINED} ACLs at most; send fewer at once");
            return Err(ErrorCode::INVALID_REQUEST.because(reason));
        }
        let candidates = filter.candidates(self.acls).inspect(|_| self.examined += 1);
        let selected: Vec<_> = candidates.filter(|acl| filter.matches(acl)).collect();
        if self.matched + selected.len() > MAX_CHANGES {
            let reason = format!("a request deletes at most {MAX_CHANGES} ACLs; narrow the filter");
            return Err(ErrorCode::INVALID_REQUEST.because(reason));
        }
        self.matched += selected.len();
        Ok(selected)
    }
}

/// Deletes one ACL, unless an earlier filter has, and returns its entry for the reply.
fn delete(acl: &Acl, proposal: &mut Proposal<'_>) -> DeletedAcl {
    if proposal.draft.acls.contains(acl) {
        proposal.add(AclDeletion { acl: acl.clone() });
    }
    DeletedAcl {
        error_code: ErrorCode::NONE,
        error_message: None,
        resource_type: acl.resource_type.code(),
        resource_name: acl.name.clone(),
        pattern_type: acl.pattern_type.code(),
        principal: acl.principal.clone(),
        host: acl.host.clone(),
        operation: acl.operation.code(),
        permission_type: acl.permission.code(),
    }
}
