//! Splits a segment into batches whose checksums hold, and finds its way past the bytes that are not.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::SegmentFile;
use crate::protocol::batch::{BatchError, Header};
use crate::protocol::ids::Offset;

/// The most that is read at once, except for a batch whose checksum has vouched for its length.
const WINDOW_BYTES: usize = 1 << 20;

pub enum Piece<'a> {
    Batch(Header, &'a [u8]),
    /// What is wrong, and the offset after it if that is known.
    Unsound(String, Option<Offset>),
}

pub struct SegmentReader<'a> {
    segment: &'a SegmentFile,
    /// `None` if the segment is empty, or only in the journal.
    file: Option<File>,
    window: Vec<u8>,
    window_byte: u64,
    /// Where the next piece starts.
    pub byte: u64,
}

impl<'a> SegmentReader<'a> {
    pub fn open(segment: &'a SegmentFile) -> io::Result<Self> {
        let file = (segment.file_bytes > 0).then(|| File::open(&segment.path)).transpose()?;
        Ok(Self { segment, file, window: Vec::new(), window_byte: 0, byte: 0 })
    }

    /// Reads the next piece, which should start at the offset `expected`.
    pub fn read(&mut self, expected: Offset) -> io::Result<Piece<'_>> {
        let start = self.byte;
        let problem = match self.frame_at(start)? {
            Ok(header) => {
                self.byte = start + header.size_bytes as u64;
                if self.checksum_holds(start, &header)? {
                    return Ok(Piece::Batch(header, self.bytes(start, header.size_bytes)?));
                }
                let next = self.frame_at(self.byte)?.ok().map(|next| next.base_offset);
                if next == Some(header.next_offset()) {
                    return Ok(Piece::Unsound(BatchError::Checksum.to_string(), next));
                }
                BatchError::Checksum.to_string()
            }
            Err(error) => error.to_string(),
        };
        let resumed = self.find_batch(start + 1, expected)?;
        self.byte = resumed.map_or(self.segment.size_bytes, |(byte, _)| byte);
        let sequel = match resumed {
            Some((byte, offset)) => format!("the next sound batch is at byte {byte}, offset {offset}"),
            None => format!("the file's last {} bytes hold no sound batch", self.byte - start),
        };
        Ok(Piece::Unsound(format!("{problem}; {sequel}"), resumed.map(|(_, offset)| offset)))
    }

    /// Reads the next batch, or stays where it is and says why there is none.
    pub fn read_sound(&mut self) -> io::Result<Result<(Header, &[u8]), BatchError>> {
        let start = self.byte;
        Ok(match self.frame_at(start)? {
            Ok(header) if self.checksum_holds(start, &header)? => {
                self.byte += header.size_bytes as u64;
                Ok((header, self.bytes(start, header.size_bytes)?))
            }
            framed => Err(framed.err().unwrap_or(BatchError::Checksum)),
        })
    }

    /// The first sound batch from `from` on. Its offset must be plausible, as a value may hold a batch too.
    fn find_batch(&mut self, from: u64, after: Offset) -> io::Result<Option<(u64, Offset)>> {
        let plausible = after..=self.segment.base + i32::MAX.into();
        for byte in from..self.segment.size_bytes {
            if let Ok(header) = self.frame_at(byte)?
                && plausible.contains(&header.base_offset)
                && self.checksum_holds(byte, &header)?
            {
                return Ok(Some((byte, header.base_offset)));
            }
        }
        Ok(None)
    }

    /// The header at `byte`, if there is one and its batch ends within the file.
    fn frame_at(&mut self, byte: u64) -> io::Result<Result<Header, BatchError>> {
        let left_bytes = self.segment.size_bytes - byte;
        let header = Header::parse(self.bytes(byte, left_bytes.min(Header::LEN as u64) as usize)?);
        Ok(header.and_then(|header| {
            let whole = header.filter(|header| header.size_bytes as u64 <= left_bytes);
            whole.ok_or(BatchError::Invalid("the batch runs past the end of the file"))
        }))
    }

    fn checksum_holds(&mut self, byte: u64, header: &Header) -> io::Result<bool> {
        let mut checksum = header.checksum(&[]);
        for done in (Header::LEN..header.size_bytes).step_by(WINDOW_BYTES) {
            let more = self.bytes(byte + done as u64, WINDOW_BYTES.min(header.size_bytes - done))?;
            checksum = Header::extend_checksum(checksum, more);
        }
        Ok(checksum == header.crc)
    }

    /// `len` bytes from `byte` on, which lie within the file.
    pub fn bytes(&mut self, byte: u64, len: usize) -> io::Result<&[u8]> {
        if byte < self.window_byte || byte + len as u64 > self.window_byte + self.window.len() as u64 {
            let ahead = (self.segment.size_bytes - byte).min(WINDOW_BYTES as u64) as usize;
            self.window.resize(len.max(ahead), 0);
            self.window_byte = byte;
            self.fill_window()?;
        }
        Ok(&self.window[(byte - self.window_byte) as usize..][..len])
    }

    fn fill_window(&mut self) -> io::Result<()> {
        let start = self.window_byte;
        let end = self.window_byte + self.window.len() as u64;
        let (in_file, beyond) =
            self.window.split_at_mut((self.segment.file_bytes.clamp(start, end) - start) as usize);
        self.file.as_ref().map_or(Ok(()), |file| file.read_exact_at(in_file, start))?;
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
                let part = self.window.get_mut((from - start) as usize..to.saturating_sub(start) as usize);
                journal.read_exact_at(
                    part.unwrap_or_default(),
                    range.journal_byte + (from - range.segment_byte),
                )?;
            }
        }
        Ok(())
    }
}
