//! Compares a segment's offset index and time index with its batches, while the batches are being read.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::PathBuf;

use super::{Damage, SegmentFile};
use crate::protocol::batch::Header;
use crate::protocol::ids::Offset;

/// An entry of either index. Its value is a byte position in the offset index, and a timestamp in the time index.
#[derive(Clone, Copy)]
struct Entry {
    offset: Offset,
    value: i64,
}

#[derive(Clone, Copy)]
enum Kind {
    Offsets,
    Times,
}

/// The check of one index. Only the first wrong entry is reported, because the remedy is to rebuild the whole index.
pub struct IndexCheck {
    kind: Kind,
    path: PathBuf,
    base: Offset,
    file: Option<BufReader<File>>,
    /// The next entry, which no batch has matched yet.
    pending: Option<Entry>,
    /// The position of the pending entry in the index file.
    pending_byte: u64,
    read_bytes: u64,
    /// The largest timestamp of the segment's batches so far, which is what an entry of the time index must hold.
    max_timestamp_ms: i64,
    damage: Option<Damage>,
}

impl IndexCheck {
    /// Starts the checks of a segment's two indexes. A missing index is not damage.
    pub fn open_both(segment: &SegmentFile) -> [Self; 2] {
        [(Kind::Offsets, "index"), (Kind::Times, "timeindex")].map(|(kind, extension)| {
            let mut check = Self {
                kind,
                path: segment.path.with_extension(extension),
                base: segment.base,
                file: None,
                pending: None,
                pending_byte: 0,
                read_bytes: 0,
                max_timestamp_ms: i64::MIN,
                damage: None,
            };
            match File::open(&check.path) {
                Ok(file) => check.file = Some(BufReader::new(file)),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => check.fail(check.base, format!("it cannot be read: {error}")),
            }
            check.advance();
            check
        })
    }

    /// Checks the pending entry against the valid batch at `byte`. If the batch follows damage in the segment, the
    /// entries for the damaged range are skipped.
    pub fn check_batch(&mut self, byte: u64, header: &Header, after_damage: bool) {
        while after_damage
            && self
                .pending
                .is_some_and(|entry| entry.offset < header.base_offset)
        {
            self.advance();
        }
        self.max_timestamp_ms = self.max_timestamp_ms.max(header.max_timestamp_ms);
        let Some(entry) = self.pending.filter(|entry| entry.offset <= header.last_offset()) else {
            return;
        };
        let (value, noun) = match self.kind {
            Kind::Offsets => (byte as i64, "byte"),
            Kind::Times => (self.max_timestamp_ms, "timestamp"),
        };
        if entry.offset != header.last_offset() {
            self.fail(
                entry.offset,
                "the entry is out of order, or no batch ends at its offset".to_owned(),
            );
        } else if entry.value != value {
            self.fail(
                entry.offset,
                format!("the entry has the {noun} {}, and not {value}", entry.value),
            );
        } else {
            self.advance();
        }
    }

    /// Returns the index's damage, if any, once the segment has ended. An entry that is left over is wrong, unless the
    /// segment ended in damage that may hide its batch.
    pub fn finish(mut self, after_damage: bool) -> Option<Damage> {
        if let Some(entry) = self.pending.filter(|_| !after_damage) {
            self.fail(
                entry.offset,
                "the entry is for a batch that the segment does not hold".to_owned(),
            );
        }
        self.damage
    }

    /// Makes the next entry of the file the pending one.
    fn advance(&mut self) {
        self.pending_byte = self.read_bytes;
        match self.read_entry() {
            Ok(entry) => self.pending = entry,
            // It is not damage if an index ends before its log does, even in the middle of an entry.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => self.pending = None,
            Err(error) => self.fail(self.base, format!("it cannot be read: {error}")),
        }
    }

    fn read_entry(&mut self) -> io::Result<Option<Entry>> {
        let Some(file) = &mut self.file else {
            return Ok(None);
        };
        let mut relative = [0; 4];
        let mut value = [0; 8];
        let fields: [&mut [u8]; 2] = match self.kind {
            Kind::Offsets => [&mut relative, &mut value[4..]],
            Kind::Times => [&mut value, &mut relative],
        };
        for field in fields {
            file.read_exact(field)?;
            self.read_bytes += field.len() as u64;
        }
        let offset = self.base + u32::from_be_bytes(relative).into();
        Ok(Some(Entry {
            offset,
            value: i64::from_be_bytes(value),
        }))
    }

    /// Records damage at the pending entry, which ends the check.
    fn fail(&mut self, offset: Offset, problem: String) {
        self.pending = None;
        self.damage = Some(Damage {
            path: self.path.clone(),
            byte: self.pending_byte,
            offset,
            problem,
        });
    }
}
