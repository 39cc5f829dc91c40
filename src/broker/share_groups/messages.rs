//! The shard request with which a coordinator reads, creates and deletes a share group's state at the leaders.

use crate::protocol::ids::{LeaderEpoch, Offset, TopicIdPartition};
use crate::protocol::wire::{ErrorCode, one_of, structs};

one_of!(#[allow(clippy::enum_variant_names)] ShareStateAction, "action on a share group's state" {
    0 => DescribeState,
    1 => InitializeState,
    2 => DeleteState,
});

structs! {
    ShareStateRequest { group_id: String, queries: Vec<ShareStateQuery> }
    ShareStateQuery { partition: TopicIdPartition, action: ShareStateAction }
    DescribeState {}
    /// Replaces a state of a lower epoch. With `Offset::NONE`, `share.auto.offset.reset` gives the start offset.
    InitializeState { state_epoch: i64, start_offset: Offset }
    /// Deletes the state, unless it has a higher epoch.
    DeleteState { state_epoch: i64 }

    /// The answer to one query. A committed change fills only `error_code`, and a fenced one also `state_epoch`.
    #[derive(Copy)]
    ShareState {
        error_code: ErrorCode,
        state_epoch: i64,
        start_offset: Offset = Offset::NONE,
        leader_epoch: LeaderEpoch,
        lag: i64 = -1,
        in_flight: i64 = -1,
        waiting_dead_letters: i64 = -1,
        redeliveries: i64 = -1,
        dead_letters: i64 = -1,
    }
}

impl ShareState {
    pub fn with_code(error_code: ErrorCode) -> Self {
        Self {
            error_code,
            ..Self::default()
        }
    }
}
