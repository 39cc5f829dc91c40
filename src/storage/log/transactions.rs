//! Transactions in a log: markers, the last stable offset, and which batches were aborted.

use std::cell::Ref;
use std::ops::Range;
use std::rc::Rc;

use super::checking::unless_damaged;
use super::read::Found;
use super::segment::{Segment, Summary};
use super::{Log, LogError, Storage};
use crate::protocol::batch::Marker;
use crate::protocol::ids::{LeaderEpoch, Offset, ProducerId};
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::Disk;
use crate::storage::producers::Producers;
use crate::storage::transactions::Aborted;

/// Changes when a producer's transaction in the log ends, or might have. Whatever a coordinator has said
/// of that transaction holds only while this is as it was before it was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seal(pub LeaderEpoch, Offset);

impl<D: Disk> Log<D> {
    pub fn producers(&self) -> Ref<'_, Producers> {
        self.producers.borrow()
    }

    /// No record below this belongs to a transaction that is undecided.
    #[inline]
    pub fn last_stable_offset(&self) -> Offset {
        let high_watermark = self.high_watermark();
        match self.producers.borrow_mut().transactions.stable_below(high_watermark) {
            stable if stable < high_watermark => stable.max(self.start_offset()),
            stable => stable,
        }
    }

    pub fn seal_of(&self, producer_id: ProducerId) -> Seal {
        Seal(self.epochs().latest(), self.producers().last_marker(producer_id))
    }

    /// Ends a producer's transaction, and says whether that took a marker. A coordinator numbers its
    /// decisions, so that a delayed copy of one cannot end the next transaction.
    pub fn append_marker(
        self: &Rc<Self>,
        producer: (ProducerId, i16),
        marker: Marker,
        decision: Offset,
    ) -> Result<bool, ErrorCode> {
        if !self.producers().is_news(producer, marker, decision)? {
            return Ok(false);
        }
        let (header, body) = marker.batch(producer, D::wall_ms());
        self.append_own(header, &body).map_err(|error| error.code())?;
        self.producers.borrow_mut().note_decision(producer.0, decision);
        Ok(true)
    }

    /// Like [`Self::read`], up to the last stable offset, and with the aborted transactions in the range.
    pub async fn read_committed(
        &self,
        offset: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<(Found<D>, Vec<Aborted>), LogError> {
        // Taken together with the segment to read, since compaction drops records and their entries at once.
        let stable = self.last_stable_offset();
        let indexed = self.segments_with_aborts(offset);
        let found =
            self.read_below(self.durability.secured(), stable, offset, max_bytes, at_least_one).await?;
        let aborted = match found.slice.as_ref().filter(|_| !indexed.is_empty()) {
            Some(slice) => Box::pin(self.aborted_in(&indexed, offset..slice.next_offset)).await?,
            None => Vec::new(),
        };
        Ok((found, aborted))
    }

    pub(super) fn segments_with_aborts(&self, from: Offset) -> Vec<Rc<Segment<D>>> {
        self.segments.all()[self.segments.index_of(from)..]
            .iter()
            .filter(|segment| segment.aborts.len() > 0)
            .cloned()
            .collect()
    }

    /// The aborted transactions that have a part in `offsets`: at most one for each batch there, and one for
    /// each transaction that was open at its start.
    pub(super) async fn aborted_in(
        &self,
        segments: &[Rc<Segment<D>>],
        offsets: Range<Offset>,
    ) -> Result<Vec<Aborted>, LogError> {
        let mut found = Vec::new();
        for segment in segments {
            let is_complete = collect_aborted(&self.storage, segment, &offsets, &mut found).await;
            if is_complete.is_err() {
                segment.aborts.doubt();
            }
            // This comes second, so that it covers the entries that were just read from the disk.
            if !self.are_aborts_sound(segment).await? {
                return Err(LogError::Offline);
            } else if is_complete? {
                break;
            }
        }
        Ok(found)
    }

    /// Compares a segment's `.txnindex` with its checksum, unless that has been done since it came from the disk.
    pub(super) async fn are_aborts_sound(&self, segment: &Segment<D>) -> Result<bool, LogError> {
        if let Some(doubts) = segment.aborts.begin_check().filter(|_| !segment.are_aborts_damaged.get()) {
            let Summary { abort_entries, abort_checksum: expected, .. } = segment.summary.get();
            let computed = segment.aborts.checksum(&self.storage, abort_entries).await;
            let computed = unless_damaged(computed.map_err(LogError::from))?;
            self.check_online()?;
            segment.aborts.note_checked(doubts);
            let mut summary = segment.summary.get();
            if computed.is_none() || abort_entries > 0 && expected.is_some_and(|it| Some(it) != computed) {
                tracing::error!("{} is damaged, and will be rebuilt", segment.aborts.path().display());
                summary.index_damaged = true;
                segment.are_aborts_damaged.set(true);
                self.note_damage();
            } else if abort_entries > 0 && summary.abort_entries == abort_entries {
                // A checkpoint of format 1 has no checksum, so the entries get one now.
                summary.abort_checksum = computed;
            }
            segment.summary.set(summary);
        }
        Ok(!segment.are_aborts_damaged.get())
    }
}

/// Says whether no later segment can have a transaction with a part in `offsets`.
async fn collect_aborted<D: Disk>(
    storage: &Storage<D>,
    Segment { aborts, .. }: &Segment<D>,
    offsets: &Range<Offset>,
    found: &mut Vec<Aborted>,
) -> Result<bool, LogError> {
    let (first, _) = aborts.bisect(storage, |entry| Aborted::decode(entry).marker < offsets.start).await?;
    for place in first..aborts.len() {
        let aborted = Aborted::decode(aborts.entry(storage, place).await?);
        found.extend((aborted.first < offsets.end).then_some(aborted));
        if aborted.stable_below >= offsets.end {
            return Ok(true);
        }
        if place % 1024 == 1023 {
            D::yield_if_needed().await;
        }
    }
    Ok(false)
}
