//! Consumes as a member of a group. A second thread sends the heartbeats and commits, so that the member
//! stays in the group while the output or a fetch blocks.

use std::error::Error;
use std::io::Write;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use super::member::{Member, Taken};
use super::printer::Printer;
use super::reader::{Reader, Start};
use super::stdout_is_closed;
use crate::cli::records::print;
use crate::cli::retry::retry_for;
use crate::cli::{Outcome, interrupt};
use crate::client::ClientError;

/// How often the heartbeat thread checks whether a heartbeat or a commit is due.
const TICK: Duration = Duration::from_millis(20);
/// How long a member sleeps when it has nothing to read.
const IDLE: Duration = Duration::from_millis(100);

/// The state of `raudal consume --group`, apart from the [`Member`] that both threads share.
pub struct InGroup {
    pub reader: Reader,
    pub printer: Printer,
    /// Where to start in a partition that has no committed offset.
    pub start: Start,
    /// The number of partitions that the topic had when the command started. A partition that is added later
    /// holds only new records, so it is read from its beginning whatever `start` says.
    pub first_partitions: i32,
    pub follow: bool,
    pub patience: Duration,
}

impl InGroup {
    pub fn run(mut self, join: impl FnOnce() -> Result<Member, ClientError>) -> Outcome {
        let stop = interrupt::watch()?;
        let member = &Mutex::new(join()?);
        let stop = &*stop;
        let (read, kept_alive) = thread::scope(|scope| {
            let (reading, has_ended) = mpsc::channel::<()>();
            let keeper = scope.spawn(move || {
                while has_ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                    lock(member).keep_alive().inspect_err(|_| stop.store(true, Ordering::Relaxed))?;
                }
                Ok::<_, ClientError>(())
            });
            let read = print(|out| {
                while !stop.load(Ordering::Relaxed) && !self.printer.is_done() && !stdout_is_closed() {
                    if !self.step(member, out)? {
                        break;
                    }
                }
                Ok(())
            });
            drop(reading);
            (read, keeper.join().expect("the heartbeat thread does not panic"))
        });
        let outcome = read.and(kept_alive.map_err(Into::into));
        // A broker that has been waited for in vain is not waited for again.
        let is_away = outcome.as_ref().is_err_and(|error| error.is::<ClientError>());
        let left = retry_for(if is_away { Duration::ZERO } else { self.patience }, || lock(member).leave());
        outcome.and(left.map_err(Into::into))
    }

    /// Applies any change of the assignment, and prints one round of fetches. Returns `false` once nothing is
    /// left to read.
    fn step(&mut self, member: &Mutex<Member>, out: &mut impl Write) -> Result<bool, Box<dyn Error>> {
        let mut locked = lock(member);
        let taken = locked.reconcile()?;
        self.reader.retain(locked.owned());
        let is_reconciled = locked.is_reconciled();
        drop(locked);
        if let Some(taken) = taken {
            self.place(taken)?;
            lock(member).advance(self.reader.positions());
        }
        if !is_reconciled || self.reader.is_done() {
            if is_reconciled && !self.follow && lock(member).has_its_share()? {
                return Ok(false);
            }
            thread::sleep(IDLE);
            return Ok(true);
        }
        let read =
            self.reader.read(|partition, range, batches| self.printer.print(partition, range, batches, out));
        out.flush()?;
        lock(member).advance(self.reader.positions());
        read.map(|()| true)
    }

    fn place(&mut self, taken: Taken) -> Outcome {
        self.reader.refresh()?;
        taken.into_iter().try_for_each(|(partition, committed)| {
            let start = if partition < self.first_partitions { self.start } else { Start::Beginning };
            self.reader.seek(&[partition as usize], committed.map_or(start, Start::Committed))
        })
    }
}

fn lock(member: &Mutex<Member>) -> MutexGuard<'_, Member> {
    member.lock().expect("neither thread panics")
}
