//! Follows transactions through a compaction pass, like Kafka's `CleanedTransactionMetadata`. It tells which batches
//! were aborted, and which markers are still needed.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Log, LogError};
use crate::protocol::batch::Header;
use crate::protocol::ids::{Offset, ProducerId};
use crate::runtime::env::Disk;

/// The aborted transactions are loaded for this many offsets at a time, which bounds their memory.
const WINDOW_OFFSETS: i64 = 16_384;

/// The transaction state of one compaction pass. The pass must present the batches in offset order.
#[derive(Default)]
pub(super) struct Ledger {
    /// Each producer's aborted transactions in the current window of offsets, in order.
    aborted: FxHashMap<ProducerId, Vec<(Offset, Offset)>>,
    /// The end of the current window.
    known_below: Offset,
    /// The producers whose current transaction still has a record after compaction.
    unended: FxHashSet<ProducerId>,
}

impl Ledger {
    /// Returns whether the batch holds records of an aborted transaction.
    pub async fn is_aborted<D: Disk>(&mut self, log: &Log<D>, header: &Header) -> Result<bool, LogError> {
        let offset = header.base_offset;
        if !header.is_transactional() || header.is_control() {
            return Ok(false);
        }
        if offset >= self.known_below {
            self.known_below = offset + WINDOW_OFFSETS;
            self.aborted.clear();
            for it in log.aborted_in(&log.segments_with_aborts(offset), offset..self.known_below).await? {
                self.aborted.entry(it.producer_id).or_default().push((it.first, it.marker));
            }
        }
        let of_producer = self.aborted.get(&header.producer_id).map_or(&[][..], Vec::as_slice);
        let next = of_producer.get(of_producer.partition_point(|(_, marker)| *marker < offset));
        Ok(next.is_some_and(|(first, _)| *first <= offset))
    }

    /// Takes note of a batch as compaction has left it. If it still has records, its transaction's marker must stay.
    pub fn note_kept(&mut self, header: &Header) {
        if header.is_transactional() && header.record_count > 0 {
            self.unended.insert(header.producer_id);
        }
    }

    /// Returns whether this marker must stay however old it is, which is so if its transaction still has records. A
    /// producer's last marker also stays, so that a replica that copied some of the records before they were compacted
    /// away is sure to see the transaction end.
    pub fn needs_marker<D: Disk>(&mut self, log: &Log<D>, header: &Header) -> bool {
        self.unended.remove(&header.producer_id)
            || log.producers().last_marker(header.producer_id) == header.base_offset
    }
}
