//! Reads the logs of this thread's seeds: counts what happens, and allows no error without a cause.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;

use tracing::Level;

use super::unclean::UNCLEAN_ELECTION;
use super::{Host, world};

/// The paths that a run of many seeds must take, each by the words that it logs.
const MILESTONES: &[&str] = &[
    "aborted batch passed over",
    "all power cut at once",
    "another shard count",
    "bit flipped",
    "bit rot",
    "clean stop",
    "commit acknowledged",
    "compacted replica",
    "copying a partition afresh",
    "directory emptied",
    "election from the ELR",
    "election of the longest log",
    "exit with an error",
    "ignoring the end of a journal",
    "moved between shards",
    "node rolled back",
    "one-way partition",
    "partition rolled back",
    "pause",
    "planned change",
    "power cut",
    "read from a follower",
    "reassignment accepted",
    "records deleted",
    "repaired offsets",
    "replayed the journal",
    "retry acknowledged",
    "skip past retention",
    "split",
    "this node has lost its lease",
    "too few replicas",
    "took the metadata from the controller's snapshot",
    "topic deleted",
    "transaction aborted",
    "transaction committed",
    "transaction left to time out",
    "truncating to follow the leader",
    UNCLEAN_ELECTION,
    "voter added",
    "voter removed",
    "wall clock set",
    "wipe",
];

pub type Counts = BTreeMap<&'static str, u64>;

thread_local! {
    /// A panic in the middle of logging would leave its line in the thread's buffer.
    static COMPLAINT: RefCell<Option<String>> = const { RefCell::new(None) };
    static COUNTS: RefCell<Counts> = RefCell::new(MILESTONES.iter().map(|&words| (words, 0)).collect());
}

pub fn note(what: &str, detail: impl Debug) {
    tracing::info!("{what}: {detail:?}");
}

/// How often this thread has passed each milestone.
pub fn counts() -> Counts {
    COUNTS.with_borrow(Counts::clone)
}

/// An error that was logged without a cause since the last call.
pub fn take_complaint() -> Option<String> {
    COMPLAINT.take()
}

struct Reader {
    prints: bool,
}

impl io::Write for Reader {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(bytes);
        let host = Host::current();
        if self.prints {
            print!("{:10.6} {} {line}", world(|world| world.clock.elapsed.as_secs_f64()), host.name());
        }
        if line.starts_with("ERROR") && !host.has_faulty_disk() && !host.has_been_harmed() {
            COMPLAINT.set(Some(format!("{host:?} has a sound disk, but logs {line}")));
        }
        let message = line.trim_start().split_once(' ').map_or("", |(_level, message)| message);
        COUNTS.with_borrow_mut(|counts| {
            counts
                .iter_mut()
                .filter(|(words, _)| message.starts_with(**words))
                .for_each(|(_, count)| *count += 1);
        });
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// If it `prints`, each line gets its simulated time and its host, and the clients say more.
pub fn kept<T>(prints: bool, work: impl FnOnce() -> T) -> T {
    let logs =
        tracing_subscriber::fmt().without_time().with_target(false).with_writer(move || Reader { prints });
    tracing::subscriber::with_default(
        logs.with_max_level(if prints { Level::DEBUG } else { Level::INFO }).finish(),
        work,
    )
}
