//! A copy of a request's bytes, which frees the connection's read buffer while the request waits for its turn.

use super::transfer_progress::MemoryPermit;
use crate::protocol::wire::RequestHeader;
use crate::runtime::env::BufferPool;

/// A request that has not been decoded yet. A handler drops the frame as soon as it has decoded the request, because a
/// long wait, as in Fetch or JoinGroup, would otherwise hold memory that other connections need to receive requests.
pub struct RequestFrame<'a> {
    pub header: RequestHeader,
    pub bytes: Vec<u8>,
    buffers: &'a BufferPool,
    /// The memory that was reserved to receive the request, if it is a large one.
    _permit: Option<MemoryPermit<'a>>,
}

impl<'a> RequestFrame<'a> {
    /// Copies `frame` into a buffer from the pool, which gets the buffer back when the copy is dropped.
    pub fn copy(
        header: RequestHeader,
        frame: &[u8],
        buffers: &'a BufferPool,
        permit: Option<MemoryPermit<'a>>,
    ) -> Self {
        let mut bytes = buffers.take(frame.len());
        bytes.extend_from_slice(frame);
        Self {
            header,
            bytes,
            buffers,
            _permit: permit,
        }
    }
}

impl Drop for RequestFrame<'_> {
    fn drop(&mut self) {
        self.buffers.give_back(std::mem::take(&mut self.bytes));
    }
}
