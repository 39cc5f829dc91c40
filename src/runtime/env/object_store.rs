//! The trait through which the broker and `raudal backup` use an S3 bucket, or a directory that stands in for one.

use std::ops::Range;
use std::path::Path;

use bytes::Bytes;

/// The cause of a [`StoreError`], as far as it decides what the caller should do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreErrorKind {
    /// The store has answered that the object does not exist.
    NotFound,
    /// The store is down, slow or overloaded, and a later attempt may succeed.
    Unavailable,
    /// An operator has to act first, for example because the credentials are wrong or the prefix is another cluster's.
    Refused,
    /// The object is larger or smaller than the caller expected, or the caller's check has rejected its bytes.
    Invalid,
    /// The local file cannot be written.
    LocalFile,
}

/// A failure of an operation on an object store. Its text never holds a credential.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct StoreError {
    pub kind: StoreErrorKind,
    pub message: String,
}

impl StoreErrorKind {
    pub fn because(self, reason: impl ToString) -> StoreError {
        StoreError {
            kind: self,
            message: reason.to_string(),
        }
    }
}

/// An object that [`ObjectStore::list`] has found.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectInfo {
    /// The whole name, as [`ObjectStore::get`] takes it.
    pub name: String,
    pub size_bytes: u64,
    /// When the object was written, by the store's clock, in milliseconds since the Unix epoch.
    pub modified_ms: i64,
}

/// A store of named objects. A name is a path such as `a/b/c.log`, below the prefix of the store's URL.
///
/// Each call has a deadline and makes a bounded number of attempts, and dropping its future cancels it. An object
/// appears whole or not at all, and is durable once its put has succeeded. A put or delete that has failed or was
/// cancelled may still take effect, even much later. So never write other content under a name that has been used.
///
/// Another thread completes the futures. A shard therefore uses a store only through `storage::bucket::Bucket`.
pub trait ObjectStore: 'static {
    /// Stores an object in one request, so that a crash leaves no parts of it behind.
    async fn put(&self, name: &str, bytes: Bytes) -> Result<(), StoreError>;

    /// Returns a whole object. One above `max_bytes` is `Invalid`.
    async fn get(&self, name: &str, max_bytes: u64) -> Result<Bytes, StoreError>;

    /// Returns exactly the bytes of `range`. An empty range, or an object that ends before it does, is `Invalid`.
    async fn get_range(&self, name: &str, range: Range<u64>) -> Result<Bytes, StoreError>;

    /// Gets a range like [`Self::get_range`], and passes it to `check` on a thread of the store. If that accepts it, the
    /// range is written to the start of the file at `path`, which must exist, and is not synced.
    async fn get_to_file<T: Send + 'static>(
        &self,
        name: &str,
        range: Range<u64>,
        path: &Path,
        check: impl FnOnce(&[u8]) -> Result<T, String> + Send + 'static,
    ) -> Result<T, StoreError>;

    /// Lists the objects at any depth below `dir`, in the order of their names, beginning with the first name above
    /// `after`. A page with fewer than `max_objects` is the last. `dir` has no slash at its end, and `""` is the top.
    async fn list(
        &self,
        dir: &str,
        after: Option<&str>,
        max_objects: usize,
    ) -> Result<Vec<ObjectInfo>, StoreError>;

    /// Returns the last part of the name of each directory directly below `dir`, in order.
    async fn list_dirs(&self, dir: &str) -> Result<Vec<String>, StoreError>;

    /// Deletes an object. It succeeds if there is none.
    async fn delete(&self, name: &str) -> Result<(), StoreError>;
}
