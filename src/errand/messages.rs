//! The errands, and what comes of them.

use crate::ids::{LeaderEpoch, Offset, ProducerId, Uuid};
use crate::wire::{ErrorCode, TransactionTopic, one_of, structs};

one_of!(Errand, "kind of errand" {
    0 => Enlistment,
    1 => Markers,
    2 => Inquiry,
});

structs! {
    /// To a coordinator: a producer wants to write to these partitions.
    Enlistment {
        transactional_id: String,
        producer_id: ProducerId,
        epoch: i16,
        /// If not, an older client has added them itself, or has failed to.
        adds: bool,
        topics: Vec<TransactionTopic>,
    }
    /// To a leader: end the producer's transaction in these partitions.
    Markers {
        producer_id: ProducerId,
        epoch: i16,
        commits: bool,
        coordinator_epoch: i32,
        /// Rises with each decision of one coordinator.
        decision: Offset,
        partitions: Vec<Marked>,
    }
    /// Only the leader of this epoch writes the marker. It remembers the decisions that it has seen, and no
    /// later leader would.
    #[derive(Copy)]
    Marked { topic_id: Uuid, index: i32, leader_epoch: LeaderEpoch }
    /// To a coordinator: what does it know of these open transactions?
    Inquiry {
        partition: u32,
        /// The answer will be acted on, so it must not come from a coordinator that has been replaced.
        is_final: bool,
        doubts: Vec<Doubt>,
    }
    Doubt { producer_id: ProducerId, epoch: i16, topic: String, partition: i32 }

    Outcome {
        error_code: ErrorCode,
        /// One for each partition, unless the whole errand has failed.
        codes: Vec<ErrorCode>,
        /// One for each doubt: the place of its [`crate::txn::Fate`] in that enum.
        fates: Vec<u8>,
    }
    /// The two as they travel between nodes.
    Sent { id: u64, errand: Errand }
    Returned { id: u64, outcome: Outcome }
}
