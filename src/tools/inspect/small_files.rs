//! Checks the files that describe a log: its checkpoint, its leader epochs, its aborted transactions and its share state.
//! Also checks the node's metadata and its inventory (`storage/log/inventory.rs`), which lists the logs that the node
//! should have.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::files::KnownEpochs;
use super::journal::Journals;
use super::share_state::read_share_state;
use super::{Damage, FoundShareState, SegmentFile};
use crate::metadata::raft::find_damaged_files;
use crate::protocol::ids::{Offset, PartitionIndex, TopicIdPartition, Uuid};
use crate::protocol::wire::Wire;
use crate::storage::log::*;
use crate::storage::share_state::ShareVersion;
use crate::storage::stored::{Magic, decode_checksummed};
use crate::storage::{AbortedTxn, LeaderEpochs};

/// Collects the damage that the checks find.
#[derive(Default)]
pub struct FileCheck {
    pub damage: Vec<Damage>,
    /// The intact share states, by their partition's directory.
    pub share_states: BTreeMap<PathBuf, FoundShareState>,
}

impl FileCheck {
    fn report(&mut self, path: PathBuf, problem: impl ToString) {
        self.damage.push(Damage {
            path,
            byte: 0,
            offset: Offset::NONE,
            problem: problem.to_string(),
        });
    }

    /// Returns a file's bytes, or `None` if it is missing, empty or unreadable. Only an unreadable file is reported
    /// here, because a crash can leave a file missing or empty. A caller that knows that the file must have contents
    /// reports their absence itself.
    fn read(&mut self, path: &Path) -> Option<Vec<u8>> {
        match fs::read(path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                self.report(path.to_owned(), format!("it cannot be read: {error}"));
                None
            }
            other => other.ok().filter(|bytes| !bytes.is_empty()),
        }
    }

    /// Reads and decodes a checksummed file, and reports it if it is damaged.
    fn read_checksummed<T: Wire>(&mut self, path: PathBuf, magic: Magic) -> Option<T> {
        decode_checksummed(magic, &self.read(&path)?)
            .map_err(|error| self.report(path, error))
            .ok()
    }

    /// Checks a partition's directory, and records in `segments` which leader epochs their batches must have.
    pub fn partition(&mut self, dir: &Path, segments: &mut [SegmentFile]) {
        let sync_mark = self.read_checksummed::<Position>(dir.join(SYNC_MARK_FILE), SYNC_MARK_MAGIC);
        if let Some(sync_mark) = sync_mark.filter(|sync_mark| sync_mark.byte > 0)
            && segments
                .last()
                .is_none_or(|last| (last.base, last.size_bytes) < (sync_mark.segment, sync_mark.byte))
        {
            let problem = format!("it is missing or short, but {} bytes were synced", sync_mark.byte);
            self.report(segment_path(dir, sync_mark.segment, LOG), problem);
        }
        let path = dir.join(EPOCHS_FILE);
        let epochs_file = self.read(&path);
        let in_file = epochs_file
            .as_deref()
            .and_then(|bytes| LeaderEpochs::parse(str::from_utf8(bytes).ok()?));
        let Some(checkpoint) =
            self.read_checksummed::<Checkpoint>(dir.join(CHECKPOINT_FILE), CHECKPOINT_MAGIC)
        else {
            return;
        };
        let before_end = |mut epochs: LeaderEpochs| {
            epochs.forget_from(checkpoint.end.offset);
            epochs
        };
        let in_checkpoint = checkpoint.leader_epochs().map(before_end);
        let in_file = in_file.map(before_end);
        let is_unparsable = epochs_file.is_some() && in_file.is_none();
        let differs = in_file.is_some() && in_checkpoint.is_some() && in_file != in_checkpoint;
        if is_unparsable || differs {
            self.report(
                path,
                "it does not hold the leader epochs that the checkpoint does",
            );
        }
        let known = in_checkpoint.or(in_file).map(|epochs| KnownEpochs {
            end: checkpoint.end.offset,
            epochs,
        });
        segments
            .iter_mut()
            .for_each(|segment| segment.known_epochs.clone_from(&known));
        self.check_listed_segments(dir, &checkpoint, segments, sync_mark);
    }

    /// Reads and checks the share state of the partition in `dir`.
    pub fn share_state(&mut self, dir: &Path, journals: Option<&Journals>) {
        let changes = journals.and_then(|journals| journals.share_changes_of(dir));
        match read_share_state(dir, changes.unwrap_or_default()) {
            Ok(found) => self
                .share_states
                .extend(found.map(|found| (dir.to_owned(), found))),
            Err(damage) => self.damage.push(damage),
        }
    }

    /// Checks that the share state in `dir` has the version that the inventory lists.
    fn check_listed_share_state(&mut self, dir: &Path, listed: ShareVersion) {
        let path = dir.join(SHARE_STATE_FILE);
        let found = self
            .share_states
            .get(dir)
            .map_or(ShareVersion::NONE, |found| found.version);
        if found < listed && self.damage.iter().all(|known| known.path != path) {
            self.report(
                path,
                format!("it is missing or out of date, but had reached version {listed}"),
            );
        }
    }

    /// Checks that each segment in the checkpoint is as long as it was when it was synced, and that its index of
    /// aborted transactions matches the checkpoint's checksum. The length is not checked if compaction's new copy of
    /// the segment is still at its [`draft_path`].
    fn check_listed_segments(
        &mut self,
        dir: &Path,
        checkpoint: &Checkpoint,
        found: &[SegmentFile],
        sync_mark: Option<Position>,
    ) {
        for listed in &checkpoint.segments {
            let has_draft = draft_path(dir, listed, LOG).exists();
            let size_bytes = found
                .iter()
                .find(|segment| segment.base == listed.base)
                .map_or(0, |segment| segment.size_bytes);
            // `Self::partition` has already reported a log that ends before its sync mark (`SYNC_MARK_FILE`). The
            // segment that the mark names is skipped here, so that it is not reported twice.
            let is_reported = sync_mark.is_some_and(|sync_mark| sync_mark.segment == listed.base);
            if size_bytes < listed.size_bytes && !has_draft && !is_reported {
                let problem = format!(
                    "it is missing or short, but {} bytes were synced",
                    listed.size_bytes
                );
                self.report(segment_path(dir, listed.base, LOG), problem);
            }
            if let Some(expected) = listed.abort_checksum.filter(|_| listed.abort_entries > 0) {
                let path = segment_path(dir, listed.base, ABORT_INDEX);
                let bytes = self.read(&path).unwrap_or_default();
                let entries = bytes.get(..listed.abort_entries as usize * AbortedTxn::LEN);
                if entries.map(crc32fast::hash) != Some(expected) {
                    self.report(path, "its entries do not match the checksum in the checkpoint");
                }
            }
        }
    }

    /// Checks the metadata files, and that every log in the inventory that held records is among `logs`.
    pub fn data_dir(&mut self, data_dir: &Path, logs: &[(PathBuf, &[SegmentFile])]) {
        for (path, problem) in find_damaged_files(data_dir, |path| fs::read(path)) {
            self.report(path, problem);
        }
        let dir = data_dir.join(INVENTORY_DIR);
        let names = fs::read_dir(&dir)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.file_name());
        let is_inventory = |name: &str| {
            name.strip_prefix(INVENTORY_PREFIX)
                .is_some_and(|shard| shard.parse::<u16>().is_ok())
        };
        let files = names.filter(|name| name.to_str().is_some_and(is_inventory));
        let entries: Vec<Vec<InventoryEntry>> = files
            .filter_map(|name| self.read_checksummed(dir.join(name), INVENTORY_MAGIC))
            .collect();
        let mut missing = latest_inventory_entries(entries.concat());
        // The inventory also lists the logs in the node's other data directories.
        missing.retain(|_, entry| entry.directory == Uuid::NONE);
        for (dir, segments) in logs {
            let topic_id = fs::read(dir.join(IDENTITY_FILE))
                .ok()
                .and_then(|text| parse_identity(&text));
            let index = dir
                .file_name()
                .and_then(|name| parse_dir_name(name.to_str()?))
                .map(|(_, number)| PartitionIndex::at(number));
            if let Some((topic_id, index)) = topic_id.zip(index).filter(|_| !segments.is_empty())
                && let Some(listed) = missing.remove(&TopicIdPartition { topic_id, index })
            {
                self.check_listed_share_state(dir, listed.share_version);
            }
        }
        for InventoryEntry {
            topic_id,
            partition,
            end,
            ..
        } in missing.into_values().filter(|held| held.end > Offset(0))
        {
            let problem = format!(
                "no directory holds partition {partition} of the topic with the id {topic_id}, which had offsets below {end}"
            );
            self.report(data_dir.to_owned(), problem);
        }
    }
}
