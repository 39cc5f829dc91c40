//! The state machines of the group and transaction coordinators. They do no I/O.

pub mod group;
pub mod state_machine;
pub mod transaction;
