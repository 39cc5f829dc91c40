//! Finds the acquired records among the batches of a ShareFetch response, and collects their acknowledgements.

use crate::protocol::batch::{BatchError, Decompressor, Record, RecordIter, batches};
use crate::protocol::ids::Offset;
use crate::protocol::wire::acknowledge_type::{ACCEPT, GAP, REJECT, RELEASE};
use crate::protocol::wire::{AcknowledgementBatch, AcquiredRecords, SharePartitionAcknowledgements};

/// What a consumer says about a record that it has acquired.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[repr(i8)]
pub enum Acknowledgement {
    /// The record is done
    Accept = ACCEPT,
    /// Deliver the record again, until it reaches the delivery limit
    Release = RELEASE,
    /// Give the record up, and send it to the dead-letter topic if the group has one
    Reject = REJECT,
}

/// What one fetch has acquired in one partition. The batches may also hold records that were not acquired.
pub struct Acquired {
    pub partition: i32,
    pub ranges: Vec<AcquiredRecords>,
    pub batches: Vec<u8>,
}

/// One acquired record.
pub struct Delivery<'a> {
    pub offset: Offset,
    /// How often the record has been delivered, including this time.
    pub count: i16,
    pub record: Record<'a>,
}

impl Acquired {
    /// Passes each acquired record to `handle`, and returns the acknowledgements of all acquired offsets. Those without a
    /// record, as after compaction or for a transaction's marker, are acknowledged as gaps.
    pub fn handle_each<E: From<BatchError>>(
        &self,
        inflater: &mut Decompressor,
        mut handle: impl FnMut(Delivery<'_>) -> Result<Acknowledgement, E>,
    ) -> Result<SharePartitionAcknowledgements, E> {
        let mut ranges = self.ranges.clone();
        ranges.sort_by_key(|range| range.first_offset);
        let mut unanswered = ranges.into_iter().peekable();
        let mut runs = Runs::default();
        for batch in batches(&self.batches) {
            let (header, batch) = batch?;
            if !header.checksum_matches(batch) {
                return Err(BatchError::Checksum.into());
            }
            if header.is_control() {
                continue;
            }
            for record in RecordIter::new(&header, inflater.records(&header, batch)?) {
                let record = record?;
                let offset = header.base_offset + record.offset_delta.into();
                while let Some(passed) = unanswered.next_if(|range| range.last_offset < offset) {
                    runs.push(passed.first_offset, passed.last_offset, GAP);
                }
                if let Some(range) = unanswered.peek_mut().filter(|range| range.first_offset <= offset) {
                    runs.push(range.first_offset, offset + -1, GAP);
                    range.first_offset = offset + 1;
                    let count = range.delivery_count;
                    runs.push(
                        offset,
                        offset,
                        handle(Delivery {
                            offset,
                            count,
                            record,
                        })? as i8,
                    );
                }
            }
        }
        unanswered.for_each(|range| runs.push(range.first_offset, range.last_offset, GAP));
        Ok(SharePartitionAcknowledgements {
            partition_index: self.partition,
            acknowledgement_batches: runs.0,
        })
    }
}

/// Acknowledgements in rising order, with one entry for each run of offsets that have the same type.
#[derive(Default)]
struct Runs(Vec<AcknowledgementBatch>);

impl Runs {
    fn push(&mut self, first_offset: Offset, last_offset: Offset, kind: i8) {
        match self.0.last_mut() {
            _ if last_offset < first_offset => {}
            Some(run) if run.last_offset + 1 == first_offset && run.acknowledge_types == [kind] => {
                run.last_offset = last_offset;
            }
            _ => self.0.push(AcknowledgementBatch {
                first_offset,
                last_offset,
                acknowledge_types: vec![kind],
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::batch::{BatchBuilder, Compression};

    /// Returns a batch with `count` records from `base_offset` on.
    fn batch(base_offset: i64, count: usize) -> Vec<u8> {
        let mut builder = BatchBuilder::default();
        (0..count).for_each(|_| builder.push(0, None, Some(b"job"), &[]));
        let mut bytes = Vec::new();
        builder.finish(Compression::None, None, &mut bytes).unwrap();
        bytes[..8].copy_from_slice(&base_offset.to_be_bytes());
        bytes
    }

    #[test]
    fn only_acquired_records_are_delivered_and_missing_offsets_are_gaps() {
        let range = |(first, last, delivery_count)| AcquiredRecords {
            first_offset: Offset(first),
            last_offset: Offset(last),
            delivery_count,
        };
        let acquired = Acquired {
            partition: 0,
            ranges: [(1, 1, 3), (3, 11, 1), (14, 15, 1)].map(range).into(),
            batches: [batch(0, 5), batch(10, 3)].concat(),
        };
        let mut delivered = Vec::new();
        let acknowledged = acquired.handle_each(&mut Decompressor::new(1024), |delivery| {
            delivered.push((delivery.offset.0, delivery.count));
            Ok::<_, BatchError>(match delivery.offset.0 {
                11 => Acknowledgement::Reject,
                _ => Acknowledgement::Accept,
            })
        });
        assert_eq!(delivered, [(1, 3), (3, 1), (4, 1), (10, 1), (11, 1)]);
        let runs = acknowledged.unwrap().acknowledgement_batches.into_iter();
        assert_eq!(
            Vec::from_iter(runs.map(|run| (run.first_offset.0, run.last_offset.0, run.acknowledge_types[0]))),
            [
                (1, 1, ACCEPT),
                (3, 4, ACCEPT),
                (5, 9, GAP),
                (10, 10, ACCEPT),
                (11, 11, REJECT),
                (14, 15, GAP)
            ]
        );
    }
}
