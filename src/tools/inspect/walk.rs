//! Walks through one partition's segments, and checks each batch, its records and the continuity of the offsets.

use std::io;

use super::indexes::IndexCheck;
use super::reader::{SegmentPart, SegmentReader};
use super::{Damage, Event, SegmentFile};
use crate::protocol::batch::{BatchError, Decompressor, Header, MAX_STORED_RECORDS_BYTES, RecordIter};
use crate::protocol::ids::Offset;

/// Calls `visit` for every segment, batch and piece of damage in `segments`. Fails only if `visit` does, because a file
/// that cannot be read is reported as damage.
pub fn walk(segments: &[SegmentFile], visit: impl FnMut(Event<'_>) -> io::Result<()>) -> io::Result<()> {
    let mut walk = Walk {
        visit,
        inflater: Decompressor::new(MAX_STORED_RECORDS_BYTES),
        next: None,
        alternative_next: None,
    };
    segments.iter().try_for_each(|segment| walk.segment(segment))
}

struct Walk<V> {
    visit: V,
    inflater: Decompressor,
    /// The offset that must come next, if that is known.
    next: Option<Offset>,
    /// After a batch with an unexpected base offset, the offset that comes next if that base offset was right and the
    /// log has a hole. Either this or `next` is then accepted.
    alternative_next: Option<Offset>,
}

impl<V: FnMut(Event<'_>) -> io::Result<()>> Walk<V> {
    fn segment(&mut self, segment: &SegmentFile) -> io::Result<()> {
        (self.visit)(Event::Segment(segment))?;
        if let Some(expected) = self.expected_instead_of(segment.base) {
            let problem = format!(
                "the segment is named for offset {}, so the log is not continuous",
                segment.base
            );
            self.report(segment, 0, expected, problem)?;
        }
        self.next = Some(segment.base);
        self.alternative_next = None;
        let mut reader = match SegmentReader::open(segment) {
            Ok(reader) => reader,
            Err(error) => return self.report_unreadable(segment, 0, &error),
        };
        let mut indexes = IndexCheck::open_both(segment);
        let mut after_damage = false;
        while reader.byte < segment.size_bytes {
            let byte = reader.byte;
            let expected = self.next.unwrap_or(segment.base);
            match reader.read(expected) {
                Ok(SegmentPart::Batch(header, batch)) => {
                    let is_continuous = self.check_continuity(segment, byte, &header)?;
                    if is_continuous {
                        indexes
                            .iter_mut()
                            .for_each(|index| index.check_batch(byte, &header, after_damage));
                        self.check_leader_epoch(segment, byte, &header)?;
                    }
                    after_damage = !is_continuous;
                    match checked_records(&mut self.inflater, &header, batch) {
                        Ok(records) => (self.visit)(Event::Batch {
                            byte,
                            header: &header,
                            records,
                        })?,
                        Err(error) => self.report(segment, byte, header.base_offset, error.to_string())?,
                    }
                }
                Ok(SegmentPart::Damaged { problem, next_offset }) => {
                    self.next = next_offset;
                    self.alternative_next = None;
                    after_damage = true;
                    self.report(segment, byte, expected, problem)?;
                }
                Err(error) => return self.report_unreadable(segment, byte, &error),
            }
        }
        let mut index_damage = indexes.into_iter().filter_map(|index| index.finish(after_damage));
        index_damage.try_for_each(|damage| (self.visit)(Event::Damage(damage)))
    }

    /// Reports a batch whose leader epoch differs from the checkpoint's. No checksum covers a batch's leader epoch.
    fn check_leader_epoch(&mut self, segment: &SegmentFile, byte: u64, header: &Header) -> io::Result<()> {
        let Some(known) = segment
            .known_epochs
            .as_ref()
            .filter(|known| header.base_offset < known.end)
        else {
            return Ok(());
        };
        let epoch = known.epochs.epoch_at(header.base_offset);
        if epoch == header.leader_epoch {
            return Ok(());
        }
        let problem = format!(
            "the batch has leader epoch {}, and not {epoch}",
            header.leader_epoch
        );
        self.report(segment, byte, header.base_offset, problem)
    }

    /// Returns whether the batch starts where the previous one ended, and reports it if not. No checksum covers a base
    /// offset, so an unexpected one may itself be damaged or may follow a hole in the log. The next batch is accepted
    /// if it continues from either the expected offset or the one that was found, so that one fault is not reported
    /// twice.
    fn check_continuity(&mut self, segment: &SegmentFile, byte: u64, header: &Header) -> io::Result<bool> {
        let Some(expected) = self.expected_instead_of(header.base_offset) else {
            self.next = Some(header.next_offset());
            self.alternative_next = None;
            return Ok(true);
        };
        self.next = Some(expected + header.last_offset_delta.into() + 1);
        self.alternative_next = Some(header.next_offset());
        let problem = format!(
            "the batch starts at offset {}, so the log is not continuous",
            header.base_offset
        );
        self.report(segment, byte, expected, problem).map(|()| false)
    }

    /// Returns the offset that was expected, or `None` if `found` is acceptable.
    fn expected_instead_of(&self, found: Offset) -> Option<Offset> {
        self.next
            .filter(|&next| next != found && self.alternative_next != Some(found))
    }

    fn report_unreadable(&mut self, segment: &SegmentFile, byte: u64, error: &io::Error) -> io::Result<()> {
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
        (self.visit)(Event::Damage(Damage {
            path: segment.path.clone(),
            byte,
            offset,
            problem,
        }))
    }
}

/// Decompresses and checks the records of `batch`, and returns their bytes. Offsets may be missing, because compaction
/// can remove any or all of the records.
fn checked_records<'a>(
    inflater: &'a mut Decompressor,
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
            return Err(BatchError::Invalid(
                "a record is newer than the batch's largest timestamp",
            ));
        }
        count += 1;
        last_delta = record.offset_delta;
    }
    if count != header.record_count {
        return Err(BatchError::Invalid(
            "the batch's record count does not match its records",
        ));
    }
    Ok(records)
}
