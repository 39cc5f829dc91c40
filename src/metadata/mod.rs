//! The cluster's metadata: the records of its log, and the immutable image that replaying them gives.

mod image;
mod record;

pub use image::{Image, OFFSETS_TOPIC, ReplayError, Topic};
pub use record::*;
