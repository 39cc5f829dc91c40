//! The errands, and what comes of them.

use crate::coordinator::group::{Allowance, Standing};
use crate::protocol::ids::{LeaderEpoch, Offset, ProducerId, Uuid};
use crate::protocol::wire::{ErrorCode, TransactionTopic, one_of, structs};

one_of!(Errand, "kind of errand" {
    0 => Enlistment,
    1 => Markers,
    2 => Inquiry,
    3 => GroupSurvey,
    4 => LogSurvey,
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
    /// To any broker: how far have the groups that it coordinates read?
    GroupSurvey { allowance: Allowance }
    /// To a leader: where do these logs end, and how old is what follows these offsets?
    LogSurvey { probes: Vec<Probe> }
    #[derive(Copy, Eq, PartialOrd, Ord)]
    Probe { topic_id: Uuid, index: i32, offset: Offset }
    #[derive(Copy)]
    LogReading {
        start: Offset,
        /// The high watermark, or none from a broker that does not lead the partition.
        end: Offset = Offset::NONE,
        size_bytes: u64,
        /// It is 0 if no record follows, and -1 if unknown.
        age_ms: i64,
    }

    Outcome {
        error_code: ErrorCode,
        /// One for each partition, unless the whole errand has failed.
        codes: Vec<ErrorCode>,
        /// One for each doubt: the place of its [`crate::coordinator::transaction::Fate`] in that enum.
        fates: Vec<u8>,
    } + {
        // One for each probe.
        0 => readings: Vec<LogReading> [0..],
        // Those that the allowance had room for, and how many there are in all.
        1 => groups: Vec<Standing> [0..],
        2 => group_count: u64 [0..],
    }
    /// The two as they travel between nodes.
    Sent { id: u64, errand: Errand }
    Returned { id: u64, outcome: Outcome }
}
