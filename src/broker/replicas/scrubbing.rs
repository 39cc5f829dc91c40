//! The scrub, which slowly reads all of the shard's logs in turn, so that damage is found while a sound copy exists.

use std::rc::{Rc, Weak};
use std::time::Duration;

use super::replica_manager::ReplicaManager;
use crate::broker::state::Phase;
use crate::protocol::ids::Offset;
use crate::runtime::env::{Env, race};
use crate::storage::log::{Log, LogError};

/// A start has better things to read.
const FIRST_PASS_AFTER: Duration = Duration::from_secs(10);
/// A log that shows signs of damage is read this many times as fast, since it may not lead until that is done.
const URGENCY: u64 = 8;
const RETRY_PAUSE: Duration = Duration::from_secs(10);

/// What is left to read of one log.
struct Stretch<E: Env> {
    log: Weak<Log<E>>,
    from: Offset,
    to: Offset,
    /// Reaching its end proves the log sound, unless it has found damage.
    is_whole: bool,
}

impl<E: Env> Stretch<E> {
    /// Appends are checked as they come, so the stretch does not grow with them.
    fn whole(log: &Rc<Log<E>>) -> Self {
        Self { log: Rc::downgrade(log), from: Offset(0), to: log.end_offset(), is_whole: true }
    }

    /// Gives the bytes that it has read, and whether more are left.
    async fn step(&mut self) -> Result<(u64, bool), LogError> {
        let log = self.log.upgrade().ok_or(LogError::Offline)?;
        let step = log.scrub_from(self.from).await?;
        let next = step.next.filter(|next| *next < self.to);
        match next {
            Some(next) => self.from = next,
            None if self.is_whole => log.note_scrubbed(),
            None => {}
        }
        Ok((step.read_bytes, next.is_some()))
    }
}

/// Reads all logs slowly, in order to find damage.
pub struct Scrubber<'a, E: Env> {
    replicas: &'a ReplicaManager<E>,
}

impl<'a, E: Env> Scrubber<'a, E> {
    pub fn new(replicas: &'a ReplicaManager<E>) -> Self {
        Self { replicas }
    }

    pub async fn run(self) {
        self.replicas.lifecycle.reached(Phase::Serving).await;
        race(self.scrub(), self.replicas.lifecycle.reached(Phase::Stopping)).await;
    }

    async fn scrub(&self) {
        let findings = &self.replicas.storage.damage_stats;
        let interval = Duration::from_millis(self.replicas.config.settings.scrub_interval_ms);
        let mut pass_at = E::now() + FIRST_PASS_AFTER.min(interval);
        let mut seen_changes = 0;
        // Both are worked off from their ends, and have at most one entry for each log and one more.
        let mut urgent = Vec::new();
        let mut routine = Vec::new();
        loop {
            if urgent.is_empty() && seen_changes != findings.changes() {
                seen_changes = findings.changes();
                urgent
                    .extend(self.replicas.logs().iter().filter(|log| log.is_scrub_due()).map(Stretch::whole));
            }
            if routine.is_empty() && E::now() >= pass_at {
                (pass_at, routine) = (E::now() + interval, self.plan_pass());
            }
            let (list, speed) = if urgent.is_empty() { (&mut routine, 1) } else { (&mut urgent, URGENCY) };
            let Some(mut stretch) = list.pop() else {
                race(findings.changed_since(seen_changes), E::sleep_until(pass_at)).await;
                continue;
            };
            match stretch.step().await {
                Ok((read_bytes, has_more)) => {
                    list.extend(has_more.then_some(stretch));
                    E::sleep(self.scrub_time(read_bytes, speed)).await;
                }
                Err(LogError::Offline) => {}
                Err(error) => {
                    tracing::warn!("the scrub passes over a log for now: {error}");
                    E::sleep(RETRY_PAUSE).await;
                    findings.note_change();
                }
            }
            E::yield_if_needed().await;
        }
    }

    /// A pass begins at a random place, so that a node which restarts often still comes to read everything.
    fn plan_pass(&self) -> Vec<Stretch<E>> {
        let mut logs = self.replicas.logs();
        logs.retain(|log| log.start_offset() < log.end_offset());
        let first = E::random() as usize % logs.len().max(1);
        logs.rotate_left(first);
        let part = |log| Stretch { is_whole: false, ..Stretch::whole(log) };
        let mut stretches: Vec<_> = logs.iter().map(part).collect();
        if let Some(log) = logs.first() {
            let middle =
                log.start_offset() + (E::random() % (log.end_offset() - log.start_offset()) as u64) as i64;
            stretches[0].to = middle;
            stretches.push(Stretch { from: middle, ..part(log) });
        }
        stretches
    }

    /// The node's shards share one disk, and so the rate.
    fn scrub_time(&self, bytes: u64, speed: u64) -> Duration {
        let shards = self
            .replicas
            .topics()
            .applied_image
            .nodes
            .get(&self.replicas.config.node_id)
            .map_or(1, |node| node.shards.len());
        let rate = self.replicas.config.settings.scrub_bytes_per_second as f64 * speed as f64 / shards as f64;
        Duration::from_secs_f64(bytes as f64 / rate)
    }
}
