//! Overwrites a damaged range of a segment with the leader's copy of the same batches.

use super::{Log, LogError, State};
use crate::protocol::batch::batches;
use crate::protocol::ids::Offset;
use crate::runtime::env::Disk;

#[derive(Debug, thiserror::Error)]
pub enum RepairError {
    /// The leader's batches do not fit the range. Replicas compact and delete at their own pace, so they do not always
    /// hold the same bytes.
    #[error("the leader's batches differ from those that are damaged here")]
    BatchesDiffer,
    #[error(transparent)]
    Log(#[from] LogError),
}

impl<D: Disk> Log<D> {
    /// Repairs as much of the damaged range that starts at `from` as `bytes` cover. `bytes` are the leader's batches
    /// from that offset on. Returns `false` if the log is busy or the range is no longer the first damaged one, and the
    /// caller may then try again.
    pub async fn repair(&self, from: Offset, bytes: &[u8]) -> Result<bool, RepairError> {
        let is_free = !self.rewriting.is_held() && self.state.get() == State::Open;
        let Some(range) = self
            .first_damage()
            .filter(|range| is_free && range.from.offset == from)
        else {
            return Ok(false);
        };
        let _rewriting = self.rewriting.acquire().await;
        let mut end = range.from;
        for batch in batches(bytes) {
            let (header, batch) = batch.map_err(|_| RepairError::BatchesDiffer)?;
            if header.base_offset != end.offset
                || !header.checksum_matches(batch)
                || !self.has_expected_epoch(&header)
            {
                return Err(RepairError::BatchesDiffer);
            }
            end = end.after(&header);
            if end.offset >= range.to.offset {
                break;
            }
        }
        let is_inside = range.from < end && end.offset < range.to.offset && end.byte < range.to.byte;
        if !is_inside && end != range.to {
            return Err(RepairError::BatchesDiffer);
        }
        let segment = self.segments.at(from);
        let len = end.byte - range.from.byte;
        self.storage
            .write(&segment.file, range.from.byte, &bytes[..len as usize])
            .await
            .map_err(LogError::from)?;
        self.sync_segment(&segment).await?;
        segment.integrity.note_repaired(range.from, end);
        self.storage
            .damage_stats
            .repaired_bytes
            .update(|bytes| bytes + len);
        self.storage.damage_stats.note_change();
        tracing::info!(
            "repaired offsets {from} to {} of {} from the leader",
            end.offset + -1,
            segment.file.path().display()
        );
        Ok(true)
    }
}
