//! Reads the audit trail.

use super::{Cluster, Result, check};
use crate::broker::api::DescribeAuditRequest;
use crate::metadata::audit::{AuditEntry, Filter};
use crate::protocol::wire::ErrorCode;

/// The newest entries of the audit trail that match a filter.
#[derive(Default)]
pub struct AuditEntries {
    /// The entries, oldest first.
    pub entries: Vec<AuditEntry>,
    /// Whether older entries match too.
    pub has_more: bool,
    /// The number of entries, matching or not, that the trail has dropped for lack of room.
    pub dropped_count: u64,
}

impl Cluster {
    /// Returns up to `limit` entries. They come from the controller's node, which is the first to have a new one.
    pub fn audit_entries(&mut self, filter: Filter, limit: u32) -> Result<AuditEntries> {
        let broker = self.controller()?;
        let mut request = DescribeAuditRequest {
            filter,
            max_entries: limit,
            ..Default::default()
        };
        let mut found = AuditEntries::default();
        loop {
            // ApiVersions does not list Raudal's own APIs, so there is no version to negotiate.
            let page = broker.call_at(&request, 0, &[])?;
            let is_denied = page.error_code == ErrorCode::CLUSTER_AUTHORIZATION_FAILED;
            let reason =
                is_denied.then_some("that needs the ACLs Describe and DescribeConfigs on the cluster");
            check(page.error_code, page.error_message.as_deref().or(reason), || {
                "read the audit trail".to_owned()
            })?;
            found.has_more = page.has_more;
            found.dropped_count = page.dropped_count;
            let oldest_id = page.entries.last().map(|entry| entry.id);
            request.max_entries = request.max_entries.saturating_sub(page.entries.len() as u32);
            found.entries.extend(page.entries);
            match oldest_id {
                Some(id) if page.has_more && request.max_entries > 0 => request.before_id = id,
                _ => break,
            }
        }
        found.entries.reverse();
        Ok(found)
    }
}
