//! What a file system holds, in its page cache and on its disk, and what a power cut leaves of that.
//!
//! It promises only what POSIX does. Unsynced sectors survive in any combination, an unsynced size may
//! be anything between the old and the new, and unsynced directory changes survive in any subset.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};

use fastrand::Rng;

const SECTOR_BYTES: usize = 512;

/// How often things go wrong, in thousandths.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub failed_writes: u32,
    pub failed_syncs: u32,
    /// Beside `failed_syncs`, which hits those too.
    pub failed_synced_writes: u32,
    pub cold_reads: u32,
}

pub type Inode = usize;

pub type Backup = BTreeMap<PathBuf, Vec<u8>>;

#[derive(Default)]
pub struct Content {
    pub cached: Vec<u8>,
    pub durable: Vec<u8>,
    /// Bytes that have left the page cache, so that the next read of each has to wait for the disk.
    pub evicted: Vec<usize>,
    begun_syncs: u64,
    /// The number of the sync that `durable` stems from.
    finished_sync: u64,
}

impl Content {
    pub fn begin_sync(&mut self) -> (u64, Vec<u8>) {
        self.begun_syncs += 1;
        (self.begun_syncs, self.cached.clone())
    }

    /// A sync that was overtaken takes nothing back.
    pub fn finish_sync(&mut self, (number, promised): (u64, Vec<u8>)) {
        if number > self.finished_sync {
            (self.finished_sync, self.durable) = (number, promised);
        }
    }

    /// Flips a bit on the disk, in a page that is not in the page cache.
    pub fn rot(&mut self, byte: usize, bit: u8) {
        self.durable[byte] ^= 1 << bit;
        self.cached[byte] = self.durable[byte];
        self.evicted.push(byte);
    }

    pub fn first_evicted(&self, position: u64, len: usize) -> Option<usize> {
        self.evicted
            .iter()
            .filter_map(|byte| byte.checked_sub(position as usize))
            .filter(|at| *at < len)
            .min()
    }

    pub fn sync_range(&mut self, range: Range<usize>) {
        self.durable.resize(self.durable.len().max(range.end), 0);
        self.durable[range.clone()].copy_from_slice(&self.cached[range]);
    }

    /// Lets an arbitrary part of what is unsynced reach the disk, and forgets the rest.
    pub fn lose_unsynced(&mut self, random: &mut Rng) {
        let old = self.durable.len();
        let new = self.cached.len();
        let size = [old, new, random.usize(old.min(new)..=old.max(new))][random.usize(..3)];
        self.durable.resize(size, 0);
        let lost_per_ten = [0, 1, 5, 10][random.usize(..4)];
        for (durable, cached) in self.durable.chunks_mut(SECTOR_BYTES).zip(self.cached.chunks(SECTOR_BYTES)) {
            if random.u8(..10) >= lost_per_ten {
                let len = durable.len().min(cached.len());
                durable[..len].copy_from_slice(&cached[..len]);
            }
        }
        self.cached.clone_from(&self.durable);
    }

    pub fn write(&mut self, position: u64, bytes: &[u8]) {
        let end = position as usize + bytes.len();
        self.cached.resize(self.cached.len().max(end), 0);
        self.cached[position as usize..end].copy_from_slice(bytes);
    }
}

/// Names that get an inode, or lose theirs, in one atomic step.
type Change = Vec<(String, Option<Inode>)>;

#[derive(Default)]
pub struct Directory {
    pub entries: BTreeMap<String, Inode>,
    durable: BTreeMap<String, Inode>,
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

pub enum Node {
    File(Content),
    Directory(Directory),
}

/// Inode 0 is the root.
pub struct FileSystem {
    nodes: Vec<Node>,
    pub open_files: usize,
    pub most_open_files: usize,
}

impl Default for FileSystem {
    fn default() -> Self {
        Self { nodes: vec![Node::Directory(Directory::default())], open_files: 0, most_open_files: 0 }
    }
}

impl FileSystem {
    pub fn find(&self, path: &Path) -> io::Result<Inode> {
        path.iter().skip(1).try_fold(0, |inode, name| match &self.nodes[inode] {
            Node::Directory(dir) => {
                dir.entries.get(&*name.to_string_lossy()).copied().ok_or(ErrorKind::NotFound.into())
            }
            Node::File(_) => Err(ErrorKind::NotADirectory.into()),
        })
    }

    pub fn directory(&mut self, path: &Path) -> io::Result<&mut Directory> {
        let inode = self.find(path)?;
        match &mut self.nodes[inode] {
            Node::Directory(dir) => Ok(dir),
            Node::File(_) => Err(ErrorKind::NotADirectory.into()),
        }
    }

    pub fn content(&mut self, inode: Inode) -> Option<&mut Content> {
        match &mut self.nodes[inode] {
            Node::File(content) => Some(content),
            Node::Directory(_) => None,
        }
    }

    /// A file's content, for a test to look at or to damage.
    pub fn file(&mut self, path: impl AsRef<Path>) -> &mut Content {
        let inode = self.find(path.as_ref()).expect("the file exists");
        self.content(inode).expect("it is no directory")
    }

    pub fn put(&mut self, path: &Path, cached: Vec<u8>) {
        self.create(path, Node::File(Content { cached, ..Content::default() }))
            .expect("the directory exists");
    }

    /// Creates a directory that no power cut takes.
    pub fn create_durably(&mut self, path: &Path) {
        self.create(path, Node::Directory(Directory::default())).expect("its parent exists");
        self.sync_parent(path);
    }

    pub fn put_durably(&mut self, path: &Path, bytes: Vec<u8>) {
        self.put(path, bytes.clone());
        self.file(path).durable = bytes;
        self.sync_parent(path);
    }

    /// Every file under `dir`, with what a reader would see in it.
    pub fn copy_of(&mut self, dir: &Path) -> Backup {
        let mut copy = Backup::new();
        for (name, inode) in self.directory(dir).map(|dir| dir.entries.clone()).unwrap_or_default() {
            match self.content(inode) {
                Some(content) => drop(copy.insert(dir.join(name), content.cached.clone())),
                None => copy.extend(self.copy_of(&dir.join(name))),
            }
        }
        copy
    }

    /// Replaces `dir` by what `copy` has under it.
    pub fn restore(&mut self, dir: &Path, copy: &Backup) {
        self.create_durably(dir);
        for (path, bytes) in copy.iter().filter(|(path, _)| path.starts_with(dir)) {
            if let Some(parent) = path.parent().filter(|parent| self.find(parent).is_err()) {
                self.create_durably(parent);
            }
            self.put_durably(path, bytes.clone());
        }
    }

    fn sync_parent(&mut self, path: &Path) {
        self.directory(path.parent().unwrap_or(path)).expect("it exists").sync();
    }

    pub fn create(&mut self, path: &Path, node: Node) -> io::Result<Inode> {
        self.nodes.push(node);
        self.link(&[(path, Some(self.nodes.len() - 1))])?;
        Ok(self.nodes.len() - 1)
    }

    /// Changes names in one directory, atomically.
    pub fn link(&mut self, links: &[(&Path, Option<Inode>)]) -> io::Result<()> {
        let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let change = links.iter().map(|&(path, inode)| (name(path), inode)).collect();
        self.directory(links[0].0.parent().ok_or(ErrorKind::InvalidInput)?)?.change(change);
        Ok(())
    }

    pub fn cut_power(&mut self, random: &mut Rng) {
        self.cut_power_under(Path::new("/"), random);
    }

    pub fn cut_power_under(&mut self, dir: &Path, random: &mut Rng) {
        let mut inodes = vec![self.find(dir).expect("the directory exists")];
        while let Some(inode) = inodes.pop() {
            match &mut self.nodes[inode] {
                Node::File(content) if content.cached == content.durable => {}
                Node::File(content) => content.lose_unsynced(random),
                Node::Directory(dir) => {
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
