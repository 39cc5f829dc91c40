//! The group coordinator of one `__consumer_offsets` partition, as a pure state machine.
//!
//! An operation takes a [`Turn`], changes the state, leaves in the turn the records that say so, and
//! returns a reply. That reply holds only once those records are committed. Replaying the records,
//! or what compaction leaves of them, gives the same state again.

mod admin;
mod classic;
mod consumer;
mod context;
mod expiry;
mod group_offsets;
mod membership;
mod migration;
mod offset_import;
mod offsets;
mod pending;
mod record;
mod reply_sizes;
mod state_machine;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use classic::Classic;
use consumer::Consumer;
pub use consumer::check_heartbeat;
pub use context::{Answer, Caller, Effects, Ticket, Turn};
pub use group_offsets::{Allowance, Standing, TopicStanding};
pub use offset_import::Adoption;
use offsets::Offsets;
pub use offsets::{FIRST_OFFSETS_WITH_TOPIC_IDS, refuse_if_all_unknown};
use pending::Pending;
use record::Change;
pub use record::Record;

use crate::protocol::ids::ProducerId;

/// The most that the members of one group may take in memory. It also bounds the group's records.
const MAX_MEMBERSHIP_BYTES: usize = 64 << 20;
/// What a group or a member is taken to cost, apart from its texts and partitions.
const OVERHEAD_BYTES: usize = 512;

enum Membership {
    /// Also what a group has that only commits offsets.
    Classic(Classic),
    Consumer(Consumer),
}

impl Default for Membership {
    fn default() -> Self {
        Self::Classic(Classic::default())
    }
}

#[derive(Default)]
struct Group {
    membership: Membership,
    offsets: Offsets,
    pending: Pending,
    /// No deadline of the group is earlier than this.
    wake: Option<Instant>,
    /// What the membership weighed when it last changed.
    membership_bytes: usize,
    /// The group's part of the coordinator's total.
    counted_bytes: usize,
}

/// `raudal.group.memory.bytes` bounds the coordinators of a shard together.
#[derive(Default)]
pub struct Coordinator {
    groups: BTreeMap<Arc<str>, Group>,
    wakes: BTreeSet<(Instant, Arc<str>)>,
    /// The groups in which each producer has offsets pending.
    in_transaction: BTreeMap<ProducerId, BTreeSet<Arc<str>>>,
    bytes: usize,
}

impl Coordinator {
    /// Roughly what the groups take in memory.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Applies a stored record. The sessions of the members that it brings start at the next tick.
    pub fn replay(&mut self, record: &Record, timestamp_ms: i64, turn: &mut Turn<'_>) {
        self.with_group(&record.group, turn, |group, turn| {
            group.replay(&record.change, timestamp_ms, turn.producer_id);
            turn.wake_by(turn.now);
        });
    }

    /// When [`Self::tick`] next has something to do.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.wakes.first().map(|(deadline, _)| *deadline)
    }

    /// Acts on the deadlines that have passed in one group, and says whether there was such a group.
    pub fn tick(&mut self, turn: &mut Turn<'_>) -> bool {
        let Some((_, id)) = self.wakes.first().filter(|(deadline, _)| *deadline <= turn.now).cloned() else {
            return false;
        };
        self.wakes.pop_first();
        self.change_members(&id, turn, |group, turn| {
            group.wake = None;
            match &mut group.membership {
                Membership::Classic(classic) => classic.tick(turn),
                Membership::Consumer(consumer) => consumer.tick(turn),
            }
        });
        true
    }

    /// Like [`Self::with_group`], for an operation that may add, change or remove members.
    fn change_members<T>(
        &mut self,
        id: &str,
        turn: &mut Turn<'_>,
        operation: impl FnOnce(&mut Group, &mut Turn<'_>) -> T,
    ) -> T {
        self.with_group(id, turn, |group, turn| {
            let reply = operation(group, turn);
            group.after_member_changes(turn);
            reply
        })
    }

    /// Runs `operation` on a group. One that does not exist is vacant, and stays only if that changes.
    fn with_group<T>(
        &mut self,
        id: &str,
        turn: &mut Turn<'_>,
        operation: impl FnOnce(&mut Group, &mut Turn<'_>) -> T,
    ) -> T {
        let id = self.groups.get_key_value(id).map_or_else(|| id.into(), |(id, _)| id.clone());
        let group = self.groups.entry(id.clone()).or_default();
        turn.begin(id.clone(), MAX_MEMBERSHIP_BYTES.saturating_sub(group.membership_bytes));
        let pending_bytes = group.pending.bytes();
        let reply = operation(group, turn);
        if let Some(producer_id) = turn.producer_id.filter(|_| group.pending.bytes() > pending_bytes) {
            self.in_transaction.entry(producer_id).or_default().insert(id.clone());
        }

        let is_vacant = group.is_vacant();
        let wake = [group.wake, turn.wake].into_iter().flatten().min().filter(|_| !is_vacant);
        if wake != group.wake {
            if let Some(earlier) = std::mem::replace(&mut group.wake, wake) {
                self.wakes.remove(&(earlier, id.clone()));
            }
            self.wakes.extend(wake.map(|wake| (wake, id.clone())));
        }
        self.bytes -= group.counted_bytes;
        if is_vacant {
            self.groups.remove(&id);
        } else {
            group.counted_bytes = OVERHEAD_BYTES
                + id.len()
                + group.membership_bytes
                + group.offsets.bytes()
                + group.pending.bytes();
            self.bytes += group.counted_bytes;
        }
        reply
    }
}

impl Group {
    /// Whether nothing of it is in memory or in the log.
    fn is_vacant(&self) -> bool {
        self.offsets.is_empty()
            && self.pending.is_empty()
            && matches!(&self.membership, Membership::Classic(it) if it.is_vacant())
    }

    fn has_members(&self) -> bool {
        match &self.membership {
            Membership::Classic(classic) => classic.state != classic::State::Empty,
            Membership::Consumer(consumer) => !consumer.members.is_empty(),
        }
    }

    fn after_member_changes(&mut self, turn: &mut Turn<'_>) {
        self.downgrade_if_all_classic(turn);
        self.membership_bytes = match &self.membership {
            Membership::Classic(classic) => classic.bytes(),
            Membership::Consumer(consumer) => consumer.bytes(),
        };
    }

    fn emit(&mut self, change: Change, turn: &mut Turn<'_>) {
        self.replay(&change, turn.wall_ms, turn.producer_id);
        turn.record(change);
    }

    /// Compaction may have removed any earlier record, so none is taken for granted.
    fn replay(&mut self, change: &Change, timestamp_ms: i64, producer_id: Option<ProducerId>) {
        match (change, &mut self.membership) {
            (Change::Offset(topic, partition, value), _) => match producer_id.zip(value.as_ref()) {
                Some((producer_id, value)) => self.pending.add(topic, *partition, producer_id, value.clone()),
                None => {
                    self.pending.supersede(topic, *partition);
                    self.offsets.set(topic, *partition, value.clone());
                }
            },
            (Change::Classic(Some(value)), membership) => {
                *membership = Membership::Classic(Classic::restore(value, timestamp_ms));
            }
            (Change::Classic(None), Membership::Classic(_))
            | (Change::Epoch(None), Membership::Consumer(_)) => {
                self.membership = Membership::default();
            }
            (_, Membership::Consumer(consumer)) => consumer.replay(change, timestamp_ms),
            (_, Membership::Classic(_)) if change.is_tombstone() => {}
            (_, membership) => {
                let mut consumer = Consumer::default();
                consumer.replay(change, timestamp_ms);
                *membership = Membership::Consumer(consumer);
            }
        }
    }

    /// Removes the membership, of either kind, and keeps the offsets.
    fn clear_membership(&mut self, turn: &mut Turn<'_>) {
        let tombstones = match &self.membership {
            Membership::Classic(classic) if classic.is_vacant() => vec![],
            Membership::Classic(_) => vec![Change::Classic(None)],
            Membership::Consumer(consumer) => consumer.tombstones(),
        };
        tombstones.into_iter().for_each(|tombstone| self.emit(tombstone, turn));
    }
}

#[cfg(test)]
mod tests;
