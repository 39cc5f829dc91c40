//! Reads and checks a stopped node's segments, with blocking I/O and without changing any file.
//!
//! This module reads segments and their indexes with code of its own, so that a mistake in `storage::log` is not
//! repeated here. It decodes the journal, the checkpoints and the other small files with the parsers of `storage`.

mod files;
mod indexes;
mod journal;
mod reader;
mod share_state;
mod small_files;
mod walk;

use std::fmt;
use std::path::PathBuf;

pub use files::{FindError, FoundPartitions, SegmentFile, find_partitions, locked_data_dir};
pub use reader::SegmentReader;
pub use share_state::FoundShareState;
pub use walk::walk;

use crate::protocol::batch::Header;
use crate::protocol::ids::Offset;

/// The events that [`walk`] reports, in the order of the log.
pub enum Event<'a> {
    /// A segment begins.
    Segment(&'a SegmentFile),
    /// A batch whose checksum and records are valid. `records` holds the decompressed records.
    Batch {
        byte: u64,
        header: &'a Header,
        records: &'a [u8],
    },
    Damage(Damage),
}

/// A place in a file whose contents are wrong or cannot be read.
pub struct Damage {
    pub path: PathBuf,
    pub byte: u64,
    /// The offset that belongs at this place, or the one that a wrong index entry names. It is [`Offset::NONE`] for the
    /// journal and for other files that have no offsets.
    pub offset: Offset,
    pub problem: String,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            path,
            byte,
            offset,
            problem,
        } = self;
        let offset = if *offset == Offset::NONE {
            String::new()
        } else {
            format!(", offset {offset}")
        };
        write!(
            f,
            "{} is damaged at byte {byte}{offset}: {problem}",
            path.display()
        )
    }
}
