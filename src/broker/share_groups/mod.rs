//! Connects the coordinator of a share group with the leaders of its partitions, which hold its delivery state.

mod leader_requests;
mod messages;
mod state_sync;

pub use leader_requests::{ask_leaders, handle_share_state};
pub use messages::{DescribeState, ShareState, ShareStateQuery, ShareStateRequest};
pub use state_sync::run_state_sync;
