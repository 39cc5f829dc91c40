//! The records of the metadata log. Their numbers and fields are part of the stored format.

use super::audit::AuditEntry;
use super::{Node, Partition, ProtocolVersion};
use crate::config::Overrides;
use crate::protocol::ids::{NodeId, PartitionIndex, ProducerId, Uuid};
use crate::protocol::wire::{Secret, one_of, structs};
use crate::security::acl::Acl;
use crate::security::quotas::{Entity, Rates};
use crate::security::sasl::scram::{Credential, Mechanism};
use crate::storage::generation::StoreGeneration;

structs! {
    /// Gives the cluster its id. This is the first record of every snapshot.
    Founding { cluster_id: Uuid } + {
        /// The id that the operator gave the cluster, which clients are told in place of the random `cluster_id`.
        0 => given_id: Option<Uuid> [0..],
    }
    /// Unregisters a node.
    NodeRemoval { id: NodeId }
    /// Names the node that has become the active controller.
    ControllerChange { controller: NodeId }
    /// Creates a topic without partitions. A [`PartitionChange`] follows for each partition.
    TopicCreation { id: Uuid, name: String, settings: Vec<Override> }
    /// One setting that was given a value for a topic, a group or a broker.
    Override { name: String, value: String }
    TopicDeletion { id: Uuid }
    /// Replaces all the settings that were set for a topic.
    TopicOverrides { id: Uuid, settings: Vec<Override> }
    /// Replaces all the broker settings that were altered for a node, or for the whole cluster if `node` is `None`.
    BrokerOverrides { node: Option<NodeId>, settings: Vec<Override> }
    /// Replaces all the settings that were set for a group, which need not exist. The record needs protocol version 2.
    GroupOverrides { group_id: String, settings: Vec<Override> }
    /// Replaces the state of a partition. If `index` is the topic's partition count, the record adds a partition.
    PartitionChange { topic_id: Uuid, index: PartitionIndex, partition: Partition }
    /// Records that every producer id below `next` has been reserved by some shard.
    ProducerIdReservation { next: ProducerId }
    AclCreation { acl: Acl }
    AclDeletion { acl: Acl }
    /// Replaces a user's SCRAM credential for one mechanism, or removes it if `credential` is `None`.
    CredentialChange { user: String, mechanism: Mechanism, credential: Option<Credential> }
    /// Replaces all the quotas of an entity.
    QuotaChange { entity: Entity, rates: Rates }
    /// Sets the secret from which the SCRAM salts of users who do not exist are derived, as `security/decoy.rs`
    /// explains. The record needs protocol version 2.
    DecoyKey { key: Secret }
    /// Raises the cluster's protocol version, which every node must speak from here on. The record needs protocol
    /// version 2.
    ProtocolUpgrade { version: ProtocolVersion }
    /// Records that a deleted topic may have objects in the object store, or that they are gone. The record needs
    /// protocol version 2.
    RemoteDeletion { topic_id: Uuid, is_finished: bool }
    /// Records that a topic is being restored from a backup, or has been. The record needs protocol version 2.
    TopicRestore { id: Uuid, restore: Restore }
    /// Where a restored topic comes from.
    Restore {
        backup_id: String,
        /// The id that the topic had in the backup.
        source_id: Uuid,
        /// The time from which the records count as stored in a backup, and do not age.
        stored_since_ms: i64,
        /// The time at which the restore ended, or `None` while it is unfinished.
        finished_ms: Option<i64>,
    }
}

impl Restore {
    pub fn is_unfinished(&self) -> bool {
        self.finished_ms.is_none()
    }
}

impl Override {
    /// Converts settings to the form that a record holds.
    pub fn list(overrides: &Overrides) -> Vec<Self> {
        overrides
            .iter()
            .map(|(name, value)| Self {
                name: name.clone(),
                value: value.clone(),
            })
            .collect()
    }

    /// Converts a record's settings to the form that the image holds.
    pub(super) fn map(list: &[Self]) -> Overrides {
        list.iter()
            .map(|setting| (setting.name.clone(), setting.value.clone()))
            .collect()
    }
}

one_of!(Record, "kind of metadata record" {
    0 => Founding,
    1 => Node,
    2 => TopicCreation,
    3 => TopicDeletion,
    4 => PartitionChange,
    5 => ProducerIdReservation,
    6 => TopicOverrides,
    7 => BrokerOverrides,
    8 => NodeRemoval,
    9 => ControllerChange,
    10 => AclCreation,
    11 => AclDeletion,
    12 => CredentialChange,
    13 => QuotaChange,
    14 => ProtocolUpgrade,
    15 => DecoyKey,
    20 => RemoteDeletion,
    21 => StoreGeneration,
    30 => TopicRestore,
    40 => AuditEntry,
    41 => GroupOverrides,
});
