//! Consumes as a member of a group. A second thread sends the heartbeats and commits, so that the member
//! stays in the group while the output or a fetch blocks.

use std::error::Error;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use super::member::{AssignedPartition, Member};
use super::printer::Printer;
use super::reader::{Reader, Start};
use super::stdout_is_closed;
use crate::cli::retry::retry_for;
use crate::cli::stdout::print;
use crate::cli::{CommandResult, interrupt};
use crate::client::ClientError;

/// How often the heartbeat thread checks whether a heartbeat or a commit is due.
const HEARTBEAT_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a member sleeps when it has nothing to read.
const IDLE_PAUSE: Duration = Duration::from_millis(100);

/// The state of `raudal consume --group`, apart from the [`Member`] that both threads share.
pub struct GroupConsumer {
    pub reader: Reader,
    pub printer: Printer,
    /// Where to start in a partition that has no committed offset.
    pub start: Start,
    /// The number of partitions that the topic had when the command started. A partition that is added later
    /// holds only new records, so it is read from its beginning whatever `start` says.
    pub initial_partition_count: i32,
    pub follow: bool,
    /// How long to retry the final commit and leaving the group.
    pub retry_timeout: Duration,
}

impl GroupConsumer {
    /// Joins the group by calling `join`, prints records until done or interrupted, commits, and leaves.
    pub fn run(mut self, join: impl FnOnce() -> Result<Member, ClientError>) -> CommandResult {
        let stop = interrupt::watch()?;
        let member = &Mutex::new(join()?);
        let stop = &*stop;
        let result = thread::scope(|scope| {
            // Nothing is sent on this channel. Dropping the sender ends the heartbeat thread.
            let (still_reading, reading_ended) = mpsc::channel::<()>();
            let heartbeat_thread = scope.spawn(move || run_heartbeats(member, &reading_ended, stop));
            let printed = print(|out| self.print_until_done(member, stop, out));
            drop(still_reading);
            let heartbeats = heartbeat_thread
                .join()
                .expect("the heartbeat thread does not panic");
            printed.and(heartbeats.map_err(Into::into))
        });
        // After a client error, the retry timeout has usually been used up once already. Leaving then gets a
        // single attempt, so that the command does not wait that long again.
        let has_client_error = result.as_ref().is_err_and(|error| error.is::<ClientError>());
        let leave_timeout = if has_client_error {
            Duration::ZERO
        } else {
            self.retry_timeout
        };
        let left = retry_for(leave_timeout, || lock(member).leave());
        result.and(left.map_err(Into::into))
    }

    fn print_until_done(
        &mut self,
        member: &Mutex<Member>,
        stop: &AtomicBool,
        out: &mut impl Write,
    ) -> CommandResult {
        while !stop.load(Ordering::Relaxed) && !self.printer.is_done() && !stdout_is_closed() {
            if !self.step(member, out)? {
                break;
            }
        }
        Ok(())
    }

    /// Applies any change of the assignment, and prints one round of fetches. Returns `false` once the member has read
    /// its whole target assignment to the end, which never happens under `--follow`.
    fn step(&mut self, member: &Mutex<Member>, out: &mut impl Write) -> Result<bool, Box<dyn Error>> {
        let mut locked = lock(member);
        let newly_assigned = locked.reconcile()?;
        self.reader.retain(locked.owned());
        let is_reconciled = locked.is_reconciled();
        drop(locked);
        if let Some(newly_assigned) = newly_assigned {
            self.seek_assigned(newly_assigned)?;
            self.advance(member);
        }
        if !is_reconciled || self.reader.is_done() {
            if is_reconciled && !self.follow && lock(member).owns_target_assignment()? {
                return Ok(false);
            }
            thread::sleep(IDLE_PAUSE);
            return Ok(true);
        }
        let read = self
            .reader
            .read(|partition, range, batches| self.printer.print(partition, range, batches, out));
        out.flush()?;
        self.advance(member);
        read.map(|()| true)
    }

    /// Tells the member the offsets that it may commit.
    fn advance(&self, member: &Mutex<Member>) {
        let committable = |(partition, position)| (partition, self.printer.committable(partition, position));
        lock(member).advance(self.reader.positions().map(committable));
    }

    /// Positions the reader in each newly assigned partition, at its committed offset if it has one.
    fn seek_assigned(&mut self, newly_assigned: Vec<AssignedPartition>) -> CommandResult {
        self.reader.refresh()?;
        for AssignedPartition { partition, committed } in newly_assigned {
            let start = if partition < self.initial_partition_count {
                self.start
            } else {
                Start::Beginning
            };
            self.printer.restart(partition);
            self.reader
                .seek(partition, committed.map_or(start, Start::Committed))?;
        }
        Ok(())
    }
}

/// Sends heartbeats and commits until `reading_ended` is closed. On an error it sets `stop`, which ends the
/// reading too.
fn run_heartbeats(
    member: &Mutex<Member>,
    reading_ended: &Receiver<()>,
    stop: &AtomicBool,
) -> Result<(), ClientError> {
    while reading_ended.recv_timeout(HEARTBEAT_POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        lock(member)
            .heartbeat_and_commit()
            .inspect_err(|_| stop.store(true, Ordering::Relaxed))?;
    }
    Ok(())
}

fn lock(member: &Mutex<Member>) -> MutexGuard<'_, Member> {
    member.lock().expect("neither thread panics")
}
