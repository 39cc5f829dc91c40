//! The state machine of a handover, in which a leader passes its partition to a successor without losing an
//! acknowledged record.

use std::time::{Duration, Instant};

use crate::protocol::ids::{NodeId, Offset};

/// The longest time for which producers are refused while a successor catches up, unless the node is stopping.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long producers are served again after a successor has failed to catch up. The next attempt begins earlier if a
/// successor reaches the log end offset or the node begins to stop.
const POSTPONEMENT: Duration = Duration::from_secs(4);
/// How long the leader waits for its whole log to be committed, counted from the start of the pause. A record that is
/// uncommitted at the handover is answered with an error, and its producer's retry may then store it twice.
const COMMIT_TIMEOUT: Duration = Duration::from_millis(500);

/// The step that a leader's handover has reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Handover {
    /// No handover is in progress.
    #[default]
    None,
    /// Producers are refused, so that a successor can reach `goal`, the log end offset when the pause began.
    Paused { goal: Offset, since: Instant },
    /// No successor caught up in time, so producers are served again until the next attempt.
    Postponed { until: Instant },
    /// The leader serves nothing, since the controller may make `successor` the leader at any moment.
    Offered { successor: NodeId },
}

/// The offsets from which a handover decides its next step.
pub struct HandoverProgress<F> {
    /// The leader's log end offset.
    pub end: Offset,
    /// The offset below which no record is waiting to be committed.
    pub settled_below: Offset,
    /// A function that returns the first successor whose log has reached a given offset.
    pub successor_at: F,
}

impl Handover {
    #[inline]
    pub fn refuses_producers(self) -> bool {
        matches!(self, Self::Paused { .. } | Self::Offered { .. })
    }

    #[inline]
    pub fn offered_to(self) -> Option<NodeId> {
        if let Self::Offered { successor } = self {
            Some(successor)
        } else {
            None
        }
    }

    /// Returns the next step for a leader that has successors. `may_postpone` is false if the leader's node is
    /// stopping, in which case producers stay refused however long the successors take.
    pub fn advance(
        self,
        now: Instant,
        may_postpone: bool,
        progress: HandoverProgress<impl Fn(Offset) -> Option<NodeId>>,
    ) -> Self {
        let HandoverProgress {
            end,
            settled_below,
            successor_at,
        } = progress;
        let (goal, since) = match self {
            Self::Offered { .. } => return self,
            Self::Postponed { until } if may_postpone && now < until && successor_at(end).is_none() => {
                return self;
            }
            Self::Paused { goal, since } => (goal, since),
            Self::None | Self::Postponed { .. } => (end, now),
        };
        match successor_at(goal) {
            Some(successor) if settled_below >= goal || now >= since + COMMIT_TIMEOUT => {
                Self::Offered { successor }
            }
            None if may_postpone && now >= since + LONGEST_PAUSE => Self::Postponed {
                until: now + POSTPONEMENT,
            },
            _ => Self::Paused { goal, since },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OFFERED: Handover = Handover::Offered { successor: NodeId(2) };

    fn progress(
        end: i64,
        committed: i64,
        copied: i64,
    ) -> HandoverProgress<impl Fn(Offset) -> Option<NodeId>> {
        let successor_at = move |offset| (Offset(copied) >= offset).then_some(NodeId(2));
        HandoverProgress {
            end: Offset(end),
            settled_below: Offset(committed),
            successor_at,
        }
    }

    #[test]
    fn a_partition_is_offered_once_its_successor_has_everything_and_the_others_have_had_time() {
        let start = Instant::now();
        let paused = Handover::None.advance(start, true, progress(10, 5, 9));
        assert!(paused.refuses_producers());
        assert_eq!(
            paused.advance(start + COMMIT_TIMEOUT, true, progress(10, 9, 9)),
            paused
        );
        assert_eq!(paused.advance(start, true, progress(10, 9, 10)), paused);
        assert_eq!(paused.advance(start, true, progress(10, 10, 10)), OFFERED);
        assert_eq!(
            paused.advance(start + COMMIT_TIMEOUT, true, progress(10, 9, 10)),
            OFFERED
        );
    }

    #[test]
    fn producers_do_not_wait_long_for_a_stuck_successor_unless_the_node_is_stopping() {
        let start = Instant::now();
        let paused = Handover::None.advance(start, true, progress(10, 5, 5));
        let late = start + LONGEST_PAUSE;
        assert_eq!(paused.advance(late, false, progress(10, 5, 5)), paused);
        let postponed = paused.advance(late, true, progress(10, 5, 5));
        assert!(!postponed.refuses_producers());
        assert_eq!(postponed.advance(late, true, progress(20, 10, 10)), postponed);
        assert_eq!(postponed.advance(late, true, progress(20, 20, 20)), OFFERED);
        assert!(
            postponed
                .advance(late + POSTPONEMENT, true, progress(20, 10, 10))
                .refuses_producers()
        );
    }
}
