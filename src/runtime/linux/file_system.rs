//! Implements `FileSystem` with `syncfs`. Its blocking calls run on the shard's helper threads.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use super::Linux;
use super::backend::Backend;
use super::directories::open_dir;
use super::reactor::Reactor;
use super::threads::JobKind;
use crate::runtime::env::{At, DiskError, FileChange, FileSystem, Open, Runtime};

/// The first Linux release whose `syncfs` reports every failure. Before 5.8 it ignored failed writes, and before 5.17
/// a failure to commit the file system's journal.
const FIRST_RELIABLE_LINUX: [u32; 2] = [5, 17];

/// A file system, held by an open directory in it. The kernel reports through that descriptor any write-back that has
/// failed in the file system since it was opened.
pub struct LinuxFileSystem {
    dir: Arc<File>,
    device: u64,
}

impl LinuxFileSystem {
    /// Does the work of `Disk::open_file_system`, with blocking calls. Only ext4 and XFS qualify. On others, such as
    /// FUSE and overlayfs, `syncfs` may succeed although the data has not reached a disk.
    pub(super) fn open(path: &Path) -> Option<Self> {
        let dir = File::from(open_dir(path).ok()?);
        let kind = i128::from(rustix::fs::fstatfs(&dir).ok()?.f_type);
        let is_reliable = [libc::EXT4_SUPER_MAGIC, libc::XFS_SUPER_MAGIC]
            .map(i128::from)
            .contains(&kind)
            && has_reliable_syncfs(&rustix::system::uname().release().to_string_lossy());
        let device = dir.metadata().ok()?.dev();
        is_reliable.then(|| Self {
            dir: Arc::new(dir),
            device,
        })
    }
}

fn has_reliable_syncfs(linux_release: &str) -> bool {
    let numbers = linux_release
        .split(['.', '-'])
        .map_while(|number| number.parse::<u32>().ok());
    numbers.ge(FIRST_RELIABLE_LINUX)
}

impl FileSystem for LinuxFileSystem {
    async fn change_files(&self, lists: Vec<Vec<FileChange>>) -> Vec<Result<(), DiskError>> {
        let device = self.device;
        let apply_list =
            move |list: Vec<FileChange>| list.iter().try_for_each(|change| apply(change, device));
        Linux::offload(move || lists.into_iter().map(apply_list).collect()).await
    }

    async fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        match &Reactor::get().backend {
            Backend::Rings(write_ring) => write_ring.rename(from, to).await,
            Backend::Threads(threads) => {
                let (from, to) = (from.to_owned(), to.to_owned());
                threads
                    .call(JobKind::Sync, move || std::fs::rename(from, to))
                    .await
            }
        }
    }

    async fn sync(&self) -> io::Result<()> {
        let dir = self.dir.clone();
        Linux::offload(move || {
            rustix::fs::syncfs(&*dir)?;
            // On ext4 without a journal, `syncfs` writes the last metadata after it has flushed the disk's cache. Syncing
            // the directory flushes that cache again.
            dir.sync_all()
        })
        .await
    }
}

/// Makes one change in the file system on `device`.
fn apply(change: &FileChange, device: u64) -> Result<(), DiskError> {
    let check_device = |metadata: std::fs::Metadata| match metadata.dev() == device {
        true => Ok(()),
        false => Err(io::Error::from(io::ErrorKind::CrossesDevices)),
    };
    match change {
        FileChange::Include(path) => std::fs::metadata(path).and_then(check_device).at("find", path),
        FileChange::Write {
            path,
            how,
            position,
            bytes,
        } => {
            let file = OpenOptions::new()
                .write(true)
                .create(*how != Open::Existing)
                .truncate(*how == Open::Replace)
                .open(path)
                .at("open", path)?;
            file.metadata().and_then(check_device).at("write", path)?;
            file.write_all_at(bytes, *position).at("write", path)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn syncfs_is_trusted_from_linux_5_17_on() {
        for release in ["5.17", "5.17.0-1-generic", "6.1.0", "10.0-rc1"] {
            assert!(has_reliable_syncfs(release), "{release}");
        }
        for release in ["4.19.300", "5.8.0", "5.14.0-427.el9", "5.16-rc1", "unknown"] {
            assert!(!has_reliable_syncfs(release), "{release}");
        }
    }

    #[test]
    fn a_file_on_another_file_system_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let device = dir.path().metadata().unwrap().dev();
        let path = dir.path().join("file");
        let write = FileChange::Write {
            path: path.clone(),
            how: Open::Create,
            position: 1,
            bytes: vec![7],
        };
        for change in [write, FileChange::Include(path.clone())] {
            let error = apply(&change, device + 1).unwrap_err();
            assert_eq!(error.source.kind(), io::ErrorKind::CrossesDevices);
            apply(&change, device).unwrap();
        }
        assert_eq!(std::fs::read(path).unwrap(), [0, 7]);
    }
}
