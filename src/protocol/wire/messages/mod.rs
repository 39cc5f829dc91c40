//! Declares Kafka's requests and responses, grouped by area. Fields have the names that Kafka's protocol guide gives
//! them. `wire/declare.rs` explains the syntax.

mod cluster;
mod commits;
mod configs;
mod fetch;
mod group_admin;
mod groups;
mod logs;
mod offsets;
mod produce;
mod replicas;
mod security;
mod share_fetch;
mod share_groups;
mod topics;
mod transactions;

pub use cluster::*;
pub use commits::*;
pub use configs::*;
pub use fetch::*;
pub use group_admin::*;
pub use groups::*;
pub use logs::*;
pub use offsets::*;
pub use produce::*;
pub use replicas::*;
pub use security::*;
pub use share_fetch::*;
pub use share_groups::*;
pub use topics::*;
pub use transactions::*;

/// The value of an authorized-operations field that the client did not ask for.
pub const OPERATIONS_OMITTED: i32 = i32::MIN;
