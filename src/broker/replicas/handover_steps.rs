//! The steps by which a leader passes a partition on without losing a record that it has acknowledged.

use std::time::{Duration, Instant};

use crate::protocol::ids::{NodeId, Offset};

/// Producers wait no longer than this for a successor, unless the node is stopping.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const BETWEEN_PAUSES: Duration = Duration::from_secs(4);
/// How long the other followers are waited for. A record that is not yet committed at the handover is
/// answered with an error, and its producer may then store it twice.
const COMMIT_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Handover {
    #[default]
    None,
    /// Producers are refused, so that a successor can reach `goal`.
    Paused { goal: Offset, since: Instant },
    /// No successor got there in time, and producers are served again for a while.
    Postponed { until: Instant },
    /// The leader serves nothing, since the controller may make `successor` the leader at any moment.
    Offered { successor: NodeId },
}

/// How far a leader's followers are behind it.
pub struct Backlog<F> {
    pub end: Offset,
    /// Nothing below this offset is waiting to be committed.
    pub settled_below: Offset,
    /// Gives the first successor whose log has reached an offset.
    pub successor_at: F,
}

impl Handover {
    #[inline]
    pub fn refuses_producers(self) -> bool {
        matches!(self, Self::Paused { .. } | Self::Offered { .. })
    }

    #[inline]
    pub fn offered_to(self) -> Option<NodeId> {
        if let Self::Offered { successor } = self { Some(successor) } else { None }
    }

    /// The next step, for a leader that has successors.
    pub fn advance(
        self,
        now: Instant,
        may_postpone: bool,
        backlog: Backlog<impl Fn(Offset) -> Option<NodeId>>,
    ) -> Self {
        let Backlog { end, settled_below, successor_at } = backlog;
        let (goal, since) = match self {
            Self::Offered { .. } => return self,
            Self::Postponed { until } if may_postpone && now < until && successor_at(end).is_none() => {
                return self;
            }
            Self::Paused { goal, since } => (goal, since),
            Self::None | Self::Postponed { .. } => (end, now),
        };
        match successor_at(goal) {
            Some(successor) if settled_below >= goal || now >= since + COMMIT_PATIENCE => {
                Self::Offered { successor }
            }
            None if may_postpone && now >= since + LONGEST_PAUSE => {
                Self::Postponed { until: now + BETWEEN_PAUSES }
            }
            _ => Self::Paused { goal, since },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OFFERED: Handover = Handover::Offered { successor: NodeId(2) };

    fn backlog(end: i64, committed: i64, copied: i64) -> Backlog<impl Fn(Offset) -> Option<NodeId>> {
        let successor_at = move |offset| (Offset(copied) >= offset).then_some(NodeId(2));
        Backlog { end: Offset(end), settled_below: Offset(committed), successor_at }
    }

    #[test]
    fn a_partition_is_offered_once_its_successor_has_everything_and_the_others_have_had_time() {
        let start = Instant::now();
        let paused = Handover::None.advance(start, true, backlog(10, 5, 9));
        assert!(paused.refuses_producers());
        assert_eq!(paused.advance(start + COMMIT_PATIENCE, true, backlog(10, 9, 9)), paused);
        assert_eq!(paused.advance(start, true, backlog(10, 9, 10)), paused);
        assert_eq!(paused.advance(start, true, backlog(10, 10, 10)), OFFERED);
        assert_eq!(paused.advance(start + COMMIT_PATIENCE, true, backlog(10, 9, 10)), OFFERED);
    }

    #[test]
    fn producers_do_not_wait_long_for_a_stuck_successor_unless_the_node_is_stopping() {
        let start = Instant::now();
        let paused = Handover::None.advance(start, true, backlog(10, 5, 5));
        let late = start + LONGEST_PAUSE;
        assert_eq!(paused.advance(late, false, backlog(10, 5, 5)), paused);
        let postponed = paused.advance(late, true, backlog(10, 5, 5));
        assert!(!postponed.refuses_producers());
        assert_eq!(postponed.advance(late, true, backlog(20, 10, 10)), postponed);
        assert_eq!(postponed.advance(late, true, backlog(20, 20, 20)), OFFERED);
        assert!(postponed.advance(late + BETWEEN_PAUSES, true, backlog(20, 10, 10)).refuses_producers());
    }
}
