//! Verifies stored batches before they are served, and finds out how far any damage reaches.

use std::cell::Cell;
use std::rc::Rc;

use super::integrity::DamagedRange;
use super::scan::{LOOKUP_WINDOW_BYTES, Scan};
use super::segment::{OffsetEntry, Segment};
use super::{Log, LogError, Position};
use crate::protocol::batch::Header;
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::runtime::env::{Disk, Signal};

/// How much of a segment is read at a time while it is being verified.
pub(super) const VERIFY_WINDOW_BYTES: usize = 256 << 10;

/// Counters of the damage that a shard's logs have found, and a signal for the tasks that scrub, repair and report it.
#[derive(Default)]
pub struct DamageStats {
    pub damaged_ranges: Cell<u64>,
    pub repaired_bytes: Cell<u64>,
    pub scrubbed_bytes: Cell<u64>,
    changes: Cell<u64>,
    changed: Signal,
}

impl DamageStats {
    /// Returns how many times a log has been found damaged, has been repaired or found intact, or has come to need a
    /// scrub.
    pub fn changes(&self) -> u64 {
        self.changes.get()
    }

    /// Counts such a change and wakes the tasks that wait for one.
    pub fn note_change(&self) {
        self.changes.update(|count| count + 1);
        self.changed.notify();
    }

    /// Waits until [`Self::changes`] differs from `changes`.
    pub async fn changed_since(&self, changes: u64) {
        self.changed.until(|| self.changes() != changes).await;
    }
}

/// The outcome of verifying the batch at one position.
pub(super) enum VerifyOutcome {
    /// The batch is intact, and ends at this position.
    Batch(Position),
    /// The batch is damaged, and so is the rest of this range.
    Damage(DamagedRange),
}

impl Position {
    /// Returns the position after the batch with this header, which starts at `self`.
    pub(super) fn after(self, header: &Header) -> Self {
        Self {
            offset: header.next_offset(),
            byte: self.byte + header.size_bytes as u64,
            ..self
        }
    }
}

impl<D: Disk> Scan<'_, D> {
    /// Verifies the batch at `at`, in a segment that may be read up to `end`. No checksum covers a batch's offset or
    /// its leader epoch, so those two are compared with their expected values.
    pub(super) async fn verify_batch(
        &mut self,
        at: Position,
        end: Position,
        has_expected_epoch: impl Fn(&Header) -> bool,
    ) -> Result<VerifyOutcome, LogError> {
        let verified = async {
            let header = self.header(at.byte).await?;
            self.check_offset(at.byte, &header, Some(at.offset))?;
            self.verify(at.byte, &header, None).await?;
            match has_expected_epoch(&header) {
                true => Ok(at.after(&header)),
                false => Err(self.damage(at.byte, format!("leader epoch {} is wrong", header.leader_epoch))),
            }
        };
        let reason = match verified.await {
            Ok(next) => return Ok(VerifyOutcome::Batch(next)),
            Err(LogError::Damaged { reason, .. }) => reason,
            Err(LogError::Disk(error)) if error.has_lost_bytes() => error.source.to_string(),
            Err(error) => return Err(error),
        };
        Ok(VerifyOutcome::Damage(DamagedRange {
            from: at,
            to: self.next_intact(at, end).await?,
            reason,
        }))
    }

    /// Returns where intact batches resume after the damaged one at `bad`, or `end` if that cannot be told. Only the
    /// damaged batch's own header and the offset index are used to find the place. A search through the bytes could
    /// mistake a record's value for a batch.
    async fn next_intact(&mut self, bad: Position, end: Position) -> Result<Position, LogError> {
        if let Some(header) = none_if_damaged(self.header(bad.byte).await)? {
            let next = bad.after(&Header {
                base_offset: bad.offset,
                ..header
            });
            if next.offset > bad.offset
                && self
                    .intact_header(next.byte)
                    .await?
                    .is_some_and(|found| found.base_offset == next.offset)
            {
                return Ok(next);
            }
        }
        let segment = self.segment;
        let storage = self.storage();
        let index = &segment.offsets;
        let before = index
            .bisect(storage, |entry| segment.offset_entry(entry).byte <= bad.byte)
            .await;
        for entry_number in before.map_or(index.len(), |found| found.count_before)..index.len() {
            let Ok(entry) = index.entry(storage, entry_number).await else {
                break;
            };
            let OffsetEntry { last_offset, byte } = segment.offset_entry(entry);
            if byte > bad.byte
                && let Some(header) = self.intact_header(byte).await?
                && header.last_offset() == last_offset
                && header.base_offset > bad.offset
            {
                return Ok(Position {
                    offset: header.base_offset,
                    byte,
                    ..bad
                });
            }
            D::yield_if_needed().await;
        }
        Ok(end)
    }

    /// Returns the header at `byte`, if a batch with a correct checksum starts there.
    async fn intact_header(&mut self, byte: u64) -> Result<Option<Header>, LogError> {
        let verified = async {
            let header = self.header(byte).await?;
            self.verify(byte, &header, None).await.map(|()| header)
        };
        none_if_damaged(verified.await)
    }
}

/// Turns an error that means damage into `None`, and passes any other error on.
pub(super) fn none_if_damaged<T>(outcome: Result<T, LogError>) -> Result<Option<T>, LogError> {
    match outcome {
        Err(error) if error.is_damage() => Ok(None),
        other => other.map(Some),
    }
}

impl<D: Disk> Log<D> {
    /// Returns whether a stored batch has the leader epoch that the log knows for its offset. Any epoch passes if the
    /// log knows none.
    pub(super) fn has_expected_epoch(&self, header: &Header) -> bool {
        [header.leader_epoch, LeaderEpoch::NONE].contains(&self.epochs().epoch_at(header.base_offset))
    }

    /// Like [`Scan::verify_batch`], and also records the outcome in the segment. New damage is logged and counted.
    pub(super) async fn verify_batch(
        &self,
        scan: &mut Scan<'_, D>,
        at: Position,
        end: Position,
    ) -> Result<VerifyOutcome, LogError> {
        let segment = scan.segment;
        if let Some(known) = segment.integrity.damage_at(at.byte) {
            return Ok(VerifyOutcome::Damage(known));
        }
        let outcome = scan
            .verify_batch(at, end, |header| self.has_expected_epoch(header))
            .await?;
        // If the log was truncated or deleted meanwhile, its bytes are gone on purpose and must not count as damage.
        self.check_online()?;
        segment.check_not_truncated()?;
        match &outcome {
            VerifyOutcome::Batch(next) => segment.integrity.mark_verified(at.byte..next.byte),
            VerifyOutcome::Damage(range) if segment.integrity.damage_at(at.byte).is_none() => {
                let error = segment.damage(range);
                let first = range.from.offset;
                let last = range.to.offset + -1;
                tracing::error!("{error}; offsets {first} to {last} cannot be read from this replica");
                segment.integrity.note_damage(range.clone());
                self.storage.damage_stats.damaged_ranges.update(|count| count + 1);
                self.note_damage();
            }
            VerifyOutcome::Damage(_) => {}
        }
        Ok(outcome)
    }

    /// Finds the batches that [`Self::read`] would return, and verifies them on the way. `end` is how far `segment` may
    /// be read. Returns the first byte and the end of the batches. Damage to the first batch is an error, while later
    /// damage only ends the range early.
    pub(super) async fn verified_range(
        &self,
        segment: &Rc<Segment<D>>,
        end: Position,
        offset: Offset,
        below: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<(u64, Position), LogError> {
        let window_bytes = max_bytes
            .saturating_add(LOOKUP_WINDOW_BYTES)
            .min(VERIFY_WINDOW_BYTES);
        let mut scan = Scan::new(&self.storage, segment, end.byte, window_bytes);
        let mut at = scan
            .indexed_position(|last_offset, _| last_offset <= offset)
            .await?;
        let mut start = at.byte;
        let mut intact_from = at.byte;
        while at.byte < end.byte {
            let is_too_far = |next: Position| next.offset > below || next.byte - start > max_bytes as u64;
            let claimed = none_if_damaged(scan.header(at.byte).await)?.map(|header| at.after(&header));
            if at.byte > start && claimed.is_some_and(is_too_far) {
                break;
            }
            // A batch before the wanted offset is only skipped, so it is enough that it was verified earlier.
            let outcome = match claimed.filter(|next| segment.is_known_intact(at.byte..next.byte)) {
                Some(next) if next.offset <= offset => VerifyOutcome::Batch(next),
                _ => self.verify_batch(&mut scan, at, end).await?,
            };
            match outcome {
                VerifyOutcome::Batch(next) if next.offset <= offset => {
                    at = next;
                    start = next.byte;
                }
                VerifyOutcome::Batch(next) if is_too_far(next) && (!at_least_one || next.offset > below) => {
                    break;
                }
                VerifyOutcome::Batch(next) => at = next,
                VerifyOutcome::Damage(range) if range.to.offset <= offset => {
                    at = range.to;
                    start = range.to.byte;
                    intact_from = range.to.byte;
                }
                VerifyOutcome::Damage(range) if at.byte == start => return Err(segment.damage(&range)),
                VerifyOutcome::Damage(_) => break,
            }
        }
        // Each read from the disk during this walk marked the page that it shared with an earlier batch as unverified.
        // Record the whole range as verified again.
        segment.integrity.mark_verified(intact_from..at.byte);
        Ok((start, at))
    }

    /// Reports a failure to read `segment`, and returns the error for the reader. If the failure means damage and the
    /// log has no known damage yet, it requests a scrub. If the partition has other replicas, damage is returned as the
    /// retriable [`LogError::AwaitsRepair`].
    pub(super) fn read_failure(&self, segment: &Segment<D>, error: LogError) -> LogError {
        if !error.is_damage() {
            segment.report(&error);
            return error;
        }
        if !self.is_damaged() {
            segment.report(&error);
            self.request_scrub();
        }
        if self.has_other_replicas() {
            LogError::AwaitsRepair(Box::new(error))
        } else {
            error
        }
    }
}
