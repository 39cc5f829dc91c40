//! Harms one node's files as a failing disk or a careless operator would.

use std::path::{Path, PathBuf};

use super::{Host, draw, milestones, one_in, pick, world};
use crate::storage::log::{ABORT_INDEX, LOG, parse_dir_name, parse_segment_name};
use crate::testing::sim::LogEnds;
use crate::testing::sim::file_system::Backup;

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

impl Host {
    pub(super) fn back_up(self) -> Backup {
        world(|world| world.files.copy_of(&self.dir()))
    }

    fn note_harm(self, what: &str, path: &Path) {
        milestones::note(what, path);
        world(|world| world.harmed_hosts.push(self));
        LogEnds::forget_under(&self.dir());
    }

    /// The files in its partitions' directories that hold anything.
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

    /// The node is not running. `backup` is from some time before.
    pub(super) fn harm_files(self, backup: &Backup) {
        let files = self.partition_files();
        if files.is_empty() {
            return;
        }
        let file = pick(&files);
        let dir = file.parent().expect("it is in a partition's directory");
        match draw(0..6) {
            0 => {
                self.note_harm("directory emptied", dir);
                world(|world| world.files.restore(dir, &Backup::new()));
            }
            1 => {
                self.note_harm("file removed", &file);
                world(|world| world.files.link(&[(&file, None)])).expect("the file exists");
            }
            2 => {
                self.note_harm("partition rolled back", dir);
                world(|world| world.files.restore(dir, backup));
            }
            3 if backup.contains_key(&self.dir().join("meta.properties")) => {
                self.note_harm("node rolled back", &self.dir());
                world(|world| world.files.restore(&self.dir(), backup));
            }
            _ => self.flip_bit("bit flipped", &file),
        }
    }

    /// The node may be running.
    pub(super) fn rot_bit(self) {
        let mut files = self.partition_files();
        let wanted = if one_in(4) { ABORT_INDEX } else { LOG };
        files.retain(|path| {
            parse_segment_name(name_of(path)).is_some_and(|(_, extension)| extension == wanted)
        });
        if !files.is_empty() {
            self.flip_bit("bit rot", &pick(&files));
        }
    }

    /// Only bytes that are on the disk, and not being written, can rot.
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
            self.note_harm(what, path);
            let byte = draw(0..synced_bytes);
            let bit = draw(0..8) as u8;
            world(|world| world.files.file(path).rot(byte, bit));
        }
    }
}
