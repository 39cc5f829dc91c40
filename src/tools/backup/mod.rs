//! Backs up a running cluster into an object store, and restores it. `docs/backup.md` is the manual.
//!
//! The work is done here, as a client. Batches are fetched like a consumer's, so a backup owns its objects and does not
//! care whether the records lay on a disk or in a bucket. `broker/api/backup` supplies what Kafka's protocol lacks.

mod copy;
mod create;
mod cut;
mod fill;
mod group_offsets;
pub(crate) mod manifest;
mod paused_logs;
mod prune;
mod queues;
mod repository;
mod requests;
mod restore;
mod running;
mod threads;
mod verify;

use serde::Serialize;

pub use create::create;
pub use prune::prune;
pub use repository::Repository;
pub use restore::{RestoreOptions, restore};
pub use threads::repeating;
pub use verify::{Problem, verify};

use crate::client::ClientError;
use crate::runtime::env::StoreError;

type Result<T> = std::result::Result<T, BackupError>;

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error(transparent)]
    Cluster(#[from] ClientError),
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The cluster no longer has what it had at the cut, so the backup needs a new one.
    #[error("{0}")]
    CutOutdated(String),
    /// The command cannot go on, for a reason that the user must act on.
    #[error("{0}")]
    Refused(String),
    /// A restore has failed after it began to create topics.
    #[error(
        "{0}. Topics that this restore has created stay closed until it is run again to its end, or they are deleted"
    )]
    UnfinishedRestore(Box<Self>),
}

/// What a backup or a restore holds, in numbers.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Totals {
    pub topics: usize,
    pub partitions: usize,
    /// The size of the record batches.
    pub bytes: u64,
    pub groups: usize,
}

fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}
