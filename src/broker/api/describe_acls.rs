//! DescribeAcls: the ACLs that a filter selects, by pattern.

use super::{Close, check_acls_are_on};
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{DescribeAclsRequest, DescribeAclsResponse, DescribedAcl, ResourceAcls};
use crate::runtime::env::Env;
use crate::security::acl::{Acl, Filter};

/// What an ACL takes in the reply, apart from its name and principal.
const ACL_BYTES: usize = 256;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: DescribeAclsRequest,
    call: &Call<'_, E>,
) -> Result<DescribeAclsResponse, Close> {
    let filter = match check_acls_are_on(shard).and_then(|()| Filter::new(&request)) {
        Ok(filter) => filter,
        Err(error) => {
            let error_code = error.code;
            let error_message = Some(error.reason);
            return Ok(DescribeAclsResponse { error_code, error_message, ..Default::default() });
        }
    };
    let acls = shard.metadata.published_image().acls.clone();
    let selected = filter.candidates(&acls).filter(|acl| filter.matches(acl));
    call.make_room(selected.map(|acl| ACL_BYTES + 2 * (acl.name.len() + acl.principal.len())).sum()).await?;
    let selected: Vec<_> = filter.candidates(&acls).filter(|acl| filter.matches(acl)).collect();
    let mut resources = Vec::new();
    for pattern in selected.chunk_by(|a, b| {
        (a.resource_type, a.pattern_type, &a.name) == (b.resource_type, b.pattern_type, &b.name)
    }) {
        resources.push(describe(pattern));
        E::yield_if_needed().await;
    }
    Ok(DescribeAclsResponse { resources, ..Default::default() })
}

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
