//! Carries out the operations of [`ObjectStore`](crate::runtime::env::ObjectStore) on a thread of the store, within
//! limits on the requests and bytes in flight.

use std::collections::BinaryHeap;
use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::path::Path as ObjectPath;
use object_store::prefix::PrefixStore;
use object_store::{GetOptions, GetResult, ObjectStore, ObjectStoreExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::config::{StoreConfig, StoreUrl};
use super::directory::{DRAFTS_DIR, Directory};
use super::{errors, s3};
use crate::runtime::env::StoreErrorKind::{Invalid, LocalFile, NotFound, Refused, Unavailable};
use crate::runtime::env::{ObjectInfo, StoreError};

/// The most bytes that one thread transfers at a time. A larger object goes alone.
const MAX_BYTES_IN_FLIGHT: u32 = 256 << 20;

pub struct Backend {
    objects: Box<dyn ObjectStore>,
    directory: Option<Arc<Directory>>,
    requests: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
}

/// Bytes that have been read, and that count as in flight until this is dropped.
pub struct Download {
    pub bytes: Bytes,
    _permits: [OwnedSemaphorePermit; 2],
}

fn parse(name: &str) -> Result<ObjectPath, StoreError> {
    ObjectPath::parse(name).map_err(|_| Refused.because("that is not a valid name"))
}

async fn take(semaphore: &Arc<Semaphore>, amount: u64) -> OwnedSemaphorePermit {
    let amount = amount.min(MAX_BYTES_IN_FLIGHT.into()) as u32;
    let permit = semaphore.clone().acquire_many_owned(amount).await;
    permit.expect("nothing closes the semaphore")
}

async fn on_file_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, StoreError> + Send + 'static,
) -> Result<T, StoreError> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|error| Unavailable.because(error))?
}

impl Backend {
    /// A `file://` store needs its `directory`.
    pub fn new(
        config: &StoreConfig,
        directory: Option<Arc<Directory>>,
        max_requests: usize,
    ) -> Result<Self, Box<dyn Error>> {
        let objects: Box<dyn ObjectStore> = match &config.url {
            StoreUrl::S3 { bucket, prefix } => {
                let access = config.s3.as_ref().ok_or("it needs credentials")?;
                let client = s3::client(bucket, access, config.timeout)?;
                Box::new(PrefixStore::new(client, ObjectPath::parse(prefix)?))
            }
            StoreUrl::Directory(root) => {
                let prefix = ObjectPath::from_absolute_path(root)?;
                Box::new(PrefixStore::new(LocalFileSystem::new(), prefix))
            }
        };
        Ok(Self {
            objects,
            directory,
            requests: Arc::new(Semaphore::new(max_requests)),
            bytes: Arc::new(Semaphore::new(MAX_BYTES_IN_FLIGHT as usize)),
        })
    }

    /// Fails if this is a `file://` store whose directory is gone.
    async fn check_directory(&self) -> Result<(), StoreError> {
        match self.directory.clone() {
            Some(directory) => {
                on_file_thread(move || directory.check_present().map_err(errors::of_file)).await
            }
            None => Ok(()),
        }
    }

    pub async fn put(&self, name: &str, bytes: Bytes) -> Result<(), StoreError> {
        let name = parse(name)?;
        // The bytes come first, so that waiting for them does not keep listings and deletions from their turn.
        let permits = (
            take(&self.bytes, bytes.len() as u64).await,
            take(&self.requests, 1).await,
        );
        let Some(directory) = self.directory.clone() else {
            self.objects.put(&name, bytes.into()).await?;
            return Ok(());
        };
        on_file_thread(move || {
            // A write to a disk that hangs cannot be cancelled, so it keeps its permits past the call's deadline.
            let _permits = permits;
            directory
                .put(Path::new(name.as_ref()), &bytes)
                .map_err(errors::of_file)
        })
        .await
    }

    pub async fn delete(&self, name: &str) -> Result<(), StoreError> {
        let name = parse(name)?;
        let permit = take(&self.requests, 1).await;
        let Some(directory) = self.directory.clone() else {
            return match self.objects.delete(&name).await.map_err(StoreError::from) {
                Err(error) if error.kind == NotFound => Ok(()),
                other => other,
            };
        };
        on_file_thread(move || {
            let _permit = permit;
            directory
                .delete(Path::new(name.as_ref()))
                .map_err(errors::of_file)
        })
        .await
    }

    /// Asks for an object, and returns once its size is known. No memory has been taken for its bytes by then.
    async fn open(&self, name: &str, range: Option<Range<u64>>) -> Result<GetResult, StoreError> {
        let options = GetOptions::new().with_range(range);
        let opened = self.objects.get_opts(&parse(name)?, options).await;
        if opened.is_err() {
            self.check_directory().await?;
        }
        Ok(opened?)
    }

    async fn read(&self, opened: GetResult, request: OwnedSemaphorePermit) -> Result<Download, StoreError> {
        let memory = take(&self.bytes, opened.range.end.saturating_sub(opened.range.start)).await;
        Ok(Download {
            bytes: opened.bytes().await?,
            _permits: [request, memory],
        })
    }

    pub async fn get(&self, name: &str, max_bytes: u64) -> Result<Bytes, StoreError> {
        let request = take(&self.requests, 1).await;
        let opened = self.open(name, None).await?;
        match opened.meta.size {
            size if size > max_bytes => Err(Invalid.because(format_args!(
                "it has {size} bytes, and should have at most {max_bytes}"
            ))),
            _ => Ok(self.read(opened, request).await?.bytes),
        }
    }

    pub async fn get_range(&self, name: &str, range: Range<u64>) -> Result<Download, StoreError> {
        if range.is_empty() {
            return Err(Invalid.because("the range is empty"));
        }
        let request = take(&self.requests, 1).await;
        // The library has no error of its own for a range that begins after the end of a file.
        let opened = match self.open(name, Some(range.clone())).await {
            Err(error) if error.kind == Unavailable && self.directory.is_some() => {
                self.open(name, None).await?
            }
            opened => opened?,
        };
        match opened.meta.size {
            size if size < range.end => Err(Invalid.because(format_args!(
                "it has {size} bytes, and should have at least {}",
                range.end
            ))),
            _ if opened.range != range => Err(Unavailable.because("the store answered with another range")),
            _ => self.read(opened, request).await,
        }
    }

    pub async fn get_to_file<T: Send + 'static>(
        &self,
        name: &str,
        range: Range<u64>,
        path: PathBuf,
        check: impl FnOnce(&[u8]) -> Result<T, String> + Send + 'static,
    ) -> Result<T, StoreError> {
        let download = self.get_range(name, range).await?;
        on_file_thread(move || {
            let Download { bytes, _permits } = download;
            let checked = check(&bytes).map_err(|reason| Invalid.because(reason))?;
            let file = File::options().write(true).open(&path);
            (file.and_then(|mut file| file.write_all(&bytes))).map_err(|error| {
                LocalFile.because(format_args!("cannot write {}: {error}", path.display()))
            })?;
            Ok(checked)
        })
        .await
    }

    pub async fn list(
        &self,
        dir: &str,
        after: Option<&str>,
        max_objects: usize,
    ) -> Result<Vec<ObjectInfo>, StoreError> {
        let _request = take(&self.requests, 1).await;
        let dir = parse(dir)?;
        let mut found = match after {
            Some(after) => self.objects.list_with_offset(Some(&dir), &parse(after)?),
            None => self.objects.list(Some(&dir)),
        };
        let is_directory = self.directory.is_some();
        let mut page = BinaryHeap::new();
        // S3 lists in order. A directory does not, so all of it is read and the lowest names are kept.
        while (is_directory || page.len() < max_objects)
            && let Some(object) = found.try_next().await?
        {
            if !(is_directory && object.location.prefix_matches(&DRAFTS_DIR.into())) {
                page.push(ObjectInfo {
                    name: object.location.into(),
                    size_bytes: object.size,
                    modified_ms: object.last_modified.timestamp_millis(),
                });
            }
            if page.len() > max_objects {
                page.pop();
            }
        }
        self.check_directory().await?;
        Ok(page.into_sorted_vec())
    }

    pub async fn list_dirs(&self, dir: &str) -> Result<Vec<String>, StoreError> {
        let _request = take(&self.requests, 1).await;
        let found = self.objects.list_with_delimiter(Some(&parse(dir)?)).await?;
        self.check_directory().await?;
        let dirs = found
            .common_prefixes
            .iter()
            .filter(|dir| dir.as_ref() != DRAFTS_DIR);
        let mut names: Vec<_> = dirs.filter_map(|dir| dir.filename().map(str::to_owned)).collect();
        names.sort();
        Ok(names)
    }
}
