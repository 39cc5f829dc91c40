//! The place that a certificate, a key or a password comes from: a file, or the value of a property. It can be read
//! again, which is how a renewal is noticed.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::KeyError;
use crate::util::bounded;

const MAX_FILE_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct Source {
    /// The flag or the property, for messages.
    origin: String,
    path: Option<PathBuf>,
    read: Arc<dyn Fn() -> Result<Vec<u8>, String> + Send + Sync>,
}

impl Source {
    /// Returns a source that calls `read` each time it is read. The errors of `read` must not quote the value.
    pub fn new(
        origin: impl Into<String>,
        read: impl Fn() -> Result<Vec<u8>, String> + Send + Sync + 'static,
    ) -> Self {
        Self {
            origin: origin.into(),
            path: None,
            read: Arc::new(read),
        }
    }

    /// Returns a source whose value never changes.
    pub fn fixed(origin: impl Into<String>, value: impl Into<Vec<u8>>) -> Self {
        let value = value.into();
        Self::new(origin, move || Ok(value.clone()))
    }

    pub fn file(origin: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        // Messages quote the path, so a private key that was given in its place must not be kept as one.
        if path.to_string_lossy().contains("-----BEGIN") {
            return Self::new(origin, || {
                Err("it takes the name of a file, not PEM itself".to_owned())
            });
        }
        Self {
            path: Some(path.clone()),
            ..Self::new(origin, move || {
                bounded::read_file(&path, MAX_FILE_BYTES).map_err(|error| error.to_string())
            })
        }
    }

    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    pub fn read(&self) -> Result<Vec<u8>, KeyError> {
        (self.read)().map_err(|reason| self.error("read", reason))
    }

    /// Reads the source, and returns one that always gives what was read.
    pub fn snapshot(&self) -> Result<Self, KeyError> {
        Ok(Self {
            path: self.path.clone(),
            ..Self::fixed(&self.origin, self.read()?)
        })
    }

    /// Returns the error for contents that were read but cannot be used.
    pub fn unusable(&self, reason: impl fmt::Display) -> KeyError {
        self.error("use", reason)
    }

    fn error(&self, verb: &str, reason: impl fmt::Display) -> KeyError {
        let origin = &self.origin;
        KeyError(match &self.path {
            Some(path) => format!("{origin}: cannot {verb} {}: {reason}", path.display()),
            None => format!("{origin}: {reason}"),
        })
    }
}

/// Shows the file or the property, and never its contents.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.path {
            Some(path) => write!(f, "{}", path.display()),
            None => f.write_str(&self.origin),
        }
    }
}
