//! What the nodes tell each other about the metadata. A note may be lost, and is never repeated.

use crate::metadata::ProtocolVersion;
use crate::metadata::controller::Envelope;
use crate::metadata::raft::{RaftMessage, RaftPosition};
use crate::protocol::ids::NodeId;
use crate::protocol::wire::{Bytes, one_of, structs};

one_of!(Note, "kind of note" {
    0 => Pulse,
    1 => RaftMessage,
    2 => Petition,
    3 => Ruling,
    10 => Outdated,
    20 => LeaseRequest,
    21 => LeaseGrant,
    22 => LeaseExpiry,
});

structs! {
    /// A node's heartbeat. Every voter gets it, so that a new controller knows at once who is alive.
    #[derive(Copy)]
    Pulse {
        node_epoch: u64,
        /// The node is in its own `--peers`.
        wants_vote: bool,
    } + { 0 => highest_version: ProtocolVersion [0..], 10 => position: RaftPosition [0..] }
    /// The recipient runs on an old copy of its data directory. Only a node that numbers its runs is ever told so.
    Outdated { node_epoch: u64 }
    /// An operation for the controller.
    Petition { id: u64, envelope: Envelope }
    Ruling {
        id: u64,
        /// Null if the petition was not looked at, and may be sent again.
        reply: Option<Bytes>,
        /// The reply holds in every image from this entry on.
        index: u64,
    }

    /// This and the next two are new in version 2.
    #[derive(Copy)]
    LeaseRequest {
        node_epoch: u64,
        /// By the sender's clock. The lease counts from here, however long the answer takes.
        asked_at_micros: u64,
        /// The sender's shards act on the metadata up to this entry.
        index: u64,
        /// The sender is short of voters, and also asks the receiver not to take over any of its partitions.
        asks_as_replica: bool,
    }
    LeaseGrant { request: LeaseRequest, duration_ms: u32 }
    /// Tells the controller that the sender has seen a revocation, and that all it had granted to that node is over.
    LeaseExpiry { node: NodeId, revoked_at_index: u64 }
}
