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
    /// Every problem that was found in the file, printed one to a line.
    #[error("{}", one_to_a_line(.0))]
    Several(Vec<ConfigFileError>),
}

fn one_to_a_line(errors: &[ConfigFileError]) -> String {
    errors
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join("\n")
}

/// Lets the command line, whose errors are plain messages, use `?`.
impl From<ConfigFileError> for String {
    fn from(error: ConfigFileError) -> Self {
        error.to_string()
    }
}
