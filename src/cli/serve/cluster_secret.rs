//! Reads the files of `--cluster-secret-file`.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::protocol::wire::Secret;
use crate::security::cluster_secret::{self, ClusterSecret};
use crate::util::bounded;

const MAX_FILE_BYTES: usize = 64 << 10;
const READABLE_BY_ALL: u32 = 0o004;

/// Loads the cluster's secret, or returns `None` if no file is given. The first file holds the secret that
/// this node presents, and the others hold further secrets that it accepts.
pub fn load(paths: &[PathBuf]) -> Result<Option<ClusterSecret>, String> {
    let secrets = paths.iter().map(|path| {
        read(path).map_err(|reason| {
            let path = path.display();
            format!("cannot use {path} as the cluster's secret: {reason}; `openssl rand -hex 32` makes one")
        })
    });
    let secrets = secrets.collect::<Result<Vec<_>, _>>()?;
    let loaded = secrets
        .split_first()
        .map(|(own, others)| ClusterSecret::new(own, others));
    loaded
        .transpose()
        .map_err(|error| format!("cannot use the cluster's secret: {error}"))
}

fn read(path: &Path) -> Result<Secret, String> {
    let bytes = bounded::read_file(path, MAX_FILE_BYTES).map_err(|error| error.to_string())?;
    cluster_secret::parse(&bytes).map_err(|error| error.to_string())
}

/// Warns of each secret file that all users can read. This is not an error, because a container's secrets are
/// often mounted that way.
pub fn warn_if_readable_by_all(paths: &[PathBuf]) {
    for path in paths {
        if path
            .metadata()
            .is_ok_and(|file| file.permissions().mode() & READABLE_BY_ALL != 0)
        {
            tracing::warn!(
                "the cluster's secret in {} is readable by all users; run chmod o-r on it",
                path.display()
            );
        }
    }
}
