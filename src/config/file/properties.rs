//! Reads a Java properties file, keeping each entry's place for error messages.

use std::fmt::Display;
use std::path::Path;

use encoding_rs::UTF_8;
use java_properties::{LineContent, PropertiesIter};

use crate::util::text;

#[derive(Clone, Debug)]
pub struct Property {
    pub name: String,
    pub value: String,
    /// `FILE:LINE`
    place: String,
}

impl Property {
    pub fn error(&self, reason: impl Display) -> String {
        format!("{}: {reason}", self.place)
    }

    /// An error that opens with the entry's name.
    pub fn refusal(&self, reason: impl Display) -> String {
        self.error(format_args!("{}: {reason}", self.name))
    }

    /// The value as a list.
    pub(super) fn items(&self) -> impl Iterator<Item = &str> {
        text::items(&self.value)
    }

    pub(super) fn with_value(&self, value: impl Into<String>) -> Self {
        Self { value: value.into(), ..self.clone() }
    }
}

/// The entries in the file's order. Of a repeated name only the last counts.
pub fn read(path: &Path) -> Result<Vec<Property>, String> {
    let bytes = std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    // The parser drops a last line that ends in a backslash, unless a line break follows it.
    let text = UTF_8.decode(&bytes).0 + "\n";
    let place = |line: usize| format!("{}:{line}", path.display());
    let mut properties = Vec::<Property>::new();
    for line in PropertiesIter::new_with_encoding(text.as_bytes(), UTF_8) {
        let line = line.map_err(|error| format!("{}: {error}", path.display()))?;
        if let LineContent::KVPair(name, value) = line.content() {
            properties.retain(|earlier| earlier.name != *name);
            let name = name.clone();
            let value = value.trim().to_owned();
            properties.push(Property { name, value, place: place(line.line_number()) });
        }
    }
    Ok(properties)
}
