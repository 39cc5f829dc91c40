//! Lists, describes and deletes groups.

use super::share::SHARE;
use super::{Coordinator, Group, Membership, OperationContext};
use crate::metadata::Image;
use crate::protocol::wire::consumer_protocol::PROTOCOL_TYPE;
use crate::protocol::wire::{
    ApiError, DescribedConsumerGroup, DescribedGroup, DescribedShareGroup, ErrorCode, ListedGroup,
};

/// Returns a `GROUP_ID_NOT_FOUND` error with `reason` as its message.
fn not_found(reason: &str) -> ApiError {
    ErrorCode::GROUP_ID_NOT_FOUND.because(reason)
}

impl Coordinator {
    /// Returns an entry for each group, for ListGroups.
    pub fn list(&self) -> impl Iterator<Item = ListedGroup> {
        self.existing_groups().map(|(id, group)| {
            let (protocol_type, state, group_type) = match &group.membership {
                Membership::Classic(classic) => {
                    (classic.protocol_type.as_str(), classic.state.name(), "classic")
                }
                Membership::Consumer(consumer) => (PROTOCOL_TYPE, consumer.state_name(), "consumer"),
                Membership::Share(share) => (SHARE, share.state_name(), SHARE),
            };
            ListedGroup {
                group_id: id.to_string(),
                protocol_type: protocol_type.to_owned(),
                group_state: state.to_owned(),
                group_type: group_type.to_owned(),
            }
        })
    }

    fn membership(&self, id: &str) -> Result<&Membership, ApiError> {
        self.groups
            .get(id)
            .filter(|group| !group.is_blank())
            .map(|group| &group.membership)
            .ok_or_else(|| not_found("there is no such group"))
    }

    pub fn has_members(&self, id: &str) -> bool {
        self.groups.get(id).is_some_and(Group::has_members)
    }

    /// Describes a classic group, for DescribeGroups.
    pub fn describe_classic(&self, id: &str) -> Result<DescribedGroup, ApiError> {
        match self.membership(id)? {
            Membership::Classic(classic) => Ok(classic.describe()),
            _ => Err(not_found("the group is not a classic group")),
        }
    }

    /// Describes a consumer-protocol group, for ConsumerGroupDescribe.
    pub fn describe_consumer(&self, id: &str, image: &Image) -> Result<DescribedConsumerGroup, ApiError> {
        match self.membership(id)? {
            Membership::Consumer(consumer) => Ok(consumer.describe(image)),
            _ => Err(not_found("the group is not a consumer group")),
        }
    }

    /// Describes a share group, for ShareGroupDescribe.
    pub fn describe_share(&self, id: &str, image: &Image) -> Result<DescribedShareGroup, ApiError> {
        match self.membership(id)? {
            Membership::Share(share) => Ok(share.describe(image)),
            _ => Err(not_found("the group is not a share group")),
        }
    }

    /// Deletes a group with its offsets, for DeleteGroups. The group must have no members and no pending offsets.
    pub fn delete_group(&mut self, id: &str, context: &mut OperationContext<'_>) -> Result<(), ErrorCode> {
        self.change_members(id, context, Group::delete)
    }
}

impl Group {
    pub(super) fn check_deletable(&self) -> Result<(), ErrorCode> {
        if self.is_blank() {
            return Err(ErrorCode::GROUP_ID_NOT_FOUND);
        }
        if self.has_members() || !self.pending_offsets.is_empty() {
            return Err(ErrorCode::NON_EMPTY_GROUP);
        }
        Ok(())
    }

    fn delete(&mut self, context: &mut OperationContext<'_>) -> Result<(), ErrorCode> {
        self.check_deletable()?;
        for tombstone in self.offsets.tombstones(|_, _| true) {
            self.emit(tombstone, context);
        }
        for id in self.share_topics.ids() {
            self.share_topics.delete(id, context);
        }
        self.share_topics.request_sync(context);
        self.clear_membership(context);
        Ok(())
    }
}
