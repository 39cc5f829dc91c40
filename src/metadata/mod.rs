//! The cluster's metadata: the records of its log, and the immutable image that replaying them gives.

pub mod controller;
mod image;
mod node_in_epoch;
mod partition;
mod protocol_version;
pub mod raft;
mod record;

pub use image::{INTERNAL_TOPICS, Image, OFFSETS_TOPIC, ReplayError, TRANSACTIONS_TOPIC, Topic};
pub use node_in_epoch::NodeInEpoch;
pub use partition::{LogEnd, LostLog, Partition, Replica, UncleanElection};
pub use protocol_version::ProtocolVersion;
pub use record::*;

pub use crate::config::Address;
