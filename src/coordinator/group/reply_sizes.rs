//! Estimates the memory that a response about groups will take, so that the request can reserve it beforehand.

use super::{Coordinator, Membership};
use crate::protocol::wire::OffsetFetchGroup;

/// A response holds the group's data twice: once as a structure and once encoded.
const COPIES: usize = 2;
/// The size of a group in a ListGroups response, apart from its id and protocol type.
const LISTED_BYTES: usize = 192;
/// The size of an offset in an OffsetFetch response, apart from its metadata.
const OFFSET_BYTES: usize = 128;

impl Coordinator {
    /// Returns the memory for a response that lists every group.
    pub fn list_bytes(&self) -> usize {
        let texts = self.groups.iter().map(|(id, group)| match &group.membership {
            Membership::Classic(classic) => id.len() + classic.protocol_type.len(),
            Membership::Consumer(_) | Membership::Share(_) => id.len(),
        });
        texts.map(|bytes| LISTED_BYTES + COPIES * bytes).sum()
    }

    /// Returns the memory for a response that describes one group.
    pub fn description_bytes(&self, id: &str) -> usize {
        self.groups
            .get(id)
            .map_or(0, |group| COPIES * group.membership_bytes)
    }

    /// Returns the memory for one group's part of an OffsetFetch response.
    pub fn offsets_bytes(&self, wanted: &OffsetFetchGroup, max_metadata_bytes: usize) -> usize {
        let all_bytes = self
            .groups
            .get(wanted.group_id.as_str())
            .map_or(0, |group| group.offsets.bytes());
        let Some(topics) = &wanted.topics else {
            return COPIES * all_bytes;
        };
        let partition_count: usize = topics.iter().map(|topic| topic.partition_indexes.len()).sum();
        COPIES * all_bytes.min(partition_count * (OFFSET_BYTES + max_metadata_bytes))
    }

    /// Returns the memory for the largest JoinGroup or SyncGroup response that a member can get without waiting. That
    /// response holds the member's assignment, or for the leader the list of all members. The result is 0 unless the
    /// group is a classic group.
    pub fn member_reply_bytes(&self, id: &str, member_id: &str, instance_id: Option<&str>) -> usize {
        let Some(group) = self.groups.get(id) else {
            return 0;
        };
        let Membership::Classic(classic) = &group.membership else {
            return 0;
        };
        COPIES * classic.reply_bytes(member_id, instance_id, group.membership_bytes)
    }
}
