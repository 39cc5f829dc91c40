//! A request that has left its connection's read buffer, because its answer may take long.

use super::client_session::Holding;
use crate::protocol::wire::RequestHeader;
use crate::runtime::env::BufferPool;

/// An API drops it once the request is decoded and charged for, so that no wait holds the memory for arriving requests.
pub struct Frame<'a> {
    pub header: RequestHeader,
    pub bytes: Vec<u8>,
    buffers: &'a BufferPool,
    _room: Option<Holding<'a>>,
}

impl<'a> Frame<'a> {
    pub fn copy(
        header: RequestHeader,
        frame: &[u8],
        buffers: &'a BufferPool,
        room: Option<Holding<'a>>,
    ) -> Self {
        let mut bytes = buffers.take(frame.len());
        bytes.extend_from_slice(frame);
        Self { header, bytes, buffers, _room: room }
    }
}

impl Drop for Frame<'_> {
    fn drop(&mut self) {
        self.buffers.give_back(std::mem::take(&mut self.bytes));
    }
}
