//! Reads the batches of one of Kafka's logs, as Kafka would find them after its own recovery.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::source::list;
use super::{ImportError, Report, Result, damaged};
use crate::protocol::batch::{BatchError, Header, Inflater, Record, RecordIter};
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::runtime::env::At;
use crate::storage::log::parse_segment_name;
use crate::tools::inspect::{SegmentFile, SegmentReader};

const MAX_DECOMPRESSED_BYTES: usize = 256 << 20;
/// No checksum covers a leader epoch, and one this high would leave no room for more.
const MAX_LEADER_EPOCH: i32 = 1 << 30;
/// In formats 0 and 1, a message opens with its offset, its length and a CRC-32 of the rest.
const OLD_HEAD_BYTES: usize = 16;
const MAX_OLD_MESSAGE_BYTES: usize = 128 << 20;
const ZEROS: BatchError = BatchError::Invalid("there are zeros where a batch should start");

#[derive(Clone)]
pub struct KafkaLog {
    pub dir: PathBuf,
    /// Records below this have been deleted.
    pub start: Offset,
    /// How far Kafka knew it to be on the disk.
    synced_below: Option<Offset>,
    /// Kafka had synced everything when it stopped.
    pub is_clean: bool,
    segments: Vec<SegmentFile>,
}

pub enum Item<'a> {
    /// A segment starts at this offset. Its first batch may start later.
    Segment(Offset),
    Batch(Header, &'a [u8]),
}

fn is_swap(segment: &SegmentFile) -> bool {
    segment.path.extension().is_some_and(|extension| extension == "swap")
}

impl KafkaLog {
    /// Compaction writes `.cleaned` files, renames them all to `.swap`, and only then removes the old segments.
    pub fn open(dir: PathBuf, start: Offset, synced_below: Option<Offset>, is_clean: bool) -> Result<Self> {
        let entries = list(&dir)?;
        let files = || entries.iter().filter_map(|(name, path)| Some((parse_segment_name(name)?, path)));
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
        Ok(Self { dir, start, synced_below, is_clean, segments: segments.into_values().collect() })
    }

    pub fn size_bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.size_bytes).sum()
    }

    /// The last leader epoch and the end of what is sound, unless that is nothing or synced data is damaged.
    pub fn reach(&self) -> Option<(LeaderEpoch, Offset)> {
        let is_synced = |segment: &SegmentFile| self.synced_below.is_none_or(|synced| segment.base < synced);
        let first = self.segments.iter().rposition(|it| it.size_bytes > 0 && is_synced(it)).unwrap_or(0);
        let tail = Self { segments: self.segments[first..].to_vec(), ..self.clone() };
        let mut reach = None;
        let read = tail.read(&mut Report::default(), |item| {
            if let Item::Batch(header, _) = item {
                reach = Some((header.leader_epoch, header.next_offset()));
            }
            Ok(())
        });
        read.ok().and(reach)
    }

    /// Visits the batches that end after the start, in order and with sound checksums. There may be gaps.
    pub fn read(&self, report: &mut Report, mut visit: impl FnMut(Item<'_>) -> Result<()>) -> Result<()> {
        let mut next = Offset(0);
        let mut follows_swap = false;
        for (place, segment) in self.segments.iter().enumerate() {
            let later = &self.segments[place + 1..];
            let is_deleted = !is_swap(segment) && later.first().is_some_and(|after| after.base <= self.start);
            if is_deleted || follows_swap && segment.base < next {
                report.advance(segment.size_bytes);
                continue;
            } else if segment.base < next {
                return Err(damaged(
                    &segment.path,
                    format!("the segment before it runs up to offset {next}"),
                ));
            }
            (next, follows_swap) = (segment.base, is_swap(segment));
            visit(Item::Segment(segment.base))?;
            let Some((byte, fault)) = self.read_segment(segment, &mut next, report, &mut visit)? else {
                continue;
            };
            let is_torn =
                !self.is_clean && self.synced_below.map_or(later.is_empty(), |synced| next >= synced);
            if !is_torn {
                return Err(damaged(&segment.path, format!("at byte {byte}, offset {next}, {fault}")));
            }
            let lost_bytes = segment.size_bytes - byte + later.iter().map(|it| it.size_bytes).sum::<u64>();
            let subject = format!("{lost_bytes} bytes of {} from offset {next}", self.dir.display());
            let problem = match fault {
                ZEROS => "left out a tail that opens with zeros, from preallocate=true or a power cut",
                _ => "left out a torn tail, which Kafka had not synced when it died",
            };
            report.warn(problem, subject);
            return Ok(());
        }
        match self.synced_below.filter(|synced| self.is_clean && next.max(self.start) < *synced) {
            Some(synced) => {
                Err(damaged(&self.dir, format!("it ends at offset {next}, but Kafka wrote up to {synced}")))
            }
            None => Ok(()),
        }
    }

    /// Gives the first byte that starts no sound batch, and why it does not.
    fn read_segment(
        &self,
        segment: &SegmentFile,
        next: &mut Offset,
        report: &Report,
        visit: &mut impl FnMut(Item<'_>) -> Result<()>,
    ) -> Result<Option<(u64, BatchError)>> {
        let mut reader = SegmentReader::open(segment).at("open", &segment.path)?;
        while reader.byte < segment.size_bytes {
            let byte = reader.byte;
            match reader.read_sound().at("read", &segment.path)? {
                Ok((header, batch)) => {
                    if let Err(fault) = check_place(&header, segment, *next) {
                        return Ok(Some((byte, fault)));
                    }
                    *next = header.next_offset();
                    if *next > self.start {
                        visit(Item::Batch(header, batch))?;
                    }
                }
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
                        let head = reader.bytes(byte, OLD_HEAD_BYTES).at("read", &segment.path)?;
                        let is_blank = head == [0; OLD_HEAD_BYTES];
                        return Ok(Some((
                            byte,
                            if is_blank { ZEROS } else { BatchError::Invalid("no batch starts here") },
                        )));
                    }
                },
                Err(fault) => return Ok(Some((byte, fault))),
            }
            report.advance(reader.byte - byte);
        }
        Ok(None)
    }
}

fn check_place(header: &Header, segment: &SegmentFile, next: Offset) -> std::result::Result<(), BatchError> {
    let fits = header.last_offset_delta >= 0 && header.last_offset() - segment.base <= i32::MAX.into();
    if header.base_offset < next || !fits {
        Err(BatchError::Invalid("the batch's offsets are out of place"))
    } else if header.leader_epoch.0 > MAX_LEADER_EPOCH {
        Err(BatchError::Invalid("the batch's leader epoch is too high to be true"))
    } else {
        Ok(())
    }
}

/// Passes over a sound message of format 0 or 1, and gives the last offset in it.
fn skip_old_message(reader: &mut SegmentReader<'_>, segment: &SegmentFile) -> Result<Option<Offset>> {
    let byte = reader.byte;
    let path = &segment.path;
    let (words, _) = reader.bytes(byte, OLD_HEAD_BYTES).at("read", path)?.as_chunks();
    let [high, low, length, checksum] = std::array::from_fn(|place| u32::from_be_bytes(words[place]));
    let from = byte + OLD_HEAD_BYTES as u64;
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

/// Opens the batches of a log whose records Kafka itself wrote.
pub struct Unpacker<'a> {
    path: &'a Path,
    inflater: Inflater,
}

impl<'a> Unpacker<'a> {
    pub fn new(path: &'a Path) -> Self {
        Self { path, inflater: Inflater::new(MAX_DECOMPRESSED_BYTES) }
    }

    /// Visits each record with its offset. A control batch has none.
    pub fn each_record<E: std::fmt::Display>(
        &mut self,
        header: &Header,
        batch: &[u8],
        mut visit: impl FnMut(Offset, Record<'_>) -> std::result::Result<(), E>,
    ) -> Result<()> {
        let path = self.path;
        let unreadable = |offset: Offset, reason: &dyn std::fmt::Display| {
            ImportError::Refused(format!(
                "cannot read the record at offset {offset} of {}: {reason}",
                path.display()
            ))
        };
        let records =
            self.inflater.records(header, batch).map_err(|error| unreadable(header.base_offset, &error))?;
        for record in RecordIter::new(header, records).take_while(|_| !header.is_control()) {
            let record = record.map_err(|error| unreadable(header.base_offset, &error))?;
            let offset = header.base_offset + record.offset_delta.into();
            visit(offset, record).map_err(|error| unreadable(offset, &error))?;
        }
        Ok(())
    }
}
