//! Damages one node's files, as a failing disk or an operator's mistake would.

use std::path::{Path, PathBuf};

use super::{SimHost, draw, milestones, one_in, pick, world};
use crate::storage::log::{ABORT_INDEX, LOG, parse_dir_name, parse_segment_name};
use crate::testing::sim::LogEnds;
use crate::testing::sim::file_system::Backup;

fn name_of(path: &Path) -> &str {
    path.file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}

impl SimHost {
    /// Returns a copy of all of the host's files.
    pub(super) fn back_up(self) -> Backup {
        world(|world| world.files.copy_of(&self.dir()))
    }

    /// Logs the damage, and tells the checks that this host may now report errors and have different log end offsets.
    fn record_damage(self, what: &str, path: &Path) {
        milestones::record(what, path);
        world(|world| world.damaged_hosts.push(self));
        LogEnds::forget_under(&self.dir());
    }

    /// Returns the non-empty files in the host's partition directories.
    fn partition_files(self) -> Vec<PathBuf> {
        let is_in_partition = |path: &PathBuf| {
            path.parent()
                .filter(|dir| *dir != self.dir())
                .and_then(|dir| parse_dir_name(name_of(dir)))
                .is_some()
        };
        let filled = self.back_up().into_iter().filter(|(_, bytes)| !bytes.is_empty());
        filled.map(|(path, _)| path).filter(is_in_partition).collect()
    }

    /// Damages a stopped node's files in one random way: empties a partition's directory, removes a file, restores a
    /// partition or the whole node from the earlier `backup`, or flips a bit.
    pub(super) fn damage_files(self, backup: &Backup) {
        let files = self.partition_files();
        if files.is_empty() {
            return;
        }
        let file = pick(&files);
        let dir = file.parent().expect("it is in a partition's directory");
        match draw(0..6) {
            0 => {
                self.record_damage("directory emptied", dir);
                world(|world| world.files.restore(dir, &Backup::new()));
            }
            1 => {
                self.record_damage("file removed", &file);
                world(|world| world.files.link(&[(&file, None)])).expect("the file exists");
            }
            2 => {
                self.record_damage("partition rolled back", dir);
                world(|world| world.files.restore(dir, backup));
            }
            3 if backup.contains_key(&self.dir().join("meta.properties")) => {
                self.record_damage("node rolled back", &self.dir());
                world(|world| world.files.restore(&self.dir(), backup));
            }
            _ => self.flip_bit("bit flipped", &file),
        }
    }

    /// Flips a bit in a random segment or transaction index. The node may be running.
    pub(super) fn flip_bit_in_segment(self) {
        let mut files = self.partition_files();
        let wanted = if one_in(4) { ABORT_INDEX } else { LOG };
        files.retain(|path| {
            parse_segment_name(name_of(path)).is_some_and(|(_, extension)| extension == wanted)
        });
        if !files.is_empty() {
            self.flip_bit("bit rot", &pick(&files));
        }
    }

    /// Flips a random bit in the part of a file that is synced and has no pending write.
    fn flip_bit(self, what: &str, path: &Path) {
        let synced_bytes = world(|world| {
            let content = world.files.file(path);
            content
                .cached
                .iter()
                .zip(&content.durable)
                .take_while(|(cached, durable)| cached == durable)
                .count()
        });
        if synced_bytes > 0 {
            self.record_damage(what, path);
            let byte = draw(0..synced_bytes);
            let bit = draw(0..8) as u8;
            world(|world| world.files.file(path).flip_bit(byte, bit));
        }
    }
}
