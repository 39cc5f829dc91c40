//! The errors of opening and running the metadata quorum.

use std::path::{Path, PathBuf};

use crate::metadata::meta_properties::DataDirError;
use crate::runtime::env::DiskError;

#[derive(Debug, thiserror::Error)]
pub enum QuorumError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("{} is damaged: {reason}. Nothing was changed; restore it from a backup, or in a cluster wipe the node instead", path.display())]
    Damaged { path: PathBuf, reason: String },
    /// The files are intact, but this node must not run on them. The text tells the operator what to do.
    #[error("{0}")]
    Refused(String),
    #[error("the metadata quorum failed: {0}")]
    Raft(#[from] raft::Error),
}

impl From<DataDirError> for QuorumError {
    fn from(error: DataDirError) -> Self {
        match error {
            DataDirError::Disk(error) => Self::Disk(error),
            DataDirError::Damaged { path, reason } => Self::Damaged { path, reason },
            refusal => Self::Refused(refusal.to_string()),
        }
    }
}

pub(super) fn damaged(path: &Path, reason: impl ToString) -> QuorumError {
    QuorumError::Damaged {
        path: path.to_owned(),
        reason: reason.to_string(),
    }
}
