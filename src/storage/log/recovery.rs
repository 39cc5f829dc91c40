//! Recovers a log from its files. It trusts the checkpoint, verifies the batches after it, and truncates a torn write
//! at the log's end.
//!
//! The sync mark ([`SYNC_MARK_FILE`]) records how far the log was synced. A bad batch beyond it is the normal result of
//! a crash. A bad batch before the mark is damage: the log then refuses to open, and its segments stay as they are. The
//! same happens if the log lacks records that the shard's `Inventory` lists, or if its leader epoch falls.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use super::checkpoint::*;
use super::directory::LogDir;
use super::durability::{SYNC_MARK_FILE, SYNC_MARK_MAGIC};
use super::file_sizes::FileSizes;
use super::scan::Scan;
use super::segment::*;
use super::share_file::{RecoveredShareState, recover_share_state};
use super::{InventoryEntry, LogError, Position, Storage, recorded_sync, replace};
use crate::config::TopicSettings;
use crate::protocol::batch::{Header, MAX_MARKER_BYTES, Marker};
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::runtime::env::{At, DirEntry, Disk, File, Open, sync_dir};
use crate::storage::epochs::LeaderEpochs;
use crate::storage::journal::LogId;
use crate::storage::producers::Producers;
use crate::storage::stored::decode_checksummed;

/// How much of a segment is read at a time.
const WINDOW_BYTES: usize = 256 << 10;
/// The start of the `reason` in the [`LogError::Damaged`] for a batch whose leader epoch is lower than that of the
/// batch before it.
const FALLING_EPOCH: &str = "the leader epoch falls to";

/// The state of a log while it is being recovered.
struct Recovery<'a, D: Disk> {
    storage: &'a Storage<D>,
    dir: &'a Path,
    settings: TopicSettings,
    /// The files of the segments that are not yet in `segments`, by base offset.
    unread: BTreeMap<Offset, FileSizes>,
    segments: Vec<Rc<Segment<D>>>,
    producers: Producers,
    epochs: LeaderEpochs,
    /// The end of the batches recovered so far.
    end: Position,
    rebuilt_index: bool,
}

/// The state of a log as recovery has found it.
pub(super) struct Recovered<D: Disk> {
    /// The segments in order. There is at least one.
    pub segments: Vec<Rc<Segment<D>>>,
    pub producers: Producers,
    pub epochs: LeaderEpochs,
    /// The content of the leader epochs file, if it is readable.
    pub stored_epochs: Option<LeaderEpochs>,
    pub cleanup: CleanupState,
    pub end: Position,
    /// How far the sync mark or the checkpoint shows the log to be synced.
    pub synced: Position,
    /// The position up to which the checkpoint was used.
    pub checkpointed: Position,
    /// Whether the directory was missing or empty.
    pub is_new: bool,
    /// Whether an index or the leader epochs file is out of date on the disk, so that a new checkpoint is needed.
    pub rebuilt_index: bool,
    pub share: Option<RecoveredShareState>,
}

/// Recovers the log in `dir`, or creates an empty one. Fails if records that had been synced are damaged or lost.
pub(super) async fn recover<D: Disk>(
    storage: &Storage<D>,
    dir: &Path,
    id: LogId,
    settings: TopicSettings,
) -> Result<Recovered<D>, LogError> {
    let listed = storage.inventory.get(id.key());
    // At the first opening in this run (incarnation 0), no batch can have a later leader epoch than the inventory's
    // `opened_in`. A log that is opened again, as after a truncation, may since have copied batches of later epochs.
    let current_epoch = listed
        .filter(|_| id.incarnation == 0)
        .map(|entry| entry.opened_in);
    let first_segment = listed.map(|entry| entry.first_segment);
    let listed = listed.unwrap_or_default();
    let mut found = LogDir::new(dir, storage.dirs.read::<D>(dir).await)?;
    check_directory_survives(storage, &found, id, listed.end).await?;
    storage
        .files
        .with_descriptor(found.create_or_claim::<D>(id.topic_id, Offset(0)))
        .await?;
    let is_new = found.entries().is_empty();
    let mark = load(storage, &found, SYNC_MARK_FILE, |bytes| {
        decode_checksummed::<Position>(SYNC_MARK_MAGIC, bytes).ok()
    })
    .await?;
    let stored_epochs = load(storage, &found, EPOCHS_FILE, |bytes| {
        LeaderEpochs::parse(str::from_utf8(bytes).ok()?)
    })
    .await?;
    let checkpoint = load(storage, &found, CHECKPOINT_FILE, parse_checkpoint).await?;
    let checkpoint_end = checkpoint.as_ref().map(|checkpoint| checkpoint.end);
    let synced = mark.max(checkpoint_end).unwrap_or_default();
    // The journal's replay may have moved the sync mark beyond the end that the inventory lists. Raise that end before
    // any check, so that the replayed offsets are not given out again if the log turns out to be damaged.
    storage
        .inventory
        .update(id.key(), |entry| entry.raise_end(synced.offset));
    if storage
        .files
        .with_descriptor(replace::finish_interrupted::<D>(
            dir,
            found.entries(),
            checkpoint.as_ref(),
        ))
        .await?
    {
        found = LogDir::read::<D>(dir).await?;
    }
    let mut recovery = Recovery::new(storage, dir, settings, found.entries());
    recovery.check_first_segment(checkpoint.as_ref(), first_segment)?;
    let mut cleanup = checkpoint
        .as_ref()
        .map(|checkpoint| checkpoint.cleanup.clone())
        .unwrap_or_default();
    cleanup.start = cleanup.start.max(listed.start);
    // A checkpoint is replaced atomically, so an unreadable one still proves that there was a sync, but not how far it
    // went.
    let all_may_be_synced = mark.is_none() && checkpoint.is_none() && has_file(&found, CHECKPOINT_FILE);
    let epochs = checkpoint
        .as_ref()
        .and_then(|checkpoint| checkpoint.leader_epochs().or_else(|| stored_epochs.clone()));
    let resumable = checkpoint.filter(|checkpoint| recovery.can_resume(checkpoint));
    if let (Some(checkpoint), Some(epochs)) = (resumable, epochs) {
        // If the leader epochs file differs, a new checkpoint rewrites it, for the sake of Kafka's tools.
        recovery.rebuilt_index |= stored_epochs.clone().unwrap_or_default() != epochs;
        recovery.resume(checkpoint, epochs).await?;
    }
    let checkpointed = recovery.end;
    let must_reach = Position {
        offset: synced.offset.max(listed.end),
        ..synced
    };
    recovery.check_tail(must_reach, all_may_be_synced).await?;
    recovery.check_last_epoch(&listed, current_epoch)?;
    cleanup.start = cleanup.start.min(recovery.end.offset);
    let share = recover_share_state(storage, &found, id, listed.share_version).await?;

    let Recovery {
        segments,
        producers,
        epochs,
        end,
        rebuilt_index,
        ..
    } = recovery;
    Ok(Recovered {
        segments,
        producers,
        epochs,
        stored_epochs,
        cleanup,
        end,
        synced,
        checkpointed,
        is_new,
        rebuilt_index,
        share,
    })
}

/// Fails if the inventory says that the log was synced up to `listed_end`, but `dir` is missing, has no segments or
/// belongs to another topic.
async fn check_directory_survives<D: Disk>(
    storage: &Storage<D>,
    dir: &LogDir<'_>,
    id: LogId,
    listed_end: Offset,
) -> Result<(), LogError> {
    if listed_end > Offset(0)
        && let Some(fault) = storage
            .files
            .with_descriptor(dir.find_mismatch::<D>(id.topic_id))
            .await?
    {
        let mark = dir.file::<D>(SYNC_MARK_FILE).await?;
        storage
            .inventory
            .update(id.key(), |entry| entry.raise_end(recorded_sync(&mark).offset));
        return Err(lost(
            dir.path,
            format!("it held offsets below {listed_end}, but {fault}"),
        ));
    }
    Ok(())
}

/// Returns whether the directory has a non-empty file of this name.
fn has_file(dir: &LogDir<'_>, name: &str) -> bool {
    dir.entries()
        .iter()
        .any(|entry| entry.name == name && entry.size_bytes > Some(0))
}

/// Parses one of the log's small files. A missing or damaged one yields `None`, because recovery can do without it by
/// reading the segments.
async fn load<D: Disk, T>(
    storage: &Storage<D>,
    dir: &LogDir<'_>,
    name: &str,
    parse: impl Fn(&[u8]) -> Option<T>,
) -> Result<Option<T>, LogError> {
    if !has_file(dir, name) {
        return Ok(None);
    }
    let parsed = parse(&storage.files.with_descriptor(dir.file::<D>(name)).await?);
    if parsed.is_none() {
        tracing::warn!("{} is damaged, so it is ignored", dir.path.join(name).display());
    }
    Ok(parsed)
}

fn parse_checkpoint(bytes: &[u8]) -> Option<Checkpoint> {
    decode_checksummed::<Checkpoint>(CHECKPOINT_MAGIC, bytes)
        .ok()
        .filter(Checkpoint::is_consistent)
}

fn lost(dir: &Path, reason: String) -> LogError {
    LogError::Lost {
        dir: dir.to_owned(),
        reason,
    }
}

impl<'a, D: Disk> Recovery<'a, D> {
    fn new(storage: &'a Storage<D>, dir: &'a Path, settings: TopicSettings, entries: &[DirEntry]) -> Self {
        let mut unread = BTreeMap::<_, FileSizes>::new();
        for entry in entries {
            match parse_segment_name(&entry.name) {
                Some((base, LOG)) => unread.entry(base).or_default().log = entry.size_bytes,
                Some((base, OFFSET_INDEX)) => unread.entry(base).or_default().offsets = entry.size_bytes,
                Some((base, TIME_INDEX)) => unread.entry(base).or_default().times = entry.size_bytes,
                Some((base, ABORT_INDEX)) => unread.entry(base).or_default().aborts = entry.size_bytes,
                _ => {}
            }
        }
        let producers = Producers::new(&storage.producer_budget, &[], &Default::default());
        Self {
            storage,
            dir,
            settings,
            unread,
            segments: Vec::new(),
            producers,
            epochs: LeaderEpochs::default(),
            end: Position::default(),
            rebuilt_index: false,
        }
    }

    fn damage(&self, base: Offset, position: u64, reason: impl ToString) -> LogError {
        LogError::Damaged {
            path: segment_path(self.dir, base, LOG),
            position,
            reason: reason.to_string(),
        }
    }

    /// Fails if the first segment that the checkpoint or the inventory (`listed`) names is missing. Without this check,
    /// a recovery that reads the log from its start would assume that retention had deleted the missing segments.
    fn check_first_segment(
        &self,
        checkpoint: Option<&Checkpoint>,
        listed: Option<Offset>,
    ) -> Result<(), LogError> {
        // A follower that has skipped to its leader's start offset has only an empty segment, which the inventory need
        // not list.
        let known = listed.filter(|_| self.unread.values().any(|sizes| sizes.log > Some(0)));
        let expected = checkpoint.map(|checkpoint| checkpoint.segments[0].base).or(known);
        let found = self
            .unread
            .iter()
            .find(|(_, sizes)| sizes.log.is_some())
            .map(|(&base, _)| base);
        match expected {
            Some(base) if found.is_none_or(|found| found > base) => {
                Err(self.damage(base, 0, "the file is missing"))
            }
            _ => Ok(()),
        }
    }

    /// Checks the last batch's leader epoch against the partition's `current` one, and the epoch at the inventory's end
    /// against the inventory.
    ///
    /// The first check is needed because an election that compares logs prefers the one with the latest epoch, and
    /// neither a checksum nor a later batch would reveal a corrupt epoch in the last batch. The second is needed
    /// because an old copy of the directory can be long enough, and yet hold records that a truncation has since
    /// replaced.
    fn check_last_epoch(
        &self,
        listed: &InventoryEntry,
        current: Option<LeaderEpoch>,
    ) -> Result<(), LogError> {
        let latest = self.epochs.latest();
        if current.is_some_and(|current| latest > current) {
            return Err(lost(
                self.dir,
                format!("its last batch claims leader epoch {latest}, which has not begun"),
            ));
        }
        let last = listed.end + -1;
        let expected = listed.last_epoch;
        let found = self.epochs.epoch_at(last);
        if last < self.segments[0].base || expected == LeaderEpoch::NONE || found == expected {
            return Ok(());
        }
        Err(lost(
            self.dir,
            format!("offset {last} was of leader epoch {expected}, and is now of {found}"),
        ))
    }

    /// Returns whether recovery can start from the checkpoint. It cannot if a segment with aborted transactions has
    /// lost an index, because only reading the log from its start shows where those transactions began.
    fn can_resume(&mut self, checkpoint: &Checkpoint) -> bool {
        let mut with_aborts = checkpoint
            .segments
            .iter()
            .filter(|summary| summary.abort_entries > 0);
        let lost = with_aborts.find(|summary| {
            self.unread
                .get(&summary.base)
                .is_some_and(|sizes| sizes.log.is_some() && !sizes.has_indexes_of(summary))
        });
        if let Some(summary) = lost {
            let path = segment_path(self.dir, summary.base, LOG);
            tracing::warn!(
                "an index of {} is lost, so the whole partition is read again",
                path.display()
            );
            self.rebuilt_index = true;
        }
        lost.is_none()
    }

    /// Takes the log's state up to the checkpoint's end from the checkpoint. Only the segments whose indexes are lost
    /// are read.
    async fn resume(&mut self, checkpoint: Checkpoint, epochs: LeaderEpochs) -> Result<(), LogError> {
        for summary in checkpoint.segments {
            let is_last = summary.base == checkpoint.end.segment;
            let sizes = self.unread.remove(&summary.base).unwrap_or_default();
            let size = sizes
                .log
                .ok_or_else(|| self.damage(summary.base, 0, "the file is missing"))?;
            if size < summary.size_bytes {
                return Err(self.damage(
                    summary.base,
                    size,
                    format!("{} bytes were synced", summary.size_bytes),
                ));
            }
            let segment = match self.segment_with_stored_indexes(summary, sizes).await? {
                Some(segment) => segment,
                None => self.segment_with_rebuilt_indexes(summary, sizes, is_last).await?,
            };
            self.segments.push(Rc::new(segment));
            if is_last {
                // The last segment may go on beyond the checkpoint, so `check_tail` must see it too.
                self.unread.insert(
                    summary.base,
                    FileSizes {
                        log: Some(size),
                        ..FileSizes::default()
                    },
                );
            }
        }
        self.producers = Producers::new(
            &self.storage.producer_budget,
            &checkpoint.producers,
            &checkpoint.transactions,
        );
        self.epochs = epochs;
        self.end = checkpoint.end;
        // The epochs may reach beyond the checkpoint's batches. In data format 1 they come from the leader epochs file,
        // which is replaced before the checkpoint and so may be newer after a crash.
        self.epochs.forget_from(self.end.offset);
        Ok(())
    }

    /// Returns the segment that `summary` describes, or `None` if its indexes must be rebuilt.
    async fn segment_with_stored_indexes(
        &self,
        summary: SegmentSummary,
        sizes: FileSizes,
    ) -> Result<Option<Segment<D>>, LogError> {
        if !sizes.has_indexes_of(&summary) {
            return Ok(None);
        }
        // Index entries beyond the checkpoint may describe batches that a crash has taken, so they are removed.
        for index in sizes
            .compare_indexes(&summary)
            .into_iter()
            .filter(|index| index.actual > Some(index.expected))
        {
            let path = segment_path(self.dir, summary.base, index.extension);
            let truncate = async {
                D::open(&path, Open::Existing)
                    .await?
                    .truncate(index.expected)
                    .await
            };
            self.storage
                .files
                .with_descriptor(truncate)
                .await
                .at("truncate", &path)?;
        }
        Ok(Some(Segment::stored(self.storage, self.dir, summary)))
    }

    /// Reads the segment as far as `summary` describes it, and returns it with new indexes.
    async fn segment_with_rebuilt_indexes(
        &mut self,
        summary: SegmentSummary,
        sizes: FileSizes,
        is_last: bool,
    ) -> Result<Segment<D>, LogError> {
        let segment = self.segment_without_indexes(summary.base, sizes).await?;
        tracing::warn!("rebuilding the indexes of {}", segment.file.path().display());
        segment.summary.update(|rebuilt| SegmentSummary {
            generation: summary.generation,
            ..rebuilt
        });
        let mut next = summary.base;
        let size_bytes = summary.size_bytes;
        index_batches(
            self.storage,
            &segment,
            &self.settings,
            size_bytes,
            &mut next,
            LeaderEpoch::NONE,
            |_, _| {},
        )
        .await?;
        if !is_last {
            segment.on_become_inactive();
        }
        self.rebuilt_index = true;
        Ok(segment)
    }

    /// Removes a segment's index files, and returns the segment ready to be read from its start.
    async fn segment_without_indexes(&self, base: Offset, sizes: FileSizes) -> Result<Segment<D>, LogError> {
        self.remove(base, FileSizes { log: None, ..sizes }).await?;
        Ok(Segment::new(self.storage, self.dir, base, Open::Existing))
    }

    /// Removes those files of a segment that have a size in `sizes`.
    async fn remove(&self, base: Offset, sizes: FileSizes) -> Result<(), LogError> {
        for (extension, size) in [
            (ABORT_INDEX, sizes.aborts),
            (OFFSET_INDEX, sizes.offsets),
            (TIME_INDEX, sizes.times),
            (LOG, sizes.log),
        ] {
            if size.is_some() {
                let path = segment_path(self.dir, base, extension);
                D::remove_file(&path).await.at("remove", &path)?;
            }
        }
        Ok(())
    }

    /// Verifies every batch after `self.end`, and truncates the log at the first bad one. Fails instead if that would
    /// remove anything before `synced`, or anything at all if `all_may_be_synced`. It also fails if the log ends before
    /// `synced`, or if a leader epoch falls.
    async fn check_tail(&mut self, synced: Position, all_may_be_synced: bool) -> Result<(), LogError> {
        let fault = self.read_until_fault().await?;
        // Bytes are compared as well as offsets. A corrupt batch may claim any number of offsets, and so make the log
        // seem to have reached `synced`.
        let is_before_mark = (self.end.segment, self.end.byte) < (synced.segment, synced.byte);
        let is_fault_in_synced_part = fault.is_some() && (all_may_be_synced || is_before_mark);
        // A torn write cannot make the epoch fall, so one of the two epochs is corrupt. If it is the earlier one, the
        // truncated log would seem to be from a later epoch than the other replicas, and would be elected over them.
        let has_corrupt_epoch =
            matches!(&fault, Some(LogError::Damaged { reason, .. }) if reason.starts_with(FALLING_EPOCH));
        if self.end.offset < synced.offset || is_fault_in_synced_part || has_corrupt_epoch {
            let short = format!(
                "the log ends at offset {}, but was synced up to {}",
                self.end.offset, synced.offset
            );
            return Err(fault.unwrap_or_else(|| self.damage(self.end.segment, self.end.byte, short)));
        }
        if self.segments.is_empty() {
            self.segments.push(Rc::new(Segment::new(
                self.storage,
                self.dir,
                Offset(0),
                Open::Create,
            )));
        }
        if let Some(fault) = &fault {
            tracing::warn!(
                "cutting a tail that was never synced, at offset {}: {fault}",
                self.end.offset
            );
        }
        if fault.is_some() || !self.unread.is_empty() {
            self.truncate_at_end().await?;
        }
        Ok(())
    }

    /// Reads the unread segments in order, and advances `self.end` over their valid batches. Returns the first bad
    /// batch or gap, at which it stops.
    async fn read_until_fault(&mut self) -> Result<Option<LogError>, LogError> {
        let mut fault = None;
        let has_no_checkpoint = self.segments.is_empty();
        let files: Vec<_> = self
            .unread
            .iter()
            .filter_map(|(&base, sizes)| Some((base, sizes.log?, *sizes)))
            .collect();
        for (base, size, sizes) in files {
            if self.segments.last().is_none_or(|last| last.base != base) {
                if self.segments.is_empty() {
                    // Retention may have removed earlier segments, so the log may start at any offset.
                    self.end.offset = base;
                } else if base < self.end.offset {
                    // Compaction has merged this segment into the previous one. With the checkpoint lost, only the
                    // overlap shows that.
                    self.remove(base, sizes).await?;
                    self.unread.remove(&base);
                    continue;
                } else if base > self.end.offset {
                    let reason = format!("the segment before it ends at offset {}", self.end.offset);
                    fault = Some(self.damage(base, 0, reason));
                    break;
                }
                self.segments.last().inspect(|last| last.on_become_inactive());
                self.segments
                    .push(Rc::new(self.segment_without_indexes(base, sizes).await?));
            }
            self.unread.remove(&base);
            match self.check_last_segment(size).await {
                Err(damage @ LogError::Damaged { .. }) => fault = Some(damage),
                other => other?,
            }
            if has_no_checkpoint {
                self.producers
                    .expire_by_timestamps(D::wall_ms() - self.storage.settings.producer_expiration_ms);
            }
            if fault.is_some() {
                break;
            }
        }
        Ok(fault)
    }

    /// Verifies the last segment from the part already known up to its file's `size`, and applies the batches to the
    /// producer state and the leader epochs.
    async fn check_last_segment(&mut self, size: u64) -> Result<(), LogError> {
        let Self {
            storage,
            segments,
            settings,
            producers,
            epochs,
            end,
            ..
        } = self;
        let segment = &segments[segments.len() - 1];
        let checked_bytes = segment.size_bytes();
        let now_ms = D::wall_ms();
        let last_epoch = epochs.latest();
        let replay = |header: &Header, marker| {
            producers
                .remember(header, marker, now_ms)
                .inspect(|aborted| segment.index_abort(*aborted));
            if header.leader_epoch != epochs.latest() {
                epochs.begin(header.leader_epoch, header.base_offset);
            }
        };
        let outcome = index_batches(
            storage,
            segment,
            settings,
            size,
            &mut end.offset,
            last_epoch,
            replay,
        )
        .await;
        end.segment = segment.base;
        end.byte = segment.size_bytes();
        if outcome.is_ok() && size > checked_bytes {
            // Truncating to the same size frees any space that was preallocated beyond the end when the process died.
            let file = storage.files.get(&segment.file).await?;
            file.truncate(size).await.at("truncate", segment.file.path())?;
        }
        outcome
    }

    /// Removes everything after `self.end`. The removal is synced, because it must be durable before those offsets are
    /// used again.
    async fn truncate_at_end(&mut self) -> Result<(), LogError> {
        for (&base, &sizes) in self.unread.iter().rev() {
            if base > self.end.segment || sizes.log.is_none() {
                self.remove(base, sizes).await?;
            }
        }
        let files = &self.storage.files;
        let last = &self.segments[self.segments.len() - 1].file;
        let file = files.get(last).await?;
        file.truncate(self.end.byte).await.at("truncate", last.path())?;
        file.sync().await.at("sync", last.path())?;
        drop(file);
        Ok(files.with_descriptor(sync_dir::<D>(self.dir)).await?)
    }
}

/// Verifies and indexes a segment's batches, from the size that it has counted so far up to byte `end`. `next` is the
/// offset that the first of them must have, and is advanced past each valid batch. `last_epoch` is the leader epoch of
/// the batch before them.
async fn index_batches<D: Disk>(
    storage: &Storage<D>,
    segment: &Segment<D>,
    settings: &TopicSettings,
    end: u64,
    next: &mut Offset,
    mut last_epoch: LeaderEpoch,
    mut on_batch: impl FnMut(&Header, Option<Marker>),
) -> Result<(), LogError> {
    let mut scan = Scan::new(storage, segment, end, WINDOW_BYTES);
    let now_ms = D::wall_ms();
    while segment.size_bytes() < end {
        let position = segment.size_bytes();
        let header = scan.header(position).await?;
        scan.check_offset(position, &header, Some(*next))?;
        let mut control = (header.is_control() && header.size_bytes <= MAX_MARKER_BYTES).then(Vec::new);
        scan.verify(position, &header, control.as_mut()).await?;
        // No checksum covers the leader epoch, so the only check is that it never falls. This check comes last, so that
        // a torn batch is reported as torn whatever its epoch.
        if header.leader_epoch < std::mem::replace(&mut last_epoch, header.leader_epoch) {
            return Err(scan.damage(position, format!("{FALLING_EPOCH} {last_epoch}")));
        }
        segment.index_batch(&header, settings, now_ms);
        on_batch(
            &header,
            control.and_then(|batch| Marker::parse(&header, &batch[Header::LEN..])),
        );
        *next = header.next_offset();
        storage
            .recovered_bytes
            .update(|bytes| bytes + header.size_bytes as u64);
        if segment.has_index_page_to_write() {
            segment.write_indexes(storage).await?;
        }
    }
    Ok(())
}
