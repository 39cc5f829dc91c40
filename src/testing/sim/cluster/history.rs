//! The history of what the brokers have told the clients about records, leaders and committed offsets. Recording a fact
//! panics if it contradicts an earlier one.

use std::collections::{BTreeMap, BTreeSet};

use super::Partition;
use crate::protocol::batch::{BatchBuilder, Header, RecordIter};
use crate::protocol::ids::{BrokerId, LeaderEpoch, Offset, ProducerId};

/// The unique id of a record that a simulated producer wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordId {
    /// The producer's number, from [`History::register_writer`].
    pub writer: u8,
    pub sequence: u16,
}

/// A record as a simulated producer wrote it, without the filler bytes of its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TestRecord {
    pub id: RecordId,
    pub key: u8,
    pub is_tombstone: bool,
}

impl TestRecord {
    /// Adds this record to a batch. The id goes in a record header, because a tombstone has no value to hold it.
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

    /// Decodes the records of a batch, and returns each with its offset.
    pub fn all_in(header: Header, batch: &[u8]) -> impl Iterator<Item = (Offset, Self)> {
        RecordIter::new(&header, &batch[Header::LEN..])
            .map(Result::unwrap)
            .map(move |record| {
                let (Some((_, Some(&[writer, high, low]))), Some(&[key])) =
                    (record.headers().next(), record.key)
                else {
                    panic!("nobody wrote the batch at {}", header.base_offset)
                };
                let id = RecordId {
                    writer,
                    sequence: u16::from_be_bytes([high, low]),
                };
                (
                    header.base_offset + record.offset_delta.into(),
                    Self {
                        id,
                        key,
                        is_tombstone: record.value.is_none(),
                    },
                )
            })
    }
}

/// The offsets that a coordinator may rightly return for the group of [`super::committer`].
#[derive(Clone, Default)]
pub struct Commits {
    /// The last offset that a coordinator acknowledged.
    pub known: Option<Offset>,
    /// The offsets that were sent and never acknowledged. A delayed request may still take effect, even after later
    /// commits.
    pub in_doubt: BTreeSet<Offset>,
}

/// A record that was acknowledged under `acks=1`, so that perhaps only the leader has it.
pub struct UnreplicatedRecord {
    pub partition: Partition,
    pub offset: Offset,
    pub record: TestRecord,
}

/// The facts that the clients have learned about records, leaders and committed offsets.
#[derive(Default)]
pub struct History {
    pub commits: Commits,
    pub unreplicated: Vec<UnreplicatedRecord>,
    /// Each writer's producer id, by the writer's number. A writer that is not idempotent has none.
    producer_ids: Vec<Option<ProducerId>>,
    /// The committed records, which are those that were acknowledged under `acks=all` or that a consumer has read.
    pub records: BTreeMap<Partition, BTreeMap<Offset, TestRecord>>,
    /// The offset of each committed record, for detecting duplicates and reordering.
    offsets: BTreeMap<RecordId, Offset>,
    /// The leader epoch of the batch in which a consumer first read each offset.
    batch_epochs: BTreeMap<(Partition, Offset), LeaderEpoch>,
    /// The leader of each partition in each leader epoch.
    leaders: BTreeMap<(Partition, LeaderEpoch), BrokerId>,
    /// The broker that acknowledged each `acks=1` batch, by the batch's first record. Such a batch is never sent twice,
    /// so that broker must have been the leader in the epoch that the batch is stamped with.
    appenders: BTreeMap<RecordId, BrokerId>,
}

impl History {
    /// Returns the number of a new writer. Panics if its producer id was given out before.
    pub fn register_writer(&mut self, id: Option<ProducerId>) -> u8 {
        assert!(
            id.is_none() || !self.producer_ids.contains(&id),
            "{id:?} was given out twice"
        );
        self.producer_ids.push(id);
        self.producer_ids.len() as u8 - 1
    }

    /// Records the leader of an epoch. Panics if another broker was named for the same epoch.
    pub fn record_leader(&mut self, partition: Partition, epoch: LeaderEpoch, leader: BrokerId) {
        if leader != BrokerId::NONE {
            let first = *self.leaders.entry((partition, epoch)).or_insert(leader);
            assert_eq!(first, leader, "two leaders: {partition:?} in epoch {epoch}");
        }
    }

    /// Returns the leader of the partition's highest known epoch.
    pub fn latest_leader(&self, partition: Partition) -> Option<BrokerId> {
        let (_, leader) = self
            .leaders
            .iter()
            .rfind(|((led, _epoch), _)| *led == partition)?;
        Some(*leader)
    }

    /// Returns the offset after the last record that is known to be committed.
    pub fn committed_end(&self, partition: Partition) -> Offset {
        self.records
            .get(&partition)
            .and_then(BTreeMap::last_key_value)
            .map_or(Offset(0), |(&last, _)| last + 1)
    }

    /// Treats the records that were acknowledged under `acks=1` as committed. A run without faults must not lose them.
    pub fn expect_every_acknowledged_record(&mut self) {
        for UnreplicatedRecord {
            partition,
            offset,
            record,
        } in std::mem::take(&mut self.unreplicated)
        {
            self.record_committed(partition, offset, record);
        }
    }

    pub fn record_appender(&mut self, id: RecordId, broker: BrokerId) {
        self.appenders.insert(id, broker);
    }

    /// Records that `record` is committed at `offset`. Panics if the offset holds another record, if the record is also
    /// at another offset, or if an idempotent producer's records are out of order.
    pub fn record_committed(&mut self, partition: Partition, offset: Offset, record: TestRecord) {
        let id = record.id;
        let first = *self
            .records
            .entry(partition)
            .or_default()
            .entry(offset)
            .or_insert(record);
        assert_eq!(
            first, record,
            "lost: {partition:?} has another record at {offset}"
        );
        let first = *self.offsets.entry(id).or_insert(offset);
        assert_eq!(first, offset, "duplicated: {partition:?} has {id:?} twice");
        if self.producer_ids[usize::from(id.writer)].is_some() {
            let before = self
                .offsets
                .range(..id)
                .next_back()
                .filter(|(other, _)| other.writer == id.writer);
            let after = self
                .offsets
                .range(id..)
                .nth(1)
                .filter(|(other, _)| other.writer == id.writer);
            let follows_previous = before.is_none_or(|(_, &previous)| previous < offset);
            let precedes_next = after.is_none_or(|(_, &next)| next > offset);
            assert!(
                follows_previous && precedes_next,
                "reordered: {partition:?} has {id:?} at {offset}, but also {before:?} and {after:?}"
            );
        }
    }

    /// Records a batch that a consumer has fetched, and checks its checksum, its records and its leader epoch.
    pub fn record_fetched_batch(&mut self, partition: Partition, header: Header, batch: &[u8]) {
        assert!(
            header.checksum_matches(batch),
            "{partition:?} has a damaged batch at {}",
            header.base_offset
        );
        for (offset, record) in TestRecord::all_in(header, batch) {
            self.record_committed(partition, offset, record);
            let first = *self
                .batch_epochs
                .entry((partition, offset))
                .or_insert(header.leader_epoch);
            assert_eq!(
                first, header.leader_epoch,
                "lost: {partition:?} has another epoch at {offset}"
            );
            if let Some(broker) = self.appenders.remove(&record.id) {
                self.record_leader(partition, header.leader_epoch, broker);
            }
        }
    }
}
