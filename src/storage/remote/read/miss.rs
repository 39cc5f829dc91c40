//! Gets the part for an offset that a reader has not found in the cache. The reader may wait for that, or come back.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::RemoteReader;
use super::cache::Need;
use super::downloads::PartSource;
use super::outcome::Outcome;
use crate::protocol::ids::Offset;
use crate::runtime::env::{Disk, Signal, StoreError, StoreErrorKind, race};
use crate::storage::journal::LogId;
use crate::storage::log::Log;
use crate::storage::remote::is_unreadable;

/// The most offsets that a shard gets parts for at once. Readers of further ones get a retriable error.
const MAX_MISSES: usize = 16_384;
/// The memory for the lists of aborted transactions of the parts that wait for their download to start.
pub(super) const QUEUED_ABORTS_BYTES: usize = 16 << 20;
/// Readers get a retriable error once the store has kept them waiting for this long. The download goes on.
const SLOW_AFTER: Duration = Duration::from_secs(5);
/// How long readers are told of a failure before the store is tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A miss is given up if no reader has asked about it for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(10);
/// How long a follower's metadata gets to catch up with the leader's deletions, before an object counts as missing.
const METADATA_LAG: Duration = Duration::from_millis(250);
/// A failure is logged once in this time, and at most [`MAX_LOGGED_FAILURES`] different ones are.
const LOG_PERIOD: Duration = Duration::from_secs(60);
const MAX_LOGGED_FAILURES: usize = 100;

/// The work of getting the part for one offset of one log, which all readers of that offset share.
pub struct Miss {
    outcome: Outcome<()>,
    asked_at: Cell<Instant>,
    /// Since when the store has been awaited. It is `None` during a wait for room in the cache.
    awaits_store_since: Cell<Option<Instant>>,
}

impl Miss {
    fn new(now: Instant) -> Rc<Self> {
        Rc::new(Self {
            outcome: Outcome::default(),
            asked_at: now.into(),
            awaits_store_since: Some(now).into(),
        })
    }

    /// Returns whether the part has arrived, or the attempt to get it has failed.
    pub fn is_finished(&self) -> bool {
        self.outcome.get().is_some()
    }

    pub fn finished(&self) -> &Signal {
        &self.outcome.finished
    }

    /// Returns whether a reader should get an error, because the attempt has failed or is taking too long.
    pub fn is_failing(&self, now: Instant) -> bool {
        match self.outcome.get() {
            Some(result) => result.is_err(),
            None => (self.awaits_store_since.get()).is_some_and(|since| now - since >= SLOW_AFTER),
        }
    }

    pub async fn wait(&self) -> Result<(), StoreError> {
        self.outcome.wait().await
    }

    async fn until_abandoned<D: Disk>(self: &Rc<Self>) {
        // One reference is in `Misses::by_offset`, and one belongs to the task that does the work.
        while Rc::strong_count(self) > 2 || D::now() - self.asked_at.get() < ABANDONED_AFTER {
            D::sleep(ABANDONED_AFTER).await;
        }
    }
}

/// A shard's misses that are in progress or have just failed.
#[derive(Default)]
pub(super) struct Misses {
    by_offset: RefCell<BTreeMap<(LogId, Offset), Rc<Miss>>>,
    /// The failures that have been logged since `logged_since`.
    logged: RefCell<BTreeSet<String>>,
    logged_since: Cell<Option<Instant>>,
}

impl Misses {
    /// Logs a failure, unless it was logged a moment ago. All failures to reach the store count as the same one.
    pub fn log(&self, error: &StoreError, now: Instant) {
        let mut logged = self.logged.borrow_mut();
        if (self.logged_since.get()).is_none_or(|since| now - since >= LOG_PERIOD) {
            self.logged_since.set(Some(now));
            logged.clear();
        }
        let subject = match is_unreadable(error) {
            true => error.message.clone(),
            false => format!("{:?}", error.kind),
        };
        if logged.len() < MAX_LOGGED_FAILURES && logged.insert(subject) {
            match error.kind {
                StoreErrorKind::Unavailable => tracing::warn!("cannot read tiered records: {error}"),
                _ => tracing::error!("cannot read tiered records: {error}"),
            }
        }
    }
}

impl<D: Disk> RemoteReader<D> {
    /// Returns the miss for `offset`, and starts its work if it is new.
    pub(super) fn miss(self: &Rc<Self>, log: &Rc<Log<D>>, offset: Offset) -> Rc<Miss> {
        let key = (log.id(), offset);
        let mut misses = self.misses.by_offset.borrow_mut();
        if let Some(miss) = misses.get(&key) {
            miss.asked_at.set(D::now());
            return miss.clone();
        }
        let miss = Miss::new(D::now());
        if misses.len() >= MAX_MISSES {
            let error = StoreErrorKind::Unavailable.because("too many reads are waiting");
            miss.outcome.finish(Err(error));
        } else {
            self.stats.misses.update(|count| count + 1);
            misses.insert(key, miss.clone());
            D::spawn(self.clone().serve_miss(log.clone(), offset, miss.clone()));
        }
        miss
    }

    async fn serve_miss(self: Rc<Self>, log: Rc<Log<D>>, offset: Offset, miss: Rc<Miss>) {
        let attempts = async {
            match self.get_part(&log, offset, &miss).await {
                Err(error) if error.kind == StoreErrorKind::NotFound => {
                    D::sleep(METADATA_LAG).await;
                    self.get_part(&log, offset, &miss).await
                }
                result => result,
            }
        };
        let key = (log.id(), offset);
        match race(attempts, miss.until_abandoned::<D>()).await {
            // A failure is expected once retention or the deletion of the topic has removed the offset.
            Some(Err(error)) if log.is_online() && log.is_remote(offset) => {
                self.note_failure(&log, &error);
                miss.outcome.finish(Err(error));
                D::sleep(RETRY_PAUSE).await;
            }
            Some(result) => miss.outcome.finish(result),
            None => {}
        }
        self.misses.by_offset.borrow_mut().remove(&key);
    }

    /// Finds the part in which a read from `offset` starts.
    async fn find_part(&self, log: &Rc<Log<D>>, offset: Offset) -> Result<PartSource, StoreError> {
        let unlisted = || {
            let dir = log.dir().display();
            // This is no sign of damage, since a follower's metadata may lag behind the start of its local log.
            StoreErrorKind::Unavailable.because(format!("no remote segment has offset {offset} of {dir}"))
        };
        let segment = self
            .segments
            .segment_at(log, offset)
            .await?
            .ok_or_else(unlisted)?;
        let index = self.segments.index(log, segment).wait().await?;
        (self.segments.part_at(log, &segment, &index, offset)).ok_or_else(unlisted)
    }

    /// Brings the part in which a read from `offset` starts into the cache.
    async fn get_part(&self, log: &Rc<Log<D>>, offset: Offset, miss: &Miss) -> Result<(), StoreError> {
        let mut source = self.find_part(log, offset).await?;
        let aborts_bytes = size_of_val(&*source.layout.aborted);
        let mut memory = self.queued_aborts.try_take(aborts_bytes);
        if memory.is_none() {
            // The list must not be kept while this waits for its memory, so the part is looked up again afterwards.
            drop(source);
            miss.awaits_store_since.set(None);
            memory = Some(self.queued_aborts.take(aborts_bytes).await);
            miss.awaits_store_since.set(Some(D::now()));
            source = self.find_part(log, offset).await?;
        }
        let offsets = source.layout.offsets.clone();
        miss.awaits_store_since.set(None);
        let download = self.downloads.start_wanted(source).await;
        drop(memory);
        miss.awaits_store_since.set(Some(D::now()));
        let part = download.wait().await?;
        if part.layout.offsets == offsets {
            part.serves_from.update(|from| from.min(offset));
        }
        self.downloads.note(log.id(), &part, Need::Wanted);
        Ok(())
    }
}
