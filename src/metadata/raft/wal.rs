//! The file of the metadata log, which holds Raft's entries and hard state since the last snapshot.
//!
//! The file is a header and then checksummed frames. Each frame is synced before the next is written, so a crash can
//! tear only the last one. A bad frame that is followed by a good one therefore means damage. A second small file, the
//! mark, says how many bytes of the log have been synced. A log that ends before that point is damaged too.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::error::{QuorumError, damaged};
use super::files::{MAX_FILE_BYTES, read_required};
use super::store::StoredEntry;
use crate::protocol::wire::structs;
use crate::runtime::env::{At, Disk, DiskError, File, Open, read_file, replace_file, sync_dir};
use crate::storage::stored::{self, Magic};

pub const FILE: &str = "log";
pub const MARK_FILE: &str = "log.mark";
const MARK_MAGIC: Magic = *b"RAUDALMM";
const FILE_MAGIC: Magic = *b"RAUDALML";
const FRAME_MAGIC: Magic = *b"RAUDALMF";
/// How much disk space is preallocated beyond the end of the log. With it, the controller can still record the deletion
/// of a topic when the disk is full.
const RESERVE_BYTES: u64 = 512 << 10;

/// The kinds of damage that a log file can show.
#[derive(Debug, thiserror::Error)]
pub enum WalDamage {
    #[error("its heading is wrong")]
    BadHeader,
    #[error("the frame at byte {position} is bad, and good ones follow it")]
    BadFrame { position: u64 },
    #[error("{synced_bytes} bytes of it were synced, but only {valid_bytes} can be read")]
    Truncated { synced_bytes: u64, valid_bytes: u64 },
}

structs! {
    /// The start of the log file, which has only its magic and checksum.
    Header {}
    /// The contents of the mark file.
    Mark { synced_bytes: u64 }
    /// One write to the log: Raft's hard state, and entries that replace any earlier ones from their index on.
    Frame { term: u64, vote: u64, commit: u64, entries: Vec<StoredEntry> }
}

/// The open log file.
pub struct Wal<D: Disk> {
    path: PathBuf,
    file: D::File,
    /// The mark file, or `None` if the disk was too full to create it.
    mark: Option<D::File>,
    size_bytes: u64,
    /// The size up to which disk space has been preallocated for the file.
    reserved_bytes: u64,
}

fn header() -> Vec<u8> {
    stored::encode_checksummed(FILE_MAGIC, &Header {})
}

/// Returns the bytes of a frame: its length, and then its checksummed contents.
fn encode(frame: &Frame) -> Vec<u8> {
    let checksummed = stored::encode_checksummed(FRAME_MAGIC, frame);
    [&(checksummed.len() as u32).to_be_bytes()[..], &checksummed].concat()
}

/// Returns the frame at the start of `bytes` and the bytes after it, or `None` if no intact frame starts there.
fn decode(bytes: &[u8]) -> Option<(Frame, &[u8])> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (checksummed, rest) = rest.split_at_checked(u32::from_be_bytes(*len) as usize)?;
    Some((stored::decode_checksummed(FRAME_MAGIC, checksummed).ok()?, rest))
}

/// Returns the frames of a log file up to the first bad one, and the bytes from there on. Returns `None` if the header
/// is wrong.
pub fn intact_frames(bytes: &[u8]) -> Option<(Vec<Frame>, &[u8])> {
    let mut rest = bytes.strip_prefix(&header()[..])?;
    let mut frames = Vec::new();
    while let Some((frame, after)) = decode(rest) {
        frames.push(frame);
        rest = after;
    }
    Some((frames, rest))
}

/// Returns the frames of a whole log file, and the bytes of the torn write that follows them, if any. `mark` is the
/// contents of the mark file, and is ignored if it cannot be decoded.
pub fn parse<'a>(bytes: &'a [u8], mark: &[u8]) -> Result<(Vec<Frame>, &'a [u8]), WalDamage> {
    let (frames, rest) = intact_frames(bytes).ok_or(WalDamage::BadHeader)?;
    let valid_bytes = (bytes.len() - rest.len()) as u64;
    let has_later_frame = (1..rest.len()).any(|skipped| decode(&rest[skipped..]).is_some());
    if has_later_frame {
        return Err(WalDamage::BadFrame {
            position: valid_bytes,
        });
    }
    match stored::decode_checksummed(MARK_MAGIC, mark) {
        Ok(Mark { synced_bytes }) if synced_bytes > valid_bytes => Err(WalDamage::Truncated {
            synced_bytes,
            valid_bytes,
        }),
        _ => Ok((frames, rest)),
    }
}

/// Opens or creates the mark file. Returns `None` if the disk is full, since the log also works without a mark.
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
    /// Atomically replaces the log in `dir` with one that holds only the frame `first`, if given.
    pub async fn create(dir: &Path, first: Option<&Frame>) -> Result<Self, DiskError> {
        let path = dir.join(FILE);
        let bytes = [header(), first.map(encode).unwrap_or_default()].concat();
        let size_bytes = bytes.len() as u64;
        let mark_path = dir.join(MARK_FILE);
        let mark = open_mark::<D>(dir).await?;
        // The mark must be emptied before the new log appears. The new log is shorter than the old mark says, so after
        // a crash it would look damaged.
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

    /// Returns whether `dir` has a log with anything after its header.
    pub async fn has_frames(dir: &Path) -> Result<bool, DiskError> {
        Ok(read_file::<D>(&dir.join(FILE), MAX_FILE_BYTES)
            .await?
            .is_some_and(|bytes| bytes != header()))
    }

    /// Opens the log in `dir`, cuts off a torn last write, and returns the frames.
    pub async fn open(dir: &Path) -> Result<(Self, Vec<Frame>), QuorumError> {
        let path = dir.join(FILE);
        let bytes = read_required::<D>(&path).await?;
        let mark = read_file::<D>(&dir.join(MARK_FILE), MAX_FILE_BYTES)
            .await?
            .unwrap_or_default();
        let (frames, rest) = parse(&bytes, &mark).map_err(|reason| damaged(&path, reason))?;
        let size_bytes = (bytes.len() - rest.len()) as u64;
        let file = D::open(&path, Open::Existing).await.at("open", &path)?;
        if !rest.is_empty() {
            tracing::warn!(
                "cutting a torn write of {} bytes from {}",
                rest.len(),
                path.display()
            );
            file.truncate(size_bytes).await.at("truncate", &path)?;
        }
        // After `kill -9`, the last frame or the file's rename may be only in the page cache. Both must be durable
        // before Raft relies on them.
        file.sync().await.at("sync", &path)?;
        sync_dir::<D>(dir).await?;
        Ok((
            Self {
                path,
                file,
                mark: open_mark::<D>(dir).await?,
                size_bytes,
                reserved_bytes: 0,
            },
            frames,
        ))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// Writes a frame and syncs it.
    pub async fn append(&mut self, frame: &Frame) -> Result<(), DiskError> {
        let position = self.size_bytes;
        let bytes = encode(frame);
        self.size_bytes += bytes.len() as u64;
        let is_reserve_low = self.size_bytes > self.reserved_bytes.saturating_sub(RESERVE_BYTES / 2);
        if is_reserve_low
            && self
                .file
                .preallocate(self.size_bytes + RESERVE_BYTES)
                .await
                .is_ok()
        {
            self.reserved_bytes = self.size_bytes + RESERVE_BYTES;
        }
        self.file
            .write(position, bytes.into())
            .await
            .at("write", &self.path)?;
        self.file.sync().await.at("sync", &self.path)?;
        // The mark is not synced. It is written only after the frame is on disk, so it can lag behind the log but never
        // be ahead.
        let Some(mark) = &self.mark else { return Ok(()) };
        let checksummed = stored::encode_checksummed(
            MARK_MAGIC,
            &Mark {
                synced_bytes: self.size_bytes,
            },
        );
        match mark
            .write(0, checksummed.into())
            .await
            .at("write", &self.path.with_file_name(MARK_FILE))
        {
            Err(error) if error.is_full() => Ok(()),
            other => other,
        }
    }
}
