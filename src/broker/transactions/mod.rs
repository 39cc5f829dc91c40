//! What partition leaders and transaction coordinators ask of each other.

mod completion;
pub(super) mod hanging;
pub(super) mod markers;
pub(super) mod verification;
mod verified_partitions;

pub use completion::run_marker_sender;
pub use verification::{Admission, enlist};
pub use verified_partitions::{admit, check_first_sequence, explain};
