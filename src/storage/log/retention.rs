//! Deletes whole segments from the start of a log, and moves the log start offset.

use std::ops::Range;
use std::rc::Rc;

use super::{Log, LogError, State};
use crate::config::AgeAndSize;
use crate::protocol::ids::Offset;
use crate::runtime::env::Disk;
use crate::util::fault_point::fault_point;

/// The segments that one round of retention has deleted from a log.
pub struct DeletedSegments {
    pub count: usize,
    pub size_bytes: u64,
    pub offsets: Range<Offset>,
    /// What made the last of them due, in words for the node's log.
    pub cause: &'static str,
}

impl<D: Disk> Log<D> {
    /// Raises the log start offset to `offset` and makes that durable, as DeleteRecords asks. `offset` must not exceed
    /// the high watermark. Retention removes the segments later.
    pub async fn delete_records_before(&self, offset: Offset) -> Result<(), LogError> {
        self.raise_start(offset);
        self.checkpoint()
            .await
            .inspect_err(|error| self.fail_unless_full(error))
    }

    /// Like [`Self::delete_records_before`], but leaves it to the next checkpoint to make the change durable.
    pub fn raise_start(&self, offset: Offset) {
        if offset > self.start_offset() {
            self.cleanup.borrow_mut().start = offset;
            self.checkpoints.stale.set(true);
            self.notify_owner();
        }
    }

    /// Deletes the segments that are wholly below the log start offset and, if `cleanup.policy` includes `delete`,
    /// those beyond `retention.ms` or `retention.bytes`. In a tiered log, local retention takes the place of those two.
    /// It also rolls an uncompacted log's active segment after `segment.ms`.
    pub async fn apply_retention(self: &Rc<Self>) -> Result<Option<DeletedSegments>, LogError> {
        // Skip a log that is being compacted or repaired. Compaction may take minutes, and the shard's other logs must
        // not wait for it.
        if self.rewriting.is_held() || self.state.get() != State::Open {
            return Ok(None);
        }
        let _rewriting = self.rewriting.acquire().await;
        let count = self.expired_count();
        let deleted = self.describe_first(count);
        // As in Kafka, `segment.ms` rolls a compacted log's active segment only when a batch is appended.
        let has_aged = !self.settings().compacts
            && self
                .segments
                .at(self.end_offset())
                .has_aged(&self.settings(), D::wall_ms());
        if has_aged || count == self.segments.all().len() {
            // If every segment has expired, this roll leaves an empty one. Its name carries the log end offset through
            // a restart.
            self.roll_now();
        }
        let expired = self.segments.all()[..count].to_vec();
        self.replace_segments(expired, None).await?;
        Ok(deleted)
    }

    /// Describes the deletion of the first `count` segments, if there are any.
    fn describe_first(&self, count: usize) -> Option<DeletedSegments> {
        let segments = self.segments.all();
        let (deleted, kept) = segments.split_at(count);
        let age_ms = D::wall_ms().saturating_sub(deleted.last()?.newest_ms());
        let end = kept.first().map_or(self.end_offset(), |segment| segment.base);
        let is_too_old = self.segment_retention().0.ms.is_some_and(|ms| age_ms > ms);
        Some(DeletedSegments {
            count,
            size_bytes: deleted.iter().map(|segment| segment.size_bytes()).sum(),
            offsets: deleted[0].base..end,
            cause: match (self.settings().tiering.uploads(), is_too_old) {
                _ if end <= self.start_offset() => "log start offset",
                (false, true) => "retention.ms",
                (false, false) => "retention.bytes",
                (true, true) => "local.retention.ms",
                (true, false) => "local.retention.bytes",
            },
        })
    }

    /// Returns how many segments at the start of the log are due for deletion. A segment that reaches beyond the high
    /// watermark never is.
    fn expired_count(&self) -> usize {
        let (retention, may_expire_below) = self.segment_retention();
        let may_expire_below = may_expire_below.min(self.kept_for_dead_letters_from());
        let segments = self.segments.all();
        let now_ms = D::wall_ms();
        let mut remaining_bytes = self.size_bytes();
        let ends = segments
            .iter()
            .skip(1)
            .map(|next| next.base)
            .chain([self.end_offset()]);
        let expired = segments.iter().zip(ends).take_while(|&(segment, end)| {
            remaining_bytes -= segment.size_bytes();
            let has_expired =
                retention.is_passed_by(now_ms.saturating_sub(segment.newest_ms()), remaining_bytes);
            let is_due = end <= self.start_offset()
                || (has_expired && (end <= may_expire_below || fault_point!(DeletesBeforeUpload)));
            is_due && segment.size_bytes() > 0 && end <= self.high_watermark()
        });
        expired.count()
    }

    /// Returns the limits for the local segments, and the offset beyond which no segment may expire. A tiered log keeps
    /// what has no confirmed copy, whatever its age. Its records leave the whole log when they expire in the object store.
    fn segment_retention(&self) -> (AgeAndSize, Offset) {
        let settings = self.settings();
        if settings.tiering.uploads() {
            (settings.local_retention(), self.confirmed_end())
        } else if self.tiered().is_some_and(|tiered| !tiered.is_empty()) {
            // Uploads are paused. Deleting a segment after the remote ones would leave a gap.
            (self.retention(), self.confirmed_end())
        } else {
            (self.retention(), self.end_offset())
        }
    }

    /// Returns the total size of the log's segments.
    pub fn size_bytes(&self) -> u64 {
        self.segments.size_bytes()
    }
}
