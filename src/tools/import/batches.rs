//! Reads the batches of one of Kafka's logs, as Kafka would find them after its own recovery.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use super::source::list;
use super::{ImportError, Report, Result, damaged};
use crate::protocol::batch::{BatchError, Header};
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::runtime::env::At;
use crate::storage::log::parse_segment_name;
use crate::tools::inspect::{SegmentFile, SegmentReader};

/// A leader epoch above this is treated as damage. No checksum covers the epoch, and such a high one would leave too
/// few for later elections.
const MAX_LEADER_EPOCH: i32 = 1 << 30;
/// In message formats 0 and 1, a message starts with its offset, its length and a CRC-32 of the rest.
const OLD_HEADER_BYTES: usize = 16;
const MAX_OLD_MESSAGE_BYTES: usize = 128 << 20;
const ZEROED_TAIL: BatchError = BatchError::Invalid("there are zeros where a batch should start");

/// One partition directory of Kafka's.
#[derive(Clone)]
pub struct KafkaLog {
    pub dir: PathBuf,
    /// The log start offset. Records below it have been deleted.
    pub start: Offset,
    /// Kafka's recovery point, below which it knew the log to be synced to disk.
    synced_below: Option<Offset>,
    /// Whether Kafka shut down cleanly, and so synced everything.
    pub is_clean: bool,
    segments: Vec<SegmentFile>,
}

/// What [`KafkaLog::read`] passes to its visitor.
pub enum LogItem<'a> {
    /// A segment starts at this offset. In a compacted log, its first batch may start later.
    Segment(Offset),
    Batch(Header, &'a [u8]),
}

/// Returns whether the segment is the output of a compaction that Kafka had not yet put in place.
fn is_swap(segment: &SegmentFile) -> bool {
    segment
        .path
        .extension()
        .is_some_and(|extension| extension == "swap")
}

impl KafkaLog {
    /// Lists the log's segments, taking an interrupted compaction into account.
    ///
    /// Kafka's cleaner writes `.cleaned` files, renames them all to `.swap`, and only then removes the old segments. So
    /// a `.swap` file replaces the old segments only if no `.cleaned` file at or before its offset is left.
    pub fn open(dir: PathBuf, start: Offset, synced_below: Option<Offset>, is_clean: bool) -> Result<Self> {
        let entries = list(&dir)?;
        let files = || {
            entries
                .iter()
                .filter_map(|(name, path)| Some((parse_segment_name(name)?, path)))
        };
        let unfinished = files().find(|((_, extension), _)| extension.ends_with(".cleaned"));
        let is_finished = |base| unfinished.is_none_or(|((first, _), _)| base < first);
        let mut segments = BTreeMap::new();
        for ((base, extension), path) in files() {
            if extension == "log" || extension == "log.swap" && is_finished(base) {
                let size_bytes = fs::metadata(path).at("read", path)?.len();
                segments.insert(base, SegmentFile::new(path.clone(), base, size_bytes));
            }
        }
        let start = start.max(segments.keys().next().copied().unwrap_or_default());
        Ok(Self {
            dir,
            start,
            synced_below,
            is_clean,
            segments: segments.into_values().collect(),
        })
    }

    pub fn size_bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.size_bytes).sum()
    }

    /// Returns the last leader epoch and the end offset of the valid batches, by which copies of a partition are
    /// compared. Starts reading at the last segment that holds synced data, and does not check the segments before it.
    /// Returns `None` if there is no batch, or if synced data is damaged.
    pub fn last_epoch_and_end(&self) -> Option<(LeaderEpoch, Offset)> {
        let is_synced = |segment: &SegmentFile| self.synced_below.is_none_or(|synced| segment.base < synced);
        let first = self
            .segments
            .iter()
            .rposition(|segment| segment.size_bytes > 0 && is_synced(segment))
            .unwrap_or(0);
        let tail = Self {
            segments: self.segments[first..].to_vec(),
            ..self.clone()
        };
        let mut last = None;
        let read = tail.read(&mut Report::default(), |item| {
            if let LogItem::Batch(header, _) = item {
                last = Some((header.leader_epoch, header.next_offset()));
            }
            Ok(())
        });
        read.ok().and(last)
    }

    /// Visits the segments and the batches that end after the log start offset, in order. There may be gaps between the
    /// batches. Damage in a tail that Kafka had not synced ends the log with a warning, and any other damage is an
    /// error.
    pub fn read(&self, report: &mut Report, mut visit: impl FnMut(LogItem<'_>) -> Result<()>) -> Result<()> {
        let mut next = Offset(0);
        let mut follows_swap = false;
        for (index, segment) in self.segments.iter().enumerate() {
            let later = &self.segments[index + 1..];
            let is_deleted = !is_swap(segment) && later.first().is_some_and(|after| after.base <= self.start);
            // A `.swap` file may cover several old segments that Kafka had not yet removed.
            let is_replaced = follows_swap && segment.base < next;
            if is_deleted || is_replaced {
                report.advance(segment.size_bytes);
                continue;
            }
            if segment.base < next {
                return Err(damaged(
                    &segment.path,
                    format!("the segment before it runs up to offset {next}"),
                ));
            }
            next = segment.base;
            follows_swap = is_swap(segment);
            visit(LogItem::Segment(segment.base))?;
            let Some((byte, error)) = self.read_segment(segment, &mut next, report, &mut visit)? else {
                continue;
            };
            let is_torn = !self.is_clean
                && self
                    .synced_below
                    .map_or(later.is_empty(), |synced| next >= synced);
            if !is_torn {
                return Err(damaged(
                    &segment.path,
                    format!("at byte {byte}, offset {next}, {error}"),
                ));
            }
            let lost_bytes =
                segment.size_bytes - byte + later.iter().map(|segment| segment.size_bytes).sum::<u64>();
            let subject = format!("{lost_bytes} bytes of {} from offset {next}", self.dir.display());
            let problem = match error {
                ZEROED_TAIL => "left out a tail that opens with zeros, from preallocate=true or a power cut",
                _ => "left out a torn tail, which Kafka had not synced when it died",
            };
            report.warn(problem, subject);
            return Ok(());
        }
        match self
            .synced_below
            .filter(|synced| self.is_clean && next.max(self.start) < *synced)
        {
            Some(synced) => Err(damaged(
                &self.dir,
                format!("it ends at offset {next}, but Kafka wrote up to {synced}"),
            )),
            None => Ok(()),
        }
    }

    /// Visits one segment's batches, and advances `next` past them. If it meets bytes that are not a valid batch,
    /// returns their position and what is wrong with them.
    fn read_segment(
        &self,
        segment: &SegmentFile,
        next: &mut Offset,
        report: &Report,
        visit: &mut impl FnMut(LogItem<'_>) -> Result<()>,
    ) -> Result<Option<(u64, BatchError)>> {
        let mut reader = SegmentReader::open(segment).at("open", &segment.path)?;
        while reader.byte < segment.size_bytes {
            let byte = reader.byte;
            match reader.read_valid_batch().at("read", &segment.path)? {
                Ok((header, batch)) => {
                    if let Err(error) = check_header(&header, segment, *next) {
                        return Ok(Some((byte, error)));
                    }
                    *next = header.next_offset();
                    if *next > self.start {
                        visit(LogItem::Batch(header, batch))?;
                    }
                }
                // Messages in the old formats are tolerated only below the log start offset, where they are not
                // imported.
                Err(BatchError::Magic(format @ (0 | 1))) => match skip_old_message(&mut reader, segment)? {
                    Some(offset) if offset < self.start => {}
                    Some(offset) => {
                        return Err(ImportError::Refused(format!(
                            "{} holds offset {offset} in message format {format}, and Raudal stores only format 2; \
                             delete the old records in Kafka, or --exclude the topic and copy it with MirrorMaker 2",
                            segment.path.display()
                        )));
                    }
                    None => {
                        let head = reader.bytes(byte, OLD_HEADER_BYTES).at("read", &segment.path)?;
                        let is_blank = head == [0; OLD_HEADER_BYTES];
                        return Ok(Some((
                            byte,
                            if is_blank {
                                ZEROED_TAIL
                            } else {
                                BatchError::Invalid("no batch starts here")
                            },
                        )));
                    }
                },
                Err(error) => return Ok(Some((byte, error))),
            }
            report.advance(reader.byte - byte);
        }
        Ok(None)
    }
}

/// Checks the header fields that the batch's checksum does not cover: the base offset and the leader epoch.
fn check_header(header: &Header, segment: &SegmentFile, next: Offset) -> std::result::Result<(), BatchError> {
    let fits = header.last_offset_delta >= 0 && header.last_offset() - segment.base <= i32::MAX.into();
    if header.base_offset < next || !fits {
        Err(BatchError::Invalid("the batch's offsets are out of place"))
    } else if header.leader_epoch.0 > MAX_LEADER_EPOCH {
        Err(BatchError::Invalid(
            "the batch's leader epoch is too high to be true",
        ))
    } else {
        Ok(())
    }
}

/// Skips a valid message of format 0 or 1, and returns the last offset in it. Returns `None` if the bytes are not such
/// a message.
fn skip_old_message(reader: &mut SegmentReader<'_>, segment: &SegmentFile) -> Result<Option<Offset>> {
    let byte = reader.byte;
    let path = &segment.path;
    let (words, _) = reader.bytes(byte, OLD_HEADER_BYTES).at("read", path)?.as_chunks();
    let [high, low, length, checksum] = std::array::from_fn(|index| u32::from_be_bytes(words[index]));
    let from = byte + OLD_HEADER_BYTES as u64;
    let len = (length as usize).saturating_sub(size_of_val(&checksum));
    if !(1..=MAX_OLD_MESSAGE_BYTES).contains(&len)
        || from + len as u64 > segment.size_bytes
        || crc32fast::hash(reader.bytes(from, len).at("read", path)?) != checksum
    {
        return Ok(None);
    }
    reader.byte = from + len as u64;
    Ok(Some(Offset(i64::from(high) << 32 | i64::from(low))))
}
