//! Changes a log's [`ShareState`], and tracks how far the changes are stored locally and committed.
//!
//! A change is made in memory first. The journal collects all that has changed when it is about to write a group, so
//! each group has at most one such entry for each log. A change that the journal cannot take is stored by replacing the
//! file (`share_file.rs`).

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::{Log, LogError, State};
use crate::config::Fsync;
use crate::protocol::ids::LeaderEpoch;
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::runtime::env::{Disk, Lock};
use crate::storage::share_state::{GroupShareState, ShareChange, ShareState, ShareStateError, ShareVersion};
use crate::storage::stored::encode;

/// A log's share state, and how far its changes have come. A log has this only once it has had share state.
#[derive(Default)]
pub(super) struct TrackedShareState {
    pub state: RefCell<ShareState>,
    /// The version that the file has.
    pub in_file: Cell<ShareVersion>,
    /// The version of the last change that the journal has taken.
    given_to_journal: Cell<ShareVersion>,
    /// The version of the last change that the journal has written.
    journaled: Cell<ShareVersion>,
    /// Whether the journal is about to collect the changes.
    awaits_collection: Cell<bool>,
    /// Whether a change has bypassed the journal and is not in the file yet. The journal gets no later change
    /// meanwhile, because a replay could not apply it without the earlier one.
    awaits_file: Cell<bool>,
    /// Held while the file is replaced.
    pub storing: Lock,
    /// On the leader, the latest version that the whole ISR has stored.
    committed: Cell<ShareVersion>,
    /// The version with which the log was opened or its leader epoch began. It may have been committed before that.
    inherited: Cell<ShareVersion>,
}

impl TrackedShareState {
    /// Tracks a state that recovery has found.
    pub fn recovered(state: ShareState) -> Self {
        Self {
            inherited: state.version().into(),
            state: state.into(),
            ..Self::default()
        }
    }

    pub fn version(&self) -> ShareVersion {
        self.state.borrow().version()
    }

    /// Returns the version that the journal's next entry must build on, or `None` if the journal is to get none now.
    fn base_of_next_entry(&self) -> Option<ShareVersion> {
        let base = self.given_to_journal.get().max(self.in_file.get());
        (base < self.version() && !self.awaits_file.get()).then_some(base)
    }
}

impl<D: Disk> Log<D> {
    /// Returns what the partition remembers of a share group, including changes that are not committed yet.
    pub fn share_state(&self, group_id: &str) -> Option<GroupShareState> {
        self.share.get()?.state.borrow().get(group_id)
    }

    /// Returns [`Self::share_state`] for every group, in the order of their ids.
    pub fn share_states(&self) -> Vec<GroupShareState> {
        let share = self.share.get();
        share.map_or_else(Vec::new, |share| share.state.borrow().all())
    }

    #[inline]
    pub fn has_share_state(&self) -> bool {
        self.share.get().is_some()
    }

    #[inline]
    fn share_version_by(&self, which: impl FnOnce(&TrackedShareState) -> ShareVersion) -> ShareVersion {
        self.share.get().map_or(ShareVersion::NONE, |share| which(share))
    }

    /// Returns the version of the share state in memory.
    #[inline]
    pub fn share_version(&self) -> ShareVersion {
        self.share_version_by(TrackedShareState::version)
    }

    /// Returns the version that is stored locally, as durably as `--fsync` and the topic's settings demand.
    #[inline]
    pub fn stored_share_version(&self) -> ShareVersion {
        self.share_version_by(|share| share.in_file.get().max(share.journaled.get()))
    }

    #[inline]
    pub(in crate::storage) fn share_version_in_file(&self) -> ShareVersion {
        self.share_version_by(|share| share.in_file.get())
    }

    #[inline]
    pub(super) fn share_version_given_to_journal(&self) -> ShareVersion {
        self.share_version_by(|share| share.given_to_journal.get())
    }

    /// Returns the latest version that this replica has committed as the leader.
    pub fn committed_share_version(&self) -> ShareVersion {
        self.share_version_by(|share| share.committed.get())
    }

    /// On the leader, returns a version that has every change that any leader has committed.
    #[inline]
    pub fn share_version_needed_in_isr(&self) -> ShareVersion {
        self.share_version_by(|share| share.committed.get().max(share.inherited.get()))
    }

    /// On the leader, commits the changes up to `limit`, or only those that this log has stored locally.
    #[inline]
    pub fn commit_share_changes(&self, limit: ShareVersion) {
        let Some(share) = self.share.get() else { return };
        let version = limit.min(self.stored_share_version());
        // A follower may still have a version of an earlier leader, with changes that this leader never got.
        let is_own = version.leader_epoch == share.version().leader_epoch;
        if is_own && version > share.committed.get() {
            share.committed.set(version);
            self.changed.notify();
        }
    }

    /// On the leader of `epoch`, sets a group's value, or removes the group if that is `None`.
    pub fn set_share_state(
        self: &Rc<Self>,
        epoch: LeaderEpoch,
        group_id: &str,
        value: Option<&[u8]>,
    ) -> Result<(), ApiError> {
        let changed = self.change_share_state(|state| match value {
            Some(value) => state.put(epoch, group_id, value),
            None => {
                state.remove(epoch, group_id);
                Ok(())
            }
        });
        changed
            .ok_or_else(|| ErrorCode::KAFKA_STORAGE_ERROR.because("the partition is offline"))?
            .map_err(|error| ErrorCode::POLICY_VIOLATION.because(error.to_string()))
    }

    /// Begins leader epoch `epoch` in the share state, if there is any. The followers' copies are then replaced, so they
    /// drop an earlier leader's changes that this one never got.
    pub fn begin_share_epoch(self: &Rc<Self>, epoch: LeaderEpoch) {
        if self.has_share_state() && self.share_version().leader_epoch < epoch {
            self.take_over_share_state(epoch, ShareVersion::NONE);
        }
    }

    /// On the leader, returns the change for a follower that has the version `known`, if it needs one.
    #[inline]
    pub fn share_change_for_follower(&self, known: ShareVersion) -> Option<Box<ShareChange>> {
        let state = self.share.get()?.state.borrow();
        (known < state.version()).then(|| state.changes_since(known).into())
    }

    /// On the leader of `epoch`, moves on to a version above a follower's. A follower can be ahead of a leader that has
    /// never had share state, if an earlier leader died while it was copying the partition's very first change.
    #[inline]
    pub fn overtake_share_version(self: &Rc<Self>, epoch: LeaderEpoch, of_follower: ShareVersion) {
        if of_follower > self.share_version() {
            self.take_over_share_state(epoch, of_follower);
        }
    }

    #[cold]
    fn take_over_share_state(self: &Rc<Self>, epoch: LeaderEpoch, other: ShareVersion) {
        self.change_share_state(|state| state.take_over(epoch, other, self.end_offset()));
        self.share
            .get()
            .inspect(|share| share.inherited.set(share.version()));
    }

    /// On a follower, applies a change from the leader. If it has no effect, the follower's next fetch asks again.
    pub fn apply_share_change(self: &Rc<Self>, change: &ShareChange) -> Result<(), ShareStateError> {
        self.change_share_state(|state| state.apply(change))
            .unwrap_or(Ok(()))
    }

    /// Runs `change` on the state, and has the result stored and replicated. Returns `None` if the log is not open.
    fn change_share_state<T>(self: &Rc<Self>, change: impl FnOnce(&mut ShareState) -> T) -> Option<T> {
        if self.state.get() != State::Open {
            return None;
        }
        let share = self.share.get_or_init(Box::default);
        let outcome = change(&mut share.state.borrow_mut());
        self.submit_share_changes(share);
        // Followers may fetch the change while the journal is writing it.
        self.notify_owner();
        Some(outcome)
    }

    /// Makes sure that the changes so far are on their way to the journal or the file.
    fn submit_share_changes(self: &Rc<Self>, share: &TrackedShareState) {
        if share.awaits_collection.get() || share.base_of_next_entry().is_none() {
            return;
        }
        match self.storage.journal.expect_share_change(self) {
            true => share.awaits_collection.set(true),
            false => self.bypass_journal_with_share_state(),
        }
    }

    /// Hands the encoded changes that the journal lacks to `try_append`, which returns whether the journal has taken
    /// them. The journal calls this once after each [`crate::storage::journal::Journal::expect_share_change`].
    pub(in crate::storage) fn collect_share_changes(
        self: &Rc<Self>,
        try_append: impl FnOnce(ShareVersion, &[u8]) -> bool,
    ) {
        let Some(share) = self.share.get() else { return };
        share.awaits_collection.set(false);
        // A log that is closing stores the file by itself.
        let Some(base) = (share.base_of_next_entry()).filter(|_| self.state.get() == State::Open) else {
            return;
        };
        let change = share.state.borrow().changes_since(base);
        // The journal is synced only under `--fsync always`. Otherwise each change counts towards `flush.messages`.
        let unsynced_changes = change.version.sequence.abs_diff(share.in_file.get().sequence);
        let is_safe_there = self.storage.fsync == Fsync::Always
            || unsynced_changes.max(1) < self.settings().flush_records.unsigned_abs();
        let mut bytes = Vec::with_capacity(change.size_bytes() + 64);
        encode(&change, &mut bytes);
        match is_safe_there && try_append(change.version, &bytes) {
            true => share.given_to_journal.set(change.version),
            false => self.bypass_journal_with_share_state(),
        }
    }

    /// Records that the journal has written the changes up to `version`.
    #[inline]
    pub(in crate::storage) fn note_share_journaled(&self, version: ShareVersion) {
        if let Some(share) = self.share.get()
            && version > share.journaled.get()
            && self.is_online()
        {
            share.journaled.set(version);
            self.notify_owner();
        }
    }

    /// Has the changes that are not stored locally yet written to the file.
    pub(super) fn bypass_journal_with_share_state(self: &Rc<Self>) {
        if let Some(share) = self.share.get()
            && self.stored_share_version() < share.version()
        {
            share.awaits_file.set(true);
            self.start_share_file_if_due();
        }
    }

    pub(super) fn awaits_share_file(&self) -> bool {
        self.share.get().is_some_and(|share| share.awaits_file.get())
    }

    /// Stores the changes that have bypassed the journal, and then offers it those that were made meanwhile.
    pub(super) async fn store_bypassed_share_changes(self: &Rc<Self>) -> Result<(), LogError> {
        self.store_share_file().await?;
        if let Some(share) = self.share.get() {
            share.awaits_file.set(false);
            self.submit_share_changes(share);
        }
        Ok(())
    }
}
