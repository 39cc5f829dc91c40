//! The programs that examine, measure, import and rebalance.

pub mod bench;
pub mod doctor;
pub mod import;
pub mod inspect;
pub mod rebalance;
