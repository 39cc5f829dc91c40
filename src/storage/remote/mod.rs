//! The part of a log that lies in the object store. `docs/storage-format.md` describes the objects.
//!
//! - A *remote segment* is a range of whole, committed batches, with an index. It need not match a local segment,
//!   because replicas roll at different offsets.
//! - A *manifest* lists a partition's remote segments. Each change writes a new manifest.
//! - [`TieredLog`] names the current manifest. It is part of the partition's metadata, and an upload is *confirmed* once
//!   the controller has committed it there.

mod index;
mod manifest;
mod manifest_cache;
mod manifest_edit;
mod names;
mod new_segment;
mod orphans;
mod read;
mod remote_log;

pub use index::{CHUNK_BYTES, Chunk, EpochStart, IndexBuilder, InvalidBatch, SegmentIndex};
pub use manifest::{Extent, Manifest, Page, PageRef, RemoteSegment, TieredLog};
pub use manifest_cache::ManifestCache;
pub use manifest_edit::{ManifestEdit, StoredManifest};
pub use names::{ObjectId, ObjectKind, ObjectName, partition_dir, topic_dir};
pub use new_segment::NewSegment;
pub use orphans::{LaterObjects, delete_dir};
pub use read::{CachedParts, FirstTimestamp, Miss, RemoteRead, RemoteReadStats, RemoteReader};
pub use remote_log::RemoteLog;

use crate::protocol::wire::Wire;
use crate::runtime::env::{StoreError, StoreErrorKind};
use crate::storage::stored::{Magic, decode_checksummed};

/// The largest index, manifest or page that is read.
pub const MAX_METADATA_OBJECT_BYTES: u64 = 64 << 20;

/// Returns whether an object is missing or damaged, as opposed to unavailable for now.
pub fn is_unreadable(error: &StoreError) -> bool {
    matches!(error.kind, StoreErrorKind::NotFound | StoreErrorKind::Invalid)
}

/// Returns the error for an object whose content is wrong.
fn damaged(name: &str, reason: impl std::fmt::Display) -> StoreError {
    StoreErrorKind::Invalid.because(format!("the object {name} is damaged: {reason}"))
}

fn decode_object<T: Wire>(name: &str, magic: Magic, bytes: &[u8]) -> Result<T, StoreError> {
    decode_checksummed(magic, bytes).map_err(|error| damaged(name, error))
}

#[cfg(test)]
mod tests;
