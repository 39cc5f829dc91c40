//! All that clients were told. It panics as soon as two statements contradict each other.

use std::collections::{BTreeMap, BTreeSet};

use super::Partition;
use crate::protocol::batch::{BatchBuilder, Header, RecordIter};
use crate::protocol::ids::{BrokerId, LeaderEpoch, Offset, ProducerId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordId {
    pub writer: u8,
    pub sequence: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Written {
    pub id: RecordId,
    pub key: u8,
    pub is_tombstone: bool,
}

impl Written {
    /// The id is in a header, because a tombstone has no value.
    pub fn push_to(self, builder: &mut BatchBuilder, timestamp_ms: i64, value_bytes: usize) {
        let [high, low] = self.id.sequence.to_be_bytes();
        let value = (!self.is_tombstone).then(|| vec![low; value_bytes]);
        builder.push(
            timestamp_ms,
            Some(&[self.key]),
            value.as_deref(),
            &[("", Some(&[self.id.writer, high, low]))],
        );
    }

    pub fn all_in(header: Header, batch: &[u8]) -> impl Iterator<Item = (Offset, Self)> {
        RecordIter::new(&header, &batch[Header::LEN..]).map(Result::unwrap).map(move |record| {
            let (Some((_, Some(&[writer, high, low]))), Some(&[key])) = (record.headers().next(), record.key)
            else {
                panic!("nobody wrote the batch at {}", header.base_offset)
            };
            let id = RecordId { writer, sequence: u16::from_be_bytes([high, low]) };
            (
                header.base_offset + record.offset_delta.into(),
                Self { id, key, is_tombstone: record.value.is_none() },
            )
        })
    }
}

/// The offsets that the committer's group may have.
#[derive(Clone, Default)]
pub struct Commits {
    /// What a coordinator last acknowledged.
    pub known: Option<Offset>,
    /// Sent and never acknowledged. One that was held up on its way may still land, even after later ones.
    pub in_doubt: BTreeSet<Offset>,
}

#[derive(Default)]
pub struct Ledger {
    pub commits: Commits,
    /// What was acknowledged under `acks=1`.
    pub unreplicated: Vec<(Partition, Offset, Written)>,
    /// By writer.
    producer_ids: Vec<Option<ProducerId>>,
    /// What was acknowledged under `acks=all`, or seen by a consumer.
    pub records: BTreeMap<Partition, BTreeMap<Offset, Written>>,
    offsets: BTreeMap<RecordId, Offset>,
    batch_epochs: BTreeMap<(Partition, Offset), LeaderEpoch>,
    leaders: BTreeMap<(Partition, LeaderEpoch), BrokerId>,
    /// Who acknowledged a batch that was sent only once, and so led the epoch that it is stamped with.
    appenders: BTreeMap<RecordId, BrokerId>,
}

impl Ledger {
    pub fn new_writer(&mut self, id: Option<ProducerId>) -> u8 {
        assert!(id.is_none() || !self.producer_ids.contains(&id), "{id:?} was given out twice");
        self.producer_ids.push(id);
        self.producer_ids.len() as u8 - 1
    }

    pub fn led(&mut self, partition: Partition, epoch: LeaderEpoch, leader: BrokerId) {
        if leader != BrokerId::NONE {
            let first = *self.leaders.entry((partition, epoch)).or_insert(leader);
            assert_eq!(first, leader, "two leaders: {partition:?} in epoch {epoch}");
        }
    }

    pub fn latest_leader(&self, partition: Partition) -> Option<BrokerId> {
        Some(*self.leaders.iter().rfind(|(key, _)| key.0 == partition)?.1)
    }

    /// The offset after the last record that is known to be committed.
    pub fn committed_end(&self, partition: Partition) -> Offset {
        self.records
            .get(&partition)
            .and_then(BTreeMap::last_key_value)
            .map_or(Offset(0), |(&last, _)| last + 1)
    }

    /// From here on, `acks=1` has promised as much as `acks=all`.
    pub fn expect_every_acknowledged_record(&mut self) {
        for (partition, offset, record) in std::mem::take(&mut self.unreplicated) {
            self.committed(partition, offset, record);
        }
    }

    pub fn appended_by(&mut self, id: RecordId, broker: BrokerId) {
        self.appenders.insert(id, broker);
    }

    pub fn committed(&mut self, partition: Partition, offset: Offset, record: Written) {
        let id = record.id;
        let first = *self.records.entry(partition).or_default().entry(offset).or_insert(record);
        assert_eq!(first, record, "lost: {partition:?} has another record at {offset}");
        let first = *self.offsets.entry(id).or_insert(offset);
        assert_eq!(first, offset, "duplicated: {partition:?} has {id:?} twice");
        if self.producer_ids[usize::from(id.writer)].is_some() {
            let before = self.offsets.range(..id).next_back().filter(|other| other.0.writer == id.writer);
            let after = self.offsets.range(id..).nth(1).filter(|other| other.0.writer == id.writer);
            assert!(
                before.is_none_or(|other| *other.1 < offset) && after.is_none_or(|other| *other.1 > offset),
                "reordered: {partition:?} has {id:?} at {offset}, but also {before:?} and {after:?}"
            );
        }
    }

    /// A consumer got this batch.
    pub fn seen(&mut self, partition: Partition, header: Header, batch: &[u8]) {
        assert!(header.matches(batch), "{partition:?} has a damaged batch at {}", header.base_offset);
        for (offset, record) in Written::all_in(header, batch) {
            self.committed(partition, offset, record);
            let first = *self.batch_epochs.entry((partition, offset)).or_insert(header.leader_epoch);
            assert_eq!(first, header.leader_epoch, "lost: {partition:?} has another epoch at {offset}");
            if let Some(broker) = self.appenders.remove(&record.id) {
                self.led(partition, header.leader_epoch, broker);
            }
        }
    }
}
