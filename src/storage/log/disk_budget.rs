//! A shard's share of the disk's free space.
//!
//! Producers are refused before the disk is full, because retention, compaction and the metadata log need some space in
//! order to free more.

use std::cell::Cell;

use crate::runtime::env::{Signal, Space};

/// The reserve is at most the file system's size divided by this, so that a small file system stays usable.
const RESERVE_DIVISOR: u64 = 10;
/// Free space is low once it is less than this many times the reserve, and less than a fifth of the file system.
const LOW_SPACE_RESERVES: u64 = 8;

/// Returns the free space that producers must leave on a file system, given `raudal.disk.reserve.bytes`.
pub fn reserve_of(space: Space, configured_bytes: u64) -> u64 {
    configured_bytes.min(space.total_bytes / RESERVE_DIVISOR)
}

/// Returns the free space beyond the reserve.
pub fn usable_bytes(space: Space, reserved_bytes: u64) -> u64 {
    space.free_bytes.saturating_sub(reserve_of(space, reserved_bytes))
}

/// The bytes that a shard may still write before it must measure the disk's free space again.
pub struct DiskBudget {
    /// The free space that producers must leave untouched.
    reserved_bytes: u64,
    /// The budget that the last [`Self::grant`] set.
    granted_bytes: Cell<i64>,
    /// The rest of the last grant. It may fall below zero. A producer's batch is accepted as long as any budget is
    /// left, so that a batch larger than any grant can still be stored. `Log::append_as_follower` and
    /// `Log::append_internal` charge the budget without checking it.
    left_bytes: Cell<i64>,
    is_low: Cell<bool>,
    /// Notified when half of the grant is used.
    shrunk: Signal,
}

impl DiskBudget {
    /// Creates a budget that is unlimited until the first grant.
    pub(super) fn new(reserved_bytes: u64) -> Self {
        Self {
            reserved_bytes,
            granted_bytes: i64::MAX.into(),
            left_bytes: i64::MAX.into(),
            is_low: Cell::new(false),
            shrunk: Signal::default(),
        }
    }

    /// Resets the budget to one of `shares` equal parts of the free `space`, less the reserve and the `unwritten_bytes`
    /// that the shard has accepted but not yet written.
    pub fn grant(&self, space: Space, shares: usize, unwritten_bytes: usize) {
        let share_bytes = usable_bytes(space, self.reserved_bytes) / shares as u64;
        let granted_bytes = share_bytes.saturating_sub(unwritten_bytes as u64);
        self.granted_bytes
            .set(granted_bytes.try_into().unwrap_or(i64::MAX));
        self.left_bytes.set(self.granted_bytes.get());
        let low_bytes = (LOW_SPACE_RESERVES.saturating_mul(self.reserved_bytes))
            .min(2 * (space.total_bytes / RESERVE_DIVISOR));
        self.is_low.set(space.free_bytes < low_bytes);
    }

    /// Returns whether the disk was close to refusing producers at the last grant.
    pub fn is_low(&self) -> bool {
        self.is_low.get()
    }

    /// Returns whether producers' appends must be refused until the next grant.
    pub fn is_used_up(&self) -> bool {
        self.left_bytes.get() <= 0
    }

    pub(in crate::storage) fn left_bytes(&self) -> u64 {
        self.left_bytes.get().max(0) as u64
    }

    /// Charges `bytes` to the budget.
    #[inline]
    pub(in crate::storage) fn take(&self, bytes: u64) {
        self.left_bytes.update(|left| left.saturating_sub_unsigned(bytes));
        if self.is_half_used() {
            self.shrunk.notify();
        }
    }

    /// Uses up the budget, because a write has found that something else filled the disk since the last grant.
    pub(in crate::storage) fn exhaust(&self) {
        self.take(self.left_bytes());
    }

    fn is_half_used(&self) -> bool {
        self.left_bytes.get() <= self.granted_bytes.get() / 2
    }

    /// Waits until half of the grant is used, at which point a new grant is due.
    pub async fn half_used(&self) {
        self.shrunk.until(|| self.is_half_used()).await;
    }
}
