//! Decides when and how far a log is compacted, and runs one pass over it, like Kafka's `LogCleaner`.
//!
//! A pass first maps each key in the dirty part of the log to its latest offset, until the map is full. It then
//! rewrites every segment up to that point. If the keys do not all fit, further passes follow.

use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::checkpoint::Cleaning;
use super::cleaned_transactions::Ledger;
use super::scan::Scan;
use super::segment::Segment;
use super::{Log, LogError, State};
use crate::protocol::batch::{Header, Record, RecordIter};
use crate::protocol::ids::Offset;
use crate::runtime::env::Disk;
use crate::storage::key_map::KeyMap;

/// How much a pass reads or writes at a time. It is small because each read and write occupies the shard.
pub(super) const STEP_BYTES: usize = 32 << 10;
/// A pass yields to other tasks after this many bytes, which take some tens of microseconds.
const TURN_BYTES: usize = 8 << 10;
/// The most passes whose tombstones expire separately. A further pass replaces the last entry, so the tombstones of
/// both expire at the later time.
const MAX_CLEANINGS: usize = 64;

/// The state that decides which records a pass keeps. It is shared behind a mutex, because a helper thread filters
/// large batches.
pub(super) struct Survey {
    keys: KeyMap,
    /// The tombstones below this offset have been kept for long enough, and are removed.
    tombstones_expire_below: Offset,
    /// The offsets whose keys are in `keys`.
    seen: Range<Offset>,
    /// Whether the pass has kept a tombstone or a marker in `mapped`, whose `delete.retention.ms` starts with this
    /// pass.
    kept_new_tombstone: bool,
}

impl Survey {
    /// Returns whether a record of the batch at `base_offset` survives the pass.
    pub fn keeps(&mut self, base_offset: Offset, record: &Record<'_>) -> bool {
        let offset = base_offset + i64::from(record.offset_delta);
        if offset >= self.seen.end {
            return true;
        }
        // A record without a key dates from before the topic was compacted. It is dropped, as in Kafka.
        let is_latest =
            record.key.is_some_and(|key| self.keys.latest(key).is_none_or(|latest| latest <= offset));
        let is_tombstone = record.value.is_none();
        self.kept_new_tombstone |= is_latest && is_tombstone && offset >= self.seen.start;
        is_latest && !(is_tombstone && offset < self.tombstones_expire_below)
    }

    /// Returns whether the marker at `offset` is too young to remove. A marker is kept as long as a tombstone, for the
    /// consumers and replicas that have read its transaction's records.
    pub fn keeps_marker(&mut self, offset: Offset) -> bool {
        self.kept_new_tombstone |= self.seen.contains(&offset);
        offset >= self.tombstones_expire_below
    }
}

/// Locks the pass's state. Poisoning is ignored, because a panic ends the process anyway.
pub(super) fn lock(survey: &Mutex<Survey>) -> MutexGuard<'_, Survey> {
    survey.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a pass at low priority and within its I/O rate. It also ends the pass when the log or the shard stops, or the
/// topic is no longer compacted.
pub(super) struct Pace<'a, D: Disk> {
    log: &'a Log<D>,
    is_stopping: &'a dyn Fn() -> bool,
    /// The time by which the rate allows all the bytes that have been charged.
    paid_until: Instant,
    /// The bytes processed since the last charge.
    unpaid_bytes: usize,
}

impl<D: Disk> Pace<'_, D> {
    /// Counts `bytes` of work, and sleeps or yields if that is due. Fails with `Offline` if the pass must end.
    pub async fn spend(&mut self, bytes: usize) -> Result<(), LogError> {
        self.unpaid_bytes += bytes;
        if self.unpaid_bytes >= TURN_BYTES {
            let rate = self.log.storage.settings.cleaner_bytes_per_second as f64;
            let cost = Duration::from_secs_f64(std::mem::take(&mut self.unpaid_bytes) as f64 / rate);
            // Unused time is credited only up to `slack`. Otherwise a stall would be followed by a burst of I/O.
            let now = D::now();
            let slack = Duration::from_millis(2);
            self.paid_until = self.paid_until.max(now.checked_sub(slack).unwrap_or(now)) + cost;
            while self.paid_until > D::now() + slack && self.goes_on() {
                D::sleep_until(self.paid_until.min(D::now() + Duration::from_millis(100))).await;
            }
            D::yield_now().await;
        }
        self.goes_on().then_some(()).ok_or(LogError::Offline)
    }

    fn goes_on(&self) -> bool {
        self.log.state.get() == State::Open && self.log.settings().compacts && !(self.is_stopping)()
    }
}

impl<D: Disk> Log<D> {
    /// Returns the log's dirty ratio if a pass is due. It also rolls the active segment if its first record has waited
    /// for `max.compaction.lag.ms`.
    pub fn compaction_due(self: &Rc<Self>) -> Option<f64> {
        let settings = self.settings();
        let now_ms = D::wall_ms();
        if !settings.compacts || self.state.get() != State::Open {
            return None;
        }
        let is_overdue = |segment: &Segment<D>| {
            let waited_ms = now_ms.saturating_sub(segment.summary.get().first_timestamp_ms);
            segment.size_bytes() > 0 && waited_ms > settings.max_compaction_lag_ms
        };
        if is_overdue(&self.segments.at(self.end_offset())) {
            self.roll_now();
        }
        let unseen = self.unseen();
        let segments = self.segments.all();
        let cleanable = &segments[..self.segments.index_of(unseen.end)];
        let dirty = &cleanable[self.segments.index_of(unseen.start).min(cleanable.len())..];
        let size = |segments: &[Rc<Segment<D>>]| {
            segments.iter().map(|segment| segment.size_bytes()).sum::<u64>() as f64
        };
        let ratio = size(dirty) / size(cleanable).max(1.0);
        let history = self.history.borrow();
        let has_work = !unseen.is_empty()
            && (history.is_unfinished
                || ratio > settings.min_dirty_ratio
                || dirty.iter().any(|segment| is_overdue(segment)));
        (has_work || self.tombstones_expire_below() > self.start_offset()).then_some(ratio)
    }

    /// Returns the size of the dirty segments that the next pass may compact.
    pub fn uncompacted_bytes(&self) -> u64 {
        if !self.settings().compacts {
            return 0;
        }
        let unseen = self.unseen();
        let segments = self.segments.all();
        let cleanable = segments[..self.segments.index_of(unseen.end)].iter();
        cleanable.skip(self.segments.index_of(unseen.start)).map(|segment| segment.size_bytes()).sum()
    }

    /// Returns the base offset of the first segment that must not be compacted, because its records may still be
    /// truncated or aborted.
    fn last_committed_segment(&self) -> Offset {
        self.segments.at(self.last_stable_offset()).base.min(self.durability.secured().segment)
    }

    /// Returns the first offset that no compaction pass has covered.
    pub fn clean_below(&self) -> Offset {
        self.history.borrow().clean_below
    }

    /// Returns the offsets that no pass has covered and the next one may. The range ends at a segment boundary.
    fn unseen(&self) -> Range<Offset> {
        let start = self.history.borrow().clean_below.max(self.start_offset());
        let lag_ms = self.settings().min_compaction_lag_ms;
        let segments = self.segments.all();
        let last = self.last_committed_segment();
        let now_ms = D::wall_ms();
        let is_young =
            |segment: &Segment<D>| lag_ms > 0 && now_ms.saturating_sub(segment.newest_ms()) < lag_ms;
        let spared = segments[self.segments.index_of(start)..]
            .iter()
            .find(|segment| segment.base >= last || is_young(segment));
        start..spared.map_or(last, |segment| segment.base.min(last))
    }

    /// Returns the offset below which tombstones may be removed: they have been kept for `delete.retention.ms`, and
    /// every replica has compacted past them.
    fn tombstones_expire_below(&self) -> Offset {
        let cutoff_ms = D::wall_ms().saturating_sub(self.settings().tombstone_retention_ms);
        let is_everywhere = |offset| !self.has_other_replicas() || offset <= self.all_compacted_below();
        let history = self.history.borrow();
        history
            .cleanings
            .iter()
            .take_while(|cleaning| cleaning.at_ms <= cutoff_ms && is_everywhere(cleaning.below))
            .last()
            .map_or(Offset(0), |last| last.below)
    }

    /// Runs one compaction pass. After an error the log is as it was, except for the segments that were already
    /// replaced.
    pub async fn compact(&self, is_stopping: &dyn Fn() -> bool) -> Result<(), LogError> {
        let _rewriting = self.rewriting.hold().await;
        let mut pace = Pace { log: self, is_stopping, paid_until: D::now(), unpaid_bytes: 0 };
        pace.spend(0).await?;
        let unseen = self.unseen();
        let tombstones_expire_below = self.tombstones_expire_below();
        let seen = unseen.start..unseen.end.max(unseen.start);
        let budget_bytes = self.storage.settings.cleaner_buffer_bytes;
        let max_keys = (seen.end - seen.start) as usize;
        let keys = D::offload(move || KeyMap::new(budget_bytes, max_keys)).await;
        let survey =
            Arc::new(Mutex::new(Survey { keys, tombstones_expire_below, seen, kept_new_tombstone: false }));
        let rewritten = async {
            self.note_keys(&survey, &mut pace).await?;
            let mut next = self.segments.first_base();
            let end = lock(&survey).seen.end;
            let mut ledger = Ledger::default();
            while let Some((group, after)) = self.group_from(next, end) {
                self.rewrite(group, &survey, &mut ledger, &mut pace).await?;
                next = after;
            }
            Ok::<_, LogError>(())
        };
        let rewritten = rewritten.await;
        let (end, kept_new_tombstone) = {
            let survey = lock(&survey);
            (survey.seen.end, survey.kept_new_tombstone)
        };
        D::offload(move || drop(survey)).await;
        rewritten?;

        self.history.replace_with(|history| {
            let mut history = std::mem::take(history);
            (history.clean_below, history.is_unfinished) = (end, end < unseen.end);
            history.cleanings.retain(|cleaning| cleaning.below > tombstones_expire_below);
            if kept_new_tombstone {
                history.cleanings.truncate(MAX_CLEANINGS - 1);
                history.cleanings.push(Cleaning { below: end, at_ms: D::wall_ms() });
            }
            history
        });
        self.checkpoints.stale.set(true);
        self.checkpoint().await.inspect_err(|error| self.fail_unless_full(error))
    }

    /// Fills the pass's key map from its `mapped` range, and shortens that range to end at the first key that does not
    /// fit.
    async fn note_keys(&self, survey: &Arc<Mutex<Survey>>, pace: &mut Pace<'_, D>) -> Result<(), LogError> {
        let mut offset = lock(survey).seen.start;
        let mut batch = Vec::new();
        let mut ledger = Ledger::default();
        while offset < lock(survey).seen.end {
            let segment = self.segments.at(offset);
            let mut scan = Scan::new(&self.storage, &segment, segment.size_bytes(), STEP_BYTES);
            let (mut position, Header { base_offset: mut expected, .. }) = scan.locate(offset).await?;
            while position < scan.end && offset < lock(survey).seen.end {
                let header = scan.batch(position, &mut batch).await?;
                scan.check_offset(position, &header, Some(expected))?;
                expected = header.next_offset();
                let survey = survey.clone();
                let note = move |header: Header, _: &[u8], records: &[u8]| {
                    let Survey { keys, seen, .. } = &mut *lock(&survey);
                    for record in RecordIter::new(&header, records) {
                        let Record { key, offset_delta, .. } = record?;
                        let offset = header.base_offset + i64::from(offset_delta);
                        if seen.contains(&offset) && key.is_some_and(|key| !keys.insert(key, offset)) {
                            seen.end = offset;
                        }
                    }
                    Ok(())
                };
                if !header.is_control() && !ledger.is_aborted(self, &header).await? {
                    let noted = self.storage.rework(header, &batch, note).await;
                    noted.map_err(|error| scan.damage(position, error))?;
                }
                (position, offset) = (position + header.size_bytes as u64, header.next_offset());
                pace.spend(header.size_bytes).await?;
            }
        }
        Ok(())
    }

    /// Returns the next group of segments to merge into one, and the offset after the group. The group starts at
    /// `base`, has only inactive segments that start below `end`, and fits `segment.bytes` unless it is a single
    /// segment.
    fn group_from(&self, base: Offset, end: Offset) -> Option<(Vec<Rc<Segment<D>>>, Offset)> {
        let segments = self.segments.all();
        let last = self.last_committed_segment();
        let mut group = Vec::new();
        let mut size_bytes = 0;
        let mut after = base;
        for [segment, next] in segments[self.segments.index_of(base)..].array_windows() {
            size_bytes += segment.size_bytes();
            let fits = size_bytes <= self.settings().segment_bytes && next.base - base <= i64::from(i32::MAX);
            if segment.base >= end.min(last) || !fits && !group.is_empty() {
                break;
            }
            group.push(segment.clone());
            after = next.base;
        }
        (!group.is_empty()).then_some((group, after))
    }
}
