//! Decides when each tiered partition that the shard leads gets its turn at the object store.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::remote_writer::{RemoteWriter, TieringError, WriterContext};
use crate::broker::replicas::{Replica, ReplicaManager};
use crate::broker::state::{Lifecycle, Phase, Shard};
use crate::protocol::ids::{Offset, TopicIdPartition};
use crate::runtime::env::{Env, TaskLimit, race};
use crate::storage::bucket::Bucket;
use crate::storage::remote::{RemoteReader, is_unreadable};

/// The most partitions of a shard that work on the object store at once.
const CONCURRENT_PARTITIONS: usize = 16;
/// The pause after a failure doubles up to this many times `remote.log.manager.task.interval.ms`.
const MAX_BACKOFF_INTERVALS: u32 = 16;
/// While a partition changes, it is searched for orphans at this many times `log.retention.check.interval.ms`, which is
/// daily by default. That finds the requests of a former leader that have arrived very late.
const CHECKS_PER_ROUTINE_SEARCH: u32 = 288;
const REPLICAS_PER_YIELD: usize = 256;

/// A tiered partition, for as long as this shard leads it in one leader epoch with one log.
struct LedPartition<E: Env> {
    writer: RemoteWriter<E>,
    is_working: Cell<bool>,
    /// Whether the last turn has succeeded, which shows that the metadata is no older than the object store.
    has_caught_up: Cell<bool>,
    /// The time before which the partition gets no turn. Those that have waited longest go first.
    next_turn: Cell<Instant>,
    failures_in_a_row: Cell<u32>,
    /// When the batches that are waiting for an upload were first seen.
    waiting_since: Cell<Option<Instant>>,
    search_orphans_at: Cell<Option<Instant>>,
}

pub(super) struct Scheduler<E: Env> {
    context: Rc<WriterContext<E>>,
    replicas: Rc<ReplicaManager<E>>,
    lifecycle: Rc<Lifecycle>,
    partitions: BTreeMap<TopicIdPartition, Rc<LedPartition<E>>>,
    turns: TaskLimit<CONCURRENT_PARTITIONS>,
}

impl<E: Env> Scheduler<E> {
    pub fn new(shard: &Shard<E>, bucket: Rc<Bucket<E>>, reader: Rc<RemoteReader<E>>) -> Self {
        Self {
            context: Rc::new(WriterContext {
                config: shard.config.clone(),
                bucket,
                manifests: shard.manifests.clone(),
                reader,
                controller: shard.controller.clone(),
                stats: shard.uploads.clone(),
                memory: Default::default(),
                retention_lines: Default::default(),
            }),
            replicas: shard.replicas.clone(),
            lifecycle: shard.lifecycle.clone(),
            partitions: BTreeMap::new(),
            turns: TaskLimit::default(),
        }
    }

    /// Looks for work periodically. That reads only memory, so an idle partition causes no request.
    pub async fn run(mut self) {
        let interval = Duration::from_millis(self.context.config.settings.remote_task_interval_ms);
        loop {
            self.context.memory.free_unused(E::now());
            let due = self.due_partitions().await;
            let next_check = E::now() + interval;
            for partition in due {
                if race(self.turns.until_not_full(), E::sleep_until(next_check))
                    .await
                    .is_none()
                {
                    break;
                }
                partition.is_working.set(true);
                let lifecycle = self.lifecycle.clone();
                self.turns.spawn::<E>(async move || {
                    race(
                        Box::pin(partition.take_turn()),
                        lifecycle.reached(Phase::Stopping),
                    )
                    .await;
                });
            }
            E::sleep_until(next_check).await;
        }
    }

    /// Brings the list of led partitions up to date, and returns those that should get a turn, in order.
    async fn due_partitions(&mut self) -> Vec<Rc<LedPartition<E>>> {
        self.partitions
            .retain(|_, partition| partition.writer.still_leads());
        (self.context.stats.overdue.borrow_mut()).retain(|key, _| self.partitions.contains_key(key));
        (self.context.stats.last_failures.borrow_mut()).retain(|key, _| self.partitions.contains_key(key));
        let replicas: Vec<_> = self.replicas.topics().replicas().cloned().collect();
        let mut due = Vec::new();
        for chunk in replicas.chunks(REPLICAS_PER_YIELD) {
            let now = E::now();
            for replica in chunk.iter().filter(|replica| replica.leads()) {
                due.extend(
                    self.partition_of(replica)
                        .filter(|partition| partition.wants_turn(now)),
                );
            }
            E::yield_if_needed().await;
        }
        due.sort_by_key(|partition| partition.next_turn.get());
        due
    }

    /// Returns the entry of a replica that leads, and creates it if the partition is or has been tiered.
    fn partition_of(&mut self, replica: &Rc<Replica<E>>) -> Option<Rc<LedPartition<E>>> {
        if let Some(known) = self.partitions.get(&replica.key) {
            return Some(known.clone());
        }
        let leader = replica.online()?;
        if !leader.log.settings().tiering.is_enabled && leader.log.tiered().is_none() {
            return None;
        }
        let partition = Rc::new(LedPartition {
            writer: RemoteWriter {
                context: self.context.clone(),
                leader,
                epoch: replica.state().leader_epoch,
            },
            is_working: Cell::new(false),
            has_caught_up: Cell::new(false),
            next_turn: E::now().into(),
            failures_in_a_row: Cell::new(0),
            waiting_since: Cell::new(None),
            search_orphans_at: Cell::new(None),
        });
        // The previous leader may have left orphans.
        partition.search_orphans_within(1);
        self.partitions.insert(replica.key, partition.clone());
        Some(partition)
    }
}

impl<E: Env> LedPartition<E> {
    /// Has the orphans searched for within `checks` times `log.retention.check.interval.ms`.
    fn search_orphans_within(&self, checks: u32) {
        let pause = Duration::from_millis(self.writer.context.config.settings.retention_check_ms);
        let at = E::now() + pause * checks;
        self.search_orphans_at
            .update(|planned| Some(planned.map_or(at, |planned| planned.min(at))));
    }

    /// Returns the offset up to which an upload is due, if one is, and keeps track of how long batches have waited.
    fn upload_due_below(&self, now: Instant) -> Option<Offset> {
        let RemoteWriter { context, leader, .. } = &self.writer;
        let settings = &context.config.settings;
        let since = (leader.log.has_batches_to_upload()).then(|| self.waiting_since.get().unwrap_or(now));
        self.waiting_since.set(since);
        let max_wait = Duration::from_millis(settings.upload_interval_ms);
        let have_waited = since.is_some_and(|since| now >= since + max_wait);
        let below = leader
            .log
            .upload_due_below(settings.remote_segment_bytes, have_waited);
        let mut overdue = context.stats.overdue.borrow_mut();
        if below.is_some() {
            overdue.entry(leader.replica.key).or_insert(now);
        } else {
            overdue.remove(&leader.replica.key);
        }
        below
    }

    fn must_give_up_all(&self) -> bool {
        let log = &self.writer.leader.log;
        !log.settings().tiering.is_enabled && log.tiered().is_some_and(|tiered| !tiered.is_empty())
    }

    fn must_expire(&self) -> bool {
        let log = &self.writer.leader.log;
        log.tiered()
            .is_some_and(|tiered| !tiered.is_empty() && log.remote_retention(&tiered)(&tiered.oldest))
    }

    /// Returns whether the manifest is the one that gave the partition its oldest segment. To an old copy of the metadata,
    /// that looks like an unconfirmed upload, whose objects are orphans. A second manifest proves that it was confirmed.
    fn needs_second_manifest(&self) -> bool {
        let tiered = self.writer.leader.log.tiered();
        tiered.is_some_and(|tiered| !tiered.is_empty() && tiered.oldest.id == tiered.manifest)
    }

    fn wants_turn(&self, now: Instant) -> bool {
        let has_work = self.upload_due_below(now).is_some()
            || self.must_give_up_all()
            || self.must_expire()
            || self.needs_second_manifest()
            || self.search_orphans_at.get().is_some_and(|at| at <= now);
        has_work
            && !self.is_working.get()
            && self.next_turn.get() <= now
            && self.writer.leader.replica.has_lease()
            && self.writer.context.bucket.is_sole_user()
    }

    /// Does the work that is due. After a failure it plans a pause, and a search for what the failure has left behind.
    async fn take_turn(&self) {
        let RemoteWriter { context, leader, .. } = &self.writer;
        let partition = leader.log.dir().display();
        let mut pause = Duration::ZERO;
        match self.work().await {
            Ok(()) if self.failures_in_a_row.replace(0) > 0 => {
                context
                    .stats
                    .last_failures
                    .borrow_mut()
                    .remove(&leader.replica.key);
                tracing::info!(%partition, "tiering works again");
            }
            Err(error) if self.writer.still_leads() => {
                let earlier_failures = self.failures_in_a_row.get();
                if earlier_failures == 0 {
                    tracing::warn!("tiering of {partition} has failed, and will be tried again: {error}");
                } else if let TieringError::Store(error) = &error
                    && is_unreadable(error)
                {
                    // A first such failure is expected if the topic has just been deleted.
                    context.reader.note_unreadable(&leader.log, error);
                }
                (context.stats.last_failures.borrow_mut()).insert(leader.replica.key, error.to_string());
                self.failures_in_a_row.set(earlier_failures.saturating_add(1));
                context.stats.failures.update(|count| count + 1);
                pause = Duration::from_millis(context.config.settings.remote_task_interval_ms)
                    * 2u32.saturating_pow(earlier_failures).min(MAX_BACKOFF_INTERVALS);
                self.search_orphans_within(1);
            }
            _ => {}
        }
        self.next_turn.set(E::now() + pause);
        self.is_working.set(false);
    }

    async fn work(&self) -> Result<(), TieringError> {
        let log = &self.writer.leader.log;
        if self.must_give_up_all() {
            return self.writer.give_up_all().await;
        }
        if !self.has_caught_up.replace(false) {
            self.writer.catch_up_with_store().await?;
        }
        log.locate_unconfirmed().await?;
        let mut expired = Ok(());
        if self.must_expire() || self.needs_second_manifest() {
            // A page that could not be read leaves its segments as orphans.
            self.search_orphans_within(CHECKS_PER_ROUTINE_SEARCH);
            expired = self.writer.expire().await;
        }
        // Uploads go on even if nothing can expire, because the disk would otherwise fill up.
        self.upload_if_due().await?;
        expired?;
        if self.search_orphans_at.get().is_some_and(|at| at <= E::now()) {
            self.search_orphans_at.set(None);
            self.writer.delete_orphans().await?;
        }
        self.has_caught_up.set(true);
        Ok(())
    }

    async fn upload_if_due(&self) -> Result<(), TieringError> {
        let log = &self.writer.leader.log;
        let started_at = E::now();
        let Some(below) = self.upload_due_below(started_at) else {
            return Ok(());
        };
        self.search_orphans_within(CHECKS_PER_ROUTINE_SEARCH);
        self.writer.upload(below).await?;
        if log.first_unconfirmed_offset() >= below {
            self.waiting_since.set(Some(started_at));
        }
        Ok(log.locate_unconfirmed().await?)
    }
}
