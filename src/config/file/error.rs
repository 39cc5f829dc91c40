//! The error for a configuration file that cannot be used.

use std::io;
use std::path::PathBuf;

use java_properties::PropertiesError;

#[derive(Debug, thiserror::Error)]
pub enum ConfigFileError {
    #[error("cannot read {}: {error}", path.display())]
    Unreadable { path: PathBuf, error: io::Error },
    #[error("{}: {error}", path.display())]
    Syntax { path: PathBuf, error: PropertiesError },
    /// One entry is not acceptable. The message starts with the entry's file and line.
    #[error("{0}")]
    Entry(String),
}

/// Lets the command line, whose errors are plain messages, use `?`.
impl From<ConfigFileError> for String {
    fn from(error: ConfigFileError) -> Self {
        error.to_string()
    }
}
