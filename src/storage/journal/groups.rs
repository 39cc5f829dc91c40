//! The queue of groups that wait to be written to a shard's journal. The last group collects appends until it is full
//! or a writer task takes it.

use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use bytes::{Bytes, BytesMut};

use super::format::{ENTRY_HEADER_BYTES, EntryHeader, GROUP_HEADER_BYTES, GroupHeader};
use crate::runtime::env::{Disk, align_for_direct_io};
use crate::storage::log::{Log, Position};
use crate::storage::share_state::ShareVersion;

/// How many buffers of written groups are kept for reuse.
const SPARE_GROUPS: usize = 4;

/// The log that an entry belongs to, and how far the entry takes that log's batches or its share state.
pub(super) struct LogEntryEnd<D: Disk> {
    pub log: Weak<Log<D>>,
    pub end: Position,
    pub share_version: ShareVersion,
}

/// A group that has not been written yet.
pub(super) struct PendingGroup<D: Disk> {
    bytes: BytesMut,
    /// The log and the end of each entry, so that the logs can be notified of the outcome.
    pub entry_ends: Vec<LogEntryEnd<D>>,
}

impl<D: Disk> PendingGroup<D> {
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Tells the logs that the journal has written their entries. It goes backwards, so that a log with several entries
    /// advances only once.
    pub fn notify_journaled(&self) {
        for entry in self.entry_ends.iter().rev() {
            if let Some(log) = entry.log.upgrade() {
                log.note_journaled(entry.end);
                log.note_share_journaled(entry.share_version);
            }
        }
    }

    /// Tells the logs that the journal will not write their entries, so that they store the batches through their
    /// segments.
    pub fn bypass(&self) {
        self.entry_ends
            .iter()
            .filter_map(|entry| entry.log.upgrade())
            .for_each(|log| log.bypass_journal());
    }

    /// Adds the header and the padding, and returns the bytes to write. The buffer can be reused once they are dropped.
    pub fn finish(&mut self, header: GroupHeader, block_bytes: usize) -> Bytes {
        header.write_into(&mut self.bytes);
        self.bytes
            .resize(self.bytes.len().next_multiple_of(block_bytes), 0);
        self.bytes.split().freeze()
    }
}

pub(super) struct GroupQueue<D: Disk> {
    max_group_bytes: usize,
    /// The groups in writing order. The queue has no limit of its own. Producers' connections and replica fetchers
    /// bound it, because they stop reading while `Storage::queued_bytes`, which includes this queue, is too high.
    waiting: VecDeque<PendingGroup<D>>,
    waiting_bytes: usize,
    /// Written groups whose buffers can be reused.
    spare: Vec<PendingGroup<D>>,
}

impl<D: Disk> GroupQueue<D> {
    pub fn new(max_group_bytes: usize) -> Self {
        Self {
            max_group_bytes,
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            spare: Vec::new(),
        }
    }

    pub fn waiting_bytes(&self) -> usize {
        self.waiting_bytes
    }

    /// Returns the size of the group that is next to be written, or `None` if the queue is empty.
    pub fn first_bytes(&self) -> Option<usize> {
        self.waiting.front().map(|group| group.bytes.len())
    }

    /// Adds an entry whose content is `head` and then `body`. It starts a new group if the last one is full.
    /// `share_version` is `ShareVersion::NONE` for an entry with batches.
    #[inline]
    pub fn push(
        &mut self,
        log: &Rc<Log<D>>,
        header: &EntryHeader,
        share_version: ShareVersion,
        head: &[u8],
        body: &[u8],
    ) {
        let entry_bytes = ENTRY_HEADER_BYTES + head.len() + body.len();
        if self
            .waiting
            .back()
            .is_none_or(|last| last.bytes.len() + entry_bytes > self.max_group_bytes)
        {
            self.start_group();
        }
        let group = self.waiting.back_mut().expect("a group was just started");
        group
            .bytes
            .extend_from_slice(&header.encode(head.len() + body.len()));
        group.bytes.extend_from_slice(head);
        group.bytes.extend_from_slice(body);
        group.entry_ends.push(LogEntryEnd {
            log: Rc::downgrade(log),
            end: header.end,
            share_version,
        });
        self.waiting_bytes += entry_bytes;
    }

    /// Adds a group with no entries to the end of the queue.
    pub fn start_group(&mut self) {
        let mut group = self.spare.pop().unwrap_or_else(|| PendingGroup {
            bytes: BytesMut::new(),
            entry_ends: Vec::new(),
        });
        align_for_direct_io(&mut group.bytes, self.max_group_bytes);
        group.bytes.resize(GROUP_HEADER_BYTES, 0);
        self.waiting.push_back(group);
        self.waiting_bytes += GROUP_HEADER_BYTES;
    }

    pub fn pop(&mut self) -> Option<PendingGroup<D>> {
        self.waiting
            .pop_front()
            .inspect(|group| self.waiting_bytes -= group.bytes.len())
    }

    /// Keeps a finished group's buffers for reuse.
    pub fn recycle(&mut self, mut group: PendingGroup<D>) {
        if self.spare.len() < SPARE_GROUPS {
            group.bytes.clear();
            group.entry_ends.clear();
            self.spare.push(group);
        }
    }

    pub fn free_spare_buffers(&mut self) {
        self.spare = Vec::new();
    }
}
