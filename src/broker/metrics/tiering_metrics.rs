//! Copies a shard's counters of uploads, remote reads and requests to the object store.

use crate::broker::state::Shard;
use crate::runtime::env::Env;
use crate::storage::remote::RemoteReadStats;

/// All of these are zero on a node without an object store.
#[derive(Default)]
pub struct TieringMetrics {
    pub requests: u64,
    pub failed_requests: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub uploaded_segments: u64,
    pub uploaded_bytes: u64,
    pub failed_uploads: u64,
    pub reads: RemoteReadStats,
}

impl TieringMetrics {
    pub(super) fn of<E: Env>(shard: &Shard<E>) -> Self {
        let Some((bucket, reader)) = shard.bucket.as_ref().zip(shard.remote_reader.as_ref()) else {
            return Self::default();
        };
        Self {
            requests: bucket.stats.requests.get(),
            failed_requests: bucket.stats.failures.get(),
            sent_bytes: bucket.stats.uploaded_bytes.get(),
            received_bytes: bucket.stats.downloaded_bytes.get(),
            uploaded_segments: shard.uploads.segments.get(),
            uploaded_bytes: shard.uploads.bytes.get(),
            failed_uploads: shard.uploads.failures.get(),
            reads: reader.stats(),
        }
    }
}
