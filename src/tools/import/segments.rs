//! Writes one partition's segments, with an empty batch over each gap that Kafka's compaction left.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use super::{ImportError, Result};
use crate::protocol::batch::{Header, filler};
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::runtime::env::At;
use crate::storage::log::{LOG, segment_path};

/// An index entry holds a byte and a relative offset in 31 bits each.
const SEGMENT_LIMIT: i64 = i32::MAX as i64;
/// A gap this wide takes 8,192 segments to fill, and comes from a damaged name rather than from records.
const MAX_GAP: i64 = 1 << 44;
const BUFFER_BYTES: usize = 256 << 10;

pub struct Segments {
    /// `None` in a dry run.
    dir: Option<PathBuf>,
    file: Option<(PathBuf, BufWriter<File>)>,
    /// Of the segment that is being written, if any is.
    base: Option<Offset>,
    size_bytes: i64,
    has_records: bool,
    /// Where Kafka began a segment that has had no batch yet.
    boundary: Offset,
    next: Offset,
    pub epoch: LeaderEpoch,
    pub has_gaps: bool,
}

impl Segments {
    pub fn create(dir: Option<PathBuf>, start: Offset) -> Result<Self> {
        dir.iter().try_for_each(|dir| fs::create_dir(dir).at("create", dir))?;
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

    /// Segments end where Kafka's did, so that retention takes the same records at the same time.
    pub fn note_boundary(&mut self, base: Offset) {
        self.boundary = base;
    }

    /// The first batch may begin before the start, and no other before the end.
    pub fn append(&mut self, header: Header, body: &[u8]) -> Result<()> {
        if self.base.is_none() {
            self.next = self.next.min(header.base_offset);
        }
        self.reach_boundary()?;
        self.fill_to(header.base_offset)?;
        // Batches that were converted from an older format have no epoch, and ours never fall.
        self.epoch = self.epoch.max(header.leader_epoch);
        self.put(Header { leader_epoch: self.epoch, ..header }, body)?;
        self.has_records = true;
        Ok(())
    }

    /// Gives a batch that Kafka never had the next offsets.
    pub fn append_new(&mut self, header: Header, body: &[u8]) -> Result<()> {
        self.reach_boundary()?;
        self.append(Header { base_offset: self.next, ..header }, body)
    }

    /// Gives the log's end. Nothing is synced.
    pub fn finish(mut self) -> Result<Offset> {
        self.reach_boundary()?;
        if self.base.is_none() {
            self.roll()?;
        }
        self.close_file().map(|()| self.next)
    }

    fn reach_boundary(&mut self) -> Result<()> {
        let boundary = std::mem::replace(&mut self.boundary, Offset::NONE);
        self.fill_to(boundary)?;
        // A segment of nothing but gaps would have no timestamp to expire by.
        if boundary == self.next && self.has_records { self.roll() } else { Ok(()) }
    }

    /// A gap stays in the epoch before it. A consumer whose position lies in it then finds that the epoch
    /// it knows ends no earlier, and so does not take the log for truncated.
    fn fill_to(&mut self, end: Offset) -> Result<()> {
        if end - self.next > MAX_GAP {
            let reason =
                format!("a segment is named for offset {end}, but the one before it ends at {}", self.next);
            return Err(ImportError::Refused(reason));
        }
        while self.next < end {
            self.has_gaps = true;
            self.put(filler(self.next, end.min(self.next + SEGMENT_LIMIT) + -1, self.epoch), &[])?;
        }
        Ok(())
    }

    fn put(&mut self, header: Header, body: &[u8]) -> Result<()> {
        let fits = |base| {
            header.last_offset() - base <= SEGMENT_LIMIT
                && self.size_bytes + header.size_bytes as i64 <= SEGMENT_LIMIT
        };
        if self.base.is_none_or(|base| self.size_bytes > 0 && !fits(base)) {
            self.roll()?;
        }
        if let Some((path, file)) = &mut self.file {
            file.write_all(&header.encode()).and_then(|()| file.write_all(body)).at("write", path)?;
        }
        self.size_bytes += header.size_bytes as i64;
        self.next = header.next_offset();
        Ok(())
    }

    fn roll(&mut self) -> Result<()> {
        self.close_file()?;
        (self.base, self.size_bytes, self.has_records) = (Some(self.next), 0, false);
        if let Some(path) = self.dir.as_ref().map(|dir| segment_path(dir, self.next, LOG)) {
            let file = File::create_new(&path).at("create", &path)?;
            self.file = Some((path, BufWriter::with_capacity(BUFFER_BYTES, file)));
        }
        Ok(())
    }

    fn close_file(&mut self) -> Result<()> {
        Ok(self.file.take().map_or(Ok(()), |(path, mut file)| file.flush().at("write", &path))?)
    }
}
