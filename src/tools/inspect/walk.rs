//! Walks one partition's segments, and checks each batch, its records and its place in the log.

use std::io;

use super::indexes::IndexCheck;
use super::reader::{Piece, SegmentReader};
use super::{Damage, Event, SegmentFile};
use crate::protocol::batch::{BatchError, Header, Inflater, RecordIter};
use crate::protocol::ids::Offset;

const MAX_DECOMPRESSED_BYTES: usize = 256 << 20;

/// Tells `visit` of all that `segments` hold. It fails only if `visit` does: an unreadable file is damage.
pub fn walk(segments: &[SegmentFile], visit: impl FnMut(Event<'_>) -> io::Result<()>) -> io::Result<()> {
    let mut walk = Walk { visit, inflater: Inflater::new(MAX_DECOMPRESSED_BYTES), next: None, or_next: None };
    segments.iter().try_for_each(|segment| walk.segment(segment))
}

struct Walk<V> {
    visit: V,
    inflater: Inflater,
    /// The offset that must come next, if that is known.
    next: Option<Offset>,
    /// After a batch that was out of place, what comes next if its base offset was right after all.
    or_next: Option<Offset>,
}

impl<V: FnMut(Event<'_>) -> io::Result<()>> Walk<V> {
    fn segment(&mut self, segment: &SegmentFile) -> io::Result<()> {
        (self.visit)(Event::Segment(segment))?;
        if let Some(expected) = self.expected_instead_of(segment.base) {
            let problem =
                format!("the segment is named for offset {}, so the log is not continuous", segment.base);
            self.report(segment, 0, expected, problem)?;
        }
        (self.next, self.or_next) = (Some(segment.base), None);
        let mut reader = match SegmentReader::open(segment) {
            Ok(reader) => reader,
            Err(error) => return self.give_up(segment, 0, &error),
        };
        let mut indexes = IndexCheck::both(segment);
        let mut after_damage = false;
        while reader.byte < segment.size_bytes {
            let byte = reader.byte;
            let expected = self.next.unwrap_or(segment.base);
            match reader.read(expected) {
                Ok(Piece::Batch(header, batch)) => {
                    let in_place = self.place(segment, byte, &header)?;
                    if in_place {
                        indexes.iter_mut().for_each(|index| index.note(byte, &header, after_damage));
                    }
                    after_damage = !in_place;
                    let known = segment
                        .epochs_below
                        .as_ref()
                        .filter(|(end, _)| in_place && header.base_offset < *end);
                    let epoch = known.map(|(_, epochs)| epochs.epoch_at(header.base_offset));
                    if let Some(epoch) = epoch.filter(|epoch| *epoch != header.leader_epoch) {
                        let problem =
                            format!("the batch has leader epoch {}, and not {epoch}", header.leader_epoch);
                        self.report(segment, byte, header.base_offset, problem)?;
                    }
                    match sound_records(&mut self.inflater, &header, batch) {
                        Ok(records) => (self.visit)(Event::Batch { byte, header: &header, records })?,
                        Err(error) => self.report(segment, byte, header.base_offset, error.to_string())?,
                    }
                }
                Ok(Piece::Unsound(problem, next)) => {
                    (self.next, self.or_next, after_damage) = (next, None, true);
                    self.report(segment, byte, expected, problem)?;
                }
                Err(error) => return self.give_up(segment, byte, &error),
            }
        }
        let mut wrong = indexes.into_iter().filter_map(|index| index.finish(after_damage));
        wrong.try_for_each(|damage| (self.visit)(Event::Damage(damage)))
    }

    /// Whether the batch follows on the last. No checksum covers a base offset, so one that is wrong may
    /// stand alone or may mark a hole. Either way it is reported once.
    fn place(&mut self, segment: &SegmentFile, byte: u64, header: &Header) -> io::Result<bool> {
        let Some(expected) = self.expected_instead_of(header.base_offset) else {
            (self.next, self.or_next) = (Some(header.next_offset()), None);
            return Ok(true);
        };
        self.next = Some(expected + header.last_offset_delta.into() + 1);
        self.or_next = Some(header.next_offset());
        let problem =
            format!("the batch starts at offset {}, so the log is not continuous", header.base_offset);
        self.report(segment, byte, expected, problem).map(|()| false)
    }

    fn expected_instead_of(&self, found: Offset) -> Option<Offset> {
        self.next.filter(|&next| next != found && self.or_next != Some(found))
    }

    fn give_up(&mut self, segment: &SegmentFile, byte: u64, error: &io::Error) -> io::Result<()> {
        let offset = self.next.take().unwrap_or(segment.base);
        self.report(segment, byte, offset, format!("it cannot be read: {error}"))
    }

    fn report(
        &mut self,
        segment: &SegmentFile,
        byte: u64,
        offset: Offset,
        problem: String,
    ) -> io::Result<()> {
        (self.visit)(Event::Damage(Damage { path: segment.path.clone(), byte, offset, problem }))
    }
}

/// The decompressed records of `batch`. Compaction may have removed any of them, or all.
fn sound_records<'a>(
    inflater: &'a mut Inflater,
    header: &Header,
    batch: &'a [u8],
) -> Result<&'a [u8], BatchError> {
    if header.last_offset_delta < 0 {
        return Err(BatchError::Invalid("the batch ends before it starts"));
    }
    let records = inflater.records(header, batch)?;
    let mut count = 0;
    let mut last_delta = -1;
    for record in RecordIter::new(header, records) {
        let record = record?;
        if record.offset_delta <= last_delta || record.offset_delta > header.last_offset_delta {
            return Err(BatchError::OffsetDelta(count, record.offset_delta));
        }
        if record.timestamp_ms > header.max_timestamp_ms {
            return Err(BatchError::Invalid("a record is newer than the batch's largest timestamp"));
        }
        (count, last_delta) = (count + 1, record.offset_delta);
    }
    if count != header.record_count {
        return Err(BatchError::Invalid("the batch's record count does not match its records"));
    }
    Ok(records)
}
