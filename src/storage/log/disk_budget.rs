//! A shard's share of the disk's free space.
//!
//! Appends stop short of a full disk, because retention, compaction and metadata need some room to
//! make more.

use std::cell::Cell;

use crate::runtime::env::{Signal, Space};

/// On a small file system, no more than this part of it is held back.
const MAX_RESERVED_SHARE: u64 = 10;

pub struct Room {
    reserved_bytes: u64,
    granted_bytes: Cell<i64>,
    /// One append may take it below zero, so that no batch is too large for what a grant can be.
    left_bytes: Cell<i64>,
    shrunk: Signal,
}

impl Room {
    /// Unlimited until the first grant.
    pub(super) fn new(reserved_bytes: u64) -> Self {
        Self {
            reserved_bytes,
            granted_bytes: i64::MAX.into(),
            left_bytes: i64::MAX.into(),
            shrunk: Signal::default(),
        }
    }

    /// Takes a share of what is free now, beyond the reserve and what the shard has yet to write.
    pub fn grant(&self, space: Space, shards: usize, unwritten_bytes: usize) {
        let spare_bytes =
            space.free_bytes.saturating_sub(self.reserved_bytes.min(space.total_bytes / MAX_RESERVED_SHARE));
        self.granted_bytes.set(
            (spare_bytes / shards as u64)
                .saturating_sub(unwritten_bytes as u64)
                .try_into()
                .unwrap_or(i64::MAX),
        );
        self.left_bytes.set(self.granted_bytes.get());
    }

    pub fn is_used_up(&self) -> bool {
        self.left_bytes.get() <= 0
    }

    pub(in crate::storage) fn left_bytes(&self) -> u64 {
        self.left_bytes.get().max(0) as u64
    }

    #[inline]
    pub(in crate::storage) fn take(&self, bytes: u64) {
        self.left_bytes.update(|left| left.saturating_sub_unsigned(bytes));
        if self.is_half_used() {
            self.shrunk.notify();
        }
    }

    /// Something else has filled the disk since the last grant.
    pub(in crate::storage) fn exhaust(&self) {
        self.take(self.left_bytes());
    }

    fn is_half_used(&self) -> bool {
        self.left_bytes.get() <= self.granted_bytes.get() / 2
    }

    /// Waits until a new grant is due.
    pub async fn half_used(&self) {
        self.shrunk.until(|| self.is_half_used()).await;
    }
}
