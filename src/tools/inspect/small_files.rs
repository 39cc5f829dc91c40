//! Checks the files that describe a log: its checkpoint, its leader epochs, its aborted transactions, and the node's
//! metadata with its inventory of logs.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::{Damage, SegmentFile};
use crate::metadata::raft::find_damaged_files;
use crate::protocol::ids::Offset;
use crate::protocol::wire::Wire;
use crate::storage::log::*;
use crate::storage::stored::{Magic, unseal};
use crate::storage::{Aborted, LeaderEpochs};

#[derive(Default)]
pub struct FileCheck {
    pub damage: Vec<Damage>,
}

impl FileCheck {
    fn report(&mut self, path: PathBuf, problem: impl ToString) {
        self.damage.push(Damage { path, byte: 0, offset: Offset::NONE, problem: problem.to_string() });
    }

    /// A crash can leave any of the small files missing or empty, and a start does without them.
    fn read(&mut self, path: &Path) -> Option<Vec<u8>> {
        match fs::read(path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                self.report(path.to_owned(), format!("it cannot be read: {error}"));
                None
            }
            other => other.ok().filter(|bytes| !bytes.is_empty()),
        }
    }

    fn read_sealed<T: Wire>(&mut self, path: PathBuf, magic: Magic) -> Option<T> {
        unseal(magic, &self.read(&path)?).map_err(|error| self.report(path, error)).ok()
    }

    /// Checks a partition's directory, and tells its `segments` which leader epochs their batches must have.
    pub fn partition(&mut self, dir: &Path, segments: &mut [SegmentFile]) {
        let mark = self.read_sealed::<Position>(dir.join(SYNC_MARK_FILE), SYNC_MARK_MAGIC);
        if let Some(mark) = mark.filter(|mark| mark.byte > 0)
            && segments.last().is_none_or(|last| (last.base, last.size_bytes) < (mark.segment, mark.byte))
        {
            let problem = format!("it is missing or short, but {} bytes were synced", mark.byte);
            self.report(segment_path(dir, mark.segment, LOG), problem);
        }
        let path = dir.join(EPOCHS_FILE);
        let text = self.read(&path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let in_file = text.as_deref().and_then(LeaderEpochs::parse);
        let Some(checkpoint) = self.read_sealed::<Checkpoint>(dir.join(CHECKPOINT_FILE), CHECKPOINT_MAGIC)
        else {
            return;
        };
        let before_end = |mut epochs: LeaderEpochs| {
            epochs.forget_from(checkpoint.end.offset);
            epochs
        };
        let sealed = checkpoint.leader_epochs().map(before_end);
        let in_file = in_file.map(before_end);
        if text.is_some()
            && (in_file.is_none() || sealed.as_ref().is_some_and(|it| Some(it) != in_file.as_ref()))
        {
            self.report(path, "it does not hold the leader epochs that the checkpoint does");
        }
        let known = sealed.or(in_file).map(|epochs| (checkpoint.end.offset, epochs));
        segments.iter_mut().for_each(|segment| segment.epochs_below.clone_from(&known));
        self.listed_segments(dir, &checkpoint, segments, mark);
    }

    fn listed_segments(
        &mut self,
        dir: &Path,
        checkpoint: &Checkpoint,
        found: &[SegmentFile],
        mark: Option<Position>,
    ) {
        for listed in &checkpoint.segments {
            let has_draft = draft_path(dir, listed, LOG).exists();
            let size_bytes = found.iter().find(|it| it.base == listed.base).map_or(0, |it| it.size_bytes);
            let is_reported = mark.is_some_and(|mark| mark.segment == listed.base);
            if size_bytes < listed.size_bytes && !has_draft && !is_reported {
                let problem = format!("it is missing or short, but {} bytes were synced", listed.size_bytes);
                self.report(segment_path(dir, listed.base, LOG), problem);
            }
            if let Some(expected) = listed.abort_checksum.filter(|_| listed.abort_entries > 0) {
                let path = segment_path(dir, listed.base, ABORT_INDEX);
                let bytes = self.read(&path).unwrap_or_default();
                if bytes.get(..listed.abort_entries as usize * Aborted::LEN).map(crc32fast::hash)
                    != Some(expected)
                {
                    self.report(path, "its entries do not match the checksum in the checkpoint");
                }
            }
        }
    }

    /// Checks the metadata, and that every log of the inventory is among `logs`.
    pub fn data_dir(&mut self, data_dir: &Path, logs: &[(PathBuf, &[SegmentFile])]) {
        for (path, problem) in find_damaged_files(data_dir, |path| fs::read(path)) {
            self.report(path, problem);
        }
        let dir = data_dir.join(INVENTORY_DIR);
        let names = fs::read_dir(&dir).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let is_inventory =
            |name: &str| name.strip_prefix(INVENTORY_PREFIX).is_some_and(|it| it.parse::<u16>().is_ok());
        let files = names.filter(|name| is_inventory(&name.to_string_lossy()));
        let entries: Vec<Vec<Held>> =
            files.filter_map(|name| self.read_sealed(dir.join(name), INVENTORY_MAGIC)).collect();
        let mut unseen = latest_held(entries.concat());
        for (dir, segments) in logs {
            let topic_id = fs::read(dir.join(IDENTITY_FILE)).ok().and_then(|text| parse_identity(&text));
            let index = dir
                .file_name()
                .and_then(|name| parse_dir_name(name.to_str()?))
                .map(|(_, index)| index as u32);
            if let Some(key) = topic_id.zip(index).filter(|_| !segments.is_empty()) {
                unseen.remove(&key);
            }
        }
        for Held { topic_id, partition, end, .. } in unseen.into_values().filter(|held| held.end > Offset(0))
        {
            let problem = format!(
                "no directory holds partition {partition} of the topic with the id {topic_id}, which had offsets below {end}"
            );
            self.report(data_dir.to_owned(), problem);
        }
    }
}
