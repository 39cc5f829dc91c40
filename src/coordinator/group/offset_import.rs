//! Reduces a partition of Kafka's `__consumer_offsets` to the offsets that are in force.
//!
//! Members are left out: they join again, and need not wait for their old sessions to run out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::OVERHEAD_BYTES;
use super::offsets::Offsets;
use super::pending::Pending;
use super::record::{Change, ClassicGroup, Committed, Record};
use crate::protocol::ids::{LeaderEpoch, Offset, ProducerId, Uuid};
use crate::protocol::wire::{DecodeError, Reader};

#[derive(Default)]
struct Group {
    offsets: Offsets,
    pending: Pending,
}

#[derive(Default)]
pub struct Adoption {
    groups: BTreeMap<Arc<str>, Group>,
    in_transaction: BTreeMap<ProducerId, BTreeSet<Arc<str>>>,
    bytes: usize,
    /// The types of the records that belong to neither a classic nor a consumer group.
    pub unknown_kinds: BTreeSet<i16>,
}

impl Adoption {
    /// Roughly what it takes in memory.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Applies a stored record, which may be part of a producer's transaction.
    pub fn replay(
        &mut self,
        key: &[u8],
        value: Option<&[u8]>,
        producer_id: Option<ProducerId>,
    ) -> Result<(), DecodeError> {
        let record = match Reader::new(key, 0, false).value()? {
            0 | 1 => Record::decode(key, value)?,
            2..=8 | 16 => None,
            kind => {
                self.unknown_kinds.insert(kind);
                None
            }
        };
        let Some(Record { group: id, change: Change::Offset(topic, partition, value) }) = record else {
            return Ok(());
        };
        match (producer_id, value) {
            (Some(producer_id), Some(value)) => {
                self.change(&id, |group| group.pending.add(&topic, partition, producer_id, value));
                self.in_transaction.entry(producer_id).or_default().insert(id);
            }
            (_, value) => self.change(&id, |group| {
                group.pending.supersede(&topic, partition);
                group.offsets.set(&topic, partition, value);
            }),
        }
        Ok(())
    }

    pub fn open_transactions(&self) -> Vec<ProducerId> {
        self.in_transaction.keys().copied().collect()
    }

    pub fn end_transaction(&mut self, producer_id: ProducerId, commits: bool) {
        for id in self.in_transaction.remove(&producer_id).unwrap_or_default() {
            self.change(&id, |group| {
                for ((topic, partition), value) in group.pending.end(producer_id, commits) {
                    group.offsets.set(&topic, partition, Some(value));
                }
            });
        }
    }

    fn change(&mut self, id: &Arc<str>, change: impl FnOnce(&mut Group)) {
        let weigh = |group: &Group| OVERHEAD_BYTES + id.len() + group.offsets.bytes() + group.pending.bytes();
        let mut group =
            self.groups.remove(id).inspect(|group| self.bytes -= weigh(group)).unwrap_or_default();
        change(&mut group);
        if !group.offsets.is_empty() || !group.pending.is_empty() {
            self.bytes += weigh(&group);
            self.groups.insert(id.clone(), group);
        }
    }

    /// Each group's offsets for the partitions that `topic_id` knows, and then one record that makes it an
    /// empty group as of `now_ms`. Its offsets' retention counts from then.
    /// An offset beyond the end that `imported` gives moves back to it, and the flag says that one did.
    pub fn into_records(
        self,
        now_ms: i64,
        imported: impl Fn(&str, i32) -> Option<(Uuid, Offset)>,
    ) -> impl Iterator<Item = (Arc<str>, Vec<Record>, bool)> {
        self.groups.into_iter().filter_map(move |(id, group)| {
            let mut was_ahead = false;
            let kept = group.offsets.iter().filter_map(|(topic, partition, value)| {
                let (topic_id, end) = imported(topic, partition)
                    .filter(|(id, _)| [*id, Uuid::NONE].contains(&value.topic_id))?;
                let mut value = Committed { topic_id, ..value.clone() };
                if value.offset > end {
                    (value.offset, value.leader_epoch, was_ahead) = (end, LeaderEpoch::NONE, true);
                }
                Some(Change::Offset(topic.clone(), partition, Some(value)))
            });
            let empty =
                ClassicGroup { protocol_type: "consumer".into(), state_ms: now_ms, ..Default::default() };
            let changes = kept.chain([Change::Classic(Some(empty))]);
            let records: Vec<_> = changes.map(|change| Record { group: id.clone(), change }).collect();
            (records.len() > 1).then_some((id, records, was_ahead))
        })
    }
}
