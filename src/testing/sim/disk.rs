//! Implements the `Disk` and `File` traits on the simulated file system. Operations take simulated time, so that a
//! crash can happen before an operation, after it, or in the middle of a write.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::file_system::{Content, Directory, Faults, Inode, InodeData};
use super::{Sim, SimHost, SimObjectStore, delay, world};
use crate::runtime::env::{
    At, DIRECT_IO_BYTES, DirContent, DirEntry, Disk, DiskError, File, FileChange, FileSystem,
    MAX_SMALL_FILE_BYTES, Open, Runtime, Space,
};

const DISK_BYTES: u64 = 1 << 40;

/// Decides at random whether a fault happens now. `rate` selects the fault's rate, in thousandths. Only the faulty
/// host's writes and syncs fail, while any host can have cold reads.
fn fault_occurs(rate: impl FnOnce(Faults) -> u32) -> bool {
    world(|world| {
        let faults = if world.faulty_host == SimHost::current() {
            world.faults
        } else {
            Faults {
                cold_reads: world.faults.cold_reads,
                ..Faults::default()
            }
        };
        world.random.u32(..1000) < rate(faults)
    })
}

/// Returns whether the disk of the current host is full.
fn is_full() -> bool {
    world(|world| world.is_disk_full) && SimHost::current().has_faulty_disk()
}

/// Returns a random number from 0 to `len`, inclusive.
fn random_up_to(len: usize) -> usize {
    world(|world| world.random.usize(..=len))
}

/// Runs `operation` on the file system, with a random delay before it and another after it.
async fn with_latency<T>(operation: impl FnOnce(&mut super::FileSystem) -> T) -> T {
    delay().await;
    let result = world(|world| {
        world.files.path_requests += 1;
        operation(&mut world.files)
    });
    delay().await;
    result
}

/// Counts a sync, and decides at random whether it fails.
fn sync_fails() -> bool {
    world(|world| world.files.syncs += 1);
    fault_occurs(|faults| faults.failed_syncs)
}

fn list(files: &mut super::FileSystem, path: &Path) -> io::Result<Vec<DirEntry>> {
    let entries = files.directory(path)?.entries.clone().into_iter();
    let mut size = |inode| files.content(inode).map(|content| content.cached.len() as u64);
    Ok(entries
        .map(|(name, inode)| DirEntry {
            name,
            size_bytes: size(inode),
        })
        .collect())
}

impl Disk for Sim {
    type File = SimFile;
    type FileSystem = SimFileSystem;
    type ObjectStore = SimObjectStore;

    async fn open(path: &Path, how: Open) -> io::Result<SimFile> {
        let opened = with_latency(|files| {
            let inode = match files.find(path) {
                Err(_) if how != Open::Existing => files.create(path, InodeData::File(Content::default()))?,
                found => found?,
            };
            let content = files.content(inode).ok_or(ErrorKind::IsADirectory)?;
            if how == Open::Replace {
                content.cached.clear();
            }
            io::Result::Ok((inode, content.failed_write_backs))
        });
        let (inode, failed_write_backs) = opened.await?;
        let file = SimFile {
            inode,
            known_failures: failed_write_backs.into(),
        };
        world(|world| {
            world.files.open_files += 1;
            world.files.most_open_files = world.files.most_open_files.max(world.files.open_files);
        });
        Ok(file)
    }

    async fn open_direct(path: &Path, how: Open) -> io::Result<SimFile> {
        Self::open(path, how).await
    }

    async fn create_dir(path: &Path) -> io::Result<()> {
        with_latency(|files| {
            files
                .find(path)
                .or_else(|_| files.create(path, InodeData::Directory(Directory::default())))
                .map(drop)
        })
        .await
    }

    async fn list_dir(path: &Path) -> io::Result<Vec<DirEntry>> {
        with_latency(|files| list(files, path)).await
    }

    async fn read_dirs(paths: Vec<PathBuf>, names: &'static [&'static str]) -> Vec<io::Result<DirContent>> {
        // A cold read stands for any reason for which the real disk only lists a file.
        let names: Vec<_> = names
            .iter()
            .filter(|_| !fault_occurs(|faults| faults.cold_reads))
            .collect();
        let read_dir = |files: &mut super::FileSystem, path: &Path| {
            let entries = list(files, path)?;
            let read = |&&name: &&&'static str| {
                let content = files.content(files.find(&path.join(name)).ok()?)?;
                (content.cached.len() as u64 <= MAX_SMALL_FILE_BYTES).then(|| (name, content.cached.clone()))
            };
            let small_files = names.iter().filter_map(read).collect();
            Ok(DirContent { entries, small_files })
        };
        with_latency(|files| paths.iter().map(|path| read_dir(files, path)).collect()).await
    }

    async fn sync_dir(path: &Path) -> io::Result<()> {
        if sync_fails() {
            return Err(io::Error::other("simulated failure"));
        }
        with_latency(|files| files.directory(path).map(Directory::sync)).await
    }

    async fn rename(from: &Path, to: &Path) -> io::Result<()> {
        with_latency(|files| files.link(&[(to, Some(files.find(from)?)), (from, None)])).await
    }

    async fn fingerprint(path: &Path) -> io::Result<u64> {
        with_latency(|files| files.find(path).map(|inode| inode as u64)).await
    }

    async fn space(_path: &Path) -> io::Result<Space> {
        delay().await;
        Ok(Space {
            free_bytes: if is_full() { 0 } else { DISK_BYTES },
            total_bytes: DISK_BYTES,
        })
    }

    async fn remove_file(path: &Path) -> io::Result<()> {
        with_latency(|files| files.find(path).and_then(|_| files.link(&[(path, None)]))).await
    }

    async fn remove_dir_all(path: &Path) -> io::Result<()> {
        Self::remove_file(path).await
    }

    async fn open_file_system(path: &Path) -> Option<SimFileSystem> {
        Some(SimFileSystem {
            dir: path.to_owned(),
            known_failures: world(|world| world.files.failed_syncs_under(path)).into(),
        })
    }
}

/// Everything under one directory, which stands for a host's file system.
pub struct SimFileSystem {
    dir: PathBuf,
    /// The number of failed syncs when this was opened or last synced. Like `syncfs`, a sync reports every later failure,
    /// also one that another shard's sync has met.
    known_failures: Cell<usize>,
}

impl SimFileSystem {
    async fn apply(change: FileChange) -> Result<(), DiskError> {
        match change {
            FileChange::Include(path) => Sim::fingerprint(&path).await.map(drop).at("find", &path),
            FileChange::Write {
                path,
                how,
                position,
                bytes,
            } => {
                let file = Sim::open(&path, how).await.at("open", &path)?;
                file.write(position, bytes.into()).await.at("write", &path)
            }
        }
    }
}

impl FileSystem for SimFileSystem {
    async fn change_files(&self, lists: Vec<Vec<FileChange>>) -> Vec<Result<(), DiskError>> {
        let apply_list = |list| stream::iter(list).map(Ok).try_for_each(Self::apply);
        stream::iter(lists).then(apply_list).collect().await
    }

    async fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        Sim::rename(from, to).await
    }

    async fn sync(&self) -> io::Result<()> {
        delay().await;
        let fails = sync_fails();
        world(|world| world.files.sync_under(&self.dir, fails, &mut world.random));
        let failures = world(|world| world.files.failed_syncs_under(&self.dir));
        delay().await;
        if self.known_failures.replace(failures) < failures {
            return Err(io::Error::other("simulated failure"));
        }
        Ok(())
    }
}

/// An open file on the simulated disk.
pub struct SimFile {
    inode: Inode,
    /// The file's `failed_write_backs` when it was opened or last synced. A sync reports only later failures.
    known_failures: Cell<u32>,
}

impl Drop for SimFile {
    fn drop(&mut self) {
        world(|world| world.files.open_files -= 1);
    }
}

impl SimFile {
    /// Runs `operation` on the file's content, with the simulation's random number generator.
    fn with<T>(&self, operation: impl FnOnce(&mut Content, &mut fastrand::Rng) -> T) -> T {
        world(|world| {
            operation(
                world.files.content(self.inode).expect("it was opened as a file"),
                &mut world.random,
            )
        })
    }

    /// Appends up to `len` bytes from `position` to `out`, with no delay or fault. Returns how many it appended.
    pub(super) fn copy(&self, position: u64, len: usize, out: &mut Vec<u8>) -> usize {
        let copied = self.with(|content, _| {
            let rest = content.cached.get(position as usize..).unwrap_or_default();
            out.extend_from_slice(&rest[..len.min(rest.len())]);
            len.min(rest.len())
        });
        world(|world| world.files.read_bytes += copied as u64);
        copied
    }
}

impl File for SimFile {
    async fn read(&self, position: u64, len: usize, out: &mut Vec<u8>) -> io::Result<usize> {
        delay().await;
        let range = position as usize..position as usize + len;
        self.with(|content, _| content.evicted.retain(|byte| !range.contains(byte)));
        Ok(self.copy(position, len, out))
    }

    fn read_cached(&self, position: u64, len: usize, out: &mut Vec<u8>) -> usize {
        let len = self
            .with(|content, _| content.first_evicted(position, len))
            .unwrap_or(len);
        self.copy(
            position,
            if self.is_cached(position, len) {
                len
            } else {
                random_up_to(len / 2)
            },
            out,
        )
    }

    fn is_cached(&self, position: u64, len: usize) -> bool {
        !fault_occurs(|faults| faults.cold_reads)
            && self
                .with(|content, _| content.first_evicted(position, len))
                .is_none()
    }

    async fn write(&self, position: u64, bytes: Bytes) -> io::Result<()> {
        // A random prefix of the bytes lands first, so that a crash during the second delay leaves a torn write.
        let torn = &bytes[..random_up_to(bytes.len())];
        delay().await;
        self.with(|content, _| content.write(position, torn));
        delay().await;
        self.write_inline(position, &[], &bytes)
    }

    async fn write_synced(&self, position: u64, bytes: Bytes) -> io::Result<()> {
        let is_aligned = |number: usize| number.is_multiple_of(DIRECT_IO_BYTES);
        assert!(
            [position as usize, bytes.len(), bytes.as_ptr().addr()]
                .into_iter()
                .all(is_aligned)
        );
        if world(|world| world.are_disks_slow) {
            Sim::sleep(Duration::from_millis(random_up_to(100) as u64)).await;
        }
        self.write(position, bytes.clone()).await?;
        delay().await;
        if fault_occurs(|faults| faults.failed_syncs + faults.failed_synced_writes) {
            return Err(io::Error::other("simulated failure"));
        }
        self.with(|content, _| content.sync_range(position as usize..position as usize + bytes.len()));
        delay().await;
        Ok(())
    }

    fn write_inline(&self, position: u64, head: &[u8], body: &[u8]) -> io::Result<()> {
        if is_full() {
            return Err(ErrorKind::StorageFull.into());
        }
        let bytes = [head, body].concat();
        let fails = fault_occurs(|faults| faults.failed_writes);
        let len = if fails {
            random_up_to(bytes.len())
        } else {
            bytes.len()
        };
        self.with(|content, _| content.write(position, &bytes[..len]));
        world(|world| world.files.written_bytes += len as u64);
        if fails {
            Err([ErrorKind::StorageFull, ErrorKind::Other][random_up_to(1)].into())
        } else {
            Ok(())
        }
    }

    async fn sync(&self) -> io::Result<()> {
        // A sync guarantees only the bytes that were written before it began.
        let pending_sync = self.with(|content, _| content.begin_sync());
        delay().await;
        let failed_write_backs = self.with(|content, _| content.failed_write_backs);
        if sync_fails() || self.known_failures.replace(failed_write_backs) != failed_write_backs {
            self.with(Content::lose_unsynced);
            return Err(io::Error::other("simulated failure"));
        }
        self.with(|content, _| content.finish_sync(pending_sync));
        delay().await;
        Ok(())
    }

    async fn start_writeback(&self, _position: u64, _len: u64) -> io::Result<()> {
        with_latency(|_| Ok(())).await
    }

    async fn preallocate(&self, _len: u64) -> io::Result<()> {
        with_latency(|_| Ok(())).await
    }

    async fn truncate(&self, len: u64) -> io::Result<()> {
        delay().await;
        self.with(|content, _| content.cached.resize(len as usize, 0));
        Ok(())
    }

    async fn close_deleted(self, may_go_on: impl Fn() -> bool) {
        delay().await;
        if may_go_on() && !world(|world| world.files.has_name(self.inode)) {
            self.with(|content, _| content.cached.clear());
        }
    }
}
