//! Checks the broker's responses, so that a run fails if a record is lost, repeated or out of order.

use std::collections::VecDeque;

use super::stats::SendTimes;
use super::{BenchError, Result};
use crate::protocol::batch::Header;
use crate::protocol::ids::Offset;

/// The most batches by which one producer may be ahead of the consumer in one partition. It bounds the memory that an
/// end-to-end run uses when its consumer cannot keep up.
const MAX_UNRECEIVED_BATCHES: usize = 1 << 22;

fn fail<T>(partition: i32, problem: String) -> Result<T> {
    Err(BenchError::Check(format!("partition {partition} {problem}")))
}

/// Returns the sequence number that follows a batch of `records`. Sequence numbers wrap from `i32::MAX` to 0.
pub fn sequence_after(sequence: i32, records: i32) -> i32 {
    sequence.wrapping_add(records) & i32::MAX
}

/// A summary, in constant memory, of the offsets that the broker acknowledged in one partition.
#[derive(Clone, Copy, Debug, Default)]
pub struct AcknowledgedOffsets {
    pub records: i64,
    /// The sum of every acknowledged record's offset. Together with the count, it reveals a gap, or an offset that was
    /// acknowledged to two connections.
    offset_sum: i128,
    /// The offset after the last acknowledged batch.
    end: Offset,
}

/// Returns the sum of `records` consecutive offsets that start at `first`.
fn offset_sum(first: Offset, records: i64) -> i128 {
    i128::from(records) * i128::from(first.0) + i128::from(records) * i128::from(records - 1) / 2
}

impl AcknowledgedOffsets {
    /// Adds a connection's next acknowledgement. Fails if its offsets do not come after the previous ones.
    pub fn record(&mut self, partition: i32, base: Offset, records: i32) -> Result<()> {
        if base < self.end {
            return fail(
                partition,
                format!("acknowledged offset {base} after reaching {}", self.end),
            );
        }
        self.end = base + records.into();
        self.records += i64::from(records);
        self.offset_sum += offset_sum(base, records.into());
        Ok(())
    }

    pub fn merge(&mut self, other: Self) {
        self.records += other.records;
        self.offset_sum += other.offset_sum;
    }

    /// Checks that the acknowledged offsets are consecutive and begin at `start`.
    pub fn check_offsets(&self, partition: i32, start: Offset) -> Result<()> {
        if self.offset_sum != offset_sum(start, self.records) {
            return fail(
                partition,
                "acknowledged offsets with a gap or an overlap".to_owned(),
            );
        }
        Ok(())
    }
}

/// Checks that the log grew by exactly the number of records that were sent.
pub fn check_count(partition: i32, sent_records: i64, start: Offset, end: Offset) -> Result<()> {
    if end - start != sent_records {
        return fail(
            partition,
            format!("grew by {} records, but {sent_records} were sent", end - start),
        );
    }
    Ok(())
}

/// A consumer's position in a partition.
pub struct Cursor {
    pub partition: i32,
    /// The offset at which the consumer began.
    pub start: Offset,
    pub next: Offset,
}

impl Cursor {
    /// Checks that a fetched batch is intact and is the next in the log, and moves past it.
    pub fn advance(&mut self, header: &Header, batch: &[u8]) -> Result<()> {
        // The first batch may begin before `start`, because a log can start in the middle of a batch.
        let contains_start =
            self.next == self.start && (header.base_offset..=header.last_offset()).contains(&self.next);
        if header.base_offset != self.next && !contains_start {
            return fail(
                self.partition,
                format!(
                    "returned offset {} where {} was due",
                    header.base_offset, self.next
                ),
            );
        }
        if !header.checksum_matches(batch) {
            return fail(
                self.partition,
                format!("returned a bad checksum at offset {}", self.next),
            );
        }
        if header.last_offset_delta < 0 || header.record_count < 0 {
            return fail(
                self.partition,
                format!("returned a negative count at offset {}", self.next),
            );
        }
        self.next = header.next_offset();
        Ok(())
    }
}

/// The batches that one producer has sent to one partition and that the consumer has not yet received, oldest first.
#[derive(Default)]
pub struct UnreceivedBatches {
    batches: VecDeque<SentBatch>,
}

struct SentBatch {
    base_sequence: i32,
    times: SendTimes,
}

impl UnreceivedBatches {
    pub fn sent(&mut self, partition: i32, sequence: i32, times: SendTimes) -> Result<()> {
        if self.batches.len() == MAX_UNRECEIVED_BATCHES {
            return fail(
                partition,
                format!("has its consumer {MAX_UNRECEIVED_BATCHES} batches behind"),
            );
        }
        self.batches.push_back(SentBatch {
            base_sequence: sequence,
            times,
        });
        Ok(())
    }

    /// Checks that a fetched batch is the oldest one outstanding, and returns its times.
    pub fn received(&mut self, partition: i32, header: &Header) -> Result<SendTimes> {
        match self.batches.pop_front() {
            Some(SentBatch {
                base_sequence: expected,
                ..
            }) if header.has_producer() && header.base_sequence != expected => fail(
                partition,
                format!(
                    "returned sequence {} where {expected} was due",
                    header.base_sequence
                ),
            ),
            Some(batch) => Ok(batch.times),
            None => fail(
                partition,
                format!(
                    "returned a batch at offset {} that was not sent",
                    header.base_offset
                ),
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::batch::{BatchBuilder, Compression, ProducerSequence};
    use crate::protocol::ids::ProducerId;

    /// Returns a batch of two records whose base offset and base sequence are both `offset`.
    fn batch(offset: i32) -> (Header, Vec<u8>) {
        let mut builder = BatchBuilder::default();
        let mut bytes = Vec::new();
        (0..2).for_each(|_| builder.push(0, None, Some(b"value"), &[]));
        let header = builder
            .finish(
                Compression::None,
                Some(ProducerSequence::new(ProducerId(1), 0, offset)),
                &mut bytes,
            )
            .unwrap();
        (
            Header {
                base_offset: Offset(offset.into()),
                ..header
            },
            bytes,
        )
    }

    fn acknowledge(connections: &[&[i64]]) -> Result<()> {
        let mut all = AcknowledgedOffsets::default();
        for offsets in connections {
            let mut one = AcknowledgedOffsets::default();
            offsets
                .iter()
                .try_for_each(|&offset| one.record(0, Offset(offset), 2))?;
            all.merge(one);
        }
        all.check_offsets(0, Offset(10))
    }

    #[test]
    fn acknowledgements_may_interleave_but_not_skip_repeat_or_reorder() {
        assert!(acknowledge(&[&[10, 14], &[12, 16]]).is_ok());
        assert!(acknowledge(&[&[10, 14]]).is_err());
        assert!(acknowledge(&[&[10, 12], &[12, 16]]).is_err());
        assert!(acknowledge(&[&[12, 10]]).is_err());
    }

    #[test]
    fn a_log_must_grow_by_what_was_sent() {
        let grown_to = |end| check_count(0, 4, Offset(10), Offset(end)).is_ok();
        assert_eq!([13, 14, 15].map(grown_to), [false, true, false]);
    }

    #[test]
    fn a_consumer_fails_on_a_gap_a_repeat_or_a_reordering() {
        let read = |start, offsets: &[i32]| {
            let mut cursor = Cursor {
                partition: 0,
                start: Offset(start),
                next: Offset(start),
            };
            offsets
                .iter()
                .map(|&offset| batch(offset))
                .all(|(header, bytes)| cursor.advance(&header, &bytes).is_ok())
        };
        assert!(read(0, &[0, 2, 4]) && read(1, &[0, 2]));
        assert!(!read(0, &[0, 4]) && !read(0, &[0, 0]) && !read(0, &[2, 0]) && !read(0, &[0, 1]));
    }

    #[test]
    fn a_consumer_fails_on_a_changed_byte() {
        let (header, mut bytes) = batch(0);
        bytes[70] ^= 1;
        let error = Cursor {
            partition: 0,
            start: Offset(0),
            next: Offset(0),
        }
        .advance(&header, &bytes);
        assert!(error.unwrap_err().to_string().contains("checksum"));
    }

    #[test]
    fn batches_must_arrive_in_the_order_sent() {
        let mut unreceived = UnreceivedBatches::default();
        let times = |index: i32| SendTimes {
            intended_ns: 100 + index as u64,
            fill_ns: 0,
            newest_wait_ns: 0,
        };
        (0..3).for_each(|index| unreceived.sent(0, index * 2, times(index)).unwrap());
        assert_eq!(unreceived.received(0, &batch(0).0).unwrap(), times(0));
        assert!(unreceived.received(0, &batch(4).0).is_err());
        assert!(UnreceivedBatches::default().received(0, &batch(0).0).is_err());
    }

    #[test]
    fn sequence_numbers_wrap_to_zero() {
        assert_eq!(sequence_after(i32::MAX - 1, 3), 1);
    }
}
