//! Reloads the node's certificates while it runs, so that a renewal needs no restart.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::HostError;
use crate::security::policy::Policy;
use crate::security::tls::Tls;
use crate::security::validity::ValidityError;

/// The pause between two reads of the stores. Their contents are compared, and not their modification times, because a
/// renewal may swap a symbolic link or preserve the time.
const RELOAD_PAUSE: Duration = Duration::from_secs(1);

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

/// Returns a problem for each certificate that has expired or is not valid yet.
pub fn date_problems(policy: &Policy) -> impl Iterator<Item = HostError> {
    policy.certificates().filter_map(|(_, tls)| {
        let fault = tls.validity()?.violation(Timestamp::now())?;
        Some(HostError(format!("the certificate in {} {fault}", tls.sources)))
    })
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

    /// Switches to the certificate in the stores if it has changed. [`Tls::reload`] refuses to replace a valid
    /// certificate with one that is not valid yet. Every call tries the new one again, so it comes into use when its
    /// validity begins.
    fn reload(&mut self) {
        let outcome = self
            .tls
            .reload(Timestamp::now())
            .map_err(|error| error.to_string());
        match &outcome {
            Ok(true) => tracing::info!(file = %self.tls.sources, "reloaded the certificate"),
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
            let file = &self.tls.sources;
            tracing::error!("the certificate in use {fault}, so new connections fail; renew {file}");
        }
        self.date_error = fault;
    }
}
