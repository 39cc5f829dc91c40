//! Connects the coordinator of a share group with the leaders of its partitions, which hold its delivery state.

mod leader_requests;
mod messages;
mod offsets;
mod state_sync;

pub use leader_requests::handle_share_state;
pub use messages::{ShareState, ShareStateRequest};
pub use offsets::{describe_all_offsets, describe_offsets};
pub use state_sync::run_state_sync;
