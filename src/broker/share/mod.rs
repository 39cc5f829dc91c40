//! Delivers the records of the partitions that a shard leads to share groups, like Kafka's `SharePartitionManager`.
//!
//! A [`SharePartition`] is one group in one partition. It runs the state machine of `coordinator/share`, and stores that
//! in the log's share state, which is replicated with the records. So neither a fetch nor an acknowledgement leaves the
//! shard. [`SharePartitions`] holds all of a shard's, and [`run_share_tasks`] does the work that no request asks for.

mod admin;
mod dead_letter_batch;
mod dead_letter_topic;
mod dead_letter_writer;
mod fetch_queue;
mod partition;
mod partitions;
mod read;
mod restore;
mod sessions;
mod tasks;

pub use dead_letter_topic::append_dead_letters;
pub use fetch_queue::Place;
pub use partition::{SharePartition, until_committed};
pub use partitions::{SharePartitions, ShareSettings};
pub use read::{BatchRead, log_batches, read_batches};
pub use sessions::{SessionKey, ShareSession};
pub use tasks::run_share_tasks;
