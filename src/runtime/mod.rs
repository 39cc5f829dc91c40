//! The clock, tasks, disk and network as traits, and their implementation on Linux.

pub(crate) mod env;
pub(crate) mod host_error;
pub mod io_mode;
pub mod limits;
pub mod linux;
pub(crate) mod notify;
pub mod object_store;
