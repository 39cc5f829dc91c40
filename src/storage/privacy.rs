//! Keeps the host's other users out of the data directory, because it holds records and SCRAM keys.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::Mode;

use crate::storage::log::parse_dir_name;

const GROUP_AND_OTHERS: u32 = 0o077;
/// The directories that a node creates in its data directory, besides those of partitions.
const OWN_DIRS: [&str; 2] = ["metadata", "journal"];

/// Sets the umask, so that only this user can access the files that the process creates from now on.
pub fn create_private_files() {
    rustix::process::umask(Mode::RWXG | Mode::RWXO);
}

/// The `raudal.format` in the directory's `meta.properties`.
fn data_format(data_dir: &Path) -> Option<String> {
    let identity = fs::read_to_string(data_dir.join("meta.properties")).ok()?;
    identity.lines().find_map(|line| Some(line.strip_prefix("raudal.format=")?.trim().to_owned()))
}

/// Removes the group's and others' permissions from a data directory that the operator or an older release has made.
///
/// A directory that also serves another purpose, such as `/mnt`, keeps its own permissions. The node's directories
/// inside it are restricted either way.
pub fn restrict_existing(data_dir: &Path) -> io::Result<()> {
    let is_nodes = data_format(data_dir).is_some();
    let mut private = Vec::<PathBuf>::new();
    let mut is_shared = false;
    for entry in fs::read_dir(data_dir)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_dir = entry.file_type()?.is_dir();
        if is_nodes && is_dir && (OWN_DIRS.contains(&&*name) || parse_dir_name(&name).is_some()) {
            private.push(entry.path());
        } else if name != ".lock" && name != "lost+found" {
            is_shared |= is_dir || !is_nodes;
        }
    }
    let is_sticky = Mode::from_raw_mode(fs::metadata(data_dir)?.permissions().mode()).contains(Mode::SVTX);
    private.extend((!is_shared && !is_sticky).then(|| data_dir.to_owned()));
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
