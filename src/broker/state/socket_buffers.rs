//! The buffer pool of a shard's connections.

use std::ops::Deref;
use std::rc::Rc;

use crate::runtime::env::{BufferPool, Disk};
use crate::storage::log::Storage;

/// A handle to the shard's buffer pool. Sockets and logs share one pool, so that one limit bounds all spare buffers.
pub struct SocketBuffers<D: Disk>(Rc<Storage<D>>);

impl<D: Disk> SocketBuffers<D> {
    pub fn shared_with(storage: &Rc<Storage<D>>) -> Self {
        Self(storage.clone())
    }
}

impl<D: Disk> Clone for SocketBuffers<D> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<D: Disk> Deref for SocketBuffers<D> {
    type Target = BufferPool;

    #[inline]
    fn deref(&self) -> &BufferPool {
        &self.0.buffers
    }
}
