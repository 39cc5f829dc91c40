//! Follows transactions through a compaction pass, like Kafka's `CleanedTransactionMetadata`. It tells which batches
//! were aborted, and which markers are still needed.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Log, LogError};
use crate::protocol::batch::Header;
use crate::protocol::ids::{Offset, ProducerId};
use crate::runtime::env::Disk;

/// The aborted transactions are loaded for this many offsets at a time, which bounds their memory.
const WINDOW_OFFSETS: i64 = 16_384;

/// The offsets that an aborted transaction spans, up to and including its marker.
struct AbortedRange {
    first: Offset,
    marker: Offset,
}

/// The transaction state of one compaction pass. The pass must present the batches in offset order.
#[derive(Default)]
pub(super) struct CleanedTransactions {
    /// Each producer's aborted transactions in the current window of offsets, in order.
    aborted: FxHashMap<ProducerId, Vec<AbortedRange>>,
    /// The end of the current window.
    known_below: Offset,
    /// The producers whose current transaction still has a record after compaction.
    with_kept_records: FxHashSet<ProducerId>,
}

impl CleanedTransactions {
    /// Returns whether the batch holds records of an aborted transaction.
    pub async fn is_aborted<D: Disk>(&mut self, log: &Log<D>, header: &Header) -> Result<bool, LogError> {
        let offset = header.base_offset;
        if !header.is_transactional() || header.is_control() {
            return Ok(false);
        }
        if offset >= self.known_below {
            self.known_below = offset + WINDOW_OFFSETS;
            self.aborted.clear();
            let segments = log.segments_with_aborts(offset);
            for txn in log.aborted_in(&segments, offset..self.known_below).await? {
                let range = AbortedRange {
                    first: txn.first_offset,
                    marker: txn.marker_offset,
                };
                self.aborted.entry(txn.producer_id).or_default().push(range);
            }
        }
        let of_producer = self
            .aborted
            .get(&header.producer_id)
            .map_or(&[][..], Vec::as_slice);
        let next = of_producer.get(of_producer.partition_point(|range| range.marker < offset));
        Ok(next.is_some_and(|range| range.first <= offset))
    }

    /// Takes note of a batch as compaction has left it. If it still has records, its transaction's marker must stay.
    pub fn note_kept(&mut self, header: &Header) {
        if header.is_transactional() && header.record_count > 0 {
            self.with_kept_records.insert(header.producer_id);
        }
    }

    /// Returns whether this marker must stay however old it is, which is so if its transaction still has records. A
    /// producer's last marker also stays, so that a replica that copied some of the records before they were compacted
    /// away is sure to see the transaction end.
    pub fn needs_marker<D: Disk>(&mut self, log: &Log<D>, header: &Header) -> bool {
        self.with_kept_records.remove(&header.producer_id)
            || log.producers().last_marker(header.producer_id) == header.base_offset
    }
}
