//! A sparse index in Kafka's format: sorted entries of one size, searched by bisection.
//!
//! The newest entries are in memory. The rest are in the file, which is read a page at a time. The file is not mapped,
//! because a fault on a cold page would block the shard.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};

use super::open_files::LazyFile;
use super::storage::Storage;
use crate::runtime::env::{Disk, DiskError, FileChange, Lock, Open};

/// How many entries are read, cached or written together.
const PAGE_ENTRIES: u32 = 256;
/// How many pages a shard caches. The largest page, of 256 `.txnindex` entries with 34 bytes each, takes 8.5 KiB.
const CACHED_PAGES: usize = 512;

/// Identifies one page of one index.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct PageKey {
    index_id: u64,
    page: u32,
}

#[derive(Clone, Default)]
struct CachedPage {
    key: PageKey,
    bytes: Vec<u8>,
}

/// The outcome of a search in an index whose entries have `N` bytes.
pub struct Bisection<const N: usize> {
    /// How many entries lie before the point that was searched for.
    pub count_before: u32,
    /// The last entry before that point.
    pub last_before: Option<[u8; N]>,
    /// The first entry after that point.
    pub first_after: Option<[u8; N]>,
}

/// The index pages that a shard has read most recently. Each page hashes to one slot, and replaces the page that was
/// there.
pub struct PageCache {
    slots: RefCell<Vec<CachedPage>>,
    /// The id that was last given to an index.
    next_id: Cell<u64>,
}

impl Default for PageCache {
    fn default() -> Self {
        Self {
            slots: vec![Default::default(); CACHED_PAGES].into(),
            next_id: Cell::new(0),
        }
    }
}

impl PageCache {
    fn slot(key: PageKey) -> usize {
        let combined = key.index_id << 32 | u64::from(key.page);
        (combined.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as usize % CACHED_PAGES
    }

    /// Returns entry `number` of a page. Returns `None` if the page is not cached, or was cached before it had this
    /// entry.
    fn entry<const N: usize>(&self, key: PageKey, number: usize) -> Option<[u8; N]> {
        let cached = &self.slots.borrow()[Self::slot(key)];
        cached
            .bytes
            .as_chunks()
            .0
            .get(number)
            .copied()
            .filter(|_| cached.key == key)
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
    unwritten: RefCell<Vec<[u8; N]>>,
    /// Whether the file needs a sync, or has yet to be created.
    unsynced: Cell<bool>,
    /// Counts the events after which the entries should be compared with their checksum, such as a read from the disk.
    /// Only the `.txnindex` has a checksum, which `Log::verify_abort_index` compares.
    check_requests: Cell<u32>,
    /// The value of `check_requests` when the last finished comparison began.
    handled_check_requests: Cell<u32>,
    /// Held while entries are written to the file.
    writing: Lock,
}

impl<D: Disk, const N: usize> Index<D, N> {
    /// Creates an index whose file holds `stored` entries, or with `None` an index that has no file yet.
    pub fn new(storage: &Storage<D>, path: PathBuf, stored: Option<u32>) -> Self {
        storage.index_pages.next_id.update(|id| id + 1);
        Self {
            id: storage.index_pages.next_id.get(),
            file: LazyFile::new(
                path,
                if stored.is_some() {
                    Open::Existing
                } else {
                    Open::Create
                },
            ),
            stored: Cell::new(stored.unwrap_or(0)),
            unwritten: RefCell::default(),
            unsynced: Cell::new(stored.is_none()),
            check_requests: Cell::new(stored.is_some().into()),
            handled_check_requests: Cell::new(0),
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
        self.stored.get() + self.unwritten.borrow().len() as u32
    }

    pub fn push(&self, entry: [u8; N]) {
        self.unwritten.borrow_mut().push(entry);
    }

    pub fn has_page_to_write(&self) -> bool {
        self.unwritten.borrow().len() >= PAGE_ENTRIES as usize
    }

    /// Returns the last entry for which `is_before` holds, and the first for which it does not.
    pub async fn search(
        &self,
        storage: &Storage<D>,
        is_before: impl Fn([u8; N]) -> bool,
    ) -> Result<[Option<[u8; N]>; 2], DiskError> {
        let found = self.bisect(storage, is_before).await?;
        Ok([found.last_before, found.first_after])
    }

    /// Searches like [`Self::search`], and also counts the entries for which `is_before` holds.
    pub async fn bisect(
        &self,
        storage: &Storage<D>,
        is_before: impl Fn([u8; N]) -> bool,
    ) -> Result<Bisection<N>, DiskError> {
        let mut low = 0;
        let mut high = self.len();
        let mut last_before = None;
        let mut first_after = None;
        // Most readers are near the log's end. So probe the first entry in memory first, which shows whether the file
        // is needed at all.
        let mut probe = self.stored.get().min(high.saturating_sub(1));
        while low < high {
            let entry = self.entry(storage, probe).await?;
            if is_before(entry) {
                low = probe + 1;
                last_before = Some(entry);
            } else {
                high = probe;
                first_after = Some(entry);
            }
            probe = low.midpoint(high);
        }
        Ok(Bisection {
            count_before: low,
            last_before,
            first_after,
        })
    }

    /// Returns the entry with this number, and reads its page from the file if necessary.
    #[inline]
    pub async fn entry(&self, storage: &Storage<D>, number: u32) -> Result<[u8; N], DiskError> {
        match self.entry_in_memory(storage, number) {
            Some(entry) => Ok(entry),
            None => Box::pin(self.read_page(storage, number)).await,
        }
    }

    fn entry_in_memory(&self, storage: &Storage<D>, number: u32) -> Option<[u8; N]> {
        match number.checked_sub(self.stored.get()) {
            Some(unwritten_number) => Some(self.unwritten.borrow()[unwritten_number as usize]),
            None => storage
                .index_pages
                .entry(self.page_key(number), (number % PAGE_ENTRIES) as usize),
        }
    }

    fn page_key(&self, number: u32) -> PageKey {
        PageKey {
            index_id: self.id,
            page: number / PAGE_ENTRIES,
        }
    }

    /// Reads and caches the page of an entry that is in the file, and returns that entry.
    async fn read_page(&self, storage: &Storage<D>, number: u32) -> Result<[u8; N], DiskError> {
        let key = self.page_key(number);
        let first = number - number % PAGE_ENTRIES;
        let len = (self.stored.get() - first).min(PAGE_ENTRIES) as usize * N;
        let mut page = Vec::new();
        let file = storage.files.get(&self.file).await?;
        let cold_bytes = storage
            .read(&self.file, &file, u64::from(first) * N as u64, len, &mut page)
            .await?;
        storage.count_cold_read(cold_bytes);
        if cold_bytes > 0 {
            self.request_check();
        }
        let entry = page.as_chunks().0[(number - first) as usize];
        storage.index_pages.slots.borrow_mut()[PageCache::slot(key)] = CachedPage { key, bytes: page };
        Ok(entry)
    }

    /// Records that the entries should be compared with their checksum again.
    pub fn request_check(&self) {
        self.check_requests.update(|count| count.wrapping_add(1));
    }

    /// Returns the number to pass to [`Self::note_checked`], or `None` if the entries need no check.
    pub fn begin_check(&self) -> Option<u32> {
        Some(self.check_requests.get())
            .filter(|check_requests| *check_requests != self.handled_check_requests.get())
    }

    /// Records that a check has finished. A request that arrived during the check stays pending.
    pub fn note_checked(&self, check_requests: u32) {
        self.handled_check_requests.set(check_requests);
    }

    /// Returns the CRC-32 of the first `count` entries.
    pub async fn checksum(&self, storage: &Storage<D>, count: u32) -> Result<u32, DiskError> {
        let mut hasher = crc32fast::Hasher::new();
        for number in 0..count {
            hasher.update(&self.entry(storage, number).await?);
            if number % 1024 == 1023 {
                D::yield_if_needed().await;
            }
        }
        Ok(hasher.finalize())
    }

    /// Moves the entries in memory to the file.
    pub async fn write(&self, storage: &Storage<D>) -> Result<(), DiskError> {
        let _writing = self.writing.acquire().await;
        let bytes = self.unwritten.borrow().as_flattened().to_vec();
        let count = bytes.len() / N;
        if count > 0 {
            storage
                .write(&self.file, u64::from(self.stored.get()) * N as u64, &bytes)
                .await?;
            self.unsynced.set(true);
            self.stored.update(|stored| stored + count as u32);
            self.unwritten
                .replace_with(|unwritten| unwritten.split_off(count));
        }
        Ok(())
    }

    /// Returns the change after which a sync of the whole file system does the work of [`Self::sync`], or `None` if the
    /// index is on the disk already. The entries stay in memory, so a later [`Self::sync`] writes them again.
    pub fn change_before_shared_sync(&self) -> Option<FileChange> {
        let bytes = self.unwritten.borrow().as_flattened().to_vec();
        (self.unsynced.get() || !bytes.is_empty()).then(|| {
            self.file
                .write_change(u64::from(self.stored.get()) * N as u64, bytes)
        })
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
