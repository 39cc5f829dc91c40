//! One segment of a log: its file, its indexes, and the rules for when it rolls.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::LogError;
use super::index::Index;
use super::integrity::{DamagedRange, Integrity};
use super::open_files::LazyFile;
use super::storage::Storage;
use super::tail::Tail;
use crate::config::TopicSettings;
use crate::protocol::batch::Header;
use crate::protocol::ids::Offset;
use crate::protocol::wire::structs;
use crate::runtime::env::{Disk, DiskError, File, FileChange, Open};
use crate::storage::transactions::AbortedTxn;

pub const LOG: &str = "log";
pub const OFFSET_INDEX: &str = "index";
pub const TIME_INDEX: &str = "timeindex";
pub const ABORT_INDEX: &str = "txnindex";
/// The extensions of the files that every segment has once a checkpoint covers it.
pub const EXTENSIONS: [&str; 3] = [OFFSET_INDEX, TIME_INDEX, LOG];
/// The extensions of all the files that a segment may have.
pub const ALL_EXTENSIONS: [&str; 4] = [ABORT_INDEX, OFFSET_INDEX, TIME_INDEX, LOG];
/// The suffix of a draft, which is a file that compaction is writing.
pub const DRAFT: &str = ".cleaned";
pub const OFFSET_ENTRY_BYTES: usize = 8;
pub const TIME_ENTRY_BYTES: usize = 12;

/// Returns the path of the file with this extension of the segment at `base`.
pub fn segment_path(dir: &Path, base: Offset, extension: &str) -> PathBuf {
    dir.join(format!("{:020}.{extension}", base.0))
}

/// Returns the path of a segment's draft. The name holds the segment's [`SegmentSummary::generation`], so that recovery
/// can tell a committed draft from one that a later pass left unfinished.
pub fn draft_path(dir: &Path, summary: &SegmentSummary, extension: &str) -> PathBuf {
    segment_path(
        dir,
        summary.base,
        &format!("{extension}.{}{DRAFT}", summary.generation),
    )
}

/// Returns the base offset and the extension in a segment file's name.
pub fn parse_segment_name(name: &str) -> Option<(Offset, &str)> {
    let (digits, extension) = name.split_once('.')?;
    let well_formed = digits.len() == 20 && digits.bytes().all(|byte| byte.is_ascii_digit());
    Some((Offset(digits.parse().ok().filter(|_| well_formed)?), extension))
}

structs! {
    /// Everything that is known about a segment without reading it. A checkpoint holds one for each segment.
    #[derive(Copy)]
    SegmentSummary {
        base: Offset,
        size_bytes: u64,
        /// The first batch's largest timestamp, or the time of its arrival if it has none.
        first_timestamp_ms: i64,
        max_timestamp_ms: i64 = -1,
        /// The last offset of the first batch that has `max_timestamp_ms`.
        max_timestamp_offset: Offset,
        /// The byte at which the last batch with an offset index entry starts.
        indexed_byte: u64,
        /// The timestamp of the last time index entry.
        indexed_timestamp_ms: i64 = -1,
        offset_entries: u32,
        time_entries: u32,
        /// Whether an index was found to be wrong. The offset and time indexes are then bypassed, and all indexes are
        /// rebuilt when the log is next opened.
        index_damaged: bool,
        /// How many times compaction has replaced the segment.
        generation: u32,
    } + {
        /// The number of entries in the `.txnindex`.
        0 => abort_entries: u32 [0..],
        /// The CRC-32 of the `.txnindex` entries. The other two indexes need none, because each of their entries can be
        /// compared with the batch that it points to. Data format 1 lacks this field.
        1 => abort_checksum: Option<u32> [0..],
    }
}

/// A decoded entry of the offset index.
#[derive(Clone, Copy)]
pub struct OffsetEntry {
    /// The last offset of the batch.
    pub last_offset: Offset,
    /// The byte of the segment at which the batch starts.
    pub byte: u64,
}

/// A decoded entry of the time index.
#[derive(Clone, Copy)]
pub struct TimeEntry {
    /// The largest timestamp in the segment so far.
    pub timestamp_ms: i64,
    /// The last offset of the first batch with that timestamp.
    pub offset: Offset,
}

/// One segment, like Kafka's `LogSegment`.
pub struct Segment<D: Disk> {
    pub base: Offset,
    pub file: LazyFile<D>,
    /// The segment's last batches, which are not in the file yet.
    pub(super) tail: Tail,
    /// The offset index. Each entry is a batch's last offset, less `base`, and the byte at which that batch starts.
    pub offsets: Index<D, OFFSET_ENTRY_BYTES>,
    /// The time index. Each entry is the largest timestamp so far, and the last offset of its batch, less `base`.
    pub times: Index<D, TIME_ENTRY_BYTES>,
    /// The `.txnindex`. Each entry is a transaction that a marker in this segment aborted.
    pub aborts: Index<D, { AbortedTxn::LEN }>,
    pub(super) integrity: Integrity,
    pub(super) is_abort_index_damaged: Cell<bool>,
    /// The summary as of the last accepted batch.
    pub summary: Cell<SegmentSummary>,
    /// The wall-clock time at which the segment got its first batch, or at which recovery read that batch. It is 0 if
    /// the segment was built from a stored summary, as from a checkpoint.
    begun_ms: Cell<i64>,
    /// Whether a failure to read the segment has been logged, or is expected because the segment is being truncated or
    /// deleted.
    damage_reported: Cell<bool>,
    /// Whether the file is being truncated, so that a range which a reader has found may no longer be there.
    is_truncated: Cell<bool>,
    /// The descriptors that [`Self::pin`] keeps open.
    pinned: RefCell<Vec<Rc<D::File>>>,
}

impl<D: Disk> Segment<D> {
    /// Creates a segment with no batch counted yet, and no index files.
    pub fn new(storage: &Storage<D>, dir: &Path, base: Offset, how: Open) -> Self {
        let path = |extension: &str| segment_path(dir, base, extension);
        Self::with_paths(
            storage,
            &path,
            SegmentSummary {
                base,
                ..SegmentSummary::default()
            },
            how,
            false,
        )
    }

    /// Creates a segment whose files exist and are as `summary` describes them.
    pub fn stored(storage: &Storage<D>, dir: &Path, summary: SegmentSummary) -> Self {
        Self::with_paths(
            storage,
            &|extension| segment_path(dir, summary.base, extension),
            summary,
            Open::Existing,
            true,
        )
    }

    /// Creates an empty draft segment for compaction to fill.
    pub fn draft(storage: &Storage<D>, dir: &Path, summary: SegmentSummary) -> Self {
        Self::with_paths(
            storage,
            &|extension| draft_path(dir, &summary, extension),
            summary,
            Open::Replace,
            false,
        )
    }

    fn with_paths(
        storage: &Storage<D>,
        path: &dyn Fn(&str) -> PathBuf,
        summary: SegmentSummary,
        how: Open,
        indexed: bool,
    ) -> Self {
        Self {
            base: summary.base,
            file: LazyFile::new(path(LOG), how),
            tail: Tail::default(),
            offsets: Index::new(
                storage,
                path(OFFSET_INDEX),
                indexed.then_some(summary.offset_entries),
            ),
            times: Index::new(storage, path(TIME_INDEX), indexed.then_some(summary.time_entries)),
            aborts: Index::optional(storage, path(ABORT_INDEX), summary.abort_entries),
            integrity: Integrity::new(summary.size_bytes),
            is_abort_index_damaged: Cell::new(false),
            summary: Cell::new(summary),
            begun_ms: Cell::new(0),
            damage_reported: Cell::new(false),
            is_truncated: Cell::new(false),
            pinned: RefCell::default(),
        }
    }

    pub fn size_bytes(&self) -> u64 {
        self.summary.get().size_bytes
    }

    /// Appends `len` bytes from `position` on to `out`, first from the file and then from the tail. Returns how many of
    /// them had to come from the disk, as opposed to the page cache.
    pub async fn read(
        &self,
        storage: &Storage<D>,
        mut position: u64,
        mut len: usize,
        out: &mut Vec<u8>,
    ) -> Result<usize, LogError> {
        let mut all_cold_bytes = 0;
        // This is a loop because more of the tail may move to the file while the file is being read.
        while len > 0 {
            let len_in_file = self.tail.len_in_file(position, len);
            if len_in_file == 0 {
                self.tail.copy(position, len, out)?;
                break;
            }
            let file = storage.files.get(&self.file).await?;
            let read = storage.read(&self.file, &file, position, len_in_file, out).await;
            let cold_bytes = *read.as_ref().unwrap_or(&len_in_file);
            if cold_bytes > 0 {
                let first_cold = position + (len_in_file - cold_bytes) as u64;
                self.integrity.mark_unverified_from(first_cold, self.size_bytes());
            }
            all_cold_bytes += read?;
            position += len_in_file as u64;
            len -= len_in_file;
        }
        Ok(all_cold_bytes)
    }

    /// Returns whether these bytes have been verified, and have no known damage.
    #[inline]
    pub(super) fn is_known_intact(&self, bytes: Range<u64>) -> bool {
        self.integrity.is_verified(bytes.clone()) && !self.integrity.has_damage_in(bytes)
    }

    /// Returns whether these bytes may be sent without verifying them: they are known to be intact, and would not have
    /// to be read from the disk again.
    #[inline]
    pub(super) fn may_serve_without_verifying(&self, bytes: Range<u64>) -> bool {
        let len_in_file = self
            .tail
            .len_in_file(bytes.start, (bytes.end - bytes.start) as usize);
        let is_cached = || {
            self.file
                .if_open()
                .is_some_and(|file| file.is_cached(bytes.start, len_in_file))
        };
        self.is_known_intact(bytes.clone()) && (len_in_file == 0 || is_cached())
    }

    /// Returns the error that describes a damaged range of this segment.
    pub(super) fn damage(&self, range: &DamagedRange) -> LogError {
        let path = self.file.path().to_owned();
        let position = range.from.byte;
        LogError::Damaged {
            path,
            position,
            reason: range.reason.clone(),
        }
    }

    /// Returns the time from which retention and the compaction lag are counted.
    pub fn newest_ms(&self) -> i64 {
        let summary = self.summary.get();
        if summary.max_timestamp_ms >= 0 {
            summary.max_timestamp_ms
        } else {
            summary.first_timestamp_ms
        }
    }

    fn files(&self) -> impl Iterator<Item = &LazyFile<D>> {
        [&self.file, &self.offsets.file, &self.times.file]
            .into_iter()
            .chain((self.aborts.len() > 0).then_some(&self.aborts.file))
    }

    /// Keeps the segment's files open for as long as any reader holds the segment, even if their paths are removed or
    /// replaced.
    pub async fn pin(&self, storage: &Storage<D>) -> Result<(), DiskError> {
        for lazy in self.files() {
            let file = storage.files.get(lazy).await?;
            self.pinned.borrow_mut().push(file);
        }
        Ok(())
    }

    pub fn unpin(&self) {
        self.pinned.take();
    }

    /// Tells readers that the file is being truncated. They then fail without reporting damage.
    pub fn mark_truncated(&self) {
        self.is_truncated.set(true);
        self.damage_reported.set(true);
    }

    /// Fails if the file is being truncated.
    pub fn check_not_truncated(&self) -> Result<(), LogError> {
        if self.is_truncated.get() {
            Err(LogError::Offline)
        } else {
            Ok(())
        }
    }

    /// Forbids this `Segment` to open its files again, because its log is being deleted or truncated, and the paths may
    /// then lead to another log's files. A reader that then fails reports no damage.
    pub fn retire(&self) {
        self.damage_reported.set(true);
        self.files().for_each(LazyFile::retire);
    }

    /// Returns whether the batch must go into a new segment: because of `segment.bytes` or `segment.ms`, or because its
    /// offset would not fit an index entry.
    pub fn must_roll_for(&self, header: &Header, settings: &TopicSettings, now_ms: i64) -> bool {
        let SegmentSummary {
            size_bytes,
            first_timestamp_ms,
            ..
        } = self.summary.get();
        size_bytes > 0
            && (size_bytes + header.size_bytes as u64 > settings.segment_bytes
                || timestamp_or(header, now_ms).saturating_sub(first_timestamp_ms) > settings.segment_ms
                || header.last_offset() - self.base > i64::from(i32::MAX))
    }

    /// Returns whether the segment is older than `segment.ms`, and should roll even without a new batch. The age counts
    /// from the first batch's timestamp or its arrival, whichever is later. By the timestamp alone, a producer of old
    /// records would get a new segment at every check.
    pub fn has_aged(&self, settings: &TopicSettings, now_ms: i64) -> bool {
        let begun_ms = self.summary.get().first_timestamp_ms.max(self.begun_ms.get());
        self.size_bytes() > 0 && now_ms.saturating_sub(begun_ms) > settings.segment_ms
    }

    /// Adds the next batch to the summary, and to the indexes if an entry is due.
    pub fn index_batch(&self, header: &Header, settings: &TopicSettings, now_ms: i64) {
        let mut summary = self.summary.get();
        if summary.size_bytes == 0 {
            summary.first_timestamp_ms = timestamp_or(header, now_ms);
            self.begun_ms.set(now_ms);
        }
        if header.max_timestamp_ms > summary.max_timestamp_ms {
            summary.max_timestamp_ms = header.max_timestamp_ms;
            summary.max_timestamp_offset = header.last_offset();
        }
        if summary.size_bytes.saturating_sub(summary.indexed_byte) > settings.index_interval_bytes {
            let relative = (header.last_offset() - self.base) as u64;
            self.offsets
                .push((relative << 32 | summary.size_bytes).to_be_bytes());
            summary.offset_entries += 1;
            summary.indexed_byte = summary.size_bytes;
            self.index_time(&mut summary);
        }
        summary.size_bytes += header.size_bytes as u64;
        self.summary.set(summary);
    }

    /// Adds an aborted transaction to the `.txnindex`, and extends that index's checksum.
    pub fn index_abort(&self, aborted: AbortedTxn) {
        let entry = aborted.encode();
        let mut summary = self.summary.get();
        self.aborts.push(entry);
        let checksum = if summary.abort_entries == 0 {
            Some(0)
        } else {
            summary.abort_checksum
        };
        summary.abort_checksum = checksum.map(|checksum| {
            let mut hasher = crc32fast::Hasher::new_with_initial(checksum);
            hasher.update(&entry);
            hasher.finalize()
        });
        summary.abort_entries += 1;
        self.summary.set(summary);
    }

    pub fn has_index_page_to_write(&self) -> bool {
        self.offsets.has_page_to_write() || self.aborts.has_page_to_write()
    }

    pub async fn write_indexes(&self, storage: &Storage<D>) -> Result<(), DiskError> {
        self.offsets.write(storage).await?;
        self.times.write(storage).await?;
        self.aborts.write(storage).await
    }

    pub async fn sync_indexes(&self, storage: &Storage<D>) -> Result<(), DiskError> {
        self.offsets.sync(storage).await?;
        self.times.sync(storage).await?;
        self.aborts.sync(storage).await
    }

    /// Returns the changes after which a sync of the whole file system does the work of [`Self::sync_indexes`].
    pub fn index_changes(&self) -> impl Iterator<Item = FileChange> {
        let changes = [
            self.offsets.change_before_shared_sync(),
            self.times.change_before_shared_sync(),
            self.aborts.change_before_shared_sync(),
        ];
        changes.into_iter().flatten()
    }

    /// Returns whether a sync that was made in order to close one of the segment's files has failed.
    pub fn has_failed_sync(&self) -> bool {
        self.files().any(LazyFile::has_failed_sync)
    }

    /// Finishes a segment that stops being the active one. It ends the time index with the segment's largest timestamp,
    /// because Kafka looks for it there.
    pub fn on_become_inactive(&self) {
        let mut summary = self.summary.get();
        self.index_time(&mut summary);
        self.summary.set(summary);
    }

    /// Adds a time index entry if the largest timestamp has grown since the last one.
    fn index_time(&self, summary: &mut SegmentSummary) {
        if summary.max_timestamp_ms > summary.indexed_timestamp_ms {
            let mut entry = [0; TIME_ENTRY_BYTES];
            entry[..8].copy_from_slice(&summary.max_timestamp_ms.to_be_bytes());
            entry[8..].copy_from_slice(&((summary.max_timestamp_offset - self.base) as u32).to_be_bytes());
            self.times.push(entry);
            summary.time_entries += 1;
            summary.indexed_timestamp_ms = summary.max_timestamp_ms;
        }
    }

    /// Decodes an entry of this segment's offset index.
    pub fn offset_entry(&self, entry: [u8; OFFSET_ENTRY_BYTES]) -> OffsetEntry {
        let both = u64::from_be_bytes(entry);
        OffsetEntry {
            last_offset: self.base + (both >> 32) as i64,
            byte: both & u64::from(u32::MAX),
        }
    }

    /// Decodes an entry of this segment's time index.
    pub fn time_entry(&self, entry: [u8; TIME_ENTRY_BYTES]) -> TimeEntry {
        let [timestamp @ .., a, b, c, d] = entry;
        let relative_offset = u32::from_be_bytes([a, b, c, d]);
        TimeEntry {
            timestamp_ms: i64::from_be_bytes(timestamp),
            offset: self.base + i64::from(relative_offset),
        }
    }

    pub fn index_is_trusted(&self) -> bool {
        !self.summary.get().index_damaged
    }

    /// Marks the indexes as wrong, so that lookups scan the segment until a restart rebuilds them.
    pub fn distrust_index(&self) {
        if self.index_is_trusted() {
            let path = self.file.path().display();
            tracing::warn!(
                "the indexes of {path} do not match it; they are bypassed until a restart rebuilds them"
            );
            self.summary.update(|summary| SegmentSummary {
                index_damaged: true,
                ..summary
            });
        }
    }

    /// Logs only the first failure to read this segment. Clients retry, and logging every failure would flood the
    /// node's log.
    pub fn report(&self, error: &LogError) {
        if !matches!(error, LogError::Offline) && !self.damage_reported.replace(true) {
            tracing::error!("{error}");
        }
    }
}

/// Returns the batch's largest timestamp, or `now_ms` if it has none.
fn timestamp_or(header: &Header, now_ms: i64) -> i64 {
    if header.max_timestamp_ms >= 0 {
        header.max_timestamp_ms
    } else {
        now_ms
    }
}
