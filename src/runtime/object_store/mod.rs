//! The production [`ObjectStore`], for `s3://` and `file://`.
//!
//! The `object_store` crate needs tokio, so it runs on threads of its own. One reads objects and another does everything
//! else, each with its own connections and limits, so that uploads and downloads cannot starve each other.

mod backend;
mod config;
mod directory;
mod errors;
mod priority;
mod s3;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use backend::Backend;
pub use config::{Credentials, Endpoint, S3Access, StoreConfig, StoreUrl};
use directory::Directory;

use crate::runtime::env::race;
pub use crate::runtime::env::{ObjectInfo, ObjectStore, StoreError, StoreErrorKind};
use crate::runtime::host_error::{HostError, failed_to};

/// The most reads in flight. Further ones wait.
const MAX_READS: usize = 128;
/// The most puts, listings and deletions in flight. Further ones wait.
const MAX_OTHER_REQUESTS: usize = 32;
/// The most sockets or files that a client's requests have open.
pub const MAX_DESCRIPTORS: u64 = (MAX_READS + MAX_OTHER_REQUESTS) as u64;
/// Consumers wait for reads, so those get a quarter of a core whose shard never sleeps.
const READER_NICENESS: i32 = 5;
/// Nobody waits for an upload, so those get a tenth of such a core.
const WRITER_NICENESS: i32 = 10;

/// One of the store's threads. It ends when this is dropped.
struct Worker {
    runtime: Handle,
    backend: Arc<Backend>,
    _stop_on_drop: oneshot::Sender<()>,
}

impl Worker {
    fn start(name: &str, backend: Backend, niceness: i32) -> Result<Self, Box<dyn std::error::Error>> {
        let runtime = Builder::new_current_thread()
            .enable_all()
            .thread_name(name)
            .build()?;
        let (stop_on_drop, stopped) = oneshot::channel();
        let worker = Self {
            runtime: runtime.handle().clone(),
            backend: Arc::new(backend),
            _stop_on_drop: stop_on_drop,
        };
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            // The threads that tokio starts from here, for files and host names, inherit the priority.
            let _ = priority::yield_to_shards(niceness);
            let _ = runtime.block_on(stopped);
        })?;
        Ok(worker)
    }
}

/// A handle on an object store, which any thread may use. Its futures need no particular executor.
#[derive(Clone)]
pub struct StoreClient {
    config: Arc<StoreConfig>,
    reader: Arc<Worker>,
    writer: Arc<Worker>,
}

impl StoreClient {
    /// Starts the store's threads. It sends no request, so it succeeds while the store is down.
    pub fn start(config: &StoreConfig) -> Result<Self, HostError> {
        let directory = match &config.url {
            StoreUrl::Directory(root) => Some(Arc::new(Directory::new(root.clone()))),
            StoreUrl::S3 { .. } => None,
        };
        let start = |name, max_requests, niceness| {
            let worker = Backend::new(config, directory.clone(), max_requests)
                .and_then(|backend| Worker::start(name, backend, niceness));
            worker
                .map(Arc::new)
                .map_err(failed_to(format!("use {}", config.url)))
        };
        Ok(Self {
            config: Arc::new(config.clone()),
            reader: start("store-reads", MAX_READS, READER_NICENESS)?,
            writer: start("store-writes", MAX_OTHER_REQUESTS, WRITER_NICENESS)?,
        })
    }

    /// Blocks the calling thread until `future`, such as `self.get(..)`, has finished. This is for the command line.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        self.reader.runtime.block_on(future)
    }

    /// Runs `operation` on the thread of `worker`, until it ends, its deadline passes or this future is dropped. An error
    /// says what could not be done to which object.
    async fn call<T: Send + 'static, F: Future<Output = Result<T, StoreError>> + Send + 'static>(
        &self,
        worker: &Worker,
        verb: &str,
        name: &str,
        operation: impl FnOnce(Arc<Backend>, String) -> F,
    ) -> Result<T, StoreError> {
        let time_limit = 2 * self.config.timeout;
        let operation = operation(worker.backend.clone(), name.to_owned());
        let (mut reply_to, reply) = oneshot::channel();
        worker.runtime.spawn(async move {
            let timed = tokio::time::timeout(time_limit, operation);
            if let Some(Ok(outcome)) = race(timed, reply_to.closed()).await {
                let _ = reply_to.send(outcome);
            }
        });
        let timed_out =
            |_| Err(StoreErrorKind::Unavailable.because(format_args!("no answer in {time_limit:?}")));
        reply.await.unwrap_or_else(timed_out).map_err(|error| {
            let url = &self.config.url;
            error
                .kind
                .because(format_args!("cannot {verb} {url}/{name}: {error}"))
        })
    }
}

impl ObjectStore for StoreClient {
    async fn put(&self, name: &str, bytes: Bytes) -> Result<(), StoreError> {
        let put = |backend: Arc<Backend>, name: String| async move { backend.put(&name, bytes).await };
        self.call(&self.writer, "write", name, put).await
    }

    async fn get(&self, name: &str, max_bytes: u64) -> Result<Bytes, StoreError> {
        let get =
            move |backend: Arc<Backend>, name: String| async move { backend.get(&name, max_bytes).await };
        self.call(&self.reader, "read", name, get).await
    }

    async fn get_range(&self, name: &str, range: Range<u64>) -> Result<Bytes, StoreError> {
        let get = |backend: Arc<Backend>, name: String| async move {
            Ok(backend.get_range(&name, range).await?.bytes)
        };
        self.call(&self.reader, "read", name, get).await
    }

    async fn get_to_file<T: Send + 'static>(
        &self,
        name: &str,
        range: Range<u64>,
        path: &Path,
        check: impl FnOnce(&[u8]) -> Result<T, String> + Send + 'static,
    ) -> Result<T, StoreError> {
        let path = path.to_owned();
        let get = |backend: Arc<Backend>, name: String| async move {
            backend.get_to_file(&name, range, path, check).await
        };
        self.call(&self.reader, "read", name, get).await
    }

    async fn list(
        &self,
        dir: &str,
        after: Option<&str>,
        max_objects: usize,
    ) -> Result<Vec<ObjectInfo>, StoreError> {
        let after = after.map(str::to_owned);
        let list = move |backend: Arc<Backend>, dir: String| async move {
            backend.list(&dir, after.as_deref(), max_objects).await
        };
        self.call(&self.writer, "list", dir, list).await
    }

    async fn list_dirs(&self, dir: &str) -> Result<Vec<String>, StoreError> {
        let list = |backend: Arc<Backend>, dir: String| async move { backend.list_dirs(&dir).await };
        self.call(&self.writer, "list", dir, list).await
    }

    async fn delete(&self, name: &str) -> Result<(), StoreError> {
        let delete = |backend: Arc<Backend>, name: String| async move { backend.delete(&name).await };
        self.call(&self.writer, "delete", name, delete).await
    }
}
