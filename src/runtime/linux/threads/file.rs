//! A file's operations, as blocking calls on the shard's I/O threads.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{ReadWriteFlags, pread, retry_on_intr};

use super::job::Job;
use super::{IoThreads, JobKind};
use crate::runtime::env::Open;
use crate::runtime::linux::disk::fill_spare;

/// An open file. Each job shares the descriptor, so its number cannot pass to another file while a job still needs it.
pub struct ThreadFile {
    file: Arc<File>,
    threads: &'static IoThreads,
}

impl ThreadFile {
    /// Opens a file for reading and writing. `flags` are further flags of `open`.
    pub async fn open(threads: &'static IoThreads, path: &Path, how: Open, flags: i32) -> io::Result<Self> {
        let path = path.to_owned();
        let open = move || {
            OpenOptions::new()
                .read(true)
                .write(true)
                .create(how != Open::Existing)
                .truncate(how == Open::Replace)
                .custom_flags(flags)
                .open(path)
        };
        let file = Arc::new(threads.call(JobKind::Read, open).await?);
        Ok(Self { file, threads })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    async fn call<T: Send + 'static>(
        &self,
        kind: JobKind,
        work: impl FnOnce(&File) -> T + Send + 'static,
    ) -> T {
        let file = self.file.clone();
        self.threads.call(kind, move || work(&file)).await
    }

    /// Reads up to `len` bytes.
    pub async fn read(&self, position: u64, len: usize) -> io::Result<Vec<u8>> {
        // The shard allocates the buffer, because memory that an idle thread had allocated would not be reused.
        let mut bytes = Vec::with_capacity(len);
        self.call(JobKind::Read, move |file| {
            retry_on_intr(|| {
                fill_spare(&mut bytes, len, |spare| {
                    pread(file, spare, position).map(|(filled, _)| filled)
                })
            })?;
            Ok(bytes)
        })
        .await
    }

    /// Writes all of `bytes`. `flags` are those of `pwritev2`.
    pub async fn write(&self, position: u64, bytes: Bytes, flags: ReadWriteFlags) -> io::Result<()> {
        let kind = if flags.contains(ReadWriteFlags::DSYNC) {
            JobKind::SyncedWrite
        } else {
            JobKind::Write
        };
        let job = Job::Write {
            file: self.file.clone(),
            position,
            bytes,
            flags,
        };
        self.threads.run(kind, job).await.map(drop)
    }

    pub async fn sync_data(&self) -> io::Result<()> {
        self.call(JobKind::Sync, File::sync_data).await
    }

    pub async fn preallocate(&self, len: u64) -> io::Result<()> {
        let reserve = move |file: &File| retry_on_intr(|| fallocate(file, FallocateFlags::KEEP_SIZE, 0, len));
        Ok(self.call(JobKind::Write, reserve).await?)
    }

    pub async fn truncate(&self, len: u64) -> io::Result<()> {
        self.call(JobKind::Write, move |file| file.set_len(len)).await
    }
}
