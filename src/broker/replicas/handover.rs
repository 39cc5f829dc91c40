//! A leading replica's part in a planned change of leader. `partition/handover.rs` has the steps.

use std::time::Instant;

use super::handover_steps::{Backlog, Handover};
use super::leadership::Role;
use super::replica::Replica;
use crate::metadata::Image;
use crate::protocol::ids::{NodeId, Offset};
use crate::runtime::env::Disk;

impl<D: Disk> Replica<D> {
    #[inline]
    pub(in crate::broker) fn refuses_producers(&self) -> bool {
        self.leadership.role() != Role::Alone
            && (self.handover.get().refuses_producers() || self.lease.is_leaving())
    }

    /// The followers that the controller could elect if this leader stopped now. They are in the order of the
    /// replicas, but with the damaged ones last.
    pub fn electable_followers(&self, image: &Image) -> Vec<NodeId> {
        let Some(log) = self.log().filter(|_| self.leads()) else { return Vec::new() };
        let state = self.state();
        let may_any_lead = log.settings().may_elect_unclean;
        let others = state.replicas.iter().map(|replica| replica.node).filter(|&node| node != state.leader);
        let mut electable: Vec<_> = others
            .filter(|&node| image.is_live(node) && (may_any_lead || state.is_electable(node)))
            .collect();
        electable.sort_by_key(|node| state.damaged_replicas.contains(node));
        electable
    }

    /// Takes the next step of any handover, and says whether producers are waiting for a successor to catch up.
    ///
    /// A replica that `is_departing` hands over to any follower, and otherwise to one that the controller names.
    pub fn advance_handover(&self, image: &Image, is_departing: bool, now: Instant) -> bool {
        let state = self.state();
        let followers = self.followers.borrow();
        let step = self.handover.get();
        if step.offered_to().is_some()
            || step == Handover::None && !is_departing && state.successors.is_empty()
        {
            return false;
        }
        let successors =
            if is_departing { self.electable_followers(image) } else { state.successors.clone() };
        // Without the voters no controller could accept the offer, and the partition would only stand still.
        let may_go_on = !successors.is_empty() && self.lease.is_held(now);
        let next = self.log().zip(followers.as_ref()).filter(|_| may_go_on).map(|(log, followers)| {
            let successor_at = |offset| {
                successors
                    .iter()
                    .copied()
                    .find(|node| state.isr.contains(node) && followers.end_of(*node) >= offset)
            };
            #[cfg(test)]
            if crate::testing::sim::Bug::HandsOverAtOnce.is_planted() {
                return Handover::Offered { successor: successors[0] };
            }
            let furthest = successors.iter().copied().max_by_key(|&node| followers.end_of(node));
            let furthest = furthest.unwrap_or(NodeId::NONE);
            let copied_end = followers.end_of(furthest);
            let is_at_damage =
                log.first_damage_from(copied_end).is_some_and(|damage| damage.from.offset <= copied_end);
            let settled_below =
                if state.is_under_min_isr() { Offset(i64::MAX) } else { log.high_watermark() };
            match step.advance(
                now,
                !is_departing,
                Backlog { end: log.end_offset(), settled_below, successor_at },
            ) {
                // No successor can copy damaged records, so waiting is in vain. Each has every committed record.
                Handover::Postponed { .. }
                    if log
                        .first_damage_from(followers.end_of(furthest).max(log.start_offset()))
                        .is_some() =>
                {
                    Handover::Offered { successor: furthest }
                }
                Handover::Paused { .. } if is_at_damage => Handover::Offered { successor: furthest },
                next => next,
            }
        });
        self.handover.set(next.unwrap_or_default());
        matches!(next, Some(Handover::Paused { .. }))
    }

    /// Whether it only waits for the controller to make its successor the leader.
    pub fn has_offered_leadership(&self) -> bool {
        self.handover.get().offered_to().is_some()
    }

    /// Whether it leads, and has acknowledged records that another leader might lack.
    pub fn has_unreplicated_records(&self) -> bool {
        self.log().is_some_and(|log| self.leadership.has_uncommitted_promises(&log))
            && self.leadership.role() != Role::Alone
    }
}
