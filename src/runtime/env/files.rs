//! Whole-file operations over the seam, and the error that says which file failed.

use std::io;
use std::path::{Path, PathBuf};

use super::{Disk, File, Open};

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {source}", path.display())]
pub struct DiskError {
    pub action: &'static str,
    pub path: PathBuf,
    pub source: io::Error,
}

impl DiskError {
    /// Whether trying again with more room is sound. After a failed sync it never is.
    pub fn is_full(&self) -> bool {
        self.action != "sync"
            && matches!(self.source.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
    }

    /// Whether a file that should be there is missing or short, or the disk cannot read it.
    pub fn has_lost_bytes(&self) -> bool {
        match (self.action, self.source.kind()) {
            ("open", io::ErrorKind::NotFound) | ("read", io::ErrorKind::UnexpectedEof) => true,
            // A file system that keeps checksums gives the last two for a block that fails its own.
            ("read", _) => {
                matches!(self.source.raw_os_error(), Some(libc::EIO | libc::EBADMSG | libc::EUCLEAN))
            }
            _ => false,
        }
    }

    /// Whether [`replace_file`] failed for lack of room, with the old file still in place.
    pub fn left_no_trace(&self) -> bool {
        self.is_full() && ["open", "create", "write"].contains(&self.action)
    }
}

pub trait At<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, DiskError>;
}

impl<T> At<T> for io::Result<T> {
    #[inline]
    fn at(self, action: &'static str, path: &Path) -> Result<T, DiskError> {
        self.map_err(|source| DiskError { action, path: path.to_owned(), source })
    }
}

/// The content of a file of at most `max_bytes`, or `None` if there is no such file.
pub async fn read_file<D: Disk>(path: &Path, max_bytes: usize) -> Result<Option<Vec<u8>>, DiskError> {
    let file = match D::open(path, Open::Existing).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.at("open", path)?,
    };
    let mut bytes = Vec::new();
    while file
        .read(bytes.len() as u64, bytes.len().clamp(4096, 1 << 20), &mut bytes)
        .await
        .at("read", path)?
        > 0
    {
        if bytes.len() > max_bytes {
            return Err(io::Error::from(io::ErrorKind::FileTooLarge)).at("read", path);
        }
    }
    Ok(Some(bytes))
}

/// Creates or overwrites a file, and syncs nothing.
pub async fn write_file<D: Disk>(path: &Path, bytes: Vec<u8>) -> Result<D::File, DiskError> {
    let file = D::open(path, Open::Replace).await.at("create", path)?;
    file.write(0, bytes.into()).await.at("write", path)?;
    Ok(file)
}

/// The file that [`replace_file`] fills, and then renames to `path`.
pub fn draft_of(path: &Path) -> PathBuf {
    path.with_added_extension("tmp")
}

/// Replaces a file durably. A crash leaves either the old content or the new.
pub async fn replace_file<D: Disk>(path: &Path, bytes: Vec<u8>) -> Result<(), DiskError> {
    let draft = draft_of(path);
    write_file::<D>(&draft, bytes).await?.sync().await.at("sync", &draft)?;
    D::rename(&draft, path).await.at("rename", &draft)?;
    sync_dir::<D>(path.parent().unwrap_or(path)).await
}

pub async fn sync_dir<D: Disk>(path: &Path) -> Result<(), DiskError> {
    D::sync_dir(path).await.at("sync", path)
}
