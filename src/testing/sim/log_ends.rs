//! Re-exports [`LogEnds`], which detects a log that is longer after a restart than it was before. That type lives in
//! `storage`, because the log calls it.

pub use crate::storage::log::end_observer::{LOG_ENDS, LogEnds};
