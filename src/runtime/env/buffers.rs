//! A shard's pool of spare buffers. Connections and logs borrow a buffer only while they hold bytes, so that idle ones
//! use no memory and busy ones do not allocate.

use std::cell::{Cell, RefCell};

use bytes::{Buf, BytesMut};

/// The alignment for direct I/O. It is a multiple of the sector size of every common disk.
pub const DIRECT_IO_BYTES: usize = 4096;

const SMALLEST_BYTES: usize = 256;
const LARGEST_BYTES: usize = 4 << 20;
/// The number of size classes: one for each power of two from the smallest size to the largest.
const CLASSES: usize = (LARGEST_BYTES / SMALLEST_BYTES).ilog2() as usize + 1;
/// This is the default memory for a shard's tails, which may all be written, and so given back, at about the same time.
const MAX_SPARE_BYTES: usize = 64 << 20;

/// Keeps spare buffers by size class, up to [`MAX_SPARE_BYTES`] in all.
#[derive(Default)]
pub struct BufferPool {
    spare: RefCell<[Vec<Vec<u8>>; CLASSES]>,
    spare_bytes: Cell<usize>,
    /// For each size class, the fewest spare buffers that it has had since the last trim. That many were not needed in
    /// that time, so the next trim frees them.
    unused: [Cell<usize>; CLASSES],
}

fn class_of(capacity: usize) -> usize {
    (capacity / SMALLEST_BYTES).ilog2() as usize
}

impl BufferPool {
    /// Returns an empty buffer with a capacity of at least `len` bytes.
    pub fn take(&self, len: usize) -> Vec<u8> {
        if len > LARGEST_BYTES {
            return Vec::with_capacity(len);
        }
        let capacity = len.max(SMALLEST_BYTES).next_power_of_two();
        let class = class_of(capacity);
        let mut spare = self.spare.borrow_mut();
        let Some(buffer) = spare[class].pop() else {
            return Vec::with_capacity(capacity);
        };
        self.spare_bytes.update(|bytes| bytes - buffer.capacity());
        self.unused[class].update(|unused| unused.min(spare[class].len()));
        buffer
    }

    /// Keeps a buffer for reuse. The buffer is freed instead if the pool is full or has no class for its size.
    pub fn give_back(&self, mut buffer: Vec<u8>) {
        let capacity = buffer.capacity();
        if (SMALLEST_BYTES..=LARGEST_BYTES).contains(&capacity)
            && self.spare_bytes.get() + capacity <= MAX_SPARE_BYTES
        {
            buffer.clear();
            self.spare_bytes.update(|bytes| bytes + capacity);
            self.spare.borrow_mut()[class_of(capacity)].push(buffer);
        }
    }

    /// Makes sure that `buffer` has the capacity for `more` further bytes.
    #[inline]
    pub fn reserve(&self, buffer: &mut Vec<u8>, more: usize) {
        if buffer.capacity() - buffer.len() < more {
            self.reallocate(buffer, 0, (buffer.len() + more).max(2 * buffer.len()));
        }
    }

    /// Moves the bytes of `buffer` from `start` on into a pooled buffer with a capacity of at least `len`, which takes
    /// its place. The old buffer goes back to the pool.
    pub fn reallocate(&self, buffer: &mut Vec<u8>, start: usize, len: usize) {
        let mut replacement = self.take(len);
        replacement.extend_from_slice(&buffer[start..]);
        self.give_back(std::mem::replace(buffer, replacement));
    }

    /// Frees the buffers that nobody has borrowed since the last call.
    pub fn trim(&self) {
        for (spare, unused) in self.spare.borrow_mut().iter_mut().zip(&self.unused) {
            let freed_bytes: usize = spare.drain(..unused.get()).map(|buffer| buffer.capacity()).sum();
            self.spare_bytes.update(|bytes| bytes - freed_bytes);
            unused.set(spare.len());
        }
    }
}

/// Prepares an empty `buffer` to take `len` bytes, starting at an address that direct I/O accepts.
pub fn align_for_direct_io(buffer: &mut BytesMut, len: usize) {
    if !buffer.try_reclaim(len + DIRECT_IO_BYTES) {
        *buffer = BytesMut::with_capacity(len + DIRECT_IO_BYTES);
    }
    let padding_bytes = buffer.as_ptr().align_offset(DIRECT_IO_BYTES);
    buffer.resize(padding_bytes, 0);
    buffer.advance(padding_bytes);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_reused_under_a_bound_and_freed_when_unused() {
        let pool = BufferPool::default();
        let buffer = pool.take(1000);
        let address = buffer.as_ptr();
        pool.give_back(buffer);
        let again = pool.take(600);
        assert_eq!(again.as_ptr(), address);
        (0..100).for_each(|_| pool.give_back(Vec::with_capacity(1 << 20)));
        pool.trim();
        assert_eq!(pool.spare_bytes.get(), MAX_SPARE_BYTES);
        pool.give_back(pool.take(1 << 20));
        pool.trim();
        assert_eq!(pool.spare_bytes.get(), 1 << 20);
        pool.trim();
        assert_eq!(pool.spare_bytes.get(), 0);
    }
}
