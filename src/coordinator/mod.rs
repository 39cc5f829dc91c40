//! The state machines of the group and transaction coordinators, and of the deliveries to share groups. They do no I/O.

pub mod group;
pub mod share;
pub mod state_machine;
pub mod transaction;
