//! Parses Java properties files, and keeps each entry's file and line for error messages.

use std::fmt::Display;
use std::path::Path;

use encoding_rs::UTF_8;
use encoding_rs::mem::decode_latin1;
use java_properties::{LineContent, PropertiesError, PropertiesIter};

use super::{ConfigFileError, MAX_FILE_BYTES, secrets};
use crate::util::{bounded, text};

/// One `name=value` entry of a properties file, or a variable or a flag that stands for one.
#[derive(Clone, Debug)]
pub struct Property {
    pub name: String,
    pub value: String,
    pub origin: Origin,
    /// Where the entry stands: `FILE:LINE`, or the name of a variable or a flag.
    pub(super) location: String,
    /// Whether a provider has put a secret into the value.
    pub(super) has_provided_secret: bool,
}

/// The kind of source that an entry comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    File,
    /// A variable of Kafka's image.
    KafkaVariable,
    /// `--set` or `RAUDAL_SET`.
    Set,
    /// The setting's own flag, or that flag's variable.
    Flag,
}

impl Property {
    pub fn new(name: &str, value: &str, origin: Origin, location: &str) -> Self {
        // A password may end in a no-break space, which Java keeps.
        let value = if secrets::is_secret_name(name) {
            value.trim_ascii()
        } else {
            value.trim()
        };
        Self {
            name: name.to_owned(),
            value: value.to_owned(),
            origin,
            location: location.to_owned(),
            has_provided_secret: false,
        }
    }

    /// Returns the error message `FILE:LINE: reason`. The reason is left out if a provider has put a secret into a
    /// setting that normally has none, because the messages about such settings quote their values.
    pub fn error(&self, reason: impl Display) -> String {
        let Self { location, name, .. } = self;
        if self.has_provided_secret && !secrets::is_secret_name(name) {
            return format!("{location}: {name}: the secret that its placeholder names is not a valid value");
        }
        format!("{location}: {reason}")
    }

    /// Returns `FILE:LINE: name`, which identifies the entry in a message.
    pub fn full_location(&self) -> String {
        format!("{}: {}", self.location, self.name)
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

/// Reads and parses a properties file. The file is UTF-8, unless a byte order mark says that it is UTF-16. A line that is
/// not valid UTF-8 is Latin-1, as Java expects.
pub fn read(path: &Path) -> Result<Vec<Property>, ConfigFileError> {
    let bytes = bounded::read_file(path, MAX_FILE_BYTES).map_err(|error| ConfigFileError::Unreadable {
        path: path.to_owned(),
        error,
    })?;
    let text = match UTF_8.decode(&bytes) {
        (_, encoding, true) if encoding == UTF_8 => {
            let lines = bytes
                .strip_prefix("\u{feff}".as_bytes())
                .unwrap_or(&bytes)
                .split_inclusive(|&byte| byte == b'\n');
            lines
                .map(|line| str::from_utf8(line).map_or_else(|_| decode_latin1(line), Into::into))
                .collect()
        }
        (text, ..) => text.into_owned(),
    };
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
            let location = location(line.line_number());
            properties.push(Property::new(name, value, Origin::File, &location));
        }
    }
    Ok(properties)
}
