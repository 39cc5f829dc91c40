//! How much memory a reply about groups will take, so that its request can be charged before it is built.

use super::{Coordinator, Membership};
use crate::protocol::wire::OffsetFetchGroup;

/// What a group holds is once in the reply, and once in its encoding.
const COPIES: usize = 2;
/// A group in a list, apart from its id and protocol type.
const LISTED_BYTES: usize = 192;
/// An offset in a reply, apart from its metadata.
const OFFSET_BYTES: usize = 128;

impl Coordinator {
    pub fn list_bytes(&self) -> usize {
        let texts = self.groups.iter().map(|(id, group)| match &group.membership {
            Membership::Classic(classic) => id.len() + classic.protocol_type.len(),
            Membership::Consumer(_) => id.len(),
        });
        texts.map(|bytes| LISTED_BYTES + COPIES * bytes).sum()
    }

    pub fn description_bytes(&self, id: &str) -> usize {
        self.groups.get(id).map_or(0, |group| COPIES * group.membership_bytes)
    }

    pub fn offsets_bytes(&self, wanted: &OffsetFetchGroup, max_metadata_bytes: usize) -> usize {
        let all_bytes = self.groups.get(wanted.group_id.as_str()).map_or(0, |group| group.offsets.bytes());
        let named =
            wanted.topics.as_ref().map(|topics| topics.iter().map(|it| it.partition_indexes.len()).sum());
        COPIES
            * named
                .map_or(all_bytes, |count: usize| all_bytes.min(count * (OFFSET_BYTES + max_metadata_bytes)))
    }

    /// The most that a member's join or sync is answered with at once: its assignment, or as the leader all members.
    pub fn member_reply_bytes(&self, id: &str, member_id: &str, instance_id: Option<&str>) -> usize {
        let Some(group) = self.groups.get(id) else { return 0 };
        let Membership::Classic(classic) = &group.membership else { return 0 };
        COPIES * classic.reply_bytes(member_id, instance_id, group.membership_bytes)
    }
}
