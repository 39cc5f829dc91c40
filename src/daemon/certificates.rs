//! Reads certificate files, and reads them again while the node runs.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::security::policy::Policy;
use crate::security::tls::{Tls, TlsFiles};

const MAX_FILE_BYTES: u64 = 4 << 20;
/// The contents are compared, since a renewal may swap a link or keep a file's time.
const PAUSE: Duration = Duration::from_secs(1);

fn read(files: &TlsFiles) -> Result<Vec<Vec<u8>>, String> {
    let contents = files.paths().map(|path| {
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)) {
            Ok(len) if len as u64 == MAX_FILE_BYTES => {
                Err(format!("{} is too large for a PEM file", path.display()))
            }
            Ok(_) => Ok(bytes),
            Err(error) => Err(format!("cannot read {}: {error}", path.display())),
        }
    });
    contents.collect()
}

pub fn load_certificate(files: TlsFiles) -> Result<Tls, String> {
    let contents = read(&files)?;
    Tls::new(files, &contents)
}

/// Starts a thread only if the node has TLS.
pub fn watch(policy: &Policy) -> io::Result<()> {
    let watched =
        |(_, tls): (_, &Arc<Tls>)| Watched { tls: tls.clone(), reload_fault: None, date_fault: None };
    let mut all: Vec<_> = policy.certificates().map(watched).collect();
    if all.is_empty() {
        return Ok(());
    }
    let watch = move || loop {
        all.iter_mut().for_each(Watched::check_dates);
        std::thread::sleep(PAUSE);
        all.iter_mut().for_each(Watched::reload);
    };
    std::thread::Builder::new().name("certificates".to_owned()).spawn(watch).map(drop)
}

/// A certificate with its last faults, so that each is logged once.
struct Watched {
    tls: Arc<Tls>,
    reload_fault: Option<String>,
    date_fault: Option<String>,
}

impl Watched {
    /// A certificate that is not valid yet is tried again each time, and so is taken up when its time comes.
    fn reload(&mut self) {
        let outcome =
            read(&self.tls.files).and_then(|contents| self.tls.replace(&contents, Timestamp::now()));
        match &outcome {
            Ok(true) => tracing::info!(file = %self.tls.files.chain.display(), "reloaded the certificate"),
            Err(fault) if self.reload_fault.as_ref() != Some(fault) => {
                tracing::error!("keeping the old certificate: {fault}")
            }
            _ => {}
        }
        self.reload_fault = outcome.err();
    }

    fn check_dates(&mut self) {
        let fault = self.tls.validity().and_then(|validity| validity.check(Timestamp::now()).err());
        if let Some(fault) = fault.as_ref().filter(|_| fault != self.date_fault) {
            let file = self.tls.files.chain.display();
            tracing::error!("the certificate in use {fault}, so new connections fail; renew {file}");
        }
        self.date_fault = fault;
    }
}
