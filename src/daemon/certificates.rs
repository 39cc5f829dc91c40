//! Reads certificate files, and reloads them while the node runs so that a renewal needs no restart.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::security::policy::Policy;
use crate::security::tls::{Tls, TlsError, TlsFiles};
use crate::security::validity::ValidityError;

const MAX_FILE_BYTES: u64 = 4 << 20;
/// The pause between two reads of the files. Their contents are compared, and not their modification times, because a
/// renewal may swap a symbolic link or preserve the time.
const RELOAD_PAUSE: Duration = Duration::from_secs(1);

/// The reason that a certificate cannot be loaded.
#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    #[error("{} is too large for a PEM file", path.display())]
    TooLarge { path: PathBuf },
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{0}")]
    Unusable(TlsError),
}

/// The command line reports errors as text.
impl From<CertificateError> for String {
    fn from(error: CertificateError) -> Self {
        error.to_string()
    }
}

fn read_file(path: &Path) -> Result<Vec<u8>, CertificateError> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)) {
        Ok(len) if len as u64 == MAX_FILE_BYTES => Err(CertificateError::TooLarge { path: path.into() }),
        Ok(_) => Ok(bytes),
        Err(cause) => Err(CertificateError::Unreadable {
            path: path.into(),
            cause,
        }),
    }
}

/// Returns the contents of the files, in the order of [`TlsFiles::paths`].
fn read_files(files: &TlsFiles) -> Result<Vec<Vec<u8>>, CertificateError> {
    files.paths().map(|path| read_file(path)).collect()
}

/// Reads a certificate chain, its key and its authorities, and builds the TLS configuration from them.
pub fn load_certificate(files: TlsFiles) -> Result<Tls, CertificateError> {
    let contents = read_files(&files)?;
    Tls::new(files, &contents).map_err(CertificateError::Unusable)
}

/// Starts the thread that reloads the node's certificates and checks their dates. A node without TLS gets no thread.
pub fn watch(policy: &Policy) -> io::Result<()> {
    let mut certificates: Vec<_> = policy
        .certificates()
        .map(|(_, tls)| WatchedCertificate::new(tls.clone()))
        .collect();
    if certificates.is_empty() {
        return Ok(());
    }
    let watch = move || loop {
        certificates.iter_mut().for_each(WatchedCertificate::check_dates);
        std::thread::sleep(RELOAD_PAUSE);
        certificates.iter_mut().for_each(WatchedCertificate::reload);
    };
    std::thread::Builder::new()
        .name("certificates".to_owned())
        .spawn(watch)
        .map(drop)
}

/// A certificate in use, with the text of its latest errors, so that each error is logged once and not every second.
struct WatchedCertificate {
    tls: Arc<Tls>,
    reload_error: Option<String>,
    date_error: Option<ValidityError>,
}

impl WatchedCertificate {
    fn new(tls: Arc<Tls>) -> Self {
        Self {
            tls,
            reload_error: None,
            date_error: None,
        }
    }

    /// Switches to the certificate in the files if it has changed. [`Tls::replace`] refuses to replace a valid
    /// certificate with one that is not valid yet. Every call tries the new one again, so it comes into use when its
    /// validity begins.
    fn reload(&mut self) {
        let outcome = read_files(&self.tls.files)
            .and_then(|contents| {
                self.tls
                    .replace(&contents, Timestamp::now())
                    .map_err(CertificateError::Unusable)
            })
            .map_err(|error| error.to_string());
        match &outcome {
            Ok(true) => tracing::info!(file = %self.tls.files.chain.display(), "reloaded the certificate"),
            Err(fault) if self.reload_error.as_ref() != Some(fault) => {
                tracing::error!("keeping the old certificate: {fault}")
            }
            _ => {}
        }
        self.reload_error = outcome.err();
    }

    /// Logs an error if the certificate in use has expired or is not valid yet.
    fn check_dates(&mut self) {
        let fault = self
            .tls
            .validity()
            .and_then(|validity| validity.violation(Timestamp::now()));
        if let Some(fault) = fault.as_ref().filter(|_| fault != self.date_error) {
            let file = self.tls.files.chain.display();
            tracing::error!("the certificate in use {fault}, so new connections fail; renew {file}");
        }
        self.date_error = fault;
    }
}
