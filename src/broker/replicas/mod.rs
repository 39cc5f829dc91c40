//! A shard's replicas, like Kafka's `ReplicaManager` and `Partition`.
//!
//! [`ReplicaManager`] opens and closes the replicas as the metadata changes. A [`Replica`] has a log and a role, and
//! decides the high watermark. Produce requests append through an [`OnlineReplica`]. [`Flusher`], [`Cleaner`],
//! [`Scrubber`], [`LogRepairer`] and [`DirMover`] work on the logs in the background.

mod activity;
mod assignment;
mod cleaner;
mod damage_state;
mod dir_failures;
mod dir_mover;
mod dirty_partitions;
mod flusher;
mod followers;
mod handover;
mod handover_steps;
mod leadership;
mod lease_checks;
mod local_topics;
mod log_repairer;
mod node_lease;
mod online_replica;
mod opening;
mod replica;
mod replica_manager;
mod scrubber;
mod shard_disks;
mod share_commits;

pub use activity::{ActivityTracker, Rates, Work};
pub use assignment::{CloseOutcome, UnclosedLog};
pub use cleaner::Cleaner;
pub use dir_failures::run_dir_failures;
pub use dir_mover::DirMover;
pub use dirty_partitions::DirtyPartitions;
pub use flusher::Flusher;
pub use followers::FollowerOffsets;
pub use leadership::{RequiredOffset, Role, SoleReplica};
pub use local_topics::{LocalTopic, LocalTopics, PartitionLookupError};
pub use log_repairer::LogRepairer;
pub use node_lease::Lease;
pub use online_replica::OnlineReplica;
pub use replica::Replica;
pub use replica_manager::{LeadershipListener, ReplicaManager};
pub use scrubber::Scrubber;
pub use shard_disks::ShardDisks;
pub use share_commits::RequiredShareVersion;
