//! A range of batches that answers a fetch, and how its bytes are got ready to be sent.

use std::ops::Range;
use std::rc::Rc;

use super::scan::Scan;
use super::segment::Segment;
use super::verification::VERIFY_WINDOW_BYTES;
use super::{LogError, Storage};
use crate::protocol::batch::Header;
use crate::protocol::ids::Offset;
use crate::runtime::env::{Disk, File};
use crate::storage::remote::CachedParts;

/// A range of whole batches, like Kafka's `FileRecords` slice.
pub struct Slice<D: Disk> {
    storage: Rc<Storage<D>>,
    source: Source<D>,
    /// The byte of the source at which the range starts.
    pub start: u64,
    pub len: usize,
    /// The offset after the last batch.
    pub next_offset: Offset,
}

enum Source<D: Disk> {
    Local(Rc<Segment<D>>),
    /// The batches belong to remote segments, and have been downloaded.
    Cached(Box<CachedParts<D>>),
}

/// Bytes of a file that are in the page cache.
pub struct FileRange<D: Disk> {
    pub file: Rc<D::File>,
    pub position: u64,
    pub len: usize,
}

impl<D: Disk> Slice<D> {
    #[inline]
    pub(super) fn local(
        storage: Rc<Storage<D>>,
        segment: Rc<Segment<D>>,
        bytes: Range<u64>,
        next_offset: Offset,
    ) -> Self {
        Self::new(storage, Source::Local(segment), bytes, next_offset)
    }

    pub(in crate::storage) fn cached(
        storage: Rc<Storage<D>>,
        parts: CachedParts<D>,
        bytes: Range<u64>,
        next_offset: Offset,
    ) -> Self {
        Self::new(storage, Source::Cached(Box::new(parts)), bytes, next_offset)
    }

    #[inline]
    fn new(storage: Rc<Storage<D>>, source: Source<D>, bytes: Range<u64>, next_offset: Offset) -> Self {
        Self {
            storage,
            source,
            start: bytes.start,
            len: (bytes.end - bytes.start) as usize,
            next_offset,
        }
    }

    /// Appends a copy of the slice to `out`.
    pub async fn copy_to(&self, out: &mut Vec<u8>) -> Result<(), LogError> {
        self.copy_part_to(self.start, self.len, out).await
    }

    /// Appends `len` bytes of the slice, from byte `position` of its source on, to `out`. If any had to come from the
    /// disk, the slice is verified again.
    pub async fn copy_part_to(&self, position: u64, len: usize, out: &mut Vec<u8>) -> Result<(), LogError> {
        let segment = match &self.source {
            Source::Local(segment) => segment,
            Source::Cached(parts) => return Box::pin(parts.read(&self.storage, position, len, out)).await,
        };
        let read = match segment.read(&self.storage, position, len, out).await {
            Ok(0) => Ok(()),
            Ok(cold_bytes) => {
                self.storage.count_cold_read(cold_bytes);
                Box::pin(self.verify_again(segment)).await
            }
            Err(error) => Err(error),
        };
        segment.check_not_truncated()?;
        read.inspect_err(|error| segment.report(error))
    }

    /// Verifies the slice again. It was verified when it was found, but the page cache has since dropped some of it,
    /// and the disk may have returned other bytes.
    async fn verify_again(&self, segment: &Rc<Segment<D>>) -> Result<(), LogError> {
        let end = self.start + self.len as u64;
        let mut scan = Scan::new(&self.storage, segment, end, VERIFY_WINDOW_BYTES);
        let is_last = |header: &Header| header.next_offset() >= self.next_offset;
        match scan.find_verified(self.start, is_last).await? {
            Some((byte, last))
                if (byte + last.size_bytes as u64, last.next_offset()) == (end, self.next_offset) =>
            {
                Ok(())
            }
            _ => Err(scan.damage(
                self.start,
                "the batches from here on have changed since they were verified",
            )),
        }
    }

    /// Returns whether a local segment goes on with bytes that must be verified before they are served.
    #[inline]
    pub fn precedes_unverified_bytes(&self) -> bool {
        let Source::Local(segment) = &self.source else {
            return false;
        };
        let end = self.start + self.len as u64;
        let next_end = segment.size_bytes().min(end + self.len as u64);
        end < next_end && !segment.integrity.is_verified(end..next_end)
    }

    /// Fails if the log has been truncated since the slice was found, so that its bytes may now be other batches.
    pub fn check_not_truncated(&self) -> Result<(), LogError> {
        match &self.source {
            Source::Local(segment) => segment.check_not_truncated(),
            Source::Cached(_) => Ok(()),
        }
    }

    /// Returns how many of the slice's first bytes are in a file. The rest are in the segment's tail in memory, so they
    /// cannot be sent by `sendfile`.
    pub fn len_in_file(&self) -> usize {
        match &self.source {
            Source::Local(segment) => segment.tail.len_in_file(self.start, self.len),
            Source::Cached(_) => self.len,
        }
    }

    /// Brings `len` bytes from `position` on into the page cache, so that `sendfile` will not block. It stops early at
    /// the end of a file.
    pub async fn load_into_page_cache(&self, position: u64, len: usize) -> Result<FileRange<D>, LogError> {
        let segment = match &self.source {
            Source::Local(segment) => segment,
            Source::Cached(parts) => {
                return Box::pin(parts.load_into_page_cache(&self.storage, position, len)).await;
            }
        };
        let file = self.storage.files.get(&segment.file).await;
        segment.check_not_truncated()?;
        let file = file?;
        if !file.is_cached(position, len) {
            let buffers = &self.storage.buffers;
            let mut discarded = buffers.take(len);
            self.copy_part_to(position, len, &mut discarded).await?;
            buffers.give_back(discarded);
        }
        Ok(FileRange { file, position, len })
    }
}
