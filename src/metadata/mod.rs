//! The cluster's metadata: the records of the metadata log, and the immutable [`Image`] that results from replaying
//! them.
//!
//! [`controller`] decides which records to write, and [`raft`] stores and replicates them.

mod address_conflict;
pub mod audit;
mod changes;
mod cluster_identity;
pub(crate) mod controller;
mod image;
mod meta_properties;
mod node;
mod node_in_epoch;
mod partition;
mod partitions;
mod protocol_version;
pub(crate) mod raft;
mod record;
mod shard_loads;

pub use address_conflict::AddressConflict;
pub use changes::TopicChange;
pub use cluster_identity::ClusterIdentity;
pub use image::{INTERNAL_TOPICS, Image, OFFSETS_TOPIC, ReplayError, TRANSACTIONS_TOPIC, Topic};
pub use meta_properties::{DataDirError, MetaProperties, check_cluster_id, check_data_dirs};
pub use node::{Node, NodeListener, Run, tolerated_losses};
pub use node_in_epoch::NodeInEpoch;
pub use partition::{LogEnd, LostLog, Partition, Replica, UncleanElection};
pub use partitions::Partitions;
pub use protocol_version::ProtocolVersion;
pub use record::*;
pub use shard_loads::{ShardLoad, ShardLoads};

pub use crate::config::Address;
