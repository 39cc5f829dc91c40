//! Keeps the host's other users out of the data directory, because it holds records and SCRAM keys.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::Mode;

use crate::config::read_properties;
use crate::storage::log::parse_dir_name;

const GROUP_AND_OTHERS: u32 = 0o077;
/// The directories that a node creates in its data directory, besides those of partitions.
const OWN_DIRS: [&str; 3] = ["metadata", "journal", "remote-cache"];

/// Sets the umask, so that only this user can access the files that the process creates from now on.
pub fn create_private_files() {
    rustix::process::umask(Mode::RWXG | Mode::RWXO);
}

/// Returns whether a Raudal node has used the directory, which shows as a `raudal.format` in its `meta.properties`.
fn is_node_directory(data_dir: &Path) -> bool {
    read_properties(&data_dir.join("meta.properties"))
        .is_ok_and(|properties| properties.iter().any(|property| property.name == "raudal.format"))
}

/// Removes the group's and others' permissions from a data directory that the operator or an older release has made.
///
/// A directory that also serves another purpose, such as `/mnt`, keeps its own permissions. The node's directories
/// inside it are restricted either way.
pub fn restrict_existing(data_dir: &Path) -> io::Result<()> {
    let belongs_to_node = is_node_directory(data_dir);
    let mut private = Vec::<PathBuf>::new();
    let mut is_shared = false;
    for entry in fs::read_dir(data_dir)? {
        let entry = entry?;
        let name = entry.file_name();
        let is_dir = entry.file_type()?.is_dir();
        let has_own_name = name
            .to_str()
            .is_some_and(|name| OWN_DIRS.contains(&name) || parse_dir_name(name).is_some());
        if belongs_to_node && is_dir && has_own_name {
            private.push(entry.path());
        } else if name != ".lock" && name != "lost+found" {
            is_shared |= is_dir || !belongs_to_node;
        }
    }
    let is_sticky = Mode::from_raw_mode(fs::metadata(data_dir)?.permissions().mode()).contains(Mode::SVTX);
    if !is_shared && !is_sticky {
        private.push(data_dir.to_owned());
    }
    for dir in private {
        match restrict(&dir) {
            // A mounted volume often belongs to root and lets the node in through its group, so this failure is
            // expected.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied && dir == data_dir => {}
            Err(error) => tracing::warn!("cannot keep other users out of {}: {error}", dir.display()),
            Ok(()) => {}
        }
    }
    Ok(())
}

fn restrict(dir: &Path) -> io::Result<()> {
    let mode = fs::metadata(dir)?.permissions().mode();
    if mode & GROUP_AND_OTHERS == 0 {
        return Ok(());
    }
    fs::set_permissions(dir, Permissions::from_mode(mode & !GROUP_AND_OTHERS))
}
