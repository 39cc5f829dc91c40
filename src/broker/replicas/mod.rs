//! A shard's replicas, like Kafka's `ReplicaManager` and `Partition`.

mod assignment;
mod background_tasks;
mod cleaning;
mod followers;
mod handover;
mod handover_steps;
mod health;
mod leadership;
mod lease;
mod local_topics;
mod mending;
mod node_lease;
mod online_replica;
mod opening;
mod replica;
mod replica_manager;
mod scrubbing;

pub use assignment::{Closed, UnclosedLog};
pub use background_tasks::Flusher;
pub use cleaning::Cleaner;
pub use followers::{Followers, Marks, Progress};
pub use handover_steps::{Backlog, Handover};
pub use leadership::{Claim, Role, SoleReplica};
pub use local_topics::{LocalTopic, LocalTopics, Refusal};
pub use mending::LogRepairer;
pub use node_lease::Lease;
pub use online_replica::OnlineReplica;
pub use replica::{Agenda, PartitionKey, Replica};
pub use replica_manager::{LeadershipListener, ReplicaManager};
pub use scrubbing::Scrubber;
