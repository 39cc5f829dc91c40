//! The file that holds Raft's entries and votes since the last snapshot.
//!
//! Each frame is synced before the next is written, so only the last can be torn. A bad frame with a
//! good one after it is damage.

use std::path::{Path, PathBuf};

use super::store::StoredEntry;
use super::{MAX_FILE_BYTES, QuorumError, damaged, read_required};
use crate::env::{At, Disk, DiskError, File, Open, read_file, replace_file, sync_dir};
use crate::stored::{self, Magic};
use crate::wire::structs;

pub const FILE: &str = "log";
const FILE_MAGIC: Magic = *b"RAUDALML";
const FRAME_MAGIC: Magic = *b"RAUDALMF";
/// Space is kept ahead of the end, so that a topic can still be deleted when the disk is full.
const RESERVE_BYTES: u64 = 512 << 10;

structs! {
    Heading {}
    /// Raft's hard state, and entries that replace any others from their index on.
    Frame { term: u64, vote: u64, commit: u64, entries: Vec<StoredEntry> }
}

pub struct Wal<D: Disk> {
    path: PathBuf,
    file: D::File,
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

/// The frames of a whole file, and the torn write that follows them.
pub fn parse(bytes: &[u8]) -> Result<(Vec<Frame>, &[u8]), String> {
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
    Ok((frames, rest))
}

impl<D: Disk> Wal<D> {
    /// Replaces the file in `dir`, atomically.
    pub async fn create(dir: &Path, first: Option<&Frame>) -> Result<Self, DiskError> {
        let (path, bytes) = (dir.join(FILE), [heading(), first.map(encode).unwrap_or_default()].concat());
        let size_bytes = bytes.len() as u64;
        replace_file::<D>(&path, bytes).await?;
        Ok(Self {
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
        let (frames, rest) = parse(&bytes).map_err(|reason| damaged(&path, reason))?;
        let size_bytes = (bytes.len() - rest.len()) as u64;
        let file = D::open(&path, Open::Existing).await.at("open", &path)?;
        if !rest.is_empty() {
            tracing::warn!("cutting a torn write of {} bytes from {}", rest.len(), path.display());
            file.truncate(size_bytes).await.at("truncate", &path)?;
        }
        // After `kill -9`, the last frame or the last rename may be only in the page cache.
        file.sync().await.at("sync", &path)?;
        sync_dir::<D>(dir).await?;
        Ok((Self { path, file, size_bytes, reserved_bytes: 0 }, frames))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    pub async fn append(&mut self, frame: &Frame) -> Result<(), DiskError> {
        let (position, bytes) = (self.size_bytes, encode(frame));
        self.size_bytes += bytes.len() as u64;
        if self.size_bytes > self.reserved_bytes.saturating_sub(RESERVE_BYTES / 2)
            && self.file.preallocate(self.size_bytes + RESERVE_BYTES).await.is_ok()
        {
            self.reserved_bytes = self.size_bytes + RESERVE_BYTES;
        }
        self.file.write(position, bytes.into()).await.at("write", &self.path)?;
        self.file.sync().await.at("sync", &self.path)
    }
}
