//! The cluster's metadata: the records of its log, and the immutable image that replaying them gives.

mod image;
mod partition;
mod record;

pub use image::{Image, OFFSETS_TOPIC, ReplayError, Topic};
pub use partition::{LogEnd, Partition, Replica};
pub use record::*;

pub use crate::config::Address;
