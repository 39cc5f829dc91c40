//! A sparse index in Kafka's format: sorted entries of one size, searched by bisection.
//!
//! The newest entries are in memory. The rest are in the file, which is read a page at a time. The file is not mapped,
//! because a fault on a cold page would block the shard.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};

use super::open_files::LazyFile;
use super::storage::Storage;
use crate::runtime::env::{Disk, DiskError, Lock, Open};

/// How many entries are read, cached or written together.
const PAGE_ENTRIES: u32 = 256;
/// How many pages a shard caches. Each takes at most 9 KiB.
const CACHED_PAGES: usize = 512;

/// An index's id and a page's number.
type PageKey = (u64, u32);

/// The index pages that a shard has read most recently. Each page hashes to one slot, and replaces the page that was
/// there.
pub struct PageCache {
    slots: RefCell<Vec<(PageKey, Vec<u8>)>>,
    /// The id that was last given to an index.
    next_id: Cell<u64>,
}

impl Default for PageCache {
    fn default() -> Self {
        Self { slots: vec![Default::default(); CACHED_PAGES].into(), next_id: Cell::new(0) }
    }
}

impl PageCache {
    fn slot((id, page): PageKey) -> usize {
        ((id << 32 | u64::from(page)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as usize % CACHED_PAGES
    }

    /// Returns entry `number` of a page. Returns `None` if the page is not cached, or was cached before it had this
    /// entry.
    fn entry<const N: usize>(&self, key: PageKey, at: usize) -> Option<[u8; N]> {
        let (cached, bytes) = &self.slots.borrow()[Self::slot(key)];
        bytes.as_chunks().0.get(at).copied().filter(|_| *cached == key)
    }
}

/// One index of a segment. `N` is the size of an entry in bytes.
pub struct Index<D: Disk, const N: usize> {
    /// An id that no other index of the shard has had.
    pub id: u64,
    pub file: LazyFile<D>,
    /// The number of entries in the file.
    stored: Cell<u32>,
    /// The entries that follow those in the file. They are written soon after they fill a page.
    tail: RefCell<Vec<[u8; N]>>,
    /// Whether the file needs a sync, or has yet to be created.
    unsynced: Cell<bool>,
    /// Counts the events after which the entries should be compared with their checksum, such as a read from the disk.
    doubts: Cell<u32>,
    /// The value of `check_requests` when the last finished comparison began.
    checked_doubts: Cell<u32>,
    /// Held while entries are written to the file.
    writing: Lock,
}

impl<D: Disk, const N: usize> Index<D, N> {
    /// Creates an index whose file holds `stored` entries, or with `None` an index that has no file yet.
    pub fn new(storage: &Storage<D>, path: PathBuf, stored: Option<u32>) -> Self {
        storage.index_pages.next_id.update(|id| id + 1);
        Self {
            id: storage.index_pages.next_id.get(),
            file: LazyFile::new(path, if stored.is_some() { Open::Existing } else { Open::Create }),
            stored: Cell::new(stored.unwrap_or(0)),
            tail: RefCell::default(),
            unsynced: Cell::new(stored.is_none()),
            doubts: Cell::new(stored.is_some().into()),
            checked_doubts: Cell::new(0),
            writing: Lock::default(),
        }
    }

    /// Creates an index that gets no file until it has an entry, as the `.txnindex` does.
    pub fn optional(storage: &Storage<D>, path: PathBuf, stored: u32) -> Self {
        Self {
            unsynced: Cell::new(false),
            ..Self::new(storage, path, Some(stored).filter(|&count| count > 0))
        }
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Returns the number of entries.
    pub fn len(&self) -> u32 {
        self.stored.get() + self.tail.borrow().len() as u32
    }

    pub fn push(&self, entry: [u8; N]) {
        self.tail.borrow_mut().push(entry);
    }

    pub fn has_page_to_write(&self) -> bool {
        self.tail.borrow().len() >= PAGE_ENTRIES as usize
    }

    /// Returns the last entry for which `is_before` holds, and the first for which it does not.
    pub async fn search(
        &self,
        storage: &Storage<D>,
        is_before: impl Fn([u8; N]) -> bool,
    ) -> Result<[Option<[u8; N]>; 2], DiskError> {
        Ok(self.bisect(storage, is_before).await?.1)
    }

    /// Like [`Self::search`], and also counts the entries for which `is_before` holds.
    pub async fn bisect(
        &self,
        storage: &Storage<D>,
        is_before: impl Fn([u8; N]) -> bool,
    ) -> Result<(u32, [Option<[u8; N]>; 2]), DiskError> {
        let mut low = 0;
        let mut high = self.len();
        let mut around = [None, None];
        // Most readers are near the log's end. So probe the first entry in memory first, which shows whether the file
        // is needed at all.
        let mut probe = self.stored.get().min(high.saturating_sub(1));
        while low < high {
            let entry = self.entry(storage, probe).await?;
            if is_before(entry) {
                (low, around[0]) = (probe + 1, Some(entry));
            } else {
                (high, around[1]) = (probe, Some(entry));
            }
            probe = low.midpoint(high);
        }
        Ok((low, around))
    }

    /// Returns the entry with this number, and reads its page from the file if necessary.
    #[inline]
    pub async fn entry(&self, storage: &Storage<D>, at: u32) -> Result<[u8; N], DiskError> {
        match self.entry_in_memory(storage, at) {
            Some(entry) => Ok(entry),
            None => Box::pin(self.read_page(storage, at)).await,
        }
    }

    fn entry_in_memory(&self, storage: &Storage<D>, at: u32) -> Option<[u8; N]> {
        match at.checked_sub(self.stored.get()) {
            Some(in_tail) => Some(self.tail.borrow()[in_tail as usize]),
            None => storage.index_pages.entry((self.id, at / PAGE_ENTRIES), (at % PAGE_ENTRIES) as usize),
        }
    }

    /// Reads and caches the page of an entry that is in the file, and returns that entry.
    async fn read_page(&self, storage: &Storage<D>, at: u32) -> Result<[u8; N], DiskError> {
        let key = (self.id, at / PAGE_ENTRIES);
        let first = at - at % PAGE_ENTRIES;
        let len = (self.stored.get() - first).min(PAGE_ENTRIES) as usize * N;
        let mut page = Vec::new();
        let file = storage.files.get(&self.file).await?;
        let cold_bytes = storage.read(&self.file, &file, u64::from(first) * N as u64, len, &mut page).await?;
        storage.count_cold_read(cold_bytes);
        if cold_bytes > 0 {
            self.doubt();
        }
        let entry = page.as_chunks().0[(at - first) as usize];
        storage.index_pages.slots.borrow_mut()[PageCache::slot(key)] = (key, page);
        Ok(entry)
    }

    /// Records that the entries should be compared with their checksum again.
    pub fn doubt(&self) {
        self.doubts.update(|count| count.wrapping_add(1));
    }

    /// Returns the number to pass to [`Self::note_checked`], or `None` if the entries need no check.
    pub fn begin_check(&self) -> Option<u32> {
        Some(self.doubts.get()).filter(|doubts| *doubts != self.checked_doubts.get())
    }

    /// Records that a check has finished. A request that arrived during the check stays pending.
    pub fn note_checked(&self, doubts: u32) {
        self.checked_doubts.set(doubts);
    }

    /// Returns the CRC-32 of the first `count` entries.
    pub async fn checksum(&self, storage: &Storage<D>, count: u32) -> Result<u32, DiskError> {
        let mut hasher = crc32fast::Hasher::new();
        for place in 0..count {
            hasher.update(&self.entry(storage, place).await?);
            if place % 1024 == 1023 {
                D::yield_if_needed().await;
            }
        }
        Ok(hasher.finalize())
    }

    /// Moves the entries in memory to the file.
    pub async fn write(&self, storage: &Storage<D>) -> Result<(), DiskError> {
        let _writing = self.writing.hold().await;
        let bytes = self.tail.borrow().as_flattened().to_vec();
        let count = bytes.len() / N;
        if count > 0 {
            storage.write(&self.file, u64::from(self.stored.get()) * N as u64, &bytes).await?;
            self.unsynced.set(true);
            self.stored.update(|stored| stored + count as u32);
            self.tail.replace_with(|tail| tail.split_off(count));
        }
        Ok(())
    }

    /// Writes the entries in memory, and syncs the file if it has changed.
    pub async fn sync(&self, storage: &Storage<D>) -> Result<(), DiskError> {
        self.write(storage).await?;
        if self.unsynced.get() {
            // Open the file before clearing the flag. Opening may fail on a full disk, and the sync must then be tried
            // again.
            let _opened = storage.files.get(&self.file).await?;
            self.unsynced.set(false);
            storage.files.sync(&self.file).await?;
        }
        Ok(())
    }
}
