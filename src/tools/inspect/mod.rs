//! Reads and checks a stopped node's segments, with blocking I/O and without changing a byte.
//!
//! It shares only the formats of the files with `log`, so that a mistake in the writer is not repeated here.

mod files;
mod indexes;
mod journal;
mod reader;
mod small_files;
mod walk;

use std::fmt;
use std::path::PathBuf;

pub use files::{FindError, Found, SegmentFile, find_partitions, locked_data_dir};
pub use reader::SegmentReader;
pub use walk::walk;

use crate::protocol::batch::Header;
use crate::protocol::ids::Offset;

/// What a [`walk`] meets, in the order of the log.
pub enum Event<'a> {
    Segment(&'a SegmentFile),
    /// A batch whose checksum and records are sound. `records` is decompressed.
    Batch {
        byte: u64,
        header: &'a Header,
        records: &'a [u8],
    },
    Damage(Damage),
}

pub struct Damage {
    pub path: PathBuf,
    pub byte: u64,
    /// The offset that belongs at this place, or the one that a wrong index entry names. A journal has none.
    pub offset: Offset,
    pub problem: String,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { path, byte, offset, problem } = self;
        let offset = if *offset == Offset::NONE { String::new() } else { format!(", offset {offset}") };
        write!(f, "{} is damaged at byte {byte}{offset}: {problem}", path.display())
    }
}
