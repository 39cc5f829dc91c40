//! Removes expired offsets, the offsets of deleted topics, and empty groups that have no offsets left.

use std::ops::Bound;
use std::sync::Arc;

use super::{Coordinator, Group, Membership, OperationContext};
use crate::coordinator::state_machine::Sweep;

const MINUTE_MS: i64 = 60_000;

impl Coordinator {
    /// Removes the kind of state that the [`Sweep`] selects from the first group whose id follows `after`, and returns
    /// that id. Returns `None` after the last group.
    pub fn sweep(
        &mut self,
        sweep: Sweep<'_>,
        after: Option<&str>,
        context: &mut OperationContext<'_>,
    ) -> Option<Arc<str>> {
        let from = after.map_or(Bound::Unbounded, Bound::Excluded);
        let range = (from, Bound::Unbounded);
        let id = match sweep {
            Sweep::DeletedTopic(name) => self.groups_by_topic.get(name)?.range::<str, _>(range).next()?,
            Sweep::DeletedTopics | Sweep::Expired => self.groups.range::<str, _>(range).next()?.0,
        }
        .clone();
        self.with_group(&id, context, |group, context| {
            let topics = &context.image.topics;
            let of_deleted_topics = group
                .offsets
                .tombstones(|name, value| !value.belongs_to(topics.get(name).map(AsRef::as_ref)));
            for tombstone in of_deleted_topics {
                group.emit(tombstone, context);
            }
            group.share_topics.forget_deleted(context);
            if sweep == Sweep::Expired {
                group.expire(context);
            }
        });
        Some(id)
    }
}

impl Group {
    /// Removes the expired offsets, and then the group itself if it has neither offsets nor members.
    ///
    /// An offset is kept while a member subscribes to its topic. Otherwise it is kept until the expiry time that its
    /// client chose, or else for `offsets.retention.minutes` after its commit. In an empty group, that retention counts
    /// from when the group became empty, if that is later. Nothing is removed while the group has offsets in an open
    /// transaction, or a member whose subscription is unknown. As in Kafka, a share group never expires.
    fn expire(&mut self, context: &mut OperationContext<'_>) {
        // The subscription of a member that is about to join is not known yet, and may need any of the offsets.
        let expects_member =
            matches!(&self.membership, Membership::Classic(classic) if !classic.pending_members.is_empty());
        if expects_member || !self.pending_offsets.is_empty() {
            return;
        }
        let Some(subscribed) = self.subscribed_topics() else {
            return;
        };
        let empty_since_ms = match &self.membership {
            _ if self.has_members() => i64::MIN,
            Membership::Classic(classic) => classic.state_changed_ms,
            Membership::Consumer(consumer) => consumer.epoch_changed_ms,
            Membership::Share(_) => return,
        };
        let retention_ms = context.settings.offsets_retention_minutes * MINUTE_MS;
        let expired = self.offsets.tombstones(|topic, value| {
            let expiry_ms = match value.expire_ms {
                -1 => value.commit_ms.max(empty_since_ms).saturating_add(retention_ms),
                chosen_by_client => chosen_by_client,
            };
            expiry_ms <= context.wall_ms && !subscribed.contains(topic)
        });
        for tombstone in expired {
            self.emit(tombstone, context);
        }
        if self.offsets.is_empty() && !self.has_members() {
            self.clear_membership(context);
        }
    }
}
