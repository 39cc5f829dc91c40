//! Builds the metadata that a surviving node starts its own cluster with, and finds the partitions that may
//! have lost records.

use std::fs;
use std::path::Path;

use serde::Serialize;

use crate::cli::text::joined;
use crate::config::is_tiered;
use crate::metadata::audit::{Action, Change, FieldChange, Kind, Origin};
use crate::metadata::{
    Image, NodeRemoval, Partition, PartitionChange, ProtocolUpgrade, ProtocolVersion, Record, ReplayError,
    Replica,
};
use crate::protocol::ids::{LeaderEpoch, NodeId, ProducerId, ShardId, Uuid};
use crate::storage::dirs::{DataDir, DataDirs};
use crate::storage::log::{IDENTITY_FILE, parse_identity, partition_dir};
use crate::storage::remote::TieredLog;

// The other nodes may have kept running without this one for any length of time, so the new cluster skips far ahead of
// the leader epochs and producer ids that they may have used. No real cluster uses this many. A 32-bit epoch can skip a
// million about two thousand times, which allows that many recoveries.
const SKIPPED_EPOCHS: i32 = 1_000_000;
const SKIPPED_PRODUCER_IDS: i64 = 1 << 40;

/// The state of the surviving node's replica of a partition, as far as that node knows.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplicaState {
    InSync,
    OutOfSync,
    Missing,
    Damaged,
}

/// The report on one partition. Its fields are the JSON output.
#[derive(Serialize)]
pub struct Finding {
    pub topic: String,
    pub partition: usize,
    pub copy: ReplicaState,
    /// The first and the last of the offsets that a group had read and that the log lacks.
    pub lost_offsets: Option<[i64; 2]>,
    /// The error that keeps the log from opening, if it is damaged.
    pub damage: Option<String>,
}

/// Returns a finding for each partition, from the metadata and the partitions' directories. No log is opened.
pub fn findings(image: &Image, node: NodeId, dirs: &DataDirs) -> Vec<Finding> {
    let of_topics = image.topics.values().flat_map(|topic| {
        topic.indexed_partitions().map(|(index, partition)| {
            let has_log =
                |dir: &DataDir| topic_id_of(&partition_dir(&dir.path, &topic.name, index)) == Some(topic.id);
            let copy = if !partition.has_replica_on(node) || !dirs.online().any(has_log) {
                ReplicaState::Missing
            } else if partition.is_electable(node) || partition.replicas.len() == 1 {
                ReplicaState::InSync
            } else {
                ReplicaState::OutOfSync
            };
            Finding {
                topic: topic.name.to_string(),
                partition: index.position(),
                copy,
                lost_offsets: None,
                damage: None,
            }
        })
    });
    of_topics.collect()
}

/// Returns the id of the topic that a partition's directory belongs to, or `None` if the directory is missing
/// or was emptied.
fn topic_id_of(dir: &Path) -> Option<Uuid> {
    parse_identity(&fs::read(dir.join(IDENTITY_FILE)).ok()?)
}

/// Returns a partition's remote segments as the recovered cluster knows them. The lost voters may have committed the
/// next manifest, whose objects would otherwise look like those of an upload that was never confirmed.
fn tiered_after_recovery(partition: &Partition) -> Box<TieredLog> {
    let mut tiered = partition.tiered_or_default();
    tiered.keeps_below_sequence = tiered.manifest.sequence.saturating_add(2);
    tiered.into()
}

/// Returns the image in which `node` is the only node, and the only replica of every partition.
pub fn standalone_image(before: &Image, node: NodeId) -> Result<Image, ReplayError> {
    let shards = before.nodes.get(&node).map_or(1, |node| node.shards.len().max(1));
    let others = before.nodes.keys().filter(|id| **id != node);
    let mut records: Vec<Record> = others.map(|&id| NodeRemoval { id }.into()).collect();
    for topic in before.topics.values() {
        for (index, old) in topic.indexed_partitions() {
            let own = old.replicas.iter().find(|replica| replica.node == node).copied();
            // A partition that had no replica on this node is assigned to its shards round-robin.
            let round_robin = Replica {
                node,
                shard: ShardId((records.len() % shards) as u16),
            };
            let partition = Partition {
                leader: node,
                leader_epoch: LeaderEpoch(old.leader_epoch.0.saturating_add(SKIPPED_EPOCHS)),
                replicas: vec![own.unwrap_or(round_robin)],
                isr: vec![node],
                partition_epoch: old.partition_epoch.saturating_add(SKIPPED_EPOCHS),
                deleted_below: old.deleted_below,
                tiered: (is_tiered(&topic.overrides) || old.tiered.is_some())
                    .then(|| tiered_after_recovery(old)),
                ..Partition::default()
            };
            records.push(
                PartitionChange {
                    topic_id: topic.id,
                    index,
                    partition,
                }
                .into(),
            );
        }
    }
    let version = ProtocolVersion::NEWEST;
    records.push(ProtocolUpgrade { version }.into());
    let nodes = FieldChange::new("nodes", Some(joined(before.nodes.keys(), ",")), Some(node));
    let change = Change::new(Kind::Cluster, "", Action::Recover).with_fields([nodes]);
    let now_ms = jiff::Timestamp::now().as_millisecond();
    let entry = before.audit.next_entry(now_ms, Origin::of_node(node), change);
    records.push(entry.into());
    let mut image = before.clone();
    records.iter().try_for_each(|record| image.replay(record))?;
    image.controller = node;
    image.nodes.entry(node).and_modify(|own| own.is_cordoned = false);
    image.next_producer_id = ProducerId(before.next_producer_id.0.saturating_add(SKIPPED_PRODUCER_IDS));
    Ok(image)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_recovery_of_an_earlier_releases_cluster_is_the_first_entry_of_its_audit_trail() {
        let after = standalone_image(&Image::default(), NodeId(1)).unwrap();
        assert!(after.has_audit_trail());
        let actions = after.audit.entries(..).map(|entry| entry.change.action);
        assert_eq!(Vec::from_iter(actions), [Action::Recover]);
    }
}
