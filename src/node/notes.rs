//! What the nodes tell each other about the metadata. A note may be lost, and is never repeated.

use crate::controller::Envelope;
use crate::metadata::ProtocolVersion;
use crate::quorum::{RaftMessage, RaftPosition};
use crate::wire::{Bytes, one_of, structs};

one_of!(Note, "kind of note" {
    0 => Pulse,
    1 => RaftMessage,
    2 => Petition,
    3 => Ruling,
    10 => Outdated,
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
}
