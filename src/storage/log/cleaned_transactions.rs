//! Follows transactions through a pass of compaction: which batches were aborted, and which markers
//! still have records to end.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Log, LogError};
use crate::protocol::batch::Header;
use crate::protocol::ids::{Offset, ProducerId};
use crate::runtime::env::Disk;

/// How many offsets' aborted transactions are held at a time.
const WINDOW_OFFSETS: i64 = 16_384;

/// It must be shown the batches in order.
#[derive(Default)]
pub(super) struct Ledger {
    /// The first offset and the marker of each, in order.
    aborted: FxHashMap<ProducerId, Vec<(Offset, Offset)>>,
    known_below: Offset,
    /// The producers whose current transaction has kept a record.
    unended: FxHashSet<ProducerId>,
}

impl Ledger {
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

    pub fn note_kept(&mut self, header: &Header) {
        if header.is_transactional() && header.record_count > 0 {
            self.unended.insert(header.producer_id);
        }
    }

    /// Whether a marker must stay however old it is. A producer's last does, so that a replica that copied
    /// some of its records before they were compacted away is sure to see them ended.
    pub fn needs_marker<D: Disk>(&mut self, log: &Log<D>, header: &Header) -> bool {
        self.unended.remove(&header.producer_id)
            || log.producers().last_marker(header.producer_id) == header.base_offset
    }
}
