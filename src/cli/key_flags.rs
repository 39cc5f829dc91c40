//! Turns a family of flags such as `--tls-cert`, `--tls-key` and `--tls-ca` into a key store and a trust store.

use std::path::PathBuf;

use super::password;
use crate::security::keys::{KeyStore, Source, TrustStore};

/// The values of the flags whose names start with `prefix`.
pub struct KeyFlags<'a> {
    pub prefix: &'static str,
    pub cert: &'a Option<PathBuf>,
    pub key: &'a Option<PathBuf>,
    pub ca: &'a Option<PathBuf>,
    pub cert_password_file: &'a Option<PathBuf>,
    pub key_password_file: &'a Option<PathBuf>,
    pub ca_password_file: &'a Option<PathBuf>,
}

impl KeyFlags<'_> {
    /// Returns the stores. The password files are read now, and the other files when a store is loaded.
    pub fn stores(&self) -> Result<(KeyStore, TrustStore), String> {
        let key_store = KeyStore {
            certificate: self.file("cert", self.cert),
            key: self.file("key", self.key),
            password: self.password("cert", self.cert_password_file)?,
            key_password: self.password("key", self.key_password_file)?,
        };
        let trust_store = TrustStore {
            certificates: self.file("ca", self.ca),
            password: self.password("ca", self.ca_password_file)?,
        };
        Ok((key_store, trust_store))
    }

    fn file(&self, name: &str, path: &Option<PathBuf>) -> Option<Source> {
        Some(Source::file(format!("{}-{name}", self.prefix), path.as_ref()?))
    }

    /// Returns a source that follows the password file, because a renewed store may have a new password. If the file
    /// is a pipe or has been removed, the password from the start is used.
    fn password(&self, name: &str, path: &Option<PathBuf>) -> Result<Option<Source>, String> {
        let Some(path) = path.clone() else {
            return Ok(None);
        };
        let flag = format!("{}-{name}-password-file", self.prefix);
        let first = password::read(Some(&path), "").map_err(|error| format!("{flag}: {error}"))?;
        Ok(Some(Source::new(flag, move || {
            if path.is_file() {
                password::read(Some(&path), "").map(String::into_bytes)
            } else {
                Ok(first.clone().into_bytes())
            }
        })))
    }
}
