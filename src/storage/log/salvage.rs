//! Makes a log usable again once an operator has accepted that some of its records are lost.
//!
//! Empty filler batches, like those that compaction leaves, take the place of the lost ones. So no offset is given out
//! twice, and a consumer whose position is among the lost offsets moves on to the next record by itself.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;

use super::checkpoint::{CHECKPOINT_FILE, CHECKPOINT_MAGIC, Checkpoint, EPOCHS_FILE, MAX_CHECKPOINT_BYTES};
use super::durability::SYNC_MARK_FILE;
use super::replace::remove_if_present;
use super::scan::Scan;
use super::segment::*;
use super::share_file::salvage_share_state;
use super::verification::{VERIFY_WINDOW_BYTES, VerifyOutcome};
use super::{Log, LogError, Position, Storage, directory};
use crate::protocol::batch::{Header, Marker, filler};
use crate::protocol::ids::{LeaderEpoch, Offset, ProducerId, ProducerIdAndEpoch};
use crate::runtime::env::{At, Disk, File, Open, read_file, sync_dir, write_file};
use crate::storage::journal::LogId;
use crate::storage::stored::decode_checksummed;
use crate::storage::transactions::AbortedTxn;

/// The most offsets that one batch or one segment can cover.
const MAX_SPAN: i64 = i32::MAX as i64;
/// The most offsets that are filled at once. Filling them takes 64 segments, since one covers at most [`MAX_SPAN`].
pub const MAX_GAP: i64 = 64 * MAX_SPAN;
/// The extension of a salvaged segment until it takes the place of the damaged one.
const DRAFT: &str = "salvaged";

/// Returns the headers of empty batches that cover the offsets from `from` up to `to`.
pub fn fillers(from: Offset, to: Offset, epoch: LeaderEpoch) -> impl Iterator<Item = Header> {
    let firsts = (from.0..to.0).step_by(MAX_SPAN as usize).map(Offset);
    firsts.map(move |first| filler(first, (first + MAX_SPAN).min(to) + -1, epoch))
}

impl<D: Disk> Log<D> {
    /// Returns whether `offset` is near enough for [`Self::skip_to`].
    pub fn can_skip_to(&self, offset: Offset) -> bool {
        offset - self.end_offset() <= MAX_GAP
    }

    /// On the leader, appends filler batches so that the next record gets at least `offset`. The caller's `offset` may
    /// come from a group's committed offset, which a client can set to any number. So an `offset` more than [`MAX_GAP`]
    /// beyond the log end offset is ignored.
    pub fn skip_to(self: &Rc<Self>, offset: Offset) {
        if self.can_skip_to(offset) {
            for header in fillers(self.end_offset(), offset, LeaderEpoch::NONE) {
                let _ = self.append_internal(header, &[]);
            }
        }
    }
}

/// The sizes of a segment's `.log` and `.index` files.
#[derive(Clone, Copy, Default)]
struct SegmentSizes {
    log_bytes: u64,
    index_bytes: u64,
}

/// The file that receives the salvaged form of a segment.
struct DraftFile<'a, D: Disk> {
    file: &'a D::File,
    path: &'a Path,
}

/// The state of a salvage as it goes through a log's segments in order.
struct Salvage<'a, D: Disk> {
    storage: &'a Storage<D>,
    dir: &'a Path,
    checkpoint: Option<Checkpoint>,
    /// The partition's leader epoch, which no stored batch can exceed.
    current_epoch: LeaderEpoch,
    /// The end of the part that has been salvaged so far.
    end: Offset,
    /// The leader epoch of the last batch before `end`.
    last_epoch: LeaderEpoch,
    /// The producers that have a transaction open at `end`, with their epochs.
    open_transactions: BTreeMap<ProducerId, i16>,
    /// The base offsets of the segments that have a `.txnindex`.
    abort_indexes: BTreeSet<Offset>,
}

/// Rewrites the directory of a log that is not open, so that it has only its intact batches and no gap. Recovery then
/// reads it from the start. A segment that has to be rewritten is kept under another name. `resume_at` is the offset up
/// to which the caller will fill the log afterwards.
pub async fn salvage<D: Disk>(
    storage: &Storage<D>,
    dir: &Path,
    id: LogId,
    current_epoch: LeaderEpoch,
    resume_at: Offset,
) -> Result<(), LogError> {
    let listed = storage.inventory.get(id.key()).unwrap_or_default();
    let mut sizes = BTreeMap::<_, SegmentSizes>::new();
    let mut abort_indexes = BTreeSet::new();
    finish_interrupted_salvage::<D>(dir, id).await?;
    for entry in directory::create_or_claim::<D>(dir, id.topic_id, Offset(0)).await? {
        match parse_segment_name(&entry.name).zip(entry.size_bytes) {
            Some(((base, LOG), 0)) => remove_if_present::<D>(&segment_path(dir, base, LOG)).await?,
            Some(((base, LOG), size)) => sizes.entry(base).or_default().log_bytes = size,
            Some(((base, OFFSET_INDEX), size)) => sizes.entry(base).or_default().index_bytes = size,
            Some(((base, ABORT_INDEX), _)) => drop(abort_indexes.insert(base)),
            _ => {}
        }
    }
    sizes.retain(|_, sizes| sizes.log_bytes > 0);
    let bytes = read_file::<D>(&dir.join(CHECKPOINT_FILE), MAX_CHECKPOINT_BYTES).await?;
    let checkpoint = bytes.and_then(|bytes| decode_checksummed::<Checkpoint>(CHECKPOINT_MAGIC, &bytes).ok());
    let start = checkpoint.as_ref().map_or(listed.start, |checkpoint| {
        checkpoint.cleanup.start.max(listed.start)
    });
    let share_version = salvage_share_state::<D>(dir, id).await?;
    let first_left = sizes.keys().next().copied();
    let first = match first_left {
        Some(first_left) => listed
            .first_segment
            .clamp(Offset(0).max(first_left + -MAX_GAP), first_left),
        None => listed.first_segment.max(start).max(resume_at + -MAX_GAP),
    };
    if first_left.is_none() {
        directory::replace_with_empty::<D>(dir, id.topic_id, first).await?;
    } else {
        let mut salvage = Salvage {
            storage,
            dir,
            checkpoint,
            current_epoch,
            end: first,
            last_epoch: LeaderEpoch(0),
            open_transactions: BTreeMap::new(),
            abort_indexes,
        };
        for (&base, &segment_sizes) in &sizes {
            let next = sizes.range(base + 1..).next().map(|(&next, _)| next);
            salvage.fill_up_to(base).await?;
            salvage.salvage_segment(base, segment_sizes, next).await?;
        }
        let known_end = salvage
            .checkpoint
            .as_ref()
            .map_or(listed.end, |checkpoint| checkpoint.end.offset.max(listed.end));
        salvage.fill_up_to(known_end).await?;
        for name in [CHECKPOINT_FILE, SYNC_MARK_FILE, EPOCHS_FILE] {
            remove_if_present::<D>(&dir.join(name)).await?;
        }
        sync_dir::<D>(dir).await?;
    }
    storage.inventory.update(id.key(), |entry| {
        entry.clear();
        entry.first_segment = first;
        entry.start = start;
        entry.share_version = share_version;
    });
    Ok(storage.inventory.store::<D>().await?)
}

/// Puts a salvaged segment in its place if a crash came just after the damaged one had been moved away. The segment
/// would otherwise count as missing, and its intact batches as lost.
async fn finish_interrupted_salvage<D: Disk>(dir: &Path, id: LogId) -> Result<(), LogError> {
    let entries = directory::create_or_claim::<D>(dir, id.topic_id, Offset(0)).await?;
    let names: BTreeSet<_> = entries
        .iter()
        .filter_map(|entry| parse_segment_name(&entry.name))
        .collect();
    for &(base, extension) in &names {
        if extension == DRAFT && !names.contains(&(base, LOG)) {
            let draft = segment_path(dir, base, DRAFT);
            D::rename(&draft, &segment_path(dir, base, LOG))
                .await
                .at("rename", &draft)?;
        }
    }
    Ok(())
}

impl<D: Disk> Salvage<'_, D> {
    /// Writes segments of filler batches for the offsets from `self.end` up to `offset`.
    async fn fill_up_to(&mut self, offset: Offset) -> Result<(), LogError> {
        if offset - self.end > MAX_GAP {
            let reason = format!("the segment before it ends at offset {}", self.end);
            return Err(LogError::Damaged {
                path: segment_path(self.dir, offset, LOG),
                position: 0,
                reason,
            });
        }
        for (base, batch) in self.batches_for_gap(self.end, offset).await? {
            let path = segment_path(self.dir, base, LOG);
            write_file::<D>(&path, batch)
                .await?
                .sync()
                .await
                .at("sync", &path)?;
        }
        self.end = self.end.max(offset);
        Ok(())
    }

    /// Returns the batches that take the place of the lost offsets from `from` up to `to`, each with its base offset. A
    /// lost abort marker is written again from the `.txnindex`. Otherwise its producer's next commit would also commit
    /// the aborted records.
    async fn batches_for_gap(
        &mut self,
        from: Offset,
        to: Offset,
    ) -> Result<Vec<(Offset, Vec<u8>)>, LogError> {
        if from >= to {
            return Ok(Vec::new());
        }
        tracing::warn!(
            "offsets {from} to {} of {} are lost, and now hold no records",
            to + -1,
            self.dir.display()
        );
        let first_index = self
            .abort_indexes
            .range(..=from)
            .next_back()
            .copied()
            .unwrap_or(from);
        let mut batches = Vec::new();
        let mut next = from;
        let leader_epoch = self.last_epoch;
        let encoded_fillers = |from, to| {
            fillers(from, to, leader_epoch).map(|header| (header.base_offset, header.encode().to_vec()))
        };
        for &base in self.abort_indexes.range(first_index..to) {
            let index =
                read_file::<D>(&segment_path(self.dir, base, ABORT_INDEX), MAX_CHECKPOINT_BYTES).await?;
            for aborted in index
                .unwrap_or_default()
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(AbortedTxn::decode)
            {
                if (next..to).contains(&aborted.marker_offset)
                    && let Some(epoch) = self.open_transactions.remove(&aborted.producer_id)
                {
                    let marker = Marker {
                        commits: false,
                        coordinator_epoch: -1,
                    };
                    let (header, body) =
                        marker.batch(ProducerIdAndEpoch::new(aborted.producer_id, epoch), D::wall_ms());
                    let header = Header {
                        base_offset: aborted.marker_offset,
                        leader_epoch,
                        ..header
                    };
                    batches.extend(encoded_fillers(next, aborted.marker_offset));
                    batches.push((aborted.marker_offset, [&header.encode()[..], &body].concat()));
                    next = header.next_offset();
                }
            }
        }
        batches.extend(encoded_fillers(next, to));
        Ok(batches)
    }

    /// Leaves the segment at `base` alone if it is intact, and otherwise replaces it by a salvaged copy. `next_base` is
    /// the base offset of the following segment.
    async fn salvage_segment(
        &mut self,
        base: Offset,
        SegmentSizes {
            log_bytes: size_bytes,
            index_bytes,
        }: SegmentSizes,
        next_base: Option<Offset>,
    ) -> Result<(), LogError> {
        let path = segment_path(self.dir, base, LOG);
        if base < self.end {
            // Compaction had merged this segment into the previous one, and was interrupted before it could remove the
            // file.
            return Ok(remove_if_present::<D>(&path).await?);
        }
        let offset_entries = (index_bytes / OFFSET_ENTRY_BYTES as u64) as u32;
        let summary = SegmentSummary {
            base,
            size_bytes,
            offset_entries,
            ..SegmentSummary::default()
        };
        let segment = Segment::stored(self.storage, self.dir, summary);
        let end = Position {
            offset: next_base.unwrap_or(base + MAX_SPAN),
            segment: base,
            byte: size_bytes,
        };
        let epoch_before = self.last_epoch;
        let transactions_before = self.open_transactions.clone();
        if self.scan_segment(&segment, end, None).await? {
            return Ok(());
        }
        self.last_epoch = epoch_before;
        self.open_transactions = transactions_before;
        let draft_path = path.with_extension(DRAFT);
        let kept = path.with_extension(format!("{:016x}.damaged", D::random()));
        let draft = D::open(&draft_path, Open::Replace)
            .await
            .at("create", &draft_path)?;
        self.scan_segment(
            &segment,
            end,
            Some(DraftFile {
                file: &draft,
                path: &draft_path,
            }),
        )
        .await?;
        draft.sync().await.at("sync", &draft_path)?;
        D::rename(&path, &kept).await.at("rename", &path)?;
        D::rename(&draft_path, &path).await.at("rename", &draft_path)?;
        tracing::warn!(
            "the damaged segment is now {}; remove it if it is not needed",
            kept.display()
        );
        Ok(())
    }

    /// Verifies the segment's batches, and returns whether all are intact. Without a `draft` it stops at the first
    /// damage. With one, it writes the intact batches there, and fillers in place of the others.
    async fn scan_segment(
        &mut self,
        segment: &Segment<D>,
        end: Position,
        draft: Option<DraftFile<'_, D>>,
    ) -> Result<bool, LogError> {
        let mut scan = Scan::new(self.storage, segment, end.byte, VERIFY_WINDOW_BYTES).in_background();
        let known = self
            .checkpoint
            .as_ref()
            .and_then(|checkpoint| Some((checkpoint.end.offset, checkpoint.leader_epochs()?)));
        let mut at = Position {
            offset: segment.base,
            byte: 0,
            ..end
        };
        let mut is_intact = true;
        let mut unwritten = Vec::new();
        let mut written_bytes = 0;
        while at.byte < end.byte {
            let has_expected_epoch = |header: &Header| match &known {
                Some((below, epochs)) if header.base_offset < *below => {
                    header.leader_epoch == epochs.epoch_at(header.base_offset)
                }
                _ => (self.last_epoch..=self.current_epoch).contains(&header.leader_epoch),
            };
            match scan.verify_batch(at, end, has_expected_epoch).await? {
                VerifyOutcome::Batch(next) => {
                    let header = scan.header(at.byte).await?;
                    if draft.is_some() {
                        scan.verify(at.byte, &header, Some(&mut unwritten)).await?;
                    }
                    if header.is_control() {
                        self.open_transactions.remove(&header.producer_id);
                    } else if header.is_transactional() {
                        self.open_transactions
                            .insert(header.producer_id, header.producer_epoch);
                    }
                    self.last_epoch = header.leader_epoch;
                    at = next;
                }
                VerifyOutcome::Damage(_) if draft.is_none() => return Ok(false),
                VerifyOutcome::Damage(range) => {
                    // Offsets lost at the segment's end are not filled here, but by `fill_up_to` before whatever
                    // follows.
                    let to = if range.to == end {
                        Position { byte: end.byte, ..at }
                    } else {
                        range.to
                    };
                    let batches = self.batches_for_gap(at.offset, to.offset).await?;
                    unwritten.extend(batches.into_iter().flat_map(|(_, batch)| batch));
                    at = to;
                    is_intact = false;
                }
            }
            if let Some(DraftFile { file, path }) = &draft
                && (unwritten.len() >= VERIFY_WINDOW_BYTES || at.byte >= end.byte)
            {
                let position = written_bytes;
                written_bytes += unwritten.len() as u64;
                file.write(position, std::mem::take(&mut unwritten).into())
                    .await
                    .at("write", path)?;
            }
        }
        self.end = at.offset;
        Ok(is_intact)
    }
}
