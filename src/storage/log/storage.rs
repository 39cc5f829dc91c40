//! The state that the logs of one shard in one data directory share, such as the journal and the open files, and their way of reading and
//! writing files.
//!
//! An *inline* write is a system call on the shard's own thread. Any other write goes through *the ring*, which is
//! the shard's io_uring or the threads that replace it. By default, writes are inline only under `--fsync interval` and
//! `never`.

use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::dir_reader::DirReader;
use super::disk_budget::DiskBudget;
use super::index::PageCache;
use super::inventory::Inventory;
use super::open_files::{LazyFile, OpenFiles};
use super::tail_memory::TailMemory;
use super::verification::DamageStats;
use crate::config::{AppendIo, Fsync, NodeConfig, Settings};
use crate::protocol::ids::ShardId;
use crate::runtime::env::{At, Budget, BufferPool, Disk, DiskError, File, sync_dir};
use crate::storage::buffers::ShardBuffers;
use crate::storage::dirs::DirIndex;
use crate::storage::journal::Journal;
use crate::storage::producer_budget::ProducerBudget;
use crate::util::histogram::Histogram;

/// An inline write that takes this long is a stall, and means that the disk is not keeping up.
const STALL: Duration = Duration::from_millis(10);
/// Under `--append-io auto`, writes go through the ring for this many times a stall's length, counted from the stall's
/// start. So stalls take at most a tenth of a shard's time.
const RING_TIME_PER_STALL: u32 = 10;
/// The most segment writes that a shard has on the ring at once. When thousands of tails are due together, the rest
/// queue.
const SEGMENT_WRITES_AT_ONCE: usize = 16;
/// The most bytes that one read through the ring asks for.
const RING_READ_BYTES: usize = 1 << 20;

/// The state that the logs of one shard in one data directory share. The fields in an `Rc` belong to the whole shard, and
/// are the same in each of its storages.
pub struct Storage<D: Disk> {
    pub dir: DirIndex,
    /// Whether the last measurement has left the shard no share of the disk's free space.
    pub is_full: Cell<bool>,
    /// Whether the disk is full while another of the node's disks has room.
    pub is_full_alone: Cell<bool>,
    pub buffers: ShardBuffers<D>,
    pub disk_budget: DiskBudget,
    pub producer_budget: Rc<ProducerBudget>,
    /// The bytes that readers needed and the page cache did not have.
    pub cold_read_bytes: Rc<Cell<u64>>,
    /// The bytes that recovery had to verify.
    pub recovered_bytes: Rc<Cell<u64>>,
    pub sync_times: Rc<Histogram>,
    pub journal: Journal<D>,
    pub inventory: Rc<Inventory>,
    pub damage_stats: Rc<DamageStats>,
    pub(in crate::storage) tails: TailMemory<D>,
    /// The permits for segment writes on the ring.
    pub(super) ring_writes: Budget,
    /// The number of logs that are being synced.
    pub(super) syncs: Cell<usize>,
    /// The number of logs that have been opened.
    opened_logs: Cell<u64>,
    /// The value of `opened_logs` when the last successful sync of the data directory began.
    logs_with_synced_entry: Cell<u64>,
    pub(super) fsync: Fsync,
    pub(in crate::storage) settings: Settings,
    pub(in crate::storage) files: OpenFiles<D>,
    pub(super) dirs: DirReader,
    pub(super) index_pages: PageCache,
    append_io: AppendIo,
    /// The time until which writes go through the ring because of a stall.
    ring_until: Cell<Option<Instant>>,
}

impl<D: Disk> Storage<D> {
    /// Creates the storage of `shard` in the node's first data directory, or with `None` that of a tool, which has no
    /// journal. A shard may append only after the node has replayed the last run's journals.
    pub fn new(config: &NodeConfig, shard: Option<ShardId>) -> Rc<Self> {
        Self::for_each_dir(config, shard, &Rc::default()).remove(0)
    }

    /// Does what [`Self::new`] does for each of [`NodeConfig::replica_dirs`], with buffers from `pool`.
    pub fn for_each_dir(config: &NodeConfig, shard: Option<ShardId>, pool: &Rc<BufferPool>) -> Vec<Rc<Self>> {
        let mut storages = Vec::<Rc<Self>>::new();
        for index in 0..config.replica_dirs().len() {
            let first = storages.first().map(|first| &**first);
            storages.push(Self::in_dir(config, shard, DirIndex(index), pool.clone(), first));
        }
        storages
    }

    /// Creates one storage, which shares the fields of the whole shard with `first`. The limits on memory and open files
    /// are divided between the directories, so that a slow disk cannot take the share of another.
    fn in_dir(
        config: &NodeConfig,
        shard: Option<ShardId>,
        dir: DirIndex,
        pool: Rc<BufferPool>,
        first: Option<&Self>,
    ) -> Rc<Self> {
        let dirs = config.replica_dirs();
        let append_io = match (config.append_io, config.fsync) {
            // An inline write can stall behind a sync, and saves little time compared with that sync.
            (AppendIo::Auto, Fsync::Always) => AppendIo::Ring,
            // An inline write to a disk that hangs would stop the shard, and with it the logs on the other disks.
            (AppendIo::Auto, _) if config.all_dirs().len() > 1 => AppendIo::Ring,
            (chosen, _) => chosen,
        };
        Rc::new(Self {
            dir,
            is_full: Cell::new(false),
            is_full_alone: Cell::new(false),
            buffers: ShardBuffers::new(pool, config.settings.max_decompressed_bytes),
            disk_budget: DiskBudget::new(config.settings.disk_reserve_bytes),
            producer_budget: first.map_or_else(
                || Rc::new(ProducerBudget::new(&config.settings)),
                |first| first.producer_budget.clone(),
            ),
            cold_read_bytes: first.map_or_else(Rc::default, |first| first.cold_read_bytes.clone()),
            recovered_bytes: first.map_or_else(Rc::default, |first| first.recovered_bytes.clone()),
            sync_times: first.map_or_else(Rc::default, |first| first.sync_times.clone()),
            journal: Journal::new(config, &dirs[dir.0].path, shard),
            inventory: first.map_or_else(
                || Rc::new(Inventory::new(&config.data_dir, shard.unwrap_or_default())),
                |first| first.inventory.clone(),
            ),
            damage_stats: first.map_or_else(Rc::default, |first| first.damage_stats.clone()),
            tails: TailMemory::new(config.settings.tail_memory_bytes / dirs.len()),
            ring_writes: Budget::new(SEGMENT_WRITES_AT_ONCE),
            syncs: Cell::new(0),
            opened_logs: Cell::new(0),
            logs_with_synced_entry: Cell::new(0),
            fsync: config.fsync,
            settings: config.settings.clone(),
            files: OpenFiles::new(config.open_files_per_shard / dirs.len()),
            dirs: DirReader::default(),
            index_pages: PageCache::default(),
            append_io,
            ring_until: Cell::new(None),
        })
    }

    /// Makes the shard's inventory durable, within the limit on open files.
    pub async fn store_inventory(&self) -> Result<(), DiskError> {
        self.files.with_descriptor(self.inventory.store::<D>()).await
    }

    /// Returns the bytes that are waiting for the disk: in the journal's queue, and in tails that are being written.
    pub fn queued_bytes(&self) -> usize {
        self.journal.queued_bytes() + self.tails.writing_bytes()
    }

    /// Returns the memory of all batches that are not in their segments' files yet.
    pub fn tail_bytes(&self) -> usize {
        self.tails.held_bytes()
    }

    /// Counts a log whose directory now exists, and returns its number for [`Self::sync_directory_entry`].
    pub(super) fn count_opened_log(&self) -> u64 {
        self.opened_logs.update(|count| count + 1);
        self.opened_logs.get()
    }

    /// Makes the entry of a log's directory in the data directory durable. One sync serves all the logs that were
    /// opened before it.
    pub(super) async fn sync_directory_entry(&self, log_number: u64, dir: &Path) -> Result<(), DiskError> {
        if log_number > self.logs_with_synced_entry.get() {
            let opened_logs = self.opened_logs.get();
            self.files
                .with_descriptor(sync_dir::<D>(dir.parent().unwrap_or(dir)))
                .await?;
            self.logs_with_synced_entry.update(|count| count.max(opened_logs));
        }
        Ok(())
    }

    /// Returns the memory of a written tail to the budget, and wakes the journal if it was waiting for memory.
    pub(super) fn release_tail_memory(&self, bytes: usize) {
        let was_over_budget = self.tails.is_over_budget();
        self.tails.release(bytes);
        if was_over_budget {
            self.journal.note_memory_freed();
        }
    }

    /// Appends `len` bytes of a file to `out`, from the page cache as far as possible and then through the ring.
    /// Returns how many of them had to come from the disk.
    pub(in crate::storage) async fn read(
        &self,
        lazy: &LazyFile<D>,
        file: &D::File,
        position: u64,
        len: usize,
        out: &mut Vec<u8>,
    ) -> Result<usize, DiskError> {
        let cached_bytes = file.read_cached(position, len, out);
        let mut done = cached_bytes;
        while done < len {
            let read = file
                .read(position + done as u64, (len - done).min(RING_READ_BYTES), out)
                .await;
            match read.at("read", lazy.path())? {
                0 => return Err(std::io::ErrorKind::UnexpectedEof.into()).at("read", lazy.path()),
                read => done += read,
            }
        }
        Ok(len - cached_bytes)
    }

    #[inline]
    pub(in crate::storage) fn count_cold_read(&self, cold_bytes: usize) {
        self.cold_read_bytes.update(|bytes| bytes + cold_bytes as u64);
    }

    /// Writes `bytes` at `position` of a file, inline or through the ring.
    pub(super) async fn write(
        &self,
        lazy: &LazyFile<D>,
        position: u64,
        bytes: &[u8],
    ) -> Result<(), DiskError> {
        let file = self.files.get(lazy).await?;
        let written = match self.try_write_inline(&file, position, &[], bytes) {
            Some(written) => written,
            None => Box::pin(file.write(position, Bytes::copy_from_slice(bytes))).await,
        };
        lazy.note_write();
        written.at("write", lazy.path())
    }

    pub(super) fn always_writes_inline(&self) -> bool {
        self.append_io == AppendIo::Inline
    }

    /// Returns whether a write would be made inline at this moment.
    pub(super) fn writes_inline(&self) -> bool {
        self.append_io != AppendIo::Ring && self.ring_until.get().is_none_or(|until| D::now() >= until)
    }

    /// Writes `head` and then `body` inline, and returns the outcome. Returns `None` without writing if `--append-io`
    /// or a recent stall says to use the ring.
    pub(in crate::storage) fn try_write_inline(
        &self,
        file: &D::File,
        position: u64,
        head: &[u8],
        body: &[u8],
    ) -> Option<std::io::Result<()>> {
        match self.append_io {
            AppendIo::Ring => None,
            AppendIo::Inline => Some(file.write_inline(position, head, body)),
            AppendIo::Auto => {
                let start = D::now();
                if self.ring_until.get().is_some_and(|until| start < until) {
                    return None;
                }
                let written = file.write_inline(position, head, body);
                let took = D::now() - start;
                self.ring_until
                    .set((took >= STALL).then(|| start + took * RING_TIME_PER_STALL));
                Some(written)
            }
        }
    }
}
