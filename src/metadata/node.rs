//! A node's registration, which is both a record of the metadata log and a part of the image.

use super::Override;
use crate::config::Address;
use crate::protocol::ids::{NodeEpoch, NodeId, RaftId, Uuid};
use crate::protocol::wire::structs;
use crate::security::listener::{ListenerConfig, Protocol};

structs! {
    /// A node's latest registration and its state since, like Kafka's `BrokerRegistration`.
    Node {
        id: NodeId,
        rack: String,
        /// The advertised address of each shard, on the node's first listener. A node that is only a controller has none.
        shards: Vec<Address>,
    } + {
        /// The node epoch, a random number that the node draws at each start and that is never 0. A restart may lose
        /// unsynced records, so the controller ignores what the node reported in any other epoch.
        0 => epoch: NodeEpoch [0..],
        /// The id of the node's data directory. A node that comes back with another id has been wiped.
        1 => directory_id: Uuid [0..],
        /// The address at which the other nodes reach this node.
        2 => cluster_address: Option<Address> [0..],
        /// Whether the node has stopped or missed its heartbeats. A fenced node leads nothing and is in no ISR.
        3 => is_fenced: bool [0..],
        /// Whether the node has told the controller that it is shutting down.
        4 => has_stopped: bool [0..],
        /// The node's listeners. The list is empty if the only listener is `PLAINTEXT`, whose addresses are in
        /// `shards`.
        5 => listeners: Vec<NodeListener> [0..],
        /// Whether the node runs with `--fsync always`, so that a crash loses nothing that the node has acknowledged.
        10 => syncs_always: bool [0..],
        /// The run of the node's data directory in which the node made this registration.
        11 => run: Run [0..],
        /// The entry of the metadata log that the node's shards must have applied before the node gets a lease. With
        /// older metadata, the node could serve partitions that have since got another leader.
        20 => lease_from_index: u64 [0..],
        /// Whether the voters must refuse the node any lease, as of the entry `lease_from_index`. The controller fences
        /// the node once its last lease has run out.
        21 => is_lease_revoked: bool [0..],
        /// Whether `rack` is a name that the node made up, because it was given none.
        40 => has_default_rack: bool [0..],
        /// Whether the node was started with an object store, which tiered topics need.
        41 => has_object_store: bool [0..],
        /// The settings for topics and replication that the operator gave this node, for a controller that is no broker.
        60 => controller_settings: Vec<Override> [0..],
        /// Whether an operator has said that the node must get no new replicas. This outlasts the node's restarts.
        70 => is_cordoned: bool [0..],
        /// The number of entries in the node's `--peers`.
        71 => peer_count: u16 [0..],
    }
    /// Identifies one start of a node on a data directory, so that the cluster can recognise an old copy of the
    /// directory.
    ///
    /// If the node stops before it has applied its own registration, its next start reuses the same values.
    #[derive(Copy, Eq)]
    Run {
        /// The count of starts. A release that does not count its starts leaves this at 0.
        number: u64,
        /// A random value, which tells apart two copies of a directory that have reached the same `number`.
        token: u64,
    }
    /// One of a node's listeners.
    NodeListener {
        name: String,
        /// The discriminant of the listener's [`Protocol`].
        protocol: u8,
        /// The advertised address of each shard on this listener.
        shards: Vec<Address>,
    }
}

impl Run {
    /// Returns whether this run starts from a directory that knows nothing of the `registered` run, which is the node's
    /// latest according to the metadata. The directory is then an old copy. A run whose `number` is 0 is never taken
    /// for an old copy.
    pub fn has_missed(self, registered: Self) -> bool {
        let is_earlier = self.number < registered.number;
        let has_diverged = self.number == registered.number && self.token != registered.token;
        self.number > 0 && (is_earlier || has_diverged)
    }
}

impl Node {
    /// Returns whether the node serves clients and may hold replicas, which it does unless it is only a controller.
    pub fn is_broker(&self) -> bool {
        !self.shards.is_empty()
    }

    /// Returns whether new replicas may be placed on the node, which may be fenced.
    pub fn takes_replicas(&self) -> bool {
        self.is_broker() && !self.is_cordoned
    }

    /// Returns how many shards the node runs. One that is only a controller runs one, and advertises none.
    pub fn shard_count(&self) -> usize {
        self.shards.len().max(1)
    }

    /// Returns the addresses of this node's shards for a client that is connected to some node through
    /// `client_listener`.
    ///
    /// This node's listener must have the same protocol. It must also have the same name, unless one of the two nodes
    /// has only a single listener.
    pub fn addresses_for(&self, client_listener: &ListenerConfig) -> Option<&[Address]> {
        if self.listeners.is_empty() {
            return (client_listener.protocol == Protocol::Plaintext && self.is_broker())
                .then_some(&self.shards);
        }
        let mut same_protocol = self
            .listeners
            .iter()
            .filter(|listener| listener.protocol == client_listener.protocol as u8);
        let same_name = same_protocol
            .clone()
            .find(|listener| listener.name == client_listener.name);
        let may_ignore_name = client_listener.is_only_listener || self.listeners.len() == 1;
        let listener = if may_ignore_name {
            same_name.or_else(|| same_protocol.next())
        } else {
            same_name
        };
        Some(&listener?.shards)
    }

    /// Returns the rack that clients are told. A made-up one only serves to show that several brokers share a host, so a
    /// node of one shard reports none in its place, as Kafka does.
    pub fn reported_rack(&self) -> Option<String> {
        (!self.has_default_rack || self.shards.len() > 1).then(|| self.rack.clone())
    }

    /// Returns whether the node may have a lease while its shards have applied the metadata up to the entry `index`.
    pub fn may_have_lease(&self, index: u64) -> bool {
        !self.is_lease_revoked && index >= self.lease_from_index
    }

    pub fn raft_id(&self) -> RaftId {
        self.id.raft_id(self.directory_id)
    }
}

/// Returns how many of so many voters may be lost, while the others are still a majority.
pub fn tolerated_losses(voter_count: usize) -> usize {
    voter_count.saturating_sub(1) / 2
}
