//! Downloads parts into a shard's cache, each once however many readers wait for it, and removes their files.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::rc::Rc;
use std::time::Duration;

use super::cache::{Need, PartCache, PartKey, charge_of};
use super::cache_dir::CacheDir;
use super::outcome::Outcome;
use super::part::{PART_BYTES, Part, PartLayout};
use crate::runtime::env::{Budget, Disk, Lock, ObjectStore, Open, Signal, StoreError, StoreErrorKind, race};
use crate::storage::bucket::Bucket;
use crate::storage::journal::LogId;
use crate::storage::log::{LazyFile, Storage};

/// The most that a shard downloads at once, which the store holds in memory. A small part counts as a full one.
const MAX_DOWNLOADING_BYTES: u64 = 24 * PART_BYTES;
/// Reading ahead leaves the rest of [`MAX_DOWNLOADING_BYTES`] to the parts that fetches are waiting for.
const MAX_DOWNLOADING_AHEAD_BYTES: u64 = 20 * PART_BYTES;
/// How often the reader that is next in line looks for room in a full cache.
const ROOM_CHECK_PAUSE: Duration = Duration::from_millis(5);
/// How often the free space is measured while the cache is in use.
const SPACE_CHECK_PAUSE: Duration = Duration::from_secs(1);

pub(super) type Download<D> = Rc<Outcome<Rc<Part<D>>>>;

/// A part to download.
pub(super) struct PartSource {
    pub log: LogId,
    /// The whole name of the segment's `.log` object.
    pub object: String,
    pub layout: PartLayout,
}

impl PartSource {
    fn key(&self) -> PartKey {
        PartKey {
            log: self.log,
            end: self.layout.offsets.end,
        }
    }

    fn memory_bytes(&self) -> u64 {
        self.layout.size_bytes().max(PART_BYTES)
    }
}

pub(super) struct Downloads<D: Disk> {
    storage: Rc<Storage<D>>,
    bucket: Rc<Bucket<D>>,
    dir: CacheDir,
    pub cache: RefCell<PartCache<D>>,
    /// Whether the directory has been emptied and measured.
    is_prepared: Cell<bool>,
    running: RefCell<BTreeMap<PartKey, Download<D>>>,
    downloading_bytes: Cell<u64>,
    /// The queue of readers that wait for room. Its first one holds the only permit.
    queue: Budget,
    /// Notified when a download starts or ends.
    changed: Signal,
    /// Held while the files of evicted parts are removed.
    removing: Lock,
}

impl<D: Disk> Downloads<D> {
    pub fn new(storage: Rc<Storage<D>>, bucket: Rc<Bucket<D>>, dir: CacheDir) -> Self {
        Self {
            storage,
            bucket,
            dir,
            cache: RefCell::default(),
            is_prepared: Cell::new(false),
            running: RefCell::default(),
            downloading_bytes: Cell::new(0),
            queue: Budget::new(1),
            changed: Signal::default(),
            removing: Lock::default(),
        }
    }

    /// Returns the download of a part that a reader waits for. If there is none, it waits its turn and starts one.
    pub async fn start_wanted(self: &Rc<Self>, source: PartSource) -> Download<D> {
        if let Some(download) = self.existing(&source) {
            return download;
        }
        let _first_in_queue = self.queue.take(1).await;
        loop {
            if let Some(download) = self.existing(&source) {
                return download;
            }
            if self.reserve(&source, Need::Wanted, MAX_DOWNLOADING_BYTES) {
                return self.spawn(source, Need::Wanted);
            }
            let running = self.running.borrow().len();
            let one_ended = self.changed.until(|| self.running.borrow().len() < running);
            race(one_ended, D::sleep(ROOM_CHECK_PAUSE)).await;
        }
    }

    /// Starts the download of a part that a reader will probably get to. Returns `false` if there is no room for it.
    pub fn start_ahead(self: &Rc<Self>, source: PartSource) -> bool {
        if self.existing(&source).is_some() {
            return true;
        }
        let has_room =
            self.queue.used() == 0 && self.reserve(&source, Need::Ahead, MAX_DOWNLOADING_AHEAD_BYTES);
        if has_room {
            self.spawn(source, Need::Ahead);
        }
        has_room
    }

    /// Records a use of a cached part.
    pub fn note(&self, log: LogId, part: &Part<D>, need: Need) {
        let end = part.end().offset;
        self.cache.borrow_mut().note(PartKey { log, end }, need, D::now());
    }

    /// Returns the part's running download, or a finished one if the part is in the cache.
    fn existing(&self, source: &PartSource) -> Option<Download<D>> {
        let running = self.running.borrow().get(&source.key()).cloned();
        running.or_else(|| {
            let part = (self.cache.borrow_mut()).get(source.log, source.layout.offsets.end + -1)?;
            if part.layout.offsets != source.layout.offsets {
                return None;
            }
            let finished = Download::default();
            finished.finish(Ok(part));
            Some(finished)
        })
    }

    fn reserve(&self, source: &PartSource, need: Need, max_downloading_bytes: u64) -> bool {
        let downloading_bytes = self.downloading_bytes.get();
        self.is_prepared.get()
            && (downloading_bytes == 0 || downloading_bytes + source.memory_bytes() <= max_downloading_bytes)
            && (self.cache.borrow_mut()).reserve(charge_of(&source.layout), need, D::now())
    }

    /// Downloads a part for which space is reserved, in a task of its own.
    fn spawn(self: &Rc<Self>, source: PartSource, need: Need) -> Download<D> {
        let (key, memory_bytes, charge_bytes) =
            (source.key(), source.memory_bytes(), charge_of(&source.layout));
        let download = Download::default();
        self.running.borrow_mut().insert(key, download.clone());
        self.downloading_bytes.update(|bytes| bytes + memory_bytes);
        self.changed.notify();
        let (downloads, outcome) = (self.clone(), download.clone());
        D::spawn(async move {
            let result = downloads.download(source).await.map(Rc::new);
            let mut cache = downloads.cache.borrow_mut();
            cache.release(charge_bytes);
            if let Ok(part) = &result {
                cache.insert(key, part.clone(), need, D::now());
            }
            downloads.running.borrow_mut().remove(&key);
            downloads.downloading_bytes.update(|bytes| bytes - memory_bytes);
            downloads.changed.notify();
            outcome.finish(result);
        });
        download
    }

    async fn download(&self, PartSource { object, layout, .. }: PartSource) -> Result<Part<D>, StoreError> {
        self.remove_evicted_files().await;
        let file = LazyFile::new(self.dir.new_path::<D>(), Open::Replace);
        let filling = async {
            let created = self.storage.files.get(&file).await.map(drop);
            created.map_err(|error| StoreErrorKind::LocalFile.because(error))?;
            (self.bucket)
                .get_to_file(&object, layout.bytes.clone(), file.path(), layout.checker())
                .await
        };
        match filling.await {
            Ok(boundaries) => Ok(Part::new(layout, boundaries, file)),
            Err(error) => {
                self.cache.borrow_mut().evicted_files.push(file.path().to_owned());
                Err(error)
            }
        }
    }

    /// Returns once the files of all parts that have been evicted so far are gone.
    async fn remove_evicted_files(&self) {
        let _only_one = self.removing.acquire().await;
        let paths = std::mem::take(&mut self.cache.borrow_mut().evicted_files);
        for path in paths {
            match D::remove_file(&path).await {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    tracing::warn!("cannot remove {}: {error}", path.display());
                }
                _ => {}
            }
        }
    }

    /// Empties the directory, and then keeps the cache within its share of the disk. It never returns.
    pub async fn run(&self) {
        if let Err(error) = self.dir.clear::<D>().await {
            tracing::error!("{error}");
        }
        loop {
            let used_bytes = self.cache.borrow().used_bytes();
            // If the directory is unusable, the downloads fail too, and report that.
            let limit_bytes = self.dir.limit_bytes::<D>(used_bytes).await.unwrap_or(0);
            self.cache.borrow_mut().limit_bytes = limit_bytes;
            self.is_prepared.set(true);
            self.cache.borrow_mut().expire(D::now());
            self.remove_evicted_files().await;
            D::sleep(SPACE_CHECK_PAUSE).await;
            let has_files = |cache: &PartCache<D>| cache.used_bytes() > 0 || !cache.evicted_files.is_empty();
            self.changed.until(|| has_files(&self.cache.borrow())).await;
        }
    }
}
