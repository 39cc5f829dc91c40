//! Lists directories and reads their small files, with blocking calls for a helper thread.
//!
//! A start spends most of its time in these calls. So they are as few as possible, and name a file relative to its open
//! directory, which spares the kernel a walk along the whole path.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, RawDir};
use rustix::io::{Errno, ReadWriteFlags};
use rustix::path::Arg;

use crate::runtime::env::{DirContent, DirEntry, MAX_SMALL_FILE_BYTES};

/// The size of the buffer for one `getdents64` call, which holds about 300 entries.
const LISTING_BUFFER_BYTES: usize = 16 << 10;
/// The smallest page that Linux has. A read of the page cache never stops within a page, except at the file's end.
const PAGE_BYTES: usize = 4096;

/// Does the work of `Disk::list_dir`.
pub fn list_dir(path: &Path) -> io::Result<Vec<DirEntry>> {
    Ok(list_and_read_cached(path, &[])?.entries)
}

/// Does the work of `Disk::read_dirs`.
///
/// The first pass takes only what is in the page cache. A read that finds nothing there still makes the kernel fetch
/// the file, so after a reboot the disk works on all the files at once, and the second pass rarely waits.
pub fn read_dirs(paths: &[PathBuf], names: &[&'static str]) -> Vec<io::Result<DirContent>> {
    let mut contents: Vec<_> = paths
        .iter()
        .map(|path| list_and_read_cached(path, names))
        .collect();
    for (path, content) in paths.iter().zip(&mut contents) {
        if let Ok(content) = content {
            read_remaining(path, content, names);
        }
    }
    contents
}

pub fn open_dir(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?)
}

/// Lists a directory, and reads those of the files `names` that are cached and shorter than a page. A symbolic link
/// counts as what it leads to, and is left out if that is missing.
fn list_and_read_cached(path: &Path, names: &[&'static str]) -> io::Result<DirContent> {
    let dir = open_dir(path)?;
    let mut buffer = [MaybeUninit::uninit(); LISTING_BUFFER_BYTES];
    let mut listing = RawDir::new(&dir, &mut buffer);
    let mut content = DirContent::default();
    while let Some(entry) = listing.next() {
        let entry = match entry {
            // The directory has been removed since it was opened.
            Err(Errno::NOENT) => break,
            other => other?,
        };
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        let size_bytes = if entry.file_type() == FileType::Directory {
            None
        } else if let Some(&wanted) = names.iter().find(|wanted| wanted.as_bytes() == name.to_bytes())
            && let Some(bytes) = read_cached(&dir, name)
        {
            // The read has shown the size, which saves a system call.
            let size_bytes = bytes.len() as u64;
            content.small_files.push((wanted, bytes));
            Some(size_bytes)
        } else {
            let stat = match rustix::fs::statat(&dir, name, AtFlags::empty()) {
                Err(Errno::NOENT) => continue,
                other => other?,
            };
            (FileType::from_raw_mode(stat.st_mode) != FileType::Directory).then_some(stat.st_size as u64)
        };
        content.entries.push(DirEntry {
            name: name.to_string_lossy().into_owned(),
            size_bytes,
        });
    }
    Ok(content)
}

/// Opens a file as `Disk::open` would, so that a file which cannot be written is noticed here too.
fn open_file(dir: impl AsFd, path: impl Arg + Copy) -> Option<File> {
    let open = |extra| rustix::fs::openat(&dir, path, OFlags::RDWR | OFlags::CLOEXEC | extra, Mode::empty());
    open(OFlags::NOATIME)
        .or_else(|_| open(OFlags::empty()))
        .ok()
        .map(File::from)
}

/// Returns a file's content, if it is in the page cache and shorter than a page.
fn read_cached(dir: &OwnedFd, name: &CStr) -> Option<Vec<u8>> {
    let file = open_file(dir, name)?;
    let mut page = [0; PAGE_BYTES];
    let read_bytes =
        rustix::io::preadv2(file, &mut [IoSliceMut::new(&mut page)], 0, ReadWriteFlags::NOWAIT).ok()?;
    // Linux 5.9 and 5.10 may return 0 for a file that is not cached, so an empty result proves nothing.
    (1..PAGE_BYTES)
        .contains(&read_bytes)
        .then(|| page[..read_bytes].to_vec())
}

/// Reads those of the files `names` that `content` lists as small but lacks, and waits for the disk if necessary.
fn read_remaining(dir: &Path, content: &mut DirContent, names: &[&'static str]) {
    for &name in names {
        if content.small_file(name).is_none()
            && let Some(entry) = content.entries.iter().find(|entry| entry.name == name)
            && let Some(size_bytes @ ..=MAX_SMALL_FILE_BYTES) = entry.size_bytes
            && let Some(mut file) = open_file(rustix::fs::CWD, &dir.join(name))
        {
            let mut bytes = vec![0; size_bytes as usize];
            if file.read_exact(&mut bytes).is_ok() {
                content.small_files.push((name, bytes));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn small_files_are_read_whether_or_not_they_are_in_the_page_cache() {
        // The directory goes beside the test binary, since nothing can be evicted from a directory that is in memory.
        let dir = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        let path = |name: &str| dir.path().join(name);
        for name in ["cached", "evicted", "unwanted"] {
            fs::write(path(name), name).unwrap();
        }
        fs::write(path("large"), vec![0; MAX_SMALL_FILE_BYTES as usize + 1]).unwrap();
        fs::write(path("medium"), [1; PAGE_BYTES + 1]).unwrap();
        fs::create_dir(path("dir")).unwrap();
        std::os::unix::fs::symlink("dir", path("link")).unwrap();
        std::os::unix::fs::symlink("missing", path("dangling")).unwrap();
        let evicted = fs::File::open(path("evicted")).unwrap();
        evicted.sync_all().unwrap();
        rustix::fs::fadvise(&evicted, 0, None, rustix::fs::Advice::DontNeed).unwrap();

        let names = ["cached", "evicted", "medium", "large", "dir", "missing"];
        let mut contents = read_dirs(&[dir.path().to_owned(), path("missing")], &names);
        assert_eq!(
            contents.pop().unwrap().unwrap_err().kind(),
            io::ErrorKind::NotFound
        );
        let content = contents.pop().unwrap().unwrap();
        assert_eq!(content.small_files.len(), 3);
        for name in ["cached", "evicted", "medium"] {
            assert_eq!(content.small_file(name).unwrap(), fs::read(path(name)).unwrap());
        }
        let mut sizes = Vec::from_iter(
            content
                .entries
                .iter()
                .map(|entry| (&*entry.name, entry.size_bytes)),
        );
        sizes.sort();
        let expected = [
            ("cached", Some(6)),
            ("dir", None),
            ("evicted", Some(7)),
            ("large", Some(MAX_SMALL_FILE_BYTES + 1)),
            ("link", None),
            ("medium", Some(PAGE_BYTES as u64 + 1)),
            ("unwanted", Some(8)),
        ];
        assert_eq!(sizes, expected);
    }
}
