//! Remembers where each log ended, so that a simulation can check that none comes back from a crash longer than it was.
//! A longer log would mean that something has brought back records which a truncation had removed. This module is
//! compiled only for tests.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Log;
use crate::protocol::ids::{Offset, Uuid};
use crate::runtime::env::Disk;

/// Identifies a log across restarts. The topic id tells a recreated topic from the one that had the directory before.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LogKey {
    dir: PathBuf,
    topic_id: Uuid,
}

impl LogKey {
    fn of<D: Disk>(log: &Log<D>) -> Self {
        // A log keeps its key when it moves between the data directories of a simulated host.
        let host_dir: PathBuf = log.dir().iter().take(2).collect();
        Self {
            dir: host_dir.join(log.dir().file_name().unwrap_or_default()),
            topic_id: log.id().topic_id,
        }
    }
}

/// The last known end offset of every log on this thread.
#[derive(Default)]
pub struct LogEnds {
    ends: BTreeMap<LogKey, Offset>,
    /// The directory of the last log that was opened with fewer records than it had before.
    pub last_shortened: Option<PathBuf>,
    /// A description of the last log that was opened with more records than it had before.
    pub complaint: Option<String>,
}

thread_local! {
    pub static LOG_ENDS: RefCell<LogEnds> = RefCell::default();
}

impl LogEnds {
    /// Records the end of a log that has just accepted a batch.
    pub fn note_append<D: Disk>(log: &Log<D>) {
        LOG_ENDS.with_borrow_mut(|all| all.ends.insert(LogKey::of(log), log.end_offset()));
    }

    /// Forgets the logs under `dir`, because the test has put other files in their place.
    pub fn forget_under(dir: &Path) {
        LOG_ENDS.with_borrow_mut(|all| all.ends.retain(|key, _| !key.dir.starts_with(dir)));
    }

    /// Compares the end of a log that has just been opened with its last known end.
    pub fn note_open<D: Disk>(log: &Log<D>) {
        let end = log.end_offset();
        LOG_ENDS.with_borrow_mut(|all| match all.ends.insert(LogKey::of(log), end) {
            // A follower that skips to its leader's start offset also has a later end, but it has no records.
            Some(before) if before < end && log.start_offset() < end => {
                let dir = log.dir().display();
                all.complaint = Some(format!(
                    "removed records are back: {dir} ended at {before}, and now at {end}"
                ));
            }
            Some(before) if before > end => all.last_shortened = Some(log.dir().to_owned()),
            _ => {}
        });
    }
}
