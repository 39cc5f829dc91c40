//! A remote segment in memory, and its upload.

use bytes::Bytes;
use futures_util::future::try_join;

use super::{RemoteSegment, SegmentIndex};
use crate::runtime::env::{ObjectStore, StoreError};

/// The content of a remote segment's objects, before they are uploaded.
pub struct NewSegment {
    pub entry: RemoteSegment,
    pub batches: Bytes,
    pub index: SegmentIndex,
}

impl NewSegment {
    /// Stores the objects in the directory `dir`.
    pub async fn upload(&self, store: &impl ObjectStore, dir: &str) -> Result<(), StoreError> {
        let [log, index] = self.entry.objects().map(|name| name.in_dir(dir));
        let puts = try_join(
            store.put(&log, self.batches.clone()),
            store.put(&index, self.index.encode().into()),
        );
        puts.await.map(drop)
    }
}
