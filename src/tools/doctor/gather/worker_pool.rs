//! Runs jobs on threads, and stops waiting for them at a deadline. A step is one call of [`WorkerPool::run`], such as
//! one round of sampling the brokers.

use std::time::{Duration, Instant};

use crate::client::{self, Connection};
use crate::tools::doctor::report::{Cause, UncheckedList};

/// The longest wait for a connection. It is long enough for one lost SYN to be sent again.
const MAX_CONNECT_TIMEOUT: Duration = Duration::from_millis(2500);
/// A job starts no new request once its step has lasted this many request timeouts. The pool stops waiting for the job
/// one timeout later.
const TIMEOUTS_PER_STEP: u32 = 3;

/// Runs jobs in parallel. It starts new threads for each step, and keeps none between steps.
pub struct WorkerPool {
    options: client::Options,
}

/// The connection options and the deadline of one job, and the list of what the job could not check.
pub struct JobContext {
    pub options: client::Options,
    pub unchecked: UncheckedList,
    deadline: Instant,
}

impl JobContext {
    pub fn open(&self, address: &str) -> client::Result<Connection> {
        Connection::open(address, &self.options)
    }

    /// Makes a request about `count` things of the kind `what`, unless the deadline has passed. If there is no time
    /// left or the request fails, lists those things as unchecked and returns `None`.
    pub fn try_request<T>(
        &mut self,
        what: &'static str,
        count: usize,
        request: impl FnOnce() -> client::Result<T>,
    ) -> Option<T> {
        if Instant::now() >= self.deadline {
            self.unchecked.add(what, Cause::Failed, count, OUT_OF_TIME);
            return None;
        }
        self.unchecked.ok_or_add(what, count, request())
    }
}

const OUT_OF_TIME: &str = "the time for this step ran out; a longer --timeout allows more";

impl WorkerPool {
    pub fn new(options: &client::Options, timeout: Duration) -> Self {
        let connect_timeout = timeout.min(MAX_CONNECT_TIMEOUT);
        Self {
            options: client::Options {
                connect_timeout,
                request_timeout: timeout,
                ..options.clone()
            },
        }
    }

    /// Runs `work` on each job, and returns the results of the jobs that finish in time, in any order. The other jobs
    /// are listed as unchecked. A name lookup has no timeout, and neither has a response that trickles in, so a late
    /// thread is not joined and is left to end by itself.
    pub fn run<J: Send + 'static, R: Send + 'static>(
        &self,
        what: &'static str,
        jobs: Vec<J>,
        max_threads: usize,
        unchecked: &mut UncheckedList,
        work: fn(J, &mut JobContext) -> R,
    ) -> Vec<R> {
        let count = jobs.len();
        let timeout = self.options.request_timeout;
        let deadline = Instant::now() + timeout * TIMEOUTS_PER_STEP;
        let (job_sender, job_receiver) = flume::bounded(count);
        let (result_sender, results) = flume::bounded(count);
        jobs.into_iter().for_each(|job| drop(job_sender.send(job)));
        let mut reason = OUT_OF_TIME.to_owned();
        for _ in 0..count.min(max_threads) {
            let job_receiver = job_receiver.clone();
            let result_sender = result_sender.clone();
            let options = self.options.clone();
            let run = move || {
                for job in job_receiver.try_iter().take_while(|_| Instant::now() < deadline) {
                    let mut context = JobContext {
                        options: options.clone(),
                        unchecked: UncheckedList::default(),
                        deadline,
                    };
                    let result = work(job, &mut context);
                    drop(result_sender.send((result, context.unchecked)));
                }
            };
            if let Err(error) = std::thread::Builder::new().name("doctor".to_owned()).spawn(run) {
                reason = format!("cannot start a thread: {error}");
            }
        }
        drop(result_sender);
        let mut done = Vec::new();
        while let Ok((result, job_unchecked)) = results.recv_deadline(deadline + timeout) {
            unchecked.merge(job_unchecked);
            done.push(result);
        }
        unchecked.add(what, Cause::Failed, count - done.len(), reason);
        done
    }
}
