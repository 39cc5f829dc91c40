//! Decides which downloaded parts a shard keeps on its disk. It does no I/O.
//!
//! A part that a reader is waiting for or is in the middle of is not evicted for another. When readers need more than
//! the cache holds, they therefore take turns, instead of evicting each other's parts before those are read.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::part::{Part, PartLayout};
use crate::protocol::ids::Offset;
use crate::runtime::env::Disk;
use crate::storage::journal::LogId;

/// A wanted part may be evicted once no fetch has asked for it for this long.
const READER_ABSENCE: Duration = Duration::from_secs(10);
/// A wanted part may be evicted after this long in any case, so that a reader that makes no progress cannot keep it.
const LONGEST_TURN: Duration = Duration::from_secs(60);
/// A part that no fetch has asked for in this long counts as read. If it is still being sent, its client has stopped
/// reading, and loses its connection when no other part can make room.
const ABANDONED_AFTER: Duration = Duration::from_secs(30);
/// A part that nobody has used for this long is removed even if there is room.
const EXPIRY: Duration = Duration::from_secs(600);
/// The least that a part counts towards the cache's size, which bounds the number of files.
const MIN_CHARGE_BYTES: u64 = 64 << 10;
/// How much each aborted transaction of a part counts towards the cache's size, which bounds their memory.
const ABORT_CHARGE_BYTES: u64 = 1 << 10;

/// Identifies a part. The log's id changes when the log is truncated, after which an offset may get another record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PartKey {
    pub log: LogId,
    /// The offset after the part's last batch.
    pub end: Offset,
}

/// How much a part is needed. Parts are evicted in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    /// Its reader has moved on.
    Read,
    /// A reader will probably get to it.
    Ahead,
    /// A reader's next fetch starts in it.
    Wanted,
}

struct Entry<D: Disk> {
    part: Rc<Part<D>>,
    need: Need,
    need_since: Instant,
    used_at: Instant,
}

impl<D: Disk> Entry<D> {
    fn is_in_use(&self) -> bool {
        Rc::strong_count(&self.part) > 1
    }

    /// Returns whether the part may make room for one with the need `other`.
    fn yields_to(&self, other: Need, now: Instant) -> bool {
        let unused = now - self.used_at;
        match self.need {
            _ if self.is_in_use() => other == Need::Wanted && unused >= ABANDONED_AFTER,
            Need::Read => true,
            _ if other != Need::Wanted => false,
            Need::Ahead => true,
            Need::Wanted => unused >= READER_ABSENCE || now - self.need_since >= LONGEST_TURN,
        }
    }
}

/// Returns how much a part counts towards the cache's size.
pub(super) fn charge_of(layout: &PartLayout) -> u64 {
    (layout.size_bytes() + layout.aborted.len() as u64 * ABORT_CHARGE_BYTES).max(MIN_CHARGE_BYTES)
}

pub(super) struct PartCache<D: Disk> {
    entries: BTreeMap<PartKey, Entry<D>>,
    eviction_order: BTreeSet<(Need, Instant, PartKey)>,
    /// The size to stay within. A larger part is still admitted when the cache is empty.
    pub limit_bytes: u64,
    /// The charges of the parts, including those that are being downloaded.
    used_bytes: u64,
    /// The charges of the parts whose need is [`Need::Read`].
    read_bytes: u64,
    /// The number of logs that had unread parts at the last [`Self::expire`].
    active_logs: usize,
    /// The files of evicted parts, which the owner must remove before it writes another.
    pub evicted_files: Vec<PathBuf>,
}

impl<D: Disk> Default for PartCache<D> {
    fn default() -> Self {
        Self {
            entries: BTreeMap::new(),
            eviction_order: BTreeSet::new(),
            limit_bytes: 0,
            used_bytes: 0,
            read_bytes: 0,
            active_logs: 0,
            evicted_files: Vec::new(),
        }
    }
}

impl<D: Disk> PartCache<D> {
    pub fn used_bytes(&self) -> u64 {
        self.used_bytes
    }

    /// Returns the part in which a read from `offset` starts.
    pub fn get(&mut self, log: LogId, offset: Offset) -> Option<Rc<Part<D>>> {
        let key = |end| PartKey { log, end };
        let later = (Excluded(key(offset)), Included(key(Offset(i64::MAX))));
        let (&key, Entry { part, .. }) = self.entries.range(later).next()?;
        if part.is_closed() {
            self.evict(key);
            return None;
        }
        (part.serves_from.get() <= offset).then(|| part.clone())
    }

    /// Returns the size of the cached parts that lead up to `end` without a gap, counting at most `max_parts`.
    pub fn bytes_before(&self, log: LogId, mut end: Offset, max_parts: usize) -> u64 {
        let previous = || {
            let part = &self.entries.get(&PartKey { log, end })?.part;
            end = part.serves_from.get();
            Some(part.layout.size_bytes())
        };
        std::iter::from_fn(previous).take(max_parts).sum()
    }

    /// Returns how far one log may be read ahead, if the logs that are being read share half of the cache.
    pub fn read_ahead_share_bytes(&self) -> u64 {
        self.limit_bytes / 2 / self.active_logs.max(1) as u64
    }

    /// Records a use of a part. Reading ahead does not lower the need of a part that another reader wants.
    pub fn note(&mut self, key: PartKey, need: Need, now: Instant) {
        if let Some(entry) = self.entries.get(&key) {
            let need = if need == Need::Ahead {
                need.max(entry.need)
            } else {
                need
            };
            self.reorder(key, need, now, now);
        }
    }

    fn reorder(&mut self, key: PartKey, need: Need, used_at: Instant, now: Instant) {
        if let Some(entry) = self.take(key) {
            let need_since = if need == entry.need { entry.need_since } else { now };
            let entry = Entry {
                need,
                need_since,
                used_at,
                ..entry
            };
            self.put(key, entry);
        }
    }

    /// Evicts parts until a new one with this need fits, and reserves its space. Returns `false` if it does not fit
    /// yet. A reservation ends with [`Self::release`].
    pub fn reserve(&mut self, charge_bytes: u64, need: Need, now: Instant) -> bool {
        let unread_bytes = self.used_bytes - self.read_bytes + charge_bytes;
        if need != Need::Wanted && unread_bytes > self.limit_bytes / 2 {
            return false;
        }
        let fits = self.shrink_to(self.limit_bytes.saturating_sub(charge_bytes), need, now);
        if fits {
            self.used_bytes += charge_bytes;
        }
        fits
    }

    pub fn release(&mut self, charge_bytes: u64) {
        self.used_bytes -= charge_bytes;
    }

    /// Adds a part in place of its released reservation.
    pub fn insert(&mut self, key: PartKey, part: Rc<Part<D>>, need: Need, now: Instant) {
        // If tiering was turned off and on again, older parts may cover some of the same offsets.
        let after_start = PartKey {
            end: part.layout.offsets.start,
            ..key
        };
        let later = self.entries.range((Excluded(after_start), Unbounded));
        let overlapping = later
            .take_while(|(other, entry)| other.log == key.log && entry.part.layout.offsets.start < key.end);
        for other in Vec::from_iter(overlapping.map(|(&other, _)| other)) {
            self.evict(other);
        }
        let entry = Entry {
            part,
            need,
            need_since: now,
            used_at: now,
        };
        self.put(key, entry);
    }

    /// Gives up the parts that have not been used for long, and those that no longer fit.
    pub fn expire(&mut self, now: Instant) {
        let oldest = self.eviction_order.iter();
        let expired = oldest.take_while(|&&(need, used_at, _)| need == Need::Read && now - used_at >= EXPIRY);
        for (.., key) in Vec::from_iter(expired.copied()) {
            self.evict(key);
        }
        let newest = self.eviction_order.iter().rev();
        let unread = Vec::from_iter(newest.take_while(|(need, ..)| *need != Need::Read).copied());
        let mut active_logs = BTreeSet::new();
        for (_, used_at, key) in unread {
            if now - used_at >= ABANDONED_AFTER {
                self.reorder(key, Need::Read, used_at, now);
            } else {
                active_logs.insert(key.log);
            }
        }
        self.active_logs = active_logs.len();
        self.shrink_to(self.limit_bytes, Need::Wanted, now);
    }

    /// Evicts parts that yield to `need` until at most `target_bytes` are used, and returns whether that was possible.
    fn shrink_to(&mut self, target_bytes: u64, need: Need, now: Instant) -> bool {
        while self.used_bytes > target_bytes {
            let keys = self.eviction_order.iter().map(|&(.., key)| key);
            let mut yielding = keys.filter(|key| self.entries[key].yields_to(need, now));
            // A part that is being sent goes last, because its client then loses its connection.
            let unused = yielding.clone().find(|key| !self.entries[key].is_in_use());
            match unused.or_else(|| yielding.next()) {
                Some(key) => self.evict(key),
                None => return false,
            }
        }
        true
    }

    fn evict(&mut self, key: PartKey) {
        if let Some(Entry { part, .. }) = self.take(key) {
            part.close();
            self.evicted_files.push(part.path.clone());
        }
    }

    fn put(&mut self, key: PartKey, entry: Entry<D>) {
        let charge_bytes = charge_of(&entry.part.layout);
        self.used_bytes += charge_bytes;
        self.read_bytes += if entry.need == Need::Read { charge_bytes } else { 0 };
        self.eviction_order.insert((entry.need, entry.used_at, key));
        self.entries.insert(key, entry);
    }

    fn take(&mut self, key: PartKey) -> Option<Entry<D>> {
        let entry = self.entries.remove(&key)?;
        let charge_bytes = charge_of(&entry.part.layout);
        self.used_bytes -= charge_bytes;
        self.read_bytes -= if entry.need == Need::Read { charge_bytes } else { 0 };
        self.eviction_order.remove(&(entry.need, entry.used_at, key));
        Some(entry)
    }
}
