//! Reads the entries that name data directories.

use std::path::PathBuf;

use super::{ConfigFile, ConfigFileError};

const CORDONED: &str = "cordoned.log.dirs";
pub(super) const METADATA: &str = "metadata.log.dir";
/// The settings about data directories that have no flag.
pub(super) const SETTINGS: [&str; 2] = [CORDONED, METADATA];

impl ConfigFile {
    /// Returns the directories in `log.dirs`, or else in `log.dir`.
    pub fn log_dirs(&self) -> Result<Option<Vec<PathBuf>>, ConfigFileError> {
        let Some(entry) = self.get("log.dirs").or(self.get("log.dir")) else {
            return Ok(None);
        };
        let dirs: Vec<_> = entry.items().map(PathBuf::from).collect();
        match dirs.is_empty() {
            true => Err(entry.invalid("name at least one directory")),
            false => Ok(Some(dirs)),
        }
    }

    pub fn metadata_log_dir(&self) -> Option<PathBuf> {
        self.get(METADATA).map(|entry| entry.value.clone().into())
    }

    /// Returns those of `log_dirs` that `cordoned.log.dirs` names. Fails if it names any other.
    pub fn cordoned_dirs(&self, log_dirs: &[PathBuf]) -> Result<Vec<PathBuf>, ConfigFileError> {
        let Some(entry) = self.get(CORDONED) else {
            return Ok(Vec::new());
        };
        if entry.value == "*" {
            return Ok(log_dirs.to_vec());
        }
        let cordoned: Vec<_> = entry.items().map(PathBuf::from).collect();
        match cordoned.iter().find(|dir| !log_dirs.contains(dir)) {
            Some(dir) => Err(entry.invalid(format_args!("{} is not a data directory", dir.display()))),
            None => Ok(cordoned),
        }
    }
}
