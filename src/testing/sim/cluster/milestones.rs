//! Scans the log output of the simulations on this thread. It counts milestones, which are log lines that show that a
//! rare code path ran, and it detects errors that no injected fault explains.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;

use tracing::Level;

use super::unclean_election::UNCLEAN_ELECTION;
use super::{SimHost, world};

/// The events that a run of many seeds must reach, each given by the start of its log message.
const MILESTONES: &[&str] = &[
    "aborted batch passed over",
    "all power cut at once",
    "another shard count",
    "balancing the shards",
    "bit flipped",
    "bit rot",
    "clean stop",
    "commit acknowledged",
    "compacted replica",
    "copying a partition afresh",
    "dead letters read",
    "deleted unused objects",
    "directory emptied",
    "disk replaced",
    "election from the ELR",
    "election of the longest log",
    "exit with an error",
    "ignoring the end of a journal",
    "moved a replica",
    "moved between shards",
    "node rolled back",
    "node unregistered",
    "object store down",
    "one-way partition",
    "partition rolled back",
    "pause",
    "planned change",
    "power cut",
    "promoting a substitute",
    "read from a follower",
    "read from the object store",
    "reassignment accepted",
    "record redelivered",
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

/// The number of times that each milestone was reached.
pub type Counts = BTreeMap<&'static str, u64>;

thread_local! {
    /// The last error that no injected fault explains. It is stored instead of panicking at once, because a panic in
    /// the middle of logging would leave the line in the thread's log buffer.
    static UNEXPECTED_ERROR: RefCell<Option<String>> = const { RefCell::new(None) };
    static COUNTS: RefCell<Counts> = RefCell::new(MILESTONES.iter().map(|&words| (words, 0)).collect());
}

/// Logs an event of the simulation. The event is counted if it is one of the [`MILESTONES`].
pub fn record(what: &str, detail: impl Debug) {
    tracing::info!("{what}: {detail:?}");
}

/// Returns how often this thread has reached each milestone.
pub fn counts() -> Counts {
    COUNTS.with_borrow(Counts::clone)
}

/// Returns an error that a node with a healthy disk has logged since the last call, if there is one.
pub fn take_unexpected_error() -> Option<String> {
    UNEXPECTED_ERROR.take()
}

/// The writer that receives each log line.
struct LogScanner {
    prints: bool,
}

impl io::Write for LogScanner {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(bytes);
        let host = SimHost::current();
        if self.prints {
            print!(
                "{:10.6} {} {line}",
                world(|world| world.clock.elapsed.as_secs_f64()),
                host.name()
            );
        }
        if line.starts_with("ERROR") && !host.has_faulty_disk() && !host.has_damaged_files() {
            UNEXPECTED_ERROR.set(Some(format!("{host:?} has a sound disk, but logs {line}")));
        }
        let message = line
            .trim_start()
            .split_once(' ')
            .map_or("", |(_level, message)| message);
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

/// Runs `work` while scanning its log output. If `prints` is set, also prints each line with its simulated time and its
/// host, including the clients' debug lines.
pub fn with_log_scanner<T>(prints: bool, work: impl FnOnce() -> T) -> T {
    let logs = tracing_subscriber::fmt()
        .without_time()
        .with_target(false)
        .with_writer(move || LogScanner { prints });
    tracing::subscriber::with_default(
        logs.with_max_level(if prints { Level::DEBUG } else { Level::INFO })
            .finish(),
        work,
    )
}
