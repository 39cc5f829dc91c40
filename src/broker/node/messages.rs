//! The quorum messages, which nodes send each other about the metadata, liveness and leases.
//!
//! The transport may lose a message, and never delivers one twice. The numbers of the messages, and the order and tags
//! of their fields, are part of the protocol between nodes.

use bytes::Bytes;

use crate::config::Address;
use crate::metadata::ProtocolVersion;
use crate::metadata::controller::Envelope;
use crate::metadata::raft::{RaftMessage, RaftPosition};
use crate::protocol::ids::{NodeEpoch, NodeId};
use crate::protocol::wire::{one_of, structs};

one_of!(QuorumMessage, "kind of quorum message" {
    0 => NodeHeartbeat,
    1 => RaftMessage,
    2 => ControllerRequest,
    3 => ControllerResponse,
    10 => OldCopyNotice,
    11 => ControllerHint,
    20 => LeaseRequest,
    21 => LeaseGrant,
    22 => LeaseExpiry,
});

structs! {
    /// Shows that a node is alive. Every voter gets it, so that a new controller knows at once which nodes are alive.
    #[derive(Copy)]
    NodeHeartbeat {
        node_epoch: NodeEpoch,
        /// Whether the sender should be a voter, because it is standalone or is listed in its own `--peers`.
        wants_vote: bool,
    } + {
        /// The highest protocol version that the sender speaks.
        0 => highest_version: ProtocolVersion [0..],
        /// The sender's Raft term and last entry, which a node on a copied data directory needs before it may vote.
        10 => position: RaftPosition [0..],
        /// Whether the sender may vote as a substitute. An older release leaves this unset.
        70 => may_vote: bool [0..],
    }
    /// Tells the recipient that it runs on an old copy of its data directory. The notice goes only to a node that
    /// numbers its runs, so a release that does not know this message never gets it.
    OldCopyNotice { node_epoch: NodeEpoch }
    /// Tells a node that has yet to join where the controller is, which its `--peers` may not list. The message exists
    /// from protocol version 2 on.
    ControllerHint { node: NodeId, address: Address }
    /// Asks the controller to carry out an operation. The sender chooses `id`, and the response repeats it.
    ControllerRequest { id: u64, envelope: Envelope }
    ControllerResponse {
        id: u64,
        /// The operation's encoded reply, or `None` if the operation was not attempted. The sender may then repeat its
        /// request.
        reply: Option<Bytes>,
        /// The index of the metadata entry from which every image reflects the reply.
        index: u64,
    }

    /// Asks for a lease. The three lease messages exist from protocol version 2 on.
    #[derive(Copy)]
    LeaseRequest {
        node_epoch: NodeEpoch,
        /// The time of the request by the sender's clock. The lease counts from then, however long the grant takes.
        requested_at_micros: u64,
        /// The index of the last metadata entry that the sender's shards have applied.
        index: u64,
        /// Whether the sender, which lacks grants from enough voters, also asks the recipient not to take over any of
        /// its partitions.
        asks_as_replica: bool,
    }
    /// Grants a lease. It repeats the request, so that the holder need not remember its requests.
    LeaseGrant { request: LeaseRequest, duration_ms: u32 }
    /// Tells the controller that the sender has seen the revocation of a node's lease, and that all the sender's grants
    /// to that node have expired.
    LeaseExpiry { node: NodeId, revoked_at_index: u64 }
}

impl ControllerResponse {
    /// Makes the response to a request that was not attempted, which tells its sender to try again.
    pub fn retry(id: u64) -> Self {
        Self {
            id,
            ..Self::default()
        }
    }
}
