//! Fuzzes the objects of a tiered partition. An input is the content of a manifest, of a page and of a segment's index,
//! and optionally a segment's batches. The checksums are added here, and each object is stored under the name that the
//! one before it gives it, so that a mutation reaches the code that uses the objects.

use super::{SEPARATOR, encoded, parts, simulate};
use crate::protocol::batch::{BatchBuilder, Compression};
use crate::protocol::ids::{LeaderEpoch, TopicIdPartition};
use crate::runtime::env::{ObjectStore, StoreError};
use crate::storage::remote::{
    IndexBuilder, Manifest, ManifestCache, ManifestEdit, ObjectId, ObjectKind, ObjectName, Page, RemoteLog,
    RemoteSegment, SegmentIndex, TieredLog,
};
use crate::storage::stored::decode;
use crate::testing::sim::SimObjectStore;

const CHUNK_BYTES: u64 = 100;

pub fn run(input: &[u8]) -> bool {
    let mut parts = parts(input);
    let mut next_part = || parts.next().unwrap_or_default();
    let (Ok(manifest), Ok(page), Ok(index)) = (decode(next_part()), decode(next_part()), decode(next_part()))
    else {
        return false;
    };
    let are_batches_valid = IndexBuilder::new(ObjectId::default(), CHUNK_BYTES)
        .add(next_part())
        .is_ok();
    simulate(use_objects(manifest, page, index)).is_ok() && are_batches_valid
}

/// Stores the objects, and does with them what readers and the leader do.
async fn use_objects(manifest: Manifest, page: Page, index: SegmentIndex) -> Result<(), StoreError> {
    let remote = RemoteLog {
        store: &SimObjectStore,
        cache: &ManifestCache::default(),
        key: TopicIdPartition::default(),
        tiered: TieredLog {
            manifest: manifest.id,
            segment_count: manifest.segment_count(),
            extent: manifest.extent().unwrap_or_default(),
            ..TieredLog::default()
        },
    };
    let index_name = page.segments.first().map(|first| first.object(ObjectKind::Index));
    let objects = [
        (manifest.object(), manifest.encode()),
        (manifest.pages.first().map(|first| first.object()), page.encode()),
        (index_name, index.encode()),
    ];
    for (name, bytes) in objects {
        if let Some(name) = name {
            assert!(ObjectName::parse(&name.to_string()).is_none_or(|parsed| parsed == name));
            remote.store.put(&remote.path_of(name), bytes.into()).await?;
        }
    }
    let extent = remote.tiered.extent;
    remote
        .segment_at_time(extent.base, extent.max_timestamp_ms)
        .await?;
    if let Some(segment) = remote.segment_at(extent.base).await? {
        let index = remote.index(&segment).await?;
        assert!(index.chunk_at(extent.base) <= index.chunks.len());
        assert!(index.aborted_in(extent.base..extent.end).count() <= index.aborted.len());
    }
    remote.delete_orphans(LeaderEpoch(1)).await?;
    let next_id = ObjectId {
        random: !manifest.id.random,
        ..manifest.id
    };
    let mut edit = ManifestEdit::begin(&remote, next_id).await?;
    edit.remove_first(extent.base, |segment| segment.extent.base == extent.base)
        .await?;
    edit.store().await.map(drop)
}

/// Returns a segment of three batches from `base` on, with its index and its bytes.
pub(super) fn segment(base: i64) -> (RemoteSegment, SegmentIndex, Vec<u8>) {
    let mut bytes = Vec::new();
    for offset in base..base + 3 {
        let start = bytes.len();
        let mut builder = BatchBuilder::default();
        builder.push(1000 + offset, None, Some(b"value"), &[]);
        builder
            .finish(Compression::None, None, &mut bytes)
            .expect("a small batch can be built");
        bytes[start..start + 8].copy_from_slice(&offset.to_be_bytes());
    }
    let mut builder = IndexBuilder::new(ObjectId::default(), CHUNK_BYTES);
    builder.add(&bytes).expect("the batches are valid");
    let (entry, index) = builder
        .finish(vec![Default::default()], 0)
        .expect("there are batches");
    (entry, index, bytes)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (first, index, batches) = segment(0);
    let page = Page {
        id: ObjectId::default(),
        segments: vec![first, segment(3).0],
    };
    let manifest = Manifest {
        id: ObjectId::default(),
        pages: vec![page.reference()],
        latest: vec![segment(6).0],
    };
    vec![[encoded(&manifest), encoded(&page), encoded(&index), batches].join(SEPARATOR)]
}
