//! Holds the entries of the audit trail, and decides which to drop once it is full.

use std::cmp::Reverse;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};

use super::{Action, AuditEntry, Change, Kind, Origin};

/// The most memory that the entries may take, by [`AuditEntry::size_bytes`].
pub const MAX_TRAIL_BYTES: usize = 8 << 20;

/// The entries of one type of change, such as the deletion of a topic.
#[derive(Clone, Debug, Default, PartialEq)]
struct EntriesOfType {
    size_bytes: usize,
    by_principal: OrdMap<String, EntriesOfPrincipal>,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct EntriesOfPrincipal {
    size_bytes: usize,
    ids: OrdSet<u64>,
}

/// The entries that the cluster keeps. A clone shares them with the original.
///
/// A full trail does not simply drop its oldest entry, because an application that creates topics or deletes records all
/// day would then erase every other change. It picks the type of change that takes the most room, and within that the
/// principal who takes the most, and drops the oldest of those entries.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AuditTrail {
    entries: OrdMap<u64, Arc<AuditEntry>>,
    by_type: OrdMap<(Kind, Action), EntriesOfType>,
    size_bytes: usize,
}

impl AuditTrail {
    /// Returns the id of the newest entry, which is never dropped, or 0 if there is none.
    pub fn last_id(&self) -> u64 {
        self.entries.get_max().map_or(0, |(id, _)| *id)
    }

    /// Returns how many entries have been dropped for lack of room.
    pub fn dropped_count(&self) -> u64 {
        self.last_id() - self.entries.len() as u64
    }

    /// Returns the entries whose ids are in `ids`, oldest first.
    pub fn entries(
        &self,
        ids: impl std::ops::RangeBounds<u64>,
    ) -> impl DoubleEndedIterator<Item = &AuditEntry> {
        self.entries.range(ids).map(|(_, entry)| &**entry)
    }

    /// Returns the entry that would follow the newest one.
    pub fn next_entry(&self, time_ms: i64, origin: Origin, change: Change) -> AuditEntry {
        AuditEntry {
            id: self.last_id() + 1,
            time_ms,
            origin,
            change,
        }
    }

    /// Adds an entry, or returns `None` if its id is not above all others.
    pub(in crate::metadata) fn push(&mut self, entry: &AuditEntry) -> Option<()> {
        if entry.id <= self.last_id() || entry.id == u64::MAX {
            return None;
        }
        let size_bytes = entry.size_bytes();
        while self.size_bytes + size_bytes > MAX_TRAIL_BYTES && self.drop_one().is_some() {}
        let change_type = (entry.change.kind, entry.change.action);
        let of_type = self.by_type.entry(change_type).or_default();
        let principal = entry.origin.principal.clone();
        let of_principal = of_type.by_principal.entry(principal).or_default();
        of_principal.ids.insert(entry.id);
        of_principal.size_bytes += size_bytes;
        of_type.size_bytes += size_bytes;
        self.size_bytes += size_bytes;
        self.entries.insert(entry.id, Arc::new(entry.clone()));
        Some(())
    }

    /// Drops one entry, or returns `None` if there is none.
    fn drop_one(&mut self) -> Option<()> {
        let (&change_type, of_type) = self.by_type.iter().max_by_key(|(_, it)| it.size_bytes)?;
        let principals = of_type.by_principal.values();
        let largest = principals.max_by_key(|it| (it.size_bytes, Reverse(it.ids.get_min())))?;
        let entry = self.entries.remove(largest.ids.get_min()?)?;

        let size_bytes = entry.size_bytes();
        let of_type = self.by_type.get_mut(&change_type)?;
        let of_principal = of_type.by_principal.get_mut(&entry.origin.principal)?;
        of_principal.ids.remove(&entry.id);
        of_principal.size_bytes -= size_bytes;
        if of_principal.ids.is_empty() {
            of_type.by_principal.remove(&entry.origin.principal);
        }
        of_type.size_bytes -= size_bytes;
        if of_type.by_principal.is_empty() {
            self.by_type.remove(&change_type);
        }
        self.size_bytes -= size_bytes;
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metadata::Image;
    use crate::metadata::audit::FieldChange;

    fn add(image: &mut Image, principal: &str, action: Action, field_count: usize) {
        let fields = (0..field_count).map(|index| FieldChange::new(index, Some(1), Some(2)));
        let change = Change::new(Kind::Topic, "orders", action).with_fields(fields);
        let origin = Origin::of_client(principal, "10.0.0.1", "", "");
        let entry = image.audit.next_entry(0, origin, change);
        image.replay(&entry.into()).unwrap();
    }

    #[test]
    fn a_flood_drops_only_its_own_oldest_entries_and_a_snapshot_keeps_the_rest() {
        let mut image = Image::default();
        add(&mut image, "User:app", Action::Delete, 1);
        add(&mut image, "User:admin", Action::DeleteRecords, 1);
        (0..200).for_each(|_| add(&mut image, "User:app", Action::DeleteRecords, 1000));

        let trail = &image.audit;
        let ids = Vec::from_iter(trail.entries(..).map(|entry| entry.id));
        let first_kept = 3 + trail.dropped_count();
        assert!(first_kept > 100);
        assert_eq!(ids, Vec::from_iter([1, 2].into_iter().chain(first_kept..=202)));
        let size_bytes: usize = trail.entries(..).map(AuditEntry::size_bytes).sum();
        assert!((MAX_TRAIL_BYTES * 9 / 10..=MAX_TRAIL_BYTES).contains(&size_bytes));

        let mut restored = Image::default();
        for record in image.snapshot_records() {
            restored.replay(&record).unwrap();
        }
        assert!(restored == image);
    }

    #[test]
    fn many_principals_do_not_drop_the_entries_of_another_type() {
        let mut image = Image::default();
        (0..3).for_each(|_| add(&mut image, "User:admin", Action::Alter, 1000));
        (0..200).for_each(|user| add(&mut image, &format!("User:{user}"), Action::Create, 1000));
        assert!(image.audit.dropped_count() > 100);
        assert_eq!(image.audit.entries(..=3).count(), 3);
    }
}
