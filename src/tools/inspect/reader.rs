//! Splits a segment into batches with valid checksums, and finds the next valid batch after damaged bytes.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::SegmentFile;
use crate::protocol::batch::{BatchError, Header};
use crate::protocol::ids::Offset;

/// The most that is read at once. A larger batch is read whole only after its checksum has matched, so that a damaged
/// length cannot cause a huge allocation.
const WINDOW_BYTES: usize = 1 << 20;

/// The next part of a segment.
pub enum SegmentPart<'a> {
    Batch(Header, &'a [u8]),
    Damaged {
        problem: String,
        /// The base offset of the batch after the damage, if one was found.
        next_offset: Option<Offset>,
    },
}

/// Reads a segment from start to end through a buffer, taking the journaled ranges from the journal.
pub struct SegmentReader<'a> {
    segment: &'a SegmentFile,
    /// `None` if the segment is empty or exists only in the journal.
    file: Option<File>,
    /// A buffered range of the segment, which starts at `window_byte`.
    window: Vec<u8>,
    window_byte: u64,
    /// The position at which the next part starts.
    pub byte: u64,
}

impl<'a> SegmentReader<'a> {
    pub fn open(segment: &'a SegmentFile) -> io::Result<Self> {
        let file = (segment.file_bytes > 0)
            .then(|| File::open(&segment.path))
            .transpose()?;
        Ok(Self {
            segment,
            file,
            window: Vec::new(),
            window_byte: 0,
            byte: 0,
        })
    }

    /// Reads the next batch, or skips the next damaged range. `expected` is the offset at which the part should start.
    pub fn read(&mut self, expected: Offset) -> io::Result<SegmentPart<'_>> {
        let start = self.byte;
        let problem = match self.header_at(start)? {
            Ok(header) => {
                self.byte = start + header.size_bytes as u64;
                if self.checksum_matches(start, &header)? {
                    return Ok(SegmentPart::Batch(header, self.bytes(start, header.size_bytes)?));
                }
                // If the next header continues this batch's offsets, the length was right and only this batch is
                // damaged.
                let next = self.header_at(self.byte)?.ok().map(|next| next.base_offset);
                if next == Some(header.next_offset()) {
                    return Ok(SegmentPart::Damaged {
                        problem: BatchError::Checksum.to_string(),
                        next_offset: next,
                    });
                }
                BatchError::Checksum.to_string()
            }
            Err(error) => error.to_string(),
        };
        let resumed = self.find_batch(start + 1, expected)?;
        self.byte = resumed.map_or(self.segment.size_bytes, |(byte, _)| byte);
        let recovery_point = match resumed {
            Some((byte, offset)) => format!("the next sound batch is at byte {byte}, offset {offset}"),
            None => format!("the file's last {} bytes hold no sound batch", self.byte - start),
        };
        Ok(SegmentPart::Damaged {
            problem: format!("{problem}; {recovery_point}"),
            next_offset: resumed.map(|(_, offset)| offset),
        })
    }

    /// Reads the next batch. If no valid batch starts here, returns the reason and does not advance.
    pub fn read_valid_batch(&mut self) -> io::Result<Result<(Header, &[u8]), BatchError>> {
        let start = self.byte;
        Ok(match self.header_at(start)? {
            Ok(header) if self.checksum_matches(start, &header)? => {
                self.byte += header.size_bytes as u64;
                Ok((header, self.bytes(start, header.size_bytes)?))
            }
            parsed => Err(parsed.err().unwrap_or(BatchError::Checksum)),
        })
    }

    /// Returns the position and base offset of the first valid batch at or after the byte `from`. A record's value may
    /// itself contain a valid batch, so a batch counts only if its base offset is at least `after` and within the
    /// segment's range of offsets.
    fn find_batch(&mut self, from: u64, after: Offset) -> io::Result<Option<(u64, Offset)>> {
        let plausible = after..=self.segment.base + i32::MAX.into();
        for byte in from..self.segment.size_bytes {
            if let Ok(header) = self.header_at(byte)?
                && plausible.contains(&header.base_offset)
                && self.checksum_matches(byte, &header)?
            {
                return Ok(Some((byte, header.base_offset)));
            }
        }
        Ok(None)
    }

    /// Returns the header at `byte`, or an error if there is none or its batch runs past the segment's end.
    fn header_at(&mut self, byte: u64) -> io::Result<Result<Header, BatchError>> {
        let left_bytes = self.segment.size_bytes - byte;
        let header = Header::parse(self.bytes(byte, left_bytes.min(Header::LEN as u64) as usize)?);
        Ok(header.and_then(|header| {
            let whole = header.filter(|header| header.size_bytes as u64 <= left_bytes);
            whole.ok_or(BatchError::Invalid("the batch runs past the end of the file"))
        }))
    }

    fn checksum_matches(&mut self, byte: u64, header: &Header) -> io::Result<bool> {
        let mut checksum = header.checksum(&[]);
        for done in (Header::LEN..header.size_bytes).step_by(WINDOW_BYTES) {
            let more = self.bytes(byte + done as u64, WINDOW_BYTES.min(header.size_bytes - done))?;
            checksum = Header::extend_checksum(checksum, more);
        }
        Ok(checksum == header.crc)
    }

    /// Returns `len` bytes from `byte` on. The range must lie within the segment.
    pub fn bytes(&mut self, byte: u64, len: usize) -> io::Result<&[u8]> {
        if byte < self.window_byte || byte + len as u64 > self.window_byte + self.window.len() as u64 {
            let ahead = (self.segment.size_bytes - byte).min(WINDOW_BYTES as u64) as usize;
            self.window.resize(len.max(ahead), 0);
            self.window_byte = byte;
            self.fill_window()?;
        }
        Ok(&self.window[(byte - self.window_byte) as usize..][..len])
    }

    /// Fills the window from the segment's file, and then overwrites the ranges that the journal holds.
    fn fill_window(&mut self) -> io::Result<()> {
        let start = self.window_byte;
        let end = self.window_byte + self.window.len() as u64;
        let (in_file, beyond) = self
            .window
            .split_at_mut((self.segment.file_bytes.clamp(start, end) - start) as usize);
        self.file
            .as_ref()
            .map_or(Ok(()), |file| file.read_exact_at(in_file, start))?;
        beyond.fill(0);
        let ranges = &self.segment.journaled;
        let ranges =
            &ranges[ranges.partition_point(|range| range.segment_byte + range.len as u64 <= start)..];
        let ranges = &ranges[..ranges.partition_point(|range| range.segment_byte < end)];
        for in_one_journal in ranges.chunk_by(|one, next| one.journal == next.journal) {
            let journal = File::open(&in_one_journal[0].journal)?;
            for range in in_one_journal {
                let from = range.segment_byte.max(start);
                let to = end.min(range.segment_byte + range.len as u64);
                let part = self
                    .window
                    .get_mut((from - start) as usize..to.saturating_sub(start) as usize);
                journal.read_exact_at(
                    part.unwrap_or_default(),
                    range.journal_byte + (from - range.segment_byte),
                )?;
            }
        }
        Ok(())
    }
}
