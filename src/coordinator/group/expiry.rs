//! Removes the offsets that have expired or lost their topic, and the groups that then hold nothing.

use std::ops::Bound;
use std::sync::Arc;

use super::{Coordinator, Group, Membership, Turn};
use crate::coordinator::state_machine::Sweep;

const MINUTE_MS: i64 = 60_000;

impl Coordinator {
    /// Sweeps the group that follows `after`, and returns its id if there was one.
    pub fn sweep(&mut self, sweep: Sweep, after: Option<&str>, turn: &mut Turn<'_>) -> Option<Arc<str>> {
        let from = after.map_or(Bound::Unbounded, Bound::Excluded);
        let id = self.groups.range::<str, _>((from, Bound::Unbounded)).next()?.0.clone();
        self.with_group(&id, turn, |group, turn| {
            let topics = &turn.image.topics;
            let orphans =
                group.offsets.tombstones(|name, value| !value.is_for(topics.get(name).map(AsRef::as_ref)));
            orphans.into_iter().for_each(|tombstone| group.emit(tombstone, turn));
            if sweep == Sweep::Expired {
                group.expire(turn);
            }
        });
        Some(id)
    }
}

impl Group {
    /// An offset lasts while a member reads its topic. After that it is kept for the retention time,
    /// which counts from its commit or from when the group became empty, whichever is later.
    fn expire(&mut self, turn: &mut Turn<'_>) {
        // Nobody knows yet what a member that is about to join will read.
        let is_awaited = matches!(&self.membership, Membership::Classic(it) if !it.pending.is_empty());
        let Some(subscribed) = self.subscribed_topics().filter(|_| !is_awaited && self.pending.is_empty())
        else {
            return;
        };
        let empty_since_ms = match &self.membership {
            _ if self.has_members() => i64::MIN,
            Membership::Classic(classic) => classic.state_ms,
            Membership::Consumer(consumer) => consumer.epoch_ms,
        };
        let retention_ms = turn.settings.offsets_retention_minutes * MINUTE_MS;
        let expired = self.offsets.tombstones(|topic, value| {
            let end_ms = match value.expire_ms {
                -1 => value.commit_ms.max(empty_since_ms).saturating_add(retention_ms),
                chosen => chosen,
            };
            end_ms <= turn.wall_ms && !subscribed.contains(topic)
        });
        expired.into_iter().for_each(|tombstone| self.emit(tombstone, turn));
        if self.offsets.is_empty() && !self.has_members() {
            self.clear_membership(turn);
        }
    }
}
