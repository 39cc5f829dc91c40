//! Decides when and how far a log is compacted, and runs one pass over it, like Kafka's `LogCleaner`.
//!
//! A pass first maps each key in the dirty part of the log to its latest offset, until the map is full. It then
//! rewrites every segment up to that point. If the keys do not all fit, further passes follow.

use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::batch_reader::BatchReader;
use super::checkpoint::Cleaning;
use super::cleaned_transactions::CleanedTransactions;
use super::compaction_pass::{CompactionPass, lock};
use super::rewrite::Rewriter;
use super::segment::Segment;
use super::{Log, LogError, State};
use crate::protocol::batch::Header;
use crate::protocol::ids::Offset;
use crate::runtime::env::Disk;

/// A pass yields to other tasks after this many bytes, which take some tens of microseconds.
const YIELD_BYTES: usize = 8 << 10;
/// The most passes whose tombstones expire separately. A further pass replaces the last entry, so the tombstones of
/// both expire at the later time.
const MAX_CLEANINGS: usize = 64;

/// Keeps a pass at low priority and within its I/O rate. It also ends the pass when the log or the shard stops, the
/// topic is no longer compacted, or a backup pauses cleanup.
pub(super) struct Throttler<'a, D: Disk> {
    log: &'a Log<D>,
    is_stopping: &'a dyn Fn() -> bool,
    /// The time by which the rate allows all the bytes that have been charged.
    paid_until: Instant,
    /// The bytes processed since the last charge.
    unpaid_bytes: usize,
}

impl<D: Disk> Throttler<'_, D> {
    /// Counts `bytes` of work, and sleeps or yields if that is due. Fails with `Offline` if the pass must end.
    pub async fn throttle(&mut self, bytes: usize) -> Result<(), LogError> {
        self.unpaid_bytes += bytes;
        if self.unpaid_bytes >= YIELD_BYTES {
            let rate = self.log.storage.settings.cleaner_bytes_per_second as f64;
            let cost = Duration::from_secs_f64(std::mem::take(&mut self.unpaid_bytes) as f64 / rate);
            // Unused time is credited only up to `slack`. Otherwise a stall would be followed by a burst of I/O.
            let now = D::now();
            let slack = Duration::from_millis(2);
            self.paid_until = self.paid_until.max(now.checked_sub(slack).unwrap_or(now)) + cost;
            while self.paid_until > D::now() + slack && self.should_continue() {
                D::sleep_until(self.paid_until.min(D::now() + Duration::from_millis(100))).await;
            }
            D::yield_now().await;
        }
        self.should_continue().then_some(()).ok_or(LogError::Offline)
    }

    fn should_continue(&self) -> bool {
        self.log.may_compact() && !(self.is_stopping)()
    }
}

impl<D: Disk> Log<D> {
    fn may_compact(&self) -> bool {
        self.state.get() == State::Open
            && self.settings().compacts
            && !self.is_cleanup_paused()
            && self.kept_for_dead_letters_from() >= self.durability.local_ack_position().segment
    }

    /// Returns the log's dirty ratio if a pass is due. It also rolls the active segment if its first record has waited
    /// for `max.compaction.lag.ms`.
    pub fn compaction_due(self: &Rc<Self>) -> Option<f64> {
        let settings = self.settings();
        let now_ms = D::wall_ms();
        // A tiered topic cannot ask for compaction, but the broker's default policy may change to it.
        if !self.may_compact() || settings.tiering.is_enabled {
            return None;
        }
        let is_overdue = |segment: &Segment<D>| {
            let waited_ms = now_ms.saturating_sub(segment.summary.get().first_timestamp_ms);
            segment.size_bytes() > 0 && waited_ms > settings.max_compaction_lag_ms
        };
        if is_overdue(&self.segments.at(self.end_offset())) {
            self.roll_now();
        }
        let dirty_range = self.dirty_range();
        let segments = self.segments.all();
        let cleanable = &segments[..self.segments.index_of(dirty_range.end)];
        let dirty = &cleanable[self.segments.index_of(dirty_range.start).min(cleanable.len())..];
        let size = |segments: &[Rc<Segment<D>>]| {
            segments.iter().map(|segment| segment.size_bytes()).sum::<u64>() as f64
        };
        let ratio = size(dirty) / size(cleanable).max(1.0);
        let cleanup = self.cleanup.borrow();
        let has_work = !dirty_range.is_empty()
            && (cleanup.is_unfinished
                || ratio > settings.min_dirty_ratio
                || dirty.iter().any(|segment| is_overdue(segment)));
        (has_work || self.tombstones_expire_below() > self.local_start_offset()).then_some(ratio)
    }

    /// Returns the size of the dirty segments that the next pass may compact.
    pub fn uncompacted_bytes(&self) -> u64 {
        if !self.settings().compacts {
            return 0;
        }
        let dirty_range = self.dirty_range();
        let segments = self.segments.all();
        let cleanable = segments[..self.segments.index_of(dirty_range.end)].iter();
        cleanable
            .skip(self.segments.index_of(dirty_range.start))
            .map(|segment| segment.size_bytes())
            .sum()
    }

    /// Returns the base offset of the first segment that must not be compacted, because it is the active one, or its
    /// records may still be truncated or aborted.
    fn first_uncleanable_segment(&self) -> Offset {
        self.segments
            .at(self.last_stable_offset())
            .base
            .min(self.durability.local_ack_position().segment)
    }

    /// Returns the first offset that no compaction pass has covered.
    pub fn compacted_below(&self) -> Offset {
        self.cleanup.borrow().compacted_below
    }

    /// Returns the offsets that no pass has covered and the next one may. The range ends at a segment boundary.
    fn dirty_range(&self) -> Range<Offset> {
        let start = self
            .cleanup
            .borrow()
            .compacted_below
            .max(self.local_start_offset());
        let lag_ms = self.settings().min_compaction_lag_ms;
        let segments = self.segments.all();
        let last = self.first_uncleanable_segment();
        let now_ms = D::wall_ms();
        let is_young =
            |segment: &Segment<D>| lag_ms > 0 && now_ms.saturating_sub(segment.newest_ms()) < lag_ms;
        let first_uncleanable = segments[self.segments.index_of(start)..]
            .iter()
            .find(|segment| segment.base >= last || is_young(segment));
        start..first_uncleanable.map_or(last, |segment| segment.base.min(last))
    }

    /// Returns the offset below which tombstones may be removed: they have been kept for `delete.retention.ms`, and
    /// every replica has compacted past them.
    fn tombstones_expire_below(&self) -> Offset {
        let cutoff_ms = D::wall_ms().saturating_sub(self.settings().tombstone_retention_ms);
        let is_compacted_on_all_replicas =
            |offset| !self.has_other_replicas() || offset <= self.all_compacted_below();
        let cleanup = self.cleanup.borrow();
        cleanup
            .cleanings
            .iter()
            .take_while(|cleaning| {
                cleaning.at_ms <= cutoff_ms && is_compacted_on_all_replicas(cleaning.below)
            })
            .last()
            .map_or(Offset(0), |last| last.below)
    }

    /// Runs one compaction pass. After an error, the segments that were already replaced stay replaced. A failure to
    /// store the checkpoint, or to rename a `.cleaned` file into place, may also take the log offline.
    pub async fn compact(&self, is_stopping: &dyn Fn() -> bool) -> Result<(), LogError> {
        let _rewriting = self.rewriting.acquire().await;
        let mut throttler = Throttler {
            log: self,
            is_stopping,
            paid_until: D::now(),
            unpaid_bytes: 0,
        };
        throttler.throttle(0).await?;
        self.pause.stamp.take();
        let dirty_range = self.dirty_range();
        let tombstones_expire_below = self.tombstones_expire_below();
        let budget_bytes = self.storage.settings.cleaner_buffer_bytes;
        let dirty = dirty_range.clone();
        let pass =
            D::offload(move || CompactionPass::new(budget_bytes, dirty, tombstones_expire_below)).await;
        let pass = Arc::new(Mutex::new(pass));
        let rewritten = async {
            self.build_key_map(&pass, &mut throttler).await?;
            let mut next = self.segments.first_base();
            let end = lock(&pass).mapped.end;
            let mut rewriter = Rewriter::new(self, &pass, throttler);
            while let Some((group, after)) = self.group_from(next, end) {
                rewriter.rewrite(group).await?;
                next = after;
            }
            Ok::<_, LogError>(())
        };
        let rewritten = rewritten.await;
        let end = lock(&pass).mapped.end;
        let kept_new_tombstone = lock(&pass).kept_new_tombstone;
        // Freeing a large key map would hold up the shard.
        D::offload(move || drop(pass)).await;
        rewritten?;

        self.cleanup.borrow_mut().compacted_below = end;
        self.cleanup.borrow_mut().is_unfinished = end < dirty_range.end;
        self.update_cleanings(tombstones_expire_below, kept_new_tombstone.then_some(end));
        self.checkpoints.stale.set(true);
        self.checkpoint()
            .await
            .inspect_err(|error| self.fail_unless_full(error))
    }

    /// Forgets the passes whose tombstones, those below `expired_below`, have just been removed. If this pass has kept
    /// new tombstones, which lie below `kept_below`, their retention time starts now.
    fn update_cleanings(&self, expired_below: Offset, kept_below: Option<Offset>) {
        let cleanings = &mut self.cleanup.borrow_mut().cleanings;
        cleanings.retain(|cleaning| cleaning.below > expired_below);
        if let Some(below) = kept_below {
            cleanings.truncate(MAX_CLEANINGS - 1);
            cleanings.push(Cleaning {
                below,
                at_ms: D::wall_ms(),
            });
        }
    }

    /// Fills the pass's key map from its `mapped` range, and shortens that range to end at the first key that does not
    /// fit.
    async fn build_key_map(
        &self,
        pass: &Arc<Mutex<CompactionPass>>,
        throttler: &mut Throttler<'_, D>,
    ) -> Result<(), LogError> {
        let mut offset = lock(pass).mapped.start;
        let mapped_end = || lock(pass).mapped.end;
        let mut transactions = CleanedTransactions::default();
        while offset < mapped_end() {
            let segment = self.segments.at(offset);
            let mut reader = BatchReader::new(&self.storage, &segment, segment.size_bytes());
            reader.seek(offset).await?;
            while offset < mapped_end()
                && let Some(header) = reader.read_next().await?
            {
                if !header.is_control() && !transactions.is_aborted(self, &header).await? {
                    let pass = pass.clone();
                    let map_keys =
                        move |header: Header, records: &[u8]| lock(&pass).map_keys(&header, records);
                    reader.with_records(header, map_keys).await?;
                }
                offset = header.next_offset();
                throttler.throttle(header.size_bytes).await?;
            }
        }
        Ok(())
    }

    /// Returns the next group of segments to merge into one, and the offset after the group. The group starts at
    /// `base`, has only inactive segments that start below `end`, and fits `segment.bytes` unless it is a single
    /// segment.
    fn group_from(&self, base: Offset, end: Offset) -> Option<(Vec<Rc<Segment<D>>>, Offset)> {
        let segments = self.segments.all();
        let last = self.first_uncleanable_segment();
        let mut group = Vec::new();
        let mut size_bytes = 0;
        let mut after = base;
        for [segment, next] in segments[self.segments.index_of(base)..].array_windows() {
            size_bytes += segment.size_bytes();
            let fits = size_bytes <= self.settings().segment_bytes && next.base - base <= i64::from(i32::MAX);
            if segment.base >= end.min(last) || (!fits && !group.is_empty()) {
                break;
            }
            group.push(segment.clone());
            after = next.base;
        }
        (!group.is_empty()).then_some((group, after))
    }
}
