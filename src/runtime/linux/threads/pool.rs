//! A queue of jobs with a bounded number of threads, which start when they are needed and end when they are not.
//!
//! The threads share the shard's core, where each switch between threads costs as much as a small write. So only one
//! thread is *called*, that is woken or started, at a time. If it finds several jobs, it calls the next thread before it
//! begins. Jobs that block thus get a thread each, while one thread may finish a whole burst of jobs that do not.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::job::{Completion, Completions, Job};

/// A thread ends when it has had no job for this long.
const MAX_IDLE_TIME: Duration = Duration::from_secs(30);

pub struct Pool {
    thread_name: String,
    max_threads: usize,
    /// Only the shard and this pool's threads take this lock.
    state: Mutex<State>,
    completions: Arc<Completions>,
}

#[derive(Default)]
struct State {
    /// The jobs that no thread has taken yet, with their keys. The limits on the shard's tasks bound their number.
    jobs: VecDeque<(usize, Job)>,
    /// The threads that wait to be called. The last one is called first, so that surplus threads reach their idle time.
    idle: Vec<Thread>,
    thread_count: usize,
    /// Whether a thread has been called and has not looked at `jobs` yet.
    is_thread_called: bool,
}

impl Pool {
    pub fn new(max_threads: usize, completions: &Arc<Completions>) -> Arc<Self> {
        Arc::new(Self {
            thread_name: format!("{}-io", thread::current().name().unwrap_or("raudal")),
            max_threads,
            state: Mutex::default(),
            completions: completions.clone(),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues a job, whose outcome will arrive in the pool's [`Completions`] under `key`.
    pub fn submit(self: &Arc<Self>, key: usize, job: Job) {
        let mut state = self.state();
        state.jobs.push_back((key, job));
        let Err(error) = self.call_thread(state) else {
            return;
        };
        static WARNING: Once = Once::new();
        WARNING.call_once(|| {
            tracing::warn!(
                "cannot start a thread for disk I/O: {error}; requests will wait longer. Raise `ulimit -u`, or the \
                 container's limit on processes"
            );
        });
        // If the pool has no thread at all, blocking the shard is better than failing a write.
        let mut state = self.state();
        if state.thread_count == 0
            && let Some((key, job)) = state.jobs.pop_front()
        {
            drop(state);
            let outcome = job.run();
            self.completions.push(Completion { key, outcome });
        }
    }

    /// Wakes or starts a thread if a job is waiting and no thread is on its way. Otherwise, and after an error, the job
    /// goes to the next thread that becomes free.
    fn call_thread(self: &Arc<Self>, mut state: MutexGuard<'_, State>) -> io::Result<()> {
        if state.jobs.is_empty() || state.is_thread_called {
            return Ok(());
        }
        if let Some(thread) = state.idle.pop() {
            state.is_thread_called = true;
            // The woken thread may take over the core at once, and would then only wait for the lock.
            drop(state);
            thread.unpark();
        } else if state.thread_count < self.max_threads {
            let pool = self.clone();
            thread::Builder::new()
                .name(self.thread_name.clone())
                .spawn(move || pool.run_thread())?;
            state.is_thread_called = true;
            state.thread_count += 1;
        }
        Ok(())
    }

    fn run_thread(self: &Arc<Self>) {
        loop {
            let mut state = self.state();
            state.is_thread_called = false;
            let mut next = self.take_job_or_become_idle(state);
            while let Some((key, job)) = next {
                let outcome = job.run();
                // The shard often answers a completion with a new job. By then this thread must count as idle, or the
                // shard would call a second one.
                next = self.take_job_or_become_idle(self.state());
                self.completions.push(Completion { key, outcome });
            }
            if !self.wait_until_called() {
                return;
            }
        }
    }

    fn take_job_or_become_idle(self: &Arc<Self>, mut state: MutexGuard<'_, State>) -> Option<(usize, Job)> {
        let job = state.jobs.pop_front();
        match job {
            // If no further thread can be started, this one does the remaining jobs too.
            Some(_) => drop(self.call_thread(state)),
            None => state.idle.push(thread::current()),
        }
        job
    }

    /// Puts an idle thread to sleep until it is called. Returns `false` if the thread has left the pool instead.
    fn wait_until_called(&self) -> bool {
        let own_id = thread::current().id();
        let deadline = Instant::now() + MAX_IDLE_TIME;
        loop {
            thread::park_timeout(deadline.saturating_duration_since(Instant::now()));
            let mut state = self.state();
            let Some(place) = state.idle.iter().position(|thread| thread.id() == own_id) else {
                return true;
            };
            if Instant::now() >= deadline {
                state.idle.remove(place);
                state.thread_count -= 1;
                return false;
            }
        }
    }
}
