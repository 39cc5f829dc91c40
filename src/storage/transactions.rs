//! Tracks the transactions that are open in a partition, and derives its last stable offset from them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::protocol::batch::Header;
use crate::protocol::ids::{Offset, ProducerId};
use crate::protocol::wire::structs;

/// The most ended transactions that are remembered while their markers are above the high watermark. Only a long
/// recovery gets near this, because it reads many markers while the high watermark stands still. A follower that must
/// truncate past a forgotten marker copies the partition afresh.
const MAX_UNREPLICATED: usize = 65_536;

structs! {
    /// The transactions as a checkpoint holds them. `all` has the ended ones whose markers may not be committed, and
    /// then the open ones.
    StoredTransactions { all: Vec<Transaction>, forgotten_below: Offset }
    /// One producer's transaction in this partition.
    #[derive(Copy)]
    Transaction {
        producer_id: ProducerId,
        /// The producer's epoch.
        epoch: i16,
        first_offset: Offset,
        /// The offset of the commit or abort marker, or `NONE` while the transaction is open.
        marker_offset: Offset = Offset::NONE,
        /// The wall-clock time at which this replica got the transaction's first batch.
        begun_ms: i64,
    }
}

structs! {
    /// An aborted transaction, as an entry of Kafka's `.txnindex` describes it.
    #[derive(Copy, Eq)]
    AbortedTxn {
        producer_id: ProducerId,
        first_offset: Offset,
        /// The offset of the abort marker.
        marker_offset: Offset,
        /// Every transaction that began below this offset had ended when the marker was written.
        last_stable_offset: Offset,
    }
}

impl AbortedTxn {
    /// The size of an entry in bytes.
    pub const LEN: usize = 34;

    /// Returns the entry's bytes: a 16-bit version of 0, and then the four fields.
    pub fn encode(self) -> [u8; Self::LEN] {
        let mut entry = [0; Self::LEN];
        let numbers = [
            self.producer_id.0,
            self.first_offset.0,
            self.marker_offset.0,
            self.last_stable_offset.0,
        ];
        entry[2..].copy_from_slice(numbers.map(i64::to_be_bytes).as_flattened());
        entry
    }

    pub fn decode(entry: [u8; Self::LEN]) -> Self {
        let number = |index: usize| i64::from_be_bytes(entry[2..].as_chunks().0[index]);
        Self {
            producer_id: ProducerId(number(0)),
            first_offset: Offset(number(1)),
            marker_offset: Offset(number(2)),
            last_stable_offset: Offset(number(3)),
        }
    }
}

/// The transactions of one partition that hold back its last stable offset. The number of open ones needs no limit
/// here. Before its first batch, the leader has verified each with its coordinator, whose own state is bounded by
/// `raudal.transaction.memory.bytes`.
#[derive(Default)]
pub struct Transactions {
    open: BTreeMap<ProducerId, Transaction>,
    /// The first offset of each open transaction, so that the earliest is found quickly.
    open_first_offsets: BTreeSet<Offset>,
    /// The ended transactions whose markers may still be above the high watermark, in the order of their markers. A
    /// truncation that removes a marker opens its transaction again.
    unreplicated: VecDeque<Transaction>,
    /// The transactions with a marker below this offset have been forgotten.
    forgotten_below: Offset,
}

impl Transactions {
    /// Restores the state that a checkpoint holds.
    pub fn new(stored: &StoredTransactions) -> Self {
        let (open, unreplicated): (VecDeque<_>, _) = stored
            .all
            .iter()
            .partition(|txn| txn.marker_offset == Offset::NONE);
        Self {
            open_first_offsets: open.iter().map(|txn: &Transaction| txn.first_offset).collect(),
            open: open.into_iter().map(|txn| (txn.producer_id, txn)).collect(),
            unreplicated,
            forgotten_below: stored.forgotten_below,
        }
    }

    /// Returns the state to put in a checkpoint.
    pub fn stored(&self) -> StoredTransactions {
        StoredTransactions {
            all: self
                .unreplicated
                .iter()
                .chain(self.open.values())
                .copied()
                .collect(),
            forgotten_below: self.forgotten_below,
        }
    }

    /// Returns the producer's open transaction.
    #[inline]
    pub fn open_of(&self, producer_id: ProducerId) -> Option<&Transaction> {
        self.open.get(&producer_id)
    }

    /// Returns all open transactions.
    pub fn open(&self) -> impl Iterator<Item = &Transaction> {
        self.open.values()
    }

    /// Opens a transaction for a transactional batch, unless its producer has one open. A batch that compaction has
    /// emptied opens none, because its marker may be gone too and the transaction would never end.
    pub fn note_batch(&mut self, header: &Header, now_ms: i64) {
        if header.record_count > 0 && !self.open.contains_key(&header.producer_id) {
            let &Header {
                producer_id,
                producer_epoch: epoch,
                base_offset: first,
                ..
            } = header;
            self.open.insert(
                producer_id,
                Transaction {
                    producer_id,
                    epoch,
                    first_offset: first,
                    marker_offset: Offset::NONE,
                    begun_ms: now_ms,
                },
            );
            self.open_first_offsets.insert(first);
        }
    }

    /// Ends the producer's open transaction with the marker at offset `marker`. Returns the `.txnindex` entry, which
    /// the caller stores if the marker aborts, or `None` if no transaction was open.
    pub fn end(&mut self, producer_id: ProducerId, marker: Offset) -> Option<AbortedTxn> {
        let ended = self.open.remove(&producer_id)?;
        self.open_first_offsets.remove(&ended.first_offset);
        self.unreplicated.push_back(Transaction {
            marker_offset: marker,
            ..ended
        });
        if self.unreplicated.len() > MAX_UNREPLICATED {
            self.forget_replicated(self.unreplicated[0].marker_offset + 1);
        }
        let last_stable_offset = self.open_first_offsets.first().copied().unwrap_or(marker + 1);
        Some(AbortedTxn {
            producer_id,
            first_offset: ended.first_offset,
            marker_offset: marker,
            last_stable_offset,
        })
    }

    /// Forgets the ended transactions whose markers are below the high watermark. Only a truncation after an unclean
    /// election can remove such a marker, and it checks [`Self::remembers`] first.
    #[inline]
    pub fn forget_replicated(&mut self, high_watermark: Offset) {
        while let Some(committed) = self
            .unreplicated
            .pop_front_if(|txn| txn.marker_offset < high_watermark)
        {
            self.forgotten_below = committed.marker_offset + 1;
        }
    }

    /// Returns the first offset of the earliest transaction that is open or whose marker is not committed, or the high
    /// watermark if that is lower. `read_committed` consumers read only below this offset.
    #[inline]
    pub fn last_stable_offset(&mut self, high_watermark: Offset) -> Offset {
        self.forget_replicated(high_watermark);
        let firsts = self
            .unreplicated
            .iter()
            .map(|txn| txn.first_offset)
            .chain(self.open_first_offsets.first().copied());
        firsts.fold(high_watermark, Offset::min)
    }

    /// Returns whether enough is remembered to tell which transactions were open at `offset`.
    pub fn remembers(&self, offset: Offset) -> bool {
        offset >= self.forgotten_below
    }
}

impl StoredTransactions {
    /// Undoes the batches from `offset` on, for a truncation. A transaction that loses its marker is open again.
    pub fn rewind(&mut self, offset: Offset) {
        self.all.retain(|txn| txn.first_offset < offset);
        for txn in self.all.iter_mut().filter(|txn| txn.marker_offset >= offset) {
            txn.marker_offset = Offset::NONE;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::batch::{BatchBuilder, Compression, ProducerSequence};

    fn batch(id: i64, offset: i64) -> Header {
        let mut builder = BatchBuilder::default();
        builder.push(0, None, None, &[]);
        let header = builder.finish(
            Compression::None,
            Some(ProducerSequence::new(ProducerId(id), 0, 0)),
            &mut Vec::new(),
        );
        Header {
            base_offset: Offset(offset),
            ..header.unwrap()
        }
    }

    /// Returns the state after producer 1 has written at offsets 10 and 12, and producer 2 at 11.
    fn interleaved() -> Transactions {
        let mut transactions = Transactions::default();
        [batch(1, 10), batch(2, 11), batch(1, 12)]
            .iter()
            .for_each(|txn| transactions.note_batch(txn, 0));
        transactions
    }

    #[test]
    fn a_transaction_holds_readers_back_until_its_marker_is_committed() {
        let mut transactions = interleaved();
        assert_eq!(transactions.last_stable_offset(Offset(5)), Offset(5));
        transactions.end(ProducerId(1), Offset(13));
        assert_eq!(transactions.last_stable_offset(Offset(13)), Offset(10));
        assert_eq!(transactions.last_stable_offset(Offset(14)), Offset(11));
        transactions.end(ProducerId(2), Offset(14));
        assert_eq!(transactions.last_stable_offset(Offset(15)), Offset(15));
    }

    #[test]
    fn an_index_entry_names_the_whole_transaction_and_what_was_still_open() {
        let aborted = interleaved().end(ProducerId(1), Offset(13)).unwrap();
        assert_eq!(
            (
                aborted.first_offset,
                aborted.marker_offset,
                aborted.last_stable_offset
            ),
            (Offset(10), Offset(13), Offset(11))
        );
        assert_eq!(AbortedTxn::decode(aborted.encode()), aborted);
    }

    #[test]
    fn an_emptied_batch_opens_nothing() {
        let mut transactions = Transactions::default();
        transactions.note_batch(
            &Header {
                record_count: 0,
                ..batch(1, 10)
            },
            0,
        );
        assert_eq!(transactions.end(ProducerId(1), Offset(11)), None);
    }

    #[test]
    fn truncation_reopens_what_loses_its_marker_and_drops_what_loses_its_start() {
        let mut transactions = interleaved();
        transactions.end(ProducerId(1), Offset(13));
        let mut stored = transactions.stored();
        stored.rewind(Offset(11));
        let open: Vec<_> = Transactions::new(&stored)
            .open()
            .map(|txn| (txn.producer_id, txn.first_offset))
            .collect();
        assert_eq!(open, [(ProducerId(1), Offset(10))]);
    }

    #[test]
    fn a_committed_marker_cannot_be_undone() {
        let mut transactions = interleaved();
        transactions.end(ProducerId(1), Offset(13));
        assert!(transactions.remembers(Offset(13)));
        transactions.forget_replicated(Offset(14));
        assert_eq!(
            [13, 14].map(|offset| transactions.remembers(Offset(offset))),
            [false, true]
        );
    }
}
