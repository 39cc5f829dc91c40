//! Parses Java properties files, and keeps each entry's file and line for error messages.

use std::fmt::Display;
use std::path::Path;

use encoding_rs::UTF_8;
use java_properties::{LineContent, PropertiesError, PropertiesIter};

use super::ConfigFileError;
use crate::util::text;

/// One `name=value` entry of a properties file.
#[derive(Clone, Debug)]
pub struct Property {
    pub name: String,
    pub value: String,
    /// Where the entry stands, as `FILE:LINE`.
    location: String,
}

impl Property {
    /// Returns the error message `FILE:LINE: reason`.
    pub fn error(&self, reason: impl Display) -> String {
        format!("{}: {reason}", self.location)
    }

    /// Returns `FILE:LINE: name`, which identifies the entry in a message.
    pub fn full_location(&self) -> String {
        self.error(&self.name)
    }

    /// Returns the error message `FILE:LINE: name: reason`.
    pub fn error_with_name(&self, reason: impl Display) -> String {
        self.error(format_args!("{}: {reason}", self.name))
    }

    /// Returns the message of [`Self::error_with_name`] as an error value.
    pub(super) fn invalid(&self, reason: impl Display) -> ConfigFileError {
        ConfigFileError::Entry(self.error_with_name(reason))
    }

    /// Returns the items of the value, read as a comma-separated list.
    pub(super) fn items(&self) -> impl Iterator<Item = &str> {
        text::items(&self.value)
    }

    pub(super) fn with_value(&self, value: impl Into<String>) -> Self {
        Self {
            value: value.into(),
            ..self.clone()
        }
    }
}

/// Reads and parses a properties file. The file is UTF-8, unless a byte order mark says that it is UTF-16.
///
/// Invalid bytes become U+FFFD, so that a comment in Latin-1, which Java accepts, does not make the file unusable.
/// A caller that uses a value as free text must reject that character.
pub fn read(path: &Path) -> Result<Vec<Property>, ConfigFileError> {
    let bytes = std::fs::read(path).map_err(|error| ConfigFileError::Unreadable {
        path: path.to_owned(),
        error,
    })?;
    let (text, ..) = UTF_8.decode(&bytes);
    parse(path, &text).map_err(|error| ConfigFileError::Syntax {
        path: path.to_owned(),
        error,
    })
}

/// Returns the entries of `text` in order, with their values trimmed. If a name is repeated, only its last entry is
/// kept. `path` is used only in error messages.
pub fn parse(path: &Path, text: &str) -> Result<Vec<Property>, PropertiesError> {
    // The parser drops a last line that ends in a backslash, unless a line break follows it.
    let text = format!("{text}\n");
    let location = |line: usize| format!("{}:{line}", path.display());
    let mut properties = Vec::<Property>::new();
    for line in PropertiesIter::new_with_encoding(text.as_bytes(), UTF_8) {
        let line = line?;
        if let LineContent::KVPair(name, value) = line.content() {
            properties.retain(|earlier| earlier.name != *name);
            let name = name.clone();
            let value = value.trim().to_owned();
            properties.push(Property {
                name,
                value,
                location: location(line.line_number()),
            });
        }
    }
    Ok(properties)
}
