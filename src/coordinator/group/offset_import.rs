//! Extracts the current committed offsets from a partition of Kafka's `__consumer_offsets`, for `raudal log import`.
//!
//! Members are not imported. Otherwise the consumers that join after the import would have to wait for the sessions of
//! the imported members to time out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::OVERHEAD_BYTES;
use super::offsets::Offsets;
use super::pending_offsets::PendingOffsets;
use super::record::{Change, CommittedOffset, Record, StoredClassicGroup};
use crate::protocol::ids::{LeaderEpoch, Offset, PartitionIndex, ProducerId, Uuid};
use crate::protocol::wire::{DecodeError, Reader};

#[derive(Default)]
struct Group {
    offsets: Offsets,
    pending_offsets: PendingOffsets,
}

/// The offsets that the records replayed so far add up to.
#[derive(Default)]
pub struct OffsetImport {
    groups: BTreeMap<Arc<str>, Group>,
    /// For each producer with an open transaction, the groups in which it has pending offsets.
    groups_by_producer: BTreeMap<ProducerId, BTreeSet<Arc<str>>>,
    bytes: usize,
    /// The key types of the skipped records that belong to neither a classic nor a consumer group.
    pub unknown_kinds: BTreeSet<i16>,
}

/// A partition whose records were imported.
pub struct ImportedPartition {
    pub topic_id: Uuid,
    pub end: Offset,
}

/// A group's offsets, in the form to store.
pub struct ImportedGroup {
    pub id: Arc<str>,
    pub records: Vec<Record>,
    /// Whether any offset lay beyond the end of its partition, and was moved back.
    pub was_ahead: bool,
}

impl OffsetImport {
    /// Returns an estimate of the memory that the offsets take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Applies one of Kafka's records. `producer_id` is set if the record was written in a transaction.
    pub fn replay(
        &mut self,
        key: &[u8],
        value: Option<&[u8]>,
        producer_id: Option<ProducerId>,
    ) -> Result<(), DecodeError> {
        let record = match Reader::new(key, 0, false).value()? {
            // Key types 0 and 1 are offset commits.
            0 | 1 => Record::decode(key, value)?,
            // These key types describe classic and consumer groups and their members.
            2..=8 | 16 => None,
            kind => {
                self.unknown_kinds.insert(kind);
                None
            }
        };
        let Some(Record {
            group: id,
            change: Change::Offset(topic, partition, value),
        }) = record
        else {
            return Ok(());
        };
        match (producer_id, value) {
            (Some(producer_id), Some(value)) => {
                self.change(&id, |group| {
                    group.pending_offsets.add(&topic, partition, producer_id, value)
                });
                self.groups_by_producer.entry(producer_id).or_default().insert(id);
            }
            (_, value) => self.change(&id, |group| {
                group.pending_offsets.supersede(&topic, partition);
                group.offsets.set(&topic, partition, value);
            }),
        }
        Ok(())
    }

    /// Returns the producers whose offsets still wait for a transaction marker.
    pub fn open_transactions(&self) -> Vec<ProducerId> {
        self.groups_by_producer.keys().copied().collect()
    }

    /// Commits or aborts a producer's pending offsets.
    pub fn end_transaction(&mut self, producer_id: ProducerId, commits: bool) {
        for id in self.groups_by_producer.remove(&producer_id).unwrap_or_default() {
            self.change(&id, |group| {
                group
                    .pending_offsets
                    .end_transaction(producer_id, commits, &mut group.offsets);
            });
        }
    }

    /// Runs `change` on a group and updates the memory count. The group is kept only if it has offsets afterwards.
    fn change(&mut self, id: &Arc<str>, change: impl FnOnce(&mut Group)) {
        let bytes_of =
            |group: &Group| OVERHEAD_BYTES + id.len() + group.offsets.bytes() + group.pending_offsets.bytes();
        let existing = self.groups.remove(id);
        self.bytes -= existing.as_ref().map_or(0, bytes_of);
        let mut group = existing.unwrap_or_default();
        change(&mut group);
        if !group.offsets.is_empty() || !group.pending_offsets.is_empty() {
            self.bytes += bytes_of(&group);
            self.groups.insert(id.clone(), group);
        }
    }

    /// Returns the records to store for each group.
    ///
    /// `imported` returns the topic id and the end offset of a partition that was imported. Offsets for other
    /// partitions or for an earlier topic of the same name are dropped, as is a group that has no offsets left. An
    /// offset beyond the end moves back to the end. A group's last record says that the group became empty at `now_ms`,
    /// so the retention of its offsets counts from then.
    pub fn into_records(
        self,
        now_ms: i64,
        imported: impl Fn(&str, PartitionIndex) -> Option<ImportedPartition>,
    ) -> impl Iterator<Item = ImportedGroup> {
        self.groups.into_iter().filter_map(move |(id, group)| {
            let mut was_ahead = false;
            let mut records = Vec::new();
            for (topic, partition, value) in group.offsets.iter() {
                let Some(ImportedPartition { topic_id, end }) = imported(topic, partition) else {
                    continue;
                };
                if !value.matches_topic_id(topic_id) {
                    continue;
                }
                let mut value = CommittedOffset {
                    topic_id,
                    ..value.clone()
                };
                if value.offset > end {
                    value.offset = end;
                    value.leader_epoch = LeaderEpoch::NONE;
                    was_ahead = true;
                }
                let change = Change::Offset(topic.clone(), partition, Some(value));
                records.push(Record {
                    group: id.clone(),
                    change,
                });
            }
            if records.is_empty() {
                return None;
            }
            let empty = StoredClassicGroup {
                protocol_type: "consumer".into(),
                state_changed_ms: now_ms,
                ..Default::default()
            };
            records.push(Record {
                group: id.clone(),
                change: Change::Classic(Some(empty)),
            });
            Some(ImportedGroup {
                id,
                records,
                was_ahead,
            })
        })
    }
}
