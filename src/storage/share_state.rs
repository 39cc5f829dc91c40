//! A partition's *share state*: for each share group that reads the partition, one value that says which records the
//! group has dealt with. Every replica has a copy. This file has the copy in memory, and does not look into the values.
//!
//! `log/share_changes.rs` stores the changes, and `log/share_file.rs` has the file.

use std::collections::BTreeMap;
use std::fmt;

use bytes::Bytes;

use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::protocol::wire::structs;

/// The most share groups that may have state in one partition.
pub const MAX_SHARE_GROUPS: usize = 1000;
/// The most bytes that the ids and values of one partition's groups may have together.
pub const MAX_SHARE_STATE_BYTES: usize = 16 << 20;

structs! {
    /// Identifies the content of a partition's share state. On each replica it only rises, because a new leader
    /// begins with a version of its own epoch.
    #[derive(Copy, Eq, PartialOrd, Ord)]
    ShareVersion { leader_epoch: LeaderEpoch, sequence: u64 }
    /// What a partition remembers of one share group.
    GroupShareState {
        group_id: String,
        value: Bytes,
        /// Whatever the value says of this offset and later ones must be ignored. This is the lowest log end offset at
        /// which a leader has taken over since the value was put. If that leader had lost records, their offsets now
        /// hold other records, which the group has never seen.
        valid_below: Offset,
    }
    /// Brings a copy of the share state up to `version`.
    ShareChange {
        /// The version that the copy must already have. If this is `ShareVersion::NONE`, the change replaces the whole
        /// copy.
        since: ShareVersion,
        version: ShareVersion,
        groups: Vec<GroupShareState>,
    }
}

impl ShareVersion {
    /// The version of a partition that has never had share state.
    pub const NONE: Self = Self::start_of(LeaderEpoch(0));
    pub const MAX: Self = Self {
        leader_epoch: LeaderEpoch(i32::MAX),
        sequence: u64::MAX,
    };

    /// Returns a version that is below all those of `leader_epoch`, and above all those of earlier epochs.
    pub const fn start_of(leader_epoch: LeaderEpoch) -> Self {
        Self {
            leader_epoch,
            sequence: 0,
        }
    }
}

impl fmt::Display for ShareVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of leader epoch {}", self.sequence, self.leader_epoch)
    }
}

impl GroupShareState {
    fn size_bytes(&self) -> usize {
        self.group_id.len() + self.value.len()
    }
}

impl ShareChange {
    /// Returns the size of the ids and values.
    pub fn size_bytes(&self) -> usize {
        self.groups.iter().map(GroupShareState::size_bytes).sum()
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ShareStateError {
    #[error(
        "a partition holds the state of at most {MAX_SHARE_GROUPS} share groups, and at most {} MiB of it",
        MAX_SHARE_STATE_BYTES >> 20
    )]
    Full,
    #[error("the share state has a negative leader epoch, or its groups are out of order")]
    Malformed,
}

struct Entry {
    value: Bytes,
    valid_below: Offset,
    changed_in: ShareVersion,
}

impl Entry {
    fn to_state(&self, group_id: &str) -> GroupShareState {
        GroupShareState {
            group_id: group_id.to_owned(),
            value: self.value.clone(),
            valid_below: self.valid_below,
        }
    }
}

/// One replica's copy of the share state.
#[derive(Default)]
pub struct ShareState {
    version: ShareVersion,
    /// Since this version, values have only been put. A copy that is older must be replaced as a whole, because it may
    /// have a group that has been removed, or changes of an earlier leader that this replica never got.
    only_puts_since: ShareVersion,
    groups: BTreeMap<String, Entry>,
    size_bytes: usize,
}

impl ShareState {
    pub fn version(&self) -> ShareVersion {
        self.version
    }

    pub fn get(&self, group_id: &str) -> Option<GroupShareState> {
        Some(self.groups.get(group_id)?.to_state(group_id))
    }

    /// Returns the state of every group, in the order of their ids.
    pub fn all(&self) -> Vec<GroupShareState> {
        self.changes_since(ShareVersion::NONE).groups
    }

    /// Returns each group's value, with its [`GroupShareState::valid_below`].
    pub fn values(&self) -> impl Iterator<Item = (&[u8], Offset)> {
        self.groups
            .values()
            .map(|entry| (&*entry.value, entry.valid_below))
    }

    /// Returns the change that brings a copy with the version `known` up to date.
    pub fn changes_since(&self, known: ShareVersion) -> ShareChange {
        let since = match (self.only_puts_since..=self.version).contains(&known) {
            true => known,
            false => ShareVersion::NONE,
        };
        let changed = self.groups.iter().filter(|(_, entry)| entry.changed_in > since);
        ShareChange {
            since,
            version: self.version,
            groups: changed.map(|(id, entry)| entry.to_state(id)).collect(),
        }
    }

    /// Applies a change from the leader, the journal or the file. It has no effect if this copy is already as new, or
    /// lacks the version that the change builds on.
    pub fn apply(&mut self, change: &ShareChange) -> Result<(), ShareStateError> {
        if !(change.since..change.version).contains(&self.version) {
            return Ok(());
        }
        if change.since == ShareVersion::NONE {
            Self::default().check_change(change)?;
            *self = Self {
                only_puts_since: change.version,
                ..Self::default()
            };
        } else {
            self.check_change(change)?;
        }
        self.version = change.version;
        for group in &change.groups {
            self.insert(&group.group_id, group.value.clone(), group.valid_below);
        }
        Ok(())
    }

    /// On the leader of `epoch`, sets a group's value.
    pub fn put(&mut self, epoch: LeaderEpoch, group_id: &str, value: &[u8]) -> Result<(), ShareStateError> {
        self.check_room([(group_id, value)])?;
        self.advance(epoch);
        self.insert(group_id, Bytes::copy_from_slice(value), Offset(i64::MAX));
        Ok(())
    }

    /// On the leader of `epoch`, removes a group. This is a change even if the group is unknown here, because a
    /// follower may have it from an earlier leader, and would bring it back if it were elected.
    pub fn remove(&mut self, epoch: LeaderEpoch, group_id: &str) {
        if let Some(removed) = self.groups.remove(group_id) {
            self.size_bytes -= group_id.len() + removed.value.len();
        }
        self.advance(epoch);
        self.only_puts_since = self.version;
    }

    /// Makes this the copy of the leader of `epoch`, whose log ends at `log_end`, and gives it a version above `other`.
    /// It then replaces every other copy as a whole.
    pub fn take_over(&mut self, epoch: LeaderEpoch, other: ShareVersion, log_end: Offset) {
        self.version = self.version.max(other);
        self.advance(epoch);
        self.only_puts_since = self.version;
        for entry in self.groups.values_mut() {
            entry.valid_below = entry.valid_below.min(log_end);
        }
    }

    fn advance(&mut self, epoch: LeaderEpoch) {
        let before = self.version;
        self.version = ShareVersion {
            leader_epoch: epoch.max(before.leader_epoch),
            sequence: before.sequence.saturating_add(1),
        };
        if self.version.leader_epoch != before.leader_epoch {
            self.only_puts_since = self.version;
        }
    }

    /// Fails if the change is malformed, or would take this copy beyond a limit.
    fn check_change(&self, change: &ShareChange) -> Result<(), ShareStateError> {
        let is_ordered = (change.groups).is_sorted_by(|one, next| one.group_id < next.group_id);
        if !is_ordered || change.since < ShareVersion::NONE {
            return Err(ShareStateError::Malformed);
        }
        self.check_room(change.groups.iter().map(|new| (&*new.group_id, &*new.value)))
    }

    /// Fails if setting these different groups' values would exceed a limit.
    fn check_room<'a>(
        &self,
        values: impl IntoIterator<Item = (&'a str, &'a [u8])>,
    ) -> Result<(), ShareStateError> {
        let mut group_count = self.groups.len();
        let mut size_bytes = self.size_bytes;
        for (group_id, value) in values {
            size_bytes += value.len();
            match self.groups.get(group_id) {
                Some(old) => size_bytes -= old.value.len(),
                None => {
                    group_count += 1;
                    size_bytes += group_id.len();
                }
            }
        }
        match group_count <= MAX_SHARE_GROUPS && size_bytes <= MAX_SHARE_STATE_BYTES {
            true => Ok(()),
            false => Err(ShareStateError::Full),
        }
    }

    fn insert(&mut self, group_id: &str, value: Bytes, valid_below: Offset) {
        self.size_bytes += value.len();
        let entry = Entry {
            value,
            valid_below,
            changed_in: self.version,
        };
        match self.groups.get_mut(group_id) {
            Some(old) => self.size_bytes -= std::mem::replace(old, entry).value.len(),
            None => {
                self.size_bytes += group_id.len();
                self.groups.insert(group_id.to_owned(), entry);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(groups: &[GroupShareState]) -> Vec<&str> {
        groups.iter().map(|group| &*group.group_id).collect()
    }

    fn catch_up(follower: &mut ShareState, leader: &ShareState) -> ShareChange {
        let change = leader.changes_since(follower.version());
        follower.apply(&change).unwrap();
        assert_eq!(
            (follower.version(), follower.all()),
            (leader.version(), leader.all())
        );
        change
    }

    #[test]
    fn a_follower_gets_only_the_changed_groups_unless_one_was_removed() {
        let epoch = LeaderEpoch(3);
        let (mut leader, mut follower) = <(ShareState, ShareState)>::default();
        for group in ["a", "b", "c"] {
            leader.put(epoch, group, b"1").unwrap();
        }
        catch_up(&mut follower, &leader);
        leader.put(epoch, "b", b"2").unwrap();
        assert_eq!(ids(&catch_up(&mut follower, &leader).groups), ["b"]);
        leader.remove(epoch, "a");
        assert_eq!(ids(&catch_up(&mut follower, &leader).groups), ["b", "c"]);
    }

    #[test]
    fn a_new_leader_replaces_changes_that_it_never_got() {
        let (mut old, mut new) = <(ShareState, ShareState)>::default();
        old.put(LeaderEpoch(1), "uncommitted", b"1").unwrap();
        new.put(LeaderEpoch(2), "a", b"1").unwrap();
        catch_up(&mut old, &new);
    }

    #[test]
    fn a_late_change_or_one_after_a_gap_has_no_effect() {
        let epoch = LeaderEpoch(0);
        let (mut leader, mut follower) = <(ShareState, ShareState)>::default();
        let changes = [b"1", b"2", b"3"].map(|value| {
            let known = leader.version();
            leader.put(epoch, "a", value).unwrap();
            leader.changes_since(known)
        });
        for (position, expected) in [(0, b"1"), (2, b"1"), (1, b"2"), (0, b"2"), (2, b"3")] {
            follower.apply(&changes[position]).unwrap();
            assert_eq!(follower.get("a").unwrap().value, expected[..]);
        }
    }

    #[test]
    fn a_value_counts_only_below_the_shortest_log_that_a_leader_has_had_since() {
        let mut state = ShareState::default();
        state.put(LeaderEpoch(1), "a", b"1").unwrap();
        state.take_over(LeaderEpoch(2), ShareVersion::NONE, Offset(50));
        state.take_over(LeaderEpoch(3), ShareVersion::NONE, Offset(200));
        assert_eq!(state.get("a").unwrap().valid_below, Offset(50));
        state.put(LeaderEpoch(3), "a", b"2").unwrap();
        assert_eq!(state.get("a").unwrap().valid_below, Offset(i64::MAX));
    }

    #[test]
    fn the_limits_refuse_growth_and_nothing_else() {
        let epoch = LeaderEpoch(0);
        let mut state = ShareState::default();
        for number in 0..MAX_SHARE_GROUPS {
            state.put(epoch, &number.to_string(), b"1").unwrap();
        }
        assert_eq!(state.put(epoch, "new", b"1"), Err(ShareStateError::Full));
        let large = vec![0; MAX_SHARE_STATE_BYTES / 3 * 2];
        state.put(epoch, "0", &large).unwrap();
        state.put(epoch, "0", &large).unwrap();
        assert_eq!(state.put(epoch, "1", &large), Err(ShareStateError::Full));
        state.remove(epoch, "0");
        state.put(epoch, "new", &large).unwrap();
    }
}
