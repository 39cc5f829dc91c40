//! Small helpers that know nothing of Kafka.

pub mod bounded;
pub mod fault_point;
pub mod histogram;
pub mod lists;
pub mod pattern;
pub mod text;
pub mod words;
