//! A *part* of a remote segment, which is the unit of downloading and caching, and its file in the cache.

use std::cell::{Cell, RefCell};
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::protocol::batch::{Header, batches};
use crate::protocol::ids::Offset;
use crate::runtime::env::{At, Disk, File};
use crate::storage::AbortedTxn;
use crate::storage::log::{FileRange, LazyFile, LogError, Storage};
use crate::storage::remote::{Chunk, SegmentIndex};

/// A part is the chunks that start in the same stretch of this many bytes of a segment. Smaller parts would cost more
/// requests, and larger ones would delay the first fetch after a seek.
pub(super) const PART_BYTES: u64 = 4 << 20;
/// The least distance between two of the boundaries that a part keeps in memory.
const BOUNDARY_INTERVAL_BYTES: u64 = 8 << 10;

/// The point between two batches of a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Boundary {
    /// The offset after the batch that ends here.
    pub offset: Offset,
    pub byte: u64,
}

/// What a segment's index says about one part.
pub(super) struct PartLayout {
    /// There is at least one chunk.
    chunks: Vec<Chunk>,
    /// The part's bytes within the segment's `.log` object.
    pub bytes: Range<u64>,
    pub offsets: Range<Offset>,
    pub aborted: Vec<AbortedTxn>,
}

impl PartLayout {
    /// Returns the first part of a segment that ends after `offset`.
    pub fn at(index: &SegmentIndex, offset: Offset) -> Option<Self> {
        let number = index.chunks.get(index.chunk_at(offset))?.byte / PART_BYTES;
        let is_included = |chunk: &&Chunk| chunk.byte / PART_BYTES == number;
        let chunks: Vec<_> = index.chunks.iter().filter(is_included).copied().collect();
        let (first, last) = (chunks.first()?, chunks.last()?);
        let offsets = first.extent.base..last.extent.end;
        Some(Self {
            bytes: first.byte..last.bytes().end,
            aborted: index.aborted_in(offsets.clone()).collect(),
            offsets,
            chunks,
        })
    }

    pub fn size_bytes(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    /// Returns a function that checks the part's downloaded bytes, and finds the boundaries for [`Part::new`].
    pub fn checker(&self) -> impl FnOnce(&[u8]) -> Result<Vec<Boundary>, String> + Send + use<> {
        let chunks = self.chunks.clone();
        let mut boundary = Boundary {
            offset: self.offsets.start,
            byte: 0,
        };
        let end = self.end();
        move |bytes| {
            let mut rest = bytes;
            for chunk in &chunks {
                let found = rest.split_off(..chunk.extent.size_bytes as usize);
                if !found.is_some_and(|found| chunk.matches(found)) {
                    return Err(format!(
                        "its bytes {:?} do not match their checksum",
                        chunk.bytes()
                    ));
                }
            }
            let mut boundaries = vec![boundary];
            let mut kept_byte = 0;
            for (header, _) in batches(bytes).flatten() {
                boundary = boundary.after(&header);
                if boundary.byte - kept_byte >= BOUNDARY_INTERVAL_BYTES {
                    boundaries.push(boundary);
                    kept_byte = boundary.byte;
                }
            }
            let has_expected_batches = boundary == end;
            (has_expected_batches.then_some(boundaries))
                .ok_or("it does not hold the batches that its index lists".into())
        }
    }

    fn end(&self) -> Boundary {
        Boundary {
            offset: self.offsets.end,
            byte: self.size_bytes(),
        }
    }
}

impl Boundary {
    /// Returns the end of the batch that starts at this boundary.
    fn after(self, header: &Header) -> Self {
        Self {
            offset: header.next_offset(),
            byte: self.byte + header.size_bytes as u64,
        }
    }
}

/// A part that has been downloaded and checked. Its file is never written again, because a socket may still refer to
/// the file's pages long after `sendfile` has returned.
pub(super) struct Part<D: Disk> {
    pub layout: PartLayout,
    /// The lowest offset whose read starts in this part. It lies before the first batch if records were lost there.
    pub serves_from: Cell<Offset>,
    /// Some of the boundaries, beginning with the part's start. Every batch starts less than
    /// [`BOUNDARY_INTERVAL_BYTES`] after one of them.
    boundaries: Vec<Boundary>,
    pub path: PathBuf,
    /// This is `None` once the part has left the cache, or its file has turned out to be unreadable.
    file: RefCell<Option<Rc<LazyFile<D>>>>,
}

impl<D: Disk> Part<D> {
    pub fn new(layout: PartLayout, boundaries: Vec<Boundary>, file: LazyFile<D>) -> Self {
        Self {
            serves_from: layout.offsets.start.into(),
            layout,
            boundaries,
            path: file.path().to_owned(),
            file: Some(Rc::new(file)).into(),
        }
    }

    pub fn end(&self) -> Boundary {
        self.layout.end()
    }

    /// Closes the file. Every later read fails.
    pub fn close(&self) {
        self.file.take();
    }

    pub fn is_closed(&self) -> bool {
        self.file.borrow().is_none()
    }

    /// Returns the start and the end of the first batch whose end satisfies `is_past`, which must then also hold for all
    /// later batches.
    pub async fn first_batch(
        &self,
        storage: &Storage<D>,
        is_past: impl Fn(Boundary) -> bool,
    ) -> Result<Option<Range<Boundary>>, LogError> {
        if !is_past(self.end()) {
            return Ok(None);
        }
        let nearest = self.boundaries.partition_point(|&boundary| !is_past(boundary));
        let first = self.boundaries[nearest.saturating_sub(1)];
        let len =
            (BOUNDARY_INTERVAL_BYTES as usize + Header::LEN).min((self.end().byte - first.byte) as usize);
        let mut headers = storage.buffers.take(len);
        self.read(storage, first.byte, len, &mut headers).await?;
        let mut start = first;
        while let Some(rest) = headers.get((start.byte - first.byte) as usize..)
            && let Ok(Some(header)) = Header::parse(rest)
            && start.after(&header).byte <= self.end().byte
        {
            let end = start.after(&header);
            if is_past(end) {
                storage.buffers.give_back(headers);
                return Ok(Some(start..end));
            }
            start = end;
        }
        Err(self.give_up_as_changed(start.byte))
    }

    /// Appends `len` bytes of the part to `out`.
    pub async fn read(
        &self,
        storage: &Storage<D>,
        position: u64,
        len: usize,
        out: &mut Vec<u8>,
    ) -> Result<(), LogError> {
        let file = self.load_into_page_cache(storage, position, len).await?;
        let lazy = self.lazy_file()?;
        let read = storage.read(&lazy, &file, position, len, out).await;
        read.map(drop).map_err(|error| self.give_up(error.into()))
    }

    /// Brings `len` bytes from `position` on into the page cache, and returns the file.
    pub async fn load_into_page_cache(
        &self,
        storage: &Storage<D>,
        position: u64,
        len: usize,
    ) -> Result<Rc<D::File>, LogError> {
        let lazy = self.lazy_file()?;
        let loading = async {
            let file = storage.files.get(&lazy).await?;
            if !file.is_cached(position, len) {
                self.verify_again(storage, &lazy, &file).await?;
            }
            Ok(file)
        };
        loading.await.map_err(|error| self.give_up(error))
    }

    /// Reads the whole file and compares it with its checksums, because the disk may return other bytes than were
    /// written. Checking only the wanted range would not do, since the kernel reads ahead.
    async fn verify_again(
        &self,
        storage: &Storage<D>,
        lazy: &LazyFile<D>,
        file: &D::File,
    ) -> Result<(), LogError> {
        const STEP_BYTES: u64 = 256 << 10;
        let mut piece = Vec::new();
        for chunk in &self.layout.chunks {
            let start = chunk.byte - self.layout.bytes.start;
            let end = start + chunk.extent.size_bytes;
            let mut hasher = crc32fast::Hasher::new();
            for position in (start..end).step_by(STEP_BYTES as usize) {
                piece.clear();
                let len = STEP_BYTES.min(end - position) as usize;
                storage.count_cold_read(storage.read(lazy, file, position, len, &mut piece).await?);
                hasher.update(&piece);
                D::yield_if_needed().await;
            }
            if hasher.finalize() != chunk.checksum {
                return Err(changed(&self.path, start));
            }
        }
        Ok(())
    }

    fn lazy_file(&self) -> Result<Rc<LazyFile<D>>, LogError> {
        let lazy = self.file.borrow().clone().ok_or(ErrorKind::NotFound.into());
        Ok(lazy.at("open", &self.path)?)
    }

    /// Gives the part up because its file does not have the expected batch at `position`.
    pub fn give_up_as_changed(&self, position: u64) -> LogError {
        self.give_up(changed(&self.path, position))
    }

    /// Closes the file after a failure, so that the next reader downloads the part again.
    fn give_up(&self, error: LogError) -> LogError {
        if !self.is_closed() {
            tracing::warn!("{error}; its records will be downloaded again");
            self.close();
        }
        error
    }
}

fn changed(path: &Path, position: u64) -> LogError {
    LogError::Damaged {
        path: path.to_owned(),
        position,
        reason: "it has changed since it was downloaded".to_owned(),
    }
}

/// Consecutive parts, whose files count as one run of bytes. They stay in the cache while this exists.
pub struct CachedParts<D: Disk>(pub(super) Vec<Rc<Part<D>>>);

impl<D: Disk> CachedParts<D> {
    /// Returns the part that holds the byte `position`, the position within it, and how many of `len` bytes it has.
    fn locate(&self, mut position: u64, len: usize) -> Result<(&Part<D>, u64, usize), LogError> {
        for part in &self.0 {
            match position.checked_sub(part.end().byte) {
                Some(further) => position = further,
                None => return Ok((part, position, len.min((part.end().byte - position) as usize))),
            }
        }
        Err(LogError::Offline)
    }

    /// Appends `len` bytes from `position` on to `out`.
    pub(in crate::storage) async fn read(
        &self,
        storage: &Storage<D>,
        position: u64,
        len: usize,
        out: &mut Vec<u8>,
    ) -> Result<(), LogError> {
        let mut done = 0;
        while done < len {
            let (part, position, len) = self.locate(position + done as u64, len - done)?;
            part.read(storage, position, len, out).await?;
            done += len;
        }
        Ok(())
    }

    /// Brings as many of `len` bytes from `position` on into the page cache as lie in one file.
    pub(in crate::storage) async fn load_into_page_cache(
        &self,
        storage: &Storage<D>,
        position: u64,
        len: usize,
    ) -> Result<FileRange<D>, LogError> {
        let (part, position, len) = self.locate(position, len)?;
        let file = part.load_into_page_cache(storage, position, len).await?;
        Ok(FileRange { file, position, len })
    }
}
