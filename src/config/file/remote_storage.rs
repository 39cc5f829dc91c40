//! Checks Kafka's switch for tiered storage, whose place `--object-store` takes.

use super::{ConfigFile, ConfigFileError};

pub(super) const SETTING: &str = "remote.log.storage.system.enable";

impl ConfigFile {
    /// Fails if the file asks for tiered storage. A node without `--object-store` cannot provide it, since the settings
    /// of Kafka's storage plugins are ignored.
    pub fn check_no_remote_storage(&self) -> Result<(), ConfigFileError> {
        match self.get(SETTING) {
            Some(entry) if !entry.value.eq_ignore_ascii_case("false") => Err(entry.invalid(
                "Raudal runs no storage plugin, and cannot read Kafka's remote segments; name a bucket for its own tiered \
                 storage with --object-store, or remove the line",
            )),
            _ => Ok(()),
        }
    }
}
