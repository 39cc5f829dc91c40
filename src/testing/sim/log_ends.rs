//! Remembers where each log ended, to check that none comes back from a crash longer than it was. That would mean
//! that something has brought back records which a truncation had removed.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::protocol::ids::{Offset, Uuid};
use crate::runtime::env::Disk;
use crate::storage::log::Log;

#[derive(Default)]
pub struct LogEnds {
    ends: BTreeMap<(PathBuf, Uuid), Offset>,
    /// The directory of the last log that was opened with fewer records than before.
    pub last_shortened: Option<PathBuf>,
    pub complaint: Option<String>,
}

thread_local! {
    pub static LOG_ENDS: RefCell<LogEnds> = RefCell::default();
}

impl LogEnds {
    pub fn note_append<D: Disk>(log: &Log<D>) {
        LOG_ENDS.with_borrow_mut(|all| all.ends.insert(key(log), log.end_offset()));
    }

    /// Somebody has put other files in the place of the logs under `dir`.
    pub fn forget_under(dir: &Path) {
        LOG_ENDS.with_borrow_mut(|all| all.ends.retain(|(log_dir, _), _| !log_dir.starts_with(dir)));
    }

    pub fn note_open<D: Disk>(log: &Log<D>) {
        let end = log.end_offset();
        LOG_ENDS.with_borrow_mut(|all| match all.ends.insert(key(log), end) {
            // A follower that skips to its leader's start has a later end, and no records.
            Some(before) if before < end && log.start_offset() < end => {
                let dir = log.dir().display();
                all.complaint =
                    Some(format!("removed records are back: {dir} ended at {before}, and now at {end}"));
            }
            Some(before) if before > end => all.last_shortened = Some(log.dir().to_owned()),
            _ => {}
        });
    }
}

fn key<D: Disk>(log: &Log<D>) -> (PathBuf, Uuid) {
    (log.dir().to_owned(), log.id().topic_id)
}
