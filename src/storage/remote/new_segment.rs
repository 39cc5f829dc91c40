//! A remote segment in memory, and its upload.

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::{ObjectKind, RemoteSegment, SegmentIndex};
use crate::runtime::env::{ObjectStore, StoreError};
use crate::storage::producers::StoredProducer;
use crate::storage::stored::{Magic, encode_checksummed};

const PRODUCERS_MAGIC: Magic = *b"RAUDALRS";

/// The content of a remote segment's objects, before they are uploaded.
pub struct NewSegment {
    pub entry: RemoteSegment,
    objects: Vec<(ObjectKind, Bytes)>,
}

impl NewSegment {
    /// `producers` is the state of the producers of `batches`, after the last of those.
    pub(in crate::storage) fn new(
        mut entry: RemoteSegment,
        batches: Vec<u8>,
        index: SegmentIndex,
        producers: Vec<StoredProducer>,
    ) -> Self {
        let mut objects = vec![
            (ObjectKind::Log, batches.into()),
            (ObjectKind::Index, index.encode().into()),
        ];
        entry.has_producers = !producers.is_empty();
        if entry.has_producers {
            objects.push((
                ObjectKind::Producers,
                encode_checksummed(PRODUCERS_MAGIC, &producers).into(),
            ));
        }
        Self { entry, objects }
    }

    /// Stores the objects in the directory `dir`, and returns the segment's entry for a manifest.
    pub async fn upload(self, store: &impl ObjectStore, dir: &str) -> Result<RemoteSegment, StoreError> {
        let entry = self.entry;
        let puts = self
            .objects
            .into_iter()
            .map(|(kind, bytes)| async move { store.put(&entry.object(kind).in_dir(dir), bytes).await });
        try_join_all(puts).await?;
        Ok(entry)
    }
}
