//! Keeps track of a shard's journal files, without doing any I/O.
//!
//! A file is *ready* once the manifest lists it. It is *used* from its first group until the segments hold all of its
//! entries. It is then *spare* until it is made ready again or removed.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::groups::LogEntryEnd;
use super::layout::{ListedFile, MAX_FILE_BYTES};
use crate::runtime::env::{DIRECT_IO_BYTES, Disk};

/// The size of a journal's first file, which also limits the size of a group.
const FIRST_FILE_BYTES: u64 = 1 << 20;
/// A journal at its full size has at least this many files, so that it can be freed in small steps.
const MIN_FILES: u64 = 8;
/// If a file fills up in less time than this, the next ones are larger. An idle node's journal therefore stays small.
const QUICK_FILL: Duration = Duration::from_millis(400);
const GROWTH_FACTOR: u64 = 4;

/// A file that has groups whose entries may not be in the segments yet.
pub(super) struct UsedFile<D: Disk> {
    listed: ListedFile,
    /// The index in `entry_ends` of each log that has an entry in the file, by the log's address.
    entry_end_indexes: FxHashMap<usize, usize>,
    /// The end of each log's last entry in the file.
    pub entry_ends: Vec<LogEntryEnd<D>>,
    /// The sequence number of the file's last group.
    last_sequence: u64,
}

/// A listed file with its descriptor.
pub(super) struct OpenFile<D: Disk> {
    pub listed: ListedFile,
    pub file: Rc<D::File>,
}

/// The last of the used files, while groups still fit in it.
struct CurrentFile<D: Disk> {
    open: OpenFile<D>,
    next_byte: u64,
    groups: u64,
    begun_at: Instant,
}

/// The files of one shard's journal, by their state.
pub(super) struct JournalFiles<D: Disk> {
    /// The most disk space that all files together may take.
    limit_bytes: u64,
    largest_file_bytes: u64,
    /// The size of the next file that is created.
    wanted_file_bytes: u64,
    /// The number in the name of the file that was created last.
    last_number: u64,
    /// The used files, oldest first.
    used: VecDeque<UsedFile<D>>,
    current: Option<CurrentFile<D>>,
    ready: Option<OpenFile<D>>,
    spare: Vec<ListedFile>,
    /// The files to remove as soon as the manifest no longer lists them.
    unwanted: Vec<ListedFile>,
}

impl<D: Disk> JournalFiles<D> {
    pub fn new(limit_bytes: u64) -> Self {
        let whole_blocks = limit_bytes / MIN_FILES / DIRECT_IO_BYTES as u64 * DIRECT_IO_BYTES as u64;
        let largest_file_bytes = whole_blocks.min(MAX_FILE_BYTES);
        Self {
            limit_bytes,
            largest_file_bytes,
            wanted_file_bytes: largest_file_bytes.min(FIRST_FILE_BYTES),
            last_number: 0,
            used: VecDeque::new(),
            current: None,
            ready: None,
            spare: Vec::new(),
            unwanted: Vec::new(),
        }
    }

    /// Returns how many bytes can be in use while there is still space to make the next file ready. The space of two
    /// files is set aside: one for the unwritten rest of the current file, and one for the ready file.
    pub fn capacity_bytes(&self) -> u64 {
        self.limit_bytes - 2 * self.largest_file_bytes
    }

    pub fn smallest_file_bytes(&self) -> u64 {
        self.largest_file_bytes.min(FIRST_FILE_BYTES)
    }

    /// Returns how many bytes a replay would read.
    pub fn used_bytes(&self) -> u64 {
        let unwritten = self
            .current
            .as_ref()
            .map_or(0, |current| current.open.listed.size_bytes - current.next_byte);
        self.used.iter().map(|file| file.listed.size_bytes).sum::<u64>() - unwritten
    }

    /// Returns the total size of all files.
    pub fn disk_bytes(&self) -> u64 {
        let unlisted = self.spare.iter().chain(&self.unwanted).copied();
        self.listed().chain(unlisted).map(|file| file.size_bytes).sum()
    }

    /// Returns the files that the manifest must list, in order.
    pub fn listed(&self) -> impl Iterator<Item = ListedFile> {
        self.used
            .iter()
            .map(|file| file.listed)
            .chain(self.ready.as_ref().map(|ready| ready.listed))
    }

    /// Returns whether there is a current or a ready file for the next group.
    pub fn has_open_file(&self) -> bool {
        self.current.is_some() || self.ready.is_some()
    }

    /// Moves on to the ready file if a group of this size does not fit the current one. Returns whether the group now
    /// has a place.
    pub fn ensure_space(&mut self, group_bytes: usize, now: impl Fn() -> Instant) -> bool {
        let is_full = |current: &mut CurrentFile<D>| {
            current.next_byte + group_bytes as u64 > current.open.listed.size_bytes
        };
        if let Some(full) = self.current.take_if(is_full)
            && now() - full.begun_at < QUICK_FILL
        {
            let larger_bytes = (full.open.listed.size_bytes * GROWTH_FACTOR).min(self.largest_file_bytes);
            self.wanted_file_bytes = self.wanted_file_bytes.max(larger_bytes);
        }
        if self.current.is_none()
            && let Some(open) = self.ready.take()
        {
            self.used.push_back(UsedFile {
                listed: open.listed,
                entry_end_indexes: FxHashMap::default(),
                entry_ends: Vec::new(),
                last_sequence: 0,
            });
            self.current = Some(CurrentFile {
                open,
                next_byte: 0,
                groups: 0,
                begun_at: now(),
            });
        }
        self.current.is_some()
    }

    /// Assigns a group its place, and returns the file and the byte to write it at. [`Self::ensure_space`] must just
    /// have returned `true`.
    pub fn place(
        &mut self,
        sequence: u64,
        padded_bytes: usize,
        entry_ends: &[LogEntryEnd<D>],
    ) -> (OpenFile<D>, u64) {
        let (current, used) = self
            .current
            .as_mut()
            .zip(self.used.back_mut())
            .expect("space was ensured");
        used.last_sequence = sequence;
        for LogEntryEnd {
            log,
            end,
            share_version,
        } in entry_ends
        {
            let index = *used
                .entry_end_indexes
                .entry(log.as_ptr().addr())
                .or_insert_with(|| {
                    used.entry_ends.push(LogEntryEnd {
                        log: log.clone(),
                        end: *end,
                        share_version: *share_version,
                    });
                    used.entry_ends.len() - 1
                });
            let last = &mut used.entry_ends[index];
            last.end = last.end.max(*end);
            last.share_version = last.share_version.max(*share_version);
        }
        let byte = current.next_byte;
        current.next_byte += padded_bytes as u64;
        current.groups += 1;
        (
            OpenFile {
                listed: current.open.listed,
                file: current.open.file.clone(),
            },
            byte,
        )
    }

    /// Returns the oldest used file if all of its groups are written and it will get no more. Every group with a
    /// sequence number below `finished_below` is written.
    pub fn oldest_finished(&self, finished_below: u64) -> Option<&UsedFile<D>> {
        let is_current = self.used.len() == 1 && self.current.is_some();
        self.used
            .front()
            .filter(|oldest| !is_current && oldest.last_sequence < finished_below)
    }

    /// Makes the oldest used file spare.
    pub fn free_oldest(&mut self) {
        self.spare.extend(self.used.pop_front().map(|file| file.listed));
    }

    /// Returns whether the next file should be made ready now. That starts when an eighth of the current file is
    /// written, which leaves the other seven eighths as time to finish before a group needs the next file.
    pub fn needs_ready_file(&self) -> bool {
        self.ready.is_none()
            && self
                .current
                .as_ref()
                .is_none_or(|current| current.next_byte >= current.open.listed.size_bytes / 8)
    }

    /// Returns whether the next file is needed now or soon, because there is no current file or it is seven eighths
    /// full.
    pub fn is_next_file_urgent(&self) -> bool {
        self.current
            .as_ref()
            .is_none_or(|current| current.next_byte >= current.open.listed.size_bytes / 8 * 7)
    }

    /// Returns the mean size of the groups in the current file.
    pub fn mean_group_bytes(&self) -> u64 {
        self.current
            .as_ref()
            .map_or(0, |current| current.next_byte / current.groups.max(1))
    }

    pub fn has_spare_file(&self) -> bool {
        !self.spare.is_empty()
    }

    /// Chooses the file to make ready: a new one if the journal may grow and no spare file has the wanted size, and
    /// otherwise the largest spare one. Returns the file and whether it must be created, or `None` if the journal may
    /// not grow and has no spare file. `free_bytes` is what remains of the shard's `DiskBudget`.
    pub fn choose_next(&mut self, free_bytes: u64) -> Option<(ListedFile, bool)> {
        self.spare.sort_by_key(|file| file.size_bytes);
        let wanted_bytes = self.wanted_file_bytes;
        let disk_bytes = self.disk_bytes();
        // The journal grows to at most a quarter of `free_bytes`, because on a disk that is nearly full the segments
        // need the space more.
        let may_grow = disk_bytes + wanted_bytes <= self.limit_bytes.min(free_bytes / 4);
        if may_grow
            && self
                .spare
                .last()
                .is_none_or(|largest| largest.size_bytes < wanted_bytes)
        {
            self.unwanted.append(&mut self.spare);
            self.last_number += 1;
            return Some((
                ListedFile {
                    number: self.last_number,
                    size_bytes: wanted_bytes,
                    generation: 0,
                },
                true,
            ));
        }
        self.spare.pop().map(|file| (file, false))
    }

    pub fn set_ready(&mut self, ready: OpenFile<D>) {
        self.ready = Some(ready);
    }

    /// Lets the journal become small again. The spare files become unwanted, and new files have the smallest size.
    pub fn shrink(&mut self) {
        self.wanted_file_bytes = self.smallest_file_bytes();
        self.unwanted.append(&mut self.spare);
    }

    /// Makes sure that no further group is written to the files that are open.
    pub fn close_open_files(&mut self) {
        self.current = None;
        self.unwanted.extend(self.ready.take().map(|ready| ready.listed));
    }

    pub fn has_used_files(&self) -> bool {
        !self.used.is_empty()
    }

    /// Makes every file unwanted. The segments must already hold all entries.
    pub fn free_all(&mut self) {
        self.close_open_files();
        self.unwanted.extend(self.used.drain(..).map(|file| file.listed));
        self.shrink();
    }

    /// Makes a file unwanted that was chosen but did not become ready.
    pub fn discard(&mut self, file: ListedFile) {
        self.unwanted.push(file);
    }

    pub fn unwanted(&self) -> &[ListedFile] {
        &self.unwanted
    }

    /// Forgets an unwanted file that has been removed from the disk.
    pub fn forget_removed(&mut self, removed: &ListedFile) {
        self.unwanted.retain(|file| file.number != removed.number);
    }
}
