//! Verifies the batches that a consumer of old records will ask for next, while it is busy with the last response.
//!
//! Bytes from the disk must be verified before they are sent. Without this step, the broker and the consumer would
//! take turns, and each would idle while the other works.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use crate::protocol::ids::Offset;
use crate::runtime::env::{Env, Stream};
use crate::storage::log::Log;

/// The read that a consumer's next fetch will probably need in one partition.
pub(super) struct ExpectedRead<E: Env> {
    pub log: Rc<Log<E>>,
    pub offset: Offset,
    pub max_bytes: usize,
}

/// Makes these reads, which leaves their batches verified and in the page cache. It stops early once the client has
/// sent its next request.
pub(super) async fn read_ahead<E: Env>(reads: Vec<ExpectedRead<E>>, client: &impl Stream) {
    for read in reads {
        if poll_fn(|cx| Poll::Ready(client.poll_readable(cx).is_ready())).await {
            return;
        }
        // The log reports any damage that it finds, and the next fetch gets the error.
        let _ = read.log.read(read.offset, read.max_bytes, true).await;
    }
}
