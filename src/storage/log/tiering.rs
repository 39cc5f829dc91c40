//! What a log knows of its remote segments, and where its local part begins.

use std::cell::{Cell, RefCell};

use super::{Log, LogError, Position};
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::protocol::wire::structs;
use crate::runtime::env::{Disk, sync_dir};
use crate::storage::epochs::LeaderEpochs;
use crate::storage::producers::{Producers, StoredProducer};
use crate::storage::remote::{RemoteSegment, TieredLog};

#[derive(Default)]
pub(super) struct TieringState {
    /// What the partition has in the object store. It is boxed because most logs have nothing there.
    tiered: RefCell<Option<Box<TieredLog>>>,
    /// On a leader, where the unconfirmed batches began when that was last looked up.
    pub first_unconfirmed: Cell<Position>,
}

structs! {
    /// What a log that starts in the middle of a tiered partition must know of the batches before it. It needs no
    /// transactions, because each one that began in a remote segment has ended.
    LogHistory {
        /// The leader epochs, as the text of their file.
        epochs: String,
        producers: Vec<StoredProducer>,
    }
}

impl<D: Disk> Log<D> {
    /// Returns what the partition has in the object store, or `None` if it never had anything there.
    #[inline]
    pub fn tiered(&self) -> Option<TieredLog> {
        self.tiering.tiered.borrow().as_deref().copied()
    }

    /// Adopts the partition's metadata about its remote segments. Call this before the log's offsets are shown to
    /// anyone, since a follower that took the local start for the log start would give up the remote segments.
    pub fn set_tiered(&self, tiered: Option<&TieredLog>) {
        self.tiering.tiered.replace(tiered.copied().map(Box::new));
    }

    /// Returns the log start offset, which may lie in a remote segment.
    #[inline]
    pub fn start_offset(&self) -> Offset {
        let first_local = self.segments.first_base();
        let first = match self.tiering.tiered.borrow().as_deref() {
            Some(tiered) if !tiered.is_empty() => tiered.extent.base.min(first_local),
            _ => first_local,
        };
        first.max(self.cleanup.borrow().start)
    }

    /// Returns the first offset that is read from the local segments. The offsets from the log start offset up to it
    /// are read from the object store.
    #[inline]
    pub fn local_start_offset(&self) -> Offset {
        let start = self.segments.first_base().max(self.cleanup.borrow().start);
        match self.tiering.tiered.borrow().as_deref() {
            Some(tiered) => start.max(self.superseded_below(tiered)),
            None => start,
        }
    }

    /// Returns the offset below which this log's batches may differ from the uploaded ones. They do after a leader has
    /// lacked uploaded records, and the log then has another leader epoch than the last uploaded batch.
    pub fn superseded_below(&self, tiered: &TieredLog) -> Offset {
        let end = tiered.extent.end;
        if end <= self.end_offset() && self.epochs().epoch_at(end + -1) != tiered.last_epoch {
            end
        } else {
            tiered.supersedes_below.min(self.end_offset())
        }
    }

    /// Like [`LeaderEpochs::end_of`], but for a consumer. Where uploaded batches supersede the log's own, consumers get
    /// those with their original epochs, so nothing that a consumer has read there has diverged.
    pub fn epoch_end_for_consumer(&self, wanted: LeaderEpoch) -> Option<(LeaderEpoch, Offset)> {
        let (epoch, end) = self.epochs().end_of(wanted, self.end_offset())?;
        let superseded_below = self
            .tiered()
            .map_or(Offset(0), |tiered| self.superseded_below(&tiered));
        let is_superseded = superseded_below > Offset(0) && end <= superseded_below;
        Some(if is_superseded {
            (wanted, superseded_below)
        } else {
            (epoch, end)
        })
    }

    /// Returns the offset below which the batches have a confirmed copy in the object store, or have expired there.
    pub(super) fn confirmed_end(&self) -> Offset {
        self.tiered().map_or(Offset(0), |tiered| tiered.extent.end)
    }

    /// Returns a test of whether a remote segment is due for deletion. It must be given the segments of `tiered` in order.
    pub fn remote_retention(&self, tiered: &TieredLog) -> impl FnMut(&RemoteSegment) -> bool + use<D> {
        let retention = self.retention();
        let start = self.start_offset();
        let kept_from = self.kept_for_dead_letters_from();
        let now_ms = D::wall_ms();
        let mut later_bytes = tiered.extent.size_bytes.saturating_add(self.unconfirmed_bytes());
        move |segment| {
            later_bytes = later_bytes.saturating_sub(segment.extent.size_bytes);
            segment.extent.end <= start
                || (segment.extent.end <= kept_from
                    && retention.is_passed_by(now_ms.saturating_sub(segment.newest_ms()), later_bytes))
        }
    }

    /// Returns the leader epochs and the producer state as they were before `offset`, as far as the log still knows.
    /// What it no longer knows of a producer, the batches from `offset` on replace.
    pub fn history_below(&self, offset: Offset) -> LogHistory {
        let mut epochs = self.epochs().clone();
        epochs.forget_from(offset);
        let mut producers = self.producers().stored();
        producers.retain_mut(|producer| producer.rewind(offset));
        LogHistory {
            epochs: epochs.to_string(),
            producers,
        }
    }

    /// Gives a log that has just been restarted the state of the batches before it, and makes that durable.
    pub(super) async fn adopt_history(&self, history: &LogHistory) -> Result<(), LogError> {
        let mut epochs = LeaderEpochs::parse(&history.epochs).unwrap_or_default();
        epochs.forget_from(self.end_offset());
        self.epochs.replace(epochs);
        let budget = &self.storage.producer_budget;
        self.producers
            .replace(Producers::new(budget, &history.producers, &Default::default()));
        self.checkpoints.stale.set(true);
        // The checkpoint lists the empty segment, so a crash must not keep the one without the other.
        self.storage
            .files
            .with_descriptor(sync_dir::<D>(&self.dir))
            .await?;
        self.checkpoint().await
    }
}
