//! Reads certificate files, and reads them again while the node runs.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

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
    let of_doors = policy.doors.iter().filter_map(|door| door.tls.clone());
    let all: Vec<Arc<Tls>> =
        of_doors.chain(policy.cluster.iter().map(|cluster| cluster.tls.clone())).collect();
    if all.is_empty() {
        return Ok(());
    }
    let mut faults = vec![None; all.len()];
    let watch = move || loop {
        std::thread::sleep(PAUSE);
        for (tls, last_fault) in all.iter().zip(&mut faults) {
            let outcome = read(&tls.files).and_then(|contents| tls.replace(&contents));
            match &outcome {
                Ok(true) => tracing::info!(file = %tls.files.chain.display(), "reloaded the certificate"),
                Err(fault) if last_fault.as_ref() != Some(fault) => {
                    tracing::warn!("keeping the old certificate: {fault}")
                }
                _ => {}
            }
            *last_fault = outcome.err();
        }
    };
    std::thread::Builder::new().name("certificates".to_owned()).spawn(watch).map(drop)
}
