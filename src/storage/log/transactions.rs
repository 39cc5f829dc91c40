//! Transactions in a log: markers, the last stable offset, and which batches were aborted.

use std::cell::Ref;
use std::ops::Range;
use std::rc::Rc;

use super::read::ReadResult;
use super::segment::{Segment, SegmentSummary};
use super::verification::none_if_damaged;
use super::{Log, LogError, Storage};
use crate::protocol::batch::Marker;
use crate::protocol::ids::{LeaderEpoch, Offset, ProducerId, ProducerIdAndEpoch};
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::Disk;
use crate::storage::producers::Producers;
use crate::storage::transactions::AbortedTxn;

/// The log's current leader epoch, together with the offset of a producer's last marker. The leader reads this value
/// before it verifies a transaction with the coordinator, and again just before the append. If the value has changed,
/// the transaction may have ended, and the batch would open one that nobody closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TxnStateVersion {
    pub leader_epoch: LeaderEpoch,
    last_marker: Offset,
}

impl<D: Disk> Log<D> {
    pub fn producers(&self) -> Ref<'_, Producers> {
        self.producers.borrow()
    }

    /// Forgets every producer that has no open transaction. A restore calls this, because the producers of its batches
    /// never return, and would count against the limits on producers until they expired.
    pub fn forget_idle_producers(&self) {
        let mut producers = self.producers.borrow_mut();
        producers.expire(D::wall_ms(), 0, self.end_offset());
    }

    /// Returns the last stable offset. No record below it belongs to a transaction that is undecided.
    #[inline]
    pub fn last_stable_offset(&self) -> Offset {
        let high_watermark = self.high_watermark();
        match self
            .producers
            .borrow_mut()
            .transactions
            .last_stable_offset(high_watermark)
        {
            stable if stable < high_watermark => stable.max(self.start_offset()),
            stable => stable,
        }
    }

    /// Returns the current [`TxnStateVersion`] of a producer.
    pub fn txn_state_version(&self, producer_id: ProducerId) -> TxnStateVersion {
        TxnStateVersion {
            leader_epoch: self.epochs().latest(),
            last_marker: self.producers().last_marker(producer_id),
        }
    }

    /// Appends a marker that ends the producer's transaction. Returns `false` if the marker is a repeat or outdated,
    /// and was not written. `decision` is the coordinator's number for this commit or abort, which keeps a delayed copy
    /// of the request from ending the next transaction.
    pub fn append_marker(
        self: &Rc<Self>,
        producer: ProducerIdAndEpoch,
        marker: Marker,
        decision: Offset,
    ) -> Result<bool, ErrorCode> {
        if !self.producers().needs_marker(producer, marker, decision)? {
            return Ok(false);
        }
        let (header, body) = marker.batch(producer, D::wall_ms());
        self.append_internal(header, &body)
            .map_err(|error| error.code())?;
        self.producers.borrow_mut().note_decision(producer.id, decision);
        Ok(true)
    }

    /// Like [`Self::read`], but only up to the last stable offset. Also returns the aborted transactions in the range.
    pub async fn read_committed(
        &self,
        offset: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<(ReadResult<D>, Vec<AbortedTxn>), LogError> {
        // Take the indexes in the same step as the segment to read, with no await between. Compaction drops aborted
        // records and their index entries together, so a later look could miss entries for the records that were read.
        let stable = self.last_stable_offset();
        let indexed = self.segments_with_aborts(offset);
        let found = self
            .read_below(
                self.durability.local_ack_position(),
                stable,
                offset,
                max_bytes,
                at_least_one,
            )
            .await?;
        let aborted = match found.slice.as_ref().filter(|_| !indexed.is_empty()) {
            Some(slice) => Box::pin(self.aborted_in(&indexed, offset..slice.next_offset)).await?,
            None => Vec::new(),
        };
        Ok((found, aborted))
    }

    /// Returns the segments from the one that holds `from` on that have a `.txnindex`.
    pub(super) fn segments_with_aborts(&self, from: Offset) -> Vec<Rc<Segment<D>>> {
        self.segments.all()[self.segments.index_of(from)..]
            .iter()
            .filter(|segment| segment.aborts.len() > 0)
            .cloned()
            .collect()
    }

    /// Returns the aborted transactions in the indexes of `segments` that overlap `offsets`. There is at most one for
    /// each batch in the range, and one for each transaction that was open at the range's start. A damaged `.txnindex`
    /// yields [`LogError::Offline`].
    pub(super) async fn aborted_in(
        &self,
        segments: &[Rc<Segment<D>>],
        offsets: Range<Offset>,
    ) -> Result<Vec<AbortedTxn>, LogError> {
        let mut found = Vec::new();
        for segment in segments {
            let is_complete = collect_aborted(&self.storage, segment, &offsets, &mut found).await;
            if is_complete.is_err() {
                segment.aborts.request_check();
            }
            // Verify the index after the lookup, so that the check covers the entries that were just read from the
            // disk.
            if !self.verify_abort_index(segment).await? {
                return Err(LogError::Offline);
            } else if is_complete? {
                break;
            }
        }
        Ok(found)
    }

    /// Returns whether a segment's `.txnindex` is intact. It is compared with its checksum, unless that has been done
    /// since it last came from the disk.
    pub(super) async fn verify_abort_index(&self, segment: &Segment<D>) -> Result<bool, LogError> {
        if let Some(check_requests) = segment
            .aborts
            .begin_check()
            .filter(|_| !segment.is_abort_index_damaged.get())
        {
            let SegmentSummary {
                abort_entries,
                abort_checksum: expected,
                ..
            } = segment.summary.get();
            let computed = segment.aborts.checksum(&self.storage, abort_entries).await;
            let computed = none_if_damaged(computed.map_err(LogError::from))?;
            self.check_online()?;
            segment.aborts.note_checked(check_requests);
            let mut summary = segment.summary.get();
            let differs = abort_entries > 0 && expected.is_some() && expected != computed;
            if computed.is_none() || differs {
                tracing::error!(
                    "{} is damaged, and will be rebuilt",
                    segment.aborts.path().display()
                );
                summary.index_damaged = true;
                segment.is_abort_index_damaged.set(true);
                self.note_damage();
            } else if abort_entries > 0 && summary.abort_entries == abort_entries {
                // A checkpoint of data format 1 has no checksum for the entries, so they get one now.
                summary.abort_checksum = computed;
            }
            segment.summary.set(summary);
        }
        Ok(!segment.is_abort_index_damaged.get())
    }
}

/// Adds the segment's aborted transactions that overlap `offsets` to `found`. Returns `true` if no later segment can
/// have another.
async fn collect_aborted<D: Disk>(
    storage: &Storage<D>,
    Segment { aborts, .. }: &Segment<D>,
    offsets: &Range<Offset>,
    found: &mut Vec<AbortedTxn>,
) -> Result<bool, LogError> {
    let bisection = aborts
        .bisect(storage, |entry| {
            AbortedTxn::decode(entry).marker_offset < offsets.start
        })
        .await?;
    for number in bisection.count_before..aborts.len() {
        let aborted = AbortedTxn::decode(aborts.entry(storage, number).await?);
        if aborted.first_offset < offsets.end {
            found.push(aborted);
        }
        if aborted.last_stable_offset >= offsets.end {
            return Ok(true);
        }
        if number % 1024 == 1023 {
            D::yield_if_needed().await;
        }
    }
    Ok(false)
}
