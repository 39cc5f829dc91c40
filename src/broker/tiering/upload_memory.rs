//! A shard's memory for the segments that it is uploading.
//!
//! The allocator gives a buffer of this size back to the system soon after it is freed. A new buffer for each segment
//! would therefore cost the shard a page fault for every 4 KiB, while producers wait. So the buffers are used again.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::runtime::env::{Budget, Share};

/// The most that the buffers take, whether they are in use or spare.
const CAPACITY_BYTES: usize = 96 << 20;
/// A spare buffer is freed if no upload has needed it for this long.
const KEPT_FOR: Duration = Duration::from_secs(10);
/// The allocator itself uses smaller buffers again. Leaving them out also keeps the list of spare ones short.
const MIN_KEPT_BYTES: usize = 1 << 20;

struct Spare {
    buffer: Vec<u8>,
    since: Instant,
}

pub(super) struct UploadMemory {
    in_use: Budget,
    /// The spare buffers, oldest first.
    spare: RefCell<Vec<Spare>>,
}

impl Default for UploadMemory {
    fn default() -> Self {
        Self {
            in_use: Budget::new(CAPACITY_BYTES),
            spare: RefCell::default(),
        }
    }
}

impl UploadMemory {
    /// Waits for an empty buffer with a capacity of `size_bytes`, which counts as in use until its share is dropped.
    pub async fn take(&self, size_bytes: usize) -> (Vec<u8>, Share<'_>) {
        let share = self.in_use.take(size_bytes).await;
        let mut spare = self.spare.borrow_mut();
        let found = spare.iter().rposition(|it| it.buffer.capacity() == size_bytes);
        let buffer = found.map_or_else(|| Vec::with_capacity(size_bytes), |at| spare.remove(at).buffer);
        self.make_room(&mut spare);
        (buffer, share)
    }

    /// Keeps the buffer of a finished upload, unless a request that was given up still refers to it.
    pub fn give_back(&self, bytes: Bytes, share: Share<'_>, now: Instant) {
        drop(share);
        if let Ok(mut buffer) = bytes.try_into_mut().map(Vec::from)
            && buffer.capacity() >= MIN_KEPT_BYTES
        {
            buffer.clear();
            let mut spare = self.spare.borrow_mut();
            spare.push(Spare { buffer, since: now });
            self.make_room(&mut spare);
        }
    }

    /// Frees the oldest spare buffers until all buffers together are within the capacity.
    fn make_room(&self, spare: &mut Vec<Spare>) {
        let mut spare_bytes: usize = spare.iter().map(|it| it.buffer.capacity()).sum();
        while spare_bytes > CAPACITY_BYTES.saturating_sub(self.in_use.used()) {
            spare_bytes -= spare.remove(0).buffer.capacity();
        }
    }

    pub fn free_unused(&self, now: Instant) {
        self.spare.borrow_mut().retain(|it| now < it.since + KEPT_FOR);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn buffers_are_used_again_within_the_capacity_and_freed_when_unused() {
        let (memory, now) = (UploadMemory::default(), Instant::now());
        let take = |size_mib| memory.take(size_mib * MIB).now_or_never().unwrap();
        let spare_mib = || Vec::from_iter(memory.spare.borrow().iter().map(|it| it.buffer.capacity() / MIB));
        for (mut buffer, share) in [take(32), take(16), take(32)] {
            buffer.extend(b"batches");
            memory.give_back(buffer.into(), share, now);
        }
        let (buffer, share) = take(32);
        assert_eq!((buffer.len(), spare_mib()), (0, vec![32, 16]));
        let _other_size = take(24);
        assert_eq!(spare_mib(), [16]);

        let mut still_being_sent = buffer;
        still_being_sent.push(0);
        let still_being_sent = Bytes::from(still_being_sent);
        memory.give_back(still_being_sent.clone(), share, now);
        memory.free_unused(now);
        assert_eq!(spare_mib(), [16]);
        memory.free_unused(now + KEPT_FOR);
        assert!(spare_mib().is_empty());
    }
}
