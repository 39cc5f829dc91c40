//! DescribeAudit, an API of Raudal's own, returns a page of the audit trail as this node has it.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::metadata::audit::{AuditEntry, Filter};
use crate::protocol::wire::{ErrorCode, api, structs};
use crate::runtime::env::Env;

/// A page ends with the entry that takes it to this size.
const PAGE_BYTES: usize = 512 << 10;
const MAX_FILTER_VALUES: usize = 100;

api!(
    DescribeAudit = 20_010, DescribeAuditRequest => DescribeAuditResponse,
    versions 0..=0, flexible 0, unthrottled
);
structs! {
    DescribeAuditRequest {
        filter: Filter,
        /// Only entries with a lower id are returned.
        before_id: u64 = u64::MAX,
        max_entries: u32 = u32::MAX,
    }
    DescribeAuditResponse {
        error_code: ErrorCode,
        error_message: Option<String>,
        /// The newest entries that match, newest first.
        entries: Vec<AuditEntry>,
        /// Whether older entries match too.
        has_more: bool,
        /// The number of entries, matching or not, that the trail has dropped for lack of room.
        dropped_count: u64,
    }
}

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DescribeAuditRequest,
    context: &RequestContext<'_, E>,
) -> Result<DescribeAuditResponse, CloseReason> {
    let mut response = DescribeAuditResponse::default();
    if request.filter.value_count() > MAX_FILTER_VALUES {
        response.error_code = ErrorCode::INVALID_REQUEST;
        response.error_message = Some(format!("a filter may have at most {MAX_FILTER_VALUES} values"));
        return Ok(response);
    }
    let trail = shard.metadata.published_image().audit.clone();
    response.dropped_count = trail.dropped_count();
    let mut size_bytes = 0;
    for entry in trail.entries(..request.before_id).rev() {
        if request.filter.matches(entry) {
            if size_bytes >= PAGE_BYTES || response.entries.len() >= request.max_entries as usize {
                response.has_more = true;
                break;
            }
            size_bytes += entry.size_bytes();
            // The entry is held both in the response and in the response's encoding.
            context.charge_memory(2 * entry.size_bytes()).await?;
            response.entries.push(entry.clone());
        }
        E::yield_if_needed().await;
    }
    Ok(response)
}
