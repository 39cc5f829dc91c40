//! The simulated file system: its state in the page cache and on the disk, and the effect of a power cut.
//!
//! The file system guarantees only what POSIX does. After a power cut, any combination of the unsynced sectors and of
//! the unsynced directory changes may survive, and a file's size may be anything between its synced and its latest
//! size.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};

use fastrand::Rng;

const SECTOR_BYTES: usize = 512;

/// The probability of each kind of disk fault, in thousandths.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub failed_writes: u32,
    pub failed_syncs: u32,
    /// The extra failure rate of `write_synced`. The rate in `failed_syncs` applies to those writes too.
    pub failed_synced_writes: u32,
    /// The rate at which a read finds that its bytes are not in the page cache.
    pub cold_reads: u32,
}

/// An index into [`FileSystem::nodes`].
pub type Inode = usize;

/// A copy of some files, with the content of each by its path.
pub type Backup = BTreeMap<PathBuf, Vec<u8>>;

/// The content of one file.
#[derive(Default)]
pub struct Content {
    /// The bytes that a reader sees, including writes that are not yet synced.
    pub cached: Vec<u8>,
    /// The bytes that are certain to survive a power cut.
    pub durable: Vec<u8>,
    /// The positions of bytes that have left the page cache. The next read of each must wait for the disk.
    pub evicted: Vec<usize>,
    /// The most by which `cached` has been longer than `durable` after a write.
    pub most_unsynced_bytes: usize,
    /// The number of syncs that have begun, which gives each sync its sequence number.
    begun_syncs: u64,
    /// The sequence number of the sync that last replaced `durable`.
    finished_sync: u64,
    /// How often a failed sync of the whole file system has lost some of the file's writes.
    pub failed_write_backs: u32,
}

/// A sync of one file that has begun and has not yet finished.
pub struct PendingSync {
    sequence_number: u64,
    /// The file's content at the time when the sync began.
    bytes: Vec<u8>,
}

impl Content {
    pub fn begin_sync(&mut self) -> PendingSync {
        self.begun_syncs += 1;
        PendingSync {
            sequence_number: self.begun_syncs,
            bytes: self.cached.clone(),
        }
    }

    /// Makes the sync's bytes durable. Does nothing if a later sync has already finished, because the durable bytes are
    /// then newer than this sync's.
    pub fn finish_sync(&mut self, sync: PendingSync) {
        if sync.sequence_number > self.finished_sync {
            self.finished_sync = sync.sequence_number;
            self.durable = sync.bytes;
        }
    }

    /// Flips a bit on the disk and evicts its byte from the page cache, so that the next read gets the damaged byte
    /// from the disk.
    pub fn flip_bit(&mut self, byte: usize, bit: u8) {
        self.durable[byte] ^= 1 << bit;
        self.cached[byte] = self.durable[byte];
        self.evicted.push(byte);
    }

    /// Returns the distance from `position` to the first evicted byte, if the next `len` bytes include one.
    pub fn first_evicted(&self, position: u64, len: usize) -> Option<usize> {
        self.evicted
            .iter()
            .filter_map(|byte| byte.checked_sub(position as usize))
            .filter(|at| *at < len)
            .min()
    }

    /// Makes one range of the file durable, as a synced write does.
    pub fn sync_range(&mut self, range: Range<usize>) {
        self.durable.resize(self.durable.len().max(range.end), 0);
        self.durable[range.clone()].copy_from_slice(&self.cached[range]);
    }

    /// Lets a random part of the unsynced writes reach the disk and discards the rest, as a power cut does.
    pub fn lose_unsynced(&mut self, random: &mut Rng) {
        let old = self.durable.len();
        let new = self.cached.len();
        let size = [old, new, random.usize(old.min(new)..=old.max(new))][random.usize(..3)];
        self.durable.resize(size, 0);
        let lost_per_ten = [0, 1, 5, 10][random.usize(..4)];
        for (durable, cached) in self
            .durable
            .chunks_mut(SECTOR_BYTES)
            .zip(self.cached.chunks(SECTOR_BYTES))
        {
            if random.u8(..10) >= lost_per_ten {
                let len = durable.len().min(cached.len());
                durable[..len].copy_from_slice(&cached[..len]);
            }
        }
        self.cached.clone_from(&self.durable);
    }

    /// Writes to the page cache only.
    pub fn write(&mut self, position: u64, bytes: &[u8]) {
        let end = position as usize + bytes.len();
        self.cached.resize(self.cached.len().max(end), 0);
        self.cached[position as usize..end].copy_from_slice(bytes);
        let unsynced_bytes = self.cached.len().saturating_sub(self.durable.len());
        self.most_unsynced_bytes = self.most_unsynced_bytes.max(unsynced_bytes);
    }
}

/// One atomic change to a directory. Each name is linked to the given inode, or is removed if that is `None`.
type Change = Vec<(String, Option<Inode>)>;

/// The entries of one directory.
#[derive(Default)]
pub struct Directory {
    /// The entries that a reader sees, including changes that are not yet synced.
    pub entries: BTreeMap<String, Inode>,
    /// The entries as of the last sync.
    durable: BTreeMap<String, Inode>,
    /// The changes since the last sync, oldest first.
    unsynced: Vec<Change>,
}

fn apply(entries: &mut BTreeMap<String, Inode>, change: &Change) {
    for (name, inode) in change {
        match inode {
            Some(inode) => entries.insert(name.clone(), *inode),
            None => entries.remove(name),
        };
    }
}

impl Directory {
    pub fn change(&mut self, change: Change) {
        apply(&mut self.entries, &change);
        self.unsynced.push(change);
    }

    pub fn sync(&mut self) {
        self.durable.clone_from(&self.entries);
        self.unsynced.clear();
    }
}

/// The file or directory that an inode number stands for.
pub enum InodeData {
    File(Content),
    Directory(Directory),
}

/// The files and directories of all simulated hosts.
pub struct FileSystem {
    /// Every inode that was ever created, by its number. Inode 0 is the root directory.
    nodes: Vec<InodeData>,
    pub open_files: usize,
    /// The highest value that `open_files` has reached.
    pub most_open_files: usize,
    /// The number of requests that have named a path, such as opens, listings and renames.
    pub path_requests: usize,
    /// The number of syncs of files, directories and whole file systems.
    pub syncs: usize,
    /// The number of syncs of a whole file system that have failed, for each directory that stands for one.
    failed_syncs_under: BTreeMap<PathBuf, usize>,
    /// The bytes that have been read from all files.
    pub read_bytes: u64,
    /// The bytes that have been written to all files.
    pub written_bytes: u64,
}

impl Default for FileSystem {
    fn default() -> Self {
        Self {
            nodes: vec![InodeData::Directory(Directory::default())],
            open_files: 0,
            most_open_files: 0,
            path_requests: 0,
            syncs: 0,
            failed_syncs_under: BTreeMap::new(),
            read_bytes: 0,
            written_bytes: 0,
        }
    }
}

impl FileSystem {
    pub fn find(&self, path: &Path) -> io::Result<Inode> {
        path.iter()
            .skip(1)
            .try_fold(0, |inode, name| match &self.nodes[inode] {
                InodeData::Directory(dir) => dir
                    .entries
                    .get(&*name.to_string_lossy())
                    .copied()
                    .ok_or(ErrorKind::NotFound.into()),
                InodeData::File(_) => Err(ErrorKind::NotADirectory.into()),
            })
    }

    pub fn directory(&mut self, path: &Path) -> io::Result<&mut Directory> {
        let inode = self.find(path)?;
        match &mut self.nodes[inode] {
            InodeData::Directory(dir) => Ok(dir),
            InodeData::File(_) => Err(ErrorKind::NotADirectory.into()),
        }
    }

    pub fn has_name(&self, inode: Inode) -> bool {
        self.nodes.iter().any(
            |node| matches!(node, InodeData::Directory(dir) if dir.entries.values().any(|&entry| entry == inode)),
        )
    }

    /// Returns the content of a file, or `None` if the inode is a directory.
    pub fn content(&mut self, inode: Inode) -> Option<&mut Content> {
        match &mut self.nodes[inode] {
            InodeData::File(content) => Some(content),
            InodeData::Directory(_) => None,
        }
    }

    /// Returns a file's content, for a test to inspect or to damage. Panics if there is no such file.
    pub fn file(&mut self, path: impl AsRef<Path>) -> &mut Content {
        let inode = self.find(path.as_ref()).expect("the file exists");
        self.content(inode).expect("it is no directory")
    }

    /// Creates a file with this content, without syncing it.
    pub fn put(&mut self, path: &Path, cached: Vec<u8>) {
        self.create(
            path,
            InodeData::File(Content {
                cached,
                ..Content::default()
            }),
        )
        .expect("the directory exists");
    }

    /// Creates an empty directory that survives a power cut. It replaces anything that was at `path`.
    pub fn create_durably(&mut self, path: &Path) {
        self.create(path, InodeData::Directory(Directory::default()))
            .expect("its parent exists");
        self.sync_parent(path);
    }

    /// Creates a file that survives a power cut, with its content.
    pub fn put_durably(&mut self, path: &Path, bytes: Vec<u8>) {
        self.put(path, bytes.clone());
        self.file(path).durable = bytes;
        self.sync_parent(path);
    }

    /// Returns a copy of every file under `dir`, including writes that are not yet synced.
    pub fn copy_of(&mut self, dir: &Path) -> Backup {
        let mut copy = Backup::new();
        for (name, inode) in self
            .directory(dir)
            .map(|dir| dir.entries.clone())
            .unwrap_or_default()
        {
            match self.content(inode) {
                Some(content) => drop(copy.insert(dir.join(name), content.cached.clone())),
                None => copy.extend(self.copy_of(&dir.join(name))),
            }
        }
        copy
    }

    /// Replaces `dir` with the files that `copy` has under that path.
    pub fn restore(&mut self, dir: &Path, copy: &Backup) {
        self.create_durably(dir);
        for (path, bytes) in copy.iter().filter(|(path, _)| path.starts_with(dir)) {
            let missing = path.ancestors().skip(1).filter(|dir| self.find(dir).is_err());
            for dir in Vec::from_iter(missing).into_iter().rev() {
                self.create_durably(dir);
            }
            self.put_durably(path, bytes.clone());
        }
    }

    fn sync_parent(&mut self, path: &Path) {
        self.directory(path.parent().unwrap_or(path))
            .expect("it exists")
            .sync();
    }

    /// Creates a file or directory at `path`, without syncing its parent. It replaces anything that was there.
    pub fn create(&mut self, path: &Path, node: InodeData) -> io::Result<Inode> {
        self.nodes.push(node);
        self.link(&[(path, Some(self.nodes.len() - 1))])?;
        Ok(self.nodes.len() - 1)
    }

    /// Links each path to its inode, or removes it if that is `None`, in one atomic change. All the paths must be in
    /// the same directory.
    pub fn link(&mut self, links: &[(&Path, Option<Inode>)]) -> io::Result<()> {
        let name = |path: &Path| {
            path.file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned()
        };
        let change = links.iter().map(|&(path, inode)| (name(path), inode)).collect();
        self.directory(links[0].0.parent().ok_or(ErrorKind::InvalidInput)?)?
            .change(change);
        Ok(())
    }

    /// Makes everything under `dir` durable. If `fails`, a random half of the files lose unsynced writes instead, and
    /// the directories stay unsynced.
    pub fn sync_under(&mut self, dir: &Path, fails: bool, random: &mut Rng) {
        *self.failed_syncs_under.entry(dir.to_owned()).or_default() += usize::from(fails);
        let mut inodes = vec![self.find(dir).expect("the directory exists")];
        while let Some(inode) = inodes.pop() {
            match &mut self.nodes[inode] {
                InodeData::File(content) if fails && content.cached != content.durable && random.bool() => {
                    content.lose_unsynced(random);
                    content.failed_write_backs += 1;
                }
                InodeData::File(content) => {
                    let sync = content.begin_sync();
                    content.finish_sync(sync);
                }
                InodeData::Directory(dir) => {
                    if !fails {
                        dir.sync();
                    }
                    inodes.extend(dir.entries.values());
                }
            }
        }
    }

    /// Returns how many calls of [`Self::sync_under`] have failed for `dir`.
    pub fn failed_syncs_under(&self, dir: &Path) -> usize {
        self.failed_syncs_under.get(dir).copied().unwrap_or_default()
    }

    pub fn cut_power(&mut self, random: &mut Rng) {
        self.cut_power_under(Path::new("/"), random);
    }

    /// Discards a random part of the unsynced writes and directory changes under `dir`.
    pub fn cut_power_under(&mut self, dir: &Path, random: &mut Rng) {
        let mut inodes = vec![self.find(dir).expect("the directory exists")];
        while let Some(inode) = inodes.pop() {
            match &mut self.nodes[inode] {
                InodeData::File(content) if content.cached == content.durable => {}
                InodeData::File(content) => content.lose_unsynced(random),
                InodeData::Directory(dir) => {
                    dir.unsynced
                        .drain(..)
                        .filter(|_| random.u8(..3) > 0)
                        .for_each(|change| apply(&mut dir.durable, &change));
                    dir.entries.clone_from(&dir.durable);
                    inodes.extend(dir.entries.values());
                }
            }
        }
    }
}
