//! The records of the metadata log. Their numbers and fields are part of the stored format.

use super::{Partition, ProtocolVersion};
use crate::config::{Address, Overrides};
use crate::protocol::ids::{NodeId, ProducerId, Uuid};
use crate::protocol::wire::{Secret, one_of, structs};
use crate::security::acl::Acl;
use crate::security::listener::{Door, Protocol};
use crate::security::quotas::{Entity, Rates};
use crate::security::sasl::scram::{Credential, Mechanism};

structs! {
    Founding { cluster_id: Uuid }
    /// A node as it last started, with the address of each of its shards.
    Node { id: NodeId, rack: String, shards: Vec<Address> } + {
        // Drawn at each start, and never 0. What a node did in another epoch vouches for nothing.
        0 => epoch: u64 [0..],
        1 => directory_id: Uuid [0..],
        2 => cluster_address: Option<Address> [0..],
        // It has stopped or fallen silent, so it leads nothing and is in sync with nothing.
        3 => is_fenced: bool [0..],
        4 => has_stopped: bool [0..],
        // Empty if it has just one, in plaintext. The first is at the addresses in `shards`.
        5 => listeners: Vec<NodeListener> [0..],
        // It runs with `--fsync always`, so a crash takes nothing that it has acknowledged.
        10 => syncs_always: bool [0..],
        11 => run: Run [0..],
        // It gets no lease until its shards have applied this entry, since it may lead less than before.
        20 => lease_from_index: u64 [0..],
        // It gets no lease at all, since that entry. It is fenced once its last lease has run out.
        21 => is_lease_revoked: bool [0..],
    }
    /// Counts the starts of a data directory that were registered. Starts that were not share the next one's values.
    #[derive(Copy, Eq)]
    Run { number: u64, token: u64 }
    NodeListener { name: String, protocol: u8, shards: Vec<Address> }
    NodeRemoval { id: NodeId }
    /// The node that has become the controller.
    Succession { controller: NodeId }
    TopicCreation { id: Uuid, name: String, settings: Vec<Override> }
    Override { name: String, value: String }
    TopicDeletion { id: Uuid }
    /// Replaces all of a topic's own values.
    TopicOverrides { id: Uuid, settings: Vec<Override> }
    /// Replaces all the broker settings altered for a node, or with none for the cluster.
    BrokerOverrides { node: Option<NodeId>, settings: Vec<Override> }
    /// Replaces a partition, or adds the one after a topic's last.
    PartitionChange { topic_id: Uuid, index: u32, partition: Partition }
    /// Every id below this one has been handed out.
    ProducerIdReservation { next: ProducerId }
    AclCreation { acl: Acl }
    AclDeletion { acl: Acl }
    /// Replaces what a user logs in with by one mechanism, or with none removes it.
    CredentialChange { user: String, mechanism: Mechanism, credential: Option<Credential> }
    /// Replaces all the quotas of an entity.
    QuotaChange { entity: Entity, rates: Rates }
    /// The secret behind the salts that are shown for users who do not exist. It is new in version 2.
    DecoyKey { key: Secret }
    /// Every node speaks this version, and from here on every node must. It is new in version 2.
    ProtocolUpgrade { version: ProtocolVersion }
}

impl Override {
    pub fn list(overrides: &Overrides) -> Vec<Self> {
        overrides.iter().map(|(name, value)| Self { name: name.clone(), value: value.clone() }).collect()
    }

    pub(super) fn map(list: &[Self]) -> Overrides {
        list.iter().map(|set| (set.name.clone(), set.value.clone())).collect()
    }
}

impl Run {
    /// Whether a directory that starts this run has missed `known`, which makes it an old copy. Number 0 is a node of a
    /// release that does not count its runs.
    pub fn has_missed(self, known: Self) -> bool {
        self.number > 0 && (known.number > self.number || known.number == self.number && known != self)
    }
}

impl Node {
    /// Where a client that came by `door` of some node reaches this one's shards. Names matter only between
    /// nodes that both have several listeners.
    pub fn addresses_for(&self, door: &Door) -> Option<&[Address]> {
        if self.listeners.is_empty() {
            return (door.protocol == Protocol::Plaintext).then_some(&self.shards);
        }
        let mut alike = self.listeners.iter().filter(|listener| listener.protocol == door.protocol as u8);
        let named = alike.clone().find(|listener| listener.name == door.name);
        Some(&named.or_else(|| alike.next().filter(|_| door.is_only || self.listeners.len() == 1))?.shards)
    }

    /// Whether the node may have a lease while its shards act on the metadata up to the entry `index`.
    pub fn may_have_lease(&self, index: u64) -> bool {
        !self.is_lease_revoked && index >= self.lease_from_index
    }

    pub fn raft_id(&self) -> u64 {
        self.id.raft_id(self.directory_id)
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
    9 => Succession,
    10 => AclCreation,
    11 => AclDeletion,
    12 => CredentialChange,
    13 => QuotaChange,
    14 => ProtocolUpgrade,
    15 => DecoyKey,
});
