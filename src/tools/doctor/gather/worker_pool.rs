//! Runs the jobs of one step on threads, and stops waiting for them at a deadline.

use std::time::{Duration, Instant};

use crate::client::{self, Connection};
use crate::tools::doctor::report::{Cause, Gaps};

/// Enough for one lost SYN to be sent again.
const LONGEST_CONNECT: Duration = Duration::from_millis(2500);
/// A job starts no request after this many timeouts, and is given up on one timeout later.
const TIMEOUTS_PER_STEP: u32 = 3;

pub struct Crew {
    options: client::Options,
}

/// What a job works with.
pub struct Shift {
    pub options: client::Options,
    pub gaps: Gaps,
    deadline: Instant,
}

impl Shift {
    pub fn open(&self, address: &str) -> client::Result<Connection> {
        Connection::open(address, &self.options)
    }

    /// Makes a request about `count` of `what` if there is time for it, and notes them if it brings nothing.
    pub fn ask<T>(
        &mut self,
        what: &'static str,
        count: usize,
        request: impl FnOnce() -> client::Result<T>,
    ) -> Option<T> {
        if Instant::now() >= self.deadline {
            self.gaps.note(what, Cause::Failed, count, OUT_OF_TIME);
            return None;
        }
        self.gaps.take(what, count, request())
    }
}

const OUT_OF_TIME: &str = "the time for this step ran out; a longer --timeout allows more";

impl Crew {
    pub fn new(options: &client::Options, timeout: Duration) -> Self {
        let connect_timeout = timeout.min(LONGEST_CONNECT);
        Self { options: client::Options { connect_timeout, request_timeout: timeout, ..options.clone() } }
    }

    /// The results of the jobs that finish in time, in any order. A name lookup has no timeout, and neither
    /// has a reply that trickles in, so a thread that is late is left to end by itself.
    pub fn run<J: Send + 'static, R: Send + 'static>(
        &self,
        what: &'static str,
        jobs: Vec<J>,
        at_once: usize,
        gaps: &mut Gaps,
        work: fn(J, &mut Shift) -> R,
    ) -> Vec<R> {
        let count = jobs.len();
        let timeout = self.options.request_timeout;
        let deadline = Instant::now() + timeout * TIMEOUTS_PER_STEP;
        let (jobs_to, waiting) = flume::bounded(count);
        let (results_to, results) = flume::bounded(count);
        jobs.into_iter().for_each(|job| drop(jobs_to.send(job)));
        let mut reason = OUT_OF_TIME.to_owned();
        for _ in 0..count.min(at_once) {
            let waiting = waiting.clone();
            let results_to = results_to.clone();
            let options = self.options.clone();
            let run = move || {
                for job in waiting.try_iter().take_while(|_| Instant::now() < deadline) {
                    let mut shift = Shift { options: options.clone(), gaps: Gaps::default(), deadline };
                    let result = work(job, &mut shift);
                    drop(results_to.send((result, shift.gaps)));
                }
            };
            if let Err(error) = std::thread::Builder::new().name("doctor".to_owned()).spawn(run) {
                reason = format!("cannot start a thread: {error}");
            }
        }
        drop(results_to);
        let mut done = Vec::new();
        while let Ok((result, more)) = results.recv_deadline(deadline + timeout) {
            gaps.merge(more);
            done.push(result);
        }
        gaps.note(what, Cause::Failed, count - done.len(), reason);
        done
    }
}
