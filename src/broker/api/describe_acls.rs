//! DescribeAcls lists the ACLs that match a filter, grouped by resource pattern.

use super::authorization::check_acls_enabled;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{DescribeAclsRequest, DescribeAclsResponse, DescribedAcl, ResourceAcls};
use crate::runtime::env::Env;
use crate::security::acl::{Acl, Filter};

/// The memory charge for one ACL in the response, apart from its resource name and principal.
const ACL_BYTES: usize = 256;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DescribeAclsRequest,
    context: &RequestContext<'_, E>,
) -> Result<DescribeAclsResponse, CloseReason> {
    let filter = match check_acls_enabled(shard).and_then(|()| Filter::new(&request)) {
        Ok(filter) => filter,
        Err(error) => {
            let error_code = error.code;
            let error_message = Some(error.reason);
            return Ok(DescribeAclsResponse {
                error_code,
                error_message,
                ..Default::default()
            });
        }
    };
    let acls = shard.metadata.published_image().acls.clone();
    let matching = || filter.candidates(&acls).filter(|acl| filter.matches(acl));
    // Each string is held twice: in the response and in its encoding.
    let response_bytes = matching()
        .map(|acl| ACL_BYTES + 2 * (acl.name.len() + acl.principal.len()))
        .sum();
    context.charge_memory(response_bytes).await?;
    let selected: Vec<_> = matching().collect();
    let mut resources = Vec::new();
    for pattern in selected.chunk_by(|a, b| have_same_pattern(a, b)) {
        resources.push(describe(pattern));
        E::yield_if_needed().await;
    }
    Ok(DescribeAclsResponse {
        resources,
        ..Default::default()
    })
}

fn have_same_pattern(a: &Acl, b: &Acl) -> bool {
    a.resource_type == b.resource_type && a.pattern_type == b.pattern_type && a.name == b.name
}

/// Returns the response entry for one or more ACLs that have the same resource pattern.
fn describe(pattern: &[&Acl]) -> ResourceAcls {
    let acls = pattern.iter().map(|acl| DescribedAcl {
        principal: acl.principal.clone(),
        host: acl.host.clone(),
        operation: acl.operation.code(),
        permission_type: acl.permission.code(),
    });
    ResourceAcls {
        resource_type: pattern[0].resource_type.code(),
        resource_name: pattern[0].name.clone(),
        pattern_type: pattern[0].pattern_type.code(),
        acls: acls.collect(),
    }
}
