//! Reads, writes and replaces whole files on any [`Disk`], with errors that name the file.

use std::io;
use std::path::{Path, PathBuf};

use super::{Disk, File, Open};

/// A failed file operation, with the path that it was for.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {source}", path.display())]
pub struct DiskError {
    /// The verb for the operation, such as "open" or "sync". Its spelling matters, because methods such as
    /// [`Self::is_full`] compare it with fixed words.
    pub action: &'static str,
    pub path: PathBuf,
    pub source: io::Error,
}

impl DiskError {
    /// Returns whether the operation failed for lack of disk space, and may be retried once there is space. A failed
    /// sync never counts, since the kernel may have dropped the data, and a second sync would falsely succeed.
    pub fn is_full(&self) -> bool {
        self.action != "sync"
            && matches!(
                self.source.kind(),
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
            )
    }

    /// Returns whether stored data is lost: a file that should exist is missing or too short, or the disk cannot read
    /// it.
    pub fn has_lost_bytes(&self) -> bool {
        match (self.action, self.source.kind()) {
            ("open", io::ErrorKind::NotFound) | ("read", io::ErrorKind::UnexpectedEof) => true,
            // A file system that keeps checksums reports a corrupt block as `EBADMSG` or `EUCLEAN`.
            ("read", _) => {
                matches!(
                    self.source.raw_os_error(),
                    Some(libc::EIO | libc::EBADMSG | libc::EUCLEAN)
                )
            }
            _ => false,
        }
    }

    /// Returns whether [`replace_file`] failed for lack of disk space before its rename, so that the old file is still
    /// in place.
    pub fn is_full_before_rename(&self) -> bool {
        self.is_full() && ["open", "create", "write"].contains(&self.action)
    }
}

/// Adds the action and the path to an I/O error, as in `file.sync().await.at("sync", path)`.
pub trait At<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, DiskError>;
}

impl<T> At<T> for io::Result<T> {
    #[inline]
    fn at(self, action: &'static str, path: &Path) -> Result<T, DiskError> {
        self.map_err(|source| DiskError {
            action,
            path: path.to_owned(),
            source,
        })
    }
}

/// Returns a file's content, or `None` if there is no such file. A file above `max_bytes` is an error.
pub async fn read_file<D: Disk>(path: &Path, max_bytes: usize) -> Result<Option<Vec<u8>>, DiskError> {
    let file = match D::open(path, Open::Existing).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.at("open", path)?,
    };
    let mut bytes = Vec::new();
    loop {
        // The reads grow with the file, so a small file needs little memory and a large one few reads.
        let chunk_len = bytes.len().clamp(4096, 1 << 20);
        let read_len = file
            .read(bytes.len() as u64, chunk_len, &mut bytes)
            .await
            .at("read", path)?;
        if read_len == 0 {
            return Ok(Some(bytes));
        }
        if bytes.len() > max_bytes {
            return Err(io::Error::from(io::ErrorKind::FileTooLarge)).at("read", path);
        }
    }
}

/// Creates or overwrites a file. Neither the file nor its directory is synced.
pub async fn write_file<D: Disk>(path: &Path, bytes: Vec<u8>) -> Result<D::File, DiskError> {
    let file = D::open(path, Open::Replace).await.at("create", path)?;
    file.write(0, bytes.into()).await.at("write", path)?;
    Ok(file)
}

/// Returns the path of the temporary file that [`replace_file`] writes and then renames to `path`.
pub fn temporary_path_of(path: &Path) -> PathBuf {
    path.with_added_extension("tmp")
}

/// Replaces a file durably. A crash leaves either the old content or the new.
pub async fn replace_file<D: Disk>(path: &Path, bytes: Vec<u8>) -> Result<(), DiskError> {
    let temporary = temporary_path_of(path);
    write_file::<D>(&temporary, bytes)
        .await?
        .sync()
        .await
        .at("sync", &temporary)?;
    D::rename(&temporary, path).await.at("rename", &temporary)?;
    sync_dir::<D>(path.parent().unwrap_or(path)).await
}

/// Makes a directory's entries durable, with an error that names the directory.
pub async fn sync_dir<D: Disk>(path: &Path) -> Result<(), DiskError> {
    D::sync_dir(path).await.at("sync", path)
}
