//! The list of a partition's remote segments, and the summary of it that the partition's metadata holds.

use super::{ObjectId, ObjectKind, ObjectName, damaged, decode_object};
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::protocol::wire::structs;
use crate::runtime::env::StoreError;
use crate::storage::stored::{Magic, encode_checksummed};

const MANIFEST_MAGIC: Magic = *b"RAUDALRM";
const PAGE_MAGIC: Magic = *b"RAUDALRP";

structs! {
    /// The offsets, size and largest timestamp of a run of batches.
    #[derive(Copy)]
    Extent {
        /// The first offset of the first batch.
        base: Offset,
        /// The offset after the last batch.
        end: Offset,
        size_bytes: u64,
        max_timestamp_ms: i64 = -1,
    }
    /// A manifest's entry for one remote segment.
    #[derive(Copy)]
    RemoteSegment {
        id: ObjectId,
        extent: Extent,
        /// The leader epoch of the last batch.
        last_epoch: LeaderEpoch,
        uploaded_ms: i64,
        /// Nothing reads this, but the stored format has it.
        unused: bool,
    }
    /// A partition's remote segments, oldest first. Each ends after the one before it. Each also begins where that one
    /// ends, unless records were lost there.
    Manifest {
        id: ObjectId,
        /// The older segments, which lie in objects of their own so that an upload need not write them again.
        pages: Vec<PageRef>,
        /// The segments after those of the last page.
        latest: Vec<RemoteSegment>,
    }
    /// A manifest's entry for one page.
    #[derive(Copy)]
    PageRef { id: ObjectId, extent: Extent, segment_count: u32 }
    /// Consecutive remote segments, of which there is at least one.
    Page { id: ObjectId, segments: Vec<RemoteSegment> }

    /// What a partition has in the object store. The default stands for a partition that never had anything there.
    #[derive(Copy)]
    TieredLog {
        /// The id of the current manifest. That manifest is stored only if there are segments.
        manifest: ObjectId,
        segment_count: u64,
        /// The extent of all the segments. Once retention has removed the last one, `base` and `end` are its end.
        extent: Extent,
        /// The leader epoch of the last batch that was uploaded.
        last_epoch: LeaderEpoch,
        /// The oldest segment, so that retention can tell that nothing is due without reading the manifest.
        oldest: RemoteSegment,
        /// The replicas' own batches below this offset may differ from the uploaded ones, because a leader lacked
        /// or lost those. Only the uploaded ones count.
        supersedes_below: Offset,
    } + {
        /// No object with a lower sequence number counts as an orphan. The metadata has gone back in time, so such an
        /// object may hold confirmed records that it no longer knows of.
        0 => keeps_below_sequence: u64 [0..],
    }
}

impl Extent {
    /// Returns the extent of these batches together with those of `next`.
    pub fn followed_by(self, next: Self) -> Self {
        Self {
            base: self.base,
            end: next.end,
            size_bytes: self.size_bytes.saturating_add(next.size_bytes),
            max_timestamp_ms: self.max_timestamp_ms.max(next.max_timestamp_ms),
        }
    }

    /// Returns the extent of all `parts` together, or `None` if there are none.
    pub fn of_all(parts: impl IntoIterator<Item = Self>) -> Option<Self> {
        parts.into_iter().reduce(Self::followed_by)
    }

    fn object(&self, id: ObjectId, kind: ObjectKind) -> ObjectName {
        let Self { base, end, .. } = *self;
        ObjectName { base, end, id, kind }
    }
}

impl RemoteSegment {
    /// Returns the name of the segment's `Log` or `Index` object.
    pub fn object(&self, kind: ObjectKind) -> ObjectName {
        self.extent.object(self.id, kind)
    }

    /// Returns the names of both of the segment's objects.
    pub fn objects(&self) -> [ObjectName; 2] {
        [ObjectKind::Log, ObjectKind::Index].map(|kind| self.object(kind))
    }

    /// Returns the time from which retention is counted.
    pub fn newest_ms(&self) -> i64 {
        match self.extent.max_timestamp_ms {
            0.. => self.extent.max_timestamp_ms,
            _ => self.uploaded_ms,
        }
    }
}

impl PageRef {
    pub fn object(&self) -> ObjectName {
        self.extent.object(self.id, ObjectKind::Page)
    }
}

impl Page {
    /// Returns the manifest's entry for this page.
    pub fn reference(&self) -> PageRef {
        PageRef {
            id: self.id,
            extent: Extent::of_all(self.segments.iter().map(|segment| segment.extent)).unwrap_or_default(),
            segment_count: self.segments.len() as u32,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        encode_checksummed(PAGE_MAGIC, self)
    }

    /// Decodes the object `name`, and checks that it is the page that `expected` describes.
    pub fn decode(name: &str, bytes: &[u8], expected: &PageRef) -> Result<Self, StoreError> {
        let page: Self = decode_object(name, PAGE_MAGIC, bytes)?;
        if page.reference() == *expected && !page.segments.is_empty() {
            Ok(page)
        } else {
            Err(damaged(name, "it is not the page that its manifest describes"))
        }
    }
}

impl Manifest {
    /// Returns the extent of all the segments, or `None` if there are none.
    pub fn extent(&self) -> Option<Extent> {
        let pages = self.pages.iter().map(|page| page.extent);
        Extent::of_all(pages.chain(self.latest.iter().map(|segment| segment.extent)))
    }

    pub fn segment_count(&self) -> u64 {
        let in_pages: u64 = self.pages.iter().map(|page| u64::from(page.segment_count)).sum();
        in_pages + self.latest.len() as u64
    }

    /// Returns the manifest's name, or `None` if it has no segments and is therefore not stored.
    pub fn object(&self) -> Option<ObjectName> {
        Some(self.extent()?.object(self.id, ObjectKind::Manifest))
    }

    pub fn encode(&self) -> Vec<u8> {
        encode_checksummed(MANIFEST_MAGIC, self)
    }

    /// Decodes the object `name`, and checks that it is the manifest `expected`.
    pub fn decode(name: &str, bytes: &[u8], expected: ObjectName) -> Result<Self, StoreError> {
        let manifest: Self = decode_object(name, MANIFEST_MAGIC, bytes)?;
        if manifest.object() == Some(expected) {
            Ok(manifest)
        } else {
            Err(damaged(name, "it holds another manifest"))
        }
    }
}

impl TieredLog {
    pub fn is_empty(&self) -> bool {
        self.segment_count == 0
    }

    /// Returns the name of the current manifest, or `None` if there are no segments.
    pub fn manifest_object(&self) -> Option<ObjectName> {
        (!self.is_empty()).then(|| self.extent.object(self.manifest, ObjectKind::Manifest))
    }
}
