//! The clock, tasks, disk and network as traits, and their implementation on Linux.

pub mod env;
pub mod host_error;
pub mod limits;
pub mod notify;
pub mod uring;
