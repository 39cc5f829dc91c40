//! Decides when a leader's batches are due for upload, and copies them into remote segments.

use std::ops::Range;

use super::scan::{LOOKUP_WINDOW_BYTES, Scan};
use super::{Log, LogError, Position};
use crate::config::AgeAndSize;
use crate::protocol::ids::Offset;
use crate::runtime::env::Disk;
use crate::storage::remote::{CHUNK_BYTES, IndexBuilder, NewSegment, ObjectId};

/// How much is copied and checked before other tasks get their turn.
const STEP_BYTES: usize = 256 << 10;

impl<D: Disk> Log<D> {
    /// Returns the first offset that has no confirmed copy in the object store.
    pub fn first_unconfirmed_offset(&self) -> Offset {
        self.confirmed_end().max(self.local_start_offset())
    }

    /// Returns the size of the batches that have no confirmed copy. All of the segment in which they begin is counted,
    /// until [`Self::locate_unconfirmed`] has found their first byte.
    pub fn unconfirmed_bytes(&self) -> u64 {
        let from = self.first_unconfirmed_offset();
        if from >= self.end_offset() {
            return 0;
        }
        let segments = &self.segments.all()[self.segments.index_of(from)..];
        let all_bytes: u64 = segments.iter().map(|segment| segment.size_bytes()).sum();
        let located = self.tiering.first_unconfirmed.get();
        let is_located = (located.offset, located.segment) == (from, segments[0].base);
        all_bytes.saturating_sub(if is_located { located.byte } else { 0 })
    }

    /// Makes [`Self::unconfirmed_bytes`] exact.
    pub async fn locate_unconfirmed(&self) -> Result<(), LogError> {
        self.check_online()?;
        let offset = self.first_unconfirmed_offset();
        let stored = self.durability.local_ack_position();
        if offset == self.tiering.first_unconfirmed.get().offset || offset > stored.offset {
            return Ok(());
        }
        let position = if offset == stored.offset {
            stored
        } else {
            let (segment, end) = self.segments.within(offset, stored);
            let mut scan = Scan::new(&self.storage, &segment, end.byte, LOOKUP_WINDOW_BYTES);
            let found = scan.locate(offset).await;
            let (byte, _) = found.map_err(|error| self.read_failure(&segment, error))?;
            Position { offset, byte, ..end }
        };
        self.tiering.first_unconfirmed.set(position);
        Ok(())
    }

    /// Returns whether there are batches that may be uploaded, now or once they are due. Batches from the last stable
    /// offset on never are, so the fate of every uploaded transaction is known.
    pub fn has_batches_to_upload(&self) -> bool {
        self.settings().tiering.uploads() && self.first_unconfirmed_offset() < self.last_stable_offset()
    }

    /// Returns the offset up to which batches should be uploaded now, if any should. The active segment's batches wait
    /// until they fill a remote segment of `segment_bytes`, or until the caller says that they `have_waited` enough.
    pub fn upload_due_below(&self, segment_bytes: u64, have_waited: bool) -> Option<Offset> {
        if !self.has_batches_to_upload() {
            return None;
        }
        let settings = self.settings();
        let from = self.first_unconfirmed_offset();
        let stable = self.last_stable_offset();
        // This replica may have deleted records just before tiering was turned on, while the previous leader still had
        // them and uploaded earlier ones. Consumers can pass that gap only once a remote segment follows it.
        let follows_gap = self.start_offset() < self.confirmed_end() && self.confirmed_end() < from;
        let below = match settings.copy_lag() {
            _ if follows_gap => stable,
            Some(lag) => self.end_of_segments_past(from, lag).min(stable),
            None => {
                let is_due = have_waited
                    || from < self.segments.at(self.end_offset()).base
                    || self.unconfirmed_bytes() >= segment_bytes
                    || from < self.end_of_segments_past(from, settings.local_retention());
                if is_due { stable } else { from }
            }
        };
        (from < below).then_some(below)
    }

    /// Returns the base offset of the first segment from `from` on that is within `limits`, or else the log end offset.
    fn end_of_segments_past(&self, from: Offset, limits: AgeAndSize) -> Offset {
        let segments = &self.segments.all()[self.segments.index_of(from)..];
        let mut later_bytes: u64 = segments.iter().map(|segment| segment.size_bytes()).sum();
        let now_ms = D::wall_ms();
        let first_within = segments.iter().find(|segment| {
            later_bytes -= segment.size_bytes();
            !limits.is_passed_by(now_ms.saturating_sub(segment.newest_ms()), later_bytes)
        });
        first_within.map_or(self.end_offset(), |segment| segment.base)
    }

    /// Copies the batches of `offsets` into the empty buffer `bytes`, as a remote segment. They end early at `max_bytes`
    /// or with their local segment, but there is at least one. The copy itself is checked, so the bytes that are
    /// uploaded are the bytes that were found intact.
    pub async fn copy_for_upload(
        &self,
        id: ObjectId,
        offsets: Range<Offset>,
        max_bytes: usize,
        mut bytes: Vec<u8>,
    ) -> Result<NewSegment, LogError> {
        let (from, below) = (offsets.start, offsets.end);
        let mut index = IndexBuilder::new(id, CHUNK_BYTES);
        let with_aborts = self.segments_with_aborts(from);
        let local = self.segments.at(from);
        let mut next = from;
        while next < below && bytes.len() < max_bytes && self.segments.at(next).base == local.base {
            if next < self.first_stored_offset() {
                return Err(LogError::Offline);
            }
            let copied_bytes = bytes.len();
            let step_bytes = STEP_BYTES.min(max_bytes - copied_bytes);
            let stored = self.durability.local_ack_position();
            // A batch that is larger than a step must still be read, but only the first may exceed `max_bytes`.
            let read = self.read_below(stored, below, next, step_bytes, true).await?;
            let fits = |len: usize| copied_bytes == 0 || copied_bytes + len <= max_bytes;
            let Some(slice) = read.slice.filter(|slice| fits(slice.len)) else {
                break;
            };
            slice.copy_to(&mut bytes).await?;
            if let Err(reason) = index.add(&bytes[copied_bytes..]) {
                self.request_scrub();
                return Err(LogError::Damaged {
                    path: local.file.path().to_owned(),
                    position: slice.start,
                    reason: reason.to_string(),
                });
            }
            next = slice.next_offset;
            D::yield_if_needed().await;
        }
        let aborted = self.aborted_in(&with_aborts, from..next).await?;
        let (entry, index) = index.finish(aborted, D::wall_ms()).ok_or(LogError::Offline)?;
        Ok(NewSegment {
            entry,
            batches: bytes.into(),
            index,
        })
    }
}
