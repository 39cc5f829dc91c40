//! The simulator's access to the observer of log ends. The observer lives in `storage`, because the log calls it.

pub use crate::storage::log::end_observer::{LOG_ENDS, LogEnds};
