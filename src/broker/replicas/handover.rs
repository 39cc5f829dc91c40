//! A leader's part in a planned change of leader, or in its own move to another shard. The state machine is in
//! `handover_steps.rs`.

use std::time::Instant;

use super::followers::Followers;
use super::handover_steps::{Handover, HandoverProgress};
use super::leadership::Role;
use super::replica::Replica;
use crate::metadata::Image;
use crate::protocol::ids::{NodeId, Offset};
use crate::runtime::env::Disk;
use crate::storage::log::Log;
use crate::util::fault_point::fault_point;

impl<D: Disk> Replica<D> {
    /// Returns whether produce requests must be refused, because the partition is being handed over, its log is about to
    /// change its data directory, or the node is stopping. A sole replica waits for no follower, and never refuses them.
    #[inline]
    pub(in crate::broker) fn refuses_producers(&self) -> bool {
        self.leadership.role() != Role::SoleReplica
            && (self.handover.get().refuses_producers()
                || self.lease.is_leaving()
                || self.is_changing_dir.get())
    }

    /// Returns the followers that the controller could elect if this leader stopped now. They are in the order of the
    /// assignment, except that damaged replicas come last.
    pub fn electable_followers(&self, image: &Image) -> Vec<NodeId> {
        let Some(log) = self.log().filter(|_| self.leads()) else {
            return Vec::new();
        };
        let state = self.state();
        let may_any_lead = log.settings().may_elect_unclean;
        let others = state
            .replicas
            .iter()
            .map(|replica| replica.node)
            .filter(|&node| node != state.leader);
        let mut electable: Vec<_> = others
            .filter(|&node| image.is_live(node) && (may_any_lead || state.is_electable(node)))
            .collect();
        electable.sort_by_key(|node| state.damaged_replicas.contains(node));
        electable
    }

    /// Takes the next step of a handover, if one is due. Returns whether producers are being refused while a successor
    /// catches up.
    ///
    /// `is_departing` says that the node is stopping, and the replica then hands over to any of
    /// [`Self::electable_followers`]. Otherwise it hands over only to a successor that the controller has named. A leader
    /// that is to move to another shard is its own successor.
    pub fn advance_handover(&self, image: &Image, is_departing: bool, now: Instant) -> bool {
        let state = self.state();
        let followers = self.followers.borrow();
        let step = self.handover.get();
        let is_wanted = is_departing || !state.successors.is_empty() || state.shard_move.is_some();
        if step.offered_to().is_some() || (step == Handover::None && !is_wanted) {
            return false;
        }
        let successors = if is_departing {
            self.electable_followers(image)
        } else if state.successors.is_empty() {
            Vec::from_iter(state.shard_move.map(|to| to.node))
        } else {
            state.successors.clone()
        };
        // A node without the voters' lease is probably cut off from the controller. Nobody would accept its offer, and
        // the partition would refuse producers for nothing.
        let may_go_on = !successors.is_empty() && self.lease.is_held(now);
        let next = match (self.log(), followers.as_ref()) {
            (Some(log), Some(followers)) if may_go_on => {
                self.next_handover_step(&log, followers, &successors, is_departing, now)
            }
            _ => Handover::None,
        };
        self.handover.set(next);
        matches!(next, Handover::Paused { .. })
    }

    /// Returns the step that follows the current one. `successors` must not be empty.
    fn next_handover_step(
        &self,
        log: &Log<D>,
        followers: &Followers,
        successors: &[NodeId],
        is_departing: bool,
        now: Instant,
    ) -> Handover {
        if fault_point!(HandsOverAtOnce) {
            return Handover::Offered {
                successor: successors[0],
            };
        }
        let state = self.state();
        // Below `min.insync.replicas` the high watermark stands still, so there is no commit to wait for.
        let settled_below = if state.is_under_min_isr() {
            Offset(i64::MAX)
        } else {
            log.high_watermark()
        };
        let is_ready = |node: NodeId, offset| match node == state.leader {
            true => settled_below >= offset,
            false => state.isr.contains(&node) && followers.end_of(node) >= offset,
        };
        let successor_at = |offset| successors.iter().copied().find(|&node| is_ready(node, offset));
        let progress = HandoverProgress {
            end: log.end_offset(),
            settled_below,
            successor_at,
        };
        let next = self.handover.get().advance(now, !is_departing, progress);

        // No successor can copy damaged records, so it is useless to wait for one to get past them. The partition is
        // then offered to the successor in the ISR that is furthest ahead, so no committed record is lost.
        let in_isr = successors
            .iter()
            .copied()
            .filter(|node| *node != state.leader && state.isr.contains(node));
        let Some(furthest) = in_isr.max_by_key(|&node| followers.end_of(node)) else {
            return next;
        };
        let copied_end = followers.end_of(furthest);
        let is_blocked_by_damage = match next {
            Handover::Paused { .. } => log
                .first_damage_from(copied_end)
                .is_some_and(|damage| damage.from.offset <= copied_end),
            Handover::Postponed { .. } => log
                .first_damage_from(copied_end.max(log.local_start_offset()))
                .is_some(),
            Handover::None | Handover::Offered { .. } => false,
        };
        if is_blocked_by_damage {
            Handover::Offered { successor: furthest }
        } else {
            next
        }
    }

    /// Returns whether this leader has offered the partition, and only waits for the controller to elect the successor.
    pub fn has_offered_leadership(&self) -> bool {
        self.handover.get().offered_to().is_some()
    }

    /// Returns whether this replica leads a replicated partition, and may have acknowledged records above the high
    /// watermark, as under `acks=1`. The followers may lack those records.
    pub fn has_unreplicated_records(&self) -> bool {
        self.log()
            .is_some_and(|log| self.leadership.has_uncommitted_acks(&log))
            && self.leadership.role() != Role::SoleReplica
    }
}
