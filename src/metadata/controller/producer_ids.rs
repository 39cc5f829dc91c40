//! Hands out blocks of producer ids, like Kafka's AllocateProducerIds.

use super::{Operation, Proposal};
use crate::metadata::ProducerIdReservation;
use crate::protocol::ids::ProducerId;
use crate::protocol::wire::structs;

structs! {
    /// Asks for a block of producer ids for a shard that has run out. The ids that a shard has left when it restarts
    /// are never used.
    ReserveProducerIds {}
}

impl ReserveProducerIds {
    /// The number of ids in a block.
    pub const BLOCK: i64 = 1000;
}

impl Operation for ReserveProducerIds {
    /// The first id of the block.
    type Reply = ProducerId;

    fn decide(self, proposal: &mut Proposal<'_>) -> ProducerId {
        let first = proposal.draft.next_producer_id;
        proposal.add(ProducerIdReservation {
            next: ProducerId(first.0 + Self::BLOCK),
        });
        first
    }
}
