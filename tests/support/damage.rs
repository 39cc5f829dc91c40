//! Damages and copies a node's files.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Node, Topic};

/// Flips a bit on the disk and evicts the file from the page cache, so that the next read gets the damaged byte from
/// the disk.
pub fn flip_bit_on_disk(path: &Path, byte: usize) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let mut found = [0];
    file.read_exact_at(&mut found, byte as u64).unwrap();
    file.write_all_at(&[found[0] ^ 1], byte as u64).unwrap();
    file.sync_all().unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
}

/// Replaces the directory `to` by a copy of `from`.
pub fn copy_dir(from: &Path, to: &Path) {
    if to.exists() {
        fs::remove_dir_all(to).unwrap();
    }
    assert!(
        Command::new("cp")
            .arg("-a")
            .args([from, to])
            .status()
            .unwrap()
            .success()
    );
}

pub fn empty_dir(dir: &Path) {
    fs::remove_dir_all(dir).unwrap();
    fs::create_dir(dir).unwrap();
}

impl Node {
    /// Returns the directory of partition 0.
    pub fn dir_of(&self, topic: &Topic) -> PathBuf {
        self.dir().join(format!("{}-0", topic.name))
    }

    /// Returns the path of the first segment of partition 0.
    pub fn first_segment(&self, topic: &Topic) -> PathBuf {
        self.files(topic, 0, ".log").remove(0)
    }

    /// Waits until a standalone node reports this leader for partition 0. A `leader` of -1 means that there is none.
    #[track_caller]
    pub fn wait_for_leader(&self, topic: &Topic, leader: i32) {
        super::wait_for("the leader to change", || {
            (self.connect().state(topic)?.leader_id.0 == leader).then_some(())
        });
    }

    #[track_caller]
    pub fn wait_for_log_line(&self, words: &str) {
        super::wait_for(&format!("the node to log {words:?}"), || {
            self.process.stderr().contains(words).then_some(())
        });
    }
}
