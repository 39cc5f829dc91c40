//! Copies one partition into a backup, up to the cut.
//!
//! The copy continues from the partition's newest segment list, which an earlier backup or an interrupted one has left.
//! It starts over if the log no longer has that list's last batch, or if compaction has removed any record since then.
//! The removed record may be a tombstone or a marker that the old segments still need.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;

use super::cut::{CLEANUP_PAUSE, CutPartition, pause_cleanup};
use super::manifest::{BackedUpPartition, ListId, ListedSegment, SegmentList, digest, partition_dir};
use super::paused_logs::PausedLogs;
use super::requests::{Retries, find_leader};
use super::{BackupError, Repository, Result, now_ms};
use crate::broker::api::backup::LogState;
use crate::client::{Cluster, check};
use crate::protocol::batch::{Header, batches};
use crate::protocol::ids::{BrokerId, LeaderEpoch, Offset, TopicIdPartition};
use crate::protocol::wire::{ErrorCode, FetchPartition, FetchRequest, FetchTopic};
use crate::storage::remote::{CHUNK_BYTES, IndexBuilder, ObjectId, ObjectKind, RemoteSegment, is_unreadable};

/// A segment ends with the batch that takes it to this size.
const SEGMENT_BYTES: usize = 16 << 20;
const FETCH_BYTES: i32 = 4 << 20;
const FETCH_WAIT_MS: i32 = 500;
/// How often a long copy stores its list, from which an interrupted backup resumes.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

/// The list that a full backup has written for each partition at one of its earlier cuts.
pub(super) type OwnLists = BTreeMap<TopicIdPartition, ListId>;

/// What all copies of one backup share.
pub(super) struct CopyContext<'a> {
    pub repository: &'a Repository,
    pub paused_logs: &'a PausedLogs,
    pub progress: &'a ProgressBar,
    /// In a full backup, the only lists that it may continue from.
    pub own_lists: Option<&'a OwnLists>,
}

/// The state of one partition's copy.
pub(super) struct PartitionCopy<'a> {
    context: &'a CopyContext<'a>,
    cut: &'a CutPartition,
    leader: BrokerId,
    dir: String,
    /// The size of each object that the directory had at the start, by name.
    stored: BTreeMap<String, u64>,
    /// The directory's newest list.
    newest_list: Option<ListId>,
    /// Whether that list holds exactly `segments`.
    is_saved: bool,
    saved_at: Instant,
    /// The log start offset.
    start: Offset,
    segments: Vec<ListedSegment>,
    /// Whether some of `segments` were read for an earlier cut.
    has_old_segments: bool,
    /// Whether compaction has removed records from the batches that were read for this cut.
    has_gaps: bool,
    /// The offset up to which the progress bar has counted.
    counted_below: Offset,
    pub uploaded_bytes: u64,
}

/// How reading up to the cut has ended.
#[derive(PartialEq)]
enum Reading {
    Complete,
    MustStartOver,
}

impl<'a> PartitionCopy<'a> {
    pub fn new(context: &'a CopyContext<'a>, cut: &'a CutPartition) -> Self {
        Self {
            context,
            cut,
            leader: cut.leader,
            dir: partition_dir(cut.key),
            stored: BTreeMap::new(),
            newest_list: None,
            is_saved: false,
            saved_at: Instant::now(),
            start: cut.log.start,
            segments: Vec::new(),
            has_old_segments: false,
            has_gaps: false,
            counted_below: cut.log.start,
            uploaded_bytes: 0,
        }
    }

    /// Copies the partition, follows it to new leaders, and lets its cleanup resume.
    pub fn run(&mut self, cluster: &mut Cluster) -> Result<BackedUpPartition> {
        if self.start < self.cut.log.end {
            self.load_old_segments()?;
            if self.context.own_lists.is_some() {
                // The directory's other objects may be damaged.
                self.stored.clear();
            }
            let mut is_retry = false;
            Retries::run(cluster, |cluster, retries| {
                if std::mem::replace(&mut is_retry, true) {
                    self.follow_leader(cluster)?;
                }
                self.attempt(cluster, retries)
            })?;
        }
        let list = if self.segments.is_empty() {
            None
        } else {
            self.save_list()?
        };
        if self.start > self.cut.log.start {
            // The list is saved first, so that the next cut can continue from it.
            let what = format!("had its records before offset {} deleted", self.start);
            return Err(self.outdated(&what));
        }
        Ok(BackedUpPartition {
            start: self.start,
            end: self.cut.log.end,
            size_bytes: self
                .segments
                .iter()
                .map(|listed| listed.segment.extent.size_bytes)
                .sum(),
            list,
        })
    }

    /// Adopts the segments of the newest list, as far as their objects exist.
    fn load_old_segments(&mut self) -> Result<()> {
        let objects = self.context.repository.objects_in(&self.dir)?;
        self.newest_list = objects
            .iter()
            .filter_map(|object| ListId::parse(&object.name))
            .max();
        let own_lists = self.context.own_lists;
        if own_lists.is_some_and(|own| {
            own.get(&self.cut.key)
                .is_none_or(|id| Some(*id) != self.newest_list)
        }) {
            return Ok(());
        }
        self.stored = (objects.into_iter())
            .map(|object| (object.name, object.size_bytes))
            .collect();
        let list = match self
            .newest_list
            .map(|id| self.context.repository.list(&self.dir, id))
        {
            // Segments that were read for a later cut may lack values that were current at this one.
            Some(Ok(list)) if list.cut_end <= self.cut.log.end => list.segments,
            Some(Err(error)) if !is_unreadable(&error) => return Err(error.into()),
            _ => return Ok(()),
        };
        let intact = list.iter().take_while(|listed| self.is_stored(&listed.segment));
        self.segments = intact.copied().collect();
        self.is_saved = self.segments.len() == list.len();
        self.has_old_segments = true;
        Ok(())
    }

    fn is_stored(&self, segment: &RemoteSegment) -> bool {
        let size_of = |kind| self.stored.get(&segment.object(kind).to_string());
        size_of(ObjectKind::Log) == Some(&segment.extent.size_bytes) && size_of(ObjectKind::Index).is_some()
    }

    fn follow_leader(&mut self, cluster: &mut Cluster) -> Result<()> {
        self.leader = match find_leader(cluster, &self.cut.topic, self.cut.key) {
            Err(error) if error.code() == Some(ErrorCode::UNKNOWN_TOPIC_ID) => {
                return Err(self.outdated("was deleted"));
            }
            found => found?,
        };
        Ok(())
    }

    fn attempt(&mut self, cluster: &mut Cluster, retries: &mut Retries) -> Result<()> {
        let at_cut = self.cut.log;
        let log = self.pause_cleanup(cluster, CLEANUP_PAUSE)?;
        if log.end < at_cut.end {
            return Err(self.outdated("lost records to a change of leader"));
        }
        // Records that the log has lost since the cut do not matter if they have been copied already.
        self.raise_start(self.start);
        if (self.segments.last()).is_none_or(|last| last.segment.extent.end <= log.start) {
            self.raise_start(log.start.min(at_cut.end));
        }
        while self.read_to_cut(cluster, &log, retries)? == Reading::MustStartOver {
            self.forget_segments();
            self.raise_start(log.start.min(at_cut.end));
        }
        self.advance_progress(at_cut.end, retries);
        let last_epoch = self.segments.last().map(|last| last.segment.last_epoch);
        if log.leader_epoch != at_cut.leader_epoch
            && last_epoch.is_some_and(|epoch| epoch != at_cut.last_epoch)
        {
            return Err(self.outdated("lost records to a change of leader"));
        }
        self.context.paused_logs.remove(self.cut.key);
        let resumed = self.pause_cleanup(cluster, Duration::ZERO);
        if self.has_gaps {
            self.check_not_compacted(&resumed?)?;
        }
        Ok(())
    }

    /// Drops the segments that lie before the log's new start.
    fn raise_start(&mut self, start: Offset) {
        self.start = self.start.max(start);
        let expired = (self.segments).partition_point(|listed| listed.segment.extent.end <= self.start);
        self.segments.drain(..expired);
        self.is_saved &= expired == 0;
        if (self.segments.first()).is_none_or(|first| first.segment.extent.base > self.start) {
            self.forget_segments();
        }
    }

    fn forget_segments(&mut self) {
        self.segments.clear();
        self.is_saved = false;
        self.has_old_segments = false;
        self.has_gaps = false;
    }

    /// Reads from the end of `segments` up to the cut, from the leader whose state is `log`.
    fn read_to_cut(
        &mut self,
        cluster: &mut Cluster,
        log: &LogState,
        retries: &mut Retries,
    ) -> Result<Reading> {
        let end = self.cut.log.end;
        // The last batch that is stored is read once more, to see whether the log still has it.
        let mut to_compare = self.segments.last().copied();
        let mut next = to_compare.map_or(self.start, |last| last.segment.extent.end);
        let mut unsaved = Vec::new();
        while to_compare.is_some() || next < end {
            let offset = next + -i64::from(to_compare.is_some());
            let fetched = self.fetch(cluster, offset, log.leader_epoch)?;
            for batch in batches(&fetched) {
                let (header, batch) = batch.map_err(|error| self.invalid_batch(error))?;
                match to_compare.take() {
                    Some(last) if last.ends_with(&header) => continue,
                    Some(_) => return Ok(Reading::MustStartOver),
                    None if next >= end => break,
                    None => {}
                }
                if has_gap(&header) {
                    if self.has_old_segments {
                        return Ok(Reading::MustStartOver);
                    }
                    self.check_not_compacted(log)?;
                    self.has_gaps = true;
                }
                let is_first = self.segments.is_empty() && unsaved.is_empty();
                let is_in_order = (is_first || header.base_offset == next) && header.next_offset() > next;
                if !is_in_order || header.next_offset() > end {
                    return Err(self.outdated("was compacted or truncated"));
                }
                if unsaved.is_empty() {
                    // A buffer that grew by doubling would take several times a segment's memory.
                    unsaved.reserve(SEGMENT_BYTES + FETCH_BYTES as usize);
                }
                unsaved.extend_from_slice(batch);
                next = header.next_offset();
                if unsaved.len() >= SEGMENT_BYTES || next == end {
                    self.add_segment(std::mem::take(&mut unsaved), header.crc)?;
                    self.save_list_if_due(cluster)?;
                }
            }
            self.advance_progress(next, retries);
        }
        Ok(Reading::Complete)
    }

    /// Returns at least one whole batch from `offset` on. It waits for a batch that is not committed yet, or that the
    /// broker must first download.
    fn fetch(&self, cluster: &mut Cluster, offset: Offset, leader_epoch: LeaderEpoch) -> Result<Vec<u8>> {
        let partition = FetchPartition {
            partition: self.cut.key.index.0,
            current_leader_epoch: leader_epoch,
            fetch_offset: offset,
            partition_max_bytes: FETCH_BYTES,
            ..Default::default()
        };
        let request = FetchRequest {
            max_wait_ms: FETCH_WAIT_MS,
            min_bytes: 1,
            topics: vec![FetchTopic {
                topic: self.cut.topic.to_string(),
                topic_id: self.cut.key.topic_id,
                partitions: vec![partition],
            }],
            ..Default::default()
        };
        let action = || format!("read {} at offset {offset}", self.cut.name());
        let mut deadline = Instant::now() + cluster.options().retry_timeout;
        loop {
            let broker = cluster.broker(self.leader)?;
            let response = broker.call(&request)?;
            broker.throttle(response.throttle_time_ms);
            deadline += broker.throttled_for();
            check(response.error_code, None, action)?;
            if let Some(found) = response
                .responses
                .first()
                .and_then(|topic| topic.partitions.first())
            {
                let code = match found.error_code {
                    // The log start has moved. The next attempt finds out how far.
                    ErrorCode::OFFSET_OUT_OF_RANGE => ErrorCode::OFFSET_NOT_AVAILABLE,
                    code => code,
                };
                check(code, None, action)?;
                let records = found.records.in_frame(broker.frame());
                if batches(records).next().is_some() {
                    return Ok(records.to_vec());
                }
            }
            if Instant::now() >= deadline {
                let reason = "the broker sends no records, as it does while too few replicas have them";
                check(ErrorCode::REQUEST_TIMED_OUT, Some(reason), action)?;
            }
        }
    }

    /// Checks whole batches, and uploads them as a segment unless the store has that segment already.
    fn add_segment(&mut self, bytes: Vec<u8>, last_batch_crc: u32) -> Result<()> {
        let id = ObjectId {
            random: digest(&bytes),
            ..ObjectId::default()
        };
        let mut builder = IndexBuilder::new(id, CHUNK_BYTES);
        builder.add(&bytes).map_err(|error| self.invalid_batch(error))?;
        // The index lists no aborted transactions, because a restored log finds them again from the markers.
        let (segment, index) = builder.finish(Vec::new(), now_ms()).expect("a batch was added");
        if !self.is_stored(&segment) {
            let name_of = |kind| segment.object(kind).in_dir(&self.dir);
            self.context.repository.put(&name_of(ObjectKind::Log), bytes)?;
            self.context
                .repository
                .put(&name_of(ObjectKind::Index), index.encode())?;
            self.uploaded_bytes += segment.extent.size_bytes;
        }
        self.segments.push(ListedSegment {
            segment,
            last_batch_crc,
        });
        self.is_saved = false;
        Ok(())
    }

    fn save_list_if_due(&mut self, cluster: &mut Cluster) -> Result<()> {
        if self.saved_at.elapsed() >= SAVE_INTERVAL {
            if self.has_gaps {
                self.check_not_compacted(&self.pause_cleanup(cluster, CLEANUP_PAUSE)?)?;
            }
            self.save_list()?;
        }
        Ok(())
    }

    /// Makes the directory's newest list hold `segments`, and returns its id.
    fn save_list(&mut self) -> Result<Option<ListId>> {
        if !self.is_saved {
            let list = SegmentList {
                cut_end: self.cut.log.end,
                segments: self.segments.clone(),
            };
            let sequence = self.newest_list.map_or(1, |id| id.sequence.saturating_add(1));
            self.newest_list = Some(self.context.repository.put_list(&self.dir, sequence, &list)?);
            self.is_saved = true;
            self.saved_at = Instant::now();
        }
        Ok(self.newest_list)
    }

    fn pause_cleanup(&self, cluster: &mut Cluster, duration: Duration) -> Result<LogState> {
        let log = pause_cleanup(cluster, self.leader, vec![self.cut.key], duration)?[0];
        check(log.error_code, None, || format!("read {}", self.cut.name()))?;
        Ok(log)
    }

    /// Fails unless `log` is the log of the cut, and has not been compacted since. Another replica may have been.
    fn check_not_compacted(&self, log: &LogState) -> Result<()> {
        if log.compaction_stamp == self.cut.log.compaction_stamp {
            Ok(())
        } else {
            Err(self.outdated("was compacted, or changed its leader"))
        }
    }

    fn advance_progress(&mut self, offset: Offset, retries: &mut Retries) {
        if offset > self.counted_below {
            self.context.progress.inc((offset - self.counted_below) as u64);
            self.counted_below = offset;
            retries.note_progress();
        }
    }

    fn outdated(&self, what: &str) -> BackupError {
        BackupError::CutOutdated(format!("{} {what}", self.cut.name()))
    }

    fn invalid_batch(&self, reason: impl std::fmt::Display) -> BackupError {
        let name = self.cut.name();
        BackupError::Refused(format!(
            "broker {} sent an invalid batch of {name}: {reason}",
            self.leader
        ))
    }
}

/// Returns whether some of a batch's offsets have no record.
fn has_gap(header: &Header) -> bool {
    i64::from(header.record_count) != header.next_offset() - header.base_offset
}
