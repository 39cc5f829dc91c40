//! A sparse index in Kafka's format: sorted entries of one size, searched by bisection.
//!
//! The newest entries are in memory and the rest in the file, which is read a page at a time. It is
//! not mapped, because a fault on a cold page would block the shard.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};

use super::open_files::LazyFile;
use super::storage::Storage;
use crate::runtime::env::{Disk, DiskError, Lock, Open};

const PAGE_ENTRIES: u32 = 256;
/// At most 9 KiB each.
const CACHED_PAGES: usize = 512;

/// An index's id and a page's number.
type PageKey = (u64, u32);

/// The index pages that a shard read last. Each page has one slot, and replaces what was there.
pub struct PageCache {
    slots: RefCell<Vec<(PageKey, Vec<u8>)>>,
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

    /// Misses too if the page was read before it held this entry.
    fn entry<const N: usize>(&self, key: PageKey, at: usize) -> Option<[u8; N]> {
        let (cached, bytes) = &self.slots.borrow()[Self::slot(key)];
        bytes.as_chunks().0.get(at).copied().filter(|_| *cached == key)
    }
}

/// `N` is the size of an entry.
pub struct Index<D: Disk, const N: usize> {
    /// No other index of the shard has had it.
    pub id: u64,
    pub file: LazyFile<D>,
    /// How many entries the file has.
    stored: Cell<u32>,
    /// The entries after those. They are written out soon after they fill a page.
    tail: RefCell<Vec<[u8; N]>>,
    unsynced: Cell<bool>,
    /// Counts the reasons to compare the entries with their checksum, such as a read from the disk, and says how many
    /// there had been when the last comparison began.
    doubts: Cell<u32>,
    checked_doubts: Cell<u32>,
    writing: Lock,
}

impl<D: Disk, const N: usize> Index<D, N> {
    /// An index whose file holds `stored` entries, or a new one.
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

    /// An index that has no file until it has an entry.
    pub fn optional(storage: &Storage<D>, path: PathBuf, stored: u32) -> Self {
        Self {
            unsynced: Cell::new(false),
            ..Self::new(storage, path, Some(stored).filter(|&count| count > 0))
        }
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    pub fn len(&self) -> u32 {
        self.stored.get() + self.tail.borrow().len() as u32
    }

    pub fn push(&self, entry: [u8; N]) {
        self.tail.borrow_mut().push(entry);
    }

    pub fn has_page_to_write(&self) -> bool {
        self.tail.borrow().len() >= PAGE_ENTRIES as usize
    }

    /// The last entry for which `is_before` holds, and the first for which it does not.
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
        // Most readers are near the end, so the first probe settles whether the file is needed at all.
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

    /// Caches the page of a stored entry, and returns that entry.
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

    pub fn doubt(&self) {
        self.doubts.update(|count| count.wrapping_add(1));
    }

    /// `None` if the entries need no check. Otherwise it gives the number for [`Self::note_checked`].
    pub fn begin_check(&self) -> Option<u32> {
        Some(self.doubts.get()).filter(|doubts| *doubts != self.checked_doubts.get())
    }

    pub fn note_checked(&self, doubts: u32) {
        self.checked_doubts.set(doubts);
    }

    /// The CRC-32 of the first `count` entries.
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

    pub async fn sync(&self, storage: &Storage<D>) -> Result<(), DiskError> {
        self.write(storage).await?;
        if self.unsynced.get() {
            // Opening may fail for lack of room, and is then tried again.
            let _opened = storage.files.get(&self.file).await?;
            self.unsynced.set(false);
            storage.files.sync(&self.file).await?;
        }
        Ok(())
    }
}
