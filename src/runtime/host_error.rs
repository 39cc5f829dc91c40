//! The error for a host that cannot run a node, and the retries that come before it.

use std::io;
use std::time::{Duration, Instant};

/// A reason for the node to stop, worded for its operator.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct HostError(pub String);

pub fn failed<E: std::fmt::Display>(doing: impl std::fmt::Display) -> impl FnOnce(E) -> HostError {
    move |error| HostError(format!("cannot {doing}: {error}"))
}

/// Retries for two seconds while something is taken. After `kill -9`, the dead process's rings can
/// hold its lock and its ports for a moment.
pub fn patiently<T>(taken: io::ErrorKind, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + Duration::from_secs(2);
    loop {
        match attempt() {
            Err(error) if error.kind() == taken && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5))
            }
            outcome => return outcome,
        }
    }
}
