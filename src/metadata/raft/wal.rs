//! The file that holds Raft's entries and votes since the last snapshot.
//!
//! Each frame is synced before the next is written, so only the last can be torn. A bad frame with a
//! good one after it is damage. So is a log that ends before its mark, a small file that says how far it has been synced.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::store::StoredEntry;
use super::{MAX_FILE_BYTES, QuorumError, damaged, read_required};
use crate::protocol::wire::structs;
use crate::runtime::env::{At, Disk, DiskError, File, Open, read_file, replace_file, sync_dir};
use crate::storage::stored::{self, Magic};

pub const FILE: &str = "log";
pub const MARK_FILE: &str = "log.mark";
const MARK_MAGIC: Magic = *b"RAUDALMM";
const FILE_MAGIC: Magic = *b"RAUDALML";
const FRAME_MAGIC: Magic = *b"RAUDALMF";
/// Space is kept ahead of the end, so that a topic can still be deleted when the disk is full.
const RESERVE_BYTES: u64 = 512 << 10;

structs! {
    Heading {}
    Mark { synced_bytes: u64 }
    /// Raft's hard state, and entries that replace any others from their index on.
    Frame { term: u64, vote: u64, commit: u64, entries: Vec<StoredEntry> }
}

pub struct Wal<D: Disk> {
    path: PathBuf,
    file: D::File,
    /// `None` if the disk was too full to create it.
    mark: Option<D::File>,
    size_bytes: u64,
    reserved_bytes: u64,
}

fn heading() -> Vec<u8> {
    stored::seal(FILE_MAGIC, &Heading {})
}

fn encode(frame: &Frame) -> Vec<u8> {
    let sealed = stored::seal(FRAME_MAGIC, frame);
    [&(sealed.len() as u32).to_be_bytes()[..], &sealed].concat()
}

/// The frame at the start of `bytes`, and what follows it.
fn decode(bytes: &[u8]) -> Option<(Frame, &[u8])> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (sealed, rest) = rest.split_at_checked(u32::from_be_bytes(*len) as usize)?;
    Some((stored::unseal(FRAME_MAGIC, sealed).ok()?, rest))
}

/// The frames of a whole file, and the torn write that follows them. A `mark` that cannot be read proves nothing.
pub fn parse<'a>(bytes: &'a [u8], mark: &[u8]) -> Result<(Vec<Frame>, &'a [u8]), String> {
    let mut rest = bytes.strip_prefix(&heading()[..]).ok_or("its heading is wrong")?;
    let mut frames = Vec::new();
    while let Some((frame, after)) = decode(rest) {
        frames.push(frame);
        rest = after;
    }
    if (1..rest.len()).any(|skipped| decode(&rest[skipped..]).is_some()) {
        return Err(format!(
            "the frame at byte {} is bad, and good ones follow it",
            bytes.len() - rest.len()
        ));
    }
    let sound_bytes = (bytes.len() - rest.len()) as u64;
    match stored::unseal(MARK_MAGIC, mark) {
        Ok(Mark { synced_bytes }) if synced_bytes > sound_bytes => {
            Err(format!("{synced_bytes} bytes of it were synced, but only {sound_bytes} can be read"))
        }
        _ => Ok((frames, rest)),
    }
}

async fn open_mark<D: Disk>(dir: &Path) -> Result<Option<D::File>, DiskError> {
    let path = dir.join(MARK_FILE);
    let opened = match D::open(&path, Open::Existing).await {
        Err(error) if error.kind() == ErrorKind::NotFound => D::open(&path, Open::Create).await,
        other => other,
    };
    match opened.at("open", &path) {
        Err(error) if error.is_full() => Ok(None),
        other => other.map(Some),
    }
}

impl<D: Disk> Wal<D> {
    /// Replaces the file in `dir`, atomically.
    pub async fn create(dir: &Path, first: Option<&Frame>) -> Result<Self, DiskError> {
        let path = dir.join(FILE);
        let bytes = [heading(), first.map(encode).unwrap_or_default()].concat();
        let size_bytes = bytes.len() as u64;
        let mark_path = dir.join(MARK_FILE);
        let mark = open_mark::<D>(dir).await?;
        // The mark of the old file must be gone before the new one appears, which is shorter.
        if let Some(mark) = &mark {
            mark.truncate(0).await.at("truncate", &mark_path)?;
            mark.sync().await.at("sync", &mark_path)?;
        }
        replace_file::<D>(&path, bytes).await?;
        Ok(Self {
            mark,
            file: D::open(&path, Open::Existing).await.at("open", &path)?,
            path,
            size_bytes,
            reserved_bytes: 0,
        })
    }

    pub async fn has_frames(dir: &Path) -> Result<bool, DiskError> {
        Ok(read_file::<D>(&dir.join(FILE), MAX_FILE_BYTES).await?.is_some_and(|bytes| bytes != heading()))
    }

    pub async fn open(dir: &Path) -> Result<(Self, Vec<Frame>), QuorumError> {
        let path = dir.join(FILE);
        let bytes = read_required::<D>(&path).await?;
        let mark = read_file::<D>(&dir.join(MARK_FILE), MAX_FILE_BYTES).await?.unwrap_or_default();
        let (frames, rest) = parse(&bytes, &mark).map_err(|reason| damaged(&path, reason))?;
        let size_bytes = (bytes.len() - rest.len()) as u64;
        let file = D::open(&path, Open::Existing).await.at("open", &path)?;
        if !rest.is_empty() {
            tracing::warn!("cutting a torn write of {} bytes from {}", rest.len(), path.display());
            file.truncate(size_bytes).await.at("truncate", &path)?;
        }
        // After `kill -9`, the last frame or the last rename may be only in the page cache.
        file.sync().await.at("sync", &path)?;
        sync_dir::<D>(dir).await?;
        Ok((Self { path, file, mark: open_mark::<D>(dir).await?, size_bytes, reserved_bytes: 0 }, frames))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    pub async fn append(&mut self, frame: &Frame) -> Result<(), DiskError> {
        let position = self.size_bytes;
        let bytes = encode(frame);
        self.size_bytes += bytes.len() as u64;
        if self.size_bytes > self.reserved_bytes.saturating_sub(RESERVE_BYTES / 2)
            && self.file.preallocate(self.size_bytes + RESERVE_BYTES).await.is_ok()
        {
            self.reserved_bytes = self.size_bytes + RESERVE_BYTES;
        }
        self.file.write(position, bytes.into()).await.at("write", &self.path)?;
        self.file.sync().await.at("sync", &self.path)?;
        // The mark needs no sync. It is written after the frame is safe, so it is never ahead.
        let Some(mark) = &self.mark else { return Ok(()) };
        let sealed = stored::seal(MARK_MAGIC, &Mark { synced_bytes: self.size_bytes });
        match mark.write(0, sealed.into()).await.at("write", &self.path.with_file_name(MARK_FILE)) {
            Err(error) if error.is_full() => Ok(()),
            other => other,
        }
    }
}
