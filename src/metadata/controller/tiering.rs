//! The controller's part in tiered storage: which topics may be tiered, which manifest of a partition is current,
//! which deleted topics still have objects, and which generation the cluster is in.

use super::{Operation, Proposal};
use crate::config::{Overrides, REMOTE_STORAGE_ENABLE, check_tiering_change, is_tiered};
use crate::metadata::{Partition, PartitionChange, ProtocolVersion, RemoteDeletion};
use crate::protocol::ids::{TopicIdPartition, Uuid};
use crate::protocol::wire::{ApiError, ErrorCode, structs};
use crate::storage::generation::StoreGeneration;
use crate::storage::remote::{ObjectId, TieredLog};

structs! {
    /// Makes a manifest that the leader has stored the partition's current one. It is ignored unless the manifest was
    /// written in the current leader epoch, and `previous` is still the current one. So of two manifests that build on
    /// the same one, at most one ever counts.
    CommitManifest { key: TopicIdPartition, previous: ObjectId, tiered: TieredLog }
    /// Records that the objects of a deleted topic are gone.
    FinishRemoteDeletion { topic_id: Uuid }
    /// Begins the generation after `current`, whose object is stored. It is ignored if that has already begun.
    AdvanceStoreGeneration { current: StoreGeneration, next_random: u64 }
}

impl Operation for CommitManifest {
    type Reply = ();

    fn decide(self, proposal: &mut Proposal<'_>) {
        let Some(partition) = proposal.draft.partition(self.key) else {
            return;
        };
        let next = self.tiered.manifest;
        let is_valid = proposal.draft.protocol_version >= ProtocolVersion::TIERING
            && next.leader_epoch == partition.leader_epoch
            && partition.tiered_or_default().manifest == self.previous
            && next.sequence > self.previous.sequence;
        if is_valid {
            // The partition epoch stays as it is. Raising it would cancel the handovers and changes of the ISR that
            // are under way, and a busy partition commits a manifest every second.
            let partition = Partition {
                tiered: Some(Box::new(self.tiered)),
                ..partition.clone()
            };
            proposal.add(PartitionChange {
                topic_id: self.key.topic_id,
                index: self.key.index,
                partition,
            });
        }
    }
}

impl Operation for FinishRemoteDeletion {
    type Reply = ();

    fn decide(self, proposal: &mut Proposal<'_>) {
        if proposal.draft.remote_deletions.contains(&self.topic_id) {
            proposal.add(RemoteDeletion {
                topic_id: self.topic_id,
                is_finished: true,
            });
        }
    }
}

impl Operation for AdvanceStoreGeneration {
    type Reply = ();

    fn decide(self, proposal: &mut Proposal<'_>) {
        let draft = &proposal.draft;
        if draft.protocol_version >= ProtocolVersion::TIERING && draft.store_generation == self.current {
            proposal.add(StoreGeneration {
                number: self.current.number.saturating_add(1),
                random: self.next_random,
            });
        }
    }
}

impl Proposal<'_> {
    /// Checks that a topic's settings may change from `before` to `after`, as far as that turns tiering on or off.
    pub(super) fn check_tiering(&self, before: &Overrides, after: &Overrides) -> Result<(), ApiError> {
        check_tiering_change(before, after)?;
        if is_tiered(before) || !is_tiered(after) {
            return Ok(());
        }
        let refuse = |reason: String| {
            Err(ErrorCode::INVALID_CONFIG
                .because(format!("{REMOTE_STORAGE_ENABLE} must be false, since {reason}")))
        };
        if self.draft.protocol_version < ProtocolVersion::TIERING {
            return refuse("not every node runs a release with tiered storage yet".to_owned());
        }
        match self
            .draft
            .nodes
            .values()
            .find(|node| node.is_broker() && !node.has_object_store)
        {
            Some(node) => refuse(format!("node {} was started without --object-store", node.id)),
            None => Ok(()),
        }
    }
}
