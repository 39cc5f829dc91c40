//! Collects the changes of the logs' share states, just before a group is written. All the acknowledgements that a
//! partition has taken since the last group thus become one entry.

use std::rc::Rc;

use super::format::EntryHeader;
use super::{Journal, State};
use crate::runtime::env::Disk;
use crate::storage::log::Log;

impl<D: Disk> Journal<D> {
    /// Notes that the share state of `log` has changed. Returns `false` if the change must be stored through its file
    /// instead. After `true`, the journal later calls [`Log::collect_share_changes`].
    pub(in crate::storage) fn expect_share_change(&self, log: &Rc<Log<D>>) -> bool {
        if self.max_share_change_bytes == 0 {
            return false;
        }
        if self.state.get() == State::Unused {
            self.start(&log.storage);
        }
        if !self.takes_entries() {
            return false;
        }
        let mut logs = self.logs_with_share_changes.borrow_mut();
        if logs.is_empty() {
            self.writable.notify();
        }
        logs.push(Rc::downgrade(log));
        true
    }

    /// Adds an entry for each log whose share state has changed. Without `has_room`, the changes bypass the journal.
    #[inline]
    pub(super) fn collect_share_changes(&self, has_room: bool) {
        let next = || self.logs_with_share_changes.borrow_mut().pop();
        while let Some(log) = next() {
            let Some(log) = log.upgrade() else { continue };
            log.collect_share_changes(|version, change| {
                let fits = has_room && change.len() <= self.max_share_change_bytes && self.takes_entries();
                if fits {
                    let header = EntryHeader::of_share_change(log.id());
                    self.queue.borrow_mut().push(&log, &header, version, &[], change);
                }
                fits
            });
        }
    }
}
