//! The messages, by area. Fields carry the names that Kafka's protocol guide gives them.

mod cluster;
mod configs;
mod fetch;
mod logs;
mod offsets;
mod produce;
mod topics;

pub use cluster::*;
pub use configs::*;
pub use fetch::*;
pub use logs::*;
pub use offsets::*;
pub use produce::*;
pub use topics::*;

/// An authorized-operations field that the client did not ask for.
pub const OPERATIONS_OMITTED: i32 = i32::MIN;
