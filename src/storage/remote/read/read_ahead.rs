//! Downloads the parts that a reader will get to next, many at once, so that it need not wait for the store.
//!
//! This starts only when a reader reaches the end of a part. A client that looks at a few records causes one download.

use std::rc::Rc;

use super::RemoteReader;
use super::cache::{Need, PartKey};
use crate::protocol::ids::Offset;
use crate::runtime::env::{Disk, StoreError};
use crate::storage::log::Log;

/// The *window*, which is how far a log is read ahead, is this many times what has just been read of it in order.
const WINDOW_GROWTH: u64 = 4;
const MAX_WINDOW_BYTES: u64 = 64 << 20;
/// The most parts in a window. This matters where segments are small.
const MAX_WINDOW_PARTS: usize = 32;
/// The most logs that a shard looks up parts for at once, in order to read ahead.
pub(super) const READ_AHEADS_AT_ONCE: usize = 64;

/// The part of a window that is not covered yet.
#[derive(Clone, Copy)]
struct Window {
    start: Offset,
    /// The offset from which the log's local segments are read.
    limit: Offset,
    bytes: u64,
    parts: usize,
}

impl Window {
    fn is_open(&self) -> bool {
        self.start < self.limit && self.bytes > 0 && self.parts > 0
    }

    /// Moves the start past `size_bytes` of batches that end at `end`.
    fn advance(&mut self, end: Offset, size_bytes: u64) {
        self.start = end;
        self.bytes = self.bytes.saturating_sub(size_bytes);
        self.parts = self.parts.saturating_sub(1);
    }
}

impl<D: Disk> RemoteReader<D> {
    /// Starts the downloads for a reader that has read a log up to `from`, which is the end of a part.
    pub(super) fn read_ahead(self: &Rc<Self>, log: &Rc<Log<D>>, from: Offset) {
        let mut cache = self.downloads.cache.borrow_mut();
        let read_bytes = cache.bytes_before(log.id(), from, MAX_WINDOW_PARTS);
        let mut window = Window {
            start: from,
            limit: log.local_start_offset(),
            bytes: (WINDOW_GROWTH * read_bytes).min(MAX_WINDOW_BYTES.min(cache.read_ahead_share_bytes())),
            parts: MAX_WINDOW_PARTS,
        };
        while window.is_open()
            && let Some(part) = cache.get(log.id(), window.start)
        {
            let end = part.end().offset;
            cache.note(PartKey { log: log.id(), end }, Need::Ahead, D::now());
            window.advance(end, part.end().byte);
        }
        if window.is_open() && !self.read_aheads.is_full() {
            let (reader, log) = (self.clone(), log.clone());
            self.read_aheads.spawn::<D>(async move || {
                // If the reader gets as far as a failure, it meets that failure itself, which is then reported.
                let _ = reader.fill(&log, window).await;
            });
        }
    }

    async fn fill(&self, log: &Rc<Log<D>>, mut window: Window) -> Result<(), StoreError> {
        // All the indexes are requested before the first is awaited, so that they take one round trip together.
        let mut indexes = Vec::new();
        let mut unindexed = window;
        while unindexed.is_open()
            && let Some(segment) = self.segments.segment_at(log, unindexed.start).await?
        {
            // The window usually starts within its first segment, so that one's size does not count.
            let size_bytes = if indexes.is_empty() {
                0
            } else {
                segment.extent.size_bytes
            };
            indexes.push((segment, self.segments.index(log, segment)));
            unindexed.advance(segment.extent.end, size_bytes);
        }
        for (segment, index) in indexes {
            let index = index.wait().await?;
            while window.is_open()
                && let Some(source) = self.segments.part_at(log, &segment, &index, window.start)
            {
                window.advance(source.layout.offsets.end, source.layout.size_bytes());
                if !self.downloads.start_ahead(source) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}
