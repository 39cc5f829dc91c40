//! What a shard hands to an I/O thread, and how the outcome gets back to the shard.

use std::any::Any;
use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::{Buf, Bytes};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{ReadWriteFlags, pwritev2, retry_on_intr};

/// What a job returned. A write returns `()`, whose box needs no allocation.
pub type Outcome = io::Result<Box<dyn Any + Send>>;

/// A job owns its descriptor and its buffer, so it is safe to run after the task that wanted it has gone.
pub enum Job {
    /// A write is not a [`Job::Call`], because boxing it would allocate on the path of every produce.
    Write {
        file: Arc<File>,
        position: u64,
        bytes: Bytes,
        flags: ReadWriteFlags,
    },
    Call(Box<dyn FnOnce() -> Box<dyn Any + Send> + Send>),
}

impl Job {
    /// Does the work with blocking calls. The job's buffer is released by the time this returns, so the shard can reuse
    /// it as soon as it has the outcome.
    pub fn run(self) -> Outcome {
        match self {
            Self::Write {
                file,
                mut position,
                mut bytes,
                flags,
            } => {
                while !bytes.is_empty() {
                    let written =
                        retry_on_intr(|| pwritev2(&file, &[IoSlice::new(&bytes)], position, flags))?;
                    if written == 0 {
                        return Err(io::ErrorKind::WriteZero.into());
                    }
                    position += written as u64;
                    bytes.advance(written);
                }
                Ok(Box::new(()))
            }
            Self::Call(call) => Ok(call()),
        }
    }
}

/// A finished job.
pub struct Completion {
    /// The job's key in the shard's `Operations`.
    pub key: usize,
    pub outcome: Outcome,
}

/// The finished jobs that the shard has yet to collect.
pub struct Completions {
    finished: Mutex<Vec<Completion>>,
    /// An eventfd in the shard's epoll set. It is not the one that other shards write to, because that one makes every
    /// task that waits for a channel poll again.
    event: OwnedFd,
}

impl Completions {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            finished: Mutex::default(),
            event: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }

    fn finished(&self) -> MutexGuard<'_, Vec<Completion>> {
        self.finished.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a completion. Only the first one since the shard last collected wakes the shard.
    pub fn push(&self, completion: Completion) {
        let mut finished = self.finished();
        finished.push(completion);
        let is_first = finished.len() == 1;
        drop(finished);
        if is_first {
            // The write fails only if the eventfd's counter is full, which takes 2^64 writes.
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }

    /// Moves all completions to the end of `out`.
    pub fn move_to(&self, out: &mut Vec<Completion>) {
        out.append(&mut self.finished());
    }
}
