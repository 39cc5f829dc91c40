//! The file with a log's share state, and the checks that it is neither damaged, missing nor older than it has been.
//!
//! A log whose file fails these checks counts as having lost records. An empty state in its place would be copied to the
//! other replicas, and each group would then repeat its records or skip them.

use std::path::{Path, PathBuf};

use super::directory::LogDir;
use super::replace::remove_if_present;
use super::share_changes::TrackedShareState;
use super::{Log, LogError, Storage};
use crate::protocol::wire::structs;
use crate::runtime::env::{At, Disk, DiskError, read_file, replace_file, sync_dir};
use crate::storage::journal::LogId;
use crate::storage::share_state::{
    GroupShareState, MAX_SHARE_STATE_BYTES, ShareChange, ShareState, ShareVersion,
};
use crate::storage::stored::{Magic, decode_checksummed, decode_received, encode_checksummed};

pub const SHARE_STATE_FILE: &str = "share.state";
pub const SHARE_STATE_MAGIC: Magic = *b"RAUDALSS";
const MAX_FILE_BYTES: usize = 2 * MAX_SHARE_STATE_BYTES;

structs! {
    /// The content of [`SHARE_STATE_FILE`].
    ShareFileContent { version: ShareVersion, groups: Vec<GroupShareState> } + {
        /// See [`ShareFile::reached`].
        0 => reached: ShareVersion [0..],
    }
}

/// The share state of a log that is not open.
#[derive(Default)]
pub struct ShareFile {
    pub state: ShareState,
    /// The latest version that a replay of the journal has seen. It is above the state's own version if the file was
    /// missing or too old for the journal's changes. The journal is emptied after the replay, so only this field keeps
    /// the evidence.
    pub reached: ShareVersion,
}

impl ShareFile {
    /// Decodes a file, or returns the reason why it is damaged.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let ShareFileContent {
            version,
            groups,
            reached,
        } = decode_checksummed(SHARE_STATE_MAGIC, bytes).map_err(|error| error.to_string())?;
        let mut state = ShareState::default();
        let whole = ShareChange {
            since: ShareVersion::NONE,
            version,
            groups,
        };
        state.apply(&whole).map_err(|error| error.to_string())?;
        Ok(Self { state, reached })
    }

    /// Applies the content of a journal entry.
    pub fn replay(&mut self, entry: &[u8]) {
        if let Ok(change) = decode_received::<ShareChange>(entry) {
            self.reached = self.reached.max(change.version);
            // A change that is refused leaves `reached` ahead, so it is reported as lost.
            let _ = self.state.apply(&change);
        }
    }

    /// Returns why this file is too old for a log whose inventory entry has the version `listed`, if it is.
    pub fn find_loss(&self, listed: ShareVersion) -> Option<String> {
        let expected = listed.max(self.reached);
        let found = match self.state.version() {
            version if version >= expected => return None,
            ShareVersion::NONE => "is missing".to_owned(),
            version => format!("has only version {version}"),
        };
        Some(format!(
            "the state of its share groups had reached version {expected}, but {SHARE_STATE_FILE} {found}"
        ))
    }

    /// Reads the file at `path`. Returns `None` if it is missing, and [`LogError::Damaged`] if it is damaged.
    pub(super) async fn read<D: Disk>(path: &Path) -> Result<Option<Self>, LogError> {
        let bytes = read_file::<D>(path, MAX_FILE_BYTES).await?;
        let parsed = bytes.map(|bytes| Self::parse(&bytes)).transpose();
        parsed.map_err(|reason| LogError::Damaged {
            path: path.to_owned(),
            position: 0,
            reason,
        })
    }

    /// Durably replaces the file in the log directory `dir`.
    pub(super) async fn store<D: Disk>(&self, dir: &Path) -> Result<(), DiskError> {
        replace_file::<D>(
            &dir.join(SHARE_STATE_FILE),
            encode_file(&self.state, self.reached),
        )
        .await
    }
}

fn encode_file(state: &ShareState, reached: ShareVersion) -> Vec<u8> {
    let version = state.version();
    let content = ShareFileContent {
        version,
        groups: state.all(),
        reached: if reached > version {
            reached
        } else {
            ShareVersion::NONE
        },
    };
    encode_checksummed(SHARE_STATE_MAGIC, &content)
}

/// Returns the path, beside the log's directory, that holds a copy of the file while the directory is being replaced.
fn spare_path(dir: &Path, id: LogId) -> PathBuf {
    dir.with_file_name(format!(
        "partition-{}-{}.{SHARE_STATE_FILE}",
        id.topic_id, id.partition
    ))
}

/// A share state as recovery has found it.
pub(super) struct RecoveredShareState {
    state: ShareState,
    /// Whether it comes from the [`spare_path`], and has yet to be stored in the log's directory.
    is_spare: bool,
}

/// Loads a log's share state, if it has any. `listed` is the version in its inventory entry.
pub(super) async fn recover_share_state<D: Disk>(
    storage: &Storage<D>,
    dir: &LogDir<'_>,
    id: LogId,
    listed: ShareVersion,
) -> Result<Option<RecoveredShareState>, LogError> {
    let is_spare = !dir.entries().iter().any(|entry| entry.name == SHARE_STATE_FILE);
    let path = match is_spare {
        true if listed == ShareVersion::NONE => return Ok(None),
        true => spare_path(dir.path, id),
        false => dir.path.join(SHARE_STATE_FILE),
    };
    let reading = storage.files.with_descriptor(ShareFile::read::<D>(&path));
    let file = Box::pin(reading).await?.unwrap_or_default();
    match file.find_loss(listed) {
        Some(reason) => Err(LogError::Lost {
            dir: dir.path.to_owned(),
            reason,
        }),
        None => Ok(Some(RecoveredShareState {
            state: file.state,
            is_spare,
        })),
    }
}

/// After an accepted loss, moves what is left of the share state in `dir` to the [`spare_path`], since the salvage may
/// replace the directory. Returns its version, with which the next [`Log::open`] finds it there. A damaged file is kept
/// under another name.
pub(super) async fn salvage_share_state<D: Disk>(dir: &Path, id: LogId) -> Result<ShareVersion, LogError> {
    let path = dir.join(SHARE_STATE_FILE);
    let spare = spare_path(dir, id);
    match ShareFile::read::<D>(&path).await {
        Ok(None) => {}
        Ok(Some(file)) => {
            replace_file::<D>(&spare, encode_file(&file.state, ShareVersion::NONE)).await?;
            remove_if_present::<D>(&path).await?;
            sync_dir::<D>(dir).await?;
        }
        Err(error) if error.is_damage() => {
            let kept = spare.with_added_extension(format!("{:016x}.damaged", D::random()));
            D::rename(&path, &kept).await.at("rename", &path)?;
            sync_dir::<D>(dir).await?;
            tracing::warn!(
                "{error}; it is now {}, and the progress of the partition's share groups is lost",
                kept.display()
            );
        }
        Err(error) => return Err(error),
    }
    match ShareFile::read::<D>(&spare).await {
        Ok(Some(file)) => Ok(file.state.version()),
        Err(error) if !error.is_damage() => Err(error),
        _ => Ok(ShareVersion::NONE),
    }
}

impl<D: Disk> Log<D> {
    /// Gives a log that is being opened its share state, and makes sure that the file is on the disk.
    pub(super) async fn adopt_share_state(&self, found: RecoveredShareState) -> Result<(), LogError> {
        let version = found.state.version();
        let share = (self.share).get_or_init(|| TrackedShareState::recovered(found.state).into());
        if found.is_spare {
            self.store_share_file().await?;
            return Ok(remove_if_present::<D>(&spare_path(&self.dir, self.id)).await?);
        }
        let listed = self.storage.inventory.get(self.id.key());
        if listed.is_none_or(|entry| entry.share_version != version) {
            // After `kill -9`, the file's name may be only in the page cache.
            self.sync_identity_if_new().await?;
            let files = &self.storage.files;
            files.with_descriptor(sync_dir::<D>(&self.dir)).await?;
        }
        self.note_share_file_stored(share, version);
        Ok(())
    }

    /// Durably brings the file up to date. Callers that arrive during a write share the next one.
    pub(super) async fn store_share_file(&self) -> Result<(), LogError> {
        let Some(share) = self.share.get() else {
            return Ok(());
        };
        let wanted = share.version();
        let _storing = share.storing.acquire().await;
        self.check_online()?;
        if share.in_file.get() >= wanted {
            return Ok(());
        }
        let version = share.version();
        let bytes = encode_file(&share.state.borrow(), version);
        let storing = async {
            self.sync_identity_if_new().await?;
            let path = self.dir.join(SHARE_STATE_FILE);
            let files = &self.storage.files;
            files.with_descriptor(replace_file::<D>(&path, bytes)).await
        };
        // Fail while the lock is still held. Otherwise a later sync could succeed, and what this one lost would count
        // as synced.
        (Box::pin(storing).await)
            .map_err(LogError::from)
            .inspect_err(|error| self.fail_unless_full(error))?;
        self.check_online()?;
        self.note_share_file_stored(share, version);
        Ok(())
    }

    /// Makes the log's directory durable if no sync of its segments has done so.
    async fn sync_identity_if_new(&self) -> Result<(), DiskError> {
        match self.durability.synced().byte {
            0 => self.sync_identity().await,
            _ => Ok(()),
        }
    }

    fn note_share_file_stored(&self, share: &TrackedShareState, version: ShareVersion) {
        share.in_file.set(version);
        let inventory = &self.storage.inventory;
        inventory.update(self.id.key(), |entry| entry.share_version = version);
        self.notify_owner();
    }

    /// Stores a copy of the file beside the log's directory, which is about to be replaced by an empty one. A follower
    /// may stay in the ISR meanwhile, so it must keep the committed state. The next [`Log::open`] finds the copy.
    pub(super) async fn store_spare_share_file(&self) -> Result<(), DiskError> {
        let Some(share) = self.share.get() else {
            return Ok(());
        };
        let bytes = encode_file(&share.state.borrow(), ShareVersion::NONE);
        let path = spare_path(&self.dir, self.id);
        let files = &self.storage.files;
        files.with_descriptor(replace_file::<D>(&path, bytes)).await
    }
}
