//! The scrub, which slowly reads and verifies all of a shard's logs, so that damage is found while another replica
//! still has a good copy.

use std::rc::{Rc, Weak};
use std::time::Duration;

use super::replica_manager::ReplicaManager;
use crate::broker::state::Phase;
use crate::protocol::ids::Offset;
use crate::runtime::env::{Env, race};
use crate::storage::log::{Log, LogError};

/// The delay before the first pass, which leaves the disk to more urgent reads just after a start.
const FIRST_PASS_AFTER: Duration = Duration::from_secs(10);
/// A log that shows signs of damage is scrubbed this many times as fast. A replica that is listed as damaged stays
/// listed until its whole log has been scrubbed, and the controller prefers other leaders meanwhile.
const URGENT_SPEEDUP: u64 = 8;
/// The pause after a read error.
const RETRY_PAUSE: Duration = Duration::from_secs(10);

/// The range of one log that is still to be scrubbed.
struct ScrubRange<E: Env> {
    log: Weak<Log<E>>,
    from: Offset,
    to: Offset,
    /// Whether finishing the range marks the log as scrubbed, which a damaged replica needs in order to count as intact
    /// again. This is true for a requested scrub, and false in a routine pass.
    is_whole: bool,
}

impl<E: Env> ScrubRange<E> {
    /// Returns the range up to the current end of `log`. Later appends are left out, because they are verified on
    /// arrival.
    fn whole(log: &Rc<Log<E>>) -> Self {
        Self {
            log: Rc::downgrade(log),
            from: Offset(0),
            to: log.end_offset(),
            is_whole: true,
        }
    }

    /// Scrubs the next part of the range.
    async fn step(&mut self) -> Result<StepOutcome, LogError> {
        let log = self.log.upgrade().ok_or(LogError::Offline)?;
        let step = log.scrub_from(self.from).await?;
        let next = step.next.filter(|next| *next < self.to);
        match next {
            Some(next) => self.from = next,
            None if self.is_whole => log.note_scrubbed(),
            None => {}
        }
        Ok(StepOutcome {
            read_bytes: step.read_bytes,
            has_more: next.is_some(),
        })
    }
}

struct StepOutcome {
    read_bytes: u64,
    has_more: bool,
}

/// The background task that reads all logs slowly in order to find damage.
pub struct Scrubber<'a, E: Env> {
    replicas: &'a ReplicaManager<E>,
}

impl<'a, E: Env> Scrubber<'a, E> {
    pub fn new(replicas: &'a ReplicaManager<E>) -> Self {
        Self { replicas }
    }

    /// Scrubs from when the shard begins to serve until it stops.
    pub async fn run(self) {
        self.replicas.lifecycle.reached(Phase::Serving).await;
        race(self.scrub(), self.replicas.lifecycle.reached(Phase::Stopping)).await;
    }

    /// Makes a routine pass over all logs in each interval. A log for which a scrub was requested goes first.
    async fn scrub(&self) {
        let damage_stats = &self.replicas.storage.damage_stats;
        let interval = Duration::from_millis(self.replicas.config.settings.scrub_interval_ms);
        let mut next_pass_at = E::now() + FIRST_PASS_AFTER.min(interval);
        let mut seen_changes = 0;
        // `urgent` holds the requested scrubs, and `routine` holds the rest of the current pass. Both are taken from
        // the end. Each has at most one range for each log, except that `plan_pass` splits one log into two ranges.
        let mut urgent = Vec::new();
        let mut routine = Vec::new();
        loop {
            if urgent.is_empty() && seen_changes != damage_stats.changes() {
                seen_changes = damage_stats.changes();
                urgent.extend(
                    self.replicas
                        .logs()
                        .iter()
                        .filter(|log| log.is_scrub_due())
                        .map(ScrubRange::whole),
                );
            }
            if routine.is_empty() && E::now() >= next_pass_at {
                next_pass_at = E::now() + interval;
                routine = self.plan_pass();
            }
            let (list, speed) = if urgent.is_empty() {
                (&mut routine, 1)
            } else {
                (&mut urgent, URGENT_SPEEDUP)
            };
            let Some(mut range) = list.pop() else {
                race(
                    damage_stats.changed_since(seen_changes),
                    E::sleep_until(next_pass_at),
                )
                .await;
                continue;
            };
            match range.step().await {
                Ok(StepOutcome { read_bytes, has_more }) => {
                    list.extend(has_more.then_some(range));
                    E::sleep(self.scrub_time(read_bytes, speed)).await;
                }
                Err(LogError::Offline) => {}
                Err(error) => {
                    tracing::warn!("the scrub passes over a log for now: {error}");
                    E::sleep(RETRY_PAUSE).await;
                    damage_stats.note_change();
                }
            }
            E::yield_if_needed().await;
        }
    }

    /// Returns the ranges of one routine pass in reverse order, since the caller takes them from the end. A pass begins
    /// at a random offset of a random log, so that a node that restarts often still reads everything in the end.
    fn plan_pass(&self) -> Vec<ScrubRange<E>> {
        let mut logs = self.replicas.logs();
        logs.retain(|log| log.local_start_offset() < log.end_offset());
        let first = E::random() as usize % logs.len().max(1);
        logs.rotate_left(first);
        let part = |log| ScrubRange {
            is_whole: false,
            ..ScrubRange::whole(log)
        };
        let mut ranges: Vec<_> = logs.iter().map(part).collect();
        if let Some(log) = logs.first() {
            let middle = log.local_start_offset()
                + (E::random() % (log.end_offset() - log.local_start_offset()) as u64) as i64;
            ranges[0].to = middle;
            ranges.push(ScrubRange {
                from: middle,
                ..part(log)
            });
        }
        ranges
    }

    /// Returns how long reading `bytes` should take at `speed` times the configured rate. The node's shards share one
    /// disk, so they divide that rate among them.
    fn scrub_time(&self, bytes: u64, speed: u64) -> Duration {
        let image = self.replicas.applied_image();
        let shards = image
            .nodes
            .get(&self.replicas.config.node_id)
            .map_or(1, |node| node.shard_count());
        let rate = self.replicas.config.settings.scrub_bytes_per_second as f64 * speed as f64 / shards as f64;
        Duration::from_secs_f64(bytes as f64 / rate)
    }
}
