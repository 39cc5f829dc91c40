//! Verifies the batches that a consumer of old records will ask for next, while it is busy with the last response.
//!
//! Bytes from the disk must be verified before they are sent. Without this step, the consumer would idle while the
//! broker verifies, and the broker would idle while the consumer handles the response.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use crate::protocol::ids::Offset;
use crate::runtime::env::{Env, Stream};
use crate::storage::log::Log;

/// The most partitions that are read ahead after one fetch. This keeps the list too small to need a memory charge.
const MAX_READS: usize = 256;

/// The read that a consumer's next fetch will probably need in one partition.
struct ExpectedRead<E: Env> {
    log: Rc<Log<E>>,
    offset: Offset,
    max_bytes: usize,
}

/// The reads that a consumer's next fetch will probably need.
pub struct ReadAhead<E: Env>(Vec<ExpectedRead<E>>);

impl<E: Env> Default for ReadAhead<E> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<E: Env> ReadAhead<E> {
    pub(super) fn add(&mut self, log: &Rc<Log<E>>, offset: Offset, max_bytes: usize) {
        if self.0.len() < MAX_READS {
            let log = log.clone();
            self.0.push(ExpectedRead {
                log,
                offset,
                max_bytes,
            });
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Makes the reads, which leaves their batches verified and in the page cache. It stops early once the client has
    /// sent its next request.
    pub async fn run(self, client: &impl Stream) {
        for read in self.0 {
            if poll_fn(|cx| Poll::Ready(client.poll_readable(cx).is_ready())).await {
                return;
            }
            if read.offset < read.log.local_start_offset() {
                continue;
            }
            // The log reports any damage that it finds, and the next fetch gets the error.
            let _ = read.log.read(read.offset, read.max_bytes, true).await;
        }
    }
}
