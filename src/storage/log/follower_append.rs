//! Appends the leader's batches to a follower's log, with the offsets and leader epochs that the leader gave them.

use std::rc::Rc;

use super::{Log, Position, State};
use crate::protocol::batch::{BatchError, Header, batches, filler};
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::runtime::env::Disk;

/// The reason why a follower refuses a batch from its leader.
#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    #[error(transparent)]
    Batch(#[from] BatchError),
    #[error("a batch at offset {0} in epoch {1} does not continue the log")]
    Misplaced(Offset, LeaderEpoch),
}

impl<D: Disk> Log<D> {
    /// Returns the leader epoch of the last batch.
    pub fn last_epoch(&self) -> LeaderEpoch {
        self.epochs().epoch_at(self.end_offset() + -1)
    }

    /// Appends the batches in `bytes`, which come from the leader of `epoch`. After an error, the batches before the
    /// bad one stay in the log. A log that is closing or offline appends nothing, and returns no error.
    pub fn append_as_follower(self: &Rc<Self>, bytes: &[u8], epoch: LeaderEpoch) -> Result<(), CopyError> {
        // A run of batches that go into one segment unchanged is submitted together, straight from `bytes`.
        let mut start = self.writes.accepted();
        let mut run = 0..0;
        let submit = |start: Position, run: &[u8]| {
            if !run.is_empty() {
                self.submit(&self.segments.at(start.segment), start, &[], run, true);
            }
        };
        let copied = batches(bytes)
            .take_while(|_| self.state.get() == State::Open)
            .try_for_each(|batch| {
                let (header, batch) = batch?;
                let checked = self.check_leader_batch(header, batch, epoch)?;
                if checked.leader_epoch != self.epochs().latest() {
                    self.epochs
                        .borrow_mut()
                        .begin(checked.leader_epoch, checked.base_offset);
                }
                let segment = self.segments.at(self.end_offset());
                let now_ms = D::wall_ms();
                let next = run.end + batch.len();
                if checked == header && !segment.must_roll_for(&header, &self.settings(), now_ms) {
                    self.register_batch(&segment, &header, &batch[Header::LEN..], now_ms);
                    run.end = next;
                } else {
                    submit(start, &bytes[run.clone()]);
                    self.accept(&checked, &batch[Header::LEN..]);
                    start = self.writes.accepted();
                    run = next..next;
                }
                Ok(())
            });
        submit(start, &bytes[run]);
        copied
    }

    /// Checks that a batch is intact and continues the log, and returns the header to store. The leader's compaction
    /// replaces removed batches by an empty filler batch (see `rewrite.rs`). Such a filler may start before this log's
    /// end, and is then shortened to start there.
    fn check_leader_batch(
        &self,
        header: Header,
        batch: &[u8],
        epoch: LeaderEpoch,
    ) -> Result<Header, CopyError> {
        if !header.checksum_matches(batch) {
            return Err(BatchError::Checksum.into());
        }
        let end = self.end_offset();
        let is_filler = header.record_count == 0 && batch.len() == Header::LEN;
        // No checksum covers the offset and the leader epoch, so they are checked against the log.
        let is_in_order =
            header.last_offset() >= end && (self.epochs().latest()..=epoch).contains(&header.leader_epoch);
        if is_in_order && header.base_offset == end {
            Ok(header)
        } else if is_in_order && is_filler && header.base_offset < end {
            Ok(filler(end, header.last_offset(), header.leader_epoch))
        } else {
            Err(CopyError::Misplaced(header.base_offset, header.leader_epoch))
        }
    }
}
