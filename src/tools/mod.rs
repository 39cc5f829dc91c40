//! The programs that back up, examine, measure, import and rebalance.

pub mod backup;
pub mod bench;
pub mod doctor;
pub mod import;
pub mod inspect;
pub mod rebalance;
