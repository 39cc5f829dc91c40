//! Cuts a follower's log where it parts from its leader's, or starts it afresh.
//!
//! Either way the files are changed and the log is opened again, so that recovery rebuilds all state.
//! A crash on the way leaves a log that is longer than wanted, and is cut again.

use std::rc::Rc;

use super::checkpoint::{Draft, SYNC_MARK_MAGIC};
use super::replace::remove_if_present;
use super::scan::{LOOKUP_WINDOW_BYTES, Scan};
use super::segment::{EXTENSIONS, Segment, Summary, segment_path};
use super::{Log, LogError, Position, State, directory};
use crate::env::{At, Disk, File, sync_dir};
use crate::ids::{Offset, Uuid};
use crate::stored::seal;

impl<D: Disk> Log<D> {
    /// Takes this log offline, and gives one without the batches from `offset` on, which is below its end.
    pub async fn truncate(&self, topic_id: Uuid, offset: Offset) -> Result<Rc<Self>, LogError> {
        if offset <= self.start_offset() {
            return self.restart_at(topic_id, offset).await;
        }
        self.check_online()?;
        self.enter(State::Closing);
        self.tasks_ended().await;
        let only_one = self.checkpoints.lock.hold().await;
        let cut = self.cut_files(offset).await;
        self.enter(State::Offline);
        drop(only_one);
        self.abandon().await;
        cut?;
        Self::open(&self.storage, self.dir.clone(), topic_id, self.settings()).await
    }

    /// Takes this log offline, and gives an empty one whose first batch will have `offset`.
    pub async fn restart_at(&self, topic_id: Uuid, offset: Offset) -> Result<Rc<Self>, LogError> {
        self.abandon().await;
        self.storage.files.with_one(directory::renew::<D>(&self.dir, topic_id, offset)).await?;
        Self::open(&self.storage, self.dir.clone(), topic_id, self.settings()).await
    }

    async fn cut_files(&self, offset: Offset) -> Result<(), LogError> {
        self.release_reservation().await?;
        self.sync().await?;
        let segment = self.segment_at(offset);
        let mut scan = Scan::new(&self.storage, &segment, segment.size_bytes(), LOOKUP_WINDOW_BYTES);
        let (byte, first_lost) = scan.locate(offset).await?;
        let cut = Position { offset: first_lost.base_offset, segment: segment.base, byte };

        // First nothing may vouch for the batches any more, or recovery would take their loss for damage.
        self.store(self.draft_before(&mut scan, cut.offset).await?, |_| {}).await?;
        let files = &self.storage.files;
        self.storage.write(&self.sync_mark, 0, &seal(SYNC_MARK_MAGIC, &cut)).await?;
        files.get(&self.sync_mark).await?.sync().await.at("sync", self.sync_mark.path())?;

        for later in self.segments_from(offset)[1..].iter().rev() {
            for extension in EXTENSIONS {
                remove_if_present::<D>(&segment_path(&self.dir, later.base, extension)).await?;
            }
        }
        files.with_one(sync_dir::<D>(&self.dir)).await?;
        let (file, path) = (files.get(&segment.file).await?, segment.file.path());
        file.truncate(cut.byte).await.at("truncate", path)?;
        Ok(file.sync().await.at("sync", path)?)
    }

    /// The checkpoint at the last indexed batch before `cut`, where the indexes tell the segment's state.
    async fn draft_before(&self, scan: &mut Scan<'_, D>, cut: Offset) -> Result<Draft, LogError> {
        let (segment, mut draft) = (scan.segment, self.draft());
        let (last, offset) = self.summary_before(scan, segment, cut).await?;
        (draft.end, draft.last) = (Position { offset, segment: segment.base, byte: last.size_bytes }, last);
        // A producer has at most five batches unacknowledged, so each that it may retry is still known.
        draft
            .producers
            .iter_mut()
            .for_each(|producer| producer.batches.retain(|batch| batch.base_offset < offset));
        draft.epochs.forget_from(cut);
        let history = &mut draft.history;
        (history.committed, history.clean_below) = (history.committed.min(cut), history.clean_below.min(cut));
        history.cleanings.iter_mut().for_each(|cleaning| cleaning.below = cleaning.below.min(cut));
        Ok(draft)
    }

    async fn summary_before(
        &self,
        scan: &mut Scan<'_, D>,
        segment: &Segment<D>,
        cut: Offset,
    ) -> Result<(Summary, Offset), LogError> {
        let whole = segment.summary.get();
        let empty = Summary { base: whole.base, generation: whole.generation, ..Summary::default() };
        let indexed_byte = scan.indexed_start(|last_offset, _| last_offset < cut).await?;
        if indexed_byte == 0 {
            return Ok((empty, whole.base));
        }
        let header = scan.header(indexed_byte).await?;
        let (storage, next) = (&*self.storage, header.next_offset());
        let (offset_entries, _) =
            segment.offsets.bisect(storage, |entry| segment.offset_entry(entry).0 < next).await?;
        let (time_entries, [latest, _]) =
            segment.times.bisect(storage, |entry| segment.time_entry(entry).1 < next).await?;
        let (max_timestamp_ms, max_timestamp_offset) =
            latest.map_or((-1, Offset(0)), |entry| segment.time_entry(entry));
        let summary = Summary {
            size_bytes: indexed_byte + header.size_bytes as u64,
            first_timestamp_ms: whole.first_timestamp_ms,
            max_timestamp_ms,
            max_timestamp_offset,
            indexed_byte,
            indexed_timestamp_ms: max_timestamp_ms,
            offset_entries,
            time_entries,
            ..empty
        };
        Ok((summary, next))
    }
}
