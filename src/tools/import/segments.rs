//! Writes one partition's segments. Raudal's logs have no gaps, so an empty batch covers each gap that Kafka's
//! compaction left.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use super::{ImportError, Result};
use crate::protocol::batch::{Header, filler};
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::runtime::env::At;
use crate::storage::log::{LOG, segment_path};

/// The limit on a segment's size and on its range of offsets, because an index entry holds each in 31 bits.
const SEGMENT_LIMIT: i64 = i32::MAX as i64;
/// The widest gap that is filled, in offsets. A segment spans at most 2^31 offsets, so a wider gap would take more than
/// 8,192 segments. Such a gap must come from a damaged file name, and is refused.
const MAX_GAP: i64 = 1 << 44;
const BUFFER_BYTES: usize = 256 << 10;

/// The segment file that is being written.
struct OpenFile {
    path: PathBuf,
    writer: BufWriter<File>,
}

/// Appends batches to the segment files of one new partition.
pub struct SegmentWriter {
    /// The partition's directory. It is `None` in a dry run, which writes nothing.
    dir: Option<PathBuf>,
    file: Option<OpenFile>,
    /// The base offset of the current segment, or `None` before the first.
    base: Option<Offset>,
    size_bytes: i64,
    /// Whether the current segment has any batch that does not just fill a gap.
    has_records: bool,
    /// The base offset of Kafka's next segment, until its first batch arrives. Otherwise it is [`Offset::NONE`].
    boundary: Offset,
    next: Offset,
    /// The highest leader epoch so far.
    pub epoch: LeaderEpoch,
    pub has_gaps: bool,
}

impl SegmentWriter {
    pub fn create(dir: Option<PathBuf>, start: Offset) -> Result<Self> {
        dir.iter()
            .try_for_each(|dir| fs::create_dir(dir).at("create", dir))?;
        Ok(Self {
            dir,
            file: None,
            base: None,
            size_bytes: 0,
            has_records: false,
            boundary: Offset::NONE,
            next: start,
            epoch: LeaderEpoch(0),
            has_gaps: false,
        })
    }

    /// Notes that Kafka began a segment at `base`. The new segments end where Kafka's did, so that retention deletes
    /// the same records at the same time.
    pub fn start_segment_at(&mut self, base: Offset) {
        self.boundary = base;
    }

    /// Appends a batch at its own offsets, filling any gap before it. The first batch may begin before the log start
    /// offset. No later batch may overlap the one before it.
    pub fn append(&mut self, header: Header, body: &[u8]) -> Result<()> {
        if self.base.is_none() {
            self.next = self.next.min(header.base_offset);
        }
        self.roll_at_boundary()?;
        self.fill_gap_to(header.base_offset)?;
        // Batches that Kafka converted from an older format have no leader epoch. They get the previous batch's,
        // because the epochs in a log must never decrease.
        self.epoch = self.epoch.max(header.leader_epoch);
        self.write_batch(
            Header {
                leader_epoch: self.epoch,
                ..header
            },
            body,
        )?;
        self.has_records = true;
        Ok(())
    }

    /// Appends a batch that the import itself has made, at the next offsets.
    pub fn append_new(&mut self, header: Header, body: &[u8]) -> Result<()> {
        self.roll_at_boundary()?;
        self.append(
            Header {
                base_offset: self.next,
                ..header
            },
            body,
        )
    }

    /// Flushes the last segment without syncing it, and returns the log's end offset.
    pub fn finish(mut self) -> Result<Offset> {
        self.roll_at_boundary()?;
        if self.base.is_none() {
            self.roll()?;
        }
        self.close_file().map(|()| self.next)
    }

    /// If Kafka began a new segment, fills the gap up to it and rolls.
    fn roll_at_boundary(&mut self) -> Result<()> {
        let boundary = std::mem::replace(&mut self.boundary, Offset::NONE);
        self.fill_gap_to(boundary)?;
        // A segment that holds only the empty batches of a gap is not rolled, because it would have no timestamp by
        // which retention could expire it.
        if boundary == self.next && self.has_records {
            self.roll()
        } else {
            Ok(())
        }
    }

    /// Writes empty batches up to `end`. They get the leader epoch of the batch before the gap. A consumer whose
    /// position is in the gap then finds that its last epoch ends no earlier than that position, and so does not
    /// conclude that the log was truncated.
    fn fill_gap_to(&mut self, end: Offset) -> Result<()> {
        if end - self.next > MAX_GAP {
            let reason = format!(
                "a segment is named for offset {end}, but the one before it ends at {}",
                self.next
            );
            return Err(ImportError::Refused(reason));
        }
        while self.next < end {
            self.has_gaps = true;
            self.write_batch(
                filler(self.next, end.min(self.next + SEGMENT_LIMIT) + -1, self.epoch),
                &[],
            )?;
        }
        Ok(())
    }

    /// Writes a batch, rolling first if it would not fit in the current segment.
    fn write_batch(&mut self, header: Header, body: &[u8]) -> Result<()> {
        let fits = |base| {
            header.last_offset() - base <= SEGMENT_LIMIT
                && self.size_bytes + header.size_bytes as i64 <= SEGMENT_LIMIT
        };
        if self.base.is_none_or(|base| self.size_bytes > 0 && !fits(base)) {
            self.roll()?;
        }
        if let Some(OpenFile { path, writer }) = &mut self.file {
            writer
                .write_all(&header.encode())
                .and_then(|()| writer.write_all(body))
                .at("write", path)?;
        }
        self.size_bytes += header.size_bytes as i64;
        self.next = header.next_offset();
        Ok(())
    }

    fn roll(&mut self) -> Result<()> {
        self.close_file()?;
        self.base = Some(self.next);
        self.size_bytes = 0;
        self.has_records = false;
        if let Some(path) = self.dir.as_ref().map(|dir| segment_path(dir, self.next, LOG)) {
            let file = File::create_new(&path).at("create", &path)?;
            self.file = Some(OpenFile {
                path,
                writer: BufWriter::with_capacity(BUFFER_BYTES, file),
            });
        }
        Ok(())
    }

    fn close_file(&mut self) -> Result<()> {
        if let Some(OpenFile { path, mut writer }) = self.file.take() {
            writer.flush().at("write", &path)?;
        }
        Ok(())
    }
}
