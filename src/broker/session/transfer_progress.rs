//! Tracks how much of its shard's memory a connection holds, and how fast its client sends and reads. The watchdog
//! (`server/watchdog.rs`) uses these figures to close a slow client's connection when others need the memory.

use std::cell::Cell;

use crate::runtime::env::Share;

#[derive(Default)]
pub struct TransferProgress {
    /// The memory that the connection holds from the shard's budgets.
    pub held_bytes: Cell<usize>,
    /// The bytes received and sent since the connection was opened.
    pub transferred_bytes: Cell<u64>,
    /// The number of times that the connection has released memory.
    pub release_count: Cell<u64>,
    /// Whether the connection is waiting for the broker to handle a request or to finish appends. The client is not at
    /// fault for a lack of progress meanwhile.
    pub is_waiting_on_broker: Cell<bool>,
}

/// Memory from one of the shard's budgets. It counts as held by the connection until the permit is dropped.
pub struct MemoryPermit<'a> {
    progress: &'a TransferProgress,
    share: Share<'a>,
}

impl TransferProgress {
    #[inline]
    pub fn record_transfer(&self, bytes: usize) {
        self.transferred_bytes.update(|total| total + bytes as u64);
    }

    /// Counts `share` as held by this connection, until the returned permit is dropped.
    pub fn hold<'a>(&'a self, share: Share<'a>) -> MemoryPermit<'a> {
        self.held_bytes.update(|held| held + share.amount);
        MemoryPermit {
            progress: self,
            share,
        }
    }
}

impl Drop for MemoryPermit<'_> {
    fn drop(&mut self) {
        self.progress.held_bytes.update(|held| held - self.share.amount);
        self.progress.release_count.update(|count| count + 1);
    }
}
