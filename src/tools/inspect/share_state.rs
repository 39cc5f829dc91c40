//! Reads a partition's share state as it will be once the journal has been replayed, and checks it.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::Damage;
use crate::protocol::ids::Offset;
use crate::storage::log::{SHARE_STATE_FILE, ShareFile};
use crate::storage::share_state::{GroupShareState, ShareVersion};

/// The share state of one partition.
pub struct FoundShareState {
    pub path: PathBuf,
    pub version: ShareVersion,
    /// Whether some of it was read from the journal.
    pub is_journaled: bool,
    pub groups: Vec<GroupShareState>,
}

/// Returns the share state of the partition in `dir`, if it has any. `changes` are the contents of its journal entries.
pub(super) fn read_share_state(dir: &Path, changes: &[Vec<u8>]) -> Result<Option<FoundShareState>, Damage> {
    let path = dir.join(SHARE_STATE_FILE);
    let damage = |problem| Damage {
        path: path.clone(),
        byte: 0,
        offset: Offset::NONE,
        problem,
    };
    let mut file = match fs::read(&path) {
        Ok(bytes) => ShareFile::parse(&bytes).map_err(damage)?,
        Err(error) if error.kind() == ErrorKind::NotFound => ShareFile::default(),
        Err(error) => return Err(damage(format!("it cannot be read: {error}"))),
    };
    let in_file = file.state.version();
    changes.iter().for_each(|change| file.replay(change));
    if let Some(problem) = file.find_loss(ShareVersion::NONE) {
        return Err(damage(problem));
    }
    let version = file.state.version();
    Ok((version != ShareVersion::NONE).then(|| FoundShareState {
        path,
        version,
        is_journaled: version > in_file,
        groups: file.state.all(),
    }))
}
